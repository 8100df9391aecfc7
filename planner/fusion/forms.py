"""The forms in which one kernel can run a fused step.

    FlatForm  one reduction at most, and so a plain map-reduce
    RowForm   reductions along a row, and an expression that reads them: a layer norm
    TileForm  products as tiles, then an expression, and then maybe reductions or another product: attention

A step may have several forms. `costs.priced_forms` ranks them, for the planner and for the kernels alike.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from itertools import permutations
from typing import NamedTuple

from ..dtypes import is_complex, is_integral
from ..ir.expr import ScalarExpr
from .formulas import Formulas, Modes, Reduction, Source
from .softmax import UNROLLED_SIDE, NoSinglePass, SinglePass, Total

_UNROLLED_TERMS = 8  # half of the shortest sum that tensor cores take
_MOST_SOURCES = 32  # of a tile: a kernel has 4 KiB of parameters
_MOST_TILE_VALUES = 3  # each takes up to a quarter of the registers
_MOST_TOTALS = 6
_MOST_OUTER_BYTES = 1024  # of one row of the second product's accumulator, which never leaves the registers
_FULL_SIDE = 128  # a tile is no longer, so more rows or columns bring no more reuse
_NO_MODES: Modes = frozenset()


class FlatForm(NamedTuple):
    """One expression of the step's operands."""

    expr: ScalarExpr


class RowForm(NamedTuple):
    """Reductions along the same modes, which may read those before them, and a value that reads them."""

    rows: Modes
    terms: Modes
    levels: tuple[Reduction, ...]
    result: int  # its position. It varies along the terms if the output has those


class Dot(NamedTuple):
    """A leaf that is a tile of a product on tensor cores."""

    operands: frozenset[Source]
    summed: Modes
    compute: str


class TileForm(NamedTuple):
    """Values on tiles of rows by columns, which are either stored or accumulated along the columns.

    In `o[h,q,e] = softmax(sum(Q[h,q,d] * K[h,k,d], d), k) * V[h,k,e]`, h is the batch, q the rows, k the
    columns and e the outer modes. It has one `Dot`, which is the score, and two totals: the weights, and
    those times V.
    """

    batch: Modes
    rows: Modes
    columns: Modes
    values: tuple[Dot | Reduction, ...]  # a `Reduction` is a loop of plain arithmetic, as for a distance
    result: int  # its position: of the values if there are no totals, and of the totals otherwise
    totals: tuple[Total, ...] = ()
    score: int | None = None
    rate: float = 1.0  # a term's weight is `exp(rate * (score - the largest score))`
    outer: Modes = _NO_MODES  # of the totals that have a matrix
    unrolled: Modes = _NO_MODES  # the short modes for each of whose indices a total has its own accumulator

    @property
    def at_tile(self) -> list[int]:
        """The positions of what is computed for each element of a tile."""
        terms = [x for x in (self.score, *(total.term for total in self.totals)) if x is not None]
        return terms if self.totals else [self.result]


Form = FlatForm | RowForm | TileForm


def forms_of(formulas: Formulas) -> Iterator[Form]:
    """Yield each form that a step has."""
    reductions, kept = formulas.reductions_of(formulas.root), frozenset(formulas.step.kept)
    last = formulas.leaf_at(formulas.root)
    if not reductions or reductions == [last]:
        yield _flat(formulas, reductions)
    elif len({(x.summed, x.kept) for x in reductions}) == 1:
        rows, terms = reductions[0].kept, reductions[0].summed
        if kept in (rows, rows | terms):
            yield RowForm(rows, terms, tuple(reductions), formulas.root)
    if reductions:
        with suppress(NoSinglePass):
            yield _stored_tiles(formulas, kept)
        with suppress(NoSinglePass):
            yield _accumulated_tiles(formulas, reductions[-1].summed, kept)


