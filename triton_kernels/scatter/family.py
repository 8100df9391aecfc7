"""Choose the tile of a scatter, and make its launches: a fill, any sort, and the levels of its sums."""

from typing import NamedTuple

from ...planner.ir.expr import ExprBuilder
from ...planner.ir.indexing import ENTRIES_IN_RUN, POSITION_DTYPE
from ...planner.rounding import ceil_div, power_of_two
from ...planner.steps.contraction import Contraction
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, unestimated
from ..elementwise.family import MapReduceWork, add_elementwise
from ..gpu import WARP, Gpu
from ..launch import Launch, RuntimeInt, Type, variable
from ..modes import PAIR, scalars, size_of
from ..views import numbers_view, pointer, scalar_type
from .sort import add_sort, element_bits

# Neither is measured.
_WARPS = 4
_MOST_COLUMNS = 4 * _WARPS * WARP  # one wide load of float32 for each thread


class RunTiling(NamedTuple):
    """One launch's division of the sorted entries into runs."""

    entries: RuntimeInt
    shift: RuntimeInt  # the bits of an entry below its position
    positions: RuntimeInt  # of the target. An entry that is out of range has this one
    batch_entries: RuntimeInt  # the elements for each index of the modes that the target keeps
    tiles_across: RuntimeInt
    is_batched: bool  # whether there are such modes, as in `y[b,ids[b,t]] += x[b,t]`
    is_first: bool  # whether the source is the scatter's own, and not what a launch has left
    rows: int  # runs in a block
    columns: int
    sum_type: Type
    index_type: Type
    length: int = ENTRIES_IN_RUN


def _columns_of(contraction: Contraction) -> list[int]:
    """Return the modes along which one position serves many elements."""
    return [mode for mode in contraction.kept if not any(x.strides[mode] for x in contraction.operands[1:])]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    contraction = context.contraction
    columns = min(_MOST_COLUMNS, power_of_two(contraction.size(_columns_of(contraction))))
    return unestimated([Choice("scatter", Tile(max(1, _WARPS * WARP // columns), columns, 1, _WARPS))])


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    operands, output, tile = contraction.operands, contraction.output, choice.tile
    axes = [builder.new_mode(extent) for extent, _ in output.lookups]
    source, target = scalars(operands[0], 0), builder.with_lookups(output, len(operands), axes)
    ops = ExprBuilder()
    zeros = ops.expr(ops.number(0, output.dtype))
    add_elementwise(builder, MapReduceWork(zeros, (), (), target, [*contraction.kept, *axes], ()))

    columns = target.fastest_first(_columns_of(contraction))
    batch = [mode for mode in contraction.kept if mode not in columns]
    if len(operands) > 1 + 2 * len(axes):  # it is presorted
        entries = scalars(operands[1 + len(axes)], 1 + len(axes))
        modes = entries.fastest_first([*contraction.summed, *batch])
    else:
        modes = [*source.fastest_first(contraction.summed), *batch]
        entries = builder.dense(POSITION_DTYPE, modes)
        add_sort(builder, list(enumerate(operands))[1:], entries, modes, gpu)

    orders = positions, elements, across = [builder.order(x) for x in (axes[::-1], modes, columns)]
    count, tiles_across = size_of(elements), ceil_div(size_of(across), tile.n)
    tiling = RunTiling(
        entries=variable(count),
        shift=variable(element_bits(count)),
        positions=variable(size_of(positions)),
        batch_entries=variable(contraction.size(contraction.summed)),
        tiles_across=variable(tiles_across),
        is_batched=bool(batch),
        is_first=True,
        rows=tile.m,
        columns=tile.n,
        sum_type=scalar_type(target.dtype),
        index_type=builder.index_type([source, target], orders),
    )
    terms = numbers_view(source, [elements, across], conjugate=operands[0].conjugate)
    sums = numbers_view(target, orders)
    name = f"scatter_{output.dtype}_{tile.m}x{tile.n}"
    while (runs := ceil_div(count, ENTRIES_IN_RUN)) > 1:
        run = builder.new_mode(runs)
        left_entries = builder.dense(POSITION_DTYPE, [run])
        left_sums = builder.dense(target.dtype, [*([PAIR] if PAIR in target.strides else []), *columns, run])
        left = numbers_view(left_sums, [builder.order([run]), across])
        arguments = pointer(entries), terms, sums, pointer(left_entries), left, tiling
        builder.add(
            Launch(
                "scatter.kernel.add_runs",
                name,
                (tiles_across * ceil_div(runs, tile.m), 1),
                arguments,
                tile.warps,
            )
        )
        entries, terms, count = left_entries, left, runs
        tiling = tiling._replace(entries=variable(count), is_first=False)
    last = pointer(entries), terms, sums, None, None, tiling
    builder.add(Launch("scatter.kernel.add_runs", name, (tiles_across, 1), last, tile.warps))
