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


class GpuDevice(KernelDevice):
    launcher_name: str
    inline_bytes = -1  # a transfer may wait for kernels, which the caller must not

    def __init__(self, index: int, gpu: Gpu) -> None:
        if gpu.capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"{gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
            )
        super().__init__(gpu)
        self.index, self.name = index, f"cuda:{index}"
        self._host_seconds = 0.0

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
        flush, target = self.routine(fill, "full", 0), self.allocate(_FLUSH_BYTES)
        for _ in range(min(100, 8 + int(3 * self._host_seconds / _FLUSH_SECONDS))):
            flush([target.address])

        def queue() -> None:
            start = time.perf_counter()
            work()
            self._host_seconds = time.perf_counter() - start

        return self.elapsed(queue)
