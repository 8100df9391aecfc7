"""The pass over a float32 operand that comes before its split into planes."""

from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.rounding import ceil_div, power_of_two
from ..builder import Builder
from ..gpu import WARP
from ..launch import Launch, Type, Variable, variable
from ..modes import PAIR, PAIR_OUT, Order, Tensor, modes_of, size_of
from ..product import Side
from ..views import view

FACTS = 4  # int32s that the scan stores for each row; `planes_kernel.scan_rows` lists them

# The tile. None of this is measured.
_WARPS = 8
_AREA = 16 * WARP * _WARPS  # scalars: 16 for each thread
_FEWEST_ROWS = 16  # where they are contiguous, these fill two 32-byte sectors
_FEWEST_LONG_ROWS = 4  # where each is contiguous and long, fewer rows make more blocks
_LONG_ROW = 1024


class Scan(NamedTuple):
    """The kernel's tile. Contiguous rows of 4096 terms are scanned 4 at a time, in 4 steps of 1024 terms."""

    rows: int  # in a block
    terms: int  # of each row, in one step
    terms_axis: int  # 1 where the terms are the faster in memory
    steps: Variable
    index_type: Type


def scan_rows(builder: Builder, side: Side, batch: Order, summed: Order) -> Tensor:
    """Find each row's peak, for its scale, and what else the planes' guard needs to know of it."""
    source = side.tensor
    # Both rows of a crossed block hold the same magnitudes, so one scan serves the two.
    rows = builder.order(source.fastest_first(side.stored_modes([*side.free, *modes_of(batch)])))
    terms = builder.order(source.fastest_first(modes_of(summed)))
    # The facts lie one array after another, so that a later one is aligned to its elements and no more.
    facts = builder.dense("int32", modes_of(rows), copies=FACTS)._replace(alignment=itemsize("int32"))

    by_speed = source.fastest_first(modes_of([*rows, *terms]))
    fastest = next(mode for mode in by_speed if mode not in (PAIR, PAIR_OUT))
    along_terms = fastest in modes_of(terms)
    if not along_terms and terms[0].mode == PAIR:
        # As the terms' first digit, PAIR would lead a warp along them. It gets a third axis instead.
        orders, unmasked, area = [rows, terms[1:], terms[:1]], [2], _AREA // 2
    else:
        orders, unmasked, area = [rows, terms], [], _AREA
    length = size_of(orders[1])
    fewest_rows = _FEWEST_LONG_ROWS if along_terms and length >= _LONG_ROW else _FEWEST_ROWS
    width = min(area // fewest_rows, max(WARP, power_of_two(length)))
    height = area // width

    steps = variable(ceil_div(length, width))
    scan = Scan(height, width, int(along_terms), steps, builder.index_type([source], [rows, terms]))
    arguments = (view(source, orders, unmasked), view(facts, [rows]), variable(size_of(rows)), scan)
    grid = ceil_div(size_of(rows), height), 1
    name = f"scan_rows_{height}x{width}"
    builder.add(Launch("matmul.planes_kernel.scan_rows", name, grid, arguments, _WARPS))
    return facts
