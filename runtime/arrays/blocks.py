"""Where a device's data comes from and goes to, a block at a time."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ...planner.dtypes import itemsize
from ...planner.language.network import Operand
from ...planner.memory.stage import Box
from .dtypes import dtype_name, numpy_dtype

Array = NDArray[Any]
Bytes = NDArray[np.uint8]

PIECE_BYTES = 4 << 20


class Source(Protocol):
    """One that is read from a file also has its `path` and `status`, and may have `linked`: the path and
    status of each other file that it needs. One in compressed chunks has `tiles`."""

    @property
    def operand(self) -> Operand: ...

    @property
    def identity(self) -> Hashable:
        """Equal for sources that hold the same data."""

    def read(self, box: Box, raw: Bytes) -> None:
        """Fill `raw` with a block, densely in the operand's memory order and the machine's byte order."""


class Sink(Protocol):
    @property
    def operand(self) -> Operand: ...

    @property
    def sequential(self) -> bool:
        """Whether it takes blocks only one after another, from the start, as a pipe does."""

    def write(self, box: Box, raw: Bytes) -> None: ...


def files_of(source: object) -> dict[str, os.stat_result | None]:
    """Every file that a source or a sink needs, each with its status if it is an input."""
    path = getattr(source, "path", None)
    return {path: getattr(source, "status", None), **dict(getattr(source, "linked", ()))} if path else {}


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def index_of(box: Box) -> tuple[Any, ...]:
    return (*(slice(span.start, span.stop) for span in box), ...)


def box_bytes(box: Box, dtype: str) -> int:
    return prod(map(len, box)) * itemsize(dtype)


def memory_order(strides: Sequence[int]) -> tuple[int, ...]:
    """Axes from slowest to fastest; empty for C order."""
    order = tuple(sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]) or -np.inf))
    return () if order == tuple(range(len(order))) else order


def as_block(raw: Bytes, box: Box, operand: Operand) -> Array:
    """A block's bytes as an array with the operand's own axes."""
    order = list(operand.memory_order)
    block = raw.view(numpy_dtype(operand.dtype)).reshape([len(box[axis]) for axis in order])
    return block.transpose(np.argsort(order)) if operand.order else block


def pieces(box: Box, operand: Operand) -> Iterator[tuple[Box, int, int]]:
    """Cut a block into boxes of at most PIECE_BYTES, each with its place and size in the dense block."""
    if not all(box):
        return
    order, inner = list(operand.memory_order), itemsize(operand.dtype)
    while order and inner * len(box[order[-1]]) <= PIECE_BYTES:
        inner *= len(box[order.pop()])
    if not order:
        yield box, 0, inner
        return
    steps = dict.fromkeys(order, 1) | {order[-1]: PIECE_BYTES // inner}
    offset = 0
    for starts in product(*(range(0, len(box[axis]), step) for axis, step in steps.items())):
        piece = list(box)
        for (axis, step), start in zip(steps.items(), starts):
            piece[axis] = box[axis][start : start + step]
        size = inner * len(piece[order[-1]])
        yield tuple(piece), offset, size
        offset += size


def read_block(source: Source, box: Box) -> Array:
    raw = np.empty(box_bytes(box, source.operand.dtype), np.uint8)
    for piece, offset, size in pieces(box, source.operand):
        source.read(piece, raw[offset : offset + size])
    return as_block(raw, box, source.operand)


def blocks(source: Source) -> Iterator[tuple[Box, Array]]:
    """The whole array, a piece at a time."""
    for box, _, _ in pieces(whole(source.operand.shape), source.operand):
        yield box, read_block(source, box)


def copy(source: Source, sink: Sink) -> None:
    for piece, _, _ in pieces(whole(sink.operand.shape), sink.operand):
        sink.write(piece, np.ascontiguousarray(read_block(source, piece)).reshape(-1).view(np.uint8))


class MappedSource:
    """Another source's elements, each passed through a function."""

    def __init__(self, source: Source, dtype: str, function: Callable[[Array], Array]) -> None:
        self._source, self._function = source, function
        self.operand = source.operand._replace(dtype=dtype)
        self.identity: Hashable = object()

    def read(self, box: Box, raw: Bytes) -> None:
        with np.errstate(all="ignore"):
            as_block(raw, box, self.operand)[...] = self._function(read_block(self._source, box))


class MemoryArray:
    """A NumPy array as a source or a sink."""

    sequential = False

    def __init__(self, array: Array, name: str = "") -> None:
        dtype = dtype_name(array.dtype, name or "an operand")
        self.array = array.view(numpy_dtype(dtype)) if array.dtype.kind == "V" else array
        order = () if array.flags.c_contiguous else memory_order(array.strides)
        self.operand = Operand(array.shape, dtype, name, order)
        self.identity: Hashable = id(array)

    def read(self, box: Box, raw: Bytes) -> None:
        np.copyto(as_block(raw, box, self.operand), self.array[index_of(box)])

    def sliced(self, indices: list[range | int]) -> "MemoryArray":
        """A sub-block. An integer drops its axis."""
        index = [
            x
            if isinstance(x, int)
            else slice(x.start, x.stop if x.stop >= 0 else None, x.step)
            if x
            else slice(0)
            for x in indices
        ]
        return MemoryArray(self.array[(*index, ...)], self.operand.name)

    def write(self, box: Box, raw: Bytes) -> None:
        self.array[index_of(box)] = as_block(raw, box, self.operand._replace(order=()))
