"""`--check`: compares a job's outputs with an independent reference, and says what it found.

An einsum is compared with NumPy, and with a rerun in double precision where that leaves any element open.
A program is compared with NumPy. `tolerance.py` says how close each must be.
Gradients are compared with finite differences of NumPy's result.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import isfinite, isnan, log2
from typing import NamedTuple

import numpy as np

from ...planner.dtypes import DTYPES, double, is_complex, is_integral, real
from ...planner.einsum_plan import EinsumPlan
from ...planner.errors import EinsumError
from ...planner.ir.build import RESULT, Arguments
from ...planner.ir.network import Network, Operand
from ...planner.ir.ops import Contract, MapReduce
from ...planner.memory.stage import Box
from ...planner.options import Options
from ...planner.plan import GraphPlan, make_plan
from ...planner.promotion import as_float, widened_for
from ...planner.search.path import to_path
from ...planner.text import plural, shorten, show_shape
from ...planner.transforms.exponent import EXPONENT
from ...runtime.arrays.blocks import Array, MappedSource, MemoryArray, Source, blocks, read_block, whole
from ...runtime.arrays.dtypes import limits, numpy_dtype
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.registry import open_device
from ...runtime.measure.reference.comparison import Comparison, compare
from ...runtime.measure.reference.differences import ReferenceFunction, slope_error
from ...runtime.measure.reference.evaluation import Evaluation, ScaledEvaluation, times_two_to
from ...runtime.measure.reference.grids import AxisIndices, gather
from ...runtime.measure.reference.noise import Noise
from ...runtime.measure.reference.rerun import rerun
from ...runtime.measure.reference.semirings import NUMPY_SEMIRINGS, score_of
from ...runtime.measure.reference.spec import EinsumSpec, grouped_spec, read_equation
from ...runtime.measure.reference.tiling import TilePlan, plan_tiles
from ..display.progress import note
from ..errors import CheckFailed
from .job import Job
from .tolerance import NOISE_MARGIN, noise_for, noisy_runs, tolerance_of, with_lost_range

_FAILED = "check failed, so nothing was written"
_LEAST_RERUN_BYTES = 64 << 20  # a limit that just fits the job may not fit it in double precision
_LEAST_NOISY_RUNS = 2  # one alone might leave a scalar nearly as it is
_GRADIENT_GROUPS = 8  # more gradients share their directions, so that a large network takes no more runs
_TELLING = 0.5  # of an output's largest element; a wider tolerance shows nothing

_Allowed = Callable[[Box, Array], Array | float]  # a block's tolerance, from its wanted values


class Verdict(NamedTuple):
    """The outcome of one comparison, with the line that reports it."""

    passed: bool
    line: str


def verify(
    job: Job,
    plan: GraphPlan,
    files: Mapping[str, FileArray],
    workspace: Workspace,
    iterations: int = 0,
    indices: Mapping[str, int] | None = None,
) -> None:
    """Print the verdicts on a job's finished outputs, and raise `CheckFailed` if any is wrong.

    `iterations` are those that ran before the job's graph, and `indices` is the assignment that it found.
    """
    outputs = {name: files[value] for name, value in job.outputs.items()}
    if job.graph.gradients:
        verdicts = [_check_gradients(job, outputs)]
    elif job.request.is_program:
        verdicts = _check_program(job, outputs, iterations)
    else:
        verdicts = [_check_einsum(job, plan, outputs, workspace, indices)]
    failed = [x for x in verdicts if not x.passed]
    for verdict in failed or verdicts:
        note(verdict.line)
    if failed:
        raise CheckFailed


def _verdict(found: Comparison, against: str, dtype: str) -> Verdict:
    details = []
    if found.overflowed:
        details.append(f"{plural(found.overflowed, 'element')} overflowed {dtype}")
    if others := found.not_finite - found.overflowed:
        details.append(f"{plural(others, 'element')} of inf or NaN")
    if found.not_finite < found.elements or not details:
        errors = f"relative error {found.relative_error:.2g}, largest difference {found.largest:.2g}"
        details.append(f"the others have {errors}" if details else errors)
    if found.first is None:
        return Verdict(True, f"check passed against {against}: {'; '.join(details)}")
    index, got, wanted = found.first
    return Verdict(
        False,
        f"{_FAILED}: against {against}, {found.different:,} of {found.elements:,} elements "
        f"are out of tolerance, such as {got} for {wanted} at {list(index)}; {'; '.join(details)}",
    )


# Einsums.


def spec_of(job: Job) -> EinsumSpec:
    """Return the reference's own reading of the request's text, which takes nothing from the planner."""
    request, dtype = job.request, job.equation.network.dtype
    operands, scale, added = job.equation.stored
    if request.semiring:
        operands = tuple(NUMPY_SEMIRINGS[request.semiring].cast(x, dtype) for x in operands)
    spec = EinsumSpec([], (), operands, dtype, request.conj, scale, added, semiring=request.semiring)
    if job.equation.grouping:
        return grouped_spec(spec, request.text, request.words, dict(request.sizes))
    terms, output = read_equation(request.text, request.words, [len(x.operand.shape) for x in operands])
    return replace(spec, terms=terms, output=output)


def _check_einsum(
    job: Job,
    plan: GraphPlan,
    outputs: Mapping[str, FileArray],
    workspace: Workspace,
    indices: Mapping[str, int] | None,
) -> Verdict:
    if job.tree:  # the job ran each pair on its own, and the bound is that of the whole einsum
        plan = make_plan(job.equation.graph, Options(path=to_path(job.tree.pairs))).within(plan.memory_limit)
    contracted, result = plan.parts[0].plan._replace(memory_limit=plan.memory_limit), outputs[RESULT]
    if EXPONENT in outputs:
        exponent = float(read_block(outputs[EXPONENT], ()))
        if not isfinite(exponent):
            return Verdict(False, f"{_FAILED}: the exponent is {exponent}")
        return _ScaledCheck(job, contracted, result, workspace, exponent).verdict()
    check = _EinsumCheck(job, contracted, result, workspace)
    verdict = check.verdict()
    if indices is None or not verdict.passed:
        return verdict
    score, magnitude = score_of(check.spec, indices)
    allowed = 0 if is_integral(check.spec.dtype) else tolerance_of(contracted, "full").of(score, magnitude)
    found, best = Comparison(), read_block(result, ())
    found.add([], best, score, allowed)
    if found.different:
        return Verdict(False, f"{_FAILED}: the assignment scores {score}, not {best}")
    return Verdict(True, f"{verdict.line}; the assignment has that score")


class _EinsumCheck:
    """A comparison of an einsum's result with NumPy's, with a rerun's, or with both."""

    def __init__(self, job: Job, plan: EinsumPlan, result: FileArray, workspace: Workspace) -> None:
        self.spec, self._equation = spec_of(job), job.equation
        self._plan, self._result, self._workspace = plan, result, workspace
        self._arithmetic = NUMPY_SEMIRINGS[job.request.semiring] if job.request.semiring else None
        # Integers have no tolerance, and must be equal.
        self._tolerance = (
            None if is_integral(result.operand.dtype) else tolerance_of(plan, job.options.precision)
        )

    def verdict(self) -> Verdict:
        spec, network = self.spec, self._equation.network
        shapes = (self._equation.shape, spec.merged_shape), (self._result.operand.shape, spec.shape)
        for got, wanted in shapes:
            if got != wanted:
                return Verdict(False, f"{_FAILED}: the result is {show_shape(got)}, not {show_shape(wanted)}")
        dtype = network.out_dtype or network.dtype
        rerun_name = f"a rerun in {double(network.dtype)} on the CPU"
        tiling = plan_tiles(spec)
        if tiling is None:
            caveat = "which shares the planner (NumPy would take too long)"
            return _verdict(self._against_rerun(), f"{rerun_name}, {caveat}", dtype)
        by_numpy = Comparison(any_order=True)
        for indices, wanted_tile, allowed in self._numpy_tiles(tiling):
            by_numpy.add(indices, gather(self._result, indices), wanted_tile, allowed)
        covered = "every element" if tiling.whole else f"a sample of {by_numpy.elements:,}"
        numpy_name = f"{spec.evaluator} on {covered}"
        if by_numpy.different or (tiling.whole and not by_numpy.unsettled):
            return _verdict(by_numpy, numpy_name, dtype)
        by_rerun = self._against_rerun()
        if by_rerun.different:
            return _verdict(by_rerun, rerun_name, dtype)
        worse = max(by_numpy, by_rerun, key=lambda x: (x.not_finite, x.relative_error))
        return _verdict(worse, f"{numpy_name}, and {rerun_name} on all", dtype)

    def _against_rerun(self) -> Comparison:
        wanted, allowed = self._rerun_values()
        return compare(self._result, wanted, allowed, any_order=is_complex(self._equation.network.dtype))

    def _numpy_tiles(self, tiling: TilePlan) -> Iterator[tuple[list[AxisIndices], Array, Array | float]]:
        """Yield each tile's indices, NumPy's values there, and their tolerances."""
        spec, tiles = self.spec, Evaluation(self.spec, tiling).tiles()
        if self._tolerance is None:
            for indices, wanted in tiles:
                yield indices, read_block(self._as_stored(MemoryArray(wanted)), whole(wanted.shape)), 0
            return
        if self._arithmetic:
            nudged = [self._arithmetic.nudged(x, spec.dtype) for x in spec.operands]
            spec = replace(spec, operands=nudged, dtype="float64")
        bounds = Evaluation(spec, tiling, magnitudes=not self._arithmetic).tiles()
        for (indices, wanted), (_, bound) in zip(tiles, bounds):
            yield indices, wanted, self._allowed(wanted, bound)

    def _rerun_values(self) -> tuple[Source, _Allowed]:
        """Return the rerun's values, and their tolerances."""
        network, arguments, arithmetic = self._equation.network, self._equation.arguments, self._arithmetic
        if arithmetic:
            arguments = arguments.map(lambda x: arithmetic.cast(x, network.dtype))
        wanted = self._rerun(network, arguments)
        if self._tolerance is None:
            return self._as_stored(wanted), lambda *_: 0
        if arithmetic:
            nudged = arguments.map(lambda x: arithmetic.nudged(x, network.dtype))
            bounds = self._rerun(network.replace(dtype="float64"), nudged)
        else:
            bounds = self._rerun(network, arguments, magnitudes=True)
        return wanted, lambda box, values: self._allowed(values, read_block(bounds, box))

    def _rerun(
        self,
        network: Network,
        arguments: Arguments[Source],
        magnitudes: bool = False,
        exponent: FileArray | None = None,
    ) -> FileArray:
        free = open_device("cpu").device.default_limit()
        limit = max(min(free, self._plan.memory_limit or free), _LEAST_RERUN_BYTES)
        options = Options(memory_limit=limit, path=self._plan.path)
        dtype = "float64" if magnitudes else double(network.dtype)
        file = FileArray.create(self._workspace.path(), Operand(network.shape, dtype))
        rerun(network, arguments, file, options, self._workspace, magnitudes, exponent)
        return file

    def _allowed(self, wanted: Array, bound: Array) -> Array:
        """Return the tolerances, from the result for the operands' absolute values or nudged values."""
        assert self._tolerance
        magnitudes = self._arithmetic.magnitudes(wanted, bound) if self._arithmetic else bound
        return self._tolerance.of(wanted, magnitudes)

    def _as_stored(self, wanted: Source) -> Source:
        """Cast integers to the result's dtype. A narrower one wraps, but keeps a semiring's infinity."""
        dtype = self._result.operand.dtype
        cast = self._arithmetic.cast(wanted, dtype) if self._arithmetic else wanted
        return MappedSource(cast, dtype, np.asarray)


