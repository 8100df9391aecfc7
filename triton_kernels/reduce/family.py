"""Choose the tile, the split and the packing of a multiply-and-sum by heuristics, and make its launches."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...planner.dtypes import accumulator, is_integral, itemsize
from ...planner.rounding import ceil_div, power_of_two, round_up
from ...planner.steps.contraction import Contraction
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, unestimated
from ..gpu import SECTOR_BYTES, WARP, Gpu
from ..launch import KernelView, Launch, RuntimeInt, Type, variable
from ..modes import PAIR, SPLIT, Digit, Order, ScalarTensor, interleave, parts_first, scalars, size_of
from ..transpose.family import transpose
from ..views import broadcast_along, numbers_view, scalar_type


class SumOfProducts(NamedTuple):
    """A step as `target = addend + sum(product(factors), terms)`, for each of the outputs.

    `ij,j->i` has two factors, with i as its `outputs` and j as its `terms`. An outer product has no such
    mode as j, and so one term.
    """

    factors: Sequence[ScalarTensor]
    target: ScalarTensor
    outputs: Sequence[int]  # the target's modes, without PAIR
    terms: Sequence[int]  # the modes that are summed
    compute: str  # the real type that is multiplied
    conjugated: Collection[int] = ()  # places in `factors`
    addend: ScalarTensor | None = None

    @property
    def is_complex(self) -> bool:
        return PAIR in self.target.strides

    @property
    def parts(self) -> int:
        """The number of reals in one number."""
        return 2 if self.is_complex else 1

    def largest(self, builder: LaunchBuilder) -> ScalarTensor:
        """Return the factor whose layout matters most."""
        return max(self.factors, key=builder.bytes_of)

    def fastest_mode(self, factor: ScalarTensor) -> int | None:
        """Return a factor's fastest mode, or None in a product of scalars."""
        return next(iter(factor.fastest_first([*self.outputs, *self.terms])), None)

    def terms_are_fast(self, builder: LaunchBuilder) -> bool:
        return self.fastest_mode(self.largest(builder)) in self.terms


def sum_of(builder: LaunchBuilder, contraction: Contraction) -> SumOfProducts:
    tensors = [scalars(x, slot) for slot, x in enumerate(contraction.tensors)]
    count = len(contraction.operands)
    if not count:
        return empty_sum(builder, tensors[-1], contraction.kept)
    return SumOfProducts(
        factors=tensors[:count],
        target=tensors[-1],
        outputs=contraction.kept,
        terms=contraction.summed,
        compute=contraction.compute,
        conjugated=[i for i, x in enumerate(contraction.operands) if x.conjugate],
        addend=tensors[count] if contraction.addend else None,
    )


def empty_sum(builder: LaunchBuilder, target: ScalarTensor, modes: Sequence[int]) -> SumOfProducts:
    """Return a sum of no terms, which writes zeros and reads nothing."""
    return SumOfProducts([target], target, modes, [builder.new_mode(0)], target.dtype)


# None of these is measured by itself. `python -m benchmarks.fit` scores the default where it was timed.
_WARPS = 4
_BLOCK_BYTES = 16 << 10  # in flight for each block: 128 for each thread
_REGISTER_BYTES = 4  # a narrower number takes a whole register all the same

SHORT_SUM = 8  # this many terms are taken in one step
_MOST_SHORT_OUTPUTS = 1024  # in a block of such sums

_DOT_OUTPUTS = 4  # with fewer outputs than this, each gets blocks of its own
_FILLING_BLOCKS = 2  # for each multiprocessor, so that one loads while another adds up
_SMALLER_BLOCK = 4  # where full blocks would be too few, they are smaller by this factor
_WARP_LOAD_BYTES = 16 * WARP  # a row of a tile that is no longer is added up within one warp
_LONG_ROW = 512  # with more terms than this, adding up across warps is a small part of a block's work

# Where the outputs are the faster in memory: how many a block takes, and the blocks that this must leave for
# each multiprocessor. Runs shorter than a cache line waste bandwidth, so they are only to occupy the GPU.
_WIDTHS = {128: _FILLING_BLOCKS, 32: 0.9, 16: 0.9, 8: 0}
_LONG_SUM = 1 << 14  # this many terms can be split to fill the GPU, however wide the tile

