"""Computes a program's narrow integers in a type that holds them, and guards against passing even that.

Statements see NumPy's dtypes: the product of two int8 is an int8, and the output that it gives is one.
But it is held in int32 or int64 wherever the range of its operands needs that. Where even int64 might not
do, the same work in float64 shows whether it did. Sums and products are exact modulo 2**64, so only what
is stored, and what meets another function, has to fit. The 64-bit sums of narrow integers are treated alike.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache, reduce
from math import prod

from ..dtypes import is_integral
from ..ir.expr import ExprBuilder, ScalarExpr
from ..ir.functions import FUNCTIONS, function_named
from ..ir.graph import Requirement
from ..promotion import promote
from ..ranges import SAFE_IN_INT64, SAFE_IN_UINT64, Range, product_range
from .values import BoundOp, RangeGuard, Read, Value, ValueTable

_NOT_OF_FLOATS = ("bitwise_and", "bitwise_or", "floor_divide", "remainder")  # or not as they are of integers


def ranges_in(expr: ScalarExpr, reads: Sequence[Read], guarded: Collection[str]) -> list[Range]:
    """Return each op's range. Only those in a `guarded` dtype are tighter than their dtype's."""
    ranges: list[Range] = []
    for op in expr.ops:
        if op.dtype not in guarded:
            ranges.append(Range.of(op.dtype) if is_integral(op.dtype) else Range.of("float64"))
        elif op.function == "read":
            ranges.append(reads[op.operand].value.bounds)
        elif op.function == "number":
            ranges.append(Range.only(int(op.text)))
        elif op.function == "cast":  # one that narrows is the user's own, and has a guard
            narrows = promote([expr.ops[op.arguments[0]].dtype, op.dtype]) != op.dtype
            ranges.append(Range.of(op.dtype) if narrows else ranges[op.arguments[0]])
        else:
            range_of = function_named(op.function).integer_range
            assert range_of  # `ExprBuilder.apply` refuses integers otherwise
            ranges.append(range_of(*(ranges[x] for x in op.arguments)))
    return ranges


def without_wrapping(values: ValueTable, bound: BoundOp, store: Callable[[BoundOp], Read]) -> Read:
    """Store an op's result so that no integer in a guarded dtype wraps."""
    expr, dtype, guarded = bound.expr, bound.op.dtype, values.guarded
    if not any(x in guarded for x in ([op.dtype for op in expr.ops] if expr else [dtype])):
        return store(bound)
    terms = prod(size for label, size in enumerate(bound.op.extents) if label not in bound.op.output)
    if expr:
        ranges = ranges_in(expr, bound.reads, guarded)
        is_sum = expr.reduction == "sum" and terms != 1
        total = ranges[-1].summed(terms) if is_sum else ranges[-1]
    else:
        is_sum, total = True, product_range(x.value.bounds for x in bound.reads).summed(terms)
    # Only uint64 holds a sum from 2**63 on.
    is_unsigned = is_sum and dtype == "uint64" and total.lowest >= 0
    safe = SAFE_IN_UINT64 if is_unsigned else SAFE_IN_INT64
    if expr:
        widened = _Widened(expr, ranges, total, is_sum, guarded)
        held = widened.held if dtype in guarded and not is_unsigned else dtype
        read = store(bound.replace(dtype=held, expr=widened.expr_in(held)))
        doubtful, in_floats = widened.doubtful, {"expr": widened.estimate}
    else:
        wider = None if is_unsigned else _holding([(dtype, total)])
        read = store(bound.replace(dtype=wider or dtype))
        doubtful, in_floats = None, {}

    value = read.value
    if dtype in guarded:
        value.range = total if total.within(safe) else safe
    if value.guards:  # an earlier statement has asked for the same work
        return read
    failure = _overflow(values)
    if doubtful:
        _guard(values, value, bound.reads, doubtful, failure)
    if dtype in guarded and is_sum and not total.within(safe):
        require_within(values, value, store(bound.replace(dtype="float64", **in_floats)), safe, failure)
    return read


def summed_without_wrapping(
    values: ValueTable, store: Callable[[str], Read], total: Range, dtype: str
) -> Read:
    """Store sums of integers in 64 bits. `store` takes a dtype, and `total` is their range."""
    is_unsigned = dtype == "uint64" and total.lowest >= 0
    read, safe = (store("uint64"), SAFE_IN_UINT64) if is_unsigned else (store("int64"), SAFE_IN_INT64)
    if total.within(safe):
        read.value.range = total
    elif dtype in values.guarded and not read.value.range:
        read.value.range = safe
        require_within(values, read.value, store("float64"), safe, _overflow(values))
    return read


def _overflow(values: ValueTable) -> str:
    return f"line {values.origin} computes an integer that passes 64 bits; add --dtype float64"


