"""The `interpret` device: a GPU's launches, run by Triton's interpreter."""

from functools import partial
from math import inf

from ...triton_kernels.gpu import HOPPER, Gpu
from ...triton_kernels.jit.interpreter import interpret
from ...triton_kernels.launch import Launch
from .host_device import HostDevice
from .kernel_device import KernelDevice
from .sequence import KernelCallable


class InterpretDevice(HostDevice, KernelDevice):
    """A device that chooses kernels as for `gpu`, and interprets them on the host."""

    name = "interpret"

    def __init__(self, gpu: Gpu = HOPPER) -> None:
        super().__init__(gpu)

    def amortizing_runs(self, runs: float) -> float:
        """Return infinitely many runs: nothing is compiled, so specialising pays unless it is forbidden."""
        return inf if runs else 0

    def launcher(self, launch: Launch) -> KernelCallable:
        return partial(interpret, launch)
