"""Launches of the transpose kernel: copies, casts, and packing for the matmul."""

from collections.abc import Sequence
from typing import NamedTuple

from ...planner.dtypes import is_complex, itemsize
from ...planner.steps.contraction import Contraction
from ..choice import Choice, Demand, Tile
from ..gpu import Gpu
from ..launch import Launch, Mode, Type, Variable, View, variable
from ..views import (
    PAIR,
    PAIR_OUT,
    Builder,
    Digit,
    Order,
    Tensor,
    ceil_div,
    power_of_two,
    scalars,
    size_of,
    view,
)

_RUN = 32  # elements that a tile should hold contiguously on each side
_LONG_AXIS = 256  # an axis takes more modes until it is this long, and so wastes little of its last tile
_Y, _X, _Z = 1, 2, 3  # places in `Axes`
_BITS = {1: "int8", 2: "int16", 4: "int32", 8: "int64"}


class PairRewrite(NamedTuple):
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
    narrow_loads: bool  # whether a thread loads several times for each of its stores


class Planes(NamedTuple):
    peaks: View
    pitch: Variable  # from the high plane to the low
    end: bool = True


def choices(demand: Demand) -> list[Choice]:
    """The default first; none unless the step only moves or casts one operand's numbers."""
    contraction = demand.contraction
    if len(contraction.operands) != 1 or contraction.summed or contraction.addend:
        return []
    if is_complex(contraction.operands[0].dtype) != is_complex(contraction.output.dtype):
        return []
    source, target, modes, twists = _sides(contraction)
    builder = Builder(contraction)
    axes = _axes(builder, source, target, modes, bool(twists), None)
    groups = [builder.order(side) for side in (axes.y, axes.x, axes.z)]
    shapes = ((1, 8), (1, 4), (0.25, 4), (0.5, 4), (2, 8))
    return [Choice("transpose", _tile(groups, source, scale, warps)) for scale, warps in shapes]


