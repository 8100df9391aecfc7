"""A pairwise step as a product of real matrices.

Complex numbers need no kernel of their own. The larger operand is read as real, with one more summed
mode of extent 2. The smaller is read as 2 x 2 blocks, in which conjugating either operand is a sign.
"""

from typing import NamedTuple

from ..planner.dtypes import is_complex
from ..planner.steps.contraction import Contraction
from .launch import View
from .views import NEGATE_ODD_ROWS, PAIR, PAIR_OUT, Builder, Tensor, scalars, size_of


class Side(NamedTuple):
    """One of the two operands."""

    tensor: Tensor
    free: tuple[int, ...]  # its modes that the output shares and the other operand lacks
    factors: tuple[Tensor, ...] = ()  # what multiplies it as it is loaded
    signs: int = 0  # as in `View`, with the free index first
    crossed: bool = False

    @property
    def is_plain(self) -> bool:
        return not (self.signs or self.crossed)

    def is_computed(self, compute: str, packed: bool) -> bool:
        """Whether a tile is cast, signed, crossed or scaled as it loads. Packing does all but the last."""
        return bool(self.factors) or not (packed or (self.is_plain and self.tensor.dtype == compute))

    @property
    def addressed(self) -> Tensor:
        """A crossed view picks a number's half itself, so PAIR adds nothing to the address."""
        strides = {mode: s for mode, s in self.tensor.strides.items() if mode != PAIR}
        return self.tensor._replace(strides=strides) if self.crossed else self.tensor

    def twisted(self, view: View, summed_first: bool) -> View:
        signs = self.signs
        if summed_first:
            signs = signs & 0b1001 | (signs & 0b0010) << 1 | (signs & 0b0100) >> 1
        return view._replace(signs=signs, crossed=self.crossed)


class Factor(NamedTuple):
    """What multiplies the output as it is stored."""

    tensor: Tensor
    conjugate: bool


class Product(NamedTuple):
    rows: Side
    columns: Side
    output: Tensor
    factors: tuple[Factor, ...]
    batch: tuple[int, ...]
    summed: tuple[int, ...]
    compute: str

    def swapped(self) -> "Product":
        return self._replace(rows=self.columns, columns=self.rows)

    def sizes(self, builder: Builder) -> tuple[int, ...]:
        """Batch, M, N and K."""
        groups = self.batch, self.rows.free, self.columns.free, self.summed
        return tuple(size_of(builder.order(modes)) for modes in groups)


def product_of(contraction: Contraction) -> Product | None:
    """None where the step has no two operands, or its factors or dtypes have no place in a product."""
    operands, output = contraction.operands, contraction.output
    paired = [is_complex(x.dtype) for x in operands[:2]]
    if len(operands) < 2 or contraction.addend or is_complex(output.dtype) != any(paired):
        return None
    batch, left, right, summed = contraction.groups
    sides = [Side(scalars(operands[0], 0), left), Side(scalars(operands[1], 1), right)]
    if all(paired):
        small = int(contraction.bytes_of(operands[1]) <= contraction.bytes_of(operands[0]))
        # Row d of a block gives half d of the result: (re, -im) and (im, re).
        signs = 0b0010 ^ 0b0110 * operands[small].conjugate ^ 0b1010 * operands[1 - small].conjugate
        sides[small] = sides[small]._replace(free=(PAIR_OUT, *sides[small].free), signs=signs, crossed=True)
        summed = (PAIR, *summed)
    elif any(paired):  # against a real operand, the halves are one more free mode
        i = paired.index(True)
        free, signs = (PAIR_OUT, *sides[i].free), NEGATE_ODD_ROWS * operands[i].conjugate
        sides[i] = Side(scalars(operands[i], i, PAIR_OUT), free, signs=signs)

    on_output = []
    for slot, operand in enumerate(operands[2:], 2):
        factor = scalars(operand, slot, PAIR_OUT)
        if not set(factor.strides) & set(summed):
            on_output.append(Factor(factor, operand.conjugate))
            continue
        fits = [i for i in (0, 1) if not set(factor.strides) & set(sides[1 - i].free)]
        if not fits or any(paired):
            return None
        i = min(fits, key=lambda i: contraction.bytes_of(operands[i]))
        sides[i] = sides[i]._replace(factors=(*sides[i].factors, factor))
    target = scalars(output, len(operands), PAIR_OUT)
    return Product(sides[0], sides[1], target, tuple(on_output), batch, summed, contraction.compute)


def number_type(contraction: Contraction) -> str:
    """What a product's numbers are to the planner: complex, or else the type they are multiplied in."""
    return contraction.output.dtype if is_complex(contraction.output.dtype) else contraction.compute


def pinned(modes: list[int]) -> list[int]:
    """A half of a complex number is the lowest bit of its index."""
    return sorted(modes, key=lambda mode: mode >= 0)
