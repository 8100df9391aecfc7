"""Gives a new dataset its dimensions, and the attributes that are still true of it.

In netCDF-4 a dimension is a dimension scale of the variable's group or of one above it, and each axis must be
attached to one: readers give any other axis the first dimension of its size. So a netCDF file gains the
dimensions that it lacks, and a new one its auxiliary coordinates too. A plain HDF5 file gains no dataset:
where it lacks a scale, the axis gets a label.
"""

import posixpath
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from ....planner.fork_safety import cached_property
from ...extras import optional
from ..blocks import index_of
from ..file_array import FileArray
from ..metadata import (
    MAPPING,
    REFERENCES,
    ROLES,
    Attributes,
    Auxiliary,
    Dimension,
    Metadata,
    is_text,
    names_like,
    text_of,
    units_of,
    without_references,
)
from . import hdf5_scales
from .auxiliary import AuxiliaryWriter, names_in, opened_auxiliary, places_of
from .hdf5_links import address_of, is_hard_link, parent_of, parts_of, path_of, shown_name, stored_name
from .hdf5_metadata import attributes_of, dimension_name, dimension_of, dimensions_of, has_length_axis

_QUANTITY = ("units", "standard_name", "long_name")  # which say what was measured
_VALUES = ("flag_values", "flag_masks", "flag_meanings")  # which explain particular numbers


class DatasetLayout(NamedTuple):
    """Everything about a new dataset but its elements, decided before the old dataset is deleted."""

    options: dict[str, Any]  # for h5py's `create_dataset`
    scales: Sequence[Any]  # for each axis, or None
    labels: Sequence[str]  # for each axis, the name of a dimension that has no scale here
    attributes: dict[str, Any]
    is_coordinate: bool  # whether it is its only axis's dimension itself


