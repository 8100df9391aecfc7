"""Find the installed Triton's version without importing Triton, which is slow."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from ...planner.errors import DeviceError
from ...triton_kernels.gpu import DEFAULT_GPU, DESCRIBED, Gpu

Release = tuple[int, int]  # major and minor

_NOT_INSTALLED = "Triton is not installed; install it, or use --device cpu"


def triton_source() -> Path:
    """Return the path of Triton's `__init__.py`."""
    spec = find_spec("triton")
    if not (spec and spec.origin):
        raise DeviceError(_NOT_INSTALLED)
    return Path(spec.origin)


@cache
def triton_version() -> str:
    """Return Triton's version, read from its source, since even `importlib.metadata` is slow to import."""
    if found := re.search(r"__version__ = .([^'\"]+)", triton_source().read_text()):
        return found[1]
    raise DeviceError(_NOT_INSTALLED)


def triton_release() -> Release:
    major, minor, *_ = triton_version().split(".")
    return int(major), int(minor)


def described_gpu(key: str | None = None) -> Gpu:
    """Return a GPU from the table, by default an H200, with the Triton that would compile for it here.

    Planning needs no Triton. Where none is installed, the oldest supported release is assumed.
    """
    gpu = DESCRIBED[key or DEFAULT_GPU]
    try:
        return gpu._replace(triton=triton_release())
    except DeviceError:
        return gpu
