"""`einsum profile`: times one job, which may be a point of a sweep, and gathers its report."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import __version__
from ...planner.errors import EinsumError, OutOfRange
from ...planner.ir.build import RESULT
from ...planner.ir.network import Network, Operand
from ...planner.language.equation import in_letters
from ...planner.plan import GraphPlan
from ...planner.text import show_bytes
from ...planner.transforms.indexing import served_by
from ...runtime.arrays.blocks import Array, read_block, whole
from ...runtime.arrays.dtypes import numpy_dtype
from ...runtime.arrays.samples import Sample
from ...runtime.arrays.workspace import Workspace
from ...runtime.compile.versions import triton_version
from ...runtime.execute.engine import OneDevice
from ...runtime.execute.monitor import Monitor
from ...runtime.executor import plan_for, prepare
from ...runtime.host import processor_model
from ...runtime.measure.peers import Peer, Reference, open_peer, open_program_peer, peer_library
from ...runtime.measure.profiler import Profiled, Profiler, measure
from ...runtime.measure.reference.comparison import Comparison
from ...runtime.measure.reference.noise import Noise
from .check import reference_of, spec_of
from .job import Job
from .runner import Execution

# What the libraries raise for an einsum, a dtype or a size that they cannot do.
_BEYOND_A_PEER = (RuntimeError, TypeError, ValueError, IndexError, MemoryError)


class Bench(NamedTuple):
    """The profiler and the settings that all jobs of one command share, so ceilings are measured once."""

    profiler: Profiler
    against: Sequence[str]  # the other libraries to time
    tune: bool

    def plan(self, job: Job) -> GraphPlan:
        """Plan a job with no slices, since each step is timed on the whole of its tensors."""
        return plan_for(job.graph, job.options).within(self.profiler.device.default_limit())

    def check_fits(self, plan: GraphPlan) -> None:
        if plan.peak_bytes > (free := self.profiler.device.default_limit()):
            raise EinsumError(
                f"profiling needs all of the job's {show_bytes(plan.peak_bytes)} on the device, which has "
                f"{show_bytes(free)} free; profile smaller shapes, or use `einsum run -v`"
            )

    def run_once(self, job: Job, plan: GraphPlan, monitor: Monitor) -> None:
        """Run a job from its inputs to temporary files, for the time by phase."""
        for source in job.sources.values():
            if isinstance(source, Sample):
                _ = source.array  # making random data is not reading
        options = job.options if job.request.is_program else job.options._replace(path=plan.only.path)
        executable = prepare(job.graph, options, OneDevice(self.profiler.device))
        with Workspace() as workspace:
            execution = Execution(job, executable, workspace, monitor)
            execution.start(execution.files())
            execution.wait()

    def conditions(self) -> dict[str, Any]:
        """Return the fields that are known before any timing, and are the same for each point of a sweep."""
        return {
            "device": str(self.profiler.device),
            "processor": processor_model(),
            "versions": versions(),
            "precision": self.profiler.precision,
            "repeats": self.profiler.repeats,
        }

    def report(self, job: Job, plan: GraphPlan) -> dict[str, Any]:
        """Time each step, and return what `--json` prints."""
        profiled = self.profiler.profile(plan, job.sources, self.tune)
        if job.request.is_program:
            accuracy = self._program_accuracy_and_peers(job, profiled)
        else:
            accuracy = self._accuracy_and_peers(job, profiled)
        steps, seconds = [self.profiler.rates(*step) for step in profiled.steps], profiled.total.seconds
        timings = {
            "steps": steps,
            "ceilings": self.profiler.ceilings(steps),
            "seconds": seconds,
            "spread": profiled.total.spread,
            "tflops": sum(x["flops"] for x in steps) / seconds / 1e12,
            "gb_per_second": sum(x["bytes"] for x in steps) / seconds / 1e9,
            "share": sum(x["share"] * x["seconds"] for x in steps) / seconds,
        }
        if job.request.is_program:
            for step, name in zip(steps, profiled.makes):
                step["statement"] = job.program.compiled.final_phase(0).origins[served_by(name)]
        return identity_of(job) | self.conditions() | timings | accuracy

    def _accuracy_and_peers(self, job: Job, profiled: Profiled) -> dict[str, Any]:
        arrays = [
            x.array if isinstance(x, Sample) else read_block(x, whole(x.operand.shape))
            for x in job.equation.arguments.operands
        ]
        reference = Reference(job.equation.network, arrays, spec_of(job))
        compared = reference.compare(profiled.results[RESULT])

        def opened(name: str) -> Peer:
            if job.request.semiring:
                raise ValueError(f"its einsum has no {job.request.semiring}")
            equation, operands = (
                in_letters(job.equation.parsed(job.request)),
                _for_peers(job.equation.network, arrays),
            )
            return open_peer(name, equation, operands, self.profiler.device, self.profiler.precision)

        return {
            "error": reference.error(profiled.results[RESULT]),
            "overflowed": compared.overflowed,
            "reference": {"name": reference.name, "elements": compared.elements},
            "against": self._peers(opened, reference.error, profiled.total.seconds),
        }

    def _program_accuracy_and_peers(self, job: Job, profiled: Profiled) -> dict[str, Any]:
        compiled, reference = job.program.compiled, reference_of(job, 1, Noise())
        for output, requirement in (x for x in job.graph.guards if x[1].is_position):
            try:
                requirement.check(profiled.results[output].item())
            except OutOfRange as error:
                is_random = any(isinstance(x, Sample) for x in job.program.arrays.values())
                raise (
                    OutOfRange(f"{error}; a bare shape is random, so give positions as a file")
                    if is_random
                    else error
                ) from None

        def opened(name: str) -> Peer:
            inputs: dict[str, Any] = dict(job.program.numbers)
            for key, source in job.program.arrays.items():
                own = source.operand.dtype
                dtype = own if compiled.keeps_dtype(key, own) else compiled.dtype or own
                inputs[key] = read_block(source, whole(source.operand.shape)).astype(
                    numpy_dtype(dtype), copy=False
                )
            return open_program_peer(
                name, compiled.program, inputs, self.profiler.device, self.profiler.precision
            )

        return {
            "error": _program_error(
                {name: profiled.results[x] for name, x in job.outputs.items()}, reference
            ),
            "reference": {"name": "numpy", "elements": sum(x.size for x in reference.values())},
            "against": self._peers(
                opened, partial(_program_error, reference=reference), profiled.total.seconds
            ),
        }

    def _peers(
        self, opened: Callable[[str], Peer], error_of: Callable[[Any], float | None], our_seconds: float
    ) -> list[dict[str, Any]]:
        """Return each other library's time and error for the same job, or why it has none."""
        device, peers = self.profiler.device, []
        for name in self.against:
            device.reserve(0)  # gives the peer the buffers that are kept for reuse
            found: dict[str, Any] = {"name": name, "version": peer_library(name).__version__}
            try:
                peer = opened(name)
                timing = measure(peer.clock, peer.work, self.profiler.repeats)
                found |= {
                    "seconds": timing.seconds,
                    "spread": timing.spread,
                    "error": error_of(peer.fetch(peer.work())),
                    "speedup": timing.seconds / our_seconds,
                }
                del peer  # or its arrays would stay while the next one makes its own
            except _BEYOND_A_PEER as failure:
                found["failed"] = str(failure).partition("\n")[0] or type(failure).__name__
            peers.append(found)
        device.reserve(device.default_limit())
        return peers


