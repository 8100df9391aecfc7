"""The ranges of a statement's indices, for the reference. It tries each value, where the planner solves."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ....planner.program.syntax import Exchange, Expression, Factors, Group, Index, Literal, Statement, Terms


def is_lone(subscript: Expression) -> bool:
    return isinstance(subscript, Index) and subscript.is_bare


def degree(subscript: Expression) -> int | None:
    """Return the degree of a polynomial in bare indices with whole coefficients, or else None."""
    if is_lone(subscript) or (isinstance(subscript, Literal) and isinstance(subscript.value, int)):
        return int(is_lone(subscript))
    if not isinstance(subscript, Terms | Factors) or any(getattr(subscript, "divides", ())):
        return None
    degrees = [found for x in subscript.parts if (found := degree(x)) is not None]
    return (
        (max if isinstance(subscript, Terms) else sum)(degrees)
        if len(degrees) == len(subscript.parts)
        else None
    )


def value_at(subscript: Expression, indices: Mapping[str, Any]) -> Any:
    """Return the value of a subscript that has a `degree`."""
    if isinstance(subscript, Terms):
        return sum(
            (-1 if minus else 1) * value_at(x, indices)
            for x, minus in zip(subscript.terms, subscript.subtracted)
        )
    if isinstance(subscript, Factors):
        return prod(value_at(x, indices) for x in subscript.factors)
    return indices[subscript.name] if isinstance(subscript, Index) else getattr(subscript, "value")  # noqa: B009


def sizes_and_ranges(
    statement: Statement, shapes: Mapping[str, Sequence[int]], given: Mapping[str, int]
) -> tuple[dict[str, int], dict[str, range]]:
    """Return each index's size by rule 1 of docs/programs.md, and its range by all three."""
    axes = [axis for x in statement.tensors for axis in zip(x.subscripts, shapes[x.name])]
    partners = [
        pair for x in statement.value.walk() if isinstance(x, Exchange) for pair in x.partners.items()
    ]
    sizes = dict(given) | {x.free[0]: size for x, size in axes if is_lone(x) and size != 1}
    for ones in ({}, {x.free[0]: 1 for x, _ in axes if is_lone(x)}):
        sizes = ones | sizes
        for _ in (*axes, *partners):
            sizes = {b: sizes[a] for a, b in partners if a in sizes} | sizes
            for group, size in (x for x in axes if isinstance(x[0], Group)):
                if len(unknown := [x for x in group.free if x not in sizes]) == 1:
                    sizes[unknown[0]] = size // max(1, prod(sizes.get(x, 1) for x in group.free))

    ranges = {index: range(size) for index, size in sizes.items()}
    shifted = [(x, size) for x, size in axes if degree(x) == 1 and not is_lone(x)]
    pending = [(x.free[0], x, size) for x, size in shifted if len(x.free) == 1]
    for _ in range(len(shifted) + 1):
        for index, subscript, size in pending:
            _narrow(index, subscript, size, ranges)
        pending = [
            (new[0], x, size)
            for x, size in shifted
            if len(new := [i for i in x.free if i not in ranges]) == 1
        ]
    for _ in partners:
        ranges = {b: ranges[a] for a, b in partners if a in ranges} | ranges
    return sizes, ranges


def _narrow(index: str, subscript: Expression, size: int, ranges: dict[str, range]) -> None:
    """Keep the values of an index at which a subscript is within its axis, at every corner of the others."""
    others = [x for x in subscript.free if x != index]
    ends = [[ranges[x].start, max(ranges[x].start, ranges[x].stop - 1)] for x in others]
    corners = dict(zip(others, (x.reshape(-1, 1) for x in np.meshgrid(*ends))))
    at_zero = value_at(subscript, corners | {index: 0})
    if np.array_equal(at_zero, value_at(subscript, corners | {index: 1})):
        return
    old = ranges.get(index, range(size + int(np.abs(at_zero).max()) + 1))
    tried = np.arange(old.start, old.stop)
    positions = np.atleast_2d(value_at(subscript, corners | {index: tried}))
    fitting = tried[((positions >= 0) & (positions < size)).all(0)]
    ranges[index] = range(fitting[0], fitting[-1] + 1) if fitting.size else range(0)
