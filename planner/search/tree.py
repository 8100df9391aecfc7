"""The contraction tree: the tensors that a path makes, with the labels and the cost of each."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..ir.network import Network
from ..target import H200, Target
from .problem import Problem

# A contraction path in SSA form. The operands are nodes 0 to n - 1, and each pair makes the next node.
Pairs = list[tuple[int, int]]

NO_CHILDREN = (-1, -1)  # a leaf's entry in a list of every node's children


class Score(NamedTuple):
    """The key by which trees are compared. Lower is better."""

    objective: float  # seconds, multiply-adds or elements, as the problem minimises
    multiply_adds: float  # these break ties


class Tree:
    """A contraction tree of a problem. A node carries the labels that occur both under it and elsewhere.

    `ab,bc,cd->ad` with the pairs [(1, 2), (0, 3)] is

        4: ad           the root; it sums b
        |- 0: ab
        `- 3: bd        it sums c, which neither operand 0 nor the output has
           |- 1: bc
           `- 2: cd

    A node's number is higher than its children's, so counting up is an order in which to compute them.

    >>> from triton_einsum.planner.ir.network import Operand
    >>> from triton_einsum.planner.language.binding import network_of
    >>> operands = [Operand(shape, "float32") for shape in [(10, 20), (20, 30), (30, 5)]]
    >>> network = network_of("ab,bc,cd->ad", operands, "float32")
    >>> tree = Tree(Problem.of(network, "flops"), [(1, 2), (0, 3)])
    >>> tree.root, tree.children(3), network.spell(tree.carried(3, range(4)))
    (4, (1, 2), 'bd')
    >>> [round(cost) for cost in tree.costs()]
    [3000, 1000]
    """

    def __init__(self, problem: Problem, pairs: Iterable[tuple[int, int]]) -> None:
        self.problem = problem
        self.pairs: Pairs = list(pairs)
        self.leaf_count = len(problem.leaves)
        self.root = self.leaf_count + len(self.pairs) - 1
        self.internal_nodes = range(self.leaf_count, self.root + 1)  # the nodes that are not leaves
        self.legs = self._legs()  # each node's labels, as a mask

    @classmethod
    def of(cls, network: Network, pairs: Iterable[tuple[int, int]], target: Target = H200) -> "Tree":
        """Return the tree of a path that is already decided."""
        return cls(Problem.of(network, target=target), pairs)

    @classmethod
    def from_children(cls, problem: Problem, children: Sequence[tuple[int, int]]) -> "Tree":
        """Return the tree with these children for each node, given in any numbering that has the root last.

        The nodes are renumbered in post-order: the first child's subtree, the second child's, then the node.
        """
        leaf_count = len(problem.leaves)
        downward, stack = [], [len(children) - 1]
        while stack:
            node = stack.pop()
            downward.append(node)
            stack += [child for child in children[node] if child >= leaf_count]
        upward = downward[::-1]
        number = {node: i for i, node in enumerate(upward, leaf_count)}  # a leaf keeps its own
        pairs = [children[node] for node in upward]
        return cls(problem, [(number.get(a, a), number.get(b, b)) for a, b in pairs])

    def _legs(self) -> list[int]:
        inside = list(self.problem.leaves)  # the labels of the operands under each node
        for a, b in self.pairs:
            inside.append(inside[a] | inside[b])
        outside = [self.problem.output] * len(inside)  # those of the other operands and of the output
        for node, (a, b) in zip(reversed(self.internal_nodes), reversed(self.pairs)):
            outside[a] = outside[node] | inside[b]
            outside[b] = outside[node] | inside[a]
        return [within & without for within, without in zip(inside, outside)]

    def is_leaf(self, node: int) -> bool:
        return node < self.leaf_count

    def children(self, node: int) -> tuple[int, int]:
        return self.pairs[node - self.leaf_count]

    def subtree(self, root: int, cuts: Collection[int] = ()) -> list[int]:
        """Return `root` and the nodes under it, in ascending order. The walk stops at the nodes in `cuts`."""
        nodes = [root]
        for node in nodes:  # the list grows as it is read
            if not self.is_leaf(node) and (node == root or node not in cuts):
                nodes += self.children(node)
        return sorted(nodes)

    def carried(self, node: int, labels: Iterable[int]) -> tuple[int, ...]:
        """Return those of `labels` that a node carries, once each and in the order given.

        A leaf does not carry a label that no other tensor has, since that is summed before any pair.
        """
        legs = self.legs[node]
        return tuple([label for label in dict.fromkeys(labels) if legs >> label & 1])

    def costs(self) -> list[float]:
        """Return each contraction's cost: as a step of its own, or fused into a child's step if cheaper."""
        problem, legs = self.problem, self.legs
        costs = []
        fused_room: dict[int, int] = {}  # for each fused node, how many more factors its step can take

        def room_after(node: int) -> int:
            if self.is_leaf(node):  # an operand has no step to fuse into
                return 0
            a, b = self.children(node)
            return fused_room.get(node, problem.factors_of(legs[a], legs[b], legs[node]))

        for node, (a, b) in zip(self.internal_nodes, self.pairs):
            cost = problem.cost(legs[a], legs[b], legs[node])
            for scaled, factor in ((a, b), (b, a)):
                fused = problem.fused_cost(legs[scaled], legs[factor], legs[node])
                if fused < cost and room_after(scaled):
                    cost, fused_room[node] = fused, room_after(scaled) - 1
            costs.append(cost)
        return costs

    def multiply_adds(self) -> float:
        size, legs = self.problem.size, self.legs
        return sum([size(legs[a] | legs[b]) for a, b in self.pairs])

    def score(self) -> Score:
        costs = self.costs()
        objective = max(costs, default=0) if self.problem.minimize == "size" else sum(costs)
        return Score(objective, self.multiply_adds())
