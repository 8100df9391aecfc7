"""Auxiliary coordinates, such as a 2-D latitude: found beside an input, and chosen for a result.

They travel with the dimensions of the variable that names them. A result gets those that all its own have.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..blocks import MemoryArray
from ..dtypes import NotAnArray
from ..metadata import Attributes, Auxiliary, Metadata, names_like, text_of
from .containers import module_of, path_parts

ROLES = ("coordinates", "grid_mapping")  # the attributes that name them (CF conventions)


def auxiliaries_of(kind: str, path: str, member: str, attributes: Attributes) -> list[Auxiliary]:
    """Return what a variable's attributes name, in its own group or else in the nearest one above it."""
    found, groups = [], path_parts(member)[:-1]
    named = [(x, name) for x in ROLES for name in text_of(attributes, x).split()]
    for role, name in named:
        places = [[*groups[:depth], name] for depth in range(len(groups), -1, -1)]
        own = next(filter(None, (_opened(kind, path, "/".join(x), role) for x in places)), None)
        if own and own.dimensions != (own.name,):  # which would be a dimension's own coordinates
            found.append(own)
    return found


def _opened(kind: str, path: str, member: str, role: str) -> Auxiliary | None:
    module, values = module_of(kind), None
    if (texts := module.texts_of(path, member)) is not None:
        values, texts = MemoryArray(np.arange(texts.size).reshape(texts.shape)), texts.ravel()
    else:
        with suppress(NotAnArray):
            values = module.open_member(path, member, f"{path}:{member}")
    if values is None:
        return None
    shape = values.operand.shape
    axes, _, attributes, *_ = module.metadata_of(path, member, shape)
    # Those of one element, and those that run along a time, tell the files of a series apart.
    is_grid = prod(shape) > 1 and not any(x.is_time for axis in axes for x in axis)
    names = tuple(axis[0].name if axis else "" for axis in axes)
    return Auxiliary(path_parts(member)[-1], role, names, values, texts, attributes, is_grid)


def _fitting(metadata: Metadata) -> Iterator[tuple[Auxiliary, list[int]]]:
    """Yield a result's auxiliary coordinates, each with the result's axis for each of its own.

    As in xarray, a name that two inputs give different values is left out.
    """
    holders: dict[Auxiliary, list[tuple[str, int]]] = defaultdict(list)
    for axis, dimensions in enumerate(metadata.dimensions):
        for dimension in dimensions:
            for auxiliary in dimension.auxiliaries:
                holders[auxiliary].append((dimension.name, axis))
    by_name: dict[str, list[tuple[Auxiliary, list[int]]]] = defaultdict(list)
    for auxiliary, held in holders.items():
        axes = [[axis for name, axis in held if name == x] for x in auxiliary.dimensions]
        if all(len(x) == 1 for x in axes) and len({x[0] for x in axes}) == len(axes):
            by_name[auxiliary.name].append((auxiliary, [x[0] for x in axes]))
    for (first, own), *others in by_name.values():
        if all((x.digest, axes) == (first.digest, own) for x, axes in others):
            yield first, own


class AuxiliaryWriter:
    """Adds auxiliary coordinates to one group of a new file, each once for all the results that share it."""

    def __init__(
        self, is_free: Callable[[str], bool], write: Callable[[str, Auxiliary, list[Any]], None]
    ) -> None:
        """Take a test for an unused name, and a function that writes values under one, on some dimensions."""
        self._is_free, self._write = is_free, write
        self._names: dict[Hashable, str] = {}

    def add(self, metadata: Metadata, dimensions: Sequence[Hashable]) -> dict[str, str]:
        """Write those of a result with these dimensions here, and return the attributes that name them."""
        named: dict[str, list[str]] = defaultdict(list)
        for auxiliary, axes in _fitting(metadata):
            own = [dimensions[axis] for axis in axes]
            key = auxiliary.name, auxiliary.digest, *own
            if key not in self._names:
                self._names[key] = next(filter(self._is_free, names_like(auxiliary.name)))
                self._write(self._names[key], auxiliary, own)
            named[auxiliary.role].append(self._names[key])
        return {role: " ".join(x) for role, x in named.items() if role == "coordinates" or len(x) == 1}
