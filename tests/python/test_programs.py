"""`triton_einsum.program`: values, dtypes and gradients."""

import pickle
import random

import numpy as np
import pytest
import torch

from triton_einsum import EinsumError, program
from triton_einsum.planner.program import builder, lowering
from triton_einsum.planner.program.parsing import parse
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.devices.cpu import map_reduce
from triton_einsum.runtime.measure.reference.noise import Noise
from triton_einsum.runtime.measure.reference.program import evaluate

from ..programs import RandomProgram, assert_program
from ..support import ROOT, sample, samples

A, B, x, b = samples([(5, 7), (7, 7), (7,), (5,)], "float64")
GIVEN = {"A": A, "B": B, "x": x, "b": b, "one": b[:1]}


def value_of(text, device="cpu", **inputs):
    (result,) = program(text, device=device)(GIVEN, **inputs).values()
    return result


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("y[i] = A[i,k] * x[k] + b[i] - 2", A @ x + b - 2),
        ("y[i] = A[i,k] + b[i]", A.sum(1) + b),
        ("y[i] = 3 * (A[i,k] * x[k] + b[i])", 3 * (A @ x + b)),
        ("y[i] = A[i,k] * (x[k] + b[i])", (A * (x + b[:, None])).sum(1)),
        ("y[i] = sum(A[i,k] + b[i], k)", A.sum(1) + 7 * b),
        ("y[i,l] = sum(exp(A[i,k] + B[k,j]) * B[j,l], k, j)", np.exp(A) @ np.exp(B) @ B),
        ("y[i,j] = exp(A[i,k] - B[k,j]) * B[k,l] * B[l,j]", np.exp(A) @ (np.exp(-B) * (B @ B))),
        ("y[i] = A[i,k] / x[k]", (A / x).sum(1)),
        ("y[i] = -b[i] ** 2 + 2 ** -1", 0.5 - b**2),
        ("C[i,j] = b[i] + x[j]; C[i,j] -= x[j] * 2", b[:, None] - x),
        ("B[i,j] = B[j,i] + B[i,k] * B[k,j]", B.T + B @ B),
        ("T[j,i] = A[i,j]; U[i,j] = T[i,j]", A.T),
        ("d[i] = B[i,i]; s = d[i]", np.trace(B)),
        ("D[i,i] = x[i]", np.diag(x)),
        ("B[i,i] += 2", B + 2 * np.eye(7)),
        ("B[i,i] -= x[i]", B - np.diag(x)),
        ("y[i,j] = antisym(x[i], i, j)", x[:, None] - x),
        ("y[i] = sym(B[i,j], i, j)", B.sum(0) + B.sum(1)),
        ("y[i,k] = A[i,k] * one[k]", A * b[0]),
        ("p[i,k] = exp(A[i,k] - logsumexp(A[i,k], k))", np.exp(A) / np.exp(A).sum(1, keepdims=True)),
        ("y[i] = logsumexp(1000 * A[i,k], k)", np.logaddexp.reduce(1000 * A, 1)),
        ("y[i,j] = min(A[i,k] + B[k,j], k)", (A[:, :, None] + B).min(1)),
        ("s = 2; t = s * s + 1", 5),
        ("    y[i] = (b[i] +  # indented\r\n        b[i])\r\n", 2 * b),
    ],
)
def test_meaning(text, wanted):
    got = value_of(text)
    assert got.shape == np.shape(wanted)
    np.testing.assert_allclose(got, wanted, rtol=1e-13)
    assert_program({program(text).outputs[0]: got}, text, GIVEN)


