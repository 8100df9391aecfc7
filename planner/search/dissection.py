"""Initial contraction trees from graph partitioning with METIS.

METIS uses the C library's `rand` and traps signals, so it is only ever called in a worker process.
"""

from math import log2
from random import Random

import pymetis

from .greedy import Forest
from .problem import Problem, bits
from .tree import Tree

# The range of METIS's `ufactor`: the thousandths by which the larger side may exceed one half.
# The best cut is seldom balanced, but on four public networks values past 400 were the worst.
_IMBALANCE = (30, 400)
_SEEDS = 1 << 30  # within a 32-bit integer
_WEIGHT_PER_BIT = 4  # METIS takes integers, and this tells an extent of 2 from one of 3


class _LabelGraph:
    """The network's line graph: a vertex for each label, and an edge where a tensor has both labels.

    The output counts as a tensor.
    """

    def __init__(self, problem: Problem) -> None:
        near = [0] * len(problem.extents)
        for mask in (*problem.leaves, problem.output):
            for label in bits(mask):
                near[label] |= mask
        self.neighbours = [list(bits(mask & ~(1 << label))) for label, mask in enumerate(near)]
        self.weights = [max(1, round(_WEIGHT_PER_BIT * log2(extent or 1))) for extent in problem.extents]

    def dissected(self, rng: Random) -> list[int]:
        """Return the labels in nested dissection order: each half recursively, then their separator."""
        order, _ = pymetis.nested_dissection(self.neighbours, vweights=self.weights, options=_options(rng))
        return list(order)

    def by_distance_from_cut(self, rng: Random) -> list[int]:
        """Return the labels by their distance from one cut, the farthest first.

        Dissecting half of a lattice again makes a tensor with the labels of two cuts.
        A front that moves towards the first cut has the labels of about one.
        """
        neighbours = self.neighbours
        _, side = pymetis.part_graph(2, neighbours, vweights=self.weights, options=_options(rng))
        reached = [x for x, near in enumerate(neighbours) if side[x] and not all(side[y] for y in near)]
        unreached = set(range(len(neighbours))).difference(reached)
        for label in reached:  # the list grows as it is read
            reached += [x for x in neighbours[label] if x in unreached]
            unreached.difference_update(neighbours[label])
        return sorted(unreached) + reached[::-1]


def _options(rng: Random) -> pymetis.Options:
    return pymetis.Options(seed=rng.randrange(_SEEDS), ufactor=rng.randint(*_IMBALANCE))


def dissect(problem: Problem, rng: Random) -> Tree:
    """Return a tree by nested dissection, which suits irregular networks."""
    return _summing(problem, _LabelGraph(problem).dissected(rng) if problem.label_count > 1 else [])


def bisect_by_fronts(problem: Problem, rng: Random) -> Tree:
    """Return a tree in which two fronts advance until they meet at a cut, as suits lattices and circuits."""
    return _summing(
        problem, _LabelGraph(problem).by_distance_from_cut(rng) if problem.label_count > 1 else []
    )


def _summing(problem: Problem, labels: list[int]) -> Tree:
    """Return the tree that eliminates the labels in this order, each by contracting all of its tensors."""
    forest = Forest(problem)
    for label in labels:
        if forest.holders[label] and not problem.output >> label & 1:
            forest.contract_all(forest.holders[label])
    return forest.finish()
