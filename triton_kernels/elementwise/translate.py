"""Translate a `ScalarExpr` into `Code`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf
from typing import NamedTuple

from ...planner.dtypes import COUNTER, accumulator, is_complex, is_integral, itemsize, real
from ...planner.ir.expr import ScalarExpr, ScalarOp
from ...planner.ir.functions import function_named
from . import complex_functions
from .code import Code, CodeValue, CodeWriter, where
from .complex_functions import Complex

CodeNumber = CodeValue | Complex


class OperandType(NamedTuple):
    """All of an operand that the code depends on, as in `Strided`."""

    dtype: str
    conjugate: bool = False
    lookups: tuple[tuple[int, int], ...] = ()


_TRUTH = "int32"  # holds a bool as 0 or 1, since a thread has few registers of one bit
_BOOLEAN = {"add": "or", "multiply": "and"}
# Up to these, a constant power is multiplied out.
_MOST_REAL_POWER = 4  # each multiplication of floats adds half an ulp
_HALF_POWERS = (0.5, 1.5, 2.5)  # of a squared distance, as potentials and forces have them
_MOST_INTEGER_POWER = 99  # a dozen multiplications at most, where a loop would take a turn for each bit


def held_as(dtype: str) -> str:
    """Return the dtype in which a kernel keeps a number, or each part of a complex one."""
    return _TRUTH if dtype == "bool" else real(accumulator(dtype))


@lru_cache(256)
def translate(
    expr: ScalarExpr,
    sources: tuple[OperandType, ...],
    factored: bool = False,
    results: tuple[int, ...] = (-1,),
) -> Code:
    """Return the code of an expression's value, or of those at the positions `results`.

    With `factored`, the expression ends in a real product, and the code's results are the two factors.
    """
    writer = CodeWriter()
    values: list[CodeNumber] = []
    counters = [i for i, x in enumerate(sources) if x.dtype == COUNTER]
    for op in expr.ops:
        arguments = [values[x] for x in op.arguments]
        if op.function == "read":
            value = _read(op, sources[op.operand], partial(writer.read, op.operand))
        elif op.function == "gather":
            value = _gather(writer, op, sources[op.operand], [_parts(x)[0] for x in arguments])
        elif op.function == "index":
            value = writer.read(counters[op.operand], 0, op.dtype)
        elif op.function == "number":
            value = _number(writer, op)
        elif op.function == "cast":
            value = _cast(arguments[0], op.dtype)
        elif op.function == "rounded":
            value = _parts(arguments[0])[0].to(op.text).to(op.dtype)
        elif op.function == "where":
            value = _where(*arguments)
        elif op.function == "power" and (exponent := _small_exponent(expr, op)) is not None:
            value = _constant_power(arguments[0], exponent)
        elif op.function == "power" and is_complex(op.dtype):
            may_be_whole = _constant_exponent(expr, op) is None  # or else it is not small, or not whole
            z, w = (Complex(*_parts(x)) for x in arguments)
            value = complex_functions.power(z, w, may_be_whole)
        elif isinstance(arguments[0], Complex):
            value = _complex_function(op, [x for x in arguments if isinstance(x, Complex)])
        else:
            value = _real_function(op, [x for x in arguments if isinstance(x, CodeValue)])
        values.append(value)
    if factored:
        return writer.code([_parts(values[x])[0] for x in factors_of(expr)])
    return writer.code([_parts(values[x])[part] for x in results for part in (0, -1)])


def factors_of(expr: ScalarExpr) -> tuple[int, ...]:
    """Return the two ops whose real floating product is an expression's value, or else nothing."""
    last = expr.ops[-1]
    if is_integral(last.dtype) or is_complex(last.dtype):
        return ()
    if last.function == "power" and _small_exponent(expr, last) == 2:
        return last.arguments[:1] * 2
    return last.arguments if last.function == "multiply" else ()


def _parts(number: CodeNumber) -> tuple[CodeValue, ...]:
    return number if isinstance(number, Complex) else (number,)


