"""What a search sees: tensors as bit masks of labels, their sizes, and the cost to minimise."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from math import inf, log2

from ..cost import BYTES_PER_SECOND, LAUNCH_SECONDS, fused_scaling_seconds, step_seconds, tensor_core_rate
from ..dtypes import itemsize

# An order, as pairs of nodes. The operands are nodes 0 to n - 1, and each pair makes the next node.
Pairs = list[tuple[int, int]]

OBJECTIVES = ("time", "flops", "size")
_LARGEST = 300.0  # log2 of a size: three such sizes still multiply within a float's range


def bits(mask: int) -> Iterator[int]:
    while mask:
        low = mask & -mask
        yield low.bit_length() - 1
        mask ^= low


def in_order(children: Pairs, leaves: int) -> Pairs:
    """Renumber a tree whose root is the last node: first child's subtree, second child's, then the node."""
    downward, stack = [], [len(children) - 1]
    while stack:
        downward.append(stack.pop())
        stack += [child for child in children[downward[-1]] if child >= leaves]
    number = {node: i for i, node in enumerate(reversed(downward), leaves)}
    return [(number.get(a, a), number.get(b, b)) for a, b in (children[node] for node in number)]


class Problem:
    def __init__(
        self,
        terms: Sequence[Sequence[int]],
        output: Sequence[int],
        extents: Sequence[int],
        dtype: str,
        minimize: str,
        size_limit: float = inf,
    ) -> None:
        """Terms hold distinct labels. Intermediates of more than `size_limit` elements are penalised."""
        self.dtype, self.minimize, self.size_limit = dtype, minimize, size_limit
        self.uses = Counter(label for term in (*terms, output) for label in term)
        # A label of one operand alone is summed before any pair, so no order depends on it.
        self.leaves = [sum(1 << label for label in term if self.uses[label] > 1) for term in terms]
        self.output = sum(1 << label for label in output if self.uses[label] > 1)
        self.size = _sizer({label: log2(extents[label] or 1) for label in self.uses})
        # Multiply-adds that take as long as writing one element and reading it back.
        self.element_cost = 2 * itemsize(dtype) * tensor_core_rate(dtype) / BYTES_PER_SECOND

    def cost(self, a: int, b: int, result: int) -> float:
        """The cost of one pair. Costs add up, except under `size`, where the largest counts."""
        size = self.size
        made = size(result)
        if self.minimize == "size":
            return made
        if self.minimize == "flops":
            cost = size(a | b)
        else:
            shared, batch = size(a & b), size(a & b & result)
            cost = step_seconds(batch, size(a) / shared, size(b) / shared, shared / batch, self.dtype)
        return cost if made <= self.size_limit else cost * min(made / self.size_limit, 2**50)

    def fused_cost(self, made: int, factor: int, result: int) -> float:
        """The cost of a pair whose first tensor an earlier pair made, if the second only scales it: that
        earlier step then does both. Otherwise inf."""
        if self.minimize != "time" or made != result or factor & ~result:
            return inf
        return fused_scaling_seconds(self.size(factor), self.dtype)

    def least_cost(self, operand: int) -> float:
        """A pair that is not fused costs at least the sum of this over its two operands."""
        if self.minimize != "time":
            return self.size(operand) / 2
        return self.size(operand) * itemsize(self.dtype) / BYTES_PER_SECOND + LAUNCH_SECONDS / 2

    def legs(self, pairs: Pairs) -> list[int]:
        """The labels of every node: those that the output or a tensor outside the node also has."""
        inside = list(self.leaves)
        for a, b in pairs:
            inside.append(inside[a] | inside[b])
        outside = [self.output] * len(inside)
        for node, (a, b) in reversed(list(enumerate(pairs, len(self.leaves)))):
            outside[a], outside[b] = outside[node] | inside[b], outside[node] | inside[a]
        return [within & without for within, without in zip(inside, outside)]

    def score(self, pairs: Pairs) -> tuple[float, float]:
        """The objective's value for a whole order, then the multiply-adds to break ties."""
        legs, leaves = self.legs(pairs), len(self.leaves)
        costs = []
        for (a, b), made in zip(pairs, legs[leaves:]):
            fused = [self.fused_cost(legs[x], legs[y], made) for x, y in ((a, b), (b, a)) if x >= leaves]
            costs.append(min([self.cost(legs[a], legs[b], made), *fused]))
        total = max(costs, default=0) if self.minimize == "size" else sum(costs)
        return total, sum(self.size(legs[a] | legs[b]) for a, b in pairs)


def _sizer(weights: dict[int, float]) -> Callable[[int], float]:
    """A function from a mask to its number of elements. Searches spend most of their time in it."""
    classes: dict[float, int] = {}
    for label, weight in weights.items():
        classes[weight] = classes.get(weight, 0) | 1 << label
    if len(classes) == 1:
        (weight,) = classes
        table = [2.0 ** min(count * weight, _LARGEST) for count in range(len(weights) + 1)]
        return lambda mask: table[mask.bit_count()]

    @lru_cache(1 << 16)
    def size(mask: int) -> float:
        if len(classes) < 2 * mask.bit_count():
            total = sum([(mask & members).bit_count() * weight for weight, members in classes.items()])
        else:
            total = sum([weights[label] for label in bits(mask)])
        return float(2.0 ** min(total, _LARGEST))

    return size
