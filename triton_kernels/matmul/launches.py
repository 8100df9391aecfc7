"""A matmul's launches: scanning and packing its operands, the product itself, and finishing its output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...planner.dtypes import accumulator, itemsize
from ...planner.rounding import ceil_div, power_of_two, round_up
from ...planner.steps.contraction import ALIGNMENT, dense_strides
from ..builder import LaunchBuilder
from ..choice import Choice
from ..gpu import WARP, Gpu
from ..launch import (
    NEGATE_ODD_COLUMNS,
    NEGATE_ODD_ROWS,
    KernelView,
    Launch,
    Pointer,
    RuntimeInt,
    Type,
    sign_bit,
    variable,
)
from ..modes import NO_STRIDE, PAIR, PAIR_OUT, SPLIT, Digit, Order, ScalarTensor, modes_of, runs, size_of
from ..product import MatrixProduct, Side
from ..reduce.family import combine, zero_padding
from ..transpose.family import CONJUGATE, PairRewrite, Row, transpose
from ..views import broadcast_along, pointer, scalar_type, view
from .costs import register_limit, within_registers
from .layout import (
    COLUMNS,
    ROWS,
    Free,
    ProductOrders,
    access,
    orders_for,
    packs_along_free,
    rows_pass_through_registers,
    skew_for,
)


class MatmulTiling(NamedTuple):
    """The division of a product into blocks.

    300 x 100 outputs of 200 terms, in tiles of 128 x 64 x 32, have `tiles_m` 3, `tiles_n` 2 and `steps` 7.
    With 2 splits, one of a tile's two blocks takes the even steps, and the other the odd ones.
    """

    m: int  # the tile's sides
    n: int
    k: int
    tiles_m: RuntimeInt  # tiles along each side of the output
    tiles_n: RuntimeInt
    steps: RuntimeInt | int  # of `k` terms each, in the whole sum
    batches: RuntimeInt | None  # only where the kernel needs it: for a split sum, and for the TMA
    splits: RuntimeInt | int  # as in `Choice`
    index_type: Type  # int32, or int64 for a large tensor
    is_one_step: bool = False  # whether the sum needs no loop, and so no accumulator
    waits: bool = False  # whether each step's product is finished before the next step begins
    skew: int = 1  # a tile takes every `skew`th row: see `skewed_tile` in the kernel


NO_PAIR = -1  # in `TileOutput.pair_axes`, for a real factor and for the target


class TileOutput(NamedTuple):
    """The epilogue of a tile: where it goes, and what is done to it on the way.

    A 128 x 32 tile whose rows were loaded as 16 of a by 8 of b, for a target that is fastest along b, has
    the `shape` (1, 8, 16, 32) and the `permutation` (0, 2, 1, 3).
    """

    views: tuple[Any, ...]  # the target, then what multiplies it
    pair_axes: tuple[int, ...]  # for each view, the tile's axis that has a complex number's parts
    shape: tuple[int, ...] | int = 0  # the tile as digits, the slowest first
    permutation: tuple[int, ...] | int = 0  # of those, into the target's order
    mixed: bool = False  # whether these two apply
    scattered: bool = False  # whether its one view is the generic kernels' `Scattered`


class SplitOperand(NamedTuple):
    """An operand that has been packed as two planes of float16."""

    halves: KernelView  # of the high plane
    pitch: RuntimeInt | int  # scalars from the high plane to the low
    rows: KernelView  # of the first fact that `scan_rows` found for each row
    rows_pitch: RuntimeInt  # scalars from one fact to the next
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


class PackedOperand(NamedTuple):
    """An operand as rows that are padded with zeros to whole 16-byte loads.

    Summed modes of extents 5 and 7 in float16 become one mode of extent 40, which `row` holds.
    """

    tensor: ScalarTensor  # in scratch
    row: Order  # to address it by, in place of the modes that were packed into a row
    plane_pitch: int  # scalars from the high plane to the low, where there are two


def packed_pitch(length: int, dtype: str) -> int:
    """Return the scalars from one packed row to the next."""
    return round_up(length, ALIGNMENT // itemsize(dtype))


def pack(
    builder: LaunchBuilder,
    side: Side,
    row: Order,
    outer: Order,
    dtype: str,
    gpu: Gpu,
    peaks: ScalarTensor | None = None,
) -> PackedOperand:
    """Copy an operand into scratch, with one row of the digits `row` for each index of `outer`.

    With `peaks`, from `scan_rows`, the result is two planes of float16.
    """
    length, rows = size_of(row), size_of(outer)
    planes = 2 if peaks else 1
    pitch = packed_pitch(length, dtype)
    row_numbers = dense_strides(builder.extents, modes_of(outer))
    outer_strides = {mode: stride * pitch for mode, stride in row_numbers.items()}
    strides = dense_strides(builder.extents, modes_of(row)) | outer_strides
    packed = builder.scratch(dtype, strides, planes * rows * pitch)

    padded = transpose(
        builder,
        side.tensor,
        packed,
        side.stored_modes(strides),
        _rewrites(side),
        rewrite_pitch=strides[PAIR_OUT] if side.crossed else 0,
        planes=(peaks, rows * pitch) if peaks else None,
        name="pack",
        row=Row(modes_of(row), pitch),
    )
    if pitch > length and not padded:
        zero_padding(builder, packed, planes * rows, length, pitch, gpu)
    padded_row = builder.new_mode(pitch)
    flat = packed._replace(strides={padded_row: 1} | outer_strides)
    return PackedOperand(flat, builder.order([padded_row]), rows * pitch)


def _rewrites(side: Side) -> list[PairRewrite]:
    """Return the rewrites that store the numbers which a side's view would compute as it loads."""
    if side.crossed:
        return [_block_row(side.signs, 0), _block_row(side.signs, 1)]
    return [CONJUGATE] if side.signs else []


