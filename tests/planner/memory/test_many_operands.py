"""Slices of networks that are too large for the exact search."""

import random

import numpy as np
import opt_einsum
import pytest

from triton_einsum.planner import saved
from triton_einsum.planner.einsum_plan import TooLarge, cheapest_tree, plan_einsum
from triton_einsum.planner.ir.build import einsum_graph
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.search.path import to_path
from triton_einsum.runtime.devices.cpu.device import CpuDevice
from triton_einsum.runtime.report.description import total_flops

from ...support import network, run_on, samples
from ..networks import binary, grid, named, random_terms, spelled


@pytest.mark.slow
def test_an_order_that_is_searched_with_its_slices_beats_the_cheapest_in_slices():
    bound, options = named("circuit_42q_depth16", "complex64"), Options("flops", "low", memory_limit=32 << 20)
    together = plan_einsum(bound, options)
    apart = plan_einsum(bound, options._replace(path=to_path(cheapest_tree(bound, options).pairs)))
    assert together.peak_bytes <= options.memory_limit
    assert 2 * total_flops(together) < total_flops(apart)


@pytest.mark.parametrize(("side", "effort"), [(4, "low"), (14, "none")])
def test_a_refusal_names_a_limit_that_is_met(side, effort):
    def plan(limit):
        return plan_einsum(binary(grid(side)), Options(effort=effort, memory_limit=limit))

    with pytest.raises(TooLarge) as refusal:
        plan(1)
    least = refusal.value.least
    assert plan(least).peak_bytes <= least
    with pytest.raises(TooLarge) as again:
        plan(least // 20)
    assert again.value.least == least


def test_another_order_meets_a_limit_that_the_cheapest_misses():
    terms = "ajv,dqu,cis,kmt,hnt,hnr,oqu,lmp,bj,fgr,def,bei,acg,psv,klo"
    extents = [24, 12, 32, 32, 24, 8, 16, 8, 12, 32, 32, 12, 12, 8, 16, 24, 32, 24, 16, 12, 16, 24]
    extent = dict(zip(sorted(set(terms) - {","}), extents))
    bound, limit = network(f"{terms}->", [[extent[x] for x in term] for term in terms.split(",")]), 1 << 18
    cheapest = plan_einsum(bound, Options(effort="low")).path
    with pytest.raises(TooLarge):
        plan_einsum(bound, Options(memory_limit=limit, path=tuple(cheapest)))
    assert plan_einsum(bound, Options(effort="low", memory_limit=limit)).peak_bytes <= limit


@pytest.mark.parametrize("seed", range(8))
def test_random_networks_are_right_in_slices(seed):
    rng = random.Random(seed)
    terms, output = random_terms(rng, rng.choice([12, 20]))
    extents = [rng.choice([2, 3, 5]) for _ in range(40)]
    equation, shapes = spelled(terms, output), [[extents[x] for x in term] for term in terms]
    arrays, bound = samples(shapes, "float64"), network(equation, shapes, "float64")
    limit = plan_einsum(bound, Options()).peak_bytes * 2 // 3
    try:
        plan = plan_einsum(bound, Options(memory_limit=limit))
    except TooLarge as refusal:
        plan = plan_einsum(bound, Options(memory_limit=(limit := refusal.least)))
    assert plan.peak_bytes <= limit
    got = run_on(CpuDevice(), equation, arrays, memory_limit=limit)
    bound = 1e-13 * opt_einsum.contract(equation, *map(abs, arrays))
    assert np.all(abs(got - opt_einsum.contract(equation, *arrays)) <= bound)


def test_a_saved_plan_keeps_the_order_of_its_loops():
    graph = einsum_graph(binary(grid(12)))
    plan = make_plan(graph, Options(effort="none", memory_limit=16 << 10))
    opened = saved.from_json(saved.to_json(plan), graph, "plan.json")
    assert len(plan.stages[0].stage.slices) > 2
    assert opened.stages[0].stage.slices == plan.stages[0].stage.slices


def all_pairs(count):
    """Every order makes a tensor with nearly all the labels."""
    return [(a, b) for a in range(count) for b in range(a)]


@pytest.mark.slow
def test_a_job_of_years_is_planned_and_says_so_when_it_is_run(shell):
    terms = all_pairs(30)
    np.savez(shell.folder / "net.npz", *[np.ones((4, 4), "float32")] * len(terms))
    job = spelled(terms), "net.npz", "--effort", "none", "--memory-limit", "4MiB"
    plan = shell.json("plan", *job)
    assert plan["slices"] > 1 << 24 and plan["peak_bytes"] <= 4 << 20
    said = shell.refusal(*job, "-o", "out.npy")
    assert "years on a CPU" in said and "--checkpoint" in said

    with shell.start(*job, "--device", "cpu", "--checkpoint", "progress", "-o", "out.npy") as process:
        said = process.stderr.readline().decode()
        process.kill()
    assert "this is a long job" in said and "years on a CPU" in said
