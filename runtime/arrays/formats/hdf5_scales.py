"""Dimension scales: the datasets that label the axes of others, and that are netCDF's dimensions."""

import posixpath
from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from ...extras import optional
from ..file_array import identity_at
from .hdf5_links import address_of, is_hard_link, opened, parent_of, path_of, text_attribute
from .packing import FLOAT_FILL

BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"  # starts the NAME of its dataset
PROPERTIES = "_NCProperties"  # says which library made a netCDF file
# This marks a file of the classic model, which netCDF's tools cannot open once it holds another type.
CLASSIC_MODEL = "_nc3_strict"
CLASSIC_DTYPES = ("int8", "int16", "int32", "float32", "float64")
_FILE_MARKS = (PROPERTIES, CLASSIC_MODEL)  # attributes of the root group
DIMENSION_NUMBER = "_Netcdf4Dimid"
_AXIS_NUMBERS = "_Netcdf4Coordinates"  # the number of each axis's dimension


def is_bare_dimension(dataset: Any) -> bool:
    """Return whether a dataset is only netCDF's placeholder for a dimension with no coordinates."""
    return text_attribute(dataset, "NAME").startswith(BARE_DIMENSION)


def is_netcdf(dataset: Any) -> bool:
    """Return whether a dataset is a netCDF variable.

    netCDF marks its files from version 4.4.1 on. In older files, the variable's fill value or its dimensions
    show it. A scalar has no dimensions, so the variables around it decide.
    """
    if any(key in dataset.file.attrs for key in _FILE_MARKS):
        return True
    if any(map(_is_marked, (dataset, *(scale for _, scale in attached(dataset))))):
        return True
    return not dataset.shape and is_netcdf_group(parent_of(dataset))


def is_netcdf_group(group: Any) -> bool:
    """Return whether netCDF has marked the file, or a dataset of this group or of one above it."""
    if any(key in group.file.attrs for key in _FILE_MARKS):
        return True
    path = group.file.filename
    return _has_marks(path, identity_at(path), path_of(group))


@lru_cache(64)
def _has_marks(path: str, identity: Hashable, group_path: bytes) -> bool:
    """Return whether a group or one above it holds a dataset that netCDF has marked.

    The answer is cached for all of a group's scalars, for as long as the file has this identity.
    """
    with opened(path) as file:
        if any(map(_is_marked, _datasets_in(file[group_path]))):
            return True
    return group_path != b"/" and _has_marks(path, identity, posixpath.dirname(group_path))


def _is_marked(dataset: Any) -> bool:
    has_default_fill = dataset.dtype.kind == "f" and float(dataset.fillvalue) == FLOAT_FILL
    return has_default_fill or DIMENSION_NUMBER in dataset.attrs or is_bare_dimension(dataset)


def _datasets_in(group: Any) -> list[Any]:
    """Return a group's own datasets. No link is followed."""
    own = (group[x] for x in group.id if is_hard_link(group, x))
    return [x for x in own if isinstance(x, optional("h5py", "hdf5").Dataset)]


def netcdf_shape(dataset: Any) -> tuple[int, ...]:
    """Return a variable's shape as netCDF reports it.

    An unlimited dimension is as long as its longest variable, but each dataset ends where its own writing
    did.
    """
    shape: tuple[int, ...] = dataset.shape
    if None not in dataset.maxshape:
        return shape
    path = dataset.file.filename
    return _netcdf_shapes(path, identity_at(path)).get(address_of(dataset), shape)


@lru_cache(16)
def _netcdf_shapes(path: str, _identity: Hashable) -> dict[int, tuple[int, ...]]:
    """Return every variable's netCDF shape by its address, cached while the file has this identity."""
    with opened(path) as file:
        variables = _dimensions_by_variable(file)
        lengths = _lengths(variables)
        shapes = {}
        for variable, dimensions in variables:
            shape = list(variable.shape)
            for axis, dimension in dimensions.items():
                if variable.maxshape[axis] is None:
                    shape[axis] = lengths[dimension]
            shapes[address_of(variable)] = tuple(shape)
    return shapes


