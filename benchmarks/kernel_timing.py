"""Times one case of the kernel benchmark beside its peers, and checks every element of each result.

The suites hold about 80 GB of operands. So torch makes them, and the reference in double precision, on the
GPU itself, where we and the peers all read them in place: nothing crosses to the host.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial

import torch

from triton_einsum.cli.jobs.kernels import launches_of
from triton_einsum.planner.ir.build import einsum_graph
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.language.binding import network_of
from triton_einsum.planner.options import DEFAULT_KERNELS, MANY_RUNS, Options
from triton_einsum.planner.plan import GraphPlan, make_plan
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.torch_arrays import from_numpy, to_numpy
from triton_einsum.runtime.devices.base import Buffer, Device
from triton_einsum.runtime.devices.cuda.base import GpuDevice
from triton_einsum.runtime.execute.commands import PreparedSchedule
from triton_einsum.runtime.measure.profiler import measure
from triton_einsum.runtime.measure.sample_step import download, upload
from triton_einsum.runtime.report.description import equation_of
from triton_einsum.runtime.schedule import lower_stage
from triton_einsum.triton_kernels.lowering import candidates

from . import cutensor, peers
from .cases import Case
from .common import Row, first_line

# Our result passes within twice torch's error, or under this: a few roundings in the dtype.
ACCURATE = {
    "float16": 5e-4,
    "bfloat16": 4e-3,
    "float32": 5e-7,
    "complex64": 5e-7,
    "float64": 2e-15,
    "complex128": 2e-15,
}
_DOUBLES = ("float64", "complex128")
REPEATS = 5  # timed runs of each: enough for a median that two outliers do not move
_NOT_ROUNDING = 0.1  # a peer with so large an error computed something else, and its time does not count
# Several times the device's caches, so that a copy shows the memory's own bandwidth.
_GPU_COPY_BYTES, _CPU_COPY_BYTES = 1 << 30, 1 << 27
_SMALL_COPY_BYTES = 1 << 12


def plan_of(case: Case) -> GraphPlan:
    operands = [Operand(shape, case.dtype) for shape in case.shapes]
    return make_plan(einsum_graph(network_of(case.equation, operands, case.dtype)), Options())


def relative_error(got: torch.Tensor, wanted: torch.Tensor) -> float | None:
    """The norm of the difference over the norm of the reference. None where that is not a number."""
    difference = got.to(wanted.dtype, copy=True).sub_(wanted)
    error = float(torch.linalg.vector_norm(difference) / torch.linalg.vector_norm(wanted))
    return error if math.isfinite(error) else None


def allowed_error(case: Case, torch_error: float | None) -> float:
    if case.dtype not in _DOUBLES:
        return max(ACCURATE[case.dtype], 2 * (torch_error or 0))
    # Here torch's result is the reference itself, and rounds as much as ours. Two orders of adding n random
    # terms differ by a random walk of roundings, about 0.3 * eps * sqrt(n).
    output = case.equation.partition("->")[2]
    terms = math.prod(size for label, size in case.extents.items() if label not in output)
    return ACCURATE[case.dtype] + sys.float_info.epsilon * math.sqrt(terms)


class KernelTimer:
    def __init__(self, device: Device, missing: Collection[str], repeats: int, small: bool) -> None:
        """`missing` names the peers that did not load."""
        self.device, self.repeats, self.small = device, repeats, small
        on_gpu = isinstance(device, GpuDevice)
        self._shares_memory = not (on_gpu and peers.TORCH in missing)  # with torch's tensors
        self._place = device.name if on_gpu and self._shares_memory else "cpu"
        self._has_cutensor = on_gpu and peers.CUTENSOR not in missing
        # A rehearsal does not flush the L2, which takes the simulator seconds each time.
        self._clock = device.elapsed if small and isinstance(device, GpuDevice) else device.clock

    def compile(self, cases: Iterable[Case]) -> None:
        """On all cores, and to the end, since a busy host would disturb the timing."""
        if isinstance(self.device, GpuDevice):
            launches = [
                x for case in cases for x in launches_of(plan_of(case), self.device.gpu, Options().repeated())
            ]
            for compiling in [self.device.compiler.binary(launch) for launch in launches]:
                compiling.exception()  # a failure is met again by the case that needs the kernel

    def run(self, case: Case) -> Row:
        """The row's `torch` and `cutensor` hold a peer's `speedup`, which is ours, or why it `failed`."""
        # Each allocator gives back what it kept from the last case, which the other may need.
        self.device.reserve(0)
        self.device.reserve(self.device.default_limit())
        torch.cuda.empty_cache()

        torch.manual_seed(0)
        dtype = getattr(torch, case.dtype)
        operands = [torch.randn(shape, dtype=dtype, device=self._place) for shape in case.shapes]
        double = torch.complex128 if dtype.is_complex else torch.float64
        wanted = torch.einsum(case.equation, *(x.to(double) for x in operands))
        row = self._ours(case, operands, wanted)

        def by_torch() -> torch.Tensor:
            return torch.einsum(case.equation, *operands).contiguous()

        torch_error = relative_error(by_torch(), wanted)
        row["allowed"] = allowed_error(case, torch_error)
        row["right"] = row["error"] is not None and row["error"] <= row["allowed"]
        if self._shares_memory:
            row["of_copy"] = row["bytes"] / row["seconds"] / self._copy_bytes_per_second
            row["torch"] = self._peer(by_torch, torch_error, row["seconds"])
        if case.suite == "square" and case.dtype in _DOUBLES and isinstance(self.device, GpuDevice):
            row["by int8"] = self._by_int8(case, operands, wanted)
            row["right"] &= row["by int8"].get("error", 0) <= row["allowed"]
        if self._has_cutensor and cutensor.settings(operands):
            row["cutensor"] = self._cutensor(case, operands, wanted, row["seconds"])
        return row

    def _time(self, work: Callable[[], object]) -> Row:
        timing = measure(self._clock, work, self.repeats)
        return {"seconds": timing.seconds, "spread": timing.spread}

    @cached_property
    def _copy_bytes_per_second(self) -> float:
        """Read and written, by torch's plain copy."""
        full_size = _CPU_COPY_BYTES if self._place == "cpu" else _GPU_COPY_BYTES
        size = _SMALL_COPY_BYTES if self.small else full_size
        source = torch.randn(size // torch.float32.itemsize, device=self._place)
        copy = partial(torch.empty_like(source).copy_, source)
        return 2 * size / measure(self._clock, copy, self.repeats).seconds

    def _buffer(self, tensor: torch.Tensor) -> Buffer:
        if self._shares_memory:
            return Buffer(tensor.data_ptr(), tensor)
        return upload(self.device, MemoryArray(to_numpy(tensor)))

    def _ours(self, case: Case, operands: Sequence[torch.Tensor], wanted: torch.Tensor) -> Row:
        """All of the plan's steps back to back, and each alone."""
        stage = plan_of(case).stages[0].stage
        schedule = lower_stage(stage, None, Options().repeated(), self.device.batches_launches)
        prepared = PreparedSchedule(schedule, self.device)
        # NaN, so that an element that is not written shows.
        result = torch.full(wanted.shape, math.nan, dtype=operands[0].dtype, device=self._place)
        given = {node: self._buffer(operands[node]) for node in stage.used_inputs}
        given[stage.steps.result] = self._buffer(result)

        total = self._time(lambda: prepared.run(prepared.commands, dict(given)))
        if not self._shares_memory:
            result = from_numpy(download(self.device, given[stage.steps.result], wanted.shape, case.dtype))
        error = relative_error(result, wanted)

        steps, live = [], dict(given)
        for (step, contraction, _, scratch, *_), command in zip(schedule.steps, prepared.commands):
            alone = partial(prepared.run, [command._replace(frees=())], live)
            timing = self._time(alone) if len(schedule.steps) > 1 else total
            steps.append({"equation": equation_of(stage, step), "seconds": timing["seconds"]})
            if isinstance(self.device, GpuDevice):
                choice = self.device.choose(contraction, DEFAULT_KERNELS, scratch, MANY_RUNS)
                steps[-1] |= {"kernel": choice.kernel, "tile": str(choice)}
        traffic = sum(x.contraction.traffic for x in schedule.steps)
        return total | {"error": error, "bytes": traffic, "steps": steps}

    def _by_int8(self, case: Case, operands: Sequence[torch.Tensor], wanted: torch.Tensor) -> Row:
        """A product of float64 on int8 tensor cores, whether or not that is the default on this GPU."""
        assert isinstance(self.device, GpuDevice)
        (step,) = plan_of(case).stages[0].stage.contractions()
        found = candidates(step, self.device.gpu, DEFAULT_KERNELS, step.scratch_limit)
        choice = next((x for x in found if x.kernel == "int8"), None)
        if choice is None:
            return {"failed": "the product is too small"}
        result = torch.full(wanted.shape, math.nan, dtype=operands[0].dtype, device=self._place)
        (order,) = (x.operands for x in plan_of(case).stages[0].stage.order)
        buffers = [*(self._buffer(operands[node]) for node in order), self._buffer(result)]
        timing = self._time(partial(self.device.prepare_choice(step, choice), [x.address for x in buffers]))
        if not self._shares_memory:
            result = from_numpy(download(self.device, buffers[-1], wanted.shape, case.dtype))
        error = relative_error(result, wanted)
        return timing | {"error": math.inf if error is None else error, "tile": str(choice)}

    def _peer(self, work: Callable[[], object], error: float | None, our_seconds: float) -> Row:
        if error is None or error > _NOT_ROUNDING:
            return {"failed": f"its result is wrong, with an error of {error}"}
        timing = self._time(work)
        return timing | {"error": error, "speedup": timing["seconds"] / our_seconds}

    def _cutensor(
        self, case: Case, operands: Sequence[torch.Tensor], wanted: torch.Tensor, our_seconds: float
    ) -> Row:
        """The fastest of its settings, or why the first failed."""
        tried = []
        for setting in cutensor.settings(operands):
            result = torch.zeros(wanted.shape, dtype=operands[0].dtype, device=self._place)
            try:
                with cutensor.planned(case.equation, [*operands, result], setting) as work:
                    work()
                    found = self._peer(work, relative_error(result, wanted), our_seconds)
            except (RuntimeError, ValueError) as refusal:
                found = {"failed": first_line(refusal)}
            tried.append({"setting": setting} | found)
        return min(tried, key=lambda x: x.get("seconds", math.inf))
