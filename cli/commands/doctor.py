import json
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

import click

from ... import __version__
from ...planner.errors import DeviceError
from ...planner.text import printable, show_bytes
from ...runtime.devices.cuda.base import GpuDevice
from ...runtime.devices.cuda.requirements import missing_build_tool
from ...runtime.devices.registry import driver_version, open_device
from ...runtime.folders import cache_folder
from ...runtime.measure.self_test import self_test
from .. import options
from ..errors import FAILED

_PACKAGES = ("numpy", "triton", "torch", "cuda-bindings", "distributed", "h5py", "safetensors", "matplotlib")
_REASONS = {
    "driver": "cached kernels run through the CUDA driver, with no import of torch or Triton",
    "torch": "asked for with --launcher",
}


def _examine(name: str, launcher: str) -> dict[str, Any]:
    device, remark = open_device(name, launcher)
    versions: dict[str, str | None] = {"triton-einsum": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        versions[package] = None
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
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
        if gpu.capability == 90 and gpu.triton >= (3, 8):
            found["warnings"].append(
                "from Triton 3.8 on, float64 products run at half speed here; use 3.6 or 3.7"
            )
        if missing := missing_build_tool():
            found["warnings"].append(f"for torch tensors and --launcher torch, {missing}")
    elif device.name == "cpu" and versions["triton"]:
        tested.append(open_device("interpret").device)
    tests = [
        {
            "device": x.name,
            "kernel": case.kernel,
            "dtype": case.dtype,
            "error": error if error < 1e30 else None,
            "ok": error <= case.tolerance,
        }
        for x in tested
        for case, error in self_test(x)
    ]
    return found | {
        "device": device.name,
        "reason": remark or _REASONS.get(found["launcher"], "asked for with --device"),
        "free_bytes": device.free_bytes(),
        "cache": str(cache_folder()),
        "tests": tests,
        "ok": all(test["ok"] for test in tests),
    }


def _verdict(test: dict[str, Any]) -> str:
    error = "not finite" if test["error"] is None else f"{test['error']:.2g}"
    return f"{test['kernel']} in {test['dtype']} on {test['device']}, error {error}"


@click.command("doctor", short_help="Show the GPU, the versions and the route, and test each kernel.")
@options.device_options
@options.json_option
def command(device: str, launcher: str, as_json: bool) -> int:
    """Show what was found and which route a job will take, then test each kernel on it.

    With no GPU, the kernels are tested under Triton's interpreter. The exit code is 1 if a test fails.

    \b
    Example:
      einsum doctor
    """
    found = _examine(device, launcher)
    gpu, route = found["gpu"], f"{found['device']}, {found['launcher']} launcher"
    lines = [
        (
            "versions",
            ", ".join(f"{name} {version or 'missing'}" for name, version in found["versions"].items()),
        ),
        ("driver", f"CUDA {found['driver']}" if found["driver"] else "none"),
        (
            "gpu",
            f"{gpu['name']}, sm_{gpu['capability']}, {gpu['multiprocessors']} multiprocessors"
            if gpu
            else "none in use",
        ),
        ("route", f"{route if gpu else found['device']}: {found['reason']}"),
        ("memory", f"{show_bytes(found['free_bytes'])} free"),
        ("cache", found["cache"]),
        *(("warning", text) for text in found["warnings"]),
        *(("ok" if x["ok"] else "FAILED", _verdict(x)) for x in found["tests"]),
    ]
    click.echo(
        json.dumps(found) if as_json else "\n".join(f"{key:<9} {printable(text)}" for key, text in lines)
    )
    return 0 if found["ok"] else FAILED
