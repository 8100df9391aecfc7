"""Reduce some rows several times, and then evaluate an expression of those reductions."""

import triton
import triton.language as tl

from ..elementwise.code_kernel import evaluate
from ..elementwise.kernel import fetch_terms, reduce_terms
from ..elementwise.totals_kernel import collapse, empty_totals, merge, value_of
from ..jit.addressing import along, put_numbers, span


@triton.jit
def terms_of(piece: tl.tuple) -> tl.tensor:
    return span(0, piece.tiling.terms, piece.tiling.index_type) + piece.first


@triton.jit
def reduce_held(values: tl.tuple, level: tl.tuple, piece: tl.tuple) -> tl.tuple:
    """Reduce a piece of some rows that lies in the registers."""
    first, second = evaluate(level.code, values)
    if level.reduction.kind == "logsumexp":
        second = tl.full((), 1, first.dtype)
    if piece.tiling.terms_axis == 1:
        empty = empty_totals((piece.tiling.outputs, piece.tiling.terms), level.reduction)
    else:
        empty = empty_totals((piece.tiling.terms, piece.tiling.outputs), level.reduction)
    if piece.tiling.is_ragged:
        inside = along(terms_of(piece), piece.tiling.terms_axis) < piece.tiling.all_terms
        first, second = tl.where(inside, first, empty[0]), tl.where(inside, second, empty[1])
    totals = tl.broadcast_to(first, empty[0].shape), tl.broadcast_to(second, empty[0].shape)
    return collapse(totals, piece.tiling.terms_axis, level.reduction)


@triton.jit
def store(piece: tl.tuple, code: tl.tuple, values: tl.tuple, rows: tl.tensor, terms: tl.tensor) -> None:
    real, imaginary = evaluate(code, values)
    row, term = along(rows, 1 - piece.tiling.terms_axis), along(terms, piece.tiling.terms_axis)
    real, imaginary = tl.broadcast(tl.broadcast(real, row)[0], imaginary)
    put_numbers(piece.target, (row, term), real, imaginary)


@triton.jit
def rows(head: tl.tuple, tail: tl.tuple, levels: tl.tuple, code: tl.tuple, HAS_TAIL: tl.constexpr) -> None:
    """Take some whole rows in each block, in one or two pieces. A code reads the operands and earlier levels.

    Rows that the registers cannot hold are read again for each level, mostly from the cache.
    """
    own = span(tl.program_id(0), head.tiling.outputs, head.tiling.index_type)
    held = fetch_terms(head.operands, own, terms_of(head), head.tiling)
    if HAS_TAIL:
        rest = fetch_terms(tail.operands, own, terms_of(tail), tail.tiling)
    known = ()
    for i in tl.static_range(len(levels)):
        if head.tiling.is_one_step:
            totals = reduce_held(held + known, levels[i], head)
        else:
            totals = reduce_terms(
                head.operands, known, levels[i].code, own, 0, 1, head.tiling, levels[i].reduction
            )
        if HAS_TAIL:
            totals = merge(totals, reduce_held(rest + known, levels[i], tail), levels[i].reduction)
        known = known + (value_of(totals, levels[i].reduction),)  # noqa: RUF005 - Triton has no starred items
    if head.tiling.is_one_step or not head.target.axes[1].used:
        store(head, code, held + known, own, terms_of(head))
    else:
        for step in range(head.tiling.steps):
            terms = span(step, head.tiling.terms, head.tiling.index_type)
            store(head, code, fetch_terms(head.operands, own, terms, head.tiling) + known, own, terms)
    if HAS_TAIL and tail.target.axes[1].used:
        store(tail, code, rest + known, own, terms_of(tail))
