"""The order and the memory of steps that a GPU batches, with NumPy in place of the kernels."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from triton_einsum import einsum
from triton_einsum._torch import compute
from triton_einsum.planner.einsum_plan import plan_einsum
from triton_einsum.planner.options import DEFAULT_KERNELS, Options
from triton_einsum.runtime import schedule
from triton_einsum.runtime.devices.cpu.device import CpuDevice
from triton_einsum.runtime.devices.cuda.levels import levels_of
from triton_einsum.runtime.devices.sequence import in_turn
from triton_einsum.runtime.execute import commands

from ...support import network, run_on, samples
from .test_memory import counting


class ByLevels(CpuDevice):
    """A level runs backwards, so a step that was put too low reads what is not there yet."""

    batches_launches = True
    widest = 0  # the most grouped steps that a level has had

    def prepare_sequence(self, steps, slots):
        levels = levels_of(steps)
        self.widest = max(self.widest, *(sum(x.grouped for x in level) for level in levels))
        ordered = [step for level in levels for step in reversed(level)]
        return in_turn([(self.kernel_fn(x.contraction, DEFAULT_KERNELS, 0), x.places) for x in ordered])


@pytest.fixture(autouse=True)
def without_the_hosts_kept_arena():
    with mock.patch.object(commands, "HostDevice", type(None)):
        yield


def test_random_networks_are_right_and_within_the_limit():
    """A lower bound on small steps leaves some large ones between the batches."""
    joined_in_slices = 0
    for seed in range(30):
        rng = random.Random(seed)
        extent = {label: rng.choice([2, 3, 3, 61]) for label in "abcdefghi"} | {"z": 301, "y": 200}
        terms = ["".join(rng.sample("abcdefghi", rng.randint(1, 2))) for _ in range(rng.randint(5, 9))]
        terms += ["zy", "z" + terms[0][0], "y" + terms[1][0]]
        equation = f"{','.join(terms)}->{rng.choice(['', 'z', terms[2]])}"
        shapes = [[extent[label] for label in term] for term in terms]
        arrays = [abs(x) for x in samples(shapes, "float64")]
        whole = plan_einsum(network(equation, shapes, "float64"), Options(effort="none"))
        limit, device = int(whole.peak_bytes * rng.choice([0.3, 0.6, 1.02, 1.2])), counting(ByLevels)
        with mock.patch.object(schedule, "_SMALL_BYTES", 3000):
            got = run_on(device, equation, arrays, memory_limit=limit, path=whole.path, specialize="auto")
        np.testing.assert_allclose(got, np.einsum(equation, *arrays, optimize=["einsum_path", *whole.path]))
        assert device.peak <= limit
        joined_in_slices += device.widest > 1 and limit < whole.peak_bytes
    assert joined_in_slices >= 5


def test_a_backward_pass_is_grouped_across_its_einsums():
    device, equation = ByLevels(), "ab,bc,cd,da->"
    tensors = [torch.from_numpy(x).requires_grad_() for x in samples([(13, 13)] * 4, "float64")]
    with mock.patch.object(compute, "open_device", lambda *_: mock.Mock(device=device)):
        got = torch.autograd.grad(einsum(equation, *tensors, optimize=[(0, 1)] * 3, seed=13), tensors)
    torch.testing.assert_close(got, torch.autograd.grad(torch.einsum(equation, *tensors), tensors))
    assert device.widest == 4
