"""Devices whose memory is the host's."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..planner.stage import Box
from .arrays import Sink, Source
from .device import Buffer, Device


def available_bytes() -> int:
    """What the machine has free, within the limit of this process's control group, as under SLURM."""
    found = re.search(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())
    limits = [int(found[1]) << 10] if found else []
    for group in re.findall(r"^0::/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
        for folder in (Path(group), *Path(group).parents):
            cap = Path("/sys/fs/cgroup", folder, "memory.max")
            limits += map(int, re.findall(r"\d+", cap.read_text())) if cap.exists() else ()
    return min(limits)


class HostDevice(Device):
    lanes = min(4, len(os.sched_getaffinity(0)))

    def free_bytes(self) -> int:
        return available_bytes()

    def allocate(self, size: int) -> Buffer:
        memory = np.empty(max(size, 16), np.uint8)
        return Buffer(memory.ctypes.data, memory)

    def upload(self, source: Source, box: Box, buffer: Buffer, offset: int, size: int, fence: Any) -> None:
        source.read(box, buffer.owner[offset : offset + size])

    def download(self, sink: Sink, box: Box, buffer: Buffer, offset: int, size: int, fence: Any) -> None:
        sink.write(box, buffer.owner[offset : offset + size])
