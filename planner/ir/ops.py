"""The kinds of op that a graph's nodes have. Each knows its result, how it may be sliced and its derivatives.

`indexing.py` and `fold.py` have those that address elements by position. The scaled ops here have no
derivatives, and `transforms/rescale.py` rewrites them into ops that do.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..dtypes import HALF_TYPES, fits_half, is_complex, scaled
from ..promotion import promote
from .expr import ORDINARY, ScalarExpr, Semiring, product_expr
from .network import Axes, Derivative, Network, Operand

T = TypeVar("T")


@dataclass(frozen=True)
class Contract(Network):
    """An einsum: the product of the operands, reduced over the labels that the output lacks.

    With one operand and no such label it is a copy or a cast. A real einsum reads the real part of a complex
    operand, which is how a gradient comes back to a real one.
    """

    semiring: Semiring = ORDINARY
    exchanged: tuple[int, ...] = ()  # for a gradient, the operands that have traded places with the result

    has_path = True

    @property
    def is_ordinary(self) -> bool:
        return self.semiring == ORDINARY

    @property
    def reduction(self) -> str:
        return self.semiring.plus

    @property
    def differentiable(self) -> Sequence[int]:
        return range(len(self.operands))  # an equation of integers has gradients too

    def exchange(self, index: int, operand: Operand) -> "Contract":
        """Return the einsum that makes operand `index` from `operand`, which broadcasts to the result."""
        return self.replace(
            operands=_put(self.operands, index, operand),
            terms=_put(self.terms, index, self.broadcast_axes(operand.shape)),
            output=self.terms[index],
            rounded=frozenset(),
            exchanged=(*self.exchanged, index),
        )

    def weights(self) -> Derivative | None:
        return None if self.is_ordinary else self._as_map_reduce().weights()

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        """Return the gradient for operand `index`: the cotangent times the conjugates of the others.

        It is rounded to a half type only if that is the `dtype` that is wanted. Its result may have another
        dtype, which the caller then casts.
        """
        if not self.is_ordinary:
            return self._as_map_reduce().vjp(index, cotangent, dtype)
        op, flips_all = self.exchange(index, cotangent), self.operands[index].conjugate
        operands = tuple(
            x._replace(conjugate=is_complex(x.dtype) and x.conjugate ^ (i != index) ^ flips_all)
            for i, x in enumerate(op.operands)
        )
        # A real subtree of a complex einsum passes a complex cotangent on, and the last cast drops its
        # imaginary part. An einsum that takes real parts must not bring one back.
        passes_complex = is_complex(cotangent.dtype) and not any(is_complex(x.dtype) for x in self.operands)
        own = promote([self.dtype, cotangent.dtype]) if passes_complex else self.dtype
        op = op.replace(operands=operands, dtype=own, wide=own in HALF_TYPES and dtype != own, out_dtype="")
        return Derivative(op, _in_place_of(index, len(operands)))

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        """Return the result's tangent for a tangent of operand `index`, in which an einsum is linear."""
        if not self.is_ordinary:
            return self._as_map_reduce().jvp(index, tangent)
        tangent = self.operands[index].over(tangent)
        op = self.replace(operands=_put(self.operands, index, tangent))
        return Derivative(op, _in_place_of(index, len(self.operands)))

    def _as_map_reduce(self) -> "MapReduce":
        """Return a semiring's pair as one step. More operands would make that a loop over all the labels."""
        expr = product_expr(self.semiring, tuple(x.dtype for x in self.operands), self.dtype)
        return self.as_kind(MapReduce, expr=expr, rounded=frozenset())


