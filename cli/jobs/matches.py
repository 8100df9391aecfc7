"""`einsum run` with `{k}`: opens one job for each key."""

import os
from collections.abc import Sequence

from ...planner.dtypes import is_integral
from ...planner.errors import EinsumError
from ...planner.ir.build import RESULT
from ...planner.options import Options
from ...planner.text import shorten
from ...runtime.arrays.formats.containers import WITH_DIMENSIONS, module_of
from ..files.inputs import Inputs, is_pipe
from ..files.keys import input_for
from ..files.names import PLACEHOLDER, resolve
from ..files.targets import check_apart
from ..request import Request
from .destinations import open_destinations, with_destinations
from .job import Job, bind
from .metadata import is_rearrangement


def open_matches(request: Request, options: Options, keys: Sequence[str], inputs: Inputs) -> list[Job]:
    """Return each key's job, with everything checked that the headers can show."""
    for path, _, _ in filter(None, map(resolve, (*request.inputs, *request.add))):
        if is_pipe(path):
            raise EinsumError(f"each match of {PLACEHOLDER} would read the pipe {path}; save it as a file")
    jobs, destinations = [], []
    for key in keys:
        own = request._replace(
            inputs=[input_for(x, key, inputs) for x in request.inputs],
            add=[input_for(x, key, inputs) for x in request.add],
        )
        destinations.append(open_destinations(request, options, key))
        for destination in destinations[-1]:
            destination.guard(inputs.reads)
        try:
            jobs.append(bind(own, options, inputs)._replace(key=key))
        except EinsumError as error:
            raise EinsumError(f"for {PLACEHOLDER} = {shorten(key)}: {error}") from None
    if not all(map(_has_only_integers, jobs)):
        jobs = [_in_integers(x, inputs) if _has_only_integers(x) else x for x in jobs]
    jobs = [with_destinations(*x, inputs) for x in zip(jobs, destinations)]
    for job in jobs:
        _inherit_file_attributes(job, inputs)
    try:
        check_apart(x.target for job in jobs for x in job.destinations.values())
    except EinsumError as error:
        raise EinsumError(f"{error}, with {PLACEHOLDER} in its name, or leave out -o") from None
    return jobs


def _has_only_integers(job: Job) -> bool:
    stored = job.equation.stored
    return all(is_integral(x.operand.dtype) for x in (*stored.operands, *(x for x, _ in stored.added)))


def _in_integers(job: Job, inputs: Inputs) -> Job:
    """Bind a match of integers, such as a step counter, again without the float dtype meant for weights."""
    request = job.request
    dtype, out_dtype = (x if x and is_integral(x) else None for x in (request.dtype, request.out_dtype))
    if (dtype, out_dtype) == (request.dtype, request.out_dtype):
        return job
    request = request._replace(dtype=dtype, out_dtype=out_dtype)
    exact = bind(request, job.options, inputs)
    network = exact.equation.network
    may_grow = is_integral(network.dtype) and not (is_rearrangement(network) or request.semiring)
    if may_grow and not dtype and network.dtype != "uint64":  # the float had room for its sums
        exact = bind(request._replace(dtype="int64"), job.options, inputs)
    return exact._replace(request=job.request, key=job.key)


def _inherit_file_attributes(job: Job, inputs: Inputs) -> None:
    """Give a new container the attributes of the file that is added to, or else of the first one read."""
    destination, stored = job.destinations[RESULT], job.equation.stored
    kind = destination.target.kind
    alike = WITH_DIMENSIONS if kind in WITH_DIMENSIONS else {kind} & {"safetensors"}
    if alike and not os.path.exists(destination.path):
        sources = (*(x for x, _ in stored.added), *stored.operands)
        members = (x for source in sources for x in inputs.origin_of(source).members if x.kind in alike)
        if model := next(members, None):
            attributes = module_of(model.kind).file_attributes(model.path)
            destination.metadata = destination.metadata._replace(file_attributes=attributes)
