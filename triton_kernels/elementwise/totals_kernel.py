"""The accumulators of a reduction. Each is a pair of tiles:

sum         the real and the imaginary part
logsumexp   the largest term so far, and the sum of exp(term - largest)
any other   the accumulator, and a tile that nothing reads
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from .code_kernel import constant, evaluate, maximum, minimum


@triton.jit
def empty_totals(SHAPE: tl.constexpr, reduction: tl.tuple) -> tl.tuple:
    identity = constant(reduction.identity, reduction.dtype)
    return tl.broadcast_to(identity, SHAPE), tl.zeros(SHAPE, reduction.dtype)


@triton.jit
def share(term: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """Return exp(-|term - largest|), which is 1 for two equal infinities."""
    return libdevice.exp(tl.where(term == largest, 0, tl.abs(term - largest) * -1))


@triton.jit
def merge(totals: tl.tuple, others: tl.tuple, reduction: tl.tuple) -> tl.tuple:
    """Combine two accumulators."""
    first, second = totals
    if reduction.kind == "sum":
        first, second = first + others[0], second + others[1]
    elif reduction.kind == "or":
        first |= others[0]
    elif reduction.kind == "max":
        first = maximum(first, others[0])
    elif reduction.kind == "min":
        first = minimum(first, others[0])
    else:
        grows = others[0] > first
        smaller, larger = tl.where(grows, second, others[1]), tl.where(grows, others[1], second)
        first, second = maximum(first, others[0]), tl.fma(smaller, share(others[0], first), larger)
    return first, second


@triton.jit
def add_term(totals: tl.tuple, code: tl.tuple, operands: tl.tuple, reduction: tl.tuple) -> tl.tuple:
    x, y = evaluate(code, operands)
    if reduction.factored:
        shape: tl.constexpr = totals[0].shape
        totals = tl.fma(tl.broadcast_to(x, shape), tl.broadcast_to(y, shape), totals[0]), totals[1]
    elif reduction.kind == "logsumexp":
        totals = merge(totals, (x, tl.full((), 1, x.dtype)), reduction)
    else:
        totals = merge(totals, (x, y), reduction)
    return totals


@triton.jit
def extreme(tile: tl.tensor, AXIS: tl.constexpr, LEAST: tl.constexpr) -> tl.tensor:
    """Return the largest or the least along an axis. Triton's own skip a NaN, which here must win."""
    if LEAST:
        found = tl.reduce(tile, AXIS, minimum, keep_dims=True)
    else:
        found = tl.reduce(tile, AXIS, maximum, keep_dims=True)
    return found


@triton.jit
def collapse(totals: tl.tuple, AXIS: tl.constexpr, reduction: tl.tuple) -> tl.tuple:
    """Merge the accumulators along an axis, which keeps a length of 1."""
    first, second = totals
    if reduction.kind == "sum":
        first = tl.sum(first, AXIS, keep_dims=True).to(first.dtype)
        second = tl.sum(second, AXIS, keep_dims=True).to(second.dtype)
    else:
        first = extreme(first, AXIS, reduction.kind == "min")
        if reduction.kind == "logsumexp":
            second = tl.sum(second * share(totals[0], first), AXIS, keep_dims=True)
        else:
            second = first
    return first, second


@triton.jit
def value_of(totals: tl.tuple, reduction: tl.tuple) -> tl.tuple:
    """Return an accumulator's value, as its real and imaginary parts."""
    first, second = totals
    if reduction.kind == "logsumexp":
        first += libdevice.log(second)
    return first, second
