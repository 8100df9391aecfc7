"""Choose the tile of a row operation by heuristics, and make its launch."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ...planner.fusion.costs import HELD_ROW
from ...planner.fusion.forms import RowForm
from ...planner.fusion.formulas import Formulas, Reduction
from ...planner.rounding import ceil_div, power_of_two
from ...planner.steps.contraction import Contraction
from ..builder import LaunchBuilder
from ..choice import Choice, Excluded, KernelVerdict, LoweringContext, Tile, unestimated
from ..elementwise.code import Code
from ..elementwise.family import (
    Accumulator,
    ReductionTiling,
    accumulator_of,
    fastest_mode,
    operand_views,
    registers_of,
)
from ..fused.leaves import Loaded, code_of, kernel_form, loaded_sources
from ..gpu import WARP, Gpu
from ..launch import KernelView, Launch, variable
from ..modes import PAIR, ScalarTensor, scalars, size_of
from ..reduce.family import SUM_BLOCK
from ..views import numbers_view

# None of these is measured.
_ELEMENTS = 16  # for each thread: four wide loads of float32
_MOST_HELD_REGISTERS = 64  # of a thread, for the elements of its operands
_LEAST_WARPS, _MOST_WARPS = 4, 16
_LEAST_PIECE = 64  # terms. A shorter piece would not repay its own reduction
_LOOP_WARPS = 8  # where a row takes several steps
_FILLING_BLOCKS = 4  # for each multiprocessor


class Level(NamedTuple):
    """One reduction along the rows."""

    code: Code  # of a term
    reduction: Accumulator


class Piece(NamedTuple):
    """Some neighbouring terms of a block's rows. A row of 768 is held unpadded, as 512 and 256."""

    operands: tuple[KernelView, ...]
    target: KernelView
    tiling: ReductionTiling  # whose `terms` are the piece's
    first: int  # its first term


class RowWork(NamedTuple):
    """A `RowForm` with the tensors that its leaves read, and the one that it writes."""

    formulas: Formulas
    form: RowForm
    operands: Mapping[Hashable, Loaded]
    target: ScalarTensor

    def largest(self, builder: LaunchBuilder) -> ScalarTensor:
        return max([x.tensor for x in self.operands.values()], key=builder.bytes_of)

    def terms_are_fast(self, builder: LaunchBuilder) -> bool:
        return fastest_mode(self.largest(builder), [*self.form.terms, *self.form.rows]) in self.form.terms


def _work_of(step: Contraction) -> RowWork | None:
    formulas, form = kernel_form(step)
    if not isinstance(form, RowForm):
        return None
    operands = loaded_sources(formulas, [*(x.term for x in form.levels), form.result])
    return RowWork(formulas, form, operands, scalars(step.output, len(step.operands)))


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for a fused step whose reductions are all along the same rows, the default first."""
    work = _work_of(context.contraction)
    if work is None:
        return [Excluded("rows", "needs reductions that are all along the same rows", is_obvious=True)]
    tile = default_tile(LaunchBuilder(context.contraction), work, context.gpu)
    others = [tile._replace(warps=x) for x in (tile.warps // 2, 2 * tile.warps) if x <= _MOST_WARPS]
    return unestimated(Choice("rows", x) for x in (tile, *others))


def _pieces(terms: int) -> list[int]:
    """Return one or two powers of two that together hold a row."""
    head = power_of_two(terms) // 2
    tail = max(_LEAST_PIECE, power_of_two(max(1, terms - head)))
    return [head, tail] if tail < head else [power_of_two(terms)]


def default_tile(builder: LaunchBuilder, work: RowWork, gpu: Gpu) -> Tile:
    """Return a tile that holds whole rows if it can. Its m is the rows, and its k the terms."""
    rows, pieces = power_of_two(builder.size(work.form.rows)), _pieces(builder.size(work.form.terms))
    terms = sum(pieces)
    whole = [x for x in work.operands.values() if not work.form.terms.isdisjoint(x.tensor.strides)]
    registers = max(1, sum(registers_of(x.source.dtype) for x in whole))
    held = min(HELD_ROW, _MOST_WARPS * WARP * _MOST_HELD_REGISTERS // power_of_two(registers))
    # Where the rows are fastest in memory, a tile needs enough of them for whole cache lines.
    least_rows = 1 if work.terms_are_fast(builder) else min(rows, WARP)
    if least_rows * terms > held:
        return Tile(least_rows, 1, _LOOP_WARPS * WARP * _ELEMENTS // 2 // least_rows, _LOOP_WARPS)
    filling = power_of_two(ceil_div(rows, _FILLING_BLOCKS * gpu.multiprocessors))
    height = max(least_rows, min(filling, _LEAST_WARPS * WARP * _ELEMENTS // pieces[0]))
    return Tile(
        height, 1, terms, min(_MOST_WARPS, max(_LEAST_WARPS, height * pieces[0] // (WARP * _ELEMENTS)))
    )


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    work = _work_of(contraction)
    assert work
    add_rows(builder, work, choice.tile)


def add_rows(builder: LaunchBuilder, work: RowWork, tile: Tile, name: str = "rows") -> None:
    formulas, form, operands, target = work
    largest, terms_are_fast = work.largest(builder), work.terms_are_fast(builder)
    rows, terms = (builder.order(largest.fastest_first(sorted(x))) for x in (form.rows, form.terms))
    tensors, sources = zip(*operands.values())
    leaves = {leaf: x.source for leaf, x in operands.items()}

    def level(reduction: Reduction) -> Level:
        dtype = formulas[reduction.term].dtype
        return Level(
            code_of(formulas, [reduction.term], leaves, form.levels), accumulator_of(reduction.kind, dtype)
        )

    count, steps = size_of(terms), ceil_div(size_of(terms), tile.k)

    def piece(first: int, length: int) -> Piece:
        is_ragged = (first + length > count) if steps == 1 else count % length != 0
        whole = size_of(rows) % tile.m == 0, not is_ragged
        orders, sides = [rows, terms], (tile.m, length)
        direction = 1 if terms_are_fast else -1
        views = operand_views(
            tensors, sources, orders[::direction], sides[::direction], tile.warps, whole[::direction]
        )
        assert views
        has_terms = not form.terms.isdisjoint(target.strides)
        written = numbers_view(target, orders, [axis for axis in (0, 1) if whole[axis]])
        written = written._replace(
            axes=(written.axes[0], written.axes[1]._replace(used=has_terms), *written.axes[2:])
        )
        tiling = ReductionTiling(
            outputs=tile.m,
            terms=length,
            terms_axis=int(terms_are_fast),
            all_terms=variable(count),
            steps=variable(steps),
            chain=SUM_BLOCK if steps > 2 * SUM_BLOCK else None,
            index_type=builder.index_type([*tensors, target], [rows, terms]),
            is_one_step=steps == 1,
            is_ragged=is_ragged,
        )
        return Piece(views, written, tiling, first)

    head, *tail = _pieces(count) if steps == 1 else [tile.k]
    result = (
        form.result
        if PAIR not in target.strides
        else formulas.ops.cast(form.result, formulas.step.output.dtype)
    )
    pieces = piece(0, head), piece(head, tail[0]) if tail else None
    arguments = (
        *pieces,
        tuple(map(level, form.levels)),
        code_of(formulas, [result], leaves, form.levels),
        bool(tail),
    )
    name = f"{name}_{formulas[form.result].dtype}_{tile.m}x{tile.k}"
    grid = ceil_div(size_of(rows), tile.m), 1
    builder.add(Launch("rows.kernel.rows", name, grid, arguments, tile.warps, strict=True))
