"""Lowers a term with summed indices to one fused `MapReduce`, or to pairwise `Contract` ops.

The pairs are ordered to reuse what is already computed, and to group the loop-invariant factors.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial, reduce
from operator import or_

from ..dtypes import accumulator, is_complex, real
from ..einsum_plan import cheapest_tree
from ..options import Options
from ..promotion import promote
from ..search.best_tree import EXACT_OPERANDS
from ..search.problem import Problem, bits
from .builder import Factor, FormulaBuilder, is_broadcast, product_dtype, require_fit
from .formulas import Item, Number, common_dtype, labels_in, varies
from .syntax import SourceLocation
from .values import BoundOp, ProductPath, Read, ValueTable, elements, key_of, sizes_of

_TYPICAL_ITERATIONS = 10  # to amortise hoisted work over. It is fixed, so --repeat changes no bits
_MAX_FACTORS_IN_KEY = 12  # a larger subset is keyed by its halves, since a key's cost is quadratic

Splits = dict[int, tuple[int, int]]  # the two halves of each subset of factors, all as bit masks


def contracted(
    builder: FormulaBuilder,
    factors: Sequence[Factor],
    kept: Collection[str],
    place: SourceLocation,
    options: Options,
    is_assigned: bool,
    at_least: str,
) -> Item:
    """Return the product of some factors, summed over the labels outside `kept`.

    The sum is made in a dtype that holds `at_least`. `is_assigned` says that the result becomes the
    statement's target with no further work.
    """
    summed = {label for x in factors for label in labels_in(x.item)}.difference(kept)
    if not summed:
        return builder.multiplied(factors, place)
    dtype = promote([product_dtype(factors), at_least])
    # A formula or a denominator with no summed label is applied after the sum.
    inside = [x for x in factors if x.is_plain or not summed.isdisjoint(labels_in(x.item))]
    outside = [x for x in factors if not x.is_plain and summed.isdisjoint(labels_in(x.item))]

    for formula in (x.item for x in inside if not x.is_plain and is_broadcast(x.item)):
        if apart := _apart_from(labels_in(formula), inside, kept):
            product = contracted(builder, apart, labels_in(formula), place, options, False, real(dtype))
            inside = [Factor(product), *(x for x in inside if x not in apart)]
            break

    if _is_one_map_reduce(builder, inside):
        terms = builder.multiplied(inside, place, dtype)
        summed_in = promote([common_dtype([terms]), real(dtype)])  # a lone factor has kept its own dtype
        total = builder.stored(terms, kept, dtype=summed_in, assigned=is_assigned and not outside)
    else:
        reads = _operands(builder, inside, kept, place, dtype)
        if is_assigned and outside and all(isinstance(x.item, Number) for x in outside):
            # No elementwise op follows that could apply the number, so the product's kernel does.
            number = builder.multiplied(outside, place)
            assert isinstance(number, Number)
            require_fit([abs(number.value)], dtype, place)
            is_negated = dtype in builder.values.guarded and number.value.real < 0  # it needs a sign
            reads.append(builder.values.number(number.value, "int64" if is_negated else accumulator(dtype)))
            outside = []
        own = dtype if is_complex(common_dtype(reads)) else real(dtype)
        wide = builder.stays_wide(own, assigned=is_assigned and not outside)
        bound = BoundOp.of(reads, builder.layout(reads, kept), own, wide=wide)
        total = builder.held(
            bound, partial(product_of, builder.values, options=options, repeats=builder.repeats)
        )
    return builder.multiplied([Factor(total), *outside], place)


def _apart_from(sizes: Mapping[str, int], factors: Sequence[Factor], kept: Collection[str]) -> list[Factor]:
    """Return the factors to contract first, because that shrinks a fused kernel's iteration space.

    They are the plain factors with labels that a formula, whose labels are `sizes`, lacks. In `y[i,j] =
    exp(A[i,k] - B[k,j]) * C[k,l] * C[l,j]` they are the two C, and the rest is then one `MapReduce`.
    """
    apart = [x for x in factors if not labels_in(x.item).keys() <= sizes.keys()]
    theirs = {label for x in apart for label in labels_in(x.item)}
    if not all(x.is_plain for x in apart) or theirs >= sizes.keys() or (theirs - sizes.keys()) & set(kept):
        return []
    return apart


def _is_one_map_reduce(builder: FormulaBuilder, factors: Sequence[Factor]) -> bool:
    """Return whether to fuse the term, because a factor that would be stored has all of its labels.

    No element of that factor would be read twice, so storing it would save nothing.
    """
    labels = {label for x in factors for label in labels_in(x.item)}
    changes = any(varies(x.item) for x in factors)
    return any(
        labels_in(x.item).keys() == labels
        for x in factors
        if not x.is_plain and not (changes and builder.is_worth_hoisting(x.item))
    )


def _operands(
    builder: FormulaBuilder,
    factors: Sequence[Factor],
    kept: Collection[str],
    place: SourceLocation,
    dtype: str,
) -> list[Read]:
    """Return the factors as an einsum's operands. Formulas and denominators are stored first.

    Each is summed over the labels that it alone has. One that is larger than what it reads, such as a sum of
    orbital energies, is instead applied to a plain factor that has all its labels, if there is one.
    """
    plain = [x.item for x in factors if x.is_plain]
    others = []
    for factor in (x for x in factors if not x.is_plain):
        hosts = [i for i, x in enumerate(plain) if labels_in(factor.item).keys() <= labels_in(x).keys()]
        if hosts and is_broadcast(factor.item):
            host = min(hosts, key=lambda i: elements(labels_in(plain[i])))
            plain[host] = builder.multiplied([Factor(plain[host]), factor], place, dtype)
        else:
            others.append(builder.multiplied([factor], place, dtype))
    uses = Counter(label for x in plain + others for label in labels_in(x))
    needed = {*kept, *(label for label, count in uses.items() if count > 1)}

    def stored(item: Item) -> Read:
        if labels_in(item).keys() <= needed:
            return builder.stored(item)
        return builder.stored(item, needed, dtype=promote([common_dtype([item]), real(dtype)]))

    return [x if isinstance(x, Read) else stored(x) for x in plain + others]


def product_of(values: ValueTable, bound: BoundOp, options: Options, repeats: bool) -> Read:
    """Store a product pair by pair, and record its path. `repeats` is True in a loop."""
    product = _ProductBuilder(values, bound)
    count = len(bound.reads)
    if count <= 2:
        splits = _splits_of([(0, 1)] if count == 2 else [])
    else:
        equation = str(bound.op)
        saved = values.saved_paths[len(values.paths) :]
        if saved and saved[0].equation == equation and len(saved[0].pairs) == count - 1:
            splits = _splits_of(saved[0].pairs)
        elif count <= EXACT_OPERANDS:
            splits = product.cheapest_splits(options, repeats)
        else:
            splits = _splits_of(cheapest_tree(bound.op, options).pairs)
        values.paths.append(ProductPath(equation, _pairs_of(splits, count)))
    result = product.build(splits)
    result.value.is_inner = False
    return result


def _splits_of(pairs: Sequence[tuple[int, int]]) -> Splits:
    """Return the splits of a contraction tree that is given as pairs of nodes."""
    parts = [1 << i for i in range(len(pairs) + 1)]  # by the tree's node
    splits = {}
    for a, b in pairs:
        parts.append(parts[a] | parts[b])
        splits[parts[-1]] = parts[a], parts[b]
    return splits


def _pairs_of(splits: Splits, count: int) -> tuple[tuple[int, int], ...]:
    """Return the pairs of a product of `count` factors. A part that is already known is split in any way."""
    parts, halves = [(1 << count) - 1], {}
    for part in parts:  # grows, with each part before its halves
        halves[part] = splits.get(part) or (part & -part, part & (part - 1))
        parts += [x for x in halves[part] if x.bit_count() > 1]
    node = {part: i for i, part in enumerate([*(1 << i for i in range(count)), *reversed(parts)])}
    return tuple((node[a], node[b]) for a, b in reversed(halves.values()))


class _ProductBuilder:
    """Orders and stores the pairs of one product. A `part` is a subset of its factors, as a bit mask."""

    def __init__(self, values: ValueTable, bound: BoundOp) -> None:
        self._values, self._bound, self._output = values, bound, bound.output
        self._whole = (1 << len(bound.reads)) - 1
        self._holders: dict[str, int] = {}  # the factors that have each label
        for i, read in enumerate(bound.reads):
            for label in read.sizes:
                self._holders[label] = self._holders.get(label, 0) | 1 << i
        self._key = cache(lambda part: key_of(self._op_of(part, self._factors(part))))

    def _factors(self, part: int) -> list[Read]:
        return [self._bound.reads[i] for i in bits(part)]

    def _op_of(self, part: int, reads: Sequence[Read]) -> BoundOp:
        """Return the op that makes a part from these reads, in the dtype of an einsum's intermediate."""
        whole = self._bound
        if part == self._whole:
            return whole.reading(reads)
        largest_first = sorted(reads, key=lambda x: -x.value.array.bytes)
        carried = [x for x in sizes_of(largest_first) if x in self._output or self._holders[x] & ~part]
        dtype = whole.op.dtype if any(is_complex(x.dtype) for x in reads) else real(whole.op.dtype)
        return BoundOp.of(reads, tuple(carried), dtype, wide=dtype == "float16")

    def cheapest_splits(self, options: Options, repeats: bool) -> Splits:
        """Search every path. A part that is already stored is free, as is the second of equal halves."""
        problem = Problem.of(self._bound.op, "flops" if options.minimize == "flops" else "time")

        @cache
        def inside(part: int) -> int:
            return reduce(or_, [problem.leaves[i] for i in bits(part)], 0)

        def legs(part: int) -> int:
            return inside(part) & (inside(self._whole ^ part) | problem.output)

        costs: dict[int, float] = {}
        splits: Splits = {}
        for part in range(1, self._whole + 1):
            if part.bit_count() == 1 or self._values.find(self._key(part)):
                costs[part] = 0
                continue
            is_done_once = repeats and not any(x.value.varies for x in self._factors(part))
            weight = 1 / _TYPICAL_ITERATIONS if is_done_once else 1
            choices = []
            a = (part - 1) & part
            while a > (b := part ^ a):
                halves = costs[a] if self._key(a).work == self._key(b).work else costs[a] + costs[b]
                choices.append((halves + weight * problem.cost(legs(a), legs(b), legs(part)), (b, a)))
                a = (a - 1) & part
            costs[part], splits[part] = min(choices)
        return splits

    def build(self, splits: Splits) -> Read:
        """Store each part of a path that is not stored yet, and return the whole product."""
        made = {1 << i: read for i, read in enumerate(self._bound.reads)} if self._whole > 1 else {}
        wanted = [self._whole]  # a stack, since a long chain is deeper than Python's recursion
        while wanted:
            part = wanted[-1]
            key = self._key(part) if part.bit_count() <= _MAX_FACTORS_IN_KEY else None
            if part not in made and key and (known := self._values.find(key)):
                made[part] = known
            if part in made:
                wanted.pop()
            elif lacking := [half for half in splits.get(part, ()) if half not in made]:
                wanted.append(lacking[0])
            else:
                reads = [made[half] for half in splits[part]] if part in splits else self._factors(part)
                made[part] = self._values.shared(self._op_of(part, reads), key, is_inner=True)
        return made[self._whole]
