"""Simulated annealing of a contraction tree by rotations: ((a, b), c) becomes ((a, c), b)."""

from collections.abc import Iterator
from math import inf
from random import Random

from .tree import NO_CHILDREN, Pairs, Tree

# Temperatures. On 13 generated networks, starting at 1 forgot good starts, and cost 1.16 times as much.
HOT = 0.6
# The rest are not measured one by one: `python -m benchmarks.planning` judges the search as a whole.
WARM = 0.3  # low enough to keep a tree's coarse structure
_COLD = 1 / 15
_LN_2 = 0.7  # roughly, so that at a temperature T a move that doubles the cost has a chance of exp(-1 / T)
# An intermediate of n > limit elements costs _OVERSIZE_PENALTY * n * (n / limit) more multiply-adds.
_OVERSIZE_PENALTY = 8


def anneal(
    tree: Tree, sweeps: int, rng: Random, initial_temperature: float = HOT, traffic: bool = True
) -> Tree:
    """Return the best tree seen in `sweeps` sweeps, cooling from `initial_temperature`.

    A sweep proposes one rotation at every node. The cost is a proxy that a rotation can update locally:
    multiply-adds, plus a penalty for each intermediate. Without `traffic`, the penalty leaves out the time to
    write and read the intermediate.
    """
    # Each sweep cools by the same ratio, since a tree changes most while it is warm.
    temperatures = [
        initial_temperature * (_COLD / initial_temperature) ** ((sweep + 1) / sweeps)
        for sweep in range(sweeps)
    ]
    least, best = inf, []
    for total, children in _walk(tree, temperatures, rng, traffic):
        if total < least:
            least, best = total, children[:]
    return Tree.from_children(tree.problem, best)


def sample_at(tree: Tree, sweeps: int, rng: Random, temperature: float) -> Tree:
    """Return the tree after `sweeps` sweeps at a fixed temperature, whether or not it is better."""
    *_, (_, children) = _walk(tree, [temperature] * sweeps, rng, traffic=True)
    return Tree.from_children(tree.problem, children)


def _walk(tree: Tree, temperatures: list[float], rng: Random, traffic: bool) -> Iterator[tuple[float, Pairs]]:
    """Yield the cost and each node's children, at the start and after one sweep at each temperature."""
    problem, leaf_count = tree.problem, tree.leaf_count
    size, random = problem.size, rng.random
    legs = list(tree.legs)
    children = [NO_CHILDREN] * leaf_count + tree.pairs

    element_penalty = problem.element_cost if traffic and problem.minimize == "time" else 0.0
    limit = 1.0 if problem.minimize == "size" else problem.size_limit
    is_penalised = element_penalty > 0 or limit < inf

    def penalty(labels: int) -> float:
        count = size(labels)
        if count <= limit:
            return count * element_penalty
        return count * (element_penalty + _OVERSIZE_PENALTY * count / limit)

    # Each node's multiply-adds and penalty. No path changes the root's result, so it has no penalty.
    work = [0.0] * leaf_count + [size(legs[a] | legs[b]) for a, b in tree.pairs]
    penalties = [0.0] * leaf_count + [penalty(labels) for labels in legs[leaf_count:-1]] + [0.0]
    yield sum(work) + sum(penalties), children
    for temperature in temperatures:
        leniency = _LN_2 * temperature
        for top in tree.internal_nodes:
            # Read `top` as (inner, c) and `inner` as (a, b), tossing a coin wherever there is a choice.
            inner, c = children[top]
            if inner < leaf_count or (c >= leaf_count and random() < 0.5):
                inner, c = c, inner
                if inner < leaf_count:
                    continue
            a, b = children[inner]
            if random() < 0.5:
                a, b = b, a

            # A rotation changes the labels of `inner` alone.
            union, other = legs[a] | legs[c], legs[b]
            kept = union & (other | legs[top])
            inner_work = size(union)
            top_work = size(kept | other)
            inner_penalty = penalty(kept) if is_penalised else 0.0
            new = inner_work + top_work + inner_penalty
            old = work[inner] + work[top] + penalties[inner]

            # The Metropolis criterion on log(cost): accept with probability (old / new) ** (1 / leniency).
            if new <= old or new * random() ** leniency <= old:
                children[inner], children[top] = (a, c), (inner, b)
                work[inner], work[top] = inner_work, top_work
                legs[inner] = kept
                penalties[inner] = inner_penalty
        yield sum(work) + sum(penalties), children
