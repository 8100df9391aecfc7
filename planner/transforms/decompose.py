"""Rewrites a graph into the simpler nodes that derivatives and batching work on.

An einsum of n operands has n gradients of n - 1 steps each. Split into n - 1 pairs, it has two gradients of
one step for each pair, and the intermediates are saved for the backward pass. A subtree that is more than a
pair computes its own intermediates again for each gradient, which saves memory.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..dtypes import HALF_TYPES, accumulator
from ..einsum_plan import cheapest_tree
from ..ir.expr import ExprBuilder
from ..ir.graph import NO_EPILOGUE, Graph, Node
from ..ir.network import Network, Operand
from ..ir.ops import Contract, MapReduce, copy_of
from ..memory.placement import KEPT_SHARE
from ..memory.spill import Subtree, cut_out, stored
from ..options import Options
from ..search.path import to_path
from ..search.tree import Tree

_COPIES = 2  # an intermediate and its cotangent


class SavedActivations(NamedTuple):
    """The intermediates of one einsum that its backward pass saves.

    A chain of four matrices, of which the first needs a gradient, saves the products on the way to it:

    >>> from triton_einsum.planner.language.binding import network_of
    >>> network = network_of("ab,bc,cd,de->ae", [Operand((8, 8), "float32")] * 4, "float32")
    >>> tree = Tree.of(network, [(1, 2), (4, 3), (0, 5)])
    >>> saved = choose_activations(network, tree, wanted={0}, limit=None)
    >>> [(x.inputs, x.root, str(x.network)) for x in subtrees(network, *saved)]
    [((1, 2, 3), 5, 'bc,cd,de->be'), ((0, 5), 6, 'ab,be->ae')]
    """

    pairs: tuple[tuple[int, int], ...]  # the contraction path, as `Tree` takes it
    nodes: tuple[int, ...]  # the saved intermediates, in increasing order


def choose_activations(
    network: Network, tree: Tree, wanted: Collection[int], limit: int | None
) -> SavedActivations | None:
    """Return what to save for the gradients of the `wanted` operands, or None to save nothing.

    A semiring's derivative compares each pair's terms with its result, so it saves every intermediate.
    """
    if network.is_empty:
        return None
    differentiated = with_ancestors(tree, wanted) if network.is_ordinary else tree.internal_nodes
    paired = [
        child for parent in tree.internal_nodes if parent in differentiated for child in tree.children(parent)
    ]
    nodes = [node for node in paired if not tree.is_leaf(node)]
    if limit is not None and network.is_ordinary:
        nodes = _smallest(network, tree, nodes, budget=limit * KEPT_SHARE)
    return SavedActivations(tuple(tree.pairs), tuple(sorted(nodes))) if nodes else None


def choose_all_activations(
    graph: Graph, active: Collection[str], options: Options, has_run: bool = False
) -> dict[str, SavedActivations]:
    """Return the saved activations of each einsum that reads an `active` value, by its node's name.

    A lone gradient of a sum of products has no work to share, and is free to find a path of its own, unless
    the forward pass `has_run` anyway. An einsum that is a gradient itself stays whole.
    """
    activations = {}
    for name, op, reads, path, _ in graph.nodes:
        wanted = [i for i, x in enumerate(reads[: len(op.operands)]) if x in active]
        if not (wanted and isinstance(op, Contract)) or op.exchanged:
            continue
        shares_work = len(op.operands) > 2 and (has_run or len(wanted) > 1 or not op.is_ordinary)
        if shares_work or path is not None:  # a pair saves nothing, but its path is checked here
            tree = cheapest_tree(op, options._replace(path=path))
            if saved := choose_activations(op, tree, wanted, options.memory_limit):
                activations[name] = saved
    return activations


def subtrees(network: Network, pairs: Sequence[tuple[int, int]], roots: Sequence[int]) -> list[Subtree]:
    """Return the subtrees between the saved intermediates, in order. The last makes the result."""
    tree, nodes = Tree.of(network, pairs), set(roots)
    return [cut_out(network, tree, root, nodes) for root in (*roots, tree.root)]


def with_ancestors(tree: Tree, leaves: Collection[int]) -> set[int]:
    nodes = set(leaves)
    for parent, children in zip(tree.internal_nodes, tree.pairs):
        if nodes.intersection(children):
            nodes.add(parent)
    return nodes


def saved_bytes(network: Network, tree: Tree, node: int) -> int:
    """Return the memory that a saved intermediate takes until the backward pass is over."""
    _, array = stored(network, tree, node)
    return _COPIES * array.bytes


def _smallest(network: Network, tree: Tree, nodes: list[int], budget: float) -> list[int]:
    """Return as many of the nodes as the budget holds."""
    kept = []
    for size, node in sorted((saved_bytes(network, tree, node), node) for node in nodes):
        budget -= size
        if budget < 0:
            break
        kept.append(node)
    return kept


def decomposed(graph: Graph, activations: Mapping[str, SavedActivations]) -> Graph:
    """Return the same computation with each node in a form that has derivatives.

    An epilogue becomes a node of its own, and so does each subtree of an einsum in `activations`.
    """
    nodes = []
    for node in graph.nodes:
        first, *rest = _without_epilogue(node)
        for piece in _pieces(first, activations[node.name]) if node.name in activations else [first]:
            nodes += _unrounded(piece)
        nodes += rest
    return graph._replace(nodes=tuple(nodes))


def without_epilogues(graph: Graph) -> Graph:
    """Return the same computation with each epilogue as a node of its own."""
    return graph._replace(nodes=tuple(x for node in graph.nodes for x in _without_epilogue(node)))


def _pieces(node: Node, saved: SavedActivations) -> Iterator[Node]:
    names = dict(enumerate(node.reads)) | {x: f"node {x} of {node.name}" for x in saved.nodes}
    for op, tree, inputs, root in subtrees(node.op, *saved):
        yield Node(
            names.get(root, node.name), op, tuple(names[x] for x in inputs), tuple(to_path(tree.pairs))
        )


def _unrounded(node: Node) -> list[Node]:
    """Keep a max, a min or a logsumexp from rounding, since its derivative compares terms with its result."""
    if node.op.reduction == "sum":
        return [node]
    op = node.op.replace(rounded=frozenset())
    if op.result.dtype not in HALF_TYPES:
        return [node._replace(op=op)]
    wide = node._replace(name=f"unrounded {node.name}", op=op.replace(wide=True, out_dtype=""))
    return [wide, Node(node.name, copy_of(wide.op.result, op.result.dtype), (wide.name,))]


def _without_epilogue(node: Node) -> list[Node]:
    """Split off the epilogue. A half type is still rounded only once, at the end."""
    op, epilogue, count = node.op, node.epilogue, len(node.op.operands)
    if epilogue.is_empty:
        return [node]
    dtype = accumulator(op.dtype)
    wide = op.replace(wide=True, out_dtype=op.out_dtype and dtype)
    product = Node(f"product of {node.name}", wide, node.reads[:count], node.path, NO_EPILOGUE)
    operands: tuple[Operand, ...] = (wide.result, *epilogue.operands)
    ops = ExprBuilder()
    total, *factors = [ops.read(i, dtype) for i in range(len(operands))]
    if epilogue.scale is not None:
        total = ops.apply("multiply", dtype, total, factors.pop(0))
    for addend, weight in zip(factors[::2], factors[1::2]):
        total = ops.apply("add", dtype, total, ops.apply("multiply", dtype, addend, weight))
    terms = (op.output, *(op.broadcast_axes(x.shape) for x in epilogue.operands))
    finish = op.as_kind(MapReduce, operands=operands, terms=terms, rounded=frozenset(), expr=ops.expr(total))
    return [product, Node(node.name, finish.renumbered(), (product.name, *node.reads[count:]))]
