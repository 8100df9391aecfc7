"""Keeps an element that was picked from a value equal to the element that it was picked from.

An argmax, the gradient of a maximum, `s[k] == max(s[k], k)` and a rank such as `s[q,k] > s[q,t[q]]` all
compare the two. A value that is computed twice may be rounded in two ways. So a cone that computes compared
terms again also computes their maximum again, from the same instance of them. Terms that are picked by
position are stored. A value that is compared with itself, as in `s[i,j] > s[j,i]`, has a single instance in
the cone that compares it.
"""

from collections.abc import Collection, Iterator, Sequence
from heapq import heappop, heappush
from math import prod

from ..dtypes import is_integral
from ..ir.expr import ScalarExpr
from ..ir.graph import Node
from ..ir.network import Network, labels_of
from ..ir.ops import MapReduce
from ..ir.region import Region
from .self_ties import MOST_FOLLOWED, self_comparisons

# A last bit of an argument changes these by little. Of `divide` that is so only for the first argument.
_SMOOTH = frozenset(
    [
        "read",
        "gather",
        "index",
        "number",
        "add",
        "subtract",
        "multiply",
        "negative",
        "abs",
        "conj",
        "real",
        "imag",
        "exp",
        "expm1",
        "tanh",
        "sin",
        "cos",
        "erf",
        "sigmoid",
        "maximum",
        "minimum",
        "logaddexp",
        "where",
        "isnan",
        "isfinite",
    ]
)
_PICKED, _TERM = 1, 2  # what a value depends on


