"""Functions of complex numbers as real instructions, with NumPy's branch cuts and signs of zero.

Infinities and NaN give what they give in NumPy, which follows Annex G of the C standard for these functions.
Only a product and a quotient can overflow on the way to a result that does not, as they do in NumPy.
"""

import math
from collections.abc import Sequence
from math import inf, nan
from typing import NamedTuple

from .code import CodeValue, where

_LARGEST_EXPONENT = {"float32": 88, "float64": 709}  # whose exp is finite
_LARGEST_FACTOR = {dtype: math.exp(x) for dtype, x in _LARGEST_EXPONENT.items()}
_HUGE = {"float32": 2.0**125, "float64": 2.0**1021}  # above this, |x| + |z| can overflow
_TINY = {"float32": 2.0**-120, "float64": 2.0**-1000}  # below this, |z| is close to losing bits
_LIFT = 2.0**30  # its square makes any subnormal number normal
_FLAT_TANH = 20  # from here on, tanh is 1 even in float64; sinh squared is still finite in float32


class Complex(NamedTuple):
    real: CodeValue
    imag: CodeValue


def real_part(z: Complex) -> CodeValue:
    return z.real


def imaginary_part(z: Complex) -> CodeValue:
    return z.imag


def conj(z: Complex) -> Complex:
    return Complex(z.real, -z.imag)


def negative(z: Complex) -> Complex:
    return Complex(-z.real, -z.imag)


def add(z: Complex, w: Complex) -> Complex:
    return Complex(z.real + w.real, z.imag + w.imag)


def subtract(z: Complex, w: Complex) -> Complex:
    return Complex(z.real - w.real, z.imag - w.imag)


def multiply(z: Complex, w: Complex) -> Complex:
    return Complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Complex, w: Complex) -> Complex:
    """Divide by Smith's method, as NumPy does, which scales by the denominator's larger part."""
    is_steep = abs(w.imag) > abs(w.real)
    large, small = where(is_steep, w.imag, w.real), where(is_steep, w.real, w.imag)
    ratio = small / large
    x, y = z
    real = where(is_steep, x * ratio + y, x + y * ratio)
    imag = where(is_steep, y * ratio - x, y - x * ratio)
    scale = where(is_zero(w), inf, 1 / (large + small * ratio))  # each part is divided by 0 on its own
    return Complex(*(part * scale for part in select(is_zero(w), z, Complex(real, imag))))


def absolute(z: Complex) -> CodeValue:
    return z.real.apply("hypot", z.imag)


def exp(z: Complex) -> Complex:
    x, y = z
    y = _finite_if(x.equals(-inf), y)
    # The modulus can overflow while a part does not, so it is applied as up to three finite factors. Three
    # reach from the smallest sine to the largest number.
    step = _LARGEST_EXPONENT[x.dtype]
    is_large, is_larger = x > step, x > 2 * step
    factor = x.like(_LARGEST_FACTOR[x.dtype])
    first, second = where(is_large, factor, 1), where(is_larger, factor, 1)
    rest = where(is_larger, x - 2 * step, where(is_large, x - step, x)).apply("exp")
    real, imag = (y.apply(name) * first * second * rest for name in ("cos", "sin"))
    return Complex(where(x.equals(inf) & is_nan(real), inf, real), where(y.equals(0), y, imag))


def log(z: Complex) -> Complex:
    """Return the logarithm, whose real part is log(large) + log1p((small / large) ** 2) / 2.

    Near |z| = 1 those two terms would cancel, so it is log1p(|z| ** 2 - 1) / 2 there.
    """
    x, y = abs(z.real), abs(z.imag)
    large, small = x.apply("maximum", y), x.apply("minimum", y)
    ratio = where(large.equals(small), 1, small / large)  # both may be 0, or infinite
    is_near_one = (large > 0.5) & (large < 1.5)
    excess = where(is_near_one, (large - 1) * (large + 1) + small * small, ratio * ratio)
    real = where(is_near_one, 0, large.apply("log")) + excess.apply("log1p") * 0.5
    return Complex(where(is_infinite(z), inf, real), z.imag.apply("atan2", z.real))


