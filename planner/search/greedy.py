"""Quick orders to start from: by the best pair, and by the cheapest label to sum."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from random import Random

from .problem import Pairs, Problem, bits

_NEIGHBOURS = 8  # candidates per label, so that a label of thousands of operands is not quadratic


class _Forest:
    """The tensors that are left, part of the way through a contraction."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.pairs: Pairs = []
        self.legs = dict(enumerate(problem.leaves))
        self.holders: dict[int, dict[int, None]] = defaultdict(dict)
        for node, legs in self.legs.items():
            for label in bits(legs):
                self.holders[label][node] = None

    def result(self, a: int, b: int) -> int:
        closing = self.legs[a] & self.legs[b] & ~self.problem.output
        summed = sum(1 << label for label in bits(closing) if len(self.holders[label]) == 2)
        return (self.legs[a] | self.legs[b]) ^ summed

    def join(self, a: int, b: int) -> int:
        node, legs = len(self.problem.leaves) + len(self.pairs), self.result(a, b)
        for old in (a, b):
            for label in bits(self.legs.pop(old)):
                del self.holders[label][old]
        for label in bits(legs):
            self.holders[label][node] = None
        self.legs[node] = legs
        self.pairs.append((a, b))
        return node

    def join_all(self, nodes: Iterable[int]) -> int:
        """Join nodes into one, the smallest two at a time."""
        queue = sorted((self.problem.size(self.legs[node]), node) for node in nodes)
        while len(queue) > 1:
            node = self.join(heapq.heappop(queue)[1], heapq.heappop(queue)[1])
            heapq.heappush(queue, (self.problem.size(self.legs[node]), node))
        return queue[0][1]


def greedy(problem: Problem, rng: Random | None = None) -> Pairs:
    """Keep joining the neighbours whose result is smallest beside them. `rng` varies the trade-off."""
    forest, size = _Forest(problem), problem.size
    credit = 2 ** rng.uniform(-2, 2) if rng else 1
    queue: list[tuple[float, int, int]] = []

    def offer(node: int) -> None:
        legs = forest.legs[node]
        near = {other for label in bits(legs) for other in islice(forest.holders[label], _NEIGHBOURS)}
        for other in sorted(near - {node}):
            growth = size(forest.result(node, other)) - credit * (size(legs) + size(forest.legs[other]))
            heapq.heappush(queue, (growth * (rng.uniform(0.9, 1.1) if rng else 1), other, node))

    for node in range(len(problem.leaves)):
        offer(node)
    while queue:
        _, a, b = heapq.heappop(queue)
        if a in forest.legs and b in forest.legs:
            offer(forest.join(a, b))
    forest.join_all(forest.legs)
    return forest.pairs


def eliminate(problem: Problem, rng: Random) -> Pairs:
    """Keep summing the label that leaves the smallest tensor, joining all that carry it.

    This suits graphical models and counting problems, where a label joins many operands and no single
    pair looks good.
    """
    forest = _Forest(problem)
    queue: list[tuple[float, int]] = []
    current: dict[int, float] = {}

    def offer(labels: int) -> None:
        for label in bits(labels & ~problem.output):
            joined = 0
            for node in islice(forest.holders[label], 8 * _NEIGHBOURS):
                joined |= forest.legs[node]
            current[label] = problem.size(joined ^ 1 << label) * rng.uniform(1, 2)
            heapq.heappush(queue, (current[label], label))

    offer(sum(1 << label for label in forest.holders))
    while queue:
        size, label = heapq.heappop(queue)
        if size == current[label] and forest.holders[label]:
            offer(forest.legs[forest.join_all(forest.holders[label])])
    forest.join_all(forest.legs)
    return forest.pairs
