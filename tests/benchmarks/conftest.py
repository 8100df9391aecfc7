import os
import sys

import pytest

from ..gpusim.shell import on_simulator
from ..support import Shell


@pytest.fixture
def hardware(tmp_path, new_cache):
    """`python -m benchmarks.hardware` on the simulator, with its results in `tmp_path`."""
    command = [sys.executable, "-m", "benchmarks.hardware", "--out", ".", "--jobs", "1"]
    shell = Shell(tmp_path, command, timeout=400, EINSUM_CACHE_DIR=new_cache())
    shell.environment = on_simulator(shell.environment)
    return shell


@pytest.fixture
def modules(tmp_path, hardware):
    """A folder whose modules hide the installed ones from that command."""
    folder = tmp_path / "modules"
    folder.mkdir()
    hardware.environment["PYTHONPATH"] = f"{folder}{os.pathsep}{hardware.environment['PYTHONPATH']}"
    return folder