_SPLIT_BLOCKS = 8  # a sum is split until each multiprocessor has about this many blocks
_LEAST_STEPS_IN_SPLIT = 8  # so that a block is long enough to pay for the second launch

_LEAST_REREADS = 32  # of a packed factor, so that packing adds a few in a hundred to the traffic at most
_LEAST_PACKED_BYTES = 512 << 10  # a smaller factor stays in L1, and its job is too short for one more launch


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for any sum of products, the default first."""
    contraction, gpu, scratch = context.contraction, context.gpu, context.scratch
    builder = LaunchBuilder(contraction)
    work = sum_of(builder, contraction)
    outputs, terms = builder.size(work.outputs), builder.size(work.terms)
    pack = _is_worth_packing(builder, work, scratch)
    if pack:
        scratch -= builder.bytes_of(work.factors[1])
    partial_bytes = outputs * work.parts * itemsize(accumulator(contraction.compute))  # for each split
    found = []
    for tile in tiles_around(default_tile(builder, work, gpu)):
        splits = splits_for(tile, outputs, terms, gpu, scratch // partial_bytes)
        found.append(Choice("multiply_sum", tile, splits, pack=(False, pack)))
    return unestimated(found)


def splits_for(tile: Tile, outputs: int, terms: int, gpu: Gpu, most: int) -> int:
    """Return the number of blocks among which a tile's sum is divided (split-K)."""
    filling = _SPLIT_BLOCKS * gpu.multiprocessors // ceil_div(outputs, tile.m)
    worthwhile = ceil_div(terms, tile.k) // _LEAST_STEPS_IN_SPLIT
    return max(1, min(filling, worthwhile, most))


