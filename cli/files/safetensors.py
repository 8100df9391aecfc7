"""Tensors of .safetensors files, through the format's library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from math import prod
from typing import Any

import numpy as np

from ...planner.errors import EinsumError
from ...planner.network import Operand
from ...runtime.arrays import Array, whole
from ...runtime.dtypes import numpy_dtype
from ...runtime.file_array import FileArray
from ..errors import optional
from .library_array import LibraryArray

_SPAN = 1 << 20  # elements
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


@contextmanager
def _opened(path: str, framework: str = "numpy") -> Iterator[Any]:
    library = optional("safetensors", "safetensors")
    numpy_dtype("bfloat16")  # the library asks NumPy for it by name
    try:
        with library.safe_open(path, framework) as file:
            yield file
    except library.SafetensorError as error:
        raise EinsumError(f"{path} is truncated, damaged or not a safetensors file ({error})") from None


def members(path: str) -> list[str]:
    with _opened(path) as file:
        return list(file.keys())


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    if member not in members(path):
        return None
    with _opened(path) as file:
        tensor = file.get_slice(member)
        shape, dtype = tuple(tensor.get_shape()), tensor.get_dtype()
    if dtype not in _DTYPES:
        raise EinsumError(f"{name} has unsupported dtype {dtype}; convert it to float16 or wider")
    operand = Operand(shape, _DTYPES[dtype], name)
    return LibraryArray(os.path.abspath(path), member, operand, _fetch, os.stat(path), whole(shape))


def _fetch(path: str, member: str, slices: tuple[slice, ...]) -> Array:
    with _opened(path) as file:
        if not slices:
            return np.asarray(file.get_tensor(member))
        return _stepped(file.get_slice(member), slices, 0)


def _stepped(tensor: Any, slices: tuple[slice, ...], axis: int) -> Array:
    """The library reads whole spans, so a large one with gaps is taken an index at a time."""
    if (
        axis == len(slices)
        or prod(x.stop - x.start for x in slices) <= _SPAN
        or max(x.step for x in slices) == 1
    ):
        spanned: Array = tensor[tuple(slice(x.start, x.stop) for x in slices)]
        return spanned[tuple(slice(None, None, x.step) for x in slices)].copy()
    indices = range(slices[axis].start, slices[axis].stop, slices[axis].step)
    parts = [
        _stepped(tensor, (*slices[:axis], slice(i, i + 1, 1), *slices[axis + 1 :]), axis + 1) for i in indices
    ]
    return np.concatenate(parts, axis)


def check_target(path: str, member: str, dtype: str) -> None:
    optional("safetensors", "safetensors")
    if dtype not in _DTYPES.values():
        raise EinsumError(f"safetensors cannot hold {dtype}; use --dtype complex64, or a .npy or .h5 output")
    if member == "__metadata__":
        raise EinsumError("safetensors keeps the name __metadata__ for itself; choose another")
    if os.path.exists(path):
        members(path)


def write(old: str | None, new: str, member: str, array: FileArray) -> None:
    framework, tensors, metadata, result = "numpy", {}, None, array.mapped()
    if old:
        with _opened(old) as file:
            names = file.keys()
            if any(file.get_slice(name).get_dtype() not in _DTYPES for name in names):
                framework = "torch"  # NumPy has no 8-bit floats to carry over
        with _opened(old, framework) as file:
            tensors, metadata = {name: file.get_tensor(name) for name in names}, file.metadata()
    if framework == "torch":
        from ...runtime.torch_arrays import from_numpy

        tensors[member] = from_numpy(np.array(result))
    else:
        tensors[member] = result
    try:
        import_module(f"safetensors.{framework}").save_file(tensors, new, metadata)
    except optional("safetensors", "safetensors").SafetensorError as error:
        raise OSError(str(error)) from error
