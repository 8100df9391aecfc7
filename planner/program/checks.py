"""Checks a statement's indices: where each one is summed, and that its left side is clear."""

from collections import Counter
from collections.abc import Collection, Iterator

from ..errors import EinsumError
from ..text import shorten
from .spelling import spell
from .syntax import (
    Along,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Index,
    Indices,
    Reduction,
    Statement,
    Tensor,
    Terms,
)

_SHOWN = 90  # characters of each suggested spelling in an error


def kept_in_factors(product: Factors, kept: Collection[str]) -> Iterator[Indices]:
    """Yield each factor's indices that are needed outside it. The factor sums its other indices itself."""
    uses = Counter(index for factor in product.factors for index in factor.free)
    for factor in product.factors:
        yield tuple(index for index in factor.free if index in kept or uses[index] > 1)


def require_clear_sums(statement: Statement) -> None:
    """Refuse, as ambiguous, a summed index that occurs only in one function, power or denominator."""
    _require_clear(statement.value, statement.target.free)


def _require_clear(expression: Expression, kept: Collection[str]) -> None:
    match expression:
        case Terms():
            for term in expression.terms:
                _require_clear(term, kept)
        case Exchange():  # an index is kept on both of its sides only if its partner is too
            _require_clear(expression.inner, [x for x in kept if expression.partners.get(x, x) in kept])
        case Factors():
            own = kept_in_factors(expression, kept)
            for factor, divides, outside in zip(expression.factors, expression.divides, own):
                if divides:
                    _refuse_loose(expression, factor, outside)
                else:
                    _require_clear(factor, outside)
        case FunctionCall() | Reduction() | Along():
            _refuse_loose(expression, expression, kept)


def _refuse_loose(whole: Expression, part: Expression, kept: Collection[str]) -> None:
    """Raise an error that shows both readings if `part` has an index that is not `kept`.

    `part` is a denominator of the product `whole`, or else a function and the same as `whole`.
    """
    loose = [index for index in part.free if index not in kept]
    if not loose:
        return
    within = [part] if part is not whole else [x for x in whole.parts if set(x.free) & set(loose)]
    outside, inside = (shorten(spell(whole, summed, loose), _SHOWN) for summed in ([whole], within))
    if isinstance(part, Along) and part.index in loose:  # which a sum inside it would remove
        raise part.place.error(
            f"it is unclear where {part.index} should be summed; keep it on the left, or write {outside}"
        )
    raise part.place.error(
        f"it is unclear where {' and '.join(loose)} should be summed; write {outside} or {inside}"
    )


def require_clear_target(statement: Statement, sizes: Collection[str]) -> None:
    """Refuse a scatter with `=`, and an index of a new array that neither a term nor `sizes` has."""
    target, value = statement.target, statement.value
    for node in () if statement.function else target.subscripts:
        if any(isinstance(x, Tensor) for x in node.walk()):
            raise scatter_error(target)
    for node in () if statement.updates else (x for x in target.walk() if isinstance(x, Index)):
        if node.name not in value.free and node.name not in sizes:
            advice = value.advice_on_bare(node.name) or f"; to broadcast along it, give --size {node.name}=N"
            raise node.place.error(f"no term on the right has the index {node.name} of {target}{advice}")


def scatter_error(target: Tensor) -> EinsumError:
    return target.place.error(
        f"{shorten(str(target))} may reach one element several times, so = is unclear; "
        "use +=, which adds them up"
    )