def require_within(values: ValueTable, owner: Value, read: Read, allowed: Range, failure: str) -> None:
    """Add a guard that fails the job, wherever `owner` is made, if an element of `read` is not `allowed`."""
    ops = ExprBuilder()
    _guard(values, owner, (read,), _excess(ops, [ops.read(0, "float64")], allowed), failure)


def _guard(
    values: ValueTable, owner: Value, reads: tuple[Read, ...], excess: ScalarExpr, failure: str
) -> None:
    scalar = values.unshared(BoundOp.of(reads, (), "float64", excess))
    scalar.varies = owner.varies  # so that the same graph makes both
    owner.guards.append(RangeGuard(scalar, Requirement(failure)))


def _excess(ops: ExprBuilder, positions: Sequence[int], allowed: Range) -> ScalarExpr:
    """Return the expression for how far these scalar ops leave a range. It is positive if one does."""
    lowest, highest = (ops.number(x, "float64") for x in allowed)
    sides = [
        ops.apply("subtract", "float64", *pair) for x in positions for pair in ((x, highest), (lowest, x))
    ]
    return ops.expr(reduce(lambda a, b: ops.apply("maximum", "float64", a, b), sides), "max")


def _holding(parts: Sequence[tuple[str, Range]]) -> str | None:
    """Return the dtype for all of these narrow integers, or None if each fits its own."""
    if all(found.within(Range.of(dtype)) for dtype, found in parts):
        return None
    return "int32" if all(found.within(Range.of("int32")) for _, found in parts) else "int64"


class _Widened:
    """An expression with its narrow integers widened, and the float64 expressions that its guards need."""

    def __init__(
        self,
        narrow: ScalarExpr,
        ranges: Sequence[Range],
        total: Range,
        is_sum: bool,
        guarded: Collection[str],
    ) -> None:
        """Widen `narrow`. `total` is the range of its reduction, and `is_sum` says that this adds terms."""
        self._narrow, self._ranges, self._ops = narrow.ops, ranges, ExprBuilder()
        self._guarded = guarded
        self._integral, self._estimated = cache(self._integral_op), cache(self._estimated_op)
        self._must_fit: list[int] = []  # the scalar ops that might overflow 64 bits, where that matters
        parts = [*zip((op.dtype for op in narrow.ops), ranges), (narrow.dtype, total)]
        self._wider = _holding([x for x in parts if x[0] in guarded])
        self.held = self._wider or narrow.dtype

        last = len(narrow.ops) - 1
        self._expr, self._result = narrow, self._integral(last)
        if not is_sum:
            self._require_fit(last)
        self.estimate = self._ops.expr(self._estimated(last), narrow.reduction)
        doubtful = list(map(self._estimated, self._must_fit))
        self.doubtful = _excess(self._ops, doubtful, SAFE_IN_INT64) if doubtful else None

    def expr_in(self, dtype: str) -> ScalarExpr:
        """Return the expression that computes the exact values, and reduces them in this dtype."""
        if not self._wider:
            return self._expr
        result = self._ops.cast(self._result, dtype) if dtype == "uint64" else self._result
        return self._ops.expr(result, self._expr.reduction)

    def _may_overflow(self, position: int) -> bool:
        return self._narrow[position].dtype in self._guarded and not self._ranges[position].within(
            SAFE_IN_INT64
        )

    def _require_fit(self, position: int) -> None:
        if self._may_overflow(position):
            self._must_fit.append(position)

    def _integral_op(self, position: int) -> int:
        op = self._narrow[position]
        if op.function == "cast" and not is_integral(op.dtype) and self._may_overflow(op.arguments[0]):
            return self._ops.cast(self._estimated(op.arguments[0]), op.dtype)  # it is to be rounded anyway
        if op.function in FUNCTIONS:
            for argument in op.arguments[FUNCTIONS[op.function].modular_arguments :]:
                self._require_fit(argument)
        return self._retyped(
            position, (self._wider or op.dtype) if op.dtype in self._guarded else op.dtype, self._integral
        )

    def _estimated_op(self, position: int) -> int:
        op = self._narrow[position]
        if op.dtype in self._guarded and op.function in _NOT_OF_FLOATS:  # their arguments must fit anyway
            return self._ops.cast(self._integral(position), "float64")
        if op.dtype in self._guarded:
            return self._retyped(position, "float64", self._estimated)
        return self._integral(position)

    def _retyped(self, position: int, dtype: str, argument_of: Callable[[int], int]) -> int:
        op = self._narrow[position]
        arguments = tuple(map(argument_of, op.arguments))
        if op.function == "cast":
            return self._ops.cast(arguments[0], dtype)
        return self._ops.add(op._replace(dtype=dtype, arguments=arguments))
