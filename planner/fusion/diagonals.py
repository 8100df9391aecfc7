"""Rewrites the diagonals of large values, so that the values themselves can be fused.

A read such as `s[i,i]` gets a node of its own, which computes that diagonal alone. A diagonal that is written
among zeros becomes an expression of the indices.
"""

from collections.abc import Collection, Sequence

from ..ir.expr import ExprBuilder, ScalarExpr
from ..ir.graph import Node
from ..ir.network import Axes, Network, Operand, labels_of
from ..ir.ops import Contract, MapReduce


def has_diagonal(node: Node, readers: Sequence[Node]) -> bool:
    """Return whether `with_diagonals` would rewrite a value or its readers."""
    return _can_merge(node) and (
        node.op.writes_diagonal or any(_diagonal_reads(x, {node.name}) for x in readers)
    )


def _can_merge(node: Node) -> bool:
    op = node.op
    is_plain = type(op) in (Contract, MapReduce) and not (op.lookups or any(x.window for x in op.operands))
    return is_plain and node.epilogue.is_empty


def _diagonal_reads(node: Node, names: Collection[str]) -> list[int]:
    return [
        place
        for place, (name, term, operand) in enumerate(zip(node.reads, node.op.terms, node.op.operands))
        if name in names and not (operand.window or node.op.lookups) and _once(term) != term
    ]


def _once(axes: Axes) -> Axes:
    """Return the axes with each label only where it first stands."""
    return tuple([None if label in axes[:place] else label for place, label in enumerate(axes)])


def with_diagonals(nodes: Sequence[Node], names: Collection[str]) -> list[Node]:
    """Return the nodes with these values rewritten, and the values as large that they are made of."""
    makers = {x.name: x for x in nodes if _can_merge(x)}
    found: dict[str, Node] = {}

    def add(node: Node, large: Collection[str]) -> None:
        reads, terms, operands = list(node.reads), list(node.op.terms), list(node.op.operands)
        for place in _diagonal_reads(node, large):
            maker, term = makers[reads[place]], terms[place]
            reads[place] = f"diagonal {tuple(map(term.index, term))} of {maker.name}"
            terms[place] = _once(term)
            operands[place] = operands[place]._replace(shape=node.op.shape_of(terms[place]))
            diagonal = maker._replace(name=reads[place], op=_diagonal_of(maker.op, term), path=None)
            add(diagonal, {x for x in maker.reads if x in makers and makers[x].op.shape == maker.op.shape})
        op = node.op.replace(terms=tuple(terms), operands=tuple(operands))
        node = node._replace(op=op, reads=tuple(reads))
        if node.name in names and op.writes_diagonal:
            entries = node._replace(name=f"entries of {node.name}", op=op.replace(output=_once(op.output)))
            found[entries.name] = entries
            node = Node(node.name, _among_zeros(op), (entries.name,))
        found[node.name] = node

    for node in nodes:
        add(node, names)
    return list(found.values())


def _diagonal_of(op: Network, term: Axes) -> Network:
    """Return the op that makes what `term` reads of this one's result."""
    merged = list(range(len(op.extents)))
    for own, first in zip(op.output, (op.output[term.index(x)] for x in term)):
        if own is not None and first is not None:
            merged = [merged[first] if x == merged[own] else x for x in merged]
    op = op.relabelled(merged.__getitem__)
    output = tuple([None if x is None else label for x, label in zip(_once(term), op.output)])
    counters = labels_of(op.counters)
    if isinstance(op, MapReduce):
        places = [counters.index(x) for x in op.counters]
        ops = [x._replace(operand=places[x.operand]) if x.function == "index" else x for x in op.expr.ops]
        op = op.replace(expr=ScalarExpr(tuple(ops), op.reduction))
    return op.replace(output=output, counters=counters).renumbered()


def _among_zeros(op: Network) -> Network:
    """Return `where(index(i) == index(j), x[i], 0)`, where x has the entries of an op's diagonal."""
    ops, dtype, entries = ExprBuilder(), op.result.dtype, _once(op.output)
    value = ops.read(0, dtype)
    # Each axis gets its own label, which is its place.
    output = tuple([None if label is None else place for place, label in enumerate(op.output)])
    pairs = [(op.output.index(x), place) for place, x in enumerate(op.output) if x != entries[place]]
    counters = labels_of(tuple([x for pair in pairs for x in pair]))
    for pair in pairs:
        is_on = ops.apply("equal_to", "int64", *(ops.index(counters.index(x)) for x in pair))
        value = ops.apply("where", dtype, is_on, value, ops.number(0, dtype))
    return MapReduce(
        operands=(Operand(op.shape_of(entries), dtype),),
        terms=(tuple([None if x is None else place for place, x in enumerate(entries)]),),
        output=output,
        extents=op.shape,
        names=tuple([f"{op.names[x or 0]}'{place}" for place, x in enumerate(op.output)]),
        dtype=dtype,
        counters=counters,
        expr=ops.expr(value),
    ).renumbered()