class _ScaledCheck(_EinsumCheck):
    """The same comparison for a stripped exponent, which divides the references by 10**exponent too."""

    def __init__(
        self, job: Job, plan: EinsumPlan, result: FileArray, workspace: Workspace, exponent: float
    ) -> None:
        super().__init__(job, plan, result, workspace)
        self._tolerance = with_lost_range(tolerance_of(plan, job.options.precision), plan.network.dtype)
        # Zeros are zeros at any exponent, so they are judged at the reference's own, where it is not 0.
        self._unit = _in_base_two(exponent) if any(block.any() for _, block in blocks(result)) else None

    def _numpy_tiles(self, tiling: TilePlan) -> Iterator[tuple[list[AxisIndices], Array, Array | float]]:
        tiles = ScaledEvaluation(self.spec, tiling).tiles()
        bounds = ScaledEvaluation(self.spec, tiling, magnitudes=True).tiles()
        for (indices, value), (_, bound) in zip(tiles, bounds):
            unit = bound.exponent if self._unit is None else self._unit
            wanted = value.in_units(unit)
            yield indices, wanted, self._allowed(wanted, bound.in_units(unit))

    def _rerun_values(self) -> tuple[Source, _Allowed]:
        network = self._equation.network.as_kind(Contract, dtype=double(self._equation.network.dtype))

        def scaled(magnitudes: bool) -> tuple[FileArray, float]:
            exponent = FileArray.create(self._workspace.path(), Operand((), "float64"))
            file = self._rerun(network, self._equation.arguments, magnitudes, exponent)
            return file, _in_base_two(float(read_block(exponent, ())))

        values, bounds = scaled(magnitudes=False), scaled(magnitudes=True)
        unit = bounds[1] if self._unit is None else self._unit

        def in_units(file: FileArray, exponent: float) -> Source:
            return MappedSource(file, file.operand.dtype, lambda x: times_two_to(x, exponent - unit))

        return in_units(*values), lambda box, x: self._allowed(x, read_block(in_units(*bounds), box))


