"""The table of elementwise functions.

Each row holds all that the parser, the planner, the CPU and the kernels know about one function. The planner
imports neither NumPy nor Triton, so a row gives their functions by name.
"""

import cmath
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from ..dtypes import is_complex, is_integral, real
from ..promotion import as_float
from ..ranges import Range

T = TypeVar("T")


class ChainRule(NamedTuple):
    """The tools with which a derivative writes the cotangents of one op's arguments.

    Every int is the position of an op in the expression that is being built. Complex derivatives are
    conjugated, which is torch's convention.
    """

    value: int  # the op itself
    cotangent: int  # of that value
    apply: Callable[..., int]  # apply(function, *arguments) adds an op in the arguments' dtype
    number: Callable[[complex], int]  # adds a constant in that dtype
    constant_at: Callable[[int], complex | None]  # returns an op's value, if the op is a constant

    def times(self, slope: int) -> int:
        """Return `cotangent * conj(slope)`."""
        return self.apply("multiply", self.cotangent, self.apply("conj", slope))

    def over(self, divisor: int) -> int:
        """Return `cotangent / conj(divisor)`."""
        return self.apply("divide", self.cotangent, self.apply("conj", divisor))

    def unless_zero(self, x: int, share: int) -> int:
        """Return `share` where x is not 0, and 0 elsewhere."""
        return self.apply("where", self.apply("abs", x), share, self.number(0))


class ElementwiseFunction(NamedTuple):
    """One row of the table. The function computes what its NumPy function does, except as noted in its row.

    >>> exp = function_named("exp")
    >>> exp.dtype_rule("int16"), exp.fold(0), exp.device
    ('float32', 1.0, 'exp')
    """

    name: str
    arity: int
    dtype_rule: Callable[[str], str]  # maps the arguments' promoted dtype to the one that they are cast to
    fold: Callable[..., Any]  # computes it on Python's numbers, for constant folding
    # derivative(chain_rule, *arguments) returns each argument's cotangent, or None where there is none.
    derivative: Callable[..., Sequence[int | None]]
    numpy: str  # the NumPy function that the CPU calls, or else one in `runtime/devices/cpu/special.py`
    # What a kernel calls on real numbers: any libdevice function of one argument, or else a name that
    # `apply` in `triton_kernels/elementwise/code_kernel.py` or `_real_function` in `translate.py` handles.
    device: str
    # The function in `triton_kernels/elementwise/complex_functions.py`. None refuses complex arguments.
    complex_form: str | None = None
    cost: int = 1  # roughly the machine instructions of `device` in float32, which only sizes tiles
    # Maps the arguments' ranges to the result's. Required unless `dtype_rule` turns integers into floats.
    integer_range: Callable[..., Range] | None = None
    modular_arguments: int = 0  # how many leading arguments may wrap with the result still right mod 2**64
    has_real_result: bool = False  # even for complex arguments
    is_test: bool = False  # whether its value is a bool
    # Whether its bits, on real numbers, are the same on every device and in every loop.
    is_exact: bool = False
    symbol: str = ""  # the infix operator that programs write instead of the name
    is_internal: bool = False  # programs cannot call it by name

    def result_dtype(self, dtype: str) -> str:
        """Return the dtype of its value, for arguments of `dtype`."""
        return "bool" if self.is_test else real(dtype) if self.has_real_result else dtype

    def takes(self, dtype: str) -> bool:
        """Return whether it can be computed on arguments of this dtype."""
        if is_integral(dtype):
            return self.integer_range is not None
        return self.complex_form is not None if is_complex(dtype) else self.derivative is not _of_integers


def function_named(name: str) -> ElementwiseFunction:
    """Return a function's row. The parser refuses unknown names, so one that arrives here is a bug."""
    if name not in FUNCTIONS:
        raise LookupError(f"there is no elementwise function {name!r}")
    return FUNCTIONS[name]


def _unchanged(given: T) -> T:
    return given


def _bool_as_int8(dtype: str) -> str:
    """Treat bools as integers, as Python does, for a function that NumPy refuses to apply to them."""
    return "int8" if dtype == "bool" else dtype


def _integers_as_float64(dtype: str) -> str:
    return "float64" if is_integral(dtype) else dtype


def _from_math(name: str) -> Callable[[complex], Any]:
    """Return the fold that calls `math.<name>`, or `cmath.<name>` for a complex number."""
    return lambda x: getattr(cmath if isinstance(x, complex) else math, name)(x)


