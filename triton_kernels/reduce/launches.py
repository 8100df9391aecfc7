"""Launches of the multiply-and-sum kernel."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import accumulator, is_exact, itemsize
from ...planner.steps.contraction import Contraction
from ..choice import Choice, Demand, Tile
from ..gpu import Gpu
from ..launch import Launch, Type, Variable, variable
from ..product import pinned
from ..transpose.launches import transpose
from ..views import (
    NEGATE_IMAGINARY,
    PAIR,
    SHARE,
    Builder,
    Digit,
    Order,
    Tensor,
    ceil_div,
    interleave,
    power_of_two,
    scalar_type,
    scalars,
    size_of,
    view,
)

_CHAIN = 64  # additions in a row before a float32 partial sum moves to the total
_SECTOR_BYTES = 32  # the least that a cache moves
_LEAST_REREADS = 32  # of a packed factor, so that packing adds a few in a hundred to the traffic at most
_LEAST_PACKED_BYTES = 512 << 10  # a smaller factor stays in L1, and its job is too short for one more launch


class Tiling(NamedTuple):
    outputs: int
    terms: int
    terms_axis: int  # 1 where the terms are the faster in memory
    steps: Variable | int
    chain: int | None
    split: bool
    index_type: Type


class Arithmetic(NamedTuple):
    accumulator: Type
    complex: bool
    boolean: bool


class Sum(NamedTuple):
    """`target = addend + sum of the factors' product over terms`, for each of the outputs."""

    factors: Sequence[Tensor]
    target: Tensor
    outputs: Sequence[int]
    terms: Sequence[int]
    compute: str
    conjugated: Sequence[bool] = ()
    addend: Tensor | None = None

    def largest(self, builder: Builder) -> Tensor:
        """The factor whose layout matters most."""
        return max(self.factors, key=lambda x: _bytes_of(builder, x))

    def terms_are_fast(self, builder: Builder) -> bool:
        fastest = self.largest(builder).fastest_first([*self.outputs, *self.terms])[:1]
        return bool(fastest) and fastest[0] in self.terms


def _sum_of(builder: Builder, contraction: Contraction) -> Sum:
    tensors = [scalars(x, slot) for slot, x in enumerate(contraction.tensors)]
    count = len(contraction.operands)
    if not count:
        return empty_sum(builder, tensors[-1], contraction.kept)
    return Sum(
        tensors[:count],
        tensors[-1],
        contraction.kept,
        contraction.summed,
        contraction.compute,
        [x.conjugate for x in contraction.operands],
        tensors[count] if contraction.addend else None,
    )


def empty_sum(builder: Builder, target: Tensor, modes: Sequence[int]) -> Sum:
    """A sum of no terms, which writes zeros and reads nothing."""
    builder.extents[SHARE] = 0
    return Sum([target], target, modes, [SHARE], target.dtype)


def choices(demand: Demand) -> list[Choice]:
    """The default first."""
    contraction, gpu, scratch = demand.contraction, demand.gpu, demand.scratch
    builder = Builder(contraction)
    work = _sum_of(builder, contraction)
    outputs, terms = size_of(builder.order(work.outputs)), size_of(builder.order(work.terms))
    default = _tile(builder, work, gpu)
    m, _, k, _, _ = default
    shapes = [(m, k), (m * 4, k // 4), (m // 4, k * 4), (m // 4, k), (m, k // 4), (m * 2, k)]
    share_bytes = outputs * itemsize(accumulator(contraction.compute)) * (1 + (PAIR in work.target.strides))
    rewritten = _worth_packing(builder, work, scratch)
    scratch -= _bytes_of(builder, rewritten) if rewritten else 0
    found = []
    for m, k in dict.fromkeys((max(m, 1), max(k, 1)) for m, k in shapes):
        tiles, steps = ceil_div(outputs, m), ceil_div(terms, k)
        # About eight blocks for each multiprocessor, each long enough to pay for the second launch.
        shares = min(8 * gpu.multiprocessors // tiles, steps // 8, scratch // share_bytes)
        found.append(
            Choice("multiply_sum", default._replace(m=m, k=k), max(1, shares), pack=(False, bool(rewritten)))
        )
    return found


def _bytes_of(builder: Builder, tensor: Tensor) -> int:
    return size_of(builder.order(tensor.strides)) * itemsize(tensor.dtype)


def _worth_packing(builder: Builder, work: Sum, scratch: int) -> Tensor | None:
    """A small second factor that every block would read again, a sector for each element."""
    if len(work.factors) < 2:
        return None
    large, small = work.factors[:2]
    fastest = large.fastest_first([*work.outputs, *work.terms])[:1]
    scattered = any(abs(small.stride(mode)) * itemsize(small.dtype) >= _SECTOR_BYTES for mode in fastest)
    size = _bytes_of(builder, small)
    pays = _LEAST_PACKED_BYTES <= size <= min(scratch, _bytes_of(builder, large) / _LEAST_REREADS)
    return small if scattered and pays else None


def _with_second_packed(builder: Builder, work: Sum) -> Sum:
    """The second factor rewritten in the first's order."""
    large, small, *others = work.factors
    modes = pinned(large.fastest_first(small.strides))
    packed = builder.dense(small.dtype, modes)
    transpose(builder, small, packed, modes, name="pack")
    return work._replace(factors=[large, packed, *others])