def _in_base_two(decimal: float) -> float:
    """Convert an exponent of 10 to one of 2, which is taken as whole if it is so within its own rounding."""
    binary = decimal * log2(10)
    is_whole = isfinite(binary) and abs(binary - round(binary)) <= 4 * limits("float64").eps * abs(binary)
    return round(binary) if is_whole else binary


# Programs.


def reference_of(
    job: Job, repeats: int, noise: Noise, arrays: Mapping[str, Array] | None = None
) -> dict[str, Array]:
    """Return a program's outputs as NumPy computes them, after its statements have run `repeats` times.

    `arrays` take the place of the job's input arrays.
    """
    from ...runtime.measure.reference.program import evaluate  # an einsum's check needs no program's syntax

    program = job.program.compiled.program
    arrays = arrays or {name: _as_computed(job, name) for name in job.program.arrays}
    dtypes = {name: job.program.compiled.dtype or x.operand.dtype for name, x in job.program.arrays.items()}
    found = evaluate(
        program.statements, {**arrays, **job.program.numbers}, repeats, noise, program.sizes, dtypes
    )
    return {name: np.asarray(found[name]) for name in program.outputs}


def _as_computed(job: Job, name: str) -> Array:
    """Read an input, cast as the options ask. Unless a dtype was named, no integer wraps before 64 bits."""
    compiled, source = job.program.compiled, job.program.arrays[name]
    array, dtype = read_block(source, whole(source.operand.shape)), source.operand.dtype
    if compiled.keeps_dtype(name, dtype):
        return array if dtype == "uint64" else array.astype(np.int64)
    if compiled.dtype and name not in compiled.stored_numbers:
        array, dtype = array.astype(numpy_dtype(compiled.dtype)), compiled.dtype
    dtype = widened_for(compiled.out_dtype, dtype)
    is_widened = dtype in compiled.guarded and not compiled.dtype
    return array.astype(numpy_dtype("int64" if is_widened else dtype), copy=False)


