"""Rewrites a reduction so that the blocks which it reads in permuted orders are computed together.

In `e = sum(f(W[i,j], W[j,i]), i, j)`, the terms at (i, j) and at (j, i) need the same two blocks of W. Such
permutations are an orbit. Both terms are taken where i >= j, and the slices in which i < j are skipped. With
three indices, as in the (T) correction, a block is then computed once in place of six times.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import reduce
from itertools import pairwise, permutations
from typing import NamedTuple

from ..ir.expr import COMBINERS, ExprBuilder, ScalarExpr, identity_of
from ..ir.graph import Node
from ..ir.network import Axes, Network, labels_of
from ..ir.ops import Contract, MapReduce
from ..ir.region import Region
from .cones import Cone


def permutable(op: Network, blocked: Collection[int]) -> tuple[int, ...]:
    """Return the blocked labels that an op reduces over and that have one extent, if there are several."""
    if type(op) not in (Contract, MapReduce) or op.lookups or op.dtype == "bool":
        return ()
    reduced = [x for x in blocked if x not in op.output]
    extents = Counter(op.extents[x] for x in reduced).most_common(1)
    return tuple(x for x in reduced for extent, count in extents if count > 1 and op.extents[x] == extent)


class OrbitCone(NamedTuple):
    """A cone whose root takes each orbit of some labels at once."""

    cone: Cone
    blocked: tuple[int, ...]  # these two are labels of the new root
    descending: tuple[int, ...]

    @classmethod
    def of(cls, nodes: Sequence[Node], blocked: Collection[int]) -> "OrbitCone":
        """Split the last node into its terms for each value of the blocked labels, and their total."""
        *members, root = nodes
        op = root.op
        output = (*(x for x in blocked if x not in op.output), *op.output)
        terms = Node(f"terms of {root.name}", op.replace(output=output, wide=True, out_dtype=""), root.reads)
        kept = labels_of(output)

        def renamed(axes: Axes) -> Axes:
            return tuple([None if x is None else kept.index(x) for x in axes])

        descending = labels_of(renamed(permutable(op, blocked)))
        orders = list(permutations(range(len(descending))))
        exchanges = [{descending[place]: label for place, label in zip(x, descending)} for x in orders]
        total = MapReduce(
            operands=(terms.op.result,) * len(orders),
            terms=tuple(tuple([x.get(y, y) for y in renamed(output)]) for x in exchanges),  # type: ignore[arg-type]
            output=renamed(op.output),
            extents=op.shape_of(kept),
            names=tuple([op.names[x] for x in kept]),
            dtype=op.dtype,
            wide=op.wide,
            out_dtype=op.out_dtype,
            counters=descending,
            expr=_once_each(orders, op.reduction, terms.op.result.dtype),
        )
        own = labels_of(renamed(tuple(blocked)))
        cone = Cone([*members, terms, Node(root.name, total, (terms.name,) * len(orders))], own)
        return cls(cone, own, descending)

    def as_node(self) -> Node | None:
        """Return the root's node with a `Region` for its op, or None if there can be none."""
        node = self.cone.as_node() if self.descending else None
        if node is None:
            return None
        assert isinstance(node.op, Region)
        own = tuple([node.op.members[-1].labels[x] for x in self.descending])
        return node._replace(op=node.op.replace(descending=own))


def _once_each(orders: Sequence[Sequence[int]], reduction: str, dtype: str) -> ScalarExpr:
    """Return the reduction of an operand for each order, of which a term counts only once.

    The counters are the sorted indices, and an order says from which place each came. Equal indices could
    come in several orders, so only that of a stable sort counts.
    """
    ops, counted = ExprBuilder(), []
    for operand, order in enumerate(orders):
        term = ops.read(operand, dtype)
        for slot, (first, second) in enumerate(pairwise(order)):
            test = "less_equal" if first < second else "less"
            is_sorted = ops.apply(test, "int64", ops.index(slot + 1), ops.index(slot))
            term = ops.apply(
                "where", dtype, is_sorted, term, ops.number(identity_of(reduction, dtype), dtype)
            )
        counted.append(term)
    return ops.expr(reduce(lambda a, b: ops.apply(COMBINERS[reduction], dtype, a, b), counted), reduction)
