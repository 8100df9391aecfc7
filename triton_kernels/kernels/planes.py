"""float32 products from two float16 planes of each operand, with a guard.

Each row is scaled by a power of two that puts its largest element in [2**14, 2**15). The high and low
planes then hold 22 bits of every element down to 2**-3. Smaller ones are off by up to 2**-25, so a row
that has any adds up to K * 2**-10 to an output's error. That is below float32's own rounding where the
sum of the terms' magnitudes is at least K * 2**14 for each such row. The guard has two lower bounds on
that sum: the output's magnitude, and the geometric mean of the terms, which needs only each row's count
of nonzeros and the sum of their exponents. A tile with an output that neither bound clears is flagged.
"""

import triton
import triton.language as tl

from .addressing import along, fetch, fetch_tile, put, span
from .matmul import is_finite, place, store_tile

UNSCALED = tl.constexpr(127 + 14)  # the biased exponent of a peak that needs no scaling
LOWEST_PEAK = tl.constexpr(15)  # so that every scale, and its inverse, is a normal float32
SUBNORMAL = tl.constexpr(-22)  # the biased exponent that the smallest float32 would have
EXACT_RANGE = tl.constexpr(17)  # binary orders below the peak that the planes hold in full


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_planes(values: tl.tensor, peaks: tl.tensor) -> tl.tuple:
    scaled = values * power_of_two(-tl.maximum(peaks, LOWEST_PEAK) + UNSCALED)
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@triton.jit
def scan_rows(source: tl.tuple, known: tl.tuple, pitch: tl.tensor, scan: tl.tuple) -> None:
    """Store, for each row: its peak exponent, whether the planes lose bits of it, how many elements are
    not zero, and the sum of their exponents once scaled."""
    rows = span(tl.program_id(0), scan.rows, scan.index_type)
    r = along(rows, 1 - scan.terms_axis)
    zeros = (r * 0 + along(tl.arange(0, scan.terms), scan.terms_axis) * 0).to(tl.int32)
    highest, lowest, count, exponents = zeros, zeros + 255, zeros, zeros
    for step in range(scan.steps):
        k = along(span(step, scan.terms, scan.index_type), scan.terms_axis)
        bits = fetch(source, (r, k), 0).to(tl.int32, bitcast=True) & 0x7FFFFFFF
        exponent = tl.where(bits >> 23 == 0, SUBNORMAL, bits >> 23)
        highest = tl.maximum(highest, exponent)
        lowest = tl.where(bits != 0, tl.minimum(lowest, exponent), lowest)
        count += (bits != 0).to(tl.int32)
        exponents += tl.where(bits != 0, exponent, 0)
    peak = tl.maximum(tl.max(highest, scan.terms_axis), LOWEST_PEAK)
    nonzeros = tl.sum(count, scan.terms_axis)
    put(known, (rows,), 0, peak)
    put(known, (rows,), pitch, tl.min(lowest, scan.terms_axis) < peak - EXACT_RANGE)
    put(known, (rows,), 2 * pitch, nonzeros)
    put(known, (rows,), 3 * pitch, tl.sum(exponents, scan.terms_axis) - nonzeros * peak)


@triton.jit
def row_facts(side: tl.tuple, batch: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Each row's peak and loss, then the tile's fewest nonzeros and lowest sum of exponents."""
    peak = tl.maximum(fetch(side.rows, (batch, rows), 0), LOWEST_PEAK)
    lossy = fetch(side.rows, (batch, rows), side.rows_pitch)
    nonzeros = fetch(side.rows, (batch, rows), 2 * side.rows_pitch)
    exponents = fetch(side.rows, (batch, rows), 3 * side.rows_pitch)
    # A row of zeros gives exact zeros, so it has no say in the bound.
    fewest = tl.min(tl.where(nonzeros > 0, nonzeros, 1 << 29))
    return peak, tl.where(nonzeros > 0, lossy, -1), fewest, tl.min(exponents)


@triton.jit
def planes(
    a: tl.tuple, b: tl.tuple, output: tl.tuple, tiling: tl.tuple, flags: tl.tensor, terms: tl.tensor
) -> None:
    batch, row, column = place(tl.program_id(0), tiling)
    batch = batch.to(tiling.index_type)
    m = span(row, tiling.m, tiling.index_type)
    n = span(column, tiling.n, tiling.index_type)
    total = tl.zeros((tiling.m, tiling.n), tl.float32)
    for step in range(tiling.steps):
        k = span(step, tiling.k, tiling.index_type)
        x_high = fetch_tile(a.halves, batch, m, k, 0)
        y_high = fetch_tile(b.halves, batch, k, n, 0)
        part = tl.dot(fetch_tile(a.halves, batch, m, k, a.pitch), y_high)
        part = tl.dot(x_high, fetch_tile(b.halves, batch, k, n, b.pitch), part)
        total += tl.dot(x_high, y_high, part)

    a_peak, a_lossy, a_nonzeros, a_exponents = row_facts(a, batch, m)
    b_peak, b_lossy, b_nonzeros, b_exponents = row_facts(b, batch, n)
    shared = (tl.minimum(a_nonzeros, terms) + tl.minimum(b_nonzeros, terms) - terms).to(tl.float32)
    mean = (a_exponents.to(tl.float32) + b_exponents.to(tl.float32)) / tl.maximum(shared, 1.0)
    floor = shared * tl.exp2(28 + mean)
    needed = (a_lossy[:, None] + b_lossy[None, :]).to(tl.float32) * (terms.to(tl.float32) * 16384)
    trusted = is_finite(total) & (tl.maximum(tl.abs(total), floor) >= needed)
    tl.store(flags + tl.program_id(0), tl.max(tl.where(trusted, 0, 1)))

    # Undo both scales in two like steps, since their product may be past float32's range.
    exponent = a_peak[:, None] + b_peak[None, :] - 2 * UNSCALED
    half = exponent >> 1
    store_tile(output, batch, m, n, total * power_of_two(half) * power_of_two(exponent - half))
