"""Finds a mask of indices that rules out whole tiles of a reduction's terms, as a causal mask does."""

from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import NamedTuple

from ..dtypes import is_complex, is_integral
from ..ir.expr import identity_of
from .forms import Dot
from .formulas import Formulas, Modes, Reduction, Source
from .softmax import Total

# These give a finite value for finite arguments, unless it overflows.
_FINITE = ("add", "subtract", "multiply", "negative", "cast", "rounded", "abs", "maximum", "minimum", "tanh")

Interval = tuple[int, int]  # the positions of a value's lowest and highest


class Bound(NamedTuple):
    """A leaf that is the lowest or the highest of a source's values in a tile."""

    source: Source
    is_highest: bool


class Mask(NamedTuple):
    """The test by which tiles are skipped."""

    may_count: int  # the position of a bool of `Bound`s. It is false only if no term of the tile counts
    # A ruled-out term is 0 times these operands' elements. That is NaN unless they are finite, so no tile is
    # skipped if one is not.
    finite: tuple[int, ...]


class _Unbounded(Exception):
    """No interval is known for a value."""


def mask_of(formulas: Formulas, totals: Sequence[Total], score: int | None, columns: Modes) -> Mask | None:
    """Return a mask outside which each term leaves its accumulator unchanged, if there is one."""
    values = [x for x in (score, *(total.term for total in totals)) if x is not None]
    for position in reversed(formulas.needed(*values)) if len(columns) == 1 else ():
        if formulas[position].dtype != "bool" or columns.isdisjoint(formulas.modes(position)):
            continue
        for excluding in (False, True):
            folder = _Folder(formulas, position, excluding)
            if not folder.leaves_unchanged(totals, score):
                continue
            try:
                lowest, highest = _interval(formulas, position, columns)
            except _Unbounded:
                break
            is_false = formulas.apply("equal_to", lowest, formulas.ops.number(0, "bool"))
            return Mask(is_false if excluding else highest, tuple(folder.finite))
    return None


class _Folder:
    """Folds values to constants, given the truth of one condition."""

    def __init__(self, formulas: Formulas, condition: int, truth: bool) -> None:
        self._formulas, self._modes = formulas, formulas.modes(condition)
        self._known: dict[int, complex | None] = {condition: truth}
        self.finite: dict[int, None] = {}  # the operands that must be finite for that

    def leaves_unchanged(self, totals: Sequence[Total], score: int | None) -> bool:
        if score is not None and self._constant(score) != -inf:
            return False
        for kind, dtype, term, is_weighted, matrix, _ in totals:
            if matrix:
                self.finite[matrix.operand] = None
            if is_weighted:
                is_unchanged = term is None or self._is_finite(term)
            else:
                identity = identity_of(kind.removeprefix("arg"), dtype)
                is_unchanged = term is not None and self._constant(term) == identity
            if not is_unchanged:
                return False
        return True

    def _constant(self, position: int) -> complex | None:
        if position not in self._known:
            self._known[position] = self._folded(position)
        return self._known[position]

    def _folded(self, position: int) -> complex | None:
        op = self._formulas[position]
        if op.function == "number":
            return op.value
        known = [self._constant(x) for x in op.arguments]
        if op.function == "where":
            return None if known[0] is None else known[1 if known[0] else 2]
        if op.function in ("cast", "rounded"):
            return (
                known[0] if known[0] == 0 or (known[0] in (inf, -inf) and not is_integral(op.dtype)) else None
            )
        if op.function == "exp" and known[0] == -inf:
            return 0
        for own, other in zip(known, reversed(op.arguments)) if op.function in ("multiply", "add") else ():
            if own == (0 if op.function == "multiply" else -inf) and self._is_finite(other):
                return own
        if op.function == "subtract" and known[0] == -inf and self._is_finite(op.arguments[1]):
            return -inf
        return None

    def _is_finite(self, position: int) -> bool:
        """Return whether a value is finite if the operands are that this adds to `finite`."""
        op, leaf = self._formulas[position], self._formulas.leaf_at(position)
        if is_integral(op.dtype):
            return True
        if isinstance(leaf, Reduction):
            return leaf.kind == "sum" and self._is_finite(leaf.term)
        if isinstance(leaf, Dot):
            return all(self._is_finite(self._formulas.source(x, op.dtype)) for x in sorted(leaf.operands))
        if isinstance(leaf, Source):
            # A pass over a tensor that is as large as the terms would cost what skipping saves.
            if self._modes <= self._formulas.modes(position) or is_complex(self._formulas.dtype_of(leaf)):
                return False
            if not is_integral(self._formulas.dtype_of(leaf)):
                self.finite[leaf.operand] = None
            return True
        if op.function == "number":
            return abs(op.value) < inf
        return op.function in _FINITE and all(map(self._is_finite, op.arguments))


