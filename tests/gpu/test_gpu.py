"""What only a GPU can show. These skip where there is none."""

import random
from functools import partial

import numpy as np
import pytest
import torch

import triton_einsum
from triton_einsum import einsum
from triton_einsum.runtime.devices import open_device
from triton_einsum.runtime.peers import Reference
from triton_einsum.runtime.samples import Sample
from triton_einsum.runtime.trial import Trial, zero
from triton_einsum.triton_kernels.lowering import candidates

from ..kernels.test_accuracy import HARD, METHODS, K
from ..kernels.test_choices import PAIRS, random_product
from ..python.test_function import VIEWS, on_tensors
from ..python.test_gradients import check_random_einsum
from ..support import (
    CASES,
    LARGE,
    Shell,
    assert_case,
    assert_cases_in_batch,
    assert_einsum,
    name_of,
    network,
    run_on,
    samples,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


@pytest.fixture
def device():
    return open_device("cuda", "driver").device


def test_cases_from_files(tmp_path):
    assert_cases_in_batch(Shell(tmp_path, timeout=900), CASES, "--device", "cuda")


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_case_as_tensors(case):
    assert_case(case, partial(on_tensors, place="cuda"))


@pytest.mark.parametrize("seed", range(36))
def test_both_launchers_give_the_same_right_bits(device, seed):
    equation, shapes = random_product(random.Random(seed), 200)
    arrays = samples(shapes, PAIRS[seed % len(PAIRS)])
    got = run_on(device, equation, arrays)
    assert_einsum(got, equation, arrays)
    assert got.tobytes() == run_on(open_device("cuda", "torch").device, equation, arrays).tobytes()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk->bik", [(2, 1024, 520), (2, 520, 768)]),
        ("ij,jk->ki", [(1023, 517), (517, 769)]),
        ("akbc,jk->cjba", [(48, 36, 20, 48), (24, 36)]),
        ("ikc,jkc->ijc", [(160, 136, 24)] * 2),
        ("lki,kjl->ji", [(96, 90, 70), (90, 60, 96)]),
        ("aib,ji->ajb", [(500, 2, 512), (2, 2)]),
    ],
)
def test_every_candidate(device, equation, shapes, dtype):
    trial = Trial(device, equation, shapes, dtype)
    step, reference = trial.contraction, Reference(trial.network, [x.array for x in trial.samples])
    routines = {
        x: device.prepare_choice(step, x) for x in candidates(step, device.gpu, "full", step.scratch_limit)
    }
    for choice, routine in routines.items():
        zero(device, step, trial.buffers[-1])
        trial.call(routine)()
        bound = {"float16": 5e-4, "float64": 1e-14}.get(dtype, 5e-7 if device.gpu.fast_tf32 else 3e-6)
        assert reference.error(trial.result()) < bound, choice


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", HARD)
def test_hard_float32_inputs(device, method, kind, monkeypatch):
    arrays = [x.astype("float32") for x in HARD[kind](*samples([(64, K)] * 2, "float64"))]
    monkeypatch.setattr(device, "routine", lambda step, *_: device.prepare_choice(step, METHODS[method]))
    assert_einsum(run_on(device, "ik,jk->ij", arrays), "ik,jk->ij", arrays)


@pytest.mark.parametrize("case", LARGE, ids=name_of)
def test_large_case(case):
    bound = network(case["equation"], case["shapes"], case["dtypes"])
    arrays = [
        np.full(x.shape, case["fill"][i], x.dtype) if "fill" in case else Sample(x, i).array
        for i, x in enumerate(bound.operands)
    ]
    error = Reference(bound, arrays).error(np.asarray(einsum(case["equation"], *arrays, device="cuda")))
    assert error < (1e-6 if bound.dtype == "float32" else 1e-13)


@pytest.mark.parametrize("view", VIEWS)
def test_views(view):
    a, b = (VIEWS[view](torch.from_numpy(x).cuda()) for x in samples([(48, 48)] * 2, "complex64"))
    assert_einsum(
        einsum("ij,kj->ki", a, b).numpy(force=True), "ij,kj->ki", [x.numpy(force=True) for x in (a, b)]
    )


@pytest.mark.parametrize("seed", range(18))
def test_gradients(seed):
    check_random_einsum(seed, place="cuda")


def test_a_plan_in_a_cuda_graph():
    tensors = [torch.randn(256, 256, device="cuda") for _ in range(3)]
    plan, graph = triton_einsum.plan("ab,bc,cd", *tensors), torch.cuda.CUDAGraph()
    plan(*tensors)
    with torch.cuda.graph(graph):
        result = plan(*tensors)
    tensors[0].normal_()
    graph.replay()
    assert torch.equal(result, plan(*tensors))


def test_the_current_stream_is_used():
    x, stream = torch.zeros(512, 512, device="cuda"), torch.cuda.Stream()
    einsum("ij->", x).item()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        assert einsum("ij->", x.fill_(1)).item() == 512 * 512


def test_cupy_arrays():
    cupy, arrays = pytest.importorskip("cupy"), samples([(30, 40), (40, 50)])
    assert_einsum(einsum("ij,jk", *map(cupy.asarray, arrays)).get(), "ij,jk", arrays)


def test_doctor_and_profile(tmp_path):
    shell = Shell(tmp_path)
    assert shell.json("doctor", "--device", "cuda")["ok"]
    report = shell.json("profile", "ij,jk->ik", "2048x2048", "2048x2048", "--against", "torch", "--tune")
    assert report["error"] <= max(5e-7, 2 * report["against"][0]["error"]) and report["steps"][0]["launches"]


@pytest.mark.parametrize("equation", ["ik,kj->ij", "ik,kj->ji", "ki,jk->ij"])
@pytest.mark.parametrize("dtypes", [("complex64", "float32"), ("float32", "complex64"), ("complex64",) * 2])
def test_large_conjugated_products(device, equation, dtypes):
    arrays = samples([(1024, 1024)] * 2, dtypes)
    got = run_on(device, equation, arrays, [i for i, x in enumerate(arrays) if x.dtype.kind == "c"])
    wanted = np.einsum(equation, *(x.conj().astype(complex) for x in arrays), optimize=True)
    assert np.linalg.norm(got - wanted) < 2e-6 * np.linalg.norm(wanted)
