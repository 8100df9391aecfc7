"""Runs a part's units in worker processes, and replaces a worker that faults, crashes or hangs."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from ..common import ROOT, Row
from .parts import CRASHED, FAULTED, HUNG, START, Request, Setup, has_failed
from .processes import GRACE_SECONDS, children, end_children

_LOOKAHEAD = 63  # units that a worker may prepare for: their kernels keep 16 cores busy for some seconds
_END_CHARACTERS = 1200  # kept of each end of a failure's traceback and output: the cause is at one of them
_LEAST_START_SECONDS = 60  # importing torch from a cold disk is slow, however quick the units are


class OutOfTime(Exception):
    """Its message says where."""


def _both_ends(text: str) -> str:
    if len(text) <= 2 * _END_CHARACTERS:
        return text
    return f"{text[:_END_CHARACTERS]}\n...\n{text[-_END_CHARACTERS:]}"


class Worker:
    def __init__(self, setup: Setup, environment: dict[str, str]) -> None:
        scratch = tempfile.mkdtemp(dir=setup.scratch)
        self._log = Path(scratch, "output")
        self._log_start = 0  # where the output of its present unit begins
        self.channel, theirs = Pipe()
        with theirs, self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-X",
                    "faulthandler",
                    "-m",
                    f"{__package__}.worker",
                    str(theirs.fileno()),
                ],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the command alone, and is no unit's failure
            )
        self.unit, self.since = START, time.monotonic()
        self._send(setup._replace(scratch=scratch))

    def _send(self, message: Setup | Request) -> None:
        with suppress(ConnectionError):  # its death is noticed when it does not answer
            self.channel.send(message)

    def begin(self, request: Request) -> None:
        self.unit, self.since = request.name, time.monotonic()
        self._log_start = self._log.stat().st_size
        self._send(request)

    def answer(self) -> list[str] | Row:
        try:
            answer: list[str] | Row = self.channel.recv()
            return answer
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(GRACE_SECONDS)
        status = self.process.returncode or 0
        how = signal.strsignal(-status) if status < 0 else f"status {status}, {self._last_words()}"
        return {"outcome": CRASHED, "reason": f"its process ended: {how}"}

    def output(self) -> str:
        """Of its present unit."""
        return self._log.read_bytes()[self._log_start :].decode(errors="replace").strip()

    def _last_words(self) -> str:
        return self.output().rpartition("\n")[2] or "with no output"


class Pool:
    def __init__(self, environment: dict[str, str], deadline: float, patience: float | None) -> None:
        """The deadline is by `time.monotonic`. A patience overrides each part's own."""
        self._environment, self._deadline, self._patience = environment, deadline, patience
        self._inherited = children()  # such as the `tee` of a shell that became this process
        self._workers: list[Worker] = []

    def run(
        self, setup: Setup, workers: int, choose: Callable[[list[str]], list[str]]
    ) -> Generator[tuple[str, Row], None, None]:
        """Each unit and its row, as they end. `choose` is given all units' names, and picks those to run."""
        queue: deque[str] | None = None
        try:
            self._check_time()
            self._workers = [Worker(setup, self._environment) for _ in range(workers)]
            while self._workers:
                worker, answer = self._next_answer(self._patience or setup.part.patience)
                if isinstance(answer, list):
                    queue = deque(choose(answer)) if queue is None else queue
                else:
                    yield worker.unit, self._completed(answer, worker)
                    if worker.unit == START:  # another would fail in the same way
                        self._dismiss(worker)
                        continue
                    if answer["outcome"] in (FAULTED, CRASHED, HUNG):
                        self._dismiss(worker)
                        self._workers += [Worker(setup, self._environment)] if queue else []
                        continue
                if queue:
                    worker.begin(Request(queue.popleft(), list(islice(queue, _LOOKAHEAD))))
                else:
                    self._dismiss(worker, *(x for x in self._workers if x.unit == START))
        finally:
            self._dismiss(*self._workers)

    def _check_time(self) -> None:
        if (now := time.monotonic()) < self._deadline:
            return
        if not self._workers:
            raise OutOfTime("time ran out")
        slowest = min(self._workers, key=lambda worker: worker.since)
        raise OutOfTime(f"time ran out {now - slowest.since:.0f} s into {slowest.unit}")

    def _next_answer(self, patience: float) -> tuple[Worker, list[str] | Row]:
        def due(worker: Worker) -> float:
            return worker.since + (max(patience, _LEAST_START_SECONDS) if worker.unit == START else patience)

        first_due = min(self._workers, key=due)
        timeout = min(due(first_due), self._deadline) - time.monotonic()
        ready = wait([worker.channel for worker in self._workers], max(0, timeout))
        self._check_time()
        if not ready:
            return first_due, {
                "outcome": HUNG,
                "reason": f"no end after {due(first_due) - first_due.since:.0f} s",
            }
        worker = min((x for x in self._workers if x.channel in ready), key=due)
        return worker, worker.answer()

    def _completed(self, row: Row, worker: Worker) -> Row:
        row = row | {"wall_seconds": round(time.monotonic() - worker.since, 2)}
        if has_failed(row):
            texts = row.get("detail", ""), worker.output()
            row["detail"] = "\n".join(_both_ends(text) for text in texts if text)
        return row

    def _dismiss(self, *leaving: Worker) -> None:
        self._workers = [worker for worker in self._workers if worker not in leaving]
        end_children(spared=self._inherited | {worker.process.pid for worker in self._workers})
        for worker in leaving:
            worker.process.poll()  # so that it knows that it has ended
            worker.channel.close()
