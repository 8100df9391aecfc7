"""Choose a register-blocked product's tile, split and packing by heuristics, and make its launches."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from ...planner.dtypes import double, itemsize
from ...planner.ir.expr import ExprBuilder, ScalarExpr
from ...planner.rounding import ceil_div, power_of_two, round_up
from ...planner.steps.contraction import ALIGNMENT, Contraction, dense_strides
from ...planner.target import SHAPES_NEEDED, suits_blocked
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, LoweringContext, Tile, unestimated
from ..elementwise.family import (
    REGISTER_BYTES,
    MapReduceWork,
    as_sum,
    combine,
    fastest_mode,
    number_type,
    registers_of,
    work_of,
)
from ..gpu import WARP, Gpu
from ..launch import KernelView, Launch, RuntimeInt, Type, variable
from ..modes import PAIR, SPLIT, Digit, Order, ScalarTensor, modes_of, runs, size_of, vector_width
from ..transpose.family import transpose
from ..views import numbers_view

_FULL_SIDE = 128  # a tile is no longer, so more rows or columns bring no more reuse


class Sides(NamedTuple):
    """The output's modes, divided so that no operand that changes along the sum has both rows and columns.

    In `sum((X[b,p,k] - Y[b,q,k]) ** 2, k)`, the batch is b, the rows are p and the columns are q. An operand
    `W[p,q]` would change nothing, since it is loaded only once.
    """

    batch: list[int]
    rows: list[int]
    columns: list[int]  # where the target's fastest mode is, if it is not in the batch


def sides_of(contraction: Contraction) -> Sides:
    """Return the division of the output's modes that reuses operands the most. A side may be empty."""
    streamed = [
        x.strides for x in contraction.operands if any(x.strides[mode] for mode in contraction.summed)
    ]
    kept = sorted(contraction.kept, key=lambda mode: abs(contraction.output.strides[mode]))
    holders = {mode: {i for i, strides in enumerate(streamed) if strides[mode]} for mode in kept}

    def around(own: set[int]) -> Sides:
        """Put these operands on one side, and the others on the other."""
        first = [mode for mode in kept if holders[mode] and holders[mode] <= own]
        second = [mode for mode in kept if holders[mode].isdisjoint(own)]
        batch = [mode for mode in kept if mode not in first + second]
        first_is_faster = next((mode in first for mode in kept if mode not in batch), False)
        return Sides(batch, second, first) if first_is_faster else Sides(batch, first, second)

    def loads_per_term(sides: Sides) -> float:
        return sum(1 / min(_FULL_SIDE, contraction.size(side)) for side in (sides.rows, sides.columns))

    return min(map(around, holders.values()), key=loads_per_term, default=Sides([], [], []))


def product_work(contraction: Contraction, sides: Sides) -> MapReduceWork:
    return work_of(contraction, contraction.expr or _product_expr(contraction, sides))


def _product_expr(contraction: Contraction, sides: Sides) -> ScalarExpr:
    """Return the expression of an ordinary product.

    Each side's factors are multiplied first, since that is done once for a whole row or column.
    """
    dtype = contraction.compute
    if dtype == "float64":
        dtype = double(contraction.output.dtype)
    elif dtype != "bool":  # sums wrap alike in any wider type
        dtype = "int64" if itemsize(dtype) == 8 else "int32"
    ops = ExprBuilder()

    def product(factors: list[int]) -> int:
        return reduce(lambda a, b: ops.apply("multiply", dtype, a, b), factors)

    by_sides: dict[tuple[bool, ...], list[int]] = {}
    for i, operand in enumerate(contraction.operands):
        has = tuple(any(operand.strides[mode] for mode in side) for side in (sides.rows, sides.columns))
        by_sides.setdefault(has, []).append(ops.read(i, dtype))
    return ops.expr(product([product(by_sides[has]) for has in sorted(by_sides)]))


def has_any(tensor: ScalarTensor, modes: list[int]) -> bool:
    return any(map(tensor.stride, modes))


def streamed_on(builder: LaunchBuilder, work: MapReduceWork, side: list[int]) -> list[ScalarTensor]:
    """Return the side's operands that change from term to term, the largest first."""
    found = [x for x in work.operands if has_any(x, side) and has_any(x, list(work.terms))]
    return sorted(found, key=builder.bytes_of, reverse=True)


class PackedLines(NamedTuple):
    tensor: ScalarTensor  # in scratch
    side: Order  # to address it by, in place of the side's modes


def widest_load(tensor: ScalarTensor) -> int:
    """Return the most numbers that a thread can load at once. Each takes at least a register."""
    return 1 if PAIR in tensor.strides else ALIGNMENT // max(REGISTER_BYTES, itemsize(tensor.dtype))


