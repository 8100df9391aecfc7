"""Tensors as the kernels address them: each group of modes flattened into one index."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

from ..planner.dtypes import DTYPES, is_complex, itemsize, real
from ..planner.steps.contraction import ALIGNMENT, Contraction, Strided, dense_strides
from .launch import Axis, Launch, Mode, Pointer, Schedule, Type, Variable, View, variable

# Modes that the lowering adds to a contraction's own, which count from 0.
PAIR = -1  # the two halves of a complex number
PAIR_OUT = -2  # the same in a product's result, where PAIR is summed
SHARE = -3  # the partial results of a split sum

NEGATE_IMAGINARY = 0b1010  # `View.signs` that conjugate, when the last index is PAIR
NEGATE_ODD_ROWS = 0b1100  # the same, when it is the index before the last
_INDEX_LIMIT = 2**31 - 2**16  # 32 bits, less room for a tile that reaches past the end


class Tensor(NamedTuple):
    """Memory as real scalars."""

    slot: int
    dtype: str
    strides: Mapping[int, int]  # in scalars, for the modes that it has
    alignment: int = ALIGNMENT
    offset: int = 0  # in scalars

    def stride(self, mode: int) -> int:
        return self.strides.get(mode, 0)

    def fastest_first(self, modes: Iterable[int]) -> list[int]:
        return sorted(modes, key=lambda mode: abs(self.stride(mode)) or 1 << 63)


class Digit(NamedTuple):
    """Every `step`th index of a mode: the whole mode, or a factor of it."""

    mode: int
    extent: int
    step: int = 1


Order = Sequence[Digit]  # the parts of one flat index, fastest first


def scalars(strided: Strided, slot: int, pair: int = PAIR) -> Tensor:
    """A complex tensor gains the mode `pair`."""
    width = 1 + is_complex(strided.dtype)
    strides = {mode: stride * width for mode, stride in enumerate(strided.strides) if stride}
    return Tensor(slot, real(strided.dtype), strides | ({pair: 1} if width == 2 else {}), strided.alignment)


def size_of(order: Order) -> int:
    return prod([part.extent for part in order])


def modes_of(order: Order) -> list[int]:
    return [part.mode for part in order]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def runs(tensor: Tensor, order: Order) -> list[tuple[int, int]]:
    """Extents and strides along an index, with the parts that are contiguous in this tensor merged."""
    merged: list[tuple[int, int]] = []
    for mode, extent, step in order:
        stride = tensor.stride(mode) * step
        if merged and stride == merged[-1][0] * merged[-1][1]:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        elif extent != 1:
            merged.append((extent, stride))
    return merged or [(1, 0)]


def vector_width(tensor: Tensor, axes: Sequence[list[tuple[int, int]]]) -> tuple[int | None, int]:
    """The index along which a tensor is contiguous, if any, and how many scalars one load can take."""
    for axis, (extent, stride) in enumerate(x[0] for x in axes):
        if stride == 1:
            others = [run[1] for i, x in enumerate(axes) for run in x[i == axis :]]
            return axis, gcd(extent, tensor.offset, tensor.alignment // itemsize(tensor.dtype), *others)
    return None, 1


def interleave(modes: Order, large: Tensor, small: Tensor, room: int) -> tuple[list[Digit], int]:
    """Order modes that two tensors share so that `room` consecutive indices hold a contiguous run of each.

    The order starts with factors of the large tensor's fastest modes, then of the small one's. Also
    returns how many parts those are, or 0 where no mixing is needed or possible.
    """
    by_mode = {part.mode: part for part in modes}
    orders = [[by_mode[mode] for mode in x.fastest_first(by_mode)] for x in (large, small)]
    leads = [bool(modes) and x.stride(order[0].mode) == 1 for x, order in zip((large, small), orders)]
    sector = min(32 // itemsize(small.dtype), room // 8)
    along, stride = runs(small, orders[0])[0]
    if not leads[1] or (stride == 1 and along >= min(sector, runs(small, orders[1])[0][0])):
        return orders[0], 0
    if not leads[0]:
        return orders[1], 0
    taken: list[Digit] = []
    rest = dict(by_mode)
    # The small tensor gets a 32-byte sector, and the large one the room that is left.
    for tensor, order, wanted in zip((large, small), orders, (min(room // sector, 32), sector)):
        run = 1
        for mode in (part.mode for part in order):
            done, (_, extent, step) = by_mode[mode].extent // rest[mode].extent, rest[mode]
            if tensor.stride(mode) != run:
                break
            factor = gcd(extent, power_of_two(ceil_div(wanted, run * done)), room // size_of(taken))
            if factor > 1:
                taken.append(Digit(mode, factor, step))
                rest[mode] = Digit(mode, extent // factor, step * factor)
            run *= done * factor
        if run == 1:
            return orders[0], 0
    return taken + [rest[part.mode] for part in orders[0] if rest[part.mode].extent > 1], len(taken)


class Builder:
    """Collects one step's launches and scratch buffers."""

    def __init__(self, contraction: Contraction) -> None:
        self.extents = {PAIR: 2, PAIR_OUT: 2, **dict(enumerate(contraction.extents))}
        self._first_scratch = len(contraction.tensors)
        self._scratch: list[int] = []
        self._launches: list[Launch] = []

    def order(self, modes: Iterable[int]) -> list[Digit]:
        return [Digit(mode, self.extents[mode]) for mode in modes]

    def new_mode(self, extent: int) -> int:
        """A mode of the lowering's own, such as a padded row."""
        mode = min(SHARE, *self.extents) - 1
        self.extents[mode] = extent
        return mode

    def scratch(self, dtype: str, strides: Mapping[int, int], count: int) -> Tensor:
        self._scratch.append(count * itemsize(dtype))
        return Tensor(self._first_scratch + len(self._scratch) - 1, dtype, strides)

    def dense(self, dtype: str, modes: Sequence[int], copies: int = 1) -> Tensor:
        """Scratch with these modes, fastest first."""
        return self.scratch(dtype, dense_strides(self.extents, modes), size_of(self.order(modes)) * copies)

    def add(self, launch: Launch) -> None:
        self._launches.append(launch)

    def schedule(self) -> Schedule:
        return Schedule(tuple(self._launches), tuple(self._scratch))

    def index_type(self, tensors: Iterable[Tensor], orders: Iterable[Order], copies: int = 1) -> Type:
        """32-bit indices, unless an offset or an index of this launch needs more."""
        spans = [sum(abs(s) * (self.extents[mode] - 1) for mode, s in x.strides.items()) for x in tensors]
        return Type("int64" if max(copies * max(spans), *map(size_of, orders)) >= _INDEX_LIMIT else "int32")


