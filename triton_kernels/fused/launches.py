"""The launches of a `TileForm`: any packing, the kernel, its repair, and the combining of a split."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from ...planner.dtypes import COUNTER, HALF_TYPES, accumulator, bounds, is_complex, real
from ...planner.fusion.forms import Dot, RowForm
from ...planner.fusion.formulas import Modes, Reduction, Source
from ...planner.fusion.masks import Bound, mask_of
from ...planner.fusion.softmax import SHIFT, Position, Total
from ...planner.ir.expr import ExprBuilder
from ...planner.rounding import ceil_div, power_of_two
from ..choice import Choice, Tile
from ..elementwise.code import Code
from ..elementwise.family import Accumulator, MapReduceWork, accumulator_of, add_reduction, fastest_mode
from ..elementwise.translate import OperandType, factors_of, translate
from ..gpu import LEAST_DOT_SIDE, Gpu
from ..launch import KernelView, Launch, Pointer, RuntimeInt, Type, variable
from ..matmul.costs import register_limit
from ..matmul.launches import MatmulLaunches
from ..matmul.layout import (
    COLUMNS,
    ROWS,
    Free,
    ProductOrders,
    rows_pass_through_registers,
)
from ..modes import PAIR, SPLIT, Digit, Order, ScalarTensor, modes_of, size_of
from ..product import MatrixProduct, Side
from ..reduce.family import SUM_BLOCK
from ..rows.family import RowWork, add_rows, default_tile
from ..transpose.family import transpose
from ..views import numbers_view, pointer, scalar_type
from .layout import Matrix, TileLayout, method_for
from .leaves import Loaded, code_of, fixed_at, loaded, loaded_sources

GUARD_SPLITS = 1024  # at most, which is enough blocks to keep the memory busy
_REDO_COLUMNS = 16  # plain multiply-adds hold all terms of a tile's sides in registers


class DotLoop(NamedTuple):
    """Products that have the same terms, and so share one loop and any operand."""

    rows: tuple[KernelView, ...]  # by batch, rows and terms
    columns: tuple[KernelView, ...]  # by batch, terms and columns
    pairs: tuple[tuple[int, int], ...]  # of those, for each product
    steps: RuntimeInt
    k: int  # terms in a step
    is_one_step: bool
    method: str  # as in `Choice`
    compute: Type
    waits: bool  # as in `MatmulTiling`


class PlainLoop(NamedTuple):
    """A tile value that is computed term by term, with no tensor cores."""

    operands: tuple[KernelView, ...]  # by batch, rows, columns and terms
    code: Code
    reduction: Accumulator
    terms: RuntimeInt
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


class TotalSpec(NamedTuple):
    """A `Total`, as the kernel takes it."""

    reduction: Accumulator
    matrix: KernelView | int  # by batch, columns and outer modes
    term: int  # its place among the results of the tile's code, or -1
    is_weighted: bool
    has_position: bool
    has_matrix: bool = False
    method: str = ""
    compute: Type | int = 0
    waits: bool = False


class Closing(NamedTuple):
    """What a block stores after its last tile: one result of the code for each target."""

    code: Code
    targets: tuple[KernelView, ...]  # by slab, rows and outer modes. A slab is one split of one batch


class MaskSpec(NamedTuple):
    """A `Mask`. Its code reads the bounds of what has no columns, and then those of the columns' counters."""

    code: Code
    of_columns: tuple[KernelView, ...]
    guards: int  # numbers that must all be 0 for any tile to be skipped


class FusedTiling(NamedTuple):
    """The division of the rows and columns among blocks. A block takes `share` steps of `n` columns."""

    m: int
    n: int
    outer: int  # the padded columns of a total's matrix
    tiles_m: RuntimeInt
    tiles_n: RuntimeInt  # blocks along the columns
    share: RuntimeInt | int
    steps: RuntimeInt
    columns: RuntimeInt
    is_ragged: bool  # whether the last step passes the last column
    has_score: bool
    score_type: Type
    rate: float  # as in `TileForm`
    index_type: Type
    redoes: bool


@dataclass(frozen=True)
class Partial:
    """A leaf that is what each split has stored of an accumulator."""

    of: Hashable


