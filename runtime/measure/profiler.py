"""Times a plan's steps on a device, beside what the device can do at best."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from math import inf
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from ...planner.dtypes import accumulator, double, is_integral, itemsize, real
from ...planner.errors import DeviceError
from ...planner.options import Options
from ...planner.plan import GraphPlan, PlacedStage
from ...planner.steps.contraction import Contraction
from ...planner.steps.parts import main_part
from ...planner.target import priced_as
from ...triton_kernels.choice import Choice
from ...triton_kernels.launch import Launch
from ...triton_kernels.lowering import candidates
from ..arrays.blocks import Array, Source
from ..devices.base import Buffer, Device
from ..devices.cuda.base import GpuDevice
from ..devices.kernel_device import KernelDevice
from ..execute.commands import PreparedSchedule, shifted
from ..execute.executable import ResidentPlan
from ..report.description import equation_of, flops_of, sizes_of
from ..report.gpu_steps import Chooser, StepKernels
from ..schedule import LoweredStep
from .sample_step import SampleStep, download, upload, zero


class _Probe(NamedTuple):
    """The sizes of the jobs that measure a device's ceilings."""

    side: int  # of a square product
    elements: int  # of a copy


_PROBES = {"cuda": _Probe(4096, 1 << 28), "cpu": _Probe(1536, 1 << 25), "interpret": _Probe(32, 1 << 12)}
_CLEAR_GAIN = 0.97  # times the default's seconds, since a candidate must beat it by more than the noise
_LEAST_SECONDS = 1e-9  # a clock may read 0, and rates divide by it
_COMPARED_ELEMENTS = 1_000_003  # of a large output, about this many are compared, evenly spaced


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # from the fastest run to the slowest, as a share of the median


def measure(
    clock: Callable[[Callable[[], object]], float], work: Callable[[], object], repeats: int
) -> Timing:
    """Time some work after two warm-up runs: one compiles and loads, and one measures the host's cost."""
    work()
    clock(work)
    times = [max(clock(work), _LEAST_SECONDS) for _ in range(repeats)]
    return Timing(median(times), (max(times) - min(times)) / median(times))


def ceiling_of(step: Contraction) -> str | None:
    """Return the dtype of the product whose rate bounds a step's arithmetic, if it has any.

    A map-reduce has no tensor cores to compare with, so it gets the integers of its width, or of 16 bits.
    """
    main = main_part(step) if step.parts else step
    dtype = main.compute if main.is_product or itemsize(main.compute) > 1 else "int16"
    return priced_as(main, dtype) if flops_of(step) else None


