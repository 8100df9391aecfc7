"""Turns a graph into an `Executable`: opens an engine, plans for its memory, and refuses an endless job."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING

from ..planner.einsum_plan import TooLarge
from ..planner.errors import EinsumError
from ..planner.ir.graph import Graph
from ..planner.memory.slicing import MAX_SLICES, STEP_SECONDS, steps_seconds
from ..planner.options import Options
from ..planner.plan import GraphPlan, make_plan
from ..planner.size_classes import class_graph
from ..planner.target import H200
from ..planner.text import show_bytes, show_count, show_seconds
from .devices.base import Device
from .devices.registry import open_device
from .execute.engine import Engine, InPlace, OneDevice, Replanned
from .execute.executable import Executable
from .extras import optional

if TYPE_CHECKING:
    from .execute.checkpoint import Checkpoint

_CHECKPOINT_SLICES = 16  # so that a job that fits in memory also has something to resume from. Not measured.
# A few cores do about 50 billion multiply-adds of float32, and stream about 4 GB, in a second. Not fitted.
_CPU_SLOWDOWN = 900
_WARNING_SECONDS = 600
_CACHED_JOBS = 512  # bounds the memory of a process that keeps meeting new shapes. Not measured.
_ENDLESS_SECONDS = 365 * 86400  # nobody waits for so long with nothing saved
_MOST_SLICES = 1 << 62  # Python's ranges, and a checkpoint's positions, count in 64 bits


@contextmanager
def open_engine(options: Options) -> Iterator[Engine]:
    """Open the device or the cluster that the options name."""
    if options.cluster is None:
        yield OneDevice(*open_device(options.device, options.launcher))
        return
    optional("distributed", "cluster")
    from .cluster.client import connect

    with connect(options.cluster, options.device, options.launcher, options.cluster_timeout) as cluster:
        yield cluster


def prepare(
    graph: Graph, options: Options, engine: Engine, checkpoint: "Checkpoint | None" = None
) -> Executable:
    """Return a graph's executable. It follows the checkpoint's plan, or else the saved one, or a new one.

    >>> import numpy as np
    >>> from triton_einsum.planner.ir.build import RESULT, Arguments, einsum_graph
    >>> from triton_einsum.planner.language.binding import network_of
    >>> from triton_einsum.runtime.arrays.blocks import MemoryArray
    >>> sources = Arguments((np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([10.0, 1.0]))).map(MemoryArray)
    >>> graph = einsum_graph(network_of("ij,j->i", [x.operand for x in sources.operands], "float64"))
    >>> options, result = Options(device="cpu"), np.empty(2)
    >>> with open_engine(options) as engine:
    ...     prepare(graph, options, engine).run(sources.by_name(), {RESULT: MemoryArray(result)})
    >>> result.tolist()
    [12.0, 34.0]
    """
    free = engine.default_limit()
    if isinstance(engine, OneDevice) and engine.device.block_bytes:
        options = options._replace(block_bytes=engine.device.block_bytes)
    if resumed := checkpoint and checkpoint.saved_plan():
        plan = _followed(resumed, options, free)
    else:
        plan = plan_for(graph, options, free, in_files=engine.needs_files or checkpoint is not None)
        slices = max(engine.slices, _CHECKPOINT_SLICES if checkpoint else 1)
        if slices > 1 and not options.saved_plan:
            plan = plan.spread(slices)
    if plan.slices > len(plan.parts):  # a job that fits in memory is not that long
        require_feasible_duration(plan, engine, meant=bool(options.checkpoint or options.cluster))
    return Executable(plan, engine, options)


@lru_cache(_CACHED_JOBS)
def cached(graph: Graph, options: Options, device: Device) -> Replanned[Executable]:
    """Return the process's one executable of a streamed graph, which follows the device's free memory.

    An entry has no lock. Use it from one thread, or under `exclusively`.
    """
    return Replanned(device, partial(prepare, graph, options))


def prepare_in_place(
    graph: Graph, options: Options, device: Device
) -> tuple[Executable, dict[int, int] | None]:
    """Return the executable for arrays that lie on the device, and the sizes to give to its `bind`."""
    found = class_graph(graph, options)
    if found and (executable := _class_executable(found[0], options, device)):
        return executable, found[1]
    return prepare(graph, options, InPlace(device)), None


@lru_cache(_CACHED_JOBS)
def _class_executable(graph: Graph, options: Options, device: Device) -> Executable | None:
    """Return the executable of a size class, or None if each of its graphs must be planned by itself."""
    try:
        executable = prepare(graph, options, InPlace(device))
    except EinsumError:  # which the caller meets again, with the true sizes in its message
        return None
    return executable if executable.is_resident else None


def plan_for(graph: Graph, options: Options, free: int | None = None, in_files: bool = False) -> GraphPlan:
    """Return the saved plan or a new one. `free` is the engine's limit, which holds if the user sets none."""
    if options.saved_plan and graph.nodes[0].op.is_scaled:
        options = _for_scaled_steps(graph, options, free)
    if options.saved_plan:
        from .plan_files import load_plan

        return _followed(load_plan(options.saved_plan, graph, in_files), options, free)
    try:
        plan = make_plan(graph, options._replace(memory_limit=options.memory_limit or free), in_files)
    except TooLarge as error:
        if options.memory_limit or free is None:
            raise
        raise _no_room(error.least, free, "even when sliced") from None
    _require_room(plan, free)
    return plan