def _interval(formulas: Formulas, position: int, columns: Modes) -> Interval:
    """Return bounds on an integer's or a bool's values in a tile, by interval arithmetic."""
    function, dtype, arguments, _, _ = formulas[position]
    apply, leaf = formulas.apply, formulas.leaf_at(position)
    if function == "number":
        return position, position
    if dtype not in ("int64", "bool"):  # a narrower type may wrap
        if isinstance(leaf, Source) and is_integral(dtype) and dtype == formulas.dtype_of(leaf) != "uint64":
            return _bounds_of(formulas, leaf, columns)
        raise _Unbounded
    if isinstance(leaf, Source) and dtype == "int64" and is_integral(formulas.dtype_of(leaf)):
        return _bounds_of(formulas, leaf, columns)
    if function in ("bitwise_and", "bitwise_or") and dtype == "bool":
        first, second = (_truth_interval(formulas, x, columns) for x in arguments)
        return apply(function, first[0], second[0]), apply(function, first[1], second[1])
    if leaf is not None or (function in ("cast", "add", "multiply") and dtype == "bool"):
        raise _Unbounded
    (a, b), (c, d) = (_interval(formulas, x, columns) for x in (arguments[0], arguments[-1]))
    match function:
        case "cast":
            return formulas.ops.cast(a, dtype), formulas.ops.cast(b, dtype)
        case "add" | "maximum" | "minimum":
            return apply(function, a, c), apply(function, b, d)
        case "subtract":
            return apply(function, a, d), apply(function, b, c)
        case "negative":
            return apply(function, b), apply(function, a)
        case "abs":
            nearest = apply(
                "maximum", apply("maximum", a, apply("negative", b)), formulas.ops.number(0, dtype)
            )
            return nearest, apply("maximum", b, apply("negative", a))
        case "multiply":
            corners = [apply(function, x, y) for x in (a, b) for y in (c, d)]
            return reduce(lambda x, y: apply("minimum", x, y), corners), reduce(
                lambda x, y: apply("maximum", x, y), corners
            )
        case "floor_divide" if formulas[c].function == "number" and formulas[c].value.real > 0:
            return apply(function, a, c), apply(function, b, c)
        case "less" | "less_equal":
            return apply(function, b, c), apply(function, a, d)
        case "equal_to":
            surely = apply("bitwise_and", apply("less_equal", b, c), apply("less_equal", d, a))
            return surely, apply("bitwise_and", apply("less_equal", a, d), apply("less_equal", c, b))
    raise _Unbounded


def _truth_interval(formulas: Formulas, position: int, columns: Modes) -> Interval:
    """Return bounds on one side of an and or an or. It may read data, and is then anything."""
    try:
        return _interval(formulas, position, columns)
    except _Unbounded:
        return formulas.ops.number(0, "bool"), formulas.ops.number(1, "bool")


def _bounds_of(formulas: Formulas, source: Source, columns: Modes) -> Interval:
    """Return the bounds of a source that is known for a tile with no load of its columns."""
    if not (formulas.is_counter(source) or columns.isdisjoint(formulas.modes_of_leaf(source))):
        raise _Unbounded
    lowest, highest = (formulas.leaf(Bound(source, x), "int64", ()) for x in (False, True))
    return lowest, highest
