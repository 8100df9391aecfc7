"""A program's elementwise expressions before they are stored, typed by NumPy's promotion rules."""

import cmath
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..dtypes import bounds, is_complex, is_integral
from ..fork_safety import cached_property
from ..ir.expr import ExprBuilder, ScalarExpr
from ..ir.functions import function_named
from ..promotion import result_dtype
from .syntax import LARGEST_WHOLE, Huge, constant_of
from .values import Read, sizes_of

CAST = "cast"  # as a formula's function
# The bits of each significand, the `frexp` exponent of the least normal number, and the largest number.
_HALF_FORMATS = {"float16": (11, -13, 65504.0), "bfloat16": (8, -125, 2.0**128 - 2.0**120)}


class Number(NamedTuple):
    """A Python scalar. It is weakly typed (NEP 50): it promotes an array only to its own kind of number."""

    value: complex


@dataclass(frozen=True, eq=False)
class Formula:
    """An elementwise function of other items, which are broadcast over all their labels."""

    function: str  # a key of `functions.FUNCTIONS`, or CAST
    arguments: tuple["Item", ...]
    computed_in: str  # the dtype that the arguments are cast to

    @property
    def dtype(self) -> str:
        return (
            self.computed_in
            if self.function == CAST
            else function_named(self.function).result_dtype(self.computed_in)
        )

    @property
    def is_exact(self) -> bool:
        """True if any two kernels compute the same bits for it."""
        is_square = self.function == "power" and self.arguments[1] == Number(2)
        own = self.function == CAST or is_square or function_named(self.function).is_exact
        own = is_integral(self.computed_in) or (own and not is_complex(self.computed_in))
        return own and all(x.is_exact for x in self.arguments if isinstance(x, Formula))

    @cached_property
    def reads(self) -> tuple[Read, ...]:
        return tuple(dict.fromkeys(read for x in self.arguments for read in reads_of(x)))

    @cached_property
    def length(self) -> int:
        """The number of functions that it applies."""
        return 1 + sum(x.length for x in self.arguments if isinstance(x, Formula))

    def functions(self) -> Iterator[str]:
        yield self.function
        for argument in self.arguments:
            if isinstance(argument, Formula):
                yield from argument.functions()


Item = Number | Read | Formula


def reads_of(item: Item) -> tuple[Read, ...]:
    if isinstance(item, Formula):
        return item.reads
    return (item,) if isinstance(item, Read) else ()


def labels_in(item: Item) -> dict[str, int]:
    """Return an item's labels, with their sizes."""
    return sizes_of(reads_of(item))


def varies(item: Item) -> bool:
    return any(read.value.varies for read in reads_of(item))


def renamed(item: Item, names: Mapping[str, str]) -> Item:
    if isinstance(item, Formula):
        return Formula(item.function, tuple(renamed(x, names) for x in item.arguments), item.computed_in)
    return item.renamed(names) if isinstance(item, Read) else item


def common_dtype(items: Iterable[Item]) -> str:
    """Return the dtype to which these items promote.

    A Python scalar that changes between iterations is weakly typed (NEP 50), so a float32 array stays
    float32. An integer array is promoted, because a later iteration's value might not fit its dtype.
    """
    dtypes, numbers, changing = [], [], []
    for item in items:
        if isinstance(item, Number):
            numbers += [] if isinstance(item.value, bool) else [item.value]
        elif all(x.value.is_number for x in reads_of(item)):
            changing.append(item.dtype)
        else:
            dtypes.append(item.dtype)
    if all(map(is_integral, dtypes)):
        return result_dtype(dtypes + changing, scalars=numbers)
    return result_dtype(dtypes, scalars=[*numbers, *(1j for x in changing if is_complex(x))])


def dtype_for(function: str, arguments: Sequence[Item]) -> str:
    """Return the dtype in which a function is computed.

    An integer to a negative constant power, which NumPy refuses, is a float as in Python.
    """
    dtype, last = common_dtype(arguments[function == "where" :]), arguments[-1]
    if function_named(function).is_test and is_integral(dtype):  # a number past the dtype compares exactly
        numbers = [x.value.real for x in arguments if isinstance(x, Number)]
        holders = (dtype,) if dtype == "uint64" else (dtype, "int64")
        return next(
            (x for x in holders if all(bounds(x)[0] <= n <= bounds(x)[1] for n in numbers)), "float64"
        )
    is_reciprocal = function == "power" and isinstance(last, Number) and last.value.real < 0
    return "float64" if is_integral(dtype) and is_reciprocal else function_named(function).dtype_rule(dtype)


def rounded_number(number: float, half: str) -> float:
    """Return the nearest number of a half type. A tie goes to the even one, and an overflow to infinity.

    >>> rounded_number(0.1, "float16"), rounded_number(0.1, "bfloat16"), rounded_number(7e4, "float16")
    (0.0999755859375, 0.10009765625, inf)
    """
    if not math.isfinite(number):
        return number
    digits, least_exponent, largest = _HALF_FORMATS[half]
    ulp = 2.0 ** (max(math.frexp(number)[1], least_exponent) - digits)
    nearest = round(number / ulp) * ulp
    return math.copysign(math.inf if abs(nearest) > largest else nearest, number)


def folded(function: str, values: Sequence[complex]) -> Number:
    """Apply a function to numbers. Raises `ArithmeticError` or `ValueError` if no double holds the result."""
    result = _folded(function, values)
    if all(map(cmath.isfinite, values)):
        underflows = function in ("multiply", "divide", "power") and all(values) and not result.value
        if underflows or not cmath.isfinite(result.value):
            raise OverflowError
    return result


def _folded(function: str, values: Sequence[complex]) -> Number:
    if function in ("add", "subtract", "multiply", "negative"):
        values = [x.whole if isinstance(x, Huge) else x for x in values]
    if function == "power" and all(isinstance(x, int) for x in values):
        base, exponent = values
        if abs(exponent) >= 2 * LARGEST_WHOLE.bit_length():  # an exact power could take very long
            values = [base.real * 1.0, exponent]
    result = function_named(function).fold(*values)
    if isinstance(result, complex) and not any(isinstance(x, complex) for x in values):
        raise ValueError  # a root of a negative number, which is NaN to NumPy
    return Number(constant_of(result))


def expr_of(item: Read | Formula, dtype: str, reduction: str) -> ScalarExpr:
    """Return the expression that casts an item to `dtype` and reduces it, with operands `reads_of(item)`."""
    ops, operands = ExprBuilder(), reads_of(item)

    def position_of(part: Item, wanted: str) -> int:
        if isinstance(part, Number):
            return ops.number(part.value if is_complex(wanted) else part.value.real, wanted)
        if isinstance(part, Read):
            return ops.read(operands.index(part), part.dtype)
        arguments = [position_of(x, part.computed_in) for x in part.arguments]
        if part.function == CAST:
            return ops.cast(arguments[0], part.computed_in)
        return ops.apply(part.function, part.computed_in, *arguments)

    return ops.expr(ops.cast(position_of(item, dtype), dtype), reduction)
