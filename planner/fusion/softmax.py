"""Rewrites reductions that depend on each other as accumulators that one pass over the terms can fill.

`sum(exp(s - logsumexp(s)) * v)` needs the logsumexp before its first term. But for any m,

    exp(s - r) = exp(s - m) * exp(m - r)

and the second factor can leave the sum. So a kernel keeps m as the largest score so far, sums terms that are
weighted by `exp(s - m)`, and rescales those sums whenever m grows. That is an online softmax. It is found
from the algebra alone, so it serves each spelling: by a logsumexp, by a maximum and a sum, or with no shift
at all. A `where` that puts 0 in place of some weights becomes one that puts -inf in place of their scores.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import inf, log
from typing import NamedTuple

from ..dtypes import HALF_TYPES, is_complex, is_integral, real
from .formulas import Formulas, Modes, Reduction, Source

SHIFT = "shift"  # the leaf that is the largest score
UNROLLED_SIDE = 4  # a matrix with up to this many columns is no work for tensor cores
_LEAST_RATE = 1e-30  # a rate and its reciprocal stay well within float32's range


class NoSinglePass(Exception):
    """The reductions cannot all be computed in one pass over their terms."""


class Total(NamedTuple):
    """A leaf that is one accumulator: `reduce(weight * term * matrix)`, of which any factor may be absent."""

    kind: str  # "sum", "max", "min", "argmax" or "argmin". The last two also keep a `Position`
    dtype: str
    term: int | None = None
    is_weighted: bool = False  # by `exp(rate * (score - SHIFT))`
    matrix: Source | None = None  # the right operand of a product on tensor cores
    compute: str = ""  # the type in which that product multiplies


@dataclass(frozen=True)  # as a tuple, it would equal any other leaf that wraps the same total
class Position:
    """A leaf that is the number of the first term that equals a total's extreme."""

    total: Total


class _WeightMask(NamedTuple):
    """The condition of a `where` that keeps some terms, and puts 0 in place of the others."""

    condition: int
    keeps_true: bool