def _constant(_: ChainRule, *arguments: int) -> list[None]:
    """Return no cotangents, for a test or a step function."""
    return [None] * len(arguments)


def _of_integers(_: ChainRule, *arguments: int) -> list[None]:
    """Stand for the derivative of a function that takes no floats."""
    return [None] * len(arguments)


def _truth(*_: Range) -> Range:
    return Range.of("bool")


def _rounding(function: Callable[[float], int]) -> Callable[[float], float]:
    """Return the fold that keeps a float a float, and an infinity as it is."""
    return lambda x: math.copysign(function(x), x) if isinstance(x, float) and math.isfinite(x) else x


def _sign(x: float) -> float:
    return x if math.isnan(x) else type(x)((x > 0) - (x < 0))


def _sigmoid(x: float) -> float:
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def _erf_derivative(d: ChainRule, x: int) -> list[int]:
    bell = d.apply("exp", d.apply("negative", d.apply("multiply", x, x)))
    return [d.times(d.apply("multiply", d.number(2 / math.sqrt(math.pi)), bell))]


def _remainder_derivative(d: ChainRule, a: int, b: int) -> list[int]:
    return [d.cotangent, d.apply("negative", d.times(d.apply("floor_divide", a, b)))]


def _abs_derivative(d: ChainRule, x: int) -> list[int]:
    length = d.apply("where", d.value, d.value, d.number(1))  # 0 / 0 would put NaN in a second derivative
    return [d.unless_zero(x, d.apply("multiply", d.cotangent, d.apply("divide", x, length)))]


def _power_derivative(d: ChainRule, base: int, exponent: int) -> list[int]:
    # A constant exponent stays a constant, so that a small power is still a few multiplications.
    constant = d.constant_at(exponent)
    lowered = d.apply("subtract", exponent, d.number(1)) if constant is None else d.number(constant - 1)
    return [
        d.unless_zero(exponent, d.times(d.apply("multiply", exponent, d.apply("power", base, lowered)))),
        d.unless_zero(base, d.times(d.apply("multiply", d.value, d.apply("log", base)))),
    ]


def _extremum_derivative(d: ChainRule, a: int, b: int) -> list[int]:
    """Give the cotangent to the argument that won, or half of it to each in a tie."""
    is_tie = d.apply("equal", a, b)
    share = d.apply("where", is_tie, d.apply("multiply", d.cotangent, d.number(0.5)), d.cotangent)
    return [d.apply("where", d.apply("equal", x, d.value), share, d.number(0)) for x in (a, b)]


def _where_derivative(d: ChainRule, condition: int, *_: int) -> list[int | None]:
    zero = d.number(0)
    return [
        None,
        d.apply("where", condition, d.cotangent, zero),
        d.apply("where", condition, zero, d.cotangent),
    ]


