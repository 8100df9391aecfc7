"""Gradients of three or more operands, which go back through the contraction tree."""

import json
import pickle
import random
from contextlib import nullcontext, suppress

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import triton_einsum
from triton_einsum import einsum

from ..support import random_einsum
from .test_gradients import leaves

CHAIN = "ab,bc,cd,de,ef,fg,gh,hi->ai", [(6, 6)] * 8
RING = "ab,bc,cd,de,ea,a,c->", [(3, 3)] * 5 + [(3,)] * 2


def pairs_in(text, tensors, sizes):
    """How many pairwise steps a call of the operator takes."""
    nodes = json.loads(text).get("graph", {"nodes": [{"reads": tensors}]})["nodes"]
    return sum(len(node["reads"]) - 1 for node in nodes)


class PairwiseSteps(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.triton_einsum.run.default:
            self.count += pairs_in(*arguments)
        return function(*arguments, **options or {})


def backward(result, tensors):
    """The gradients of the result's sum, and the steps that they took."""
    total = result.sum()
    with PairwiseSteps() as steps:
        return torch.autograd.grad(total, tensors), steps.count


def saved_by(function):
    """A function's result, and the tensors that wait for its backward pass."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        return function(), saved


@pytest.mark.parametrize(("equation", "shapes"), [CHAIN, RING])
@pytest.mark.slow
def test_two_steps_for_each_pair(equation, shapes):
    tensors = leaves(shapes)
    got, steps = backward(einsum(equation, *tensors), tensors)
    assert steps == 2 * (len(shapes) - 1)
    torch.testing.assert_close(got, torch.autograd.grad(torch.einsum(equation, *tensors).sum(), tensors))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("equation", "shapes"), [CHAIN, RING])
def test_a_small_call_is_one_node_with_the_bits_of_many(equation, shapes, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    result = einsum(equation, *tensors)
    assert {type(x).__name__ for x, _ in result.grad_fn.next_functions} == {"AccumulateGrad"}
    with PairwiseSteps():
        by_pieces = einsum(equation, *tensors)
    dense = torch.rand_like(result)
    for cotangent in (dense, dense.t(), dense.conj(), dense.flatten()[0].expand_as(dense)):
        got, wanted = (
            torch.autograd.grad(x, tensors, cotangent, retain_graph=True) for x in (result, by_pieces)
        )
        torch.testing.assert_close((result, *got), (by_pieces, *wanted), rtol=0, atol=0)


def test_one_node_needs_no_more_operands_unchanged_than_torch():
    x, b, c = leaves([(3, 3)] * 3)
    changed, constant = x * 1, b.detach().clone()
    result = einsum("ab,bc,cd->ad", changed, constant, c.detach(), optimize=[(0, 1), (0, 1)]).sum()
    changed += 1
    torch.testing.assert_close(torch.autograd.grad(result, x, retain_graph=True)[0][0], (b @ c).sum(1))
    constant += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.backward()


def test_one_tensor_in_every_place_at_three_orders():
    (x,) = leaves([(1, 2)])
    power = einsum("ai,ai,ai,ai->ai", x, x, x, x)
    for wanted in (4 * x**3, 12 * x**2, 24 * x):
        (power,) = torch.autograd.grad(power.sum(), x, create_graph=True)
        torch.testing.assert_close(power, wanted)


def test_constants_are_contracted_once():
    x, *constants = leaves(CHAIN[1])
    from_the_right = [(i - 1, i) for i in range(7, 0, -1)]
    result = einsum(CHAIN[0], x, *(c.detach() for c in constants), optimize=from_the_right)
    assert backward(result, [x])[1] == 1


def test_what_does_not_fit_the_limit_is_computed_again():
    equation, tensors = "ab,bc,cd,de->ae", leaves([(8, 8)] * 4)
    wanted = torch.autograd.grad(torch.einsum(equation, *tensors).sum(), tensors)
    steps_by_limit = []
    for matrices in (3.75, 6, 8):
        limit = int(matrices * tensors[0].nbytes)
        result, saved = saved_by(lambda: einsum(equation, *tensors, memory_limit=limit))  # noqa: B023
        assert sum(x.nbytes for x in saved if not x.is_leaf) <= limit / 4
        got, steps = backward(result, tensors)
        torch.testing.assert_close(got, wanted)
        steps_by_limit.append(steps)
    assert steps_by_limit == [4 * 3, 3 * 2 + 2, 2 * 3]  # the whole; three operands and a pair; three pairs


@pytest.mark.slow
def test_a_limit_that_the_whole_meets_is_met_with_gradients():
    tensors, met = leaves([(5, 5), (5, 5), (5, 5), (), (), ()]), 0
    for limit in range(40, 400, 8):
        wanted = None
        with suppress(triton_einsum.EinsumError), torch.no_grad():
            wanted = einsum("ab,bc,ca,,,->", *tensors, memory_limit=limit)
        if wanted is not None:
            torch.testing.assert_close(einsum("ab,bc,ca,,,->", *tensors, memory_limit=limit), wanted)
            met += 1
    assert 0 < met < 45


@pytest.mark.parametrize("seed", range(18))
@pytest.mark.slow
def test_random_einsum_at_two_orders_and_in_both_modes(seed):
    rng = random.Random(seed)
    equation, shapes = random_einsum(rng, operands=(3, 5), sizes=(1, 2, 3), rank=3)
    tensors = leaves(shapes, rng.choices(["float64", "float64", "complex128"], k=len(shapes)))
    for x in rng.sample(tensors, seed % 3):
        x.requires_grad_(False)
    conjugated = [rng.random() < 0.3 for _ in shapes]

    def function(*given):
        return einsum(equation, *(x.conj() if flag else x for x, flag in zip(given, conjugated)))

    with torch.no_grad():
        wanted = function(*tensors)
    result = function(*tensors)
    torch.testing.assert_close(result, wanted)
    assert result.is_contiguous() and not result._is_view()
    torch.manual_seed(seed)
    assert gradcheck(function, tensors, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, tensors, fast_mode=True, check_fwd_over_rev=True)


def test_an_intermediate_of_float16_may_pass_its_range():
    a, b, c = (torch.full((2, 2), x, dtype=torch.half, requires_grad=True) for x in (512, 512, 2**-12))
    result = einsum("ab,bc,cd->ad", a, b, c, optimize=[(0, 1), (0, 1)])
    assert torch.equal(result, torch.full((2, 2), 256, dtype=torch.half))
    assert torch.equal(torch.autograd.grad(result.sum(), a)[0], torch.full((2, 2), 0.5, dtype=torch.half))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.complex128])
def test_recording_changes_no_dtype_and_no_rounding_of_an_operand(dtype):
    tensors = [torch.tensor([x], dtype=torch.float64, requires_grad=True) for x in (1 + 2**-12, 4096, 1)]
    with torch.no_grad():
        wanted = einsum("i,i,i->i", *tensors, dtype=dtype)
    result = einsum("i,i,i->i", *tensors, dtype=dtype)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0)
    assert [x.dtype for x in torch.autograd.grad(result.real, tensors)] == [torch.float64] * 3


@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_checkpoint_with_a_dispatch_mode_in_one_pass(watched):
    tensors = leaves(CHAIN[1])
    with PairwiseSteps() if watched == "forward" else nullcontext():
        total = checkpoint(lambda *x: einsum(CHAIN[0], *x), *tensors, use_reentrant=False).sum()
    with PairwiseSteps() if watched == "backward" else nullcontext():
        got = torch.autograd.grad(total, tensors)
    torch.testing.assert_close(got, torch.autograd.grad(torch.einsum(CHAIN[0], *tensors).sum(), tensors))


@pytest.mark.parametrize(
    ("given", "dtype", "kept"),
    [("float16", None, torch.float32), ("float32", torch.bfloat16, torch.bfloat16)],
)
def test_halves_save_their_intermediates_and_no_copy_of_an_operand(given, dtype, kept):
    tensors = leaves(CHAIN[1], given)
    result, saved = saved_by(lambda: einsum(CHAIN[0], *tensors, dtype=dtype))
    assert [x.dtype for x in saved if not x.is_leaf] == [kept] * 6 and len(saved) == 8 + 6
    got, steps = backward(result, tensors)
    assert steps == 2 * 7
    exact = [x.detach().double().requires_grad_() for x in tensors]
    for mine, wanted in zip(got, torch.autograd.grad(torch.einsum(CHAIN[0], *exact).sum(), exact)):
        assert torch.dist(mine.double(), wanted) < 8 * torch.finfo(result.dtype).eps * wanted.norm()


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_backward_pass_has_two_steps_for_each_pair(dynamic):
    from torch._dynamo.backends.common import aot_autograd

    steps = []

    def counting(graph, _):
        calls = [x for x in graph.graph.nodes if x.target is torch.ops.triton_einsum.run.default]
        steps.append(sum(pairs_in(*x.args) for x in calls))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def chain(*tensors):
        return einsum("xab,bc,cd,de->xae", *tensors)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=counting, bw_compiler=counting)
    compiled = torch.compile(chain, fullgraph=True, dynamic=dynamic, backend=backend)
    for a, b in [(2, 7), (9, 4)][: 1 + dynamic]:
        tensors = leaves([(1, a, b), (b, 3), (3, 5), (5, 6)])
        results = compiled(*tensors), torch.einsum("xab,bc,cd,de->xae", *tensors)
        torch.testing.assert_close(*(torch.autograd.grad(x.sum(), tensors) for x in results))
    assert steps == [3, 2 * 3]


def test_a_subclass_and_the_older_operator_share_their_intermediates_too():
    class Tagged(torch.Tensor):
        pass

    tensors = leaves(CHAIN[1])
    tagged = einsum(CHAIN[0], *(x.as_subclass(Tagged) for x in tensors))
    bare = torch.ops.triton_einsum.einsum(CHAIN[0], tensors, None, "time|full|||", [], [])
    assert type(tagged) is Tagged and [backward(x, tensors)[1] for x in (tagged, bare)] == [2 * 7] * 2


def test_an_empty_sum_has_gradients_of_zero():
    tensors = leaves([(2, 0), (0, 3), (3, 4)])
    result = einsum("ab,bc,cd->ad", *tensors)
    assert not result.any() and not torch.autograd.grad(result.sum(), tensors)[2].any()


def test_a_pickled_plan_holds_no_private_type():
    plan = triton_einsum.plan(CHAIN[0], *CHAIN[1])
    assert b"Settings" not in pickle.dumps(plan)
    tensors = leaves(CHAIN[1])
    assert backward(pickle.loads(pickle.dumps(plan))(*tensors), tensors)[1] == 2 * 7
