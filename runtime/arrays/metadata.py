"""What a file says about an array beside its numbers: its dimensions, its units and its other attributes."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ...planner.errors import EinsumError
from ...planner.fork_safety import cached_property
from ...planner.memory.stage import Box
from .blocks import Array, Source, pieces, read_block, whole
from .dtypes import numpy_dtype

Attributes = Mapping[str, Any]

MAPPING = "grid_mapping"  # the attribute that names a projection (CF conventions)
ROLES = ("coordinates", MAPPING)  # the attributes that name auxiliary coordinates
# Each names other variables, among words that end in a colon, as in "area: cell_area".
REFERENCES = (*ROLES, "ancillary_variables", "cell_measures", "bounds")


class Digests(NamedTuple):
    """Two hashes of an array's values."""

    exact: str
    rounded: str  # with fractions rounded to float32, so that one grid has one hash in either precision


@dataclass(frozen=True, eq=False)
class Auxiliary:
    """A variable that another's attribute names: a 2-D latitude, a station's name, a height, a projection."""

    name: str
    dimensions: tuple[str, ...]
    values: Source  # if it is text, each element's position among the texts
    attributes: Attributes
    is_grid: bool  # whether the files of a series must agree on it
    role: str = ""  # the attribute that names it
    plane: tuple[str, ...] = ()  # of a projection, the dimensions that it describes
    read_texts: Callable[[], Array] | None = None

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object) if self.read_texts else numpy_dtype(self.values.operand.dtype)

    def blocks(self) -> Iterator[tuple[Box, Array]]:
        """Yield its numbers or its texts in C order, a piece at a time."""
        operand = self.values.operand
        for box, _, _ in pieces(whole(operand.shape), operand._replace(order=())):
            block = read_block(self.values, box)
            yield box, np.asarray(self.read_texts().ravel()[block], object) if self.read_texts else block

    @cached_property
    def digests(self) -> Digests | None:
        """The hashes of its values, or None if they cannot be read."""
        exact, rounded = hashlib.sha256(), hashlib.sha256()
        try:
            for _, block in self.blocks():
                spelled = (ascii(block.tolist()).encode(),) * 2 if self.read_texts else _two_precisions(block)
                exact.update(spelled[0])
                rounded.update(spelled[1])
        except EinsumError:
            return None
        return Digests(exact.hexdigest(), rounded.hexdigest())

    def is_like(self, other: "Auxiliary") -> bool:
        """Return whether the two say the same on the same axes, to the narrower float's digits."""
        is_mapping = self.role == MAPPING  # whose attributes say all, and whose value says nothing
        keys = {*self.attributes, *other.attributes} - {*REFERENCES} if is_mapping else ("units", "calendar")
        own, theirs = (
            (x.dimensions, x.values.operand.shape, [_spelled(x.attributes.get(key, "")) for key in keys])
            for x in (self, other)
        )
        if own != theirs or self.digests is None or other.digests is None:
            return False
        if np.dtype(np.float32) in (self.dtype, other.dtype):
            return is_mapping or self.digests.rounded == other.digests.rounded
        return is_mapping or self.digests.exact == other.digests.exact


def _two_precisions(block: Array) -> tuple[bytes, bytes]:
    """Return numbers in float64, and the same with those rounded that are not whole, as an ID is."""
    wide = block.real.astype(np.float64)
    with np.errstate(over="ignore"):
        return wide.tobytes(), np.where(wide == np.floor(wide), wide, wide.astype(np.float32)).tobytes()


def _spelled(attribute: Any) -> list[str]:
    """Return an attribute's items as text, which is equal however a file stores them, and for NaN."""
    return list(map(_as_text, np.ravel(attribute).tolist()))


@dataclass(frozen=True, eq=False)
class Dimension:
    """A named axis, such as netCDF's `lat`, with its coordinates if it has any."""

    name: str
    size: int
    coordinates: Array | None = None  # numbers, or as `as_texts` gives them
    attributes: Attributes = field(default_factory=dict)  # of the coordinates
    is_time: bool = False  # a time or an unlimited dimension, along which a series of files continues
    is_whole: bool = True  # whether it has every index that it had in its file, in that order
    auxiliaries: tuple[Auxiliary, ...] = ()  # all those of the variable that it came with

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
    scalars: tuple[Auxiliary, ...] = ()  # its inputs' auxiliary coordinates that have no dimension

    @property
    def auxiliaries(self) -> list[Auxiliary]:
        """Those that came with its inputs, whether or not it has their dimensions."""
        return [*self.scalars, *(y for axis in self.dimensions for x in axis for y in x.auxiliaries)]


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


def names_like(name: str) -> Iterator[str]:
    """Return the names to try for something whose own may be taken: lat, lat_2, lat_3 and so on."""
    return chain([name], (f"{name}_{n}" for n in count(2)))


def as_texts(stored: Array, has_length_axis: bool) -> Array:
    """Return stored text as an array of `str` objects. netCDF's `char` has a last axis along each string."""
    if has_length_axis and stored.ndim:
        rows = stored.reshape(prod(stored.shape[:-1]), stored.shape[-1])
        stored = np.array([x.tobytes() for x in rows], object).reshape(stored.shape[:-1])
    texts = [x.decode("utf-8", "backslashreplace") if isinstance(x, bytes) else str(x) for x in stored.flat]
    return np.array([x.partition("\0")[0] for x in texts], object).reshape(stored.shape)


class Texts(NamedTuple):
    """An array of text, which is no operand but may label one."""

    shape: tuple[int, ...]
    read: Callable[[], Array]  # as `as_texts` gives it


def is_text(dtype: np.dtype[Any]) -> bool:
    """Return whether this is the dtype that `as_texts` gives. h5py's other objects have `metadata`."""
    return dtype.kind == "O" and not dtype.metadata


def without_references(attributes: Attributes) -> dict[str, Any]:
    return {key: x for key, x in attributes.items() if key not in REFERENCES}


def text_of(attributes: Attributes, key: str) -> str:
    """Return an attribute's text, however its writer stored the string, or "" if there is none."""
    return _as_text(next(iter(np.ravel(attributes.get(key, ""))), ""))


def _as_text(item: Any) -> str:
    return item.decode("utf-8", "surrogateescape") if isinstance(item, bytes) else str(item)


def units_of(attributes: Attributes) -> str:
    """Return the `units` attribute, or "" for a dimensionless quantity."""
    units = text_of(attributes, "units")
    return "" if units == "1" else units
