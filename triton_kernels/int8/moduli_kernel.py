"""float64 products from exact int8 ones: the second scheme of Ozaki, Uchino and Imamura (arXiv 2504.08009).

Each row of both operands is scaled by a power of two, and rounded to integers of up to 62 bits. Their product
is computed modulo 16 numbers, and rebuilt by the Chinese remainder theorem. Only that first rounding loses
anything: with δ for what it leaves of each element, an output is off by about `E = sum(δa |b| + |a| δb)`.

The guard asks that E is at most half an epsilon of `S = sum(|a| |b|)`, which is what one rounding of each
term would allow. It is one product in bfloat16 with twice the terms, of the magnitudes and the weights `|a| /
2 - δa * 2**53`. That sum is `S - E * 2**53`, so its sign decides. Exact zeros add nothing to it.

Outputs that symmetry forbids are sums of rounding noise, and fail. So a cell that fails gets two corrections:
the same product with one operand's δ, scaled up, in place of that operand. The error that those leave has a
constant bound, which a second guard compares with S. A cell that fails that too, or that has an inf, a NaN or
terms that could overflow, is computed natively.

A graphics card has little float64, so the passes keep to integers and float32.
"""

from math import prod

import triton
import triton.language as tl

from ..jit.addressing import fetch, put, span
from ..matmul.kernel import place
from .constants import CORRECTED as PLAIN_CORRECTED
from .constants import MODULI as PLAIN_MODULI
from .constants import NATIVE as PLAIN_NATIVE
from .kernel import COUNT, MODULI, gather, gather_tile, gathered_offsets, is_needless

CORRECTED, NATIVE = tl.constexpr(PLAIN_CORRECTED), tl.constexpr(PLAIN_NATIVE)
UNIT = tl.constexpr(1075)  # an element is its significand times 2**(its biased exponent - UNIT)
NOT_FINITE = tl.constexpr(2047)  # the biased exponent of inf and NaN
# A row that is not finite is taken to have this logarithm of its squares, which sends its cells to the redo.
HUGE_ROW = tl.constexpr(8000.0)
EMPTY_ROW = tl.constexpr(-3000.0)  # and a row of zeros this one, which is below any other
LARGEST_SCALE = tl.constexpr(1023 - 128)  # of a sum, which has under 128 bits, so that no part overflows
# Of δ in a weight. A half more covers the term δa δb, and the rest the roundings of the guard's product.
WEIGHT = tl.constexpr(1.6 * 2.0**53)
LEAST_EXPONENT = tl.constexpr(
    -112
)  # of a significand in the guard, so that a product of two cannot underflow
REDO_TERMS = tl.constexpr(256)  # in one partial sum of the native product, as a BLAS blocks it

