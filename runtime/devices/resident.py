"""Arrays that are on the device already, whose blocks are views."""

from typing import NamedTuple

from ...planner.dtypes import itemsize, real
from ...planner.language.network import Operand
from ...planner.memory.stage import Box, Layout, dense_layout
from ...planner.steps.contraction import Contraction, Strided, alignment_of
from .base import Buffer, Device


class Resident(NamedTuple):
    """An input or an output that needs no transfer, such as a torch tensor on the GPU.

    >>> matrix = Resident(Operand((4, 6), "float32"), Buffer(address=1024, owner=None), strides=(6, 1))
    >>> buffer, layout = matrix.block((range(1, 3), range(0, 6)))  # two rows, which start 24 bytes in
    >>> buffer.address, layout
    (1048, Layout(strides=(6, 1), alignment=8))
    """

    operand: Operand
    buffer: Buffer  # its address is that of the first element
    strides: tuple[int, ...]  # in elements

    def block(self, box: Box) -> tuple[Buffer, Layout]:
        offset = sum(span.start * stride for span, stride in zip(box, self.strides))
        address = self.buffer.address + offset * itemsize(self.operand.dtype)
        return Buffer(address, self.buffer.owner), Layout(self.strides, alignment_of(address))

    def fill(self, box: Box, dense: Buffer, device: Device) -> None:
        """Copy a block in C order to its place."""
        shape, dtype = tuple(map(len, box)), self.operand.dtype
        if all(shape):
            target, layout = self.block(box)
            source = Strided(dtype, dense_layout(shape, range(len(shape))).strides)
            output = Strided(dtype, layout.strides, alignment=layout.alignment)
            copy = Contraction(shape, (source,), output, real(dtype)).merged()
            device.routine(copy, "full", 0)([dense.address, target.address])
