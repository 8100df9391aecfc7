"""Arrays that are on the device already, whose blocks are views."""

from typing import NamedTuple

from ...planner.dtypes import itemsize, real
from ...planner.language.network import Operand
from ...planner.memory.stage import Box, Layout, dense_layout
from ...planner.steps.contraction import Contraction, Strided, alignment_of
from .base import Buffer, Device


class Resident(NamedTuple):
    operand: Operand
    buffer: Buffer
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
