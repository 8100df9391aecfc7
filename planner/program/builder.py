"""Builds one statement's elementwise formulas, and stores them as `MapReduce` ops."""

from collections.abc import Callable, Collection, Sequence
from math import inf
from typing import NamedTuple

from ..dtypes import DTYPES, EXACT_IN_FLOAT64, HALF_TYPES, accumulator, bounds, is_complex, is_integral, real
from ..ir.functions import function_named
from ..ir.graph import Requirement
from ..ranges import Range
from .formulas import (
    CAST,
    Formula,
    Item,
    Number,
    common_dtype,
    dtype_for,
    expr_of,
    folded,
    labels_in,
    reads_of,
    rounded_number,
    varies,
)
from .integers import summed_without_wrapping, without_wrapping
from .syntax import Huge, Indices, SourceLocation
from .values import BoundOp, Labels, RangeGuard, Read, ValueTable, elements

# A formula past either limit is split. A kernel has 4 KiB of parameters, and a gradient adds 3 reads.
_MOST_READS = 24
_MOST_FUNCTIONS = 100
_CHEAP = {"negative", "conj", "real", "imag", "add", "subtract", "multiply"}  # compared with a load
# The memory limit by which a program is compiled if the user sets none: what a large graphics card has.
_ASSUMED_MEMORY = 16 << 30


class Factor(NamedTuple):
    """One factor of a product, which may be a denominator."""

    item: Item
    divides: bool = False

    @property
    def is_plain(self) -> bool:
        """True if an einsum can take it as an operand."""
        return isinstance(self.item, Read) and not self.divides

    @property
    def is_sign(self) -> bool:
        """True for the -1 that a unary minus leaves."""
        return self.item == Number(-1) and isinstance(self.item, Number) and isinstance(self.item.value, int)


def product_dtype(factors: Sequence[Factor]) -> str:
    dtype = common_dtype(x.item for x in factors)
    return "float64" if is_integral(dtype) and any(x.divides for x in factors) else dtype


class StoragePolicy(NamedTuple):
    """The cases in which a statement stores values in the dtype that the program sees, and no wider."""

    wraps: bool  # whether the user has asked for narrow integers to wrap
    is_output: bool  # whether it only makes an output, and so can round to float16 as it stores


