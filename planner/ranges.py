"""Interval arithmetic on integers, which shows from dtypes and shapes where a value could overflow."""

from collections.abc import Iterable
from functools import reduce
from math import inf
from typing import NamedTuple

from .dtypes import DTYPES, bounds, is_integral, itemsize
from .promotion import promote
from .rounding import capped_float


class Range(NamedTuple):
    """A closed interval of integers. Its bounds are floats, so a long product saturates at inf.

    >>> Range.of("int8").times(Range.of("uint8")).summed(10)
    Range(lowest=-326400.0, highest=323850.0)
    """

    lowest: float
    highest: float

    @classmethod
    def of(cls, dtype: str) -> "Range":
        return cls(*map(float, bounds(dtype)))

    @classmethod
    def only(cls, number: int) -> "Range":
        value = capped_float(abs(number))
        return cls(value, value) if number >= 0 else cls(-value, -value)

    @property
    def magnitude(self) -> float:
        return max(-self.lowest, self.highest)

    def within(self, other: "Range") -> bool:
        return other.lowest <= self.lowest and self.highest <= other.highest

    def negated(self) -> "Range":
        return Range(-self.highest, -self.lowest)

    def absolute(self) -> "Range":
        return Range(max(0.0, self.lowest, -self.highest), self.magnitude)

    def plus(self, other: "Range") -> "Range":
        return Range(self.lowest + other.lowest, self.highest + other.highest)

    def times(self, other: "Range") -> "Range":
        corners = [a * b if a and b else 0.0 for a in self for b in other]  # 0 * inf would be NaN
        return Range(min(corners), max(corners))

    def summed(self, terms: int) -> "Range":
        return self.times(Range.only(terms))

    def floor_divided(self, divisor: "Range") -> "Range":
        if divisor.lowest < 0:
            return Range(-self.magnitude, self.magnitude)
        least = max(1.0, divisor.lowest)
        return Range(
            min(0.0, self.lowest / least - 1) if self.lowest < 0 else 0.0, max(0.0, self.highest / least)
        )

    def remainder(self, divisor: "Range") -> "Range":
        """Return the range of a remainder, which has the divisor's sign."""
        return Range(min(0.0, divisor.lowest + 1), max(0.0, divisor.highest - 1))

    def bitwise(self, other: "Range") -> "Range":
        """Return a range for `&` and `|`, which set no bit above their arguments' highest."""
        largest = max(self.highest, other.highest, -1 - self.lowest, -1 - other.lowest, 0.0)
        power = 2.0 ** int(largest).bit_length() if largest < 2.0**64 else inf
        return Range(-power if min(self.lowest, other.lowest) < 0 else 0.0, power - 1)

    def union(self, other: "Range") -> "Range":
        return Range(min(self.lowest, other.lowest), max(self.highest, other.highest))

    def power(self, exponent: "Range") -> "Range":
        try:
            highest = max(1.0, self.magnitude) ** max(0.0, exponent.highest)
        except OverflowError:
            highest = inf
        is_even = exponent.lowest == exponent.highest and exponent.highest % 2 == 0
        return Range(0.0 if is_even or self.lowest >= 0 else -highest, highest)


# The intervals that certainly fit 64 bits. The margin covers the rounding error of bounds in float64.
SAFE_IN_INT64 = Range(-0.999 * 2.0**63, 0.999 * 2.0**63)
SAFE_IN_UINT64 = Range(0.0, 0.999 * 2.0**64)


def product_range(factors: Iterable[Range]) -> Range:
    return reduce(Range.times, factors, Range.only(1))


def is_narrow(dtype: str) -> bool:
    """Return whether the type is an integer of under 64 bits. Such a result wraps only on request."""
    return DTYPES[dtype].kind in "iu" and itemsize(dtype) < itemsize("int64")


def guarded_dtypes(inputs: Iterable[str]) -> frozenset[str]:
    """Return the dtypes that are checked for overflow in a program with these input dtypes.

    They are the narrow integers, and the 64-bit integers that no input has. The latter can only come from a
    `sum` of narrow ones, which overflows easily: a sum of int32 squares soon passes 2**63, and the difference
    of two unsigned sums is often negative.
    """
    given = set(inputs)
    sums = {"int64", "uint64"} if any(map(is_narrow, given)) else {"uint64"}
    return frozenset({*filter(is_narrow, DTYPES), *(sums - given)})


def asks_for_wrapping(dtype: str | None, out_dtype: str | None, inputs: Iterable[str]) -> bool:
    """Return whether the user has asked for integer wraparound by naming a dtype.

    An `out_dtype` that is wider than the inputs does not count, since its purpose is to hold the result.

    >>> [asks_for_wrapping(None, x, ["int16"]) for x in (None, "int8", "int16", "int32")]
    [False, True, True, False]
    """
    if dtype or not out_dtype:
        return bool(dtype)
    own = promote(filter(is_integral, inputs))
    return own != "bool" and itemsize(out_dtype) <= itemsize(own)
