"""The base of the devices that run each step as launches of our Triton kernels."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...planner.options import KernelOptions
from ...planner.steps.contraction import Contraction
from ...triton_kernels.choice import Choice
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import Launch, LaunchList
from ...triton_kernels.lowering import launches_for
from ..compile.tuning import AutotuneCache
from .base import Device
from .sequence import KernelCallable

if TYPE_CHECKING:
    from ...planner.steps.scaled import ScaledStep


class KernelDevice(Device):
    """A device that chooses kernels for a `Gpu`. A subclass says how one launch is started."""

    def __init__(self, gpu: Gpu) -> None:
        super().__init__()
        self.gpu = gpu
        self.autotuned = AutotuneCache(gpu)

    @abstractmethod
    def launcher(self, launch: Launch) -> KernelCallable:
        """Return a callable that starts this launch, given the address in each of its slots."""

    def amortizing_runs(self, runs: float) -> float:
        """Return the number of runs over which this device amortises a step's compilation."""
        return runs

    def choose(self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float) -> Choice:
        return self.autotuned.choose(contraction, options, scratch, self.amortizing_runs(runs))

    def prepare(
        self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        return self.prepare_choice(contraction, self.choose(contraction, options, scratch, runs))

    def prepare_choice(self, contraction: Contraction, choice: Choice) -> KernelCallable:
        return self.prepare_launches(launches_for(contraction, choice, self.gpu))

    def prepare_scaled(
        self, step: "ScaledStep", options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        from .scaled_launches import scaled_callable  # imported late, to keep start-up fast

        return scaled_callable(self, step, options, scratch, self.amortizing_runs(runs))

    def prepare_launches(self, launch_list: LaunchList) -> KernelCallable:
        """Return a callable that allocates a step's scratch, and then starts its launches in order.

        A launch's slots are the step's tensors, followed by its scratch buffers.
        """
        launches, scratch_sizes = launch_list
        launchers = [self.launcher(launch) for launch in launches]
        if len(launchers) == 1 and not scratch_sizes:
            return launchers[0]

        def run(addresses: Sequence[int]) -> None:
            scratch = [self.allocate(size) for size in scratch_sizes]
            addresses = [*addresses, *(buffer.address for buffer in scratch)]
            for launcher in launchers:
                launcher(addresses)

        return run
