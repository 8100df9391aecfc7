"""Choose a matmul's tile, split, packing and method by their estimated times."""

from collections.abc import Iterator
from itertools import product as combinations
from math import hypot, inf

from ...planner.cost import BYTES_PER_SECOND, LAUNCH_SECONDS
from ...planner.dtypes import HALVES, accumulator, itemsize
from ..choice import Choice, Demand, Tile
from ..gpu import Gpu
from ..product import Product, Side
from ..views import Builder, ceil_div, runs, size_of
from .layout import Access, Orders, access, orders_for, packs_along_free
from .packing import packed_pitch
from .tiles import PLANES, TMA_TILES, compute_seconds, fitted, rated_tiles
from .tma_launches import tma_fits

Timed = tuple[float, Choice]

_LONGEST_PLANES_SUM = 1 << 22  # the guard adds up a row's exponents in 32 bits
_PLANES_MARGIN = 1.1  # a near tie goes to the method with fewer launches and no guard

# Shares by which an operand that is read in place slows the kernel. Times are a prototype's, on Hopper.
_TF32_TRANSPOSE_PENALTY = 3.2  # it is loaded 4 bytes at a time unless K is fastest: 88 TFLOP/s against 373
_SPLIT3_TRANSPOSE_PENALTY = 0.3  # the right operand is transposed in registers: 73 TFLOP/s against 105
_BANK_CONFLICT_PENALTY = 3.1  # see `packs_along_free`: 3,594 us against 874 on `proj_out`
_TRANSPOSE_PENALTY = 0.04  # other 32-bit and 64-bit tiles leave shared memory in narrower loads
_DIVISION_PENALTY = 0.05  # summed modes that do not merge cost a division in each step
_COMPUTED_PENALTY = 0.5  # the tensor cores wait while a tile passes through registers; not measured


def estimates(demand: Demand, product: Product) -> list[Timed]:
    """Fastest first. For tuning, the runners-up stay, and kernels that have no estimate come last."""
    contraction, gpu, precision, scratch, tuning = demand
    builder = Builder(contraction)
    _, m, n, _ = product.sizes(builder)
    timed: list[Timed] = []
    # The longer free group gives the rows, unless both are long enough to fill a tile.
    for swap in (False, True) if min(m, n) >= 64 else (n > m,):
        model = _Model(builder, product.swapped() if swap else product, gpu, scratch, swap)
        tiles = sorted(model.tiles(precision), key=_seconds)
        worth_trying = 6 if tuning else 1 if tiles and tiles[0][0] < 5 * LAUNCH_SECONDS else 3
        for seconds, choice in tiles[:worth_trying]:
            timed += sorted(model.layouts(seconds, choice), key=_seconds)[:2]
        timed += model.planes() if precision == "full" else []
    timed.sort(key=_seconds)
    if tuning and timed:
        best = timed[0][1]
        timed.append((inf, best._replace(tile=best.tile._replace(stages=min(2, best.tile.stages)))))
        if gpu.tma and tma_fits(builder, product):
            tiles_tma = (fitted(tile, 2, 2, "tma", gpu) for tile in TMA_TILES)
            timed += [(inf, Choice("tma", tile)) for tile in tiles_tma if tile]
    return timed


def _seconds(timed: Timed) -> float:
    return timed[0]


def _pass_seconds(traffic: int) -> float:
    return LAUNCH_SECONDS + traffic / BYTES_PER_SECOND