def _block_row(signs: int, row: int) -> PairRewrite:
    """Return the rewrite that makes one row of a 2 x 2 block from a + bi: (a, -b), or (b, a)."""
    return PairRewrite(
        exchange=row == 1,
        negate_first=bool(signs & sign_bit(row, 0)),
        negate_second=bool(signs & sign_bit(row, 1)),
    )


ROW_STATS = 4  # int32s that the scan stores for each row; `planes_kernel.scan_rows` lists them

# The tile. None of this is measured.
_SCAN_WARPS = 8
_SCAN_AREA = 16 * WARP * _SCAN_WARPS  # scalars: 16 for each thread
_FEWEST_ROWS = 16  # where they are contiguous, these fill two 32-byte sectors
_FEWEST_LONG_ROWS = 4  # where each is contiguous and long, fewer rows make more blocks
_LONG_ROW = 1024


class Scan(NamedTuple):
    """The tile of the kernel that scans each row before split-FP16.

    Contiguous rows of 4096 terms are scanned 4 at a time, in 4 steps of 1024 terms.
    """

    rows: int  # in a block
    terms: int  # of each row, in one step
    terms_axis: int  # 1 where the terms are the faster in memory
    steps: RuntimeInt
    index_type: Type


def scan_rows(builder: LaunchBuilder, side: Side, batch: Order, summed: Order) -> ScalarTensor:
    """Add the scan before split-FP16, which finds each row's scale and what the guard needs to know of it."""
    source = side.tensor
    # Both rows of a crossed block hold the same magnitudes, so one scan serves the two.
    rows = builder.order(source.fastest_first(side.stored_modes([*side.free, *modes_of(batch)])))
    terms = builder.order(source.fastest_first(modes_of(summed)))
    # The facts lie one array after another, so that a later one is aligned to its elements and no more.
    row_stats = builder.dense("int32", modes_of(rows), copies=ROW_STATS)._replace(alignment=itemsize("int32"))

    by_speed = source.fastest_first(modes_of([*rows, *terms]))
    fastest = next(mode for mode in by_speed if mode not in (PAIR, PAIR_OUT))
    along_terms = fastest in modes_of(terms)
    if not along_terms and terms[0].mode == PAIR:
        # As the terms' first digit, PAIR would lead a warp along them. It gets a third axis instead.
        orders, unmasked, area = [rows, terms[1:], terms[:1]], [2], _SCAN_AREA // 2
    else:
        orders, unmasked, area = [rows, terms], [], _SCAN_AREA
    length = size_of(orders[1])
    fewest_rows = _FEWEST_LONG_ROWS if along_terms and length >= _LONG_ROW else _FEWEST_ROWS
    width = min(area // fewest_rows, max(WARP, power_of_two(length)))
    height = area // width

    steps = variable(ceil_div(length, width))
    scan = Scan(height, width, int(along_terms), steps, builder.index_type([source], [rows, terms]))
    arguments = (view(source, orders, unmasked), view(row_stats, [rows]), variable(size_of(rows)), scan)
    grid = ceil_div(size_of(rows), height), 1
    name = f"scan_rows_{height}x{width}"
    builder.add(Launch("matmul.planes_kernel.scan_rows", name, grid, arguments, _SCAN_WARPS))
    return row_stats


_REDO_DEPTH = 32  # its operands may be loaded element by element, and a deeper tile's addresses spill
_BATCH_AXIS = 0  # of each view
_TILE_AXES = (1, 2)  # which follow it


def lower(builder: LaunchBuilder, product: MatrixProduct, choice: Choice, gpu: Gpu) -> None:
    MatmulLaunches(builder, product.swapped() if choice.swap else product, choice, gpu).add_all()


class MatmulLaunches:
    """A builder of one choice's views and launches. `i` is ROWS or COLUMNS throughout."""

    def __init__(
        self,
        builder: LaunchBuilder,
        product: MatrixProduct,
        choice: Choice,
        gpu: Gpu,
        orders: ProductOrders | None = None,
    ) -> None:
        """Start a product. A kernel that has several gives the `orders` that they share."""
        self.builder, self.product, self.choice, self.gpu = builder, product, choice, gpu
        self.orders = orders or orders_for(builder, product, choice)
        self.sides = product.rows, product.columns
        self.free = self.orders.m.loaded, self.orders.n.loaded
        self.k = size_of(self.orders.k)
        self.skew = 1 if orders else skew_for(product, choice, self.orders)
        rows, columns = map(size_of, self.free)
        self.tiles_m = round_up(ceil_div(rows, choice.tile.m), self.skew)
        self.tiles_n = ceil_div(columns, choice.tile.n)
        self.blocks = size_of(self.orders.batch) * self.tiles_m * self.tiles_n * choice.splits
        self.viewed: list[ScalarTensor] = []  # so far; the farthest offset among them decides the index type

    def add_all(self) -> None:
        builder, output, choice = self.builder, self.product.output, self.choice
        modes = output.fastest_first(output.strides)
        builder.extents[SPLIT] = choice.splits
        if choice.splits > 1:
            partial = builder.dense(accumulator(self.product.compute), [*modes, SPLIT])
            self.add_product(partial)
            combine(builder, partial, output, self.gpu)
        elif choice.transposes_output:
            staged = builder.dense(output.dtype, self.staged_modes())
            self.add_product(staged)
            transpose(builder, staged, output, modes, name="relay")
        else:
            self.add_product(output)

    def staged_modes(self) -> list[int]:
        """Return the modes of an output that is to be transposed afterwards, fastest first.

        The columns come first, unless the rows have a complex number's parts. The batch comes last.
        """
        m, n, batch = self.orders.m.stored, self.orders.n.stored, self.orders.batch
        if PAIR_OUT in self.product.rows.free:
            return modes_of([*m, *n, *batch])
        return modes_of([*n, *m, *batch])

    def add_product(self, target: ScalarTensor) -> None:
        if self.choice.kernel == "planes":
            self.add_planes(target)
        else:
            self.add_matmul("matmul", [self.operand(ROWS), self.operand(COLUMNS)], target, flags=None)

    def add_planes(self, target: ScalarTensor) -> None:
        flags = pointer(self.builder.scratch("int32", {}, self.blocks))
        a, b = self.planes(ROWS), self.planes(COLUMNS)
        arguments = (a, b, self.output(target), self.tiling(copies=2), flags, variable(self.k))
        self.add("matmul.planes_kernel.planes", "planes", arguments)
        # Tiles that the guard flags are recomputed, from the operands themselves.
        shallow = self.choice.tile._replace(k=min(self.choice.tile.k, _REDO_DEPTH))
        tile = within_registers(shallow, self.product.compute, self.choice.method, self.gpu)
        redo = MatmulLaunches(self.builder, self.product, self.choice._replace(tile=tile), self.gpu)
        redo.add_matmul("redo", [redo.direct(ROWS), redo.direct(COLUMNS)], target, flags)

    def add_matmul(
        self, name: str, operands: Sequence[KernelView], target: ScalarTensor, flags: Pointer | None
    ) -> None:
        a = (operands[ROWS], *self.factors(ROWS))
        b = (operands[COLUMNS], *self.factors(COLUMNS))
        method, output = self.choice.method, self.output(target)
        # 3xTF32's repair stores patches of a tile, which are too small to be reordered.
        unmixed = self.output(target, reordered=False) if output.mixed and method == "split3" else None
        on_hopper = self.gpu.capability == 90  # for why it waits, see `jit.source.leaves_registers_in_flight`
        waits = on_hopper and rows_pass_through_registers(self.product, self.choice, self.orders)
        tiling = self.tiling()._replace(waits=waits, skew=self.skew)
        arguments = (a, b, output, unmixed, tiling, flags, method, scalar_type(self.product.compute))
        self.add("matmul.kernel.matmul", name, arguments)

    def add(self, kernel: str, name: str, arguments: tuple[Any, ...], blocks: int = 0) -> None:
        """Add a launch.

        By default it has a block for each tile of each product, and for each split of its sum.
        """
        tile = self.choice.tile
        name = f"{name}_{self.product.compute}_{tile.m}x{tile.n}x{tile.k}"
        registers = register_limit(self.product.compute, self.choice.method, self.gpu)
        resources = tile.warps, tile.stages, self.gpu.shared_bytes, registers
        self.builder.add(Launch(kernel, name, (blocks or self.blocks, 1), arguments, *resources))

    def tiling(self, copies: int = 1) -> MatmulTiling:
        """Return the tiling, once the launch's views are made. `copies` is 2 where a second plane follows."""
        tile, splits, orders = self.choice.tile, self.choice.splits, self.orders
        steps = ceil_div(self.k, tile.k)
        return MatmulTiling(
            tile.m,
            tile.n,
            tile.k,
            tiles_m=variable(self.tiles_m),
            tiles_n=variable(self.tiles_n),
            steps=variable(steps) if steps > 1 else 1,
            batches=variable(size_of(orders.batch)) if splits > 1 else None,
            splits=variable(splits) if splits > 1 else 1,
            index_type=self.builder.index_type(self.viewed, [orders.batch, orders.k, *self.free], copies),
            is_one_step=steps == 1,
        )

    def tiled(
        self,
        tensor: ScalarTensor,
        batch: Order,
        orders: Sequence[Order],
        unmasked: Sequence[int] = (),
        clamped: Sequence[int] = (),
    ) -> KernelView:
        """Return a view by the batch and a tile's two orders.

        Triton puts a warp along the axis that it can prove contiguous, or else along the last. Where it
        can prove nothing and the first is the faster one, the tile moves transposed.
        """
        self.viewed.append(tensor)
        found = access(tensor, batch, orders, sides=(1, 1))  # its run does not matter here
        narrow = found.vector_bytes == itemsize(tensor.dtype)
        if narrow and found.fast is not None:  # clamping single elements would hide that they are contiguous
            clamped = [axis for axis in clamped if axis != _BATCH_AXIS + 1 + found.fast]
        first, second = (runs(tensor, order) for order in orders)
        first_is_faster = (abs(first[0].stride) or NO_STRIDE) < (abs(second[0].stride) or NO_STRIDE)
        unproven = found.fast is None or (narrow and len(first) > 1)
        made = view(tensor, [batch, *orders], [_BATCH_AXIS, *unmasked], clamped)
        return made._replace(flipped=first_is_faster and unproven)

    def matrix(self, tensor: ScalarTensor, i: int, free: Order, k: Order) -> KernelView:
        """Return the view of an operand's tiles: M x K for the rows' side, K x N for the columns'.

        Rows and columns past the end give outputs that are never stored, so they are clamped: masks would
        hold registers through the whole sum. Terms past the end must be 0.
        """
        if i == ROWS:
            orders, free_axis, k_axis = [free, k], 1, 2
        else:
            orders, free_axis, k_axis = [k, free], 2, 1
        whole_steps = size_of(k) % self.choice.tile.k == 0
        unmasked = [k_axis] if whole_steps else []
        return self.tiled(tensor, self.orders.batch, orders, unmasked, clamped=[free_axis])

    def factors(self, i: int) -> list[KernelView]:
        """Return the views of what multiplies an operand. Their terms stay masked, since inf * 0 is NaN."""
        views = [self.matrix(factor, i, self.free[i], self.orders.k) for factor in self.sides[i].factors]
        return [broadcast_along(full, [_TILE_AXES[i]]) for full in views]

    def operand(self, i: int) -> KernelView:
        return self.packed(i) if self.choice.pack[i] else self.direct(i)

    def direct(self, i: int) -> KernelView:
        """Return the view of an operand where it lies."""
        side = self.sides[i]
        plain = self.matrix(side.addressed, i, self.free[i], self.orders.k)
        if side.crossed:  # picking a part moves the address by one scalar, so it promises no alignment
            plain = plain._replace(pointer=pointer(side.tensor))
        return side.with_signs(plain, summed_first=i == COLUMNS)

    def packed(self, i: int) -> KernelView:
        """Add the launches that pack an operand, and return the view of the copy."""
        free, k, dtype = self.free[i], self.orders.k, self.product.compute
        batch = [x for x in self.orders.batch if self.sides[i].tensor.stride(x.mode)]
        if packs_along_free(i, self.choice.method):
            packed = pack(self.builder, self.sides[i], free, [*k, *batch], dtype, self.gpu)
            return self.matrix(packed.tensor, i, packed.row, k)
        packed = pack(self.builder, self.sides[i], k, [*free, *batch], dtype, self.gpu)
        return self.matrix(packed.tensor, i, free, packed.row)

    def planes(self, i: int) -> SplitOperand:
        """Add the launches that scan an operand and split it into float16 planes, and return those."""
        free, k, batch = self.free[i], self.orders.k, self.orders.batch
        row_stats = scan_rows(self.builder, self.sides[i], batch, k)
        packed = pack(self.builder, self.sides[i], k, [*free, *batch], "float16", self.gpu, row_stats)
        return SplitOperand(
            halves=self.matrix(packed.tensor, i, free, packed.row),
            pitch=variable(packed.plane_pitch, multiple=ALIGNMENT // itemsize("float16")),
            rows=view(row_stats, [batch, free], unmasked=[_BATCH_AXIS], clamped=[1]),
            rows_pitch=variable(self.builder.size(row_stats.strides)),
        )

    def output(self, target: ScalarTensor, reordered: bool = True, copies: Order = ()) -> TileOutput:
        """Return the epilogue. Without `reordered`, tiles are stored in the order in which they were loaded.

        `copies` are modes of the target that the product lacks. They follow the batch in the first index.
        """
        orders, tile = self.orders, self.choice.tile
        slabs = [*orders.batch, *copies, Digit(SPLIT, self.choice.splits)]
        loaded = list(self.free)
        stored = [orders.m.stored, orders.n.stored] if reordered else loaded
        if PAIR_OUT in self.product.rows.free:
            pair_axis, conjugating = ROWS, NEGATE_ODD_ROWS
        else:
            pair_axis, conjugating = COLUMNS, NEGATE_ODD_COLUMNS
        views, pair_axes = [self.tiled(target, slabs, stored)], [NO_PAIR]
        for tensor, conjugate in self.product.factors:
            factor = broadcast_along(self.tiled(tensor, slabs, stored), _TILE_AXES)
            views.append(factor._replace(signs=conjugating if conjugate else 0))
            pair_axes.append(pair_axis if PAIR_OUT in tensor.strides else NO_PAIR)
        if stored == loaded:
            return TileOutput(tuple(views), tuple(pair_axes))

        row_shape, row_order = _reordering(orders.m, tile.m)
        column_shape, column_order = _reordering(orders.n, tile.n)
        permutation = row_order + [len(row_shape) + place for place in column_order]
        return TileOutput(
            tuple(views), tuple(pair_axes), (*row_shape, *column_shape), tuple(permutation), mixed=True
        )


def _reordering(free: Free, side: int) -> tuple[list[int], list[int]]:
    """Return a tile's side as the extents of digits, slowest first, and the output's order of them.

    The first digit is what the mixed ones leave of the side, and stays first.
    """
    loaded = list(reversed(free.loaded[: free.mixed]))
    stored = list(reversed(free.stored[: free.mixed]))
    shape = [side // size_of(loaded), *(digit.extent for digit in loaded)]
    return shape, [0, *(1 + loaded.index(digit) for digit in stored)]
