"""Lowers a statement's subscripts: reads become views and gathers, and writes become folds and scatters."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from ..dtypes import DTYPES, accumulator, is_integral
from ..ir.expr import ExprBuilder
from ..ir.fold import Fold, fold_through
from ..ir.graph import Requirement
from ..ir.indexing import ENTRY_BITS, POSITION_DTYPE, Gather, Iota, Scatter
from ..ir.network import Lookup, Network, Operand
from ..ir.window import Affine
from ..promotion import promote
from ..ranges import Range
from ..text import shorten
from .builder import FormulaBuilder, require_fit
from .checks import scatter_error
from .formulas import Item, Number, common_dtype, labels_in
from .subscripts import IndexSpace, out_of_range, require_within
from .syntax import Expression, SourceLocation, Tensor
from .values import BoundOp, Read, loop_nest
from .variables import Variable


class Access(NamedTuple):
    """The elements of a variable that a tensor's subscripts reach.

    An axis whose positions are computed is taken whole, under a label of its own such as "#1".
    """

    subscripts: list[Affine[str]]  # for each axis
    sizes: dict[str, int]  # of the labels that they loop over
    positions: dict[str, Read]  # by the label of each computed axis


def access_of(
    builder: FormulaBuilder,
    space: IndexSpace,
    tensor: Tensor,
    shape: Sequence[int],
    lower: Callable[[Expression], Item],
) -> Access:
    """Return what a tensor reaches in an array of this shape. `lower` computes a subscript."""
    access = Access([], {}, {})
    for axis, (node, size) in enumerate(zip(tensor.subscripts, shape)):
        form = space.subscript(tensor, axis, size)
        if form is not None:
            access.subscripts.append(form)
            access.sizes.update(space.lengths(form.variables))
            continue
        item = lower(node)
        if DTYPES[dtype := common_dtype([item])].kind not in "iu":
            raise node.place.error(
                f"a subscript is an integer, but {shorten(tensor.indices[axis])} is {dtype}; "
                "cast it, as in int64(...)"
            )
        if isinstance(item, Number):
            require_within(range(int(item.value.real), int(item.value.real) + 1), tensor, axis, size)
            access.subscripts.append(Affine(int(item.value.real)))
            continue
        positions = builder.as_read(item)
        _guard_positions(builder, positions, size, out_of_range(tensor, axis, size))
        if size == 1:  # every position that passes the guard is 0
            access.subscripts.append(Affine())
            access.sizes.update(positions.sizes)
        else:
            label = f"#{axis}"
            access.subscripts.append(Affine.of(label))
            access.sizes[label], access.positions[label] = size, positions
    return access


def _guard_positions(builder: FormulaBuilder, positions: Read, size: int, message: str) -> None:
    """Fail the job if a position is out of range, unless its bounds show that none can be."""
    lowest, highest = positions.value.bounds
    for reduction, is_doubtful, requirement in (
        ("min", lowest < 0, Requirement(message, highest=None, lowest=0, positions=size)),
        ("max", highest >= size, Requirement(message, highest=size - 1, positions=size)),
    ):
        if is_doubtful:
            ops = ExprBuilder()
            extreme = ops.expr(ops.read(0, positions.value.array.dtype), reduction)
            builder.require(BoundOp.of((positions,), (), "float64", extreme), requirement)


def index_values(builder: FormulaBuilder, index: str, values: range) -> Read:
    """Return an index's values as an array. The plan computes them inside each kernel that can."""
    start = builder.values.number(values.start, POSITION_DTYPE)
    if len(values) == 1:
        return start
    read = builder.values.shared(BoundOp(Iota.of(start.operand, len(values), index), (start,)))
    read.value.range = Range(values.start, max(values.start, values.stop - 1))
    return read


def read_of(builder: FormulaBuilder, variable: Variable, access: Access) -> Read:
    """Return the elements that an access reaches, as a view if no position is computed."""
    table = variable.at(access.subscripts, access.sizes)
    if not access.positions:
        return table
    looked_up = [x for x in table.labels if x in access.positions]
    reads = [table, *(access.positions[x] for x in looked_up)]
    # Each row of the table that is gathered stays whole.
    labels = dict.fromkeys(x for read in (*reads[1:], table) for x in read.sizes if x not in access.positions)
    nest = Network(dtype=table.value.array.dtype, **loop_nest(reads, builder.in_target_order(labels)))
    gathered = builder.values.shared(
        BoundOp(Gather.of(nest, list(map(nest.names.index, looked_up))), tuple(reads))
    )
    gathered.value.range = table.value.range
    return gathered._replace(dtype=table.dtype)


def updated(
    builder: FormulaBuilder,
    variable: Variable,
    access: Access,
    function: str | None,
    item: Item,
    target: Tensor,
) -> Variable:
    """Return a variable after an item has been assigned to the elements of an access, or added to them."""
    place, shape = target.place, variable.shape
    dtype = common_dtype([variable.read(axis_labels(len(shape))), item])
    if access.positions and not function:
        raise scatter_error(target)
    if access.positions:
        item = _scattered(builder, _spread(builder, item, dtype, {}, place), dtype, access, place)
    subscripts, sizes = access.subscripts, access.sizes
    if 0 in sizes.values():
        return variable.seen_as(dtype)
    if _fold(Operand(shape, dtype), subscripts, sizes, dtype).adds_up:
        if not function:
            raise scatter_error(target)
        item = _summed_into(builder, _spread(builder, item, dtype, sizes, place), dtype, subscripts, shape)
        labels = axis_labels(len(shape))
        subscripts, sizes = list(map(Affine.of, labels)), dict(zip(labels, shape))
    if function and not (function == "add" and builder.values.is_zero(variable.value)):
        item = builder.apply(function, [variable.at(subscripts, sizes), item], place)
        dtype = common_dtype([item])
    source = _spread(builder, item, dtype, sizes, place)
    return placed(
        builder, source, subscripts, shape, None if prod(sizes.values()) == prod(shape) else variable
    )


