"""Cut an order's tree into the subtrees that a backward pass differentiates one by one.

As one einsum, n operands have n gradients of n - 1 steps each. Cut at every join, there are n - 1 pairs with
two gradients of one step each, and the intermediates wait for the backward pass. A subtree that is more than
a pair computes its own intermediates again for each gradient.
"""

from collections.abc import Collection
from math import prod
from typing import NamedTuple

from .dtypes import itemsize
from .memory.spill import Subtree, cut_out, stored
from .plan import Options, Plan, TooLarge, make_plan
from .search.tree import Tree

# The most of a memory limit that intermediates keep, since the subtrees are sliced to the rest. Not measured.
_KEPT_SHARE = 0.5
_COPIES = 2  # an intermediate and its cotangent


class Cut(NamedTuple):
    """A chain of four matrices, of which the first needs a gradient, is cut along the way down to that one:

    >>> from triton_einsum.planner.language.network import Operand, network_of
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
    cuts = [] if network.is_empty else _read_by_gradients(tree, wanted)
    if limit is not None:
        cuts, kept_bytes = _smallest(plan, tree, cuts, budget=limit * _KEPT_SHARE)
        limit -= kept_bytes
    subtrees = tuple(cut_out(network, tree, root, cuts) for root in [*sorted(cuts), tree.root])
    if limit is None or all(_fits(x, limit) for x in subtrees):
        return Cut(subtrees, limit)
    return Cut((cut_out(network, tree, tree.root, cuts=()),), plan.memory_limit)


def _read_by_gradients(tree: Tree, wanted: Collection[int]) -> list[int]:
    """The intermediates that are paired on the way from a wanted operand to the root."""
    on_the_way, found = set(wanted), []
    for join, children in zip(tree.joins, tree.pairs):
        if on_the_way.intersection(children):
            on_the_way.add(join)
            found += [child for child in children if not tree.is_leaf(child)]
    return found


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


def _fits(subtree: Subtree, limit: int) -> bool:
    try:
        make_plan(subtree.network, Options(memory_limit=limit, pairs=tuple(subtree.tree.pairs), spill=False))
    except TooLarge:
        return False
    return True
