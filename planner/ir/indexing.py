"""The ops that address elements by position: `Iota`, `Gather`, `Scatter`, `Sort` and `CumulativeSum`.

Each has labels among its `lookups`, which its step does not loop over. `fold.py` has one more such op.

To the slicer, a gather is a product with a one-hot matrix: `y[t,c] = sum(table[v,c] * (v == ids[t]), v)`.
So a table that is too large is gathered from in slices of v, and a position outside a slice gives 0.
A scatter is the transpose of that product.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ..dtypes import accumulator, is_complex
from .expr import ExprBuilder
from .network import Axes, Derivative, Lookup, Network, Op, Operand, labels_of
from .ops import MapReduce

POSITION_DTYPE = "int64"
# A sorted entry packs a position and the number of its element into one int64.
ENTRY_BITS = 63
# Sorting takes two arrays of entries, and a count of each digit for each block of them.
SORTING_BYTES = 17  # for each entry
# A thread adds up this many sorted entries, and leaves its last sum to the next launch. Not measured.
ENTRIES_IN_RUN = 32
_FIXED_BYTES = 1024  # for the counts and the sums of a scatter that has too few entries for a whole block

Labelled = tuple[Operand, Axes]  # an operand, with its term


class Iota(MapReduce):
    """The numbers from its only operand, a scalar, upwards."""

    @classmethod
    def of(cls, start: Operand, size: int, name: str) -> "Iota":
        ops = ExprBuilder()
        value = ops.apply("add", POSITION_DTYPE, ops.index(0), ops.read(0, POSITION_DTYPE))
        return cls(
            (start,), ((),), (0,), (size,), (name,), POSITION_DTYPE, counters=(0,), expr=ops.expr(value)
        )


class Gather(MapReduce):
    """The elements of a table at computed positions.

    The operands are the table, and then an array of integers for each of its axes among the `lookups`.
    """

    @classmethod
    def of(cls, nest: Network, looked_up: Sequence[int]) -> "Gather":
        """Return the gather over a loop nest that has those operands. `looked_up` is in the table's order."""
        ops = ExprBuilder()
        positions = [  # from the start of the table's slice
            ops.apply("subtract", POSITION_DTYPE, ops.read(1 + i, POSITION_DTYPE), ops.index(i))
            for i in range(len(looked_up))
        ]
        expr = ops.expr(ops.gather(0, nest.dtype, positions))
        return nest.as_kind(cls, expr=expr, lookups=tuple(map(Lookup, looked_up)), counters=tuple(looked_up))

    @property
    def differentiable(self) -> Sequence[int]:
        return super().differentiable[:1]

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        return labels

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        nest = transposed(self, cotangent).replace(dtype=accumulator(dtype))
        return Derivative(nest.as_kind(Scatter), (len(self.operands), *range(1, len(self.operands))))

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        return linear_tangent(self, index, tangent)


