"""A worker process: names its part's units, then runs those that it is asked for."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import NoReturn

from triton_einsum import DeviceError
from triton_einsum.runtime.devices.base import Device

from ..common import Row, first_line
from .parts import FAILED, FAULTED, PASSED, Request, Setup
from .processes import die_with_parent


def answer_requests(
    channel: Connection, names: Iterable[str], run: Callable[[Request], Row], device: Device | None = None
) -> NoReturn:
    """Until the process is ended. Give the `device` if units use the GPU in this very process."""
    channel.send(list(names))
    while True:
        request = channel.recv()
        try:
            row = {"outcome": PASSED} | run(request)
        except Exception as error:
            reason = f"{type(error).__name__}: {first_line(error)}"
            row = {"outcome": FAILED, "reason": reason, "detail": traceback.format_exc()}
        if device and (sticky := _sticky_error(device)):
            row |= {"outcome": FAULTED, "reason": sticky}
        channel.send(row)


def _sticky_error(device: Device) -> str | None:
    """A kernel's fault fails every later call in its process. Waiting catches one yet to come, too."""
    try:
        with device.borrowed():
            device.synchronize()
    except (DeviceError, RuntimeError) as error:  # from the driver launcher, and from torch
        return first_line(error)
    return None


def main() -> None:
    die_with_parent()
    channel = Connection(int(sys.argv[1]))
    os.set_inheritable(channel.fileno(), False)  # it must close when this process dies
    setup: Setup = channel.recv()
    import_module(f"{__package__}.{setup.part.module}").serve(channel, setup)


if __name__ == "__main__":
    main()
