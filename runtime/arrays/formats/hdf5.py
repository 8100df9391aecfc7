"""Lists and opens the datasets of HDF5 files, through h5py. `hdf5_writing.py` writes them."""

import os
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ...extras import optional
from ..blocks import Array, index_of, whole
from ..dataset_array import element_type, read_slices, require_numbers
from ..dtypes import NotAnArray, dtype_name, with_gaps
from ..tiles import regular_starts
from . import hdf5_scales, matlab, netcdf
from .hdf5_links import LinkWalker, address_of, is_only_name, opened, parts_of, shown_name, stored_name
from .hdf5_metadata import file_attributes, metadata_of, texts_of
from .hdf5_storage import DatasetStorage, require_filters
from .hdf5_writing import check_metadata, check_target, has_member, route_to, write, write_block
from .library_array import LibraryArray, Stored
from .packing import VariableDecoder


def is_array(item: Any) -> bool:
    """Return whether an HDF5 object is a dataset with a shape, and not a netCDF dimension without values."""
    return getattr(item, "shape", None) is not None and not hdf5_scales.is_bare_dimension(item)


def own_members(path: str) -> list[str]:
    """Return the datasets that are in the file itself, each under one name."""
    with opened(path) as file:
        objects: list[bytes] = []
        optional("h5py", "hdf5").h5o.visit(file.id, objects.append)
        found = [x for x in objects if is_array(file[x])]
        if matlab.is_matlab_file(file):
            found = [x for x in found if matlab.is_listed(x, file[x])]
    return [f"/{shown_name(x)}" for x in found]


def link_names(path: str) -> list[str]:
    """Return every name in the file, with no first slash. Nothing is opened, so this is quick."""
    links: list[bytes] = []
    with opened(path) as file:
        file.id.links.visit(links.append)
    return list(map(shown_name, links))


def members(path: str) -> list[str]:
    """Return the file's datasets, and those that its links lead to."""
    with opened(path) as file:
        if matlab.is_matlab_file(file):
            return own_members(path)
        return [shown_name(x) for x in _arrays_under(file, b"", {_identity(file)})]


def _arrays_under(group: Any, prefix: bytes, seen: set[tuple[int, int]]) -> Iterator[bytes]:
    """Yield the datasets under a group. `seen` has the groups entered so far, since links may form a loop."""
    links: list[bytes] = []
    group.id.links.visit(links.append)
    for link in links:
        name = prefix + b"/" + link
        with LinkWalker("") as walk:
            try:
                item = walk.find(group, link)
            except NotAnArray:
                yield name  # it is broken, and opening it will say how
                continue
            if is_array(item):
                yield name
            elif walk.files and hasattr(item, "keys") and _identity(item) not in seen:
                yield from _arrays_under(item, name, seen | {_identity(item)})


def _identity(group: Any) -> tuple[int, int]:
    """Return a key for a group. HDF5 gives a file one number while it is open, under any name."""
    return optional("h5py", "hdf5").h5o.get_info(group.id).fileno, address_of(group)


Decode = Callable[[Array], Array]

# A complex number's fields, in any case and order. h5py writes r and i; MATLAB and Octave, real and imag.
_REAL_FIELDS = ("r", "re", "real")
_IMAGINARY_FIELDS = ("i", "im", "imag", "imaginary")


def decoder_of(dataset: Any, name: str) -> Decode:
    """Return the function from a dataset's stored numbers to the values that its writer meant."""
    if fields := _complex_fields(element_type(dataset)[0]):
        return partial(_as_complex, *fields)
    if matlab.is_logical(dataset):
        return partial(np.asarray, dtype=bool)
    return netcdf.packing_of(dataset, name) or np.asarray


def _complex_fields(dtype: np.dtype[Any]) -> tuple[str, str] | None:
    fields = dtype.names or ()
    real = [x for x in fields if x.lower() in _REAL_FIELDS]
    imaginary = [x for x in fields if x.lower() in _IMAGINARY_FIELDS]
    is_pair = len(fields) == 2 and real and imaginary and all(dtype[x].kind in "iuf" for x in fields)
    return (real[0], imaginary[0]) if is_pair else None


def _as_complex(real: str, imaginary: str, pairs: Array) -> Array:
    values = np.empty(pairs.shape, np.result_type(pairs.dtype[real], pairs.dtype[imaginary], np.complex64))
    values.real, values.imag = pairs[real], pairs[imaginary]
    return values


