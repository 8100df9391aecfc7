"""The matmul's tiles, and the time that each would take.

Rates are TFLOP/s for one multiprocessor of an H200, fitted to tests/data/measured. Other GPUs use the
same table within their shared memory.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ..choice import Tile
from ..gpu import Gpu
from ..views import ceil_div, power_of_two


class Rated(NamedTuple):
    tile: Tile
    full: float  # with as many blocks as the multiprocessor holds
    alone: float  # with one
    ramp: int  # a tile's start and end, as so much more of K


_SPLIT3 = [
    Rated(Tile(128, 128, 64, 8, 3), 0.77, 0.77, 48),
    Rated(Tile(128, 64, 32, 4, 3), 0.69, 0.51, 12),
    Rated(Tile(64, 128, 32, 4, 3), 0.62, 0.47, 16),
    Rated(Tile(64, 64, 32, 4, 3), 0.56, 0.36, 12),
    Rated(Tile(128, 32, 32, 4, 3), 0.49, 0.30, 16),
    Rated(Tile(64, 32, 64, 4, 3), 0.48, 0.33, 24),
    Rated(Tile(128, 16, 32, 4, 3), 0.31, 0.22, 16),
    Rated(Tile(64, 16, 64, 4, 3), 0.30, 0.20, 24),
    Rated(Tile(32, 16, 128, 4, 3), 0.15, 0.12, 24),
    Rated(Tile(16, 16, 32, 1, 2), 0.09, 0.04, 16),
]
_FLOAT64 = [
    Rated(Tile(64, 128, 16, 4, 3), 0.42, 0.33, 16),
    Rated(Tile(128, 64, 16, 4, 3), 0.415, 0.33, 8),
    Rated(Tile(64, 64, 16, 4, 3), 0.39, 0.25, 8),
    Rated(Tile(128, 32, 16, 4, 3), 0.38, 0.24, 8),
    Rated(Tile(64, 16, 16, 4, 3), 0.19, 0.09, 8),
    Rated(Tile(32, 32, 16, 2, 3), 0.22, 0.08, 8),
    Rated(Tile(16, 16, 16, 1, 2), 0.11, 0.03, 8),
]
_HALF = [
    Rated(Tile(128, 256, 64, 8, 3), 5.8, 5.8, 200),
    Rated(Tile(128, 128, 64, 4, 3), 5.1, 4.4, 80),
    Rated(Tile(128, 64, 64, 4, 3), 3.6, 2.6, 32),
    Rated(Tile(64, 64, 64, 4, 3), 2.8, 1.7, 16),
    Rated(Tile(128, 32, 64, 4, 3), 2.2, 1.4, 16),
    Rated(Tile(256, 32, 32, 4, 3), 2.1, 1.4, 16),
    Rated(Tile(128, 16, 64, 4, 3), 1.2, 0.7, 16),
    Rated(Tile(64, 16, 128, 4, 3), 1.0, 0.6, 16),
    Rated(Tile(16, 16, 32, 1, 2), 0.3, 0.1, 16),
]
# Plain multiply-adds, for GPUs without fast TF32. Not measured.
_IEEE = [
    Rated(Tile(128, 128, 16, 8, 3), 0.33, 0.30, 16),
    Rated(Tile(64, 64, 16, 4, 3), 0.27, 0.18, 8),
    Rated(Tile(64, 16, 32, 4, 3), 0.13, 0.08, 8),
    Rated(Tile(32, 16, 32, 4, 2), 0.08, 0.05, 8),
    Rated(Tile(16, 16, 16, 1, 2), 0.05, 0.02, 8),
]
_TF32 = [Rated(x.tile, 3.4 * x.full, 3.4 * x.alone, 3 * x.ramp) for x in _SPLIT3]
PLANES = Rated(Tile(128, 128, 64, 8, 3), 1.55, 1.55, 96)
TMA_TILES = [Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3)]

# Where K is at most 32 the output is the cost, and small blocks overlap each other's stores.
_SHORT_SUM = {"float64": Tile(32, 64, 32, 2)}
_SHORT_SUM_DEFAULT = Tile(64, 64, 32, 4)


def rated_tiles(compute: str, method: str, n: int, k: int) -> Iterator[Rated]:
    table = {"split3": _SPLIT3, "tf32": _TF32, "ieee": _IEEE}.get(method) or (
        _FLOAT64 if compute == "float64" else _HALF
    )
    if k <= 32 and n > 32 and method != "ieee":
        short = _SHORT_SUM.get(compute, _SHORT_SUM_DEFAULT)
        yield Rated(short._replace(k=max(16, power_of_two(k))), table[0].full, table[0].full / 3, 0)
        table = [x for x in table if x.tile.m * x.tile.n < short.m * short.n]
    for rated in table:
        tile = rated.tile
        # A shallower tile where that pads the sum by much less; no more stages than steps.
        depth = tile.k
        while depth > 16 and ceil_div(k, depth) * depth > 1.3 * ceil_div(k, depth // 2) * (depth // 2):
            depth //= 2
        yield rated._replace(tile=tile._replace(k=depth, stages=1 if k <= depth else tile.stages))


def shared_bytes(tile: Tile, row_bytes: int, column_bytes: int, method: str, gpu: Gpu) -> int:
    """A block's shared memory, given the bytes that each side loads for one element."""
    stages = tile.stages * tile.k * (tile.m * row_bytes + tile.n * column_bytes)
    if method == "split3":  # the columns' two halves go back to shared memory, in place of a stage
        stages += tile.k * max(0, 8 * tile.n - tile.m * row_bytes - tile.n * column_bytes)
    if method == "planes" and gpu.capability >= 100:  # Blackwell keeps one more stage in flight
        stages += stages // tile.stages
    if method == "tma":  # the output tile leaves from shared memory while the next is loaded
        stages += 2 * tile.m * tile.n
    return stages + 1024


def fitted(tile: Tile, row_bytes: int, column_bytes: int, method: str, gpu: Gpu) -> Tile | None:
    """The tile, made shallower if that is needed to fit the device's shared memory."""
    while shared_bytes(tile, row_bytes, column_bytes, method, gpu) > gpu.shared_bytes:
        if tile.k == 16:
            return None
        tile = tile._replace(k=tile.k // 2)
    return tile


def compute_seconds(rated: Rated, blocks: int, k: int, gpu: Gpu) -> float:
    """For so many blocks that each sum `k` terms."""
    tile = rated.tile
    flops = 2e-12 * tile.m * tile.n * (ceil_div(k, tile.k) * tile.k + rated.ramp)
    return flops * max(1 / rated.alone, ceil_div(blocks, gpu.multiprocessors) / rated.full)
