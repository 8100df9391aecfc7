"""A traced call is right on other inputs or is refused, and so is a tensor that is no strided array."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor

from triton_einsum import EinsumError, einsum, plan, program, tensordot

from .tracers import jit_trace

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore::UserWarning"
)

CHAIN = "bi,ij,jk->bk"
LINEAR = "y[b,j] = x[b,i] * w[i,j]"
TRACERS = {
    "jit": lambda f, *x: jit_trace(f, x),
    "make_fx": lambda f, *x: make_fx(f)(*x),
    "symbolic": lambda f, *x: make_fx(f, tracing_mode="symbolic")(*x),
    "pre_dispatch": lambda f, *x: make_fx(f, pre_dispatch=True)(*x),
}
traced_by = pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)


def tensors(*shapes, requires_grad=False):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(x, generator=generator).double().requires_grad_(requires_grad) for x in shapes]


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, w):
        return self.function(x, w)


def on_fake_tensors(function, *inputs):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return function(*inputs)


def exported(function, *inputs, **options):
    return torch.export.export(Module(function), inputs, **options).module()


ALL_TRACERS = {**TRACERS, "export": partial(exported, strict=False), "strict": partial(exported, strict=True)}
traced_by_any = pytest.mark.parametrize("trace", ALL_TRACERS.values(), ids=ALL_TRACERS)


@traced_by_any
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_program_is_traced(trace, requires_grad):
    steps = program("x[b,j] = tanh(sum(x[b,i] * w[i,j], i)) * rate + 1", repeat=3)
    x, w = tensors((2, 3), (3, 3), requires_grad=requires_grad)
    wanted = 5 * x
    for _ in range(3):
        wanted = (wanted @ w).tanh() * 0.5 + 1
    got = trace(lambda x, w: steps(x=x, w=w, rate=0.5)["x"], x, w)(5 * x, w)
    torch.testing.assert_close(got, wanted)
    if requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, w)) for y in (got, wanted)))


@traced_by
@pytest.mark.parametrize(("traced_at", "run_at"), [(1, 2), (2, 1), (2, 5)])
def test_a_traced_program_is_right_on_another_batch_or_refuses_it(trace, traced_at, run_at):
    total = program("y[j] = sum(exp(x[b,i]) * w[i,j], b, i)")
    x, w, other = tensors((traced_at, 3), (3, 4), (run_at, 3))
    traced = trace(lambda x, w: total(x=x, w=w)["y"], x, w)
    if traced_at == 1 and trace is not TRACERS["jit"]:
        with pytest.raises(EinsumError, match="traced on 1x3 float64 cannot run on 2x3 float64"):
            traced(other, w)
    else:
        torch.testing.assert_close(traced(other, w), (other.exp() @ w).sum(0))


@traced_by_any
def test_a_traced_program_still_guards_its_integers(trace):
    x, w = torch.ones(3, dtype=torch.int8), torch.tensor(2.0, requires_grad=True)
    narrow = program("y = x[i] * x[i]; z = y * w", outputs=["y", "z"])
    traced = trace(lambda x, w: narrow(x=x, w=w)["z"], x, w)
    assert traced(2 * x, w).item() == 24
    with pytest.raises((OverflowError, RuntimeError), match="y does not fit int8"):
        traced(100 * x, w)


def test_a_programs_backward_pass_is_traced_and_batched():
    x, w = tensors((2, 3), (3, 4), requires_grad=True)
    y = program(LINEAR)(x=x, w=w)["y"]
    traced = make_fx(lambda cotangent: torch.autograd.grad(y, x, cotangent, retain_graph=True))(y.detach())
    (cotangents,) = tensors((5, 2, 4))
    torch.testing.assert_close(traced(cotangents[0])[0], cotangents[0] @ w.T)
    torch.testing.assert_close(
        torch.autograd.grad(y, x, cotangents, is_grads_batched=True)[0], cotangents @ w.T
    )


def test_a_program_takes_wrappers_and_tensors_with_no_data_but_no_proxy():
    linear, (x, w) = program(LINEAR), tensors((2, 3), (3, 4))
    with pytest.raises(EinsumError, match="x is a Proxy"):
        torch.fx.symbolic_trace(lambda x, w: linear(x=x, w=w)["y"])
    both = linear(x=TwoTensor(x, 2 * x), w=w)["y"]
    torch.testing.assert_close((both.a, both.b), (x @ w, 2 * x @ w))
    assert linear(x=x.to("meta"), w=w.to("meta"))["y"].shape == (2, 4)
    assert on_fake_tensors(lambda: linear(x=x, w=w)["y"]).shape == (2, 4)


def test_a_program_with_a_condition_follows_its_values_or_is_refused():
    halving = program("x[i] = x[i] / 2; top = max(x[i], i)", outputs="x", repeat=50, until="top < 1")

    def halved(x, _=None):
        return halving(x=x)["x"]

    x = torch.tensor([3.0, 1.0])
    for follows in (torch.compile(halved, backend="aot_eager"), jit_trace(halved, x)):
        assert [follows(y).tolist() for y in (x, 8 * x)] == [[0.75, 0.25]] * 2
    assert torch.func.grad(lambda x: halved(x).sum())(x).tolist() == [0.25, 0.25]
    for refused in (
        lambda: make_fx(halved)(x, x),
        lambda: torch.vmap(halved)(x.expand(2, 2)),
        lambda: exported(halved, x, x, strict=False),
    ):
        with pytest.raises(EinsumError, match="a program with until"):
            refused()


def test_numpy_arrays_run_between_compiled_graphs():
    compiled = torch.compile(lambda x, w: einsum("bi,ij", x + 1, w, scale=2, device="cpu"), backend="eager")
    x, w = (x.numpy() for x in tensors((2, 3), (3, 4)))
    for factor in (1, 7):
        torch.testing.assert_close(compiled(factor * x, w), 2 * (factor * x + 1) @ w)


def test_a_stripped_exponent_is_exported():
    x, w = tensors((2, 3), (3, 4))
    exported = torch.export.export(Module(lambda x, w: einsum("bi,ij", x, w, strip_exponent=True)), (x, w))
    mantissa, exponent = exported.module()(1000 * x, w)
    torch.testing.assert_close(mantissa * 10**exponent, 1000 * x @ w)


@traced_by
@pytest.mark.parametrize(
    ("equation", "limit"),
    [(CHAIN, None), (CHAIN, "1MiB"), ("bi,bij,jk->k", None), ("...i,ij,jk->...k", None)],
)
def test_a_trace_at_batch_one_serves_other_batches(trace, equation, limit):
    def operands(batch):
        middle = (batch, 3, 4) if "bij" in equation else (3, 4)
        return tensors((batch, 3), middle, (4, 5), requires_grad=True)

    traced = trace(lambda a, b, c: einsum(equation, a, b, c, memory_limit=limit), *operands(1))
    for batch in (1, 2):
        torch.testing.assert_close(traced(*operands(batch)), torch.einsum(equation, *operands(batch)))


@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
@pytest.mark.parametrize("equation", ["bi,ij->bj", "bi,ij->j"])
@pytest.mark.parametrize(("traced_at", "run_at"), [(1, 2), (2, 1)])
def test_a_traced_gradient_refuses_another_batch(tracer, equation, traced_at, run_at):
    def gradient(x, w, function=einsum):
        return torch.autograd.grad(function(equation, x, w.detach()).square().sum(), x)[0]

    x, w, other = tensors((traced_at, 3), (3, 4), (run_at, 3), requires_grad=True)
    trace = partial(jit_trace, check_trace=False) if tracer == "jit" else lambda f, x: make_fx(f)(*x)
    traced = trace(lambda x, w: gradient(x, w), (x, w))
    torch.testing.assert_close(traced(3 * x, w), gradient(3 * x, w, torch.einsum))
    with pytest.raises((EinsumError, RuntimeError), match="trace it again"):
        traced(other, w)


@traced_by
def test_a_traced_plan_with_constants_refuses_another_batch(trace):
    x, w, v, other = tensors((1, 3), (3, 4), (4, 5), (2, 3))
    made = plan(CHAIN, x, w, v, constants=[1, 2])
    made(x)
    traced = (
        trace(lambda x: made(x), x) if trace is not TRACERS["symbolic"] else make_fx(lambda x: made(x))(x)
    )
    torch.testing.assert_close(traced(3 * x), 3 * x @ w @ v)
    with pytest.raises(RuntimeError, match="split_with_sizes"):
        traced(other)


@pytest.mark.parametrize("tracer", ["jit", "make_fx"])
@pytest.mark.parametrize(
    "options",
    [
        {"add": 1.5},
        {"add": 2, "add_scale": 3, "scale": 0.5},
        {"strip_exponent": True, "scale": 3},
        {"out_dtype": torch.float32},
        {"dtype": torch.complex128},
        {"semiring": "log-plus"},
        {"optimize": [(1, 2), (0, 1)], "memory_limit": "1MiB"},
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_options_are_traced(tracer, options, requires_grad):
    def call(x, w, v):
        result = einsum("bi,ijj,jk->bk", x, w, v, **options)
        return result[0] * 10 ** result[1] if isinstance(result, tuple) else result

    x, w, v, other = tensors((1, 3), (3, 4, 4), (4, 5), (2, 3), requires_grad=requires_grad)
    inputs = 100 * other, w.transpose(1, 2), v
    torch.testing.assert_close(TRACERS[tracer](call, x, w, v)(*inputs), call(*inputs))


@traced_by
@pytest.mark.parametrize("equation", ["b (h 2) -> h b", "b (h h) -> (h b)"])
def test_traced_groups_are_right_or_refuse_another_shape(trace, equation):
    def call(x):
        return einsum(equation, x, words=True)

    x, other = tensors((4, 4), (1, 16))
    traced = trace(call, x)
    torch.testing.assert_close(traced(3 * x), call(3 * x))
    try:
        result = traced(other)
    except RuntimeError:
        return
    torch.testing.assert_close(result, call(other))


@pytest.fixture
def mesh():
    from torch.distributed.tensor import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())  # opens no socket
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


def assert_refused_everywhere(odd, said):
    plain = torch.ones(2, 2)
    for call in [
        lambda: einsum("ij,jk", odd, plain),
        lambda: einsum("ij,jk", plain.clone().requires_grad_(), odd),
        lambda: einsum("ij->i", odd, semiring="max-plus"),
        lambda: einsum("ij->i", odd, strip_exponent=True),
        lambda: einsum("ij->(ij)", odd),
        lambda: einsum("ij", plain, add=odd),
        lambda: einsum("ij", plain, out=odd),
        lambda: tensordot(plain, odd, 1),
        lambda: plan("ij,jk", odd, plain),
        lambda: plan("ij,jk", odd, plain, constants=[0]),
        lambda: plan("ij,jk", plain, plain)(odd, plain),
        lambda: plan("ij,jk", plain, plain, constants=[0])(odd),
        lambda: program(LINEAR)(x=odd, w=plain),
    ]:
        with pytest.raises(EinsumError, match=said):
            call()


@pytest.mark.parametrize(
    ("convert", "said"),
    [
        (torch.Tensor.to_sparse, "sparse_coo tensor"),
        (torch.Tensor.to_sparse_csr, "sparse_csr tensor"),
        (torch.Tensor.to_mkldnn, "mkldnn tensor"),
        (lambda x: torch.nested.nested_tensor(list(x)), "nested tensor"),
        (lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), "nested tensor"),
        (lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8), "quantized tensor"),
        (lambda x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
    ],
    ids=["coo", "csr", "mkldnn", "nested", "jagged", "quantized", "masked"],
)
def test_a_tensor_that_is_no_strided_array_is_refused(convert, said):
    assert_refused_everywhere(convert(torch.eye(2)), said)


def test_a_dtensor_is_refused(mesh):
    from torch.distributed.tensor import DTensor, Shard

    assert_refused_everywhere(DTensor.from_local(torch.eye(2), mesh, [Shard(0)]), "is a DTensor; pass its")


def test_a_wrapper_that_passes_operators_on_is_computed():
    x, w = tensors((2, 3), (3, 4))
    result = einsum("bi,ij->bj", TwoTensor(x, 2 * x), w)
    torch.testing.assert_close((result.a, result.b), (x @ w, 2 * x @ w))


@traced_by
@pytest.mark.parametrize("options", [{"scale": 2}, {"out_dtype": torch.int16}])
def test_integers_that_a_batch_of_one_keeps_narrow_refuse_another_batch(trace, options):
    x, w = torch.full((3, 4), 120, dtype=torch.int8), torch.ones(4, dtype=torch.int8)

    def summed(x, w):
        return einsum("bi,i->i", x, w, **options)

    traced = trace(summed, x[:1], w)
    assert torch.equal(traced(x[1:2], w), summed(x[1:2], w))
    with pytest.raises(RuntimeError, match="split"):
        traced(x, w)
    assert torch.equal(trace(summed, x[:2], w)(x, w), summed(x, w))
