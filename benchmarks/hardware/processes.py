"""Ends whatever the workers started, however they themselves ended.

A process group would not do: each compiler process has a session of its own. Instead, orphans become this
process's children, so ending its children again and again reaches every generation.
"""

import ctypes
import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36  # from linux/prctl.h
GRACE_SECONDS = 3  # a killed process may linger while the driver frees its memory, or if it is stuck there
_POLL_SECONDS = 0.01


def _prctl(option: int, value: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.prctl(option, ctypes.c_ulong(value)):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> set[int]:
    found = set()
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            _state, parent, *_ = (path / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                found.add(int(path.name))
    return found


def end_children(spared: Collection[int]) -> None:
    give_up = time.monotonic() + GRACE_SECONDS
    while (doomed := children().difference(spared)) and time.monotonic() < give_up:
        for child in doomed:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, os.WNOHANG)
        time.sleep(_POLL_SECONDS)
