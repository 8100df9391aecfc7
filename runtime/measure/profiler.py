"""Times a plan's steps on a device, beside what the device can do at best."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from ...planner.dtypes import accumulator, double, is_exact, itemsize, real
from ...planner.errors import DeviceError
from ...planner.plan import Plan
from ...planner.steps.contraction import Contraction
from ...triton_kernels.choice import Choice
from ...triton_kernels.launch import Launch
from ...triton_kernels.lowering import candidates, family_of, schedule
from ..arrays.blocks import Array, Source
from ..devices.base import Buffer, Device
from ..devices.cuda.base import GpuDevice
from ..devices.kernel_device import KernelDevice
from ..execute.instructions import Program, contractions
from ..report.description import equation_of, flops_of, sizes_of
from .sample_step import SampleStep, download, upload, zero

# Sides of the products and elements of the copies that measure a device's ceilings.
_PROBES = {"cuda": (4096, 1 << 28), "cpu": (1536, 1 << 25), "interpret": (32, 1 << 12)}
_CLEAR_GAIN = 0.97  # a candidate must beat the default by more than the noise


class Timing(NamedTuple):
    seconds: float  # the median
    spread: float  # from the fastest run to the slowest, as a share of the median


def measure(
    clock: Callable[[Callable[[], object]], float], work: Callable[[], object], repeats: int
) -> Timing:
    """After two runs to warm up: one compiles and loads, and one tells the clock the host's cost."""
    work()
    clock(work)
    times = [max(clock(work), 1e-9) for _ in range(repeats)]
    return Timing(median(times), (max(times) - min(times)) / median(times))


