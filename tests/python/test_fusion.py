"""Gradients of fused programs, which compute their large values again."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import triton_einsum

from ..fusions import CASES, PAIRS, UNSTORED, inputs_of, storing_nothing
from .test_backward_pass import saved_by

SMALL = {"q": 5, "k": 6, "d": 3, "e": 2}


def tensors_for(name, **sizes):
    arrays = inputs_of(CASES[name].text, "float64", **sizes)
    return {x: torch.from_numpy(y).requires_grad_() for x, y in arrays.items()}


def as_function(name, names, **options):
    program = triton_einsum.program(CASES[name].text, **options)
    return lambda *tensors: program(dict(zip(names, tensors)))["o"]


@pytest.mark.parametrize("name", ["attention", "causal", "by hand", "best", "mlp", "forces", "layer norm"])
def test_gradients_of_two_orders(name):
    tensors = tensors_for(name, **SMALL)
    with storing_nothing():
        function = as_function(name, tensors)
        assert gradcheck(function, [*tensors.values()], check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(function, [*tensors.values()], fast_mode=True)


@pytest.mark.parametrize("limit", [None, "16MiB"])
@pytest.mark.parametrize("name", ["causal", "by hand", "best", "gaussian"])
def test_nothing_of_the_size_of_the_scores_is_saved(name, limit):
    sizes = {"h": 1, "q": 1500, "k": 1600, "d": 12, "e": 8}
    tensors = tensors_for(name, **sizes)
    result, saved = saved_by(lambda: as_function(name, tensors, memory_limit=limit)(*tensors.values()))
    assert sum(x.numel() for x in saved) < 1500 * 1600 / 10

    cotangent = torch.randn_like(result)
    got = torch.autograd.grad(result, [*tensors.values()], cotangent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton_einsum.planner.fusion.LEAST_FUSED_BYTES", float("inf"))
        stored, saved = saved_by(lambda: as_function(name, tensors, seed=1)(*tensors.values()))
        assert sum(x.numel() for x in saved) >= 1500 * 1600
        torch.testing.assert_close(got, torch.autograd.grad(stored, [*tensors.values()], cotangent))


@pytest.mark.parametrize("text", UNSTORED[:4])
def test_gradients_through_diagonals(text):
    arrays = inputs_of(PAIRS + text, "float64", q=5, k=5, d=3)
    with storing_nothing():
        program = triton_einsum.program(PAIRS + text)
        tensors = [torch.from_numpy(x).requires_grad_() for x in arrays.values()]
        assert gradcheck(lambda *x: program(dict(zip(arrays, x)))["o"], tensors, fast_mode=True)


def test_vmap_and_grad():
    tensors = tensors_for("attention", **SMALL)
    Q, K, V = (x.detach() for x in tensors.values())
    stacked = torch.stack([Q, 2 * Q])

    def gradients(function):
        return torch.func.vmap(torch.func.grad(lambda q: function(q, K, V).square().sum()))(stacked)

    with storing_nothing():
        got = gradients(as_function("attention", tensors))
    torch.testing.assert_close(got, gradients(lambda q, k, v: (q @ k.mT * 0.2).softmax(-1) @ v))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic):
    with storing_nothing():
        function = as_function("causal", "QKV")
        compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        for length in (5, 7):
            tensors = [*tensors_for("causal", **SMALL | {"q": length, "k": length + 4}).values()]
            got, wanted = (
                torch.autograd.grad(x(*tensors).square().sum(), tensors) for x in (compiled, function)
            )
            torch.testing.assert_close(got, wanted)