def load_width(builder: LaunchBuilder, tensor: ScalarTensor, side: Order) -> int:
    """Return how many numbers along a side one load takes, in the tensor's own layout."""
    others = [[x] for x in builder.order(tensor.strides) if x.mode not in modes_of(side)]
    fast, width = vector_width(tensor, [runs(tensor, order) for order in (side, *others)])
    return min(width, widest_load(tensor)) if fast == 0 else 1


def packed_bytes(builder: LaunchBuilder, tensor: ScalarTensor, side: list[int]) -> int:
    length = builder.size(mode for mode in side if tensor.stride(mode))
    lines = builder.size(mode for mode in tensor.strides if mode not in (*side, PAIR))
    return lines * round_up(length, widest_load(tensor)) * itemsize(number_type(tensor))


def pack(builder: LaunchBuilder, tensor: ScalarTensor, side: Order, terms: Order) -> PackedLines:
    """Copy an operand with its side's modes fastest, so that a thread loads several rows at once.

    Lines are padded to whole loads. The padding is never written, since what comes of it is never stored.
    """
    line = [mode for mode in (PAIR, *modes_of(side)) if tensor.stride(mode)]
    outer = [mode for mode in dict.fromkeys([*modes_of(terms), *tensor.strides]) if tensor.stride(mode)]
    outer = [mode for mode in outer if mode not in line]
    pitch = round_up(builder.size(line), widest_load(tensor))
    outer_strides = {mode: pitch * stride for mode, stride in dense_strides(builder.extents, outer).items()}
    strides = dense_strides(builder.extents, line) | outer_strides
    packed = builder.scratch(tensor.dtype, strides, pitch * builder.size(outer))
    transpose(builder, tensor, packed, list(strides), name="pack")
    if line != modes_of(side):
        return PackedLines(packed, side)
    padded = builder.new_mode(pitch)
    return PackedLines(packed._replace(strides={padded: 1} | outer_strides), builder.order([padded]))


# None of these is measured.
_AREAS = (64, 32, 16, 8, 4)  # of a thread's patch
_SMALL_AREA = 16  # where larger patches would leave multiprocessors idle
_MOST_REGISTERS = 128  # for accumulators and operands. With addresses, three blocks then fit a multiprocessor
_MOST_LENGTH = 1024  # machine instructions for one term of a whole patch; compiling takes time for each
_WARPS = 4
_FILLING_BLOCKS = 3  # for each multiprocessor
# Terms for each accumulator in a patch. Large patches need long sums to pay for storing partial results.
# Small ones are for small products, where a block would otherwise wait for each of many loads in turn.
_LEAST_TERMS_IN_SPLIT = 2
_LEAST_SCATTERED_TERMS = 64  # a shorter sum cannot pay for stores that each take a sector of their own
_LEAST_PACKED_WORK = 1 << 24  # terms in all: fewer take less time than one more launch
_LEAST_REREADS = 128  # of an operand that is packed only to widen its loads

