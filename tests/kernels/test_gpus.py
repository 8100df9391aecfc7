"""Every row of the table of GPUs can be named, is found for a real device, and gets kernels that fit it."""

import pytest

from triton_einsum.cli.spellings import parse_gpu
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.triton_kernels import gpu as table
from triton_einsum.triton_kernels.gpu import DESCRIBED, HOPPER, MODELS, Gpu
from triton_einsum.triton_kernels.lowering import candidates, launches_for, reasons_for

from ..support import steps_of

each_model = pytest.mark.parametrize("model", MODELS, ids=lambda x: x.name)


@each_model
def test_its_names_lead_to_it(model):
    for name in (model.name, *model.aliases):
        assert DESCRIBED[parse_gpu(name)].model is model
        assert Gpu(f"NVIDIA {name.upper()}-SXM 80GB", model.capability, 1, 1).model is model
    assert DESCRIBED[parse_gpu(f"sm_{model.capability}")].capability == model.capability


@each_model
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64", "int32"])
def test_every_choice_for_a_product_suits_its_features(model, dtype):
    gpu = DESCRIBED[parse_gpu(model.name)]
    (step,) = steps_of("ij,jk->ik", [(2048, 2048)] * 2, dtype)
    assert 0 < gpu.target.contraction_seconds(step) < 1
    for choice in candidates(step, gpu, DEFAULT_KERNELS, step.scratch_limit):
        assert model.fast_tf32 or choice.method != "split3"
        assert model.tma or choice.kernel != "tma"
        assert all(x.shared_bytes <= model.shared_bytes for x in launches_for(step, choice, gpu).launches)


@pytest.mark.parametrize(
    ("capability", "like", "fast_tf32"),
    [(87, 86, False), (90, 90, True), (103, 100, True), (110, 100, False), (121, 120, False)],
)
def test_an_unlisted_model_is_like_the_nearest_older_one(capability, like, fast_tf32):
    model = Gpu("NVIDIA Unheard Of", capability, 1, 1).model
    assert (model.capability, model.fast_tf32) == (like, fast_tf32)


def test_a_new_row_brings_its_own_rates(monkeypatch):
    rates = HOPPER.target.slowed(2, launch_seconds=2 * HOPPER.target.launch_seconds)
    row = HOPPER.model._replace(aliases=("x1",), rates=rates, multiprocessor_speeds={"float32": 0.5})
    monkeypatch.setattr(table, "MODELS", (*MODELS, row))
    (step,) = steps_of("ij,jk->ik", [(4096, 4096)] * 2)

    def times(gpu):
        specialized = reasons_for(step, gpu, DEFAULT_KERNELS, step.scratch_limit, 1).specialized
        return [gpu.target.contraction_seconds(step), *(x.seconds for x in specialized)]

    assert times(HOPPER._replace(name="NVIDIA X1")) == pytest.approx([2 * x for x in times(HOPPER)])
