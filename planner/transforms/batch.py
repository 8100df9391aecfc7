"""Batching, as for `torch.vmap`: the batch is one more label of every node that depends on it."""

from collections.abc import Collection

from ..ir.graph import Graph
from ..ir.network import Operand
from ..ir.window import Affine

_BATCH = "[batch]"  # the label's name, which no equation can have


def batched(graph: Graph, inputs: Collection[str], size: int) -> tuple[Graph, set[str]]:
    """Return the graph with a leading batch axis on these inputs, and the names of all values that have one.

    The graph must have no epilogue. A guard reduces over the batch too, and so stays a scalar.

    >>> from triton_einsum.planner.ir.build import einsum_graph
    >>> from triton_einsum.planner.language.binding import network_of
    >>> graph = einsum_graph(network_of("ij,j->i", [Operand((2, 3), "int8"), Operand((3,), "int8")], "int8"))
    >>> wider, has_batch = batched(graph, ["operand 1"], size=5)
    >>> wider.network.terms, wider.network.shape, sorted(has_batch)
    (((0, 1), (2, 1)), (5, 2), ['operand 1', 'result'])
    """
    has_batch, guards, nodes = set(inputs), dict(graph.guards), []

    def widened(name: str, array: Operand) -> Operand:
        if name not in has_batch:
            return array
        stored = array.stored._replace(shape=(size, *array.stored.shape), order=())
        if not array.window:
            return stored
        subscripts = [x.substituted(lambda axis: Affine.of(axis + 1)) for x in array.window.subscripts]
        return stored.viewed([Affine.of(0), *subscripts], (size, *array.shape))

    for node in graph.nodes:
        op, label = node.op, len(node.op.extents)
        if not has_batch.isdisjoint(node.reads):
            op = op.replace(
                operands=tuple(map(widened, node.reads, op.operands)),
                terms=tuple((label, *x) if name in has_batch else x for name, x in zip(node.reads, op.terms)),
                output=op.output if node.name in guards else (label, *op.output),
                extents=(*op.extents, size),
                names=(*op.names, _BATCH),
            )
            has_batch.update({node.name}.difference(guards))
        nodes.append(node._replace(op=op))
    arrays = tuple((name, widened(name, x)) for name, x in graph.inputs)
    return graph._replace(inputs=arrays, nodes=tuple(nodes)), has_batch
