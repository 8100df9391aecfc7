"""A call with new sizes reuses its plan, and runs the very step that a plan of its own would."""

import random

import numpy as np
import pytest
import torch

from triton_einsum import EinsumError, _calls, einsum
from triton_einsum.runtime.devices.cpu import device as cpu
from triton_einsum.runtime.devices.registry import open_device

from ..support import assert_einsum, random_einsum


@pytest.fixture
def observed(monkeypatch):
    """Returns a function that runs a call afresh, and returns its result, its steps and if it was planned."""
    steps, plans = [], []
    prepare, plain_matmul = _calls.prepare, cpu.plain_matmul
    monkeypatch.setattr(_calls, "prepare", lambda *job: plans.append(job) or prepare(*job))
    monkeypatch.setattr(cpu, "plain_matmul", lambda step: steps.append(step) or plain_matmul(step))

    def observe(*call):
        _calls.bind_call.cache_clear()
        open_device("cpu").device.kernel_fn.cache_clear()
        steps.clear(), plans.clear()
        return einsum(*call, device="cpu"), [*steps], bool(plans)

    return observe


def laid_out(rng, shape, dtype):
    """A tensor that may be permuted, sliced, stretched or conjugated."""
    order = rng.sample(range(len(shape)), len(shape))
    stored = [shape[i] + rng.choice([0, 0, 1]) for i in order]
    values = torch.randn(stored, dtype=torch.complex128, generator=torch.manual_seed(rng.getrandbits(30))) * 4
    x = (values if dtype.is_complex else values.real).to(dtype).clone().permute(np.argsort(order).tolist())
    x = x[tuple(slice(-n, None) if rng.random() < 0.9 else slice(1) for n in shape)].expand(shape)
    return x.conj() if rng.random() < 0.3 else x


@pytest.mark.parametrize("seed", range(8))
def test_the_step_is_that_of_a_plan_of_its_own(seed, observed, monkeypatch):
    rng, reused = random.Random(seed), 0
    for _ in range(60):
        equation, shapes = random_einsum(rng, operands=(1, 2), sizes=(1, 2, 3, 4, 9), labels="abcd")
        dtypes = [torch.float32, torch.float32, torch.float64, torch.complex64, torch.int32, torch.float16]
        tensors = [laid_out(rng, shape, rng.choice(dtypes)) for shape in shapes]
        with monkeypatch.context() as patch:
            patch.setattr(_calls, "_resized", lambda *_: None)
            try:
                want, planned_steps, _ = observed(equation, *tensors)
            except EinsumError as error:
                want = error
        if isinstance(want, EinsumError):
            with pytest.raises(EinsumError) as raised:
                observed(equation, *tensors)
            assert str(raised.value) == str(want)
            continue
        got, steps, was_planned = observed(equation, *tensors)
        reused += not was_planned
        assert (got.dtype, got.stride()) == (want.dtype, want.stride()) and torch.equal(got, want), equation
        assert was_planned or steps == planned_steps, (equation, shapes)
    assert reused > 20


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_decoding_makes_no_plans(wrap, observed):
    rng = np.random.default_rng(0)
    query, cache = rng.standard_normal((3, 1, 32), np.float32), rng.standard_normal((3, 90, 32), np.float32)
    for length in (2, 3, 17, 32, 90):
        keys = cache[:, :length]
        scores, _, was_planned = observed("hqd,hkd->hqk", wrap(query), wrap(keys))
        assert not was_planned
        assert_einsum(np.asarray(scores), "hqd,hkd->hqk", [query, keys])


def test_sizes_that_differ_are_refused_by_their_own_values():
    einsum("ij,jk->ik", np.ones((4, 5)), np.ones((5, 3)), device="cpu")
    with pytest.raises(EinsumError, match=r"5.*6"):
        einsum("ij,jk->ik", np.ones((4, 5)), np.ones((6, 3)), device="cpu")