class VariableWriter:
    """Lays out the arrays that are written to an open file, which is a copy of that at `old_path`, if any."""

    def __init__(
        self, file: Any, arrays: Mapping[str, FileArray], is_netcdf: bool, old_path: str | None
    ) -> None:
        self._file, self.is_netcdf, self._old_path = file, is_netcdf, old_path
        self._arrays = {b"/" + b"/".join(parts_of(stored_name(x))): y for x, y in arrays.items()}
        self._pending = set(self._arrays)
        self._auxiliaries: dict[bytes, AuxiliaryWriter] = {}  # by the path of a group
        # Measured first, since deleting a variable may shorten an unlimited dimension.
        self._lengths = hdf5_scales.dimension_lengths(file) if is_netcdf else {}

    def layout(
        self, group: Any, name: str, old: Any, shape: Sequence[int], dtype: Any, metadata: Metadata
    ) -> DatasetLayout:
        """Decide a new dataset's layout, and add the dimensions that it needs. It replaces `old`, if any."""
        dimensions = [next(iter(x), None) for x in metadata.dimensions or [()] * len(shape)]
        if self.is_netcdf:
            dimensions = self._completed(dimensions, name, old, shape)
        is_coordinate = self.is_netcdf and [x and x.name for x in dimensions] == [name]
        is_coordinate &= not any(_scale_in(x, name) for x in list(_upwards(group))[1:])
        scales = [None if x is None or is_coordinate else self._scale_for(x, group) for x in dimensions]
        options: dict[str, Any] = {}
        if old is not None and old.compression == "gzip" and shape and all(shape):
            options |= {"compression": old.compression_opts, "shuffle": old.shuffle}
        attributes = _attributes(group, old, scales, metadata)
        if self.is_netcdf and self._old_path:
            member = posixpath.join(shown_name(path_of(group)), name)
            attributes = self._without_other_coordinates(attributes, member, metadata, self._old_path)
        elif self.is_netcdf and not is_coordinate:
            named = self._auxiliaries_in(group).add(metadata, list(map(dimension_name, scales)))
            attributes = {key: x for key, x in attributes.items() if key not in ROLES}
            attributes |= {role: np.bytes_(stored_name(names)) for role, names in named.items()}
        if self.is_netcdf:
            unlimited = [x is not None and x.maxshape[0] is None for x in scales]
            if any(unlimited):  # so that netCDF can append to it
                options["maxshape"] = tuple(None if grows else n for grows, n in zip(unlimited, shape))
            if np.dtype(dtype).kind == "f" and not is_coordinate:  # missing values were read as NaN
                options["fillvalue"] = np.nan
                attributes["_FillValue"] = np.full(1, np.nan, dtype)
        if self.is_netcdf or attributes:  # which also makes room for attributes of over 64 KiB
            options["track_order"] = True
        labels = [
            x.name if x and not (self.is_netcdf or scale) else "" for x, scale in zip(dimensions, scales)
        ]
        return DatasetLayout(options, scales, labels, attributes, is_coordinate)

    def finish(self, dataset: Any, layout: DatasetLayout) -> None:
        """Give a written dataset its attributes, scales and labels."""
        self._pending.discard(path_of(dataset))
        dataset.attrs.update(layout.attributes)
        if layout.is_coordinate:
            self._make_dimension(dataset, posixpath.basename(dataset.name))
        for axis, (scale, label) in enumerate(zip(layout.scales, layout.labels)):
            if scale:
                dataset.dims[axis].attach_scale(scale)
            elif label:
                dataset.dims[axis].label = stored_name(label)

    def stored_type(self, dtype: Any) -> Any:
        """Return the type to make a dataset with. netCDF 4.9.0 skips one whose own type has no name."""
        dtype = np.dtype(dtype)
        if not self.is_netcdf or dtype.kind not in "bc":
            return dtype
        for name in names_like(f"{dtype.name}_t"):
            if not self._file.id.links.exists(name.encode()) and f"/{name}".encode() not in self._pending:
                self._file[name] = dtype
            found = self._file[name] if is_hard_link(self._file, name.encode()) else None
            if isinstance(found, optional("h5py", "hdf5").Datatype) and found.dtype == dtype:
                return found

    def _without_other_coordinates(
        self, attributes: dict[str, Any], member: str, metadata: Metadata, path: str
    ) -> dict[str, Any]:
        """Drop each name under which an input has an auxiliary coordinate, and the file at `path` another."""

        def is_other(role: str, name: str) -> bool:
            own = [x for x in metadata.auxiliaries if (x.role, x.name) == (role, posixpath.basename(name))]
            places = places_of(name, member)
            is_written_too = any(stored_name(x) in self._arrays for x in places)
            if is_written_too or not (own or name in names_in(metadata.attributes or {}, role)):
                return False
            found = next(filter(None, (opened_auxiliary("hdf5", path, x) for x in places)), None)
            if not found or found.dimensions == (found.name,):  # `_scale_for` has compared a dimension's
                return False
            return not any(x.is_like(found) for x in own)

        kept = dict(attributes)
        for role in ROLES:
            names = names_in(attributes, role)
            if others := [x for x in names if is_other(role, x)]:
                del kept[role]
                if role != MAPPING and (left := [x for x in names if x not in others]):
                    kept[role] = np.bytes_(stored_name(" ".join(left)))
        return kept

    def _auxiliaries_in(self, group: Any) -> AuxiliaryWriter:
        def is_free(name: str) -> bool:
            return not group.id.links.exists(stored_name(name))

        def result_named(name: str) -> FileArray | None:
            return self._arrays.get(posixpath.join(path_of(group), stored_name(name)))

        def write(name: str, auxiliary: Auxiliary) -> None:
            shape = auxiliary.values.operand.shape
            dataset = _new_coordinates(group, name, shape, auxiliary.dtype, auxiliary.attributes)
            for box, block in auxiliary.blocks():
                dataset[index_of(box)] = block
            for axis, dimension in enumerate(auxiliary.dimensions):
                scales = (_scale_in(x, dimension) for x in _upwards(group))
                dataset.dims[axis].attach_scale(next(filter(None, scales)))

        return self._auxiliaries.setdefault(path_of(group), AuxiliaryWriter(is_free, result_named, write))

    def _completed(
        self, dimensions: list[Dimension | None], name: str, old: Any, shape: Sequence[int]
    ) -> list[Dimension | None]:
        """Fill in each unknown dimension with the old variable's, or else with a new one."""
        known = {x.name for x in dimensions if x}
        fits = old is not None and hdf5_scales.netcdf_shape_by(old, self._lengths) == tuple(shape)
        before = dimensions_of(old, tuple(shape)) if fits else [()] * len(shape)
        if any(x and own and x.name != own[0].name for x, own in zip(dimensions, before)):
            before = [()] * len(shape)  # its axes are no longer what they were
        return [
            x or next((y for y in own if y.name not in known), Dimension(f"{name}_dim_{axis}", size))
            for axis, (x, own, size) in enumerate(zip(dimensions, before, shape))
        ]

    def _scale_for(self, dimension: Dimension, group: Any) -> Any:
        """Find or add the dimension of this name, size and coordinates: lat, or if that differs, lat_2."""
        for name in names_like(dimension.name):
            paths = (posixpath.join(path_of(x), stored_name(name)) for x in _upwards(group))
            if not self._pending.isdisjoint(paths):
                continue
            scale = next(filter(None, (_scale_in(x, name) for x in _upwards(group))), None)
            if scale and self._is_same(dimension, scale, is_renamed=name != dimension.name):
                return scale
            if not self.is_netcdf:
                return None
            if not scale and not group.id.links.exists(stored_name(name)):
                return self._new_scale(dimension, group, name)

    def _is_same(self, dimension: Dimension, scale: Any, is_renamed: bool) -> bool:
        size = hdf5_scales.netcdf_shape_by(scale, self._lengths)[0]
        if size != dimension.size:
            return False
        own = dimension_of(scale, size)
        if (own.coordinates is None) != (dimension.coordinates is None):
            return dimension.is_whole and not is_renamed
        return own.has_coordinates_of(dimension)

    def _new_scale(self, dimension: Dimension, group: Any, name: str) -> Any:
        values = dimension.coordinates
        is_classic = hdf5_scales.CLASSIC_MODEL in self._file.attrs
        if values is not None and is_classic and values.dtype.name not in hdf5_scales.CLASSIC_DTYPES:
            is_exact = (
                values.dtype.kind in "iu" and (values.astype(float).astype(values.dtype) == values).all()
            )
            values = values.astype(float) if is_exact else None
        if values is None or values.ndim > 1:
            # To netCDF, a size of 0 means unlimited.
            scale = group.create_dataset(name, (dimension.size,), ">f4", maxshape=(dimension.size or None,))
            self._make_dimension(scale, f"{hdf5_scales.BARE_DIMENSION}.{dimension.size:10}")
            return scale
        scale = _new_coordinates(group, name, values.shape, values.dtype, dimension.attributes)
        scale[...] = values
        self._make_dimension(scale, name)
        return scale

    def _make_dimension(self, dataset: Any, title: str) -> None:
        numbers = self._free_numbers
        dataset.make_scale(title)
        if numbers:
            dataset.attrs[hdf5_scales.DIMENSION_NUMBER] = np.int32(next(numbers))

    @cached_property
    def _free_numbers(self) -> Iterator[int] | None:
        """The numbers for new dimensions, or None if netCDF numbers this file's as it reads them."""
        numbers = [x.attrs.get(hdf5_scales.DIMENSION_NUMBER) for x in hdf5_scales.scales_of(self._file)]
        if any(x is None for x in numbers):
            return None
        return count(max((int(np.max(x)) for x in numbers), default=-1) + 1)


