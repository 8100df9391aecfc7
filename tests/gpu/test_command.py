"""The main job on real input, through the real command and its compiled kernels, with `--check`."""

from math import inf
from typing import NamedTuple

import numpy as np
import pytest

from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.runtime.compile.versions import triton_release
from triton_einsum.triton_kernels.gpu import DESCRIBED
from triton_einsum.triton_kernels.lowering import default_choice, launches_for

from ..gpusim.shell import PATCHED_EINSUM
from ..support import EINSUM, ROOT, relative_error, samples, some, steps_of
from .machine import needs_a_real_gpu, simulator_only


class Job(NamedTuple):
    equation: str
    inputs: list[str]  # as the command takes them
    arrays: list[np.ndarray]
    bound: float  # of the relative error
    flops: int


def water(shell):
    """The ladder term of coupled cluster theory."""
    path, names = ROOT / "examples/water.npz", ["vvvv", "oovv"]
    with np.load(path) as integrals:
        arrays = [integrals[name] for name in names]
    return Job("abef,ijef->ijab", [f"{path}:{name}" for name in names], arrays, 1e-15, 2 * 10**2 * 16**4)


def square(shell):
    arrays = shell.save(**dict(zip("ab", samples([(2048, 2048)] * 2))))
    return Job("ij,jk->ik", ["a.npy", "b.npy"], arrays, 5e-7, 2 * 2048**3)


def run_and_check(shell, job, *options):
    done = shell(job.equation, *job.inputs, "--device", "cuda", "--check", "-o", "out.npy", *options)
    assert "check passed" in done.stderr
    assert relative_error(shell.load("out.npy"), job.equation, job.arrays) < job.bound


def tune(shell, job):
    """The launches of the winner."""
    report = shell.json("profile", job.equation, *job.inputs, "--device", "cuda", "--tune", "--repeats", 1)
    assert shell.json("cache", "show")["tuned"] == 1
    return [(launch["name"], launch["grid"]) for launch in report["steps"][0]["launches"]]


def default_launches(job, runs=inf):
    (step,) = steps_of(job.equation, [x.shape for x in job.arrays], job.arrays[0].dtype.name)
    gpu = DESCRIBED["sm_90"]._replace(triton=triton_release())  # as the simulator describes itself
    choice = default_choice(step, gpu, DEFAULT_KERNELS, step.scratch_limit, runs)
    return [(launch.name, list(launch.grid)) for launch in launches_for(step, choice, gpu).launches]


def assert_ran_on_tensor_cores(simulated, launches, job):
    ran = simulated.launches()
    assert [(x["kernel"], x["grid"][:2]) for x in ran] == launches
    assert sum(x["tensor_flops"] for x in ran) >= job.flops


@simulator_only
@pytest.mark.parametrize(("specialize", "runs"), [("auto", 1), ("always", inf)])
def test_the_default_kernels(simulated, specialize, runs):
    simulated.command, simulated.timeout = EINSUM, 600
    job = water(simulated)
    run_and_check(simulated, job, "--specialize", specialize)
    assert_ran_on_tensor_cores(simulated, default_launches(job, runs), job)


# The simulator has no times, so this clock makes each candidate faster than the one before. To save time, no
# ceiling is measured, and the default has one rival: its own kernels with a relay. So the winner's run also
# shows that those are right at full size.
QUICK_TUNING = """
from itertools import count
from triton_einsum.cli.main import main
from triton_einsum.runtime.devices.cuda.base import GpuDevice
from triton_einsum.runtime.measure import profiler

def default_and_rival(*arguments, candidates=profiler.candidates):
    default, *others = candidates(*arguments)
    return [default, others[others.index(default._replace(transposes_output=True))]]

readings = count(1)
GpuDevice.clock = lambda self, work: 1 / next(readings)
profiler.candidates = default_and_rival
profiler.Profiler.ceiling = lambda self, kind: 1.0
if {sampled}:  # the results are then not valid, so they cannot be compared
    profiler._agree = lambda *_: True
main()
"""


@simulator_only
@pytest.mark.parametrize(
    ("make_job", "sampled"),
    some([pytest.param(water, False, id="water"), pytest.param(square, True, id="square")], every=2),
)
def test_the_choice_that_tuning_saved_is_the_one_that_runs(simulated, make_job, sampled):
    job = make_job(simulated)
    simulated.command, simulated.timeout = PATCHED_EINSUM, 600
    simulated.configure(python=QUICK_TUNING.format(sampled=sampled), blocks=1, whole=0 if sampled else 500)
    winner = tune(simulated, job)
    assert winner != default_launches(job)

    simulated.command = EINSUM
    simulated.configure()
    run_and_check(simulated, job)
    assert_ran_on_tensor_cores(simulated, winner, job)


@needs_a_real_gpu
@pytest.mark.parametrize("make_job", [water, square])
def test_before_and_after_tuning(gpu, gpu_shell, make_job):
    job = make_job(gpu_shell)
    if make_job is square and not gpu.described.fast_tf32:
        job = job._replace(bound=3e-6)  # plain multiply-adds, in one running sum
    run_and_check(gpu_shell, job)
    assert tune(gpu_shell, job)
    run_and_check(gpu_shell, job)


def test_doctor(gpu_shell):
    found = gpu_shell.json("doctor", "--device", "cuda")
    assert found["ok"] and found["launcher"] == "driver"
