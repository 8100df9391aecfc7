"""How a `TileForm` lies in memory: the orders of its modes, its matrices, and what its splits store."""

from collections.abc import Hashable
from typing import NamedTuple

from ...planner.dtypes import HALF_TYPES, is_complex, itemsize
from ...planner.fusion.forms import Dot, TileForm, operands_of
from ...planner.fusion.formulas import Formulas, Modes, Reduction
from ...planner.fusion.softmax import SHIFT, Position, Total
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import ALIGNMENT
from ..builder import LaunchBuilder
from ..choice import Tile
from ..elementwise.family import fastest_mode
from ..elementwise.translate import held_as
from ..gpu import SECTOR_BYTES
from ..matmul.launches import packed_pitch
from ..matmul.layout import COLUMNS, ROWS, access, packs_along_free
from ..modes import PAIR, Order, ScalarTensor, modes_of, scalars, size_of
from .leaves import loaded

_LEAST_REREADS = 2  # of an operand that is packed only to be loaded faster. Not measured.


class Matrix(NamedTuple):
    """An operand of tensor cores, as one side of a product."""

    tensor: ScalarTensor
    side: int  # ROWS or COLUMNS
    free: Order
    terms: Order
    compute: str


class TileLayout:
    """The orders of a form's modes, and the matrices that tensor cores multiply."""

    def __init__(self, builder: LaunchBuilder, formulas: Formulas, form: TileForm) -> None:
        self.builder, self.formulas, self.form = builder, formulas, form
        self.target = scalars(formulas.step.output, len(formulas.step.operands))
        self.dots = [x for x in form.values if isinstance(x, Dot)]
        self.loops = [x for x in form.values if isinstance(x, Reduction)]
        multiplied = [
            *(x for dot in self.dots for x in sorted(dot.operands)),
            *(x.matrix for x in form.totals if x.matrix),
        ]
        read = formulas.sources_of(*form.at_tile, *(x.term for x in self.loops))
        tensors = sorted((loaded(formulas, x).tensor for x in read), key=builder.bytes_of, reverse=True)
        self._leaders = [
            *([] if form.totals else [self.target]),
            *(loaded(formulas, x).tensor for x in multiplied),
            *tensors,
        ]
        self.batch, self.rows, self.columns, self.outer = map(
            self.order, (form.batch, form.rows, form.columns, form.outer)
        )

    def order(self, modes: Modes) -> Order:
        """Order modes as the first tensor does that has them all: the output, or else a product's operand."""
        leader = next((x for x in self._leaders if modes <= x.strides.keys()), self.target)
        return self.builder.order(leader.fastest_first(sorted(modes)))

    def matrices_of(self, dot: Dot) -> tuple[Matrix, Matrix]:
        left, right = (loaded(self.formulas, x).tensor for x in sorted(dot.operands))
        if not (self.form.columns.isdisjoint(left.strides) and self.form.rows.isdisjoint(right.strides)):
            left, right = right, left
        terms = self.order(dot.summed)
        return Matrix(left, ROWS, self.rows, terms, dot.compute), Matrix(
            right, COLUMNS, self.columns, terms, dot.compute
        )

    def matrix_of(self, total: Total) -> Matrix:
        assert total.matrix
        return Matrix(
            loaded(self.formulas, total.matrix).tensor, COLUMNS, self.outer, self.columns, total.compute
        )

    def matrices(self) -> list[Matrix]:
        found = [x for dot in self.dots for x in self.matrices_of(dot)]
        found += [self.matrix_of(x) for x in self.form.totals if x.matrix]
        return [x for i, x in enumerate(found) if x not in found[:i]]

    def must_pack(self, matrix: Matrix) -> bool:
        """Return whether a matrix needs a cast that Triton cannot compile: see `MatmulModel.compiles`."""
        return matrix.compute == "float64" and itemsize(matrix.tensor.dtype) < 4

    def should_pack(self, matrix: Matrix, method: str, tile: Tile) -> bool:
        """Return whether a matrix loads poorly where it lies, and often enough for a copy to pay."""
        tensor, side, free, terms, compute = matrix
        own, found = method_for(compute, method), access(tensor, self.batch, [free, terms], [tile.n, tile.k])
        other, length = (self.columns, tile.n) if side == ROWS else (self.rows, tile.m)
        rereads = ceil_div(size_of(other), length) * size_of(
            [x for x in self.batch if not tensor.stride(x.mode)]
        )
        if side == ROWS and self.form.totals and size_of(terms) <= tile.k:
            rereads = 1  # it stays in the block
        wanted = 0 if packs_along_free(side, own) else 1
        is_misdirected = found.fast != wanted and (own == "tf32" or (side == COLUMNS and own != "native"))
        is_narrow = found.run_bytes < SECTOR_BYTES or (
            found.vector_bytes < ALIGNMENT and compute != "float64"
        )
        is_cast = tensor.dtype != compute and compute in HALF_TYPES
        is_poor = found.run_bytes < SECTOR_BYTES or (
            (is_misdirected or is_narrow or is_cast) and rereads > _LEAST_REREADS
        )
        return self.must_pack(matrix) or is_poor

    def strided_rows(self, loop: Reduction) -> list[ScalarTensor]:
        """Return the operands of a plain loop of which each row would take a sector for each term."""
        sources = [x for x in operands_of(self.formulas, loop) if not self.formulas.is_counter(x)]
        tensors = [
            loaded(self.formulas, x).tensor
            for x in sources
            if self.form.rows & self.formulas.modes_of_leaf(x)
        ]
        return [
            x for x in tensors if fastest_mode(x, [y for y in x.strides if y != PAIR]) not in self.form.rows
        ]

    def packed_bytes(self, matrix: Matrix, method: str) -> int:
        length, lines = size_of(matrix.terms), size_of(matrix.free)
        if packs_along_free(matrix.side, method_for(matrix.compute, method)):
            length, lines = lines, length
        batch = size_of([x for x in self.batch if matrix.tensor.stride(x.mode)])
        return batch * lines * packed_pitch(length, matrix.compute) * itemsize(matrix.compute)

    @property
    def further_terms(self) -> Modes:
        """The modes of the batch and the rows that are reduced too, after the kernel."""
        return (
            (self.form.batch | self.form.rows).difference(self.target.strides)
            if self.form.totals
            else frozenset()
        )

    def accumulators(self) -> list[Hashable]:
        """Return the leaves that the totals' pass leaves, as the kernel's `final_state` has them."""
        found: list[Hashable] = [SHIFT]
        for total in self.form.totals:
            found += [total, Position(total)] if total.kind.startswith("arg") else [total]
        return found

    def partial_modes(self, leaf: Hashable) -> list[int]:
        """Return the modes of what each split stores of an accumulator, fastest first."""
        outer = self.outer if isinstance(leaf, Total) and leaf.matrix else []
        return [*modes_of([*outer, *self.rows, *self.batch]), *sorted(self.form.unrolled)]

    def partial_dtype(self, leaf: Hashable) -> str:
        if isinstance(leaf, Total):
            return held_as(leaf.dtype) if not is_complex(leaf.dtype) else leaf.dtype
        return (
            "int64"
            if isinstance(leaf, Position)
            else "float32"
            if self.form.score is None
            else self.formulas[self.form.score].dtype
        )

    def partial_bytes(self) -> int:
        """Return what one split stores."""
        leaves = self.accumulators()[self.form.score is None :]
        return sum(self.builder.size(self.partial_modes(x)) * itemsize(self.partial_dtype(x)) for x in leaves)

    def is_combined(self, splits: int) -> bool:
        """Return whether blocks store their accumulators for another launch to finish."""
        return bool(splits > 1 or self.further_terms or self.form.unrolled)


def method_for(compute: str, method: str) -> str:
    """Return how a product in this dtype multiplies, given the choice's method for float32."""
    return method if compute == "float32" else "native"
