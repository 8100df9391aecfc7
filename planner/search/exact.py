"""The best order, by dynamic programming over subsets of the operands: 3^n / 2 pairs.

A subset is a bit mask of operands, and indexes the lists here. It stands for the tensor that they make.
"""

from math import inf

from .problem import Problem
from .tree import Pairs, Tree


def exact(problem: Problem) -> Tree:
    count = len(problem.leaves)
    if count <= 2:
        return Tree(problem, [(0, 1)] if count == 2 else [])
    legs = _legs_of_subsets(problem)
    # Under `size`: first the least that the largest intermediate can be, then the fewest flops within that.
    ceiling = _least_largest(problem, legs) if problem.minimize == "size" else inf
    split = _best_splits(problem, legs, ceiling)

    pairs: Pairs = []

    def node_of(subset: int) -> int:
        if not split[subset]:
            return subset.bit_length() - 1
        pairs.append((node_of(split[subset]), node_of(subset ^ split[subset])))
        return count + len(pairs) - 1

    node_of(len(legs) - 1)
    return Tree(problem, pairs)


def _legs_of_subsets(problem: Problem) -> list[int]:
    """What `Tree.legs` would be for each subset's node, in any tree that has one."""
    inside = [0]
    for leaf in problem.leaves:
        inside += [labels | leaf for labels in inside]
    everything = len(inside) - 1
    return [labels & (inside[everything ^ subset] | problem.output) for subset, labels in enumerate(inside)]


def _least_largest(problem: Problem, legs: list[int]) -> float:
    """The elements of the largest intermediate, in the order where that is least."""
    everything = len(legs) - 1
    largest = [0.0] * len(legs)
    for subset in range(1, everything + 1):
        if parts := _splits(subset):
            below = min(max(largest[part], largest[subset ^ part]) for part in parts)
            largest[subset] = below if subset == everything else max(below, problem.size(legs[subset]))
    return largest[everything]


def _best_splits(problem: Problem, legs: list[int], ceiling: float) -> list[int]:
    """For each subset, one half of its cheapest split, or 0 for a single operand.

    No intermediate has more than `ceiling` elements.
    """
    everything = len(legs) - 1
    split = [0] * len(legs)
    best = [0.0] * len(legs)  # the cost of making each subset
    floor = [problem.least_cost(labels) for labels in legs]  # the least for making it, then reading it
    for subset in range(1, everything + 1):
        if subset.bit_count() == 1:
            continue
        made, least = legs[subset], inf
        if subset == everything or problem.size(made) <= ceiling:
            for part in _splits(subset):
                rest = subset ^ part
                a, b = legs[part], legs[rest]
                if floor[part] + floor[rest] < least:
                    joining = problem.cost(a, b, made) if ceiling == inf else problem.size(a | b)
                    total = best[part] + best[rest] + joining
                    if total < least:
                        least, split[subset] = total, part
                if a != made and b != made:  # neither half only scales the other
                    continue
                for scaled, factor in ((part, rest), (rest, part)):
                    total = best[part] + best[rest] + problem.fused_cost(legs[scaled], legs[factor], made)
                    if split[scaled] and total < least:  # an operand has no step to fuse into
                        least, split[subset] = total, part
        best[subset] = least
        floor[subset] += least
    return split


def _splits(subset: int) -> list[int]:
    """One half of each way to split a subset in two: the half without its last member."""
    last_member = 1 << (subset.bit_length() - 1)
    others = subset ^ last_member
    parts, part = [], others
    while part:
        parts.append(part)
        part = (part - 1) & others  # the next smaller subset of `others`
    return parts
