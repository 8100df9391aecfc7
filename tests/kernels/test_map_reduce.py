"""Steps that have a rule: their choices, the interpreter, and the machine code. tests/gpu runs that code."""

import random
import re
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.planner.steps.contraction import Contraction, Strided, dense_strides
from triton_einsum.runtime.devices.interpret import InterpretDevice
from triton_einsum.triton_kernels.builder import LaunchBuilder
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.jit.worker import build
from triton_einsum.triton_kernels.launch import Type
from triton_einsum.triton_kernels.lowering import candidates, choose, launches_for

from ..support import sample
from .map_reduce_steps import Job, assert_job, expr_of, run_step
from .random_exprs import random_choice, random_job
from .sass import Listing

SQUARE = dict.fromkeys("ijk", 4096)


def step_of(equation, text, sizes, dtype="float32"):
    def dense(term):
        strides = dense_strides(sizes, term[::-1])
        return Strided(dtype, tuple(strides.get(label, 0) for label in sizes))

    *operands, output = map(dense, re.split(",|->", equation))
    return Contraction(
        tuple(sizes.values()), tuple(operands), output, dtype, expr=expr_of(text, dtype)
    ).merged()


def launches_of(step):
    return launches_for(step, choose(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit), HOPPER).launches


@pytest.mark.parametrize(
    ("equation", "text", "kernel"),
    [
        ("ik,kj->ij", "min(abs(a) + abs(b))", "blocked"),
        ("ik,k,jk->ij", "sum(b * (a - c) ** 2)", "blocked"),
        ("ik,kj,ij,ij->ik", "sum(equal(a + b, c) * d)", "blocked"),
        ("ik,ijk->ij", "max(a + b)", "elementwise"),
        ("ik,k->i", "max(a + b)", "elementwise"),
        ("i,j->ij", "a + b", "elementwise"),
    ],
)
def test_operands_are_reused_where_they_have_sides(equation, text, kernel):
    step = step_of(equation, text, {x: 512 for x in "ijk" if x in equation})
    found = candidates(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit)
    assert found[0].kernel == kernel and 2 < len(found) < 10


@pytest.mark.parametrize("scratch", [0, 100_000, 20_000_000])
@pytest.mark.parametrize("equation", ["ik,jk->ij", "ik,k->i"])
def test_scratch_is_kept_to(equation, scratch):
    step = step_of(equation, "max(a + b)", {x: n for x, n in zip("ijk", (33, 70, 100_000)) if x in equation})
    for choice in candidates(step, HOPPER, DEFAULT_KERNELS, scratch):
        assert sum(launches_for(step, choice, HOPPER).scratch) <= scratch


def test_other_numbers_and_sizes_share_a_kernel():
    steps = step_of("i->i", "2.5 * a ** 1.7", {"i": 4000}), step_of("i->i", "-0.0 * a ** 7", {"i": 80})
    first, second = (launches_of(step)[0] for step in steps)
    assert first != second and first.variant() == second.variant()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100, 110))
def test_interpreted_with_64_bit_indices_or_without(seed):
    rng = random.Random(seed)
    job = random_job(rng, product=seed % 2, largest=17)
    with mock.patch.object(
        LaunchBuilder, "index_type", lambda *_, **__: Type(rng.choice(["int32", "int64"]))
    ):
        choice = random_choice(rng, job.memory()[0], HOPPER)
        assert_job(run_step(InterpretDevice(), *job.arguments(), choice), job)


@pytest.mark.slow
def test_a_fill_and_a_scalar():
    fill = Job("->i", expr_of("max(-1e308)", "float32"), [], extents=(("i", 5),))
    assert run_step(InterpretDevice(), *fill.arguments()).tolist() == [-np.inf] * 5
    scalar = Job("->", expr_of("a * 0.1", "float64"), [sample((), "float64")])
    assert run_step(InterpretDevice(), *scalar.arguments()) == scalar.arrays[0] * 0.1


def machine_code(step):
    binary = build(launches_of(step)[-1], HOPPER.capability, listings=False)
    assert not binary.spill_bytes
    return Listing(binary.cubin)


@pytest.mark.slow
def test_a_min_plus_product_does_little_but_add_and_compare():
    loop = Counter(machine_code(step_of("ik,kj->ij", "min(a + b)", SQUARE)).main_loop("FMNMX"))
    loads = {name: count for name, count in loop.items() if re.match("LD|ST|BAR", name)}
    assert loads == {"LDG.E.128": loop["FADD"] // 16}
    assert 2 * loop["FADD"] > 0.8 * loop.total()


@pytest.mark.slow
def test_a_transposed_operand_past_32_bits_has_wide_loads_and_nothing_is_fused():
    listing = machine_code(step_of("ij,ji->ij", "a * b + a", dict.fromkeys("ij", 1 << 16)))
    names = {x.operation for x in listing.code if re.match("LDG|STG|FFMA|FMUL", x.operation)}
    assert names == {"LDG.E.128", "STG.E.128", "FMUL"}
