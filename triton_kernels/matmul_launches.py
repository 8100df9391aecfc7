"""A matmul's launches: packing, the product itself, and what finishes its output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..planner.contraction import ALIGNMENT, dense_strides
from ..planner.dtypes import accumulator, itemsize
from .choice import Choice
from .gpu import Gpu
from .launch import Launch, Pointer, Type, Variable, View, variable
from .matmul_layout import Free, access, orders_for
from .product import Product, Side
from .summing import combine, zero_padding
from .transposing import Twist, transpose
from .views import (
    PADDING,
    PAIR_OUT,
    SHARE,
    Builder,
    Order,
    Part,
    Tensor,
    ceil_div,
    pointer,
    runs,
    scalar_type,
    size_of,
    view,
)


class Tiling(NamedTuple):
    m: int
    n: int
    k: int
    tiles_m: Variable
    tiles_n: Variable
    steps: Variable | int
    batches: Variable | None  # with `shares`, where the sum is split
    shares: Variable | int
    index_type: Type


class Output(NamedTuple):
    views: tuple[View, ...]  # the target, then what multiplies it
    shape: tuple[int, ...] | int = 0  # a reshape and a permutation that put a tile in the target's order
    permutation: tuple[int, ...] | int = 0
    mixed: bool = False


class Planes(NamedTuple):
    halves: View
    pitch: Variable  # from the high plane to the low
    rows: View  # what the guard knows of each row
    rows_pitch: Variable
    end: bool = True


class Scan(NamedTuple):
    rows: int
    terms: int
    terms_axis: int
    steps: Variable
    index_type: Type


def packed_pitch(k: int, dtype: str) -> int:
    """Packed rows are padded with zeros to whole 16-byte loads."""
    width = ALIGNMENT // itemsize(dtype)
    return ceil_div(k, width) * width


def lower(builder: Builder, product: Product, choice: Choice, gpu: Gpu) -> None:
    _Lowering(builder, product.swapped() if choice.swap else product, choice, gpu).run()


def _modes(order: Order) -> list[int]:
    return [part.mode for part in order]


class _Lowering:
    def __init__(self, builder: Builder, product: Product, choice: Choice, gpu: Gpu) -> None:
        self.builder, self.product, self.choice, self.gpu = builder, product, choice, gpu
        self.orders = orders_for(builder, product, choice)
        self.sides = product.rows, product.columns
        self.free = self.orders.m.loaded, self.orders.n.loaded
        self.k = size_of(self.orders.k)
        self.tiles = [ceil_div(size_of(order), side) for order, side in zip(self.free, choice.tile)]
        self.blocks = size_of(self.orders.batch) * self.tiles[0] * self.tiles[1] * choice.shares
        self.addressed: list[Tensor] = []

    def run(self) -> None:
        builder, product, choice, orders = self.builder, self.product, self.choice, self.orders
        builder.extents[SHARE] = choice.shares
        modes = product.output.fastest_first(product.output.strides)
        target = product.output
        if choice.shares > 1:
            target = builder.dense(accumulator(product.compute), [*modes, SHARE])
        elif choice.relay:
            groups = [orders.n.stored, orders.m.stored][:: -1 if PAIR_OUT in product.rows.free else 1]
            target = builder.dense(
                target.dtype, [*_modes(groups[0]), *_modes(groups[1]), *_modes(orders.batch)]
            )
        if choice.kernel == "planes":
            flags = pointer(builder.scratch("int32", {}, self.blocks))
            a, b = self.planes(0), self.planes(1)
            self.add(
                "planes.planes",
                "planes",
                (a, b, self.output(target), self.tiling(copies=2), flags, variable(self.k)),
            )
            # Tiles that the guard flags are done again, from the operands themselves.
            self.matmul([self.direct(i) for i in (0, 1)], target, flags, "redo")
        else:
            sides = [self.packed(i) if choice.pack[i] else self.direct(i) for i in (0, 1)]
            self.matmul(sides, target, None, "matmul")
        if choice.shares > 1:
            combine(builder, target, product.output, self.gpu)
        elif choice.relay:
            transpose(builder, target, product.output, modes, name="relay")

    def add(self, kernel: str, name: str, arguments: tuple[Any, ...]) -> None:
        tile = self.choice.tile
        name = f"{name}_{self.product.compute}_{tile.m}x{tile.n}x{tile.k}"
        self.builder.add(
            Launch(kernel, name, (self.blocks, 1), arguments, tile.warps, tile.stages, self.gpu.shared_bytes)
        )

    def matmul(self, sides: Sequence[View], target: Tensor, flags: Pointer | None, name: str) -> None:
        a, b = ((sides[i], *(self.matrix(x, i) for x in self.sides[i].factors)) for i in (0, 1))
        output, method, compute = self.output(target), self.choice.method, scalar_type(self.product.compute)
        unmixed = self.output(target, reordered=False) if output.mixed and method == "split3" else None
        self.add("matmul.matmul", name, (a, b, output, unmixed, self.tiling(), flags, method, compute))

    def tiling(self, copies: int = 1) -> Tiling:
        tile, shares, orders = self.choice.tile, self.choice.shares, self.orders
        steps = ceil_div(self.k, tile.k)
        return Tiling(
            *tile[:3],
            variable(self.tiles[0]),
            variable(self.tiles[1]),
            variable(steps) if steps > 1 else 1,
            variable(size_of(orders.batch)) if shares > 1 else None,
            variable(shares) if shares > 1 else 1,
            self.builder.index_type(self.addressed, [orders.batch, orders.k, *self.free], copies),
        )

    def tiled(self, tensor: Tensor, batch: Order, orders: Sequence[Order], unmasked: Sequence[int]) -> View:
        """Triton puts a warp along the axis that it can prove contiguous, or else along the last. Where it
        can prove nothing and the first is the contiguous one, the tile moves transposed."""
        self.addressed.append(tensor)
        found = access(tensor, batch, orders, (2, 2))
        unproven = found.vector_bytes == itemsize(tensor.dtype) and len(runs(tensor, orders[0])) > 1
        steps = [min((abs(s) for _, s in runs(tensor, x)[:1] if s), default=1 << 63) for x in orders]
        flipped = steps[0] < steps[1] and (found.fast is None or unproven)
        return view(tensor, [batch, *orders], [0, *unmasked])._replace(flipped=flipped)

    def matrix(self, tensor: Tensor, i: int, k: Order | None = None) -> View:
        """An operand's tiles: M x K for the rows' side, K x N for the columns'."""
        k = k or self.orders.k
        even = size_of(k) % self.choice.tile.k == 0
        return self.tiled(tensor, self.orders.batch, [self.free[i], k][:: -1 if i else 1], [2 - i] * even)

    def direct(self, i: int) -> View:
        side = self.sides[i]
        made = side.twisted(self.matrix(side.addressed, i), summed_first=bool(i))
        return made._replace(pointer=pointer(side.tensor)) if side.crossed else made

    def packed(self, i: int) -> View:
        return self.pack(i, self.product.compute, None)[0]

    def pack(self, i: int, dtype: str, peaks: Tensor | None) -> tuple[View, int]:
        """Rewrite an operand as batch, free, summed; with `peaks`, as two planes of the returned size."""
        builder, side, orders = self.builder, self.sides[i], self.orders
        pitch, outer = packed_pitch(self.k, dtype), [*self.free[i], *orders.batch]
        rows, planes = size_of(outer), 2 if peaks else 1
        strides = dense_strides(builder.extents, _modes(orders.k))
        strides |= {mode: s * pitch for mode, s in dense_strides(builder.extents, _modes(outer)).items()}
        packed = builder.scratch(dtype, strides, planes * rows * pitch)
        modes = [mode for mode in strides if not (side.crossed and mode == PAIR_OUT)]
        layers = peaks and (peaks, rows * pitch)
        transpose(
            builder, side.tensor, packed, modes, _twists(side), pitch * side.crossed, layers, name="pack"
        )
        if pitch > self.k:
            zero_padding(builder, packed, planes * rows, self.k, pitch, self.gpu)
        builder.extents[PADDING] = pitch
        flat = packed._replace(strides={PADDING: 1} | {mode: strides[mode] for mode in _modes(outer)})
        return self.matrix(flat, i, [Part(PADDING, pitch)]), rows * pitch

    def planes(self, i: int) -> Planes:
        builder, source = self.builder, self.sides[i].tensor
        crossed = self.sides[i].crossed  # both rows of a block hold the same magnitudes
        modes = [mode for mode in (*self.sides[i].free, *self.product.batch) if not (crossed and mode < 0)]
        rows = builder.order(source.fastest_first(modes))
        terms = builder.order(source.fastest_first(self.product.summed))
        known = builder.dense("int32", _modes(rows), copies=4)._replace(alignment=4)
        along_terms = source.fastest_first(_modes([*rows, *terms]))
        fast = next(mode for mode in along_terms if mode >= 0) in self.product.summed
        height, width = (4, 1024) if fast and self.k >= 1024 else (16, 256)
        index = builder.index_type([source], [rows, terms])
        arguments = (
            view(source, [rows, terms]),
            view(known, [rows]),
            variable(size_of(rows)),
            Scan(height, width, int(fast), variable(ceil_div(self.k, width)), index),
        )
        grid = ceil_div(size_of(rows), height), 1
        builder.add(Launch("planes.scan_rows", f"scan_rows_{height}x{width}", grid, arguments, 8))
        halves, pitch = self.pack(i, "float16", known)
        known_view = view(known, [self.orders.batch, self.free[i]], unmasked=[0])
        return Planes(halves, variable(pitch, 8), known_view, variable(size_of(rows)))

    def output(self, target: Tensor, reordered: bool = True) -> Output:
        orders, tile = self.orders, self.choice.tile
        batch = [*orders.batch, Part(SHARE, self.choice.shares)]
        stored = [orders.m.stored, orders.n.stored] if reordered else list(self.free)
        views = tuple(self.tiled(x, batch, stored, []) for x in (target, *self.product.factors))
        if stored == list(self.free):
            return Output(views)
        shape: list[int] = []
        permutation: list[int] = []
        for free, side in zip((orders.m, orders.n), tile):
            digits, order = _digits(free, side)
            permutation += [len(shape) + i for i in order]
            shape += digits
        return Output(views, tuple(shape), tuple(permutation), mixed=True)


def _digits(free: Free, side: int) -> tuple[list[int], list[int]]:
    """A tile's side as digits, slowest first, and the order in which the output has them."""
    loaded, stored = (list(reversed(order[: free.mixed])) for order in (free.loaded, free.stored))
    digits = [side // size_of(loaded), *(part.extent for part in loaded)]
    return digits, [0, *(1 + loaded.index(part) for part in stored)]


def _twists(side: Side) -> list[Twist]:
    """What writes out the numbers that a side's view would compute."""
    if side.crossed:
        return [Twist(bool(d), bool(side.signs >> 2 * d & 1), bool(side.signs >> 2 * d & 2)) for d in (0, 1)]
    return [Twist(negate_second=True)] * bool(side.signs)
