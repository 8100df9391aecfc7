"""Which modes run along each side of a transpose's tile, and how long the sides are."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from ...planner.dtypes import itemsize
from ..builder import Builder
from ..choice import Tile
from ..gpu import WARP
from ..modes import PAIR, PAIR_OUT, Tensor

RUN = 32  # elements that a tile should hold contiguously on each side: one for each thread of a warp
_LONG_AXIS = 256  # an axis takes more modes until it is this long, and so wastes little of its last tile
REST, Y, X, Z = range(4)  # places in `Axes`, and in the kernel's views

# 64 x 64 with 8 warps was within 1% of the prototype's best tile over the ttc suite, which is float32.
WARPS = 8
_AREA = 64 * 64
_NARROW_AREA = 2 * _AREA  # for elements of 1 or 2 bytes; not measured
_LEAST_WARP_AREA = 4 * WARP  # a smaller tile gets fewer warps; not measured


class Axes(NamedTuple):
    """The modes along each side of a tile, fastest first, and the rest, of which a block has one index.

    With every extent 1000, `abc->cba` in C order has c as x, a as y, and b as the rest. `abc->bac` copies
    whole rows: c is z, a is y, there is no x, and b is the rest.
    """

    rest: list[int]
    y: list[int]  # fast in the target
    x: list[int]  # fast in the source
    z: list[int]  # fast in both
    padded: int | None = None  # Y, X or Z, if it ends the target's row and so can write the padding

    def unused(self, modes: Iterable[int]) -> list[int]:
        """Those that no side of the tile has."""
        return [mode for mode in modes if mode not in self.y + self.x + self.z]


class Row(NamedTuple):
    """The fastest modes of a packed target, and the scalars from one such row to the next."""

    modes: list[int]
    pitch: int


def axes_for(
    builder: Builder, source: Tensor, target: Tensor, modes: Sequence[int], paired: bool, row: Row | None
) -> Axes:
    """A `PairRewrite` needs z to be the halves of a number and no more, which `paired` asks for."""

    def extended(start: list[int], others: list[int], wanted: int) -> list[int]:
        """`start`, and as many of the others as it takes to have `wanted` indices."""
        found = start[:]
        for mode in others:
            if builder.size(found) >= wanted:
                break
            found.append(mode)
        return found

    by_source, by_target = source.fastest_first(modes), target.fastest_first(modes)
    read, written = extended([], by_source, RUN), extended([], by_target, RUN)
    if row and row.pitch > builder.size(row.modes):
        written = [mode for mode in written if mode in row.modes]  # a run of stores ends at the padding
    common = [PAIR, PAIR_OUT] if paired else written
    z = [mode for mode in read if mode in common]
    x = [mode for mode in read if mode not in z]
    y = [mode for mode in written if mode not in read]
    axes = Axes([], y, x, z)
    if row:
        axes = _with_whole_row(builder, axes, row, paired)

    if axes.x and axes.padded != X:
        axes = axes._replace(x=extended(axes.x, axes.unused(by_source), _LONG_AXIS))
    if axes.padded != Y:
        axes = axes._replace(y=extended(axes.y, axes.unused(by_target), _LONG_AXIS))
    return axes._replace(rest=axes.unused(by_target))


def _with_whole_row(builder: Builder, axes: Axes, row: Row, paired: bool) -> Axes:
    """Let one axis, after what z has of it, run along all of the target's row. Its stores are then wide
    and include the padding. No axis can where the source is fastest along a slow mode of the row."""

    def completed(own: list[int], below: list[int]) -> list[int] | None:
        """An axis's modes with the rest of the row, if it and the faster modes `below` begin the row."""
        start = below + own
        missing = row.modes[len(start) :]
        begins_row = bool(own) and start + missing == row.modes
        available = axes.unused(missing) == missing
        whole_steps = row.pitch % builder.size(below) == 0  # the axis can end where the padding does
        return own + missing if begins_row and available and whole_steps else None

    in_z = [mode for mode in axes.z if mode in row.modes]
    if y := completed(axes.y, below=in_z):
        return axes._replace(y=y, padded=Y)
    if x := completed(axes.x, below=in_z):
        return axes._replace(x=x, padded=X)
    if not paired and (z := completed(axes.z, below=[])):
        return axes._replace(z=z, padded=Z)
    return axes


def tile_for(sizes: Sequence[int], dtype: str, scale: float = 1, warps: int = WARPS) -> Tile:
    """For axes y, x and z of these sizes, with `scale` times the usual area.

    The shortest side is doubled, again and again. Each first grows to hold its axis, or a run of it. Long
    axes then take all the area that is left, whatever their size, so that other sizes get the same tile.
    """
    area = int(scale * (_NARROW_AREA if itemsize(dtype) <= 2 else _AREA))
    sides = [1, 1, 1]
    for longest in (RUN, area):
        limits = [longest if size >= RUN else size for size in sizes]
        while prod(sides) < area:
            growing = [i for i in (2, 1, 0) if sides[i] < limits[i]]  # in a tie, z comes first and y last
            if not growing:
                break
            shortest = min(growing, key=lambda i: sides[i])
            sides[shortest] *= 2
    y, x, z = sides
    return Tile(y, x, z, max(1, min(warps, y * x * z // _LEAST_WARP_AREA)))
