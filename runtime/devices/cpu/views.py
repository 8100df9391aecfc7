"""Views of the memory at an address as NumPy arrays, and readers of a contraction's operands."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ....planner.steps.contraction import Contraction, Strided
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype

Viewer = Callable[[int], Array]  # returns the array at an address

# All of memory as one buffer, in which an array starts at an offset. Such a view takes a fifth of the time
# of one through `__array_interface__`. NumPy takes a buffer at address 0 for no buffer.
_FIRST_ADDRESS = 1
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - _FIRST_ADDRESS)).from_address(_FIRST_ADDRESS))


def viewer(
    extents: Sequence[int], tensor: Strided, broadcast: Sequence[int] = (), modes: Sequence[int] | None = None
) -> Viewer:
    """Return the viewer of a tensor with an axis for each of `modes`, by default all, and then each lookup.

    An axis along which the tensor has stride 0 gets size 1, unless its mode is in `broadcast`.
    """
    modes = range(len(extents)) if modes is None else modes
    shape = [extents[mode] if tensor.strides[mode] or mode in broadcast else 1 for mode in modes]
    strides = [tensor.strides[mode] for mode in modes]
    for extent, stride in tensor.lookups:
        shape.append(extent)
        strides.append(stride)
    return strided_viewer(tensor.dtype, shape, strides)


def strided_viewer(dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Viewer:
    """Return the viewer of an array with these strides, in elements."""
    kind, sizes = numpy_dtype(dtype), tuple(shape)
    steps = tuple(map(kind.itemsize.__mul__, strides))
    if 0 in sizes:  # its address may be null
        return lambda _address: np.empty(sizes, kind)
    return partial(_view, sizes, kind, steps)  # which gives the garbage collector less work than a closure


def _view(shape: tuple[int, ...], kind: np.dtype, strides: tuple[int, ...], address: int) -> Array:
    return np.ndarray(shape, kind, _MEMORY, address - _FIRST_ADDRESS, strides)


def raw_viewer(size: int, shape: Sequence[int], strides: Sequence[int]) -> Viewer:
    """Return the viewer of an array of opaque items of `size` bytes. The strides are in bytes too."""
    kind, sizes, steps = np.dtype((np.void, size)), tuple(shape), tuple(strides)
    return lambda address: np.ndarray(sizes, kind, _MEMORY, address - _FIRST_ADDRESS, steps)


ArrayReader = Callable[[Sequence[int]], Array]  # takes the addresses of a contraction's tensors


class NumpyProduct(NamedTuple):
    """A way to multiply and sum a step's operands. Its views are prepared, so a tiny step costs little."""

    compute: ArrayReader
    modes: Sequence[int] | None  # the axes of `compute`'s result, or None if it writes the output itself
    copied: list[Strided]  # the operands of which it makes a temporary copy


def operand_reader(contraction: Contraction, index: int, modes: Sequence[int]) -> ArrayReader:
    """Return the reader of an operand with an axis for each of these modes, conjugated if it is marked so."""
    operand = contraction.operands[index]
    view = viewer(
        contraction.extents, operand, shared_broadcast_modes(contraction) if index == 0 else (), modes
    )
    if operand.conjugate:
        return lambda addresses: np.conj(view(addresses[index]))
    return lambda addresses: view(addresses[index])


def shared_broadcast_modes(contraction: Contraction) -> list[int]:
    """Return the modes with stride 0 in both of the first two operands.

    NumPy would see no axis for them, so operand 0 is broadcast along them.
    """
    pair = contraction.operands[:2]
    return [mode for mode in range(len(contraction.extents)) if not any(x.strides[mode] for x in pair)]
