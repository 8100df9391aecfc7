"""An array as a person wants to see it first."""

from itertools import product
from math import prod
from typing import Any

import click
import numpy as np

from ...planner.dtypes import accumulator, is_complex, is_exact
from ...planner.text import printable, show_bytes, show_shape
from ...runtime.arrays.blocks import Source, blocks, box_bytes, read_block, whole
from ...runtime.arrays.dtypes import numpy_dtype

_SHOWN = 400  # elements of a preview at most


def facts(source: Source) -> dict[str, Any]:
    """The range is of the finite values, and of magnitudes for complex ones."""
    operand = source.operand
    lows, highs, nans, infinities = [], [], 0, 0
    for _, block in blocks(source):
        values = block.astype(accumulator(operand.dtype), copy=False)
        if not is_exact(operand.dtype):
            finite, nan = np.isfinite(values), int(np.isnan(values).sum())
            nans, infinities = nans + nan, infinities + int((~finite).sum()) - nan
            values = np.abs(values[finite].astype(complex)) if is_complex(operand.dtype) else values[finite]
        if values.size:
            lows.append(values.min().item())
            highs.append(values.max().item())
    return {
        "name": operand.name,
        "shape": list(operand.shape),
        "dtype": operand.dtype,
        "order": "F" if list(operand.memory_order) != sorted(operand.memory_order) else "C",
        "bytes": box_bytes(whole(operand.shape), operand.dtype),
        "min": min(lows, default=None),
        "max": max(highs, default=None),
        "nan": nans,
        "inf": infinities,
    }


def preview(source: Source) -> str:
    """NumPy's printing of the corners, which are all that is read."""
    shape, dtype = source.operand.shape, numpy_dtype(accumulator(source.operand.dtype))
    if 0 in shape:
        return "[]"
    if prod(shape) <= 64:
        return np.array2string(
            read_block(source, whole(shape)).astype(dtype), precision=5, max_line_width=100
        )
    edge = next((n for n in (3, 2, 1) if prod(min(size, 2 * n) for size in shape) <= _SHOWN), 0)
    if not edge:
        first = read_block(source, (*whole([1] * (len(shape) - 1)), range(min(shape[-1], 6))))
        return f"starts {np.array2string(first.astype(dtype).ravel(), precision=5)}"
    corners = np.zeros([min(size, 2 * edge + 1) for size in shape], dtype)
    ends = [(slice(None),) if size <= 2 * edge else (slice(edge), slice(-edge, None)) for size in shape]
    for corner in product(*ends):
        corners[corner] = read_block(source, tuple(range(size)[x] for size, x in zip(shape, corner)))
    return np.array2string(corners, precision=5, max_line_width=100, threshold=0, edgeitems=edge)


def print_summary(source: Source) -> None:
    found = facts(source)
    parts = [
        show_shape(found["shape"]),
        found["dtype"],
        f"{found['order']} order",
        show_bytes(found["bytes"]),
    ]
    click.echo(f"{printable(found['name'])}: {', '.join(parts)}")
    if found["bytes"]:
        low, high = (f"{x:.6g}" if isinstance(x, float) else str(x) for x in (found["min"], found["max"]))
        span = f"{'magnitudes' if is_complex(found['dtype']) else 'range'} {low} to {high}"
        span = "no finite values" if found["min"] is None else span
        click.echo(f"{span}, {found['nan']:,} NaN, {found['inf']:,} inf")
    click.echo(preview(source))
