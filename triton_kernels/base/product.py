"""The generic matmul, which packs its operands into one canonical layout.

Its choices are estimated from the specialised matmul's rates.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...planner.dtypes import DTYPES, accumulator, itemsize
from ...planner.rounding import ceil_div, round_up
from ...planner.steps.contraction import ALIGNMENT, Contraction, dense_strides
from ..builder import LaunchBuilder
from ..choice import GENERIC_SLOWDOWN, Choice, Excluded, KernelVerdict, LoweringContext, Tile, Timed
from ..chunks import equal_chunks
from ..gpu import Gpu
from ..launch import KernelView, Launch, Mode, Pointer, RuntimeInt, Type, ViewAxis, sign_bit
from ..matmul.costs import (
    PLANES,
    RatedTile,
    register_limit,
    store_penalty,
    table_for,
    within_registers,
    within_shared_memory,
)
from ..matmul.family import PLANES_PASS_SLOWDOWN, UNFOLDS, MatmulModel, matrix_product
from ..matmul.launches import NO_PAIR, ROW_STATS, MatmulTiling, Scan, SplitOperand, TileOutput, packed_pitch
from ..matmul.layout import COLUMNS, ROWS, packs_along_free
from ..modes import PAIR, PAIR_OUT, SPLIT, Run, ScalarTensor, contiguous_scalars, parts_first, runs
from ..product import MatrixProduct, Side, product_of
from ..reduce.family import SumOfProducts, empty_sum
from ..views import INDEX_LIMIT, pointer, scalar_type
from .arguments import FEW_MODES, MOST_MODES, TOO_MANY_MODES, Ranked, guard, narrow, ranked, wide
from .copy import NEGATE_EVEN, NEGATE_ODD, copy, copy_seconds
from .sum import add_sum


class PackedMatrices(NamedTuple):
    """A batch of matrices whose rows each start on 16 bytes, and are padded with zeros to the next.

    A row runs along the sum, unless `packs_along_free` says otherwise.
    """

    slot: int
    dtype: str
    rows: int  # in one matrix
    length: int  # of a row, with those zeros
    pitch: int  # scalars from one row to the next

    @property
    def width(self) -> int:
        """The scalars in one load."""
        return ALIGNMENT // itemsize(self.dtype)

    @property
    def pointer(self) -> Pointer:
        return Pointer(self.slot, 0, "*" + DTYPES[self.dtype].triton, ALIGNMENT)

    def along_row(self) -> ViewAxis:
        return ViewAxis((Mode(1),), narrow(self.length, self.width), masked=True)

    def down(self, rows: int) -> ViewAxis:
        """Return an axis over `rows` rows, past which all is 0."""
        return ViewAxis((Mode(wide(self.pitch, self.width)),), narrow(rows), masked=True)

    def view(self, along_sum: bool, transposed: bool, along_row: ViewAxis | None = None) -> KernelView:
        """Return a view by batch, row and place in the row. `transposed` exchanges the last two."""
        batch = ViewAxis((Mode(wide(self.rows * self.pitch, self.width)),), 0, masked=False)
        rows = self.down(self.rows)
        if along_sum:  # rows past the end give outputs that are never stored, so they need no mask
            rows = ViewAxis((Mode(rows.modes[0].stride, narrow(self.rows)),), 0, masked=False, clamped=True)
        axes = rows, along_row or self.along_row()
        return KernelView(self.pointer, (batch, *(reversed(axes) if transposed else axes)))


class Packing(NamedTuple):
    """An operand, and the order of its modes as `PackedMatrices`, each list from its fastest."""

    side: Side
    dtype: str  # that it is multiplied in
    row: Sequence[int]
    rows: Sequence[int]
    batch: Sequence[int]

    def in_place(self, builder: LaunchBuilder) -> PackedMatrices | None:
        """Return the operand itself, if it already has the canonical layout."""
        tensor, length = self.side.tensor, builder.size(self.row)
        if self.side.is_computed(self.dtype, packed=False) or tensor.alignment < ALIGNMENT:
            return None
        (_, pitch), *others = runs(tensor, builder.order([*self.rows, *self.batch]))
        is_aligned = all(x == packed_pitch(x, self.dtype) for x in (length, pitch))
        if others or not is_aligned or runs(tensor, builder.order(self.row)) != [Run(length, 1)]:
            return None
        return PackedMatrices(tensor.slot, self.dtype, builder.size(self.rows), length, pitch)

    def pitch(self, builder: LaunchBuilder, multiple: int = 1) -> int:
        return packed_pitch(round_up(builder.size(self.row), multiple), self.dtype)

    def scalars(self, builder: LaunchBuilder, multiple: int = 1) -> int:
        """Return the size of a packed copy whose pitch is a multiple of `multiple`."""
        return builder.size([*self.rows, *self.batch]) * self.pitch(builder, multiple)

    def in_scratch(self, builder: LaunchBuilder, multiple: int = 1) -> PackedMatrices:
        """Add a scratch buffer for a packed copy."""
        slot = builder.scratch(self.dtype, {}, self.scalars(builder, multiple)).slot
        return PackedMatrices(
            slot, self.dtype, builder.size(self.rows), self.pitch(builder), self.pitch(builder, multiple)
        )

    def fill(self, builder: LaunchBuilder, packed: PackedMatrices, flag: ScalarTensor | None = None) -> None:
        """Add the launches that write the copy. `flag` is as for `copy`."""
        side, outer = self.side, [*self.rows, *self.batch]
        row_numbers = dense_strides(builder.extents, outer)
        strides = dense_strides(builder.extents, self.row)
        strides |= {mode: number * packed.pitch for mode, number in row_numbers.items()}
        target, modes = ScalarTensor(packed.slot, self.dtype, strides), list(strides)
        if side.factors:
            add_sum(builder, SumOfProducts([side.tensor, *side.factors], target, modes, [], self.dtype))
        elif side.crossed:
            _fill_blocks(builder, side, target, flag)
        else:
            copy(builder, side.tensor, target, modes, NEGATE_ODD if side.signs else 0, flag)

        used = builder.size(self.row)
        if used < packed.length:
            column, row = builder.new_mode(packed.length - used), builder.new_mode(builder.size(outer))
            ends = target._replace(strides={column: 1, row: packed.pitch}, offset=used)
            add_sum(builder, empty_sum(builder, ends, [column, row]))


def _fill_blocks(builder: LaunchBuilder, side: Side, target: ScalarTensor, flag: ScalarTensor | None) -> None:
    """Add a copy for each row of the 2 x 2 blocks of `../product.py`. The second swaps the two parts."""
    modes = [mode for mode in target.strides if mode != PAIR_OUT]
    for row, direction in enumerate((1, -1)):
        source = side.tensor._replace(strides={**side.tensor.strides, PAIR: direction}, offset=row)
        negated = NEGATE_EVEN if side.signs & sign_bit(row, 0) else 0
        negated |= NEGATE_ODD if side.signs & sign_bit(row, 1) else 0
        copy(builder, source, target._replace(offset=row * target.stride(PAIR_OUT)), modes, negated, flag)


CHUNK = 64  # float32s whose two planes lie side by side: the deepest step of the planes' tile
SPLIT_TILE = Tile(8, 1, 512, warps=8)  # rows and terms that a block scans and splits at a time; not measured


class Scattered(NamedTuple):
    """A product's target in any layout, as `scatter_tile` takes it."""

    pointer: Pointer
    batch: Ranked
    rows: Ranked
    columns: Ranked
    flipped: RuntimeInt  # whether it is the faster along the rows
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