def versions() -> dict[str, str]:
    return {"triton-einsum": __version__, "triton": triton_version(), "numpy": np.__version__}


def _for_peers(network: Network, arrays: Sequence[Array]) -> list[Array]:
    """Cast and conjugate the operands beforehand, so that this is not part of the peer's time."""
    cast = [x.astype(numpy_dtype(network.dtype), copy=False) for x in arrays]
    return [x.conj() if operand.conjugate else x for x, operand in zip(cast, network.operands)]


def _program_error(results: Mapping[str, Array], reference: Mapping[str, Array]) -> float:
    """Return the largest relative error of any output."""
    errors = [0.0]
    for name, wanted in reference.items():
        got, found = results[name], Comparison()
        if got.dtype.kind in "iu":  # a profile gives no output, so one that does not fit may wrap
            wanted = wanted.astype(got.dtype)
        if wanted.size:
            found.add(list(map(range, wanted.shape)), got, wanted, 0)
        errors.append(found.relative_error)
    return max(errors)


def identity_of(job: Job) -> dict[str, Any]:
    """Return the fields of a report that say what is computed, whatever the options and the files' names."""
    if job.request.is_program:
        inputs: dict[str, Any] = {name: _array(x.operand) for name, x in job.program.arrays.items()}
        inputs |= {name: {"number": str(x)} for name, x in job.program.numbers.items()}
        arrays = job.graph.arrays()
        program = job.program.compiled.program
        identity: dict[str, Any] = {"program": _normalized(job.request.text), "inputs": inputs}
        if program.sizes:
            identity["sizes"] = dict(program.sizes)
        if re.search(r"\bfor\b", re.sub(r"#.*", "", job.request.text)):  # whose indentation matters
            identity["statements"] = len(program.statements)
        return {
            "outputs": {name: _array(arrays[value]) for name, value in job.outputs.items()},
            "job": identity,
        }
    network = job.equation.network
    operands = [_array(x) | {"conjugate": x.conjugate} for x in network.operands]
    return {
        "equation": str(network),
        "shape": list(job.equation.shape),
        "dtype": network.dtype,
        "job": {"operands": operands, "semiring": job.request.semiring},
    }


def _array(operand: Operand) -> dict[str, Any]:
    return {"shape": list(operand.shape), "dtype": operand.dtype}


def _normalized(program: str) -> str:
    r"""Remove the comments and the white space, which a user may change and still have the same program.

    >>> _normalized("y[i] = 2 * x[i]  # doubled\n\nz = y[i]\n")
    'y[i]=2*x[i];z=y[i]'
    """
    uncommented = re.sub(r"#.*", "", program)
    lines = re.split(r"[;\n]", re.sub(r"\\\s*\n", "", uncommented))  # a backslash continues a line
    return ";".join(filter(None, ("".join(line.split()) for line in lines)))
