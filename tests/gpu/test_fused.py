"""Fused steps as compiled kernels, against float64 and against the separate steps on the CPU."""

import random
from unittest import mock

import numpy as np
import pytest

from triton_einsum.runtime.devices.cpu.device import CpuDevice

from ..fusions import (
    CASES,
    NORMALISE,
    PERMUTED,
    PERMUTED_SIZES,
    assert_as_accurate,
    inputs_of,
    masked,
    run_fused,
    run_in_orbits,
    run_in_size_class,
    run_unfused,
    with_hard_values,
)
from ..programs import RandomProgram, assert_program
from ..support import some
from .machine import REAL_GPU, simulator_only

DTYPES = ["float32", "bfloat16", "float64", "float16"]


def assert_fused(gpu, text, inputs, **options):
    """Returns the kinds of the launches."""
    (got,) = gpu.call(run_fused, text, inputs, **{"specialize": "always"} | options).values()
    assert_as_accurate(got, run_unfused(CpuDevice(), text, inputs)["o"], text, inputs)
    return [x.name.partition("_")[0] for x in gpu.launched]


@pytest.mark.parametrize(("name", "dtype"), some([(x, y) for y in DTYPES for x in CASES], 11))
def test_each_kind(gpu, name, dtype):
    kernel, text, _ = CASES[name]
    launched = assert_fused(gpu, text, inputs_of(text, dtype, **({"d": 12} if name == "k-means" else {})))
    assert launched.count(kernel) == 1 and "matmul" not in launched, launched


@pytest.mark.parametrize("name", some([x for x in CASES if x != "chain"], 14, start=6))
def test_each_kind_by_the_plan_of_its_size_class(gpu, name):
    """The chain is one einsum, which has no class."""
    text = CASES[name].text
    inputs = inputs_of(text, "float32", **({"d": 12} if name == "k-means" else {}))
    got = gpu.call(run_in_size_class, text, inputs, specialize="always")
    assert_as_accurate(got, run_unfused(CpuDevice(), text, inputs)["o"], text, inputs)
    assert "matmul" not in [x.name.partition("_")[0] for x in gpu.launched]


HARD = ["softmax", "nearest", "bias", "by hand", "best", "logsumexp", "causal", "row softmax", "sinkhorn"]
HARD += ["masked weights", "empty rows"]


@pytest.mark.parametrize(("name", "dtype"), some([(x, y) for y in DTYPES[:3] for x in HARD], 10))
def test_nan_inf_and_rows_that_are_wholly_masked(gpu, name, dtype):
    assert CASES[name].kernel in assert_fused(gpu, CASES[name].text, with_hard_values(name, dtype))


@pytest.mark.parametrize("name", some(["causal", "linear", "added mask"], 3))
def test_a_nan_in_a_tile_that_the_mask_rules_out_still_counts(gpu, name):
    """A weight of 0 times NaN is NaN in the separate steps."""
    inputs = inputs_of(CASES[name].text, "bfloat16")
    inputs["V"][1, -1, 2] = np.nan
    assert_fused(gpu, CASES[name].text, inputs)


@pytest.mark.parametrize(
    ("weight", "dtype", "columns"),
    some(
        [("10 ** (s[h,q,k] - m[h,q])", "float32", 251), ("exp((m[h,q] - s[h,q,k]) / -3)", "float64", 3000)], 2
    ),
)
def test_large_scores_are_scaled_after_their_shift(gpu, weight, dtype, columns):
    scores = "s[h,q,k] = Q[h,q,d] * K[h,k,d] + B[h,q,k]; m[h,q] = max(s[h,q,k], k)"
    text = f"{scores}; w[h,q,k] = {weight}{NORMALISE}"
    inputs = inputs_of(text, dtype, h=1, k=columns)
    inputs |= {x: inputs[x].round() for x in "QK"} | {"B": inputs["B"].round() + 1e4}  # so that s is exact
    inputs["B"][0, 5] = np.finfo("float32").min
    assert assert_fused(gpu, text, inputs).count("accumulate") == 1


def test_rows_whose_every_tile_is_skipped_are_nan(gpu):
    text = masked("index(k) < index(q) - 140")
    assert_fused(gpu, text, inputs_of(text, "bfloat16"))


