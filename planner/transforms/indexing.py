"""Rewrites a graph's gathers and scatters for speed, after its derivatives have been taken.

A gather is read inside the kernel that uses it, where each of its elements is used once. Scatters by the same
positions share one sort. The gradient of a convolution becomes a convolution.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from math import prod

from ..dtypes import is_integral
from ..ir.expr import ORDINARY, ExprBuilder, ScalarExpr, product_expr
from ..ir.fold import Fold, fold_through
from ..ir.graph import Node, needed_nodes
from ..ir.indexing import Iota, Scatter
from ..ir.network import Network, Operand, labels_of
from ..ir.ops import Contract, MapReduce
from ..ir.window import Affine

_FOR = " for "  # in the name of a node that is added here, before the name of the first node that it serves
_MOST_OPERANDS = 30  # with the counters: a kernel has 4 KiB of parameters
_UNFOLDED_GROWTH = (
    2  # a product of windows is rewritten if it has so many times the bytes of a padded operand
)
_MOST_FACTORS = 3  # of a product that becomes one map-reduce. More would gain from a contraction path
# A fused gather needs its whole table, so that may take this share of the memory limit at most. Kept values
# may take half, and the reader's slices need the rest.
_TABLE_SHARE = 1 / 8


def with_fused_indexing(
    nodes: Sequence[Node], outputs: Collection[str], limit: int | None
) -> tuple[Node, ...]:
    """Return nodes that compute the same outputs, and can still be sliced to the memory limit."""
    nodes = _with_transposed_convolutions(nodes, outputs)
    readers = Counter(name for node in nodes for name in node.reads)
    readers.update(outputs)
    made: dict[str, Node] = {}
    for node in _with_shared_sorts(nodes, limit):
        for name in [x for x in dict.fromkeys(node.reads) if x in made]:
            producer = made[name]
            if isinstance(producer.op, Iota) or (readers[name] == 1 and _is_inlinable(producer.op, limit)):
                for index in reversed([i for i, x in enumerate(node.reads) if x == name]):
                    node = _inlined(node, index, producer)
        made[node.name] = node
    return needed_nodes(list(made.values()), outputs)


def served_by(name: str) -> str:
    """Return the graph's own node that a planned node computes, or prepares an operand for."""
    return name.rpartition(_FOR)[2]


def _is_inlinable(op: Network, limit: int | None) -> bool:
    """Return whether an op only looks elements up, in a table that need not be sliced."""
    if not (isinstance(op, MapReduce) and op.lookups and type(op) is not MapReduce) or op.is_empty:
        return False
    if op.writes_diagonal or not _loop_labels(op) <= set(op.output):
        return False
    return limit is None or all(x.follows for x in op.lookups) or op.operands[0].bytes <= _TABLE_SHARE * limit


def _loop_labels(op: Network) -> set[int]:
    labels = labels_of((*(x for term in op.terms for x in term), *op.counters))
    return set(labels).difference(op.looked_up)


def _inlined(node: Node, index: int, producer: Node) -> Node:
    """Return the node with one operand computed in its own step, or unchanged if that would not pay."""
    op, inner, term = node.op, producer.op, node.op.terms[index]
    assert isinstance(inner, MapReduce)
    is_product = (
        type(op) is Contract and op.is_ordinary and len(op.operands) <= _MOST_FACTORS and not op.rounded
    )
    if not (isinstance(op, MapReduce) or is_product) or not node.epilogue.is_empty or op.is_empty:
        return node
    operand, size = op.operands[index], sum(len(x.operands) + len(x.counters) for x in (op, inner))
    if operand.window or operand.conjugate or not set(term).isdisjoint(op.looked_up) or size > _MOST_OPERANDS:
        return node
    is_free = isinstance(inner, Iota) and not is_product
    if not (is_free or _loop_labels(op) <= set(term)):  # each element would be gathered many times
        return node
    if not is_free and op.lookups and type(op) is not MapReduce:  # it may need to slice its own table
        return node

    labels = dict(zip(inner.output, term))
    count = len(op.extents)

    def label_for(own: int) -> int:
        found = labels.get(own)
        return count + own if found is None else found

    moved = inner.relabelled(label_for)
    expr = (
        op.expr
        if isinstance(op, MapReduce)
        else product_expr(ORDINARY, tuple(x.dtype for x in op.operands), op.dtype)
    )
    fields = {
        "operands": (*op.operands[:index], *op.operands[index + 1 :], *inner.operands),
        "terms": (*op.terms[:index], *op.terms[index + 1 :], *moved.terms),
        "extents": (*op.extents, *inner.extents),
        "names": (*op.names, *(_unused(name, op.names) for name in inner.names)),
        "lookups": (*op.lookups, *moved.lookups),
        "counters": (*op.counters, *moved.counters),
        "expr": _substituted(expr, index, inner.expr, len(op.operands) - 1, len(op.counters)),
    }
    # A gather or a fold keeps its kind, which says how it may be sliced. Its table stays its first operand.
    fused = op.replace(**fields) if isinstance(op, MapReduce) else op.as_kind(MapReduce, **fields)
    reads = (*node.reads[:index], *node.reads[index + 1 :], *producer.reads)
    return Node(node.name, fused.renumbered(), reads)


