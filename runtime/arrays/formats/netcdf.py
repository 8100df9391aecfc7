"""Decides which HDF5 datasets are decoded as netCDF variables.

netCDF-4 is read through h5py, and not through the netCDF4 package. That misplaces the values of a variable
that is shorter than an unlimited dimension other than its first.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from ..dataset_array import DatasetArray, element_type
from ..file_array import identity_at
from .hdf5_links import opened, path_of
from .hdf5_scales import is_netcdf, netcdf_shape
from .packing import ENCODING, MISSING, PACKING, VariableDecoder, decoder_for, is_one_number
from .variables import has_number

_SCANS_KEPT = 1024  # a command opens a variable several times. Not measured.
_SHADOWED_PREFIX = b"_nc4_non_coord_"  # of the dataset of a variable that has the name of a dimension


def shadowed_variable(dimension: bytes) -> bytes:
    """Return the path of the variable that shares this dimension's name but is not its coordinate."""
    group, slash, name = dimension.rpartition(b"/")
    return group + slash + _SHADOWED_PREFIX + name


def packing_of(dataset: Any, name: str) -> VariableDecoder | None:
    """Return a dataset's decoder, or None if it is read as it is stored."""
    dtype, _ = element_type(dataset)
    if dtype.kind not in "iuf":
        return None
    in_netcdf = is_netcdf(dataset)
    # Other programs use the names of the bounds in their own ways, and have no default fill.
    if not in_netcdf and (unapplied_packing(dataset) or not _has_any(dataset, PACKING + MISSING)):
        return None

    def has_gap(fill: int) -> bool:
        path = dataset.file.filename
        is_short = in_netcdf and netcdf_shape(dataset) != dataset.shape
        return is_short or _has_number(path, identity_at(path), path_of(dataset), fill)

    return decoder_for(dtype, dataset.attrs, name, has_gap, in_netcdf)


@lru_cache(_SCANS_KEPT)
def _has_number(path: str, _identity: Hashable, location: bytes, number: int) -> bool:
    with opened(path) as file:
        return has_number(DatasetArray(file[location]), number)


def is_plain(dataset: Any) -> bool:
    """Return whether a dataset has no attribute that changes how its numbers are read."""
    given = {key: np.ravel(dataset.attrs[key]) for key in ENCODING if key in dataset.attrs}
    # NaN as the fill value, which we and xarray give every float variable, is read as itself.
    return all(key in MISSING and x.dtype.kind == "f" and np.isnan(x).all() for key, x in given.items())


def unapplied_packing(dataset: Any) -> str | None:
    """Return the name of a packing attribute that is not one number, outside netCDF, or None.

    Such an attribute has another meaning, such as a scale for each channel. It is not applied, because
    nothing says along which axis it goes.
    """
    odd = (key for key in PACKING if key in dataset.attrs and not is_one_number(dataset.attrs[key]))
    key = next(odd, None)
    return key if key and not is_netcdf(dataset) else None


def _has_any(dataset: Any, keys: tuple[str, ...]) -> bool:
    return any(key in dataset.attrs for key in keys)
