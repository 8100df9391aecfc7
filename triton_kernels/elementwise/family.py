"""Choose the tile and the split of a map-reduce step by heuristics, and make its launches."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import COUNTER, accumulator, is_complex, itemsize, real
from ...planner.ir.expr import COMBINERS, ExprBuilder, ScalarExpr, ScalarOp, identity_of
from ...planner.promotion import promote
from ...planner.rounding import ceil_div, power_of_two, round_up
from ...planner.steps.contraction import ALIGNMENT, Contraction, Strided
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, unestimated
from ..gpu import WARP, Gpu
from ..launch import KernelView, Launch, RuntimeInt, Type, variable
from ..modes import PAIR, SPLIT, Digit, Order, ScalarTensor, interleave, modes_of, runs, scalars, size_of
from ..reduce import family as reduce
from ..reduce.family import SUM_BLOCK, SumOfProducts, in_numbers, order_of_outputs
from ..views import broadcast_along, numbers_view, scalar_type
from .code import Code, bits_of
from .translate import OperandType, factors_of, held_as, translate

REGISTER_BYTES = 4  # a narrower number takes a whole register all the same
_LOGSUMEXP_LENGTH = 20  # about as many machine instructions add a term to one


class Accumulator(NamedTuple):
    """The kind and dtype of a kernel's accumulators: see `totals_kernel.py`."""

    kind: str  # an expression's reduction, or "or" for a sum of bools
    dtype: Type
    identity: int  # the bits of the accumulator of no terms
    # Whether the code gives a term as two factors, for a fused multiply-add. Only the sum sees that term.
    factored: bool


def accumulator_of(reduction: str, dtype: str) -> Accumulator:
    held, kind = held_as(dtype), "or" if (reduction, dtype) == ("sum", "bool") else reduction
    return Accumulator(kind, scalar_type(held), bits_of(identity_of(reduction, dtype), held), factored=False)


class MapReduceWork(NamedTuple):
    """A step as its kernels see it: `target = combine(addend, reduce(expr, terms))` for each output.

    `min(D[i,k] + D[k,j], k)` has two operands, with i and j as its `outputs` and k as its `terms`.
    """

    expr: ScalarExpr
    operands: Sequence[ScalarTensor]
    sources: tuple[OperandType, ...]  # of each operand
    target: ScalarTensor
    outputs: Sequence[int]  # the target's modes, without PAIR
    terms: Sequence[int]  # the modes that are reduced
    addend: ScalarTensor | None = None

    @property
    def tensors(self) -> list[ScalarTensor]:
        return [*self.operands, *([self.addend] if self.addend else []), self.target]

    @property
    def reduction(self) -> Accumulator:
        found = accumulator_of(self.expr.reduction, self.expr.dtype)
        return found._replace(factored=found.kind == "sum" and bool(factors_of(self.expr)))

    @property
    def loses_late_terms(self) -> bool:
        """True if it sums in float32, so that many terms need blocked summation."""
        return real(self.expr.dtype) == "float32" and self.expr.reduction in ("sum", "logsumexp")

    @property
    def accumulator_registers(self) -> int:
        """The registers that one output's accumulator takes."""
        return registers_of(self.expr.dtype) * (2 if self.expr.reduction == "logsumexp" else 1)

    @property
    def term_length(self) -> int:
        """Roughly the number of machine instructions that make a term and accumulate it."""
        return self.term_code().length + (_LOGSUMEXP_LENGTH if self.expr.reduction == "logsumexp" else 1)

    def term_code(self) -> Code:
        """Return the code that computes one term from the operands."""
        return translate(self.expr, self.sources, self.reduction.factored)

    def epilogue_code(self) -> Code:
        """Return the code that computes what is stored from the accumulator and any addend."""
        ops = ExprBuilder()
        total = ops.read(0, self.expr.dtype)
        return self._with_epilogue(ops, total, (OperandType(self.expr.dtype),))

    def whole_code(self) -> Code:
        """Return the code from the operands and any addend to what is stored, where nothing is reduced."""
        return self._with_epilogue(ExprBuilder(self.expr.ops), len(self.expr.ops) - 1, self.sources)

    def _with_epilogue(self, ops: ExprBuilder, value: int, sources: tuple[OperandType, ...]) -> Code:
        if self.addend:
            stored = number_type(self.addend)
            dtype = accumulator(promote([self.expr.dtype, stored]))
            both = ops.cast(value, dtype), ops.read(len(sources), dtype)
            value = ops.add(ScalarOp(COMBINERS[self.expr.reduction], dtype, both))
            sources = (*sources, OperandType(stored))
        wanted = number_type(self.target)
        if is_complex(wanted) or is_complex(ops.ops[value].dtype):  # the store makes any other cast
            value = ops.cast(value, wanted)
        return translate(ops.expr(value), sources)

    def split(self, builder: LaunchBuilder, mode: int) -> tuple["MapReduceWork", "MapReduceWork"]:
        """Split the work in two: storing a partial result for each index of a mode, and reducing those."""
        dtype = self.expr.dtype
        parts = [PAIR] if is_complex(dtype) else []
        partial = builder.dense(real(dtype), [*parts, *self.target.fastest_first(self.outputs), mode])
        ops = ExprBuilder()
        reading = ops.expr(ops.read(0, dtype), self.expr.reduction)
        combining = self._replace(
            expr=reading, operands=[partial], sources=(OperandType(dtype),), terms=[mode]
        )
        return self._replace(target=partial, addend=None), combining