def _for_scaled_steps(graph: Graph, options: Options, free: int | None) -> Options:
    """Return options with the saved plan's path and limit. Its slices were for steps with less memory."""
    from ..planner.transforms.exponent import unstripped
    from .plan_files import load_plan

    assert options.saved_plan
    saved = load_plan(options.saved_plan, unstripped(graph))
    limit = min((x for x in (saved.memory_limit, options.memory_limit) if x), default=None)
    limit = limit and min(limit, free or limit)
    return options._replace(saved_plan=None, path=saved.only.path, memory_limit=limit)


def _followed(plan: GraphPlan, options: Options, free: int | None) -> GraphPlan:
    """Return a stored plan under the present limits, or refuse it if it needs more memory than they allow."""
    limit = options.memory_limit
    made_for_it = limit and plan.memory_limit and plan.memory_limit <= limit
    if limit and plan.peak_bytes > limit and not made_for_it:
        raise EinsumError(
            f"the saved plan needs {show_bytes(plan.peak_bytes)}, more than the memory limit; plan again"
        )
    _require_room(plan, free)
    return plan.within(min((x for x in (plan.memory_limit, limit, free) if x), default=None))


def _require_room(plan: GraphPlan, free: int | None) -> None:
    if free is not None and plan.peak_bytes > free:
        raise _no_room(plan.peak_bytes, free, "under this memory limit")


def _no_room(needed: int, free: int, how: str) -> EinsumError:
    return EinsumError(
        f"the job does not fit {how}: it needs {needed} bytes ({show_bytes(needed)}), "
        f"and the device has {free} bytes ({show_bytes(free)}) free"
    )


def _estimate(plan: GraphPlan, engine: Engine) -> tuple[float, str]:
    """Return a rough running time without file traffic, in seconds and in words."""
    on_cpu = isinstance(engine, OneDevice) and not engine.device.name.startswith("cuda")
    target = H200.slowed(_CPU_SLOWDOWN if on_cpu else 1, launch_seconds=STEP_SECONDS)
    seconds = sum(steps_seconds(x.stage, target) for x in plan.stages)
    place = "a CPU" if on_cpu else "one H200"
    return (
        seconds,
        f"its {show_count(plan.slices)} slices would take roughly {show_seconds(seconds)} on {place}",
    )


def long_job_warning(plan: GraphPlan, engine: Engine) -> str:
    """Return a warning if the job is long, or else an empty string."""
    seconds, words = _estimate(plan, engine)
    return f"this is a long job: {words}" if seconds > _WARNING_SECONDS else ""


def require_feasible_duration(plan: GraphPlan, engine: Engine, meant: bool) -> None:
    """Refuse a job of years, or of millions of slices. A checkpoint or a cluster shows that it is `meant`."""
    seconds, words = _estimate(plan, engine)
    if plan.slices > _MOST_SLICES:
        raise EinsumError(f"the job is too long to run: {words}")
    most_in_a_stage = max(x.stage.slice_count for x in plan.stages)
    if (seconds > _ENDLESS_SECONDS or most_in_a_stage > MAX_SLICES) and not meant:
        raise EinsumError(
            f"the job is too long: {words}; only the command's --checkpoint or --cluster starts it"
        )
