"""The matmul's tiles, the time that each would take, and what a poor layout adds to that.

Rates are TFLOP/s for one multiprocessor of an H200. Other GPUs use the same tiles within their shared memory,
scaled by `Gpu.speed`.

The values are estimates, which the prototype's times support only in part. About half of the tiles were timed
too seldom, or never, and their rates are guesses. `python -m benchmarks.fit` names those, refits the others,
and gives the errors of both the shipped and the refitted rates.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...planner.dtypes import HALF_TYPES, itemsize
from ...planner.rounding import ceil_div, power_of_two, round_up
from ...planner.steps.contraction import ALIGNMENT
from ..choice import Tile
from ..gpu import ALL_REGISTERS, LEAST_DOT_SIDE, LINE_BYTES, SECTOR_BYTES, WARP, Gpu
from .layout import COLUMNS, Access, packs_along_free


class RatedTile(NamedTuple):
    """A tile and its speed.

    `RatedTile(Tile(128, 64, 32, 4, 3), 0.69, 0.51, 12)` runs at 0.69 TFLOP/s on each multiprocessor when
    blocks are plenty, and at 0.51 when there is one. A sum of 320 terms takes it as long as 332 would at that
    rate.
    """

    tile: Tile
    full: float  # TFLOP/s with as many blocks as the multiprocessor holds
    alone: float  # with one
    ramp: float  # a tile's start and end, as so much more of K


_SPLIT3 = [
    RatedTile(Tile(128, 128, 64, 8, 3), 0.77, 0.77, 48),
    RatedTile(Tile(128, 64, 32, 4, 3), 0.69, 0.51, 12),
    RatedTile(Tile(64, 128, 32, 4, 3), 0.62, 0.47, 16),
    RatedTile(Tile(64, 64, 32, 4, 3), 0.56, 0.36, 12),
    RatedTile(Tile(128, 32, 32, 4, 3), 0.49, 0.30, 16),
    RatedTile(Tile(64, 32, 64, 4, 3), 0.48, 0.33, 24),
    RatedTile(Tile(128, 16, 32, 4, 3), 0.31, 0.22, 16),
    RatedTile(Tile(64, 16, 64, 4, 3), 0.30, 0.20, 24),
    RatedTile(Tile(32, 16, 128, 4, 3), 0.15, 0.12, 24),
    RatedTile(Tile(16, 16, 32, 1, 2), 0.09, 0.04, 16),
]
_FLOAT64 = [
    RatedTile(Tile(64, 128, 16, 4, 3), 0.42, 0.33, 16),
    RatedTile(Tile(128, 64, 16, 4, 3), 0.415, 0.33, 8),
    RatedTile(Tile(64, 64, 16, 4, 3), 0.39, 0.25, 8),
    RatedTile(Tile(128, 32, 16, 4, 3), 0.38, 0.24, 8),
    RatedTile(Tile(64, 16, 16, 4, 3), 0.19, 0.09, 8),
    RatedTile(Tile(32, 32, 16, 2, 3), 0.22, 0.08, 8),
    RatedTile(Tile(16, 16, 16, 1, 2), 0.11, 0.03, 8),
]
_HALF = [
    RatedTile(Tile(128, 256, 64, 8, 3), 5.8, 5.8, 200),
    RatedTile(Tile(128, 128, 64, 4, 3), 5.1, 4.4, 80),
    RatedTile(Tile(128, 64, 64, 4, 3), 3.6, 2.6, 32),
    RatedTile(Tile(64, 64, 64, 4, 3), 2.8, 1.7, 16),
    RatedTile(Tile(128, 32, 64, 4, 3), 2.2, 1.4, 16),
    RatedTile(Tile(256, 32, 32, 4, 3), 2.1, 1.4, 16),
    RatedTile(Tile(128, 16, 64, 4, 3), 1.2, 0.7, 16),
    RatedTile(Tile(64, 16, 128, 4, 3), 1.0, 0.6, 16),
    RatedTile(Tile(16, 16, 32, 1, 2), 0.3, 0.1, 16),
]
# Plain multiply-adds, for GPUs without fast TF32, on which nothing was measured.
_IEEE = [
    RatedTile(Tile(128, 128, 16, 8, 3), 0.33, 0.30, 16),
    RatedTile(Tile(64, 64, 16, 4, 3), 0.27, 0.18, 8),
    RatedTile(Tile(64, 16, 32, 4, 3), 0.13, 0.08, 8),
    RatedTile(Tile(32, 16, 32, 4, 2), 0.08, 0.05, 8),
    RatedTile(Tile(16, 16, 16, 1, 2), 0.05, 0.02, 8),
]
# The speed of one TF32 product over 3xTF32's three. On an H100 the prototype's best were 373 and 105 TFLOP/s.
_TF32_SPEEDUP = 3.4
_TF32_RAMP = 3  # a tile's start and end take as long as before, which is worth more terms; not measured
_TF32 = [
    RatedTile(x.tile, _TF32_SPEEDUP * x.full, _TF32_SPEEDUP * x.alone, _TF32_RAMP * x.ramp) for x in _SPLIT3
]
# From one figure: at 4096 cubed this gives 194 TFLOP/s, where the prototype had 198.
PLANES = RatedTile(Tile(128, 128, 64, 8, 3), 1.55, 1.55, 96)
TMA_TILES = [Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3)]  # only for tuning

# With so few terms the output is the cost, and small blocks overlap each other's stores. The tiles are the
# prototype's fastest on such steps.
SHORT_SUM = 32
_SHORT_SUM_TILE = Tile(64, 64, 32, 4)
_SHORT_SUM_TILE_FLOAT64 = Tile(32, 64, 32, 2)
_SHORT_SUM_ALONE = 3  # how much slower one such block is with no others to overlap; not measured

_MOST_PADDING = 1.3  # a tile is made half as deep if it pads the sum this much more; not measured
_STAGES = 3  # as most tiles of the tables have
# Outputs for each thread: 3xTF32's accumulator and its step's product then take half of the registers.
_MANY_OUTPUTS = 64
_SPARE_SHARED_BYTES = 1024  # a margin for what Triton keeps there beside the tiles


def rated_tiles(compute: str, method: str, n: int, k: int) -> Iterator[RatedTile]:
    """Yield the tiles to consider for a product with `n` columns and `k` terms."""
    table = table_for(compute, method)
    short = _SHORT_SUM_TILE_FLOAT64 if compute == "float64" else _SHORT_SUM_TILE
    if k <= SHORT_SUM and n > short.n // 2 and method != "ieee":
        depth = max(LEAST_DOT_SIDE, power_of_two(k))
        best_rate = table[0].full
        yield RatedTile(short._replace(k=depth), best_rate, best_rate / _SHORT_SUM_ALONE, ramp=0)
        table = [x for x in table if x.tile.m * x.tile.n < short.m * short.n]  # it replaces the larger ones
    for rated in table:
        yield rated._replace(tile=_for_sum(rated.tile, k))


def table_for(compute: str, method: str) -> list[RatedTile]:
    """Return the tiles of a dtype and a method, the fastest first."""
    if method == "native":
        return _FLOAT64 if compute == "float64" else _HALF
    return {"split3": _SPLIT3, "tf32": _TF32, "ieee": _IEEE}[method]


def speed_of(compute: str, method: str, gpu: Gpu) -> float:
    """Return how many times faster than their table's rates these tiles run on a GPU."""
    if method == "native":
        return gpu.speed("float64_tensor" if compute == "float64" else "half")
    return gpu.speed({"split3": "tf32", "tf32": "tf32", "ieee": "float32", "planes": "half"}[method])