SUM_BLOCK = 128  # additions in a row before a float32 partial sum moves to the accumulator


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for a product that is large enough to reuse its loads, the default first."""
    contraction, gpu = context.contraction, context.gpu
    if contraction.is_product and contraction.compute == "float64" and gpu.float64_dot:
        return [Excluded("blocked", "takes float64 only where Triton has no dot for it", is_obvious=True)]
    sides = sides_of(contraction)
    batch, m, n, k = map(contraction.size, (*sides, contraction.summed))
    if not suits_blocked(m, n, k):
        is_no_product = len(contraction.operands) < 2 or not contraction.summed
        return [Excluded("blocked", SHAPES_NEEDED["blocked"], is_obvious=is_no_product)]
    fastest = min(contraction.kept, key=lambda mode: abs(contraction.output.strides[mode]))
    if fastest in sides.batch and k < _LEAST_SCATTERED_TERMS:
        reason = f"needs K of at least {_LEAST_SCATTERED_TERMS} where the batch is the result's fastest axis"
        return [Excluded("blocked", reason)]
    builder, work = LaunchBuilder(contraction), product_work(contraction, sides)
    areas = [area for area in _AREAS if _fits(builder, work, sides, area)]
    if not areas:  # so much work on each term leaves little to gain from reusing loads
        return [Excluded("blocked", "needs too many registers or instructions for each term")]
    pack, scratch = _packing(builder, work, sides, context.scratch)
    filling = _FILLING_BLOCKS * gpu.multiprocessors

    def tiles_of(tile: Tile) -> int:
        return batch * ceil_div(m, tile.m) * ceil_div(n, tile.n)

    def choice_for(area: int, warps: int) -> Choice:
        tile = _tile(m, n, area, warps)
        room = scratch // (batch * m * n * itemsize(work.expr.dtype))
        splits = min(filling // tiles_of(tile), k // (_LEAST_TERMS_IN_SPLIT * area), room)
        return Choice("blocked", tile, max(1, splits), pack=pack)

    large, small = choice_for(areas[0], _WARPS), choice_for(min(areas[0], _SMALL_AREA), _WARPS)
    is_busy = tiles_of(large.tile) * large.splits >= gpu.multiprocessors
    default = large if is_busy and m * n >= WARP * areas[0] else small
    others = [choice_for(area, warps) for area in areas[:2] for warps in (_WARPS, 2 * _WARPS)]
    return unestimated(dict.fromkeys([default, *others, small, default._replace(pack=(False, False))]))


def patch_of(tile: Tile) -> tuple[int, int]:
    """Return a thread's rows and columns, as square as the tile allows."""
    area = tile.m * tile.n // (tile.warps * WARP)
    columns = min(tile.n, max(_side_of(area), area // tile.m))
    return area // columns, columns


def has_chains(builder: LaunchBuilder, work: MapReduceWork) -> bool:
    return work.loses_late_terms and builder.size(work.terms) > 2 * SUM_BLOCK


def _side_of(area: int) -> int:
    """Return the longer side of the squarest rectangle with this area."""
    return 1 << (area.bit_length() // 2)


def _fits(builder: LaunchBuilder, work: MapReduceWork, sides: Sides, area: int) -> bool:
    """Return whether a thread has the registers for a patch of this area, and its code stays short."""
    registers = area * work.accumulator_registers * (2 if has_chains(builder, work) else 1)
    for operand in work.operands:
        numbers = (1, _side_of(area), area)[has_any(operand, sides.rows) + has_any(operand, sides.columns)]
        copies = 2 if has_any(operand, list(work.terms)) else 1  # the next term's are on their way
        registers += numbers * copies * registers_of(number_type(operand))
    return registers <= _MOST_REGISTERS and area * work.term_length <= _MOST_LENGTH


def _tile(m: int, n: int, area: int, warps: int) -> Tile:
    """Return a tile that is as square as the product allows, since that reads the least from L2."""
    m, n = power_of_two(m), power_of_two(n)
    warps = min(warps, max(1, m * n // (WARP * area)))
    outputs = warps * WARP * area
    columns = min(n, max(_side_of(outputs), outputs // m))
    return Tile(outputs // columns, columns, 1, warps)


def _packing(
    builder: LaunchBuilder, work: MapReduceWork, sides: Sides, scratch: int
) -> tuple[tuple[bool, bool], int]:
    """Return whether the rows' and the columns' operands are packed, and the scratch that this leaves."""
    packs = []
    for side, other in ((sides.rows, sides.columns), (sides.columns, sides.rows)):
        operands = streamed_on(builder, work, side)
        needed = sum(packed_bytes(builder, x, side) for x in operands)
        is_long = builder.size([*work.outputs, *work.terms]) >= _LEAST_PACKED_WORK
        packs.append(
            is_long and needed <= scratch and _loads_poorly(builder, work, side, builder.size(other))
        )
        scratch -= needed if packs[-1] else 0
    return (packs[0], packs[1]), scratch


def _loads_poorly(builder: LaunchBuilder, work: MapReduceWork, side: list[int], rereads: int) -> bool:
    """Return whether each of a warp's threads would load its own cache line, or a number at a time."""
    operands = streamed_on(builder, work, side)
    if not operands:
        return False
    order = builder.order(operands[0].fastest_first(side))
    for operand in operands:
        if fastest_mode(operand, [mode for mode in operand.strides if mode != PAIR]) != order[0].mode:
            return True
        if rereads >= _LEAST_REREADS and load_width(builder, operand, order) < widest_load(operand):
            return True
    return False


# Two terms in a turn spare moving the next term's operands into place, which only a short term would notice.
_MOST_UNROLLED_LENGTH = 256


class ThreadLayout(NamedTuple):
    """The way in which one side of a tile is dealt to threads: in runs, each thread in turn.

    With `ThreadLayout(threads=16, patch=8, run=4)`, thread 1 has the indices 4 to 7 and 68 to 71 of 128. A
    warp's loads then leave no gaps.
    """

    threads: int
    patch: int  # indices for each
    run: int  # of those, how many are neighbours


class BlockedTiling(NamedTuple):
    """The division of products into blocks and threads."""

    rows: ThreadLayout
    columns: ThreadLayout
    tiles_m: RuntimeInt  # tiles along each side of a product
    tiles_n: RuntimeInt
    terms: RuntimeInt  # in each sum
    share: RuntimeInt  # of those, for one block
    unrolled: int  # terms in one turn of the loop
    chain: int | None  # terms in each block of a long float32 sum's blocked summation
    index_type: Type


class BlockedOperand(NamedTuple):
    """A thread's part of an operand: `rows` x `columns` numbers, loaded `width` at a time."""

    view: KernelView  # by batch, rows, columns and terms
    rows: int  # the patch's, or 1 if the operand has none
    columns: int
    width: int  # along the columns, if it has any
    is_streamed: bool  # whether it changes from term to term


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    sides = sides_of(contraction)
    work = product_work(contraction, sides)
    share = ceil_div(builder.size(work.terms), choice.splits)
    splits = ceil_div(builder.size(work.terms), share)  # so that none is empty
    if splits == 1:
        return _launch(builder, work, sides, choice, share)
    builder.extents[SPLIT] = splits
    partial, combining = work.split(builder, SPLIT)
    _launch(builder, partial, sides, choice, share)
    combine(builder, combining, gpu)


def _launch(builder: LaunchBuilder, work: MapReduceWork, sides: Sides, choice: Choice, share: int) -> None:
    tile = choice.tile
    batch = builder.order(sides.batch)
    rows = _side_order(builder, work, sides.rows, choice.pack[0])
    columns = _side_order(builder, work, sides.columns, choice.pack[1])
    terms = builder.order(as_sum(work).largest(builder).fastest_first(work.terms))
    run = min(map(widest_load, work.operands))
    dealt = [
        ThreadLayout(n // patch, patch, min(run, patch)) for n, patch in zip((tile.m, tile.n), patch_of(tile))
    ]

    tensors, operands = list(work.tensors), []
    for tensor in work.operands:
        orders = [batch, rows, columns, terms]
        for i, side in enumerate((sides.rows, sides.columns)):
            if choice.pack[i] and tensor in streamed_on(builder, work, side):
                tensor, orders[1 + i] = pack(builder, tensor, orders[1 + i], terms)
                tensors.append(tensor)
        operands.append(_operand(builder, tensor, orders, dealt))

    splits = ceil_div(size_of(terms), share)

    def result(tensor: ScalarTensor) -> KernelView:
        return numbers_view(tensor, [batch, rows, columns, [Digit(SPLIT, splits)]], unmasked=[0, 3])

    tiles_m, tiles_n = ceil_div(size_of(rows), tile.m), ceil_div(size_of(columns), tile.n)
    tiling = BlockedTiling(
        rows=dealt[0],
        columns=dealt[1],
        tiles_m=variable(tiles_m),
        tiles_n=variable(tiles_n),
        terms=variable(size_of(terms)),
        share=variable(share),
        unrolled=2 if dealt[0].patch * dealt[1].patch * work.term_length <= _MOST_UNROLLED_LENGTH else 1,
        chain=SUM_BLOCK if has_chains(builder, work) else None,
        index_type=builder.index_type(tensors, [batch, rows, columns, terms]),
    )
    arguments = (
        tuple(operands),
        result(work.addend) if work.addend else None,
        result(work.target),
        work.term_code(),
        work.epilogue_code(),
        tiling,
        work.reduction,
    )
    grid = size_of(batch) * tiles_m * tiles_n, splits
    name = f"blocked_{work.expr.reduction}_{work.expr.dtype}_{tile.m}x{tile.n}"
    builder.add(Launch("blocked.kernel.blocked", name, grid, arguments, tile.warps, strict=True))


def _side_order(builder: LaunchBuilder, work: MapReduceWork, side: list[int], is_packed: bool) -> Order:
    """Order a side's modes as its largest operand lies, or as the target does if that is packed."""
    operands = streamed_on(builder, work, side)
    leader = operands[0] if operands and not is_packed else work.target
    return builder.order(leader.fastest_first(side))


def _operand(
    builder: LaunchBuilder, tensor: ScalarTensor, orders: Sequence[Order], dealt: Sequence[ThreadLayout]
) -> BlockedOperand:
    _, has_rows, has_columns, is_streamed = has = [has_any(tensor, modes_of(order)) for order in orders]
    # The kernel never passes the last batch or term, and never stores what comes of clamped rows or columns.
    view = numbers_view(tensor, orders, unmasked=[0, 3], clamped=[1, 2])
    axes = [axis._replace(used=used) for axis, used in zip(view.axes, (True, *has[1:], True))]
    fast = 1 if has_columns else 0
    return BlockedOperand(
        view._replace(axes=tuple(axes)),
        rows=dealt[0].patch if has_rows else 1,
        columns=dealt[1].patch if has_columns else 1,
        width=min(dealt[fast].run, load_width(builder, tensor, orders[1 + fast])),
        is_streamed=is_streamed,
    )
