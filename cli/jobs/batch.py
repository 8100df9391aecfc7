"""`einsum batch`: this thread starts each job, while another finishes the one before and replies."""

import json
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from ...planner.errors import EinsumError
from ...planner.ir.build import RESULT
from ...planner.ir.graph import Graph
from ...planner.options import Options
from ...runtime.arrays.blocks import Sink, files_of
from ...runtime.arrays.formats.containers import container_at
from ...runtime.arrays.workspace import Workspace
from ...runtime.commits import transaction, uninterrupted
from ...runtime.devices.registry import open_device
from ...runtime.execute.executable import Executable
from ...runtime.execute.monitor import Monitor
from ...runtime.executor import cached
from ..display.progress import note
from ..errors import describe
from ..files.inputs import Inputs
from ..files.names import is_glob, resolve
from ..files.outputs import Destination
from ..request import Request
from .batch_held import HeldResults, Reply
from .batch_lines import Lines, WakingQueue, decode, files_named, request_of
from .destinations import folder_for, open_destinations
from .run import open_job
from .runner import Execution, nameless

_IN_FLIGHT = 3  # jobs that hold memory at once: one finishing, one queued, one starting
_QUEUED = _IN_FLIGHT - 2
_MEMORY_PARTS = 4  # small jobs in flight together get 1 / this of the memory limit. Not measured.
_MOST_HELD = 4096  # results, so that an endless stream of jobs for one file still gets replies. Not measured.


@dataclass
class _Started:
    """A job between its line and its reply."""

    reply: Reply  # {"ok": True, "line": 1, "output": "c.npy", "shape": (4, 2), "dtype": "float32"}
    outputs: Collection[str] = ()  # their real paths
    peak_bytes: int = 0  # of its plan, once it has one
    commit: ExitStack = field(default_factory=ExitStack)  # closing it delivers the output
    execution: Execution | None = None  # once it is running
    is_behind_held: bool = False  # whether its reply waits until the held results are delivered


