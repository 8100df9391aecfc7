"""Reads a block of a table at computed positions, for a map-reduce step on the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...arrays.blocks import Array


def gather(table: Array, *positions: Array) -> Array:
    """Return a table's elements at these positions, and 0 for a position that is out of range.

    The table has an axis for each mode of the step, and then one for each array of positions. Those and the
    result have the modes' axes alone. An axis of size 1 broadcasts.

    >>> gather(np.array([[[10, 20, 30]]]), np.array([[2, 7], [0, 0]])).tolist()
    [[30, 0], [10, 10]]
    """
    rank = table.ndim - len(positions)
    given = [np.reshape(x, np.shape(x) or (1,) * rank) for x in positions]
    if (sliced := _as_slices(table, given)) is not None:
        return sliced
    inside = None
    for axis, (x, extent) in enumerate(zip(given, table.shape[rank:])):
        if x.view(f"u{x.itemsize}").max() >= extent:  # as an unsigned number, a negative one is large
            own = (x >= 0) & (x < extent)
            given[axis], inside = x * own, own if inside is None else inside & own

    varying = [mode for mode in range(rank) if any(x.shape[mode] > 1 for x in given)]
    others = [mode for mode in range(rank) if mode not in varying]
    shared = [mode for mode in varying if table.shape[mode] > 1]
    dropped = [mode for mode in varying if mode not in shared]
    rows = table.transpose(*dropped, *range(rank, table.ndim), *shared, *others)[(0,) * len(dropped)]
    index = [x.squeeze(tuple(others)) for x in given]
    index += [
        np.arange(table.shape[mode]).reshape([-1 if x == mode else 1 for x in varying]) for mode in shared
    ]
    # `take` is the faster, but it would copy a whole table that is not contiguous.
    found = (
        rows.take(index[0], 0, mode="wrap")
        if len(index) == 1 and rows.flags.c_contiguous
        else rows[tuple(index)]
    )
    found = np.asarray(found).transpose(np.argsort([*varying, *others]).tolist())
    return found if inside is None else np.where(inside, found, np.zeros((), found.dtype))


def _as_slices(table: Array, positions: Sequence[Array]) -> Array | None:
    """Return the result by slicing, if each array of positions counts upwards along a mode of its own.

    That is what a fold of shifted subscripts gives.
    """
    rank = table.ndim - len(positions)
    shape = list(table.shape[:rank])
    source: list[Any] = [slice(None)] * rank
    target: list[Any] = [slice(None)] * rank
    axes = list(range(table.ndim))  # the table's axis for each of the result's, and then those of size 1
    for axis, x in enumerate(positions, rank):
        first, count = int(x.flat[0]), x.size
        start, stop = min(max(-first, 0), count), max(min(table.shape[axis] - first, count), 0)
        source.append(slice(first + start, first + stop) if start < stop else slice(0))
        if count == 1 and start < stop:
            continue
        if count == 1 or count not in x.shape or int(x.flat[-1]) - first != count - 1:
            return None
        mode = x.shape.index(count)
        if shape[mode] > 1 or (np.diff(x.ravel()) != 1).any():
            return None
        shape[mode], target[mode] = count, slice(start, max(start, stop))
        axes[mode], axes[axis] = axis, mode
    part: Array = table[tuple(source)].transpose(axes)[(..., *[0] * len(positions))]
    if list(part.shape) == shape:
        return part
    padded = np.zeros(shape, table.dtype)
    padded[tuple(target)] = part
    return padded
