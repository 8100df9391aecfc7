"""Writes new Zarr stores of version 3, with the dimensions and coordinates that xarray looks for.

An existing store is never changed, since a folder that holds files cannot be replaced by one rename.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ....planner.memory.stage import Box
from ...extras import optional
from ..blocks import Array, blocks, index_of, pieces, whole
from ..file_array import FileArray
from ..metadata import (
    Attributes,
    Auxiliary,
    Dimension,
    Metadata,
    is_text,
    names_like,
    require_one_dimension_each,
    without_references,
)
from .auxiliary import AuxiliaryWriter
from .containers import path_parts, require_utf8

_LONGEST_NAME = 255  # bytes of a folder's name on Linux


def check_target(path: str, member: str, dtype: str) -> None:
    """Raise an error if the store exists, or if it cannot hold this name or dtype."""
    optional("zarr", "zarr")
    _require_new(path)
    require_utf8(path, member)
    if not all(map(_is_node_name, path_parts(member))):
        raise EinsumError(f"{member!r} cannot be a name in a Zarr store; choose another")
    if dtype == "bfloat16":
        raise EinsumError(f"{path} is a Zarr store, which cannot hold bfloat16; give --out-dtype float32")


def _require_new(path: str) -> None:
    if os.path.exists(path):
        raise EinsumError(f"{path} exists, and a Zarr store is only written new; delete it, or name another")


def _is_node_name(name: str) -> bool:
    """Return whether the specification allows a name, and whether it is a folder of that name to zarr."""
    is_reserved = not name.strip(".") or name.startswith("__") or name == "zarr.json"
    fits = len(name.encode("utf-8", "replace")) <= _LONGEST_NAME
    return fits and not is_reserved and not any(x in name for x in "/\\\0")


def check_metadata(path: str, member: str, _dtype: str, metadata: Metadata) -> None:
    """Raise an error if an axis of the result would be two dimensions at once."""
    require_one_dimension_each(metadata, f"{path}:{member}", "Zarr")


def write(path: str, new: str, arrays: Mapping[str, FileArray]) -> None:
    """Write the store that will be at `path` into the folder `new`. The member `/` makes it one array."""
    _require_new(path)
    library = optional("zarr", "zarr")
    store = library.storage.LocalStore(Path(new))
    by_path = {tuple(path_parts(member)): array for member, array in arrays.items()}
    if () not in by_path:
        own = next(filter(None, (x.metadata.file_attributes for x in arrays.values())), {})
        library.create_group(store, zarr_format=3, attributes=_as_json(own))
    writer = _StoreWriter(store, by_path)
    for parts, array in by_path.items():
        writer.add(parts, array)


class _StoreWriter:
    """Writes arrays into a store, each with the coordinates of its dimensions beside it."""

    def __init__(self, store: Any, arrays: Mapping[tuple[str, ...], FileArray]) -> None:
        self._store, self._arrays = store, arrays
        self._auxiliaries: dict[tuple[str, ...], AuxiliaryWriter] = {}  # by group
        # The paths of the arrays and of their groups, which no coordinates may take.
        self._taken = {parts[: depth + 1] for parts in arrays for depth in range(len(parts))}
        # By their paths. An array along the dimension of its own name is that dimension's coordinates.
        self._dimensions = {
            parts: axes[0][0]
            for parts, array in arrays.items()
            if len(axes := array.metadata.dimensions) == 1 and axes[0] and (axes[0][0].name,) == parts[-1:]
        }

    def add(self, parts: tuple[str, ...], array: FileArray) -> None:
        metadata, shape = array.metadata, array.operand.shape
        stem = f"{parts[-1]}_dim" if parts else "dim"
        axes = [
            own[0] if own else Dimension(f"{stem}_{axis}", size)
            for axis, (own, size) in enumerate(zip(metadata.dimensions or [()] * len(shape), shape))
        ]
        # A store that is one array has no group to hold coordinates.
        names = [self._name_for(x, parts[:-1]) if parts else x.name for x in axes]
        source = metadata.attributes or {}
        attributes = source if metadata.is_copy else {key: source[key] for key in source.keys() & {"units"}}
        attributes = without_references(attributes)
        if parts and parts not in self._dimensions:
            attributes |= self._auxiliaries_in(parts[:-1]).add(metadata, names)
        self._write(parts, array.operand, array.operand.dtype, blocks(array), names, attributes)

    def _auxiliaries_in(self, group: tuple[str, ...]) -> AuxiliaryWriter:
        def is_free(name: str) -> bool:
            return (*group, name) not in self._taken and (*group, name) not in self._dimensions

        def result_named(name: str) -> FileArray | None:
            return self._arrays.get((*group, name))

        def write(name: str, auxiliary: Auxiliary) -> None:
            self._taken.add(parts := (*group, name))
            operand, attributes = auxiliary.values.operand, without_references(auxiliary.attributes)
            if _is_node_name(name):
                self._write(
                    parts, operand, auxiliary.dtype, auxiliary.blocks(), auxiliary.dimensions, attributes
                )

        return self._auxiliaries.setdefault(group, AuxiliaryWriter(is_free, result_named, write))

    def _name_for(self, dimension: Dimension, group: tuple[str, ...]) -> str:
        """Find or add the dimension of this name, size and coordinates: lat, or if that differs, lat_2."""
        name = next(x for x in names_like(dimension.name) if self._has_room((*group, x), dimension))
        if (*group, name) not in self._dimensions:
            self._dimensions[*group, name] = dimension
            values = dimension.coordinates
            is_plain = values is not None and (values.dtype.kind in "iuf" or is_text(values.dtype))
            if values is not None and is_plain and values.ndim == 1 and _is_node_name(name):
                operand, contents = Operand(values.shape, "float64"), [(whole(values.shape), values)]
                attributes = without_references(dimension.attributes)
                self._write((*group, name), operand, values.dtype, contents, [name], attributes)
        return name

    def _has_room(self, parts: tuple[str, ...], dimension: Dimension) -> bool:
        known = self._dimensions.get(parts)
        if known is None:
            return parts not in self._taken
        both_or_neither = (known.coordinates is None) == (dimension.coordinates is None)
        return known.size == dimension.size and both_or_neither and known.has_coordinates_of(dimension)

    def _write(
        self,
        parts: tuple[str, ...],
        operand: Operand,
        dtype: Any,
        contents: Iterable[tuple[Box, Array]],
        names: Sequence[str],
        attributes: Attributes,
    ) -> None:
        """Write an array, which is cut into chunks as this operand is into pieces."""
        # A chunk is a piece, so that each is compressed once and none is read back.
        first = next(
            (box for box, _, _ in pieces(whole(operand.shape), operand._replace(order=()))),
            whole(operand.shape),
        )
        array = optional("zarr", "zarr").create_array(
            self._store,
            name="/".join(parts) or None,
            shape=operand.shape,
            dtype=str if is_text(np.dtype(dtype)) else dtype,
            chunks=tuple(max(1, len(span)) for span in first),
            dimension_names=names,
            attributes=_as_json(attributes),
            zarr_format=3,
            config={"write_empty_chunks": True},  # which spares comparing each chunk with the fill value
        )
        for box, block in contents:
            array[index_of(box)] = block


def _as_json(attributes: Attributes) -> dict[str, Any]:
    """Return the attributes that JSON can hold. netCDF stores a lone number as an array of one."""
    found = {}
    for key, value in attributes.items():
        items = [
            x.decode("utf-8", "replace") if isinstance(x, bytes) else x for x in np.ravel(value).tolist()
        ]
        if all(isinstance(x, str | int | float) for x in items):
            found[key] = items[0] if len(items) == 1 else items
    return found
