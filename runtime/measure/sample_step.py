"""Runs one contraction on a device with data of its own, for self-tests, autotuning and peak rates."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...planner.dtypes import itemsize
from ...planner.einsum_plan import plan_einsum
from ...planner.ir.expr import ScalarExpr
from ...planner.ir.network import Operand
from ...planner.ir.ops import MapReduce
from ...planner.language.binding import network_of
from ...planner.options import DEFAULT_KERNELS, Options
from ...planner.steps.contraction import Contraction
from ..arrays.blocks import Array, MemoryArray, Source, whole
from ..arrays.dtypes import numpy_dtype
from ..arrays.samples import Sample
from ..devices.base import Buffer, Device, wait
from ..devices.sequence import KernelCallable


def upload(device: Device, source: Source) -> Buffer:
    """Load a whole source into a new buffer, and wait for it."""
    buffer, transfer = device.load(source, whole(source.operand.shape), lambda _: None)
    wait(transfer)
    return buffer


def download(device: Device, buffer: Buffer, shape: Sequence[int], dtype: str) -> Array:
    """Return the start of a buffer as an array in C order."""
    array = np.empty(shape, numpy_dtype(dtype))
    wait(device.store(buffer, MemoryArray(array), whole(shape), lambda _: None))
    return array


def zero(device: Device, contraction: Contraction, output: Buffer) -> None:
    """Clear a step's output, so that whatever runs next must write all of it to be right."""
    count = contraction.size(contraction.kept)
    fill = Contraction((count,), (), contraction.output._replace(strides=(1,)), contraction.compute)
    device.kernel_fn(fill.merged(), DEFAULT_KERNELS, 0)([output.address])


class SampleStep:
    """A one-step einsum on random operands.

    >>> from triton_einsum.runtime.devices.cpu.device import CpuDevice
    >>> device = CpuDevice()
    >>> sample = SampleStep(device, "ij->ji", [(2, 3)], "int32")
    >>> work = sample.call(device.kernel_fn(sample.contraction, DEFAULT_KERNELS, 0))
    >>> work()
    >>> np.array_equal(sample.result(), sample.samples[0].array.T)
    True
    """

    def __init__(
        self,
        device: Device,
        equation: str,
        shapes: Sequence[tuple[int, ...]],
        dtype: str,
        expr: ScalarExpr | None = None,
    ) -> None:
        self.device = device
        self.samples = [Sample(Operand(shape, dtype), seed) for seed, shape in enumerate(shapes)]
        einsum = network_of(equation, [x.operand for x in self.samples], dtype)
        self.network = einsum.as_kind(MapReduce, expr=expr) if expr else einsum
        stage = plan_einsum(self.network, Options()).stages[0].stage
        (step,) = stage.order
        self.contraction: Contraction = stage.contractions()[0]
        self.buffers = [upload(device, self.samples[node]) for node in step.operands]
        self.buffers.append(device.allocate(int(np.prod(self.network.shape)) * itemsize(dtype)))

    def call(self, kernel_fn: KernelCallable) -> partial[object]:
        return partial(kernel_fn, [buffer.address for buffer in self.buffers])

    def result(self) -> Array:
        return download(self.device, self.buffers[-1], self.network.shape, self.network.dtype)
