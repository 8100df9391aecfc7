"""Compute tiles of products in registers, and store an expression of them or reduce it along each row."""

import triton
import triton.language as tl

from ..elementwise.code_kernel import evaluate
from ..elementwise.totals_kernel import add_term, empty_totals, value_of
from ..jit.addressing import fetch_numbers, fetch_tile, locate, put_numbers, span
from ..matmul.kernel import all_finite, finished, place, split3_product, unlifted
from .totals_kernel import add_tile, empty_state, final_state


@triton.jit
def fetch_element(view: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, more: tl.tuple) -> tl.tuple:
    """Load an operand's two parts at these rows, columns and `more` indices. A counter gives addresses."""
    stored: tl.constexpr = view.pointer.dtype.element_ty
    if view.counts:
        addresses = locate(view, (batch, m[:, None], n[None, :]) + more, 0)[0].to(tl.int64)  # noqa: RUF005
        halves = addresses, addresses
    elif (
        view.axes[2].used and not view.axes[1].used
    ):  # as a matrix, it would be loaded for each of a thread's rows
        real, imaginary = fetch_numbers(view, (batch, batch * 0, n) + more, stored)  # noqa: RUF005
        halves = real[None, :], imaginary[None, :]
    elif view.flipped:
        real, imaginary = fetch_numbers(view, (batch, m[None, :], n[:, None]) + more, stored)  # noqa: RUF005
        halves = tl.trans(real), tl.trans(imaginary)
    else:
        halves = fetch_numbers(view, (batch, m[:, None], n[None, :]) + more, stored)  # noqa: RUF005
    return halves


@triton.jit
def fetch_elements(views: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, more: tl.tuple) -> tl.tuple:
    found = ()
    if views is not None:
        for i in tl.static_range(len(views)):
            found = found + (fetch_element(views[i], batch, m, n, more),)  # noqa: RUF005 - no starred items
    return found


@triton.jit
def put_element(
    view: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, real: tl.tensor, imaginary: tl.tensor
) -> None:
    real, imaginary = tl.broadcast(tl.broadcast(real, m[:, None])[0], imaginary)
    if view.flipped:
        put_numbers(view, (batch, m[None, :], n[:, None]), tl.trans(real), tl.trans(imaginary))
    else:
        put_numbers(view, (batch, m[:, None], n[None, :]), real, imaginary)


@triton.jit
def add_products(
    tiles: tl.tuple, loop: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, k: tl.tensor
) -> tl.tuple:
    """Add some terms to each product of a `DotLoop`. An operand that two products share is loaded once."""
    left: tl.tuple = ()
    right: tl.tuple = ()
    added = ()
    for i in tl.static_range(len(loop.rows)):
        left = left + (fetch_tile(loop.rows[i], batch, m, k, 0).to(loop.compute),)  # noqa: RUF005
    for i in tl.static_range(len(loop.columns)):
        right = right + (fetch_tile(loop.columns[i], batch, k, n, 0).to(loop.compute),)  # noqa: RUF005
    for i in tl.static_range(len(loop.pairs)):
        x, y = left[loop.pairs[i][0]], right[loop.pairs[i][1]]
        if loop.method == "split3" and loop.is_one_step:
            tile = split3_product(x, y)
        elif loop.method == "split3":
            tile = tiles[i] + split3_product(x, y)
        elif loop.method == "native":
            tile = tl.dot(x, y, tiles[i], out_dtype=tiles[i].dtype)
        else:
            tile = tl.dot(x, y, tiles[i], input_precision=loop.method)
        if loop.waits:
            tile = finished(tile)
        added = added + (tile,)  # noqa: RUF005
    return added


@triton.jit
def tile_values(
    dots: tl.tuple, loops: tl.tuple, batch: tl.tensor, m: tl.tensor, n: tl.tensor, tiling: tl.tuple
) -> tl.tuple:
    """Return the tiles of the products and of the plain loops, and what is finite if 3xTF32 was right."""
    values, doubt = (), tl.zeros((tiling.m,), tl.float32)
    if dots is not None:
        for i in tl.static_range(len(dots)):
            tiles: tl.tuple = ()
            zeros = tl.zeros((tiling.m, tiling.n), tl.float64 if dots[i].compute.is_fp64() else tl.float32)
            for _ in tl.static_range(len(dots[i].pairs)):
                tiles = tiles + (zeros,)  # noqa: RUF005
            if dots[i].is_one_step:
                tiles = add_products(tiles, dots[i], batch, m, n, span(0, dots[i].k, tiling.index_type))
            else:
                for step in range(dots[i].steps):
                    tiles = add_products(
                        tiles, dots[i], batch, m, n, span(step, dots[i].k, tiling.index_type)
                    )
            for j in tl.static_range(len(dots[i].pairs)):
                tile = tiles[j]
                if dots[i].method == "split3":
                    tile = unlifted(tile)
                    doubt += tl.sum(tile, 1)
                values = values + ((tile, tile),)  # noqa: RUF005
    if loops is not None:
        for i in tl.static_range(len(loops)):
            totals = empty_totals((tiling.m, tiling.n), loops[i].reduction)
            for term in tl.range(loops[i].terms, loop_unroll_factor=4):  # whose addresses differ by constants
                operands = fetch_elements(loops[i].operands, batch, m, n, (tl.cast(term, tiling.index_type),))
                totals = add_term(totals, loops[i].code, operands, loops[i].reduction)
            values = values + (value_of(totals, loops[i].reduction),)  # noqa: RUF005
    return values, doubt


