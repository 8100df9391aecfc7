"""Datasets of HDF5 files, through h5py."""

import os
import resource
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.language.network import Operand
from ...extras import optional
from ..blocks import Array, blocks, index_of, whole
from ..dtypes import dtype_name, numpy_dtype
from ..file_array import FileArray
from . import matlab, netcdf
from .hdf5_links import Walk, opened, parts_of, shown_name, stored_name
from .hdf5_storage import Storage, require_filters
from .hdf5_values import Decode, decoder_of
from .library_array import LibraryArray


def members(path: str) -> list[str]:
    """The file's datasets. A file with none may be an index, so then its links to datasets."""
    with opened(path) as file:
        objects: list[bytes] = []
        optional("h5py", "hdf5").h5o.visit(file.id, objects.append)
        found = [x for x in objects if _is_array(file[x])]
        if matlab.is_matlab_file(file):
            found = [x for x in found if matlab.is_listed(x, file[x])]
        elif not found:
            links: list[bytes] = []
            file.id.links.visit(links.append)
            found = [x for x in links if _leads_to_array(file, x)]
    return [f"/{shown_name(x)}" for x in found]


def _is_array(item: Any) -> bool:
    return getattr(item, "shape", None) is not None and not netcdf.is_bare_dimension(item)


def _leads_to_array(file: Any, link: bytes) -> bool:
    with suppress(EinsumError), Walk("") as walk:
        return _is_array(walk.find(file, link))
    return True  # it is broken, and opening it will say how


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    status = os.stat(path)
    with opened(path) as file, Walk(name) as walk:
        location = stored_name(member)
        dataset = walk.find(file, location)
        if dataset is not None and netcdf.is_bare_dimension(dataset):
            location = netcdf.shadowed_variable(location)
            dataset = walk.find(file, location)
        if dataset is not None:
            matlab.require_numbers(dataset, name)
        if not _is_array(dataset):
            return None
        storage = Storage(dataset, name)
        require_filters(storage.filters, name)
        linked = walk.files | storage.files
        decode, reverse = decoder_of(dataset, name), matlab.is_variable(dataset)
        operand = _operand(dataset, decode, reverse, name)
    starts = storage.chunk_starts if all(operand.shape) else None
    return LibraryArray(
        os.path.abspath(path),
        member,
        operand,
        _Reader(name, location, decode, reverse, frozenset(linked)),
        status,
        whole(operand.shape),
        linked=tuple(linked.items()),
        chunk_starts=starts[::-1] if starts and reverse else starts,
    )


def _operand(dataset: Any, decode: Decode, reverse: bool, name: str) -> Operand:
    if empty := matlab.empty_array(dataset):
        return Operand(*empty, name)
    # An array of a dtype that is itself an array has more axes, and no longer shows that dtype.
    decoded = dataset.dtype if dataset.dtype.shape else decode(np.empty(0, dataset.dtype)).dtype
    dtype = dtype_name(decoded, name)
    if reverse:
        return Operand(dataset.shape[::-1], dtype, name, order=tuple(reversed(range(dataset.ndim))))
    return Operand(dataset.shape, dtype, name)


@dataclass(frozen=True, eq=False)
class _Reader:
    """Fetches blocks of one dataset, in this process or on a cluster's worker."""

    name: str
    location: bytes
    decode: Decode
    reverse: bool  # whether the operand's axes are the dataset's, backwards
    linked: frozenset[str]

    def __call__(self, path: str, _member: str, slices: tuple[slice, ...]) -> Array:
        _prepare_process(self, path)
        with opened(path) as file:
            dataset = file[self.location]
            stored = dataset[slices[::-1] if self.reverse else slices]
            if self.linked:
                _require_spare_descriptor(self.name)
        values = self.decode(np.asarray(stored))
        return values.T if self.reverse else values


@lru_cache(64)
def _prepare_process(reader: _Reader, path: str) -> None:
    """A worker has its own filters, and its own folder and environment in which HDF5 looks for files."""
    with opened(path) as file, Walk(reader.name) as walk:
        storage = Storage(walk.find(file, reader.location), reader.name)
    require_filters(storage.filters, reader.name)
    if storage.files:  # HDF5 holds open every source that a block meets
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if strays := (walk.files | storage.files).keys() - reader.linked:
        raise EinsumError(f"{reader.name} now leads to another file, {min(strays)}; link it by its full path")


def _require_spare_descriptor(name: str) -> None:
    """Once it can open no more files, HDF5 takes the other sources for missing, and gives fill values."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        raise EinsumError(
            f"{name} needs more files open at once than is allowed; raise `ulimit -Hn`"
        ) from None


def check_target(path: str, member: str, dtype: str) -> None:
    h5py = optional("h5py", "hdf5")
    location = stored_name(member)
    if location.rpartition(b"/")[2] in (b"", b"."):
        raise EinsumError(f"{member} in {path} is a group; name the array to write, as in {path}:result")
    if not os.path.exists(path):
        return
    with opened(path) as file, Walk(f"{member} in {path}") as walk:
        if matlab.is_matlab_file(file):
            raise EinsumError(
                f"{path} is a MATLAB file, which is only read; write to another, such as out.h5"
            )
        item, parts = file, parts_of(location)
        for depth, part in enumerate(parts, 1):
            if not item.id.links.exists(part):
                return
            item = walk.find(item, part)
            if walk.files:
                raise EinsumError(f"{member} in {path} is a link to another file; name that file instead")
            if depth < len(parts) and not isinstance(item, h5py.Group):
                raise EinsumError(
                    f"{member} in {path} lies under a dataset or a broken link; choose another name"
                )
        if isinstance(item, h5py.Group | h5py.Datatype):
            raise EinsumError(f"{member} in {path} is a group or a named type; choose another name")


def write(old: str | None, new: str, member: str, array: FileArray) -> None:
    """On a copy, since HDF5 cannot change a file atomically."""
    if old:
        shutil.copyfile(old, new)
    operand = array.operand
    dtype = "V2" if operand.dtype == "bfloat16" else numpy_dtype(operand.dtype)
    *parents, last = parts_of(stored_name(member))
    with optional("h5py", "hdf5").File(new, "a") as group:
        for part in parents:
            group = group[part] if group.id.links.exists(part) else group.create_group(_for_h5py(part))
        if group.id.links.exists(last):
            del group[last]
        dataset = group.create_dataset(_for_h5py(last), operand.shape, dtype)
        for box, block in blocks(array):
            dataset[index_of(box)] = block.view(dtype)


def _for_h5py(part: bytes) -> str | bytes:
    """h5py marks a new name as UTF-8 only if it is given a string."""
    try:
        return part.decode()
    except UnicodeDecodeError:
        return part
