"""Programs with conditions, casts, shifted subscripts, gathers, scatters and loops, on `cpu`."""

import io
import math
import pickle
import random

import numpy as np
import pytest
import torch

from triton_einsum import EinsumError, program
from triton_einsum.planner.errors import OutOfRange
from triton_einsum.planner.ir.indexing import Gather, Sort
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.formulas import Number
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of
from triton_einsum.runtime.arrays.dtypes import numpy_dtype

from ..programs import RandomIndexedProgram, assert_program
from ..support import ROOT, sample, samples

A, x, w = samples([(5, 12), (12,), (3,)], "float64")
IDS = np.array([4, 0, 4, 11, 2, 4], "int32")
GAPS = np.where(A > 0.5, np.nan, A)
GIVEN = {"A": A, "x": x, "w": w, "b": A[:1], "ids": IDS, "gaps": GAPS, "n": np.arange(-6, 6, dtype="int8")}


def value_of(text, sizes=None, limit=None, **inputs):
    (result,) = program(text, sizes=sizes, memory_limit=limit, device="cpu")(GIVEN, **inputs).values()
    return result


def changed(array, where, value):
    array = array.copy()
    array[where] = value
    return array


def doubled(array, gap):
    return changed(array, slice(-gap), array[:-gap] + array[gap:])


def compiled(text, repeat=1, **shapes):
    """Inputs are float32, except that a name which starts with `ids` is int32."""
    inputs = {
        name: Operand(x, "int32" if name.startswith("ids") else "float32") for name, x in shapes.items()
    }
    return CompiledProgram(program_of(parse(text), [], repeat), inputs, Options())


def planned_ops(phase, limit=None):
    return [part.node.op for part in make_plan(phase.graph, Options(memory_limit=limit)).parts]


