"""The accumulators of some rows, to which tiles are added. `planner/fusion/softmax.py` explains the shift.

The state has a pair for the shift, and then one for each total. A pair is a sum's real and imaginary part,
or an extreme and its position. Each is a vector, but for a total that has a matrix. A loop that carried a
matrix of one column would keep a copy of it for each column of the tensor cores' tile.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from ..elementwise.code_kernel import constant, maximum, minimum
from ..elementwise.totals_kernel import empty_totals, merge
from ..jit.addressing import fetch_tile, span
from ..matmul.kernel import finished, split3_product, unlifted

LOG2_E = tl.constexpr(1.4426950408889634)
NO_POSITION = tl.constexpr(2**31 - 1)  # past any column of one tile


@triton.jit
def weight_of(gap: tl.tensor, RATE: tl.constexpr) -> tl.tensor:
    """Return exp(RATE * gap), for a gap of at most 0.

    In float32 the product's rounding costs a relative error of |gap| epsilons, but only in a weight that is
    exp(gap) of the largest. That is less than one epsilon of the sum.
    """
    if gap.dtype.is_fp64():
        weight = libdevice.exp(gap * tl.full((), RATE, tl.float64))
    else:
        weight = tl.exp2(gap * (RATE * LOG2_E))
    return weight


@triton.jit
def empty_state(totals: tl.tuple, tiling: tl.tuple) -> tl.tuple:
    shift = tl.full((tiling.m,), float("-inf"), tiling.score_type)
    state = ((shift, shift),)
    for i in tl.static_range(len(totals)):
        pair = empty_totals((tiling.m,), totals[i].reduction)
        if totals[i].has_matrix:
            pair = tl.zeros((tiling.m, tiling.outer), totals[i].reduction.dtype), pair[1]
        if totals[i].has_position:
            pair = pair[0], tl.zeros((tiling.m,), tiling.index_type)
        state = state + (pair,)  # noqa: RUF005 - Triton has no starred items
    return state


@triton.jit
def of_rows(tile: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Reduce each row of a tile. A NaN wins."""
    if KIND == "sum":
        found = tl.sum(tile, 1).to(tile.dtype)
    elif KIND == "min":
        found = tl.reduce(tile, 1, minimum, keep_dims=False)
    else:
        found = tl.reduce(tile, 1, maximum, keep_dims=False)
    return found


@triton.jit
def within(value: tl.tensor, step: tl.tensor, otherwise: tl.tensor, tiling: tl.tuple) -> tl.tensor:
    """Return a value as a whole tile, with `otherwise` past the last column."""
    value = tl.broadcast_to(value, (tiling.m, tiling.n))
    if tiling.is_ragged:  # noqa: SIM102 - the outer test is made by the compiler
        if step == tiling.steps - 1:
            inside = span(step, tiling.n, tiling.index_type) < tiling.columns
            value = tl.where(inside[None, :], value, otherwise.to(value.dtype))
    return value


@triton.jit
def add_product(
    total: tl.tensor, terms: tl.tensor, spec: tl.tuple, batch: tl.tensor, n: tl.tensor, tiling: tl.tuple
) -> tl.tensor:
    matrix = fetch_tile(spec.matrix, batch, n, span(0, tiling.outer, tiling.index_type), 0).to(spec.compute)
    if spec.method == "split3":
        total += split3_product(terms.to(spec.compute), matrix)
    elif spec.method == "native":
        total = tl.dot(terms.to(spec.compute), matrix, total, out_dtype=total.dtype)
    else:
        total = tl.dot(terms.to(spec.compute), matrix, total, input_precision=spec.method)
    if spec.waits:
        total = finished(total)
    return total


@triton.jit
def add_extreme(
    pair: tl.tuple, terms: tl.tensor, start: tl.tensor, spec: tl.tuple, tiling: tl.tuple
) -> tl.tuple:
    """Keep the extreme and its position. A NaN wins, and of equal terms the first."""
    least: tl.constexpr = spec.reduction.kind == "min"
    best = of_rows(terms, spec.reduction.kind)
    places = tl.where(
        (terms == best[:, None]) | (terms != terms), tl.arange(0, tiling.n)[None, :], NO_POSITION
    )
    position = start + tl.min(places, 1)
    is_better = ((best < pair[0]) if least else (best > pair[0])) | ((best != best) & (pair[0] == pair[0]))
    return tl.where(is_better, best, pair[0]), tl.where(is_better, position, pair[1])


@triton.jit
def add_tile(
    state: tl.tuple, terms: tl.tuple, totals: tl.tuple, batch: tl.tensor, step: tl.tensor, tiling: tl.tuple
) -> tl.tuple:
    """Add a tile to each total. `terms` has the two parts of each value that the tile's code gives."""
    shift, n = state[0][0], span(step, tiling.n, tiling.index_type)
    if tiling.has_score:
        score = within(terms[0], step, tl.full((), float("-inf"), tl.float32), tiling)
        shift = maximum(shift, of_rows(score, "max"))
        base = tl.where(shift == float("-inf"), 0, shift)  # where all is masked so far, the weights are 0
        weights = weight_of(score - base[:, None], tiling.rate)
        decay = weight_of(state[0][0] - base, tiling.rate)
    added = ((shift, shift),)
    for i in tl.static_range(len(totals)):
        first, second = state[1 + i]
        if totals[i].term >= 0:
            identity = constant(totals[i].reduction.identity, totals[i].reduction.dtype)
            real = within(terms[2 * totals[i].term], step, identity, tiling)
            imaginary = within(terms[2 * totals[i].term + 1], step, identity, tiling)
            if totals[i].is_weighted:
                real, imaginary = real * weights, imaginary * weights
        else:
            real, imaginary = weights, weights
        if totals[i].is_weighted:
            first, second = first * (decay[:, None] if totals[i].has_matrix else decay), second * decay
        if totals[i].has_matrix:
            first = add_product(first, real, totals[i], batch, n, tiling)
            second = state[1 + i][1]
        elif totals[i].has_position:
            first, second = add_extreme(
                (first, second), real, tl.cast(step, tiling.index_type) * tiling.n, totals[i], tiling
            )
        else:
            real, imaginary = (
                of_rows(real, totals[i].reduction.kind),
                of_rows(imaginary, totals[i].reduction.kind),
            )
            first, second = merge(
                (first, second), (real.to(first.dtype), imaginary.to(first.dtype)), totals[i].reduction
            )
        added = added + ((first, second),)  # noqa: RUF005
    return added


@triton.jit
def final_state(state: tl.tuple, totals: tl.tuple, tiling: tl.tuple) -> tl.tuple:
    """Return the shift, each total and its position as matrices, and what is finite if 3xTF32 was right."""
    shift = state[0][0][:, None]
    found, doubt = ((shift, shift),), tl.zeros((tiling.m,), tl.float32)
    for i in tl.static_range(len(totals)):
        first, second = state[1 + i][0], state[1 + i][1][:, None]
        if not totals[i].has_matrix:
            first = first[:, None]
        elif totals[i].method == "split3":
            first = unlifted(first)
            doubt += tl.sum(first, 1)
        found = found + ((first, second),)  # noqa: RUF005
        if totals[i].has_position:
            found = found + ((second, second),)  # noqa: RUF005
    return found, doubt