def _for_sum(tile: Tile, k: int) -> Tile:
    """Fit a tile to `k` terms: shallower if that pads much less, and with no pipeline for a single step."""
    depth = tile.k
    while depth > LEAST_DOT_SIDE and round_up(k, depth) > _MOST_PADDING * round_up(k, depth // 2):
        depth //= 2
    return tile._replace(k=depth, stages=1 if k <= depth else tile.stages)


def shared_bytes(tile: Tile, row_bytes: int, column_bytes: int, method: str, gpu: Gpu) -> int:
    """Return a block's shared memory, given the bytes that each side loads for one element."""
    stage = tile.k * (tile.m * row_bytes + tile.n * column_bytes)
    total = tile.stages * stage
    if method == "split3":  # the columns' high and low parts go back to shared memory, in place of a stage
        both_parts = 2 * tile.k * tile.n * itemsize("float32")
        total += max(0, both_parts - stage)
    if method == "planes" and gpu.capability >= 100:  # Blackwell keeps one more stage in flight
        total += stage
    if method == "tma":  # the output tile leaves from shared memory while the next is loaded
        total += tile.m * tile.n * itemsize("float16")
    return total + _SPARE_SHARED_BYTES


def within_shared_memory(tile: Tile, row_bytes: int, column_bytes: int, method: str, gpu: Gpu) -> Tile | None:
    """Return the tile, made shallower if it must be to fit the device, or None if no depth fits."""
    while shared_bytes(tile, row_bytes, column_bytes, method, gpu) > gpu.shared_bytes:
        if tile.k == LEAST_DOT_SIDE:
            return None
        tile = tile._replace(k=tile.k // 2)
    return tile


def within_registers(tile: Tile, compute: str, method: str, gpu: Gpu) -> Tile:
    """Return the tile, made shallower or given more warps where it would otherwise spill."""
    outputs = tile.m * tile.n // (WARP * tile.warps)  # of each thread
    if method == "split3" and not gpu.model.shared_operands and outputs >= _MANY_OUTPUTS:
        # Both parts of both operands lie in registers too. A sum that was one step now needs a pipeline.
        return tile._replace(k=LEAST_DOT_SIDE, stages=_STAGES)
    if compute == "float64" and not gpu.float64_tensor_cores and tile.stages == 1:
        # With no loop, a thread loads all terms of its rows and columns at once.
        return tile._replace(k=LEAST_DOT_SIDE, warps=2 * tile.warps, stages=_STAGES)
    return tile


def register_limit(compute: str, method: str, gpu: Gpu) -> int | None:
    """Return the registers that ptxas may use, or None to leave that to it.

    Left to itself, it spills in the main loop to fit one more block: in float64's narrow tiles, which need a
    little over 128 registers, and in 3xTF32's on Blackwell.
    """
    return ALL_REGISTERS if compute == "float64" or (method == "split3" and gpu.capability >= 100) else None


def compute_seconds(rated: RatedTile, blocks: int, k: int, gpu: Gpu) -> float:
    """Return the time of `blocks` blocks that each sum `k` terms, if memory were no limit."""
    tile = rated.tile
    terms = round_up(k, tile.k) + rated.ramp
    teraflops = 2e-12 * tile.m * tile.n * terms  # in one block; a multiply-add counts as two
    busiest = ceil_div(blocks, gpu.multiprocessors)  # the most blocks that one multiprocessor gets
    return teraflops * max(1 / rated.alone, busiest / rated.full)


# Penalties for poor layouts. One of 0.5 makes the kernel take half as long again.

# An operand that is contiguous along the wrong axis. The figures are the prototype's, on Hopper.
_TF32_TRANSPOSE_PENALTY = 3.2  # it is loaded 4 bytes at a time unless K is fastest: 88 TFLOP/s against 373
_SPLIT3_TRANSPOSE_PENALTY = 0.3  # the right operand is transposed in registers: 73 TFLOP/s against 105
_BANK_CONFLICT_PENALTY = 3.1  # see `packs_along_free`: 3,594 us against 874 on `proj_out`

# No measurement is on record for the rest.
_TRANSPOSE_PENALTY = 0.04  # other 32-bit and 64-bit tiles leave shared memory in narrower loads
DIVISION_PENALTY = 0.05  # summed modes that do not merge cost a division in each step
COMPUTED_PENALTY = 0.5  # the tensor cores wait while a tile passes through registers
_WORST_SECTOR_PENALTY = 4  # for runs that leave most of each sector unused
_SHORT_RUN_PENALTY = 0.1  # for runs along the free modes that are shorter than a cache line
_FLOAT64_NARROW_PENALTY = 0.05  # its arithmetic is slow enough to hide more loads
_HALF_WIDTH_PENALTY = 0.5  # for loads of 8 bytes in place of 16
_NARROW_PENALTY = 1.5  # for narrower ones still
_THIN_TILE = 32  # the longest side of a tile that is taken to wait for memory, and not for arithmetic
_THIN_TILE_RELIEF = 3  # by which narrow loads then matter less


class StoreWaste(NamedTuple):
    """The cost of each contiguous run of stores beyond its own bytes, as a number of extra bytes.

    With `aligned=37`, an output stored in runs of 128 bytes takes 37 / 128 longer to write.
    """

    aligned: float
    ragged: float  # where a short run ends inside a sector, which the memory must then read back


# Estimates, and not fitted: `python -m benchmarks.fit` finds that the prototype's times determine neither.
STORE_WASTE = StoreWaste(aligned=37, ragged=144)
_LONG_RUN_BYTES = 256  # from here on, a ragged end is not told apart; not measured
_WORST_STORE_PENALTY = 8  # not measured


def store_penalty(run_bytes: int, waste: StoreWaste = STORE_WASTE) -> float:
    """Return the penalty for short runs of stores, on the time that a contiguous write would take."""
    ragged = run_bytes % SECTOR_BYTES != 0 and run_bytes < _LONG_RUN_BYTES
    wasted_bytes = waste.ragged if ragged else waste.aligned
    return min(_WORST_STORE_PENALTY, wasted_bytes / run_bytes)


def narrowness_penalty(found: Access, compute: str, other_size: int, other_side: int) -> float:
    """Return the penalty for an operand's short runs or narrow loads. Its tile's free axis is first.

    The other operand has `other_size` free indices, of which a tile takes `other_side`.
    """
    if found.run_bytes < SECTOR_BYTES:
        overfetch = SECTOR_BYTES / found.run_bytes
        return min(_WORST_SECTOR_PENALTY, overfetch / 2)  # it is one of two operands
    if found.vector_bytes < ALIGNMENT:
        if compute == "float64":
            penalty = _FLOAT64_NARROW_PENALTY
        elif found.vector_bytes == ALIGNMENT // 2:
            penalty = _HALF_WIDTH_PENALTY
        else:
            penalty = _NARROW_PENALTY
        # An operand that is read once waits for memory, however many instructions its loads take.
        read_once = other_size <= other_side <= _THIN_TILE
        return penalty / _THIN_TILE_RELIEF if read_once else penalty
    along_free = found.fast == 0
    return _SHORT_RUN_PENALTY if along_free and found.run_bytes < LINE_BYTES else 0.0


def direction_penalty(side: int, found: Access, compute: str, method: str, gpu: Gpu) -> float:
    """Return the penalty for an operand that is contiguous along the wrong axis of its tile.

    The tile's free axis is first.
    """
    along_sum = found.fast == 1
    if packs_along_free(side, method):
        return _BANK_CONFLICT_PENALTY if along_sum else 0.0
    if along_sum or compute in HALF_TYPES or method == "ieee":
        return 0.0
    if method == "tf32" and gpu.model.shared_operands:
        return _TF32_TRANSPOSE_PENALTY
    if method == "split3" and side == COLUMNS:
        return _SPLIT3_TRANSPOSE_PENALTY
    return _TRANSPOSE_PENALTY
