"""Launches of the kernel that applies a tiny matrix, such as a quantum gate, to a large tensor."""

from math import gcd
from typing import NamedTuple

from ...planner.cost import kernel_for
from ...planner.dtypes import accumulator, itemsize
from ...planner.steps.contraction import Contraction
from ..choice import Choice, Demand, Tile
from ..gpu import Gpu
from ..launch import Launch, Type, Variable, variable
from ..product import Product, number_type, pinned, product_of
from ..views import Builder, Order, Tensor, ceil_div, runs, scalar_type, size_of, view

_LONGEST_SIDE = 8  # of the small matrix, as reals
_FEWEST_OWN_ROWS = 256  # with fewer rows for each matrix, a block takes the rows of several
_FEWEST_FOLDED_ROWS = 16  # so that most of a warp's lanes still load the same entry
_MOST_FOLDED_ENTRIES = 16  # each is then a load for every row, and more would outweigh the rows themselves


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    n_run: int  # columns that are contiguous in the output, and so stored together
    k_run: int
    tiles_m: Variable
    folded: bool  # whether the batch is part of the rows, so that each row looks up its own matrix
    index_type: Type


def _has_a_tiny_side(contraction: Contraction) -> bool:
    batch, m, n, k = map(contraction.size, contraction.groups)
    rows = batch * max(m, n)  # the batch can be folded into them
    return kernel_for(rows, min(m, n), k, number_type(contraction)) == "apply"


def _is_folded(builder: Builder, product: Product) -> bool:
    return bool(product.batch) and size_of(builder.order(product.rows.free)) < _FEWEST_OWN_ROWS


def _orders(builder: Builder, product: Product) -> tuple[Order, Order, Order, Order]:
    large, output = product.rows.tensor, product.output
    batch, rows = product.batch, product.rows.free
    if _is_folded(builder, product):
        batch, rows = (), (*rows, *batch)
    groups = zip((output, large, output, large), (batch, rows, product.columns.free, product.summed))
    batches, m, n, k = (builder.order(pinned(x.fastest_first(modes))) for x, modes in groups)
    return batches, m, n, k


def choices(demand: Demand) -> list[Choice]:
    """The default first; none where the loads or the stores would be scattered."""
    contraction = demand.contraction
    product = product_of(contraction)
    if product is None or not _has_a_tiny_side(contraction):
        return []
    builder = Builder(contraction)
    _, m, n, k = product.sizes(builder)
    swap = n > m
    product, m, n = (product.swapped(), n, m) if swap else (product, m, n)
    if product.factors or product.rows.factors or product.columns.factors or max(n, k) > _LONGEST_SIDE:
        return []
    if _is_folded(builder, product) and (m < _FEWEST_FOLDED_ROWS or n * k > _MOST_FOLDED_ENTRIES):
        return []
    _, rows, columns, summed = _orders(builder, product)
    if not (_is_dense(product.rows.tensor, rows, summed) and _is_dense(product.output, rows, columns)):
        return []
    # About 128 bytes of the large operand in flight for each thread.
    m = max(128, min(1024, (16 << 10) // (itemsize(accumulator(product.compute)) << (k - 1).bit_length())))
    shapes = ((m, 4), (2 * m, 4), (2 * m, 8), (m // 2, 2), (m // 2, 4))
    return [Choice("apply", Tile(m, n, k, warps), swap=swap) for m, warps in shapes]


def _is_dense(tensor: Tensor, rows: Order, short: Order) -> bool:
    """Whether the first few rows, with all of their short axis, fill a 32-byte sector."""
    run = 1
    parts = [(tensor.stride(part.mode), part.extent) for part in (*short, *rows[:4])]
    for stride, extent in sorted(parts):
        run *= extent if stride == run else 1
    return run * itemsize(tensor.dtype) >= 32


def lower(builder: Builder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    product = product_of(contraction)
    assert product is not None
    product = product.swapped() if choice.swap else product
    large, small, output, tile = product.rows, product.columns, product.output, choice.tile
    batch, m, n, k = _orders(builder, product)

    def contiguous(tensor: Tensor, order: Order) -> int:
        extent, stride = runs(tensor, order)[0]
        return gcd(extent, 8) if stride == 1 else 1

    tiles = ceil_div(size_of(m), tile.m)
    index = builder.index_type([large.tensor, small.tensor, output], [batch, m])
    folded = _is_folded(builder, product)
    if folded:
        matrices = view(small.addressed, [m, k, n], unmasked=[1, 2], clamped=[0])
    else:
        matrices = view(small.addressed, [batch, k, n], unmasked=[0, 1, 2])
    stored_together, loaded_together = contiguous(output, n), contiguous(large.addressed, k)
    arguments = (
        large.twisted(view(large.addressed, [batch, m, k], unmasked=[0, 2]), summed_first=False),
        small.twisted(matrices, summed_first=True),
        view(output, [batch, m, n], unmasked=[0, 2]),
        Tiling(*tile[:3], stored_together, loaded_together, variable(tiles), folded, index),
        scalar_type(accumulator(product.compute)),
    )
    name = f"apply_{product.compute}_{tile.m}x{tile.n}x{tile.k}"
    builder.add(Launch("gate.kernel.apply", name, (size_of(batch) * tiles, 1), arguments, tile.warps))
