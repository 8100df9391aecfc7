"""Launches of the product whose batch is the fastest in memory, as in a Fourier neural operator."""

from math import hypot
from typing import NamedTuple

from ...planner.cost import BYTES_PER_SECOND
from ...planner.dtypes import accumulator, is_complex, itemsize
from ...planner.steps.contraction import Contraction
from ..choice import Choice, Tile
from ..gpu import Gpu
from ..launch import Launch, Type, Variable, View, variable
from ..views import (
    NEGATE_IMAGINARY,
    PAIR,
    Builder,
    Order,
    Tensor,
    ceil_div,
    power_of_two,
    runs,
    scalar_type,
    scalars,
    size_of,
    view,
)

_WARP = 32
_SIDE = 8  # the longest side of a thread's patch
_PATCH_BYTES = 512  # half of a thread's registers
_ELEMENT_BYTES = 8  # at least, for each element of the patch: narrower numbers go two to a thread
_WARPS = 8  # that fit a multiprocessor with such patches
_LONGEST_FLOAT32_SUM = 256  # terms are added one after another, and more would lose float32's accuracy
# For one multiprocessor of an H100. These are its widths at 1.755 GHz less a margin, not measurements.
_L2_BYTES_PER_SECOND = 4e10
_MULTIPLY_ADDS_PER_SECOND = {"float32": 1.7e11, "float64": 0.85e11}


class Tiling(NamedTuple):
    m: int  # the sides of a thread's patch
    n: int
    warps_m: int  # patches along each side of a block's tile
    warps_n: int
    lanes: int  # indices of the batch in one block
    tiles_m: Variable
    tiles_n: Variable
    terms: Variable
    complex: bool
    index_type: Type


def _number_bytes(contraction: Contraction) -> int:
    """Of one total."""
    return itemsize(accumulator(contraction.compute)) * (2 if is_complex(contraction.output.dtype) else 1)


def _patch(contraction: Contraction, rows: int, columns: int) -> tuple[int, int]:
    """The largest that a thread can hold, within so many rows and columns."""
    area = _PATCH_BYTES // max(_ELEMENT_BYTES, _number_bytes(contraction))
    across = min(_SIDE, columns)
    return min(_SIDE, rows, area // across), across


def _tile(contraction: Contraction) -> Tile:
    """As square as the product allows, since that reads the least from L2."""
    _, m, n, _ = (power_of_two(contraction.size(modes)) for modes in contraction.groups)
    (rows, columns), warps = _patch(contraction, m, n), 1
    while warps < _WARPS and (rows < m or columns < n):
        if rows < m and (rows <= columns or columns == n):
            rows *= 2
        else:
            columns *= 2
        warps *= 2
    return Tile(rows, columns, _WARP * max(1, _ELEMENT_BYTES // _number_bytes(contraction)), warps)


def choices(contraction: Contraction, gpu: Gpu) -> list[tuple[float, Choice]]:
    """With its estimated seconds; none unless a warp's accesses along the batch are contiguous."""
    if len(contraction.operands) != 2 or not _batch_is_fastest(contraction):
        return []
    batch, m, n, k = map(contraction.size, contraction.groups)
    halves = 2 if is_complex(contraction.output.dtype) else 1
    if contraction.compute == "float32" and k * halves > _LONGEST_FLOAT32_SUM:
        return []

    tile = _tile(contraction)
    blocks = ceil_div(batch, tile.k) * ceil_div(m, tile.m) * ceil_div(n, tile.n)
    turns = ceil_div(blocks * tile.warps, _WARPS * gpu.multiprocessors) * _WARPS // tile.warps
    terms = turns * tile.k * (k + 1)  # that the busiest multiprocessor adds to a tile, the first all zeros
    a, b = (itemsize(x.dtype) for x in contraction.operands)
    cache = terms * (tile.m * a + tile.n * b) / _L2_BYTES_PER_SECOND
    rate = _MULTIPLY_ADDS_PER_SECOND[accumulator(contraction.compute)]
    arithmetic = terms * tile.m * tile.n * halves**2 / rate
    return [(hypot(arithmetic, max(cache, contraction.traffic / BYTES_PER_SECOND)), Choice("lanes", tile))]


def _batch_is_fastest(contraction: Contraction) -> bool:
    batch = Builder(contraction).order(contraction.groups.batch)  # modes are sorted from the output's fastest
    for x in contraction.tensors:
        extent, stride = runs(Tensor(0, x.dtype, dict(enumerate(x.strides))), batch)[0]
        if stride != 1 or extent < _WARP // 2:
            return False
    return True


def lower(builder: Builder, contraction: Contraction, choice: Choice) -> None:
    a, b, output = (scalars(x, slot) for slot, x in enumerate(contraction.tensors))
    batch, m, n, k = map(builder.order, contraction.groups)
    tile = choice.tile

    def with_halves(tensor: Tensor, orders: list[Order]) -> list[Order]:
        return [*orders, builder.order([PAIR])] if PAIR in tensor.strides else orders

    def operand(tensor: Tensor, free: Order, conjugate: bool) -> View:
        orders = with_halves(tensor, [free, k, batch])
        made = view(tensor, orders, unmasked=[1, 3][: len(orders) - 2], clamped=[0, 2])
        return made._replace(signs=NEGATE_IMAGINARY if conjugate else 0)

    stored = with_halves(output, [m, n, batch])
    tiles_m, tiles_n = ceil_div(size_of(m), tile.m), ceil_div(size_of(n), tile.n)
    index = builder.index_type([a, b, output], [batch, m, n, k])
    rows, columns = _patch(contraction, tile.m, tile.n)
    counts = variable(tiles_m), variable(tiles_n), variable(size_of(k))
    warps = tile.m // rows, tile.n // columns
    arguments = (
        operand(a, m, contraction.operands[0].conjugate),
        operand(b, n, contraction.operands[1].conjugate),
        view(output, stored, unmasked=range(3, len(stored))),
        Tiling(rows, columns, *warps, tile.k, *counts, PAIR in output.strides, index),
        scalar_type(accumulator(contraction.compute)),
    )
    grid = ceil_div(size_of(batch), tile.k) * tiles_m * tiles_n, 1
    name = f"lanes_{contraction.compute}_{tile.m}x{tile.n}x{tile.k}"
    builder.add(Launch("matmul.lanes_kernel.lanes", name, grid, arguments, tile.warps))