def _new_coordinates(group: Any, name: str, shape: Sequence[int], dtype: Any, attributes: Attributes) -> Any:
    stored = optional("h5py", "hdf5").string_dtype() if is_text(dtype) else dtype
    dataset = group.create_dataset(name, shape, stored, track_order=True)
    dataset.attrs.update(without_references(attributes))
    return dataset


def _attributes(group: Any, old: Any, scales: Sequence[Any], metadata: Metadata) -> dict[str, Any]:
    """Return the attributes of the replaced dataset and of the result's input that are true of the result."""
    source = dict(metadata.attributes or {})
    attributes = {} if old is None else attributes_of(old)
    own_units = units_of(attributes)
    if metadata.units and metadata.units != (own_units,):
        attributes = {key: x for key, x in attributes.items() if key not in _QUANTITY}
    attributes = {key: x for key, x in attributes.items() if key not in _VALUES}
    used = {address_of(x) for x in scales if x}
    if old is not None and used != {address_of(x) for _, x in hdf5_scales.attached(old)}:
        attributes.pop("cell_methods", None)
    if metadata.is_copy:
        attributes |= source
    else:
        attributes = {key: source[key] for key in ("units", *ROLES) if key in source} | attributes
    for key in attributes.keys() & REFERENCES:
        words = text_of(attributes, key).split()
        kept = [x for x in words if x.endswith(":") or _goes_with(group, x, used)]
        if kept and key == "coordinates":  # a plain list, so any part of it is still valid
            attributes[key] = np.bytes_(stored_name(" ".join(kept)))
        elif kept != words:
            del attributes[key]
    return attributes


def _goes_with(group: Any, name: str, dimensions: set[int]) -> bool:
    """Return whether the file has this variable, with no dimension but these."""
    other: Any = next((x[name] for x in _upwards(group) if name in x), None)
    if not hasattr(other, "dims"):
        return False
    rank = other.ndim - has_length_axis(other)
    own = [other] if other.is_scale else [scale for axis, scale in hdf5_scales.attached(other) if axis < rank]
    return dimensions.issuperset(map(address_of, own))


def _upwards(group: Any) -> Iterator[Any]:
    """Yield a group and those above it, whose dimensions its variables can use."""
    yield group
    while path_of(group) != b"/":
        group = parent_of(group)
        yield group


def _scale_in(group: Any, name: str) -> Any:
    link = stored_name(name)
    is_own = group.id.links.exists(link) and is_hard_link(group, link)
    return group[link] if is_own and getattr(group[link], "is_scale", False) else None
