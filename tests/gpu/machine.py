"""What these tests run on: the machine's GPU if it has one, and otherwise the simulator."""

import os
import subprocess
import sys

import pytest

from ..gpusim.shell import on_simulator
from ..support import ROOT


def _has_a_real_gpu():
    """Asked in another process, so that this one does not load a driver."""
    if "GPUSIM_FOLDER" in os.environ:  # under tests/gpusim/run
        return False
    code = "from triton_einsum.runtime.devices.registry import gpu_count; assert gpu_count()"
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


REAL_GPU = _has_a_real_gpu()
needs_a_real_gpu = pytest.mark.skipif(not REAL_GPU, reason="needs a real GPU")
simulator_only = pytest.mark.skipif(REAL_GPU, reason="runs on the simulator, where there is no GPU")


def on_this_gpu(environment):
    """The simulator is an sm_90, unless `tests/gpusim/run --gpu` started the tests."""
    return environment if REAL_GPU else on_simulator(environment, gpu=os.environ.get("GPUSIM_GPU", "sm_90"))