def scalar_type(dtype: str) -> Type:
    name = DTYPES[dtype].triton
    return Type(name if name[0] in "fb" else "int1" if dtype == "bool" else dtype)


def pointer(tensor: Tensor, width: int = 1) -> Pointer:
    size = itemsize(tensor.dtype)
    return Pointer(tensor.slot, tensor.offset * size, "*" + DTYPES[tensor.dtype].triton, width * size)


def view(
    tensor: Tensor, orders: Sequence[Order], unmasked: Collection[int] = (), clamped: Collection[int] = ()
) -> View:
    """`unmasked` names the indices that never pass their axis's end, and `clamped` those where it does
    not matter which elements are loaded past it."""
    axes = [runs(tensor, order) for order in orders]
    fast, width = vector_width(tensor, axes)
    made = [_axis(axis, width, i == fast, i in clamped) for i, axis in enumerate(axes)]
    for i in (*unmasked, *clamped):
        made[i] = made[i]._replace(size=0, masked=False)
    return View(pointer(tensor, width), tuple(made))


def _axis(axis: list[tuple[int, int]], width: int, fast: bool, clamped: bool) -> Axis:
    """Sizes and strides stay variable, so that other sizes of this layout reuse the compiled kernel."""
    size = prod([extent for extent, _ in axis])
    digits: list[tuple[int, Variable | int]] = [
        (extent, stride if stride in (0, 1) else variable(stride, width)) for extent, stride in axis
    ]
    # A constant lowest digit lets Triton see that each vector is contiguous, whatever happens above it.
    hidden = axis[0][0] > width if len(axis) > 1 else clamped
    if fast and width > 1 and hidden:
        digits[:1] = [(width, 1), (axis[0][0] // width, width)]
    *lower, (extent, stride) = digits
    modes = (*(_mode(*digit, size) for digit in lower), Mode(stride, variable(extent) if clamped else 0))
    end = 1 if size == 1 else variable(size, width if fast else 1)
    return Axis(modes, end, masked=True, clamped=clamped)


def _mode(extent: int, stride: Variable | int, size: int) -> Mode:
    if extent <= 8 or extent in (16, 32) or size >= _INDEX_LIMIT:
        return Mode(stride, extent)
    # Granlund and Montgomery's division by multiplication, exact for every index below 2**31.
    shift = 31 + (extent - 1).bit_length()
    magic = Variable(ceil_div(1 << shift, extent), "u32", 1)
    return Mode(stride, variable(extent), magic, variable(shift), constant=False)
