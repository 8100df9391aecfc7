"""Rewrites a matmul's operand into the layout, and the dtype, that its kernel loads best."""

from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.rounding import round_up
from ...planner.steps.contraction import ALIGNMENT, dense_strides
from ..builder import Builder
from ..gpu import Gpu
from ..launch import sign_bit
from ..modes import PAIR_OUT, Order, Tensor, modes_of, size_of
from ..product import Side
from ..reduce.launches import zero_padding
from ..transpose.axes import Row
from ..transpose.launches import CONJUGATE, PairRewrite, transpose


class Packed(NamedTuple):
    """An operand as rows that are padded with zeros to whole 16-byte loads.

    Summed modes of extents 5 and 7 in float16 become one mode of extent 40, which `row` holds.
    """

    tensor: Tensor  # in scratch
    row: Order  # to address it by, in place of the modes that were packed into a row
    plane_pitch: int  # scalars from the high plane to the low, where there are two


def packed_pitch(length: int, dtype: str) -> int:
    """Scalars from one packed row to the next."""
    return round_up(length, ALIGNMENT // itemsize(dtype))


def pack(
    builder: Builder, side: Side, row: Order, outer: Order, dtype: str, gpu: Gpu, peaks: Tensor | None = None
) -> Packed:
    """Copy an operand into scratch, with one row of the digits `row` for each index of `outer`.

    With `peaks`, from `scan_rows`, the result is two planes of float16.
    """
    length, rows = size_of(row), size_of(outer)
    planes = 2 if peaks else 1
    pitch = packed_pitch(length, dtype)
    row_numbers = dense_strides(builder.extents, modes_of(outer))
    outer_strides = {mode: stride * pitch for mode, stride in row_numbers.items()}
    strides = dense_strides(builder.extents, modes_of(row)) | outer_strides
    packed = builder.scratch(dtype, strides, planes * rows * pitch)

    padded = transpose(
        builder,
        side.tensor,
        packed,
        side.stored_modes(strides),
        _rewrites(side),
        rewrite_pitch=strides[PAIR_OUT] if side.crossed else 0,
        planes=(peaks, rows * pitch) if peaks else None,
        name="pack",
        row=Row(modes_of(row), pitch),
    )
    if pitch > length and not padded:
        zero_padding(builder, packed, planes * rows, length, pitch, gpu)
    padded_row = builder.new_mode(pitch)
    flat = packed._replace(strides={padded_row: 1} | outer_strides)
    return Packed(flat, builder.order([padded_row]), rows * pitch)


def _rewrites(side: Side) -> list[PairRewrite]:
    """What writes out the numbers that a side's view would compute."""
    if side.crossed:
        return [_block_row(side.signs, 0), _block_row(side.signs, 1)]
    return [CONJUGATE] if side.signs else []


def _block_row(signs: int, row: int) -> PairRewrite:
    """What makes this row of a 2 x 2 block from a complex number: (a, -b), and then (b, a)."""
    return PairRewrite(
        exchange=row == 1,
        negate_first=bool(signs & sign_bit(row, 0)),
        negate_second=bool(signs & sign_bit(row, 1)),
    )
