"""A matmul's launches: packing, the product itself, and what finishes its output."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...planner.dtypes import accumulator, itemsize
from ..choice import Choice
from ..gpu import Gpu
from ..launch import Launch, Pointer, Type, Variable, View, variable
from ..product import Product
from ..reduce.launches import combine
from ..transpose.launches import transpose
from ..views import (
    NEGATE_IMAGINARY,
    NEGATE_ODD_ROWS,
    PAIR_OUT,
    SHARE,
    Builder,
    Digit,
    Order,
    Tensor,
    ceil_div,
    modes_of,
    pointer,
    runs,
    scalar_type,
    size_of,
    view,
)
from .layout import Free, access, orders_for, packs_along_free, rows_pass_through_registers, skew_for
from .packing import pack, scan_rows

_ALL_REGISTERS = 255  # that a thread can have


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
    waits: bool = False  # whether each step's product is finished before the next step begins
    skew: int = 1  # a tile takes every so manyth row: see `skewed_tile` in the kernel


class Output(NamedTuple):
    views: tuple[View, ...]  # the target, then what multiplies it
    pair_axes: tuple[int, ...]  # for each view, the tile's axis that has a complex number's halves, or -1
    shape: tuple[int, ...] | int = 0  # a reshape and a permutation that put a tile in the target's order
    permutation: tuple[int, ...] | int = 0
    mixed: bool = False


class Planes(NamedTuple):
    halves: View
    pitch: Variable  # from the high plane to the low
    rows: View  # what the guard knows of each row
    rows_pitch: Variable
    end: bool = True


def lower(builder: Builder, product: Product, choice: Choice, gpu: Gpu) -> None:
    _Lowering(builder, product.swapped() if choice.swap else product, choice, gpu).run()


class _Lowering:
    def __init__(self, builder: Builder, product: Product, choice: Choice, gpu: Gpu) -> None:
        self.builder, self.product, self.choice, self.gpu = builder, product, choice, gpu
        self.orders = orders_for(builder, product, choice)
        self.sides = product.rows, product.columns
        self.free = self.orders.m.loaded, self.orders.n.loaded
        self.k = size_of(self.orders.k)
        self.skew = skew_for(product, choice, self.orders)
        rows, columns = map(size_of, self.free)
        self.tiles = self.skew * ceil_div(rows, self.skew * choice.tile.m), ceil_div(columns, choice.tile.n)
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
                target.dtype, [*modes_of(groups[0]), *modes_of(groups[1]), *modes_of(orders.batch)]
            )
        if choice.kernel == "planes":
            flags = pointer(builder.scratch("int32", {}, self.blocks))
            a, b = self.planes(0), self.planes(1)
            self.add(
                "matmul.planes_kernel.planes",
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
        # float64's narrow tiles need a little over 128 registers, and ptxas would spill in their main loop.
        registers = _ALL_REGISTERS if self.product.compute == "float64" else None
        resources = tile.warps, tile.stages, self.gpu.shared_bytes, registers
        self.builder.add(Launch(kernel, name, (self.blocks, 1), arguments, *resources))

    def matmul(self, sides: Sequence[View], target: Tensor, flags: Pointer | None, name: str) -> None:
        a, b = ((sides[i], *(self.in_place(x, i) for x in self.sides[i].factors)) for i in (0, 1))
        output, method, compute = self.output(target), self.choice.method, scalar_type(self.product.compute)
        unmixed = self.output(target, reordered=False) if output.mixed and method == "split3" else None
        waits = self.gpu.capability == 90 and rows_pass_through_registers(
            self.product, self.choice, self.orders
        )
        tiling = self.tiling()._replace(waits=waits, skew=self.skew)
        self.add("matmul.kernel.matmul", name, (a, b, output, unmixed, tiling, flags, method, compute))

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

    def tiled(
        self,
        tensor: Tensor,
        batch: Order,
        orders: Sequence[Order],
        unmasked: Sequence[int] = (),
        clamped: Sequence[int] = (),
    ) -> View:
        """Triton puts a warp along the axis that it can prove contiguous, or else along the last. Where it
        can prove nothing and the first is the contiguous one, the tile moves transposed."""
        self.addressed.append(tensor)
        found = access(tensor, batch, orders, (2, 2))
        narrow = found.vector_bytes == itemsize(tensor.dtype)
        unproven = narrow and len(runs(tensor, orders[0])) > 1
        if narrow and found.fast is not None:  # clamping single elements would hide that they are contiguous
            clamped = [axis for axis in clamped if axis != 1 + found.fast]
        steps = [min((abs(s) for _, s in runs(tensor, x)[:1] if s), default=1 << 63) for x in orders]
        flipped = steps[0] < steps[1] and (found.fast is None or unproven)
        return view(tensor, [batch, *orders], [0, *unmasked], clamped)._replace(flipped=flipped)

    def matrix(self, tensor: Tensor, i: int, free: Order, k: Order) -> View:
        """An operand's tiles: M x K for the rows' side, K x N for the columns'.

        Rows and columns past the end give outputs that are never stored, so they are clamped: masks would
        hold registers through the whole sum. Terms past the end must be 0.
        """
        orders, free_axis, k_axis = ([free, k], 1, 2) if i == 0 else ([k, free], 2, 1)
        whole_steps = size_of(k) % self.choice.tile.k == 0
        return self.tiled(tensor, self.orders.batch, orders, [k_axis] if whole_steps else [], [free_axis])

    def in_place(self, tensor: Tensor, i: int) -> View:
        return self.matrix(tensor, i, self.free[i], self.orders.k)

    def direct(self, i: int) -> View:
        side = self.sides[i]
        made = side.twisted(self.in_place(side.addressed, i), summed_first=bool(i))
        return made._replace(pointer=pointer(side.tensor)) if side.crossed else made

    def packed(self, i: int) -> View:
        free, k, batch, dtype = self.free[i], self.orders.k, self.orders.batch, self.product.compute
        if packs_along_free(i, self.choice.method):
            packed = pack(self.builder, self.sides[i], free, [*k, *batch], dtype, self.gpu)
            return self.matrix(packed.tensor, i, packed.row, k)
        packed = pack(self.builder, self.sides[i], k, [*free, *batch], dtype, self.gpu)
        return self.matrix(packed.tensor, i, free, packed.row)

    def planes(self, i: int) -> Planes:
        free, k, batch = self.free[i], self.orders.k, self.orders.batch
        facts = scan_rows(self.builder, self.sides[i], batch, k)
        packed = pack(self.builder, self.sides[i], k, [*free, *batch], "float16", self.gpu, facts)
        return Planes(
            self.matrix(packed.tensor, i, free, packed.row),
            variable(packed.plane_pitch, 8),
            view(facts, [batch, free], unmasked=[0], clamped=[1]),
            variable(size_of(self.builder.order(facts.strides))),
        )

    def output(self, target: Tensor, reordered: bool = True) -> Output:
        orders, tile = self.orders, self.choice.tile
        batch = [*orders.batch, Digit(SHARE, self.choice.shares)]
        stored = [orders.m.stored, orders.n.stored] if reordered else list(self.free)
        pair_axis = 0 if PAIR_OUT in self.product.rows.free else 1
        views, pair_axes = [self.tiled(target, batch, stored)], [-1]
        for tensor, conjugate in self.product.factors:
            signs = (NEGATE_ODD_ROWS, NEGATE_IMAGINARY)[pair_axis] if conjugate else 0
            views.append(self.tiled(tensor, batch, stored)._replace(signs=signs))
            pair_axes.append(pair_axis if PAIR_OUT in tensor.strides else -1)
        if stored == list(self.free):
            return Output(tuple(views), tuple(pair_axes))
        shape: list[int] = []
        permutation: list[int] = []
        for free, side in zip((orders.m, orders.n), tile):
            digits, order = _digits(free, side)
            permutation += [len(shape) + i for i in order]
            shape += digits
        return Output(tuple(views), tuple(pair_axes), tuple(shape), tuple(permutation), mixed=True)


def _digits(free: Free, side: int) -> tuple[list[int], list[int]]:
    """A tile's side as digits, slowest first, and the order in which the output has them."""
    loaded, stored = (list(reversed(order[: free.mixed])) for order in (free.loaded, free.stored))
    digits = [side // size_of(loaded), *(part.extent for part in loaded)]
    return digits, [0, *(1 + loaded.index(part) for part in stored)]
