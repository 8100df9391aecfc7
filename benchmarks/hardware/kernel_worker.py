"""The kernel benchmark, a case at a time."""

from multiprocessing.connection import Connection

from triton_einsum.runtime.devices.registry import open_device

from ..cases import cases_of
from ..common import Row
from ..kernel_figures import describe
from ..kernel_timing import REPEATS, KernelTimer
from .parts import FAILED, Request, Setup
from .worker import answer_requests


def serve(channel: Connection, setup: Setup) -> None:
    device = open_device("cuda").device
    timer = KernelTimer(device, setup.missing, 1 if setup.small else REPEATS, setup.small)
    cases = {case.title: case for case in cases_of(small=setup.small)}
    compiled: set[str] = set()

    def run(request: Request) -> Row:
        if request.name not in compiled:
            batch = [request.name, *request.upcoming]
            compiled.update(batch)
            timer.compile(cases[title] for title in batch)
        row = timer.run(cases[request.name])
        return row if row["right"] else row | {"outcome": FAILED, "reason": describe(row)}

    answer_requests(channel, cases, run, device)
