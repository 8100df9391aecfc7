"""Contraction trees in which one front crosses the network, as a sweep by rows crosses a lattice."""

from collections.abc import Iterator, Sequence
from itertools import combinations

from .greedy import Forest
from .problem import Problem
from .tree import Tree


def sweeps_across(problem: Problem) -> Iterator[Tree]:
    """Yield a sweep between each two of a few operands that lie far apart.

    A front holds the operands that are equally much nearer to one of the two. Between neighbouring corners of
    a lattice that is a row, whatever the order in which the operands were given.
    """
    forest, operands = Forest(problem), range(len(problem.leaves))
    neighbours = [forest.neighbours(node) for node in operands]

    def from_farthest(known: Sequence[int], among: Sequence[int] = operands) -> list[int]:
        return _distances(neighbours, max(among, key=known.__getitem__))

    first = from_farthest(_distances(neighbours, 0))
    opposite = from_farthest(first)
    # The operands halfway between those two form a line across the network, whose ends lead to other corners.
    nearest = list(map(min, first, opposite))
    farthest = max(nearest)
    halfway = [node for node in operands if nearest[node] == farthest]
    poles = [first, opposite, from_farthest(_distances(neighbours, halfway[0]), halfway)]
    poles += [third := from_farthest(poles[-1]), from_farthest(third)]
    for a, b in combinations(poles, 2):
        front, *others = sorted(operands, key=lambda node: (a[node] - b[node], a[node]))
        fronts = [front, *range(len(operands), 2 * len(operands) - 2)]
        yield Tree(problem, zip(fronts, others))


def _distances(neighbours: Sequence[Sequence[int]], start: int) -> list[int]:
    """Return each operand's distance from one of them. That of an operand which it cannot reach is 0."""
    found = {start: 0}
    reached = [start]
    for node in reached:  # the list grows as it is read
        new = [x for x in neighbours[node] if x not in found]
        found |= dict.fromkeys(new, found[node] + 1)
        reached += new
    return [found.get(node, 0) for node in range(len(neighbours))]