class GenericLayout(NamedTuple):
    """The modes of a product's flat indices, fastest first, and how its operands follow them."""

    batch: list[int]
    m: list[int]
    n: list[int]
    packings: tuple[Packing, Packing]  # by ROWS and COLUMNS


def layout_of(builder: LaunchBuilder, product: MatrixProduct, method: str) -> GenericLayout:
    """Order a product's modes. The sum follows the larger operand, and the other indices the output."""
    sides = product.rows, product.columns
    batch, m, n = (
        parts_first(product.output.fastest_first(x)) for x in (product.batch, sides[0].free, sides[1].free)
    )
    k = parts_first(max((x.tensor for x in sides), key=builder.bytes_of).fastest_first(product.summed))
    rows = Packing(product.rows, product.compute, k, m, batch)
    row, outer = (n, k) if packs_along_free(COLUMNS, method) else (k, n)
    return GenericLayout(batch, m, n, (rows, Packing(product.columns, product.compute, row, outer, batch)))


def stored_dtype(product: MatrixProduct, choice: Choice) -> str:
    """Return the dtype that the kernel writes: the compute dtype, or else the accumulator's."""
    is_final = choice.splits == 1 and not product.factors and product.output.dtype == product.compute
    return product.compute if is_final else accumulator(product.compute)


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    product = product_of(contraction)
    assert product is not None
    ProductLaunches(builder, product.swapped() if choice.swap else product, choice, gpu).add_all()


