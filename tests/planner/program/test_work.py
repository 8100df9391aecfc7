"""What a program computes and stores, and what it does not."""

from math import prod

import pytest

from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of


def bound(text, repeat=1, outputs=(), **shapes):
    inputs = {name: Operand(shape, "float32") for name, shape in shapes.items()}
    return CompiledProgram(program_of(parse(text), outputs, repeat), inputs, Options())


def einsums(text, **more):
    return bound(text, **more).final_phase(0).graph.nodes


def products(operations):
    return [x for x in operations if x.op.has_path]


@pytest.mark.parametrize(("occupied", "virtual"), [(5, 19), (12, 12), (1, 23)])
@pytest.mark.parametrize(
    "product",
    [
        "B[L,p,q] * Co[p,i] * Cv[q,a] * B[L,r,s] * Co[r,j] * Cv[s,b]",
        "Cv[s,b] * B[L,p,q] * Co[r,j] * Co[p,i] * B[L,r,s] * Cv[q,a]",
    ],
)
def test_one_half_transform(product, occupied, virtual):
    half, whole = einsums(f"g[i,a,j,b] = {product}", B=(60, 24, 24), Co=(24, occupied), Cv=(24, virtual))
    assert sorted(half.reads) == ["B", "Co", "Cv"] and whole.reads == (half.name, half.name)


def test_equal_work_in_other_statements_and_other_names():
    text = "y[i,l] = A[i,j] * B[j,k] * C[k,l]; z[n,m] = 2 * B[p,n] * A[m,p] + 1"
    shapes = {"A": (4, 300), "B": (300, 5), "C": (5, 200)}
    found = products(einsums(text, outputs=["y", "z"], **shapes))
    assert [x.reads for x in found] == [("A", "B"), (found[0].name, "C")]


def test_work_that_only_looks_equal():
    assert (
        len(products(einsums("y[i,k] = A[i,j] * A[j,k] + A[i,j] * A[k,j] + A[k,j] * A[j,i]", A=(6, 6)))) == 2
    )


def test_equal_brackets_are_stored_once():
    centred, product = einsums("c[i,j] = (X[n,i] - m[i]) * (X[n,j] - m[j]) / 9", X=(50, 20), m=(20,))
    assert not centred.op.has_path and product.reads.count(centred.name) == 2


def test_antisym_contracts_once():
    text = "r[i,j,a,b] = antisym(antisym(t[i,k,a,c] * W[k,j,c,b], i, j), a, b)"
    product, total = einsums(text, t=(3, 3, 4, 4), W=(3, 3, 4, 4))
    assert total.reads == (product.name,) * 4


@pytest.mark.parametrize(
    "text",
    [
        "t[i,j,a,b] = r[i,j,a,b] / (o[i] + o[j] - v[a] - v[b])",
        "e = r[i,j,a,b] * r[i,j,b,a] / (o[i] + o[j] - v[a] - v[b])",
        "D[i,j] = min(D[i,k] + D[k,j], k)",
        "d[p,q] = sum((D[p,k] - D[q,k]) ** 2, k)",
        "y[i] = logsumexp(D[i,k] * D[k,i] + 1, k)",
    ],
)
def test_an_expression_with_its_reduction_is_one_step(text):
    graph = bound(text, r=(3, 3, 5, 5), o=(3,), v=(5,), D=(9, 9)).final_phase(0).graph
    ((stage, *_),) = make_plan(graph, Options()).stages
    assert len(stage.order) == 1


def test_a_denominator_is_not_stored_for_a_product():
    text = "y[a,c] = r[i,j,a,b] * r[i,j,c,b] / (o[i] + o[j] - v[a] - v[b])"
    divided, product = einsums(text, r=(3, 3, 5, 5), o=(3,), v=(5,))
    assert "r" in divided.reads and product.op.has_path


def test_terms_add_up_in_place(monkeypatch):
    count, shape = 8, (1024, 1024)
    text = "y[i,j] = " + " + ".join(f"A{n}[i,k] * B[k,j]" for n in range(count)) + "; s = y[i,j] * y[j,i]"
    compiled = bound(text, B=(8, 1024), **{f"A{n}": (1024, 8) for n in range(count)})
    assert make_plan(compiled.final_phase(0).graph, Options()).peak_bytes < 3.1 * 4 * prod(shape)
    monkeypatch.setattr("triton_einsum.planner.fusion.LEAST_FUSED_BYTES", float("inf"))
    plan = make_plan(compiled.final_phase(0).graph, Options())
    sums = [x for x in plan.parts if not x.node.op.has_path]
    assert len(sums) == count - 1 and all(x.overwrites for x in sums)
    assert plan.peak_bytes < 2.1 * 4 * prod(shape)


def test_what_is_read_transposed_is_not_overwritten():
    graph = (
        bound("y[i,j] = antisym(A[i,k] * B[k,j], i, j); s = y[i,j] * A[i,j]", A=(9, 9), B=(9, 9))
        .final_phase(0)
        .graph
    )
    assert not any(x.overwrites for x in make_plan(graph, Options()).parts)


def test_only_what_the_outputs_need():
    compiled = bound("a = x[i]; b = missing[i]; c = a * a; d = c + b", outputs=["c"], x=(3,))
    assert list(compiled.program.inputs) == ["x"] and len(compiled.final_phase(0).graph.nodes) == 2


def test_what_does_not_change_is_computed_once():
    text = "x[i] = (A[k,i] * A[k,j] * x[j] + exp(K[i,j]) * x[j]) / (o[i] - 2); s = x[i] * o[i]"
    compiled = bound(text, repeat=50, A=(900, 30), K=(30, 30), x=(30,), o=(30,))
    assert sorted(x.reads for x in compiled.setup.graph.nodes) == [("A", "A"), ("K",)]
    each = compiled.body(0)
    assert not {"A", "K"} & dict(each.graph.inputs).keys()
    assert compiled.bodies == [each] and not any("s" in x for x in each.origins.values())


def test_a_long_product_keeps_its_order():
    text = "y[i0,i40] = " + " * ".join(f"M{n}[i{n},i{n + 1}]" for n in range(40))
    (einsum,) = einsums(text, **{f"M{n}": (3, 3) for n in range(40)})
    assert len(einsum.reads) == 40 and len(einsum.path) == 39


@pytest.mark.parametrize(
    "text",
    ["y[i,l] = sum(exp(A[i,k] + A[k,j]) * A[j,l], k, j)", "y[i,j] = exp(A[i,k] - A[k,j]) * A[k,l] * A[l,j]"],
)
def test_a_three_index_function_among_other_factors_is_not_stored(text):
    assert [x.op.shape for x in einsums(text, A=(50, 50))] == [(50, 50)] * 2
