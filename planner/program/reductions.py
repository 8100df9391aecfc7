"""Lowers the reductions that are made of other ops, and the functions that work along an index."""

from collections.abc import Collection
from functools import reduce

from ..dtypes import DTYPES, is_integral
from ..ir.indexing import POSITION_DTYPE, CumulativeSum
from ..ir.network import Lookup
from ..ir.window import Affine
from ..ranges import Range
from ..rounding import ceil_div
from .builder import FormulaBuilder
from .calls import cast, filled
from .formulas import Formula, Item, Number, labels_in
from .indexing import index_values, placed
from .syntax import SourceLocation
from .values import BoundOp, Read, loop_nest

_FACTORS_IN_STEP = 8  # of a `prod`. More would take fewer launches, and more passes for its gradient
# A cumulative sum's slice has its whole axis. An element takes 64 bytes: up to 16 for each of its input and
# its output, both double-buffered. Kept values and a loop's values may each halve the limit.
_LIMIT_FOR_EACH_TERM = 256


def widened(dtype: str) -> str:
    """Return the dtype in which `numpy.sum` adds this one."""
    return {"b": "int64", "i": "int64", "u": "uint64"}.get(DTYPES[dtype].kind, dtype)


def position_of_extreme(
    builder: FormulaBuilder, terms: Read | Formula, index: str, reduction: str, place: SourceLocation
) -> Read:
    """Return an `argmax` or an `argmin`: the first index whose term equals the extreme, or is NaN."""
    sizes = labels_in(terms)
    size = sizes.pop(index, 1)
    if size == 1:
        return filled(builder, 0, POSITION_DTYPE, sizes)
    # Computed again, it might miss the extreme by a bit.
    if isinstance(terms, Formula) and not terms.is_exact:
        terms = builder.stored(terms)
    is_best = builder.apply("equal_to", [terms, builder.stored(terms, sizes, reduction)], place)
    if not is_integral(terms.dtype):
        is_best = builder.apply("bitwise_or", [is_best, builder.apply("isnan", [terms], place)], place)
    positions = index_values(builder, index, range(size))
    first = builder.stored(
        builder.apply("where", [is_best, positions, Number(size - 1)], place), sizes, "min"
    )
    first.value.range = Range(0, size - 1)
    return first


def softmax(builder: FormulaBuilder, terms: Read | Formula, index: str, place: SourceLocation) -> Item:
    """Return `exp(e - m) / sum(exp(e - m))`. The maximum m cancels, so no gradient flows through it."""
    terms = cast(builder, terms, "float64", place) if is_integral(terms.dtype) else terms
    kept = labels_in(terms).keys() - {index}
    largest = builder.stored(terms, kept, "max", detached=True)
    weights = builder.apply("exp", [builder.apply("subtract", [terms, largest], place)], place)
    return builder.apply("divide", [weights, builder.stored(weights, kept)], place)


def product_over(
    builder: FormulaBuilder, terms: Read | Formula, indices: Collection[str], place: SourceLocation
) -> Item:
    """Return a `prod`, as a tree of elementwise products of an array's parts.

    Its derivatives of every order are then those of a plain product, which stay right where a term is 0.
    """
    dtype = widened(terms.dtype)

    def multiplied(factors: list[Item]) -> Item:
        return reduce(lambda a, b: builder.apply("multiply", [a, b], place, dtype), factors)

    if 0 in (labels_in(terms).get(x) for x in indices):
        return filled(
            builder, 1, dtype, {x: size for x, size in labels_in(terms).items() if x not in indices}
        )
    item: Item = terms if terms.dtype == dtype else cast(builder, terms, dtype, place)
    for index in indices:
        leftovers: list[Item] = []
        while size := labels_in(item).get(index):
            read, count = builder.as_read(item), min(size, _FACTORS_IN_STEP)
            length = size // count
            leftovers += [read.substituted({index: Affine(x)}, {}) for x in range(count * length, size)]
            starts = range(0, count * length, length)
            item = multiplied(
                [read.substituted({index: Affine.of(index, x)}, {index: length}) for x in starts]
            )
        item = multiplied([item, *leftovers])
    return item


def cumulative_sum(builder: FormulaBuilder, terms: Read | Formula, index: str, place: SourceLocation) -> Item:
    """Return a `cumsum`. An axis that no slice could hold is summed in blocks."""
    size, dtype = labels_in(terms).get(index, 1), widened(terms.dtype)
    if is_integral(dtype) and builder.range_of(terms).lowest < 0:  # as an unsigned difference can be
        dtype = "int64"
    if size == 1:
        return terms if terms.dtype == dtype else cast(builder, terms, dtype, place)
    source, longest = builder.as_read(terms), max(2, builder.memory // _LIMIT_FOR_EACH_TERM)
    if size > longest:
        return _in_blocks(builder, source, index, ceil_div(size, ceil_div(size, longest)), place)
    fields = loop_nest((source,), builder.layout([source]))
    lookups = (Lookup(fields["names"].index(index)),)

    def store(own: str) -> Read:
        return builder.values.shared(BoundOp(CumulativeSum(dtype=own, lookups=lookups, **fields), (source,)))

    return builder.summed(store, source, size, dtype)


def _in_blocks(builder: FormulaBuilder, source: Read, index: str, length: int, place: SourceLocation) -> Read:
    """Return the running sums within each block, plus the running sum of the blocks before it."""
    size, others = source.sizes[index], [x for x in source.sizes if x != index]
    block, count = f"{index}'", ceil_div(size, length)

    def moved(read: Read, to: Affine[str], label: str, extent: int) -> Read:
        """Return zeros with a label of this extent, which have the read at the position `to`."""
        shape = [*(source.sizes[x] for x in others), extent]
        return placed(builder, read, [*map(Affine.of, others), to], shape).read([*others, label])

    flat = Affine(0, ((block, length), (index, 1)))
    padded = moved(source, Affine.of(index), index, count * length)
    within = builder.as_read(
        cumulative_sum(
            builder, padded.substituted({index: flat}, {block: count, index: length}), index, place
        )
    )
    totals = within.substituted({index: Affine(length - 1)}, {block: count - 1})
    before = cumulative_sum(builder, moved(totals, Affine.of(block, 1), block, count), block, place)
    sums = builder.as_read(builder.apply("add", [within, before], place))
    return moved(sums, flat, index, count * length).substituted({}, {index: size})