def _flat(formulas: Formulas, reductions: Sequence[Reduction]) -> FlatForm:
    step = formulas.step
    value, kind = (reductions[0].term, reductions[0].kind) if reductions else (formulas.root, "sum")
    expr, _ = formulas.extracted([value], [Source(i) for i in range(len(step.operands))])
    first_counter = len(step.operands) - step.counters
    ops = [
        op._replace(function="index", operand=op.operand - first_counter)
        if op.function == "read" and op.operand >= first_counter
        else op
        for op in expr.ops
    ]
    return FlatForm(ScalarExpr(tuple(ops), kind))


def _stored_tiles(formulas: Formulas, kept: Modes) -> TileForm:
    """Return the form of an epilogue."""
    result = _with_tile_values(formulas, formulas.root, None)
    return _with_sides(formulas, TileForm(_NO_MODES, _NO_MODES, _NO_MODES, (), result), kept, kept)


def _accumulated_tiles(formulas: Formulas, summed: Modes, kept: Modes) -> TileForm:
    """Return the form whose columns are among the modes `summed`."""
    root = _with_tile_values(formulas, formulas.root, summed)
    reductions = [x for x in formulas.reductions_of(root) if x.summed == summed]
    if not reductions or not summed.isdisjoint(formulas.modes(root)):
        raise NoSinglePass
    found = SinglePass(formulas, reductions, root)
    form = TileForm(_NO_MODES, _NO_MODES, _NO_MODES, (), found.closing, tuple(found.totals))
    form = form._replace(score=found.score, rate=found.rate, outer=found.outer)
    is_plain_product = all(
        x.matrix and not x.is_weighted and isinstance(formulas.leaf_at(x.term or 0), Source)
        for x in form.totals
    )
    if is_plain_product or not summed.isdisjoint(kept):  # the first is for the form of an epilogue
        raise NoSinglePass
    if any(not form.outer.isdisjoint(formulas.modes(x)) for x in form.at_tile):
        raise NoSinglePass
    width = 8 if any(x.dtype == "float64" for x in form.totals) else 4
    if formulas.size(form.outer) * width > _MOST_OUTER_BYTES:
        raise NoSinglePass
    form = form._replace(unrolled=_NO_MODES if form.outer else _shared_along(formulas, form, kept))
    if len(form.totals) * formulas.size(form.unrolled) > _MOST_TOTALS:
        raise NoSinglePass
    return _with_sides(formulas, form, (kept | summed) - form.outer - form.unrolled, summed)


def _with_tile_values(formulas: Formulas, position: int, accumulated: Modes | None) -> int:
    """Unroll the short reductions, and turn products into `Dot`s. Those over `accumulated` stay."""

    def value_of(leaf: Hashable) -> int | None:
        if not isinstance(leaf, Reduction):
            return None
        leaf = leaf._replace(term=_with_tile_values(formulas, leaf.term, accumulated))
        if leaf.summed == accumulated:
            return formulas.reduced(leaf)
        if any(not isinstance(x, Source) for x in formulas.leaves_of(leaf.term)):
            raise NoSinglePass
        if formulas.size(leaf.summed) <= _UNROLLED_TERMS:
            return formulas.unrolled(leaf)
        return _as_dot(formulas, leaf)

    return formulas.substituted(position, value_of)


def _as_dot(formulas: Formulas, reduction: Reduction) -> int:
    """Return a product of two operands as a `Dot` times its other factors, or else the reduction itself."""
    dtype, inside, outside, pending = formulas[reduction.term].dtype, [], [], [reduction.term]
    while pending:
        position = pending.pop()
        if reduction.summed.isdisjoint(formulas.modes(position)):
            outside.append(position)
        elif formulas[position].function == "multiply":
            pending += formulas[position].arguments
        else:
            inside.append(formulas.leaf_at(position))
    operands = frozenset(x for x in inside if isinstance(x, Source) and not formulas.is_counter(x))
    is_real = not (
        is_integral(dtype) or any(is_complex(x) for x in (dtype, *map(formulas.dtype_of, operands)))
    )
    if reduction.kind != "sum" or not is_real or not len(operands) == len(inside) == 2:
        return formulas.reduced(reduction)
    modes = frozenset().union(*map(formulas.modes_of_leaf, operands)) - reduction.summed
    dot = formulas.leaf(Dot(operands, reduction.summed, reduction.compute), dtype, modes)
    return formulas.product([dot, *outside], dtype)


