"""What the benchmarks share: where figures go, and what is recorded beside them."""

import json
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
_PACKAGES = ("triton-einsum", "triton", "torch", "numpy", "opt_einsum", "cuda-bindings", "cupy-cuda13x")


def save(path: Path, device: str, figures: dict[str, Any]) -> None:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    commit = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=FOLDER, capture_output=True, text=True
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {"device": device, "commit": commit.stdout.strip(), "versions": versions, **figures}
    path.write_text(json.dumps(record, indent=1) + "\n")
