"""Cut an order's tree into the subtrees that a backward pass differentiates one by one.

As one einsum, n operands have n gradients of n - 1 steps each. Cut at every join, there are n - 1 pairs with
two gradients of one step each, and the intermediates wait for the backward pass. A subtree that is more than
a pair computes its own intermediates again for each gradient.
"""

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from .dtypes import itemsize
from .language.gradient import gradient
from .language.network import Network, Operand
from .memory.spill import Subtree, cut_out, stored
from .plan import Options, Plan, TooLarge, make_plan
from .search.tree import Tree

# The most of a memory limit that intermediates keep, since the subtrees are sliced to the rest. Not measured.
_KEPT_SHARE = 0.5
_COPIES = 2  # an intermediate and its cotangent


class Cut(NamedTuple):
    """A chain of four matrices, of which the first needs a gradient, is cut along the way down to that one:

    >>> from triton_einsum.planner.language.network import network_of
    >>> network = network_of("ab,bc,cd,de->ae", [Operand((8, 8), "float32")] * 4, "float32")
    >>> plan = make_plan(network, Options(pairs=((1, 2), (4, 3), (0, 5))))
    >>> [(x.inputs, x.root, str(x.network)) for x in cut_for_gradients(plan, {0}).subtrees]
    [((1, 2, 3), 5, 'bc,cd,de->be'), ((0, 5), 6, 'ab,be->ae')]
    """

    subtrees: tuple[Subtree, ...]  # in the order in which they run; the last makes the result
    memory_limit: int | None  # bytes that the kept intermediates leave to each


def cut_for_gradients(plan: Plan, wanted: Collection[int]) -> Cut:
    """`wanted` has the operands that need a gradient."""
    network, limit = plan.network, plan.memory_limit
    tree = Tree.of(network, plan.pairs)
    whole = Cut((cut_out(network, tree, tree.root, cuts=()),), limit)
    if not _can_be_cut(network):
        return whole
    differentiated = _with_ancestors(tree, wanted)
    paired = [child for join in tree.joins if join in differentiated for child in tree.children(join)]
    cuts = [node for node in paired if not tree.is_leaf(node)]
    if limit is not None:
        cuts, kept_bytes = _smallest(plan, tree, cuts, budget=limit * _KEPT_SHARE)
        limit -= kept_bytes
    if not cuts:
        return whole
    subtrees = tuple(cut_out(network, tree, root, cuts) for root in [*sorted(cuts), tree.root])
    if limit is None or all(_fits(x, differentiated, limit) for x in subtrees):
        return Cut(subtrees, limit)
    return whole


def _can_be_cut(network: Network) -> bool:
    """Whether its pairs, as einsums of their own, would do the work of its steps.

    A float16 step multiplies halves into float32, which as a float32 einsum takes several products on the
    tensor cores for one. An operand that is rounded first would be copied whole.
    """
    return not (network.is_empty or network.dtype == "float16" or network.rounded)


def _with_ancestors(tree: Tree, leaves: Collection[int]) -> set[int]:
    nodes = set(leaves)
    for join, children in zip(tree.joins, tree.pairs):
        if nodes.intersection(children):
            nodes.add(join)
    return nodes


def _smallest(plan: Plan, tree: Tree, nodes: list[int], budget: float) -> tuple[list[int], int]:
    """As many of the nodes as the budget holds, and their bytes."""

    def bytes_of(node: int) -> int:
        _, array = stored(plan.network, tree, node)
        return _COPIES * prod(array.shape) * itemsize(array.dtype)

    kept, total = [], 0
    for size, node in sorted((bytes_of(node), node) for node in nodes):
        if total + size > budget:
            break
        kept.append(node)
        total += size
    return kept, total


def _fits(subtree: Subtree, differentiated: Collection[int], limit: int) -> bool:
    """Whether it and its gradients can be sliced to the limit."""
    network, options = subtree.network, Options(memory_limit=limit, spill=False)
    cotangent = Operand(network.shape, network.dtype)
    try:
        make_plan(network, options._replace(pairs=tuple(subtree.tree.pairs)))
        for index, node in enumerate(subtree.inputs):
            if node in differentiated:
                make_plan(gradient(network, index, cotangent), options)
    except TooLarge:
        return False
    return True
