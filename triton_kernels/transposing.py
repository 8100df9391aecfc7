"""Launches of the transpose kernel: copies, casts, and packing for the matmul."""

from collections.abc import Sequence
from typing import NamedTuple

from ..planner.contraction import Contraction
from ..planner.dtypes import is_complex, itemsize
from .choice import Choice, Tile
from .launch import Launch, Mode, Type, Variable, View, variable
from .views import PAIR, PAIR_OUT, Builder, Order, Tensor, ceil_div, power_of_two, scalars, size_of, view

_RUN = 32  # elements that a tile should hold contiguously on each side
_BITS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


class Twist(NamedTuple):
    """A rewriting of a complex number's halves: exchange them, then negate each."""

    exchange: bool = False
    negate_first: bool = False
    negate_second: bool = False


class Tiling(NamedTuple):
    y: int
    x: int
    z: int
    tiles_y: Variable
    tiles_x: Variable | int
    tiles_z: Variable | int
    index_type: Type


class Planes(NamedTuple):
    peaks: View
    pitch: Variable  # from the high plane to the low
    end: bool = True


def choices(contraction: Contraction) -> list[Choice]:
    """The default first."""
    source, target, modes, twists = _sides(contraction)
    _, *groups = _groups(Builder(contraction), source, target, modes, bool(twists))
    shapes = ((1, 8), (1, 4), (0.25, 4), (0.5, 4), (2, 8))
    return [Choice("transpose", _tile(groups, source, scale, warps)) for scale, warps in shapes]


def lower(builder: Builder, contraction: Contraction, choice: Choice) -> None:
    source, target, modes, twists = _sides(contraction)
    transpose(builder, source, target, modes, twists, tile=choice.tile)


def _sides(contraction: Contraction) -> tuple[Tensor, Tensor, list[int], list[Twist]]:
    (operand,), output = contraction.operands, contraction.output
    if operand.dtype == output.dtype == "complex64" and not operand.conjugate and operand.alignment >= 8:
        operand, output = operand._replace(dtype="int64"), output._replace(dtype="int64")
    modes = [*contraction.kept, *[PAIR] * is_complex(operand.dtype)]
    twists = [Twist(negate_second=True)] * operand.conjugate
    return scalars(operand, 0), scalars(output, 1), modes, twists


def _groups(
    builder: Builder, source: Tensor, target: Tensor, modes: Sequence[int], paired: bool
) -> tuple[Order, Order, Order, Order]:
    """Split modes into the rest, y, x and z.

    x holds modes that are fast in the source, y those that are fast in the target, and z those that are
    fast in both. A twist needs z to be the halves of a number and no more.
    """

    def leading(start: list[int], others: list[int], wanted: int) -> list[int]:
        found = start[:]
        for mode in others:
            if size_of(builder.order(found)) >= wanted:
                break
            found.append(mode)
        return found

    by_source, by_target = source.fastest_first(modes), target.fastest_first(modes)
    read, written = leading([], by_source, _RUN), leading([], by_target, _RUN)
    z = [mode for mode in read if (mode in (PAIR, PAIR_OUT) if paired else mode in written)]
    x = [mode for mode in read if mode not in z]
    y = [mode for mode in written if mode not in z + x]
    # Longer axes waste less of their last tile.
    if x:
        x = leading(x, [mode for mode in by_source if mode not in z + x + y], 256)
    y = leading(y, [mode for mode in by_target if mode not in z + x + y], 256)
    rest = [mode for mode in by_target if mode not in z + x + y]
    return builder.order(rest), builder.order(y), builder.order(x), builder.order(z)


def _tile(groups: Sequence[Order], source: Tensor, scale: float = 1, warps: int = 8) -> Tile:
    """64 x 64 with 8 warps was within 1% of the best tile over the ttc suite on an H200."""
    area = int(scale * (8192 if itemsize(source.dtype) <= 2 else 4096))
    sizes = [size_of(order) for order in groups]
    sides = [1, 1, 1]
    # Double the sides in turn while their axes are longer. Long axes take all the area that short ones
    # leave, whatever their exact size, so that other sizes get the same tile.
    for cap in (32, area):
        while room := [i for i in (2, 1, 0) if sides[i] < (cap if sizes[i] >= 32 else sizes[i])]:
            if sides[0] * sides[1] * sides[2] >= area:
                break
            sides[min(room, key=sides.__getitem__)] *= 2
    threads = power_of_two(sides[0] * sides[1] * sides[2]) // 128
    return Tile(sides[0], sides[1], sides[2], max(1, min(warps, threads)))


def _broadcast(full: View) -> View:
    return full._replace(axes=tuple(axis._replace(used=axis.modes != (Mode(0),)) for axis in full.axes))


def transpose(
    builder: Builder,
    source: Tensor,
    target: Tensor,
    modes: Sequence[int],
    twists: Sequence[Twist] = (),
    twist_pitch: int = 0,
    planes: tuple[Tensor, int] | None = None,
    tile: Tile | None = None,
    name: str = "transpose",
) -> None:
    """Copy `source` to `target`: once for each twist, if any, `twist_pitch` scalars apart.

    `planes` has the rows' peak exponents and the distance between two planes of float16.
    """
    name = f"{name}_{source.dtype}"
    if source.dtype == target.dtype and not twists:  # move bits, so that no NaN is touched
        source, target = (x._replace(dtype=_BITS[itemsize(x.dtype)]) for x in (source, target))
    orders = _groups(builder, source, target, modes, bool(twists))
    tile = tile or _tile(orders[1:], source)
    tiles = [ceil_div(size_of(order), side) for order, side in zip(orders[1:], tile)]
    tiles_x, tiles_z = (
        variable(count) if size_of(order) >= 32 or count > 1 else 1
        for count, order in zip(tiles[1:], orders[2:])
    )
    index = builder.index_type([source, target], orders, copies=2 if planes else 1)
    written = view(target, orders, unmasked=[0])
    fastest = target.fastest_first(part.mode for part in (*orders[2], *orders[1]))[:1]
    width = written.pointer.multiple // itemsize(target.dtype)
    arguments = (
        view(source, orders, unmasked=[0]),
        written._replace(flipped=bool(orders[2]) and fastest != [orders[2][0].mode]),
        Tiling(tile.m, tile.n, tile.k, variable(tiles[0]), tiles_x, tiles_z, index),
        tuple(twists) or (Twist(),),
        variable(twist_pitch, width) if twist_pitch else 0,
        planes and Planes(_broadcast(view(planes[0], orders, unmasked=[0])), variable(planes[1], width)),
    )
    grid = size_of(orders[0]) * tiles[0] * tiles[1] * tiles[2]
    name = f"{name}_{tile.m}x{tile.n}x{tile.k}"
    builder.add(Launch("transpose.transpose", name, (grid, 1), arguments, tile.warps))
