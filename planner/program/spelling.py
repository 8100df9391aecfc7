"""Writes an expression back as text, for messages, saved plans and checkpoints."""

from collections.abc import Collection

from ..ir.functions import FUNCTIONS
from .syntax import (
    Along,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Group,
    Index,
    Literal,
    Reduction,
    Size,
    Tensor,
    Terms,
)


def spell(expression: Expression, summed: Collection[Expression] = (), indices: Collection[str] = ()) -> str:
    """Return an expression as it could be typed, with `sum(..., indices)` around the parts in `summed`.

    >>> from triton_einsum.planner.program.parsing import parse
    >>> value = parse("y[i] = -x[i]/(w[k]+1)")[0].value
    >>> spell(value), spell(value, value.parts[-1:], ["k"])
    ('-1 * x[i] / (w[k] + 1)', '-1 * x[i] / sum(w[k] + 1, k)')
    """

    def inner(part: Expression, *bracketed: type) -> str:
        text = spell(part, summed, indices)
        is_loose = isinstance(part, bracketed) or (bool(bracketed) and _symbol_of(part) not in ("", "**"))
        return f"({text})" if is_loose and part not in summed else text

    match expression:
        case Literal():
            text = str(expression.value)
        case Tensor():
            text = str(expression)
        case Index():
            text = expression.name if expression.is_bare else f"index({expression.name})"
        case Size():
            text = f"size({expression.name})"
        case Group():
            text = f"({','.join(x.name for x in expression.members)})"
        case Terms():
            pairs = zip(expression.terms, expression.subtracted)
            text = "".join(f" {'-' if minus else '+'} {inner(x, Terms)}" for x, minus in pairs)[3:]
        case Factors():
            pairs = zip(expression.factors, expression.divides)
            text = "".join(f" {'/' if under else '*'} {inner(x, Terms, Factors)}" for x, under in pairs)[3:]
        case FunctionCall(function="power"):
            text = " ** ".join(inner(x, Terms, Factors, FunctionCall) for x in expression.arguments)
        case FunctionCall(function="invert"):
            text = f"~{inner(expression.arguments[0], Terms, Factors)}"
        case FunctionCall() if symbol := _symbol_of(expression):
            text = f" {symbol} ".join(inner(x, Terms, Factors) for x in expression.arguments)
        case FunctionCall():
            text = f"{expression.function}({', '.join(map(inner, expression.arguments))})"
        case Reduction():
            text = f"{expression.function}({inner(expression.inner)}, {', '.join(expression.indices)})"
        case Along():
            text = f"{expression.function}({inner(expression.inner)}, {expression.index})"
        case Exchange():
            names = list(expression.partners)
            groups = ", ".join(f"({a}, {b})" for a, b in zip(names[::2], names[1::2]))
            text = f"{'antisym' if expression.subtracted else 'sym'}({inner(expression.inner)}, {groups})"
    if expression in summed:
        return f"sum({text}, {', '.join(x for x in indices if x in expression.free)})"
    return text


def _symbol_of(expression: Expression) -> str:
    is_function = isinstance(expression, FunctionCall) and expression.function in FUNCTIONS
    return (
        FUNCTIONS[expression.function].symbol if isinstance(expression, FunctionCall) and is_function else ""
    )
