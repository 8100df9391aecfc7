"""Runs a step with a stripped exponent as launches. The host never reads a magnitude, so it never waits.

A small product scales its operands as it loads them. Before any other product, its intermediates are rescaled
in place if they have left their window, and its inputs are rescaled into copies.
"""

from collections.abc import Sequence
from typing import Protocol

from ...planner.dtypes import real
from ...planner.options import DEFAULT_KERNELS, KernelOptions
from ...planner.steps.contraction import Contraction, Strided
from ...planner.steps.scaled import ScaledProduct, ScaledStep, ScanStep, narrows
from ...triton_kernels.exponent.launches import Scalars, pointer, rescaling, scan_launches, small_launches
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import LaunchList
from ...triton_kernels.lowering import pays_for_compile
from .base import Buffer
from .sequence import KernelCallable


class _LaunchingDevice(Protocol):
    """The methods of a `KernelDevice` that a scaled step needs."""

    gpu: Gpu

    def allocate(self, size: int) -> Buffer: ...

    def prepare(
        self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float
    ) -> KernelCallable: ...

    def prepare_launches(self, launch_list: LaunchList) -> KernelCallable: ...


def scaled_callable(
    device: _LaunchingDevice, step: ScaledStep, options: KernelOptions, scratch: int, runs: float
) -> KernelCallable:
    if isinstance(step, ScanStep):
        return device.prepare_launches(scan_launches(step, device.gpu))
    # The kernel for small steps saves a launch, but must be compiled for the step's layout.
    if pays_for_compile(device.gpu.target.launch_seconds, runs) and (small := small_launches(step)):
        return device.prepare_launches(small)
    return _ScaledProductLaunches(device, step, options, scratch, runs).run


class _ScaledProductLaunches:
    """Runs a scaled product: gathers its inputs if needed, rescales them into copies, and multiplies.

    Its slots are the contraction's tensors, followed by the copies, which each call allocates.
    """

    def __init__(
        self, device: _LaunchingDevice, step: ScaledProduct, options: KernelOptions, scratch: int, runs: float
    ) -> None:
        contraction = step.contraction
        self._device, self._step, self._runs = device, step, runs
        self._sizes: list[int] = []  # the bytes of each copy
        # Each with the slots that it reads and writes.
        self._gathers: list[tuple[KernelCallable, int, int]] = []
        operands = [self._scalars(i) for i in range(len(contraction.operands))]
        output = len(operands)
        self._multiplied = [*(x.target for x in operands), output]  # the slots of the contraction itself
        trailer = pointer(output, "int64", step.trailer(contraction.output))
        slots = output + 1 + len(self._sizes)
        launches_for = rescaling(operands, contraction.compute, trailer, step.growth, slots, device.gpu)
        self._rescale = device.prepare_launches(launches_for)
        self._multiply = device.prepare(step.on_copies(), options, scratch, runs)

    def run(self, addresses: Sequence[int]) -> None:
        copies = [self._device.allocate(size) for size in self._sizes]
        slots = [*addresses, *[x.address for x in copies]]
        for gather, source, target in self._gathers:
            gather([slots[source], slots[target]])
        self._rescale(slots)
        self._multiply([slots[i] for i in self._multiplied])

    def _scalars(self, index: int) -> Scalars:
        """Describe an operand for the rescaling kernel, and give an input a slot for its rescaled copy.

        An input that has gaps, or a type with a narrow range, is first gathered by a plain copy.
        """
        step, compute = self._step, self._step.contraction.compute
        operand = step.contraction.operands[index]
        size, dtype = step.scalars(operand), real(operand.dtype)
        if index not in step.inputs:
            return Scalars(size, index, dtype, index, step.trailer(operand))
        copy = step.copy_of(index)
        target = self._new_slot(copy)
        if operand.strides == copy.strides and dtype in ("float32", "float64"):
            return Scalars(size, index, dtype, target, None)
        gathered = copy._replace(dtype=operand.dtype) if narrows(dtype, compute) else copy
        source = target if gathered == copy else self._new_slot(gathered)
        copying = _copying(step.contraction.extents, operand, gathered)
        gather = self._device.prepare(copying, DEFAULT_KERNELS, 0, self._runs)
        self._gathers.append((gather, index, source))
        return Scalars(size, source, real(gathered.dtype), target, None)

    def _new_slot(self, tensor: Strided) -> int:
        contraction = self._step.contraction
        self._sizes.append(contraction.bytes_of(tensor))
        return len(contraction.tensors) + len(self._sizes) - 1


def _copying(extents: Sequence[int], source: Strided, target: Strided) -> Contraction:
    """Return the step that copies a tensor over its own modes. It is conjugated later, when it is read."""
    own = tuple(n if stride else 1 for n, stride in zip(extents, source.strides))
    source, target = source._replace(conjugate=False), target._replace(conjugate=False)
    return Contraction(own, (source,), target, real(target.dtype)).merged()
