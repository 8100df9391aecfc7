"""Running sums: each block walks along its share of the terms, and carries its total from tile to tile."""

import triton
import triton.language as tl

from ..jit.addressing import along, fetch_numbers, put_numbers, span


@triton.jit
def running(terms: tl.tensor, carry: tl.tensor, AXIS: tl.constexpr) -> tl.tuple:
    """Return a tile's running sums after a carry, and the carry for the next tile."""
    sums = tl.cumsum(terms, AXIS) + carry.to(terms.dtype)
    return sums, carry + tl.sum(terms, AXIS, keep_dims=True).to(carry.dtype)


@triton.jit
def cumulative_sum(source: tl.tuple, target: tl.tuple, totals: tl.tuple, tiling: tl.tuple) -> None:
    """Write the running sums of one split of the terms, for a run of outputs.

    With no target, it writes only the split's total. With both, `totals` has the running sums of those.
    """
    AXIS: tl.constexpr = tiling.terms_axis
    outputs = along(span(tl.program_id(0), tiling.outputs, tiling.index_type), 1 - AXIS)
    split = tl.program_id(1)
    own = tl.zeros((1, 1), tiling.index_type) + split
    real = tl.zeros(outputs.shape, tiling.carry_type)
    imaginary = tl.zeros(outputs.shape, tiling.carry_type)
    if target is not None and totals is not None:
        before = tl.where(own > 0, own - 1, tl.num_programs(1))  # which is past the end, and so reads as 0
        real, imaginary = fetch_numbers(totals, (outputs, before), tiling.carry_type)

    first = split.to(tiling.index_type) * tiling.steps_in_split
    for step in range(first, tl.minimum(first + tiling.steps_in_split, tiling.steps)):
        indices = outputs, along(span(step, tiling.terms, tiling.index_type), AXIS)
        x, y = fetch_numbers(source, indices, tiling.sum_type)
        x, real = running(x, real, AXIS)
        y, imaginary = running(y, imaginary, AXIS)
        if target is not None:
            put_numbers(target, indices, x, y)
    if target is None:
        put_numbers(totals, (outputs, own), real, imaginary)
