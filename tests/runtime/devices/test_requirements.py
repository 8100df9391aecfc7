"""An old driver, or a missing C compiler, gets one line that says what to install."""

import sys

import pytest

from triton_einsum.runtime.compile import compiler

from ...support import assert_einsum, samples

COPY = "ij->ji", "a.npy", "-o", "out.npy"
OLD_BINDINGS = "from cuda.bindings import driver; driver.CUDA_VERSION = 12090\n"
NEW_BINDINGS = "from cuda.bindings import driver; driver.CUDA_VERSION = 13000\n"
COMMAND = "from triton_einsum.cli.main import main; main()"
FUNCTION = """import numpy as np, triton_einsum
try:
    triton_einsum.einsum("ij->ji", np.load("a.npy"), device="cuda")
except triton_einsum.DeviceError as error:
    print(error)"""


@pytest.fixture
def gpu(simulated):
    simulated.arrays = simulated.save(a=samples([(40, 24)])[0])
    return simulated


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def use_ptxas(shell, release):
    ptxas = script(shell.folder / "ptxas", f"echo 'Cuda compilation tools, release {release}, V{release}.1'")
    shell.environment |= {"TRITON_PTXAS_PATH": ptxas, "TRITON_PTXAS_BLACKWELL_PATH": ptxas}


@pytest.mark.parametrize("capability", [80, 90, 100, 120])
def test_the_ptxas_is_the_one_that_triton_takes(capability):
    from triton.backends.nvidia.compiler import get_ptxas

    assert "{}.{}".format(*compiler.ptxas_release(capability)) == get_ptxas(capability).version


def test_a_driver_too_old_for_the_bindings(gpu):
    gpu.configure(driver_version=12040, gpu="sm_80", python=NEW_BINDINGS + COMMAND)
    (line,) = gpu(*COPY).stderr.splitlines()
    assert "CUDA 12.4, but cuda-bindings 13 needs 12.8" in line and line.endswith("running on the CPU")
    assert_einsum(gpu.load("out.npy"), COPY[0], gpu.arrays)
    fix = "install NVIDIA driver 570 or later, or 'cuda-bindings<13'"
    assert gpu.refusal(*COPY, "--device", "cuda", code=3).endswith(fix)
    assert fix in gpu.refusal("doctor", "--device", "cuda", code=3)
    assert not gpu.logged("launched")


@pytest.mark.parametrize(
    ("bindings", "driver"), [(NEW_BINDINGS, 12080), (OLD_BINDINGS, 12000)], ids=["13", "12"]
)
def test_the_oldest_driver_that_will_do(gpu, bindings, driver):
    gpu.configure(driver_version=driver, gpu="sm_80", python=bindings + COMMAND)
    assert gpu(*COPY).stderr == "" and gpu.logged("launched")
    assert_einsum(gpu.load("out.npy"), COPY[0], gpu.arrays)


def test_a_driver_too_old_for_the_kernels(gpu):
    use_ptxas(gpu, "13.1")
    gpu.configure(driver_version=12090)
    found = gpu.json("doctor")
    assert found["device"] == "cpu" and found["driver"] == "12.9"
    assert "for sm_90 needs 13.0: install NVIDIA driver 580 or later" in found["reason"]
    gpu.configure(driver_version=12090, python=FUNCTION)
    assert b"580 or later" in gpu().stdout


def test_a_driver_too_old_for_torch(gpu):
    built_for_13 = "import torch; torch.version.cuda = '13.0'\n"
    gpu.configure(driver_version=12080, gpu="sm_80", torch=True, python=built_for_13 + COMMAND)
    line = gpu.refusal(*COPY, "--device", "cuda", "--launcher", "torch", code=3)
    assert "torch for CUDA 13.0 needs 13.0" in line


def test_kernels_of_another_ptxas_are_not_reused(monkeypatch):
    paths = set()
    for release in (12, 8), (13, 1):
        monkeypatch.setattr(compiler, "ptxas_release", lambda _, release=release: release)
        paths.add(compiler.Compiler(90).cache.path("a variant"))
    assert len(paths) == 2


def test_no_c_compiler(gpu):
    gpu.environment |= {"CC": "no-such-cc", "TRITON_CACHE_DIR": str(gpu.folder / "triton")}
    gpu.configure(torch=True)
    line = gpu.refusal(*COPY, "--device", "cuda", "--launcher", "torch", code=3)
    assert line.endswith("install gcc, or set CC")
    gpu.configure()
    found = gpu.json("doctor")
    assert found["ok"] and found["launcher"] == "driver"
    assert any("needs a C compiler" in warning for warning in found["warnings"])


def test_no_python_headers(gpu):
    no_headers = """import sysconfig
paths = sysconfig.get_paths
sysconfig.get_paths = lambda *given, **named: paths(*given, **named) | {"include": "."}
"""
    gpu.environment["TRITON_CACHE_DIR"] = str(gpu.folder / "triton")
    gpu.configure(torch=True, python=no_headers + FUNCTION)
    done = gpu()
    (line,) = done.stdout.decode().splitlines()
    assert "needs Python.h" in line and f"python3.{sys.version_info.minor}-dev" in line
    assert done.stderr == ""


def test_a_launcher_that_is_built_already_needs_no_compiler(gpu):
    gpu.configure(torch=True)
    gpu(*COPY, "--device", "cuda", "--launcher", "torch")
    gpu.environment["CC"] = "no-such-cc"
    gpu(*COPY, "--device", "cuda", "--launcher", "torch")
