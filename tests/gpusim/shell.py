"""The command, or Python code, as a real process on the simulator. The `simulated` fixture is one.

For example:

    def test_two_gpus(simulated):
        simulated.configure(gpus=2)
        simulated("ij->ji", "a.npy", "-o", "out.npy", "--device", "cuda:1")
        assert {call["gpu"] for call in simulated.calls("cuLaunchKernel")} == {1}
"""

import json
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from ..support import Shell, lines_of

RUN = Path(__file__).with_name("run")
PATCHED_EINSUM = [sys.executable, "-m", "tests.gpusim.command"]
_SET_BY_RUN = "GPUSIM_FOLDER", "LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"


@cache
def _variables_of_run():
    """Builds the library if need be."""
    printed = subprocess.check_output([RUN, "printenv", *_SET_BY_RUN], text=True)
    return dict(zip(_SET_BY_RUN, printed.splitlines(), strict=True))


def on_simulator(environment, **settings):
    """The environment, with the simulator as its driver. `gpu="sm_80"` sets GPUSIM_GPU, and so on.

    The test is skipped where the simulator cannot be built.
    """
    if not shutil.which("g++"):
        pytest.skip("the simulated GPU is built with g++, which is not installed")
    kept = {
        name: value
        for name, value in environment.items()
        if not name.startswith("GPUSIM_") and name != "CUDA_VISIBLE_DEVICES"
    }
    if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores have tests of their own
        settings = {"threads": 1} | settings
    return kept | _variables_of_run() | {f"GPUSIM_{name.upper()}": str(x) for name, x in settings.items()}


class SimulatedShell(Shell):
    def __init__(self, folder, command=PATCHED_EINSUM, **options):
        super().__init__(folder, command, **options)
        self._log, self._stats = folder / "driver-calls.jsonl", folder / "launches.jsonl"
        self.configure()

    def configure(self, *, torch=False, no_bindings=False, python=None, fail=None, **settings):
        """Set up the machine of the runs that follow, afresh, and empty the logs.

        torch        torch sees the GPU, so that `--launcher torch` works: see pretend_torch.py
        no_bindings  the driver launcher cannot be imported
        python       code to run in place of the command; `libcuda` is the driver, through ctypes
        fail         a driver function that always fails, and its result: {"cuMemAlloc": 719}
        settings     the GPUSIM_ variables of README.md: gpu="sm_75", gpus=2, driver_version=12040,
                     memory=300_000, blocks=1, whole=250
        """
        if fail:
            ((function, result),) = fail.items()
            settings["fail"] = f"{function}={result}"
        self.environment = on_simulator(self.environment, log=self._log, stats=self._stats, **settings)
        patches = {"torch": torch, "no_bindings": no_bindings, "python": python}
        self.environment["GPUSIM_PATCHES"] = json.dumps(patches)
        self._log.write_text("")
        self._stats.write_text("")

    def calls(self, *functions):
        """The calls of these driver functions, or of all, in order. README.md lists a call's fields."""
        return [x for x in lines_of(self._log) if "call" in x and (x["call"] in functions or not functions)]

    def logged(self, field):
        """One field of every call that has it, such as "uploaded". "compiled" names each kernel built."""
        return [x[field] for x in lines_of(self._log) if field in x]

    def launches(self):
        """The counts of each launch that ran to its end."""
        return lines_of(self._stats)
