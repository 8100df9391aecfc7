"""Blocked summation for long float64 sums on the CPU: short blocks of terms, whose sums are then added.

NumPy's loops and BLAS's vector routines add terms sequentially, so the error on similar terms grows with
their count. Narrower types avoid that with an accumulator in double precision, but float64 has no wider one.
"""

from typing import NamedTuple

from ....planner.dtypes import is_complex
from ....planner.steps.contraction import Contraction, Strided, dense_strides

# The longest blocks whose error, on equal terms, stays well within the tolerance of `--check`.
DOUBLE_SUM_BLOCK = 128
_DOT_SUM_BLOCK = 1024  # on contiguous real terms, BLAS keeps several accumulators


class SumBlocking(NamedTuple):
    """A block of a sum: `length` indices of `mode`, times all the summed modes of smaller stride.

    The column sums of a 1024 x 3 matrix become 8 blocks of 128 terms for each column, and then sums of 8:

    >>> sums = Contraction((1024, 3), (Strided("float64", (3, 1)),), Strided("float64", (0, 1)), "float64")
    >>> blocking = sum_blocking_of(sums, by_blas=False)
    >>> blocking
    SumBlocking(mode=0, length=128, closer=[])
    >>> [(step.size(step.kept), step.size(step.summed)) for step in two_level_sum(sums, blocking)]
    [(24, 128), (3, 8)]
    """

    mode: int
    length: int
    closer: list[int]  # the summed modes that a block takes whole


def sum_blocking_of(contraction: Contraction, by_blas: bool) -> SumBlocking | None:
    """Return how to block a contraction's sum, or None if it is accurate without that."""
    if contraction.compute != "float64" or not contraction.operands or not contraction.summed:
        return None
    walked = contraction.operands  # those whose strides decide how the terms are added
    if by_blas:
        sides = zip(contraction.operands, contraction.groups[1:3])
        matrices = tuple(operand for operand, free in sides if contraction.size(free) > 1)
        if len(matrices) == 2:
            return None  # a matrix product works in blocks of the sum
        walked = matrices or walked  # BLAS copies a strided vector that multiplies a matrix
    summed = [mode for mode in closest_first(contraction) if mode in contraction.summed]
    contiguous = all(x.strides[summed[0]] == 1 for x in walked)
    real_dot = by_blas and contiguous and not is_complex(contraction.output.dtype)
    room = _DOT_SUM_BLOCK if real_dot else DOUBLE_SUM_BLOCK
    pairwise = contiguous and len(contraction.operands) == 1  # NumPy sums a contiguous run pairwise
    for place, mode in enumerate(summed):
        if pairwise and place == 0:
            continue
        if contraction.extents[mode] > room:
            return SumBlocking(mode, room, summed[:place])
        room //= contraction.extents[mode] or 1
    return None


def closest_first(contraction: Contraction) -> list[int]:
    """Return the modes by their strides in the largest operand, smallest first. Stride 0 comes last."""
    strides = max(contraction.operands, key=contraction.bytes_of).strides
    return sorted(range(len(strides)), key=lambda mode: (not strides[mode], abs(strides[mode])))


def two_level_sum(contraction: Contraction, blocking: SumBlocking) -> tuple[Contraction, Contraction]:
    """Return two steps: one writes each block's sum to a temporary, and the other adds those sums.

    The blocking's length must divide the extent of its mode.
    """
    # A new mode gives the position within a block, and `blocking.mode` then counts the blocks.
    inner_mode = len(contraction.extents)
    extents = [*contraction.extents, blocking.length]
    extents[blocking.mode] //= blocking.length

    def with_inner_mode(operand: Strided) -> Strided:
        strides = [*operand.strides, operand.strides[blocking.mode]]
        strides[blocking.mode] *= blocking.length
        return operand._replace(strides=tuple(strides))

    dense = dense_strides(
        extents, [mode for mode in closest_first(contraction) if mode not in blocking.closer]
    )
    dtype = "complex128" if any(is_complex(x.dtype) for x in contraction.operands) else "float64"
    strides = tuple(dense.get(mode, 0) for mode in range(inner_mode))
    partial_sums = Contraction(
        tuple(extents),
        tuple(map(with_inner_mode, contraction.operands)),
        Strided(dtype, (*strides, 0)),
        "float64",
    )
    remaining = tuple(extents[mode] if mode in dense else 1 for mode in range(inner_mode))
    total = contraction._replace(extents=remaining, operands=(Strided(dtype, strides),))
    return partial_sums.merged(), total.merged()