class Profiler:
    """Times steps on one device. `options` are those of the jobs that are timed."""

    def __init__(self, device: Device, options: Options, repeats: int) -> None:
        self.device, self.options, self.precision, self.repeats = device, options, options.precision, repeats
        self._ceilings: dict[str, float] = {}

    def time(self, work: Callable[[], object]) -> Timing:
        return measure(self.device.clock, work, self.repeats)

    def ceiling(self, kind: str) -> float:
        """Return a large copy's bytes per second for "memory", or a large product's flops for a dtype."""
        if kind not in self._ceilings:
            side, elements = _PROBES[self.device.name.partition(":")[0]]
            # With no scratch, integers of several bytes stay off the tensor cores. This layout needs no
            # packing.
            is_plain = kind != "memory" and is_integral(kind) and itemsize(kind) > 1
            if kind == "memory":
                sample = SampleStep(self.device, "i->i", [(elements,)], "float32")
            else:
                if is_integral(kind):  # integers have no BLAS, and are far slower
                    side //= 4
                sample = SampleStep(
                    self.device, "ki,kj->ij" if is_plain else "ik,jk->ij", [(side, side)] * 2, kind
                )
            step = sample.contraction
            kernel_fn = self.device.kernel_fn(
                step, self.options.for_kernels, 0 if is_plain else step.scratch_limit, inf
            )
            amount = step.traffic if kind == "memory" else flops_of(step)
            self._ceilings[kind] = amount / self.time(sample.call(kernel_fn)).seconds
        return self._ceilings[kind]

    def ceilings(self, steps: Iterable[dict[str, Any]]) -> dict[str, Any]:
        """Return the ceilings that these steps, which `rates` made, are compared with."""
        rates = {x["ceiling"]: self.ceiling(x["ceiling"]) / 1e12 for x in steps if x["ceiling"]}
        return {"gb_per_second": self.ceiling("memory") / 1e9, "tflops": rates}

    def profile(self, plan: GraphPlan, sources: Mapping[str, Source], tune: bool = False) -> "Profiled":
        """Time each step of a plan that has no slices, and then all of them back to back."""
        device, graph = self.device, plan.graph
        resident = ResidentPlan(plan, device, self.options, layouts={})
        read = {x.reads[node] for x in plan.stages for node in x.stage.used_inputs}
        inputs = {name: upload(device, sources[name]) for name, _ in graph.inputs if name in read}
        steps: list[tuple[Contraction, dict[str, Any]]] = []
        makes: list[str] = []

        def time_stage(placed: PlacedStage, schedule: PreparedSchedule, buffers: dict[int, Buffer]) -> None:
            steps.extend(self._time_steps(schedule, buffers, tune))
            makes.extend([placed.makes] * (len(steps) - len(makes)))

        values, arrays = dict(inputs), graph.arrays()
        resident.run(values, time_stage)
        results = {
            x: download(device, values.pop(x), arrays[x].shape, arrays[x].dtype) for x in graph.outputs
        }
        return Profiled(steps, makes, self.time(lambda: resident.run(dict(inputs))), results)

    def _time_steps(
        self, prepared: PreparedSchedule, buffers: dict[int, Buffer], tune: bool
    ) -> Iterator[tuple[Contraction, dict[str, Any]]]:
        """Run a stage and time each step. A step that is tuned keeps its fastest kernel in `prepared`."""
        device, (stage, steps) = self.device, prepared.schedule
        for i, lowered in enumerate(steps):
            if kernel_fn := prepared.commands[i].kernel_fn:
                if lowered.step.output not in buffers:
                    buffers[lowered.step.output] = device.allocate(lowered.output_bytes)
                tensors = [buffers[node] for node in lowered.tensors]
                record: dict[str, Any] = {"equation": equation_of(stage, lowered.step)}
                if isinstance(device, KernelDevice):
                    choose: Chooser = device.choose
                    has_one_choice = lowered.grouped or lowered.contraction.action not in ("", "fused")
                    if tune and not has_one_choice:
                        fastest = self._tune(device, lowered, tensors)
                        kernel_fn = shifted(
                            device.prepare_choice(lowered.contraction, fastest), lowered.offsets
                        )
                        prepared.commands[i] = prepared.commands[i]._replace(kernel_fn=kernel_fn)
                        choose = partial(_always, fastest)
                    kernels = StepKernels.of(lowered, device.gpu, choose)
                    record |= {
                        "kernel": kernels.family,
                        "tile": kernels.tile,
                        "specialized": kernels.is_specialized,
                    }
                    record |= {"launches": self._resources(kernels.launches.launches)}
                else:
                    record |= {"kernel": "numpy", "tile": "", "specialized": False, "launches": []}
                timing = self.time(partial(kernel_fn, [x.address for x in tensors]))
                yield lowered.contraction, record | {"seconds": timing.seconds, "spread": timing.spread}
                del tensors  # so that what the step frees is freed
            prepared.run([prepared.commands[i]], buffers)

    def rates(self, contraction: Contraction, record: dict[str, Any]) -> dict[str, Any]:
        """Return a timed step's figures, and how near it came to the ceiling that bounds it."""
        flops, seconds = flops_of(contraction), record["seconds"]
        memory_seconds = contraction.traffic / self.ceiling("memory")
        kind = ceiling_of(contraction)
        arithmetic_seconds = flops / self.ceiling(kind) if kind else 0.0
        return record | {
            **sizes_of(contraction),
            "dtype": contraction.output.dtype,
            "compute": contraction.compute,
            "ceiling": kind,
            "flops": flops,
            "bytes": contraction.traffic,
            "tflops": flops / seconds / 1e12,
            "gb_per_second": contraction.traffic / seconds / 1e9,
            "bound": "arithmetic" if arithmetic_seconds > memory_seconds else "memory",
            "share": max(arithmetic_seconds, memory_seconds) / seconds,
        }

    def _resources(self, launches: Sequence[Launch]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = [
            {"name": x.name, "grid": list(x.grid), "warps": x.warps} for x in launches
        ]
        if isinstance(self.device, GpuDevice):
            for record, compiled in zip(found, [self.device.compiler.binary(x) for x in launches]):
                binary = compiled.result()
                record |= {key: getattr(binary, key) for key in ("registers", "spill_bytes", "shared_bytes")}
        return found

    def _tune(self, device: KernelDevice, lowered: LoweredStep, tensors: list[Buffer]) -> Choice:
        """Time every candidate whose result agrees with the default's, and remember the fastest."""
        contraction, scratch = lowered.contraction, lowered.scratch
        dtype, addresses = contraction.output.dtype, [x.address for x in tensors]
        count = contraction.bytes_of(contraction.output) // itemsize(dtype)
        kernel_fns = {}
        for choice in candidates(contraction, device.gpu, self.options.for_kernels, scratch):
            try:
                kernel_fns[choice] = partial(
                    shifted(device.prepare_choice(contraction, choice), lowered.offsets), addresses
                )
            except DeviceError:
                if not kernel_fns:  # the first candidate is the default, which must work
                    raise
        times: dict[Choice, float] = {}
        wanted = None
        for choice, work in kernel_fns.items():
            try:
                zero(device, contraction, tensors[-1])
                work()
            except DeviceError:  # some tiles do not compile, or do not fit, on some GPUs
                if wanted is None:
                    raise
                continue
            got = download(device, tensors[-1], (count,), dtype)
            if wanted is None:
                wanted = got
            if _agree(got, wanted, dtype, self.precision):
                is_default = not times
                times[choice] = self.time(work).seconds * (_CLEAR_GAIN if is_default else 1)
        best = min(times, key=times.__getitem__)
        device.autotuned.put(contraction, self.options.for_kernels, best)
        device.kernel_fn.cache_clear()
        return best


class Profiled(NamedTuple):
    steps: list[tuple[Contraction, dict[str, Any]]]  # each with its record, as `Profiler.rates` takes them
    makes: list[str]  # for each step, the value that its stage makes
    total: Timing  # of all steps, run back to back
    results: dict[str, Array]  # the outputs


def _always(choice: Choice, *_: object) -> Choice:
    return choice


def _agree(got: Array, wanted: Array, dtype: str, precision: str) -> bool:
    """Return whether two kernels gave the same result, within a tolerance that only a fault exceeds."""
    if is_integral(dtype):
        return bool(np.array_equal(got, wanted))
    if precision == "fast" or accumulator(dtype) != dtype:
        tolerance = 2e-2
    elif real(dtype) == "float32":
        tolerance = 1e-4
    else:
        tolerance = 1e-11
    step = max(1, got.size // _COMPARED_ELEMENTS)
    with np.errstate(all="ignore"):
        a, b = (x[::step].astype(double(dtype)) for x in (got, wanted))
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        return bool(np.allclose(a, b, rtol=0, atol=tolerance * largest, equal_nan=True))
