"""The input of a path search: tensors as bit masks of labels, their sizes, and the cost to minimise."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf, log2

from ..dtypes import itemsize
from ..ir.network import Network, labels_of
from ..target import H200, Target, kernel_for_shape, priced_as

_LARGEST_LOG2 = 300.0  # of a size: three such sizes still multiply within a float's range, 2 ** 1024
_WORST_PENALTY = 2**50  # for a result past the size limit, so that a penalised cost stays finite too
_CACHED_SIZES = 1 << 16  # the most masks whose size is cached, which bounds a search's memory. Not measured.


def bits(mask: int) -> Iterator[int]:
    """Yield the positions of a mask's set bits, lowest first."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def dropped_by(chunks: Mapping[int, int]) -> int:
    """Return the mask of the labels that vanish from a slice, because it has one index of each."""
    return sum([1 << label for label, chunk in chunks.items() if chunk == 1])


class Problem:
    """A network without its layouts. A tensor is a mask, in which bit i stands for label i.

    In `ij,jkl->ik`, the labels i, j, k and l are bits 0 to 3. Only one operand has l, so it is summed before
    any pair, no path depends on it, and the masks leave it out:

    >>> problem = Problem([(0, 1), (1, 2, 3)], (0, 2), (2, 4, 8, 16), "float32", "flops")
    >>> [f"{mask:04b}" for mask in (*problem.leaves, problem.output)]
    ['0011', '0110', '0101']
    >>> problem.size(0b0110), problem.cost(0b0011, 0b0110, result=0b0101)
    (32.0, 64.0)
    """

    def __init__(
        self,
        terms: Sequence[Sequence[int]],
        output: Sequence[int],
        extents: Sequence[int],
        dtype: str,
        minimize: str,
        size_limit: float = inf,
        target: Target = H200,
    ) -> None:
        """Build the masks from each operand's labels and the output's. No tensor may repeat a label."""
        self.extents, self.dtype, self.target = extents, dtype, target
        self.minimize = minimize  # one of OBJECTIVES
        self.size_limit = size_limit  # elements, past which a result's cost is penalised
        uses = Counter([label for term in (*terms, output) for label in term])
        self.label_count = len(uses)
        masks = [sum([1 << label for label in term if uses[label] > 1]) for term in (*terms, output)]
        self.leaves = masks[:-1]  # the operands
        self.output = masks[-1]
        self.size = _sizer({label: log2(extents[label] or 1) for label in uses})  # a mask's elements

    @classmethod
    def of(
        cls,
        network: Network,
        minimize: str = "time",
        size_limit: float = inf,
        last: Sequence[int] = (),
        target: Target = H200,
    ) -> "Problem":
        """Return a network's problem. Labels in `last` count as output labels, so they are summed last."""
        terms = [labels_of(term) for term in network.terms]
        output = labels_of((*network.output, *last))
        dtype = priced_as(network, network.dtype)
        return cls(terms, output, network.extents, dtype, minimize, size_limit, target)

    def __reduce__(self) -> tuple[type["Problem"], tuple[object, ...]]:
        """Pickle by the constructor's arguments, for worker processes. The closure `size` is rebuilt."""
        terms, output = [list(bits(leaf)) for leaf in self.leaves], list(bits(self.output))
        return Problem, (terms, output, self.extents, self.dtype, self.minimize, self.size_limit, self.target)

    def minimizing(self, objective: str) -> "Problem":
        """Return the same network under another objective."""
        other = self.sliced({}, self.size_limit)
        other.minimize = objective
        return other

    def sliced(self, chunks: Mapping[int, int], size_limit: float = inf) -> "Problem":
        """Return the problem of one slice, in which each label of `chunks` has that extent."""
        one = Problem.__new__(Problem)
        vars(one).update(vars(self))  # `copy` would go through `__reduce__`, which is slow
        one.size_limit = size_limit
        one.extents = [chunks.get(label, extent) for label, extent in enumerate(self.extents)]
        dropped = dropped_by(chunks)
        one.leaves = [leaf & ~dropped for leaf in self.leaves]
        one.output = self.output & ~dropped
        if dropped.bit_count() < len(chunks):  # otherwise no remaining label has changed its extent
            one.size = _sizer({label: log2(extent or 1) for label, extent in enumerate(one.extents)})
        return one

    @property
    def element_cost(self) -> float:
        """The number of multiply-adds that take as long as writing one element and reading it back."""
        return self.target.memory_seconds(2 * itemsize(self.dtype)) * self.target.rate(self.dtype)

    def cost(self, a: int, b: int, result: int) -> float:
        """Return the cost of one pair. Costs add up, except under `size`, where the largest counts."""
        size = self.size
        made = size(result)
        if self.minimize == "size":
            return made
        if self.minimize == "flops":
            cost = size(a | b)
        else:
            cost = self.target.step_seconds(*self._matrix_sizes(a, b, result), self.dtype)
        if made <= self.size_limit:
            return cost
        return cost * min(made / self.size_limit, _WORST_PENALTY)

    def _matrix_sizes(self, a: int, b: int, result: int) -> tuple[float, float, float, float]:
        """Return a pair's sizes as a batched matrix product: batch, M, N and K."""
        size = self.size
        shared, batch = size(a & b), size(a & b & result)
        return batch, size(a) / shared, size(b) / shared, shared / batch

    def factors_of(self, a: int, b: int, result: int) -> int:
        """Return how many later pairs can be fused into this pair's step as elementwise factors."""
        _, m, n, k = self._matrix_sizes(a, b, result)
        return self.target.factors_of(kernel_for_shape(m, n, k, self.dtype))

    def fused_cost(self, scaled: int, factor: int, result: int) -> float:
        """Return the cost of fusing `factor` into the step that makes `scaled`, or inf if it cannot be."""
        if self.minimize != "time" or scaled != result or factor & ~result:
            return inf
        return self.target.memory_seconds(self.size(factor) * itemsize(self.dtype))

    def least_cost(self, operand: int) -> float:
        """Return an operand's share of a lower bound on the cost of any unfused pair that reads it."""
        if self.minimize != "time":
            return self.size(operand) / 2
        reading = self.target.memory_seconds(self.size(operand) * itemsize(self.dtype))
        return reading + self.target.launch_seconds / 2


def _sizer(log_extents: dict[int, float]) -> Callable[[int], float]:
    """Return a function from a mask to its number of elements. Searches spend most of their time in it."""
    classes: dict[float, int] = {}  # the mask of the labels that have each extent
    for label, log_extent in log_extents.items():
        classes[log_extent] = classes.get(log_extent, 0) | 1 << label
    if len(classes) == 1:  # as in a circuit of qubits, only the number of labels matters
        (log_extent,) = classes
        table = [2.0 ** min(count * log_extent, _LARGEST_LOG2) for count in range(len(log_extents) + 1)]
        return lambda mask: table[mask.bit_count()]

    @lru_cache(_CACHED_SIZES)
    def size(mask: int) -> float:
        # Take the shorter loop. Finding a label's bit is counted as twice the work of a class; not measured.
        if len(classes) < 2 * mask.bit_count():
            total = sum([(mask & members).bit_count() * log for log, members in classes.items()])
        else:
            total = sum([log_extents[label] for label in bits(mask)])
        return float(2.0 ** min(total, _LARGEST_LOG2))

    return size