__all__ = [
    "check_metadata",
    "check_target",
    "file_attributes",
    "has_member",
    "is_in_file",
    "link_names",
    "members",
    "metadata_of",
    "open_member",
    "own_members",
    "route_to",
    "stands_alone",
    "texts_of",
    "unapplied_packing",
    "write",
    "write_block",
]


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open a dataset as a source, or return None if there is no such array. Messages call it `name`."""
    status = os.stat(path)
    with opened(path) as file, LinkWalker(name) as walk:
        location = stored_name(member)
        dataset = walk.find(file, location)
        is_shadowed = dataset is not None and hdf5_scales.is_bare_dimension(dataset)
        if is_shadowed:
            location = netcdf.shadowed_variable(location)
            dataset = walk.find(file, location)
        if dataset is not None:
            matlab.require_numbers(dataset, name)
        if not is_array(dataset):
            return None
        require_numbers(dataset, name)
        decode = decoder_of(dataset, name)
        reverse = matlab.is_variable(dataset)
        operand = _operand(dataset, decode, reverse, name)
        storage = DatasetStorage(dataset, name)
        require_filters(storage.filters, name)
        linked = walk.files | storage.files
        stored_dtype, inner = element_type(dataset)
        # To the sizes of its netCDF dimensions.
        padded = not reverse and operand.shape != dataset.shape + inner
        starts = storage.chunk_starts if all(operand.shape) else None
        if starts and padded and dataset.chunks:
            starts = regular_starts(operand.shape, dataset.chunks)
        elif starts:
            starts += regular_starts(inner, inner)

        raw = _DatasetReader(os.path.abspath(path), name, location, frozenset(linked))
        same_axes = not (reverse or padded or is_shadowed or inner)
        is_decoded = decode is not np.asarray or not same_axes
        only_gaps = same_axes and isinstance(decode, VariableDecoder) and netcdf.is_plain(dataset)
        unapplied = netcdf.unapplied_packing(dataset)
        return LibraryArray(
            raw.path,
            member,
            operand,
            replace(raw, decode=decode, reverse=reverse, padded_dtype=operand.dtype if padded else None),
            status,
            whole(operand.shape),
            linked=tuple(linked.items()),
            chunk_starts=starts[::-1] if starts and reverse else starts,
            stored=Stored(stored_dtype.name, only_gaps) if is_decoded else None,
            warning=f"{name} is read as stored, since its {unapplied} is not one number" if unapplied else "",
            stored_dtype=stored_dtype.name if is_decoded and stored_dtype.kind != "V" else "",
        )


def _operand(dataset: Any, decode: Decode, reverse: bool, name: str) -> Operand:
    """Return a dataset's shape and dtype as it is read. `reverse` is for MATLAB's order of axes."""
    if empty := matlab.empty_array(dataset):
        return Operand(*empty, name)
    stored, inner = element_type(dataset)
    decoded = decode(np.empty(0, stored)).dtype
    dtype = dtype_name(decoded, name)
    if reverse:
        return Operand(dataset.shape[::-1], dtype, name, order=tuple(reversed(range(dataset.ndim))))
    is_variable = decoded.kind != "V" and not inner and hdf5_scales.is_netcdf(dataset)
    shape = hdf5_scales.netcdf_shape(dataset) if is_variable else dataset.shape
    needs_nan = shape != dataset.shape and decoded.kind not in "fc"
    return Operand(shape + inner, "float64" if needs_nan else dtype, name)


@dataclass(frozen=True, eq=False)
class _DatasetReader:
    """Fetches blocks of one dataset, in this process or on a cluster's worker."""

    path: str  # the file's, absolute
    name: str  # the operand's, for messages
    location: bytes  # the dataset's path within the file
    linked: frozenset[str]  # the other files that it needed when it was opened
    decode: Decode = np.asarray  # from its stored numbers to its values
    reverse: bool = False  # whether the operand's axes are the dataset's, backwards
    padded_dtype: str | None = None  # of an operand that goes on past the dataset's end, as NaN

    def __call__(self, slices: tuple[slice, ...]) -> Array:
        _prepare_process(self)
        with opened(self.path) as file:
            dataset = file[self.location]
            # h5py cuts a slice at the dataset's end.
            stored = read_slices(dataset, slices[::-1] if self.reverse else slices)
            if self.linked:
                _require_spare_descriptor(self.name)
        values = self.decode(stored)
        if self.padded_dtype:
            values = with_gaps(values, False, self.name) if values.dtype.kind in "iu" else values
            return _padded(values, slices, self.padded_dtype)
        return values.T if self.reverse else values


def _padded(values: Array, slices: tuple[slice, ...], dtype: str) -> Array:
    block = np.full([len(range(x.start, x.stop, x.step)) for x in slices], np.nan, dtype)
    block[index_of(whole(values.shape))] = values
    return block


@lru_cache(64)
def _prepare_process(reader: _DatasetReader) -> None:
    """Check the dataset again in this process, and load its filters.

    A cluster's worker has its own filters, and its own working folder and environment, in which HDF5 looks
    for linked files.
    """
    with opened(reader.path) as file, LinkWalker(reader.name) as walk:
        storage = DatasetStorage(walk.find(file, reader.location), reader.name)
    require_filters(storage.filters, reader.name)
    if storage.files:  # HDF5 holds open every source that a block overlaps
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if strays := (walk.files | storage.files).keys() - reader.linked:
        raise EinsumError(f"{reader.name} now leads to another file, {min(strays)}; link it by its full path")


def _require_spare_descriptor(name: str) -> None:
    """Raise an error if no more files can be opened.

    HDF5 then treats a virtual dataset's other sources as missing, and silently returns fill values.
    """
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        raise EinsumError(
            f"{name} needs more files open at once than is allowed; raise `ulimit -Hn`"
        ) from None


def unapplied_packing(path: str, member: str) -> str | None:
    """Return the name of a dataset's attribute that scales it and is not applied, if it has one."""
    with opened(path) as file, LinkWalker(f"{member} in {path}") as walk:
        dataset = walk.find(file, stored_name(member))
        return netcdf.unapplied_packing(dataset) if is_array(dataset) else None


def is_in_file(path: str, member: str) -> bool:
    """Return whether a dataset's own bytes lie in this file."""
    with opened(path) as file, LinkWalker(f"{member} in {path}") as walk:
        dataset = walk.find(file, stored_name(member))
        return is_array(dataset) and not (walk.files or dataset.is_virtual or dataset.external)


def stands_alone(path: str, member: str) -> bool:
    """Return whether a dataset has one name and holds its own bytes, so that no other write can change it."""
    *parents, last = parts_of(stored_name(member)) or [b""]
    if not is_in_file(path, member):
        return False
    with opened(path) as file:
        group = file[b"/" + b"/".join(parents)]
        return is_only_name(group, last)
