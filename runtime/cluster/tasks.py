"""The tasks that run on Dask workers. Each is idempotent: a retry writes the same bits to the same place."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from ...planner.errors import EinsumError
from ...planner.memory.stage import Stage
from ...planner.options import Options
from ..arrays.blocks import Array, MemoryArray, whole
from ..arrays.dtypes import numpy_dtype
from ..devices.base import Buffer, Device, wait
from ..devices.cpu.map_reduce import COMBINE
from ..devices.cpu.scaled import scaled_sum
from ..devices.cuda.base import GpuDevice
from ..devices.registry import gpu_uuid, open_device
from ..execute.monitor import Monitor
from ..execute.saved_progress import StageProgress
from ..execute.slices import Input, Output, PreparedStage, StageRunner


class WorkerDevice(NamedTuple):
    """The device that each worker opens."""

    device: str  # as `--device` takes it
    launcher: str  # as `--launcher` takes it
    by_name: bool  # whether a worker's name is the index of its GPU


class StageJob(NamedTuple):
    """Everything that a worker needs to run one stage of one job."""

    token: str  # unique; a worker keeps its `StageRunner` under this
    stage: Stage
    inputs: Sequence[Input]
    output: Output
    placement: WorkerDevice
    limit: int | None  # bytes on each worker's device
    options: Options  # their expected runs do not depend on how many workers there are
    progress: StageProgress | None  # if the job has a checkpoint


class WorkerInfo(NamedTuple):
    """A worker's description of itself."""

    device: str  # the name of the device that it opened
    gpu: str | None  # its UUID: workers that each see one GPU all call it cuda:0
    limit: int  # the memory that it could use if it were alone
    unseen: list[str]  # the paths that it cannot see


_ONE_TASK = threading.Lock()  # the memory limit is for a process, however many threads its worker has
# By token; keeps the values that no slice changes from one task to the next.
_runners: dict[str, StageRunner] = {}


def _device(placement: WorkerDevice, worker_name: object) -> Device:
    name = f"cuda:{worker_name}" if placement.by_name else placement.device
    return open_device(name, placement.launcher).device


def worker_info(placement: WorkerDevice, paths: Sequence[str], dask_worker: object) -> WorkerInfo:
    """Describe this worker. Dask passes the worker object to a parameter named `dask_worker`."""
    device = _device(placement, getattr(dask_worker, "name", 0))
    gpu = gpu_uuid(device.index) if isinstance(device, GpuDevice) else None
    return WorkerInfo(device.name, gpu, device.default_limit(), [x for x in paths if not os.path.exists(x)])


def forget(token: str) -> None:
    """Free a stage's buffers, so that other workers on the same memory have it for the next job."""
    runner = _runners.pop(token, None)
    device = runner and runner.device
    del runner
    if device and _ONE_TASK.acquire(blocking=False):  # or else another client's task is using the device
        try:
            device.reserve(0)
        finally:
            _ONE_TASK.release()


def shared(work: StageJob) -> StageJob:
    """Return the job. As a task, this sends it to each worker once, and survives the loss of any worker."""
    return work


@contextmanager
def _runner(work: StageJob) -> Iterator[StageRunner]:
    """Yield the last task's runner if that task had the same job and succeeded, or else a new one."""
    from distributed import get_worker

    with _ONE_TASK:
        runner = _runners.pop(work.token, None)
        _runners.clear()
        if runner is None:
            device = _device(work.placement, get_worker().name)
            device.reserve(work.limit or device.default_limit())
            prepared = PreparedStage(work.stage, device, work.limit, work.options)
            runner = StageRunner(prepared, work.inputs, Monitor())
        try:
            yield runner
        except FileNotFoundError as error:
            raise unseen(get_worker().address, error.filename) from None
        _runners[work.token] = runner


def unseen(worker: str, path: str) -> EinsumError:
    """Return the error for a file that a worker cannot see."""
    return EinsumError(
        f"worker {worker} cannot see {path}; put the inputs and the output on a shared file system"
    )


def _add_up(work: StageJob, runner: StageRunner, positions: range) -> Buffer:
    return work.progress.accumulate(runner, positions) if work.progress else runner.accumulate(positions)


def _write(
    work: StageJob, runner: StageRunner, block: int, accumulated: Buffer, starts: Sequence[int]
) -> None:
    wait(runner.store(block, runner.finish(block, accumulated), work.output))
    if work.progress:
        work.progress.finish_block(block, starts)


def run_blocks(work: StageJob, blocks: Sequence[int]) -> None:
    """Compute whole blocks, and write them."""
    count = work.stage.slices_per_block
    with _runner(work) as runner:
        for block in blocks:
            positions = range(block * count, (block + 1) * count)
            _write(work, runner, block, _add_up(work, runner, positions), [positions.start])


def partial_sum(work: StageJob, positions: range) -> Array:
    """Return the sum of some of a block's slices, in host memory, where Dask can move it."""
    with _runner(work) as runner:
        operand = runner.accumulator_operand(positions.start // work.stage.slices_per_block)
        accumulated = np.empty(operand.shape, numpy_dtype(operand.dtype))
        buffer = _add_up(work, runner, positions)
        sink = _as_bytes(accumulated)
        wait(runner.device.store(buffer, sink, whole(sink.operand.shape), runner.monitor.moved))
        return accumulated


def _as_bytes(accumulated: Array) -> MemoryArray:
    """View an accumulator as bytes, since it may have a scaled type, which no user's array has."""
    return MemoryArray(accumulated.reshape(-1).view(np.uint8))


def add(first: Array, second: Array, reduction: str) -> Array:
    """Combine two partial sums of one block by the stage's reduction."""
    with np.errstate(all="ignore"):
        if first.dtype.names:
            return scaled_sum(first, second)
        return np.asarray(COMBINE[reduction](first, second))


def finish_block(work: StageJob, block: int, accumulated: Array, starts: Sequence[int]) -> None:
    """Apply the epilogue to a block's sum, and write it. `starts` has each partial sum's first position."""
    with _runner(work) as runner:
        source = _as_bytes(accumulated)
        buffer, transfer = runner.device.load(source, whole(source.operand.shape), runner.monitor.moved)
        wait(transfer)
        _write(work, runner, block, buffer, starts)