MEANINGS = [
    ("y[k] = (x[k] > 0) & ~(x[k] >= 1) | (x[k] == x[0])", (x > 0) & ~(x >= 1) | (x == x[0])),
    ("y[i] = mean(where(isnan(gaps[i,k]), 0, gaps[i,k]), k)", np.nan_to_num(GAPS).mean(1)),
    ("y[i] = sum(isfinite(gaps[i,k]), k)", np.isfinite(GAPS).sum(1)),
    ("y[k] = n[k] // 4 * 10 + n[k] % 4", GIVEN["n"] // 4 * 10 + GIVEN["n"] % 4),
    ("y[k] = x[k] // 0.3 + x[k] % -0.3", x // 0.3 + x % -0.3),
    (
        "y[k] = round(n[k] / 2) + floor(x[k]) * ceil(x[k])",
        np.round(GIVEN["n"] / 2) + np.floor(x) * np.ceil(x),
    ),
    ("y[k] = erf(x[k]) * sign(x[k])", np.array([abs(math.erf(each)) for each in x])),
    ("y[k] = sigmoid(1e4 * x[k])", 1.0 * (x > 0)),
    ("y[k] = int8(10 * x[k])", (10 * x).astype("int8")),
    ("y[k] = float32(x[k]) * pi", x.astype("float32") * np.pi),
    ("y[i] = prod(A[i,k], k)", A.prod(1)),
    ("y[k] = any(A[i,k] > 1, i) | all(A[i,k] < 0, i)", (A > 1).any(0) | (A < 0).all(0)),
    ("y[i] = argmax(gaps[i,k], k)", GAPS.argmax(1)),
    ("y = argmin(abs(n[k] // 4), k)", np.argmin(abs(GIVEN["n"] // 4))),
    ("y[i,k] = softmax(A[i,k], k)", np.exp(A) / np.exp(A).sum(1, keepdims=True)),
    ("y[k] = softmax(0 * x[k] - 1e300, k)", np.full(12, 1 / 12)),
    ("y[i,k] = cumsum(A[i,k], i)", A.cumsum(0)),
    ("y[k] = cumsum(n[k] * n[k], k)", np.cumsum(GIVEN["n"] ** 2)),
    ("y[k] = x[k] * index(k) / size(k)", x * np.arange(12) / 12),
    ("y[k] = A[0,k] - A[-1,k]", A[0] - A[-1]),
    ("y[k] = x[k+2] - x[k]", x[2:] - x[:-2]),
    ("y[k] = x[11-k]", x[::-1]),
    ("y[i] = x[2*i+k] * w[k]", np.correlate(x, w)[::2]),
    ("y[i,h,d] = A[i,(h,d)] * w[d]", A.reshape(5, 4, 3) * w),
    ("y[(k,i),] = A[i,k]", A.T.ravel()),
    ("y[t,i] = A[i,ids[t]]", A[:, IDS].T),
    ("y[t] = x[ids[ids[t] // 2]]", x[IDS[IDS // 2]]),
    ("y[k] = x[(k + 1) % size(k)] - x[k]", np.roll(x, -1) - x),
    ("x[k] += x[k-1]", changed(x, slice(1, None), x[1:] + x[:-1])),
    ("A[1,k] = x[k]", changed(A, 1, x)),
    ("x[2*k+1] = w[k]", changed(x, [1, 3, 5], w)),
    ("x[i+k] += w[i] * w[k]", x + np.pad(np.convolve(w, w), (0, 7))),
    ("b[0,k] = x[k]; b[i,0] += A[i,1]", changed(x[None], (0, 0), x[0] + A[:, 1].sum())),
    ("for m in range(2):\n    x[k] += x[k + 2 ** m]", doubled(doubled(x, 1), 2)),
    ("best = argmax(x[k], k); y = x[best[()]]", x.max()),
    ("y[k] = uint64(1e19 + 0 * x[k])", np.full(12, 10**19, "uint64")),
    ("x[ids[t]] -= index(t)", x - np.bincount(IDS, np.arange(6), 12)),
    ("c[k] = zeros_like(int64(n[k])); c[ids[t]] += 1", np.bincount(IDS, minlength=12)),
    ("for m in range(3):\n    x[k] = x[k] * w[m] + m", (x * w[0] * w[1] + 1) * w[2] + 2),
]


@pytest.mark.parametrize(("text", "wanted"), MEANINGS)
def test_meaning(text, wanted):
    got = value_of(text)
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(got, wanted, rtol=1e-6 if got.dtype == "float32" else 1e-13, atol=1e-15)
    if "pi" not in text:  # the checker is given its constants by the job
        assert_program({program(text).outputs[0]: got}, text, GIVEN)


@pytest.mark.parametrize("test", ["==", "!=", "<", "<=", ">", ">="])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("u[i]", "s[i]"),
        ("s[i] + 0", "u[i] + 0"),
        ("u[i]", "-1"),
        ("u[i]", "2**64"),
        ("u[i]", "2**64 - 1"),
        ("u[i]", "18446744073709551616"),
        ("u[i]", "-(-18446744073709551616) - 1"),
        ("u[i]", "2**65 - 2**64 - 1"),
        ("u[i]", "-2**62"),
        ("s[i]", "2**63"),
        ("-2**63 - 1", "s[i]"),
        ("u[i]", "s[i] % 7"),
    ],
)
def test_integers_of_both_signs_compare_exactly(left, test, right):
    u = np.array([2**53 + 1, 2**63 - 1, 2**63, 2**64 - 5, 0, 2**60, 2**64 - 1], "uint64")
    s = np.array([2**53, 2**63 - 2, 2**63 - 1, -5, 0, 2**60, -(2**63)], "int64")
    condition = f"({left}) {test} ({right})"
    wanted = [eval(condition, {"u": u.tolist(), "s": s.tolist(), "i": i}) for i in range(len(u))]
    given = {name: x for name, x in (("u", u), ("s", s)) if f"{name}[" in condition}
    got = program(f"y[i] = {condition}")(**given)["y"]
    np.testing.assert_array_equal(got, np.array(wanted), strict=True)
    assert_program({"y": got}, f"y[i] = {condition}", given)


def test_an_input_hides_a_constant():
    np.testing.assert_array_equal(value_of("y[k] = x[k] * pi", pi=2), 2 * x)
    assert value_of("y = minimum(inf, 3) + isnan(nan)") == 4


def test_an_index_with_a_scalars_name_is_summed_with_a_warning():
    with pytest.warns(UserWarning, match=r"column 31: best is an index here.*best\[\(\)\]"):
        assert value_of("best = argmax(x[k], k); y = x[best]") == pytest.approx(x.sum())


def test_a_program_may_have_no_input():
    table = program("c[t,d] = cos(index(t) / 100 ** (index(d) / size(d)))", sizes={"t": 4, "d": 2})()["c"]
    np.testing.assert_allclose(table, np.cos(np.arange(4)[:, None] / [1, 10]))


def test_empty_axes():
    none = np.zeros(0, "int32")
    assert value_of("y[t,i] = A[i,ids[t]]", ids=none).shape == (0, 5)
    np.testing.assert_array_equal(value_of("x[ids[t]] += 1", ids=none), x)
    assert value_of("y[t] = cumsum(ids[t], t)", ids=none).shape == (0,)
    assert value_of("y = prod(ids[t], t) + all(ids[t] > 0, t) + any(ids[t] > 0, t)", ids=none) == 2
    with pytest.raises(OutOfRange, match="x has no positions"):
        value_of("y[t] = x[ids[t]]", x=x[:0])


@pytest.mark.parametrize("limit", [None, 4000])
@pytest.mark.parametrize("text", ["y[t] = x[ids[t]]", "y = w[k] * x[ids[t]]", "x[ids[t]] += 1"])
@pytest.mark.parametrize(("dtype", "position"), [("int8", -1), ("uint32", 2**32 - 1), ("int64", 12)])
def test_a_position_out_of_range_fails_with_its_value(text, dtype, position, limit):
    with pytest.raises(
        OutOfRange, match=rf"axis 0 of x has the positions 0 to 11, but ids\[t\] reaches {position}$"
    ):
        value_of(text, limit=limit, ids=np.array([0] * 500 + [position], dtype))


@pytest.mark.parametrize("value", [128.0, -129.0, np.nan, np.inf])
def test_a_cast_that_cannot_hold_a_value_fails(value):
    assert value_of("y[k] = int8(x[k])", x=np.array([127.9, -128.9])).tolist() == [127, -128]
    with pytest.raises(OverflowError, match="line 1, column 8: a value does not fit int8"):
        value_of("y[k] = int8(x[k])", x=np.array([0, value]))


def test_a_narrow_histogram_does_not_wrap():
    with pytest.raises(OverflowError, match="int8"):
        value_of("n[ids[t]] += 1", ids=np.zeros(300, "int32"))


def test_a_half_type_is_scattered_in_float32():
    total = value_of("x[ids[t]] += 1", x=np.zeros(2, numpy_dtype("bfloat16")), ids=np.zeros(4096, "int32"))
    assert total.dtype.name == "bfloat16" and total.tolist() == [4096, 0]


def test_dtype_leaves_positions_alone():
    gather = program("y[t] = x[ids[t]]", dtype="float16", device="cpu")
    assert gather(x=np.arange(5000.0) % 7, ids=[4099])["y"].tolist() == [4099 % 7]


def checked(made, **options):
    """Return a random program's outputs, or None if the checker too finds a subscript out of range."""
    call = program(made.text, outputs=made.outputs, sizes=made.sizes, device="cpu", **options)
    try:
        results = call(made.inputs)
    except OutOfRange:
        return None
    assert_program(results, made.text, made.inputs, options.get("repeat", 1), 1e-9, made.sizes)
    return results


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    rng = random.Random(seed)
    results = []
    for _ in range(6):
        made = RandomIndexedProgram(rng, rng.choice(["float64", "float64", "complex128"]))
        results.append(checked(made, repeat=rng.choice([1, 2]), memory_limit=rng.choice([None, 8000])))
    assert sum(x is not None for x in results) >= 3


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("y[i,j] = u[i+a,j+2*b] * v[a,b]", {"u": (90, 70), "v": (3, 4)}),
        ("u[i,j] += u[i-1,j] - u[i,j+1]", {"u": (90, 70)}),
        ("y[t,c] = u[ids[t],c]", {"u": (900, 7)}),
        ("u[ids[t],c] += v[t,c]", {"u": (900, 7), "v": (2000, 7)}),
        ("y[i] = cumsum(u[i], i)", {"u": (9001,)}),
    ],
)
def test_arrays_that_are_larger_than_the_limit(text, shapes):
    inputs = dict(zip(shapes, samples(shapes.values(), "float64")), ids=np.arange(2000) ** 2 % 900)
    assert inputs["u"].nbytes > 2 * 24000
    assert_program(program(text, memory_limit=24000, device="cpu")(inputs), text, inputs)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_derivatives_of_random_programs(seed):
    rng = random.Random(seed)
    while not checked(made := RandomIndexedProgram(rng, sizes=(1, 2, 3), statements=2)):
        pass
    call = program(made.text, outputs=made.outputs, sizes=made.sizes)
    names = [name for name in call.inputs if made.inputs[name].dtype.kind == "f"]
    tensors = [torch.tensor(made.inputs[name], requires_grad=True) for name in names]

    def function(*given):
        return torch.cat([x.flatten() for x in call(made.inputs | dict(zip(names, given))).values()])

    assert torch.autograd.gradcheck(function, tensors, fast_mode=True, check_forward_ad=True), made.text
    assert torch.autograd.gradgradcheck(function, tensors, fast_mode=True), made.text
    batched = torch.vmap(function)(*(torch.stack([x.detach(), 2 * x.detach()]) for x in tensors))
    torch.testing.assert_close(batched[1], function(*(2 * x for x in tensors)))


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("y = sum(where(u[k] > 0, sqrt(u[k]), 0), k)", [0, 0, 0.25, 0]),
        ("r[k] = log(u[k]); y = sum(where(u[k] > 0, r[k], 0), k)", [0, 0, 0.25, 0]),
        ("y = sum(where(isnan(u[k]), 0, sigmoid(1e4 * u[k])), k)", [0, 2500, 0, 0]),
    ],
)
def test_the_branch_that_is_not_taken_leaves_no_nan_in_a_gradient(text, wanted):
    u = torch.tensor([-1, 0, 4, np.nan], requires_grad=True)
    assert torch.autograd.grad(value_of(text, u=u), u)[0].tolist() == wanted


def test_a_products_gradient_is_right_where_a_factor_is_0():
    u = torch.tensor([2.0, 0, 3] + [1] * 20, requires_grad=True)
    assert torch.autograd.grad(value_of("y = prod(u[k], k)", u=u), u)[0].tolist() == [0, 6] + [0] * 21


def test_positions_that_do_not_change_are_sorted_once():
    job = compiled("u[ids[e]] += u[ids[e]] * v[e]", repeat=5, u=(50,), v=(400,), ids=(400,))
    assert [sum(isinstance(x, Sort) for x in planned_ops(phase)) for phase in job.phases] == [1, 0, 0]
    job = compiled("u[ids[e]] += v[e]; u[ids[e]] += u[ids[e]]", u=(50,), v=(400,), ids=(400,))
    assert sum(isinstance(x, Sort) for x in planned_ops(job.phases[0])) == 1


@pytest.mark.parametrize(
    ("text", "limit", "is_stored"),
    [
        ("y[t] = sum(exp(u[ids[t],c]), c)", None, False),
        ("y[t] = sum(exp(u[ids[t],c]), c)", 1 << 16, True),  # the table is read in parts
        ("y[t,o] = u[ids[t],c] * v[c,o]", None, True),  # each element is used many times
    ],
)
def test_a_gather_is_stored_only_where_that_is_cheaper(text, limit, is_stored):
    (phase,) = compiled(text, u=(1000, 64), v=(64, 64), ids=(400,)).phases
    assert any(isinstance(x, Gather) for x in planned_ops(phase, limit)) == is_stored


def test_a_convolution_is_one_product_of_views():
    (phase,) = compiled("y[n,o,i,j] = u[n,c,i+a,j+b] * v[o,c,a,b]", u=(2, 16, 34, 34), v=(8, 16, 3, 3)).phases
    plan = make_plan(phase.graph, Options())
    ((step,),) = [x.stage.contractions() for x in plan.stages]
    assert step.matrix_sizes[3] == 16 * 3 * 3
    assert plan.peak_bytes == 4 * (2 * 16 * 34 * 34 + 8 * 16 * 9 + 2 * 8 * 32 * 32)


@pytest.mark.parametrize("subscripts", ["i+a,j+b", "i+2*a,j-b+2", "2*i+a,j+b", "8-i+a,j+b+1"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_convolutions_gradient_is_a_convolution(subscripts, dtype):
    convolve = program(f"y[n,o,i,j] = u[n,c,{subscripts}] * v[o,c,a,b]")
    u, v = (torch.tensor(x, requires_grad=True) for x in samples([(2, 4, 11, 12), (3, 4, 3, 3)], dtype))
    assert torch.autograd.gradcheck(lambda u, v: convolve(u=u, v=v)["y"], (u, v), fast_mode=True)
    (phase,) = compiled(
        f"u[n,c,{subscripts}] += g[n,o,i,j] * v[o,c,a,b]",
        u=(2, 4, 99, 99),
        g=(2, 3, 9 if "8-" in subscripts else 45, 90),
        v=(3, 4, 3, 3),
    ).phases
    largest = max(x.result.bytes for x in planned_ops(phase))
    assert largest < 1.5 * 4 * (2 * 4 * 99 * 99) or "2*i" in subscripts


def small_gpt2(layers, width=8):
    shapes = {
        "wte.weight": (20, width),
        "wpe.weight": (10, width),
        "ln_f.weight": (width,),
        "ln_f.bias": (width,),
    }
    linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for n in range(layers):
        shapes |= {f"h.{n}.ln_{i}.{kind}": (width,) for i in (1, 2) for kind in ("weight", "bias")}
        for name, (inner, outer) in linear.items():
            shapes[f"h.{n}.{name}.weight"] = inner * width, outer * width
            shapes[f"h.{n}.{name}.bias"] = (outer * width,)
    text = (ROOT / "examples/gpt2.ein").read_text().replace("range(6)", f"range({layers})")
    return text, {f"transformer.{name}": shape for name, shape in shapes.items()}


def test_equal_layers_have_equal_steps():
    def distinct_steps(layers):
        text, shapes = small_gpt2(layers)
        inputs = {name: Operand(x, "float32") for name, x in shapes.items()} | {"ids": Operand((7,), "int64")}
        source = program_of(parse(text), ["token"], sizes={"head": 2, "part": 3})
        given = inputs | {name: Number(x) for name, x in source.constants.items()}
        (phase,) = CompiledProgram(source, given, Options()).phases
        return {step for x in make_plan(phase.graph, Options()).stages for step in x.stage.contractions()}

    assert distinct_steps(6) == distinct_steps(3)


def test_a_state_dict_gives_dotted_names():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
    layers = program("for n in range(3):\n    h[b,o] = net[n].weight[o,i] * h[b,i] + net[n].bias[o]")
    h = torch.randn(5, 4)
    assert "net.2.bias" in layers.inputs
    torch.testing.assert_close(layers(model.state_dict(prefix="net."), h=h)["h"], model(h))


POOLED = "e[t,c] = table[ids[t],c]; y[i,c] = max(e[(i,a),c], a) + index(i)"


def pooled(table, ids):
    return table[ids].unflatten(0, (-1, 2)).amax(1) + torch.arange(len(ids) // 2)[:, None]


def test_sizes_are_pickled():
    call = pickle.loads(pickle.dumps(program(POOLED, sizes={"a": 2})))
    table, ids = torch.tensor(A.T), torch.tensor(IDS)
    torch.testing.assert_close(call(table=table, ids=ids)["y"], pooled(table, ids))
    with pytest.raises(EinsumError, match="no statement has that index"):
        program(POOLED, sizes={"z": 2})


@pytest.mark.slow
def test_a_compiled_or_exported_program_indexes_at_each_size():
    torch.compiler.reset()
    call = program(POOLED, sizes={"a": 2})

    class Model(torch.nn.Module):
        def forward(self, table, ids):
            return call(table=table, ids=ids)["y"]

    traced = torch.compile(Model(), fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (6, 4):
        table, ids = torch.tensor(sample((12, 5), "float64"), requires_grad=True), torch.tensor(IDS[:count])
        results = traced(table, ids), pooled(table, ids)
        torch.testing.assert_close(*((y, torch.autograd.grad(y.square().sum(), table)) for y in results))
    with pytest.raises(OutOfRange):
        traced(table, ids + 1)
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (table, ids)), file)
    file.seek(0)
    loaded = torch.export.load(file).module()
    torch.testing.assert_close(loaded(table, ids.flip(0)), pooled(table, ids.flip(0)))
    with pytest.raises(OutOfRange):
        loaded(table, ids + 1)
