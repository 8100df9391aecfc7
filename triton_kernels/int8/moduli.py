"""The launches of a float64 product by residues. `moduli_kernel.py` explains the method and its guard."""

from math import ceil, floor, log2, prod, sqrt
from typing import NamedTuple

from ...planner.rounding import ceil_div
from ..base.arguments import guard, narrow, wide
from ..base.product import PackedMatrices
from ..launch import KernelView, Pointer, RuntimeInt
from ..matmul.layout import COLUMNS, ROWS
from ..modes import ScalarTensor
from ..views import pointer
from .constants import CORRECTED, MODULI, NATIVE, PASSED
from .launches import CELL, FINISHED_ROWS, LONGEST_SUM, Flags, Gathered, Int8Launches

# A scaled row's 2-norm is at most this power of two, so that a sum is within half of the moduli's product.
# The margin is for the rounding of the norms, which are computed in float32.
NORM_BITS = (log2(prod(MODULI)) - 1) / 2 - 0.01
_GUARD_MARGIN = 1.1  # for the guard's own roundings, in bfloat16 and on tensor cores
_CELL_BYTES = len(MODULI) * CELL  # of one row of a cell. The guard's sums and the native ones lie there too
_FILLING_BLOCKS = 4  # for each multiprocessor, of those that measure the rows
_SCALED_ROWS = 256  # for one block


class Conversion(NamedTuple):
    """What one launch makes of an operand."""

    shifts: Pointer  # each row's scale, as a power of two
    low_bits: RuntimeInt  # 0 for the rounded elements, or else the further scale of what their rounding left
    first: RuntimeInt  # of the moduli
    end: RuntimeInt
    plane_pitch: RuntimeInt


class Scales(NamedTuple):
    """The powers of two by which the rows of both operands are scaled."""

    rows: Pointer
    columns: Pointer
    low_bits: RuntimeInt  # as in `Conversion`, for whichever operand has them