def lower(builder: Builder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    source, target, modes, twists = _sides(contraction)
    transpose(builder, source, target, modes, twists, tile=choice.tile)


def _sides(contraction: Contraction) -> tuple[Tensor, Tensor, list[int], list[PairRewrite]]:
    (operand,), output = contraction.operands, contraction.output
    if operand.dtype == output.dtype == "complex64" and not operand.conjugate and operand.alignment >= 8:
        operand, output = operand._replace(dtype="int64"), output._replace(dtype="int64")
    modes = [*contraction.kept, *[PAIR] * is_complex(operand.dtype)]
    twists = [PairRewrite(negate_second=True)] * operand.conjugate
    return scalars(operand, 0), scalars(output, 1), modes, twists


class Axes(NamedTuple):
    """The modes along each side of a tile, and the rest, of which a block has one index."""

    rest: list[int]
    y: list[int]  # fast in the target
    x: list[int]  # fast in the source
    z: list[int]  # fast in both
    padded: int | None = None  # which of the four ends the target's row, so that it can write the padding


class Row(NamedTuple):
    """The fastest modes of a packed target, and the scalars from one such row to the next."""

    modes: list[int]
    pitch: int


def _axes(
    builder: Builder, source: Tensor, target: Tensor, modes: Sequence[int], paired: bool, row: Row | None
) -> Axes:
    """A twist needs z to be the halves of a number and no more, which `paired` asks for."""

    def leading(start: list[int], others: list[int], wanted: int) -> list[int]:
        found = start[:]
        for mode in others:
            if size_of(builder.order(found)) >= wanted:
                break
            found.append(mode)
        return found

    by_source, by_target = source.fastest_first(modes), target.fastest_first(modes)
    read, written = leading([], by_source, _RUN), leading([], by_target, _RUN)
    if row and row.pitch > size_of(builder.order(row.modes)):
        written = [mode for mode in written if mode in row.modes]  # a run of stores ends at the padding
    z = [mode for mode in read if (mode in (PAIR, PAIR_OUT) if paired else mode in written)]
    x = [mode for mode in read if mode not in z]
    y = [mode for mode in written if mode not in z + x]
    axes = Axes([], y, x, z)
    if row:
        axes = _with_whole_row(builder, axes, row, paired)

    def unused(order: list[int]) -> list[int]:
        return [mode for mode in order if mode not in axes.y + axes.x + axes.z]

    if axes.x and axes.padded != _X:
        axes = axes._replace(x=leading(axes.x, unused(by_source), _LONG_AXIS))
    if axes.padded != _Y:
        axes = axes._replace(y=leading(axes.y, unused(by_target), _LONG_AXIS))
    return axes._replace(rest=unused(by_target))


def _with_whole_row(builder: Builder, axes: Axes, row: Row, paired: bool) -> Axes:
    """Let one axis, after what z has of it, run along all of the target's row. Its stores are then wide
    and include the padding. No axis can where the source is fastest along a slow mode of the row."""
    for number in (_Y, _X) if paired else (_Y, _X, _Z):
        own = (axes.y, axes.x, axes.z)[number - _Y]
        below = [] if number == _Z else [mode for mode in axes.z if mode in row.modes]
        held, missing = row.modes[: len(below + own)], row.modes[len(below + own) :]
        free = not set(missing) & set(axes.y + axes.x + axes.z)
        if own and below + own == held and free and row.pitch % size_of(builder.order(below)) == 0:
            return axes._replace(**{Axes._fields[number]: own + missing}, padded=number)
    return axes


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
    twists: Sequence[PairRewrite] = (),
    twist_pitch: int = 0,
    planes: tuple[Tensor, int] | None = None,
    tile: Tile | None = None,
    name: str = "transpose",
    row: Row | None = None,
) -> bool:
    """Copy `source` to `target`: once for each twist, if any, `twist_pitch` scalars apart.

    `planes` has the rows' peak exponents and the distance between two planes of float16. Returns
    whether the launch also writes zeros from the end of the target's `row` to its pitch.
    """
    name = f"{name}_{source.dtype}"
    if source.dtype == target.dtype and not twists:  # move bits, so that no NaN is touched
        source, target = (x._replace(dtype=_BITS[itemsize(x.dtype)]) for x in (source, target))
    axes = _axes(builder, source, target, modes, bool(twists), row)
    orders = [builder.order(side) for side in (axes.rest, axes.y, axes.x, axes.z)]
    stored = list(orders)
    if row and axes.padded:  # the source's axis ends sooner, and so gives zeros for the padding
        first = orders[axes.padded][0].mode
        stored[axes.padded] = [Digit(first, row.pitch // target.stride(first))]
    tile = tile or _tile(stored[1:], source)
    tiles = [ceil_div(size_of(order), side) for order, side in zip(stored[1:], tile)]
    tiles_x, tiles_z = (
        variable(count) if size_of(order) >= 32 or count > 1 else 1
        for count, order in zip(tiles[1:], stored[2:])
    )
    index = builder.index_type([source, target], orders, copies=2 if planes else 1)
    written = view(target, stored, unmasked=[0])
    fastest = target.fastest_first(part.mode for part in (*orders[2], *orders[1]))[:1]
    width = written.pointer.multiple // itemsize(target.dtype)
    read = view(source, orders, unmasked=[0])
    narrow_loads = width > 2 * (read.pointer.multiple // itemsize(source.dtype))
    arguments = (
        read,
        written._replace(flipped=bool(orders[2]) and fastest != [orders[2][0].mode]),
        Tiling(tile.m, tile.n, tile.k, variable(tiles[0]), tiles_x, tiles_z, index, narrow_loads),
        tuple(twists) or (PairRewrite(),),
        variable(twist_pitch, width) if twist_pitch else 0,
        planes and Planes(_broadcast(view(planes[0], orders, unmasked=[0])), variable(planes[1], width)),
    )
    grid = size_of(orders[0]) * tiles[0] * tiles[1] * tiles[2]
    name = f"{name}_{tile.m}x{tile.n}x{tile.k}"
    builder.add(Launch("transpose.kernel.transpose", name, (grid, 1), arguments, tile.warps))
    return axes.padded is not None
