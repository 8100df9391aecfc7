"""The best order, by dynamic programming over subsets of the operands: 3^n / 2 pairs."""

from math import inf

from .problem import Pairs, Problem


def exact(problem: Problem) -> Pairs:
    count = len(problem.leaves)
    everything = (1 << count) - 1
    inside = [0]
    for leaf in problem.leaves:
        inside += [labels | leaf for labels in inside]
    legs = [labels & (inside[everything ^ subset] | problem.output) for subset, labels in enumerate(inside)]

    ceiling = inf
    if problem.minimize == "size":
        # First the least that the largest intermediate can be, then the fewest flops that keep to it.
        largest = [0.0] * len(legs)
        for subset in range(1, everything):
            if splits := _splits(subset):
                inner = min(max(largest[part], largest[subset ^ part]) for part in splits)
                largest[subset] = max(inner, problem.size(legs[subset]))
        ceiling = min((max(largest[p], largest[everything ^ p]) for p in _splits(everything)), default=0)

    best, choice = [0.0] * len(legs), [0] * len(legs)
    floor = [problem.least_cost(labels) for labels in legs]  # of making a subset, then reading it
    for subset in range(1, everything + 1):
        if not subset & (subset - 1):
            continue
        made, least = legs[subset], inf
        if subset == everything or problem.size(made) <= ceiling:
            for part in _splits(subset):
                rest = subset ^ part
                if floor[part] + floor[rest] < least:
                    a, b, total = legs[part], legs[rest], best[part] + best[rest]
                    total += problem.cost(a, b, made) if ceiling == inf else problem.size(a | b)
                    if total < least:
                        least, choice[subset] = total, part
                if legs[part] != made != legs[rest]:
                    continue
                for scaled, factor in ((part, rest), (rest, part)):
                    total = best[part] + best[rest] + problem.fused_cost(legs[scaled], legs[factor], made)
                    if choice[scaled] and total < least:  # an operand has no step to fuse into
                        least, choice[subset] = total, part
        best[subset] = least
        floor[subset] += least

    pairs: Pairs = []

    def emit(subset: int) -> int:
        if not choice[subset]:
            return subset.bit_length() - 1
        pairs.append((emit(choice[subset]), emit(subset ^ choice[subset])))
        return count + len(pairs) - 1

    emit(everything)
    return pairs


def _splits(subset: int) -> list[int]:
    """One half of each way to split a subset in two: the half without its last member."""
    rest = subset ^ (1 << subset.bit_length() - 1)
    parts, part = [], rest
    while part:
        parts.append(part)
        part = (part - 1) & rest
    return parts
