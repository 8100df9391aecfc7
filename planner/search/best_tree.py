"""Finds a contraction path: optimal for a few operands, and by the search in `rounds.py` for more.

The optimal path comes from dynamic programming over subsets of the operands, which visits 3**n / 2 splits.
A subset is a bit mask of operands.
It stands for the tensor that they make, and indexes the lists here.
"""

from math import inf
from typing import NamedTuple

from .problem import Problem
from .tree import Pairs, Tree

EXACT_OPERANDS = 8  # about 3,000 splits to try, and each further operand triples them


def find_tree(problem: Problem, effort: str, seed: int) -> Tree:
    """Return the best contraction tree that this effort finds. Equal arguments give equal trees."""
    if len(problem.leaves) <= EXACT_OPERANDS:
        return exact(problem)
    from .rounds import search_in_rounds

    return search_in_rounds(problem, effort, seed)


def exact(problem: Problem) -> Tree:
    """Return an optimal contraction tree."""
    count = len(problem.leaves)
    if count <= 2:
        return Tree(problem, [(0, 1)] if count == 2 else [])
    legs = _legs_of_subsets(problem)
    # To minimise size, find the least possible largest intermediate, and then the fewest flops within that.
    ceiling = _least_largest(problem, legs) if problem.minimize == "size" else inf
    table = _SubsetTable(problem, legs, ceiling)
    pairs: Pairs = []

    def node_of(subset: int, room: int) -> int:
        if subset.bit_count() == 1:
            return subset.bit_length() - 1
        _, part, fused = table.best_split(subset, room)
        pairs.append((node_of(part, room + 1 if fused else 0), node_of(subset ^ part, 0)))
        return count + len(pairs) - 1

    node_of(len(legs) - 1, room=0)
    return Tree(problem, pairs)


def _legs_of_subsets(problem: Problem) -> list[int]:
    """Return the labels of each subset's tensor. They are the same in every tree that makes it."""
    inside = [0]
    for leaf in problem.leaves:
        inside += [labels | leaf for labels in inside]
    everything = len(inside) - 1
    return [labels & (inside[everything ^ subset] | problem.output) for subset, labels in enumerate(inside)]


def _least_largest(problem: Problem, legs: list[int]) -> float:
    """Return the size of the largest intermediate, minimised over all paths."""
    everything = len(legs) - 1
    largest = [0.0] * len(legs)
    for subset in range(1, everything + 1):
        if parts := _splits(subset):
            below = min(max(largest[part], largest[subset ^ part]) for part in parts)
            largest[subset] = below if subset == everything else max(below, problem.size(legs[subset]))
    return largest[everything]


class _BestSplit(NamedTuple):
    """The last contraction in the cheapest way to make a subset's tensor."""

    cost: float  # including everything under it
    part: int  # one of the two subsets that are contracted
    fused: bool = False  # whether the other subset is fused, as a factor, into the step that makes `part`


_NO_SPLIT = _BestSplit(inf, 0)


class _SubsetTable:
    """The memo table of the cheapest split of each subset, with no intermediate over `ceiling` elements."""

    def __init__(self, problem: Problem, legs: list[int], ceiling: float) -> None:
        self._problem, self._legs, self._ceiling = problem, legs, ceiling
        self._splits_found: dict[tuple[int, int], _BestSplit] = {}  # by subset and room
        self._best = [0.0] * len(legs)  # the cost of making each subset
        # A lower bound on the cost of making each subset and then reading it.
        self._floor = [problem.least_cost(labels) for labels in legs]
        for subset in range(1, len(legs)):
            if subset.bit_count() > 1:
                self._best[subset] = self.best_split(subset, room=0).cost
                self._floor[subset] += self._best[subset]

    def best_split(self, subset: int, room: int) -> _BestSplit:
        """Return the cheapest split whose last step can fuse `room` more factors. An operand has none."""
        if (subset, room) not in self._splits_found:
            self._splits_found[subset, room] = self._search(subset, room)
        return self._splits_found[subset, room]

    def _search(self, subset: int, room: int) -> _BestSplit:
        problem, legs, best, floor = self._problem, self._legs, self._best, self._floor
        made, least, found = legs[subset], inf, _NO_SPLIT
        too_large = subset != len(legs) - 1 and problem.size(made) > self._ceiling
        if too_large or room > problem.target.most_factors:
            return found
        for part in _splits(subset):
            rest = subset ^ part
            a, b = legs[part], legs[rest]
            if floor[part] + floor[rest] < least and (not room or room <= problem.factors_of(a, b, made)):
                last_step = problem.cost(a, b, made) if self._ceiling == inf else problem.size(a | b)
                if (total := best[part] + best[rest] + last_step) < least:
                    least, found = total, _BestSplit(total, part)
            if a != made and b != made:  # neither side only scales the other
                continue
            for scaled, factor in ((part, rest), (rest, part)):
                scaling = best[factor] + problem.fused_cost(legs[scaled], legs[factor], made)
                if best[scaled] + scaling >= least:  # and leaving room never makes it cheaper
                    continue
                if (total := self.best_split(scaled, room + 1).cost + scaling) < least:
                    least, found = total, _BestSplit(total, scaled, fused=True)
        return found


def _splits(subset: int) -> list[int]:
    """Return one side of each bipartition of a subset: the side without its last member."""
    last_member = 1 << (subset.bit_length() - 1)
    others = subset ^ last_member
    parts, part = [], others
    while part:
        parts.append(part)
        part = (part - 1) & others  # the next smaller subset of `others`
    return parts