def _tile(builder: Builder, work: Sum, gpu: Gpu) -> Tile:
    outputs, terms = size_of(builder.order(work.outputs)), size_of(builder.order(work.terms))
    number = max(4, itemsize(work.compute)) * (1 + (PAIR in work.target.strides))
    area = (16 << 10) // number  # 16 KiB in flight for each block
    short = power_of_two(terms) if terms <= 8 else 0
    if short:
        return Tile(min(1024, area // short), 1, short, 4)
    if work.terms_are_fast(builder):
        k = 32 if terms <= 32 else 64 if terms <= 128 else 256
        if outputs < 4 and terms > k:
            return Tile(1, 1, area // 2, 4)
        return Tile(area // k // (4 if terms <= k or outputs < 16 else 1), 1, k, 4)
    # As wide along the outputs as still leaves a couple of blocks for each multiprocessor.
    if terms >= 1 << 14:
        m = min(128, power_of_two(outputs))
    else:
        m = next((m for m in (128, 32) if outputs >= 2 * m * gpu.multiprocessors), 8)
    k = min(area // m, 32 if terms <= 32 else 128 if terms <= 128 else area)
    return Tile(m, 1, k, 4)


def lower(builder: Builder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    work = _sum_of(builder, contraction)
    if choice.pack[1]:
        work = _with_second_packed(builder, work)
    if choice.shares == 1:
        return _launch(builder, work, choice.tile)
    builder.extents[SHARE] = choice.shares
    modes = work.target.fastest_first(work.target.strides)
    partial = builder.dense(accumulator(work.compute), [*modes, SHARE])
    _launch(builder, work._replace(target=partial, addend=None), choice.tile, choice.shares)
    combine(builder, partial, work.target, gpu, work.addend)


def combine(
    builder: Builder, partial: Tensor, target: Tensor, gpu: Gpu, addend: Tensor | None = None
) -> None:
    """Add up the shares of a split sum, in a fixed order."""
    outputs = [mode for mode in target.strides if mode != PAIR]
    work = Sum([partial], target, outputs, [SHARE], partial.dtype, addend=addend)
    _launch(builder, work, _tile(builder, work, gpu), name="combine")


def zero_padding(builder: Builder, tensor: Tensor, rows: int, used: int, pitch: int, gpu: Gpu) -> None:
    """Zero the end of each of a packed tensor's rows, from `used` to `pitch`."""
    shares = builder.extents.get(SHARE, 1)
    ends = tensor._replace(
        strides={builder.new_mode(pitch - used): 1, builder.new_mode(rows): pitch}, offset=used
    )
    work = empty_sum(builder, ends, list(ends.strides))
    _launch(builder, work, _tile(builder, work, gpu), name="pad")
    builder.extents[SHARE] = shares


def _launch(builder: Builder, work: Sum, tile: Tile, shares: int = 1, name: str = "multiply_sum") -> None:
    largest = work.largest(builder)
    terms = builder.order(largest.fastest_first(work.terms))
    outputs = _outputs(builder, work, tile)
    pair, share = builder.order([PAIR]), [Digit(SHARE, shares)]
    steps = ceil_div(size_of(terms), tile.k)

    def number(tensor: Tensor, second: Order, conjugated: bool = False) -> object:
        orders = [outputs, second, *[pair] * (PAIR in tensor.strides)]
        made = view(tensor, orders, unmasked=range(1 + (second is terms), len(orders)))
        return made._replace(signs=NEGATE_IMAGINARY * conjugated)

    wide = accumulator(work.compute)
    if is_exact(wide):  # sums wrap alike in any wider type
        wide = "int64" if itemsize(wide) == 8 else "int32"
    tensors = [*work.factors, work.target, *[work.addend] * (work.addend is not None)]
    index = builder.index_type(filter(None, tensors), [outputs, terms])
    chain = _CHAIN if wide == "float32" and steps > 2 * _CHAIN * shares else None
    count = steps if size_of(terms) <= min(8, tile.k) else variable(steps)
    conjugated = [*work.conjugated, *[False] * len(work.factors)]
    arguments = (
        tuple(number(x, terms, flag) for x, flag in zip(work.factors, conjugated)),
        work.addend and number(work.addend, share),
        number(work.target, share),
        Tiling(tile.m, tile.k, int(work.terms_are_fast(builder)), count, chain, shares > 1, index),
        Arithmetic(scalar_type(wide), PAIR in work.target.strides, work.compute == "bool"),
    )
    grid = ceil_div(size_of(outputs), tile.m), shares
    name = f"{name}_{work.compute}_{tile.m}x{tile.k}"
    builder.add(Launch("reduce.kernel.multiply_sum", name, grid, arguments, tile.warps))


def _outputs(builder: Builder, work: Sum, tile: Tile) -> Order:
    """Follow the two largest tensors, mixing their fastest modes where they differ."""
    tensors = sorted([work.target, *work.factors], key=lambda x: -size_of(builder.order(x.strides)))
    large, small = (
        x._replace(strides={mode: s // 2 for mode, s in x.strides.items()}) if PAIR in x.strides else x
        for x in tensors[:2]
    )
    modes = builder.order(work.outputs)
    if tile.m < 64 or size_of(builder.order(small.strides)) * 16 < size_of(builder.order(large.strides)):
        return builder.order(large.fastest_first(work.target.fastest_first(work.outputs)))
    return interleave(modes, large, small, tile.m)[0]