class ProductLaunches:
    """A builder of one choice's views and launches. `i` is ROWS or COLUMNS throughout."""

    def __init__(self, builder: LaunchBuilder, product: MatrixProduct, choice: Choice, gpu: Gpu) -> None:
        self.builder, self.product, self.choice, self.gpu = builder, product, choice, gpu
        builder.extents[SPLIT] = choice.splits
        self.layout = layout = layout_of(builder, product, choice.method)
        self.batches, m, n, self.k = product.sizes(builder)
        tile = choice.tile
        tiles_m, tiles_n = ceil_div(m, tile.m), ceil_div(n, tile.n)
        self.tiling = MatmulTiling(
            tile.m,
            tile.n,
            tile.k,
            tiles_m=narrow(tiles_m),
            tiles_n=narrow(tiles_n),
            steps=narrow(ceil_div(self.k, tile.k)),
            batches=narrow(self.batches),
            splits=narrow(choice.splits),
            index_type=Type("int32"),
        )
        self.blocks = self.batches * tiles_m * tiles_n * choice.splits
        # The modes of an output that is transposed afterwards, or of split-K's partial results. A complex
        # number's parts stay side by side.
        free = [*layout.m, *layout.n] if PAIR_OUT in layout.m else [*layout.n, *layout.m]
        self.staged_modes = [*free, *layout.batch]

    def add_all(self) -> None:
        builder, choice, target = self.builder, self.choice, self.product.output
        if choice.transposes_output or choice.splits > 1:
            target = builder.dense(stored_dtype(self.product, choice), [*self.staged_modes, SPLIT])
        if choice.kernel == "planes":
            self.add_planes(target)
        else:
            self.add_product([self.operand(ROWS), self.operand(COLUMNS)], target)
        if choice.splits > 1 or self.product.factors:
            add_finish(builder, self.product, target, self.staged_modes)
        elif choice.transposes_output:
            copy(builder, target, self.product.output, self.staged_modes)

    def operand(self, i: int, multiple: int = 1) -> PackedMatrices:
        """Return an operand in the canonical layout, and add the launches that pack it if it needs any."""
        packing = self.layout.packings[i]
        if not self.choice.pack[i] and (found := packing.in_place(self.builder)):
            return found
        packed = packing.in_scratch(self.builder, multiple)
        packing.fill(self.builder, packed)
        return packed

    def add_product(
        self, operands: Sequence[PackedMatrices], target: ScalarTensor, flags: ScalarTensor | None = None
    ) -> None:
        method, compute = self.choice.method, self.product.compute
        along_sum = not packs_along_free(COLUMNS, method)
        a = operands[ROWS].view(along_sum=True, transposed=False)
        b = operands[COLUMNS].view(along_sum, transposed=along_sum)
        arguments = a, b, self.output(target), self.tiling, guard(flags), method, scalar_type(compute)
        name = "base_matmul" if target.dtype == compute else "base_wide_matmul"
        self.add("base.product_kernel.product", name, arguments)

    def add_planes(self, target: ScalarTensor) -> None:
        """Add the launches of a split-FP16 product.

        A packed operand is split in place, and is packed again only if a tile must be recomputed.
        """
        builder, operands, planes = self.builder, [], []
        for i in (ROWS, COLUMNS):
            operands.append(self.operand(i, CHUNK))
            room = operands[i] if self.choice.pack[i] else self.layout.packings[i].in_scratch(builder, CHUNK)
            planes.append(self.split(operands[i], room, transposed=i == COLUMNS))
        tile = builder.new_mode(self.blocks)
        flags = builder.dense("int32", [tile])
        arguments = *planes, self.output(target), self.tiling, pointer(flags), narrow(self.k)
        self.add("matmul.planes_kernel.planes", "planes_base", arguments)
        if any(self.choice.pack):
            flagged = builder.dense("float32", [])  # their count, whose bits are 0 only if it is
            add_sum(builder, SumOfProducts([flags], flagged, [], [tile], "float32"))
            for i in (ROWS, COLUMNS):
                if self.choice.pack[i]:
                    self.layout.packings[i].fill(builder, operands[i], flagged)
        fitted = within_registers(self.choice.tile, self.product.compute, self.choice.method, self.gpu)
        redo = ProductLaunches(builder, self.product, self.choice._replace(tile=fitted), self.gpu)
        redo.add_product(operands, target, flags)

    def split(self, source: PackedMatrices, room: PackedMatrices, transposed: bool) -> SplitOperand:
        """Add the launch that writes an operand's two float16 planes into `room`."""
        rows = self.batches * source.rows
        row_stats = pointer(self.builder.scratch("int32", {}, ROW_STATS * rows))
        halves = room._replace(dtype="float16", pitch=2 * room.pitch)
        chunks = ViewAxis((Mode(1, CHUNK), Mode(2 * CHUNK)), narrow(room.pitch, CHUNK), masked=True)
        scan = Scan(SPLIT_TILE.m, SPLIT_TILE.k, 1, narrow(ceil_div(room.pitch, SPLIT_TILE.k)), Type("int32"))
        arguments = (
            KernelView(source.pointer, (source.down(rows), source.along_row())),
            KernelView(halves.pointer, (halves.down(rows), chunks)),
            KernelView(row_stats, (ViewAxis((Mode(1),), narrow(rows), masked=True),)),
            wide(rows),
            scan,
            CHUNK,
        )
        grid = ceil_div(rows, SPLIT_TILE.m), 1
        self.builder.add(
            Launch("base.product_kernel.split_rows", "base_split_rows", grid, arguments, SPLIT_TILE.warps)
        )
        by_batch = ViewAxis((Mode(narrow(source.rows)),), 0, masked=False)
        by_row = ViewAxis((Mode(1, narrow(source.rows)),), 0, masked=False, clamped=True)
        view = halves.view(True, transposed, chunks._replace(size=0, masked=False))
        return SplitOperand(view, CHUNK, KernelView(row_stats, (by_batch, by_row)), wide(rows))

    def output(self, target: ScalarTensor) -> TileOutput:
        layout, order = self.layout, self.builder.order
        axes = [
            ranked(order(modes), [target], FEW_MODES)
            for modes in ([*layout.batch, SPLIT], layout.m, layout.n)
        ]
        is_flipped = target.fastest_first([*layout.m, *layout.n])[0] in layout.m
        scattered = Scattered(pointer(target), axes[0], axes[1], axes[2], narrow(int(is_flipped)))
        return TileOutput((scattered,), (NO_PAIR,), scattered=True)

    def add(self, kernel: str, name: str, arguments: tuple[Any, ...]) -> None:
        tile, compute = self.choice.tile, self.product.compute
        name = f"{name}_{compute}_{tile.m}x{tile.n}x{tile.k}"
        registers = register_limit(compute, self.choice.method, self.gpu)
        resources = tile.warps, tile.stages, self.gpu.shared_bytes, registers
        self.builder.add(Launch(kernel, name, (self.blocks, 1), arguments, *resources))


