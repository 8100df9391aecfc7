"""The launches of an integer product, as products of its operands' bytes."""

from typing import NamedTuple

from ...planner.dtypes import DTYPES, itemsize
from ...planner.steps.contraction import ALIGNMENT
from ...planner.steps.int8_planes import digit_pairs, digits_of
from ..base.arguments import narrow, wide
from ..base.product import PackedMatrices, Packing
from ..launch import KernelView, Pointer, RuntimeInt
from ..matmul.layout import COLUMNS, ROWS
from ..modes import Run, runs
from ..views import pointer
from .launches import CELL, FINISHED_ROWS, Int8Launches

_SUM_BYTES = itemsize("int32")


class Digits(NamedTuple):
    """How an operand's bytes become planes of int8."""

    planes: RuntimeInt
    bias: RuntimeInt  # 128 in each byte that is unsigned, which is taken off every element
    first: RuntimeInt  # scalars from a row's start to its lowest digit's plane
    pitch: RuntimeInt  # and from each digit's to the next's, which may be negative
    sums: Pointer  # of each row's elements
    has_sums: RuntimeInt  # whether those are wanted, to make up for the other operand's bias


class Totals(NamedTuple):
    """How the planes' products become the result. With p and q for the biases of a and b,

    sum(a * b) = sum((a - p) * (b - q)) + q * sum(a) + p * sum(b) - K * p * q
    """

    planes: RuntimeInt
    row_sums: Pointer
    column_sums: Pointer
    row_weight: RuntimeInt  # q
    column_weight: RuntimeInt  # p
    constant: RuntimeInt


def _wrapped(number: int) -> RuntimeInt:
    return wide((number + 2**63) % 2**64 - 2**63)


class DigitLaunches(Int8Launches):
    """Each byte of the result is one product. The rows' planes ascend, and the columns' descend, to meet."""

    def add_product(self) -> None:
        builder, compute = self.builder, self.product.compute
        counts = [digits_of(x.tensor.dtype, compute) for x in self.sides]
        biases = [self._bias(i, counts[i]) for i in (ROWS, COLUMNS)]
        pairs = digit_pairs(counts[ROWS], counts[COLUMNS], compute)
        splits = self.splits_for(max(map(len, pairs)) * self.plane_length)
        is_plain = len(pairs) == 1 and not any(biases)
        in_place = [self._in_place(i) if is_plain else None for i in (ROWS, COLUMNS)]
        direct = self._direct() if is_plain and splits == 1 else None
        if direct and all(in_place):
            return self.add_multiply([*filter(None, in_place)], (0, 0), direct, 1, range(1))

        rows = self.batches * self.heights[ROWS]
        words = self.batches * sum(self.heights)
        zeroed = builder.scratch("int64", {}, words)
        sums = pointer(zeroed), pointer(zeroed._replace(offset=rows))
        *operands, target = self.add_tables(zeroed, words)
        planes = [found or self.planes_for(i, counts[i]) for i, found in enumerate(in_place)]
        for i in (x for x in (ROWS, COLUMNS) if not in_place[x]):
            first, pitch = (
                (0, self.plane_length)
                if i == ROWS
                else ((counts[i] - 1) * self.plane_length, -self.plane_length)
            )
            digits = Digits(
                narrow(counts[i]),
                _wrapped(biases[i]),
                wide(first, ALIGNMENT),
                wide(pitch, ALIGNMENT),
                sums[i],
                narrow(int(biases[1 - i] != 0)),
            )
            grid = self.grid(self.heights[i], self.plane_length, CELL, CELL)
            self.add_on(
                grid,
                "digits_kernel.split_digits",
                (operands[i], planes[i].view(along_sum=False, transposed=False), digits),
            )
        if direct:
            return self.add_multiply(planes, (0, 0), direct, 1, range(1))

        cell_bytes = len(pairs) * CELL * _SUM_BYTES
        slot = builder.scratch("int8", {}, self.results_bytes(splits, cell_bytes)).slot
        results = self.results(slot, "int32", cell_bytes)
        for place, own in enumerate(pairs):
            starts = (
                own.start * self.plane_length,
                (counts[COLUMNS] - 1 - place + own.start) * self.plane_length,
            )
            met = [x._replace(length=len(own) * self.plane_length) for x in planes]
            self.add_multiply(met, starts, results, splits, range(place, place + 1))
        weights = map(_wrapped, (biases[COLUMNS], biases[ROWS], -self.k * biases[ROWS] * biases[COLUMNS]))
        totals = Totals(narrow(len(pairs)), *sums, *weights)
        grid = self.grid(*self.heights, FINISHED_ROWS, CELL, splits)
        self.add_on(grid, "digits_kernel.add_digits", (results, target, totals))

    def _bias(self, i: int, count: int) -> int:
        """Return what makes each of an operand's bytes fit int8. The top one may wrap if the result does."""
        is_unsigned = DTYPES[self.sides[i].tensor.dtype].kind == "u" and count < itemsize(
            self.product.compute
        )
        return sum(128 << 8 * place for place in range(count if is_unsigned else count - 1))

    def _in_place(self, i: int) -> PackedMatrices | None:
        return Packing(self.sides[i], "int8", self.terms, self.free[i], self.batch).in_place(self.builder)

    def _direct(self) -> KernelView | None:
        """Return the target as the products can store to it, if it is int32 in aligned rows."""
        target, width = self.target, ALIGNMENT // _SUM_BYTES
        axes = [runs(target, self.builder.order(x)) for x in (self.batch, *self.free)]
        if any(len(x) > 1 for x in axes) or axes[-1] != [Run(self.heights[COLUMNS], 1)]:
            return None
        slab, row, columns = axes[0][0].stride, axes[1][0].stride, self.heights[COLUMNS]
        is_aligned = target.alignment == ALIGNMENT and not any(x % width for x in (slab, row, columns))
        is_int32 = itemsize(target.dtype) == itemsize(self.product.compute) == _SUM_BYTES
        return (
            self.matrices(target.slot, "int32", slab, row, CELL, columns) if is_aligned and is_int32 else None
        )