class FormulaBuilder:
    """Applies functions to one statement's items, and decides which formulas are stored as values."""

    def __init__(
        self,
        values: ValueTable,
        target: Indices,
        sized: Collection[str],
        repeats: bool,
        policy: StoragePolicy,
        memory_limit: int | None,
    ) -> None:
        """Start a statement. `sized` has the indices whose size is not 1. `repeats` is True in a loop."""
        self.values, self.repeats, self.policy = values, repeats, policy
        self.memory = memory_limit or _ASSUMED_MEMORY
        self.guards: list[RangeGuard] = []  # for the statement's value to carry
        self._target, self._sized_target = target, {x for x in target if x in sized}

    def stays_wide(self, dtype: str, assigned: bool) -> bool:
        """Return whether a half type is stored as float32. As in an einsum, only bfloat16 rounds early."""
        return dtype in HALF_TYPES and not (assigned and (dtype == "bfloat16" or self.policy.is_output))

    def held(self, bound: BoundOp, store: Callable[[BoundOp], Read]) -> Read:
        """Store an op's result in a dtype that holds its integers. The program still sees the op's dtype."""
        read = store(bound) if self.policy.wraps else without_wrapping(self.values, bound, store)
        return read._replace(dtype=bound.op.dtype)

    def summed(self, store: Callable[[str], Read], source: Read, terms: int, dtype: str) -> Read:
        """Store sums of up to `terms` of a source's elements, by an op that `store` makes for a dtype."""
        if not is_integral(dtype) or dtype == "bool":
            return store(accumulator(dtype))._replace(dtype=dtype)
        total = self.range_of(source).summed(terms).union(Range.only(0))
        return summed_without_wrapping(self.values, store, total, dtype)._replace(dtype=dtype)

    def require(self, bound: BoundOp, requirement: Requirement) -> None:
        """Fail the job unless an op's scalar result meets a requirement."""

        def store(own: BoundOp) -> Read:
            self.guards.append(self.values.guard(own, requirement))
            return Read(self.guards[-1].scalar, (), "float64")

        if requirement.is_position:  # it only reads them
            store(bound)
        else:
            self.guards += self.held(bound, store).value.guards

    def range_of(self, item: Item) -> Range:
        """Return bounds on the elements of an item of integers."""
        if isinstance(item, Number):
            return Range.only(int(item.value.real))
        if isinstance(item, Read):
            found = item.value.bounds
        elif item.dtype == "bool" or not is_integral(
            common_dtype(item.arguments[item.function == "where" :])
        ):
            return Range.of(item.dtype)
        else:
            rule = (lambda x: x) if item.function == CAST else function_named(item.function).integer_range
            assert rule
            found = rule(*map(self.range_of, item.arguments))
        is_held_wider = item.dtype in self.values.guarded and not self.policy.wraps
        is_cast = isinstance(item, Formula) and item.function == CAST
        return (
            found
            if found.within(Range.of(item.dtype)) or (is_held_wider and not is_cast)
            else Range.of(item.dtype)
        )

    def apply(
        self, function: str, arguments: Sequence[Item], place: SourceLocation, dtype: str | None = None
    ) -> Item:
        """Return a function of some items, folded if all are numbers. `dtype` overrides its precision."""
        row, own = function_named(function), dtype_for(function, arguments)
        if not row.takes(own):
            needed = "real numbers; take abs or real first"
            if not row.takes("float64"):
                needed = (
                    f"bools or integers, not {own}; "
                    "put each comparison in brackets, as in (x[i] > 0) & (y[i] > 0)"
                )
            raise place.error(f"{row.symbol or function} needs {needed}")
        numbers = [x.value for x in arguments if isinstance(x, Number)]
        if len(numbers) == len(arguments):
            try:
                return folded(function, numbers)
            except (ArithmeticError, ValueError):
                raise place.error("these numbers have no finite result within the range of float64") from None
        is_comparison = row.is_test and row.arity == 2
        if is_comparison and own == "float64" and dtype is None and self._are_huge_integers(arguments):
            return self._compared_across_signs(function, arguments, place)
        dtype = own if dtype is None else dtype if is_complex(own) else real(dtype)
        require_fit(numbers, dtype, place)
        if row.is_test and any(
            isinstance(x, Read) and x.value.array.dtype == dtype in HALF_TYPES for x in arguments
        ):
            # As in NumPy, a stored half type equals the number that it was made from.
            arguments = [
                Number(rounded_number(x.value.real, dtype)) if isinstance(x, Number) else x for x in arguments
            ]
        first = arguments[0]
        if function in ("conj", "real") and not is_complex(dtype):
            return first
        if function == "conj" and isinstance(first, Read):
            return first._replace(conjugate=not first.conjugate)
        if any(map(varies, arguments)):
            arguments = [self.stored(x) if self.is_worth_hoisting(x) else x for x in arguments]
        return self.short_enough(Formula(function, tuple(arguments), dtype))

    def _are_huge_integers(self, items: Sequence[Item]) -> bool:
        """Return whether all of these are integers that float64 might round."""
        return all(
            (isinstance(x.value, int | Huge) if isinstance(x, Number) else is_integral(x.dtype))
            and self.range_of(x).magnitude >= EXACT_IN_FLOAT64
            for x in items
        )

    def _compared_across_signs(self, function: str, sides: Sequence[Item], place: SourceLocation) -> Item:
        """Compare integers that no one dtype holds. It is exact, as in NumPy."""
        if any(isinstance(x, Number) for x in sides):  # it lies past every value of the other side
            far = [Number(inf * x.value.real) if isinstance(x, Number) else x for x in sides]
            return self.apply(function, far, place)
        is_signed = [DTYPES[common_dtype([x])].kind == "i" for x in sides]
        is_negative = self.apply("less", [sides[is_signed.index(True)], Number(0)], place)
        if_negative = folded(function, [-1 if x else 0 for x in is_signed])
        return self.apply(
            "where", [is_negative, if_negative, self.apply(function, sides, place, "uint64")], place
        )

    def short_enough(self, formula: Formula) -> Formula:
        """Store the longest arguments of a formula until it fits in one kernel."""
        while len(formula.reads) > _MOST_READS or formula.length > _MOST_FUNCTIONS:
            longest = max((x for x in formula.arguments if isinstance(x, Formula)), key=lambda x: x.length)
            arguments = tuple(self.stored(x) if x is longest else x for x in formula.arguments)
            formula = Formula(formula.function, arguments, formula.computed_in)
        return formula

    def multiplied(self, factors: Sequence[Factor], place: SourceLocation, dtype: str | None = None) -> Item:
        """Return the elementwise product. `dtype` is that of a larger product, if these are part of one."""
        dtype = dtype or product_dtype(factors)
        unsigned = [x for x in factors if not x.is_sign]  # an unsigned dtype can be negated, but holds no -1
        if not unsigned or unsigned[0].divides:
            unsigned.insert(0, Factor(Number(1)))
        product = unsigned[0].item
        for item, divides in unsigned[1:]:
            product = self.apply("divide" if divides else "multiply", [product, item], place, dtype)
        for _ in range(sum(x.is_sign for x in factors)):
            product = self.apply("negative", [product], place, dtype)
        return product

    def is_worth_hoisting(self, item: Item) -> bool:
        """Return whether an item is loop-invariant, and cheaper to read than to compute again."""
        if not self.repeats or not isinstance(item, Formula) or varies(item) or is_broadcast(item):
            return False
        return len(item.reads) > 1 or not _CHEAP.issuperset(item.functions())

    def layout(self, items: Sequence[Item], kept: Collection[str] | None = None) -> Labels:
        """Return a stored value's labels, in the target's order if possible, or else the largest read's."""
        reads = sorted((x for item in items for x in reads_of(item)), key=lambda x: -x.value.array.bytes)
        return self.in_target_order(
            dict.fromkeys(x for read in reads for x in read.sizes if kept is None or x in kept)
        )

    def in_target_order(self, labels: Collection[str]) -> Labels:
        """Return these labels as the target has them, if they are the target's, or else as they are."""
        if self._sized_target <= set(labels) <= set(self._target):
            return tuple(index if index in labels else None for index in self._target)
        return tuple(labels)

    def stored(
        self,
        item: Item,
        kept: Collection[str] | None = None,
        reduction: str = "sum",
        dtype: str | None = None,
        assigned: bool = False,
        detached: bool = False,
    ) -> Read:
        """Store an item as one op, reduced in `dtype` to the labels in `kept`.

        `assigned` says that the result becomes the statement's target with no further work. With `detached`,
        derivatives take it for a constant.
        """
        assert not isinstance(item, Number)
        dtype = dtype or item.dtype
        wide, expr = self.stays_wide(dtype, assigned), expr_of(item, dtype, reduction)
        bound = BoundOp.of(reads_of(item), self.layout([item], kept), dtype, expr, wide=wide)
        if detached:
            bound = bound.replace(detached=frozenset(range(len(bound.reads))))
        read = self.held(bound, self.values.shared)
        if kept is None and is_integral(dtype) and dtype == item.dtype and not read.value.range:
            read.value.range = self.range_of(item)  # which may show that a subscript needs no guard
        return read

    def as_read(self, item: Item) -> Read:
        return item if isinstance(item, Read) else self.stored(item)

    def rounded(self, item: Read | Formula, half: str) -> Read:
        """Store an item in a half type."""
        bound = BoundOp.of(reads_of(item), self.layout([item]), half, expr_of(item, half, "sum"))
        return self.held(bound, self.values.shared)


def require_fit(numbers: Sequence[complex], dtype: str, place: SourceLocation) -> None:
    """Refuse a number that an integer dtype cannot hold, as NumPy does."""
    for number in numbers if is_integral(dtype) else ():
        lowest, highest = bounds(dtype)
        if not lowest <= number.real <= highest:
            raise place.error(f"{number} does not fit in {dtype}; write {number}.0 to compute in floats")


def is_broadcast(item: Item) -> bool:
    """Return whether an item has more elements than any array that it reads."""
    return all(elements(read.sizes) < elements(labels_in(item)) for read in reads_of(item))
