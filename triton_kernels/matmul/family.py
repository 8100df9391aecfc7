"""Choose a matrix product's kernel, tile, split, packing and method by their estimated times.

First each tile is timed as if every load and store were a good one. The best few are then timed in each
layout: with each operand packed or not, and the output written in place or transposed afterwards. The
memory's rate, a launch's time and the overlap come from the GPU's `Target`.
"""

from collections.abc import Iterable, Iterator
from itertools import product as combinations
from math import prod

from ...planner.dtypes import HALF_TYPES, accumulator, itemsize
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import Contraction
from ...planner.target import (
    LEAST_PLANES_SIDE,
    PLANES_LAUNCHES,
    SHAPES_NEEDED,
    kernel_for_shape,
    real_products,
)
from ...planner.text import show_bytes
from ..builder import LaunchBuilder
from ..choice import (
    Choice,
    Excluded,
    KernelVerdict,
    LoweringContext,
    Tile,
    Timed,
    by_time,
    timed_in,
    unestimated,
)
from ..chunks import batch_chunks
from ..gpu import WARP, Gpu
from ..modes import runs
from ..product import MatrixProduct, Side, number_type, product_of, product_or_reason
from . import blend, lanes, launches, tma, warps
from .channels import channels_last
from .costs import (
    COMPUTED_PENALTY,
    DIVISION_PENALTY,
    PLANES,
    SHORT_SUM,
    TMA_TILES,
    RatedTile,
    compute_seconds,
    direction_penalty,
    narrowness_penalty,
    rated_tiles,
    speed_of,
    store_penalty,
    within_registers,
    within_shared_memory,
)
from .launches import ROW_STATS, packed_pitch
from .layout import COLUMNS, ROWS, ProductOrders, access, orders_for, packs_along_free
from .tma import tma_fits

