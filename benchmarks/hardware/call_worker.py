"""The call benchmark, an equation at a time."""

from multiprocessing.connection import Connection

from triton_einsum.runtime.devices.registry import open_device

from .. import calls, peers
from ..common import Row
from .parts import SKIPPED, Request, Setup
from .worker import answer_requests


def serve(channel: Connection, setup: Setup) -> None:
    def run(request: Request) -> Row:
        if peers.TORCH in setup.missing:
            return {"outcome": SKIPPED, "reason": f"without {peers.TORCH}"}
        return calls.run(request.name, "cuda", setup.small)

    answer_requests(channel, calls.CASES, run, open_device("cuda").device)
