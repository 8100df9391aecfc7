"""`einsum grad`: each gradient is a job of its own."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ...planner.dtypes import is_complex, is_exact
from ...planner.errors import EinsumError
from ...planner.language.gradient import gradient
from ...planner.language.network import Operand
from ...planner.plan import Plan
from ...planner.text import plural
from ...runtime.arrays.blocks import MappedSource, MemoryArray, Source, copy
from ...runtime.arrays.dtypes import result_dtype
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import Device, wait
from ...runtime.execute.executable import Executable
from ..display.progress import Display, note, show_phases
from ..files.inputs import Inputs
from ..files.outputs import Destination
from ..files.targets import check_apart
from ..options import Request
from .job import Job, open_job, plan_for
from .run import Settings, announce_device


def write_gradients(
    request: Request, wrt: Sequence[int], outputs: Sequence[str], cotangent: str | None, settings: Settings
) -> None:
    """With no `wrt`, for every operand. With no `outputs`, to standard output, one after another."""
    destinations = [Destination(name) for name in outputs]
    check_apart(x.target for x in destinations)
    with ExitStack() as stack:
        workspace = stack.enter_context(Workspace(destinations[0].folder if destinations else None))
        inputs = stack.enter_context(Inputs(workspace))
        job = open_job(request, inputs)
        wrt = wrt or range(len(job.sources))
        _check_wrt(wrt, len(job.sources), len(outputs))
        ones = np.broadcast_to(np.True_, job.network.shape)  # bool, which any dtype accepts
        cotangent_source = inputs.open(cotangent) if cotangent else MemoryArray(ones, "the cotangent")
        jobs = [_gradient_job(job, index, cotangent_source) for index in wrt]
        destinations = destinations or [Destination(None) for _ in wrt]
        wanted = [x.result._replace(dtype=_dtype(job, i), name=f"gradient {i}") for x, i in zip(jobs, wrt)]
        for destination, operand in zip(destinations, wanted):
            destination.check(operand)

        device = announce_device(settings.device, settings.launcher)
        plans = [plan_for(x.network, settings.planning, device.default_limit()) for x in jobs]
        # All are computed before any is delivered, since an output may replace an input.
        files = [
            _compute(gradient_job, plan, operand, device, workspace, settings)
            for gradient_job, plan, operand in zip(jobs, plans, wanted)
        ]
        for destination, file in zip(destinations, files):
            destination.deliver(file)


def _check_wrt(wrt: Sequence[int], operand_count: int, output_count: int) -> None:
    if output_count and output_count != len(wrt):
        raise EinsumError(
            f"{plural(len(wrt), 'gradient')} but {plural(output_count, 'output')}; "
            "give one -o for each, or choose with --wrt"
        )
    if outside := [index for index in wrt if not 0 <= index < operand_count]:
        raise EinsumError(f"there is no operand {outside[0]}: they are numbered 0 to {operand_count - 1}")


def _compute(
    job: Job, plan: Plan, wanted: Operand, device: Device, workspace: Workspace, settings: Settings
) -> FileArray:
    """One gradient in a temporary file: computed in the job's dtype, then cast to the one that is wanted."""
    computed = FileArray.create(workspace.path(), wanted._replace(dtype=job.network.dtype))
    with Display(settings.verbose) as display:
        display.begin(plan.slices, traffic=0)
        executable = Executable(plan, device, settings.precision)
        wait(executable.start(job.sources, computed, display, workspace.spill))
    if settings.verbose:
        note(f"{wanted.name} on {device}: {show_phases(display)}")
    if computed.operand.dtype == wanted.dtype:
        return computed
    cast = FileArray.create(workspace.path(), wanted)
    # A real operand of a complex einsum gets the real part, as in torch.
    copy(MappedSource(computed, wanted.dtype, np.asarray if is_complex(wanted.dtype) else np.real), cast)
    return cast


def _dtype(job: Job, index: int) -> str:
    """A gradient has its operand's dtype, unless that cannot hold fractions."""
    own = job.network.operands[index].dtype
    return job.network.dtype if is_exact(own) else own


def _gradient_job(job: Job, index: int, cotangent: Source) -> Job:
    dtype = job.network.dtype
    if dtype == "bool":
        raise EinsumError("a bool einsum has no gradient; choose a number type with --dtype")
    result_dtype([cotangent.operand.dtype], dtype)  # refuses a cotangent of a wider kind
    network = gradient(job.network, index, cotangent.operand)
    return Job(network, [*job.sources[:index], cotangent, *job.sources[index + 1 :]])