class SinglePass:
    """The accumulators of some reductions over the same modes, and a value in terms of those."""

    def __init__(self, formulas: Formulas, reductions: Sequence[Reduction], root: int) -> None:
        self._formulas, self._reductions = formulas, reductions
        self._summed = reductions[-1].summed
        self.score: int | None = None
        self.rate = 1.0  # the positive factor in each weight's exponent
        self.outer: Modes = frozenset()  # the modes that only a matrix has
        self._values = {x: self._value_of(x) for x in reductions}
        self.closing = self._closed(root)  # the root, from the totals, SHIFT and operands
        leaves = formulas.leaves_of(self.closing)
        self.totals = list(
            dict.fromkeys(
                x.total if isinstance(x, Position) else x for x in leaves if isinstance(x, Total | Position)
            )
        )

    def _closed(self, position: int) -> int:
        """Return a value with each reduction replaced by what the accumulators give for it."""

        def value_of(leaf: Hashable) -> int | None:
            if isinstance(leaf, Reduction) and leaf in self._values:
                if leaf.kind == "max" and leaf.term == self.score:
                    return self._shift(leaf)
                return self._closed(self._values[leaf])
            if isinstance(leaf, Source | Total | Position) or leaf == SHIFT:
                return None
            raise NoSinglePass  # the kernel has that only while it is at a tile

        return self._formulas.substituted(position, value_of)

    def _waits(self, position: int) -> bool:
        """Return whether a value reads one of the reductions, and so is unknown until the pass is over."""
        return any(x in self._reductions for x in self._formulas.leaves_of(position))

    def _varies(self, position: int) -> bool:
        return not self._summed.isdisjoint(self._formulas.modes(position))

    def _total(self, total: Total, reduction: Reduction) -> int:
        return self._formulas.leaf(total, total.dtype, reduction.kept)

    def _shift(self, reduction: Reduction) -> int:
        assert self.score is not None
        return self._formulas.leaf(SHIFT, self._formulas[self.score].dtype, reduction.kept - self.outer)

    def _use_score(self, score: int, rate: float = 1.0) -> None:
        is_second = self.score is not None and (self.score, self.rate) != (score, rate)
        if is_second or is_complex(self._formulas[score].dtype):
            raise NoSinglePass
        self.score, self.rate = score, rate

    def _value_of(self, reduction: Reduction) -> int:
        """Return a reduction's value from accumulators, and from the reductions before it."""
        formulas, term, kind = self._formulas, reduction.term, reduction.kind
        dtype = formulas[term].dtype
        if kind == "sum":
            return self._sum(reduction)
        if self._waits(term):
            return self._position_of_extreme(reduction)
        if kind != "logsumexp":
            return self._total(Total(kind, dtype, term), reduction)
        self._use_score(term)
        shift, weights = self._shift(reduction), self._total(Total("sum", dtype, None, True), reduction)
        whole = formulas.apply("add", shift, formulas.apply("log", weights))
        return formulas.apply("where", formulas.apply("isfinite", shift), whole, shift)

    def _sum(self, reduction: Reduction) -> int:
        formulas, dtype = self._formulas, self._formulas[reduction.term].dtype
        matrix, outer = self._matrix_of(reduction)
        inside: list[tuple[int, bool]] = []
        outside: list[tuple[int, bool]] = []
        is_weighted = False
        for factor, divides, mask in self._masked_factors(reduction.term, outer):
            if matrix and formulas.leaf_at(factor) == matrix and not mask:
                continue
            if not self._varies(factor) and (self._waits(factor) or outer & formulas.modes(factor)):
                outside.append((self._unless_all_masked(factor, mask, reduction), divides))
            elif not self._waits(factor):
                inside.append((self._masked(factor, mask, 1), divides))
            elif not (divides or is_weighted):
                is_weighted = True
                rest, rest_divides = self._weighted(self._exponent_of(factor), mask, reduction)
                outside.append((self._unless_all_masked(rest, mask, reduction), rest_divides))
            else:
                raise NoSinglePass
        term = self._multiplied(inside, dtype) if inside or not is_weighted else None
        compute = reduction.compute if matrix else ""
        if matrix and term is None and formulas.dtype_of(matrix) == reduction.nominal in HALF_TYPES:
            compute = reduction.nominal  # the weights are at most 1, so that they cannot overflow
        total = self._total(Total("sum", dtype, term, is_weighted, matrix, compute), reduction)
        return self._multiplied([(total, False), *outside], dtype)

    def _multiplied(self, factors: Sequence[tuple[int, bool]], dtype: str) -> int:
        value = self._formulas.product([x for x, divides in factors if not divides], dtype)
        for factor in (x for x, divides in factors if divides):
            value = self._formulas.ops.apply("divide", dtype, value, factor)
        return value

    def _factors(self, position: int, outer: Modes, divides: bool = False) -> Iterator[tuple[int, bool]]:
        """Yield a term's factors, each with whether it divides. What is known at a tile stays one factor.

        A rounding between the factors is dropped, since the value that it would round never exists.
        """
        op = self._formulas[position]
        is_mixed = self._varies(position) and (
            self._waits(position) or outer & self._formulas.modes(position)
        )
        if is_mixed and op.function in ("multiply", "divide"):
            yield from self._factors(op.arguments[0], outer, divides)
            yield from self._factors(op.arguments[1], outer, divides != (op.function == "divide"))
        elif op.function == "rounded" and self._waits(position):
            yield from self._factors(op.arguments[0], outer, divides)
        else:
            yield position, divides

    def _masked_factors(self, position: int, outer: Modes) -> Iterator[tuple[int, bool, _WeightMask | None]]:
        """Yield a term's factors. A masked weight gives its own factors, each with that mask."""
        for factor, divides in self._factors(position, outer):
            function, _, arguments, _, _ = self._formulas[factor]
            if function == "where" and self._waits(factor) and self._varies(factor) and not divides:
                condition, if_true, if_false = arguments
                keeps_true = self._is_number(if_false, 0)
                kept = list(self._factors(if_true if keeps_true else if_false, outer))
                has_weight = any(self._waits(x) and self._varies(x) for x, _ in kept)
                if self._waits(condition) or not (has_weight and (keeps_true or self._is_number(if_true, 0))):
                    raise NoSinglePass
                yield from ((*x, _WeightMask(condition, keeps_true)) for x in kept)
            else:
                yield factor, divides, None

    def _is_number(self, position: int, number: float) -> bool:
        return self._formulas[position].function == "number" and self._formulas[position].value == number

    def _masked(self, value: int, mask: _WeightMask | None, otherwise: float) -> int:
        """Return a value with a number in its place for the terms that a mask drops."""
        if mask is None:
            return value
        op, dropped = self._formulas[self._unrounded(value)], 2 if mask.keeps_true else 1
        is_alike = op.function == "where" and op.arguments[0] == mask.condition
        if is_alike and self._is_number(op.arguments[dropped], otherwise):
            return value
        sides = value, self._formulas.ops.number(otherwise, op.dtype)
        return self._formulas.apply("where", mask.condition, *(sides if mask.keeps_true else sides[::-1]))

    def _unless_all_masked(self, factor: int, mask: _WeightMask | None, reduction: Reduction) -> int:
        """Return a factor that leaves a sum, or 1 where a mask drops every term. It may be NaN there."""
        if mask is None:
            return factor
        formulas, dtype = self._formulas, self._formulas[factor].dtype
        zero = formulas.ops.number(0, real(dtype))
        # A maximum with its own identity for the dropped terms, so that their tiles can still be skipped.
        largest = self._total(Total("max", real(dtype), self._masked(zero, mask, -inf)), reduction)
        keeps_any = formulas.apply("equal_to", largest, zero)
        return formulas.apply("where", keeps_any, factor, formulas.ops.number(1, dtype))

    def _exponent_of(self, weight: int) -> int:
        """Return x for a weight that is `exp(x)`, or a number above 1 to some power."""
        formulas = self._formulas
        function, dtype, arguments, _, _ = formulas[weight]
        if function == "exp":
            return arguments[0]
        if function != "power" or is_complex(dtype) or is_integral(dtype):
            raise NoSinglePass
        base = formulas[arguments[0]]
        if base.function != "number" or not 1 < base.value.real < inf:
            raise NoSinglePass
        return formulas.apply("multiply", arguments[1], formulas.ops.number(log(base.value.real), dtype))

    def _matrix_of(self, reduction: Reduction) -> tuple[Source | None, Modes]:
        """Return the factor that tensor cores can multiply the rest of a term by, and its own kept modes."""
        formulas, dtype = self._formulas, self._formulas[reduction.term].dtype
        factors = [x for x in self._factors(reduction.term, reduction.kept) if self._varies(x[0])]
        found = []
        for place, (factor, divides) in enumerate(factors if len(factors) > 1 else ()):
            others = (formulas.modes(x) for x, _ in factors[:place] + factors[place + 1 :])
            outer = (formulas.modes(factor) & reduction.kept).difference(*others)
            leaf = formulas.leaf_at(factor)
            if isinstance(leaf, Source) and not (divides or formulas.is_counter(leaf)):
                found.append((formulas.size(outer), outer, leaf))
        # Of two plain matrices, the one with fewer columns leaves the larger tile to the other.
        wide = [x for x in found if x[0] > UNROLLED_SIDE]
        if not wide or is_integral(dtype) or is_complex(dtype):
            return None, frozenset()
        _, outer, leaf = min(wide, key=lambda x: x[0])
        if self.outer not in (frozenset(), outer):
            raise NoSinglePass
        self.outer = outer
        return leaf, outer

    def _weighted(self, exponent: int, mask: _WeightMask | None, reduction: Reduction) -> tuple[int, bool]:
        """Take `exp(exponent)` as the weight, and return the factor by which it differs from that."""
        formulas = self._formulas
        if scaled := self._scaled_weight(exponent, mask, reduction):
            return scaled
        score, rest = self._separated(exponent)
        if score is None or rest is None:
            raise NoSinglePass
        score = self._masked(score, mask, -inf)
        self._use_score(score)
        subtracted = (
            self._unrounded(formulas[rest].arguments[0]) if formulas[rest].function == "negative" else rest
        )
        normaliser = formulas.leaf_at(subtracted) if subtracted != rest else None
        if isinstance(normaliser, Reduction) and (normaliser.kind, normaliser.term) == ("logsumexp", score):
            return self._total(Total("sum", formulas[score].dtype, None, True), normaliser), True
        return formulas.apply("exp", formulas.apply("add", self._shift(reduction), rest)), False

    def _scaled_weight(
        self, exponent: int, mask: _WeightMask | None, reduction: Reduction
    ) -> tuple[int, bool] | None:
        """Do as `_weighted` does if the exponent scales a score once its shift is off, or else return None.

        A large score would lose its last bits if it were scaled first.
        """
        x, slope, at = self._linear(exponent)
        if abs(slope) == 1 or self._waits(x):
            return None

        def signed(value: int) -> int:
            return value if slope > 0 else self._formulas.apply("negative", value)

        self._use_score(self._masked(signed(x), mask, -inf), abs(slope))
        return self._formulas.apply("exp", at(signed(self._shift(reduction)))), False

    def _linear(self, position: int) -> tuple[int, float, Callable[[int], int]]:
        """Return a value as a linear function of some x: x, the constant slope, and that function."""
        formulas = self._formulas
        function, _, arguments, _, _ = formulas[position]
        varying = [place for place, x in enumerate(arguments) if self._varies(x)]
        if not self._waits(position) or len(varying) != 1:
            return position, 1, lambda x: x
        (place,), other = varying, formulas[arguments[-1 - varying[0]]]
        is_number = other.function == "number" and not is_complex(other.dtype)
        if function in ("add", "subtract", "negative", "rounded"):
            slope = -1.0 if (function, place) in (("subtract", 1), ("negative", 0)) else 1.0
        elif (function == "multiply" or (function, place) == ("divide", 0)) and is_number and other.value:
            slope = other.value.real if function == "multiply" else 1 / other.value.real
        else:
            return position, 1, lambda x: x
        x, rate, at = self._linear(arguments[place])
        if not _LEAST_RATE < abs(slope * rate) < 1 / _LEAST_RATE:
            raise NoSinglePass
        if function == "rounded":
            return x, rate, at
        return (
            x,
            slope * rate,
            lambda y: formulas.apply(function, *arguments[:place], at(y), *arguments[place + 1 :]),
        )

    def _unrounded(self, position: int) -> int:
        op = self._formulas[position]
        return op.arguments[0] if op.function == "rounded" else position

    def _separated(self, position: int) -> tuple[int | None, int | None]:
        """Return a value as the sum of a part that a tile knows, and one that is the same for all terms."""
        formulas = self._formulas
        if not self._waits(position):
            return position, None
        if not self._varies(position):
            return None, position
        function, _, arguments, _, _ = formulas[position]
        if function == "rounded":
            return self._separated(arguments[0])
        if function == "negative":
            a, b = (self._joined("subtract", None, x) for x in self._separated(arguments[0]))
            return a, b
        if function in ("add", "subtract"):
            (a, b), (c, d) = map(self._separated, arguments)
            return self._joined(function, a, c), self._joined(function, b, d)
        raise NoSinglePass

    def _joined(self, function: str, first: int | None, second: int | None) -> int | None:
        if second is None:
            return first
        if first is None:
            return second if function == "add" else self._formulas.apply("negative", second)
        return self._formulas.apply(function, first, second)

    def _position_of_extreme(self, reduction: Reduction) -> int:
        """Match an argmax, which is `min(where((t == max(t)) | isnan(t), start + index, last))`."""
        formulas = self._formulas
        function, dtype, arguments, _, _ = formulas[reduction.term]
        if reduction.kind != "min" or function != "where" or len(self._summed) != 1:
            raise NoSinglePass
        is_best, index, last = arguments
        extreme = next(x for x in formulas.leaves_of(is_best, index, last) if x in self._reductions)
        assert isinstance(extreme, Reduction)
        term = extreme.term
        wanted = formulas.apply("equal_to", term, formulas.reduced(extreme))
        if not is_integral(formulas[term].dtype):
            wanted = formulas.apply("bitwise_or", wanted, formulas.apply("isnan", term))
        summands = formulas[index].arguments if formulas[index].function == "add" else (index,)
        counting = [formulas.leaf_at(x) for x in summands if self._varies(x) or self._waits(x)]
        is_counted = len(counting) == 1 and formulas.is_counter(counting[0])
        is_last = self._is_number(last, formulas.size(self._summed) - 1)
        if is_best != wanted or extreme.kind not in ("max", "min") or not (is_counted and is_last):
            raise NoSinglePass
        total = Total(f"arg{extreme.kind}", formulas[term].dtype, term)
        first = formulas.at(index, dict.fromkeys(self._summed, 0))
        found = formulas.apply("add", formulas.leaf(Position(total), dtype, reduction.kept), first)
        return formulas.apply("minimum", found, last)
