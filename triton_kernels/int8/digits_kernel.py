"""Split integers into planes of signed bytes, and add up the planes' products."""

import triton
import triton.language as tl

from ..jit.addressing import fetch, put, span
from ..jit.ranked import store_any
from ..matmul.kernel import place
from .kernel import gather_tile, gathered_offsets


@triton.jit
def split_digits(source: tl.tuple, planes: tl.tuple, digits: tl.tuple, grid: tl.tuple) -> None:
    batch, row, column = place(tl.program_id(0), grid)
    rows, terms = span(row, grid.m, tl.int32), span(column, grid.n, tl.int32)
    values = gather_tile(source, batch, rows, terms)
    if digits.has_sums != 0:  # integers add up alike in any order
        sums = digits.sums + batch * source.height + rows
        tl.atomic_add(sums, tl.sum(values, 1), rows < source.height, sem="relaxed")
    # Flipping a byte's top bit takes 128 off it. The padding of a row must add nothing to a sum.
    values = tl.where(terms[None, :] < source.width, values ^ digits.bias, 0)
    for digit in range(digits.planes):
        indices = batch, rows[:, None], terms[None, :]
        put(planes, indices, digits.first + digit * digits.pitch, values >> (8 * digit))


@triton.jit
def add_digits(results: tl.tuple, target: tl.tuple, totals: tl.tuple, grid: tl.tuple) -> None:
    batch, row, column = place(tl.program_id(0), grid)
    m, n = span(row, grid.m, tl.int32)[:, None], span(column, grid.n, tl.int32)[None, :]
    row_sums = tl.load(totals.row_sums + batch * target.height + m, m < target.height, 0)
    column_sums = tl.load(totals.column_sums + batch * target.width + n, n < target.width, 0)
    total = totals.row_weight * row_sums + totals.column_weight * column_sums + totals.constant
    for split in range(grid.splits):
        for plane in range(totals.planes):
            start = tl.cast(plane, tl.int64) * grid.n
            total += fetch(results, (split * grid.batches + batch, m, n), start).to(tl.int64) << (8 * plane)
    offsets, inside = gathered_offsets(target, batch, m, n)
    store_any(target, offsets, inside, total, target.types.written)