class Profiler:
    def __init__(self, device: Device, precision: str, repeats: int) -> None:
        self.device, self.precision, self.repeats = device, precision, repeats
        self._ceilings: dict[str, float] = {}

    def time(self, work: Callable[[], object]) -> Timing:
        return measure(self.device.clock, work, self.repeats)

    def ceiling(self, kind: str) -> float:
        """For "memory", a large copy's bytes per second; for a dtype, a large product's flops per second."""
        if kind not in self._ceilings:
            side, elements = _PROBES[self.device.name.partition(":")[0]]
            if kind == "memory":
                sample = SampleStep(self.device, "i->i", [(elements,)], "float32")
            else:
                side //= 4 if is_exact(kind) else 1
                sample = SampleStep(self.device, "ik,jk->ij", [(side, side)] * 2, kind)
            step = sample.contraction
            routine = self.device.routine(step, self.precision, step.scratch_limit)
            amount = step.traffic if kind == "memory" else flops_of(step)
            self._ceilings[kind] = amount / self.time(sample.call(routine)).seconds
        return self._ceilings[kind]

    def ceilings(self) -> dict[str, Any]:
        """Those that have been measured."""
        rates = {kind: rate / 1e12 for kind, rate in self._ceilings.items() if kind != "memory"}
        return {"gb_per_second": self.ceiling("memory") / 1e9, "tflops": rates}

    def profile(self, plan: Plan, sources: Sequence[Source], tune: bool = False) -> "Profiled":
        """For a plan with no slices."""
        ((_, _, stage),) = plan.stages
        device, found = self.device, contractions(stage, plan.memory_limit)
        inputs = {node: upload(device, sources[node]) for node in stage.used_inputs}
        program = Program(stage, device, self.precision, plan.memory_limit, stage.extents, {})
        buffers, steps = dict(inputs), []
        for i, (step, (contraction, scratch)) in enumerate(zip(stage.order, found)):
            instruction = program.instructions[i]
            if instruction.routine:
                if step.output not in buffers:
                    buffers[step.output] = device.allocate(instruction.size)
                tensors = [buffers[node] for node in instruction.tensors]
                facts: dict[str, Any] = {
                    "equation": equation_of(stage, step),
                    "kernel": "numpy",
                    "tile": "",
                    "launches": [],
                }
                routine = instruction.routine
                if isinstance(device, KernelDevice):
                    choice = device.winners.choose(contraction, self.precision, scratch)
                    if tune:
                        choice = self._tune(device, contraction, scratch, tensors)
                        routine = device.prepare_choice(contraction, choice)
                        instruction = program.instructions[i] = instruction._replace(routine=routine)
                    launches = schedule(contraction, choice, device.gpu).launches
                    facts |= {
                        "kernel": family_of(choice).name,
                        "tile": str(choice),
                        "launches": self._resources(launches),
                    }
                timing = self.time(partial(routine, [x.address for x in tensors]))
                steps.append((contraction, facts | {"seconds": timing.seconds, "spread": timing.spread}))
                del tensors
            program.run([instruction], buffers)
        result = download(device, buffers.pop(stage.steps.result), plan.network.shape, plan.network.dtype)
        total = self.time(lambda: program.run(program.instructions, dict(inputs)))
        return Profiled(steps, total, result)

    def rates(self, contraction: Contraction, facts: dict[str, Any]) -> dict[str, Any]:
        """A timed step's figures, and how near it came to the ceiling that bounds it."""
        flops, seconds = flops_of(contraction), facts["seconds"]
        memory = contraction.traffic / self.ceiling("memory")
        arithmetic = flops / self.ceiling(contraction.compute) if flops else 0.0
        return facts | {
            **sizes_of(contraction),
            "dtype": contraction.output.dtype,
            "compute": contraction.compute,
            "flops": flops,
            "bytes": contraction.traffic,
            "tflops": flops / seconds / 1e12,
            "gb_per_second": contraction.traffic / seconds / 1e9,
            "bound": "arithmetic" if arithmetic > memory else "memory",
            "share": max(arithmetic, memory) / seconds,
        }

    def _resources(self, launches: Sequence[Launch]) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = [
            {"name": x.name, "grid": list(x.grid), "warps": x.warps} for x in launches
        ]
        if isinstance(self.device, GpuDevice):
            for facts, compiled in zip(found, [self.device.compiler.binary(x) for x in launches]):
                binary = compiled.result()
                facts |= {key: getattr(binary, key) for key in ("registers", "spill_bytes", "shared_bytes")}
        return found

    def _tune(
        self, device: KernelDevice, contraction: Contraction, scratch: int, tensors: list[Buffer]
    ) -> Choice:
        """Time every candidate whose result agrees with the default's, and remember the fastest."""
        dtype, addresses = contraction.output.dtype, [x.address for x in tensors]
        count = contraction.bytes_of(contraction.output) // itemsize(dtype)
        routines = {}
        for choice in candidates(contraction, device.gpu, self.precision, scratch):
            try:
                routines[choice] = partial(device.prepare_choice(contraction, choice), addresses)
            except DeviceError:
                if not routines:
                    raise
        times: dict[Choice, float] = {}
        wanted = None
        for choice, work in routines.items():
            try:
                zero(device, contraction, tensors[-1])
                work()
            except DeviceError:  # some tiles do not compile, or do not fit, on some GPUs
                if wanted is None:
                    raise
                continue
            got = download(device, tensors[-1], (count,), dtype)
            wanted = got if wanted is None else wanted
            if _agree(got, wanted, dtype, self.precision):
                times[choice] = self.time(work).seconds * (1 if times else _CLEAR_GAIN)
        best = min(times, key=times.__getitem__)
        device.winners.put(contraction, self.precision, best)
        device.routine.cache_clear()
        return best


class Profiled(NamedTuple):
    steps: list[tuple[Contraction, dict[str, Any]]]
    total: Timing  # of all steps, run back to back
    result: Array


def _agree(got: Array, wanted: Array, dtype: str, precision: str) -> bool:
    if is_exact(dtype):
        return bool(np.array_equal(got, wanted))
    coarse = precision == "fast" or accumulator(dtype) != dtype
    share = 2e-2 if coarse else 1e-4 if real(dtype) == "float32" else 1e-11
    step = max(1, got.size // 1_000_003)
    with np.errstate(all="ignore"):
        a, b = (x[::step].astype(double(dtype)) for x in (got, wanted))
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        return bool(np.allclose(a, b, rtol=0, atol=share * scale, equal_nan=True))
