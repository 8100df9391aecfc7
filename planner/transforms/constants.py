"""Hoists the work on an einsum's constant operands out of its calls, and chooses a contraction path for that.

A subtree of constants alone is computed once, and its root is kept. So in `ij,jk,k->i` with both matrices
constant, their product comes first, though it is by far the most expensive step of a single run.
"""

from collections.abc import Collection, Iterator, Sequence
from math import prod

from ..dtypes import itemsize
from ..einsum_plan import cheapest_tree
from ..ir.build import RESULT, Arguments
from ..ir.graph import Graph, Node
from ..ir.network import Axes, Network, Operand, labels_of
from ..memory.spill import cut_out, stored
from ..options import Options
from ..search.path import to_path
from ..search.problem import Problem
from ..search.tree import Pairs, Tree
from ..steps.step import intermediate_dtype
from ..target import H200

# Constants can trade many tiny steps for a few large ones. That pays less than an H200's rates suggest, where
# tiny steps share their launches, and far less on a CPU. So here a launch costs as much as moving
# 120 kB, which a CPU does in about that time. Not measured.
_TARGET = H200._replace(launch_seconds=H200.memory_seconds(120_000))
# Neither of these is measured.
_ASSUMED_RUNS = 1000  # over which the work that is done once is spread
_GROWTH = 4  # the least ratio between the size caps of two candidate paths


def hoisted(network: Network, tree: Tree, kept: Sequence[int]) -> tuple[Graph, Graph]:
    """Return the graph that computes the `kept` nodes of a tree once, and the one that each call runs.

    The second reads the outputs of the first, and then the other operands. An operand that is kept as it is
    is both an input and an output of the first.

    >>> from triton_einsum.planner.language.binding import network_of
    >>> network = network_of("ij,jk,k->i", [Operand((4, 4), "int8")] * 2 + [Operand((4,), "int8")], "int8")
    >>> for graph in hoisted(network, Tree.of(network, [(0, 1), (3, 2)]), kept=[3]):
    ...     print([(str(x.op), x.reads, x.name) for x in graph.nodes])
    [('ij,jk->ik', ('operand 0', 'operand 1'), 'node 3')]
    [('ik,k->i', ('node 3', 'operand 2'), 'result')]
    """
    operands = Arguments(network.operands).by_name()
    names, setup = dict(enumerate(operands)), []
    below = {x for node in kept for x in tree.subtree(node)}
    others = [leaf for leaf in range(tree.leaf_count) if leaf not in below]
    values: dict[int, tuple[Axes, Operand]] = {node: stored(network, tree, node) for node in (*kept, *others)}
    for node in kept:
        axes, array = values[node]
        if tree.is_leaf(node):  # it is kept as it is, unless it has a diagonal or a label of its own to sum
            labels = tuple(x for x in axes if x is not None)
            if tree.carried(node, labels) == labels or network.is_empty:
                continue
            axes = tree.carried(node, labels_of(axes))
            values[node] = axes, Operand(network.shape_of(axes), intermediate_dtype(network, [array.dtype]))
        op, own_tree, leaves, _ = cut_out(network, tree, node, ())
        reads, names[node] = tuple(names[x] for x in leaves), f"node {node}"
        setup.append(Node(names[node], op.replace(output=axes), reads, tuple(to_path(own_tree.pairs))))
    internal = [node for node in tree.internal_nodes if node not in below]
    number = {node: i for i, node in enumerate([*values, *internal])}
    path = to_path([(number[a], number[b]) for a, b in map(tree.children, internal)])
    terms, arrays = zip(*values.values())
    rounded = frozenset(number[x] for x in network.rounded if x in number and names[x] in operands)
    reads = tuple(names[node] for node in values)
    body = Node(RESULT, network.replace(operands=arrays, terms=terms, rounded=rounded), reads, tuple(path))
    constants = tuple(x for leaf, x in enumerate(operands.items()) if leaf in below)
    return Graph(constants, tuple(setup), reads[: len(kept)]), Graph(
        tuple(zip(reads, arrays)), (body,), (RESULT,)
    )


def kept_bytes(network: Network, tree: Tree, node: int) -> int:
    """Return the memory that a node of the tree takes while it is kept."""
    if tree.is_leaf(node):
        return network.operands[node].bytes
    elements = prod(network.shape_of(tree.carried(node, range(len(network.extents)))))
    return elements * itemsize(intermediate_dtype(network, [network.dtype]))


