"""The generic multiply-and-sum, which can run any sum of products with no scratch."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ...planner.dtypes import is_integral, itemsize
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import Contraction
from ...planner.target import real_products
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, LoweringContext, Tile, Timed
from ..gpu import SECTOR_BYTES, WARP, Gpu
from ..launch import Launch, Pointer, RuntimeInt, Type
from ..modes import PAIR, SPLIT, Order, ScalarTensor
from ..reduce.family import SUM_BLOCK, SumOfProducts, splits_for, sum_of
from ..transpose.family import is_copy
from ..views import scalar_type
from .arguments import (
    FEW_MODES,
    MOST_MODES,
    TOO_MANY_MODES,
    KernelTypes,
    merged,
    narrow,
    numbers,
    ranked,
    untyped,
    wide,
    working_dtype,
)

_FACTORS = 4  # a pair, and the two that the planner may fuse in
_WARPS = 4
_ROWS = 4 * _WARPS  # of a warp's width each: four numbers for each thread
ALONG = Tile(_ROWS * WARP, 1, 1, _WARPS)  # a warp runs along the outputs
ACROSS = Tile(_ROWS, 1, WARP, _WARPS)  # or across the terms of one

# None of these is measured.
_SLOWDOWN = 6  # of a term, over the specialised kernel: most of its instructions go to addressing
_MEMORY_SLOWDOWN = 3  # since loads are narrow, and few are in flight
_STEP_SECONDS = 3e-7  # that a block waits for the loads of one step of its sum


class SumInputs(NamedTuple):
    """The factors, with room for the most, and then the addend."""

    pointers: tuple[Pointer, ...]
    kinds: tuple[RuntimeInt, ...]  # as in `Untyped`
    signs: tuple[RuntimeInt, ...]  # of each one's imaginary part: -1 conjugates, and 0 is for a real tensor
    factors: RuntimeInt  # how many there are
    adds: RuntimeInt  # whether there is an addend
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


class GenericSumTiling(NamedTuple):
    across: RuntimeInt  # whether the tile is ACROSS
    steps: RuntimeInt  # in the whole sum
    split_pitch: RuntimeInt  # scalars from one split's results to the next's
    rows: int = _ROWS
    lanes: int = WARP
    chain: int = SUM_BLOCK


class GenericArithmetic(NamedTuple):
    numbers: KernelTypes
    total: Type  # that blocks of terms are added up in
    complex: bool


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Estimate a sum of products with a warp along the outputs, and with one across the terms."""
    contraction, gpu, target = context.contraction, context.gpu, context.gpu.target
    if len(contraction.extents) > MOST_MODES:
        return [TOO_MANY_MODES]
    if is_copy(contraction):
        return [Excluded("generic multiply_sum", "would not keep every bit of a copy", is_obvious=True)]
    builder = LaunchBuilder(contraction)
    work = sum_of(builder, contraction)
    outputs, terms = builder.size(work.outputs), builder.size(work.terms)
    partial_bytes = max(1, outputs) * work.parts * itemsize(working_dtype(work.compute))
    rate = min(target.plain_rate / _SLOWDOWN, target.plain_float64_rate if work.compute == "float64" else inf)
    rate /= real_products(contraction.output.dtype)
    largest = work.largest(builder)
    timed: list[KernelVerdict] = []
    for tile, lanes in ((ALONG, work.outputs), (ACROSS, work.terms)):
        splits = splits_for(tile, max(1, outputs), terms, gpu, context.scratch // partial_bytes)
        steps = ceil_div(terms, tile.k)
        arithmetic = ceil_div(outputs, tile.m) * steps * _ROWS * WARP / rate
        memory = target.memory_seconds(_MEMORY_SLOWDOWN * _overfetch(largest, lanes) * contraction.traffic)
        seconds = max(target.overlapped(arithmetic, memory), steps / splits * _STEP_SECONDS)
        seconds += target.launch_seconds * (1 if splits == 1 else 2)
        timed.append(Timed(seconds, Choice("multiply_sum", tile, splits, generic=True)))
    return timed


def _overfetch(tensor: ScalarTensor, lanes: Sequence[int]) -> float:
    """Return the bytes that move for each useful one, if a warp runs along the fastest of these modes."""
    size = itemsize(tensor.dtype) * (2 if PAIR in tensor.strides else 1)
    stride = min((abs(tensor.stride(mode)) for mode in lanes if tensor.stride(mode)), default=0)
    return max(1, min(SECTOR_BYTES, stride * itemsize(tensor.dtype)) / size)


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    work = sum_of(builder, contraction)
    if choice.splits == 1:
        return add_sum(builder, work, choice.tile)
    builder.extents[SPLIT] = choice.splits
    modes = work.target.fastest_first(work.target.strides)
    partial = builder.dense(working_dtype(work.compute), [*modes, SPLIT])
    add_sum(builder, work._replace(target=partial, addend=None), choice.tile, choice.splits)
    add_sum(builder, work._replace(factors=[partial], terms=[SPLIT], conjugated=()))


def add_sum(builder: LaunchBuilder, work: SumOfProducts, tile: Tile | None = None, splits: int = 1) -> None:
    """Add a launch of the generic sum of products.

    By default, a warp runs across the terms only if they outnumber the outputs.
    """
    tile = tile or (ACROSS if builder.size(work.terms) > builder.size(work.outputs) else ALONG)
    working, largest = working_dtype(work.compute), work.largest(builder)
    leader = max(work.target, largest, key=builder.bytes_of)
    outputs = builder.order(leader.fastest_first(work.target.fastest_first(work.outputs)))
    terms = builder.order(largest.fastest_first(work.terms))
    absent = work.factors[0]._replace(strides={})
    factors = [*work.factors, *[absent] * (_FACTORS - len(work.factors))]
    read = [*factors, work.addend or absent]
    tensors = [*read, work.target]
    room = FEW_MODES if _has_few(outputs, tensors) and _has_few(terms, factors) else MOST_MODES

    pointers, kinds = zip(*(untyped(x, working) for x in read))
    signs = [(-1 if i in work.conjugated else 1) if PAIR in x.strides else 0 for i, x in enumerate(read)]
    counts = narrow(len(work.factors)), narrow(int(work.addend is not None))
    steps = ceil_div(builder.size(work.terms), tile.k)
    arguments = (
        SumInputs(pointers, kinds, tuple(map(narrow, signs)), *counts),
        untyped(work.target, working, written=True),
        ranked(outputs, tensors, room),
        ranked(terms, factors, room),
        GenericSumTiling(narrow(int(tile == ACROSS)), wide(steps), wide(work.target.stride(SPLIT))),
        GenericArithmetic(
            numbers(working), scalar_type(working if is_integral(working) else "float64"), work.is_complex
        ),
    )
    grid = ceil_div(builder.size(work.outputs), tile.m), splits
    name = f"base_{'complex_' if work.is_complex else ''}sum_{working}_rank{room}"
    builder.add(Launch("base.sum_kernel.multiply_sum", name, grid, arguments, _WARPS))


def _has_few(order: Order, tensors: list[ScalarTensor]) -> bool:
    """Return whether an index fits the kernel for FEW_MODES, as those of most steps do.

    That kernel has a quarter of the parameters, so it compiles and launches sooner.
    """
    return len(order) <= FEW_MODES or len(merged(order, tensors)) <= FEW_MODES