def _unused(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "'"
    return name


def _substituted(expr: ScalarExpr, index: int, inner: ScalarExpr, operands: int, counters: int) -> ScalarExpr:
    """Return `expr` with `inner` in place of an operand. Inner's operands and counters follow the others."""
    ops = ExprBuilder()
    inner_positions: list[int] = []
    for op in inner.ops:
        shift = {"read": operands, "gather": operands, "index": counters}.get(op.function, 0)
        arguments = tuple(inner_positions[x] for x in op.arguments)
        inner_positions.append(ops.add(op._replace(arguments=arguments, operand=op.operand + shift)))
    positions: list[int] = []
    for op in expr.ops:
        if op.function == "read" and op.operand == index:
            positions.append(ops.cast(inner_positions[-1], op.dtype))
            continue
        is_later = op.function in ("read", "gather") and op.operand > index
        arguments = tuple(positions[x] for x in op.arguments)
        positions.append(ops.add(op._replace(arguments=arguments, operand=op.operand - is_later)))
    return ops.expr(positions[-1], expr.reduction)


def _with_transposed_convolutions(nodes: Sequence[Node], outputs: Collection[str]) -> Sequence[Node]:
    """Rewrite each fold that adds up the windows of a product, so that the product is never stored."""
    made, found = {x.name: x for x in nodes}, []
    for node in nodes:
        source = made.get(node.reads[0]) if isinstance(node.op, Fold) and node.op.adds_up else None
        found += (source and _transposed_convolution(node, source)) or [node]
    return needed_nodes(found, outputs)


def _transposed_convolution(node: Node, source: Node) -> list[Node] | None:
    """Return `y[t+k] += g[t] * w[k]` as `y[p] = padded[p-k] * w[k]`, or None if it is not of that kind.

    As in other libraries, a weight that is inf or NaN then also spoils the outputs that only padding reaches.
    """
    fold, product = node.op, source.op
    assert isinstance(fold, Fold)
    pair = product_expr(ORDINARY, tuple(x.dtype for x in product.operands), product.dtype)
    is_product = (
        product.expr == pair
        if type(product) is MapReduce
        else type(product) is Contract and product.is_ordinary
    )
    if not is_product or len(product.operands) != 2 or not source.epilogue.is_empty or product.is_empty:
        return None
    if (
        is_integral(product.dtype)
        or fold.has_base
        or fold.operands[0] != product.result._replace(name=fold.operands[0].name)
    ):
        return None
    count = len(product.extents)
    label_for = {x: count + x for x in range(len(fold.extents))} | dict(zip(fold.terms[0], product.output))
    moved = fold.relabelled(label_for.__getitem__)  # type: ignore[arg-type]
    extents, names = (
        (*product.extents, *fold.extents),
        (*product.names, *(_unused(x, product.names) for x in fold.names)),
    )
    side = max(
        (0, 1),
        key=lambda i: prod(
            extents[x] for _, at in moved.placements for x in at.variables if x in product.terms[i]
        ),
    )
    term, other = product.terms[side], product.terms[1 - side]

    placed = {x: (Affine.of(axis), extents[x], Affine.of(x)) for axis, x in enumerate(term) if x is not None}
    for label, at in moved.placements:
        own = [(x, multiple) for x, multiple in at.steps if x in term]
        if len(own) != 1 or abs(own[0][1]) != 1 or own[0][0] in (*other, *moved.output):
            return None
        (solved, multiple), rest = own[0], Affine(at.offset, tuple(x for x in at.steps if x not in own))
        reach = rest.span(lambda x: range(extents[x]))
        if placed[solved][2] != Affine.of(solved):  # it has two placements
            return None
        start = Affine(reach[-1], ((term.index(solved), multiple),))
        placed[solved] = (
            start,
            extents[label] + len(reach) - 1,
            Affine.of(label, reach[-1]).plus(rest.times(-1)),
        )
    operand = product.operands[side]
    padded = Operand(tuple(size for _, size, _ in placed.values()), operand.dtype)
    if len(placed) < len(term) - term.count(None) or _UNFOLDED_GROWTH * padded.bytes > product.result.bytes:
        return None
    padding = fold_through(
        padded.viewed([x for x, _, _ in placed.values()], operand.shape), operand.dtype, operand
    )
    labels = tuple(dict.fromkeys(x for _, _, at in placed.values() for x in at.variables))
    subscripts = [at.substituted(lambda x: Affine.of(labels.index(x))) for _, _, at in placed.values()]
    windows = padded.viewed(subscripts, [extents[x] for x in labels])
    dtype = fold.result.dtype
    op = Contract(
        (windows, product.operands[1 - side]), (labels, other), moved.output, extents, names, product.dtype
    )
    op = op.replace(wide=True) if op.result.dtype != dtype else op
    if op.result.dtype != dtype:
        return None
    name = f"padded{_FOR}{node.name}"
    return [
        Node(name, padding, (source.reads[side],)),
        Node(node.name, op.renumbered(), (name, source.reads[1 - side])),
    ]


def _with_shared_sorts(nodes: Sequence[Node], limit: int | None) -> list[Node]:
    """Put one `Sort` before each group of scatters that have the same positions."""
    sorts = {}  # by each scatter's name
    for name, op, reads, _, _ in nodes:
        if (
            isinstance(op, Scatter)
            and not (op.is_presorted or op.is_empty)
            and (sort := op.sorting()).fits(limit)
        ):
            sorts[name] = Node("", sort.replace(names=tuple(map(str, range(len(sort.names))))), reads[1:])
    uses = Counter(sorts.values())
    names: dict[Node, str] = {}
    found = []
    for node in nodes:
        if isinstance(node.op, Scatter) and (shared := sorts.get(node.name)) and uses[shared] > 1:
            if shared not in names:
                names[shared] = f"sorted positions{_FOR}{node.name}"
                found.append(shared._replace(name=names[shared]))
            node = node._replace(op=node.op.presorted(), reads=(*node.reads, names[shared]))
        found.append(node)
    return found