UNFOLDS = "would store an unfolded copy of an operand whose windows overlap"
_CHUNK_COUNTS = (2, 8)  # that are tried where the scratch is short; not measured
_CHUNKS_MARGIN = 1.05  # a near tie goes to the choice with fewer launches; not measured


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for a product of matrices, the fastest by its estimate first."""
    steps = channels_last(context.contraction)
    if steps and steps.bytes <= context.scratch:
        of_copy = timed_in(
            choices(context._replace(contraction=steps.product, scratch=context.scratch - steps.bytes))
        )
        copying = context.gpu.target.pass_seconds(steps.copy.traffic)
        if of_copy:
            return [Timed(seconds + copying, x._replace(channels_last=True)) for seconds, x in of_copy]
    blends = blend.choices(context)
    if timed_in(blends):
        return blends
    verdicts = [*_verdicts(context), *blends]
    timed = by_time(timed_in(verdicts))
    # What is excluded for the whole step may still run it in chunks, or with its operands swapped.
    offered = {name for x in timed for name in ("matmul", x.choice.kernel)}
    return [*timed, *dict.fromkeys(x for x in verdicts if isinstance(x, Excluded) and x.name not in offered)]


def _verdicts(context: LoweringContext) -> list[KernelVerdict]:
    contraction, gpu = context.contraction, context.gpu
    product = matrix_product(contraction)
    if isinstance(product, Excluded):
        return [product]
    along_batch = [*lanes.choices(context), *warps.choices(contraction, gpu)]
    if contraction.compute != "float64" or gpu.float64_dot:
        return [*estimates(context, product), *along_batch, *_in_chunks(context, product)]
    release = ".".join(map(str, gpu.model.float64_dot_since))
    # `blocked` or `multiply_sum` runs the step if this family has no choice. The first is poor where `lanes`
    # has one, since the batch is then the fastest in memory.
    rival_seconds = _multiply_sum_seconds(contraction, gpu)
    slower = Excluded("lanes", "is estimated to be slower than multiply_sum")
    return [
        Excluded("matmul", f"needs Triton {release} or later for float64 on sm_{gpu.capability}"),
        *(slower if isinstance(x, Timed) and x.seconds >= rival_seconds else x for x in along_batch),
    ]


def matrix_product(contraction: Contraction) -> MatrixProduct | Excluded:
    """Return a step as a product of matrices that is large enough for a matmul, or why it is not one."""
    is_no_product = len(contraction.operands) < 2 or not contraction.summed
    product = product_or_reason(contraction)
    if isinstance(product, str):
        return Excluded("matmul", product, is_obvious=is_no_product)
    _, m, n, k = map(contraction.size, contraction.groups)
    if kernel_for_shape(m, n, k, number_type(contraction)) not in ("matmul", "apply"):
        return Excluded("matmul", SHAPES_NEEDED["matmul"], is_obvious=is_no_product)
    return product


def _multiply_sum_seconds(contraction: Contraction, gpu: Gpu) -> float:
    """Estimate float64 on `multiply_sum`, which loads both operands from L2 for every multiply-add."""
    loaded = prod(contraction.extents) * sum(itemsize(x.dtype) for x in contraction.operands)
    arithmetic = (
        prod(contraction.extents) * real_products(contraction.output.dtype) / gpu.target.plain_float64_rate
    )
    return arithmetic + loaded / (lanes.L2_BYTES_PER_SECOND * gpu.multiprocessors)


def _in_chunks(context: LoweringContext, product: MatrixProduct) -> list[Timed]:
    """Estimate the product in chunks of its batch. Packing one chunk at a time needs less scratch."""
    contraction = context.contraction
    batch, m, n, k = product.sizes(LaunchBuilder(contraction))
    all_packed = batch * (m * k + k * n + m * n) * itemsize(contraction.compute)
    if not product.batch or context.scratch >= all_packed:
        return []
    timed = []
    for chunks in _CHUNK_COUNTS:
        if contraction.extents[product.batch[-1]] < 2 * chunks:  # each chunk must still be a batch
            continue
        first = batch_chunks(contraction, chunks)[0].contraction
        if found := timed_in(estimates(context._replace(contraction=first, tuning=False), product)):
            best = found[0]
            seconds = _CHUNKS_MARGIN * chunks * (best.seconds + context.gpu.target.launch_seconds)
            timed.append(Timed(seconds, best.choice._replace(chunks=chunks)))
    return timed


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    if choice.kernel == "lanes":
        return lanes.lower(builder, contraction, choice, gpu)
    if choice.kernel == "blend":
        return blend.lower(builder, contraction, choice, gpu)
    if choice.kernel == "warps":
        return warps.lower(builder, contraction, choice, gpu)
    product = product_of(contraction)
    assert product is not None
    module = tma if choice.kernel == "tma" else launches
    module.lower(builder, product, choice, gpu)


# None of this file's numbers is measured.

# How much is searched. Layouts take most of the time that a choice takes.
_TILES_TRIED = 3
_TILES_TRIED_IN_TUNING = 6
_SHORT_STEP_LAUNCHES = 5  # a step that takes as long as this many gets only its best tile tried
_LAYOUTS_KEPT = 2  # for each tile
_LEAST_SIDE_TO_SWAP = 64  # with both free groups this long, either can fill a tile's rows

_TINY_OUTPUTS = 512  # for each multiprocessor; with a short sum, so few are not worth 3xTF32's extra work
_BUSY_WARPS = 8  # on each multiprocessor, to keep the memory busy

_MOST_HELD_BYTES = 128  # of a thread's outputs, whose rows then take 128 registers: see `MatmulModel.spills`

_WAVES = (1, 2, 4, 8)  # a sum is split so that its blocks just fill the GPU this many times
_LEAST_STEPS_IN_SPLIT = 4  # so that its pipeline fills
_COMBINE_LAUNCHES = 1.5  # the launch that adds up a split sum takes as long as this many, beside its traffic
_RELAY_PASSES = 2.2  # over the output: one more read and one more write, a little slower than a copy

_LONGEST_PLANES_SUM = 1 << 22  # the guard adds up a row's exponents in 32 bits
PLANES_PASS_SLOWDOWN = 1.4  # over a copy: the scan has 8 integer instructions for each element
_PLANES_MARGIN = 1.1  # a near tie goes to the method with fewer launches and no guard


def estimates(context: LoweringContext, product: MatrixProduct) -> list[KernelVerdict]:
    """Estimate the kernels that are built on `tl.dot`, the fastest first.

    For tuning, more runners-up are kept, and the choices that have no estimate follow them.
    """
    contraction, gpu, options, scratch, tuning = context
    builder = LaunchBuilder(contraction)
    _, m, n, _ = product.sizes(builder)
    # The longer free group gives the rows, unless both are long.
    swaps = (False, True) if min(m, n) >= _LEAST_SIDE_TO_SWAP else (n > m,)
    verdicts: list[KernelVerdict] = []
    for swap in swaps:
        model = MatmulModel(builder, product.swapped() if swap else product, gpu, scratch, swap)
        method, passed_over = model.method(options.precision)
        verdicts += passed_over
        for seconds, choice in _worth_laying_out(model.tiles(method), context):
            verdicts += by_time(model.layouts(seconds, choice))[:_LAYOUTS_KEPT]
        if options.precision == "full":
            verdicts += model.planes()
    timed = by_time(timed_in(verdicts))
    if not timed:
        return [Excluded("matmul", "has no tile that fits the shared memory, the registers and the scratch")]
    excluded = [x for x in verdicts if isinstance(x, Excluded)]
    on_tma = list(_tma_choices(builder, product, gpu))
    if tuning:
        best = timed[0].choice
        shorter_pipeline = best._replace(tile=best.tile._replace(stages=min(2, best.tile.stages)))
        return [*timed, *unestimated([shorter_pipeline, *on_tma]), *excluded]
    if on_tma:
        excluded.append(Excluded("tma", "has no estimate, so only `einsum profile --tune` can pick it"))
    return [*timed, *excluded]


def _worth_laying_out(tiles: Iterable[Timed], context: LoweringContext) -> list[Timed]:
    ranked = by_time(tiles)
    if context.tuning:
        return ranked[:_TILES_TRIED_IN_TUNING]
    if ranked and ranked[0].seconds < _SHORT_STEP_LAUNCHES * context.gpu.target.launch_seconds:
        return ranked[:1]
    return ranked[:_TILES_TRIED]


def _tma_choices(builder: LaunchBuilder, product: MatrixProduct, gpu: Gpu) -> Iterator[Choice]:
    if gpu.model.tma and tma_fits(builder, product):
        size = itemsize(product.compute)
        for wanted in TMA_TILES:
            if tile := within_shared_memory(wanted, size, size, "tma", gpu):
                yield Choice("tma", tile)


class MatmulModel:
    """The cost model of a product whose rows and columns are decided. `i` is ROWS or COLUMNS throughout."""

    def __init__(
        self, builder: LaunchBuilder, product: MatrixProduct, gpu: Gpu, scratch: int, swap: bool
    ) -> None:
        self.builder = builder
        self.product = product
        self.gpu, self.target = gpu, gpu.target
        self.scratch = scratch  # the most bytes that a choice may use
        self.swap = swap  # whether `product` is the step's, swapped
        self.sides = product.rows, product.columns
        step = builder.contraction
        # The sides that are read where they lie, since packing would unfold them.
        self.windows = [x for x in self.sides if step.overlaps(step.tensors[x.tensor.slot])]
        self.batch, self.m, self.n, self.k = product.sizes(builder)
        self.operand_bytes = [builder.bytes_of(side.tensor) for side in self.sides]
        self.output_bytes = builder.bytes_of(product.output)
        self.memory_seconds = self.target.memory_seconds(sum(self.operand_bytes) + self.output_bytes)
        # The size of the partial results that each split of a sum writes.
        self.partial_bytes = self.batch * self.m * self.n * itemsize(accumulator(product.compute))

    def blocks(self, tile: Tile) -> int:
        return self.batch * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)

    def method(self, precision: str) -> tuple[str, list[Excluded]]:
        """Return the `Choice.method`, and why each faster one cannot be used."""
        if self.product.compute != "float32":
            return "native", []
        if precision == "fast":
            return "tf32", []
        not_tf32 = Excluded("tf32", "needs --precision fast")
        if not self.gpu.fast_tf32:
            return "ieee", [not_tf32, Excluded("split3", "needs a GPU whose TF32 is fast")]
        few = _TINY_OUTPUTS * self.gpu.multiprocessors
        if self.k <= SHORT_SUM and self.batch * self.m * self.n <= few:
            return "ieee", [
                not_tf32,
                Excluded("split3", f"needs K above {SHORT_SUM}, or over {few:,} outputs"),
            ]
        return "split3", [not_tf32]

    def loaded_bytes(self, side: Side) -> int:
        """Return the bytes of shared memory for one element of an operand and of its factors."""
        own = max(itemsize(side.tensor.dtype), itemsize(self.product.compute))
        return own + sum(itemsize(x.dtype) for x in side.factors)

    def tiles(self, method: str) -> Iterator[Timed]:
        """Estimate each tile, with and without split-K, supposing that every load and store is a good one."""
        row_bytes, column_bytes = map(self.loaded_bytes, self.sides)
        may_pack = self.packed_bytes(COLUMNS, self.product.compute, method) <= self.scratch
        may_pack &= self.sides[COLUMNS] not in self.windows
        for rated in rated_tiles(self.product.compute, method, self.n, self.k):
            wanted = within_registers(rated.tile, self.product.compute, method, self.gpu)
            tile = within_shared_memory(wanted, row_bytes, column_bytes, method, self.gpu)
            if tile is None or self.spills(tile, method, packed=may_pack):
                continue
            for splits in self.split_counts(tile):
                seconds = self.tile_seconds(rated._replace(tile=tile), splits, method)
                yield Timed(seconds, Choice("matmul", tile, splits, method, self.swap))

    def spills(self, tile: Tile, method: str, packed: bool) -> bool:
        """Return whether the main loop of a product without tensor cores would run out of registers.

        A right operand that is cast, signed or scaled as it loads returns to shared memory, behind a barrier.
        Each thread holds all terms of its rows of the left operand across that barrier.
        """
        compute = self.product.compute
        is_plain = method == "ieee" or (compute == "float64" and not self.gpu.float64_tensor_cores)
        output_bytes = tile.m * tile.n * itemsize(compute) // (WARP * tile.warps)
        return (
            is_plain and output_bytes > _MOST_HELD_BYTES and self.product.columns.is_computed(compute, packed)
        )

    def split_counts(self, tile: Tile) -> list[int]:
        """Return 1, and the splits that fill the GPU. For 9 tiles on an H100: 14, 29, 58 and 117."""
        most = min(self.k // (_LEAST_STEPS_IN_SPLIT * tile.k), self.scratch // self.partial_bytes)
        blocks = self.blocks(tile)
        filling = [waves * self.gpu.multiprocessors // blocks for waves in _WAVES]
        return sorted({1} | {max(1, min(count, most)) for count in filling})

    def tile_seconds(self, rated: RatedTile, splits: int, method: str) -> float:
        blocks = self.blocks(rated.tile) * splits
        speed = speed_of(self.product.compute, method, self.gpu)
        arithmetic = compute_seconds(rated, blocks, ceil_div(self.k, splits), self.gpu) / speed
        occupancy = min(1, blocks * rated.tile.warps / (_BUSY_WARPS * self.gpu.multiprocessors))
        memory = self.memory_seconds / occupancy**0.5
        seconds = self.target.overlapped(arithmetic, memory)
        if splits > 1:  # the partial results are written, and read again
            seconds += _COMBINE_LAUNCHES * self.target.launch_seconds
            seconds += self.target.memory_seconds(2 * splits * self.partial_bytes)
        return seconds

    def packed_bytes(self, i: int, dtype: str, method: str) -> int:
        free = (self.m, self.n)[i]
        length, rows = (free, self.k) if packs_along_free(i, method) else (self.k, free)
        return self.batch * rows * packed_pitch(length, dtype) * itemsize(dtype)

    def layouts(self, seconds: float, choice: Choice) -> Iterator[Timed]:
        """Estimate each layout that is possible for a tile that would ideally take `seconds`."""
        for pack_rows, pack_columns, transposes_output in combinations((False, True), repeat=3):
            laid = choice._replace(pack=(pack_rows, pack_columns), transposes_output=transposes_output)
            if self.is_possible(laid):
                yield Timed(seconds + self.layout_seconds(seconds, laid), laid)

    def is_possible(self, choice: Choice) -> bool:
        # Adding up the splits writes the output anew as it is.
        if choice.transposes_output and choice.splits > 1:
            return False
        if self.spills(choice.tile, choice.method, choice.pack[COLUMNS]):
            return False
        if any(
            packed and x in self.windows and self.compiles(x, False)
            for x, packed in zip(self.sides, choice.pack)
        ):
            return False
        return self.scratch_bytes(choice) <= self.scratch and all(map(self.compiles, self.sides, choice.pack))

    def scratch_bytes(self, choice: Choice) -> int:
        packed = [i for i in (ROWS, COLUMNS) if choice.pack[i]]
        total = sum(self.packed_bytes(i, self.product.compute, choice.method) for i in packed)
        if choice.transposes_output:
            total += self.output_bytes
        if choice.splits > 1:
            total += choice.splits * self.partial_bytes
        return total

    def compiles(self, side: Side, packed: bool) -> bool:
        """Return whether a side's loads compile.

        Triton cannot compile a float64 dot of narrow loads, so those must be cast while they are packed.
        """
        loaded = side.factors if packed else (side.tensor, *side.factors)
        return self.product.compute != "float64" or all(itemsize(x.dtype) >= 4 for x in loaded)

    def layout_seconds(self, seconds: float, choice: Choice) -> float:
        """Return what packing, poor loads and poor stores add to a kernel of `seconds`."""
        orders = orders_for(self.builder, self.product, choice)
        extra = self.store_seconds(orders, choice) if choice.splits == 1 else 0
        for i in (ROWS, COLUMNS):
            if choice.pack[i]:
                extra += self.pack_seconds(i, choice.method)
            else:
                extra += seconds * self.load_penalty(i, orders, choice, seconds)
        return extra

    def pack_seconds(self, i: int, method: str) -> float:
        return self.target.pass_seconds(
            self.operand_bytes[i] + self.packed_bytes(i, self.product.compute, method)
        )

    def load_penalty(self, i: int, orders: ProductOrders, choice: Choice, seconds: float) -> float:
        """Return the penalty for reading an operand in place."""
        side, compute, tile = self.sides[i], self.product.compute, choice.tile
        if i == ROWS:
            free, own_side, other_side, other_size = orders.m, tile.m, tile.n, self.n
        else:
            free, own_side, other_side, other_size = orders.n, tile.n, tile.m, self.m
        found = access(side.addressed, orders.batch, [free.loaded, orders.k], [own_side, tile.k])
        penalty = narrowness_penalty(found, compute, other_size, other_side)
        penalty += direction_penalty(i, found, compute, choice.method, self.gpu)
        if len(runs(side.addressed, orders.k)) > 1:
            penalty += DIVISION_PENALTY
        if side.is_computed(compute, packed=False) and self.feeds_from_shared(choice):
            arithmetic_fraction = max(0, 1 - self.memory_seconds / seconds)
            penalty += COMPUTED_PENALTY * arithmetic_fraction
        return penalty

    def feeds_from_shared(self, choice: Choice) -> bool:
        """Return whether a tile could go from memory to the tensor cores without touching a register."""
        return self.gpu.model.shared_operands and (
            choice.method == "tf32" or self.product.compute in HALF_TYPES
        )

    def store_seconds(self, orders: ProductOrders, choice: Choice) -> float:
        """Return what short runs of stores add, or the output transpose that avoids them."""
        write_seconds = self.target.memory_seconds(self.output_bytes)
        if choice.transposes_output:
            return self.target.launch_seconds + _RELAY_PASSES * write_seconds
        return write_seconds * store_penalty(self.stored_run_bytes(orders, choice.tile))

    def stored_run_bytes(self, orders: ProductOrders, tile: Tile) -> int:
        stored = [orders.m.stored, orders.n.stored]
        return access(self.product.output, orders.batch, stored, [tile.m, tile.n]).run_bytes

    def planes(self) -> Iterator[KernelVerdict]:
        """Estimate split-FP16: a faster float32 product, after three passes over each operand."""
        if excluded := self.planes_excluded():
            yield excluded
            return
        both_planes = 2 * itemsize("float16")
        tile = within_shared_memory(PLANES.tile, both_planes, both_planes, "planes", self.gpu)
        if tile is None:
            yield Excluded("planes", "has no tile that fits the shared memory")
            return
        packed = [2 * self.packed_bytes(i, "float16", "split3") for i in (ROWS, COLUMNS)]
        arithmetic = compute_seconds(PLANES._replace(tile=tile), self.blocks(tile), self.k, self.gpu)
        arithmetic /= speed_of("float32", "planes", self.gpu)
        # An operand is read by its scan and by its pack, which writes the planes.
        passes = PLANES_PASS_SLOWDOWN * self.target.memory_seconds(2 * sum(self.operand_bytes) + sum(packed))
        splitting = PLANES_LAUNCHES * self.target.launch_seconds + passes
        seconds = splitting + self.target.overlapped(arithmetic, self.memory_seconds)
        row_stats, flags = ROW_STATS * self.batch * (self.m + self.n), self.blocks(tile)
        guard_bytes = (row_stats + flags) * itemsize("int32")
        needed = sum(packed) + guard_bytes
        if needed > self.scratch:
            yield Excluded(
                "planes", f"needs {show_bytes(needed)} of scratch, and has {show_bytes(self.scratch)}"
            )
        for transposes_output in (False, True):
            staged_bytes = self.output_bytes if transposes_output else 0
            if needed + staged_bytes <= self.scratch:
                choice = Choice(
                    "planes",
                    tile,
                    1,
                    "split3",
                    self.swap,
                    pack=(True, True),
                    transposes_output=transposes_output,
                )
                stores = self.store_seconds(orders_for(self.builder, self.product, choice), choice)
                yield Timed(_PLANES_MARGIN * seconds + stores, choice)

    def planes_excluded(self) -> Excluded | None:
        """Return why split-FP16 cannot run this product, whatever its tile and its scratch."""
        if self.product.compute != "float32":
            return Excluded("planes", "needs float32", is_obvious=True)
        if self.windows:
            return Excluded("planes", UNFOLDS)
        if not self.gpu.fast_planes:
            return Excluded("planes", "needs a GPU whose float16 is fast enough to pay for three products")
        if min(self.m, self.n, self.k) < LEAST_PLANES_SIDE:
            return Excluded("planes", f"needs M, N and K of at least {LEAST_PLANES_SIDE} reals")
        if self.k > _LONGEST_PLANES_SUM:
            return Excluded("planes", f"needs K of at most {_LONGEST_PLANES_SUM:,} reals")
        if any(side.factors or side.tensor.dtype != "float32" for side in self.sides):
            return Excluded("planes", "needs operands that are stored in float32 and have no fused factor")
        return None