def sqrt(z: Complex) -> Complex:
    """Return the root. Its larger part is sqrt((|x| + |z|) / 2), which has no cancellation."""
    x, y = z
    size = abs(x).apply("maximum", abs(y))
    is_huge, is_tiny = size > _HUGE[x.dtype], size < _TINY[x.dtype]
    scale = where(is_huge, 0.25, where(is_tiny, _LIFT**2, x.like(1)))
    undo = where(is_huge, 2, where(is_tiny, 1 / _LIFT, x.like(1)))
    modulus = absolute(Complex(x * scale, y * scale))
    large = ((abs(x * scale) + modulus) * 0.5).apply("sqrt_rn") * undo
    small = where(large.equals(0), 0, abs(y) / (large * 2))
    is_upright = abs(y).equals(inf)
    large, small = where(is_upright, inf, large), where(is_upright, inf, small)
    return Complex(where(x < 0, small, large), where(x < 0, large, small).apply("copysign", y))


def tanh(z: Complex) -> Complex:
    """Return (sinh x cosh x + i sin y cos y) / (sinh(x) ** 2 + cos(y) ** 2)."""
    x, y = z
    y = _finite_if(abs(x).equals(inf), y)
    sinh, cos = x.apply("sinh"), y.apply("cos")
    denominator = sinh * sinh + cos * cos
    turn = y.apply("sin") * cos
    is_flat = (abs(x) > _FLAT_TANH) & (abs(y) < inf)
    real = where(is_flat, x.like(1).apply("copysign", x), sinh * x.apply("cosh") / denominator)
    imag = where(is_flat, turn * 4 * (abs(x) * -2).apply("exp"), turn / denominator)
    return Complex(where(x.equals(0), x, real), where(y.equals(0), y, imag))


def sin(z: Complex) -> Complex:
    """Return -i sinh(i z)."""
    real, imag = _hyperbolic(-z.imag, z.real, is_sine=True)
    return Complex(imag, -real)


def cos(z: Complex) -> Complex:
    """Return cosh(i z)."""
    return _hyperbolic(-z.imag, z.real, is_sine=False)


def _hyperbolic(x: CodeValue, y: CodeValue, is_sine: bool) -> Complex:
    """Return the sinh or the cosh of x + i y.

    Past the largest exponent, both are `exp(|x|) / 2` in size, which may overflow while a part does not.
    """
    sinh, cosh, cosine, sine = x.apply("sinh"), x.apply("cosh"), y.apply("cos"), y.apply("sin")
    far, sign = exp(Complex(abs(x) - 2, y)), x.like(1).apply("copysign", x)
    half = math.exp(2) / 2
    if is_sine:
        near, far = Complex(sinh * cosine, cosh * sine), Complex(far.real * half * sign, far.imag * half)
    else:
        near, far = Complex(cosh * cosine, sinh * sine), Complex(far.real * half, far.imag * half * sign)
    real, imag = select(abs(x) > _LARGEST_EXPONENT[x.dtype], far, near)
    # A factor that is exactly 0 gives 0, even beside a NaN.
    real = where(x.equals(0) & is_nan(real), x, real) if is_sine else real
    is_flat = y.equals(0) if is_sine else y.equals(0) | x.equals(0)
    return Complex(real, where(is_flat & is_nan(imag), y if is_sine else x.like(0), imag))


def equal(z: Complex, w: Complex) -> CodeValue:
    return z.real.equals(w.real) & z.imag.equals(w.imag)


def not_equal(z: Complex, w: Complex) -> CodeValue:
    return ~equal(z, w)


def has_nan(z: Complex) -> CodeValue:
    return is_nan(z.real) | is_nan(z.imag)


def all_finite(z: Complex) -> CodeValue:
    return (abs(z.real) < inf) & (abs(z.imag) < inf)


def select(test: CodeValue | bool, chosen: Complex, otherwise: Complex) -> Complex:
    """Pick one of two numbers. A Python bool picks at once, and the other number's code is then dropped."""
    if isinstance(test, bool):
        return chosen if test else otherwise
    return Complex(*(where(test, x, y) for x, y in zip(chosen, otherwise)))


def is_zero(z: Complex) -> CodeValue:
    return z.real.equals(0) & z.imag.equals(0)


def is_infinite(z: Complex) -> CodeValue:
    """Test whether either part is infinite, even if the other is NaN."""
    return abs(z.real).equals(inf) | abs(z.imag).equals(inf)


def is_nan(x: CodeValue) -> CodeValue:
    return ~x.equals(x)


def _finite_if(is_moot: CodeValue, angle: CodeValue) -> CodeValue:
    """Replace an infinite or NaN angle by 0, where the result does not depend on it."""
    return where(is_moot, where(abs(angle) < inf, angle, angle.like(0).apply("copysign", angle)), angle)


MOST_MULTIPLIED = 99  # the largest power that NumPy multiplies out
_BITS = MOST_MULTIPLIED.bit_length()


