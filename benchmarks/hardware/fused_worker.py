"""The benchmark of fused programs, a case at a time."""

from multiprocessing.connection import Connection

from triton_einsum.runtime.devices.registry import open_device

from .. import fused, peers
from ..common import Row
from .parts import SKIPPED, Request, Setup
from .worker import answer_requests


def serve(channel: Connection, setup: Setup) -> None:
    device = open_device("cuda").device

    def run(request: Request) -> Row:
        if peers.TORCH in setup.missing:
            return {"outcome": SKIPPED, "reason": f"without {peers.TORCH}"}
        return fused.run(request.name, device, setup.small)

    answer_requests(channel, fused.CASES, run, device)
