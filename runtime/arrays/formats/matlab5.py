"""Reads the variables of MATLAB files of versions 5 to 7, through SciPy. `matlab.py` has version 7.3.

SciPy reads a variable only whole. So each is treated as one compressed chunk, which the tile cache fetches
once and keeps in a temporary file.
"""

import os
import warnings
from collections.abc import Hashable, Iterator
from functools import lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ...extras import optional
from ...reading import parsing, reading
from ..blocks import Array, memory_order, whole
from ..dtypes import dtype_name
from ..file_array import identity_at
from ..tiles import regular_starts
from .containers import path_parts
from .library_array import LibraryArray
from .matlab import DTYPES, not_numbers

_LARGEST_VARIABLE = 2 << 30  # bytes. MATLAB itself saves a larger one only with -v7.3
_KEPT = 1024  # descriptions of files and of variables; a command asks for each several times. Not measured.


@lru_cache(_KEPT)
def _directory(path: str, _identity: Hashable) -> dict[str, tuple[tuple[int, ...], str]]:
    """Return each variable's shape and MATLAB class, from its header alone."""
    library = optional("scipy.io", "matlab")
    with reading(path), open(path, "rb") as file, parsing(path, "MATLAB file"):
        return {name: (shape, kind) for name, shape, kind in library.whosmat(file) if name[:2] != "__"}


def _load(path: str, variable: str) -> dict[str, Any]:
    """Return a variable by its name, or a struct's fields as `name/field`, in the dtypes of their classes."""
    library = optional("scipy.io", "matlab")

    def load(as_class: bool) -> dict[str, Any]:
        with reading(path), open(path, "rb") as file, parsing(path, "MATLAB file"):
            found = library.loadmat(file, variable_names=[variable], mat_dtype=as_class)[variable]
            if isinstance(found, str):  # which is how SciPy reports a variable that it could not read
                raise ValueError(found)
            return dict(_fields(variable, found))

    # MATLAB stores doubles that are whole numbers in a narrower type. SciPy casts them back if it is asked
    # to, but then drops every imaginary part, with a warning. Those come from a second read.
    with warnings.catch_warnings(record=True, action="always") as caught:
        values = load(as_class=True)
        if any(x.category is np.exceptions.ComplexWarning for x in caught):
            for name, stored in load(as_class=False).items():
                if isinstance(stored, np.ndarray) and stored.dtype.kind == "c":
                    values[name] = stored.astype(np.result_type(values[name], np.complex64), copy=False)
    return values


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_one_struct = type(value) is np.ndarray and value.dtype.names and value.size == 1
    if not is_one_struct:
        yield name, value
        return
    for field in value.dtype.names:
        yield from _fields(f"{name}/{field}", value[field].flat[0])


@lru_cache(_KEPT)
def _described(path: str, identity: Hashable, variable: str) -> dict[str, Operand | str]:
    """Describe a variable or its fields: an array by its shape and dtype, and anything else by its class.

    That takes a read of the variable, since SciPy's list says neither what is complex nor what a struct has.
    """
    shape, kind = _directory(path, identity)[variable]
    if kind not in (*DTYPES, "struct"):
        return {variable: kind}
    if prod(shape) * np.dtype(DTYPES.get(kind, object)).itemsize > _LARGEST_VARIABLE:
        raise EinsumError(f"{path}:{variable} is over the limit of 2 GiB for this format; save it with -v7.3")
    return {name: _description(name, value) for name, value in _load(path, variable).items()}


def _description(name: str, value: Any) -> Operand | str:
    if not isinstance(value, np.ndarray):
        return "sparse"
    if value.dtype.kind not in "biufc":
        return (
            "struct array or object" if value.dtype.names else "char" if value.dtype.kind == "U" else "cell"
        )
    order = () if value.flags.c_contiguous else memory_order(value.strides)
    return Operand(value.shape, dtype_name(value.dtype, name), order=order)


def members(path: str) -> list[str]:
    """Return the numeric variables and fields, as for version 7.3."""
    identity, found = identity_at(path), []
    for variable, (_, kind) in _directory(path, identity).items():
        if kind in ("struct", "logical"):  # SciPy's list calls a sparse matrix of bools logical too
            found += [
                x for x, own in _described(path, identity, variable).items() if isinstance(own, Operand)
            ]
        elif kind in DTYPES:
            found.append(variable)
    return found


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open a variable or a field as a source, or return None if there is none. Messages call it `name`."""
    status, identity, key = os.stat(path), identity_at(path), "/".join(path_parts(member))
    variable = key.partition("/")[0]
    operand = (
        _described(path, identity, variable).get(key) if variable in _directory(path, identity) else None
    )
    if operand is None:
        return None
    if isinstance(operand, str):
        raise not_numbers(name, operand)
    path, shape = os.path.abspath(path), operand.shape
    fetch = partial(_fetch, path, variable, key)
    starts = regular_starts(shape, shape) if all(shape) else None
    return LibraryArray(
        path, key, operand._replace(name=name), fetch, status, whole(shape), chunk_starts=starts
    )


def _fetch(path: str, variable: str, key: str, slices: tuple[slice, ...]) -> Array:
    return np.asarray(_load(path, variable)[key][slices])