def work_of(contraction: Contraction, expr: ScalarExpr) -> MapReduceWork:
    tensors = [scalars(x, slot) for slot, x in enumerate(contraction.tensors)]
    count = len(contraction.operands)
    return MapReduceWork(
        expr,
        operands=[operand_tensor(x, slot) for slot, x in enumerate(contraction.operands)],
        sources=tuple(OperandType(x.dtype, x.conjugate, x.lookups) for x in contraction.operands),
        target=tensors[-1],
        outputs=contraction.kept,
        terms=contraction.summed,
        addend=tensors[count] if contraction.addend else None,
    )


def operand_tensor(operand: Strided, slot: int) -> ScalarTensor:
    """Return an operand as the kernels take it, with a bool or a counter as bytes."""
    return scalars(operand._replace(dtype="uint8") if operand.dtype in ("bool", COUNTER) else operand, slot)


def number_type(tensor: ScalarTensor) -> str:
    """Return the dtype of a tensor's numbers, which is complex if it has the mode PAIR."""
    return f"complex{16 * itemsize(tensor.dtype)}" if PAIR in tensor.strides else tensor.dtype


def registers_of(dtype: str) -> int:
    return max(1, itemsize(dtype) // REGISTER_BYTES)


# None of these is measured.
_WARPS = 4
_THREADS = _WARPS * WARP
_MOST_ELEMENTS = 16  # for each thread, where nothing is reduced. They share the work of finding their rows
_ROW_WIDTHS = (512, 256, 128, 64)  # of a tile that transposes nothing: the widest that pads little
_MOST_PADDING = 1.15
_MOST_REDUCED_ELEMENTS = 32  # as in `multiply_sum`
# Registers of a thread's operands and accumulators, which leaves room for addresses and for more blocks.
_MOST_REGISTERS = 64
_MOST_LENGTH = 400  # machine instructions for all of a thread's elements; compiling takes time for each
_LEAST_ROWS = 8  # of a transposing tile, so that a column of float32 fills a sector
_MOST_TRANSPOSED_RATIO = 16  # an operand that is so much smaller than the output is read however it lies


class Plane(NamedTuple):
    """The modes of a step that reduces nothing, as the two axes of its tiles.

    In `A[i,j] + B[j,i]`, the columns are j, along which A and the output are contiguous, and the rows are i,
    along which B is. Where all tensors agree, the columns are the fastest mode, or else all the modes.
    """

    rows: list[int]  # fastest first
    columns: list[int]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    """Return the choices for any step that has an expression, the default first."""
    contraction, gpu = context.contraction, context.gpu
    assert contraction.expr
    builder, work = LaunchBuilder(contraction), work_of(contraction, contraction.expr)
    if not work.terms:
        tile = _plane_tile(builder, work)
        others = [tile._replace(warps=2 * _WARPS), tile._replace(m=2 * tile.m), _halved(tile)]
        return unestimated(Choice("elementwise", x) for x in dict.fromkeys([tile, *others]))
    outputs, terms = builder.size(work.outputs), builder.size(work.terms)
    most_splits = context.scratch // (outputs * itemsize(work.expr.dtype))
    return unestimated(
        Choice("elementwise", tile, reduce.splits_for(tile, outputs, terms, gpu, most_splits))
        for tile in reduce.tiles_around(reducing_tile(builder, work, gpu))
    )


def plane_of(builder: LaunchBuilder, work: MapReduceWork) -> Plane:
    by_target = work.target.fastest_first(work.outputs)
    least = builder.bytes_of(work.target) / _MOST_TRANSPOSED_RATIO
    for operand in sorted(work.tensors[:-1], key=builder.bytes_of, reverse=True):
        fastest = fastest_mode(operand, by_target)
        if fastest is None or builder.bytes_of(operand) < least:
            continue
        columns = by_target[: by_target.index(fastest)]
        if any(operand.stride(mode) for mode in columns):  # along the others, it is only repeated
            return Plane(operand.fastest_first(by_target[len(columns) :]), columns)
    if (
        len(by_target) > 1
        and builder.extents[by_target[0]] >= WARP
        and not _is_best_flat(builder, work, by_target)
    ):
        return Plane(by_target[1:], by_target[:1])
    return Plane([], by_target)


def _row_widths(length: int) -> list[int]:
    return [x for x in _ROW_WIDTHS if round_up(length, x) <= _MOST_PADDING * length]


def _is_best_flat(builder: LaunchBuilder, work: MapReduceWork, modes: list[int]) -> bool:
    """Return whether one flat index gives long, wide loads that rows of an odd length would not.

    Otherwise rows are better. A flat index costs each tensor a division for each mode of each element, but
    with rows, a thread divides once for each row.
    """
    order, least = builder.order(modes), builder.bytes_of(work.target) / _MOST_TRANSPOSED_RATIO
    is_dense = all(len(runs(x, order)) == 1 for x in work.tensors if builder.bytes_of(x) >= least)
    length = builder.extents[modes[0]]
    is_odd = length * itemsize(number_type(work.target)) % ALIGNMENT != 0 or not _row_widths(length)
    return is_dense and is_odd and not any(x.dtype == COUNTER for x in work.sources)


def fastest_mode(tensor: ScalarTensor, modes: list[int]) -> int | None:
    """Return the tensor's fastest among these modes, or None if it has none of them."""
    return next((mode for mode in tensor.fastest_first(modes) if tensor.stride(mode)), None)


def as_sum(work: MapReduceWork) -> SumOfProducts:
    """Return a sum of products with the same tensors, which is tiled alike."""
    return SumOfProducts(
        work.operands or [work.target], work.target, work.outputs, work.terms, real(work.expr.dtype)
    )


def reducing_tile(builder: LaunchBuilder, work: MapReduceWork, gpu: Gpu) -> Tile:
    """Return the tile of `multiply_sum`, made smaller for many operands or a long code."""
    tile = reduce.default_tile(builder, as_sum(work), gpu)
    registers = work.accumulator_registers + sum(registers_of(x.dtype) for x in work.sources)
    area = _THREADS * _elements(_MOST_REDUCED_ELEMENTS, registers, work.term_length)
    terms_are_fast = as_sum(work).terms_are_fast(builder)
    fast, slow = (tile.k, tile.m) if terms_are_fast else (tile.m, tile.k)
    fast = min(fast, area)
    slow = min(slow, area // fast)
    return tile._replace(m=slow, k=fast) if terms_are_fast else tile._replace(m=fast, k=slow)


def _plane_tile(builder: LaunchBuilder, work: MapReduceWork) -> Tile:
    """Return a tile that is as square as the plane allows. Its m is the columns, and its k the rows."""
    registers = sum(registers_of(number_type(x)) for x in work.tensors)
    area = _THREADS * _elements(_MOST_ELEMENTS, registers, work.whole_code().length)
    plane = plane_of(builder, work)
    rows, columns = (power_of_two(builder.size(modes)) for modes in plane)
    if rows == 1:
        return Tile(area, 1, 1, _WARPS)
    large = [
        x
        for x in work.tensors
        if 2 * builder.bytes_of(x) >= builder.bytes_of(work.target) / _MOST_TRANSPOSED_RATIO
    ]
    if not any(
        fastest_mode(x, [*plane.columns, *plane.rows]) in plane.rows and any(map(x.stride, plane.columns))
        for x in large
    ):
        widths = [x for x in _row_widths(builder.size(plane.columns)) if x <= area]
        across = max(min(columns, area // rows), min(columns, widths[0] if widths else WARP))
        return Tile(across, 1, area // across, _WARPS)
    across = min(columns, max(area // rows, min(WARP, area // _LEAST_ROWS)))
    return Tile(across, 1, area // across, _WARPS)


def _elements(most: int, registers: int, length: int) -> int:
    """Return how many elements a thread takes at a time, given each one's registers and instructions."""
    fitting = min(most, _MOST_REGISTERS // registers, _MOST_LENGTH // max(1, length))
    return max(1, power_of_two(fitting + 1) // 2)


def _halved(tile: Tile) -> Tile:
    return tile._replace(k=tile.k // 2) if tile.k > 1 else tile._replace(m=tile.m // 2)


_NO_SPLIT = Digit(SPLIT, 1)
_LEAST_MIXED_TERMS = 64  # two operands' fastest modes are mixed only in a step with room for a run of each


class PlaneTiling(NamedTuple):
    """The division of a `Plane` into blocks. 1000 x 1000 is 32 tiles across, each of 32 x 32."""

    rows: int
    columns: int
    tiles_across: RuntimeInt
    index_type: Type


class ReductionTiling(NamedTuple):
    """A block's part of a reduction, as for `multiply_sum`."""

    outputs: int  # in a block
    terms: int  # of each output, in one step
    terms_axis: int  # 1 where the terms are the faster in memory
    all_terms: RuntimeInt  # of each output
    steps: RuntimeInt  # that take them all
    chain: int | None  # steps in each block of a long float32 sum's blocked summation
    index_type: Type
    is_one_step: bool
    is_ragged: bool  # whether the last step passes the last term


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    assert contraction.expr
    work = work_of(contraction, contraction.expr)
    if not work.terms:
        return _launch_plane(builder, work, choice.tile)
    _launch_split(builder, work, choice.tile, choice.splits, gpu)


def add_reduction(builder: LaunchBuilder, work: MapReduceWork, gpu: Gpu, most_splits: int) -> None:
    """Add the launches of some work that reduces, with the default tile."""
    tile = reducing_tile(builder, work, gpu)
    splits = reduce.splits_for(tile, builder.size(work.outputs), builder.size(work.terms), gpu, most_splits)
    _launch_split(builder, work, tile, splits, gpu)


def _launch_split(builder: LaunchBuilder, work: MapReduceWork, tile: Tile, splits: int, gpu: Gpu) -> None:
    if splits == 1:
        return _launch_reduction(builder, work, tile)
    mode = builder.new_mode(splits)
    partial, combining = work.split(builder, mode)
    _launch_reduction(builder, partial, tile, Digit(mode, splits))
    combine(builder, combining, gpu)


def add_elementwise(builder: LaunchBuilder, work: MapReduceWork) -> None:
    """Add the launch of some work that reduces nothing, with the default tile."""
    _launch_plane(builder, work, _plane_tile(builder, work))


def combine(builder: LaunchBuilder, combining: MapReduceWork, gpu: Gpu) -> None:
    """Reduce the partial results of a split reduction, in a fixed order."""
    _launch_reduction(builder, combining, reducing_tile(builder, combining, gpu), name="combine")


def _launch_plane(builder: LaunchBuilder, work: MapReduceWork, tile: Tile) -> None:
    orders = rows, columns = [builder.order(modes) for modes in plane_of(builder, work)]
    tiles_across = ceil_div(size_of(columns), tile.m)
    arguments = (
        operand_views(work.tensors[:-1], work.sources, orders, (tile.k, tile.m), tile.warps),
        numbers_view(work.target, orders, _whole_axes(orders, (tile.k, tile.m))),
        work.whole_code(),
        PlaneTiling(tile.k, tile.m, variable(tiles_across), builder.index_type(work.tensors, orders)),
    )
    grid = tiles_across * ceil_div(size_of(rows), tile.k), 1
    name = f"elementwise_{work.expr.dtype}_{tile.m}x{tile.k}"
    builder.add(Launch("elementwise.kernel.elementwise", name, grid, arguments, tile.warps, strict=True))


def _launch_reduction(
    builder: LaunchBuilder,
    work: MapReduceWork,
    tile: Tile,
    split: Digit = _NO_SPLIT,
    name: str = "elementwise",
) -> None:
    splits = split.extent
    outputs, terms = order_of_outputs(builder, as_sum(work), tile), _order_of_terms(builder, work, tile)
    terms_are_fast = as_sum(work).terms_are_fast(builder)
    if terms_are_fast:
        operands = operand_views(work.operands, work.sources, [outputs, terms], (tile.m, tile.k), tile.warps)
    else:
        operands = operand_views(work.operands, work.sources, [terms, outputs], (tile.k, tile.m), tile.warps)

    def result(tensor: ScalarTensor) -> KernelView:
        return numbers_view(tensor, [outputs, [split]], unmasked=[1])

    steps = ceil_div(size_of(terms), tile.k)
    several_chains = steps > 2 * SUM_BLOCK * splits  # in each block
    tiling = ReductionTiling(
        outputs=tile.m,
        terms=tile.k,
        terms_axis=int(terms_are_fast),
        all_terms=variable(size_of(terms)),
        steps=variable(steps),
        chain=SUM_BLOCK if work.loses_late_terms and several_chains else None,
        index_type=builder.index_type(work.tensors, [outputs, terms]),
        is_one_step=False,
        is_ragged=size_of(terms) % tile.k != 0,
    )
    arguments = (
        operands,
        result(work.addend) if work.addend else None,
        result(work.target),
        work.term_code(),
        work.epilogue_code(),
        tiling,
        work.reduction,
    )
    grid = ceil_div(size_of(outputs), tile.m), splits
    name = f"{name}_{work.expr.reduction}_{work.expr.dtype}_{tile.m}x{tile.k}"
    kernel = "elementwise.kernel.elementwise_reduce"
    builder.add(Launch(kernel, name, grid, arguments, tile.warps, strict=True))


def _order_of_terms(builder: LaunchBuilder, work: MapReduceWork, tile: Tile) -> Order:
    """Order the terms as the largest operand lies, mixing in the fastest modes of another as large."""
    large = as_sum(work).largest(builder)
    order = builder.order(large.fastest_first(work.terms))
    if tile.k < _LEAST_MIXED_TERMS:
        return order
    for other in work.operands:
        if set(other.strides) >= set(work.terms):
            mixed, count = interleave(order, in_numbers(large), in_numbers(other), tile.k)
            if count:
                return mixed
    return order


def operand_views(
    tensors: Sequence[ScalarTensor],
    sources: Sequence[OperandType],
    orders: Sequence[Order],
    sides: Sequence[int],
    warps: int,
    whole: Sequence[bool] = (),
) -> tuple[KernelView, ...] | None:
    """Return the operands' views by a tile's rows and columns, or None if there are no operands.

    `whole` says of each axis that no tile passes its end. By default that is so if the tiles divide it.
    """
    unmasked = [axis for axis, x in enumerate(whole) if x] if whole else _whole_axes(orders, sides)
    views = [_operand_view(x, orders, sides, warps * WARP, unmasked) for x in tensors]
    for i, source in enumerate(sources):
        if source.dtype == COUNTER:
            views[i] = broadcast_along(numbers_view(tensors[i], orders), (0, 1))._replace(counts=True)
        elif source.lookups:
            views[i] = numbers_view(tensors[i], orders)._replace(looks_up=True)
    return tuple(views) or None


def _whole_axes(orders: Sequence[Order], sides: Sequence[int]) -> list[int]:
    """Return the axes that need no mask, since their tiles end where they do."""
    return [axis for axis, order in enumerate(orders) if size_of(order) % sides[axis] == 0]


def _operand_view(
    tensor: ScalarTensor, orders: Sequence[Order], sides: Sequence[int], threads: int, unmasked: Sequence[int]
) -> KernelView:
    rows, columns = map(modes_of, orders)
    has = [any(map(tensor.stride, modes)) for modes in (rows, columns)]
    view = numbers_view(tensor, orders, unmasked)
    # What lacks an axis is loaded as a row, a column or a scalar. But a load of an element for each thread
    # has a layout of its own, to which Triton might convert the larger tiles.
    is_small = not any(has) or (not all(has) and sides[has.index(True)] < threads)
    if is_small:
        axes = [axis._replace(used=used) for axis, used in zip(view.axes, (*has, True))]
        return view._replace(axes=tuple(axes))
    return view._replace(flipped=all(has) and fastest_mode(tensor, [*columns, *rows]) in rows)
