"""`einsum batch`: this thread starts each job, while another finishes the one before and replies."""

import json
import os
import queue
import sys
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import IO, Any

from ...planner.errors import EinsumError
from ...planner.language.network import Network
from ...runtime.arrays.blocks import files_of
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import Device, Transfer, wait
from ...runtime.execute.executable import Executable
from ...runtime.execute.input_cache import InputCache
from ...runtime.execute.monitor import Monitor
from ...runtime.reading import reading
from ..errors import describe
from ..files.inputs import Inputs, container_at
from ..files.names import STANDARD, readings, resolve
from ..files.outputs import Destination
from ..options import Planning
from . import batch_lines
from .job import open_job, plan_for

_IN_FLIGHT = 3  # jobs that hold memory at once: one finishing, one queued, one starting
_CACHE_BYTES = 4 << 30


def open_jobs(path: str) -> IO[str]:
    with reading(path):
        return open(0 if path == STANDARD else path, encoding="utf-8", errors="surrogateescape")


@dataclass
class _Started:
    reply: dict[str, Any]
    output: str = ""  # its real path
    transfer: Transfer = field(default_factory=list)
    commit: ExitStack = field(default_factory=ExitStack)  # closing it delivers the output


class Pipeline:
    def __init__(self, device: Device, planning: Planning, precision: str) -> None:
        self._device, self._planning, self._precision = device, planning, precision
        self._limit = planning.memory_limit or device.default_limit()
        self._executable = lru_cache(256)(self._prepare)
        self._inputs = InputCache(device)
        self._finishing: queue.Queue[_Started] = queue.Queue(_IN_FLIGHT - 2)
        self._unfinished: dict[int, _Started] = {}
        self._all_ok, self._was_large = True, False
        self._unheard: OSError | None = None

    def run(self, lines: Iterable[str]) -> bool:
        """Whether every job succeeded."""
        threading.Thread(target=self._finish_all, daemon=True).start()
        try:
            for number, text in enumerate(lines, 1):
                if text.strip("\ufeff\0 \t\r\n"):
                    started = self._unfinished[number] = _Started({"ok": True, "line": number})
                    self._start(text, started)
                    self._finishing.put(started)
                if self._unheard:
                    break
            self._finishing.join()
            if self._unheard:
                raise self._unheard
        except BaseException as error:
            for started in list(self._unfinished.values()):
                _abandon(started, error)
            raise
        return self._all_ok

    def _prepare(self, network: Network, precision: str) -> Executable:
        return Executable(
            plan_for(network, self._planning, self._device.default_limit()), self._device, precision
        )

    def _start(self, text: str, started: _Started) -> None:
        try:
            fields = batch_lines.decode(text)
            started.reply |= {"id": fields["id"]} if "id" in fields else {}
            self._launch(batch_lines.check(fields), started)
        except Exception as error:  # whatever one job meets, the others still run
            _abandon(started, error)

    def _launch(self, line: batch_lines.Line, started: _Started) -> None:
        request, stack = line.request, started.commit
        self._wait_for_files([*request.inputs, *request.add], line.output)
        destination = Destination(line.output)
        if (
            destination.stream
            and os.path.samestat(os.stat(destination.path), os.fstat(1))
            and destination.path != os.devnull
        ):
            raise EinsumError(f"{line.output} is where the replies go; name another output")
        workspace = stack.enter_context(Workspace(destination.folder))
        job = open_job(request, stack.enter_context(Inputs(workspace)))
        executable = self._executable(_nameless(job.network), line.precision or self._precision)
        self._make_room(executable)
        started.output = os.path.realpath(destination.path)
        started.reply |= {"output": line.output, "shape": job.network.shape, "dtype": job.network.dtype}
        seekable = executable.plan.stages[-1].stage.blocks > 1
        sink = stack.enter_context(destination.receiving(job.result, workspace, seekable))
        started.transfer = executable.start(
            job.sources, sink, Monitor(), workspace.spill, load=self._inputs.load
        )

    def _wait_for_files(self, inputs: list[str], output: str) -> None:
        """An earlier job's output is read, or added to, only once it is there."""
        writing = {x.output for x in list(self._unfinished.values()) if x.output}
        if not writing:
            return
        named = (os.path.realpath(x.path) for name in (*inputs, output) for x in readings(name))
        if not writing.isdisjoint(named) or any(map(_leads_elsewhere, inputs)):
            self._finishing.join()

    def _make_room(self, executable: Executable) -> None:
        """Small jobs share the memory with each other and with kept inputs. A large one has it alone."""
        large = 4 * _IN_FLIGHT * executable.plan.peak_bytes > self._limit
        if large or self._was_large:
            self._finishing.join()
        self._was_large = large
        self._inputs.resize(0 if large else min(self._limit // 4, _CACHE_BYTES))

    def _finish_all(self) -> None:
        while True:
            started = self._finishing.get()
            try:
                wait(started.transfer)
                started.commit.close()
            except Exception as error:
                _abandon(started, error)
            self._all_ok &= started.reply["ok"]
            del self._unfinished[started.reply["line"]]
            try:
                sys.stdout.write(json.dumps(started.reply) + "\n")
                sys.stdout.flush()
            except OSError as error:  # nobody hears the replies any more
                self._unheard = error
            self._finishing.task_done()


def _leads_elsewhere(text: str) -> bool:
    """Whether an input needs files other than the one that it names, as a link or an index does."""
    name = resolve(text)
    if name is None or container_at(name.path) in (None, "npz"):
        return False
    try:
        with Workspace() as workspace, Inputs(workspace, headers_only=True) as inputs:
            return list(files_of(inputs.open(text))) != [os.path.abspath(name.path)]
    except EinsumError:
        return True  # what it lacks may be on its way


def _nameless(network: Network) -> Network:
    """Jobs that differ only in their files share a plan."""
    operands, addends = (tuple(x._replace(name="") for x in xs) for xs in (network.operands, network.addends))
    return network._replace(operands=operands, addends=addends)


def _abandon(started: _Started, error: BaseException) -> None:
    try:
        started.commit.__exit__(type(error), error, error.__traceback__)
    except OSError as named:
        error = named
    kept: dict[str, Any] = {key: started.reply[key] for key in ("line", "id") if key in started.reply}
    started.reply, started.transfer = {"ok": False, **kept, "error": describe(error)}, []
