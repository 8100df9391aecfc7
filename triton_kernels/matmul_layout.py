"""The order of a matmul's modes, which decides how well each tensor's tiles move through memory."""

from collections.abc import Sequence
from typing import NamedTuple

from ..planner.dtypes import itemsize
from .choice import Choice
from .product import Product, Side, pinned
from .views import Builder, Order, Tensor, interleave, runs, size_of, vector_width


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
