"""An order of modes that suits two tensors whose fastest modes differ."""

from math import gcd

from ..planner.dtypes import itemsize
from ..planner.rounding import ceil_div, power_of_two
from .gpu import SECTOR_BYTES
from .modes import Digit, Order, Tensor, modes_of, runs, size_of

# Neither is measured.
_LEAST_LARGE_RUN = 8  # scalars of the room that are always left for the large tensor's run
_LONGEST_LARGE_RUN = 32  # one for each thread of a warp


def interleave(modes: Order, large: Tensor, small: Tensor, room: int) -> tuple[list[Digit], int]:
    """Order modes that two tensors share so that `room` consecutive indices hold a contiguous run of each.

    The order starts with factors of the large tensor's fastest modes, then of the small one's. Also
    returns how many digits those are, or 0 where no mixing is needed or possible.

    Say that modes 0 and 1 both have 96 indices, and that one float32 tensor is contiguous along each. With
    room for 128, the order is `[Digit(0, 16), Digit(1, 8), Digit(0, 6, 16), Digit(1, 12, 8)]`, with 2 mixed:
    a tile then has runs of 16 in the large tensor and of 8, a whole sector, in the small one.
    """
    whole = {digit.mode: digit for digit in modes}
    large_order = [whole[mode] for mode in large.fastest_first(whole)]
    small_order = [whole[mode] for mode in small.fastest_first(whole)]
    if not modes or small.stride(small_order[0].mode) != 1:
        return large_order, 0  # no order of these modes gives the small tensor a run

    small_wanted = min(SECTOR_BYTES // itemsize(small.dtype), room // _LEAST_LARGE_RUN)
    unmixed, longest = runs(small, large_order)[0], runs(small, small_order)[0]
    if unmixed.stride == 1 and unmixed.extent >= min(small_wanted, longest.extent):
        return large_order, 0  # which suits both
    if large.stride(large_order[0].mode) != 1:
        return small_order, 0  # the large tensor has no run to lose
    large_wanted = min(room // small_wanted, _LONGEST_LARGE_RUN)

    mixed: list[Digit] = []
    rest = dict(whole)  # what is left of each mode, above its factors in `mixed`
    for tensor, order, wanted in ((large, large_order, large_wanted), (small, small_order, small_wanted)):
        run = 1  # scalars of this tensor that `mixed` makes contiguous
        for mode in modes_of(order):
            if tensor.stride(mode) != run:
                break
            _, extent, step = rest[mode]
            run *= whole[mode].extent // extent  # what was taken for the other tensor counts too
            lacking = power_of_two(ceil_div(wanted, run))
            factor = gcd(extent, lacking, room // size_of(mixed))
            if factor > 1:
                mixed.append(Digit(mode, factor, step))
                rest[mode] = Digit(mode, extent // factor, step * factor)
            run *= factor
        if run == 1:  # an odd extent has no factor that divides a tile's side
            return large_order, 0
    above = [rest[mode] for mode in modes_of(large_order) if rest[mode].extent > 1]
    return mixed + above, len(mixed)
