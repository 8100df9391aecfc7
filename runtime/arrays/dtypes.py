"""Between the planner's dtype names and NumPy's dtypes."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np

from ...planner.dtypes import DTYPES
from ...planner.errors import EinsumError

_KINDS = "buifc"  # each can be cast to those after it


class NotAnArray(EinsumError):
    """What is named is no array of numbers: text, say, or a broken link. A listing may pass over it."""


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def limits(name: str) -> Any:
    """`np.finfo`, for bfloat16 too."""
    import ml_dtypes

    return ml_dtypes.finfo(numpy_dtype(name))


@cache
def _name(dtype: np.dtype[Any]) -> str:
    # ml_dtypes saves bfloat16 as two bytes of void.
    return "bfloat16" if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names else dtype.name


def dtype_name(dtype: np.dtype[Any], owner: str) -> str:
    name = _name(dtype)
    if name in DTYPES:
        return name
    if dtype.hasobject:
        raise NotAnArray(f"{owner} holds Python objects, which are never unpickled; save it as numbers")
    raise NotAnArray(
        f"{owner} has unsupported dtype {dtype}; convert it to a bool, int, float or complex type"
    )


def promote(names: Iterable[str]) -> str:
    """`np.result_type` of all at once. bfloat16 promotes as float16 does, and with it gives float32.

    >>> promote(["bfloat16", "int8"]), promote(["bfloat16", "float16"])
    ('bfloat16', 'float32')
    """
    distinct = set(names) or {"bool"}
    known_to_numpy = ["float16" if name == "bfloat16" else name for name in distinct]
    result = np.result_type(*known_to_numpy).name
    if result == "float16" and "bfloat16" in distinct:
        return "float32" if "float16" in distinct else "bfloat16"
    return result


def result_dtype(names: Iterable[str], wanted: str | None = None, scalars: Iterable[complex] = ()) -> str:
    """The dtype of a result. A scalar raises it only to its own kind, as Python's numbers do in NumPy."""
    dtype = promote(names)
    for scalar in scalars:
        kind = "c" if isinstance(scalar, complex) else "f" if isinstance(scalar, float) else "i"
        if kind == "c" and DTYPES[dtype].kind == "f":
            dtype = promote([dtype, "complex64"])
        elif _rank(dtype) < _KINDS.index(kind):
            dtype = {"i": "int64", "f": "float64", "c": "complex128"}[kind]
    if wanted and _rank(wanted) < _rank(dtype):
        raise EinsumError(
            f"cannot compute {dtype} numbers as {wanted}, which would drop part of each; choose another dtype"
        )
    return wanted or dtype


def _rank(dtype: str) -> int:
    """Its kind's place in `_KINDS`. Signed and unsigned integers rank alike."""
    return _KINDS.index(DTYPES[dtype].kind.replace("u", "i"))