class Pipeline:
    """A stream of jobs on one device, which share plans and get their replies in order.

    While job 1's result is being written, job 2 waits in the queue and job 3 is being started. A job
    waits for all before it only if it may need their files or their memory. A result for a member or a block
    is `HeldResults` while more jobs for its file are waiting. Each job reads its inputs afresh, since a write
    through a memory map changes a file without a sign.
    """

    def __init__(self, options: Options) -> None:
        device, warning = open_device(options.device, options.launcher)
        if warning:
            note(warning)
        self._options, self._device = options, device
        self._finishing: WakingQueue[_Started] = WakingQueue(_QUEUED)  # to join it is to wait for all
        self._unfinished: dict[int, _Started] = {}  # by line number
        self._held = HeldResults()
        self._unanswered: deque[Reply] = deque()  # of finished jobs, from the first that is held
        self._all_ok = True
        self._previous_was_large = False
        self._is_stopped = False
        self._reply_error: OSError | None = None  # from writing to standard output; it ends the batch

    def run(self, lines: Iterable[str | EinsumError]) -> bool:
        """Run each line's job, and return whether all succeeded."""
        self._lines = Lines(lines)
        threading.Thread(target=self._finish_all, daemon=True).start()
        try:
            for number, text in self._lines:
                started = self._unfinished[number] = _Started({"ok": True, "line": number})
                self._start(text, started)
                started.is_behind_held = bool(self._held.files)
                self._finishing.put(started)
                if len(self._held) >= _MOST_HELD or not self._lines.have_more_for(self._held.files):
                    self._deliver_held()
                if self._reply_error:
                    break
            self._finishing.join()
            if self._reply_error:
                raise self._reply_error
        except BaseException as error:
            self._stop(error)
            raise
        if self._lines.error:
            raise self._lines.error
        return self._all_ok

    def _stop(self, error: BaseException) -> None:
        """Reply for every output that is in place, and drop the other jobs."""
        with uninterrupted():  # which waits for a job that is between its rename and its reply
            self._is_stopped = True
            for reply in self._held.undelivered():
                _fail(reply, InterruptedError("the batch was stopped"))
            if any(x["ok"] for x in self._unanswered):
                self._answer_waiting()
        for started in list(self._unfinished.values()):
            _abandon(started, error)
        self._held.close()

    def _prepare(self, graph: Graph, options: Options) -> Executable:
        """Plan a graph, and wait until it has room. Small jobs share the memory; a large one does not."""
        plan = cached(graph, options, self._device)
        executable = plan.current(held=sum(x.peak_bytes for x in list(self._unfinished.values())))
        if _is_large(executable) or self._previous_was_large:
            self._finishing.join()
            executable = plan.current()  # with no job running, the free memory is known exactly
        return executable

    def _start(self, text: str | EinsumError, started: _Started) -> None:
        try:
            if isinstance(text, EinsumError):
                raise text
            fields = decode(text)
            if "id" in fields:  # before the check, so that an error has it too
                started.reply["id"] = fields["id"]
            self._launch(*request_of(fields, self._options), started)
        except Exception as error:  # whatever one job meets, the others still run
            _abandon(started, error)

    def _launch(self, request: Request, options: Options, started: _Started) -> None:
        (output,), stack = request.outputs, started.commit
        self._wait_for_files(
            [*request.inputs, *request.add], [x for x in (output, request.strip_exponent) if x]
        )
        destinations = open_destinations(request, options)
        for taken in filter(_is_standard_output, destinations):
            raise EinsumError(f"{taken.name} is where the replies go; name another output")
        workspace = stack.enter_context(Workspace(folder_for(destinations)))
        job = open_job(request, options, destinations, stack.enter_context(Inputs(workspace)))
        executable = self._prepare(nameless(job.graph), options)
        execution = Execution(job, executable, workspace, Monitor())
        execution.require_fit(partial(self._prepare, options=options._replace(precision="full")))
        started.peak_bytes, self._previous_was_large = executable.peak_bytes, _is_large(executable)
        result = job.graph.arrays()[RESULT]
        started.reply |= {
            "output": output,
            "shape": job.equation.shape,
            "dtype": destinations[0].dtype or result.dtype,
        }
        sinks: Mapping[str, Sink]
        if self._is_to_hold(destinations):
            sinks = {RESULT: self._held.add(destinations[0], result, started.reply)}
        else:
            started.outputs = [os.path.realpath(x.path) for x in destinations]
            sinks = stack.enter_context(execution.receiving())
        execution.start(sinks, f'"strip_exponent" on line {started.reply["line"]}')
        started.execution = execution

    def _wait_for_files(self, inputs: list[str], outputs: list[str]) -> None:
        """Wait for the earlier jobs whose outputs this one reads or adds to."""
        writing = {path for x in list(self._unfinished.values()) for path in x.outputs}
        if not (writing or self._held.files):
            return
        if any(_leads_to(x, writing | self._held.files.keys()) for x in inputs):
            self._finishing.join()
            self._deliver_held()
        if not writing.isdisjoint(files_named([*inputs, *outputs])):
            self._finishing.join()
        is_two_for_a_held_file = len(outputs) > 1 and not self._held.files.keys().isdisjoint(
            files_named(outputs)
        )
        if is_two_for_a_held_file or self._held.is_read_by(inputs) or self._held.is_changed_by(outputs[0]):
            self._deliver_held()

    def _is_to_hold(self, destinations: Sequence[Destination]) -> bool:
        destination = destinations[0]
        if len(destinations) > 1 or destination.target.is_whole_file:
            return False
        path = os.path.realpath(destination.path)
        return path in self._held.files or self._lines.have_more_for([path])

    def _deliver_held(self) -> None:
        """Deliver the held results. No job runs meanwhile, since it might be reading one of the files."""
        if not self._held.files:
            return
        self._finishing.join()
        with self._held:
            for reply, error in self._held.deliver():
                _fail(reply, error)
        self._held = HeldResults()
        self._answer_waiting()

    def _answer_waiting(self) -> None:
        with uninterrupted():
            while self._unanswered:
                self._answer(self._unanswered.popleft())

    def _finish_all(self) -> None:
        room_for_reply = select.poll()
        room_for_reply.register(1, select.POLLOUT)
        while not self._is_stopped:
            started = self._finishing.get()
            room_for_reply.poll()  # a stop waits for the reply, so that must not wait for its reader
            with transaction():
                self._finish(started)
            self._finishing.task_done()

    def _finish(self, started: _Started) -> None:
        """Deliver a job's output, and reply unless the job is behind one that is held."""
        try:
            if started.execution:
                started.execution.finish()
            started.commit.close()
        except Exception as error:
            _abandon(started, error)
        with uninterrupted():
            if self._is_stopped:
                return
            del self._unfinished[started.reply["line"]]
            if started.is_behind_held:
                self._unanswered.append(started.reply)
            else:
                self._answer(started.reply)

    def _answer(self, reply: Reply) -> None:
        self._all_ok &= reply["ok"]
        try:
            sys.stdout.write(json.dumps(reply) + "\n")
            sys.stdout.flush()
        except OSError as error:  # nobody hears the replies any more
            self._reply_error = error


def _is_large(executable: Executable) -> bool:
    plan = executable.plan
    return _IN_FLIGHT * plan.peak_bytes > (plan.memory_limit or 0) // _MEMORY_PARTS


def _is_standard_output(destination: Destination) -> bool:
    """Return whether an output is standard output under any name, such as /dev/stdout.

    The null device can take both arrays and replies.
    """
    return (
        destination.stream
        and os.path.samestat(os.stat(destination.path), os.fstat(1))
        and destination.path != os.devnull
    )


def _leads_to(text: str, files: Collection[str]) -> bool:
    """Return whether an input may need one of these files through a link, an index or a glob."""
    name = resolve(text)
    if name is None:
        return is_glob(text)
    kind = container_at(name.path)
    if kind not in ("hdf5", "shards"):
        return False
    try:
        with Workspace() as workspace, Inputs(workspace, headers_only=True) as inputs:
            others = files_of(inputs.open(text)).keys() - {os.path.abspath(name.path)}
            inputs.drop_warnings()
    except EinsumError:
        return True  # what it lacks may be on its way
    # HDF5 searches several folders for a link's file, so any new file may change where that leads.
    return any(kind == "hdf5" or os.path.realpath(x) in files for x in others)


def _abandon(started: _Started, error: BaseException) -> None:
    """Unwind a job's files as if it had raised `error`, and make that its reply."""
    try:
        started.commit.__exit__(type(error), error, error.__traceback__)
    except OSError as named:  # `Destination` raises a disk's error again, with the output's name
        error = named
    _fail(started.reply, error)
    started.execution = None


def _fail(reply: Reply, error: BaseException) -> None:
    for key in reply.keys() - {"ok", "line", "id"}:
        del reply[key]
    reply.update(ok=False, error=describe(error))