@dataclass(frozen=True, kw_only=True)
class MapReduce(Network):
    """A scalar expression of the operands' elements, reduced over the labels that the output lacks.

    It runs as one step, however many operands it has.
    """

    expr: ScalarExpr
    detached: frozenset[int] = frozenset()  # the operands that its derivatives take for constants

    @property
    def is_ordinary(self) -> bool:
        return False

    @property
    def reduction(self) -> str:
        return self.expr.reduction

    @property
    def differentiable(self) -> Sequence[int]:
        return [i for i in super().differentiable if i not in self.detached]

    def weights(self) -> Derivative | None:
        """Return the op that sums the terms' weights, by which a max, a min or a logsumexp shares a gradient.

        The weights are normalised by that sum, so the result cancels in every derivative and is detached.
        """
        if self.reduction == "sum":
            return None
        from .derivative import weight_expr  # few jobs have gradients

        count = len(self.operands)
        op = self._also_reading([(self.result, self.output)], weight_expr(self.expr, count))
        constants = [count] if self.reduction == "logsumexp" else range(count + 1)  # ties have no derivative
        return Derivative(op.replace(detached=op.detached.union(constants)), (*range(count), count + 1))

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        """Return the gradient for operand `index`, in `dtype`."""
        from .derivative import gradient_expr

        expr = gradient_expr(
            self.expr, len(self.operands), index, dtype, self.operands[index].conjugate, self.masked
        )
        op = self._derivative(cotangent, self.broadcast_axes(cotangent.shape), expr)
        return _pruned(
            op.replace(output=self.terms[index], dtype=dtype, wide=False, out_dtype=""), len(self.operands)
        )

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        """Return the result's tangent for a tangent of operand `index`."""
        from .derivative import tangent_expr

        tangent = self.operands[index].over(tangent)
        count = len(self.operands)
        return _pruned(
            self._derivative(tangent, self.terms[index], tangent_expr(self.expr, count, index)), count
        )

    def _derivative(self, seed: Operand, axes: Axes, expr: ScalarExpr) -> "MapReduce":
        count, more = len(self.operands), [(seed, axes)]
        if self.reduction != "sum":
            more += [(self.result, self.output)] * 2
        op = self._also_reading(more, expr)
        return op if self.reduction == "sum" else op.replace(detached=op.detached | {count + 1})

    def _also_reading(self, more: Sequence[tuple[Operand, Axes]], expr: ScalarExpr) -> "MapReduce":
        operands, terms = zip(*more)
        return self.replace(operands=self.operands + operands, terms=self.terms + terms, expr=expr)


class ScaledContract(Contract):
    """An einsum that keeps its intermediates within a float's range by rescaling them with powers of two.

    Each element of its result has an exponent of its own: `steps/scaled.py` has the formats.
    """

    is_scaled = True

    @property
    def result(self) -> Operand:
        return Operand(self.shape, scaled(self.dtype), "result")


class ScaledScan(Network):
    """One pass over the result of a `ScaledContract`."""

    is_scaled = True

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        """Return only the slowest label, since a pass needs its blocks to be contiguous."""
        return sorted(labels)[:1]


class LargestExponent(ScaledScan):
    """The decimal exponent of a scaled array's largest element."""

    @property
    def is_ordinary(self) -> bool:
        return False

    @property
    def reduction(self) -> str:
        return "max"


class Mantissa(ScaledScan):
    """A scaled array divided by `10**exponent`. The exponent is its second operand."""


def copy_of(operand: Operand, dtype: str) -> Contract:
    """Return the einsum that only casts."""
    rank = len(operand.shape)
    kept = [axis for axis, size in enumerate(operand.shape) if size != 1]
    axes = tuple(kept.index(axis) if axis in kept else None for axis in range(rank))
    extents, names = tuple(operand.shape[x] for x in kept), tuple(f"[{x - rank}]" for x in kept)
    rounded = frozenset([0] if dtype in HALF_TYPES and not fits_half(operand.dtype, dtype) else [])
    return Contract((operand,), (axes,), axes, extents, names, dtype, rounded)


def _pruned(op: MapReduce, seed: int) -> Derivative:
    """Drop the operands that a derivative's expression does not read, so that nothing saves them.

    One stays if it alone has a summed label, since it then sets the number of terms.
    """
    kept = {x.operand for x in op.expr.ops if x.function == "read"} or {seed}
    labels = {None, *op.output, *(label for i in kept for label in op.terms[i])}
    for index in (seed, *range(len(op.terms))):
        if not labels.issuperset(op.terms[index]):
            kept.add(index)
            labels.update(op.terms[index])
    position = {old: new for new, old in enumerate(sorted(kept))}
    functions = tuple(
        x._replace(operand=position[x.operand]) if x.function == "read" else x for x in op.expr.ops
    )
    pruned = op.replace(
        operands=tuple(op.operands[i] for i in position),
        terms=tuple(op.terms[i] for i in position),
        rounded=frozenset(),
        expr=op.expr._replace(ops=functions),
        detached=frozenset(position[i] for i in op.detached if i in position),
    )
    return Derivative(pruned, tuple(position))


def _put(items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def _in_place_of(index: int, count: int) -> tuple[int, ...]:
    """Return the reads of a derivative that has the cotangent or the tangent in place of one operand."""
    return _put(tuple(range(count)), index, count)
