"""Takes an opened job to its destination, on a device or a cluster."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...planner import saved
from ...planner.errors import EinsumError
from ...planner.plan import Plan, spread
from ...planner.text import plural, show_bytes
from ...runtime.arrays.blocks import Sink, box_bytes, whole
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import Device, wait
from ...runtime.devices.registry import open_device
from ...runtime.execute.executable import Executable
from ...runtime.extras import optional
from ...runtime.reading import read_json
from ..display.progress import Display, note, process_age, show_phases
from ..files.outputs import Destination
from ..options import Planning, Request
from .job import Job, is_written_in_blocks, plan_for, require_room

if TYPE_CHECKING:
    from ...runtime.cluster.client import Cluster
    from ...runtime.execute.checkpoint import Checkpoint

_SLICES_PER_WORKER = 4  # so that a slow worker holds up little of the job. Not measured.
_CHECKPOINT_SLICES = 16  # so that a job that fits in memory also has something to resume from. Not measured.


class Settings(NamedTuple):
    """How to run: the options of `einsum run` that do not say what to compute."""

    planning: Planning
    device: str = "auto"  # or cuda, cuda:N, cpu or interpret; on a cluster, each worker's
    launcher: str = "auto"  # how kernels reach the GPU: one of `registry.LAUNCHERS`
    precision: str = "full"  # one of `options.PRECISIONS`
    verbose: bool = False  # whether to show the device, the plan and the time by phase
    check: bool = False  # whether to compare with NumPy before the result is delivered
    plan_file: str | None = None  # from `einsum plan --save`
    checkpoint: str | None = None  # a folder to keep progress in
    cluster: str | None = None  # a Dask scheduler's address, or "local"
    cluster_timeout: float = 30  # seconds to wait for the scheduler, and for its first worker


class CheckFailed(Exception):
    """Keeps the result from being delivered. The verdict has been printed already."""


def announce_device(name: str, launcher: str) -> Device:
    device, remark = open_device(name, launcher)
    if remark:
        note(remark)
    return device


@contextmanager
def engine_for(settings: Settings) -> Iterator["Device | Cluster"]:
    """What will run the plan: a device of this process, or a cluster."""
    if settings.cluster is None:
        yield open_device(settings.device, settings.launcher).device
        return
    optional("distributed", "cluster")
    from ...runtime.cluster.client import connect

    with connect(settings.cluster, settings.device, settings.launcher, settings.cluster_timeout) as cluster:
        yield cluster


def check_outside_checkpoint(destination: Destination, checkpoint: str) -> None:
    """The checkpoint's folder is locked during the job and removed after it, so it can hold no output."""
    if destination.stream:
        return
    output, folder = Path(destination.path).resolve(), Path(checkpoint).resolve()
    if output.is_relative_to(folder) or folder.is_relative_to(output):
        raise EinsumError(
            f"the output {destination.name} and the checkpoint's folder {checkpoint} lie one inside the "
            "other; give the checkpoint a folder of its own"
        )


def run(
    request: Request, job: Job, destination: Destination, workspace: Workspace, settings: Settings
) -> None:
    destination.check(job.result)
    checkpoint = None
    if settings.checkpoint:
        from ...runtime.execute.checkpoint import Checkpoint

        checkpoint = Checkpoint(settings.checkpoint, job.network, job.sources, settings.precision)
    display = Display(exact=settings.verbose)
    with checkpoint.held() if checkpoint else nullcontext(), engine_for(settings) as engine:
        display.seconds["start"] = process_age() if settings.verbose else 0
        with display.phase("plan"):
            plan = _plan(job, settings, engine, checkpoint)
        if isinstance(engine, Device):
            announce_device(settings.device, settings.launcher)
        if settings.verbose:
            _note_plan(plan, engine)
        with _receiving(job, plan, destination, workspace, settings, checkpoint, display) as sink:
            with display:
                _compute(job, plan, engine, sink, workspace, settings, checkpoint, display)
            if settings.check:
                _check_result(request, job, plan, sink, workspace, settings.precision)
    if display.slices_skipped:
        note(f"resumed: {display.slices_skipped:,} of {plural(plan.slices, 'slice')} were already done")
    if settings.verbose:
        note(f"time: {show_phases(display)}")


