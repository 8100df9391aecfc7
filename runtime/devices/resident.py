"""Arrays that are in device memory, whose blocks are views and need no transfer."""

from collections.abc import Callable, Iterable
from math import prod
from typing import NamedTuple

from ...planner.dtypes import SCALED, itemsize, real, word
from ...planner.ir.network import Operand
from ...planner.memory.stage import Box, Layout, dense_layout
from ...planner.options import DEFAULT_KERNELS
from ...planner.steps.contraction import Contraction, Strided, alignment_of
from ..arrays.blocks import Source, whole
from .base import Buffer, Device, Transfer, wait


class DeviceArray(NamedTuple):
    """An input or an output that needs no transfer, such as a torch tensor on the GPU.

    >>> matrix = DeviceArray(Operand((4, 6), "float32"), Buffer(address=1024, owner=None), strides=(6, 1))
    >>> buffer, layout = matrix.block((range(1, 3), range(0, 6)))  # two rows, which start 24 bytes in
    >>> buffer.address, layout
    (1048, Layout(strides=(6, 1), alignment=8, start=0))
    """

    operand: Operand
    buffer: Buffer  # its address is that of the first element
    strides: tuple[int, ...]  # in elements

    def block(self, box: Box) -> tuple[Buffer, Layout]:
        """Return a view of a block: its address and its layout."""
        offset = sum(span.start * stride for span, stride in zip(box, self.strides))
        address = self.buffer.address + offset * itemsize(self.operand.dtype)
        return Buffer(address, self.buffer.owner), Layout(self.strides, alignment_of(address))

    def filling(self, box: Box) -> Contraction:
        """Return the step that copies a dense, C-ordered block to its place in this array."""
        shape, dtype, layout = tuple(map(len, box)), self.operand.dtype, self.block(box)[1]
        source = Strided(dtype, dense_layout(shape, range(len(shape))).strides)
        output = Strided(dtype, layout.strides, alignment=layout.alignment)
        return _in_words(Contraction(shape, (source,), output, real(dtype))).merged()

    def fill(self, box: Box, dense: Buffer, device: Device, runs: float) -> None:
        """Copy a dense block to its place. `runs` is the expected number of such copies."""
        target = self.block(box)[0]
        if all(box) and dense.address != target.address:  # it may have been computed in its place
            device.kernel_fn(self.filling(box), DEFAULT_KERNELS, 0, runs)([dense.address, target.address])

    @property
    def is_dense(self) -> bool:
        """True if the array has the layout of a new buffer, so that a step can write straight to it."""
        shape = self.operand.shape
        return self.block(whole(shape))[1] == dense_layout(shape, range(len(shape)))

    def zero(self, device: Device, runs: float) -> None:
        """Fill a dense array with zeros."""
        dtype = self.operand.dtype
        if count := prod(self.operand.shape):
            device.kernel_fn(zeroing(count, dtype), DEFAULT_KERNELS, 0, runs)([self.buffer.address])


def zeroing(count: int, dtype: str) -> Contraction:
    """Return the step that zeroes `count` dense elements."""
    return _in_words(Contraction((count,), (), Strided(dtype, (1,)), real(dtype))).merged()


def _in_words(move: Contraction) -> Contraction:
    """Rewrite a copy or a fill of a scaled type as one of integers, with one more mode."""
    dtype = move.output.dtype
    if dtype not in SCALED:
        return move
    words = itemsize(dtype) // itemsize(word(dtype))

    def widened(tensor: Strided) -> Strided:
        return tensor._replace(dtype=word(dtype), strides=(*(words * x for x in tensor.strides), 1))

    operands = tuple(map(widened, move.operands))
    return Contraction((*move.extents, words), operands, widened(move.output), word(dtype))


class DeviceValue:
    """A value that stays on the device between stages: an input, or what a stage fills block by block."""

    def __init__(self, operand: Operand, source: Source | None = None) -> None:
        self.operand, self._source = operand, source
        self.filled: DeviceArray | None = None

    def resident(self, load: Callable[[Source, Box], tuple[Buffer, Transfer]]) -> DeviceArray:
        """Return the value as a device array. An input is loaded when it is first asked for."""
        if self.filled is None:
            assert self._source is not None
            buffer, transfer = load(self._source, whole(self.operand.shape))
            wait(transfer)
            self.filled = self._in(buffer)
        return self.filled

    def fill(self, box: Box, dense: Buffer, device: Device, runs: float) -> None:
        """Copy a dense block to its place. A block that is the whole value is kept, with no copy."""
        if box == whole(self.operand.shape):
            self.filled = self._in(dense)
            return
        if self.filled is None:
            self.filled = self._in(device.allocate(self.operand.bytes))
            self.filled.zero(device, runs)  # a gradient's diagonal skips blocks
        self.filled.fill(box, dense, device, runs)

    def moves(self, boxes: Iterable[Box]) -> set[Contraction]:
        """Return the steps that `fill` would run for these blocks."""
        operand, memory = self.operand, self._in(Buffer(0, None))  # aligned, as any new buffer
        parts = [box for box in boxes if box != whole(operand.shape) and all(box)]
        copies = set(map(memory.filling, parts))
        return copies | {zeroing(prod(operand.shape), operand.dtype)} if copies else set()

    def _in(self, buffer: Buffer) -> DeviceArray:
        operand = self.operand
        return DeviceArray(operand, buffer, dense_layout(operand.shape, operand.memory_order).strides)
