"""Which values are fused or computed in blocks, at real sizes and from shapes alone."""

import json
from itertools import product

import pytest

from triton_einsum.planner.fusion.costs import priced_forms
from triton_einsum.planner.fusion.masks import mask_of
from triton_einsum.planner.ir.build import with_gradients
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.memory.slicing import Slicer
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of
from triton_einsum.planner.saved import from_json, to_json
from triton_einsum.runtime.report.description import total_flops
from triton_einsum.triton_kernels.gpu import DESCRIBED
from triton_einsum.triton_kernels.lowering import choose, launches_for

from ..fusions import CASES, INDICES, PAIRS, UNSTORED, inputs_of, plan_of
from ..support import ROOT, steps_of, suite

SIZES = {"h": 8, "g": 4, "q": 8000, "k": 9001, "d": 64, "e": 64, "p": 3}


def shapes_of(text, sizes=SIZES):
    return {name: tuple(sizes[x] for x in INDICES[name]) for name in inputs_of(text, "int8")}


def steps_in(plan):
    return [step for x in plan.stages for step in x.stage.contractions()]


def kernels_of(step, gpu="sm_90"):
    gpu = DESCRIBED[gpu]
    choice = choose(step, gpu, Options().for_kernels, step.scratch_limit)
    return [x.name.partition("_")[0] for x in launches_for(step, choice, gpu).launches]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_each_kind_is_one_step(name, dtype):
    kernel, text, skips = CASES[name]
    step, *closing = steps_in(plan_of(text, shapes_of(text), dtype))
    assert kernel in kernels_of(step) and all(x.traffic < 16 for x in closing)
    _, formulas, form = priced_forms(step)[0]
    assert skips == bool(kernel == "accumulate" and mask_of(formulas, form.totals, form.score, form.columns))


@pytest.mark.parametrize("case", suite("fused"), ids=lambda x: x["name"])
def test_the_suite_holds_little_but_its_inputs_and_outputs(case):
    if "equation" in case:
        (step,) = steps_of(case["equation"], case["shapes"])
    else:
        plan = plan_of(case["program"], {x: tuple(y) for x, y in case["inputs"].items()}, case["dtype"])
        (step,) = steps_in(plan)
        assert plan.peak_bytes < step.traffic + (32 << 20)
    assert step.parts


def test_a_product_that_is_bound_by_arithmetic_keeps_its_faster_kernel():
    plan = plan_of(CASES["bias"].text, shapes_of(CASES["bias"].text, SIZES | {"d": 8192}))
    assert [kernels_of(x)[-2:] for x in steps_in(plan)] == [["planes", "redo"], ["elementwise"]]


def test_small_values_and_outputs_are_stored():
    text = CASES["attention"].text
    assert not plan_of(text, shapes_of(text, dict.fromkeys(SIZES, 16))).fusions
    assert len(plan_of(text, shapes_of(text), outputs=["o", "s"]).parts) == 2


def test_a_gpu_that_cannot_compile_the_kernel_runs_the_parts_in_blocks():
    text = CASES["attention"].text
    (step,) = steps_in(plan_of(text, shapes_of(text), "float64"))
    assert "accumulate" not in kernels_of(step, "sm_100") and len(kernels_of(step, "sm_100")) > 100


def test_a_sum_over_pairs_stores_no_pairs():
    for width in (3, 100):
        plan = plan_of(CASES["energy"].text, {"x": (200_000, width)}, "float64")
        assert plan.peak_bytes < 400 << 20 and plan.disk_bytes == 0


def triples(o, v):
    shapes = {
        "t1": (o, v),
        "t2": (o, o, v, v),
        "ovvv": (o, v, v, v),
        "ovoo": (o, v, o, o),
        "ovov": (o, v, o, v),
    }
    return (ROOT / "examples/triples.ein").read_text(), shapes | {"eo": (o,), "ev": (v,)}


@pytest.mark.parametrize("limit", [20 << 30, 2 << 30, None])
def test_the_triples_correction_needs_no_disk(limit):
    o, v = 20, 150
    plan = plan_of(*triples(o, v), "float64", memory_limit=limit)
    assert plan.disk_bytes == 0 and plan.peak_bytes < (limit or 10 << 30)
    assert sum(total_flops(x.plan) for x in plan.parts) < 1.4 * 2 * o**3 * v**3 * (o + v)


@pytest.mark.parametrize("chunk", [3, 7, 20])
def test_the_slices_of_orbits_are_those_that_descend(chunk):
    region = plan_of(*triples(20, 150), "float64").parts[0].plan
    first, *_ = labels = region.network.descending
    stage = Slicer(region.network, region.tree).stage({first: chunk})
    starts = [tuple(x.start for x in stage.ranges(i).values()) for i in range(stage.slice_count)]
    wanted = [x for x in product(range(0, 20, chunk), repeat=len(labels)) if x[0] >= x[1] >= x[2]]
    assert starts == (wanted if chunk < 20 else [()])
    assert max(stage.step_runs) == len(wanted)


def test_orbits_that_do_not_fit_leave_the_plain_blocks_their_turn():
    o, v = 5, 60
    plan = plan_of(*triples(o, v), "float64", memory_limit=100 << 20)
    assert sum(total_flops(x.plan) for x in plan.parts) < 4 * 2 * o**3 * v**3 * (o + v)


