"""A program's saved plan: it is followed with no search, and only by the job that it was made for."""

import json

import pytest

from triton_einsum.planner import einsum_plan
from triton_einsum.planner.errors import EinsumError
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.options import Options
from triton_einsum.planner.program import products
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.formulas import Number
from triton_einsum.planner.program.parsing import parse, parse_condition
from triton_einsum.planner.program.planning import plan_phases
from triton_einsum.planner.program.saved import program_to_json
from triton_einsum.planner.program.source import program_of
from triton_einsum.runtime.executor import plan_for
from triton_einsum.runtime.plan_files import load_plan, load_program

INPUTS = {"A": Operand((64, 64), "float32"), "x": Operand((64,), "float32"), "c": Number(2)}
LAYER = "y[i] = A[i,j] * A[j,k] * x[k] + c * x[i]"
SHARED = "B[i,k] = A[i,j] * A[j,k]; C[i,l] = A[i,j] * A[j,k] * A[k,l]; y[i] = tanh(B[i,j] + C[i,j]) * x[j]"
RING = "y = " + " * ".join(f"A[i{n},i{(n + 1) % 14}]" for n in range(14))
POWER = "y[i] = A[k,i] * A[k,j] * x[j]; n = sqrt(sum(y[i] ** 2, i)); x[i] = y[i] / n"
JOBS = {
    "layer": (LAYER, 1, None),
    "shared": (SHARED, 1, None),
    "ring": (RING, 1, None),
    "repeat": (POWER, 5, None),
    "until": (POWER, 5, "n < 1"),
}


def bound(text, repeat=1, until=None, outputs=(), **inputs):
    program = program_of(parse(text), outputs, repeat, until and parse_condition(until, "until"))
    return program, {name: (INPUTS | inputs)[name] for name in program.inputs}


def planned(compiled, options, **keywords):
    found = plan_phases(compiled, options, None, plan_for, **keywords)
    return program_to_json(compiled, found), [found.of(x) for x in compiled.phases]


def saved(*job, limit=None):
    options = Options(memory_limit=limit)
    return planned(CompiledProgram(*bound(*job), options), options)


def followed(data, job, **keywords):
    options = Options(saved_plan=json.dumps(data))
    return planned(load_program(*job, options, **keywords), options)


@pytest.mark.parametrize("limit", [None, 20_000, 70_000])
@pytest.mark.parametrize("name", JOBS)
def test_the_same_plans_come_back_with_no_search(name, limit, monkeypatch):
    data, plans = saved(*JOBS[name], limit=limit)
    monkeypatch.delattr(products._ProductBuilder, "cheapest_splits")
    for function in ("find_tree", "_fit"):
        monkeypatch.delattr(einsum_plan, function)
    again, loaded = followed(data, bound(*JOBS[name]))
    assert json.dumps(again) == json.dumps(data)
    for was, now in zip(plans, loaded, strict=True):
        assert (now.graph, now.kept, now.peak_bytes) == (was.graph, was.kept, was.peak_bytes)
        assert [x[1:] for x in now.stages] == [x[1:] for x in was.stages]


def test_the_saved_order_of_a_product_holds():
    data, _ = saved(LAYER)
    squared = data | {"products": [data["products"][0] | {"pairs": [[0, 1], [3, 2]]}]}
    assert data["products"] != squared["products"]
    assert followed(squared, bound(LAYER))[0]["products"][0]["pairs"] == ((0, 1), (3, 2))


def test_nothing_stays_on_the_device_for_a_checkpoint_or_a_cluster():
    data, (plan,) = saved(SHARED)
    assert plan.kept and not load_plan(json.dumps(data["graphs"][0]), plan.graph, in_files=True).kept


def test_more_iterations_may_follow_the_same_plan():
    data, _ = saved(POWER, 5)
    assert followed(data, bound(POWER, 500))[0]["graphs"] == data["graphs"]
    with pytest.raises(EinsumError, match="was made for --repeat 5; make a new plan"):
        followed(data, bound(POWER, 1))


def test_graphs_that_another_release_made_are_planned_again():
    data, _ = saved(SHARED, limit=20_000)
    other = json.loads(json.dumps(data))
    other["graphs"][0]["einsums"].pop()
    assert followed(other, bound(SHARED))[0] == data


@pytest.mark.parametrize(
    ("job", "keywords", "said"),
    [
        (bound(LAYER.replace("+", "-")), {}, r"another program, with 'y\[i\] = A"),
        (bound(LAYER.replace("y", "z")), {}, "a program that outputs y, not z"),
        (bound(LAYER, x=Operand((64,), "float64")), {}, "64 float32 where x is 64 float64"),
        (bound(LAYER, A=Operand((3, 3), "float32")), {}, "64x64 float32 where A is 3x3 float32"),
        (bound(LAYER, c=Number(2.5)), {}, "2 where c is 2.5"),
        (bound(LAYER), {"dtype": "float64"}, "a job without --dtype"),
        (bound(LAYER), {"out_dtype": "float16"}, "a job without --out-dtype"),
    ],
)
def test_another_job_is_refused(job, keywords, said):
    with pytest.raises(EinsumError, match=f"^the loaded plan was made for {said}[^\n]*$"):
        followed(saved(LAYER)[0], job, **keywords)


def test_a_programs_plan_and_an_equations_are_not_exchanged():
    data, (plan,) = saved("y[i] = A[i,j] * x[j]")
    with pytest.raises(EinsumError, match="was made for a program, not an equation"):
        load_plan(json.dumps(data), plan.graph)
    with pytest.raises(EinsumError, match="was made for the equation 'ij,j->i', not a program"):
        followed(data["graphs"][0], bound("y[i] = A[i,j] * x[j]"))


@pytest.mark.parametrize(
    "change",
    [
        {"products": [{"equation": "", "pairs": [[0, 0], [3, 2]]}]},
        {"products": [{"equation": "", "pairs": [[0, 3], [1, 2]]}]},
        {"products": [{"equation": "", "pairs": [[0, 1.0], [3, 2]]}]},
        {"graphs": [7]},
        {"inputs": {}},
        {"memory_limit": -1},
        {"on_device": None},
    ],
)
def test_damage_is_refused(change):
    with pytest.raises(EinsumError, match="is damaged"):
        followed(saved(LAYER)[0] | change, bound(LAYER))


def test_the_order_of_a_plans_fields_does_not_matter():
    job = next(iter(JOBS.values()))
    data, _ = saved(*job)
    resorted = data | {"graphs": [dict(sorted(x.items())) for x in data["graphs"]]}
    assert followed(resorted, bound(*job))[0] == data


@pytest.mark.parametrize("field", ["format", "version"])
def test_a_graph_that_lacks_a_field_is_damaged(field):
    job = next(iter(JOBS.values()))
    data, _ = saved(*job)
    del data["graphs"][0][field]
    with pytest.raises(EinsumError, match=r"^the loaded plan is damaged"):
        followed(data, bound(*job))


def test_a_plans_text_that_is_cut_short_is_refused():
    with pytest.raises(EinsumError, match="the loaded plan is not valid JSON"):
        load_program(*bound(*next(iter(JOBS.values()))), Options(saved_plan='{"format"'))
