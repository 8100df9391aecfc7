"""The base of the `cuda` device's two launchers."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ....planner.errors import DeviceError
from ....planner.fork_safety import cached_property
from ....planner.options import DEFAULT_KERNELS
from ....planner.steps.contraction import Contraction, Strided
from ....triton_kernels.gpu import OLDEST_CAPABILITY, Gpu
from ....triton_kernels.launch import Binary, Launch, LaunchList
from ...arrays.blocks import MemoryArray, whole
from ...compile.compiler import Compiler
from ..base import Buffer, wait
from ..kernel_device import KernelDevice
from ..sequence import KernelCallable, PlacedStep, one_by_one

if TYPE_CHECKING:
    from .driver.launches import CudaGraphCache

_FLUSH_BYTES = 256 << 20  # several times any GPU's L2 cache
_FLUSH_SECONDS = 4e-5  # less than any GPU takes to write them
# Enough flushes are queued to take this many times as long as the host last took. Not measured.
_HOST_MARGIN = 3
_FEWEST_FLUSHES, _MOST_FLUSHES = 8, 100  # the bounds on their number


class GpuDevice(KernelDevice):
    """A real GPU, with its compiler, its batched launches and its timer."""

    launcher_name: str  # as `--launcher` takes it
    # Every transfer goes to a thread, since it may wait for kernels and the caller must not.
    inline_bytes = -1
    batches_launches = True

    def __init__(self, index: int, gpu: Gpu) -> None:
        if gpu.capability < OLDEST_CAPABILITY:
            raise DeviceError(
                f"{gpu.name} is sm_{gpu.capability}, and the kernels need sm_{OLDEST_CAPABILITY} or later"
            )
        super().__init__(gpu)
        self.index, self.name = index, f"cuda:{index}"
        self._host_seconds = 0.0  # the host's time to queue the work that was last timed
        self.launch_lists: WeakKeyDictionary[KernelCallable, LaunchList] = WeakKeyDictionary()

    def __str__(self) -> str:
        return f"{self.name} ({self.gpu.name}, {self.launcher_name} launcher)"

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler(self.gpu.capability)

    @cached_property
    def graphs(self) -> "CudaGraphCache":
        from .driver.launches import CudaGraphCache

        return CudaGraphCache(self.index)

    @abstractmethod
    def loaded(self, launch: Launch) -> tuple[Binary, Any]:
        """Return the binary and the driver's handle of a kernel that has already been launched."""

    def stream(self) -> int:
        """Return the driver's handle of the stream on which a launch would be queued now."""
        return 0

    def prepare_launches(self, launch_list: LaunchList) -> KernelCallable:
        kernel_fn = super().prepare_launches(launch_list)
        self.launch_lists[kernel_fn] = launch_list
        return kernel_fn

    def prepare_sequence(self, steps: Sequence[PlacedStep], slots: int) -> KernelCallable:
        if len(steps) <= 1 and not any(step.grouped for step in steps):
            return one_by_one(steps, slots)
        from .levels import by_levels  # imported late, to keep start-up fast

        return by_levels(self, steps, slots)

    def with_table(self, kernel_fn: KernelCallable, words: Any) -> KernelCallable:
        """Upload a table, and return the callable with the table's address as its last slot."""
        table = self.upload_table(words)
        return lambda addresses: kernel_fn([*addresses, table.address])

    def upload_table(self, words: Any) -> Buffer:
        source = MemoryArray(np.asarray(words))
        buffer, transfer = self.load(source, whole(source.operand.shape), lambda _: None)
        wait(transfer)
        return buffer

    @abstractmethod
    def elapsed(self, work: Callable[[], object]) -> float:
        """Return the seconds between two events that are recorded before and after a call."""

    def clock(self, work: Callable[[], object]) -> float:
        """Return the seconds that the GPU takes for the work that a call queues, with a cold L2 cache.

        The GPU is kept busy flushing the cache while the host queues the work, which hides the launch
        overhead.
        """
        fill = Contraction((_FLUSH_BYTES // 4,), (), Strided("int32", (1,)), "int32")
        flush = self.kernel_fn(fill, DEFAULT_KERNELS, 0)
        target = self.allocate(_FLUSH_BYTES)
        to_hide_host = int(_HOST_MARGIN * self._host_seconds / _FLUSH_SECONDS)
        for _ in range(min(_MOST_FLUSHES, _FEWEST_FLUSHES + to_hide_host)):
            flush([target.address])

        def queue() -> None:
            start = time.perf_counter()
            work()
            self._host_seconds = time.perf_counter() - start

        return self.elapsed(queue)
