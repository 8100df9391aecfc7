"""Any step as a sum of products."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...planner.steps.contraction import Contraction
from ..builder import Builder
from ..modes import PAIR, Tensor, scalars


class Sum(NamedTuple):
    """`target = addend + sum of the factors' product over terms`, for each of the outputs.

    `ij,j->i` has two factors, with i as its `outputs` and j as its `terms`. An outer product has no such
    mode as j, and so one term.
    """

    factors: Sequence[Tensor]
    target: Tensor
    outputs: Sequence[int]  # the target's modes, without PAIR
    terms: Sequence[int]  # the modes that are summed
    compute: str  # the real type that is multiplied
    conjugated: Collection[int] = ()  # places in `factors`
    addend: Tensor | None = None

    @property
    def is_complex(self) -> bool:
        return PAIR in self.target.strides

    @property
    def halves(self) -> int:
        """Reals in one number."""
        return 2 if self.is_complex else 1

    def largest(self, builder: Builder) -> Tensor:
        """The factor whose layout matters most."""
        return max(self.factors, key=builder.bytes_of)

    def fastest_mode(self, factor: Tensor) -> int | None:
        """None in a product of scalars."""
        return next(iter(factor.fastest_first([*self.outputs, *self.terms])), None)

    def terms_are_fast(self, builder: Builder) -> bool:
        return self.fastest_mode(self.largest(builder)) in self.terms


def sum_of(builder: Builder, contraction: Contraction) -> Sum:
    tensors = [scalars(x, slot) for slot, x in enumerate(contraction.tensors)]
    count = len(contraction.operands)
    if not count:
        return empty_sum(builder, tensors[-1], contraction.kept)
    return Sum(
        factors=tensors[:count],
        target=tensors[-1],
        outputs=contraction.kept,
        terms=contraction.summed,
        compute=contraction.compute,
        conjugated=[i for i, x in enumerate(contraction.operands) if x.conjugate],
        addend=tensors[count] if contraction.addend else None,
    )


def empty_sum(builder: Builder, target: Tensor, modes: Sequence[int]) -> Sum:
    """A sum of no terms, which writes zeros and reads nothing."""
    return Sum([target], target, modes, [builder.new_mode(0)], target.dtype)
