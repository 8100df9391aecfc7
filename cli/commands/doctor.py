"""`einsum doctor`: reports on the machine, and tests each kernel."""

import json
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import click

from ... import __version__
from ...planner.errors import DeviceError
from ...planner.text import printable, show_bytes
from ...runtime.devices.base import Device
from ...runtime.devices.cuda.base import GpuDevice
from ...runtime.devices.cuda.requirements import missing_build_tool
from ...runtime.devices.registry import driver_version, open_device
from ...runtime.folders import cache_folder
from ...runtime.measure.self_test import self_test
from ...triton_kernels.gpu import Gpu
from ..errors import FAILED
from ..options import TableCommand

_PACKAGES = (
    "numpy",
    "triton",
    "torch",
    "cuda-bindings",
    "distributed",
    "h5py",
    "safetensors",
    "matplotlib",
    "netCDF4",
    "zarr",
    "scipy",
)
_LARGEST_ERROR = 1e30  # from here on it counts as not finite, since JSON has no inf or NaN
# Why a job takes each launcher.
_REASONS = {
    "driver": "cached kernels run through the CUDA driver, with no import of torch or Triton",
    "torch": "asked for with --launcher",
}


def _versions() -> dict[str, str | None]:
    """Return each package's version, or None for one that is not installed."""
    versions: dict[str, str | None] = {"triton-einsum": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _warnings(gpu: Gpu) -> list[str]:
    warnings = []
    if gpu.capability == 90 and gpu.triton >= (3, 8):  # docs/performance.md has the measurements
        warnings.append("from Triton 3.8 on, float64 products run at half speed here; use 3.6 or 3.7")
    if missing := missing_build_tool():
        warnings.append(f"for torch tensors and --launcher torch, {missing}")
    return warnings


def _test_kernels(devices: list[Device]) -> list[dict[str, Any]]:
    return [
        {
            "device": device.name,
            "kernel": case.kernel,
            "dtype": case.dtype,
            "error": error if error < _LARGEST_ERROR else None,
            "ok": error <= case.tolerance,
        }
        for device in devices
        for case, error in self_test(device)
    ]


def _examine(name: str, launcher: str) -> dict[str, Any]:
    """Return what --json prints."""
    device, warning = open_device(name, launcher)
    versions = _versions()
    found: dict[str, Any] = {
        "versions": versions,
        "driver": None,
        "gpu": None,
        "launcher": None,
        "warnings": [],
    }
    with suppress(DeviceError):
        found["driver"] = driver_version()
    tested = [device]
    if isinstance(device, GpuDevice):
        gpu = device.gpu
        found["gpu"] = {
            "name": gpu.name,
            "capability": gpu.capability,
            "multiprocessors": gpu.multiprocessors,
            "shared_bytes": gpu.shared_bytes,
        }
        found["launcher"] = device.launcher_name
        found["warnings"] = _warnings(gpu)
    elif device.name == "cpu" and versions["triton"]:
        tested.append(open_device("interpret").device)
    tests = _test_kernels(tested)
    return found | {
        "device": device.name,
        "reason": warning or _REASONS.get(found["launcher"], "asked for with --device"),
        "free_bytes": device.free_bytes(),
        "cache": str(cache_folder()),
        "tests": tests,
        "ok": all(test["ok"] for test in tests),
    }


def _verdict(test: dict[str, Any]) -> str:
    error = "not finite" if test["error"] is None else f"{test['error']:.2g}"
    return f"{test['kernel']} in {test['dtype']} on {test['device']}, error {error}"


def _as_text(found: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version or 'missing'}" for name, version in found["versions"].items())
    if gpu := found["gpu"]:
        gpu_text = f"{gpu['name']}, sm_{gpu['capability']}, {gpu['multiprocessors']} multiprocessors"
        route = f"{found['device']}, {found['launcher']} launcher"
    else:
        gpu_text = "none in use"
        route = found["device"]
    lines = [
        ("versions", versions),
        ("driver", f"CUDA {found['driver']}" if found["driver"] else "none"),
        ("gpu", gpu_text),
        ("route", f"{route}: {found['reason']}"),
        ("memory", f"{show_bytes(found['free_bytes'])} free"),
        ("cache", found["cache"]),
        *(("warning", text) for text in found["warnings"]),
        *(("ok" if test["ok"] else "FAILED", _verdict(test)) for test in found["tests"]),
    ]
    return "\n".join(f"{key:<9} {printable(text)}" for key, text in lines)


@click.command(
    "doctor", short_help="Show the GPU, the versions and the route, and test each kernel.", cls=TableCommand
)
def command(device: str, launcher: str, as_json: bool) -> int:
    """Show what was found and which route a job will take, then test each kernel on it.

    With no GPU, the kernels are tested under Triton's interpreter. The exit code is 1 if a test fails.

    \b
    Example:
      einsum doctor
    """
    found = _examine(device, launcher)
    click.echo(json.dumps(found) if as_json else _as_text(found))
    return 0 if found["ok"] else FAILED
