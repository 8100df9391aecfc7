"""An einsum as one node for each pair, so that `--assignment` can trace back through the intermediates."""

from collections.abc import Sequence
from typing import NamedTuple

from ..dtypes import HALF_TYPES
from ..ir.build import RESULT, Arguments
from ..ir.graph import Graph, Node
from ..ir.network import Axes, Network, Operand, labels_of
from ..search.tree import Tree


class _Labelled(NamedTuple):
    """An operand or an intermediate."""

    name: str
    axes: Axes  # with the whole network's labels
    array: Operand
    is_rounded: bool = False  # as in `Network.rounded`


def pairwise_graph(network: Network, tree: Tree) -> Graph:
    """Return the graph in which every value is an output, and a node reduces only labels of all its operands.

    >>> from triton_einsum.planner.language.binding import network_of
    >>> network = network_of("ab,bc,c->", [Operand((2, 2), "int8")] * 2 + [Operand((2,), "int8")], "int8")
    >>> for x in pairwise_graph(network, Tree.of(network, [(0, 1), (3, 2)])).nodes:
    ...     print(x.op, x.reads, x.name)
    ab->b ('operand 0',) node 0
    b,bc->c ('node 0', 'operand 1') node 3
    c,c-> ('node 3', 'operand 2') result
    """
    inputs = Arguments(network.operands).by_name()
    made: list[Node] = []

    def contract(node: int, values: Sequence[_Labelled]) -> _Labelled:
        is_root = node == tree.root
        labels = labels_of(tuple(label for x in values for label in x.array.in_memory_order(x.axes)))
        axes = network.output if is_root else tree.carried(node, labels)
        piece = _piece(network, values, axes).replace(wide=network.dtype in HALF_TYPES and not is_root)
        piece = piece if is_root else piece.replace(out_dtype="")
        made.append(Node(RESULT if is_root else f"node {node}", piece, tuple(x.name for x in values)))
        return _Labelled(made[-1].name, axes, piece.result)

    nodes = []
    for leaf, (name, axes) in enumerate(zip(inputs, network.terms)):
        value = _Labelled(name, axes, inputs[name], leaf in network.rounded)
        has_lone_labels = tree.carried(leaf, labels_of(axes)) != labels_of(axes)
        nodes.append(contract(leaf, [value]) if has_lone_labels or leaf == tree.root else value)
    for parent, children in zip(tree.internal_nodes, tree.pairs):
        nodes.append(contract(parent, [nodes[child] for child in children]))
    return Graph(tuple(inputs.items()), tuple(made), tuple(x.name for x in made))


def _piece(network: Network, values: Sequence[_Labelled], output: Axes) -> Network:
    return network.replace(
        operands=tuple(x.array for x in values),
        terms=tuple(x.axes for x in values),
        output=output,
        rounded=frozenset(i for i, x in enumerate(values) if x.is_rounded),
    ).renumbered()
