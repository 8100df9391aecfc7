"""Estimates by which a fused step is compared with the steps that it would replace. None is measured.

`Target` prices any expression alike. That cannot tell whether a value is cheaper to compute again than to
read, so these estimates also count an expression's instructions.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import inf, prod
from typing import NamedTuple

from ..dtypes import is_complex, itemsize, real
from ..ir.expr import ScalarOp
from ..ir.functions import FUNCTIONS
from ..rounding import capped_float, ceil_div, power_of_two, round_up
from ..steps.contraction import Contraction, Strided
from ..target import H200
from .forms import Dot, FlatForm, Form, RowForm, TileForm, forms_of
from .formulas import Formulas, Modes, Reduction

_INSTRUCTIONS_PER_SECOND = 15e12  # half of what 132 multiprocessors of 128 threads issue at 1.755 GHz
_LOAD = 2  # instructions, with its address
_FLOAT64_SLOWDOWN = 3  # of a function from libdevice
_LOGSUMEXP = 20  # instructions that add a term to one
_WEIGHT = 4  # instructions for a maximum and a weight of an online softmax
_ROW_OVERHEAD = 40  # instructions that find a row, and merge what its threads have reduced
_L2_BYTES_PER_SECOND = 5.5e12  # at which blocks read what others have read too
_MULTIPROCESSORS = 132
_FILLING_ELEMENTS = _MULTIPROCESSORS * 2048  # in flight at once, with which rows keep the memory busy
HELD_ROW = 16384  # elements of a row that a block holds in its registers, and so reads only once
_HELD_COLUMN = 256  # the same where the rows are fastest in memory, so that a block takes many
_SMALL_TILE, _SPLIT_COLUMNS = 64, 256  # a tile's side, and the columns of a block, where blocks are few
_ACCUMULATING_SLOWDOWN = 1.15  # of tensor cores that wait for the arithmetic between two tiles
_SHORT_RUNS_SLOWDOWN = 1.5  # of tiles that only read a tensor, which whole rows do in longer runs
_SCATTERED_SLOWDOWN = 4  # of a tensor whose fastest mode no side of a tile has


class PricedForm(NamedTuple):
    seconds: float
    formulas: Formulas
    form: Form


def priced_forms(step: Contraction) -> list[PricedForm]:
    """Return a fused step's forms, the fastest first. There are none if no kernel can run it."""
    formulas = Formulas(step)
    priced = [PricedForm(_form_seconds(formulas, x), formulas, x) for x in forms_of(formulas)]
    return sorted(priced, key=lambda x: x.seconds)


@lru_cache(1024)  # a model's layers repeat a few steps
def step_seconds(step: Contraction) -> float:
    """Estimate any step. A fused one that no kernel can run takes for ever."""
    if step.parts:
        return min((x.seconds for x in priced_forms(step)), default=inf)
    if not step.expr:
        return H200.contraction_seconds(step)
    length = instructions(step.expr.ops) + (_LOGSUMEXP if step.expr.reduction == "logsumexp" else 1)
    # Along a reduction, a thread loads each operand for several of its elements.
    loads = sum(
        1 if step.bytes_of(x) == prod(step.extents) * itemsize(x.dtype) or not step.summed else 0.25
        for x in step.operands
    )
    arithmetic = capped_float(prod(step.extents)) * (length + _LOAD * loads) / _INSTRUCTIONS_PER_SECOND
    return H200.launch_seconds + H200.overlapped(arithmetic, H200.memory_seconds(capped_float(step.traffic)))


def instructions(ops: Iterable[ScalarOp]) -> int:
    """Return about how many machine instructions some ops become."""
    total = 0
    for op in (x for x in ops if x.arguments):
        cost = FUNCTIONS[op.function].cost if op.function in FUNCTIONS and op.function != "power" else 1
        cost *= _FLOAT64_SLOWDOWN if cost > 2 and real(op.dtype) == "float64" else 1
        total += cost * (3 if is_complex(op.dtype) else 1)
    return total


def _form_seconds(formulas: Formulas, form: Form) -> float:
    if isinstance(form, FlatForm):
        return step_seconds(formulas.step._replace(expr=form.expr, action="", parts=()))
    return H200.launch_seconds + (
        _row_seconds(formulas, form) if isinstance(form, RowForm) else _tile_seconds(formulas, form)
    )


