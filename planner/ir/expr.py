"""Scalar expressions: what a map-reduce step computes from one element of each operand."""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

from ..dtypes import DTYPES, accumulator, bounds, is_complex, is_integral
from .functions import FUNCTIONS, ChainRule, function_named

# For each reduction, the elementwise function that combines two partial results.
COMBINERS = {"sum": "add", "max": "maximum", "min": "minimum", "logsumexp": "logaddexp"}
REDUCTIONS = tuple(COMBINERS)


def identity_of(reduction: str, dtype: str) -> float:
    """Return the result of reducing no terms."""
    return 0 if reduction == "sum" else bounds(dtype)[reduction == "min"]


class ScalarOp(NamedTuple):
    """One node of a scalar expression: a function of earlier nodes, or one of these built-in ops.

    read    an operand's element, cast to the op's dtype
    gather  the same, at the positions that its arguments give along the operand's lookups; 0 outside them
    index   the value of one of the network's `counters`
    number  a constant
    cast    its argument in the op's dtype; a cast to a real dtype keeps the real part
    rounded its argument, rounded to the half type in `text`. Only fusion makes it, so it has no derivative
    """

    function: str  # one of those, or a key of FUNCTIONS
    dtype: str  # of its value; never a half type
    arguments: tuple[int, ...] = ()  # positions in the expression
    operand: int = 0  # that a `read` or a `gather` reads, or the counter of an `index`
    text: str = ""  # a number, as text so that 0.0 differs from -0.0 and NaN equals NaN

    @property
    def value(self) -> complex:
        """The value of a `number` op."""
        return {"c": complex, "f": float}.get(DTYPES[self.dtype].kind, int)(self.text)  # type: ignore[no-any-return]


class ScalarExpr(NamedTuple):
    """An elementwise expression, and the reduction that is applied to its value.

    The last op's value is reduced over the modes that the output lacks, and then combined with any addend.
    This is the step of `min(D[i,k] + D[k,j], k)`:

    >>> ops = ExprBuilder()
    >>> both = ops.apply("add", "float32", ops.read(0, "float32"), ops.read(1, "float32"))
    >>> expr = ops.expr(both, "min")
    >>> [(op.function, op.arguments) for op in expr.ops], expr.identity
    ([('read', ()), ('read', ()), ('add', (0, 1))], inf)
    >>> expr.spell(["ik", "kj"])
    'min(ik+kj)'
    """

    ops: tuple[ScalarOp, ...]  # each after its arguments
    reduction: str = "sum"  # one of REDUCTIONS; bool sums by "or"

    @property
    def dtype(self) -> str:
        """The dtype in which it is reduced. The store casts the result to the output's dtype."""
        return self.ops[-1].dtype

    @property
    def identity(self) -> complex:
        """The result of reducing no terms."""
        return identity_of(self.reduction, self.dtype)

    def spell(self, operands: Sequence[str], counters: Sequence[str] = (), most: int = 200) -> str:
        """Return it roughly as a program would write it, with each part cut to `most` characters."""
        signs = {name: row.symbol for name, row in FUNCTIONS.items() if row.symbol}
        texts: list[str] = []
        is_bare: list[bool] = []  # whether a text needs brackets to stand beside a sign
        for op in self.ops:
            inner = [texts[i] for i in op.arguments]
            if op.function in signs:
                keeps_left = op.function in ("add", "subtract")
                inner = [
                    f"({texts[i]})" if is_bare[i] and not (keeps_left and place == 0) else texts[i]
                    for place, i in enumerate(op.arguments)
                ]
                text = signs[op.function].join(inner)
            elif op.function == "cast":
                text = inner[0]
            elif op.function == "rounded":
                text = f"{op.text}({inner[0]})"
            elif op.function == "read":
                text = operands[op.operand] or "[]"
            elif op.function == "gather":
                text = f"{operands[op.operand]}[{','.join(inner)}]"
            elif op.function == "index":
                text = counters[op.operand]
            else:
                text = op.text or f"{op.function}({','.join(inner)})"
            texts.append(text[:most])
            is_bare.append(is_bare[op.arguments[0]] if op.function == "cast" else op.function in signs)
        return texts[-1] if self.reduction == "sum" else f"{self.reduction}({texts[-1]})"


