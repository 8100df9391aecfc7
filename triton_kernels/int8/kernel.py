"""Tables of offsets, loads through them, and the products of planes on tensor cores."""

import triton
import triton.language as tl

from ..jit.addressing import fetch_tile, put, span
from ..jit.ranked import load_any, ranked_offsets
from ..matmul.kernel import place
from .constants import MODULI as PLAIN_MODULI

MODULI = tl.constexpr(PLAIN_MODULI)
COUNT = tl.constexpr(len(PLAIN_MODULI))


@triton.jit
def tabulate(tables: tl.tuple, zeroed: tl.tensor, words: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = span(tl.program_id(0), BLOCK, tl.int64)
    for i in tl.static_range(len(tables)):
        first, second = ranked_offsets(index, tables[i].index)
        tl.store(tables[i].first + index, first, index < tables[i].index.size)
        tl.store(tables[i].second + index, second, index < tables[i].index.size)
    tl.store(zeroed + index, 0, index < words)


@triton.jit
def is_needless(guard: tl.tuple) -> tl.tensor:
    """Return whether a launch has a `Guard`, whose one flag is not set."""
    return (guard.is_used != 0) & (tl.load(guard.flags, guard.is_used != 0, 0) == 0)


@triton.jit
def gathered_offsets(source: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return the offsets of a `Gathered`'s elements, and which are inside it. The indices broadcast."""
    has_row, has_column = rows < source.height, columns < source.width
    offsets = tl.load(source.rows + batch * source.height + rows, has_row, 0)
    return offsets + tl.load(source.columns + columns, has_column, 0), has_row & has_column


@triton.jit
def gather(source: tl.tuple, batch: tl.tensor, rows: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Load an operand's elements as int64, which for float64 are their bits. Those past its end are 0."""
    offsets, inside = gathered_offsets(source, batch, rows, terms)
    if source.is_integral:
        values = load_any(source.pointer, source.kind, offsets, inside, source.types.read)
    else:
        offsets += (rows ^ terms) & source.crossed
        values = tl.load(source.pointer.to(tl.pointer_type(tl.int64)) + offsets, inside, 0)
        values ^= (source.signs >> (2 * (rows & 1) + (terms & 1))).to(tl.int64) << 63
    return values


@triton.jit
def gather_tile(source: tl.tuple, batch: tl.tensor, rows: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Load a tile of rows by terms. A warp runs along whichever is the faster in memory."""
    if source.flipped != 0:
        tile = tl.trans(gather(source, batch, rows[None, :], terms[:, None]))
    else:
        tile = gather(source, batch, rows[:, None], terms[None, :])
    return tile


@triton.jit
def residue_of(total: tl.tensor, plane: tl.tensor) -> tl.tensor:
    """Return sums of at most 2**30 in magnitude, modulo a plane's modulus, by Barrett's method."""
    modulus = tl.zeros((), tl.uint32)
    for i in tl.static_range(COUNT):
        modulus += tl.where(plane == i, MODULI[i], 0).to(tl.uint32)
    positive = total.to(tl.uint32) + (2**30 // modulus + 1) * modulus
    rest = positive - tl.umulhi(positive, tl.full((), 2**32 - 1, tl.uint32) // modulus) * modulus
    return tl.minimum(rest, rest - modulus)  # the quotient may be one too small, and else this wraps


@triton.jit
def multiply(
    a: tl.tuple,
    b: tl.tuple,
    target: tl.tuple,
    terms: tl.tuple,
    flags: tl.tuple,
    guard: tl.tuple,
    grid: tl.tuple,
) -> None:
    """Compute one tile of one split of one plane's product in each block."""
    if is_needless(guard):
        return
    product, row, column = place(tl.program_id(0), grid)
    plane, slab = product // (grid.batches * grid.splits), product % (grid.batches * grid.splits)
    split, batch = slab // grid.batches, slab % grid.batches
    if flags.wanted != 0:
        down = span(row, grid.m // flags.cell, tl.int32)[:, None]
        across = span(column, grid.n // flags.cell, tl.int32)[None, :]
        inside = (down < flags.down) & (across < flags.across)
        found = tl.load(flags.pointer + (batch * flags.down + down) * flags.across + across, inside, 0)
        if tl.max(tl.where(inside, (flags.wanted >> found) & 1, 0)) == 0:
            return

    m, n = span(row, grid.m, tl.int32), span(column, grid.n, tl.int32)
    start, first = plane * terms.plane_pitch, split * terms.share
    total = tl.zeros((grid.m, grid.n), tl.int32 if a.pointer.dtype.element_ty.is_int8() else tl.float32)
    for step in range(first, tl.minimum(first + terms.share, terms.steps)):
        k = span(step, terms.k, tl.int32)
        x, y = fetch_tile(a, batch, m, k, start.to(tl.int64)), fetch_tile(b, batch, k, n, start.to(tl.int64))
        if terms.stops_prefetch:
            # Triton's prefetch pass looks through an operation with one operand, but not one with two.
            x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, x], tl.int8, True, 4)
        total = tl.dot(x, y, total, out_dtype=total.dtype)
    plane += terms.first_plane
    if target.pointer.dtype.element_ty.is_uint8():
        total = residue_of(total, plane)
    put(target, (slab, m[:, None], n[None, :]), (plane * flags.cell).to(tl.int64), total)