def _reference_arrays(job: Job, repeats: int) -> dict[str, Array]:
    """Return the input arrays for the reference, with narrow unsigned integers in a dtype that does not wrap.

    That is int64, since differences may be negative. But their sums may reach 2**64, and then it is uint64.
    A run in float64, which cannot wrap, tells which.
    """
    signed = {name: _as_computed(job, name) for name in job.program.arrays}
    unsigned = [name for name, x in job.program.arrays.items() if x.operand.dtype.startswith("uint")]
    widened = [name for name in unsigned if signed[name].dtype == np.int64]
    if not widened:
        return signed

    def cast(dtype: str) -> dict[str, Array]:
        return signed | {name: signed[name].astype(dtype) for name in widened}

    estimate = reference_of(job, repeats, Noise(), cast("float64"))

    def agrees(arrays: Mapping[str, Array]) -> bool:
        found = reference_of(job, repeats, Noise(), arrays)
        return all(np.allclose(found[name], x, equal_nan=True) for name, x in estimate.items())

    with suppress(OverflowError):  # NumPy's, for a negative number beside a uint64
        if not agrees(signed) and agrees(cast("uint64")):
            return cast("uint64")
    return signed


def _check_program(job: Job, outputs: Mapping[str, Source], iterations: int) -> list[Verdict]:
    """Judge each output, with more and more noisy runs until all pass or the runs are used up."""
    # The job's graph is the last iteration, unless a condition ends the loop: then it only copies.
    repeats = iterations if job.program.compiled.program.until else iterations + 1
    dtypes = _computing_dtypes(job, outputs)
    noise, arrays = noise_for(dtypes, job.options.precision), _reference_arrays(job, repeats)
    wanted = reference_of(job, repeats, Noise(), arrays)
    changes: dict[str, Array | float] = dict.fromkeys(wanted, 0.0)  # the largest that noise has made to each

    def verdicts() -> list[Verdict]:
        return [
            _judge_output(job, name, x, wanted[name], changes[name], noise) for name, x in outputs.items()
        ]

    for done, each in enumerate(noisy_runs(noise, dtypes), 1):
        for name, noisy in reference_of(job, repeats, each, arrays).items():
            changes[name] = np.maximum(changes[name], _largest_change(noisy, wanted[name]))
        if done >= _LEAST_NOISY_RUNS and all(x.passed for x in verdicts()):
            break
    return verdicts()


