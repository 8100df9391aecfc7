"""Choose and launch the complex64 product whose batch is the fastest in memory, on tensor cores."""

from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.rounding import ceil_div, round_up
from ...planner.steps.contraction import Contraction
from ...planner.target import real_products
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, Tile, Timed
from ..gpu import ALL_REGISTERS, LEAST_DOT_SIDE, Gpu
from ..launch import KernelView, Launch, RuntimeInt, Type, variable
from ..modes import PAIR, scalars, size_of
from ..views import numbers_view, view
from .lanes import L2_BYTES_PER_SECOND, batch_is_fastest, operand_view

_DTYPE = "complex64"
# A warp's accumulators, the products that join them and its operands just fit its registers. Four products
# are the fewest that fill a sector, and each one more would add to the bank conflicts.
_TILE = Tile(32, 32, 4, warps=4, stages=4)
_RESIDENT_BLOCKS = 2  # whose registers fit a multiprocessor
_STEP_TERMS = LEAST_DOT_SIDE // 2  # the shallowest dot that compiles, since each term has two parts
_RAMP_TERMS = 2 * _STEP_TERMS  # a tile's first loads and its stores, as this many more terms; not measured
# Real multiply-adds, for one multiprocessor of an H100: a third of its TF32 rate at 1.755 GHz. Under half of
# that is counted, since only `wgmma` reaches the full rate and a warp's own product cannot use it. Not
# measured.
_MULTIPLY_ADDS_PER_SECOND = 2.7e11


class WarpsViews(NamedTuple):
    """The step's three tensors."""

    a: KernelView  # by row, term and batch
    b: KernelView  # by column, term and batch
    target: KernelView  # by row, column and batch


class WarpsTiling(NamedTuple):
    """The division of products into blocks.

    1024 products of 64 x 128, with a `Tile(32, 32, 4, warps=4)`, are 256 runs of 4 products. Each run has
    2 x 4 tiles, and each of those is a block.
    """

    m: int  # the sides of a warp's tile
    n: int
    k: int  # terms in each step
    products: int  # indices of the batch in one block
    width_a: int  # scalars in one load of each operand
    width_b: int
    tiles_m: RuntimeInt  # tiles along each side of a product
    tiles_n: RuntimeInt
    terms: RuntimeInt  # in each sum
    index_type: Type


def choices(contraction: Contraction, gpu: Gpu) -> list[KernelVerdict]:
    """Return the `warps` kernel's timed choice, or why it cannot run this step.

    Real numbers gain nothing here, since `lanes` then waits only for its loads.
    """
    is_complex64 = [x.dtype for x in contraction.tensors] == [_DTYPE] * 3 and contraction.compute == "float32"
    if not (is_complex64 and batch_is_fastest(contraction)):
        return [
            Excluded("warps", "needs complex64 tensors whose batch is their fastest axis", is_obvious=True)
        ]
    if not gpu.fast_tf32:
        return [Excluded("warps", "needs a GPU whose TF32 is fast")]
    if not gpu.rearranges_in_registers:
        return [Excluded("warps", "needs a Triton older than 3.8")]
    batch, m, n, k = contraction.matrix_sizes
    tile = _TILE
    blocks = ceil_div(batch, tile.k) * ceil_div(m, tile.m) * ceil_div(n, tile.n)
    busiest = round_up(ceil_div(blocks, gpu.multiprocessors), _RESIDENT_BLOCKS)  # on one multiprocessor
    terms = busiest * tile.k * (round_up(k, _STEP_TERMS) + _RAMP_TERMS)  # that it adds to a tile
    cache = terms * (tile.m + tile.n) * itemsize(_DTYPE) / L2_BYTES_PER_SECOND
    memory = gpu.target.memory_seconds(contraction.traffic)
    arithmetic = (
        terms * tile.m * tile.n * real_products(_DTYPE) / _MULTIPLY_ADDS_PER_SECOND / gpu.speed("tf32")
    )
    return [Timed(gpu.target.overlapped(arithmetic, max(cache, memory)), Choice("warps", tile))]


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    a, b, output = (scalars(x, slot) for slot, x in enumerate(contraction.tensors))
    batch, m, n, k = map(builder.order, contraction.groups)
    batch_scalars = [*builder.order([PAIR]), *batch]
    # What comes of clamped rows or products is never stored. Terms past the end must be 0.
    views = WarpsViews(
        view(a, [m, k, batch_scalars], clamped=[0, 2]),
        view(b, [n, k, batch_scalars], clamped=[0, 2]),
        view(output, [m, n, batch_scalars]),
    )
    numbers = WarpsViews(
        operand_view(a, [m, k, batch], contraction.operands[0].conjugate),
        operand_view(b, [n, k, batch], contraction.operands[1].conjugate),
        numbers_view(output, [m, n, batch]),
    )
    tile = choice.tile
    tiles_m, tiles_n = ceil_div(size_of(m), tile.m), ceil_div(size_of(n), tile.n)
    tiling = WarpsTiling(
        tile.m,
        tile.n,
        _STEP_TERMS,
        products=tile.k,
        width_a=views.a.pointer.multiple // itemsize(a.dtype),
        width_b=views.b.pointer.multiple // itemsize(b.dtype),
        tiles_m=variable(tiles_m),
        tiles_n=variable(tiles_n),
        terms=variable(size_of(k)),
        index_type=builder.index_type([a, b, output], [batch_scalars, m, n, k]),
    )
    grid = ceil_div(size_of(batch), tile.k) * tiles_m * tiles_n, 1
    name = f"warps_{contraction.compute}_{tile.m}x{tile.n}x{tile.k}"
    resources = tile.warps, tile.stages, gpu.shared_bytes, ALL_REGISTERS
    builder.add(Launch("matmul.warps_kernel.warps", name, grid, (views, numbers, tiling), *resources))
