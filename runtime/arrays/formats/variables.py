"""Variables whose axes name their dimensions, as in classic netCDF and Zarr, and the metadata they give."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..blocks import Array, blocks, read_block, whole
from ..dtypes import NotAnArray, dtype_name
from ..metadata import Attributes, Dimension, Metadata, text_of, units_of
from .library_array import Fetch, LibraryArray, Stored
from .packing import ENCODING, PACKING, VariableDecoder, decoder_for

# Attributes that no result inherits, since they describe the stored encoding or range.
NOT_CARRIED = frozenset({*ENCODING, "actual_range", "least_significant_digit"})
# Each names other variables, among words that end in a colon, as in "area: cell_area" (CF conventions).
REFERENCES = ("coordinates", "grid_mapping", "ancillary_variables", "cell_measures", "bounds")


class Variable(NamedTuple):
    """An array as it is stored, with what its file says about it."""

    stored: LibraryArray
    dimensions: tuple[str, ...]  # a name for each axis, which is empty if it has none
    attributes: Attributes
    unlimited: frozenset[str] = frozenset()  # the dimensions along which its file can grow


Find = Callable[[str], Variable | None]  # a variable's neighbour by its name; it may raise `NotAnArray`


def decoded(stored: LibraryArray, decoder: VariableDecoder | None) -> LibraryArray:
    """Return a source of the values that a variable's stored numbers stand for."""
    if decoder is None:
        return stored
    operand = stored.operand
    dtype = dtype_name(decoder(np.empty(0, operand.dtype)).dtype, operand.name)
    return replace(
        stored,
        operand=operand._replace(dtype=dtype),
        fetch=partial(_fetch_decoded, stored.fetch, decoder),
        stored=Stored(operand.dtype),
        stored_dtype=operand.dtype,
    )


def _fetch_decoded(fetch: Fetch, decoder: VariableDecoder, slices: tuple[slice, ...]) -> Array:
    return decoder(np.asarray(fetch(slices)))


def carried(attributes: Attributes) -> Attributes:
    """Return the attributes that stay valid when decoded values are written elsewhere."""
    return {key: x for key, x in attributes.items() if key not in NOT_CARRIED}


def is_time(name: str, units: str) -> bool:
    """Return whether a dimension is a time, by its name or by units such as "days since 2000-01-01"."""
    return name.lower() == "time" or " since " in units


def describe(variable: Variable, find: Find) -> Metadata:
    """Return a variable's dimensions, units and attributes."""
    attributes = carried(variable.attributes)
    units = units_of(attributes)
    return Metadata(_axes(variable, find), (units,) if units else (), attributes, is_copy=True)


def _axes(variable: Variable, find: Find) -> tuple[tuple[Dimension, ...], ...]:
    def dimension(name: str, size: int) -> Dimension:
        own = _numeric(find, name)
        grows = name in variable.unlimited
        if own is None or own.dimensions != (name,) or own.stored.operand.shape != (size,):
            return Dimension(name, size, is_time=grows or is_time(name, ""))
        values = read_block(_unpacked(own), whole((size,)))
        is_series = grows or is_time(name, units_of(own.attributes))
        return Dimension(name, size, values, carried(own.attributes), is_series)

    named = zip(variable.dimensions, variable.stored.operand.shape)
    return tuple((dimension(name, size),) if name else () for name, size in named)


def _numeric(find: Find, name: str) -> Variable | None:
    try:
        return find(name)
    except NotAnArray:
        return None


def _unpacked(coordinates: Variable) -> LibraryArray:
    """Return unpacked coordinates. They have no missing values, so only the scale and offset matter."""
    operand = coordinates.stored.operand
    packing = {key: x for key, x in coordinates.attributes.items() if key in PACKING}
    return decoded(coordinates.stored, decoder_for(np.dtype(operand.dtype), packing, operand.name))


def grid_digests(variable: Variable, find: Find) -> dict[str, str]:
    """Return a digest of each variable that the `coordinates` attribute names, such as a 2-D latitude.

    Those of one element, and those that run along a time, are left out: they tell files of a series apart.
    """
    digests = {}
    for name in text_of(variable.attributes, "coordinates").split():
        other = _numeric(find, name)
        is_grid = other and other.dimensions != (name,) and max(other.stored.operand.shape, default=0) > 1
        if other and is_grid and not any(x.is_time for axis in _axes(other, find) for x in axis):
            digests[name] = digest_of(block for _, block in blocks(_unpacked(other)))
    return digests


def digest_of(pieces: Iterable[Array]) -> str:
    """Hash numbers. They are rounded to float32, so that one grid in two precisions has one hash."""
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.astype(np.float32).tobytes())
    return digest.hexdigest()