def add_finish(
    builder: LaunchBuilder, product: MatrixProduct, parts: ScalarTensor, modes: Sequence[int]
) -> None:
    """Add up a split sum's parts, which have these modes and SPLIT, and multiply by the output's factors."""
    tensors = [_as_numbers(x) for x in (parts, *(factor.tensor for factor in product.factors))]
    conjugated = [place for place, factor in enumerate(product.factors, 1) if factor.conjugate]
    outputs, target = [mode for mode in modes if mode != PAIR_OUT], _as_numbers(product.output)
    add_sum(builder, SumOfProducts(tensors, target, outputs, [SPLIT], parts.dtype, conjugated))


def _as_numbers(tensor: ScalarTensor) -> ScalarTensor:
    """Rename a result's PAIR_OUT to PAIR, which is how a `SumOfProducts` knows its two parts."""
    return tensor._replace(
        strides={PAIR if mode == PAIR_OUT else mode: x for mode, x in tensor.strides.items()}
    )


# From each table of rates, the sides of the fastest tile and of one for few columns or a short sum.
_SIDES = {
    "split3": ((128, 128), (128, 32)),
    "tf32": ((128, 128), (128, 32)),
    "ieee": ((128, 128), (64, 16)),
    "float64": ((64, 128), (128, 32)),
    "float16": ((128, 256), (128, 32)),
    "bfloat16": ((128, 256), (128, 32)),
}
_CHUNK_COUNTS = (2, 4, 16, 64)  # that are tried in turn until the scratch suffices; not measured
_SPLIT_PASSES = 3  # over an operand, to make its planes: two reads and a write