def _judge_output(
    job: Job, name: str, source: Source, wanted: Array, change: Array | float, noise: Noise
) -> Verdict:
    compiled, dtype = job.program.compiled, source.operand.dtype
    allowed = change  # an integer that comes of floats, as an argmax does, may be what a noisy run has given
    if not is_integral(dtype):
        allowed = NOISE_MARGIN * (change + noise.each * np.abs(wanted)) + float(
            limits(dtype).smallest_subnormal
        )
        if compiled.out_dtype:
            allowed += float(limits(dtype).eps) * np.abs(wanted.astype(complex))
    elif compiled.wraps_outputs:
        wanted = wanted.astype(dtype)
    box, found = whole(source.operand.shape), Comparison(any_order=True)
    if all(box):
        found.add(box, read_block(source, box), wanted, allowed)
    passed, line = _verdict(found, f"NumPy on every element of {name}", dtype)
    if (
        passed
        and not is_integral(dtype)
        and NOISE_MARGIN * np.max(change) > _TELLING * np.max(np.abs(wanted), initial=0)
    ):
        line += f"; this shows little, since rounding alone can change {name} by about its own size"
    return Verdict(passed, line)


def _computing_dtypes(job: Job, outputs: Mapping[str, Source]) -> list[str]:
    """Return the dtypes whose rounding can grow on the way. An out dtype's comes last, and cannot."""
    compiled = job.program.compiled
    networks = [x.op for each in compiled.phases for x in each.graph.nodes]
    inputs = [x.operand.dtype for x in job.program.arrays.values()]
    if compiled.out_dtype or compiled.dtype:
        dtypes = [x.dtype for x in networks]
    else:
        dtypes = [*inputs, *(x.operand.dtype for x in outputs.values())]
    dtypes += [x.function for x in compiled.program.calls if x.function in DTYPES]
    # As in NumPy, a function such as sqrt of a small integer is no float64, whatever the outputs are.
    has_small_integers = any(is_integral(x) and as_float(x) != "float64" for x in inputs)
    used = {op.dtype for x in networks if isinstance(x, MapReduce) for op in x.expr.ops}
    if has_small_integers and used & {"float16", "float32"}:
        dtypes.append("float32")
    return dtypes


@np.errstate(all="ignore")
def _largest_change(noisy: Array, wanted: Array) -> Array | float:
    """Return the largest change to any float, or each integer's own."""
    if wanted.dtype.kind in "biu":
        return np.asarray(np.abs(noisy.astype(float) - wanted))
    change = np.abs(noisy - wanted)
    return float(np.max(change, where=np.isfinite(change), initial=0))


# Gradients.