def _shared_along(formulas: Formulas, form: TileForm, kept: Modes) -> Modes:
    """Return the short kept modes along which most of a term's work is the same, as in a force."""
    needed = formulas.needed(*form.at_tile)
    varying = [formulas.modes(x) for x in needed if formulas[x].arguments]
    found: set[int] = set()
    for mode in sorted(kept):
        is_shared = 2 * sum(mode in modes for modes in varying) <= len(varying)
        fixed = [x for x in formulas.leaves_of(*form.at_tile) if not isinstance(x, Source)]
        is_free = not any(mode in formulas.modes_of_leaf(x) for x in fixed)
        if is_shared and is_free and form.score is None and formulas.size([*found, mode]) <= UNROLLED_SIDE:
            found.add(mode)
    return frozenset(found)


def _with_sides(formulas: Formulas, form: TileForm, domain: Modes, may_be_columns: Modes) -> TileForm:
    """Divide the modes of `domain` so that no operand of a product has both the rows and the columns."""
    leaves = formulas.leaves_of(*form.at_tile)
    values = [x for x in leaves if isinstance(x, Dot | Reduction)]
    sources = formulas.sources_of(*form.at_tile)
    if (
        len(values) > _MOST_TILE_VALUES
        or len(sources) * formulas.size(form.unrolled) > 2 * _MOST_SOURCES
        or len(sources) > _MOST_SOURCES
    ):
        raise NoSinglePass
    matrices = [formulas.modes_of_leaf(x.matrix) for x in form.totals if x.matrix]
    pairs = [list(map(formulas.modes_of_leaf, x.operands)) for x in values if isinstance(x, Dot)]
    streamed = [
        modes - x.summed for x in values for modes in map(formulas.modes_of_leaf, operands_of(formulas, x))
    ]
    holders = [*streamed, *matrices] or list(map(formulas.modes_of_leaf, sources))
    groups: dict[tuple[bool, ...], Modes] = {(): _NO_MODES}
    for mode in sorted(domain):
        key = mode in may_be_columns, *(mode in modes for modes in holders)
        groups[key] = groups.get(key, _NO_MODES) | {mode}

    def is_valid(rows: Modes, columns: Modes) -> bool:
        has_both = any(modes & rows and modes & columns for modes in streamed)
        is_shared = any(all(modes & side for modes in pair) for pair in pairs for side in (rows, columns))
        return (
            bool(columns)
            and columns <= may_be_columns
            and not (has_both or is_shared or any(x & rows for x in matrices))
        )

    def merit(sides: tuple[Modes, Modes]) -> tuple[int, bool, int]:
        rows, columns = (min(_FULL_SIDE, formulas.size(x)) for x in sides)
        fastest = min(domain, key=lambda mode: abs(formulas.step.output.strides[mode]))
        return rows * columns, not form.totals and fastest in sides[1], formulas.size(sides[1])

    valid = [x for x in permutations(groups.values(), 2) if is_valid(*x)]
    if not valid:
        raise NoSinglePass
    rows, columns = max(valid, key=merit)
    if any(x.kind.startswith("arg") for x in form.totals) and columns != may_be_columns:
        raise NoSinglePass
    return form._replace(batch=domain - rows - columns, rows=rows, columns=columns, values=tuple(values))


def operands_of(formulas: Formulas, value: Dot | Reduction) -> list[Source]:
    """Return what a tile value loads for each of its terms."""
    sources = sorted(value.operands) if isinstance(value, Dot) else formulas.sources_of(value.term)
    return [x for x in sources if isinstance(value, Dot) or value.summed & formulas.modes_of_leaf(x)]
