"""Every row of the table of GPUs can be named, is found for a real device, and gets kernels that fit it."""

from math import inf

import pytest

from triton_einsum.cli.spellings import parse_gpu
from triton_einsum.planner.einsum_plan import plan_einsum
from triton_einsum.planner.options import DEFAULT_KERNELS, Options
from triton_einsum.runtime.report.description import describe
from triton_einsum.triton_kernels import gpu as table
from triton_einsum.triton_kernels.gpu import DESCRIBED, HOPPER, Gpu
from triton_einsum.triton_kernels.gpu_models import MODELS, Peaks
from triton_einsum.triton_kernels.lowering import (
    candidates,
    default_choice,
    estimate,
    launches_for,
    reasons_for,
)

from ..support import network, steps_of

each_model = pytest.mark.parametrize("model", MODELS, ids=lambda x: x.name)


@each_model
def test_its_names_lead_to_it(model):
    assert DESCRIBED[parse_gpu(model.name)].model is model
    assert Gpu(f"NVIDIA {model.name}-SXM 80GB", model.capability, 1, 1).model is model
    assert DESCRIBED[parse_gpu(f"sm_{model.capability}")].capability == model.capability


@each_model
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32"])
def test_every_choice_for_a_product_suits_its_features(model, dtype):
    gpu = DESCRIBED[parse_gpu(model.name)]
    (step,) = steps_of("ij,jk->ik", [(2048, 2048)] * 2, dtype)
    assert 0 < gpu.target.contraction_seconds(step) < 0.1
    for choice in candidates(step, gpu, DEFAULT_KERNELS, step.scratch_limit):
        assert gpu.fast_tf32 or choice.method != "split3" or choice.kernel == "planes"
        assert model.tma or choice.kernel != "tma"
        assert all(x.shared_bytes <= model.shared_bytes for x in launches_for(step, choice, gpu).launches)


@pytest.mark.parametrize(
    ("capability", "like", "fast_tf32"),
    [(87, 86, False), (90, 90, True), (103, 100, True), (110, 100, False), (121, 120, False)],
)
def test_an_unlisted_model_is_like_the_nearest_older_one(capability, like, fast_tf32):
    gpu = Gpu("NVIDIA Unheard Of", capability, 1, 1)
    assert (gpu.model.capability, gpu.fast_tf32) == (like, fast_tf32)
    assert gpu.float64_tensor_cores == (capability == 90)


@pytest.mark.parametrize(
    ("reported", "published"),
    [
        (("NVIDIA GeForce RTX 4070", 89, 46, 2_475_000, 10_501_000, 192), (0.504, 29.1, 58.3)),
        (("NVIDIA RTX 6000 Ada Generation", 89, 142, 2_505_000, 10_001_000, 384), (0.96, 91.1, 364)),
        (("NVIDIA H100 PCIe", 90, 114, 1_755_000, 1_593_000, 5120), (2.0, 51, 756)),
        (("NVIDIA A100-SXM4-40GB", 80, 108, 1_410_000, 1_215_000, 5120), (1.555, 19.5, 312)),
    ],
    ids=lambda x: str(x[0]),
)
def test_an_unlisted_models_rates_follow_from_its_driver(reported, published):
    name, capability, multiprocessors, *clocks = reported
    peaks = Gpu(name, capability, multiprocessors, 1, (3, 6), *clocks).peaks
    assert (peaks.memory, peaks.float32, peaks.half) == pytest.approx(published, rel=0.03)


def test_a_listed_model_has_the_rates_that_a_plan_assumes():
    real = Gpu("NVIDIA GeForce RTX 4090", 89, 128, 99 << 10, (3, 6), 2_580_000, 10_501_000, 384)
    assert real.target == DESCRIBED["sm_89"].target


def test_a_new_row_brings_its_own_rates(monkeypatch):
    row = HOPPER.model._replace(name="X1", peaks=Peaks(*(x / 2 for x in HOPPER.peaks)))
    monkeypatch.setattr(table, "MODELS", (*MODELS, row))
    (step,) = steps_of("ij,jk->ik", [(16384, 16384)] * 2)

    def times(gpu):
        specialized = reasons_for(step, gpu, DEFAULT_KERNELS, step.scratch_limit, 1).specialized
        return [gpu.target.contraction_seconds(step), *(x.seconds for x in specialized)]

    assert times(HOPPER._replace(name="NVIDIA X1")) == pytest.approx([2 * x for x in times(HOPPER)], rel=0.01)


def choice_for(gpu, dtype, side=8192, runs=inf, scratch=None, triton=(3, 7)):
    (step,) = steps_of("ij,jk->ik", [(side, side)] * 2, dtype)
    gpu = DESCRIBED[parse_gpu(gpu)]._replace(triton=triton)
    choice = default_choice(step, gpu, DEFAULT_KERNELS, scratch or step.scratch_limit, runs)
    assert sum(launches_for(step, choice, gpu).scratch) <= (scratch or step.scratch_limit)
    return choice


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_float64_takes_int8_where_that_is_faster(dtype):
    for name in ("rtx3090", "rtx4090", "l40s", "rtx5090", "b200"):
        assert choice_for(name, dtype).method == "moduli"
    assert choice_for("rtx4090", dtype, side=2048, runs=1)[:1] == ("int8",)
    assert choice_for("rtx4090", dtype, side=2048, runs=1).generic
    assert choice_for("rtx4090", dtype, scratch=200 << 20).method == "moduli"
    assert choice_for("rtx4090", dtype, side=64).kernel == choice_for("h200", dtype).kernel == "matmul"
    # Its estimate is a little better there, but corrections would make it the slower.
    assert choice_for("h200", dtype, side=16384, triton=(3, 8)).kernel == "matmul"


def test_with_no_float64_dot_the_native_product_is_blocked():
    assert choice_for("b200", "float64", scratch=1).kernel == "blocked"


def test_float32_takes_planes_where_the_rates_say_so():
    for runs in (1, inf):
        kernels = [choice_for(name, "float32", 16384, runs).kernel for name in ("l40s", "a10", "rtx4090")]
        assert kernels == ["planes", "planes", "matmul"]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int32"])
def test_integers_take_tensor_cores(dtype):
    assert choice_for("h200", dtype, runs=1).kernel == choice_for("a100", dtype, 2048).kernel == "int8"


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_wide_integers_that_run_once_take_them_too(dtype):
    assert choice_for("rtx4090", dtype, 2048, runs=1).kernel == "int8"


def test_a_plan_shows_the_time_of_the_kernel_that_runs():
    gpu = DESCRIBED[parse_gpu("rtx4090")]
    (step,) = steps_of("ij,jk->ik", [(8192, 8192)] * 2, "float64")
    ample, tight, none = (
        estimate(step, default_choice(step, gpu, DEFAULT_KERNELS, scratch, 1), gpu)[0]
        for scratch in (step.scratch_limit, 200 << 20, 0)
    )
    assert 1.2 * ample < tight < 0.5 * none and none > 0.85  # the least, by the data sheet


@pytest.mark.parametrize("limit", [1540, 1620, 1900, 2000])
def test_a_product_that_barely_fits_is_sliced_to_leave_scratch(limit):
    options, gpu = Options(memory_limit=limit << 20), DESCRIBED[parse_gpu("rtx4090")]
    plan = plan_einsum(network("ij,jk->ik", [(8192, 8192)] * 2, "float64"), options)
    (step,) = describe(plan, gpu, options)["steps"]
    assert step["kernel"] == "int8" and step["runs"] * step["estimated_seconds"] < 0.15