def require_checkable_gradients(job: Job) -> None:
    """Refuse, before the job runs, gradients that the reference cannot judge."""
    if any(is_integral(x.dtype) for x in job.graph.gradients):
        raise EinsumError("--check takes finite differences, which need floats; add --dtype float64")
    if not job.request.is_program and not ((tiling := plan_tiles(spec_of(job))) and tiling.whole):
        raise EinsumError(
            "--check needs NumPy's whole result, which would take too long; check smaller arrays"
        )


def _check_gradients(job: Job, outputs: Mapping[str, FileArray]) -> Verdict:
    function, inputs = _program_function(job) if job.request.is_program else _einsum_function(job)
    gradients = {x.of: _in_double(outputs[x.name]).reshape(inputs[x.of].shape) for x in job.graph.gradients}
    ((_, seed),) = job.graph.cotangents
    cotangent = _in_double(job.sources[seed])
    dtypes = [*(x.op.dtype for x in job.graph.nodes), *(x.dtype for x in job.graph.gradients)]
    noises = noisy_runs(noise_for(dtypes, job.options.precision), dtypes)
    names, count = list(gradients), min(len(gradients), _GRADIENT_GROUPS)
    groups = [{name: gradients[name] for name in names[start::count]} for start in range(count)]
    found = [slope_error(function, inputs, cotangent, group, noises) for group in groups]
    against = "finite differences of NumPy's result"
    for group, each in zip(groups, found):
        which = f"the gradient for {shorten(' or '.join(group))}"
        if each.is_partial and not each.is_allowed:
            return Verdict(
                False,
                f"{_FAILED}: {against} cannot confirm {which}, because the result holds inf or NaN; "
                "give a --cotangent that is 0 there",
            )
        if isnan(each.error):
            return Verdict(False, f"{_FAILED}: {against} cannot confirm {which}, because of inf or NaN")
        if not each.is_allowed:
            error = f"relative error {each.error / each.size:.2g}"
            return Verdict(False, f"{_FAILED}: against {against}, {which} has {error}")
    telling = [x for x in found if x.allowed < _TELLING * x.size]
    details = [f"relative error {max(x.error / x.size for x in telling):.2g}"] if telling else []
    if len(telling) < len(found):
        details.append(
            "this shows little, since ties or rounding can change a gradient by about its own size"
        )
    return Verdict(True, f"check passed against {against}: {'; '.join(details)}")


def _in_double(source: Source, rounded_to: str | None = None) -> Array:
    """Read a whole array as float64 or complex128. A real array stays real, whatever it is rounded to."""
    array, is_real = read_block(source, whole(source.operand.shape)), not is_complex(source.operand.dtype)
    if rounded_to:
        array = array.astype(numpy_dtype(real(rounded_to) if is_real else rounded_to))
    return array.astype(float if is_real else complex)


def _einsum_function(job: Job) -> tuple[ReferenceFunction, dict[str, Array]]:
    """Return NumPy's einsum as a function of the operands, and their values."""
    spec, names = spec_of(job), job.equation.stored.names().operands
    tiling = plan_tiles(spec)
    assert tiling

    def function(inputs: Mapping[str, Array], noise: Noise) -> Array:
        operands = [MemoryArray(np.asarray(noise.applied(inputs[name]))) for name in names]
        result = np.zeros(spec.shape, double(spec.dtype))
        moved = replace(spec, operands=operands, dtype=double(spec.dtype))
        for indices, tile in Evaluation(moved, tiling).tiles():
            result[np.ix_(*indices)] = tile
        return np.asarray(noise.applied(result))

    return function, {name: _in_double(x, spec.dtype) for name, x in zip(names, spec.operands)}


def _program_function(job: Job) -> tuple[ReferenceFunction, dict[str, Array]]:
    """Return NumPy's evaluation of a program's output as a function of the input arrays, and their values."""
    program = job.program.compiled.program
    arrays = {name: _as_computed(job, name) for name in job.program.arrays}

    def function(inputs: Mapping[str, Array], noise: Noise) -> Array:
        (output,) = reference_of(job, program.repeat, noise, inputs).values()
        return output

    return function, {
        name: x if is_integral(x.dtype.name) else _in_double(MemoryArray(x)) for name, x in arrays.items()
    }
