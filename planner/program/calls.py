"""Lowers the calls that are no plain row of the function table: casts, `where`, `~` and `zeros_like`."""

from collections.abc import Sequence
from functools import reduce

from ..dtypes import DTYPES, HALF_TYPES, accumulator, bounds, is_complex, is_integral
from ..ir.graph import Requirement
from .builder import FormulaBuilder
from .formulas import CAST, Formula, Item, Number, common_dtype, expr_of, labels_in, reads_of
from .syntax import SourceLocation
from .values import BoundOp, Read


def called(builder: FormulaBuilder, function: str, arguments: Sequence[Item], place: SourceLocation) -> Item:
    """Return a function of some items, by the name that the parser gives it."""
    first, *others = arguments
    if function in DTYPES:
        return cast(builder, first, function, place)
    if function == "invert":
        return _inverted(builder, first, place)
    if function == "zeros_like":
        return filled(builder, 0, common_dtype([first]), labels_in(first))
    if function == "where" and not all(isinstance(x, Number) for x in arguments):
        return builder.apply(function, [cast(builder, first, "bool", place), *others], place)
    return builder.apply(function, arguments, place)


def filled(builder: FormulaBuilder, number: complex, dtype: str, sizes: dict[str, int]) -> Read:
    """Return one number, broadcast along these labels. Nothing more is stored."""
    return builder.values.number(number, dtype).broadcast(sizes)


def cast(builder: FormulaBuilder, item: Item, dtype: str, place: SourceLocation) -> Read | Formula:
    """Return an item in a dtype. A fraction is dropped, and an integer that does not fit fails the job."""
    own = common_dtype([item])
    if is_complex(own) and not is_complex(dtype) and dtype != "bool":
        raise place.error(f"{dtype} needs real numbers; take abs or real first")
    if isinstance(item, Number):
        return builder.values.number(_cast_number(item.value, dtype, place), dtype)
    if dtype == "bool" != own:
        found = builder.apply("not_equal", [item, Number(0)], place)
        assert not isinstance(found, Number)
        return found
    if dtype in HALF_TYPES:  # a formula computes these in float32, so only a store rounds to them
        is_rounded = isinstance(item, Read) and item.value.array.dtype == dtype
        return (
            item._replace(dtype=dtype)
            if isinstance(item, Read) and is_rounded
            else builder.rounded(item, dtype)
        )
    if DTYPES[dtype].kind in "iu":
        _guard_range(builder, item, dtype, place)
    return item if own == dtype else builder.short_enough(Formula(CAST, (item,), dtype))


def _cast_number(number: complex, dtype: str, place: SourceLocation) -> complex:
    if dtype == "bool" or not is_integral(dtype):
        return bool(number) if dtype == "bool" else number
    lowest, highest = bounds(dtype)
    if not lowest - 1 < number.real < highest + 1:
        raise place.error(f"{number} does not fit in {dtype}")
    return int(number.real)


def _guard_range(builder: FormulaBuilder, item: Read | Formula, dtype: str, place: SourceLocation) -> None:
    """Fail the job if an element is NaN, or outside an integer dtype once its fraction is dropped."""
    lowest, highest = bounds(dtype)

    def test(function: str, *sides: Item | float) -> Item:
        items = [x if isinstance(x, Read | Formula) else Number(x) for x in sides]  # type: ignore[arg-type]
        return builder.apply(
            function, items, place, None if is_integral(item.dtype) else accumulator(item.dtype)
        )

    if is_integral(item.dtype):
        found = builder.range_of(item)
        faults = [test("less", item, lowest)] if found.lowest < lowest else []
        faults += [test("less", highest, item)] if found.highest > highest or found.highest == 2.0**63 else []
    else:
        # `lowest - 1` may round to `lowest`. The other bound is a power of two.
        is_low = builder.apply(
            "bitwise_and", [test("less", item, float(lowest)), test("less_equal", item, lowest - 1.0)], place
        )
        faults = [test("isnan", item), is_low, test("less_equal", highest + 1.0, item)]
    if faults:
        fault = reduce(lambda a, b: builder.apply("bitwise_or", [a, b], place), faults)
        assert not isinstance(fault, Number)
        message = (
            f"{place}: a value does not fit {dtype}; clip it, replace its NaNs first, or cast to a wider type"
        )
        builder.require(
            BoundOp.of(reads_of(fault), (), "float64", expr_of(fault, "bool", "max")), Requirement(message)
        )


def _inverted(builder: FormulaBuilder, item: Item, place: SourceLocation) -> Item:
    """Return `~item`. For an integer it is a subtraction, which stays right in a wider dtype."""
    dtype = common_dtype([item])
    if not is_integral(dtype):
        raise place.error(
            f"~ needs bools or integers, not {dtype}; put a comparison in brackets, as in ~(x[i] > 0)"
        )
    if dtype == "bool":
        return builder.apply("equal_to", [item, Number(False)], place)
    return builder.apply(
        "subtract", [Number(bounds(dtype)[1] if DTYPES[dtype].kind == "u" else -1), item], place
    )