def kept_nodes(network: Network, tree: Tree, constants: Collection[int], most_bytes: int) -> list[int]:
    """Return the highest nodes that depend on constants alone, or lower ones to fit `most_bytes`."""
    constant = set(constants)
    for node, pair in zip(tree.internal_nodes, tree.pairs):
        if constant.issuperset(pair) and not network.is_empty:
            constant.difference_update(pair)
            constant.add(node)
    sizes = {node: kept_bytes(network, tree, node) for node in sorted(constant)}
    while sum(sizes.values()) > most_bytes and (internal := [x for x in sizes if not tree.is_leaf(x)]):
        largest = max(internal, key=sizes.__getitem__)
        del sizes[largest]
        sizes |= {node: kept_bytes(network, tree, node) for node in tree.children(largest)}
    return sorted(sizes)


def tree_with_constants(
    network: Network, plain: Tree, constants: Collection[int], options: Options, most_bytes: int
) -> Tree:
    """Return the path that makes repeated calls cheapest.

    `plain` is the best for one call. The other candidates contract constants first, and search for the rest.
    """
    if len(constants) in (1, plain.leaf_count) or network.is_empty or options.minimize == "size":
        return plain
    problem = Problem.of(network, options.minimize, target=_TARGET)

    def cost(pairs: Pairs) -> float:
        tree = Tree(problem, pairs)
        once = {x for root in kept_nodes(network, tree, constants, most_bytes) for x in tree.subtree(root)}
        return sum(
            x / _ASSUMED_RUNS if node in once else x for node, x in zip(tree.internal_nodes, tree.costs())
        )

    kept = kept_nodes(network, plain, constants, most_bytes)
    own = _renumbered(plain, sorted(x for root in kept for x in plain.subtree(root)), range(plain.leaf_count))
    starts = [own, *_starts(network, sorted(constants), options, most_bytes)]
    quickly = options._replace(effort="none")
    start = min(starts, key=lambda pairs: cost(_completed(network, pairs, quickly)))
    return Tree.of(network, min(plain.pairs, _completed(network, start, options), key=cost))


def _starts(network: Network, constants: Sequence[int], options: Options, most_bytes: int) -> Iterator[Pairs]:
    """Yield partial contraction paths of the constants alone, under a series of caps on a tensor's size."""
    others = set(range(len(network.terms))).difference(constants)
    outside = {*network.output, *(label for x in others for label in network.terms[x])}
    terms = tuple(network.terms[x] for x in constants)
    output = tuple(x for x in labels_of(sum(terms, ())) if x in outside)
    alone = network.replace(
        operands=tuple(network.operands[x] for x in constants), terms=terms, output=output
    )
    tree = cheapest_tree(alone, options._replace(effort="none"), _TARGET)
    peaks = [0] * tree.leaf_count  # the bytes of the largest tensor that each node's subtree makes
    for node, (a, b) in zip(tree.internal_nodes, tree.pairs):
        peaks.append(max(peaks[a], peaks[b], kept_bytes(alone, tree, node)))
    last = float("inf")
    for peak in sorted({x for x in peaks[tree.leaf_count :] if x <= most_bytes}, reverse=True):
        if peak * _GROWTH <= last:
            last = peak
            internal = [node for node in tree.internal_nodes if peaks[node] <= peak]
            yield _renumbered(tree, internal, constants, first=len(network.terms))


def _renumbered(tree: Tree, nodes: Sequence[int], leaves: Sequence[int], first: int = 0) -> Pairs:
    """Return the pairs that make these nodes, with the leaves renumbered and the others counted from `first`.

    By default the internal nodes follow the leaves.
    """
    internal = [node for node in nodes if not tree.is_leaf(node)]
    number = dict(enumerate(leaves)) | {node: i for i, node in enumerate(internal, first or len(leaves))}
    return [(number[a], number[b]) for a, b in map(tree.children, internal)]


def _completed(network: Network, start: Pairs, options: Options) -> Pairs:
    """Return the partial path `start`, followed by the best that the search finds for what it leaves."""
    made = len(network.terms) + len(start)
    used = {node for pair in start for node in pair}
    first, *left = [node for node in range(made) if node not in used]
    any_tree = Tree.of(network, [*start, *zip([first, *range(made, made + len(left))], left)])
    rest = cut_out(network, any_tree, any_tree.root, [first, *left])
    found = cheapest_tree(rest.network, options, _TARGET)
    return start + _renumbered(found, found.internal_nodes, rest.inputs, first=made)
