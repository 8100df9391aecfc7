"""Tensors as strides by mode, and the orders in which modes are flattened into one index."""

from collections.abc import Iterable, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from ..planner.dtypes import is_complex, itemsize, real
from ..planner.steps.contraction import ALIGNMENT, Strided

# A contraction's own modes count from 0. These are the ones that the lowering adds.
PAIR = -1  # the two halves of a complex number
PAIR_OUT = -2  # the same in a product's result, where PAIR is summed
SPLIT = -3  # the partial results of a split sum

NO_STRIDE = 1 << 63  # to sort by, in place of a stride of 0: slower than any real one


class Tensor(NamedTuple):
    """Memory as real scalars.

    A 300 x 200 first operand in C order, with mode 2 for its rows and mode 0 for its columns, is
    `Tensor(0, "float32", {0: 1, 2: 200})`. As complex64, its strides are `{0: 2, 2: 400, PAIR: 1}`.
    """

    slot: int  # which buffer, as in `Pointer`
    dtype: str  # never a complex one
    strides: Mapping[int, int]  # in scalars, for the modes that it has
    alignment: int = ALIGNMENT  # of the buffer's address, in bytes
    offset: int = 0  # in scalars, from that address

    def stride(self, mode: int) -> int:
        return self.strides.get(mode, 0)

    def fastest_first(self, modes: Iterable[int]) -> list[int]:
        """Modes that the tensor lacks come last, in the order given."""
        return sorted(modes, key=lambda mode: abs(self.stride(mode)) or NO_STRIDE)


class Digit(NamedTuple):
    """A digit of a flat index: a whole mode, or a factor of one.

    Mode 0 of extent 96 is `Digit(0, 96)`, or else `Digit(0, 8)` and `Digit(0, 12, step=8)`, between which
    other modes' digits can then stand.
    """

    mode: int
    extent: int  # how many values the digit takes
    step: int = 1  # indices of the mode from one value to the next


Order = Sequence[Digit]  # the digits of one flat index, fastest first


class Run(NamedTuple):
    """Neighbouring digits that one tensor can treat as a single one."""

    extent: int
    stride: int  # in scalars


def scalars(strided: Strided, slot: int, pair: int = PAIR) -> Tensor:
    """A step's tensor as a `Tensor`. A complex one gains the mode `pair`."""
    strides = {mode: stride for mode, stride in enumerate(strided.strides) if stride}
    if is_complex(strided.dtype):
        strides = {mode: 2 * stride for mode, stride in strides.items()}
        strides[pair] = 1
    return Tensor(slot, real(strided.dtype), strides, strided.alignment)


def size_of(order: Order) -> int:
    return prod([digit.extent for digit in order])


def modes_of(order: Order) -> list[int]:
    return [digit.mode for digit in order]


def halves_first(modes: list[int]) -> list[int]:
    """Move PAIR or PAIR_OUT to the front, since a `View` takes a number's half from an index's lowest bit."""
    return sorted(modes, key=lambda mode: mode >= 0)


def runs(tensor: Tensor, order: Order) -> list[Run]:
    """An index's digits, merged where they follow each other in this tensor. There is at least one.

    Digits of extents 6 and 50 are `[Run(300, 1)]` if their strides are 1 and 6, and two runs if those are
    1 and 600. Each run but the last costs the kernel a division.
    """
    merged: list[Run] = []
    for mode, extent, step in order:
        stride = tensor.stride(mode) * step
        last = merged[-1] if merged else None
        if last and stride == last.extent * last.stride:
            merged[-1] = Run(last.extent * extent, last.stride)
        elif extent != 1:
            merged.append(Run(extent, stride))
    return merged or [Run(1, 0)]


def contiguous_scalars(pieces: Iterable[Run]) -> int:
    """The length of the unbroken stretch of memory with which these runs, in any order, start."""
    length = 1
    for extent, stride in sorted(pieces, key=lambda run: (run.stride, run.extent)):
        if stride == length:
            length *= extent
    return length


def vector_width(tensor: Tensor, axes: Sequence[list[Run]]) -> tuple[int | None, int]:
    """The index along which a tensor is contiguous, if any, and how many scalars one load can take."""
    for fast, (first, *later) in enumerate(axes):
        if first.stride == 1:
            # Every vector must start aligned, so the width divides all that moves its start.
            others = [run for i, axis in enumerate(axes) if i != fast for run in axis]
            strides = [run.stride for run in later + others]
            aligned = tensor.alignment // itemsize(tensor.dtype)
            return fast, gcd(first.extent, tensor.offset, aligned, *strides)
    return None, 1
