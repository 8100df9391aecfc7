"""Tests that go wrong in each way, for `benchmarks.hardware` to survive. They are copied out to be run."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from triton_einsum.runtime.devices.cuda.driver.calls import call, cu
from triton_einsum.runtime.devices.registry import open_device

HERE = Path(__file__).parent
WILD_STORE = b""".version 8.0\n.target sm_90\n.address_size 64
.entry wild() { .reg .b64 %nowhere; mov.u64 %nowhere, 64; st.global.b32 [%nowhere], 0; }\0"""


@pytest.fixture(autouse=True)
def note_the_run(request):
    with (HERE / "ran").open("a") as ran:
        print(request.node.name, os.getpid(), file=ran)


def start_a_stray():
    """In a session of its own, as the compiler's processes are."""
    stray = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with (HERE / "strays").open("a") as strays:
        print(stray.pid, file=strays)


def use_the_gpu():
    device = open_device("cuda").device
    device.allocate(64)
    device.synchronize()


def test_wrong():
    assert (HERE / "mended").exists(), "a wrong number"


def test_skipped():
    pytest.skip("not today")


def test_fault():
    """It passes as far as pytest can tell, since it does not wait for its kernel."""
    use_the_gpu()
    kernel = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, WILD_STORE), b"wild")
    call(cu.cuLaunchKernel, kernel, 1, 1, 1, 32, 1, 1, 0, 0, 0, 0)


def test_after_the_fault():
    use_the_gpu()


def test_crash():
    start_a_stray()
    os.abort()


def test_hang():
    start_a_stray()
    time.sleep(600)


def test_last():
    use_the_gpu()
