"""What the benchmarks share: where figures go, and what is recorded beside them."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import triton_einsum
from triton_einsum.runtime.folders import write_text

FOLDER = Path(__file__).resolve().parent
ROOT = FOLDER.parent
RESULTS = FOLDER / "results"
EINSUM = [sys.executable, "-m", "triton_einsum"]
_PACKAGES = ("triton", "torch", "numpy", "opt_einsum", "cuda-bindings")

Row = dict[str, Any]  # what one case or test gave, as it is stored


def cores() -> int:
    return len(os.sched_getaffinity(0))


def python_path() -> str:
    """For child processes, so that they import what this one does even if it is not installed."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "triton-einsum": triton_einsum.__version__}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def commit() -> str | None:
    """None for a copy of the tree without its history."""
    if not (ROOT / ".git").exists():
        return None
    described = subprocess.run(
        "git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True
    )
    return described.stdout.strip() or None


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def save(path: Path, device: str, figures: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"device": device, "commit": commit(), "versions": versions(), **figures}
    write_text(path, json.dumps(record, indent=1) + "\n")