def _gather(
    writer: CodeWriter, op: ScalarOp, table: OperandType, positions: Sequence[CodeValue]
) -> CodeNumber:
    """Read a table at these positions. Nothing is loaded where one is out of range."""
    offset, inside = writer.constant(0, "int64"), writer.constant(1, "int32").to("bool")
    for position, (extent, stride) in zip(positions, table.lookups, strict=True):
        inside &= (position >= 0) & (position < writer.number(extent, position.dtype))
        offset += position.to("int64") * writer.number(
            stride * (2 if is_complex(table.dtype) else 1), "int64"
        )
    return _read(op, table, lambda part, dtype: writer.load(op.operand, offset + part, inside, dtype))


def _read(op: ScalarOp, source: OperandType, read_part: Callable[[int, str], CodeValue]) -> CodeNumber:
    dtype, conjugate = "int64" if source.dtype == COUNTER else source.dtype, source.conjugate
    first = read_part(0, held_as(dtype))
    if dtype == "bool":  # any byte but 0 gives 1. After a comparison, ptxas would go on in predicates
        first = (first + 255).apply("shift_right", 8)
    if not is_complex(dtype):
        return first if dtype == op.dtype else _cast(first, op.dtype)
    second = read_part(1, held_as(dtype))
    return _cast(Complex(first, -second if conjugate else second), op.dtype)


def _number(writer: CodeWriter, op: ScalarOp) -> CodeNumber:
    first = writer.number(op.value.real, held_as(op.dtype))
    return Complex(first, writer.number(op.value.imag, first.dtype)) if is_complex(op.dtype) else first


def _cast(number: CodeNumber, dtype: str) -> CodeNumber:
    first, *second = _parts(number)
    if dtype == "bool":
        return first.to("bool").to(_TRUTH)
    first = first.to(held_as(dtype))
    if not is_complex(dtype):
        return first
    return Complex(first, second[0].to(first.dtype) if second else first.like(0))


def _where(condition: CodeNumber, chosen: CodeNumber, otherwise: CodeNumber) -> CodeNumber:
    assert isinstance(condition, CodeValue)
    if isinstance(chosen, Complex) and isinstance(otherwise, Complex):
        return complex_functions.select(condition.to("bool"), chosen, otherwise)
    assert isinstance(chosen, CodeValue) and isinstance(otherwise, CodeValue)
    return where(condition.to("bool"), chosen, otherwise)


def _real_function(op: ScalarOp, arguments: Sequence[CodeValue]) -> CodeValue:
    first, *others = arguments
    function = function_named(op.function).device
    match function:
        case "negative":
            return -first
        case "equal" | "greater":
            return first.apply(function, *others).to(held_as(op.dtype))
        case "less":
            return (first < others[0]).to(_TRUTH)
        case "less_equal":
            return (others[0] >= first).to(_TRUTH)
        case "not_equal" | "isnan":
            return (~first.equals(arguments[-1])).to(_TRUTH)
        case "isfinite":
            return (first.equals(first) if is_integral(first.dtype) else abs(first) < inf).to(_TRUTH)
        case "sign":  # adding 0 turns -0.0 into 0.0, and keeps a NaN
            return where(first > 0, 1, where(first < 0, -1, first + 0))
        case "sigmoid":
            small = (-abs(first)).apply("exp")
            return where(first < 0, small, 1) / (small + 1)
        case "floor_divide" | "remainder":
            divide = _integer_divmod if is_integral(op.dtype) else _float_divmod
            return divide(first, others[0])[function == "remainder"]
        case "pow" if is_integral(op.dtype):
            # Given as a constant, the count of bits would have its loop unrolled, which is slow to compile.
            return first.apply("integer_power", *others, first.writer.number(8 * itemsize(op.dtype), "int32"))
        case "logaddexp":
            gap = where(first.equals(others[0]), 0, abs(first - others[0]))  # inf - inf would be NaN
            return first.apply("maximum", *others) + (-gap).apply("exp").apply("log1p")
    return first.apply(_BOOLEAN.get(function, function) if op.dtype == "bool" else function, *others)


