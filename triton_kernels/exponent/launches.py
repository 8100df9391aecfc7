"""The launches of exponent stripping: rescaling operands, passes over scaled elements, and small products."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import DTYPES, SCALED, is_complex, itemsize, real, unscaled, word
from ...planner.rounding import ceil_div
from ...planner.steps.scaled import (
    ADD,
    BIAS,
    DECIMAL,
    DIVIDE,
    LARGEST,
    LOG10_2,
    WINDOWS,
    ScaledProduct,
    ScanStep,
    trailer_offset,
)
from ..builder import LaunchBuilder
from ..gpu import Gpu
from ..launch import Launch, LaunchList, Pointer, RuntimeInt, Type
from ..reduce.family import sum_of
from ..views import numbers_view, scalar_type

_TILE = 2048  # scalars: eight loads in flight for each thread
_WARPS = 8
_SMALL = 4 * _TILE  # scalars that one block reads twice in about the time of a launch. Not measured.
_BLOCKS_PER_MULTIPROCESSOR = 4  # enough to keep the memory busy, and few enough to exit early at no cost


class Scalars(NamedTuple):
    """An operand's real numbers, which have no gaps.

    An intermediate of 100 float32 in slot 1 is `Scalars(100, 1, "float32", 1, trailer=400)`. An input that is
    copied from slot 0 to slot 3 is `Scalars(100, 0, "float64", 3, trailer=None)`.
    """

    size: int
    source: int  # its slot
    dtype: str  # the source's; the target has the step's
    target: int  # the same slot, if it may be scaled in place
    trailer: int | None  # bytes from the source's address, if it has one


class RescaledOperand(NamedTuple):
    """An operand as the kernels take it. Flags are passed at run time, to keep the variants few."""

    source: Pointer
    target: Pointer
    scalars: RuntimeInt
    copies: RuntimeInt  # whether the target is other memory, which is written even with no scaling
    trailer: Pointer  # never followed unless it has one
    has_trailer: RuntimeInt
    peaks: Pointer  # among which its largest magnitude is: a scan's, or a small operand's own scalars
    peak_count: RuntimeInt
    blocks: RuntimeInt  # that share the work


class RescaleLimits(NamedTuple):
    low: int  # these three as in `Window`
    middle: int
    high: int
    bias: int = BIAS
    tile: int = _TILE


def pointer(slot: int, dtype: str, offset: int = 0) -> Pointer:
    """Return a pointer to scalars that are aligned only to their own size, as in a block of an array."""
    return Pointer(slot, offset, f"*{DTYPES[dtype].triton}", itemsize(dtype))


def wide(value: int) -> RuntimeInt:
    return RuntimeInt(value, "i64", 1)


def rescaling(
    operands: Sequence[Scalars], dtype: str, trailer: Pointer, growth: int, slots: int, gpu: Gpu
) -> LaunchList:
    """Return the launches before a scaled contraction: a scan for each large operand, and a rescale.

    The step computes in `dtype`, and its output has this trailer. Scratch buffers follow its `slots` slots.
    """
    window = WINDOWS[dtype]
    limits = RescaleLimits(window.low, window.middle, window.high)
    launches, arguments = [], []
    scratch: list[int] = []
    for size, slot, own_dtype, target, own_trailer in operands:
        source = pointer(slot, own_dtype)
        operand = RescaledOperand(
            source,
            pointer(target, dtype),
            wide(size),
            copies=wide(int(target != slot)),
            trailer=trailer if own_trailer is None else pointer(slot, "int64", own_trailer),
            has_trailer=wide(int(own_trailer is not None)),
            peaks=source,
            peak_count=wide(size),
            blocks=wide(1),
        )
        if size > _SMALL:
            blocks = min(ceil_div(size, _TILE), _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors)
            peaks = pointer(slots + len(scratch), own_dtype)
            scratch.append(blocks * itemsize(own_dtype))
            operand = operand._replace(peaks=peaks, peak_count=wide(blocks), blocks=wide(blocks))
            launches.append(_launch("scan", own_dtype, blocks, (operand, limits)))
        arguments.append(operand)
    blocks = max((x.blocks.value for x in arguments), default=1)
    launches.append(_launch("rescale", dtype, blocks, (tuple(arguments), trailer, wide(growth), limits)))
    return LaunchList(tuple(launches), tuple(scratch))


def _launch(kernel: str, dtype: str, blocks: int, arguments: tuple[object, ...]) -> Launch:
    return Launch(f"exponent.rescale_kernel.{kernel}", f"{kernel}_{dtype}", (blocks, 1), arguments, _WARPS)


_PASS_TILE = 512  # elements: four for each thread
_PASS_WARPS = 4


class Elements(NamedTuple):
    """Numbers and their exponents. A scaled complex64 has strides of 3, and its exponents start at byte 8."""

    numbers: Pointer
    exponents: Pointer
    stride: int  # in scalars, from one number to the next
    exponent_stride: int  # 0 for a trailer
    missing_bias: int = 0  # a trailer's exponent has none


class ScanShape(NamedTuple):
    halves: int  # scalars in a number
    accumulates: bool
    tile: int = _PASS_TILE
    bias: int = BIAS
    log10_2: float = LOG10_2


def scan_launches(work: ScanStep, gpu: Gpu) -> LaunchList:
    halves = 2 if is_complex(unscaled(work.source)) else 1
    last = 2 if work.accumulates or work.action == DIVIDE else 1  # the target's slot
    count, shape = wide(work.elements), ScanShape(halves, work.accumulates)
    before = LaunchList((), ())
    arguments: tuple[object, ...]
    if work.action == DECIMAL:
        arguments = pointer(0, work.source), pointer(last, work.target), shape
    elif work.action == LARGEST:
        arguments = _elements(0, work.source), pointer(last, work.target), count, shape
    elif work.action == DIVIDE:
        target = pointer(last, real(work.target))
        arguments = _elements(0, work.source), pointer(1, "float64"), target, count, shape
    elif work.source in SCALED:
        arguments = _elements(0, work.source), _elements(last, work.target), count, shape
    else:  # an intermediate, which is brought into its window first, as for any other reader
        assert work.action == ADD
        dtype, offset = real(work.source), trailer_offset(work.elements * itemsize(work.source))
        trailer = pointer(0, "int64", offset)
        scalars = Scalars(halves * work.elements, 0, dtype, 0, offset)
        before = rescaling([scalars], dtype, trailer, growth=0, slots=last + 1, gpu=gpu)
        source = Elements(pointer(0, dtype), trailer, halves, 0, missing_bias=BIAS)
        arguments = source, _elements(last, work.target), count, shape

    name = f"{work.action}_{unscaled(work.source)}"
    grid = max(1, ceil_div(work.elements, _PASS_TILE)), 1
    launch = Launch(f"exponent.pass_kernel.{work.action}", name, grid, arguments, _PASS_WARPS)
    return LaunchList((*before.launches, launch), before.scratch)


def _elements(slot: int, dtype: str) -> Elements:
    number = unscaled(dtype)
    words = itemsize(dtype) // itemsize(word(dtype))
    return Elements(pointer(slot, real(number)), pointer(slot, word(dtype), itemsize(number)), words, words)


_POINTS = 2048  # outputs times terms: eight for each thread, which fit its registers in complex128 too
_SMALL_WARPS = 8


class SmallProductShape(NamedTuple):
    """The tile of a scaled product that fits one thread block.

    A 3 x 5 matrix times a vector has 8 `terms`, and so room for 256 `outputs`.
    """

    outputs: int
    terms: int
    accumulator: Type
    complex: bool
    index_type: Type  # a few elements of a large array may lie far apart


def small_launches(step: ScaledProduct) -> LaunchList | None:
    """Return a small scaled product as one launch, or None if it does not fit one tile.

    Launches are all that a network of tiny tensors costs.
    """
    contraction = step.contraction
    operands, output = contraction.operands, contraction.output
    terms = 1 << (contraction.size(contraction.summed) - 1).bit_length()
    if not operands or terms * contraction.size(contraction.kept) > _POINTS:
        return None
    builder = LaunchBuilder(contraction)
    work = sum_of(builder, contraction)
    kept, summed = builder.order(work.target.fastest_first(work.outputs)), builder.order(work.terms)
    factors = [
        numbers_view(x, [kept, summed], conjugate=i in work.conjugated) for i, x in enumerate(work.factors)
    ]
    trailers = [pointer(len(operands), "int64", step.trailer(output))]
    trailers += [pointer(i, "int64", step.trailer(x)) for i, x in enumerate(operands) if i not in step.inputs]
    bound = wide(len(operands) + step.growth)  # each operand is below 2
    index_type = builder.index_type([*work.factors, work.target], [kept, summed])
    shape = SmallProductShape(
        _POINTS // terms, terms, scalar_type(contraction.compute), work.is_complex, index_type
    )
    arguments = tuple(factors), tuple(trailers), numbers_view(work.target, [kept]), bound, shape
    name = f"scaled_product_{contraction.compute}_{shape.outputs}x{terms}"
    return LaunchList(
        (Launch("exponent.small_kernel.scaled_product", name, (1, 1), arguments, _SMALL_WARPS),), ()
    )
