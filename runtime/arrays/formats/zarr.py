"""Reads the arrays of Zarr stores of version 2 and 3 in local folders. `zarr_writing.py` writes new stores.

A store is a tree of folders, each of which is a group or an array. The chunks of an array are files under it.
"""

import base64
import hashlib
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ....planner.text import show_bytes
from ...extras import optional
from ...reading import parsing, read_json, reading
from ..blocks import Array, whole
from ..dtypes import NotAnArray, dtype_name
from ..file_array import stamp_of
from ..metadata import Attributes, Metadata, Texts, as_texts
from ..tiles import regular_starts
from .containers import container_at, groups_around, path_parts
from .library_array import LibraryArray, require_rank
from .packing import MISSING, PACKING, decoder_for
from .variables import Find, Variable, carried, decoded, describe, has_number, texts_in
from .zarr_writing import check_metadata, check_target, write

__all__ = [
    "check_metadata",
    "check_target",
    "file_attributes",
    "members",
    "metadata_of",
    "open_member",
    "texts_of",
    "write",
]

_LARGEST_CHUNK = 2 << 30  # bytes. A chunk is decompressed whole in memory, and Blosc takes no larger one
_DIMENSIONS = "_ARRAY_DIMENSIONS"  # the attribute in which xarray names the axes of an array of version 2
_DECODED = (*PACKING, *MISSING, "_Unsigned", "units")  # xarray applies no bounds, such as `valid_range`


def _array_file(folder: str) -> str | None:
    """Return the file that describes the array in a folder, or None if the folder is no array."""
    newer, older = os.path.join(folder, "zarr.json"), os.path.join(folder, ".zarray")
    if not os.path.isfile(newer):
        return older if os.path.isfile(older) else None
    node = read_json(newer)
    return None if isinstance(node, dict) and node.get("node_type") == "group" else newer


@contextmanager
def _opened(folder: str) -> Iterator[Any]:
    """Yield the array or the group in a folder. A local store is named, so that no name can mean a URL."""
    library = optional("zarr", "zarr")
    with parsing(folder, "Zarr store"):
        store = library.storage.LocalStore(Path(folder), read_only=True)
        with warnings.catch_warnings(action="ignore"):  # about codecs that the specification lacks
            node = (library.open_array if _array_file(folder) else library.open_group)(store, mode="r")
        yield node


def members(path: str) -> list[str]:
    """Return each array's path in the store. A store that is itself an array has the one member `/`."""
    with reading(path):
        return [os.path.relpath(x, path) if x != path else "/" for x in _arrays_under(path, set())]


def _arrays_under(folder: str, seen: set[str]) -> Iterator[str]:
    """Yield the folders of arrays. `seen` has the groups entered so far, since links may form a loop."""
    if _array_file(folder):
        yield folder
    elif os.path.realpath(folder) not in seen:
        seen.add(os.path.realpath(folder))
        for inner in sorted(x.path for x in os.scandir(folder) if x.is_dir() and container_at(x.path)):
            yield from _arrays_under(inner, seen)


def _variable(path: str, member: str, name: str = "") -> Variable | None:
    parts, name = path_parts(member), name or f"{path}:{member}"
    folder = os.path.join(os.path.abspath(path), *parts)
    file = None if os.pardir in parts else _array_file(folder)
    if file is None:
        return None
    status = os.stat(file)
    _require_no_pickle(file, name)
    with _opened(folder) as array:
        names = getattr(array.metadata, "dimension_names", None) or array.attrs.get(_DIMENSIONS) or ()
        dimensions = tuple(str(x or "") for x in names) if len(names) == array.ndim else ("",) * array.ndim
        if array.dtype.kind in "STU":
            texts = Texts(array.shape, lambda: as_texts(_fetch(folder, ()), has_length_axis=False))
            return Variable(texts, dimensions, _attributes(array))
        operand = Operand(require_rank(array.shape, name), dtype_name(array.dtype, name), name)
        if (size := prod(array.chunks) * array.dtype.itemsize) > _LARGEST_CHUNK:
            raise EinsumError(
                f"{name} has chunks of {show_bytes(size)}, and the limit is {show_bytes(_LARGEST_CHUNK)}; "
                "save it with smaller chunks"
            )
        stored = LibraryArray(
            file,
            "/".join(parts),
            operand,
            partial(_fetch, folder),
            status,
            whole(operand.shape),
            chunk_starts=regular_starts(operand.shape, array.chunks) if all(operand.shape) else None,
            data_stamp=partial(_stamp_of_files, folder),
        )
        return Variable(stored, dimensions, _attributes(array))