def _length(formulas: Formulas, positions: Iterable[int], *sides: Modes) -> int:
    """Return the instructions of those ops that vary along each of these sides."""
    needed = formulas.needed(*positions)
    return instructions(
        formulas[x] for x in needed if all(side & formulas.modes(x) for side in sides if side)
    )


def fastest_mode(tensor: Strided) -> int | None:
    return min(
        (mode for mode, x in enumerate(tensor.strides) if x),
        key=lambda x: abs(tensor.strides[x]),
        default=None,
    )


def _row_seconds(formulas: Formulas, form: RowForm) -> float:
    step, values = formulas.step, [*(x.term for x in form.levels), form.result]
    rows, terms = (capped_float(formulas.size(x)) for x in (form.rows, form.terms))
    streamed = [
        step.operands[x.operand]
        for x in formulas.sources_of(*values)
        if form.terms & formulas.modes_of_leaf(x)
    ]
    largest = max(streamed, key=step.bytes_of, default=step.output)
    held = HELD_ROW if fastest_mode(largest) in form.terms else _HELD_COLUMN
    passes = 1 if terms <= held else len(form.levels) + bool(form.terms & formulas.modes(form.result))
    length: float = _length(formulas, values, form.terms) + passes * _LOAD * len(streamed)
    length += sum(_LOGSUMEXP if x.kind == "logsumexp" else 1 for x in form.levels)
    length += (_length(formulas, values) + _ROW_OVERHEAD * len(form.levels)) / terms
    reread = passes * rows * terms * sum(itemsize(x.dtype) for x in streamed) / _L2_BYTES_PER_SECOND
    memory = H200.memory_seconds(capped_float(step.traffic + (passes - 1) * step.bytes_of(largest) // 2))
    busy = min(1, rows * min(terms, held) / min(_FILLING_ELEMENTS, rows * terms))
    return H200.overlapped(rows * terms * length / _INSTRUCTIONS_PER_SECOND, max(memory, reread / 2)) / busy


def _tile_seconds(formulas: Formulas, form: TileForm) -> float:
    step = formulas.step
    batch, m, n, outer = (formulas.size(x) for x in (form.batch, form.rows, form.columns, form.outer))
    padded = [round_up(x, max(16, min(_SMALL_TILE, power_of_two(x)))) for x in (m, n)]
    elements = capped_float(batch * prod(padded))
    products = [(formulas.size(x.summed), x.compute) for x in form.values if isinstance(x, Dot)]
    products += [(power_of_two(outer), x.compute) for x in form.totals if x.matrix]
    tensor = sum(elements * round_up(k, 16) / H200.rate(dtype) for k, dtype in products)
    tensor *= _ACCUMULATING_SLOWDOWN if form.totals else 1

    length = _length(formulas, form.at_tile, form.rows, form.columns) + (form.score is not None) * _WEIGHT
    length += len(form.totals) * formulas.size(form.unrolled) + 1
    for loop in (x for x in form.values if isinstance(x, Reduction)):
        length += formulas.size(loop.summed) * (_length(formulas, [loop.term]) + 1)
    scattered = sum(step.bytes_of(x) for x in step.tensors if fastest_mode(x) in form.batch)
    traffic = step.traffic + (_SCATTERED_SLOWDOWN - 1) * scattered
    blocks = batch * ceil_div(m, _SMALL_TILE) * ceil_div(n, _SPLIT_COLUMNS if form.totals else _SMALL_TILE)
    arithmetic = H200.overlapped(tensor, elements * length / _INSTRUCTIONS_PER_SECOND)
    seconds = H200.overlapped(arithmetic, H200.memory_seconds(capped_float(traffic))) / min(
        1, blocks / _MULTIPROCESSORS
    )
    is_read_once = not (form.values or form.outer) and any(
        form.rows | form.columns <= formulas.modes_of_leaf(x) for x in formulas.sources_of(*form.at_tile)
    )
    seconds *= _SHORT_RUNS_SLOWDOWN if is_read_once else 1
    return seconds + (H200.launch_seconds if form.totals and not form.outer else 0)
