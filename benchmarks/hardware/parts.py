"""The parts of a run, and what the command and its workers say to each other."""

from typing import NamedTuple

from ..common import Row

PASSED, SKIPPED = "passed", "skipped"
FAILED = "failed"  # and left its process fit for more
FAULTED = "faulted"  # left a sticky CUDA error
CRASHED = "crashed"
HUNG = "hung"
FAILURES = (FAILED, FAULTED, CRASHED, HUNG)

START = "(start)"  # stands for a unit where a worker failed before it had one
GPU = "gpu"  # the unit of the machine's part that is not a peer


class Part(NamedTuple):
    name: str
    module: str  # whose `serve(channel, setup)` runs it in a worker
    most_workers: int | None  # None for one on each core
    patience: int  # seconds after which a unit counts as hung: several times what it should take


MACHINE = Part("machine", "machine_worker", 1, 90)  # every run starts with it
# The most telling first. What is timed has the GPU and the host to itself.
PARTS = (
    Part("doctor", "doctor_worker", 2, 120),
    Part("conformance", "pytest_worker", None, 120),
    Part("tests", "pytest_worker", None, 180),  # one may compile dozens of kernels on busy cores
    Part("kernels", "kernel_worker", 1, 120),  # one case also compiles for those that follow it
    Part("fused", "fused_worker", 1, 180),  # torch.compile takes up to a minute
    Part("files", "file_worker", 1, 240),  # a job is up to twelve processes on gigabytes
    Part("calls", "call_worker", 1, 60),
)


class Setup(NamedTuple):
    """The first message to a worker, which answers with the names of all of its part's units."""

    part: Part
    small: bool
    missing: dict[str, str]  # the peers that did not load, and why
    tests: str  # the folder that stands for tests/gpu
    scratch: str = ""  # a folder that is removed however the worker ends


class Request(NamedTuple):
    """Each later message. The worker answers with a row that has an `outcome`, and often a `reason`."""

    name: str
    upcoming: list[str]  # the next few in the queue


def has_failed(row: Row | None) -> bool:
    return row is not None and row["outcome"] in FAILURES
