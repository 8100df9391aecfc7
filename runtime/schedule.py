"""Lowers a stage to its schedule: the steps as a device is given them, as plain data.

`lower_stage` is the one place that decides each step's strides, scratch, expected runs and batching.
The interpreter runs a schedule. `plan`, `--explain`, `--emit`, `profile` and `cache warm` only read it.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import NamedTuple

from ..planner.memory.stage import Layout, Stage
from ..planner.options import KernelOptions, Options
from ..planner.rounding import round_up
from ..planner.steps.contraction import ALIGNMENT, SPARE_SCRATCH, Contraction
from ..planner.steps.step import StageStep
from .arrays.blocks import PIECE_BYTES

ARENA_ALIGNMENT = 128  # bytes, for each tensor of a command list: one cache line of a GPU, and two of a CPU
_MOST_POINTS = 2**63  # of a step's loop nest, since the kernels' indices have 64 bits

# None of these is measured.
FEWEST_BATCHED = 4  # steps; fewer would not repay the upload of their table
_SMALL_BYTES = 512 << 10  # of a batched step's output, which is more than any tiny step has
_FEWEST_BUNDLED = 8  # inputs, as many as a device has transfer threads
_BUNDLED_BYTES = 16 << 10  # of an input, which then takes less time to read than its transfer takes to start


class LoweredStep(NamedTuple):
    """One step, with everything that its kernel is chosen by."""

    step: StageStep
    contraction: Contraction
    options: KernelOptions
    scratch: int  # the most bytes that it may use beside its tensors
    runs: int  # in one run of its stage, over all the slices
    expected_runs: (
        float  # over which a compile is amortised. Equal steps share kernels, and so count together
    )
    output_bytes: int
    live_bytes: int  # that are held while it runs, beside its scratch
    frees: tuple[int, ...]  # the tensors that nothing reads afterwards
    batched: bool = False  # whether it is small, and runs from a command list as early as it can
    grouped: bool = False  # whether it is also tiny, and shares a launch with others
    offsets: tuple[int, ...] = ()  # where it reads views, the bytes to add to each of its tensors' addresses

    @property
    def tensors(self) -> tuple[int, ...]:
        """The stage's tensors whose addresses it takes, with the output last."""
        return (*self.step.reads, self.step.output)

    @property
    def is_empty(self) -> bool:
        return 0 in self.contraction.extents

    @property
    def is_too_large(self) -> bool:
        return prod(self.contraction.extents) >= _MOST_POINTS


class Schedule(NamedTuple):
    """The lowered steps of one slice of a stage, numbered as in `Stage.order`.

    >>> from triton_einsum.planner.einsum_plan import plan_einsum
    >>> from triton_einsum.planner.ir.network import Operand
    >>> from triton_einsum.planner.language.binding import network_of
    >>> network = network_of("ab,bc,cd->ad", [Operand((8, 8), "float32")] * 3, "float32")
    >>> ((_, _, stage),) = plan_einsum(network, Options()).stages
    >>> for x in lower_stage(stage, 4096, Options(runs=10), batches=False).steps:
    ...     print(x.tensors, x.frees, x.live_bytes, x.scratch, x.expected_runs)
    (0, 1, 3) (0, 1) 1024 3072 10
    (3, 2, 4) (3, 2) 768 3328 10
    """

    stage: Stage
    steps: tuple[LoweredStep, ...]

    def batches(self, numbers: Sequence[int]) -> Iterator[list[int]]:
        """Yield the steps with these numbers in running order: a large one alone, and small ones together.

        Large steps keep their order, on which the peak memory depends. A batch comes before the first and
        after each, and has the small steps that can run by then.
        """
        large: list[int] = []
        batches: list[list[int]] = [[]]
        ready: dict[int, int] = {}  # the first batch that may use each tensor that was written
        for number in numbers:
            step = self.steps[number]
            if step.batched:
                batch = ready[step.tensors[-1]] = max(ready.get(x, 0) for x in step.tensors)
                batches[batch].append(number)
            else:
                ready[step.tensors[-1]] = len(batches)
                large.append(number)
                batches.append([])
        yield from filter(None, batches[:1])
        for number, after in zip(large, batches[1:]):
            yield from filter(None, ([number], after))