class Scatter(Network):
    """The sums of a source's elements by their computed positions, which every run adds in the same order.

    The operands are the source, and then an array of integers for each of the result's axes among the
    `lookups`. The result of its `sorting` may follow. The dtype is never a half type or bool.
    """

    action = "scatter"

    @property
    def is_ordinary(self) -> bool:
        return False

    @property
    def differentiable(self) -> Sequence[int]:
        return super().differentiable[:1]

    @property
    def is_presorted(self) -> bool:
        return len(self.operands) > 1 + len(self.lookups)

    @property
    def entry_labels(self) -> tuple[int, ...]:
        """The labels of the positions. Those that the result keeps come first, as the sorted entries need."""
        labels = labels_of(tuple(x for term in self.terms[1:] for x in term))
        return tuple(sorted(labels, key=lambda x: x not in self.output))

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        return labels

    def sorting(self) -> "Sort":
        """Return the op that sorts its positions, for several scatters or iterations to share."""
        positions = slice(1, 1 + len(self.lookups))
        operands, terms = self.operands[positions], self.terms[positions]
        fields = {"output": self.entry_labels, "dtype": POSITION_DTYPE, "masked": False}
        return self.as_kind(Sort, operands=operands, terms=terms, **fields).renumbered()

    def presorted(self) -> "Scatter":
        """Return the scatter that also reads the result of `sorting`."""
        labels = self.entry_labels
        entries = Operand(self.shape_of(labels), POSITION_DTYPE)
        return self.replace(operands=(*self.operands, entries), terms=(*self.terms, labels))

    def operands_read(self, sliced: Sequence[int]) -> Sequence[int]:
        """Leave out the sorted entries unless a slice has them all. It then sorts its own."""
        has_all = set(sliced).isdisjoint([*self.entry_labels, *self.looked_up])
        return range(len(self.operands) if has_all else 1 + len(self.lookups))

    def work_bytes(self, extents: Sequence[int], operands: int) -> int:
        entries = prod(extents[x] for x in self.entry_labels)
        kept = labels_of(self.output)
        columns = prod(extents[x] for x in kept if x not in (*self.entry_labels, *self.looked_up))
        number = 16 if is_complex(self.dtype) else 8  # bytes of a sum in double precision
        sorting = SORTING_BYTES * entries if operands == 1 + len(self.lookups) else 0
        # The runs of all the launches together are a geometric series, and each launch has a short one.
        runs = entries // (ENTRIES_IN_RUN - 1) + entries.bit_length() if entries > ENTRIES_IN_RUN else 0
        on_gpu = sorting + runs * (8 + columns * number) + _FIXED_BYTES
        on_cpu = number * prod(extents[x] for x in kept) if self.dtype in ("float32", "complex64") else 0
        return max(on_gpu, on_cpu)

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        count = 1 + len(self.lookups)
        nest = transposed(self, cotangent)
        nest = nest.replace(operands=nest.operands[:count], terms=nest.terms[:count], dtype=dtype)
        return Derivative(Gather.of(nest, self.looked_up), (len(self.operands), *range(1, count)))

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        return linear_tangent(self, index, tangent)


class Sort(Network):
    """A scatter's entries in ascending order. The operands are its positions.

    An entry is `position << shift | element`. The position is a flat one over the `lookups`, or their whole
    size if it is out of range. The element is a flat index over the result's labels, and has `shift` bits.
    """

    action = "sort"

    @property
    def is_ordinary(self) -> bool:
        return False

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        return ()

    def work_bytes(self, extents: Sequence[int], operands: int) -> int:
        return SORTING_BYTES * prod(self.shape) + _FIXED_BYTES

    def fits(self, limit: int | None) -> bool:
        """Return whether it may run whole. A scatter that sorts for itself can be sliced instead."""
        size = self.work_bytes(self.extents, 0) + sum(x.bytes for x in (*self.operands, self.result))
        return limit is None or 4 * size <= limit  # kept values and a loop's values may each halve the limit


@dataclass(frozen=True, kw_only=True)
class CumulativeSum(Network):
    """The running sums of its operand along the only label of its `lookups`. The dtype is no half type."""

    backwards: bool = False  # whether they run from the last element

    @property
    def action(self) -> str:  # type: ignore[override]
        return "reverse cumsum" if self.backwards else "cumsum"

    @property
    def is_ordinary(self) -> bool:
        return False

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        op = transposed(self, cotangent).replace(dtype=accumulator(dtype), backwards=not self.backwards)
        return Derivative(op, (1,))

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        return linear_tangent(self, index, tangent)


def transposed(op: Op, cotangent: Operand) -> Op:
    """Return the loop nest in which an op's first operand and its result have traded places."""
    seed = seed_for(op, 0, cotangent)
    operands, terms = (seed, *op.operands[1:]), (op.output, *op.terms[1:])
    return op.replace(operands=operands, terms=terms, output=op.terms[0], wide=False, out_dtype="")


def seed_for(op: Network, index: int, cotangent: Operand) -> Operand:
    """Return a linear op's cotangent in the result's shape, conjugated if operand `index` is."""
    conjugate = is_complex(cotangent.dtype) and cotangent.conjugate != op.operands[index].conjugate
    return cotangent.broadcast_to(op.shape)._replace(conjugate=conjugate)


def linear_tangent(op: Network, index: int, tangent: Operand) -> Derivative:
    """Return the tangent of an op that is linear in operand `index`, and varies with no other."""
    count = len(op.operands)
    operands = [x.over(tangent) if i == index else x for i, x in enumerate(op.operands)]
    return Derivative(
        op.replace(operands=tuple(operands)), tuple(count if i == index else i for i in range(count))
    )
