"""Which steps get kernels of their own, and that the others need only the generic ones."""

import random
from functools import cache
from math import inf

import pytest

from triton_einsum import plan
from triton_einsum.cli.jobs.kernels import launches_of
from triton_einsum.planner.dtypes import DTYPES
from triton_einsum.planner.einsum_plan import TooLarge
from triton_einsum.planner.errors import EinsumError
from triton_einsum.planner.ir.build import einsum_graph
from triton_einsum.planner.options import DEFAULT_KERNELS, MANY_RUNS, KernelOptions, Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.runtime.compile import tuning
from triton_einsum.triton_kernels.base.members import generic_kernels
from triton_einsum.triton_kernels.gpu import DESCRIBED, HOPPER
from triton_einsum.triton_kernels.lowering import candidates, default_choice, launches_for

from ..support import network, random_einsum, steps_of, suite

NEVER = Options(specialize="never")


@cache
def members(dtype, gpu=HOPPER):
    return set(generic_kernels(dtype, gpu, DEFAULT_KERNELS))


def choice_for(equation, shapes, runs, dtype="float32", scratch=None):
    (step,) = steps_of(equation, shapes, dtype)
    return default_choice(
        step, HOPPER, DEFAULT_KERNELS, step.scratch_limit if scratch is None else scratch, runs
    )


@pytest.mark.parametrize("seed", range(60))
def test_any_einsum_launches_only_the_base_set(seed):
    rng = random.Random(seed)
    equation, shapes = random_einsum(rng, operands=(1, 4), sizes=(1, 2, 7, 48, 301), rank=3)
    bound = network(equation, shapes, rng.choices(rng.sample(list(DTYPES), 2), k=len(shapes)))
    graph, gpu = einsum_graph(bound), rng.choice(list(DESCRIBED.values()))
    planned = make_plan(graph, NEVER)
    if seed % 3 == 0:
        try:
            planned = make_plan(graph, NEVER._replace(memory_limit=planned.peak_bytes // 100 + 1))
        except TooLarge as refusal:
            planned = make_plan(graph, NEVER._replace(memory_limit=refusal.least))
    assert {x.variant() for x in launches_of(planned, gpu, NEVER)} <= members(bound.dtype, gpu)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "float64"])
def test_large_products_keep_to_the_base_set_and_to_their_scratch(dtype):
    for case in suite("tccg") + suite("square"):
        (step,) = steps_of(case["equation"], case["shapes"], dtype)
        for room in (step.scratch_limit, step.traffic // 2, 0):
            choice = default_choice(step, HOPPER, DEFAULT_KERNELS, room, runs=0)
            launches, scratch = launches_for(step, choice, HOPPER)
            assert {x.variant() for x in launches} <= members(dtype) and sum(scratch) <= room
            assert room < step.scratch_limit or choice.kernel != "multiply_sum", case["name"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float16", "full"), ("float32", "fast"), ("complex64", "full")]
)
def test_large_products_are_specialised_for_many_runs(dtype, precision):
    for case in suite("tccg") + suite("square"):
        (step,) = steps_of(case["equation"], case["shapes"], dtype)
        assert not default_choice(
            step, HOPPER, KernelOptions(precision), step.scratch_limit, MANY_RUNS
        ).generic, case["name"]


def test_the_set_is_small():
    """Each dtype but bool also has one kernel for tiny steps, and the integers share five for int8."""
    assert len(members("float32")) <= 9 + 1 and len(set().union(*map(members, DTYPES))) <= 27 + 14 + 5


def test_a_large_float32_product_gets_planes_at_once():
    choice = choice_for("ij,jk->ik", [(16383, 16381), (16381, 16385)], runs=1)
    assert choice.generic and choice.kernel == "planes"


def test_a_step_is_specialised_once_its_runs_pay():
    shapes = [(999, 777), (777, 555)]
    runs = (0, 1, 1000, MANY_RUNS, inf)
    assert [choice_for("ij,jk->ik", shapes, x).generic for x in runs] == [True, True, True, False, False]


def test_one_run_pays_where_the_base_set_is_far_slower():
    shapes = [(20_000, 20_000)] * 2
    assert choice_for("ij,jk->ik", shapes, runs=1).generic
    assert not choice_for("ij,jk->ik", shapes, runs=1, scratch=0).generic
    assert not choice_for("ij,jk->ik", shapes, runs=1, dtype="int32", scratch=0).generic


def test_a_step_with_too_many_modes_is_specialised_all_the_same():
    letters = "abcdefghijklmnopqrstuvwxyzABC"
    bases = [choice_for(f"{x}->{x[::-1]}", [[2] * len(x)], runs=0).generic for x in (letters[:-1], letters)]
    assert bases == [True, False]


def test_a_tuned_step_keeps_its_winner_unless_none_may_be_specialised(tmp_path, monkeypatch):
    monkeypatch.setenv("EINSUM_CACHE_DIR", str(tmp_path))
    (step,) = steps_of("ij,jk->ik", [(300, 300)] * 2)
    autotuned, winner = (
        tuning.AutotuneCache(HOPPER),
        candidates(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit)[1],
    )
    autotuned.put(step, DEFAULT_KERNELS, winner)
    assert autotuned.choose(step, DEFAULT_KERNELS, step.scratch_limit, runs=1) == winner
    assert autotuned.choose(step, DEFAULT_KERNELS, step.scratch_limit, runs=0).generic


def test_a_python_plan_assumes_many_runs_unless_a_step_is_tiny():
    large, tiny = [(500, 500)] * 2, [(4, 4)] * 2
    base, specialised = (
        "1 step on generic kernels, 0 specialised",
        "0 steps on generic kernels, 1 specialised",
    )
    assert specialised in repr(plan("ij,jk->ik", *large))
    assert base in repr(plan("ij,jk->ik", *large, specialize="never"))
    assert base in repr(plan("ij,jk->ik", *tiny))
    assert specialised in repr(plan("ij,jk->ik", *tiny, specialize="always"))
    with pytest.raises(EinsumError, match="specialize is 'auto', 'always' or 'never', not 'True'"):
        plan("ij,jk->ik", *tiny, specialize=True)


def test_the_command_counts_a_programs_passes(shell):
    def kinds(*arguments):
        program = "x[i,j] = x[i,k] * w[k,j]\ny[i,j] = exp(x[i,j])"
        steps = shell.json("plan", program, "x=999x999", "w=999x999", *arguments)["steps"]
        return next(x["specialized"] for x in steps if x["kernel"] == "matmul"), steps[-1]["specialized"]

    assert kinds("--repeat", 3) == (False, True)  # the last step has a rule
    assert kinds("--repeat", 500_000) == (True, True)
    assert kinds("--repeat", 500_000, "--specialize", "never") == (False, True)