class _Model:
    """Estimates for a product whose rows and columns are decided."""

    def __init__(self, builder: Builder, product: Product, gpu: Gpu, scratch: int, swap: bool) -> None:
        self.builder, self.product, self.gpu, self.scratch, self.swap = builder, product, gpu, scratch, swap
        self.sides = product.rows, product.columns
        self.batch, self.m, self.n, self.k = product.sizes(builder)
        self.bytes = [
            size_of(builder.order(x.strides)) * itemsize(x.dtype)
            for x in (product.rows.tensor, product.columns.tensor, product.output)
        ]
        self.memory_seconds = sum(self.bytes) / BYTES_PER_SECOND
        self.share_bytes = self.batch * self.m * self.n * itemsize(accumulator(product.compute))

    def blocks(self, tile: Tile) -> int:
        return self.batch * ceil_div(self.m, tile.m) * ceil_div(self.n, tile.n)

    def method(self, precision: str) -> str:
        if self.product.compute != "float32":
            return "native"
        if precision == "fast":
            return "tf32"
        tiny = self.k <= 32 and self.batch * self.m * self.n <= 512 * self.gpu.multiprocessors
        return "split3" if self.gpu.fast_tf32 and not tiny else "ieee"

    def loaded_bytes(self, side: Side) -> int:
        own = max(itemsize(side.tensor.dtype), itemsize(self.product.compute))
        return own + sum(itemsize(x.dtype) for x in side.factors)

    def tiles(self, precision: str) -> Iterator[Timed]:
        """Each tile, whole and split, supposing that every load and store is a good one."""
        gpu, method = self.gpu, self.method(precision)
        rows, columns = map(self.loaded_bytes, self.sides)
        for rated in rated_tiles(self.product.compute, method, self.n, self.k):
            tile = fitted(rated.tile, rows, columns, method, gpu)
            if tile is None:
                continue
            rated, blocks = rated._replace(tile=tile), self.blocks(tile)
            # Shares that make the blocks just fill the GPU a whole number of times.
            filling = (waves * gpu.multiprocessors // blocks for waves in (1, 2, 4, 8))
            most = min(self.k // (4 * tile.k), self.scratch // self.share_bytes)
            for shares in dict.fromkeys([1, *(max(1, min(count, most)) for count in filling)]):
                arithmetic = compute_seconds(rated, blocks * shares, ceil_div(self.k, shares), gpu)
                # Few blocks cannot keep the memory busy.
                busy = min(1, blocks * shares * tile.warps / (8 * gpu.multiprocessors)) ** 0.5
                seconds = hypot(arithmetic, self.memory_seconds / busy)
                if shares > 1:
                    seconds += 1.5 * LAUNCH_SECONDS + 2 * shares * self.share_bytes / BYTES_PER_SECOND
                yield seconds, Choice("matmul", tile, shares, method, self.swap)

    def packed_bytes(self, i: int, dtype: str, method: str) -> int:
        free = (self.m, self.n)[i]
        row, rows = (free, self.k) if packs_along_free(i, method) else (self.k, free)
        return self.batch * rows * packed_pitch(row, dtype) * itemsize(dtype)

    def layouts(self, seconds: float, choice: Choice) -> Iterator[Timed]:
        """The same tile with each operand packed or not, and the output written in place or relayed."""
        compute, tile = self.product.compute, choice.tile
        packed = [self.packed_bytes(i, compute, choice.method) for i in (0, 1)]
        partial = self.share_bytes * choice.shares * (choice.shares > 1)
        for pack_rows, pack_columns, relay in combinations((False, True), repeat=3):
            pack = pack_rows, pack_columns
            scratch = packed[0] * pack[0] + packed[1] * pack[1] + self.bytes[2] * relay + partial
            if scratch > self.scratch or (relay and partial) or not all(map(self.compiles, self.sides, pack)):
                continue
            laid = choice._replace(pack=pack, relay=relay)
            orders = orders_for(self.builder, self.product, laid)
            extra = 0 if partial else self.store_seconds(orders, laid)
            for i, (side, free) in enumerate(zip(self.sides, (orders.m, orders.n))):
                if pack[i]:
                    extra += _pass_seconds(self.bytes[i] + packed[i])
                    continue
                found = access(side.addressed, orders.batch, [free.loaded, orders.k], [tile[i], tile.k])
                penalty = self.narrowness_penalty(i, found, choice) + self.direction_penalty(i, found, choice)
                if len(runs(side.addressed, orders.k)) > 1:
                    penalty += _DIVISION_PENALTY
                if side.is_computed(compute, packed=False) and self.feeds_from_shared(choice):
                    penalty += _COMPUTED_PENALTY * self.arithmetic_share(seconds)
                extra += seconds * penalty
            yield seconds + extra, laid

    def feeds_from_shared(self, choice: Choice) -> bool:
        """Whether a tile could go from memory to the tensor cores without touching a register."""
        return self.gpu.shared_operands and (choice.method == "tf32" or self.product.compute in HALVES)

    def arithmetic_share(self, seconds: float) -> float:
        """The part of a kernel's time that is not the memory's."""
        return max(0, 1 - self.memory_seconds / seconds)

    def compiles(self, side: Side, packed: bool) -> bool:
        """Triton cannot compile a float64 dot of narrow loads, so those are cast while they are packed."""
        loaded = [*side.factors, *[side.tensor] * (not packed)]
        return self.product.compute != "float64" or all(itemsize(x.dtype) >= 4 for x in loaded)

    def narrowness_penalty(self, i: int, found: Access, choice: Choice) -> float:
        """The share by which short runs or narrow loads of an operand slow the kernel."""
        if found.run_bytes < 32:  # most of each sector is wasted
            return min(4, 32 / found.run_bytes / 2)
        if found.vector_bytes < 16:
            narrow = 0.05 if self.product.compute == "float64" else 0.5 if found.vector_bytes == 8 else 1.5
            # An operand that is read once waits for memory, however many instructions its loads take.
            once = (self.n, self.m)[i] <= choice.tile[1 - i] <= 32
            return narrow / (3 if once else 1)
        return 0.1 if found.run_bytes < 128 and found.fast == 0 else 0.0

    def direction_penalty(self, i: int, found: Access, choice: Choice) -> float:
        """The share by which an operand slows the kernel if it is contiguous along the wrong axis."""
        along_sum = found.fast == 1
        if packs_along_free(i, choice.method):
            return _BANK_CONFLICT_PENALTY if along_sum else 0.0
        if along_sum or self.product.compute in HALVES or choice.method == "ieee":
            return 0.0
        if choice.method == "tf32" and self.gpu.shared_operands:
            return _TF32_TRANSPOSE_PENALTY
        return _SPLIT3_TRANSPOSE_PENALTY if i == 1 and choice.method == "split3" else _TRANSPOSE_PENALTY

    def store_seconds(self, orders: Orders, choice: Choice) -> float:
        """What short runs of stores add, or the relay that avoids them. A run that ends inside a 32-byte
        sector makes the memory read that sector back."""
        once = self.bytes[2] / BYTES_PER_SECOND
        if choice.relay:
            return LAUNCH_SECONDS + 2.2 * once
        run = access(
            self.product.output, orders.batch, [orders.m.stored, orders.n.stored], choice.tile
        ).run_bytes
        return once * min(8, (144 if run % 32 and run < 256 else 37) / run)

    def planes(self) -> Iterator[Timed]:
        """float32 from two float16 planes: a faster product, after three passes over each operand."""
        product, gpu = self.product, self.gpu
        plain = all(not side.factors and side.tensor.dtype == "float32" for side in self.sides)
        if product.compute != "float32" or not (plain and gpu.fast_tf32) or self.k > _LONGEST_PLANES_SUM:
            return
        tile = fitted(PLANES.tile, 4, 4, "planes", gpu)
        if tile is None or min(self.m, self.n, self.k) < 128:
            return
        packed = [2 * self.packed_bytes(i, "float16", "split3") for i in (0, 1)]
        seconds = compute_seconds(PLANES._replace(tile=tile), self.blocks(tile), self.k, gpu)
        seconds = hypot(seconds, self.memory_seconds) + 3 * LAUNCH_SECONDS
        seconds += sum(_pass_seconds(2 * self.bytes[i] + packed[i]) for i in (0, 1))
        guard = 16 * self.batch * (self.m + self.n) + 4 * self.blocks(tile)
        for relay in (False, True):
            if sum(packed) + guard + self.bytes[2] * relay <= self.scratch:
                choice = Choice("planes", tile, 1, "split3", self.swap, (True, True), relay)
                stores = self.store_seconds(orders_for(self.builder, product, choice), choice)
                yield _PLANES_MARGIN * seconds + stores, choice
