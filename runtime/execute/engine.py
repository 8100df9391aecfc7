"""Engines, which run a plan's stages, and the replanning of a cached job when free memory changes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from ...planner.fork_safety import process_lock
from ...planner.memory.stage import Stage
from ...planner.options import Options
from ...planner.steps.contraction import SPARE_SCRATCH
from ..devices.base import Buffer, Device, Transfer, wait
from ..devices.host_device import HostDevice
from ..devices.resident import DeviceArray
from .monitor import Monitor
from .slices import Input, Output, PreparedStage, StageRunner

if TYPE_CHECKING:
    from .saved_progress import StageProgress

# Computes a stage from its inputs, with its part of any checkpoint. It returns the last block's transfer.
StageRun = Callable[[Sequence[Input], Output, Monitor, "StageProgress | None"], Transfer]

_KEPT_BYTES = 256 << 20  # of a GPU's memory between calls, outside torch's allocator
_TRANSFERS = process_lock()  # the driver's launches and buffers serve one call at a time

# The share by which a default limit may be out of date. The limit leaves a tenth of the free memory unused,
# so a plan still fits after this much is lost, and small changes do not alter a job's slices.
_TOLERANCE = 0.05
_TINY_BYTES = 1 << 20  # a job up to this size takes about as long as measuring the free memory
# A limit of this many times a plan's peak and its kernels' spare scratch does not affect the plan: scratch
# and the values between stages each take at most as much as the tensors, or half of the limit.
_AMPLE_PEAKS = 4


class Engine(ABC):
    """One device of this process, or a cluster. `str` names it for the user."""

    warning = ""  # why it is not the first choice
    slices = 1  # that a stage should have, to keep it busy
    needs_files = False  # whether outputs, and the values between stages, must be `FileArray`s

    @abstractmethod
    def default_limit(self) -> int | None:
        """Return the memory limit that holds if the user sets none."""

    @abstractmethod
    def prepare(self, stage: Stage, limit: int | None, options: Options) -> StageRun:
        """Return the function that runs a stage. `limit` is the memory that the graph's values leave it."""

    def reserve(self, size: int) -> None:
        """Set aside memory before each job, as `Device.reserve` does."""
        return


class OneDevice(Engine):
    """One device of this process. Its default limit is measured once, so that a job's plans agree on it."""

    def __init__(self, device: Device, warning: str = "", limit: int | None = None) -> None:
        """Wrap a device. A `limit` replaces its default limit."""
        self.device, self.warning, self._limit = device, warning, limit

    def __str__(self) -> str:
        return str(self.device)

    def default_limit(self) -> int | None:
        if self._limit is None:
            self._limit = self.device.default_limit()
        return self._limit

    def prepare(self, stage: Stage, limit: int | None, options: Options) -> StageRun:
        return partial(self._run, PreparedStage(stage, self.device, limit, options))

    def reserve(self, size: int) -> None:
        self.device.reserve(size)

    def _run(
        self,
        prepared: PreparedStage,
        inputs: Sequence[Input],
        output: Output,
        monitor: Monitor,
        progress: "StageProgress | None",
    ) -> Transfer:
        """Run a stage, writing each block of the output while the next is computed."""
        runner, stage = StageRunner(prepared, inputs, monitor), prepared.stage
        count = stage.slices_per_block
        leaving: Transfer = []
        for block in range(stage.blocks):
            positions = range(block * count, (block + 1) * count)
            then = positions.stop if block + 1 < stage.blocks else None
            if progress and progress.has_block(block):
                monitor.slices_skipped += count
                continue
            if progress:
                accumulated = progress.accumulate(runner, positions, then)
            else:
                accumulated = runner.accumulate(positions, _place_in(output, stage), then)
            result = runner.finish(block, accumulated)
            with monitor.phase("write"):
                wait(leaving)
            leaving = runner.store(block, result, output)
            del accumulated, result  # or they would stay allocated through the next block
            if progress:
                with monitor.phase("write"):
                    wait(leaving)
                    progress.finish_block(block, [positions.start])
        return leaving


def _place_in(output: Output, stage: Stage) -> Buffer | None:
    """Return the output's own memory, if the stage's body can write all of it there."""
    is_written_whole = not stage.slices and not stage.steps.epilogue
    return output.buffer if is_written_whole and isinstance(output, DeviceArray) and output.is_dense else None


class InPlace(OneDevice):
    """An engine with no default limit, for operands and a result that are on the device already."""

    def default_limit(self) -> None:
        return None


@contextmanager
def exclusively(device: Device) -> Iterator[None]:
    """Hold a device's own buffers for one thread's job, and then give most of their memory back."""
    with _TRANSFERS:
        try:
            yield
        finally:
            device.reserve(0 if isinstance(device, HostDevice) else _KEPT_BYTES)


class _Prepared(Protocol):
    """A job that has been planned."""

    @property
    def peak_bytes(self) -> int: ...


T = TypeVar("T", bound=_Prepared)


def has_moved(limit: int, now: int, in_flight: int = 0) -> bool:
    """Return whether a default limit is out of date. Running jobs may give back up to `in_flight` bytes.

    >>> has_moved(1000, 990), has_moved(1000, 800), has_moved(1000, 800, in_flight=300), has_moved(1000, 1200)
    (False, True, False, True)
    """
    return now > limit * (1 + _TOLERANCE) or now + in_flight < limit * (1 - _TOLERANCE)


class Replanned(Generic[T]):
    """A prepared job that is planned again when the device's free memory has changed enough to matter."""

    def __init__(self, device: Device, prepare: Callable[[OneDevice], T]) -> None:
        self._device, self._prepare = device, prepare
        self._prepared: T | None = None
        self._limit = 0  # the default limit under which it was prepared

    def current(self, held: int = 0) -> T:
        """Return the job, for the memory that is free now. `held` is as `Device.default_limit` takes it."""
        prepared = self._prepared
        if prepared is not None and prepared.peak_bytes <= _TINY_BYTES < self._limit:
            return prepared
        limit = self._device.default_limit(held)
        if prepared is not None:
            is_ample = min(limit, self._limit) >= _AMPLE_PEAKS * (prepared.peak_bytes + SPARE_SCRATCH)
            if is_ample or not has_moved(self._limit, limit):
                return prepared
        self._prepared, self._limit = self._prepare(OneDevice(self._device, limit=limit)), limit
        return self._prepared
