"""`einsum grad`: each gradient is a job of its own."""

from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from ...planner.dtypes import is_complex, is_exact
from ...planner.errors import EinsumError
from ...planner.language.gradient import gradient
from ...planner.text import plural
from ...runtime.arrays.blocks import MappedSource, MemoryArray, Source, copy
from ...runtime.arrays.dtypes import result_dtype
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import wait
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
    destinations = [Destination(name) for name in outputs]
    check_apart(x.target for x in destinations)
    with ExitStack() as stack:
        workspace = stack.enter_context(Workspace(destinations[0].folder if destinations else None))
        inputs = stack.enter_context(Inputs(workspace))
        job = open_job(request, inputs)
        count = len(job.sources)
        wrt = wrt or range(count)
        if len(wrt) != (len(outputs) or len(wrt)):
            raise EinsumError(
                f"{plural(len(wrt), 'gradient')} but {plural(len(outputs), 'output')}; "
                "give one -o for each, or choose with --wrt"
            )
        if outside := [index for index in wrt if not 0 <= index < count]:
            raise EinsumError(f"there is no operand {outside[0]}: they are numbered 0 to {count - 1}")
        ones = np.broadcast_to(np.True_, job.network.shape)
        weights = inputs.open(cotangent) if cotangent else MemoryArray(ones, "the cotangent")
        jobs = [_gradient_job(job, index, weights) for index in wrt]
        destinations = destinations or [Destination(None) for _ in wrt]
        wanted = [x.result._replace(dtype=_dtype(job, i), name=f"gradient {i}") for x, i in zip(jobs, wrt)]
        for destination, operand in zip(destinations, wanted):
            destination.check(operand)

        device = announce_device(settings.device, settings.launcher)
        plans = [plan_for(x.network, settings.planning, device.default_limit()) for x in jobs]
        # All are computed before any is delivered, since an output may replace an input.
        files = []
        for each, plan, operand in zip(jobs, plans, wanted):
            file = FileArray.create(workspace.path(), operand._replace(dtype=each.network.dtype))
            with Display(settings.verbose) as display:
                display.begin(plan.slices, 0)
                wait(
                    Executable(plan, device, settings.precision).start(
                        each.sources, file, display, workspace.spill
                    )
                )
            if settings.verbose:
                note(f"{operand.name} on {device}: {show_phases(display)}")
            if file.operand.dtype != operand.dtype:
                computed, file = file, FileArray.create(workspace.path(), operand)
                copy(
                    MappedSource(
                        computed, operand.dtype, np.asarray if is_complex(operand.dtype) else np.real
                    ),
                    file,
                )
            files.append(file)
        for destination, file in zip(destinations, files):
            destination.deliver(file)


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
