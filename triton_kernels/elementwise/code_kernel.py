"""Unroll `Code` on tiles. Values broadcast, so what depends on one axis alone is computed only along it."""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice


@triton.jit
def evaluate(code: tl.tuple, operands: tl.tuple) -> tl.tuple:
    """Return the two parts of each result, from a (real, imaginary) pair for each operand."""
    steps: tl.constexpr = code.instructions
    values = ()
    for i in tl.static_range(len(steps)):  # a variable for `steps[i]` would make tensors of its constants
        if steps[i].function == "read":
            value = operands[steps[i].a][steps[i].b].to(steps[i].dtype)
        elif steps[i].function == "view":
            value = operands[steps[i].a][steps[i].b]
        elif steps[i].function == "number":
            value = from_bits(code.numbers[steps[i].a], steps[i].dtype)
        elif steps[i].function == "constant":
            value = constant(steps[i].a, steps[i].dtype)
        else:
            value = apply(
                steps[i].function, steps[i].dtype, values[steps[i].a], values[steps[i].b], values[steps[i].c]
            )
        values = values + (value,)  # noqa: RUF005 - Triton has no starred items
    results = ()
    for i in tl.static_range(len(code.results)):
        results = results + (values[code.results[i]],)  # noqa: RUF005
    return results


@triton.jit
def from_bits(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return bits.to(DTYPE, bitcast=DTYPE.is_floating())


@triton.jit
def constant(BITS: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return from_bits(tl.full((), BITS, tl.int64 if DTYPE.primitive_bitwidth == 64 else tl.int32), DTYPE)


@triton.jit
def apply(FUNCTION: tl.constexpr, DTYPE: tl.constexpr, a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    if FUNCTION == "add":
        value = a + b
    elif FUNCTION == "subtract":
        value = a - b
    elif FUNCTION == "multiply":
        value = a * b
    elif FUNCTION == "cast":
        value = a.to(DTYPE)
    elif FUNCTION == "where":
        value = tl.where(a, b, c)
    elif FUNCTION == "equal":
        value = a == b
    elif FUNCTION == "greater":
        value = a > b
    elif FUNCTION == "at_least":
        value = a >= b
    elif FUNCTION == "quotient":  # of integers, rounded towards 0
        value = a // b
    elif FUNCTION == "load":
        pointers, inside = tl.broadcast(a + b, c)
        value = tl.load(pointers, inside, 0).to(DTYPE)
    elif FUNCTION == "and":
        value = a & b
    elif FUNCTION == "or":
        value = a | b
    elif FUNCTION == "not":
        value = a == 0
    elif FUNCTION == "shift_right":
        value = a >> b
    elif FUNCTION == "abs":
        value = tl.abs(a)
    elif FUNCTION == "maximum":
        value = maximum(a, b)
    elif FUNCTION == "minimum":
        value = minimum(a, b)
    elif FUNCTION == "integer_power":
        value = integer_power(a, b, c)
    elif FUNCTION == "div_rn":
        value = libdevice.div_rn(a, b)
    elif FUNCTION == "pow":
        value = libdevice.pow(a, b)
    elif FUNCTION == "fmod":
        value = libdevice.fmod(a, b)
    elif FUNCTION == "hypot":
        value = libdevice.hypot(a, b)
    elif FUNCTION == "atan2":
        value = libdevice.atan2(a, b)
    elif FUNCTION == "copysign":
        value = libdevice.copysign(a, b)
    else:
        value = getattr(libdevice, FUNCTION)(a)
    return value


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the larger value, or NaN if either is one.

    float64 has no instruction for that, and what Triton would use instead also orders the zeros.
    """
    if a.dtype.is_fp64():
        larger = tl.where((a > b) | (a != a), a, b)
    elif a.dtype.is_fp32():
        larger = tl.maximum(a, b, tl.PropagateNan.ALL)
    else:
        larger = tl.maximum(a, b)
    return larger


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype.is_fp64():
        smaller = tl.where((a < b) | (a != a), a, b)
    elif a.dtype.is_fp32():
        smaller = tl.minimum(a, b, tl.PropagateNan.ALL)
    else:
        smaller = tl.minimum(a, b)
    return smaller


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor, bit_count: tl.tensor) -> tl.tensor:
    """Raise integers to powers by squaring.

    A negative exponent gives 0 unless |base| is 1, where the exponent's lowest bit decides.
    """
    base, exponent = tl.broadcast(base, exponent)
    one = tl.full(base.shape, 1, base.dtype)
    power, square, bits = one, base, exponent
    for _ in range(bit_count):
        power *= tl.where((bits & one) == one, square, one)
        square *= square
        bits >>= one
    if base.dtype.is_int_signed():
        power = tl.where((exponent < 0) & (tl.abs(base) != one), one - one, power)
    return power