def placed(
    builder: FormulaBuilder,
    source: Read,
    subscripts: Sequence[Affine[str]],
    shape: Sequence[int],
    base: Variable | None = None,
) -> Variable:
    """Return an array with a source at these subscripts, which never meet, and elsewhere a base or 0."""
    sizes = source.sizes
    lone = [x.lone or f"#{axis}" for axis, x in enumerate(_without_ones(subscripts, sizes))]
    if (
        len(set(lone)) == len(lone)
        and [sizes.get(x, 1) for x in lone] == list(shape)
        and set(lone) >= sizes.keys()
    ):
        return Variable.of(source, lone)
    reads = [source, *([base.read(axis_labels(len(shape)))] if base else [])]
    held = [x.value.array.dtype for x in reads]
    dtype = promote(held)
    if is_integral(source.dtype):  # both may be held in more bits than statements see
        dtype = promote([dtype, source.dtype]) if is_integral(dtype) else "int64"
    elif any(map(is_integral, held)) or accumulator(dtype) != accumulator(source.dtype):
        dtype = accumulator(source.dtype)
    kept = reads[1].laid_out(axis_labels(len(shape)), shape) if base else None
    op = _fold(Operand(tuple(shape), dtype), subscripts, sizes, dtype, source, kept)
    value = builder.values.shared(BoundOp(op, tuple(reads))).value
    if is_integral(dtype):
        value.range = source.value.bounds.union(base.value.bounds if base else Range.only(0))
    return Variable.whole(value).seen_as(source.dtype)


def axis_labels(count: int) -> list[str]:
    """Return a label for each axis, which cannot be an index of any statement."""
    return [f"axis {number}" for number in range(count)]


def _without_ones(subscripts: Sequence[Affine[str]], sizes: Mapping[str, int]) -> list[Affine[str]]:
    return [
        x.substituted(lambda label: Affine.of(label if sizes.get(label, 1) != 1 else None))
        for x in subscripts
    ]


def _fold(
    result: Operand,
    subscripts: Sequence[Affine[str]],
    sizes: Mapping[str, int],
    dtype: str,
    source: Read | None = None,
    base: Operand | None = None,
) -> Fold:
    labels = [x for x, size in sizes.items() if size != 1]
    shape = [sizes[x] for x in labels]
    in_axes = [
        x.substituted(lambda label: Affine.of(labels.index(label))) for x in _without_ones(subscripts, sizes)
    ]
    return fold_through(result.viewed(in_axes, shape), dtype, source and source.laid_out(labels, shape), base)


def _spread(
    builder: FormulaBuilder, item: Item, dtype: str, sizes: Mapping[str, int], place: SourceLocation
) -> Read:
    """Return an item as a read in this dtype, broadcast along the labels of `sizes` that it lacks."""
    if isinstance(item, Number):
        require_fit([item.value], dtype, place)
        read = builder.values.number(item.value, accumulator(dtype))
    else:
        read = builder.as_read(item)
    return read.broadcast(sizes)._replace(dtype=dtype)


def _summed_into(
    builder: FormulaBuilder, source: Read, dtype: str, subscripts: Sequence[Affine[str]], shape: Sequence[int]
) -> Read:
    """Return an array of zeros, with a source added at these subscripts. Its labels are `axis_labels`."""

    def store(own: str) -> Read:
        op = _fold(Operand(tuple(shape), own), subscripts, source.sizes, own, source)
        return Variable.whole(builder.values.shared(BoundOp(op, (source,))).value).read(
            axis_labels(len(shape))
        )

    return builder.summed(store, source, prod(source.sizes.values()), dtype)


def _scattered(
    builder: FormulaBuilder, source: Read, dtype: str, access: Access, place: SourceLocation
) -> Item:
    """Return a source's sums by their positions, with the label of each computed axis."""
    values, positions = builder.values, list(access.positions.values())
    reads = (source, *positions)
    sizes = {label: size for x in reads for label, size in labels_in(x).items()}
    order = dict.fromkeys([*(x for at in access.subscripts for x in at.variables), *access.sizes])
    output = tuple(x for x in order if x in sizes or x in access.positions)
    fields = loop_nest(reads, output, {x: access.sizes[x] for x in access.positions})
    looked_up = tuple(map(fields["names"].index, access.positions))
    entries = prod({label: size for x in positions for label, size in x.sizes.items()}.values())
    if entries.bit_length() + prod(access.sizes[x] for x in access.positions).bit_length() > ENTRY_BITS:
        raise place.error(
            f"a scatter's count of positions times its target's must be below 2**{ENTRY_BITS - 2}"
        )
    scatter = partial(Scatter, lookups=tuple(map(Lookup, looked_up)), counters=looked_up, **fields)

    def store(own: str) -> Read:
        op = scatter(dtype=own)
        is_invariant = builder.repeats and source.value.varies and not any(x.value.varies for x in positions)
        if is_invariant and not op.is_empty and (sort := op.sorting()).fits(builder.memory):
            ordered = values.shared(BoundOp(sort, tuple(positions)))
            return values.shared(BoundOp(op.presorted(), (*reads, ordered)))
        return values.shared(BoundOp(op, reads))

    if dtype == "bool":
        counts = builder.summed(store, source, entries, "int64")
        return builder.apply("not_equal", [counts, Number(0)], place)
    return builder.summed(store, source, entries, dtype)
