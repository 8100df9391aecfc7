"""Evaluate an expression on tiles of its operands, with a reduction or without."""

import triton
import triton.language as tl

from ..jit.addressing import along, fetch_numbers, locate, put_numbers, span
from .code_kernel import evaluate
from .totals_kernel import add_term, collapse, empty_totals, merge, value_of


@triton.jit
def fetch_matrix(view: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Load a tile's two parts as stored. `flipped` changes which threads load them, not the result.

    A counter gives its addresses instead, and a table its pointers and their mask.
    """
    stored: tl.constexpr = view.pointer.dtype.element_ty
    if view.looks_up:
        halves = locate(view, (rows[:, None], columns[None, :]), 0)
    elif view.counts:
        addresses = locate(view, (rows[:, None], columns[None, :]), 0)[0].to(tl.int64)
        halves = addresses, addresses
    elif view.flipped:
        real, imaginary = fetch_numbers(view, (rows[None, :], columns[:, None]), stored)
        halves = tl.trans(real), tl.trans(imaginary)
    else:
        halves = fetch_numbers(view, (rows[:, None], columns[None, :]), stored)
    return halves


@triton.jit
def fetch_matrices(views: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    matrices = ()
    if views is not None:
        for i in tl.static_range(len(views)):
            matrices = matrices + (fetch_matrix(views[i], rows, columns),)  # noqa: RUF005 - no starred items
    return matrices


@triton.jit
def elementwise(operands: tl.tuple, target: tl.tuple, code: tl.tuple, tiling: tl.tuple) -> None:
    """Compute one tile in each block. Loads precede stores, so the target may be an operand."""
    block, across = tl.program_id(0).to(tl.uint32), tiling.tiles_across.to(tl.uint32)
    rows = span(block // across, tiling.rows, tiling.index_type)
    columns = span(block % across, tiling.columns, tiling.index_type)
    real, imaginary = evaluate(code, fetch_matrices(operands, rows, columns))
    real = tl.broadcast_to(real, (tiling.rows, tiling.columns))
    imaginary = tl.broadcast_to(imaginary, (tiling.rows, tiling.columns))
    put_numbers(target, (rows[:, None], columns[None, :]), real, imaginary)


@triton.jit
def finish(
    totals: tl.tuple,
    indices: tl.tuple,
    addend: tl.tuple,
    target: tl.tuple,
    closing: tl.tuple,
    reduction: tl.tuple,
) -> None:
    """Store the epilogue's value, whose operands are the accumulators and any addend."""
    operands = (value_of(totals, reduction),)
    if addend is not None:
        operands = operands + (fetch_numbers(addend, indices, addend.pointer.dtype.element_ty),)  # noqa: RUF005
    real, imaginary = evaluate(closing, operands)
    put_numbers(target, indices, real, tl.broadcast_to(imaginary, real.shape))


@triton.jit
def fetch_terms(operands: tl.tuple, outputs: tl.tensor, terms: tl.tensor, tiling: tl.tuple) -> tl.tuple:
    if tiling.terms_axis == 1:
        matrices = fetch_matrices(operands, outputs, terms)
    else:
        matrices = fetch_matrices(operands, terms, outputs)
    return matrices


@triton.jit
def add_step(
    totals: tl.tuple,
    operands: tl.tuple,
    known: tl.tuple,
    code: tl.tuple,
    outputs: tl.tensor,
    step: tl.tensor,
    tiling: tl.tuple,
    reduction: tl.tuple,
) -> tl.tuple:
    """Add one step's terms. Those past the end are made of zeros, may be anything, and are dropped."""
    terms = span(step, tiling.terms, tiling.index_type)
    first, second = add_term(totals, code, fetch_terms(operands, outputs, terms, tiling) + known, reduction)
    if tiling.is_ragged:
        inside = along(terms, tiling.terms_axis) < tiling.all_terms
        first, second = tl.where(inside, first, totals[0]), tl.where(inside, second, totals[1])
    return first, second


@triton.jit
def reduce_terms(
    operands: tl.tuple,
    known: tl.tuple,
    code: tl.tuple,
    outputs: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    tiling: tl.tuple,
    reduction: tl.tuple,
) -> tl.tuple:
    """Reduce every `splits`th step of some outputs' terms. The code reads the operands, and then `known`."""
    if tiling.terms_axis == 1:
        empty = empty_totals((tiling.outputs, tiling.terms), reduction)
    else:
        empty = empty_totals((tiling.terms, tiling.outputs), reduction)
    totals = empty
    if tiling.chain is None:
        for step in range(split, tiling.steps, splits):
            totals = add_step(totals, operands, known, code, outputs, step, tiling, reduction)
    else:  # a long float32 sum loses its late terms without blocked summation
        for start in range(split, tiling.steps, splits * tiling.chain):
            chain = empty
            for step in range(start, tl.minimum(start + splits * tiling.chain, tiling.steps), splits):
                chain = add_step(chain, operands, known, code, outputs, step, tiling, reduction)
            totals = merge(totals, chain, reduction)
    return collapse(totals, tiling.terms_axis, reduction)


@triton.jit
def elementwise_reduce(
    operands: tl.tuple,
    addend: tl.tuple,
    target: tl.tuple,
    code: tl.tuple,
    closing: tl.tuple,
    tiling: tl.tuple,
    reduction: tl.tuple,
) -> None:
    """Reduce a run of outputs in each block, or with a split some of their terms."""
    outputs = span(tl.program_id(0), tiling.outputs, tiling.index_type)
    split = tl.program_id(1)
    first, second = reduce_terms(operands, (), code, outputs, split, tl.num_programs(1), tiling, reduction)
    row = tl.reshape(first, (1, tiling.outputs)), tl.reshape(second, (1, tiling.outputs))
    slab = tl.zeros((1, 1), tiling.index_type) + split
    finish(row, (outputs[None, :], slab), addend, target, closing, reduction)