@pytest.mark.parametrize(
    ("text", "is_stored"),
    [
        ("o = sum(s[q,k] > s[k,q], q, k)", True),
        ("t[q,k] = s[q,k] - s[k,q]; o[q] = sum(sign(t[q,k]), k)", True),
        ("o[q] = sum(s[q,k] > s[q,j], k, j)", False),  # a block of rows holds both
        ("t[q,k] = 2 * s[k,q]; o = sum(2 * s[q,k] == t[q,k], q, k)", True),
        ("t[q,k] = abs(s[q,k]); o = sum(abs(s[q,k]) == t[k,q], q, k)", True),
        ("t[q,k] = abs(s[q,k]); o = sum(abs(s[q,k]) == t[q,k], q, k)", False),
        ("t[q,k] = s[k,q] * X[index(q) % 7,0]; o = sum(s[q,k] * X[index(q) % 7,0] == t[q,k], q, k)", True),
        ("o = sum(log(1 + exp(s[q,k] - s[k,q])), q, k)", False),
        ("o = sum(s[q,k] + s[k,q] > 1, q, k)", False),
        ("o[q] = argmax((s[q,k] + s[k,q]) / 2, k)", False),
    ],
)
def test_a_value_that_is_compared_with_itself_is_computed_once(text, is_stored):
    plan = plan_of(PAIRS + text, {"X": (30_000, 64), "Y": (30_000, 64)}, memory_limit=1 << 30)
    assert (plan.disk_bytes > 0) == is_stored


def test_a_value_that_costs_more_to_compute_again_goes_to_a_file():
    text = "G[i,j] = A[i,k] * A[j,k]; H[i,j] = G[i,k] * G[k,j]"
    plan = plan_of(text, {"A": (40_000, 40_000)}, memory_limit=2 << 30)
    assert plan.disk_bytes == 4 * 40_000**2


@pytest.mark.parametrize("name", ["attention", "causal", "best", "gaussian", "by hand", "mlp"])
def test_a_backward_pass_stores_nothing_of_the_size_of_the_scores(name):
    text = CASES[name].text
    shapes = shapes_of(text, SIZES | {"q": 30_000, "k": 30_000})
    graph = plan_of(text, shapes).graph
    (output,) = graph.outputs
    graph = with_gradients(graph, output, list(shapes), graph.arrays()[output], "float32")
    plan = make_plan(graph, Options())
    assert plan.peak_bytes < 4 * 30_000**2 / 3


@pytest.mark.parametrize("limit", [None, 1 << 30])
def test_a_saved_plan_has_the_same_fusions(limit):
    text = CASES["causal"].text
    for plan in (
        plan_of(*triples(10, 80), "float64", memory_limit=limit),
        plan_of(text, shapes_of(text), memory_limit=limit),
    ):
        loaded = from_json(json.loads(json.dumps(to_json(plan))), plan.graph, "plan.json")
        assert plan.fusions and (loaded.fusions, steps_in(loaded), loaded.kept) == (
            plan.fusions,
            steps_in(plan),
            plan.kept,
        )


def test_a_maximum_is_computed_beside_the_terms_that_it_is_compared_with():
    text = "s[q,k] = X[q,d] * Y[k,d]; m[q] = max(s[q,k], k); o[q] = sum(0 ** (m[q] - s[q,k]) * b[k], k)"
    plan = plan_of(text, shapes_of(text), outputs=["o", "m"])
    (last,) = (x.node for x in plan.parts if x.node.name == plan.graph.outputs[0])
    assert [x.op.reduction for x in last.op.members] == ["sum", "max", "sum"]
    assert set(last.reads) == {"X", "Y", "b"}


SQUARE = {"X": (200_000, 64), "Y": (200_000, 64), "b": (200_000,), "t": (200_000,)}


def plan_of_pairs(text):
    shapes = {name: shape for name, shape in SQUARE.items() if f"{name}[" in PAIRS + text}
    return plan_of(PAIRS + text.replace("t[q]", "int64(t[q])"), shapes)


@pytest.mark.parametrize("text", UNSTORED)
def test_diagonals_and_maxima_of_all_pairs_need_no_matrix(text):
    assert plan_of_pairs(text).peak_bytes < 1 << 30


@pytest.mark.parametrize(
    "text",
    [
        "o[q] = sum(s[q,k] > s[q,q], k)",
        "o[q] = s[q,q] == max(s[q,k], k)",
        "o[q] = sum(s[q,k] >= s[q,t[q]], k)",
        "o[q] = sum(s[q,k] > s[q,0], k)",
        "o = sum(s[q,k] == max(s[q,k], q, k), q, k)",
        "o[q] = sum(sqrt(max(s[q,k], q, k) - s[q,k]), k)",
    ],
)
def test_terms_that_are_compared_with_one_of_them_are_computed_once(text):
    plan = plan_of_pairs(text)
    assert sum(total_flops(x.plan) for x in plan.parts) < 1.5 * 2 * 64 * 200_000**2
    assert not any(x.kind == "diagonal" for x in plan.fusions)


def test_a_kernel_matrix_is_not_hoisted_out_of_a_loop():
    source = program_of(parse("b[i] = exp(-sum((X[i,d] - X[j,d]) ** 2, d)) * b[j]"), [], 5)
    for points, is_hoisted in ((200_000, False), (2000, True)):
        inputs = {"X": Operand((points, 3), "float32"), "b": Operand((points,), "float32")}
        compiled = CompiledProgram(source, inputs, Options())
        assert bool(compiled.setup) == is_hoisted
        assert all(make_plan(x.graph, Options()).peak_bytes < 100 << 20 for x in compiled.phases)