def power(z: Complex, w: Complex, may_be_whole: bool) -> Complex:
    """Compute `z ** w`, with the special values of `numpy.power`.

    NumPy multiplies out an integer power below 100, and takes any other as `exp(w * log(z))`. So does this,
    with one difference: a negative power of a huge number is right, where NumPy overflows on the way. Without
    `may_be_whole`, w is known to be no integer that would be multiplied out.
    """
    result = exp(_multiply_keeping_infinities(w, log(z)))
    if may_be_whole:
        bits: list[CodeValue] = []
        rest = abs(w.real)
        for place in reversed(range(_BITS)):
            bits.insert(0, ~(rest < 1 << place))
            rest = where(bits[0], rest - (1 << place), rest)
        is_whole = rest.equals(0) & w.imag.equals(0) & (abs(w.real) < MOST_MULTIPLIED + 1)
        whole = _whole_power(z, bits, w.real < 0, [w.real.equals(n) for n in (1, 2, 3)])
        result = select(is_whole, whole, result)
    return select(is_zero(w), _constant(z, 1, 0), _with_powers_of_zero(result, z, w.real > 0))


def constant_power(z: Complex, exponent: float) -> Complex:
    """Compute `z ** exponent` for 0.5, -0.5 or an integer up to `MOST_MULTIPLIED` in size."""
    if exponent == 0:
        return _constant(z, 1, 0)
    if exponent == 0.5:
        result = select(is_infinite(z), _constant(z, inf, nan), sqrt(z))
    elif exponent == -0.5:
        result = select(is_infinite(z), _constant(z, 0, 0), divide(_constant(z, 1, 0), sqrt(z)))
    else:
        bits = [bool(int(abs(exponent)) >> place & 1) for place in range(_BITS)]
        result = _whole_power(z, bits, exponent < 0, [exponent == n for n in (1, 2, 3)])
    return _with_powers_of_zero(result, z, exponent > 0)


def _whole_power(
    z: Complex,
    bits: Sequence[CodeValue | bool],
    is_negative: CodeValue | bool,
    is_short: Sequence[CodeValue | bool],
) -> Complex:
    """Raise z to an integer power by squaring, in NumPy's order, which decides where inf becomes NaN.

    `bits` are those of the exponent's magnitude, the lowest first. `is_short` says whether the exponent is 1,
    2 or 3, which NumPy multiplies out with no leading factor of 1.
    """
    one = _constant(z, 1, 0)
    # A large number is inverted first, so that a tiny result does not come of an infinite one.
    is_large = ((abs(z.real) > 1) | (abs(z.imag) > 1)) & ~is_infinite(z)
    square = select(is_negative, select(is_large, divide(one, z), z), z)
    result = one
    for bit in bits:
        result = select(bit, multiply(result, square), result)
        square = multiply(square, square)
    result = select(is_negative, select(is_large, result, divide(one, result)), result)
    for is_this, short in zip(is_short, (z, multiply(z, z), multiply(z, multiply(z, z)))):
        result = select(is_this, short, result)
    return result


def _with_powers_of_zero(result: Complex, z: Complex, is_positive: CodeValue | bool) -> Complex:
    """Replace the powers of 0: they are 0 if the exponent's real part is positive, and NaN otherwise."""
    return select(is_zero(z), select(is_positive, _constant(z, 0, 0), _constant(z, nan, nan)), result)


def _multiply_keeping_infinities(z: Complex, w: Complex) -> Complex:
    """Multiply as C does: an infinite product is infinite, even where the plain formula gives two NaN."""
    plain = multiply(z, w)
    is_unbounded = is_infinite(z) | is_infinite(w)
    for part in z:
        is_unbounded |= is_infinite(Complex(part * w.real, part * w.imag))
    recovered = Complex(*(part * inf for part in multiply(_direction(z), _direction(w))))
    return select(is_unbounded & is_nan(plain.real) & is_nan(plain.imag), recovered, plain)


def _direction(z: Complex) -> Complex:
    """Make a number finite: an infinite part becomes 1 or -1, and the other part, or a NaN, becomes 0."""

    def finite(part: CodeValue) -> CodeValue:
        unit = where(abs(part).equals(inf), part.like(1), 0).apply("copysign", part)
        return where(is_infinite(z) | is_nan(part), unit, part)

    return Complex(*map(finite, z))


def _constant(like: Complex, real: float, imag: float) -> Complex:
    return Complex(like.real.like(real), like.real.like(imag))
