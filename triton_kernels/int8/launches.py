"""What both kinds of int8 product share: tables of offsets, planes of bytes, and the products of those."""

from typing import Any, NamedTuple

from ...planner.dtypes import DTYPES, is_integral, itemsize
from ...planner.rounding import ceil_div, round_up
from ...planner.steps.contraction import ALIGNMENT
from ..base.arguments import MOST_MODES, KernelTypes, guard, narrow, numbers, ranked, untyped, wide
from ..base.copy import copy
from ..base.product import PackedMatrices, add_finish
from ..base.sum import add_sum
from ..builder import LaunchBuilder
from ..choice import Choice
from ..gpu import ALL_REGISTERS, Gpu
from ..launch import KernelView, Launch, Mode, Pointer, RuntimeInt, ViewAxis
from ..matmul.layout import COLUMNS, ROWS
from ..modes import SPLIT, ScalarTensor, parts_first
from ..product import MatrixProduct, Side
from ..reduce.family import SumOfProducts
from ..views import pointer

CELL = 64  # the side of a tile that is converted at once, and of the outputs that share a flag
FINISHED_ROWS = 16  # of a cell, that one block finishes: four outputs for each thread
WARPS = 8
# Terms in one int32 sum. Tensor cores saturate where 2**17 terms of 128 * 128 would overflow.
LONGEST_SUM = 1 << 16
_TABLE_BLOCK = 1024  # offsets for one block


class Gathered(NamedTuple):
    """A batch of matrices in any layout. An element lies at the sum of its row's and its column's offsets.

    An operand's columns are the terms of the sum. The batch is part of the rows' table.
    """

    pointer: Pointer
    kind: RuntimeInt  # as in `Untyped`, for integers
    rows: Pointer  # to the offsets, as int64
    columns: Pointer
    height: RuntimeInt  # rows in one matrix
    width: RuntimeInt
    flipped: RuntimeInt  # whether it is the faster along the rows
    signs: RuntimeInt  # these two as in `KernelView`
    crossed: RuntimeInt
    types: KernelTypes | int  # 0 for float64
    is_integral: bool


class Table(NamedTuple):
    """One flat index of two tensors, and the places for its offsets in each."""

    index: Any  # a `Ranked`
    first: Pointer
    second: Pointer
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


class Grid(NamedTuple):
    """The blocks of a launch, as `place` takes them. A slab is one split of one product of the batch."""

    tiles_m: RuntimeInt
    tiles_n: RuntimeInt
    batches: RuntimeInt
    splits: RuntimeInt
    m: int
    n: int


class Terms(NamedTuple):
    """The sums of a launch of products. Each plane is a product of its own, of the next terms of each row."""

    steps: RuntimeInt
    share: RuntimeInt  # of those, for each split
    plane_pitch: RuntimeInt  # scalars from one plane to the next
    first_plane: RuntimeInt  # its number among the results
    k: int
    stops_prefetch: bool  # see `Gpu.prefetches_bytes`


class Flags(NamedTuple):
    """A flag for each cell of the output. A block of products runs if one of its cells has a wanted flag."""

    pointer: Pointer
    wanted: RuntimeInt  # a bit for each value of a flag, or 0 where there are no flags
    down: RuntimeInt  # cells along each side of a product
    across: RuntimeInt
    cell: int = CELL


