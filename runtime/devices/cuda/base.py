"""What the two launchers of the `cuda` device share."""

import time
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property

from ....planner.errors import DeviceError
from ....planner.steps.contraction import Contraction, Strided
from ....triton_kernels.gpu import OLDEST_CAPABILITY, Gpu
from ...compile.compiler import Compiler
from ..kernel_device import KernelDevice

_FLUSH_BYTES = 256 << 20  # several times any GPU's L2
_FLUSH_SECONDS = 4e-5  # less than any GPU takes to write them
# Flushes are queued to outlast the host's last time by this factor, within these counts. Not measured.
_HOST_MARGIN = 3
_FEWEST_FLUSHES, _MOST_FLUSHES = 8, 100


class GpuDevice(KernelDevice):
    launcher_name: str  # as `--launcher` takes it
    inline_bytes = -1  # a transfer may wait for kernels, which the caller must not

    def __init__(self, index: int, gpu: Gpu) -> None:
        if gpu.capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"{gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
            )
        super().__init__(gpu)
        self.index, self.name = index, f"cuda:{index}"
        self._host_seconds = 0.0  # that the host took to queue the work that was last timed

    def __str__(self) -> str:
        return f"{self.name} ({self.gpu.name}, {self.launcher_name} launcher)"

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.gpu.capability)

    @abstractmethod
    def elapsed(self, work: Callable[[], object]) -> float:
        """Seconds between two events, recorded before and after a call."""

    def clock(self, work: Callable[[], object]) -> float:
        """With a cold L2. The GPU is kept busy flushing it while the host queues the work, which hides
        the cost of launching."""
        fill = Contraction((_FLUSH_BYTES // 4,), (), Strided("int32", (1,)), "int32")
        flush = self.routine(fill, "full", 0)
        target = self.allocate(_FLUSH_BYTES)
        to_hide_host = int(_HOST_MARGIN * self._host_seconds / _FLUSH_SECONDS)
        for _ in range(min(_MOST_FLUSHES, _FEWEST_FLUSHES + to_hide_host)):
            flush([target.address])

        def queue() -> None:
            start = time.perf_counter()
            work()
            self._host_seconds = time.perf_counter() - start

        return self.elapsed(queue)
