"""Reads a dataset's dimensions, coordinates and attributes."""

import posixpath
from typing import Any

from ...extras import optional
from ..blocks import Array
from ..metadata import Dimension, Metadata, Texts, as_texts, units_of
from . import matlab, netcdf
from .hdf5_links import LinkWalker, opened, path_of, shown_name, stored_name, text_attribute
from .hdf5_scales import attached, is_bare_dimension
from .packing import PACKING
from .variables import NOT_CARRIED, is_time

# Attributes that no result inherits: HDF5's and netCDF's own, and those about the stored encoding or range.
_NOT_CARRIED = frozenset(
    {
        *("CLASS", "NAME", "DIMENSION_LIST", "DIMENSION_LABELS", "REFERENCE_LIST"),
        *("_Netcdf4Dimid", "_Netcdf4Coordinates", "_NCProperties", "_nc3_strict"),
        *NOT_CARRIED,
    }
)
_NOT_CARRIED_PREFIXES = ("MATLAB_", "_Quantize")


def metadata_of(path: str, member: str, shape: tuple[int, ...]) -> Metadata:
    """Return the metadata of a member that is read in this shape."""
    with opened(path) as file, LinkWalker(member) as walk:
        dataset = _variable(walk, file, member)
        attributes = attributes_of(dataset)
        units = units_of(attributes)
        return Metadata(dimensions_of(dataset, shape), (units,) if units else (), attributes, is_copy=True)


def file_attributes(path: str) -> dict[str, Any]:
    with opened(path) as file:
        return attributes_of(file)


def _variable(walk: LinkWalker, file: Any, member: str) -> Any:
    location = stored_name(member)
    dataset = walk.find(file, location)
    return walk.find(file, netcdf.shadowed_variable(location)) if is_bare_dimension(dataset) else dataset


def attributes_of(item: Any) -> dict[str, Any]:
    """Return the attributes that stay valid when decoded values are written elsewhere: numbers and text."""
    found = {}
    for key in item.attrs:
        if not isinstance(key, str) or key in _NOT_CARRIED or key.startswith(_NOT_CARRIED_PREFIXES):
            continue
        dtype = item.attrs.get_id(key).dtype
        is_text = (dtype.metadata or {}).get("vlen") in (str, bytes)
        if is_text or not dtype.hasobject:  # a reference would lead nowhere
            found[key] = item.attrs[key]
    return found


def dimensions_of(dataset: Any, shape: tuple[int, ...]) -> tuple[tuple[Dimension, ...], ...]:
    """Return each axis's dimension, from its first scale or else from its label."""
    if matlab.is_variable(dataset):
        return ((),) * len(shape)
    scales = {0: dataset} if dataset.is_scale else dict(reversed(attached(dataset)))
    labels = {axis: x.label for axis, x in enumerate(dataset.dims)}

    def at(axis: int, size: int) -> tuple[Dimension, ...]:
        if axis in scales:
            return (dimension_of(scales[axis], size),)
        return (Dimension(labels[axis], size),) if labels.get(axis) else ()

    return tuple(at(axis, size) for axis, size in enumerate(shape))


def dimension_name(scale: Any) -> str:
    return shown_name(posixpath.basename(path_of(scale)))


def dimension_of(scale: Any, size: int) -> Dimension:
    """Describe a dimension scale. `size` is the dimension's, which an unlimited one does not store."""
    name = dimension_name(scale)
    is_series = is_time(name, text_attribute(scale, "units")) or scale.maxshape[:1] == (None,)
    if is_bare_dimension(scale) or scale.shape[:1] != (size,):
        return Dimension(name, size, is_time=is_series)
    return Dimension(name, size, _coordinates_in(scale), attributes_of(scale), is_series)


def _coordinates_in(scale: Any) -> Array:
    """Return unpacked coordinates. They have no missing values, so only the scale and offset matter."""
    if _holds_text(scale):
        return _texts_in(scale)
    is_packed = any(key in scale.attrs for key in PACKING)
    packing = netcdf.packing_of(scale, scale.name) if is_packed else None
    stored: Array = scale[...]
    return packing(stored) if packing else stored


def texts_of(path: str, member: str) -> Texts | None:
    """Return a dataset's text, or None if there is no such dataset or it holds something else."""

    def read() -> Array:
        with opened(path) as file:
            return _texts_in(file[stored_name(member)])

    with opened(path) as file, LinkWalker(member) as walk:
        dataset = walk.find(file, stored_name(member))
        if not _holds_text(dataset):
            return None
        return Texts(dataset.shape[:-1] if has_length_axis(dataset) else dataset.shape, read)


def _holds_text(dataset: Any) -> bool:
    is_array = getattr(dataset, "shape", None) is not None
    return is_array and bool(optional("h5py", "hdf5").check_string_dtype(dataset.dtype))


def has_length_axis(dataset: Any) -> bool:
    """Return whether it is netCDF's `char`. The first axis of a scale is its dimension, and no length."""
    return bool(dataset.dtype == "S1" and dataset.ndim > dataset.is_scale)


def _texts_in(dataset: Any) -> Array:
    return as_texts(dataset[...], has_length_axis(dataset))
