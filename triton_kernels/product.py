"""A pairwise step as a product of real matrices.

Complex numbers need no kernel of their own. The larger operand is read as real, with PAIR as one more summed
mode. The smaller is read as 2 x 2 blocks, whose rows are PAIR_OUT and whose columns are PAIR:

    (a + bi)(x + yi)  is  | a  -b | | x |
                          | b   a | | y |

No block is stored. A `crossed` view finds a or b in each place, and its `signs` negate. Conjugating either
operand only changes the signs.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..planner.dtypes import is_complex
from ..planner.steps.contraction import Contraction
from .builder import LaunchBuilder
from .launch import NEGATE_ODD_COLUMNS, NEGATE_ODD_ROWS, KernelView, sign_bit
from .modes import PAIR, PAIR_OUT, ScalarTensor, scalars

_OFF_DIAGONAL = sign_bit(0, 1) | sign_bit(1, 0)  # where a block has b


class Side(NamedTuple):
    """One of a product's two operands.

    In `bki,bk,bkj->bij`, the first side has the tensor `bki`, the free mode i, and `bk` as a factor.
    """

    tensor: ScalarTensor
    free: tuple[int, ...]  # its modes that the output shares and the other operand lacks
    factors: tuple[ScalarTensor, ...] = ()  # what multiplies it as it is loaded
    signs: int = 0  # as in `KernelView`, with the free index first
    crossed: bool = False  # whether it is read as 2 x 2 blocks

    @property
    def is_plain(self) -> bool:
        """True if its scalars are used as they are stored."""
        return not (self.signs or self.crossed)

    def is_computed(self, compute: str, packed: bool) -> bool:
        """Return whether a tile is cast, negated, crossed or scaled as it loads."""
        if self.factors:
            return True
        if packed:  # packing does all but the scaling
            return False
        return not self.is_plain or self.tensor.dtype != compute

    @property
    def addressed(self) -> ScalarTensor:
        """The tensor to make a view of. A crossed view picks a number's part itself, so it has no PAIR."""
        if not self.crossed:
            return self.tensor
        strides = {mode: stride for mode, stride in self.tensor.strides.items() if mode != PAIR}
        return self.tensor._replace(strides=strides)

    def stored_modes(self, modes: Iterable[int]) -> list[int]:
        """Return those of `modes` that this side stores.

        A crossed side stores one number for both rows of a block.
        """
        return [mode for mode in modes if not (self.crossed and mode == PAIR_OUT)]

    def with_signs(self, view: KernelView, summed_first: bool) -> KernelView:
        """Add this side's signs to a view of `addressed`. `summed_first` says that it is K x N, not M x K."""
        signs = _transposed(self.signs) if summed_first else self.signs
        return view._replace(signs=signs, crossed=self.crossed)


class OutputFactor(NamedTuple):
    """A tensor that multiplies the output in the epilogue, such as `k` in `ij,jk,k->ik`."""

    tensor: ScalarTensor
    conjugate: bool


class MatrixProduct(NamedTuple):
    """A batched product: `output[b, m, n] = factors * sum(rows[b, m, k] * columns[b, k, n], k)`.

    Each index stands for a group of modes. In `bxyj,bjz->bxyz`, the batch is b, the rows' free modes are
    x and y, the columns' is z, and j is summed.
    """

    rows: Side  # the left operand
    columns: Side  # the right one
    output: ScalarTensor
    factors: tuple[OutputFactor, ...]  # those with no summed mode; the others belong to a side
    batch: tuple[int, ...]  # modes of all three tensors
    summed: tuple[int, ...]  # modes that the output lacks
    compute: str  # the real type that is multiplied

    @property
    def has_factors(self) -> bool:
        return bool(self.factors or self.rows.factors or self.columns.factors)

    def swapped(self) -> "MatrixProduct":
        """Return the same product with the other operand on the left."""
        return self._replace(rows=self.columns, columns=self.rows)

    def sizes(self, builder: LaunchBuilder) -> tuple[int, ...]:
        """Return the batch, M, N and K, counted in reals."""
        groups = self.batch, self.rows.free, self.columns.free, self.summed
        return tuple(builder.size(modes) for modes in groups)


def product_of(contraction: Contraction) -> MatrixProduct | None:
    """Return a step as a product of real matrices, or None if it is not one."""
    product = product_or_reason(contraction)
    return None if isinstance(product, str) else product


def product_or_reason(contraction: Contraction) -> MatrixProduct | str:
    """Return a step as a product of real matrices, or else the reason that excludes kernels for products."""
    operands, output = contraction.operands, contraction.output
    complexes = [i for i, operand in enumerate(operands[:2]) if is_complex(operand.dtype)]
    if len(operands) < 2:
        return "needs two operands"
    if contraction.addend:
        return "cannot add its result to another tensor"
    if is_complex(output.dtype) != bool(complexes):
        return "needs a result that is complex exactly if one of its two matrices is"
    batch, left, right, summed = contraction.groups
    sides = [Side(scalars(operands[0], 0), left), Side(scalars(operands[1], 1), right)]
    if len(complexes) == 2:
        small = 1 if contraction.bytes_of(operands[1]) <= contraction.bytes_of(operands[0]) else 0
        signs = _block_signs(operands[small].conjugate, operands[1 - small].conjugate)
        sides[small] = sides[small]._replace(free=(PAIR_OUT, *sides[small].free), signs=signs, crossed=True)
        summed = (PAIR, *summed)
    elif complexes:  # against a real operand, the parts are one more free mode
        (i,) = complexes
        signs = NEGATE_ODD_ROWS if operands[i].conjugate else 0
        sides[i] = Side(scalars(operands[i], i, PAIR_OUT), (PAIR_OUT, *sides[i].free), signs=signs)

    on_output = []
    for slot, operand in enumerate(operands[2:], 2):
        factor = scalars(operand, slot, PAIR_OUT)
        if set(factor.strides).isdisjoint(summed):
            on_output.append(OutputFactor(factor, operand.conjugate))
            continue
        # It must multiply before the sum, and so join a side whose tiles have all of its modes.
        hosts = [i for i in (0, 1) if set(factor.strides).isdisjoint(sides[1 - i].free)]
        if not hosts:
            return "cannot fuse a factor that varies along M, N and K"
        if complexes:
            return "cannot fuse a factor that varies along K into a complex product"
        host = min(hosts, key=lambda i: contraction.bytes_of(operands[i]))
        sides[host] = sides[host]._replace(factors=(*sides[host].factors, factor))
    target = scalars(output, len(operands), PAIR_OUT)
    return MatrixProduct(sides[0], sides[1], target, tuple(on_output), batch, summed, contraction.compute)


def number_type(contraction: Contraction) -> str:
    """Return the dtype by which the planner knows a product: complex, or else the compute dtype."""
    return contraction.output.dtype if is_complex(contraction.output.dtype) else contraction.compute


def _block_signs(conjugate_own: bool, conjugate_other: bool) -> int:
    """Return which places of the block in this module's docstring are negated."""
    signs = sign_bit(0, 1)  # the -b
    if conjugate_own:  # b changes its sign
        signs ^= _OFF_DIAGONAL
    if conjugate_other:  # y does, and it meets the second column
        signs ^= NEGATE_ODD_COLUMNS
    return signs


def _transposed(signs: int) -> int:
    """Return the same signs for a view whose last two indices have changed places."""
    return sum(sign_bit(j, i) for i in (0, 1) for j in (0, 1) if signs & sign_bit(i, j))
