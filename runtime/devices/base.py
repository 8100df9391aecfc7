"""The interface of a device: it holds buffers, moves blocks in and out, and runs contractions."""

import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ...planner.memory.stage import Box
from ...planner.options import KernelOptions
from ...planner.steps.contraction import Contraction
from ..arrays.blocks import Sink, Source, box_bytes, pieces
from .sequence import KernelCallable as KernelCallable
from .sequence import PlacedStep, one_by_one

if TYPE_CHECKING:
    from concurrent.futures import Future, ThreadPoolExecutor

    from ...planner.steps.scaled import ScaledStep

Transfer = list["Future[None]"]  # a block's copies that may still be running; empty if all have finished
MovedCallback = Callable[[int], None]  # is called with the size of each piece that has been moved

_FREE_SHARE = 0.9  # the share of free memory for a job; the rest is for rounding and libraries. Not measured.
_REMEMBERED_CALLABLES = 4096  # bounds the memory of a process that keeps meeting new shapes. Not measured.


class Buffer(NamedTuple):
    """An allocation on a device."""

    address: int
    owner: Any  # the memory is freed when this is dropped


def wait(transfer: Transfer) -> None:
    """Wait until a transfer has finished, and raise any error of it."""
    for future in transfer:
        future.result()


class Device(ABC):
    """A processor with its own memory, on which steps run as callables of their tensors' addresses.

    This example doubles three numbers.
    It loads them, runs a contraction on their address, and stores the output.

    >>> import numpy as np
    >>> from triton_einsum.planner.options import DEFAULT_KERNELS
    >>> from triton_einsum.planner.steps.contraction import Strided
    >>> from triton_einsum.runtime.arrays.blocks import MemoryArray
    >>> from triton_einsum.runtime.devices.cpu.device import CpuDevice
    >>> device, array, box = CpuDevice(), MemoryArray(np.array([1.0, 2.0, 3.0])), (range(3),)
    >>> loaded, transfer = device.load(array, box, report=print)
    24
    >>> wait(transfer)
    >>> vector, output = Strided("float64", (1,)), device.allocate(24)
    >>> step = Contraction((3,), (vector,), vector, "float64", addend=vector)
    >>> add = device.kernel_fn(step, DEFAULT_KERNELS, 0)
    >>> add([loaded.address, loaded.address, output.address])
    >>> wait(device.store(output, array, box, report=print))
    24
    >>> array.array.tolist()
    [2.0, 4.0, 6.0]

    On a GPU a callable only queues its work. A transfer waits for what was queued before it began.
    """

    name: str  # as `--device` takes it
    transfer_threads = 8  # the threads that move data in each direction
    inline_bytes = 1 << 20  # a block up to this size is moved by the calling thread
    block_bytes = 0  # as in `Options`, where its default does not suit the device
    batches_launches = False  # whether `prepare_sequence` batches launches, and takes `grouped` steps

    def __init__(self) -> None:
        self.kernel_fn = lru_cache(_REMEMBERED_CALLABLES)(self.prepare)
        self.scaled_kernel_fn = lru_cache(_REMEMBERED_CALLABLES)(self.prepare_scaled)
        self._pools: dict[str, ThreadPoolExecutor] = {}  # by direction: "read" or "write"
        os.register_at_fork(after_in_child=self._pools.clear)  # their threads stay with the parent

    def __str__(self) -> str:
        return self.name

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, size: int) -> Buffer: ...

    @abstractmethod
    def prepare(
        self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        """Return the callable of a contraction. Any compilation goes on in the background.

        Call this through `kernel_fn`, which caches the result.
        `runs` is the expected number of executions, over which the cost of compiling is amortised.
        """

    @abstractmethod
    def prepare_scaled(
        self, step: "ScaledStep", options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        """Return the callable of a step with a stripped exponent. Call this through `scaled_kernel_fn`."""

    @abstractmethod
    def upload(self, source: Source, box: Box, buffer: Buffer, offset: int, size: int, fence: Any) -> None:
        """Copy one piece to the device after the work that `fence` marks, and wait for it.

        The piece goes to the `size` bytes at `offset` in the buffer.
        """

    @abstractmethod
    def download(self, sink: Sink, box: Box, buffer: Buffer, offset: int, size: int, fence: Any) -> None:
        """Copy one piece from the device after the work that `fence` marks, and wait for it."""

    def prepare_sequence(self, steps: Sequence[PlacedStep], slots: int) -> KernelCallable:
        """Return one callable for steps that always run together. It takes an address for each of `slots`."""
        return one_by_one(steps, slots)

    def fence(self) -> Any:
        """Return a marker of the work that has been queued so far, which a transfer can wait for."""
        return None

    def finish_compiling(self, report: Callable[[int, int], None] = lambda done, total: None) -> None:
        """Wait until every prepared callable is compiled. `report(done, total)` is told of the progress."""
        return

    def synchronize(self) -> None:
        """Wait until the queued work is done."""
        return

    def reserve(self, size: int) -> None:
        """Limit the device's memory to `size` bytes, including freed buffers that are kept for reuse."""
        return

    def borrowed(self) -> AbstractContextManager[None]:
        """Return a context manager that restores the thread's current GPU when it exits."""
        return nullcontext()

    def clock(self, work: Callable[[], object]) -> float:
        """Return the seconds that the device takes for the work that a call queues."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def default_limit(self, held: int = 0) -> int:
        """Return the memory limit for a job that starts now, and already has `held` bytes on the device."""
        return max(1, int(_FREE_SHARE * (self.free_bytes() + held)))

    def load(self, source: Source, box: Box, report: MovedCallback) -> tuple[Buffer, Transfer]:
        """Start to move a block into a new buffer, where it lies densely in the source's memory order."""
        size = box_bytes(box, source.operand.dtype)
        buffer = self.allocate(size)
        fence = self.fence()  # queued kernels may still be using the buffer's memory

        def move(piece: Box, offset: int, count: int) -> None:
            self.upload(source, piece, buffer, offset, count, fence)
            report(count)

        tasks = [deque([partial(move, *x)]) for x in pieces(box, source.operand)]
        return buffer, self._start("read", tasks, size)

    def store(self, buffer: Buffer, sink: Sink, box: Box, report: MovedCallback) -> Transfer:
        """Start to move a dense block to its place in the sink."""
        fence = self.fence()

        def move(piece: Box, offset: int, count: int) -> None:
            self.download(sink, piece, buffer, offset, count, fence)
            report(count)

        moves = [partial(move, *x) for x in pieces(box, sink.operand)]
        tasks = [deque(moves)] if sink.sequential else [deque([x]) for x in moves]
        return self._start("write", tasks, box_bytes(box, sink.operand.dtype))

    def _start(self, direction: str, tasks: list[deque[partial[None]]], size: int) -> Transfer:
        """Start a transfer of `size` bytes in all. Tasks run concurrently, and each task's moves in order."""
        if size <= self.inline_bytes:
            for task in tasks:
                _drain(task)
            return []
        if direction not in self._pools:
            from concurrent.futures import ThreadPoolExecutor

            self._pools[direction] = ThreadPoolExecutor(self.transfer_threads, direction)
        return [self._pools[direction].submit(_drain, task) for task in tasks]


def _drain(task: deque[partial[None]]) -> None:
    """Run a task's moves. Each is dropped as it ends, so that a finished transfer holds no buffer."""
    while task:
        task.popleft()()
