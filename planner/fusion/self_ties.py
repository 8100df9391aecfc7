"""Finds the values that are compared with themselves, as in `s[i,j] > s[j,i]`.

Where i equals j, both sides are one element. They tie only if that element is computed once.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from ..dtypes import is_integral
from ..ir.expr import ScalarExpr, ScalarOp
from ..ir.graph import Node
from ..ir.network import Network
from ..ir.ops import MapReduce
from ..ir.region import Region

_COMPARISONS = frozenset(["less", "less_equal", "equal_to", "not_equal", "equal", "greater"])
# These jump at 0 or at 1, which the difference or the ratio of a tie is. So does a cast to an integer.
_JUMPS = _COMPARISONS | {"sign", "floor", "ceil", "floor_divide", "remainder"}
MOST_FOLLOWED = 64  # nodes after a value. A comparison farther away is taken for no tie


class SelfComparison(NamedTuple):
    """A node that compares two reads of a value."""

    value: str
    comparer: str
    between: frozenset[str]  # the values through which those reach it


class _Origin(NamedTuple):
    """How something is computed from a value, element by element."""

    reads: frozenset[Hashable] = frozenset()  # of the value, each by a node and under some labels
    is_difference: bool = False  # whether it has the difference or the ratio of two of those


_UNRELATED = _Origin()


class _Compared(Exception):
    """Two reads meet in a function that jumps where they are equal."""


def self_comparisons(nodes: Sequence[Node]) -> list[SelfComparison]:
    """Return each comparison of floats that a node makes between two reads of another's result."""
    readers: dict[str, list[int]] = {}  # only those from which a comparison is reached element by element
    for place, node in reversed(list(enumerate(nodes))):
        if _jumps(node.op) or (node.name in readers and _is_elementwise(node.op)):
            for name in node.reads:
                readers.setdefault(name, []).append(place)
    shared = (x for x in nodes if len(readers.get(x.name, ())) > 1 and not is_integral(x.op.result.dtype))
    return [found for x in shared for found in _comparisons_of(x.name, nodes, readers)]


def _comparisons_of(
    value: str, nodes: Sequence[Node], readers: dict[str, list[int]]
) -> Iterator[SelfComparison]:
    origins: dict[str, _Origin] = {}
    paths: dict[str, frozenset[str]] = {}  # each of those values, and those between it and this one
    pending = set(readers[value])
    while pending and len(origins) < MOST_FOLLOWED:
        pending.remove(place := min(pending))
        node = nodes[place]
        given = [
            _Origin(frozenset([(place, term)])) if name == value else origins.get(name, _UNRELATED)
            for name, term in zip(node.reads, node.op.terms)
        ]
        between = frozenset().union(*(paths.get(x, ()) for x in node.reads))
        try:
            origin = _origin_of(node.op, given)
        except _Compared:
            yield SelfComparison(value, node.name, between)
            continue
        if origin.reads:
            origins[node.name], paths[node.name] = origin, between | {node.name}
            pending.update(readers.get(node.name, ()))


def _origin_of(op: Network, given: Sequence[_Origin]) -> _Origin:
    """Return the origin of an op's result. A reduction's is unrelated, since `Ties` follows those."""
    if isinstance(op, Region):
        origins = list(given)
        for member in op.members:
            origins.append(_origin_of(member.op, [origins[i] for i in member.reads]))
        return origins[-1]
    origin = _origin_in(op.expr, given) if isinstance(op, MapReduce) else _joined(given)
    return origin if _is_elementwise(op) else _UNRELATED


def _is_elementwise(op: Network) -> bool:
    """Return whether an op has no reduction. For a region, that is its last member."""
    return not (op.members[-1].op if isinstance(op, Region) else op).reduces


def _jumps(op: Network) -> bool:
    """Return whether an op applies a function to floats that is not continuous."""
    if isinstance(op, Region):
        return any(_jumps(x.op) for x in op.members)
    ops = op.expr.ops if isinstance(op, MapReduce) else ()
    return any(not is_integral(ops[i].dtype) for x in ops if _is_jump(x) for i in x.arguments)


def _is_jump(op: ScalarOp) -> bool:
    return op.function in _JUMPS or is_integral(op.dtype)


def _origin_in(expr: ScalarExpr, given: Sequence[_Origin]) -> _Origin:
    origins: list[_Origin] = []
    for op in expr.ops:
        sides = [given[op.operand]] if op.function == "read" else [origins[x] for x in op.arguments]
        origin = _joined(sides)
        if len({x.reads for x in sides if x.reads}) > 1 and op.function in (*_JUMPS, "subtract", "divide"):
            origin = origin._replace(is_difference=True)
        if origin.is_difference and _is_jump(op):
            raise _Compared
        origins.append(_UNRELATED if is_integral(op.dtype) else origin)
    return origins[-1]


def _joined(origins: Sequence[_Origin]) -> _Origin:
    return _Origin(frozenset().union(*(x.reads for x in origins)), any(x.is_difference for x in origins))
