"""Loads and stores through a `View`: a flat index becomes an offset by a division for each mode."""

import triton
import triton.language as tl


@triton.jit
def offsets(index: tl.tensor, modes: tl.tuple) -> tl.tensor:
    total = index * 0
    for i in tl.static_range(len(modes) - 1):
        if modes[i].constant:
            above = index // modes[i].extent
            digit = index % modes[i].extent
        else:
            wide = index.to(tl.uint32).to(tl.uint64) * modes[i].magic.to(tl.uint64)
            above = (wide >> modes[i].shift.to(tl.uint64)).to(index.dtype)
            digit = index - above * modes[i].extent
        total += digit * modes[i].stride
        index = above
    return total + index * modes[len(modes) - 1].stride


@triton.jit
def locate(view: tl.tuple, indices: tl.tuple, shift: tl.tensor) -> tl.tuple:
    """Pointers, and which of them are inside the tensor. The indices broadcast against each other."""
    pointers = view.pointer + shift
    inside = tl.full((), 1, tl.int1)
    for i in tl.static_range(len(indices)):
        if view.axes[i].used:
            pointers += offsets(indices[i], view.axes[i].modes)
            if view.axes[i].masked:
                inside &= indices[i] < view.axes[i].size
    return pointers, inside


@triton.jit
def fetch(view: tl.tuple, indices: tl.tuple, shift: tl.tensor) -> tl.tensor:
    """Elements past the end are 0."""
    pointers, inside = locate(view, indices, shift)
    if view.signs != 0 or view.crossed:
        first = indices[len(indices) - 2] & 1
        second = indices[len(indices) - 1] & 1
        if view.crossed:
            pointers += first ^ second
        values = tl.load(pointers, inside, 0)
        negative = (tl.full((), view.signs, first.dtype) >> (2 * first + second)) & 1
        values = tl.where(negative != 0, values * -1, values)
    else:
        values = tl.load(pointers, inside, 0)
    return values


@triton.jit
def put(view: tl.tuple, indices: tl.tuple, shift: tl.tensor, values: tl.tensor) -> None:
    pointers, inside = locate(view, indices, shift)
    tl.store(pointers, values.to(view.pointer.dtype.element_ty), inside)


@triton.jit
def fetch_tile(
    view: tl.tuple, batch: tl.tensor, rows: tl.tensor, columns: tl.tensor, shift: tl.tensor
) -> tl.tensor:
    if view.flipped:
        tile = tl.trans(fetch(view, (batch, rows[None, :], columns[:, None]), shift))
    else:
        tile = fetch(view, (batch, rows[:, None], columns[None, :]), shift)
    return tile


@triton.jit
def span(tile: tl.tensor, SIZE: tl.constexpr, INDEX: tl.constexpr) -> tl.tensor:
    """The indices that a tile covers along one axis."""
    return tl.cast(tile, INDEX) * SIZE + tl.arange(0, SIZE).to(INDEX)


@triton.jit
def along(indices: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """A vector as one axis of a matrix."""
    return tl.expand_dims(indices, 1 - AXIS)
