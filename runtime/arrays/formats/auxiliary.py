"""Auxiliary coordinates, such as a 2-D latitude: found beside an input, and written beside a result.

They travel with the dimensions of the variable that names them, and a result gets one if it keeps all of that
one's dimensions. One that cannot be read is left out, since the job itself does not need it.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import prod

import numpy as np

from ....planner.errors import EinsumError
from ..blocks import MemoryArray, Source
from ..dtypes import NotAnArray
from ..file_array import FileArray
from ..metadata import MAPPING, ROLES, Attributes, Auxiliary, Metadata, names_like, text_of
from ..views import Selection
from .containers import groups_around, module_of


def names_in(attributes: Attributes, role: str) -> list[str]:
    """Return the variables that an attribute names. Those in "crs: x y" are the words with a colon."""
    words = text_of(attributes, role).split()
    return [x[:-1] for x in words if x.endswith(":")] or words


def places_of(name: str, member: str) -> list[str]:
    """Return where a variable that a member names may be: in its own group, and then in those above it."""
    folders = ("/" + "/".join(x) for x in groups_around(member))
    return [posixpath.normpath(posixpath.join(x, name)) for x in folders]


def auxiliaries_of(
    kind: str, path: str, member: str, metadata: Metadata, only_grids: bool = False
) -> Iterator[Auxiliary]:
    """Yield what the attributes of a variable with this metadata name."""
    # CF recommends that the horizontal dimensions come last.
    plane = tuple(x.name for axis in metadata.dimensions for x in axis if not x.is_time)[-2:]
    for role in ROLES[:1] if only_grids else ROLES:
        for name in names_in(metadata.attributes or {}, role):
            found = (opened_auxiliary(kind, path, x) for x in places_of(name, member))
            own = next(filter(None, found), None)
            if own and own.dimensions != (own.name,) and (own.is_grid or not only_grids):
                yield replace(own, role=role, plane=plane if role == MAPPING else ())


def opened_auxiliary(kind: str, path: str, member: str) -> Auxiliary | None:
    """Return a variable as an auxiliary coordinate, or None if there is none that can be read."""
    module, read_texts = module_of(kind), None
    with suppress(EinsumError):
        try:
            values = module.open_member(path, member, f"{path}:{member}")
        except NotAnArray:
            texts = module.texts_of(path, member)
            values = texts and MemoryArray(np.arange(prod(texts.shape)).reshape(texts.shape))
            read_texts = texts and cache(texts.read)
        if values is not None:
            metadata = module.metadata_of(path, member, values.operand.shape)
            return replace(_as_auxiliary(posixpath.basename(member), values, metadata), read_texts=read_texts)
    return None


def _as_auxiliary(name: str, values: Source, metadata: Metadata) -> Auxiliary:
    axes = metadata.dimensions
    # Those of one element, and those that run along a time, tell the files of a series apart.
    is_grid = prod(values.operand.shape) > 1 and not any(x.is_time for axis in axes for x in axis)
    names = tuple(axis[0].name if axis else "" for axis in axes)
    return Auxiliary(name, names, values, metadata.attributes or {}, is_grid)


def _fitting(metadata: Metadata, names: Sequence[str]) -> Iterator[Auxiliary]:
    """Yield a result's auxiliary coordinates, on its dimensions' `names` and in their order, as CDO needs.

    As in xarray, a name on which two inputs disagree is left out.
    """
    holders: dict[Auxiliary, list[tuple[str, int]]] = {x: [] for x in metadata.scalars}
    for axis, dimensions in enumerate(metadata.dimensions):
        for dimension in dimensions:
            for auxiliary in dimension.auxiliaries:
                holders.setdefault(auxiliary, []).append((dimension.name, axis))
    by_name: dict[tuple[str, str], list[Auxiliary]] = defaultdict(list)
    for auxiliary, held in holders.items():
        found = [{axis for name, axis in held if name == x} for x in auxiliary.dimensions]
        axes = [min(x) for x in found if len(x) == 1]
        if len({names[axis] for axis in axes}) == len(found) and dict(held).keys() >= {*auxiliary.plane}:
            order = sorted(range(len(axes)), key=axes.__getitem__)
            values = Selection(auxiliary.values, list(map(range, auxiliary.values.operand.shape)), order)
            dimensions_here = tuple(names[axis] for axis in sorted(axes))
            by_name[auxiliary.role, auxiliary.name].append(
                replace(auxiliary, dimensions=dimensions_here, values=values)
            )
    for first, *others in by_name.values():
        if all(map(first.is_like, [first, *others])):  # which it is not to itself, if it cannot be read
            yield first


class AuxiliaryWriter:
    """Adds auxiliary coordinates to a group of a new file, each once for all the variables that share it."""

    def __init__(
        self,
        is_free: Callable[[str], bool],
        result_named: Callable[[str], FileArray | None],
        write: Callable[[str, Auxiliary], None],
    ) -> None:
        """Take functions of a name: whether it is unused, the result that has it, and one that writes."""
        self._is_free, self._result_named, self._write = is_free, result_named, write
        self._known: dict[str, Auxiliary] = {}  # what has each name: one that was written here, or a result

    def add(self, metadata: Metadata, dimensions: Sequence[str]) -> dict[str, str]:
        """Find or write those of a result with these dimensions, and return the attributes that name them."""
        named: dict[str, list[str]] = defaultdict(list)
        for auxiliary in _fitting(metadata, dimensions):
            named[auxiliary.role].append(self._name_for(auxiliary))
        return {role: " ".join(x) for role, x in named.items() if role != MAPPING or len(x) == 1}

    def _name_for(self, auxiliary: Auxiliary) -> str:
        def serves(name: str) -> bool:
            if name not in self._known:
                if result := self._result_named(name):
                    self._known[name] = _as_auxiliary(name, result, result.metadata)
                elif self._is_free(name):
                    self._known[name] = auxiliary
                    self._write(name, auxiliary)
            return name in self._known and auxiliary.is_like(self._known[name])

        return next(filter(serves, names_like(auxiliary.name)))
