"""The `cuda` device through Triton's launcher, on torch's allocator and current stream."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import numpy as np
import torch
import triton

from ....planner.errors import DeviceError
from ....planner.memory.stage import Box
from ....triton_kernels.gpu import Gpu
from ....triton_kernels.launch import Binary, Launch
from ...arrays.blocks import Sink, Source
from ...compile.versions import triton_release
from ..base import Buffer
from ..sequence import KernelCallable
from .base import GpuDevice
from .torch_errors import raising_device_errors
from .triton_launcher import TritonLaunch, building, loaded_kernel

TORCH_CUDA = torch.version.cuda  # the CUDA release that torch was built with, if any
_DEFAULT_STREAM = 0  # the driver's handle for the default stream


class TorchDevice(GpuDevice):
    """A GPU that is driven through torch."""

    launcher_name = "torch"

    @raising_device_errors
    def __init__(self, index: int) -> None:
        if index >= torch.cuda.device_count() or torch.version.hip:
            raise DeviceError(
                f"torch {torch.__version__} sees no cuda:{index}; install a CUDA build of torch"
            )
        properties = torch.cuda.get_device_properties(index)
        capability = 10 * properties.major + properties.minor
        with building("its launcher"):
            reported = triton.runtime.driver.active.utils.get_device_properties(index)
        sizes = properties.multi_processor_count, reported["max_shared_mem"]
        clocks = (reported[x] for x in ("sm_clock_rate", "mem_clock_rate", "mem_bus_width"))
        gpu = Gpu(properties.name, capability, *sizes, triton_release(), *clocks)
        super().__init__(index, gpu)
        self._device = torch.device("cuda", index)
        self._captured: dict[int, Buffer] = {}  # by address, the tables that the user's own graphs may read

    @raising_device_errors
    def free_bytes(self) -> int:
        idle = torch.cuda.memory_reserved(self.index) - torch.cuda.memory_allocated(self.index)
        free, _total = torch.cuda.mem_get_info(self.index)
        return free + idle

    @raising_device_errors
    def allocate(self, size: int) -> Buffer:
        memory = torch.empty(max(size, 1), dtype=torch.uint8, device=self._device)
        return Buffer(memory.data_ptr(), memory)

    @raising_device_errors
    def launcher(self, launch: Launch) -> KernelCallable:
        index = self.index
        with torch.cuda.device(index):
            start = TritonLaunch(launch, self.gpu.capability, index)
        current_stream = triton.runtime.driver.active.get_current_stream

        @raising_device_errors
        def run(addresses: Sequence[int]) -> None:
            if torch.cuda.current_device() == index:
                start(addresses, current_stream(index))
            else:
                with torch.cuda.device(index):
                    start(addresses, current_stream(index))

        def run_with_scratch(addresses: Sequence[int]) -> None:
            triton.set_allocator(lambda size, alignment, stream: self.allocate(size).owner)
            run(addresses)

        def run_in_own_context(addresses: Sequence[int]) -> None:
            """Run in a copy of the context, since Triton's allocator is a context variable of the user's."""
            copy_context().run(run_with_scratch, addresses)

        return run_in_own_context if start.needs_scratch else run

    def loaded(self, launch: Launch) -> tuple[Binary, Any]:
        return loaded_kernel(launch, self.gpu.capability, self.index)

    def stream(self) -> int:
        return int(triton.runtime.driver.active.get_current_stream(self.index))

    def with_table(self, kernel_fn: KernelCallable, words: Any) -> KernelCallable:
        """Upload a table, and return the callable with the table's address as its last slot.

        The table must outlive the work of every stream that used it, and any CUDA graph that captured it.
        """
        if self._is_capturing(self.stream()):
            raise DeviceError("a first call cannot be captured in a CUDA graph; make it once before that")
        # `torch.compile` sends a thread's allocations to its graphs' pool, where nothing of ours may stay.
        with ThreadPoolExecutor(1) as another_thread:
            table = another_thread.submit(self.upload_table, words).result()
        streams = {_DEFAULT_STREAM}  # torch waits for these before it reuses the table's memory

        def run(addresses: Sequence[int]) -> None:
            stream = self.stream()
            if self._is_capturing(stream):
                self._captured[table.address] = table
            elif stream not in streams:
                table.owner.record_stream(self.fence())
                streams.add(stream)
            kernel_fn([*addresses, table.address])

        return run

    @raising_device_errors
    def _is_capturing(self, current_stream: int) -> bool:
        if current_stream == _DEFAULT_STREAM:  # which cannot be captured
            return False
        with torch.cuda.device(self.index):
            return torch.cuda.is_current_stream_capturing()

    @raising_device_errors
    def synchronize(self) -> None:
        with torch.cuda.device(self.index):
            _sleep_until_idle(self.fence())

    def fence(self) -> torch.cuda.Stream:
        """Return the caller's current stream. Transfers queue on it, which orders them after its kernels."""
        return torch.cuda.current_stream(self.index)

    @raising_device_errors
    def elapsed(self, work: Callable[[], object]) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record(self.fence())
        work()
        stop.record(self.fence())
        self.synchronize()
        return float(start.elapsed_time(stop)) / 1e3

    def upload(
        self, source: Source, box: Box, buffer: Buffer, offset: int, size: int, fence: torch.cuda.Stream
    ) -> None:
        raw = np.empty(size, np.uint8)
        source.read(box, raw)
        self._copy(lambda: buffer.owner[offset : offset + size].copy_(torch.from_numpy(raw)), fence)

    def download(
        self, sink: Sink, box: Box, buffer: Buffer, offset: int, size: int, fence: torch.cuda.Stream
    ) -> None:
        sink.write(box, self._copy(lambda: buffer.owner[offset : offset + size].cpu(), fence).numpy())

    @raising_device_errors
    def _copy(self, copy: Callable[[], torch.Tensor], stream: torch.cuda.Stream) -> torch.Tensor:
        """Run a transfer thread's copy. It first sleeps until the stream is idle, since a copy would spin.

        A new thread's current GPU is the first. Leaving `torch.cuda.stream` selects the thread's earlier GPU
        again, which since CUDA 12 creates a context there. Leaving `torch.cuda.device` creates none, so that
        comes outermost.

        A buffer made under the caller's inference mode can be written only in that mode, which a thread does
        not inherit. Other buffers can be written in it too.
        """
        with torch.cuda.device(self.index):
            _sleep_until_idle(stream)
            with torch.cuda.stream(stream), torch.inference_mode():
                return copy()


def _sleep_until_idle(stream: torch.cuda.Stream) -> None:
    """Wait for a stream by sleeping. Its own `synchronize` would spin on a core."""
    event = torch.cuda.Event(blocking=True)
    event.record(stream)
    event.synchronize()