# A sum has up to 125 bits. It is rebuilt in three limbs, to each of which 16 residues times a limb add up.
LIMB = tl.constexpr(43)
_PRODUCT = prod(PLAIN_MODULI)
_BASIS = [_PRODUCT // x * pow(_PRODUCT // x, -1, x) for x in PLAIN_MODULI]  # 1 for its modulus, else 0
BASIS_LIMBS = tl.constexpr(tuple((x >> 43 * i) % 2**43 for x in (*_BASIS, _PRODUCT) for i in range(3)))
BASIS_FRACTIONS = tl.constexpr(tuple((x << 32) // _PRODUCT for x in _BASIS))


@triton.jit
def parts_of(bits: tl.tensor) -> tl.tuple:
    """Return a float64's significand as an integer, and its biased exponent. A subnormal's is 1."""
    exponent = (bits >> 52).to(tl.int32) & NOT_FINITE
    return (bits & (2**52 - 1)) | (tl.minimum(exponent, 1).to(tl.int64) << 52), tl.maximum(exponent, 1)


@triton.jit
def scaled_float32(significand: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return a significand times a power of two, which must be a normal float32."""
    high, low = (significand >> 26).to(tl.int32), significand.to(tl.int32) & (2**26 - 1)
    power = ((exponent + 127) << 23).to(tl.float32, bitcast=True)
    return (high.to(tl.float32) * 2.0**26 + low.to(tl.float32)) * power


@triton.jit
def measure(source: tl.tuple, norms: tl.tensor, pitch: tl.tensor, share: tl.tensor, grid: tl.tuple) -> None:
    """Store log2 of the sum of squares of one part of each row. It is kept relative to its largest term."""
    batch, row, part = place(tl.program_id(0), grid)
    rows = span(row, grid.m, tl.int32)
    peak, total = tl.full((grid.m,), 1, tl.int32), tl.zeros((grid.m,), tl.float32)
    for step in range(part * share, tl.minimum((part + 1) * share, tl.cdiv(source.width, grid.n))):
        significand, exponent = parts_of(gather_tile(source, batch, rows, span(step, grid.n, tl.int32)))
        higher = tl.maximum(peak, tl.max(exponent, 1))
        values = scaled_float32(significand, tl.maximum(exponent - higher[:, None] - 26, LEAST_EXPONENT))
        total = total * tl.exp2(2.0 * (peak - higher)) + tl.sum(values * values, 1)
        peak = higher
    found = tl.where(total > 0, tl.log2(total) + 2.0 * (peak + 26 - UNIT), EMPTY_ROW)
    found = tl.where(peak == NOT_FINITE, HUGE_ROW, found)
    tl.store(norms + part * pitch + batch * source.height + rows, found, rows < source.height)


@triton.jit
def choose_scales(
    norms: tl.tensor,
    shifts: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add up each row's parts, and store the largest shift that leaves its norm within 2**BITS."""
    rows = span(tl.program_id(0), BLOCK, tl.int64)
    peak, total = tl.full((BLOCK,), EMPTY_ROW, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for part in range(parts):
        own = tl.load(norms + part * count + rows, rows < count, 0.0)
        higher = tl.maximum(peak, own)
        total = total * tl.exp2(peak - higher) + tl.exp2(own - higher)
        peak = higher
    tl.store(shifts + rows, tl.floor(BITS - (peak + tl.log2(total)) / 2).to(tl.int32), rows < count)


@triton.jit
def scaled_tile(source: tl.tuple, shifts: tl.tensor, grid: tl.tuple) -> tl.tuple:
    """Return a block's indices, and its elements' signs, significands and scaled exponents."""
    batch, row, column = place(tl.program_id(0), grid)
    rows, terms = span(row, grid.m, tl.int32), span(column, grid.n, tl.int32)
    bits = gather_tile(source, batch, rows, terms)
    significand, exponent = parts_of(bits)
    shift = tl.load(shifts + batch * source.height + rows, rows < source.height, 0)
    return (batch, rows[:, None], terms[None, :]), bits < 0, significand, exponent - UNIT + shift[:, None]


@triton.jit
def rounded(significand: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return the integer that is nearest to `significand * 2**exponent`, modulo 2**64."""
    left = tl.where(exponent < 64, significand << (exponent & 63), 0)
    right = ((significand >> tl.minimum((-exponent - 1) & 0xFFFF, 63)) + 1) >> 1
    return tl.where(exponent >= 0, left, right)


@triton.jit
def split_guard(
    source: tl.tuple,
    planes: tl.tuple,
    shifts: tl.tensor,
    weights: tl.tensor,
    magnitudes: tl.tensor,
    grid: tl.tuple,
) -> None:
    """Store the guard's two planes, which start so many scalars into each row."""
    indices, _, significand, exponent = scaled_tile(source, shifts, grid)
    # A zero has any exponent. One that is raised makes an element seem larger, and so only fails more.
    magnitude = scaled_float32(significand, tl.minimum(tl.maximum(exponent, LEAST_EXPONENT), 63))
    magnitude = tl.where(significand != 0, tl.maximum(magnitude, 2.0**-60), 0.0)
    fraction = tl.where(
        exponent < 0, significand << (tl.maximum(exponent, -63) & 63), 0
    )  # signed, over 2**64
    left = (tl.abs((fraction >> 33).to(tl.int32)) + 1).to(tl.float32) * 2.0**-31
    left = tl.where(fraction != 0, tl.minimum(left, magnitude), 0.0)
    put(planes, indices, weights, 0.5 * magnitude - WEIGHT * left)
    put(planes, indices, magnitudes, magnitude)


@triton.jit
def split_residues(
    source: tl.tuple, planes: tl.tuple, conversion: tl.tuple, guard: tl.tuple, grid: tl.tuple
) -> None:
    """Store each rounded element, or what its rounding left, modulo some of the moduli."""
    if is_needless(guard):
        return
    indices, is_negative, significand, exponent = scaled_tile(source, conversion.shifts, grid)
    number = rounded(significand, exponent)
    if conversion.low_bits != 0:
        number = rounded(significand, exponent + conversion.low_bits) - (number << conversion.low_bits)
    # Lifted by 2**63, it is three unsigned pieces of 22, 21 and 21 bits.
    lifted = tl.where(is_negative, -number, number).to(tl.uint64) ^ (tl.full((), 1, tl.uint64) << 63)
    top, middle, bottom = (lifted >> 42).to(tl.uint32), (lifted >> 21).to(tl.uint32), lifted.to(tl.uint32)
    middle, bottom = middle & (2**21 - 1), bottom & (2**21 - 1)
    for i in tl.static_range(COUNT):
        if (conversion.first <= i) & (i < conversion.end):
            # With half of the modulus added first and taken off last, the residue fits int8.
            total = top * (2**42 % MODULI[i]) + middle * (2**21 % MODULI[i]) + bottom
            total += (MODULI[i] // 2 - 2**63) % MODULI[i]
            start = (i - conversion.first) * conversion.plane_pitch
            put(planes, indices, start, total % MODULI[i] - MODULI[i] // 2)


@triton.jit
def exponents_of(
    scales: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, sizes: tl.tuple
) -> tl.tensor:
    """Return the powers of two that undo the scales of these rows and columns."""
    rows = tl.load(scales.rows + batch * sizes[0] + m, m < sizes[0], 0)
    return -rows - tl.load(scales.columns + batch * sizes[1] + n, n < sizes[1], 0) - scales.low_bits


@triton.jit
def added_splits(
    results: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, plane: tl.constexpr, grid: tl.tuple
) -> tl.tensor:
    total = tl.zeros((grid.m, grid.n), results.pointer.dtype.element_ty)
    for split in range(grid.splits):
        total += fetch(results, (split * grid.batches + batch, m, n), tl.full((), plane * grid.n, tl.int64))
    return total


@triton.jit
def judge(
    sums: tl.tuple,
    scales: tl.tuple,
    width: tl.tensor,
    least: tl.tensor,
    flags: tl.tuple,
    seen: tl.tensor,
    guard: tl.tuple,
    grid: tl.tuple,
) -> None:
    """Flag a cell as NATIVE if it fails the first guard. With a `guard`, CORRECTED if it passes the next.

    `least` bounds the error that the corrections leave. `seen` gets a 1 at each value that a flag is given.
    """
    batch, row, column = place(tl.program_id(0), grid)
    flag = flags.pointer + (batch * flags.down + row) * flags.across + column
    if (guard.is_used != 0) & (tl.load(flag) == 0):
        return
    m, n = span(row, grid.m, tl.int32)[:, None], span(column, grid.n, tl.int32)[None, :]
    height = sums.axes[1].size
    passes = added_splits(sums, batch, m, n, 0, grid) >= 0
    if guard.is_used != 0:
        passes |= added_splits(sums, batch, m, n, 1, grid) >= least.to(tl.float32) * 2.0**53
    passes &= exponents_of(scales, batch, m, n, (height, width)) <= LARGEST_SCALE
    fails = tl.max(tl.where(passes | (m >= height) | (n >= width), 0, 1)) != 0
    if fails != (guard.is_used != 0):
        verdict = tl.where(fails, NATIVE, CORRECTED)
        tl.store(flag, verdict)
        tl.store(seen + verdict, 1)


@triton.jit
def redo(
    a: tl.tuple,
    b: tl.tuple,
    results: tl.tuple,
    flags: tl.tuple,
    guard: tl.tuple,
    HAS_DOT: tl.constexpr,
    grid: tl.tuple,
) -> None:
    """Compute one split of a NATIVE cell in float64. Where Triton has no dot for it, a step has one term."""
    DEPTH: tl.constexpr = 16 if HAS_DOT else 1
    slab, row, column = place(tl.program_id(0), grid)
    split, batch = slab // grid.batches, slab % grid.batches
    if tl.load(flags.pointer + (batch * flags.down + row) * flags.across + column) != NATIVE:
        return
    m, n = span(row, grid.m, tl.int32)[:, None], span(column, grid.n, tl.int32)[None, :]
    total = tl.zeros((grid.m, grid.n), tl.float64)
    for first in range(split * REDO_TERMS, a.width, grid.splits * REDO_TERMS):
        partial = tl.zeros((grid.m, grid.n), tl.float64)
        for start in range(first, tl.minimum(first + REDO_TERMS, a.width), DEPTH):
            k = start + tl.arange(0, DEPTH)
            x = gather(a, batch, m, k[None, :]).to(tl.float64, bitcast=True)
            y = gather(b, batch, n, k[:, None]).to(tl.float64, bitcast=True)
            partial = tl.dot(x, y, partial, out_dtype=tl.float64) if HAS_DOT else partial + x * y
        total += partial
    put(results, (slab, m, n), 0, total)


@triton.jit
def carried(low: tl.tensor, middle: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Return the same number with its two lower limbs in range."""
    middle += low >> LIMB
    return low & (2**LIMB - 1), middle & (2**LIMB - 1), high + (middle >> LIMB)


@triton.jit
def exact_sums(residues: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, grid: tl.tuple) -> tl.tuple:
    """Return the integers that have these residues, as three limbs that share their sign."""
    zeros = tl.zeros((grid.m, grid.n), tl.int64)
    low, middle, high, quotient = zeros, zeros, zeros, zeros + 2**31
    for split in range(grid.splits):
        for i in tl.static_range(COUNT):
            start = tl.full((), i * grid.n, tl.int64)
            residue = fetch(residues, (split * grid.batches + batch, m, n), start).to(tl.int64)
            low += residue * BASIS_LIMBS[3 * i]
            middle += residue * BASIS_LIMBS[3 * i + 1]
            high += residue * BASIS_LIMBS[3 * i + 2]
            quotient += residue * BASIS_FRACTIONS[i]
        # Take off the nearest multiple of the moduli's product. Any number of splits then fits the limbs.
        whole = quotient >> 32
        low, middle, high = carried(
            low - whole * BASIS_LIMBS[3 * COUNT],
            middle - whole * BASIS_LIMBS[3 * COUNT + 1],
            high - whole * BASIS_LIMBS[3 * COUNT + 2],
        )
        quotient &= 2**32 - 1
    sign = (high >> 63) | 1
    low, middle, high = carried(low * sign, middle * sign, high * sign)
    return low * sign, middle * sign, high * sign


@triton.jit
def power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def rebuild(
    residues: tl.tuple,
    native: tl.tuple,
    target: tl.tuple,
    scales: tl.tuple,
    adds: tl.tensor,
    flags: tl.tuple,
    guard: tl.tuple,
    grid: tl.tuple,
) -> None:
    """Store some rows of a cell. With a `guard` they are a correction, which only a CORRECTED cell has."""
    batch, row, column = place(tl.program_id(0), grid)
    flag = tl.load(flags.pointer + (batch * flags.down + row * grid.m // flags.cell) * flags.across + column)
    if (guard.is_used != 0) & (flag != CORRECTED):
        return
    m, n = span(row, grid.m, tl.int32)[:, None], span(column, grid.n, tl.int32)[None, :]
    offsets, inside = gathered_offsets(target, batch, m, n)
    if flag == NATIVE:
        total = added_splits(native, batch, m, n, 0, grid)
    else:
        low, middle, high = exact_sums(residues, batch, m, n, grid)
        # The scale may be past float64's range, so it is two factors. The first is exact, on any integer.
        exponent = exponents_of(scales, batch, m, n, (target.height, target.width))
        first = tl.maximum(exponent, -1022)
        exact, rest = power_of_two(first), power_of_two(tl.maximum(exponent - first, -1022))
        total = tl.load(target.pointer + offsets, inside & (flag == CORRECTED) & (adds != 0), 0.0)
        lower = middle.to(tl.float64) * power_of_two(first + LIMB) + low.to(tl.float64) * exact
        total = high.to(tl.float64) * power_of_two(first + 2 * LIMB) * rest + (lower * rest + total)
    tl.store(target.pointer + offsets, total, inside)