@triton.jit
def epilogue(
    dots: tl.tuple,
    loops: tl.tuple,
    operands: tl.tuple,
    code: tl.tuple,
    target: tl.tuple,
    tiling: tl.tuple,
    flags: tl.tensor,
) -> None:
    """Store one tile in each block. The code reads the operands, and then the tile values.

    3xTF32 turns inf into NaN, so it sets the block's flag. A launch that `redoes` takes the flagged blocks.
    """
    if tiling.redoes:  # noqa: SIM102 - the outer test is made by the compiler
        if tl.load(flags + tl.program_id(0)) == 0:
            return
    batch, row, column = place(tl.program_id(0), tiling)
    batch = batch.to(tiling.index_type)
    m = span(row, tiling.m, tiling.index_type)
    for part in tl.range(tiling.share, num_stages=1):
        n = span(column * tiling.share + part, tiling.n, tiling.index_type)
        values, doubt = tile_values(dots, loops, batch, m, n, tiling)
        real, imaginary = evaluate(code, fetch_elements(operands, batch, m, n, ()) + values)
        put_element(target, batch, m, n, real, imaginary)
        if flags is not None and not tiling.redoes:
            tl.store(flags + tl.program_id(0), tl.where(all_finite(doubt), 0, 1))


@triton.jit
def may_count(
    mask: tl.tuple, of_rows: tl.tuple, batch: tl.tensor, step: tl.tensor, tiling: tl.tuple
) -> tl.tensor:
    """Return whether a mask lets any element of a tile count. `of_rows` has the bounds already known."""
    bounds = of_rows
    for i in tl.static_range(len(mask.of_columns)):
        for last in tl.static_range(2):
            column = tl.cast(step, tiling.index_type) * tiling.n + last * (tiling.n - 1)
            bound = locate(mask.of_columns[i], (batch, column * 0, column), 0)[0].to(tl.int64)
            bounds = bounds + ((bound, bound),)  # noqa: RUF005
    return evaluate(mask.code, bounds)[0] != 0


@triton.jit
def counting_steps(
    mask: tl.tuple,
    bounded: tl.tuple,
    guards: tl.tensor,
    batch: tl.tensor,
    m: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    tiling: tl.tuple,
) -> tl.tuple:
    """Narrow a range of steps to those between the first and the last that a mask lets count."""
    elements, of_rows = fetch_elements(bounded, batch, m, tl.zeros((1,), tiling.index_type), ()), ()
    for i in tl.static_range(len(elements)):
        values = tl.broadcast(elements[i][0].to(tl.int64), m[:, None])[0]
        lowest, highest = tl.min(values), tl.max(values)
        of_rows = of_rows + ((lowest, lowest), (highest, highest))  # noqa: RUF005
    zero = tl.zeros((), tl.float32)
    for i in tl.static_range(mask.guards):
        zero += tl.load(guards + i)
    while (first < end) & (zero == 0) & ~may_count(mask, of_rows, batch, first, tiling):
        first += 1
    while (first < end) & (zero == 0) & ~may_count(mask, of_rows, batch, end - 1, tiling):
        end -= 1
    return first, end


@triton.jit
def accumulate(
    dots: tl.tuple,
    loops: tl.tuple,
    operands: tl.tuple,
    code: tl.tuple,
    totals: tl.tuple,
    closing: tl.tuple,
    closing_operands: tl.tuple,
    mask: tl.tuple,
    bounded: tl.tuple,
    guards: tl.tensor,
    tiling: tl.tuple,
    flags: tl.tensor,
) -> None:
    """Accumulate the tiles of some rows in each block, or with a split those of a share of the columns.

    The code gives the score, if there is one, and then the totals' terms. The flags are as for `epilogue`.
    """
    if tiling.redoes:  # noqa: SIM102 - the outer test is made by the compiler
        if tl.load(flags + tl.program_id(0)) == 0:
            return
    product, row, split = place(tl.program_id(0), tiling)
    batch = product.to(tiling.index_type)
    m = span(row, tiling.m, tiling.index_type)
    first = split * tiling.share
    end = tl.minimum(first + tiling.share, tiling.steps)
    if mask is not None:
        first, end = counting_steps(mask, bounded, guards, batch, m, first, end, tiling)

    state = empty_state(totals, tiling)
    doubts = tl.zeros((tiling.m,), tl.float32)
    for step in range(first, end):
        n = span(step, tiling.n, tiling.index_type)
        values, doubt = tile_values(dots, loops, batch, m, n, tiling)
        terms = evaluate(code, fetch_elements(operands, batch, m, n, ()) + values)
        state = add_tile(state, terms, totals, batch, step, tiling)
        doubts += doubt

    found, doubt = final_state(state, totals, tiling)
    outer = span(0, tiling.outer, tiling.index_type)
    results = evaluate(closing.code, fetch_elements(closing_operands, batch, m, outer, ()) + found)
    slab = batch * tiling.tiles_n + split
    for i in tl.static_range(len(closing.targets)):
        put_element(closing.targets[i], slab, m, outer, results[2 * i], results[2 * i + 1])
    if flags is not None and not tiling.redoes:
        tl.store(flags + tl.program_id(0), tl.where(all_finite(doubts + doubt), 0, 1))