def lower_stage(
    stage: Stage,
    limit: int | None,
    options: Options,
    batches: bool = True,
    extents: Sequence[int] = (),
    layouts: dict[int, Layout] | None = None,
    fewest_batched: int = FEWEST_BATCHED,
) -> Schedule:
    """Return the schedule of a slice with these extents, or by default of a full one.

    `batches` says that the device batches small steps, as a GPU does. `layouts` has the inputs that are on
    the device already. A stage that will share a command list with others may lower `fewest_batched`.
    """
    contractions = stage.contractions(extents, layouts)
    batching = _choose_batching(stage, contractions, limit, fewest_batched) if batches else _Batching()
    total_runs: Counter[Contraction] = Counter()
    for contraction, runs in zip(contractions, stage.step_runs):
        total_runs[contraction] += runs
    peak, steps = stage.peak_bytes, []
    for number, (step, contraction) in enumerate(zip(stage.order, contractions)):
        live, batched = stage.live_bytes[number], number in batching.batched
        scratch, work = contraction.scratch_limit, stage.work_bytes[number]
        if limit is not None:  # a batched step may run at the stage's peak, wherever that lies
            scratch = max(0, min(scratch, limit - batching.bytes - (peak if batched else live)))
        lowered = LoweredStep(
            step,
            contraction,
            options.for_kernels,
            scratch + work,
            runs=stage.step_runs[number],
            expected_runs=options.expected_runs * total_runs[contraction],
            output_bytes=stage.bytes_of(step.output, extents or stage.extents),
            live_bytes=live - work + batching.bytes,
            frees=tuple(x for x in stage.last_reads[number] if x not in stage.reused),
            batched=batched,
            grouped=number in batching.grouped and options.expected_runs < inf,  # or each has its own kernel
        )
        if stage.windows:
            offsets = tuple(stage.offset(x, extents or stage.extents, layouts or {}) for x in lowered.tensors)
            lowered = lowered._replace(offsets=offsets if any(offsets) else ())
        steps.append(lowered)
    return Schedule(stage, tuple(steps))


def bundled_inputs(stage: Stage, limit: int | None) -> tuple[list[int], int]:
    """Return the small inputs that share one transfer, and the bytes that this may add to the peak.

    A bundle is freed only with the last of its inputs, and the next slice's arrives beside it.
    """
    if len(stage.steps.inputs) < _FEWEST_BUNDLED:
        return [], 0
    room = PIECE_BYTES if limit is None else min(PIECE_BYTES, (limit - stage.peak_bytes) // 8)
    nodes, held = [], 0
    for node in stage.used_inputs:
        size = round_up(stage.sizes[node], ALIGNMENT)
        if 0 < size <= min(_BUNDLED_BYTES, room - held):
            nodes.append(node)
            held += size
    return (nodes, 2 * held) if len(nodes) >= _FEWEST_BUNDLED else ([], 0)


class _Batching(NamedTuple):
    """The numbers of the steps that are batched, and of those that are also grouped."""

    batched: frozenset[int] = frozenset()
    grouped: frozenset[int] = frozenset()
    bytes: int = 0  # beside the stage's live tensors: the batched steps' outputs, their tables, and bundles


def _choose_batching(stage: Stage, steps: Sequence[Contraction], limit: int | None, fewest: int) -> _Batching:
    """Batch the smallest steps first, within half of the memory that the limit leaves."""
    _, bundles = bundled_inputs(stage, limit)
    if len(stage.steps.body) < fewest or stage.network.is_scaled:
        return _Batching(bytes=bundles)
    from ..triton_kernels.tiny.family import table_bytes, tiny_dtype, tiny_dtypes

    room = SPARE_SCRATCH if limit is None else min(SPARE_SCRATCH, (limit - stage.peak_bytes) // 2)
    # There is a table for each loop that may advance, and for each shape that a slice has.
    cut_short = sum(stage.network.extents[label] % chunk > 0 for label, chunk in stage.slices)
    tables = (len(stage.slices) + 1) << cut_short
    batched, grouped, held = [], [], bundles
    for size, number in sorted((stage.sizes[step.output], i) for i, step in enumerate(stage.order)):
        if size > _SMALL_BYTES:
            break
        reads_view = not stage.windows.keys().isdisjoint(stage.order[number].reads)  # a table has no offsets
        is_tiny = tiny_dtype(steps[number]) in tiny_dtypes(stage.network.dtype) and not reads_view
        needed = round_up(size, ARENA_ALIGNMENT) + (tables * table_bytes(steps[number]) if is_tiny else 0)
        if size and held + needed <= room:
            held += needed
            batched.append(number)
            grouped += [number] if is_tiny else []
    if sum(number in stage.body for number in batched) < fewest:
        return _Batching(bytes=bundles)
    if sum(number in stage.body for number in grouped) < fewest:
        grouped = []
    return _Batching(frozenset(batched), frozenset(grouped), held)
