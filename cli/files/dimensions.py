"""Tracks an input's dimensions through its glob and its indices, and checks that arrays agree in them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product

from ...planner.errors import EinsumError
from ...runtime.arrays.formats.auxiliary import auxiliaries_of
from ...runtime.arrays.formats.containers import WITH_DIMENSIONS, module_of
from ...runtime.arrays.metadata import Auxiliary, Dimension, Metadata
from ...runtime.arrays.views import AxisIndex, Selection
from .indices import picks_in
from .origins import FileMember, Origin

AxisDimensions = tuple[tuple[Dimension, ...], ...]


def metadata_of(origin: Origin) -> Metadata:
    """Return what an input's files say about it. Only HDF5, netCDF and Zarr say anything."""
    if not origin.members or any(x.kind not in WITH_DIMENSIONS for x in origin.members):
        return Metadata()
    described = [_of_member(x) for x in origin.members]
    axes, shape = described[0].dimensions, origin.members[0].operand.shape
    auxiliaries = [x for x in _auxiliaries_of(origin.members[0], described[0]) if _lies_along(x, axes)]
    if origin.is_stack:
        axes = ((), *map(_shared, zip(*(x.dimensions for x in described))))
        shape = (len(described), *shape)
        auxiliaries = _shared_auxiliaries(auxiliaries, zip(origin.members[1:], described[1:]))
    for picks, remaining in picks_in(origin.block, shape, "") if origin.block is not None else ():
        by_name = {y.name: x for x, axis in zip(picks, axes) for y in axis}
        auxiliaries = [_picked(x, by_name) for x in auxiliaries]
        picked = [
            () if isinstance(x, int) else tuple(y.picked(x) for y in axis) for x, axis in zip(picks, axes)
        ]
        axes = tuple(picked[axis] for axis in remaining)
    axes = tuple(tuple(replace(x, auxiliaries=tuple(auxiliaries)) for x in axis) for axis in axes)
    return described[0]._replace(
        dimensions=axes, scalars=tuple(x for x in auxiliaries if not (x.dimensions or x.plane))
    )


def _of_member(member: FileMember) -> Metadata:
    metadata: Metadata = module_of(member.kind).metadata_of(member.path, member.name, member.operand.shape)
    return metadata


def _auxiliaries_of(member: FileMember, metadata: Metadata, only_grids: bool = False) -> Iterator[Auxiliary]:
    return auxiliaries_of(member.kind, member.path, member.name, metadata, only_grids)


def _lies_along(auxiliary: Auxiliary, axes: AxisDimensions) -> bool:
    """Return whether exactly one of a variable's axes has each of an auxiliary's dimensions, in its size."""
    sizes = [[x.size for axis in axes for x in axis if x.name == name] for name in auxiliary.dimensions]
    return sizes == [[size] for size in auxiliary.values.operand.shape]


def _shared_auxiliaries(
    own: list[Auxiliary], others: Iterable[tuple[FileMember, Metadata]]
) -> list[Auxiliary]:
    """Return those of a stack's first layer that hold for all."""
    for member, metadata in others:
        found = {x.name: x for x in _auxiliaries_of(member, metadata)} if own else {}
        own = [x for x in own if x.name in found and x.is_like(found[x.name])]
    return own


def _picked(auxiliary: Auxiliary, by_dimension: Mapping[str, AxisIndex]) -> Auxiliary:
    picks = [by_dimension[x] for x in auxiliary.dimensions]
    axes = [axis for axis, x in enumerate(picks) if not isinstance(x, int)]
    dimensions = tuple(auxiliary.dimensions[axis] for axis in axes)
    return replace(auxiliary, dimensions=dimensions, values=Selection(auxiliary.values, picks, axes))


def _shared(layers: Sequence[tuple[Dimension, ...]]) -> tuple[Dimension, ...]:
    """Return the dimension of a stack's axis. It has coordinates only if all files agree on them."""
    known = [x for layer in layers for x in layer]
    if all(x.has_coordinates_of(known[0]) for x in known):
        return tuple(known[:1])
    return (replace(known[0], coordinates=None, attributes={}, is_whole=False),)


def require_aligned(members: Sequence[FileMember], pattern: str) -> None:
    """Raise an error if members to be stacked differ in their dimensions, coordinates or units."""

    def error(difference: str) -> EinsumError:
        return EinsumError(f"cannot stack {pattern}: {difference}; align the files first")

    first: dict[int, tuple[Dimension, str]] = {}  # by axis, with the member that has it
    first_with_coordinates: dict[int, tuple[Dimension, str]] = {}
    grids: dict[str, tuple[str | None, str]] = {}  # the digests of auxiliary coordinates, likewise
    units: tuple[str, str] | None = None  # likewise
    for member in members:
        here, metadata = member.operand.name, _of_member(member)
        for own_units in metadata.units:
            expected, there = units = units or (own_units, here)
            if own_units != expected:
                raise error(f"the units are {own_units!r} in {here}, but {expected!r} in {there}")
        for axis, found in enumerate(metadata.dimensions):
            for own in found:
                other, there = first.setdefault(axis, (own, here))
                if own.name != other.name:
                    raise error(
                        f"axis {axis} is the dimension {own.name} in {here}, but {other.name} in {there}"
                    )
                if own.coordinates is not None:
                    other, there = first_with_coordinates.setdefault(axis, (own, here))
                    if not (own.has_coordinates_of(other) or _continues(own, other)):
                        raise error(f"the coordinates of {own.name} differ between {there} and {here}")
        for grid in _auxiliaries_of(member, metadata, only_grids=True):
            rounded = grid.digests and grid.digests.rounded
            digest, there = grids.setdefault(grid.name, (rounded, here))
            if rounded != digest:
                raise error(f"the coordinates {grid.name} differ between {there} and {here}")


def require_same_axes(result: Metadata, block: Origin, name: str) -> None:
    """Raise an error if a result is transposed, or on another grid, relative to the block that it replaces.

    A block keeps its array's dimensions. A dimension that the block lacks is allowed, since it may be the
    block's own under another name. So is a slice with other coordinates, since it is moved on purpose.
    """
    axes = metadata_of(block).dimensions
    names = {x.name for axis in axes for x in axis}
    for axis, (found, own) in enumerate(zip(result.dimensions, axes)):
        for new, old in product(found, own):
            if new.name != old.name and new.name in names:
                raise EinsumError(
                    f"cannot write {name}: its axis {axis} is the dimension {old.name}, but the result's is "
                    f"{new.name}; check the order of the labels"
                )
            if new.name == old.name and new.is_whole and old.is_whole and not new.is_like(old):
                raise EinsumError(
                    f"cannot write {name}: the result has other coordinates of {old.name}; align the two"
                )


def _continues(one: Dimension, other: Dimension) -> bool:
    """Return whether they are different parts of a series: single levels, or periods that share no time."""
    assert one.coordinates is not None and other.coordinates is not None
    is_apart = one.epoch != other.epoch or set(one.coordinates.flat).isdisjoint(other.coordinates.flat)
    return one.size == 1 or (one.is_time and is_apart)
