"""The order of a matmul's modes, which decides how well each tensor's tiles move through memory."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import HALF_TYPES, itemsize
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import ALIGNMENT
from ..builder import LaunchBuilder
from ..choice import Choice
from ..modes import (
    Order,
    Run,
    ScalarTensor,
    contiguous_scalars,
    interleave,
    parts_first,
    runs,
    size_of,
    vector_width,
)
from ..product import MatrixProduct, Side

ROWS, COLUMNS = 0, 1  # a product's two sides, as in `Choice.pack`

_LEAST_ASYNC_BYTES = 4  # `cp.async` copies 4, 8 or 16
_NARROW_STORE_BYTES = 4  # stores no wider than this are worth a skew; not measured
_SKEW_PADDING = 1.02  # narrow stores are a few in a hundred of a large product's instructions


class Free(NamedTuple):
    """The order of one side's free modes.

    Where the operand is fastest along a and the output along b, a tile may be loaded as 16 of a by 8 of b,
    and be transposed in the block to be stored as 8 of b by 16 of a. Those two digits are then `mixed`.
    """

    loaded: Order
    stored: Order  # the same digits
    mixed: int  # how many of the first digits may differ in their order


class ProductOrders(NamedTuple):
    """The four flat indices of a product.

    For `aib,ij->abj` in C order, `batch` is empty, `m` runs over b and then a, `n` over j, and `k` over i.
    """

    batch: Order
    m: Free  # the rows
    n: Free  # the columns
    k: Order  # the terms of the sum


class Access(NamedTuple):
    """The layout of one tile of a tensor in memory.

    128 x 32 of a large float32 matrix in C order has `Access(fast=1, vector_bytes=16, run_bytes=128)`.
    """

    fast: int | None  # the tile's axis along which it is contiguous
    vector_bytes: int  # in one load or store
    run_bytes: int  # that are contiguous and all within the tile


def packs_along_free(side: int, method: str) -> bool:
    """Return whether an operand is packed with its free modes fastest, and not its summed ones.

    Without tensor cores, a warp reads neighbouring columns of the right operand from shared memory that is
    not swizzled. With the summed modes fastest, all of its lanes would wait for the same bank.
    """
    return side == COLUMNS and method == "ieee"


def rows_pass_through_registers(product: MatrixProduct, choice: Choice, orders: ProductOrders) -> bool:
    """Return whether a half-type or TF32 product's left operand cannot be used from shared memory.

    3xTF32 is left out: its steps end with an addition, which waits for the tensor cores anyway.
    """
    if not (product.compute in HALF_TYPES or choice.method == "tf32"):
        return False
    rows = product.rows
    if choice.pack[ROWS] or rows.is_computed(product.compute, packed=False):
        return rows.is_computed(product.compute, choice.pack[ROWS])
    found = access(rows.addressed, orders.batch, [orders.m.loaded, orders.k], (choice.tile.m, choice.tile.k))
    transposed = choice.method == "tf32" and found.fast != 1  # TF32 needs K fastest
    return transposed or found.vector_bytes < _LEAST_ASYNC_BYTES


def skew_for(product: MatrixProduct, choice: Choice, orders: ProductOrders) -> int:
    """Return how far apart a tile's rows must be for wide stores into rows of an odd length, or else 1.

    Packed operands can give any rows and columns. Wider types than the half types store wide enough as it is.
    """
    output, tile = product.output, choice.tile
    m, n = orders.m.stored, orders.n.stored
    simple = all(choice.pack) and choice.splits == 1 and not (choice.transposes_output or product.factors)
    if not (simple and product.compute in HALF_TYPES and output.dtype in HALF_TYPES):
        return 1
    skew = ALIGNMENT // itemsize(output.dtype)  # rows so far apart are aligned alike, whatever their length
    rows, columns = size_of(m), size_of(n)
    matrices = len(runs(output, m)) == 1 and runs(output, n) == [Run(columns, 1)]
    narrow = access(output, orders.batch, [m, n], [tile.m, tile.n]).vector_bytes <= _NARROW_STORE_BYTES
    # The rows must fill `skew` tiles at a time as well as they fill one, and the last tile stays narrow.
    no_more_tiles = skew * ceil_div(rows, skew * tile.m) <= _SKEW_PADDING * ceil_div(rows, tile.m)
    return skew if matrices and narrow and no_more_tiles and columns > 2 * tile.n else 1


def orders_for(builder: LaunchBuilder, product: MatrixProduct, choice: Choice) -> ProductOrders:
    """Order each group of modes as the tensors that are used in place. A packed one takes any order."""
    sides, output = (product.rows, product.columns), product.output
    in_place = [side for side, packed in zip(sides, choice.pack) if not packed]

    def size(side: Side) -> int:
        return builder.size(side.free)

    # The sum follows an operand that is contiguous along it, or else the larger.
    along_sum = [side for side in in_place if any(side.tensor.stride(mode) == 1 for mode in product.summed)]
    lead = max(along_sum or in_place or sides, key=size)
    return ProductOrders(
        builder.order(output.fastest_first(product.batch)),
        _free(builder, product.rows, output, choice.pack[ROWS], choice.transposes_output, choice.tile.m),
        _free(
            builder, product.columns, output, choice.pack[COLUMNS], choice.transposes_output, choice.tile.n
        ),
        builder.order(parts_first(lead.tensor.fastest_first(product.summed))),
    )


def _free(
    builder: LaunchBuilder, side: Side, output: ScalarTensor, packed: bool, transposes_output: bool, room: int
) -> Free:
    """Order one side's free modes. `room` is the tile's side along them."""
    if packed or transposes_output or not side.is_plain:
        lead = (
            side.tensor if transposes_output else output
        )  # an output that is transposed afterwards takes any order
        order = builder.order(parts_first(lead.fastest_first(side.free)))
        return Free(order, order, 0)
    loaded, mixed = interleave(builder.order(side.free), side.tensor, output, room)
    stored = sorted(loaded[:mixed], key=lambda digit: output.stride(digit.mode) * digit.step)
    return Free(loaded, stored + loaded[mixed:], mixed)


def access(tensor: ScalarTensor, batch: Order, orders: Sequence[Order], sides: Sequence[int]) -> Access:
    """Return the layout of a tensor's tile with these sides along two orders."""
    axes = [runs(tensor, order) for order in orders]
    inside = []  # as much of each run as the tile holds
    for axis, room in zip(axes, sides):
        for extent, stride in axis:
            if room > 1:
                inside.append(Run(min(extent, room), stride))
            room //= extent
    size = itemsize(tensor.dtype)
    run_bytes = contiguous_scalars(inside) * size
    fast, width = vector_width(tensor, [*axes, runs(tensor, batch)])
    if fast is None or fast == len(axes):  # to be contiguous along the batch is no use to a tile
        return Access(None, size, run_bytes)
    return Access(fast, width * size, run_bytes)
