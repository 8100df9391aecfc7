"""What a file says about an array beside its numbers: its dimensions, its units and its other attributes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ...planner.errors import EinsumError
from .blocks import Array

Attributes = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Dimension:
    """A named axis, such as netCDF's `lat`, with its coordinates if it has any."""

    name: str
    size: int
    coordinates: Array | None = None
    attributes: Attributes = field(default_factory=dict)  # of the coordinates
    is_time: bool = False  # a time or an unlimited dimension, along which a series of files continues
    is_whole: bool = True  # whether it has every index that it had in its file, in that order

    def picked(self, indices: Sequence[int]) -> "Dimension":
        """Return the part of this dimension that a slice or a list selects."""
        if list(indices) == list(range(self.size)):
            return self
        coordinates = None if self.coordinates is None else self.coordinates[list(indices)]
        return replace(self, size=len(indices), coordinates=coordinates, is_whole=False)

    def is_like(self, other: "Dimension") -> bool:
        """Return whether both can label one axis. Times may differ, as in one year minus another."""
        both_times = self.is_time and other.is_time
        return self.name == other.name and (both_times or self.size == 1 or self.has_coordinates_of(other))

    def has_coordinates_of(self, other: "Dimension") -> bool:
        """Return whether the coordinates are equal, where both have any, to the narrower float's digits."""
        pair = [x for x in (self.coordinates, other.coordinates) if x is not None]
        if len(pair) < 2:
            return True
        if self.is_time and self.epoch != other.epoch:
            return False
        if all(x.dtype.kind == "f" for x in pair):
            narrower = min((x.dtype for x in pair), key=lambda dtype: dtype.itemsize)
            return np.array_equal(pair[0].astype(narrower), pair[1].astype(narrower), equal_nan=True)
        return np.array_equal(pair[0], pair[1])

    @property
    def epoch(self) -> str:
        """The units of a time, such as "days since 2000-01-01"."""
        return units_of(self.attributes)


class Metadata(NamedTuple):
    """The dimensions, units and attributes of an input, or those that a result inherits from its inputs."""

    # For each axis, the dimensions that its label has in the inputs. Empty if nothing is known of any axis.
    dimensions: tuple[tuple[Dimension, ...], ...] = ()
    units: tuple[str, ...] = ()  # of each factor that has any
    attributes: Attributes | None = None  # of its only input variable, if it is linear in that variable
    is_copy: bool = False  # whether its elements are that variable's, perhaps in another order
    file_attributes: Attributes | None = None  # for the file that it is written to, if that is a new one


def require_one_dimension_each(metadata: Metadata, name: str, file_format: str) -> None:
    """Raise an error if an axis of a result has two dimensions that differ, of which a file can give one."""
    for axis, dimensions in enumerate(metadata.dimensions):
        for one, other in pairwise(dimensions):
            if not one.is_like(other):
                both = f"{one.name} and {other.name}"
                both = f"{one.name} with two sets of coordinates" if one.name == other.name else both
                raise EinsumError(
                    f"cannot write {name}: its axis {axis} would be the dimension {both}; "
                    f"check the order of the labels, or write to a file that is not {file_format}"
                )


def text_of(attributes: Attributes, key: str) -> str:
    """Return an attribute's text, however its writer stored the string, or "" if there is none."""
    text = next(iter(np.ravel(attributes.get(key, ""))), "")
    return text.decode("utf-8", "surrogateescape") if isinstance(text, bytes) else str(text)


def units_of(attributes: Attributes) -> str:
    """Return the `units` attribute, or "" for a dimensionless quantity."""
    units = text_of(attributes, "units")
    return "" if units == "1" else units
