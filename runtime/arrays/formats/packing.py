"""Decodes packed and missing values from the attributes of the CF conventions, as netCDF4 does.

netCDF-4, classic netCDF and Zarr all share this decoder, so one variable has the same values in each.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ..blocks import Array
from ..dtypes import with_gaps
from ..metadata import Attributes, text_of

PACKING = ("scale_factor", "add_offset")
MISSING = ("_FillValue", "missing_value")
_BOUNDS = ("valid_range", "valid_min", "valid_max")
ENCODING = (*PACKING, *MISSING, *_BOUNDS, "_Unsigned")  # every attribute that decoding applies

FLOAT_FILL = 9.969209968386869e36  # netCDF's default fill for floats and doubles, from netcdf.h
# The default fill values of unwritten elements, from netcdf.h. Bytes have too few values to spare one.
_DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": FLOAT_FILL,
    "float64": FLOAT_FILL,
}
_NOT_A_TIME = -(1 << 63)  # NumPy's NaT, which xarray stores as it is
_TIME_UNITS = re.compile(r"(day|hour|minute|(milli|micro|nano)?second)s\b")


@dataclass(frozen=True)
class VariableDecoder:
    """A function from a variable's stored numbers to its values: stored * scale + offset, or NaN if missing.

    >>> scale, offset = np.float64(0.01), np.float64(5)
    >>> decode = VariableDecoder(np.dtype("int16"), scale, offset, missing=(-1,), lowest=None, highest=None)
    >>> decode(np.array([100, -1], np.int16)).tolist()
    [6.0, nan]
    """

    stored: np.dtype[Any]  # unsigned, where `_Unsigned` says so
    scale: Any  # this and the offset are NumPy scalars, whose types decide that of the values; or None
    offset: Any
    missing: tuple[Any, ...]  # stored numbers that stand for NaN
    lowest: Any  # so does any stored number below this; or None
    highest: Any  # and any above this
    name: str = "a variable"  # for messages

    def __call__(self, raw: Array) -> Array:
        stored = raw.astype(self.stored, copy=False)
        with np.errstate(all="ignore"):
            values = np.asarray(self._scaled(stored))
        absent = [stored == marker for marker in self.missing]
        if self.lowest is not None:
            absent.append(stored < self.lowest)
        if self.highest is not None:
            absent.append(stored > self.highest)
        if absent and values.dtype.kind != "f":  # integers have no NaN
            return with_gaps(values, reduce(np.logical_or, absent), self.name)
        for where in absent:
            values[where] = np.nan
        return values

    def _scaled(self, stored: Array) -> Any:
        scale, offset = self.scale, self.offset
        if scale is not None and offset is not None:
            return stored.astype(scale.dtype) if (scale, offset) == (1, 0) else stored * scale + offset
        if scale is not None and scale != 1:
            return stored * scale
        return stored + offset if offset else stored


def decoder_for(
    dtype: np.dtype[Any],
    attributes: Attributes,
    name: str,
    has_gap: Callable[[int], bool] = lambda _: False,
    is_netcdf: bool = False,
) -> VariableDecoder | None:
    """Return a variable's decoder, or None if it is read as it is stored.

    In netCDF, what was never written holds a default fill value. No attribute names that, nor xarray's
    missing time, so integers become floats for either only if `has_gap` finds it among them.
    """
    if dtype.kind not in "iuf":
        return None
    dtype = np.dtype(dtype.name)
    unsigned = dtype.kind == "i" and text_of(attributes, "_Unsigned") in ("true", "True")
    stored = np.dtype(f"u{dtype.itemsize}") if unsigned else dtype
    has_default = is_netcdf and dtype.name in _DEFAULT_FILLS
    default_fill = np.array([_DEFAULT_FILLS[dtype.name]] if has_default else [], dtype)
    is_bare = not any(key in attributes for key in PACKING + MISSING + _BOUNDS)
    is_time = dtype == "int64" and _TIME_UNITS.match(text_of(attributes, "units"))
    no_times = [np.int64(_NOT_A_TIME)] if is_time and has_gap(_NOT_A_TIME) else []
    if is_bare and not (no_times or any(dtype.kind == "f" or has_gap(int(x)) for x in default_fill)):
        return VariableDecoder(stored, None, None, (), None, None) if unsigned else None

    def markers(key: str) -> list[Any]:
        return list(_exactly_as(dtype, attributes.get(key)).view(stored))

    fills = markers("_FillValue") or list(default_fill.view(stored))
    bounds = markers("valid_range")
    if len(bounds) != 2:
        bounds = [next(iter(markers(key)), None) for key in ("valid_min", "valid_max")]
    lowest, highest = bounds
    scale, offset = (_number(attributes, key, name) for key in PACKING)
    missing = (*fills, *markers("missing_value"), *no_times)
    return VariableDecoder(stored, scale, offset, missing, lowest, highest, name)


def is_one_number(attribute: Any) -> bool:
    given = np.ravel(attribute)
    return given.size == 1 and given.dtype.kind in "iuf"


def _exactly_as(dtype: np.dtype[Any], attribute: Any) -> Array:
    """Return an attribute's numbers in the variable's dtype, or none if it cannot hold them exactly."""
    given = np.ravel(attribute)
    if given.dtype.kind in "iuf":
        with np.errstate(all="ignore"):
            cast = given.astype(dtype)
        if np.array_equal(cast, given, equal_nan=True):
            return cast
    return np.empty(0, dtype)


def _number(attributes: Attributes, key: str, name: str) -> Any:
    if key not in attributes:
        return None
    if not is_one_number(attributes[key]):
        raise EinsumError(f"{name} cannot be unpacked: its {key} is not one number")
    return np.ravel(attributes[key])[0]
