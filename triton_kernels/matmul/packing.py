"""Rewrites a matmul's operand into the layout, and the dtype, that its kernel loads best."""

from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.steps.contraction import ALIGNMENT, dense_strides
from ..gpu import Gpu
from ..launch import Launch, Type, Variable, variable
from ..product import Side
from ..reduce.launches import zero_padding
from ..transpose.launches import PairRewrite, Row, transpose
from ..views import PAIR, PAIR_OUT, Builder, Order, Tensor, ceil_div, modes_of, power_of_two, size_of, view

_FACTS = 4  # that `scan_rows` stores for each row
_SCAN_AREA = 4096  # scalars in a tile of the scan: 16 for each thread of 8 warps
_SCAN_WARPS = 8
_FEWEST_SCAN_ROWS = 16  # where they are contiguous, these fill two 32-byte sectors


class Packed(NamedTuple):
    """Rows that are padded to whole 16-byte loads, and whose modes have become the one of `row`."""

    tensor: Tensor
    row: Order
    plane_pitch: int  # scalars from the high plane to the low, where there are two


class Scan(NamedTuple):
    rows: int
    terms: int
    terms_axis: int  # 1 where the terms are the faster in memory
    steps: Variable
    index_type: Type


def packed_pitch(length: int, dtype: str) -> int:
    """Scalars from one packed row to the next."""
    width = ALIGNMENT // itemsize(dtype)
    return ceil_div(length, width) * width


def pack(
    builder: Builder, side: Side, row: Order, outer: Order, dtype: str, gpu: Gpu, peaks: Tensor | None = None
) -> Packed:
    """With `peaks`, from `scan_rows`, the result is two planes of float16."""
    length, rows, planes = size_of(row), size_of(outer), 2 if peaks else 1
    pitch = packed_pitch(length, dtype)
    outer_strides = {mode: s * pitch for mode, s in dense_strides(builder.extents, modes_of(outer)).items()}
    strides = dense_strides(builder.extents, modes_of(row)) | outer_strides
    packed = builder.scratch(dtype, strides, planes * rows * pitch)

    # A crossed operand lacks PAIR_OUT. It is written once for each index of that mode, with a twist.
    modes = [mode for mode in strides if not (side.crossed and mode == PAIR_OUT)]
    padded = transpose(
        builder,
        side.tensor,
        packed,
        modes,
        _twists(side),
        twist_pitch=strides[PAIR_OUT] if side.crossed else 0,
        planes=(peaks, rows * pitch) if peaks else None,
        name="pack",
        row=Row(modes_of(row), pitch),
    )
    if pitch > length and not padded:
        zero_padding(builder, packed, planes * rows, length, pitch, gpu)
    padded_row = builder.new_mode(pitch)
    flat = packed._replace(strides={padded_row: 1} | outer_strides)
    return Packed(flat, builder.order([padded_row]), rows * pitch)


def _twists(side: Side) -> list[PairRewrite]:
    """What writes out the numbers that a side's view would compute."""
    if side.crossed:
        return [
            PairRewrite(bool(d), bool(side.signs >> 2 * d & 1), bool(side.signs >> 2 * d & 2)) for d in (0, 1)
        ]
    return [PairRewrite(negate_second=True)] if side.signs else []


def scan_rows(builder: Builder, side: Side, batch: Order, summed: Order) -> Tensor:
    """Find each row's peak, for its scale, and what else the planes' guard needs to know of it."""
    source = side.tensor
    # Both rows of a crossed block hold the same magnitudes, so one scan serves the two.
    modes = [mode for mode in (*side.free, *modes_of(batch)) if not (side.crossed and mode == PAIR_OUT)]
    rows = builder.order(source.fastest_first(modes))
    terms = builder.order(source.fastest_first(modes_of(summed)))
    facts = builder.dense("int32", modes_of(rows), copies=_FACTS)._replace(alignment=4)

    fastest = next(mode for mode in source.fastest_first(modes_of([*rows, *terms])) if mode >= 0)
    along_terms = fastest in modes_of(terms)
    orders = [rows, terms]
    if (
        not along_terms and terms[0].mode == PAIR
    ):  # as the terms' first digit, it would lead a warp along them
        orders = [rows, terms[1:], terms[:1]]
    area = _SCAN_AREA // size_of(orders[2]) if len(orders) > 2 else _SCAN_AREA
    length = size_of(orders[1])
    widest = area // (4 if along_terms and length >= 1024 else _FEWEST_SCAN_ROWS)
    width = min(widest, max(32, power_of_two(length)))
    height = area // width

    steps, index = variable(ceil_div(length, width)), builder.index_type([source], [rows, terms])
    arguments = (
        view(source, orders, unmasked=range(2, len(orders))),
        view(facts, [rows]),
        variable(size_of(rows)),
        Scan(height, width, int(along_terms), steps, index),
    )
    grid = ceil_div(size_of(rows), height), 1
    builder.add(
        Launch("matmul.planes_kernel.scan_rows", f"scan_rows_{height}x{width}", grid, arguments, _SCAN_WARPS)
    )
    return facts
