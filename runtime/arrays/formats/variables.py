"""Variables whose axes name their dimensions, as in classic netCDF and Zarr, and the metadata they give."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..blocks import Array, Source, blocks, read_block, whole
from ..dtypes import NotAnArray, dtype_name
from ..metadata import Attributes, Dimension, Metadata, Texts, units_of
from .library_array import Fetch, LibraryArray, Stored
from .packing import ENCODING, PACKING, VariableDecoder, decoder_for

# Attributes that no result inherits, since they describe the stored encoding or range.
NOT_CARRIED = frozenset({*ENCODING, "actual_range", "least_significant_digit", "_Encoding"})


class Variable(NamedTuple):
    """An array as it is stored, with what its file says about it."""

    stored: LibraryArray | Texts
    dimensions: tuple[str, ...]  # a name for each axis, which is empty if it has none
    attributes: Attributes
    unlimited: frozenset[str] = frozenset()  # the dimensions along which its file can grow

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape if isinstance(self.stored, Texts) else self.stored.operand.shape

    def numbers(self, name: str) -> LibraryArray:
        """Return its stored numbers, or raise `NotAnArray` under this name if it holds text."""
        if isinstance(self.stored, Texts):
            raise NotAnArray(f"{name} holds text, not numbers")
        return self.stored


Find = Callable[[str], Variable | None]  # a variable's neighbour by its name; it may raise `NotAnArray`


def texts_in(find: Find, name: str) -> Texts | None:
    """Return a variable's text, or None if there is no such variable or it holds something else."""
    variable = _readable(find, name)
    return variable.stored if variable and isinstance(variable.stored, Texts) else None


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


def has_number(stored: Source, number: int) -> bool:
    """Return whether an array holds a number that marks a gap. Only reading all of it can tell."""
    return any((block == number).any() for _, block in blocks(stored))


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
        own = _readable(find, name)
        grows = name in variable.unlimited
        if own is None or own.dimensions != (name,) or own.shape != (size,):
            return Dimension(name, size, is_time=grows or is_time(name, ""))
        is_series = grows or is_time(name, units_of(own.attributes))
        return Dimension(name, size, _coordinates_in(own), carried(own.attributes), is_series)

    named = zip(variable.dimensions, variable.shape)
    return tuple((dimension(name, size),) if name else () for name, size in named)


def _readable(find: Find, name: str) -> Variable | None:
    try:
        return find(name)
    except NotAnArray:
        return None


def _coordinates_in(variable: Variable) -> Array:
    """Return unpacked coordinates. They have no missing values, so only the scale and offset matter."""
    stored = variable.stored
    if isinstance(stored, Texts):
        return stored.read()
    packing = {key: x for key, x in variable.attributes.items() if key in PACKING}
    decoder = decoder_for(np.dtype(stored.operand.dtype), packing, stored.operand.name)
    return read_block(decoded(stored, decoder), whole(variable.shape))
