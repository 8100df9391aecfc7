"""Conversions between the planner's dtype names and NumPy's dtypes, and from integers to floats with NaN."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...planner.dtypes import DTYPES, EXACT_IN_FLOAT64, SCALED, unscaled, word
from ...planner.errors import EinsumError


class NotAnArray(EinsumError):
    """The error for something that is not an array of numbers, such as text or a broken link.

    A listing of a file's arrays skips it.
    """


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Return the NumPy dtype that the planner's name stands for."""
    if name in SCALED:
        return np.dtype([("number", unscaled(name)), ("exponent", word(name))])
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def limits(name: str) -> Any:
    """Return `np.finfo` of a float dtype, including bfloat16."""
    if name != "bfloat16":  # ml_dtypes 0.7 takes over a second to import
        return np.finfo(name)
    import ml_dtypes

    return ml_dtypes.finfo(numpy_dtype(name))


@cache
def _name(dtype: np.dtype[Any]) -> str:
    # ml_dtypes saves bfloat16 as two bytes of void.
    return "bfloat16" if dtype.kind == "V" and dtype.itemsize == 2 and not dtype.names else dtype.name


def dtype_name(dtype: np.dtype[Any], owner: str) -> str:
    """Return the planner's name for a NumPy dtype. If it is unsupported, the error names `owner`."""
    name = _name(dtype)
    if name in DTYPES:
        return name
    if dtype.hasobject:
        raise NotAnArray(f"{owner} holds Python objects, which are never unpickled; save it as numbers")
    if dtype == np.dtype("V1"):
        raise NotAnArray(
            f"{owner} holds bytes of no stated type, as ml_dtypes saves most float8 and int4 types alike; "
            "save it as safetensors, which names the type, or as float32"
        )
    raise NotAnArray(
        f"{owner} has unsupported dtype {dtype}; convert it to a bool, int, float or complex type"
    )


def with_gaps(values: NDArray[Any], absent: NDArray[Any] | bool, owner: str) -> NDArray[Any]:
    """Return integers or bools as float64, with NaN where `absent`. Raises an error if that rounds a value.

    >>> with_gaps(np.array([2**60, 2**60 + 1]), np.array([False, True]), "x").tolist()
    [1.152921504606847e+18, nan]
    """
    floats = values.astype(np.float64)
    np.copyto(floats, np.nan, where=absent)
    large = np.abs(floats) >= EXACT_IN_FLOAT64
    if large.any():
        stored, rounded = values[large], floats[large]
        # The dtype's maximum rounds up to a float that cannot be cast back.
        in_range = rounded < float(np.iinfo(values.dtype).max)
        changed = stored[np.where(in_range, rounded, 0).astype(values.dtype) != stored]
        if changed.size:
            raise EinsumError(
                f"{owner} is read as float64, with NaN for missing values, "
                f"which would round its {changed[0]}; fill the gaps and give it as plain integers"
            )
    return floats
