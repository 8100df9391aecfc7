"""Greedy contraction paths, from which annealing starts: by the best pair, or by the cheapest label."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice
from random import Random

from .problem import Problem, bits
from .tree import Pairs, Tree

# The most neighbours tried for each label, so that a label of thousands of operands does not make the search
# quadratic. Not measured.
_NEIGHBOURS = 8


class Forest:
    """A partly built contraction tree: the tensors that remain, and the pairs contracted so far."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.pairs: Pairs = []  # the contractions so far
        self.legs = dict(enumerate(problem.leaves))  # the labels of each node that is left
        # The nodes that carry each label. The inner dict serves as an ordered set.
        self.holders: dict[int, dict[int, None]] = defaultdict(dict)
        for node, legs in self.legs.items():
            for label in bits(legs):
                self.holders[label][node] = None

    def neighbours(self, node: int) -> list[int]:
        """Return other nodes that share a label with this one, at most `_NEIGHBOURS` for each label."""
        near = {
            other for label in bits(self.legs[node]) for other in islice(self.holders[label], _NEIGHBOURS)
        }
        return sorted(near - {node})

    def result(self, a: int, b: int) -> int:
        """Return the labels of the tensor that contracting two nodes would make."""
        summable = self.legs[a] & self.legs[b] & ~self.problem.output
        summed = sum(1 << label for label in bits(summable) if len(self.holders[label]) == 2)
        return (self.legs[a] | self.legs[b]) ^ summed

    def contract(self, a: int, b: int) -> int:
        """Contract two nodes, and return the new node."""
        node = len(self.problem.leaves) + len(self.pairs)
        legs = self.result(a, b)
        for old in (a, b):
            for label in bits(self.legs.pop(old)):
                del self.holders[label][old]
        for label in bits(legs):
            self.holders[label][node] = None
        self.legs[node] = legs
        self.pairs.append((a, b))
        return node

    def contract_all(self, nodes: Iterable[int]) -> int:
        """Contract these nodes into one, always the two smallest first, and return it."""
        queue = sorted((self.problem.size(self.legs[node]), node) for node in nodes)
        while len(queue) > 1:
            node = self.contract(heapq.heappop(queue)[1], heapq.heappop(queue)[1])
            heapq.heappush(queue, (self.problem.size(self.legs[node]), node))
        return queue[0][1]

    def finish(self) -> Tree:
        """Contract whatever remains, and return the tree."""
        self.contract_all(self.legs)
        return Tree(self.problem, self.pairs)


# These are not measured one by one: `python -m benchmarks.planning` judges the search as a whole.
_HOLDERS_SIZED = 64  # `eliminate` sizes a result from at most this many tensors, so that it is not quadratic
# The ranges of the random perturbations, which make each try find another path.
_LOG2_CREDIT = (-2, 2)  # log2 of the weight of a pair's input sizes against its result's size
_PAIR_NOISE = (0.9, 1.1)  # a factor on each pair's growth
_LABEL_NOISE = (1, 2)  # a factor on the size that eliminating a label leaves


def greedy(problem: Problem, rng: Random | None = None) -> Tree:
    """Return the tree that always contracts the neighbours with the least `size(result) - size(inputs)`.

    With `rng`, the weight of the inputs and each pair's score are perturbed.
    """
    forest, size = Forest(problem), problem.size
    credit = 2 ** rng.uniform(*_LOG2_CREDIT) if rng else 1
    queue: list[tuple[float, int, int]] = []  # a heap of pairs by growth; some entries are stale

    def offer(node: int) -> None:
        legs = forest.legs[node]
        for other in forest.neighbours(node):
            growth = size(forest.result(node, other)) - credit * (size(legs) + size(forest.legs[other]))
            if rng:
                growth *= rng.uniform(*_PAIR_NOISE)
            heapq.heappush(queue, (growth, other, node))

    for node in range(len(problem.leaves)):
        offer(node)
    while queue:
        _, a, b = heapq.heappop(queue)
        if a in forest.legs and b in forest.legs:
            offer(forest.contract(a, b))
    return forest.finish()


def eliminate(problem: Problem, rng: Random) -> Tree:
    """Return the tree of greedy variable elimination: always sum the label that leaves the smallest tensor.

    This suits graphical models and counting problems, where a label joins many operands and no single
    pair looks good.
    """
    forest = Forest(problem)
    queue: list[tuple[float, int]] = []  # labels by the size that they leave
    current: dict[int, float] = {}  # each label's latest size: its other entries in the queue are stale

    def offer(labels: int) -> None:
        for label in bits(labels & ~problem.output):
            union = 0
            for node in islice(forest.holders[label], _HOLDERS_SIZED):
                union |= forest.legs[node]
            left = union ^ (1 << label)
            current[label] = problem.size(left) * rng.uniform(*_LABEL_NOISE)
            heapq.heappush(queue, (current[label], label))

    offer(sum(1 << label for label in forest.holders))
    while queue:
        size, label = heapq.heappop(queue)
        if size == current[label] and forest.holders[label]:
            node = forest.contract_all(forest.holders[label])
            offer(forest.legs[node])
    return forest.finish()
