"""How many int8 products make one product of float64 or of integers. `triton_kernels/int8/` runs them."""

from typing import NamedTuple

from ..dtypes import is_integral, itemsize
from .contraction import Contraction

_LEAST_SIDE = 32  # of M, N and K. A smaller product would be nearly all padding


class Int8Planes(NamedTuple):
    """The work of a product on int8 tensor cores, if the first guard passes."""

    products: int  # of int8 matrices, each as large as the product itself
    guards: int  # the same in bfloat16
    operand_traffic: int  # bytes that its passes move for each element of an operand
    output_traffic: int  # and for each element of the output
    launches: int  # beyond those that a native kernel needs too, to pack and to split


# An operand is read three times, and its 4 bytes for the guard and its 16 residues are written and read. So
# are an output's. Half of the launches end at once, unless the guard has flagged a tile.
_FLOAT64 = Int8Planes(products=16, guards=2, operand_traffic=56, output_traffic=40, launches=20)


def digits_of(dtype: str, compute: str) -> int:
    """Return how many bytes of an integer count in a product that wraps as `compute` does."""
    return min(itemsize(dtype), itemsize(compute))


def digit_pairs(first: int, second: int, compute: str) -> list[range]:
    """Return, for each byte of a product, the first operand's digits that add to it.

    >>> digit_pairs(2, 2, "int64"), digit_pairs(2, 2, "int16")
    ([range(0, 1), range(0, 2), range(1, 2)], [range(0, 1), range(0, 2)])
    """
    places = range(min(first + second - 1, itemsize(compute)))
    return [range(max(0, place - second + 1), min(place + 1, first)) for place in places]


def has_int8_planes(step: Contraction) -> bool:
    """Return whether a step is a product of matrices that int8 products can make."""
    if not (step.is_product and len(step.operands) > 1 and not step.addend):
        return False
    if step.compute == "bool":
        is_exact = all(x.dtype == "bool" for x in step.operands)
    else:
        is_exact = is_integral(step.compute) and all(is_integral(x.dtype) for x in step.operands)
    return (is_exact or step.compute == "float64") and min(map(step.size, step.groups[1:])) >= _LEAST_SIDE


def int8_planes(step: Contraction) -> Int8Planes:
    """Return the work of such a step."""
    if step.compute == "float64":
        return _FLOAT64
    first, second = (digits_of(x.dtype, step.compute) for x in step.operands[:2])
    if any(x.strides[mode] for x in step.operands[2:] for mode in step.summed):
        first = itemsize(step.compute)  # a factor is multiplied into one operand first
    pairs = digit_pairs(first, second, step.compute)
    return Int8Planes(sum(map(len, pairs)), 0, first + second, 8 * len(pairs), launches=len(pairs))