class Ties:
    """The values of a graph that are compared with elements picked from them."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes, self._order = {x.name: x for x in nodes}, {x.name: i for i, x in enumerate(nodes)}
        self._readers: dict[str, list[str]] = {}
        for node in nodes:
            for name in node.reads:
                self._readers.setdefault(name, []).append(node.name)
        self.stored: set[str] = set()  # the values that must be computed once
        self._terms: dict[str, set[str]] = {}  # of each reduction that picks an element, which is compared
        self._pickers: dict[str, list[str]] = {}  # of each value that is among some terms
        self._self_comparisons = self_comparisons(nodes)
        for node in nodes:
            for place in _read_by_position(node.op):
                terms = self._terms_of(node.reads[place : place + 1])
                self.stored |= terms if terms and self._is_compared(terms, node, place) else set()
            terms = self._terms_of(node.reads) if _picks(node.op) else set()
            if terms and self._is_compared(terms, node, None):
                self._terms[node.name] = terms
                for name in terms:
                    self._pickers.setdefault(name, []).append(node.name)

    def _terms_of(self, reads: Sequence[str]) -> set[str]:
        """Return some values, and those from which they are computed element by element."""
        found = [x for x in dict.fromkeys(reads) if x in self._nodes]
        for node in (self._nodes[x] for x in found if len(found) < MOST_FOLLOWED):
            if not node.op.reduces:
                found += [x for x in dict.fromkeys(node.reads) if x in self._nodes and x not in found]
        return {x for x in found if not is_integral(self._nodes[x].op.result.dtype)}

    def _is_compared(self, terms: Collection[str], picker: Node, place: int | None) -> bool:
        """Return whether what a node picks meets the terms in a function that is not smooth.

        It picks through its operand at `place`, or else by its reduction.
        """
        taints = dict.fromkeys(terms, _TERM)
        pending = sorted({(self._order[x], x) for name in terms for x in self._readers.get(name, ())})
        seen = {name for _, name in pending}
        while pending and len(seen) < len(terms) + MOST_FOLLOWED:
            node = self._nodes[heappop(pending)[1]]
            given = [
                _PICKED if node is picker and i == place else taints.get(x, 0)
                for i, x in enumerate(node.reads)
            ]
            found = _taint_of(node.op, given)
            if found is None:
                return True
            if node is picker and place is None:
                found = _PICKED
            taints[node.name] = found | taints.get(node.name, 0)
            for name in (x for x in self._readers.get(node.name, ()) if found and x not in seen):
                seen.add(name)
                heappush(pending, (self._order[name], name))
        return False

    def _tied(self, root: str, cone: Collection[str]) -> Iterator[tuple[str, set[str]]]:
        """Yield each picker that the root needs and whose terms the cone has, with the values between."""
        for picker in dict.fromkeys(x for name in cone for x in self._pickers.get(name, ()) if x != root):
            least, first = prod(self._nodes[picker].op.shape), self._terms[picker].intersection(cone)
            # A smaller value, such as a loss, no longer holds each of the picked elements.
            reached, terms = {picker}, set(first)
            for name, node in self._nodes.items():
                if name == root:
                    break
                if not reached.isdisjoint(node.reads) and prod(node.op.shape) >= least:
                    reached.add(name)
                if name in self._terms[picker] and not terms.isdisjoint(node.reads):
                    terms.add(name)
            between = [x for name in (root, *cone) for x in self._nodes[name].reads if x in reached]
            for name in between:
                between += [x for x in self._nodes[name].reads if x in reached and x not in between]
            if between:
                yield picker, {*between, *terms}

    def needed(self, root: str, cone: Collection[str]) -> set[str]:
        """Return the values that a cone must also have."""
        own = (x for x in self._self_comparisons if x.value in cone and x.comparer in (root, *cone))
        return set().union(*(names for _, names in self._tied(root, cone)), *(x.between for x in own))

    def allows(self, root: str, cone: Collection[str]) -> bool:
        """Return whether a node may compute these values again."""
        stores_one_side = any(x.value in cone and root in x.between for x in self._self_comparisons)
        return self.stored.isdisjoint(cone) and not stores_one_side

    def compared(self, root: str, cone: Collection[str]) -> set[str]:
        """Return the values of a cone that may have only one instance."""
        picked = (self._terms[picker] for picker, _ in self._tied(root, cone))
        own = {x.value for x in self._self_comparisons if x.comparer in (root, *cone)}
        return own.union(*picked).intersection(cone)


def _read_by_position(op: Network) -> list[int]:
    """Return the operands that an op gathers from, or of which it reads a diagonal or a window."""
    return [
        place
        for place, (term, operand) in enumerate(zip(op.terms, op.operands))
        if operand.window
        or len(labels_of(term)) < len(term) - term.count(None)
        or set(term) & set(op.looked_up)
    ]


def _picks(op: Network) -> bool:
    """Return whether an op's reduction may give one of its terms: an extreme, or a sum under a mask.

    The shift of a softmax does not count, since its value cancels.
    """
    last = op.members[-1].op if isinstance(op, Region) else op
    is_shift = isinstance(last, MapReduce) and len(last.detached) == len(last.operands)
    if is_shift or op.is_scaled or is_integral(op.dtype) or not op.reduces:
        return False
    return op.reduction in ("max", "min") or sum(bool(x.shape) for x in op.operands) + len(op.counters) > 1


def _taint_of(op: Network, given: Sequence[int]) -> int | None:
    """Return what an op's result depends on, given that of each operand, or None if it compares both."""
    if isinstance(op, Region):
        taints = list(given)
        for member in op.members:
            if (found := _taint_of(member.op, [taints[i] for i in member.reads])) is None:
                return None
            taints.append(found)
        return taints[-1]
    found = _PICKED * any(x & _PICKED for x in given) | _TERM * any(x & _TERM for x in given)
    if isinstance(op, MapReduce) and found == _PICKED | _TERM and _compares(op.expr, given):
        return None
    return 0 if op.reduces and op.reduction not in ("max", "min") else found


def _compares(expr: ScalarExpr, given: Sequence[int]) -> bool:
    taints: list[int] = []
    for op in expr.ops:
        taint = given[op.operand] if op.function in ("read", "gather") else 0
        for argument in op.arguments:
            taint |= taints[argument]
        taints.append(taint)
        if op.function == "divide":
            is_smooth = taints[op.arguments[1]] != _PICKED | _TERM
        elif op.function == "power":
            exponent = expr.ops[op.arguments[1]]
            is_smooth = exponent.function == "number" and exponent.value in range(1, 9)
        else:
            is_smooth = op.function in _SMOOTH or (op.function == "cast" and not is_integral(op.dtype))
        if taint == _PICKED | _TERM and not is_smooth:
            return True
    return False
