"""Simulated annealing of a contraction tree by rotations: ((a, b), c) becomes ((a, c), b)."""

from math import inf
from random import Random

from .problem import Pairs, Problem, in_order


def anneal(
    problem: Problem, pairs: Pairs, sweeps: int, rng: Random, heat: float = 1.0, traffic: bool = True
) -> Pairs:
    """The best tree seen in `sweeps` passes over the nodes, cooling from the temperature `heat`.

    Without `traffic`, the time that intermediates take to write and read is left out.
    """
    leaves, size, random = len(problem.leaves), problem.size, rng.random
    legs = problem.legs(pairs)
    children = [(-1, -1)] * leaves + pairs

    # A stand-in for the objective that a rotation can update: multiply-adds, plus a toll on each result.
    rate = problem.element_cost if traffic and problem.minimize == "time" else 0.0
    limit = 1.0 if problem.minimize == "size" else problem.size_limit
    tolled = rate > 0 or limit < inf

    def toll(labels: int) -> float:
        count = size(labels)
        return count * rate if count <= limit else count * (rate + 8 * count / limit)

    work = [0.0] * leaves + [size(legs[a] | legs[b]) for a, b in pairs]
    tolls = [0.0] * leaves + [toll(labels) for labels in legs[leaves:-1]] + [0.0]
    least, best = sum(work) + sum(tolls), children[:]
    for sweep in range(sweeps):
        temperature = 1 / (1 / heat + 14 * sweep / sweeps)
        for top in range(leaves, len(legs)):
            inner, c = children[top]
            if inner < leaves or (c >= leaves and random() < 0.5):
                inner, c = c, inner
                if inner < leaves:
                    continue
            a, b = children[inner]
            if random() < 0.5:
                a, b = b, a
            joined, other = legs[a] | legs[c], legs[b]
            kept = joined & (other | legs[top])
            first, second, fee = size(joined), size(kept | other), toll(kept) if tolled else 0.0
            new, old = first + second + fee, work[inner] + work[top] + tolls[inner]
            if new <= old or new * random() ** (0.7 * temperature) <= old:
                children[inner], children[top], legs[inner] = (a, c), (inner, b), kept
                work[inner], work[top], tolls[inner] = first, second, fee
        total = sum(work) + sum(tolls)
        if total < least:
            least, best = total, children[:]
    return in_order(best, leaves)
