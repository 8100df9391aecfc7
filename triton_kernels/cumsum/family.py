"""Choose the tile and the split of a cumulative sum, and make its launches.

With few outputs the terms are split: one launch sums each split, one scans those totals, and one starts each
split from the total before it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import double, itemsize
from ...planner.rounding import ceil_div, power_of_two
from ...planner.steps.contraction import Contraction
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, unestimated
from ..gpu import WARP, Gpu
from ..launch import KernelView, Launch, RuntimeInt, Type, variable
from ..modes import PAIR, ScalarTensor, size_of
from ..views import numbers_view, scalar_type

# None of these is measured.
_WARPS = 4
_AREA = 8 * _WARPS * WARP  # two wide loads of float32 for each thread
_LEAST_TERMS = 8  # of a tile whose outputs are contiguous, so that the wider carry costs little
_FILLING_BLOCKS = 8  # for each multiprocessor
_LEAST_STEPS = 4  # in a split, since splitting reads the terms twice


class CumulativeWork(NamedTuple):
    """The running sums of a source along the mode `terms`, for each index of the modes `outputs`."""

    source: ScalarTensor
    target: ScalarTensor
    outputs: Sequence[int]
    terms: int
    conjugate: bool = False

    def terms_are_fast(self) -> bool:
        return self.source.fastest_first([self.terms, *self.outputs])[0] == self.terms


class CumulativeTiling(NamedTuple):
    """A block's part of the running sums."""

    outputs: int  # in a block
    terms: int  # of each output, in one step
    terms_axis: int  # 1 where the terms are the faster in memory
    steps: RuntimeInt  # that take them all
    steps_in_split: RuntimeInt
    sum_type: Type  # within a tile
    carry_type: Type  # from tile to tile. For float32 it is float64, or a long sum would lose its late terms
    index_type: Type


def _work_of(builder: LaunchBuilder, contraction: Contraction) -> CumulativeWork:
    mode = builder.new_mode(contraction.output.lookups[0][0])
    tensors = [builder.with_lookups(x, slot, [mode]) for slot, x in enumerate(contraction.tensors)]
    if contraction.action == "reverse cumsum":
        last = builder.extents[mode] - 1
        tensors = [
            x._replace(strides={**x.strides, mode: -x.stride(mode)}, offset=last * x.stride(mode))
            for x in tensors
        ]
    source, target = tensors
    return CumulativeWork(source, target, contraction.kept, mode, contraction.operands[0].conjugate)


def choices(context: LoweringContext) -> list[KernelVerdict]:
    builder = LaunchBuilder(context.contraction)
    return unestimated(
        [choice_for(builder, _work_of(builder, context.contraction), context.gpu, context.scratch)]
    )


def choice_for(builder: LaunchBuilder, work: CumulativeWork, gpu: Gpu, scratch: int) -> Choice:
    """Return a tile that is long where the source is contiguous, and enough splits to fill the GPU."""
    outputs, terms = builder.size(work.outputs), builder.extents[work.terms]
    if work.terms_are_fast():
        k = min(_AREA, power_of_two(terms))
    else:
        k = min(power_of_two(terms), max(_LEAST_TERMS, _AREA // power_of_two(outputs)))
    tile = Tile(min(_AREA // k, power_of_two(outputs)), 1, k, _WARPS)
    wanted = _FILLING_BLOCKS * gpu.multiprocessors // ceil_div(outputs, tile.m)
    room = scratch // (outputs * itemsize("complex128"))
    steps = ceil_div(terms, k)
    splits = max(1, min(wanted, steps // _LEAST_STEPS, room))
    return Choice("cumsum", tile, ceil_div(steps, ceil_div(steps, splits)))


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    add_cumulative_sum(builder, _work_of(builder, contraction), choice, gpu)


def add_cumulative_sum(builder: LaunchBuilder, work: CumulativeWork, choice: Choice, gpu: Gpu) -> None:
    """Add the launches of some running sums. The target may be the source's own memory."""
    tile, dtype = choice.tile, work.target.dtype
    outputs = builder.order(work.source.fastest_first(work.outputs))
    orders = [outputs, builder.order([work.terms])]
    steps = ceil_div(builder.extents[work.terms], tile.k)
    source = numbers_view(work.source, orders, conjugate=work.conjugate)

    def launch(name: str, target: KernelView | None, totals: KernelView | None) -> None:
        tiling = CumulativeTiling(
            tile.m,
            tile.k,
            int(work.terms_are_fast()),
            variable(steps),
            variable(ceil_div(steps, choice.splits)),
            scalar_type(dtype),
            scalar_type(double(dtype)),
            builder.index_type([work.source, work.target], orders),
        )
        grid = ceil_div(size_of(outputs), tile.m), choice.splits
        name = f"{name}_{dtype}_{tile.m}x{tile.k}"
        builder.add(
            Launch("cumsum.kernel.cumulative_sum", name, grid, (source, target, totals, tiling), tile.warps)
        )

    if choice.splits == 1:
        return launch("cumsum", numbers_view(work.target, orders), None)
    split = builder.new_mode(choice.splits)
    totals = builder.dense(
        double(dtype), [*([PAIR] if PAIR in work.target.strides else []), split, *work.outputs]
    )
    totals_view = numbers_view(totals, [outputs, builder.order([split])])
    launch("cumsum_totals", None, totals_view)
    of_totals = CumulativeWork(totals, totals, work.outputs, split)
    add_cumulative_sum(builder, of_totals, choice_for(builder, of_totals, gpu, scratch=0), gpu)
    launch("cumsum", numbers_view(work.target, orders), totals_view)
