"""Datasets of HDF5 files, through h5py."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...planner.errors import EinsumError
from ...planner.network import Operand
from ...runtime.arrays import Array, blocks, index_of, whole
from ...runtime.dtypes import dtype_name, numpy_dtype
from ...runtime.file_array import FileArray
from ..errors import optional
from .library_array import LibraryArray


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    h5py = optional("h5py", "hdf5")
    try:
        with h5py.File(path, "r") as file:
            yield file
    except OSError as error:
        raise EinsumError(f"{path} is truncated, damaged, in use or not an HDF5 file ({error})") from None


def members(path: str) -> list[str]:
    found: list[str] = []
    with _opened(path) as file:
        file.visititems(lambda name, item: found.append(item.name) if hasattr(item, "shape") else None)
    return found


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    with _opened(path) as file:
        dataset = file.get(member)
        if getattr(dataset, "shape", None) is None:
            return None
        operand = Operand(dataset.shape, dtype_name(dataset.dtype, name), name)
    return LibraryArray(os.path.abspath(path), member, operand, _fetch, os.stat(path), whole(operand.shape))


def _fetch(path: str, member: str, slices: tuple[slice, ...]) -> Array:
    with _opened(path) as file:
        block: Array = file[member][slices]
    return block


def check_target(path: str, member: str, dtype: str) -> None:
    h5py = optional("h5py", "hdf5")
    if os.path.exists(path):
        with _opened(path) as file:
            parts = [part for part in member.split("/") if part]
            for depth in range(1, len(parts) + 1):
                if isinstance(file.get("/".join(parts[:depth]), getlink=True), h5py.ExternalLink):
                    raise EinsumError(f"{member} in {path} is a link to another file; name that file instead")
            parents = [file.get("/".join(parts[:i]) or "/") for i in range(len(parts))]
            if hasattr(file.get(member), "keys") or any(hasattr(x, "dtype") for x in parents):
                raise EinsumError(
                    f"{member} in {path} is a group, or lies under a dataset; choose another name"
                )


def write(old: str | None, new: str, member: str, array: FileArray) -> None:
    """On a copy, since HDF5 cannot change a file atomically."""
    if old:
        shutil.copyfile(old, new)
    operand = array.operand
    dtype = "V2" if operand.dtype == "bfloat16" else numpy_dtype(operand.dtype)
    with optional("h5py", "hdf5").File(new, "a") as file:
        if member in file:
            del file[member]
        dataset = file.create_dataset(member, operand.shape, dtype)
        for box, block in blocks(array):
            dataset[index_of(box)] = block.view(dtype)