def _integer_divmod(a: CodeValue, b: CodeValue) -> tuple[CodeValue, CodeValue]:
    """Return `a // b` and `a % b` as NumPy does. The division is never by 0, and never overflows."""
    is_zero = b.equals(0)
    is_minus_one = (b < 0) & b.equals(-1)
    divisor = where(is_zero | is_minus_one, 1, b)
    quotient = a.apply("quotient", divisor)
    rest = a - quotient * divisor
    is_above = _differ_in_sign(rest, divisor)
    floor = where(is_zero, 0, where(is_minus_one, -a, where(is_above, quotient - 1, quotient)))
    return floor, where(is_above, rest + divisor, rest)


def _float_divmod(a: CodeValue, b: CodeValue) -> tuple[CodeValue, CodeValue]:
    """Return `a // b` and `a % b` as NumPy does: from the exact remainder, and with its signs of zero."""
    rest, zero = a.apply("fmod", b), a.like(0)
    is_above = _differ_in_sign(rest, b)
    quotient = (a - rest) / b - where(is_above, 1, zero)  # a whole number, but for its rounding
    floor = quotient.apply("floor")
    floor = where(
        quotient.equals(0), zero.apply("copysign", a / b), where(quotient - floor > 0.5, floor + 1, floor)
    )
    remainder = where(rest.equals(0), zero.apply("copysign", b), where(is_above, rest + b, rest))
    return where(b.equals(0), a / b, floor), remainder


def _differ_in_sign(a: CodeValue, b: CodeValue) -> CodeValue:
    return ((a < 0) & (b > 0)) | ((a > 0) & (b < 0))


def _complex_function(op: ScalarOp, arguments: Sequence[Complex]) -> CodeNumber:
    form = function_named(op.function).complex_form
    assert form  # `ExprBuilder.apply` refuses complex arguments otherwise
    result: CodeNumber = getattr(complex_functions, form)(*arguments)
    return _parts(result)[0].to(_TRUTH) if op.dtype == "bool" else result


def _constant_exponent(expr: ScalarExpr, power: ScalarOp) -> complex | None:
    """Return a power's exponent, if it is a constant."""
    exponent, sign = expr.ops[power.arguments[1]], 1
    # On the way to floats, casts and signs change no such number.
    while exponent.function in ("cast", "negative") and not is_integral(exponent.dtype):
        sign = -sign if exponent.function == "negative" else sign
        exponent = expr.ops[exponent.arguments[0]]
    return sign * exponent.value if exponent.function == "number" else None


def _small_exponent(expr: ScalarExpr, power: ScalarOp) -> float | None:
    """Return a power's exponent, if it is a constant that needs only products, a division or a root."""
    exponent = _constant_exponent(expr, power)
    if exponent is None or exponent.imag:
        return None
    value = exponent.real
    if is_integral(power.dtype):
        return value if 0 <= value <= _MOST_INTEGER_POWER else None
    most = complex_functions.MOST_MULTIPLIED if is_complex(power.dtype) else _MOST_REAL_POWER
    roots = (0.5,) if is_complex(power.dtype) else _HALF_POWERS
    return value if abs(value) in roots or (abs(value) <= most and value == int(value)) else None


def _constant_power(base: CodeNumber, exponent: float) -> CodeNumber:
    """Raise a number to one of the exponents that `_small_exponent` accepts."""
    if isinstance(base, Complex):
        return complex_functions.constant_power(base, exponent)
    if exponent == 0.5:  # NumPy takes the root too, so -inf gives NaN
        return base.apply("sqrt_rn")
    if exponent == -0.5:  # unlike their roots, the powers of -0.0 and -inf are those of 0.0 and inf
        return where(base.equals(-inf), 0, 1 / abs(base.apply("sqrt_rn")))
    if exponent % 1:
        root, size = base.apply("sqrt_rn"), abs(base)
        power = abs(root) if exponent > 0 else 1 / abs(root)
        for _ in range(int(abs(exponent))):
            power = power * size if exponent > 0 else power / size
        return where(base.equals(-inf), inf if exponent > 0 else 0, power)
    # The reciprocal comes first, so that a subnormal result does not come of an infinite one.
    base = 1 / base if exponent < 0 else base
    return _by_squaring(base, int(abs(exponent))) if exponent else base.like(1)


def _by_squaring(base: CodeValue, exponent: int) -> CodeValue:
    if exponent == 1:
        return base
    root = _by_squaring(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root
