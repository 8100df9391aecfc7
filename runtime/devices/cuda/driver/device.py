"""The `cuda` device through the driver. Kernels run on the default stream, and transfers on their own."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .....planner.memory.stage import Box
from .....triton_kernels.gpu import Gpu
from .....triton_kernels.launch import Binary, Launch
from ....arrays.blocks import PIECE_BYTES, Bytes, Sink, Source
from ....compile.compiler import wait_for_all
from ....compile.versions import triton_release
from ...base import Buffer
from ...sequence import KernelCallable
from ..base import GpuDevice
from .calls import call, cu
from .launches import LoadedKernel, load_function
from .memory import BufferPool, Lease

# A thread sleeps while it waits for an event with this flag. Any other wait spins on a core.
_BLOCKING = int(cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC)


class _TransferStream(NamedTuple):
    """A transfer thread's CUDA stream and pinned staging buffer."""

    stream: Any  # its copies run on this, concurrently with the kernels
    address: int  # the pinned host memory, which holds one piece
    memory: Bytes  # the same memory, as an array
    event: Any  # a blocking event, to sleep on

    def finish(self) -> None:
        """Sleep until the stream's copy has finished, along with the kernels that it waits for."""
        call(cu.cuEventRecord, self.event, self.stream)
        call(cu.cuEventSynchronize, self.event)


class DriverDevice(GpuDevice):
    """A GPU that is driven through cuda-bindings."""

    launcher_name = "driver"

    def __init__(self, index: int) -> None:
        call(cu.cuInit, 0)
        device, kind = call(cu.cuDeviceGet, index), cu.CUdevice_attribute
        major, minor, multiprocessors, shared, *clocks = (
            call(cu.cuDeviceGetAttribute, attribute, device)
            for attribute in (
                kind.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                kind.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                kind.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                kind.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
                kind.CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
                kind.CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                kind.CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
            )
        )
        name = call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        gpu = Gpu(name, 10 * major + minor, multiprocessors, shared, triton_release(), *clocks)
        super().__init__(index, gpu)
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        self._pool = BufferPool(self.synchronize)
        self._compiling: list[Future[Binary]] = []  # those that `finish_compiling` must wait for
        self._function = cache(load_function)
        self._idle_events: deque[Any] = deque()  # the events of dropped fences, for reuse
        self._local = threading.local()  # holds each thread's `_TransferStream`

    def _make_current(self) -> None:
        call(cu.cuCtxSetCurrent, self._context)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        before = call(cu.cuCtxGetCurrent)
        try:
            yield
        finally:
            call(cu.cuCtxSetCurrent, before)

    def free_bytes(self) -> int:
        self._make_current()
        return int(call(cu.cuMemGetInfo)) + self._pool.idle_bytes

    def allocate(self, size: int) -> Buffer:
        self._make_current()
        return self._pool.allocate(size)

    def reserve(self, size: int) -> None:
        self._make_current()
        self._pool.limit_to(size)

    def launcher(self, launch: Launch) -> KernelCallable:
        compiled = self.compiler.binary(launch)
        self._compiling.append(compiled)

        @cache
        def kernel() -> LoadedKernel:
            return LoadedKernel(launch, compiled.result(), self._function(compiled.result()), self.allocate)

        def run(addresses: Sequence[int]) -> None:
            kernel()(addresses)

        return run

    def loaded(self, launch: Launch) -> tuple[Binary, Any]:
        binary = self.compiler.binary(launch).result()
        return binary, self._function(binary)

    def finish_compiling(self, report: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Wait for all compilations. A failure is raised later, in the job that launches that kernel."""
        compiling, self._compiling = self._compiling, []
        wait_for_all(compiling, report)

    def synchronize(self) -> None:
        fence = self.fence()
        call(cu.cuEventSynchronize, fence.value)

    def fence(self) -> Lease:
        self._make_current()
        event = self._idle_events.pop() if self._idle_events else call(cu.cuEventCreate, _BLOCKING)
        call(cu.cuEventRecord, event, 0)
        return Lease(event, self._idle_events.append)

    def elapsed(self, work: Callable[[], object]) -> float:
        start = self.fence()
        work()
        stop = self.fence()
        call(cu.cuEventSynchronize, stop.value)
        return float(call(cu.cuEventElapsedTime, start.value, stop.value)) / 1e3

    def _transfer_stream(self) -> _TransferStream:
        transfer: _TransferStream | None = getattr(self._local, "transfer", None)
        if transfer is None:
            self._make_current()
            stream = call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
            address = int(call(cu.cuMemHostAlloc, PIECE_BYTES, 0))
            memory = np.ctypeslib.as_array((ctypes.c_uint8 * PIECE_BYTES).from_address(address))
            transfer = self._local.transfer = _TransferStream(
                stream, address, memory, call(cu.cuEventCreate, _BLOCKING)
            )
        return transfer

    def upload(self, source: Source, box: Box, buffer: Buffer, offset: int, size: int, fence: Lease) -> None:
        transfer = self._transfer_stream()
        source.read(box, transfer.memory[:size])
        call(cu.cuStreamWaitEvent, transfer.stream, fence.value, 0)
        call(cu.cuMemcpyHtoDAsync, buffer.address + offset, transfer.address, size, transfer.stream)
        transfer.finish()

    def download(self, sink: Sink, box: Box, buffer: Buffer, offset: int, size: int, fence: Lease) -> None:
        transfer = self._transfer_stream()
        call(cu.cuStreamWaitEvent, transfer.stream, fence.value, 0)
        call(cu.cuMemcpyDtoHAsync, transfer.address, buffer.address + offset, size, transfer.stream)
        transfer.finish()
        sink.write(box, transfer.memory[:size])
