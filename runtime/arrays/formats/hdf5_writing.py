"""Checks HDF5 outputs before a job runs, and writes datasets and blocks of them.

A full or failing disk must give an ordinary OSError, but HDF5 does not recover from a failed write. It
crashes as it closes a dataset whose cached chunks it cannot flush, and h5py only prints what fails as an
object is freed. So files are written through `_UnfailingFile`, which hides the failure from HDF5.
"""

import os
import shutil
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from typing import Any

import numpy as np

from ....planner.dtypes import HALF_TYPES
from ....planner.errors import EinsumError
from ...extras import optional
from ...folders import DEFAULT_MODE
from ..blocks import Array, blocks, index_of
from ..dataset_array import filters_of
from ..dtypes import numpy_dtype
from ..file_array import FileArray
from ..metadata import Metadata, require_one_dimension_each
from . import hdf5_scales, matlab
from .containers import NETCDF_SUFFIXES
from .hdf5_links import (
    LinkWalker,
    address_of,
    is_hard_link,
    is_only_name,
    opened,
    parts_of,
    shown_name,
    stored_name,
)
from .hdf5_storage import require_filters
from .hdf5_variables import VariableWriter


class _UnfailingFile(FileIO):
    """A file object for h5py that keeps its first error, and drops every write after it."""

    error: OSError | None = None

    def __repr__(self) -> str:
        """Return a path to the file in ASCII, since h5py takes this for its `filename`."""
        return f"/proc/self/fd/{self.name}"

    def write(self, data: Any) -> int:
        left = whole = memoryview(data).cast("B")
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def readinto(self, buffer: Any) -> int:
        """Fill the buffer, with zeros past the file's end, as HDF5's own driver does."""
        left = whole = memoryview(buffer).cast("B")
        while left and (count := super().readinto(left)):
            left = left[count:]
        left[:] = bytes(len(left))
        return len(whole)


@contextmanager
def _opened_to_write(path: str, is_netcdf: bool = False) -> Iterator[Any]:
    """Yield an `h5py.File`, which is created if it is missing. After an error, the file is of no use."""
    mode = "r+" if os.path.exists(path) else "w"
    with _UnfailingFile(os.open(path, os.O_RDWR | os.O_CREAT, DEFAULT_MODE), "r+") as stream:
        try:
            # netCDF changes no file whose root group forgets the order of its members.
            ordered = {"track_order": True} if is_netcdf and mode == "w" else {}
            with optional("h5py", "hdf5").File(stream, mode, **ordered) as file:
                yield file
        except Exception:
            if not stream.error:  # otherwise it came from reading back a write that was dropped
                raise
        if stream.error:
            raise stream.error


def _plain_offset(dataset: Any) -> int | None:
    """Return where a dataset starts in its file, if it lies there as NumPy would lay it out."""
    is_numpys_type = dataset.id.get_type() == optional("h5py", "hdf5").h5t.py_create(dataset.dtype)
    is_allocated = dataset.id.get_storage_size() == dataset.nbytes
    return dataset.id.get_offset() if is_numpys_type and is_allocated and dataset.shape else None


def check_target(path: str, member: str, dtype: str) -> None:
    """Raise an error if a member cannot be written under this name without damaging the file."""
    h5py = optional("h5py", "hdf5")
    location = stored_name(member)
    if location.rpartition(b"/")[2] in (b"", b"."):
        raise EinsumError(f"{member} in {path} is a group; name the array to write, as in {path}:result")
    if not os.path.exists(path):
        return
    with opened(path) as file, LinkWalker(f"{member} in {path}") as walk:
        if matlab.is_matlab_file(file):
            raise EinsumError(
                f"{path} is a MATLAB file, which is only read; write to another, such as out.h5"
            )
        item, parts = file, parts_of(location)
        for depth, part in enumerate(parts, 1):
            if not item.id.links.exists(part):
                return
            parent, item = item, walk.find(item, part)
            if walk.files:
                raise EinsumError(f"{member} in {path} is a link to another file; name that file instead")
            if depth < len(parts) and not isinstance(item, h5py.Group):
                raise EinsumError(
                    f"{member} in {path} lies under a dataset or a broken link; choose another name"
                )
        if isinstance(item, h5py.Group | h5py.Datatype):
            raise EinsumError(f"{member} in {path} is a group or a named type; choose another name")
        if is_hard_link(parent, parts[-1]) and hdf5_scales.is_in_use(item):
            raise EinsumError(
                f"{member} in {path} is a dimension scale, which other datasets refer to; choose another name"
            )