def _require_no_pickle(file: str, name: str) -> None:
    """Refuse numcodecs' codec `pickle`, which version 2 can name for any array, and which runs code."""
    described = read_json(file)
    with parsing(os.path.dirname(file), "Zarr store"):
        codecs = [x["id"] for x in (*(described.get("filters") or ()), described.get("compressor")) if x]
    if "pickle" in codecs:
        raise NotAnArray(f"{name} has pickled chunks, which are never unpickled; save it with another codec")


def _attributes(node: Any) -> Attributes:
    """Return the attributes that are text or numbers, with `_FillValue` as xarray understands it."""
    given = dict(node.attrs)
    if given.pop(_DIMENSIONS, None) is not None and node.metadata.zarr_format == 2:
        # In version 2, xarray keeps it as the fill value. Other writers' fill, 0 by default, is a number.
        if node.fill_value is not None:
            given["_FillValue"] = node.fill_value
    elif isinstance(given.get("_FillValue"), str) and given["_FillValue"].endswith("="):
        # In version 3, it writes that of a float as the 8 bytes of a double, in base64.
        (given["_FillValue"],) = struct.unpack("<d", base64.standard_b64decode(given["_FillValue"]))
    found: dict[str, Any] = {}
    for key, value in given.items():
        items = value if isinstance(value, list) else [value]
        if isinstance(value, str):
            found[key] = np.bytes_(value.encode("utf-8", "backslashreplace"))
        elif all(isinstance(x, int | float | np.number) for x in items) and np.array(value).dtype != object:
            found[key] = np.array(value)[()]
    return found


def _fetch(folder: str, slices: tuple[slice, ...]) -> Array:
    with _opened(folder) as array:
        return np.asarray(array[slices])


def _stamp_of_files(folder: str) -> str:
    """Hash the size and the time of each file of an array, since its folder's own do not show a new chunk."""
    digest = hashlib.sha256()
    for inner, folders, files in os.walk(folder):
        folders.sort()
        for file in (os.path.join(inner, x) for x in sorted(files)):
            digest.update(ascii((file.removeprefix(folder), stamp_of(os.stat(file)))).encode())
    return digest.hexdigest()


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open an array as a source, or return None if there is no such array. Messages call it `name`."""
    variable = _variable(path, member, name)
    if variable is None:
        return None
    stored = variable.numbers(name)
    dtype = np.dtype(stored.operand.dtype)
    encoding = {key: x for key, x in variable.attributes.items() if key in _DECODED}
    if dtype.kind == "f":  # JSON's numbers are doubles, so float32's 1e20 may have been written as 1e20
        with np.errstate(over="ignore"):
            markers = ((key, np.ravel(encoding[key])) for key in MISSING if key in encoding)
            encoding |= {key: x.astype(dtype) for key, x in markers if x.dtype.kind == "f"}
    return decoded(stored, decoder_for(dtype, encoding, name, partial(has_number, stored)))


def _with_neighbours(path: str, member: str) -> tuple[Variable, Find]:
    """Return an array, and a function that finds others in its group or in the groups above that."""
    variable = _variable(path, member)
    if variable is None:
        raise EinsumError(f"{path} changed while it was being read; run again")

    def find(name: str) -> Variable | None:
        nearest_first = ("/".join([*x, name]) for x in groups_around(member))
        return next(filter(None, (_variable(path, x) for x in nearest_first)), None)

    return variable, find


def metadata_of(path: str, member: str, _shape: tuple[int, ...]) -> Metadata:
    return describe(*_with_neighbours(path, member))


def texts_of(path: str, member: str) -> Texts | None:
    return texts_in(partial(_variable, path), member)


def file_attributes(path: str) -> Attributes:
    with _opened(os.path.abspath(path)) as node:
        return carried(_attributes(node))