def method_for(compute: str, precision: str, gpu: Gpu) -> str:
    if compute != "float32":
        return "native"
    if precision == "fast":
        return "tf32"
    return "split3" if gpu.fast_tf32 else "ieee"


def tiles_for(compute: str, method: str, gpu: Gpu) -> list[RatedTile]:
    """Return the generic tiles, the largest first. There are none where the GPU has no such product."""
    if compute == "float64" and not gpu.float64_dot:
        return []
    sides, size = _SIDES[compute if method == "native" else method], itemsize(compute)
    found = []
    for rated in table_for(compute, method):
        wanted = within_registers(rated.tile, compute, method, gpu)
        if wanted[:2] in sides and (tile := within_shared_memory(wanted, size, size, method, gpu)):
            found.append(rated._replace(tile=tile))
    return found


def planes_tile(gpu: Gpu) -> Tile | None:
    both_planes = 2 * itemsize("float16")
    return (
        within_shared_memory(PLANES.tile, both_planes, both_planes, "planes", gpu)
        if gpu.fast_planes
        else None
    )


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Estimate a product on the generic kernels, in the fewest chunks that fit the scratch."""
    contraction = context.contraction
    if len(contraction.extents) > MOST_MODES:
        return [TOO_MANY_MODES]
    # The specialised matmul has these two conditions as well, and reports them.
    if isinstance(product := matrix_product(contraction), Excluded):
        return [Excluded("generic matmul", product.reason, is_obvious=True)]
    if not tiles_for(
        product.compute, method_for(product.compute, context.options.precision, context.gpu), context.gpu
    ):
        return [Excluded("generic matmul", f"has no {product.compute} tile for this GPU", is_obvious=True)]
    if any(map(contraction.overlaps, contraction.operands[:2])):
        return [Excluded("generic matmul", UNFOLDS)]
    if whole := _in_one_chunk(context):
        return [*whole]
    for count in _CHUNK_COUNTS:
        chunks = equal_chunks(contraction, count)
        if found := _in_one_chunk(context._replace(contraction=chunks[0].contraction)):
            return [Timed(len(chunks) * seconds, choice._replace(chunks=count)) for seconds, choice in found]
    return [
        Excluded(
            "generic matmul",
            f"needs more scratch, or indices past 32 bits, even in {_CHUNK_COUNTS[-1]} chunks",
        )
    ]


def _in_one_chunk(context: LoweringContext) -> list[Timed]:
    builder, product = LaunchBuilder(context.contraction), product_of(context.contraction)
    if product is None:
        return []
    batch, m, n, k = product.sizes(builder)
    if max(batch * m, batch * n, k) >= INDEX_LIMIT:  # offsets have 64 bits, but indices 32
        return []
    method = method_for(product.compute, context.options.precision, context.gpu)
    found = list(_Estimates(context, builder, product, n > m, method).products())
    if method in ("split3", "ieee"):  # 3xTF32 recomputes the tiles that the guard of split-FP16 flags
        found += _Estimates(context, builder, product, n > m, "split3").planes()
    return found


class _Estimates:
    """The estimates of one generic product, whose longer free group gives the rows."""

    def __init__(
        self,
        context: LoweringContext,
        builder: LaunchBuilder,
        product: MatrixProduct,
        swap: bool,
        method: str,
    ) -> None:
        self.builder, self.gpu, self.scratch = builder, context.gpu, context.scratch
        self.product = product.swapped() if swap else product
        self.model = MatmulModel(builder, self.product, self.gpu, self.scratch, swap)
        self.layout = layout_of(builder, self.product, method)
        rows, columns = (x.in_place(builder) is None for x in self.layout.packings)
        self.choice = Choice("matmul", PLANES.tile, 1, method, swap, (rows, columns), generic=True)
        self.packed = [x for x, packed in zip(self.layout.packings, self.choice.pack) if packed]

    def products(self) -> Iterator[Timed]:
        model, compute = self.model, self.product.compute
        packed_bytes = sum(x.scalars(self.builder) for x in self.packed) * itemsize(compute)
        packing = self.packing_seconds()
        for rated in tiles_for(compute, self.choice.method, self.gpu):
            for splits in model.split_counts(rated.tile):
                seconds = packing + GENERIC_SLOWDOWN * model.tile_seconds(rated, splits, self.choice.method)
                choice = self.choice._replace(tile=rated.tile, splits=splits)
                yield from self.stored(seconds, choice, packed_bytes)

    def packing_seconds(self) -> float:
        seconds = 0.0
        for x in self.packed:
            written = x.scalars(self.builder) * itemsize(x.dtype)
            seconds += copy_seconds(self.builder.bytes_of(x.side.tensor) + written, self.gpu)
            if x.pitch(self.builder) > self.builder.size(x.row):  # a launch pads its rows
                seconds += self.gpu.target.launch_seconds
        return seconds

    def planes(self) -> Iterator[Timed]:
        model, target, tile = self.model, self.gpu.target, planes_tile(self.gpu)
        if not tile or model.planes_excluded():
            return
        rows = model.batch * (model.m + model.n)
        scanned = rows * round_up(model.k, SPLIT_TILE.k) * itemsize("float32")
        launches = 3 + 2 * len(self.packed)  # two splits and the redoing, for which packing may be repeated
        passes = PLANES_PASS_SLOWDOWN * target.memory_seconds(_SPLIT_PASSES * scanned)
        seconds = self.packing_seconds() + launches * target.launch_seconds + passes
        seconds += GENERIC_SLOWDOWN * model.tile_seconds(PLANES._replace(tile=tile), 1, "planes")
        # The last two are flags.
        words = rows * (round_up(model.k, CHUNK) + ROW_STATS) + model.blocks(tile) + 1
        yield from self.stored(
            seconds, self.choice._replace(kernel="planes", tile=tile), words * itemsize("int32")
        )

    def stored(self, seconds: float, choice: Choice, scratch: int) -> Iterator[Timed]:
        """Yield each way of writing the output that fits beside `scratch` bytes."""
        model, output = self.model, self.product.output
        dtype = stored_dtype(self.product, choice)
        staged_bytes = choice.splits * model.batch * model.m * model.n * itemsize(dtype)
        if scratch + staged_bytes <= self.scratch:
            if choice.splits > 1:  # whose parts are in the tile's time
                yield Timed(seconds, choice)
            else:
                transposing = copy_seconds(staged_bytes + model.output_bytes, self.gpu)
                yield Timed(seconds + transposing, choice._replace(transposes_output=True))
        axes = [
            runs(output, self.builder.order(x)) for x in (self.layout.m, self.layout.n, self.layout.batch)
        ]
        is_direct = choice.splits == 1 and dtype == output.dtype and not self.product.factors
        if is_direct and scratch <= self.scratch and max(map(len, axes)) <= FEW_MODES:
            run_bytes = max(map(contiguous_scalars, axes[:2])) * itemsize(dtype)
            penalty = store_penalty(run_bytes) * self.gpu.target.memory_seconds(model.output_bytes)
            yield Timed(seconds + penalty, choice)
