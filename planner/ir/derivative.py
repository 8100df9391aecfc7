"""Derivatives of a `ScalarExpr`, each of which is another one.

Complex numbers follow torch's convention, and so do ties: equal candidates of a maximum share its gradient.

An expression of n operands reads them as operands 0 to n - 1. Its derivative also reads a cotangent or a
tangent as operand n. Unless the reduction is a sum, it then reads the result and the result's total weight.
"""

from functools import lru_cache, reduce

from ..dtypes import is_integral
from .expr import ExprBuilder, ScalarExpr, argument_cotangents

# The derivatives of these only pass the cotangent on, or a part of it.
_WITHOUT_SLOPES = ("cast", "add", "subtract", "negative", "conj", "real", "where", "maximum", "minimum")


def weight_expr(expr: ScalarExpr, operands: int) -> ScalarExpr:
    """Return the sum of the terms' weights in a max, a min or a logsumexp. Its last operand is the result.

    For a max or a min, that counts the ties. For a logsumexp it would be 1, but for the result's rounding:
    -1e9 + log(4) is -1e9 in float32.
    """
    ops = ExprBuilder(expr.ops)
    return ops.expr(_weight(ops, expr, operands))


@lru_cache(1024)  # an expression has no sizes, so a call with new ones asks for the same again
def gradient_expr(
    expr: ScalarExpr, operands: int, index: int, dtype: str, conjugate: bool, masked: bool = False
) -> ScalarExpr:
    """Return the gradient for operand `index` in `dtype`. `conjugate` is true if it is read conjugated.

    With `masked`, a cotangent of 0 passes 0 on, even through a slope that is NaN or infinite.

    >>> ops = ExprBuilder()
    >>> expr = ops.expr(ops.apply("exp", "float32", ops.read(0, "float32")))
    >>> gradient_expr(expr, 1, 0, "float32", conjugate=False).spell(["x", "cotangent"])
    'cotangent*exp(x)'
    """
    ops = ExprBuilder(expr.ops)
    cotangent = ops.read(operands, expr.dtype)
    weighted = _weighted(ops, expr, operands, cotangent)
    adjoints = {len(expr.ops) - 1: _unless_unused(ops, weighted, cotangent) if masked else weighted}
    shares = []  # of the ops that read the operand
    for position, op in reversed(list(enumerate(expr.ops))):
        if position not in adjoints or is_integral(op.dtype):
            continue
        if op.function == "read" and op.operand == index:
            shares.append(ops.cast(adjoints[position], dtype))
        for argument, share in argument_cotangents(ops, op, position, adjoints[position]):
            own = ops.ops[argument].dtype
            if masked and op.function not in _WITHOUT_SLOPES:
                share = _unless_unused(ops, share, adjoints[position])
            if argument in adjoints:
                share = ops.apply("add", own, adjoints[argument], share)
            adjoints[argument] = ops.cast(share, own)
    total = _total(ops, shares, dtype)
    return ops.expr(ops.apply("conj", dtype, total) if conjugate else total)


def tangent_expr(expr: ScalarExpr, operands: int, index: int) -> ScalarExpr:
    """Return the result's tangent, for a tangent of operand `index`.

    A function passes a cotangent c back as c * conj(slope). So it passes a tangent t forward as the
    conjugate of what it would pass back for conj(t), and one table of derivatives serves both modes.

    >>> ops = ExprBuilder()
    >>> expr = ops.expr(ops.apply("log", "float32", ops.read(0, "float32")))
    >>> tangent_expr(expr, 1, 0).spell(["x", "tangent"])
    'tangent/x'
    """
    ops = ExprBuilder(expr.ops)
    tangents: dict[int, int] = {}  # by the position of each op that depends on the operand
    for position, op in enumerate(expr.ops):
        if is_integral(op.dtype):
            continue
        if op.function == "read" and op.operand == index:
            tangents[position] = ops.read(operands, op.dtype)
        shares = []
        for argument in dict.fromkeys(x for x in op.arguments if x in tangents):
            mirrored = _conjugate(ops, tangents[argument])
            passed = argument_cotangents(ops, op, position, mirrored)
            shares += [ops.cast(_conjugate(ops, x), op.dtype) for to, x in passed if to == argument]
        if shares:
            tangents[position] = _total(ops, shares, op.dtype)
    term = tangents.get(len(expr.ops) - 1)
    return ops.expr(ops.number(0, expr.dtype) if term is None else _weighted(ops, expr, operands, term))


def _unless_unused(ops: ExprBuilder, share: int, cotangent: int) -> int:
    """Return `share`, with 0 for a NaN that came of a cotangent of 0.

    A finite share is kept even there, since a second derivative needs its slope by the cotangent.
    """
    if share == cotangent:
        return share
    own, given = ops.ops[share].dtype, ops.ops[cotangent].dtype
    is_unused = ops.apply("equal_to", given, cotangent, ops.number(0, given))
    is_dropped = ops.apply("bitwise_and", "bool", is_unused, ops.apply("isnan", own, share))
    return ops.apply("where", own, is_dropped, ops.number(0, own), share)


def _conjugate(ops: ExprBuilder, position: int) -> int:
    return ops.apply("conj", ops.ops[position].dtype, position)


def _total(ops: ExprBuilder, terms: list[int], dtype: str) -> int:
    return reduce(lambda a, b: ops.apply("add", dtype, a, b), terms or [ops.number(0, dtype)])


def _weight(ops: ExprBuilder, expr: ScalarExpr, result_operand: int) -> int:
    """Return a term's share of the reduction's derivative, before the shares are normalised."""
    term, dtype = len(expr.ops) - 1, expr.dtype
    result = ops.read(result_operand, dtype)
    if expr.reduction != "logsumexp":
        return ops.apply("equal", dtype, term, result)
    # The result is replaced and not the weight, since a derivative of -inf - -inf is NaN even if unused.
    is_unreachable = ops.apply("equal", dtype, result, ops.number(float("-inf"), dtype))
    shift = ops.apply("where", dtype, is_unreachable, ops.number(0, dtype), result)
    return ops.apply("exp", dtype, ops.apply("subtract", dtype, term, shift))


def _weighted(ops: ExprBuilder, expr: ScalarExpr, operands: int, value: int) -> int:
    """Return `value` times the derivative of the reduction by one of its terms."""
    if expr.reduction == "sum":
        return value
    dtype = expr.dtype
    weight, total = _weight(ops, expr, operands + 1), ops.read(operands + 2, dtype)
    zero = ops.number(0, dtype)
    total = ops.apply("where", dtype, ops.apply("greater", dtype, total, zero), total, ops.number(1, dtype))
    share = ops.apply("divide", dtype, value, total)
    if expr.reduction == "logsumexp":
        share = ops.apply("multiply", dtype, share, weight)
    return ops.apply("where", dtype, weight, share, zero)  # 0 even where the value is not finite