class ExprBuilder:
    """A builder of scalar expressions. Each method returns an op's position, and equal ops are made once.

    Half types are computed in float32, and rounded only when they are stored.
    """

    def __init__(self, ops: Sequence[ScalarOp] = ()) -> None:
        self.ops = list(ops)
        self._positions = {op: position for position, op in enumerate(ops)}

    def add(self, op: ScalarOp) -> int:
        if op not in self._positions:
            self._positions[op] = len(self.ops)
            self.ops.append(op)
        return self._positions[op]

    def read(self, operand: int, dtype: str) -> int:
        return self.add(ScalarOp("read", accumulator(dtype), operand=operand))

    def gather(self, operand: int, dtype: str, positions: Sequence[int]) -> int:
        return self.add(ScalarOp("gather", accumulator(dtype), tuple(positions), operand))

    def index(self, counter: int, dtype: str = "int64") -> int:
        return self.add(ScalarOp("index", dtype, operand=counter))

    def number(self, value: complex, dtype: str) -> int:
        """Add a constant. An integer wraps to its dtype, as sums do."""
        kind, size, _ = DTYPES[dtype]
        if kind in "fc":
            return self.add(ScalarOp("number", accumulator(dtype), text=str(value)))
        lowest = int(bounds(dtype)[0])
        whole = int(value.real)
        wrapped = int(whole != 0) if kind == "b" else (whole - lowest) % (1 << 8 * size) + lowest
        return self.add(ScalarOp("number", dtype, text=str(wrapped)))

    def cast(self, position: int, dtype: str) -> int:
        dtype = accumulator(dtype)
        return (
            position if self.ops[position].dtype == dtype else self.add(ScalarOp("cast", dtype, (position,)))
        )

    def rounded(self, position: int, half: str) -> int:
        """Add the rounding that storing a value in a half type would make."""
        return self.add(ScalarOp("rounded", accumulator(half), (position,), text=half))

    def apply(self, function: str, dtype: str, *arguments: int) -> int:
        """Add a function of earlier ops. They are cast to `dtype`, except the condition of a `where`."""
        row = function_named(function)
        if not row.takes(dtype) or len(arguments) != row.arity:
            raise TypeError(f"{function} is not defined for {len(arguments)} arguments of {dtype}")
        condition = arguments[:1] if function == "where" else ()
        cast = tuple(self.cast(x, dtype) for x in arguments[len(condition) :])
        if function in ("floor", "ceil", "round") and is_integral(dtype):
            return cast[0]
        if function in ("conj", "real") and not is_complex(dtype):
            return cast[0]
        if function == "imag" and not is_complex(dtype):
            return self.number(0, dtype)
        return self.add(ScalarOp(function, accumulator(row.result_dtype(dtype)), condition + cast))

    def expr(self, result: int, reduction: str = "sum") -> ScalarExpr:
        """Return the expression for `result`, without the ops that it does not need."""
        needed = {result}
        for position in range(result, -1, -1):
            if position in needed:
                needed.update(self.ops[position].arguments)
        new = {old: position for position, old in enumerate(sorted(needed))}
        ops = [
            self.ops[old]._replace(arguments=tuple(new[x] for x in self.ops[old].arguments)) for old in new
        ]
        return ScalarExpr(tuple(ops), reduction)


def argument_cotangents(ops: ExprBuilder, op: ScalarOp, value: int, adjoint: int) -> list[tuple[int, int]]:
    """Return (argument, cotangent) for each differentiable argument of an op.

    `value` is the op's own position, and `adjoint` the position of its cotangent.
    """
    if op.function in ("read", "number"):
        return []
    if op.function == "cast":
        return [(op.arguments[0], adjoint)]
    dtype = ops.ops[op.arguments[-1]].dtype
    chain_rule = ChainRule(
        value,
        adjoint,
        apply=lambda function, *arguments: ops.apply(function, dtype, *arguments),
        number=lambda constant: ops.number(constant, dtype),
        constant_at=lambda x: ops.ops[x].value if ops.ops[x].function == "number" else None,
    )
    cotangents = function_named(op.function).derivative(chain_rule, *op.arguments)
    return [
        (x, cotangent) for x, cotangent in zip(op.arguments, cotangents, strict=True) if cotangent is not None
    ]


class Semiring(NamedTuple):
    """The two operations that an einsum uses in place of addition and multiplication."""

    plus: str  # one of REDUCTIONS
    times: str  # one of FUNCTIONS


ORDINARY = Semiring("sum", "multiply")
SEMIRINGS = {
    "max-plus": Semiring("max", "add"),
    "min-plus": Semiring("min", "add"),
    "max-times": Semiring("max", "multiply"),
    "log-plus": Semiring("logsumexp", "add"),
}


def infinity_of(semiring: Semiring, dtype: str) -> int | None:
    """Return the integer that stands for the infinity which forbids a term, if the dtype has one.

    An unsigned type has no -inf, since its lowest value is an ordinary 0.

    >>> [infinity_of(SEMIRINGS[x], y) for x in ("min-plus", "max-plus") for y in ("int8", "uint8")]
    [127, 255, -128, None]
    """
    kinds = "iu" if semiring.plus == "min" else "i"
    if semiring.times != "add" or DTYPES[dtype].kind not in kinds:
        return None
    return int(bounds(dtype)[semiring.plus == "min"])


@lru_cache(256)  # a large network has thousands of steps, and a few expressions
def product_expr(semiring: Semiring, operands: tuple[str, ...], dtype: str) -> ScalarExpr:
    """Return the expression of a semiring product of operands with these dtypes.

    With no operands it gives the semiring's zero.
    An integer's infinity stays infinite, both when it is cast and when something is added to it.
    """
    ops = ExprBuilder()
    zero = 0 if semiring.times == "multiply" else ops.expr(ops.read(0, dtype), semiring.plus).identity
    if not operands:
        return ops.expr(ops.number(zero, dtype), semiring.plus)
    infinity = infinity_of(semiring, dtype)

    def if_infinite(operand: int, otherwise: int) -> int:
        own = operands[operand]
        own_infinity = infinity_of(semiring, own)
        if own_infinity is None or (infinity is None and is_integral(dtype)):
            return otherwise
        is_infinite = ops.apply("equal", own, ops.read(operand, own), ops.number(own_infinity, own))
        return ops.apply("where", dtype, is_infinite, ops.number(zero, dtype), otherwise)

    reads = [ops.read(operand, dtype) for operand in range(len(operands))]
    reads = [x if operands[i] == dtype else if_infinite(i, x) for i, x in enumerate(reads)]
    term = reduce(lambda a, b: ops.apply(semiring.times, dtype, a, b), reads)
    if infinity is not None and len(operands) > 1:
        # Each operand's test is made once for its element, which leaves one maximum or minimum for a term.
        worse = "maximum" if semiring.plus == "min" else "minimum"
        neutral = ops.number(bounds(dtype)[semiring.plus != "min"], dtype)
        for operand in range(len(operands)):
            term = ops.apply(worse, dtype, term, if_infinite(operand, neutral))
    return ops.expr(term, semiring.plus)
