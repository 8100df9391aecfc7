"""Finds out which GPU this is, and which peers load. Either may crash or hang, like any unit."""

from multiprocessing.connection import Connection

from triton_einsum.runtime.devices.cuda.base import GpuDevice
from triton_einsum.runtime.devices.registry import driver_version, open_device

from .. import peers
from ..common import Row
from .parts import GPU, Request, Setup
from .worker import answer_requests


def _examine(request: Request) -> Row:
    if request.name != GPU:
        return peers.load(request.name)
    device = open_device("cuda").device
    assert isinstance(device, GpuDevice)
    facts = {"name": device.gpu.name, "capability": device.gpu.capability}
    facts["multiprocessors"] = device.gpu.multiprocessors  # fewer in a partition of the same model
    return {"gpu": facts, "driver": driver_version(), "free_bytes": device.free_bytes()}


def serve(channel: Connection, setup: Setup) -> None:
    answer_requests(channel, [GPU, *peers.PEERS], _examine)