def _note_plan(plan: Plan, engine: "Device | Cluster") -> None:
    note(f"device: {engine}")
    note(
        f"plan: {plural(len(plan.stages), 'stage')}, {plural(plan.slices, 'slice')}, "
        f"{show_bytes(plan.peak_bytes)} of tensors at most"
    )


def _check_result(
    request: Request, job: Job, plan: Plan, result: Sink, workspace: Workspace, precision: str
) -> None:
    from .check import check  # few jobs need its many modules

    assert isinstance(result, FileArray)
    passed, verdict = check(request, job, plan, result, workspace, precision)
    note(verdict)
    if not passed:
        raise CheckFailed


def _plan(job: Job, settings: Settings, engine: "Device | Cluster", checkpoint: "Checkpoint | None") -> Plan:
    """The checkpoint's plan, or else that of --plan, or else a new one."""
    free, user_limit = engine.default_limit(), settings.planning.memory_limit
    plan = checkpoint.saved_plan() if checkpoint else None
    if plan is None and settings.plan_file:
        plan = saved.from_json(read_json(settings.plan_file), job.network, settings.plan_file)
    if plan is not None:
        if user_limit and plan.peak_bytes > user_limit:
            raise EinsumError(
                f"the saved plan needs {show_bytes(plan.peak_bytes)}, more than --memory-limit; plan again"
            )
        require_room(plan, free)
        return plan.within(min(x for x in (plan.memory_limit, user_limit, free) if x))
    plan = plan_for(job.network, settings.planning, free)
    slices = 1 if isinstance(engine, Device) else _SLICES_PER_WORKER * engine.size
    if checkpoint:
        slices = max(slices, _CHECKPOINT_SLICES)
    return spread(plan, slices) if slices > 1 else plan


@contextmanager
def _receiving(
    job: Job,
    plan: Plan,
    destination: Destination,
    workspace: Workspace,
    settings: Settings,
    checkpoint: "Checkpoint | None",
    display: Display,
) -> Iterator[Sink]:
    """A sink for the result, delivered if the block ends well. A checkpoint holds it until then."""
    if checkpoint is None:
        seekable = is_written_in_blocks(plan) or settings.check or settings.cluster is not None
        with destination.receiving(job.result, workspace, seekable) as sink:
            yield sink
        return
    checkpoint.begin(plan)
    if checkpoint.remark:
        note(checkpoint.remark)
    file = checkpoint.stage_file(len(plan.stages) - 1, job.result)
    yield file
    with display.phase("write"):
        destination.deliver(file)
    checkpoint.remove()


def _compute(
    job: Job,
    plan: Plan,
    engine: "Device | Cluster",
    sink: Sink,
    workspace: Workspace,
    settings: Settings,
    checkpoint: "Checkpoint | None",
    display: Display,
) -> None:
    spill = checkpoint.stage_file if checkpoint else workspace.spill
    progress = checkpoint.progress if checkpoint else None
    display.begin(plan.slices, _traffic(job))
    if isinstance(engine, Device):
        executable = Executable(plan, engine, settings.precision)
        transfer = executable.start(job.sources, sink, display, spill, progress)
        with display.phase("write"):
            wait(transfer)
    else:
        assert isinstance(sink, FileArray)
        engine.run(plan, job.sources, sink, settings.precision, display, spill, progress)


def _traffic(job: Job) -> int:
    """The bytes of the result and of the inputs. One that is named twice counts once."""
    distinct_inputs = {x.identity: x.operand for x in job.sources}
    return sum(box_bytes(whole(x.shape), x.dtype) for x in (job.result, *distinct_inputs.values()))