def dimension_lengths(file: Any) -> dict[int, int]:
    """Return the length of each dimension's longest variable, by the dimension's address."""
    return _lengths(_dimensions_by_variable(file))


def _lengths(variables: list[tuple[Any, dict[int, int]]]) -> dict[int, int]:
    lengths: dict[int, int] = defaultdict(int)
    for variable, dimensions in variables:
        for axis, dimension in dimensions.items():
            lengths[dimension] = max(lengths[dimension], variable.shape[axis])
    return lengths


def netcdf_shape_by(dataset: Any, lengths: Mapping[int, int]) -> tuple[int, ...]:
    """Return `netcdf_shape` in a file that is being written, from its `dimension_lengths`."""
    shape = list(dataset.shape)
    for axis, scale in [(0, dataset)] if dataset.is_scale else attached(dataset):
        if dataset.maxshape[axis] is None:
            shape[axis] = lengths.get(address_of(scale), shape[axis])
    return tuple(shape)


def scales_of(file: Any) -> list[Any]:
    return [x for x in _datasets(file) if x.is_scale]


def is_in_use(dataset: Any) -> bool:
    """Return whether a dataset is the dimension scale of another one."""
    if not dataset.is_scale:
        return False
    own = address_of(dataset)
    if any(address_of(scale) == own for x in _datasets(dataset.file) for _, scale in attached(x)):
        return True
    variables = _dimensions_by_variable(dataset.file)
    return any(own in dimensions.values() for x, dimensions in variables if address_of(x) != own)


def detach(dataset: Any) -> None:
    """Detach a dataset from its scales before it is deleted, since each scale refers back to it."""
    for axis, scale in attached(dataset):
        # It fails if the scale has no such reference. Asking first would open all of the scale's datasets.
        with suppress(RuntimeError):
            dataset.dims[axis].detach_scale(scale)


def _datasets(file: Any) -> list[Any]:
    names: list[bytes] = []
    optional("h5py", "hdf5").h5o.visit(file.id, names.append)
    items = (file[name] for name in names)
    return [x for x in items if getattr(x, "shape", None)]


def attached(dataset: Any) -> list[tuple[int, Any]]:
    """Return each (axis, scale) of a dataset, skipping scales that were deleted or left in another file."""
    listed = dataset.attrs.get("DIMENSION_LIST")
    if not isinstance(listed, np.ndarray) or listed.shape != (dataset.ndim,):
        return []
    found = []
    for axis, references in enumerate(listed):
        for reference in np.ravel(references):
            try:
                scale = dataset.file[reference]
            except (KeyError, OSError, TypeError, ValueError):  # h5py raises each for a dangling reference
                continue
            if getattr(scale, "is_scale", False):
                found.append((axis, scale))
    return found


def _dimensions_by_variable(file: Any) -> list[tuple[Any, dict[int, int]]]:
    """Return each netCDF variable with the address of each axis's dimension."""
    datasets = _datasets(file)
    numbered = {
        int(number): address_of(x)
        for x in datasets
        if x.is_scale
        for number in np.ravel(x.attrs.get(DIMENSION_NUMBER, []))
    }

    def dimensions(variable: Any) -> dict[int, int]:
        if not variable.is_scale:
            return {axis: address_of(scale) for axis, scale in attached(variable)}
        # A scale can have no scales, so a coordinate of several axes gives the others by number.
        numbers = np.ravel(variable.attrs.get(_AXIS_NUMBERS, []))[: variable.ndim]
        others = {axis: numbered[number] for axis, number in enumerate(numbers) if number in numbered}
        return others | {0: address_of(variable)}

    return [(x, dimensions(x)) for x in datasets if not is_bare_dimension(x)]
