"""`run --check`: the same job again on the CPU in double precision.

Rounding error is bounded by the sum of the terms' magnitudes, whatever the order. So each element's
tolerance is that sum, from one more run on absolute values, times the roundings that it can have met.
"""

from collections.abc import Callable
from math import sqrt

import numpy as np

from ..planner.dtypes import HALVES, accumulator, double, is_complex, is_exact, real
from ..planner.network import Operand
from ..planner.plan import Options, Plan, make_plan
from ..runtime.arrays import Array, Derived, Source, read_block
from ..runtime.device import wait
from ..runtime.devices import open_device
from ..runtime.dtypes import limits, numpy_dtype
from ..runtime.execute import Executable
from ..runtime.file_array import FileArray
from ..runtime.monitor import Monitor
from ..runtime.program import contractions
from .comparing import compare
from .files.workspace import Workspace
from .job import Job
from .running import spill_into

_TF32_EPSILON = 2.0**-10


def check(job: Job, plan: Plan, result: FileArray, workspace: Workspace, precision: str) -> tuple[bool, str]:
    """Whether the result is within tolerance, and a line that says so."""
    dtype = job.network.dtype
    want = _again(job, plan, workspace, double(dtype), lambda x: x)
    if is_exact(dtype):
        found = compare(result, want, lambda *_: 0)
    else:
        magnitude = _again(job, plan, workspace, "float64", np.abs)
        share, least = (
            _tolerance(plan, precision),
            float(limits(dtype).smallest_subnormal),
        )
        found = compare(result, want, lambda box, _: share * read_block(magnitude, box) + least)
    verdict = f"relative error {found.relative_error:.2g}, largest difference {found.largest:.2g}"
    if found.first is None:
        return True, f"check passed against {double(dtype)} on the CPU: {verdict}"
    index, got, wanted = found.first
    return False, (
        f"check failed, so nothing was written: {found.different:,} of {found.elements:,} elements "
        f"are out of tolerance, such as {got} for {wanted} at {list(index)}; {verdict}"
    )


def _tolerance(plan: Plan, precision: str) -> float:
    dtype, operands = plan.network.dtype, len(plan.network.operands)
    sums = [step.size(step.summed) for x in plan.stages for step, _ in contractions(x.stage, None)]
    share = (operands + 16 + sum(map(sqrt, sums)) / 4) * float(limits(accumulator(dtype)).eps)
    if dtype in HALVES:
        share += (operands + 1) * float(limits(dtype).eps)
    if precision == "fast" and real(accumulator(dtype)) == "float32":
        share += 2 * operands * _TF32_EPSILON
    return share


def _again(
    job: Job, plan: Plan, workspace: Workspace, dtype: str, function: Callable[[Array], Array]
) -> FileArray:
    network = job.network

    def derived(index: int, source: Source) -> Derived:
        first = numpy_dtype(network.dtype if index in network.rounded else source.operand.dtype)
        wide = numpy_dtype(double(network.dtype))
        return Derived(source, dtype, lambda block: function(block.astype(first).astype(wide)))

    def widened(operand: Operand) -> Operand:
        return operand._replace(dtype=dtype, conjugate=operand.conjugate and is_complex(dtype))

    sources = [derived(i, source) for i, source in enumerate(job.sources)]
    wider = network._replace(
        operands=tuple(map(widened, network.operands)),
        addend=network.addend and widened(network.addend),
        dtype=dtype,
        rounded=frozenset(),
    )
    device = open_device("cpu").device
    limit = max(min(device.default_limit(), plan.memory_limit or device.default_limit()), 64 << 20)
    again = make_plan(wider, Options(memory_limit=limit, pairs=plan.pairs))
    file = FileArray.create(workspace.path(), Operand(network.shape, dtype))
    wait(Executable(again, device, "full").start(sources, file, Monitor(), spill_into(workspace)))
    return file
