import random

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx

import triton_einsum
from triton_einsum import einsum

from ..support import random_einsum, samples, some
from .tracers import jit_trace


def leaves(shapes, dtype="float64", place="cpu"):
    return [torch.tensor(x, requires_grad=True, device=place) for x in samples(shapes, dtype)]


def check_random_einsum(seed, place="cpu", **options):
    rng = random.Random(seed)
    equation, shapes = random_einsum(rng, operands=(1, 3), sizes=(1, 2, 3), rank=3)
    dtypes = rng.choices([["float64"], ["complex128"], ["float64", "complex128"]][seed % 3], k=len(shapes))
    tensors, flags = leaves(shapes, dtypes, place), [rng.random() < 0.3 for _ in shapes]

    def function(*given):
        return einsum(equation, *(x.conj() if flag else x for x, flag in zip(given, flags)), **options)

    torch.manual_seed(seed)
    assert gradcheck(function, tensors, fast_mode=True) and gradgradcheck(function, tensors, fast_mode=True)


@pytest.mark.parametrize("seed", range(90))
def test_random_einsum(seed):
    check_random_einsum(seed)


@pytest.mark.parametrize("seed", some(range(100, 106), every=2))
@pytest.mark.slow
def test_random_einsum_through_the_kernels(seed):
    check_random_einsum(seed, device="interpret")


@pytest.mark.parametrize("options", [{}, {"memory_limit": 400}, {"optimize": [(0, 2), (0, 1)]}])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.slow
def test_diagonal_broadcast_and_lone_sum_in_full(dtype, options):
    tensors = leaves([(3, 3, 2), (1, 2, 2), (2,)], dtype)

    def function(*given):
        return einsum("iij,ijk,l->ki", *given, **options)

    assert gradcheck(function, tensors) and gradgradcheck(function, tensors)


def test_inf_stays_on_a_diagonal():
    (x,) = leaves([(3, 3)])
    einsum("ii,->", x, torch.tensor(torch.inf)).backward()
    assert torch.equal(x.grad, torch.diag(torch.full((3,), torch.inf)).double())


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
@pytest.mark.parametrize(
    ("equation", "shapes"), [("i,ij,j->", [(2,), (2, 3), (3,)]), ("iij,jk->ki", [(2, 2, 3), (3, 2)])]
)
def test_a_tangent_goes_through_the_backward_pass(equation, shapes, dtype):
    tensors = leaves(shapes, dtype)
    assert torch.autograd.gradgradcheck(
        lambda *xs: einsum(equation, xs[0].conj(), *xs[1:]), tensors, check_fwd_over_rev=True
    )


def test_a_tangent_that_only_the_cotangent_has():
    (x,), forward_ad = leaves([(3,)]), torch.autograd.forward_ad
    square = einsum("i,i->i", x, x)
    with forward_ad.dual_level():
        cotangent = forward_ad.make_dual(torch.ones_like(x), torch.full_like(x, 5))
        (slope,) = torch.autograd.grad(square, x, cotangent)
        torch.testing.assert_close(forward_ad.unpack_dual(slope).tangent, 10 * x)


def test_autocast():
    a, b = leaves([(8, 16), (16, 4)], "float32")
    with torch.autocast("cpu"):
        got, wanted = einsum("ij,jk", a, b), torch.einsum("ij,jk", a, b)
        assert einsum("ij,jk", a.double(), b.double()).dtype == torch.float64
        assert einsum("ij->i", a).dtype == torch.float32
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), (a, b)) for x in (got, wanted)))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("i,j->ij", [(4096,), (2,)]),
        ("...i,...i->...i", [(3, 5), (5,)]),
        ("ij,k->ik", [(4, 5), (3,)]),
        ("ij,jk->ik", [(4, 1), (1, 3)]),
        ("ij,jk->ik", [(4, 1), (6, 3)]),
        ("ij,ij->i", [(4, 6), (4, 6)]),
        ("...i,...i", [(3, 5), (5,)]),
        ("ij,j,jk->ik", [(9, 2), (2,), (2, 9)]),
    ],
)
def test_autocast_rounds_where_torch_does(equation, shapes):
    tensors = [100 * x.abs() for x in leaves(shapes, "float32")]
    with torch.autocast("cpu"):
        torch.testing.assert_close(einsum(equation, *tensors), torch.einsum(equation, *tensors))


@pytest.mark.parametrize(("equation", "last"), [("ij,jk,t->tik", (50,)), ("ij,jk,ik->ik", (9, 9))])
def test_autocast_leaves_what_multiplies_a_finished_product(equation, last):
    """torch also rounds that product, which we keep in float32."""
    a, b, c = leaves([(9, 2), (2, 9), last], "float32")
    with torch.autocast("cpu"):
        got = einsum(equation, a, b, c)
        assert got.dtype == torch.einsum(equation, a, b, c).dtype
    torch.testing.assert_close(got, torch.einsum(equation, a.bfloat16().float(), b.bfloat16().float(), c))


@pytest.mark.slow
def test_autocast_compiles_in_one_graph():
    def both(a):
        with torch.autocast("cpu"):
            return einsum("ij,kj", a, a), einsum("ij,kj->ikj", a, a)

    (a,) = leaves([(3, 5)], "float32")
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    assert [x.dtype for x in compiled(a)] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.slow
def test_compile_in_one_graph_with_dynamic_shapes(backend):
    def loss(function, a, b):
        return function("iij,jk->ki", a, b).sin().sum()

    compiled = torch.compile(lambda a, b: loss(einsum, a, b), fullgraph=True, dynamic=True, backend=backend)
    for side in (4, 6):
        tensors = leaves([(side, side, 3), (3, 5)])
        with torch._dynamo.config.patch(error_on_recompile=side > 4):
            got, wanted = compiled(*tensors), loss(torch.einsum, *tensors)
        torch.testing.assert_close(got, wanted)
        torch.testing.assert_close(*(torch.autograd.grad(x, tensors) for x in (got, wanted)))


def test_a_plan_compiles_and_has_gradients():
    tensors = leaves([(2, 3), (3, 4), (4, 2)], "complex128")
    plan = triton_einsum.plan("ab,bc,cd", *tensors)
    assert gradcheck(plan, tensors, fast_mode=True)
    compiled = torch.compile(lambda a, b, c: plan(a.conj(), b, c), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*tensors), tensors[0].conj() @ tensors[1] @ tensors[2])


def test_forward_mode():
    tensors = leaves([(3, 3, 2), (2, 4)], "complex128")
    assert gradcheck(lambda a, b: einsum("iij,jk->ki", a.conj(), b), tensors, check_forward_ad=True)


def test_an_operand_that_no_gradient_needs_is_not_saved():
    (x,), weights = leaves([(3,)]), torch.arange(3.0).double()
    y = x * 1
    result = einsum("i,i", y, weights)
    y.add_(1)
    assert torch.equal(torch.autograd.grad(result, x)[0], weights)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("trace", [lambda f, x: make_fx(f)(x), jit_trace], ids=["make_fx", "jit"])
def test_tracers_record_the_call(trace):
    a, b = torch.ones(3, 3), torch.arange(9.0).reshape(3, 3)
    assert torch.equal(trace(lambda x: einsum("ij,jk", x, x), a)(b), b @ b)