@pytest.mark.parametrize(
    ("name", "dtype"),
    some([(x, y) for y in DTYPES[:3] for x in ("attention", "nearest", "causal", "gaussian")], 5),
)
def test_few_rows_split_their_columns_among_blocks(gpu, name, dtype):
    text = CASES[name].text
    assert "combine" in assert_fused(gpu, text, inputs_of(text, dtype, q=19, k=2100))


def test_of_equal_scores_the_first_wins(gpu):
    text = CASES["nearest"].text
    inputs = {name: np.round(x) for name, x in inputs_of(text, "float32", q=19, k=2100, d=12).items()}
    (got,) = gpu.call(run_fused, text, inputs, specialize="always").values()
    np.testing.assert_array_equal(got, (inputs["X"] @ inputs["Y"].T + inputs["b"]).argmax(1))


@pytest.mark.parametrize(("name", "dtype"), some([(x, y) for y in DTYPES for x in ("softmax", "gated")], 5))
def test_operands_in_column_order(gpu, name, dtype):
    text = CASES[name].text
    inputs = {name: np.asfortranarray(x) for name, x in inputs_of(text, dtype, h=1, q=300).items()}
    assert CASES[name].kernel in assert_fused(gpu, text, inputs)


@pytest.mark.parametrize(("rows", "length"), some([(9, 768), (2, 40_001), (700, 5), (3, 5000)], 2))
def test_rows_of_any_length(gpu, rows, length):
    text = CASES["layer norm"].text
    assert assert_fused(gpu, text, inputs_of(text, "float32", q=rows, k=length)) == ["rows"]


def test_the_base_set_runs_the_parts_of_a_chain(gpu):
    text = CASES["chain"].text
    assert "accumulate" not in assert_fused(gpu, text, inputs_of(text, "float32"), specialize="never")


def with_no_fused_kernel(device, text, inputs):
    with mock.patch("triton_einsum.triton_kernels.fused.family.choices", return_value=[]):
        return run_fused(device, text, inputs, specialize="always", memory_limit=1 << 20)


@pytest.mark.parametrize("name", some(["loss", "attention", "forces"], 3))
def test_without_a_kernel_the_parts_run_in_blocks(gpu, name):
    """Its sizes are its own, since a process keeps the choices that it has made."""
    text = CASES[name].text
    inputs = inputs_of(text, "float64", q=501)
    (got,) = gpu.call(with_no_fused_kernel, text, inputs).values()
    assert_as_accurate(got, run_unfused(CpuDevice(), text, inputs)["o"], text, inputs)
    assert "accumulate" not in gpu.kernels() and len(gpu.launched) > 4


@pytest.mark.parametrize("name", some(["causal", "gaussian", "gated"], 3))
def test_slices_of_a_fused_step(gpu, name):
    text = CASES[name].text
    launched = assert_fused(gpu, text, inputs_of(text, "float32", q=256, k=256), memory_limit=200_000)
    assert CASES[name].kernel in launched


def test_fast_precision_is_tf32(gpu):
    text = CASES["attention"].text
    inputs = inputs_of(text, "float32")
    (got,) = gpu.call(run_fused, text, inputs, specialize="always", precision="fast").values()
    wanted = run_unfused(CpuDevice(), text, inputs)["o"]
    assert 1e-5 < np.linalg.norm(got - wanted) / np.linalg.norm(wanted) < 2e-3


@simulator_only
@pytest.mark.parametrize(
    ("model", "name", "dtype"),
    some([(x, y, z) for z in DTYPES[:3] for y in ("causal", "gated") for x in ("sm_80", "sm_86")], 7),
)
def test_older_gpus(simulator, model, name, dtype):
    kernel, text, _ = CASES[name]
    assert kernel in assert_fused(simulator(gpu=model), text, inputs_of(text, dtype, d=128))


@pytest.mark.parametrize("text", some(PERMUTED, 8, start=3))
def test_permuted_blocks_are_taken_together(gpu, text):
    inputs = inputs_of(text, "float64", **PERMUTED_SIZES)
    assert_program(gpu.call(run_in_orbits, text, inputs, block_bytes=220), text, inputs, 1, 1e-12)


@pytest.mark.parametrize("seed", range(40) if REAL_GPU else some(range(12), 12))
def test_random_programs_that_store_nothing(gpu, seed):
    made = RandomProgram(random.Random(seed), ["float64", "complex128"][seed % 4 == 3], (3, 9, 20), 2)
    results = gpu.call(run_fused, made.text, made.inputs, stores_nothing=True, outputs=made.outputs)
    assert_program(results, made.text, made.inputs, 1, 1e-9)
