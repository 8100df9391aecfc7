"""Pass ranks and dtypes to the generic kernels at run time. `jit/ranked.py` decodes them."""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ...planner.dtypes import DTYPES, accumulator, is_complex, is_integral, itemsize
from ...planner.rounding import ceil_div
from ..choice import Excluded
from ..launch import Pointer, RuntimeInt, Type
from ..modes import Order, ScalarTensor, size_of
from ..views import scalar_type

# The most modes in a step. CUDA allows 4 KiB of parameters, and a sum takes 128 bytes for each mode that it
# has room for.
MOST_MODES = 28
FEW_MODES = 6  # this many fill a side of 64, even if each has the least extent
TOO_MANY_MODES = Excluded("generic kernels", f"take at most {MOST_MODES} modes that cannot be merged")

_REALS = [name for name in DTYPES if not is_complex(name)]


def narrow(value: int, multiple: int = 1) -> RuntimeInt:
    return RuntimeInt(value, "i32", multiple)


def wide(value: int, multiple: int = 1) -> RuntimeInt:
    return RuntimeInt(value, "i64", multiple)


_ZERO = wide(0)


class Ranked(NamedTuple):
    """A flat index of several tensors, with room for a fixed number of modes.

    An index `i` over extents 6 and 50 with strides 1 and 600 has the offset `i % 6 + i // 6 * 600`, which is
    `i + i // 6 * 594`. So a mode needs one division of the whole index, and a jump for each tensor.
    """

    strides: tuple[RuntimeInt, ...]  # of the fastest mode, in each tensor
    modes: tuple[tuple[RuntimeInt, ...], ...]  # the others: a magic number, a shift, and each tensor's jump
    used: RuntimeInt  # how many of those count
    size: RuntimeInt  # the first index past the end
    end: bool = True  # unused: the tuple must end with a constant, as `launch.py` explains


def merged(order: Order, tensors: Sequence[ScalarTensor]) -> list[tuple[int, list[int]]]:
    """Return each mode's extent and strides, merging modes that follow each other in every tensor."""
    modes: list[tuple[int, list[int]]] = []
    for mode, extent, step in order:
        strides = [step * x.stride(mode) for x in tensors]
        if modes and strides == [modes[-1][0] * stride for stride in modes[-1][1]]:
            modes[-1] = modes[-1][0] * extent, modes[-1][1]
        elif extent > 1:
            modes.append((extent, strides))
    return modes or [(1, [0] * len(tensors))]


def ranked(order: Order, tensors: Sequence[ScalarTensor], room: int) -> Ranked:
    modes = merged(order, tensors)
    assert len(modes) <= room
    later, below = [], 1
    for (extent, lower_strides), (_, strides) in pairwise(modes):
        below *= extent
        # Granlund and Montgomery's division by multiplication, exact for every index below 2**62.
        shift = (below - 1).bit_length()
        magic = ceil_div(1 << (62 + shift), below)
        jumps = [wide(stride - extent * lower) for stride, lower in zip(strides, lower_strides)]
        later.append((wide(magic), wide(shift), *jumps))
    unused = [(_ZERO,) * (2 + len(tensors))] * (room - len(modes))
    return Ranked(tuple(map(wide, modes[0][1])), (*later, *unused), narrow(len(later)), wide(size_of(order)))


def working_dtype(dtype: str) -> str:
    """Return the dtype in which a kernel holds such real numbers. Integers wrap alike in a wider one."""
    return "int64" if is_integral(dtype) else accumulator(dtype)


class KernelTypes(NamedTuple):
    """The dtypes that a generic kernel can read and write. Each list starts with the working type.

    A tensor's `kind` has the bit of its type's place. Tests of a number would be compiled to a jump table,
    which the tests' simulator cannot run.
    """

    read: tuple[Type, ...]
    written: tuple[Type, ...]


@cache
def _dtypes(working: str) -> tuple[list[str], list[str]]:
    """Return the dtypes that a kernel can read, and those that it can write.

    No job casts a float to an integer, but a half type is copied as the int16 with its bits.
    """
    read = [working, *(x for x in _REALS if x != working and (is_integral(x) or not is_integral(working)))]
    written = read if is_integral(working) else [x for x in read if not is_integral(x) or x == "int16"]
    return read, written


@cache
def numbers(working: str) -> KernelTypes:
    return KernelTypes(*(tuple(map(scalar_type, names)) for names in _dtypes(working)))


class Untyped(NamedTuple):
    """A tensor of any dtype."""

    pointer: Pointer
    kind: RuntimeInt  # as in `KernelTypes`


def untyped(tensor: ScalarTensor, working: str, written: bool = False) -> Untyped:
    address = Pointer(tensor.slot, tensor.offset * itemsize(tensor.dtype), "*i8", 1)
    return Untyped(address, narrow(1 << _dtypes(working)[written].index(tensor.dtype)))


class Guard(NamedTuple):
    """Flags in memory that a block reads first. It ends at once unless its flag is set."""

    flags: Pointer
    is_used: RuntimeInt


def guard(flags: ScalarTensor | None) -> Guard:
    """Return the argument by which flags decide which blocks run. Without flags, every block runs."""
    slot, offset = (flags.slot, flags.offset * itemsize(flags.dtype)) if flags else (0, 0)
    return Guard(Pointer(slot, offset, "*i32", 1), narrow(int(flags is not None)))