# fmt: off
_ROWS = (
    # Functions that programs call by name.
    ElementwiseFunction(
        "abs", 1, _unchanged, abs, _abs_derivative,
        numpy="abs", device="abs", complex_form="absolute", has_real_result=True,
        integer_range=Range.absolute, is_exact=True,
    ),
    # These three never reach a kernel with a real argument, since `ExprBuilder.apply` simplifies them.
    ElementwiseFunction(
        "conj", 1, _unchanged, lambda x: x.conjugate(), lambda d, x: [d.apply("conj", d.cotangent)],
        numpy="conj", device="", complex_form="conj", integer_range=lambda x: x,
    ),
    ElementwiseFunction(
        "real", 1, _unchanged, lambda x: x.real, lambda d, x: [d.cotangent],
        numpy="real", device="", complex_form="real_part", has_real_result=True, integer_range=lambda x: x,
    ),
    ElementwiseFunction(
        "imag", 1, _unchanged, lambda x: x.imag,
        lambda d, x: [d.apply("multiply", d.cotangent, d.number(1j))],
        numpy="imag", device="", complex_form="imaginary_part", has_real_result=True,
        integer_range=lambda x: Range.only(0),
    ),
    ElementwiseFunction(
        "exp", 1, as_float, _from_math("exp"), lambda d, x: [d.times(d.value)],
        numpy="exp", device="exp", complex_form="exp", cost=12,
    ),
    ElementwiseFunction(
        "log", 1, as_float, _from_math("log"), lambda d, x: [d.over(x)],
        numpy="log", device="log", complex_form="log", cost=25,
    ),
    ElementwiseFunction(
        "sqrt", 1, as_float, _from_math("sqrt"), lambda d, x: [d.over(d.apply("add", d.value, d.value))],
        numpy="sqrt", device="sqrt_rn", complex_form="sqrt", cost=12, is_exact=True,
    ),
    ElementwiseFunction(
        "tanh", 1, as_float, _from_math("tanh"),
        lambda d, x: [d.times(d.apply("subtract", d.number(1), d.apply("multiply", d.value, d.value)))],
        numpy="tanh", device="tanh", complex_form="tanh", cost=25,
    ),
    ElementwiseFunction(
        "sin", 1, as_float, _from_math("sin"), lambda d, x: [d.times(d.apply("cos", x))],
        numpy="sin", device="sin", complex_form="sin", cost=80,
    ),
    ElementwiseFunction(
        "cos", 1, as_float, _from_math("cos"), lambda d, x: [d.apply("negative", d.times(d.apply("sin", x)))],
        numpy="cos", device="cos", complex_form="cos", cost=80,
    ),
    ElementwiseFunction(
        "log1p", 1, as_float, math.log1p, lambda d, x: [d.over(d.apply("add", x, d.number(1)))],
        numpy="log1p", device="log1p", cost=25,
    ),
    ElementwiseFunction(
        "expm1", 1, as_float, math.expm1, lambda d, x: [d.times(d.apply("exp", x))],
        numpy="expm1", device="expm1", cost=25,
    ),
    ElementwiseFunction("erf", 1, as_float, math.erf, _erf_derivative, numpy="erf", device="erf", cost=25),
    # The slope is not s * (1 - s), which would round to 0 for a large argument.
    ElementwiseFunction(
        "sigmoid", 1, as_float, _sigmoid,
        lambda d, x: [d.times(d.apply("multiply", d.value, d.apply("sigmoid", d.apply("negative", x))))],
        numpy="sigmoid", device="sigmoid", cost=25,
    ),
    # These three leave an integer as it is. `round` takes a half to the even neighbour.
    ElementwiseFunction(
        "floor", 1, _unchanged, _rounding(math.floor), _constant,
        numpy="floor", device="floor", integer_range=_unchanged, is_exact=True,
    ),
    ElementwiseFunction(
        "ceil", 1, _unchanged, _rounding(math.ceil), _constant,
        numpy="ceil", device="ceil", integer_range=_unchanged, is_exact=True,
    ),
    ElementwiseFunction(
        "round", 1, _unchanged, _rounding(round), _constant,
        numpy="rint", device="rint", integer_range=_unchanged, is_exact=True,
    ),
    ElementwiseFunction(
        "sign", 1, _bool_as_int8, _sign, _constant,
        numpy="sign", device="sign", integer_range=lambda x: Range(*map(_sign, x)), is_exact=True,
    ),
    ElementwiseFunction(
        "isnan", 1, _unchanged, cmath.isnan, _constant,
        numpy="isnan", device="isnan", complex_form="has_nan", integer_range=_truth, is_test=True,
        is_exact=True,
    ),
    ElementwiseFunction(
        "isfinite", 1, _unchanged, cmath.isfinite, _constant,
        numpy="isfinite", device="isfinite", complex_form="all_finite", integer_range=_truth, is_test=True,
        is_exact=True,
    ),
    # The condition is real, and is the only argument in the table that keeps its own dtype.
    ElementwiseFunction(
        "where", 3, _unchanged, lambda condition, a, b: a if condition else b, _where_derivative,
        numpy="where", device="where", complex_form="select", is_exact=True,
        integer_range=lambda _, a, b: Range(min(*a, *b), max(*a, *b)),
    ),
    # In these two a NaN wins, as in NumPy.
    ElementwiseFunction(
        "maximum", 2, _unchanged, lambda a, b: b if math.isnan(b) else max(a, b), _extremum_derivative,
        numpy="maximum", device="maximum", integer_range=lambda a, b: Range(*map(max, a, b)), is_exact=True,
    ),
    ElementwiseFunction(
        "minimum", 2, _unchanged, lambda a, b: b if math.isnan(b) else min(a, b), _extremum_derivative,
        numpy="minimum", device="minimum", integer_range=lambda a, b: Range(*map(min, a, b)), is_exact=True,
    ),

    # Operators. On bools, + is "or" and * is "and".
    ElementwiseFunction(
        "add", 2, _unchanged, operator.add, lambda d, a, b: [d.cotangent, d.cotangent],
        numpy="add", device="add", complex_form="add", symbol="+",
        integer_range=Range.plus, modular_arguments=2, is_exact=True,
    ),
    ElementwiseFunction(
        "subtract", 2, _bool_as_int8, operator.sub,
        lambda d, a, b: [d.cotangent, d.apply("negative", d.cotangent)],
        numpy="subtract", device="subtract", complex_form="subtract", symbol="-",
        integer_range=lambda a, b: a.plus(b.negated()), modular_arguments=2, is_exact=True,
    ),
    ElementwiseFunction(
        "multiply", 2, _unchanged, operator.mul, lambda d, a, b: [d.times(b), d.times(a)],
        numpy="multiply", device="multiply", complex_form="multiply", symbol="*",
        integer_range=Range.times, modular_arguments=2, is_exact=True,
    ),
    ElementwiseFunction(
        "divide", 2, _integers_as_float64, operator.truediv,
        lambda d, a, b: [d.over(b), d.apply("negative", d.times(d.apply("divide", d.value, b)))],
        numpy="divide", device="div_rn", complex_form="divide", cost=12, symbol="/", is_exact=True,
    ),
    # An integer to a negative power, which NumPy refuses, is rounded towards 0.
    ElementwiseFunction(
        "power", 2, _bool_as_int8, operator.pow, _power_derivative,
        numpy="power", device="pow", complex_form="power", cost=80, symbol="**",
        integer_range=Range.power, modular_arguments=1,
    ),
    # These two round towards -inf. For integers, a divisor of 0 gives 0.
    ElementwiseFunction(
        "floor_divide", 2, _bool_as_int8, operator.floordiv, _constant,
        numpy="floor_divide", device="floor_divide", cost=80, symbol="//", integer_range=Range.floor_divided,
        is_exact=True,
    ),
    ElementwiseFunction(
        "remainder", 2, _bool_as_int8, operator.mod, _remainder_derivative,
        numpy="remainder", device="remainder", cost=80, symbol="%", integer_range=Range.remainder,
        is_exact=True,
    ),
    ElementwiseFunction(
        "bitwise_and", 2, _unchanged, operator.and_, _of_integers,
        numpy="bitwise_and", device="and", symbol="&", integer_range=Range.bitwise, is_exact=True,
    ),
    ElementwiseFunction(
        "bitwise_or", 2, _unchanged, operator.or_, _of_integers,
        numpy="bitwise_or", device="or", symbol="|", integer_range=Range.bitwise, is_exact=True,
    ),
    # The parser turns `a > b` into `b < a`, and `>=` likewise.
    ElementwiseFunction(
        "less", 2, _unchanged, operator.lt, _constant,
        numpy="less", device="less", symbol="<", integer_range=_truth, is_test=True, is_exact=True,
    ),
    ElementwiseFunction(
        "less_equal", 2, _unchanged, operator.le, _constant,
        numpy="less_equal", device="less_equal", symbol="<=", integer_range=_truth, is_test=True,
        is_exact=True,
    ),
    ElementwiseFunction(
        "equal_to", 2, _unchanged, operator.eq, _constant,
        numpy="equal", device="equal", complex_form="equal", symbol="==", integer_range=_truth, is_test=True,
        is_exact=True,
    ),
    ElementwiseFunction(
        "not_equal", 2, _unchanged, operator.ne, _constant,
        numpy="not_equal", device="not_equal", complex_form="not_equal", symbol="!=", integer_range=_truth,
        is_test=True, is_exact=True,
    ),

    # Functions that signs, derivatives and reductions need.
    ElementwiseFunction(
        "negative", 1, _bool_as_int8, operator.neg, lambda d, x: [d.apply("negative", d.cotangent)],
        numpy="negative", device="negative", complex_form="negative", is_internal=True,
        integer_range=Range.negated, modular_arguments=1, is_exact=True,
    ),
    # These two give 1 or 0 in their arguments' dtype, as a weight that a derivative sums.
    ElementwiseFunction(
        "equal", 2, _unchanged, operator.eq, _constant,
        numpy="equal", device="equal", is_internal=True, integer_range=_truth,
    ),
    ElementwiseFunction(
        "greater", 2, _unchanged, operator.gt, _constant,
        numpy="greater", device="greater", is_internal=True, integer_range=_truth,
    ),
    ElementwiseFunction(
        "logaddexp", 2, as_float, lambda a, b: max(a, b) + math.log1p(math.exp(-abs(a - b))),
        lambda d, a, b: [d.times(d.apply("exp", d.apply("subtract", x, d.value))) for x in (a, b)],
        numpy="logaddexp", device="logaddexp", is_internal=True,
    ),
)
# fmt: on
FUNCTIONS = {row.name: row for row in _ROWS}