def tiles_around(default: Tile) -> list[Tile]:
    """Return the default tile, and for tuning two of its area in other shapes, two smaller and one larger."""
    m, k = default.m, default.k
    shapes = [(m, k), (m * 4, k // 4), (m // 4, k * 4), (m // 4, k), (m, k // 4), (m * 2, k)]
    tiles = [default._replace(m=max(1, outputs), k=max(1, terms)) for outputs, terms in shapes]
    return list(dict.fromkeys(tiles))


def _is_worth_packing(builder: LaunchBuilder, work: SumOfProducts, scratch: int) -> bool:
    """Return whether the second factor is small, and every block would reread it a sector an element."""
    if len(work.factors) < 2:
        return False
    large, small = work.factors[:2]
    fastest = work.fastest_mode(large)
    if fastest is None or abs(small.stride(fastest)) * itemsize(small.dtype) < SECTOR_BYTES:
        return False
    most = min(scratch, builder.bytes_of(large) / _LEAST_REREADS)
    return _LEAST_PACKED_BYTES <= builder.bytes_of(small) <= most


def default_tile(builder: LaunchBuilder, work: SumOfProducts, gpu: Gpu) -> Tile:
    """Return a tile that is long along whichever of outputs and terms is the faster in memory."""
    outputs, terms = builder.size(work.outputs), builder.size(work.terms)
    number_bytes = max(_REGISTER_BYTES, itemsize(work.compute)) * work.parts
    area = _BLOCK_BYTES // number_bytes
    if terms <= SHORT_SUM:
        k = power_of_two(terms)
        m = min(_MOST_SHORT_OUTPUTS, area // k)
    elif work.terms_are_fast(builder):
        m, k = _along_terms(outputs, terms, number_bytes, gpu)
    else:
        m, k = _along_outputs(outputs, terms, area, gpu)
    return Tile(m, 1, k, _WARPS)


def _along_terms(outputs: int, terms: int, number_bytes: int, gpu: Gpu) -> tuple[int, int]:
    """Return the outputs and terms in a tile. There are few depths, so that many sizes share a kernel."""
    area, in_one_warp = _BLOCK_BYTES // number_bytes, _WARP_LOAD_BYTES // number_bytes
    if terms <= 32:
        k = 32
    elif terms <= 128:
        k = min(64, in_one_warp)
    elif terms <= _LONG_ROW:
        k = in_one_warp
    else:
        k = 256
    if outputs >= _FILLING_BLOCKS * gpu.multiprocessors * (area // k):
        return area // k, k
    if terms <= _LONG_ROW:
        return area // _SMALLER_BLOCK // k, k
    if outputs < _DOT_OUTPUTS:
        return 1, area // 2
    return _DOT_OUTPUTS, area // _DOT_OUTPUTS


def _along_outputs(outputs: int, terms: int, area: int, gpu: Gpu) -> tuple[int, int]:
    """Return a tile's outputs and terms: as wide as still fills the GPU, and hardly deeper than the sum."""
    if terms >= _LONG_SUM:
        m = min(max(_WIDTHS), power_of_two(outputs))
    else:
        m = max(width for width, blocks in _WIDTHS.items() if outputs >= blocks * width * gpu.multiprocessors)
    if terms <= 32:
        deepest = 32
    elif terms <= 128:
        deepest = 128
    else:
        deepest = area
    return m, min(area // m, deepest)


SUM_BLOCK = 64  # additions in a row before a float32 partial sum moves to the accumulator; not measured
# Two tensors' fastest modes are mixed only in a tile with room for a run of each, and only if the smaller
# tensor is a fair part of the traffic. Not measured.
_LEAST_MIXED_OUTPUTS = 64
_MOST_MIXED_RATIO = 16
_MOST_PADDING = 1.125  # that the last block of each batch index may add; not measured

_BATCH, _OUTPUTS, _TERMS = range(3)  # the axes of a factor's view
_SPLITS = _TERMS  # which the target has in their place


class SumTiling(NamedTuple):
    """A block's part of a `SumOfProducts`.

    For a large C-ordered matrix times a vector of 1000 float32s, a block takes 16 `outputs` in 4 `steps` of
    256 `terms`.
    """

    outputs: int  # in a block
    terms: int  # of each output, in one step
    terms_axis: int  # 1 where the terms are the faster in memory
    tiles: RuntimeInt | None  # blocks for each index of the batch, if there is one
    steps: RuntimeInt | int  # in the whole sum
    chain: int | None  # steps in each block of a long float32 sum's blocked summation
    is_split: bool  # whether the grid's second axis divides the steps among blocks
    index_type: Type


class SumArithmetic(NamedTuple):
    """The kind of numbers that a kernel multiplies and adds."""

    accumulator: Type  # that they are cast to
    complex: bool
    boolean: bool  # whether to add is to take "or"


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    work = sum_of(builder, contraction)
    if choice.pack[1]:
        work = _with_second_packed(builder, work)
    if choice.splits == 1:
        return _launch(builder, work, choice.tile)
    builder.extents[SPLIT] = choice.splits
    modes = work.target.fastest_first(work.target.strides)
    partial = builder.dense(accumulator(work.compute), [*modes, SPLIT])
    _launch(builder, work._replace(target=partial, addend=None), choice.tile, choice.splits)
    combine(builder, partial, work.target, gpu, work.addend)


def combine(
    builder: LaunchBuilder,
    partial: ScalarTensor,
    target: ScalarTensor,
    gpu: Gpu,
    addend: ScalarTensor | None = None,
) -> None:
    """Add up the partial results of a split sum, in a fixed order."""
    outputs = [mode for mode in target.strides if mode != PAIR]
    work = SumOfProducts([partial], target, outputs, [SPLIT], partial.dtype, addend=addend)
    _launch(builder, work, default_tile(builder, work, gpu), name="combine")


def zero_padding(
    builder: LaunchBuilder, tensor: ScalarTensor, rows: int, used: int, pitch: int, gpu: Gpu
) -> None:
    """Zero the end of each of a packed tensor's rows, from `used` to `pitch`."""
    column, row = builder.new_mode(pitch - used), builder.new_mode(rows)
    ends = tensor._replace(strides={column: 1, row: pitch}, offset=used)
    work = empty_sum(builder, ends, [column, row])
    _launch(builder, work, default_tile(builder, work, gpu), name="pad")


def _with_second_packed(builder: LaunchBuilder, work: SumOfProducts) -> SumOfProducts:
    """Add the launch that copies the second factor into the first's order, and use that copy."""
    large, small, *others = work.factors
    modes = parts_first(large.fastest_first(small.strides))
    packed = builder.dense(small.dtype, modes)
    transpose(builder, small, packed, modes, name="pack")
    return work._replace(factors=[large, packed, *others])


def _launch(
    builder: LaunchBuilder, work: SumOfProducts, tile: Tile, splits: int = 1, name: str = "multiply_sum"
) -> None:
    terms = builder.order(work.largest(builder).fastest_first(work.terms))
    all_outputs = order_of_outputs(builder, work, tile)
    outputs, batch = _within_and_across_blocks(work, all_outputs, tile)
    tiles = ceil_div(size_of(outputs), tile.m)
    whole_steps = size_of(terms) % tile.k == 0 and size_of(terms) > 0

    def factor(i: int) -> KernelView:
        unmasked = [_BATCH, _TERMS] if whole_steps else [_BATCH]
        tensor, conjugate = work.factors[i], i in work.conjugated
        made = numbers_view(tensor, [batch, outputs, terms], unmasked, conjugate=conjugate)
        return broadcast_along(made, [_OUTPUTS])

    def result(tensor: ScalarTensor) -> KernelView:
        return numbers_view(tensor, [batch, outputs, [Digit(SPLIT, splits)]], unmasked=[_BATCH, _SPLITS])

    wide = accumulator(work.compute)
    if is_integral(wide):  # sums wrap alike in any wider type
        wide = "int64" if itemsize(wide) == 8 else "int32"
    tensors = [*work.factors, work.target]
    if work.addend:
        tensors.append(work.addend)
    steps = ceil_div(size_of(terms), tile.k)
    no_loop = size_of(terms) <= min(SHORT_SUM, tile.k)
    several_chains = steps > 2 * SUM_BLOCK * splits  # in each block
    tiling = SumTiling(
        outputs=tile.m,
        terms=tile.k,
        terms_axis=int(work.terms_are_fast(builder)),
        tiles=RuntimeInt(tiles, "u32", 1) if batch else None,
        steps=steps if no_loop else variable(steps),
        chain=SUM_BLOCK if wide == "float32" and several_chains else None,
        is_split=splits > 1,
        index_type=builder.index_type(tensors, [all_outputs, terms]),
    )
    arguments = (
        tuple(factor(i) for i in range(len(work.factors))),
        result(work.addend) if work.addend else None,
        result(work.target),
        tiling,
        SumArithmetic(scalar_type(wide), work.is_complex, boolean=work.compute == "bool"),
    )
    grid = tiles * size_of(batch), splits
    name = f"{name}_{work.compute}_{tile.m}x{tile.k}"
    builder.add(Launch("reduce.kernel.multiply_sum", name, grid, arguments, tile.warps))


def _within_and_across_blocks(work: SumOfProducts, outputs: Order, tile: Tile) -> tuple[Order, Order]:
    """Split off a batch, where a factor is then the same for all of a block's outputs.

    In `bij,bj->bi`, a block that stays within one index of b loads the vector once for all of its rows.
    """
    for count in range(len(outputs) - 1, 0, -1):
        within, size = outputs[:count], size_of(outputs[:count])
        is_shared = any(
            not any(factor.stride(digit.mode) for digit in within)
            and any(factor.stride(digit.mode) for digit in outputs)
            for factor in work.factors
        )
        if is_shared and round_up(size, tile.m) <= _MOST_PADDING * size:
            return within, outputs[count:]
    return outputs, []


def order_of_outputs(builder: LaunchBuilder, work: SumOfProducts, tile: Tile) -> Order:
    """Order the outputs as the two largest tensors lie, mixing their fastest modes where they differ."""
    tensors = sorted([work.target, *work.factors], key=lambda x: builder.size(x.strides), reverse=True)
    large, small = map(in_numbers, tensors[:2])
    negligible = builder.size(small.strides) * _MOST_MIXED_RATIO < builder.size(large.strides)
    if negligible or tile.m < _LEAST_MIXED_OUTPUTS:
        by_target = work.target.fastest_first(work.outputs)  # which orders the modes that `large` lacks
        return builder.order(large.fastest_first(by_target))
    order, _ = interleave(builder.order(work.outputs), large, small, tile.m)
    return order


def in_numbers(tensor: ScalarTensor) -> ScalarTensor:
    """Return a tensor whose strides count complex numbers, so that a contiguous mode has a stride of 1."""
    if PAIR not in tensor.strides:
        return tensor
    return tensor._replace(strides={mode: stride // 2 for mode, stride in tensor.strides.items()})