class ModuliLaunches(Int8Launches):
    """The guard runs first, so that a cell gets only the products that it needs."""

    def add_product(self) -> None:
        builder = self.builder
        self._splits = self.splits_for(self.plane_length)
        self._cells = [ceil_div(x, CELL) for x in self.heights]
        # An int32 for each value of a flag, which is set if any cell has had it, and then the cells' flags.
        words = ceil_div(NATIVE + 1 + self.batches * prod(self._cells), 2)
        zeroed = builder.scratch("int64", {}, words)
        self._any = [zeroed._replace(dtype="int32", offset=x) for x in range(NATIVE + 2)]
        *self._operands, self._written = self.add_tables(zeroed, words)
        self._planes = [self.planes_for(i, self.choice.held_moduli) for i in (ROWS, COLUMNS)]
        self._slot = builder.scratch("int8", {}, self.results_bytes(self._splits, _CELL_BYTES)).slot
        self._shifts = self._add_scales()
        # What a rounding leaves is at most a half, and so a row of it is within the norm at this scale.
        self._low_bits = floor(NORM_BITS - log2(sqrt(max(self.k, CELL)) / 2))

        self.add_guard()
        for low in (ROWS, COLUMNS):
            self._add_residues(low)
            self._add_rebuild(self._low_bits, adds=low == COLUMNS, needed=self._any[CORRECTED])
        self._add_residues(low=None)
        self._add_redo()
        self._add_rebuild(0, adds=True, needed=None)

    def _flags(self, *wanted: int) -> Flags:
        down, across = map(narrow, self._cells)
        return Flags(guard(self._any[-1]).flags, narrow(sum(1 << x for x in wanted)), down, across)

    def _results(self, dtype: str) -> KernelView:
        return self.results(self._slot, dtype, _CELL_BYTES)

    def _scales(self, low_bits: int = 0) -> Scales:
        return Scales(self._shifts[ROWS], self._shifts[COLUMNS], narrow(low_bits))

    def _add_scales(self) -> list[Pointer]:
        """Add the launches that measure each row in parts, and return where each operand's scales will be."""
        rows, steps = self.batches * sum(self.heights), ceil_div(self.k, CELL)
        filling = _FILLING_BLOCKS * self.gpu.multiprocessors * CELL // (self.batches * min(self.heights))
        share = min(ceil_div(steps, max(1, filling)), LONGEST_SUM // CELL)
        parts = ceil_div(steps, share)
        norms, shifts = (
            self.builder.scratch("float32", {}, parts * rows),
            self.builder.scratch("int32", {}, rows),
        )
        firsts = 0, self.batches * self.heights[ROWS]
        for source, height, first in zip(self._operands, self.heights, firsts):
            arguments = source, pointer(norms._replace(offset=first)), wide(rows), narrow(share)
            self.add_on(self.grid(height, parts * CELL, CELL, CELL), "moduli_kernel.measure", arguments)
        scaling = pointer(norms), pointer(shifts), wide(rows), narrow(parts), NORM_BITS, _SCALED_ROWS
        self.add("moduli_kernel.choose_scales", "int8_choose_scales", ceil_div(rows, _SCALED_ROWS), scaling)
        return [pointer(shifts._replace(offset=x)) for x in firsts]

    def _add_conversion(
        self, kernel: str, source: Gathered, planes: PackedMatrices, arguments: tuple[object, ...]
    ) -> None:
        grid = self.grid(planes.rows, self.plane_length, CELL // 2, CELL)
        self.add_on(
            grid,
            f"moduli_kernel.{kernel}",
            (source, planes.view(along_sum=False, transposed=False), *arguments),
        )

    def add_guard(self) -> None:
        """Add the launches that flag each cell. The second product serves only the flagged ones."""
        length, sums = self.plane_length, self._results("float32")
        halves = [x._replace(dtype="bfloat16", pitch=x.pitch // 2) for x in self._planes]
        # The rows have their weights first and the columns their magnitudes, so that each meets the other.
        for i, starts in enumerate([(0, length), (length, 0)]):
            arguments = self._shifts[i], *(wide(x, halves[i].width) for x in starts)
            self._add_conversion("split_guard", self._operands[i], halves[i], arguments)
        # The most that the corrections leave of an error, in the units of a scaled product.
        error = sqrt(self.k) * 2 ** (NORM_BITS - self._low_bits) + self.k / 4
        grid = self.grid(*self.heights, CELL, CELL, self._splits)

        def add_verdict(needed: ScalarTensor | None) -> None:
            least = wide(ceil(_GUARD_MARGIN * error))
            arguments = sums, self._scales(), narrow(self.heights[COLUMNS]), least, self._flags()
            self.add_on(grid, "moduli_kernel.judge", (*arguments, pointer(self._any[0]), guard(needed)))

        self.add_multiply(
            [x._replace(length=2 * length) for x in halves], (0, 0), sums, self._splits, range(1)
        )
        add_verdict(None)
        flagged = self._any[NATIVE]
        self.add_multiply(halves, (length, 0), sums, self._splits, range(1, 2), self._flags(NATIVE), flagged)
        add_verdict(flagged)

    def _add_residues(self, low: int | None) -> None:
        """Add the products for all the moduli, in rounds. In a correction, one side is its `low` part."""
        held, results = self.choice.held_moduli, self._results("uint8")
        needed = None if low is None else self._any[CORRECTED]
        flags = self._flags(PASSED, CORRECTED) if low is None else self._flags(CORRECTED)
        for moduli in (range(first, first + held) for first in range(0, len(MODULI), held)):
            for i, planes in enumerate(self._planes):
                counts = map(narrow, (self._low_bits if i == low else 0, moduli.start, moduli.stop))
                low_bits, first, end = counts
                conversion = Conversion(
                    self._shifts[i], low_bits, first, end, wide(self.plane_length, planes.width)
                )
                self._add_conversion("split_residues", self._operands[i], planes, (conversion, guard(needed)))
            self.add_multiply(self._planes, (0, 0), results, self._splits, moduli, flags, needed)

    def _add_redo(self) -> None:
        flags, needed = self._flags(NATIVE), guard(self._any[NATIVE])
        arguments = *self._operands, self._results("float64"), flags, needed, self.gpu.float64_dot
        grid = self.grid(*self.heights, CELL, CELL, self._splits)
        self.add_on(grid, "moduli_kernel.redo", arguments, copies=self._splits)

    def _add_rebuild(self, low_bits: int, adds: bool, needed: ScalarTensor | None) -> None:
        """Add the launch that turns residues into float64. It `adds` to what the corrections have stored."""
        sources = self._results("uint8"), self._results("float64")
        arguments = (
            *sources,
            self._written,
            self._scales(low_bits),
            narrow(int(adds)),
            self._flags(),
            guard(needed),
        )
        grid = self.grid(*self.heights, FINISHED_ROWS, CELL, self._splits)
        self.add_on(grid, "moduli_kernel.rebuild", arguments)
