"""Reads the variables of classic netCDF files (CDF-1, CDF-2 and CDF-5), through the netCDF4 package."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.fork_safety import process_lock
from ....planner.ir.network import Operand
from ...extras import optional
from ...reading import parsing, reading
from ..blocks import Array, whole
from ..dtypes import dtype_name
from ..file_array import identity_at
from ..metadata import Attributes, Metadata, Texts, as_texts
from .containers import path_parts
from .library_array import LibraryArray, require_rank
from .netcdf3_header import require_complete
from .packing import decoder_for
from .variables import Variable, carried, decoded, describe, has_number, texts_in

_lock = process_lock()  # netCDF's C library is not thread-safe, and netCDF4 releases the GIL around it
_FILES_KEPT = 1024  # a command opens each file of a glob several times. Not measured.


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """Yield a `netCDF4.Dataset` that gives the numbers as they are stored."""
    library = optional("netCDF4", "netcdf")
    with reading(path), open(path, "rb") as file:
        _require_complete_once(path, identity_at(path))
        # Through the descriptor, since the library takes only UTF-8 names, and some of those for URLs.
        with _lock, parsing(path, "netCDF file"), library.Dataset(f"/proc/self/fd/{file.fileno()}") as found:
            found.set_auto_maskandscale(False)
            found.set_auto_chartostring(False)
            yield found


@lru_cache(_FILES_KEPT)
def _require_complete_once(path: str, _identity: Hashable) -> None:
    require_complete(path)


def members(path: str) -> list[str]:
    with _opened(path) as file:
        return list(file.variables)


def _attributes(item: Any) -> Attributes:
    """Return a file's or a variable's attributes. Text becomes bytes, which netCDF-4 stores as it is here."""
    # Latin-1 maps each byte to one character, so the bytes come back whatever their encoding is.
    found = {key: item.getncattr(key, encoding="latin-1") for key in item.ncattrs()}
    return {key: np.bytes_(x.encode("latin-1")) if isinstance(x, str) else x for key, x in found.items()}


def _variable(path: str, member: str, name: str = "") -> Variable | None:
    path, status = os.path.abspath(path), os.stat(path)
    key, name = "/".join(path_parts(member)), name or f"{path}:{member}"
    with _opened(path) as file:
        if key not in file.variables:
            return None
        found = file.variables[key]
        unlimited = frozenset(x.name for x in found.get_dims() if x.isunlimited())
        if found.dtype.kind == "S":
            texts = Texts(found.shape[:-1], lambda: as_texts(_fetch(path, key, ()), has_length_axis=True))
            return Variable(texts, found.dimensions[:-1], _attributes(found), unlimited)
        operand = Operand(require_rank(found.shape, name), dtype_name(found.dtype, name), name)
        stored = LibraryArray(path, key, operand, partial(_fetch, path, key), status, whole(operand.shape))
        return Variable(stored, found.dimensions, _attributes(found), unlimited)


def _fetch(path: str, key: str, slices: tuple[slice, ...]) -> Array:
    with _opened(path) as file:
        return np.asarray(file.variables[key][slices or ...])


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open a variable as a source, or return None if there is no such variable. Messages call it `name`."""
    variable = _variable(path, member, name)
    if variable is None:
        return None
    has_gap = partial(_has_number, path, identity_at(path), member)
    stored = variable.numbers(name)
    return decoded(
        stored,
        decoder_for(np.dtype(stored.operand.dtype), variable.attributes, name, has_gap, is_netcdf=True),
    )


@lru_cache(_FILES_KEPT)
def _has_number(path: str, _identity: Hashable, member: str, number: int) -> bool:
    return has_number(_existing(path, member).numbers(member), number)


def _existing(path: str, member: str) -> Variable:
    if variable := _variable(path, member):
        return variable
    raise EinsumError(f"{path} changed while it was being read; run again")


def metadata_of(path: str, member: str, _shape: tuple[int, ...]) -> Metadata:
    return describe(_existing(path, member), partial(_variable, path))


def texts_of(path: str, member: str) -> Texts | None:
    return texts_in(partial(_variable, path), member)


def file_attributes(path: str) -> Attributes:
    with _opened(path) as file:
        return carried(_attributes(file))
