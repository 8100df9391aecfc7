"""Fused steps and regions on the CPU, against float64 and against the separate steps."""

import random

import numpy as np
import pytest

from triton_einsum.planner.errors import OutOfRange
from triton_einsum.runtime.devices.cpu import device as cpu

from ...fusions import (
    CASES,
    PAIRS,
    PERMUTED,
    PERMUTED_SIZES,
    UNSTORED,
    assert_as_accurate,
    inputs_of,
    run_fused,
    run_in_orbits,
    run_unfused,
    with_hard_values,
)
from ...programs import RandomIndexedProgram, RandomProgram, assert_program


@pytest.fixture
def device(monkeypatch):
    """Its blocks are so small that each job takes many."""
    monkeypatch.setattr(cpu, "_CACHE_BYTES", 20_000)
    return cpu.CpuDevice()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", CASES)
def test_each_kind(device, name, dtype):
    text = CASES[name].text
    inputs = inputs_of(text, dtype)
    assert_as_accurate(
        run_fused(device, text, inputs)["o"], run_unfused(device, text, inputs)["o"], text, inputs
    )


@pytest.mark.parametrize("name", ["softmax", "nearest", "by hand", "causal", "row softmax", "sinkhorn"])
def test_nan_inf_and_rows_that_are_wholly_masked(device, name):
    text, inputs = CASES[name].text, with_hard_values(name, "float32")
    got = run_fused(device, text, inputs, stores_nothing=True)["o"]
    assert_as_accurate(got, run_unfused(device, text, inputs)["o"], text, inputs)


@pytest.mark.parametrize("text", UNSTORED)
def test_diagonals_and_maxima_of_all_pairs(device, text):
    text = PAIRS + text
    inputs = inputs_of(text, "float64", q=60, k=60)
    assert_program(run_fused(device, text, inputs, stores_nothing=True), text, inputs, 1, 1e-12)


@pytest.mark.parametrize(("dtype", "block_bytes"), [("float64", 8), ("complex128", 500), ("int64", 250)])
@pytest.mark.parametrize("text", PERMUTED)
def test_permuted_blocks_are_taken_together(device, monkeypatch, text, dtype, block_bytes):
    monkeypatch.setattr(device, "block_bytes", block_bytes)
    inputs = inputs_of(text, dtype, **PERMUTED_SIZES)
    assert_program(run_in_orbits(device, text, inputs), text, inputs, 1, 1e-12)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("odd", [0, np.nan, np.inf])
def test_orbits_are_as_accurate_as_the_separate_steps(device, monkeypatch, dtype, odd):
    monkeypatch.setattr(device, "block_bytes", 250)
    text = PERMUTED[4]
    inputs = inputs_of(text, dtype, **PERMUTED_SIZES)
    inputs["Y"][3, 2] = odd
    got = run_in_orbits(device, text, inputs, memory_limit=1 << 20)["o"]
    assert_as_accurate(got, run_unfused(device, text, inputs)["o"], text, inputs)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_that_store_nothing(device, monkeypatch, seed):
    monkeypatch.setattr(cpu, "_CACHE_BYTES", 200)
    monkeypatch.setattr(device, "block_bytes", 64)
    rng, kind = random.Random(seed), (RandomIndexedProgram, RandomProgram)[seed % 2]
    for _ in range(3):  # few are refused
        made = kind(rng, ["float64", "complex128"][seed % 3 == 0], sizes=(2, 3, 5, 9))
        sizes = getattr(made, "sizes", None)
        options = {"sizes": sizes, "memory_limit": rng.choice([None, 20_000])}
        try:
            results = run_fused(device, made.text, made.inputs, True, outputs=made.outputs[-1:], **options)
        except OutOfRange:
            continue
        return assert_program(results, made.text, made.inputs, 1, 1e-9, sizes)
    pytest.fail("each program was refused")