class Int8Launches:
    """A builder of one choice's buffers and launches. `i` is ROWS or COLUMNS throughout."""

    def __init__(self, builder: LaunchBuilder, product: MatrixProduct, choice: Choice, gpu: Gpu) -> None:
        self.builder, self.product, self.choice, self.gpu = builder, product, choice, gpu
        self.batches, m, n, self.k = product.sizes(builder)
        self.heights, self.plane_length = (m, n), round_up(self.k, ALIGNMENT)
        self.sides = [self._plain(x) for x in (product.rows, product.columns)]
        output, largest = product.output, max((x.tensor for x in self.sides), key=builder.bytes_of)
        self.batch = output.fastest_first(product.batch)
        self.free = [parts_first(x.tensor.fastest_first(x.free)) for x in self.sides]
        self.free[COLUMNS] = parts_first(output.fastest_first(product.columns.free))
        self.terms = parts_first(largest.fastest_first(product.summed))
        is_stored_as_it_is = is_integral(output.dtype) or output.dtype == product.compute
        self.staged_modes = [*self.free[COLUMNS], *self.free[ROWS], *self.batch]
        self.target = output
        if product.factors or not is_stored_as_it_is:
            self.target = builder.dense(product.compute, self.staged_modes)

    def add_all(self) -> None:
        self.add_product()
        if self.target is not self.product.output:
            self.builder.extents[SPLIT] = 1
            add_finish(self.builder, self.product, self.target, self.staged_modes)

    def add_product(self) -> None:
        raise NotImplementedError

    def _plain(self, side: Side) -> Side:
        """Return a side that has no factors, and a dtype that the kernels read. It may be a copy."""
        compute, tensors = self.product.compute, [side.tensor, *side.factors]
        if not side.factors and (is_integral(compute) or side.tensor.dtype == compute):
            return side
        modes = side.tensor.fastest_first(dict.fromkeys(mode for x in tensors for mode in x.strides))
        dense = self.builder.dense(compute, modes)
        if side.factors:
            add_sum(self.builder, SumOfProducts(tensors, dense, modes, [], compute))
        else:
            copy(self.builder, side.tensor, dense, modes)
        return side._replace(tensor=dense, factors=())

    def add_tables(self, zeroed: ScalarTensor, words: int) -> list[Gathered]:
        """Return both operands and the target, after a launch that fills their tables and zeroes words."""
        builder, (a, b), target = self.builder, (x.addressed for x in self.sides), self.target
        unbatched = target._replace(strides={x: target.stride(x) for x in self.free[COLUMNS]})
        indices = [
            ([*self.free[ROWS], *self.batch], [a, target]),
            ([*self.free[COLUMNS], *self.batch], [b, unbatched]),
            (self.terms, [a, b]),
        ]
        rows, columns, terms = tables = tuple(
            Table(
                ranked(builder.order(modes), tensors, MOST_MODES),
                pointer(builder.scratch("int64", {}, builder.size(modes))),
                pointer(builder.scratch("int64", {}, builder.size(modes))),
            )
            for modes, tensors in indices
        )
        longest = max(words, *(builder.size(modes) for modes, _ in indices))
        arguments = tables, pointer(zeroed), wide(words), _TABLE_BLOCK
        self.add("kernel.tabulate", "int8_offsets", ceil_div(longest, _TABLE_BLOCK), arguments)
        return [
            self._operand(ROWS, rows.first, terms.first),
            self._operand(COLUMNS, columns.first, terms.second),
            self._gathered(Side(target, ()), rows.second, columns.second, self.heights, is_written=True),
        ]

    def _operand(self, i: int, rows: Pointer, terms: Pointer) -> Gathered:
        side = self.sides[i]
        modes = [x for x in (*self.free[i], *self.terms) if x >= 0 and self.builder.extents[x] > 1]
        is_flipped = any(x in self.free[i] for x in side.tensor.fastest_first(modes)[:1])
        found = self._gathered(side, rows, terms, (self.heights[i], self.k), is_written=False)
        return found._replace(flipped=narrow(int(is_flipped)))

    def _gathered(
        self, side: Side, rows: Pointer, columns: Pointer, sizes: tuple[int, int], is_written: bool
    ) -> Gathered:
        is_exact = is_integral(self.product.compute)
        address, kind = (
            untyped(side.tensor, "int64", is_written) if is_exact else (pointer(side.tensor), narrow(1))
        )
        height, width, flipped, signs, crossed = map(narrow, (*sizes, 0, side.signs, int(side.crossed)))
        types = numbers("int64") if is_exact else 0
        return Gathered(address, kind, rows, columns, height, width, flipped, signs, crossed, types, is_exact)

    def planes_for(self, i: int, planes: int) -> PackedMatrices:
        """Add a buffer in which each row of an operand has some planes of int8, one after another."""
        pitch = planes * self.plane_length
        slot = self.builder.scratch("int8", {}, self.batches * self.heights[i] * pitch).slot
        return PackedMatrices(slot, "int8", self.heights[i], self.plane_length, pitch)

    def results(self, slot: int, dtype: str, cell_bytes: int) -> KernelView:
        """Return a view by slab, row and column of a buffer in which each row of a cell has so many bytes.

        Those hold one plane of 64 numbers after another. So a cell's memory is its own, whatever its dtype.
        """
        cell, across = cell_bytes // itemsize(dtype), ceil_div(self.heights[COLUMNS], CELL)
        return self.matrices(
            slot, dtype, self.heights[ROWS] * across * cell, across * cell, cell, across * CELL
        )

    def matrices(self, slot: int, dtype: str, slab: int, row: int, cell: int, columns: int) -> KernelView:
        """Return a view by slab, row and column, given the pitch of a slab, a row and a cell."""
        width = ALIGNMENT // itemsize(dtype)
        axes = (
            ViewAxis((Mode(wide(slab, width)),), 0, masked=False),
            ViewAxis((Mode(wide(row, width)),), narrow(self.heights[ROWS]), masked=True),
            ViewAxis((Mode(1, CELL), Mode(wide(cell, width))), narrow(columns, width), masked=True),
        )
        return KernelView(Pointer(slot, 0, "*" + DTYPES[dtype].triton, ALIGNMENT), axes)

    def results_bytes(self, splits: int, cell_bytes: int) -> int:
        return splits * self.batches * self.heights[ROWS] * ceil_div(self.heights[COLUMNS], CELL) * cell_bytes

    def splits_for(self, terms: int) -> int:
        return max(self.choice.splits, ceil_div(terms, LONGEST_SUM))

    def grid(self, rows: int, columns: int, m: int, n: int, splits: int = 1) -> Grid:
        counts = ceil_div(rows, m), ceil_div(columns, n), self.batches, splits
        return Grid(narrow(counts[0]), narrow(counts[1]), narrow(counts[2]), narrow(counts[3]), m, n)

    def add_on(self, grid: Grid, kernel: str, arguments: tuple[Any, ...], copies: int = 1) -> None:
        """Add a launch with `copies` blocks for each tile of each product. The grid is its last argument."""
        blocks = copies * self.batches * grid.tiles_m.value * grid.tiles_n.value
        self.add(kernel, f"int8_{kernel.rpartition('.')[2]}", blocks, (*arguments, grid))

    def add(self, kernel: str, name: str, blocks: int, arguments: tuple[Any, ...]) -> None:
        self.builder.add(
            Launch(f"int8.{kernel}", name, (blocks, 1), arguments, WARPS, 1, self.gpu.shared_bytes)
        )

    def add_multiply(
        self,
        operands: list[PackedMatrices],
        starts: tuple[int, int],
        target: KernelView,
        splits: int,
        planes: range,
        flags: Flags | None = None,
        needed: ScalarTensor | None = None,
    ) -> None:
        """Add a launch of products, one for each of the results' `planes`. It runs only if it is `needed`.

        Each row's terms begin at its operand's start. A target of uint8 gets each sum's residue.
        """
        dtype, tile = operands[ROWS].dtype, self.choice.tile
        depth = tile.k // itemsize(dtype)
        a, b = (x.view(along_sum=True, transposed=i == COLUMNS) for i, x in enumerate(operands))
        a, b = (
            x._replace(pointer=Pointer(x.pointer.slot, start * itemsize(dtype), x.pointer.type, ALIGNMENT))
            for x, start in zip((a, b), starts)
        )
        steps = ceil_div(operands[ROWS].length, depth)
        share, pitch = narrow(ceil_div(steps, splits)), narrow(self.plane_length, ALIGNMENT)
        stops_prefetch = dtype == "int8" and self.gpu.prefetches_bytes
        terms = Terms(narrow(steps), share, pitch, narrow(planes.start), depth, stops_prefetch)
        grid = self.grid(*self.heights, tile.m, tile.n, splits)
        flags = flags or Flags(guard(None).flags, narrow(0), narrow(0), narrow(0))
        blocks = len(planes) * splits * self.batches * grid.tiles_m.value * grid.tiles_n.value
        result = {"*u8": "residues", "*i32": "sums", "*fp32": "guard"}[target.pointer.type]
        name, arguments = (
            f"int8_{result}_{tile.m}x{tile.n}x{depth}",
            (a, b, target, terms, flags, guard(needed), grid),
        )
        resources = tile.warps, tile.stages, self.gpu.shared_bytes, ALL_REGISTERS
        self.builder.add(Launch("int8.kernel.multiply", name, (blocks, 1), arguments, *resources))
