"""Launches of the persistent matmul, whose tiles move through Hopper's tensor memory accelerator."""

from typing import NamedTuple

from ...planner.dtypes import HALVES
from ...planner.steps.contraction import ALIGNMENT
from ..choice import Choice
from ..gpu import Gpu
from ..launch import Launch, Pointer, Type, Variable, variable
from ..product import Product
from ..views import Builder, ceil_div, pointer, runs
from .launches import Tiling


class Matrices(NamedTuple):
    """A tensor for the TMA: two batch axes, then a matrix whose columns are contiguous."""

    pointer: Pointer
    shape: tuple[Variable, ...]
    strides: tuple[Variable, ...]
    transposed: bool


def _matrices(builder: Builder, product: Product) -> list[Matrices] | None:
    """The three tensors for the TMA, if each is a batch of plain matrices with aligned rows."""
    batch = [*([mode] for mode in product.batch), [], []][:2]
    rows, columns, summed = product.rows.free, product.columns.free, product.summed
    if len(product.batch) > 2 or not len(rows) == len(columns) == len(summed) == 1:
        return None
    found = []
    for tensor, modes in (
        (product.rows.tensor, [rows[0], summed[0]]),
        (product.columns.tensor, [summed[0], columns[0]]),
        (product.output, [rows[0], columns[0]]),
    ):
        transposed = tensor.stride(modes[1]) != 1
        slow, fast = modes[:: -1 if transposed else 1]
        axes = [runs(tensor, builder.order(x))[0] for x in (*batch, [slow])]
        strides = [stride if extent > 1 else 8 for extent, stride in axes]
        if tensor.dtype != product.compute or tensor.stride(fast) != 1 or tensor.alignment < ALIGNMENT:
            return None
        if any(stride <= 0 or stride % 8 for stride in strides):
            return None
        shape = (*(variable(extent) for extent, _ in axes), variable(builder.extents[fast]))
        found.append(Matrices(pointer(tensor, 8), shape, tuple(variable(s, 8) for s in strides), transposed))
    return found


def tma_fits(builder: Builder, product: Product) -> bool:
    plain = not (product.factors or product.rows.factors or product.columns.factors)
    small = max(product.sizes(builder)) < 2**31
    return product.compute in HALVES and plain and small and _matrices(builder, product) is not None


def lower(builder: Builder, product: Product, choice: Choice, gpu: Gpu) -> None:
    batch, m, n, k = product.sizes(builder)
    tile = choice.tile
    tiles_m, tiles_n = ceil_div(m, tile.m), ceil_div(n, tile.n)
    counts = variable(tiles_m), variable(tiles_n), variable(ceil_div(k, tile.k)), variable(batch)
    arguments = (*(_matrices(builder, product) or ()), Tiling(*tile[:3], *counts, 1, Type("int32")))
    grid = min(batch * tiles_m * tiles_n, gpu.multiprocessors), 1
    name = f"tma_{product.compute}_{tile.m}x{tile.n}x{tile.k}"
    builder.add(
        Launch("matmul.tma_kernel.tma", name, grid, arguments, tile.warps, tile.stages, gpu.shared_bytes)
    )
