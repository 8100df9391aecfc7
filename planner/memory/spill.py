"""Cut an order's tree into parts that hand an intermediate on through a file.

Slicing alone reads a whole four-index tensor again for each block of its transform. Two parts, each
sliced along a label of its own, read and write everything twice.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..language.network import Network, Operand, labels_of
from ..search.problem import Pairs
from ..steps.build import intermediate_dtype


class Subtree(NamedTuple):
    network: Network
    pairs: Pairs
    inputs: tuple[int, ...]  # the tree's node for each operand
    root: int


class Tree:
    def __init__(self, network: Network, pairs: Pairs) -> None:
        self.network, self.pairs, self.leaves = network, pairs, len(network.operands)

    def _subtree(self, root: int, cuts: Collection[int] = ()) -> list[int]:
        nodes = [root]
        for node in nodes:
            if node >= self.leaves and (node == root or node not in cuts):
                nodes += self.pairs[node - self.leaves]
        return sorted(nodes)

    def below(self, root: int) -> list[int]:
        """The intermediates that `root` is made from."""
        return [node for node in self._subtree(root) if self.leaves <= node < root]

    def _file(self, node: int) -> tuple[tuple[int, ...], Operand]:
        """An intermediate's labels and array. Those of the largest operand lead, as they do there."""
        network = self.network
        inside = [x for x in self._subtree(node) if x < self.leaves]
        inside.sort(key=lambda x: -len(network.terms[x]))
        outside = [term for x, term in enumerate(network.terms) if x not in inside]
        later = {label for term in (*outside, network.output) for label in term}
        axes = tuple(network.terms[x][axis] for x in inside for axis in network.operands[x].memory_order)
        labels = tuple(label for label in labels_of(axes) if label in later)
        dtype = intermediate_dtype(network, (network.operands[x].dtype for x in inside))
        return labels, Operand(network.shape_of(labels), dtype, f"stage-{node}")

    def part(self, root: int, cuts: Collection[int]) -> Subtree:
        """The network that makes `root` from the operands and the cuts that are nearest below it."""
        network, last = self.network, root == 2 * len(self.pairs)
        nodes = self._subtree(root, cuts)
        inputs = [x for x in nodes if x < self.leaves or (x in cuts and x != root)]
        if last and len(inputs) == self.leaves:
            return Subtree(network, self.pairs, tuple(inputs), root)
        made = [x for x in nodes if x not in inputs]
        number = {node: i for i, node in enumerate(inputs + made)}
        pairs = [(number[a], number[b]) for a, b in (self.pairs[node - self.leaves] for node in made)]
        terms, operands = zip(
            *((network.terms[x], network.operands[x]) if x < self.leaves else self._file(x) for x in inputs)
        )
        rounded = frozenset(number[x] for x in network.rounded if x in number)
        part = network._replace(operands=operands, terms=terms, rounded=rounded)
        if not last:
            labels, file = self._file(root)
            part = part._replace(output=labels, dtype=file.dtype, scaled=False, addends=())
            part = part._replace(rounded=rounded if file.dtype == network.dtype else frozenset())
        return Subtree(part, pairs, tuple(inputs), root)