@pytest.mark.parametrize("first", ["bool", "int8", "uint8", "int32", "float16", "float32", "complex64"])
@pytest.mark.parametrize("second", ["int8", "float32"])
def test_dtypes_are_numpys(first, second):
    u, v = np.array([1, 2, 3, 4]).astype(first), np.array([3, 1, 2, 10]).astype(second)
    expressions = {
        "u[i] + v[i]": u + v,
        "u[i] * v[i] * 2": u * v * 2,
        "u[i] * 0.5": u * 0.5,
        "u[i] * 2j": u * 2j,
        "u[i] / v[i]": u / v,
        "u[i] ** 3": u.astype("int64" if first == "bool" else first) ** 3,
        "sqrt(u[i]) + abs(u[i])": np.sqrt(u) + abs(u),
        "u[i] + u[k] * v[k]": u + np.einsum("k,k", u, v),
        "u[i] + sum(u[k] * v[k], k)": u + np.sum(u * v),
    }
    for text, wanted in expressions.items():
        got = value_of(f"y[i] = {text}", u=u, v=v)
        assert got.dtype == wanted.dtype, text
        np.testing.assert_allclose(got, wanted, rtol=2e-3 if got.dtype == "float16" else 1e-6, err_msg=text)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_type_is_rounded_once_in_a_statement(dtype):
    u = np.full(4, 200, numpy_dtype(dtype))
    for text in ("s = u[k] * u[k] / 1024", "s = u[k] * u[k] - 159999"):
        got = value_of(text, u=u)
        assert got.dtype == u.dtype and got in (u.dtype.type(160000 / 1024), 1)


def test_a_python_number_leaves_the_dtype_alone():
    scaled = program("y[i] = alpha * u[i]", device="cpu")
    u = np.arange(3, dtype="int32")
    assert [scaled(u=u, alpha=x)["y"].dtype for x in (1, 1.0, np.float32(1))] == [
        "int32",
        "float64",
        "float64",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:  # so that small arrays are cut into blocks, and add up in place
        monkeypatch.setattr(map_reduce, "BLOCK_ELEMENTS", 16)
        monkeypatch.setattr(lowering, "_LEAST_TEMPORARY_BYTES", 1)
        monkeypatch.setattr(builder, "_MOST_READS", 3)
    for _ in range(8):
        made = RandomProgram(rng, rng.choice(["float64", "complex128"]), rng.choice([(2, 3, 4), (1, 3)]))
        repeat, limit = rng.choice([1, 3]), rng.choice([None, 6000])
        call = program(made.text, outputs=made.outputs, repeat=repeat, memory_limit=limit, device="cpu")
        before = {name: x.copy() for name, x in made.inputs.items()}
        assert_program(call(made.inputs), made.text, before, repeat, 1e-9)
        np.testing.assert_equal(made.inputs, before)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_gradients_of_random_programs(seed):
    rng = random.Random(seed)
    made = RandomProgram(rng, ["float64", "complex128"][seed % 2], sizes=(2, 3), statements=2)
    call = program(made.text, outputs=made.outputs, repeat=rng.choice([1, 2]))
    tensors = [torch.tensor(made.inputs[name], requires_grad=True) for name in call.inputs]

    def function(*given):
        return tuple(call(dict(zip(call.inputs, given))).values())

    results = {name: x.detach() for name, x in zip(call.outputs, function(*tensors))}
    assert_program(results, made.text, made.inputs, call._call.repeat, 1e-9)
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True), made.text
    if seed < 4:
        assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True), made.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ties_share_a_gradient_as_in_torch(dtype):
    u = torch.tensor([1.1, 3.1, 3.1, -2.0, 0.0], dtype=dtype, requires_grad=True)
    got = program("s = max(u[i] * 0.7, i) + sum(maximum(u[i], 0) + abs(u[i]) + u[i] ** 2, i)")(u=u)["s"]
    wanted = (u * 0.7).amax() + (torch.maximum(u, torch.zeros(())) + u.abs() + u**2).sum()
    torch.testing.assert_close(torch.autograd.grad(got, u), torch.autograd.grad(wanted, u))


def test_gradients_of_mixed_dtypes_and_lazy_conjugates():
    u, z = torch.tensor(x, dtype=torch.float32), torch.tensor(sample((7, 7), "complex128"))
    tensors, counts = [u.requires_grad_(), z.requires_grad_()], np.arange(7)
    got = program("s = sum(abs(z[i,k] * u[k] * n[k] * conj(z[k,i])), i, k) + real(sum(z[i,k] * u[k], i, k))")(
        u=u, z=z.conj(), n=counts
    )
    wanted = (z * u * torch.tensor(counts) * z.T).abs().sum() + (z * u).sum().real
    torch.testing.assert_close(torch.autograd.grad(got["s"], tensors), torch.autograd.grad(wanted, tensors))


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_until(kind):
    text = "new[i] = (r[i] + a[i] / r[i]) / 2; change = max(abs(new[i] - r[i]), i); r[i] = new[i]; n += 1"
    given = {"a": kind([2, 9]), "r": kind([1, 1]), "n": 0}  # r turns into floats in the first pass
    found = program(text, outputs=["r", "n"], repeat=50, until="change < 1e-12", device="cpu")(given)
    np.testing.assert_allclose(found["r"], [2**0.5, 3], rtol=1e-15)
    assert found["n"] == 7
    with pytest.raises(ArithmeticError, match="still false after 6 iterations"):
        program(text, repeat=6, until="change < 1e-12", device="cpu")(given)


