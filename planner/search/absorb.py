"""Rank simplification: absorbs each tensor that adds no rank to a neighbour, before the search starts."""

from heapq import heapify, heappop, heappush

from .greedy import Forest
from .problem import Problem, bits
from .tree import Pairs, Tree

_FEWEST_LEFT = 2  # tensors, so that the simplified problem still has a pair to contract


class SimplifiedProblem:
    """A problem after rank simplification, with its labels renumbered so that its masks are narrow.

    Here four tensors that all share labels remain.
    A vector on one of their labels and a matrix inserted in another are absorbed:

    >>> terms = [(0, 1, 2), (0, 3, 4), (1, 3, 5), (6, 4, 5), (2, 6), (0,)]
    >>> wide = [(*term, 7 + i) for i, term in enumerate(terms[:4])] + terms[4:]
    >>> simple = SimplifiedProblem(Problem(wide, (7, 8, 9, 10), [2] * 11, "float32", "flops"))
    >>> len(simple.problem.leaves), simple.expanded(Tree(simple.problem, [(0, 1), (2, 3), (4, 5)])).pairs[:2]
    (4, [(5, 0), (4, 3)])
    """

    def __init__(self, whole: Problem) -> None:
        self._whole = whole
        forest, work = _absorbed(whole)
        self._pairs = forest.pairs  # the contractions that absorb
        # The cost is in multiply-adds. These steps mostly move memory, which counts when minimising time.
        penalty = whole.element_cost if whole.minimize == "time" else 0
        self.absorbing_cost = (1 + penalty) * work
        self._nodes = list(forest.legs)  # for each remaining tensor, its node in the whole problem's tree
        masks = [*forest.legs.values(), whole.output]
        # For each label of the simplified problem, its number in the whole problem.
        self.labels = sorted({label for mask in masks for label in bits(mask)})
        number = {label: i for i, label in enumerate(self.labels)}
        *terms, output = [[number[label] for label in bits(mask)] for mask in masks]
        extents = [whole.extents[label] for label in self.labels]
        self.problem = Problem(
            terms, output, extents, whole.dtype, whole.minimize, whole.size_limit, whole.target
        )

    def expanded(self, tree: Tree) -> Tree:
        """Return the whole problem's tree that absorbs first, then follows a tree of the simplified one."""
        first_internal = len(self._whole.leaves) + len(self._pairs)
        nodes = [*self._nodes, *range(first_internal, first_internal + len(tree.pairs))]
        return Tree(self._whole, [*self._pairs, *((nodes[a], nodes[b]) for a, b in tree.pairs)])

    def reduced(self, tree: Tree) -> Tree:
        """Project a tree of the whole problem onto the simplified one.

        Each remaining tensor takes the position of the operand that the others were absorbed into.
        """
        count = len(self._nodes)
        # For each node of `tree`, the node of the simplified problem that stands in its place.
        standing = {self._host(node): i for i, node in enumerate(self._nodes)}
        pairs: Pairs = []
        for node, children in zip(tree.internal_nodes, tree.pairs):
            found = [standing[child] for child in children if child in standing]
            if len(found) == 2:
                pairs.append((found[0], found[1]))
                standing[node] = count + len(pairs) - 1
            elif found:
                standing[node] = found[0]
        return Tree(self.problem, pairs)

    def _host(self, node: int) -> int:
        """Return the operand that absorbed the other operands under a node."""
        count = len(self._whole.leaves)
        while node >= count:
            _, node = self._pairs[node - count]
        return node


def _absorbed(problem: Problem) -> tuple[Forest, float]:
    """Absorb tensors, smallest first. Return the forest that is left, and the multiply-adds spent.

    Each of the forest's pairs has the absorbed tensor first, and its host second.
    """
    forest, size, work = Forest(problem), problem.size, 0.0
    queue = [(size(legs), node) for node, legs in forest.legs.items()]
    heapify(queue)
    while queue and len(forest.legs) > _FEWEST_LEFT:
        _, node = heappop(queue)
        if node in forest.legs and (pairs := _absorptions(forest, node)):
            small, host = min(pairs, key=lambda pair: size(forest.legs[pair[1]]))
            work += size(forest.legs[small] | forest.legs[host])
            parent = forest.contract(small, host)
            heappush(queue, (size(forest.legs[parent]), parent))
    return forest, work


def _absorptions(forest: Forest, node: int) -> Pairs:
    """Return a node's pairs whose result has no more labels and elements than the larger tensor."""
    size, legs = forest.problem.size, forest.legs
    pairs = []
    for other in forest.neighbours(node):
        small, host = (node, other) if size(legs[node]) <= size(legs[other]) else (other, node)
        result = forest.result(node, other)
        if result.bit_count() <= legs[host].bit_count() and size(result) <= size(legs[host]):
            pairs.append((small, host))
    return pairs
