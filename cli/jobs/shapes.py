"""Jobs whose operands may be bare shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

from ...runtime.arrays.samples import Sample
from ...runtime.arrays.workspace import Workspace
from ..files.inputs import Inputs
from ..options import Request
from .job import Job, open_job


@contextmanager
def job_of_shapes(request: Request, headers_only: bool = True) -> Iterator[Job]:
    """A bare shape stands for random data, which is made only if it is read."""
    seeds = count()
    with Workspace() as workspace, Inputs(workspace, headers_only) as inputs:
        yield open_job(request, inputs, lambda operand: Sample(operand, next(seeds)))