class TileLaunches:
    """A builder of one choice's views and launches."""

    def __init__(self, layout: TileLayout, choice: Choice, gpu: Gpu) -> None:
        self.layout, self.choice, self.gpu = layout, choice, gpu
        self.builder, self.formulas, self.form = layout.builder, layout.formulas, layout.form
        self.viewed: list[ScalarTensor] = []  # so far; the farthest offset among them decides the index type
        self._matrices: list[tuple[Matrix, tuple[KernelView, bool]]] = []

    def add_all(self) -> None:
        layout, (_, tile, splits, method, *_) = self.layout, self.choice
        steps = ceil_div(size_of(layout.columns), tile.n)
        share = ceil_div(steps, splits) if self.form.totals else 1
        self.builder.extents[SPLIT] = across = ceil_div(steps, share)
        blocks = size_of(layout.batch) * ceil_div(size_of(layout.rows), tile.m) * across
        has_split3 = any(method_for(x.compute, method) == "split3" for x in layout.matrices())
        flags = pointer(self.builder.scratch("int32", {}, blocks)) if has_split3 else None
        partials = self._partials() if self.form.totals and layout.is_combined(across) else {}
        self._add_kernel(share, across, partials, flags, redoes=False)
        if flags:
            narrow = tile._replace(n=_REDO_COLUMNS, k=LEAST_DOT_SIDE, stages=1)
            redo = TileLaunches(
                layout, self.choice._replace(tile=narrow, method="ieee", pack=(False, False)), self.gpu
            )
            redo._add_kernel(share * tile.n // narrow.n, across, partials, flags, redoes=True)
        if partials:
            work = self._combining(partials)
            add_rows(self.builder, work, default_tile(self.builder, work, self.gpu), "combine")

    def _add_kernel(
        self, share: int, across: int, partials: dict[Hashable, Loaded], flags: Pointer | None, redoes: bool
    ) -> None:
        layout, formulas, form, tile = self.layout, self.formulas, self.form, self.choice.tile
        dots, values = self._dot_loops()
        loops = tuple(map(self._plain_loop, layout.loops))
        terms = self._terms() if form.totals else [self._as_stored(form.result)]
        operands = loaded_sources(formulas, terms)
        code = code_of(
            formulas, terms, {leaf: x.source for leaf, x in operands.items()}, [*values, *layout.loops]
        )
        arguments: tuple[object, ...] = (
            dots or None,
            loops or None,
            self._element_views(operands.values(), layout.columns),
            code,
        )
        if form.totals:
            skipping = (None, None, None) if redoes else self._mask()
            arguments += (self._totals(terms, share), *self._closing(partials), *skipping)
        else:
            arguments += (self._element_view(layout.target, layout.batch, layout.columns, is_stored=True),)
        columns, tiles_m = size_of(layout.columns), ceil_div(size_of(layout.rows), tile.m)
        orders = [layout.batch, layout.rows, layout.columns]
        tiling = FusedTiling(
            m=tile.m,
            n=tile.n,
            outer=self._outer_side,
            tiles_m=variable(tiles_m),
            tiles_n=variable(across),
            share=variable(share) if form.totals or share > 1 else 1,
            steps=variable(ceil_div(columns, tile.n)),
            columns=variable(columns),
            is_ragged=columns % tile.n != 0,
            has_score=form.score is not None,
            rate=form.rate,
            score_type=scalar_type(layout.partial_dtype(SHIFT)),
            index_type=self.builder.index_type(self.viewed, orders),
            redoes=redoes,
        )
        kernel = "accumulate" if form.totals else "epilogue"
        dtype = next((x.compute for x in layout.matrices()), formulas[terms[0]].dtype)
        name = f"{'redo' if redoes else kernel}_{dtype}_{tile.m}x{tile.n}"
        grid = size_of(layout.batch) * tiles_m * across, 1
        limits = (
            register_limit(x.compute, method_for(x.compute, self.choice.method), self.gpu)
            for x in layout.matrices()
        )
        limit = max(filter(None, limits), default=None)
        resources = (
            tile.warps,
            tile.stages,
            self.gpu.shared_bytes,
            limit,
        )
        self.builder.add(
            Launch(f"fused.kernel.{kernel}", name, grid, (*arguments, tiling, flags), *resources, strict=True)
        )

    @property
    def _outer_side(self) -> int:
        return max(LEAST_DOT_SIDE, power_of_two(size_of(self.layout.outer))) if self.form.outer else 1

    def _as_stored(self, position: int) -> int:
        """Return a value in the output's kind of number. The store makes any other cast."""
        dtype = self.formulas.step.output.dtype
        return (
            self.formulas.ops.cast(position, dtype)
            if is_complex(dtype) or is_complex(self.formulas[position].dtype)
            else position
        )

    # Tensor cores.

    def _matrix_view(self, matrix: Matrix, tile: Tile) -> tuple[KernelView, bool]:
        """Return a matrix's view, after any packing, and whether it passes through registers."""
        if known := [view for other, view in self._matrices if other == matrix]:
            return known[0]
        layout, (tensor, i, free, terms, compute) = self.layout, matrix
        packs = (
            self.choice.pack[i] and layout.should_pack(matrix, self.choice.method, self.choice.tile)
        ) or layout.must_pack(matrix)
        side, order = Side(tensor, tuple(modes_of(free))), Free(free, free, 0)
        product = MatrixProduct(
            side, side, layout.target, (), tuple(modes_of(layout.batch)), tuple(modes_of(terms)), compute
        )
        choice = Choice("matmul", tile, method=method_for(compute, self.choice.method), pack=(packs, packs))
        orders = ProductOrders(layout.batch, order, order, terms)
        launches = MatmulLaunches(self.builder, product, choice, self.gpu, orders)
        found = launches.operand(i), rows_pass_through_registers(product, choice, orders)
        self.viewed += launches.viewed
        self._matrices.append((matrix, found))
        return found

    def _dot_loops(self) -> tuple[tuple[DotLoop, ...], list[Dot]]:
        """Return a loop for each set of products with the same terms, and the products in that order."""
        groups: dict[tuple[Modes, str], list[Dot]] = {}
        for dot in self.layout.dots:
            groups.setdefault((dot.summed, dot.compute), []).append(dot)
        loops = []
        for (summed, compute), dots in groups.items():
            terms = self.builder.size(summed)
            tile = self.choice.tile._replace(
                k=min(self.choice.tile.k, max(LEAST_DOT_SIDE, power_of_two(terms)))
            )
            pairs = [[self._matrix_view(x, tile) for x in self.layout.matrices_of(dot)] for dot in dots]
            rows, columns = (tuple(dict.fromkeys(pair[i][0] for pair in pairs)) for i in (ROWS, COLUMNS))
            numbers = tuple((rows.index(left), columns.index(right)) for (left, _), (right, _) in pairs)
            waits = self.gpu.capability == 90 and any(in_registers for (_, in_registers), _ in pairs)
            steps, method = ceil_div(terms, tile.k), method_for(compute, self.choice.method)
            loops.append(
                DotLoop(
                    rows,
                    columns,
                    numbers,
                    variable(steps),
                    tile.k,
                    steps == 1,
                    method,
                    scalar_type(compute),
                    waits,
                )
            )
        return tuple(loops), [dot for dots in groups.values() for dot in dots]

    # Everything else that a tile reads.

    def _element_view(
        self,
        tensor: ScalarTensor,
        batch: Order,
        columns: Order,
        more: Sequence[Order] = (),
        is_stored: bool = False,
    ) -> KernelView:
        """Return a view by batch, rows and these columns. What lacks an axis is loaded once along it."""
        self.viewed.append(tensor)
        rows, tile = self.layout.rows, self.choice.tile
        sides = tile.m, tile.n if columns is self.layout.columns else self._outer_side
        orders = [batch, rows, columns, *more]
        whole = [1 + i for i, x in enumerate((rows, columns)) if size_of(x) % sides[i] == 0]
        view = numbers_view(tensor, orders, unmasked=[0, *whole, *range(3, len(orders))])
        has = [any(map(tensor.stride, modes_of(x))) for x in orders]
        if is_stored:  # the rows past the end must be masked, even where there is just one
            has[1:3] = True, has[2] or columns is self.layout.columns
        axes = [axis._replace(used=used) for axis, used in zip(view.axes, (*has, True))]
        is_flipped = has[1] and has[2] and fastest_mode(tensor, modes_of([*columns, *rows])) in self.form.rows
        return view._replace(axes=tuple(axes), flipped=is_flipped)

    def _element_views(
        self, operands: Iterable[Loaded], columns: Order, more: Sequence[Order] = ()
    ) -> tuple[KernelView, ...] | None:
        views = [
            self._element_view(tensor, self.layout.batch, columns, more)._replace(
                counts=source.dtype == COUNTER
            )
            for tensor, source in operands
        ]
        return tuple(views) or None

    def _plain_loop(self, loop: Reduction) -> PlainLoop:
        layout, operands = self.layout, loaded_sources(self.formulas, [loop.term])
        terms = layout.order(loop.summed)
        views: list[KernelView] = []
        for tensor, source in operands.values():
            if self.choice.pack[ROWS] and tensor in layout.strided_rows(loop):
                tensor = self._with_rows_fastest(tensor)
            views += self._element_views([Loaded(tensor, source)], layout.columns, [terms]) or ()
        expr, _ = self.formulas.extracted([loop.term], list(operands))
        reduction = accumulator_of(loop.kind, expr.dtype)
        reduction = reduction._replace(factored=reduction.kind == "sum" and bool(factors_of(expr)))
        code = translate(expr, tuple(x.source for x in operands.values()), reduction.factored)
        return PlainLoop(tuple(views), code, reduction, variable(size_of(terms)))

    def _with_rows_fastest(self, tensor: ScalarTensor) -> ScalarTensor:
        """Add the launch that transposes an operand, so that a warp's threads load neighbouring rows."""
        modes = [
            x for x in dict.fromkeys([PAIR, *modes_of(self.layout.rows), *tensor.strides]) if tensor.stride(x)
        ]
        packed = self.builder.dense(tensor.dtype, modes)
        transpose(self.builder, tensor, packed, modes, name="pack")
        return packed

    # The totals.

    def _unrolled_totals(self) -> list[tuple[Total, dict[int, int], int | None]]:
        """Return each accumulator's total, its indices of the unrolled modes, and its term at those."""
        points = self.formulas.points(self.form.unrolled)
        return [
            (x, at, x.term if x.term is None else self.formulas.at(x.term, at))
            for x in self.form.totals
            for at in points
        ]

    def _terms(self) -> list[int]:
        """Return the results of a tile's code."""
        terms = [self.form.score, *(term for _, _, term in self._unrolled_totals())]
        return list(dict.fromkeys(x for x in terms if x is not None))

    def _totals(self, terms: Sequence[int], share: int) -> tuple[TotalSpec, ...]:
        specs = []
        for total, _, term in self._unrolled_totals():
            # A long float32 sum would lose its late terms.
            is_long = (
                total.kind == "sum"
                and not total.matrix
                and real(total.dtype) == "float32"
                and share > 2 * SUM_BLOCK
            )
            reduction = accumulator_of(total.kind.removeprefix("arg"), "float64" if is_long else total.dtype)
            spec = TotalSpec(
                reduction,
                0,
                -1 if term is None else terms.index(term),
                total.is_weighted,
                total.kind.startswith("arg"),
            )
            if total.matrix:
                tile = self.choice.tile._replace(n=self._outer_side, k=self.choice.tile.n)
                view, _ = self._matrix_view(self.layout.matrix_of(total), tile)
                method = method_for(total.compute, self.choice.method)
                waits = self.gpu.capability == 90 and (total.compute in HALF_TYPES or method == "tf32")
                spec = spec._replace(
                    matrix=view,
                    has_matrix=True,
                    method=method,
                    compute=scalar_type(total.compute),
                    waits=waits,
                )
            specs.append(spec)
        return tuple(specs)

    def _partials(self) -> dict[Hashable, Loaded]:
        """Add a buffer for each accumulator, in which each split has its own."""
        found = {}
        for leaf in self.layout.accumulators()[self.form.score is None :]:
            dtype, modes = self.layout.partial_dtype(leaf), self.layout.partial_modes(leaf)
            tensor = self.builder.dense(real(dtype), [*([PAIR] if is_complex(dtype) else []), *modes, SPLIT])
            found[leaf] = Loaded(tensor, OperandType(dtype))
        return found

    def _closing(self, partials: dict[Hashable, Loaded]) -> tuple[Closing, tuple[KernelView, ...] | None]:
        """Return what a block stores, and the views of the operands that this reads."""
        layout, formulas = self.layout, self.formulas
        slabs = [Digit(SPLIT, self.builder.extents[SPLIT]), *layout.batch]
        formulas.leaf(SHIFT, layout.partial_dtype(SHIFT), ())
        if not partials:
            result = self._as_stored(self.form.result)
            operands = loaded_sources(formulas, [result])
            leaves = layout.accumulators()
            for leaf in leaves:
                formulas.leaf(leaf, layout.partial_dtype(leaf), ())
            code = code_of(formulas, [result], {leaf: x.source for leaf, x in operands.items()}, leaves)
            target = self._element_view(layout.target, slabs, layout.outer, is_stored=True)
            return Closing(code, (target,)), self._element_views(operands.values(), layout.outer)
        stored: list[tuple[Hashable, dict[int, int]]] = [(SHIFT, {})]
        for total, at, _ in self._unrolled_totals():
            stored += [(x, at) for x in (total, Position(total)) if x in partials]
        keys = [(leaf, *at.values()) for leaf, at in stored]
        results = [formulas.leaf(key, layout.partial_dtype(key[0]), ()) for key in keys if key[0] in partials]
        tensors = [fixed_at(partials[leaf].tensor, at) for leaf, at in stored if leaf in partials]
        formulas.leaf(keys[0], layout.partial_dtype(SHIFT), ())
        targets = tuple(self._element_view(x, slabs, layout.outer, is_stored=True) for x in tensors)
        return Closing(code_of(formulas, results, {}, keys), targets), None

    def _combining(self, partials: dict[Hashable, Loaded]) -> RowWork:
        """Return the row operation that reduces what the splits have stored, and computes the result."""
        formulas, apply = self.formulas, self.formulas.apply
        terms, rows = self.layout.further_terms | {SPLIT}, frozenset(formulas.step.kept)

        def stored(leaf: Hashable) -> int:
            return formulas.leaf(Partial(leaf), partials[leaf].source.dtype, partials[leaf].tensor.strides)

        def reduced(term: int, kind: str) -> int:
            return formulas.reduced(Reduction(term, kind, terms, rows, "", ""))

        def value_of(leaf: Hashable) -> int | None:
            if leaf == SHIFT:
                return reduced(stored(SHIFT), "max")
            if isinstance(leaf, Position):
                own, best = (
                    stored(leaf.total),
                    reduced(stored(leaf.total), leaf.total.kind.removeprefix("arg")),
                )
                is_best = apply("bitwise_or", apply("equal_to", own, best), apply("isnan", own))
                return reduced(
                    apply("where", is_best, stored(leaf), formulas.ops.number(bounds("int64")[1], "int64")),
                    "min",
                )
            if not isinstance(leaf, Total):
                return None
            term = formulas.ops.cast(stored(leaf), leaf.dtype)
            if leaf.is_weighted:
                shift = reduced(stored(SHIFT), "max")
                lowest, zero, rate = (
                    formulas.ops.number(x, formulas[shift].dtype) for x in (-inf, 0, self.form.rate)
                )
                base = apply("where", apply("equal_to", shift, lowest), zero, shift)
                gap = apply("multiply", apply("subtract", stored(SHIFT), base), rate)
                term = apply("multiply", apply("exp", gap), term)
            return reduced(term, leaf.kind.removeprefix("arg"))

        result = formulas.substituted(self.form.result, value_of)
        operands = {Partial(leaf): x for leaf, x in partials.items()} | loaded_sources(formulas, [result])
        return RowWork(
            formulas,
            RowForm(rows, terms, tuple(formulas.reductions_of(result)), result),
            operands,
            self.layout.target,
        )

    # Skipping tiles.

    def _mask(self) -> tuple[MaskSpec | None, tuple[KernelView, ...] | None, Pointer | None]:
        """Return the mask, the views of what it bounds by loading, and the guards, after their launches."""
        formulas, form, columns = self.formulas, self.form, self.layout.columns
        mask = None if form.unrolled else mask_of(formulas, form.totals, form.score, form.columns)
        sources = (
            dict.fromkeys(x.source for x in formulas.leaves_of(mask.may_count) if isinstance(x, Bound))
            if mask
            else {}
        )
        of_columns = [x for x in sources if form.columns & formulas.modes_of_leaf(x)]
        of_rows = [x for x in sources if x not in of_columns]
        if not (mask and of_columns):
            return None, None, None
        leaves = [Bound(x, is_highest) for x in (*of_rows, *of_columns) for is_highest in (False, True)]
        counters, bounded = (
            self._element_views([loaded(formulas, x) for x in own], columns) for own in (of_columns, of_rows)
        )
        assert counters
        guards = self.builder.scratch("float32", {}, len(mask.finite)) if mask.finite else None
        for place, operand in enumerate(mask.finite):
            assert guards
            self._add_guard(Source(operand), guards._replace(offset=place))
        return (
            MaskSpec(code_of(formulas, [mask.may_count], {}, leaves), counters, len(mask.finite)),
            bounded,
            guards and pointer(guards),
        )

    def _add_guard(self, source: Source, guard: ScalarTensor) -> None:
        """Add the launches that sum 0 times each element, which is 0 only if all are finite."""
        tensor, stored = loaded(self.formulas, source)
        ops, dtype = ExprBuilder(), accumulator(stored.dtype)
        expr = ops.expr(
            ops.cast(ops.apply("multiply", dtype, ops.read(0, dtype), ops.number(0, dtype)), "float32")
        )
        add_reduction(
            self.builder,
            MapReduceWork(expr, [tensor], (stored,), guard, [], list(tensor.strides)),
            self.gpu,
            GUARD_SPLITS,
        )
