"""Sends a plan's slices to Dask as tasks. Scheduling and retries are Dask's."""

import logging
import os
import signal
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import distributed
from distributed.comm.core import CommClosedError

from ...planner.errors import DeviceError, EinsumError
from ...planner.language.network import Operand
from ...planner.plan import Plan
from ..arrays.blocks import files_of
from ..arrays.file_array import FileArray
from ..devices.registry import gpu_count
from ..execute.executable import stages
from ..execute.monitor import Monitor
from ..execute.saved_progress import Progress
from ..execute.slices import Input
from . import tasks

# Both are fixed, so that the order of additions never depends on how many workers there are.
_PARTIAL_SUMS = 64
_MOST_TASKS = 4096
_WORKER_SHARE = 0.5  # of Dask's own limit for a worker, which also holds partial sums and is killed near it


@contextmanager
def connect(address: str, device: str, launcher: str, timeout: float) -> Iterator["Cluster"]:
    logging.disable()  # Dask logs tracebacks for what it recovers from; what it cannot is raised
    with ExitStack() as stack:
        target: Any = address
        gpus = 0
        if address == "local":
            gpus = _local_gpus(device)
            # Workers inherit this, so that Ctrl-C reaches this process alone, which then closes them.
            handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
            try:
                target = stack.enter_context(_local_cluster(gpus))
            finally:
                signal.signal(signal.SIGINT, handler)
        try:
            client = stack.enter_context(distributed.Client(target, timeout=timeout, set_as_default=False))
        except (OSError, ValueError) as error:
            raise DeviceError(f"the Dask scheduler at {address} does not answer: {error}") from error
        try:
            client.wait_for_workers(1, timeout=timeout)
        except TimeoutError as error:
            raise DeviceError(
                f"the Dask scheduler at {address} has no workers; start `dask worker`"
            ) from error
        try:
            yield Cluster(client, tasks.Placement(device, launcher, by_name=gpus > 0))
        except distributed.KilledWorker as error:
            raise DeviceError("a slice kept killing its worker; try a lower --memory-limit") from error
        except (CancelledError, CommClosedError) as error:
            raise DeviceError(f"lost the Dask scheduler at {address}") from error


def _local_gpus(device: str) -> int:
    if device not in ("auto", "cuda"):
        return 0
    try:
        return gpu_count()
    except DeviceError:
        if device == "cuda":
            raise
        return 0


def _local_cluster(gpus: int) -> Any:
    cores = len(os.sched_getaffinity(0))
    workers = gpus or min(cores, max(2, cores // 4))
    threads = str(max(1, cores // workers))
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
        env=dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), threads),
    )


class Cluster:
    def __init__(self, client: Any, placement: tasks.Placement) -> None:
        self.client, self.placement = client, placement
        self._workers = client.scheduler_info(n_workers=-1)["workers"]
        self._surveyed = self._survey([])

    def __str__(self) -> str:
        kinds = Counter(x.device.partition(":")[0] for x in self._surveyed.values())
        return "Dask workers: " + ", ".join(f"{count} {kind}" for kind, count in kinds.items())

    @property
    def size(self) -> int:
        return len(self._workers)

    def _survey(self, paths: Sequence[str]) -> dict[str, tasks.Survey]:
        found = {}
        for worker, reply in self.client.run(tasks.survey, self.placement, paths, on_error="return").items():
            if isinstance(reply, DeviceError | EinsumError | ImportError):
                raise DeviceError(f"worker {worker} cannot run einsum: {reply}")
            if not isinstance(reply, Exception):  # one that has just died is Dask's to deal with
                found[worker] = reply
        if not found:
            raise DeviceError("no Dask worker answers; each needs this release of triton-einsum installed")
        return found

    def default_limit(self) -> int:
        """What the smallest worker can give. Those that share a machine's memory, or a GPU, divide it."""
        memories = {
            worker: found.gpu or self._workers[worker]["host"]
            for worker, found in self._surveyed.items()
            if worker in self._workers
        }
        sharing, limits = Counter(memories.values()), []
        for worker, memory in memories.items():
            found, dask_limit = self._surveyed[worker], self._workers[worker]["memory_limit"]
            limits.append(found.limit // sharing[memory])
            if dask_limit and not found.gpu:
                limits.append(int(_WORKER_SHARE * dask_limit))
        return min(limits)

    def run(
        self,
        plan: Plan,
        inputs: Sequence[Input],
        output: FileArray,
        precision: str,
        monitor: Monitor,
        spill: Callable[[int, Operand], FileArray],
        progress: Callable[[int], Progress] | None,
    ) -> None:
        for number, taken, target in stages(plan, inputs, output, spill):
            paths = sorted({path for x in (*taken, target) for path in files_of(x)})
            for worker, found in self._survey(paths).items():
                if found.unseen:
                    raise tasks.unseen(worker, found.unseen[0])
            stage, known = plan.stages[number].stage, progress(number) if progress else None
            work = tasks.Work(
                uuid.uuid4().hex, stage, taken, target, self.placement, precision, plan.memory_limit, known
            )
            with monitor.phase("kernels"):
                self._run_stage(work, monitor)
            with suppress(OSError):
                self.client.run(tasks.forget, work.token, on_error="ignore")

    def _run_stage(self, work: tasks.Work, monitor: Monitor) -> None:
        def submit(function: Callable[..., object], *arguments: object, priority: int = 0) -> Any:
            return self.client.submit(function, *arguments, pure=False, priority=priority)

        stage, shared = work.stage, submit(tasks.shared, work)
        count = stage.slices_per_block
        blocks = [x for x in range(stage.blocks) if not (work.progress and work.progress.has_block(x))]
        monitor.slices_skipped += (stage.blocks - len(blocks)) * count
        length = -(-count // -(-_PARTIAL_SUMS // stage.blocks))
        slices: dict[str, int] = {}  # that each watched task stands for
        watched = distributed.as_completed(loop=self.client.loop)

        def watch(future: Any, weight: int) -> Any:
            slices[future.key] = weight
            watched.add(future)
            return future

        if length == count:
            step = -(-len(blocks) // _MOST_TASKS) or 1
            for i in range(0, len(blocks), step):
                watch(
                    submit(tasks.run_blocks, shared, blocks[i : i + step]), len(blocks[i : i + step]) * count
                )
        else:
            for block in blocks:
                positions = range(block * count, (block + 1) * count)
                runs = [positions[i : i + length] for i in range(0, count, length)]
                sums = [watch(submit(tasks.partial_sum, shared, run), len(run)) for run in runs]
                while len(sums) > 1:  # a fixed tree, added as soon as it can be, so that few sums are held
                    pairs = [submit(tasks.add, a, b, priority=1) for a, b in zip(sums[::2], sums[1::2])]
                    sums = pairs + sums[2 * len(pairs) :]
                watch(
                    submit(
                        tasks.finish_block, shared, block, sums.pop(), [run.start for run in runs], priority=2
                    ),
                    0,
                )
        for future in watched:
            if future.status != "finished":
                future.result()
            monitor.advanced(slices[future.key])