def check_metadata(path: str, member: str, dtype: str, metadata: Metadata) -> None:
    """Raise an error if the file is netCDF and the result cannot be one of its variables."""
    if not _is_netcdf(path, [member]):
        return
    if dtype in HALF_TYPES:
        raise EinsumError(f"{path} is a netCDF file, which cannot hold {dtype}; give --out-dtype float32")
    if dtype not in hdf5_scales.CLASSIC_DTYPES and os.path.exists(path):
        with opened(path) as file:
            if hdf5_scales.CLASSIC_MODEL in file.attrs:
                raise EinsumError(
                    f"{path} has netCDF's classic model, which cannot hold {dtype}; "
                    "give --out-dtype int32 or float64, or write to another file"
                )
    require_one_dimension_each(metadata, f"{path}:{member}", "netCDF")


def _is_netcdf(path: str, members: Iterable[str]) -> bool:
    """Return whether the file is netCDF, as seen from the groups that these members go in."""
    if not os.path.exists(path):
        return path.lower().endswith(NETCDF_SUFFIXES)
    with opened(path) as file, LinkWalker(path) as walk:
        parents = {b"/" + b"/".join(parts_of(stored_name(x))[:-1]) for x in members}
        return any(hdf5_scales.is_netcdf_group(walk.find(file, x) or file) for x in parents)


def has_member(path: str, member: str) -> bool:
    """Return whether writing a member would replace something."""
    *groups, last = parts_of(stored_name(member))
    with opened(path) as file, LinkWalker(f"{member} in {path}") as walk:
        group = file
        for name in groups:
            group = walk.find(group, name)
            if not hasattr(group, "keys"):
                return False
        return group.get(last, getlink=True) is not None


def route_to(path: str, member: str) -> list[Hashable]:
    """Return where a member would be written: the last existing group on its path, and the names after it.

    The answer is the same whichever links lead to that group.
    """
    parts = parts_of(stored_name(member))
    with opened(path) as file, LinkWalker(f"{member} in {path}") as walk:
        group = file
        while len(parts) > 1 and hasattr(inner := walk.find(group, parts[0]), "keys"):
            group, parts = inner, parts[1:]
        return [(group.file.filename, address_of(group)), *parts]


def write(path: str, new: str, arrays: Mapping[str, FileArray]) -> None:
    """Write `new` with these members, as a copy of any file at `path`: HDF5 cannot change one atomically."""
    old, is_netcdf = os.path.exists(path), _is_netcdf(path, arrays)
    if old:
        shutil.copyfile(path, new)
    with _opened_to_write(new, is_netcdf) as file:
        if is_netcdf and not old:
            h5py = optional("h5py", "hdf5")
            properties = f"version=2,hdf5={h5py.version.hdf5_version},h5py={h5py.__version__}"
            file.attrs[hdf5_scales.PROPERTIES] = np.bytes_(properties)
        variables = VariableWriter(file, arrays, is_netcdf, path if old else None)
        # Arrays of one axis come first, since they may be the coordinates of the others.
        for member, array in sorted(arrays.items(), key=lambda item: len(item[1].operand.shape) != 1):
            if not old:
                file.attrs.update(array.metadata.file_attributes or {})
            _write_member(file, member, array, variables)


def _write_member(group: Any, member: str, array: FileArray, variables: VariableWriter) -> None:
    operand = array.operand
    dtype = "V2" if operand.dtype == "bfloat16" else numpy_dtype(operand.dtype)
    *parents, last = parts_of(stored_name(member))
    for part in parents:
        if not group.id.links.exists(part):  # netCDF changes no file with a group that forgets its order
            group.create_group(_for_h5py(part), track_order=variables.is_netcdf)
        group = group[part]
    exists = group.id.links.exists(last)
    old = group[last] if exists and is_hard_link(group, last) else None
    layout = variables.layout(group, shown_name(last), old, operand.shape, dtype, array.metadata)
    if exists:
        if is_only_name(group, last):
            hdf5_scales.detach(old)
        del group[last], old  # the last handle too, so that its space is free for the new one
    dataset = group.create_dataset(
        _for_h5py(last), operand.shape, variables.stored_type(dtype), **layout.options
    )
    for box, block in blocks(array):
        dataset[index_of(box)] = block.view(dtype)
    variables.finish(dataset, layout)


def write_block(path: str, member: str, pieces: Iterable[tuple[tuple[slice, ...], Array]]) -> None:
    """Write pieces into a dataset of a file that `write` has made. The dataset must pass `is_in_file`."""
    with _opened_to_write(path) as file:
        dataset = file[stored_name(member)]
        require_filters(filters_of(dataset), member)
        offset = _plain_offset(dataset)
        for place, values in pieces:
            # For a column, HDF5 would call the file object once for each element, so use a memory map.
            # Each piece has its own map, which releases the pages that it has touched.
            target = np.memmap(path, dataset.dtype, "r+", offset, dataset.shape) if offset else dataset
            target[place] = values.view(dataset.dtype) if dataset.dtype.kind == "V" else values


def _for_h5py(part: bytes) -> str | bytes:
    """Return a name as a string if it is UTF-8, since only then does h5py mark it as UTF-8."""
    try:
        return part.decode()
    except UnicodeDecodeError:
        return part