@pytest.mark.parametrize("repeat", range(1, 6))
def test_variables_that_trade_places_and_shapes(repeat):
    found = program("t[i,j] = A[j,i]; A[i,j] = B[i,j]; B[i,j] = t[i,j]", outputs=["A", "B"], repeat=repeat)(
        GIVEN
    )
    first, second = A, B
    for _ in range(repeat):
        first, second = second, first.T
    np.testing.assert_equal(found, {"A": first, "B": second})
    assert not any(np.shares_memory(got, given) for got in found.values() for given in (A, B))


def test_ccsd_converges_to_the_energy_of_pyscf():
    text = (ROOT / "examples/ccsd.ein").read_text()
    with np.load(ROOT / "examples/water.npz") as water:
        assert program(text, repeat=40, device="cpu")(water)["energy"] == pytest.approx(
            -0.1353794996, rel=1e-7
        )


def test_names_and_pickling():
    call = pickle.loads(pickle.dumps(program("y[i] = A[i,k] * x[k]; s = y[i]", outputs="y", device="cpu")))
    assert (call.inputs, call.outputs) == (("A", "x"), ("y",))
    np.testing.assert_allclose(call(A=A.tolist(), x=x)["y"], A @ x)
    with pytest.raises(EinsumError, match="line 1, column 17: unknown name x"):
        call(A=A)


U, MASK = np.array([200, 100, 3], "uint8"), np.array([True, False, True])


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("c = u[i] / 3", 101),
        ("c = -0.5 * u[i]", -151.5),
        ("c = m[i] / 4", 0.5),
        ("c[j] = u[i] * x[j]", 303 * x),
        ("c = (u[i] + m[i]) * 0.5", 152.5),
        ("c = 0.5 * (2 * (u[i] * m[i]))", 203),
        ("c = u[i] * -1 / 2", -151.5),
        ("c[i] = u[i] * u[i] * 300 * 0.5", 150.0 * U * U),
        ("c[i] = -u[i] / 2", U / -2),
        ("c[j] = x[j] * 6.0 * 10 ** 23", 6e23 * x),
        ("c[i] = k[i] ** -k[i]", [1, 0, -1]),
    ],
)
def test_a_product_promotes_before_it_sums_and_so_does_the_reference(text, wanted):
    inputs = {"u": U, "m": MASK, "k": np.array([1, 2, -1])}
    np.testing.assert_allclose(value_of(text, **inputs), wanted)
    np.testing.assert_allclose(evaluate(parse(text), GIVEN | inputs, 1, Noise())["c"], wanted)


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor])
def test_a_number_that_passes_change_leaves_the_dtype_alone(kind):
    text = "n = n + 1; y[i] = y[i] + rate * y[i] / n; rate = rate * 0.5"
    found = program(text, outputs=["y", "rate"], repeat=3, device="cpu")(
        y=kind(np.ones(2, "f4")), n=0, rate=1
    )
    assert [np.asarray(x).dtype for x in found.values()] == ["float32", "float64"]
    np.testing.assert_allclose(found["y"], 2 * (1 + 0.5 / 2) * (1 + 0.25 / 3), rtol=1e-6)


def test_a_second_derivative_through_abs_at_0():
    v = torch.tensor([0.0, 1.0], requires_grad=True)
    (slope,) = torch.autograd.grad(value_of("y = sum(abs(v[i]) ** 3, i)", v=v), v, create_graph=True)
    assert torch.autograd.grad(slope.sum(), v)[0].tolist() == [0, 6]
