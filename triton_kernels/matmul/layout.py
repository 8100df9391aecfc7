"""The order of a matmul's modes, which decides how well each tensor's tiles move through memory."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import HALVES, itemsize
from ...planner.steps.contraction import ALIGNMENT
from ..choice import Choice
from ..product import Product, Side, pinned
from ..views import Builder, Order, Tensor, ceil_div, interleave, runs, size_of, vector_width

_LEAST_ASYNC_BYTES = 4  # `cp.async` copies 4, 8 or 16
_SKEW_PADDING = 1.02  # narrow stores are a few in a hundred of a large product's instructions


class Free(NamedTuple):
    """A group of free modes. Its first `mixed` parts may be stored in another order than they are loaded."""

    loaded: Order
    stored: Order
    mixed: int


class Orders(NamedTuple):
    batch: Order
    m: Free
    n: Free
    k: Order


class Access(NamedTuple):
    """How a tile of a tensor lies in memory."""

    fast: int | None  # the tile's axis along which it is contiguous
    vector_bytes: int  # in one load or store
    run_bytes: int  # that are contiguous and all within the tile


def packs_along_free(side: int, method: str) -> bool:
    """Whether an operand is packed with its free modes fastest, and not its summed ones.

    Without tensor cores, a warp reads neighbouring columns of the right operand from shared memory that is
    not swizzled. With the summed modes fastest, all of its lanes would wait for the same bank.
    """
    return side == 1 and method == "ieee"


def rows_pass_through_registers(product: Product, choice: Choice, orders: Orders) -> bool:
    """Whether a half-type or TF32 product's left operand cannot go straight to shared memory and be used.

    split3 is left out: its steps end with an addition, which waits for the tensor cores anyway.
    """
    if not (product.compute in HALVES or choice.method == "tf32"):
        return False
    rows = product.rows
    if choice.pack[0] or rows.is_computed(product.compute, packed=False):
        return rows.is_computed(product.compute, choice.pack[0])
    found = access(rows.addressed, orders.batch, [orders.m.loaded, orders.k], (choice.tile.m, choice.tile.k))
    return found.vector_bytes < _LEAST_ASYNC_BYTES or (choice.method == "tf32" and found.fast != 1)


def skew_for(product: Product, choice: Choice, orders: Orders) -> int:
    """How far apart a tile's rows must be for wide stores into rows of an odd length, or 1 for no skew.

    Packed operands can give any rows and columns. Wider types than the halves store wide enough as it is.
    """
    output, tile, (m, n) = product.output, choice.tile, (orders.m.stored, orders.n.stored)
    simple = all(choice.pack) and choice.shares == 1 and not (choice.relay or product.factors)
    if not (simple and product.compute in HALVES and output.dtype in HALVES):
        return 1
    skew, rows, columns = ALIGNMENT // itemsize(output.dtype), size_of(m), size_of(n)
    matrices = len(runs(output, m)) == 1 and runs(output, n) == [(columns, 1)]
    narrow = access(output, orders.batch, [m, n], tile).vector_bytes <= 4
    # The rows must fill `skew` tiles at a time as well as they fill one, and the last tile stays narrow.
    no_more_tiles = skew * ceil_div(rows, skew * tile.m) <= _SKEW_PADDING * ceil_div(rows, tile.m)
    return skew if matrices and narrow and no_more_tiles and columns > 2 * tile.n else 1


def orders_for(builder: Builder, product: Product, choice: Choice) -> Orders:
    """Each group follows the tensors that are used in place, since a packed one takes any order."""
    sides, output = (product.rows, product.columns), product.output
    direct = [side for side, pack in zip(sides, choice.pack) if not pack]
    # The sum follows an operand that is contiguous along it, or else the larger.
    lead = max(
        direct or sides,
        key=lambda side: (
            bool(direct) and 1 in (side.tensor.stride(mode) for mode in product.summed),
            size_of(builder.order(side.free)),
        ),
    )
    return Orders(
        builder.order(output.fastest_first(product.batch)),
        _free(builder, product.rows, output, choice.pack[0], choice.relay, choice.tile.m),
        _free(builder, product.columns, output, choice.pack[1], choice.relay, choice.tile.n),
        builder.order(pinned(lead.tensor.fastest_first(product.summed))),
    )


def _free(builder: Builder, side: Side, output: Tensor, packed: bool, relay: bool, room: int) -> Free:
    if packed or relay or not side.is_plain:
        order = builder.order(pinned((side.tensor if relay else output).fastest_first(side.free)))
        return Free(order, order, 0)
    modes = builder.order(side.free)
    loaded, mixed = interleave(modes, side.tensor, output, room)
    stored = sorted(loaded[:mixed], key=lambda part: output.stride(part.mode) * part.step)
    return Free(loaded, stored + loaded[mixed:], mixed)


def access(tensor: Tensor, batch: Order, orders: Sequence[Order], sides: Sequence[int]) -> Access:
    """For a tile with these sides along two orders."""
    axes = [runs(tensor, order) for order in orders]
    fast, width = vector_width(tensor, [*axes, runs(tensor, batch)])
    inside = []
    for axis, room in zip(axes, sides):
        for extent, stride in axis:
            if room > 1:
                inside.append((stride, min(extent, room)))
            room //= extent
    run = 1
    for stride, extent in sorted(inside):
        run *= extent if stride == run else 1
    size = itemsize(tensor.dtype)
    return Access(None, size, run * size) if fast in (None, 2) else Access(fast, width * size, run * size)
