"""A call with new sizes reuses a plan: that of its one step, or that of its size class."""

import random
from unittest import mock

import numpy as np
import pytest
import torch

from triton_einsum import EinsumError, _calls, _programs, einsum, program
from triton_einsum.planner.options import Options
from triton_einsum.planner.size_classes import class_sizes
from triton_einsum.runtime import executor
from triton_einsum.runtime.devices.cpu import device as cpu
from triton_einsum.runtime.devices.registry import open_device

from ..fusions import (
    CASES,
    CONSTANTS,
    INDICES,
    assert_as_accurate,
    fusing_small_jobs,
    inputs_of,
    plan_of,
    run_unfused,
)
from ..programs import RandomProgram, assert_program
from ..support import assert_einsum, random_einsum, sample


@pytest.fixture
def observed(monkeypatch):
    """Returns a function that runs a call afresh, and returns its result, its steps and if it was planned."""
    steps, plans = [], []
    in_place, plain_matmul = _calls.prepare_in_place, cpu.plain_matmul
    monkeypatch.setattr(_calls, "prepare_in_place", lambda *job: plans.append(job) or in_place(*job))
    monkeypatch.setattr(cpu, "plain_matmul", lambda step: steps.append(step) or plain_matmul(step))

    def observe(*call):
        _calls.bind_call.cache_clear()
        open_device("cpu").device.kernel_fn.cache_clear()
        steps.clear(), plans.clear()
        return einsum(*call, device="cpu"), [*steps], bool(plans)

    return observe


def laid_out(rng, shape, dtype):
    """A tensor that may be permuted, sliced, stretched or conjugated."""
    order = rng.sample(range(len(shape)), len(shape))
    stored = [shape[i] + rng.choice([0, 0, 1]) for i in order]
    values = torch.randn(stored, dtype=torch.complex128, generator=torch.manual_seed(rng.getrandbits(30))) * 4
    x = (values if dtype.is_complex else values.real).to(dtype).clone().permute(np.argsort(order).tolist())
    x = x[tuple(slice(-n, None) if rng.random() < 0.9 else slice(1) for n in shape)].expand(shape)
    return x.conj() if rng.random() < 0.3 else x


@pytest.mark.parametrize("seed", range(8))
def test_the_step_is_that_of_a_plan_of_its_own(seed, observed, monkeypatch):
    rng, reused = random.Random(seed), 0
    for _ in range(60):
        equation, shapes = random_einsum(rng, operands=(1, 2), sizes=(1, 2, 3, 4, 9), labels="abcd")
        dtypes = [torch.float32, torch.float32, torch.float64, torch.complex64, torch.int32, torch.float16]
        tensors = [laid_out(rng, shape, rng.choice(dtypes)) for shape in shapes]
        with monkeypatch.context() as patch:
            patch.setattr(_calls, "_resized", lambda *_: None)
            try:
                want, planned_steps, _ = observed(equation, *tensors)
            except EinsumError as error:
                want = error
        if isinstance(want, EinsumError):
            with pytest.raises(EinsumError) as raised:
                observed(equation, *tensors)
            assert str(raised.value) == str(want)
            continue
        got, steps, was_planned = observed(equation, *tensors)
        reused += not was_planned
        assert (got.dtype, got.stride()) == (want.dtype, want.stride()) and torch.equal(got, want), equation
        assert was_planned or steps == planned_steps, (equation, shapes)
    assert reused > 20


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
def test_decoding_makes_no_plans(wrap, observed):
    rng = np.random.default_rng(0)
    query, cache = rng.standard_normal((3, 1, 32), np.float32), rng.standard_normal((3, 90, 32), np.float32)
    for length in (2, 3, 17, 32, 90):
        keys = cache[:, :length]
        scores, _, was_planned = observed("hqd,hkd->hqk", wrap(query), wrap(keys))
        assert not was_planned
        assert_einsum(np.asarray(scores), "hqd,hkd->hqk", [query, keys])


def test_sizes_that_differ_are_refused_by_their_own_values():
    einsum("ij,jk->ik", np.ones((4, 5)), np.ones((5, 3)), device="cpu")
    with pytest.raises(EinsumError, match=r"5.*6"):
        einsum("ij,jk->ik", np.ones((4, 5)), np.ones((6, 3)), device="cpu")


def test_a_class_has_larger_sizes_in_the_same_order():
    rng = random.Random(0)
    for _ in range(500):
        sizes = sorted({int(2 ** rng.uniform(0, 8)) for _ in range(rng.randint(1, 12))} | {0, 1})
        grown = [class_sizes(sizes)[x] for x in sizes]
        assert grown == sorted(set(grown)) and grown[:2] == [0, 1]
        assert all(own <= x <= own * 9 / 8 for own, x in zip(sizes, grown))


@pytest.mark.parametrize("wrap", [torch.from_numpy, np.asarray])
@pytest.mark.parametrize(("name", "compiles"), [("attention", 2), ("causal", 32)])
def test_a_program_is_planned_once_for_each_class(name, compiles, wrap):
    """`index` ties a program's graph to its sizes, so that one is compiled for each, but not planned."""
    text = CASES[name].text
    attend, inputs = program(text, device="cpu"), inputs_of(text, "float64", q=3, k=160)
    executor._class_executable.cache_clear()
    with (
        mock.patch.object(executor, "make_plan", wraps=executor.make_plan) as planning,
        mock.patch.object(_programs, "CompiledProgram", wraps=_programs.CompiledProgram) as compiling,
    ):
        for length in range(129, 161):
            given = inputs | {x: inputs[x][:, :length] for x in "KV"}
            assert_program(attend({x: wrap(y) for x, y in given.items()}), text, given | CONSTANTS)
    assert (compiling.call_count, planning.call_count) == (compiles, 2)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_fusion_runs_smaller_sizes(name):
    text = CASES[name].text
    inputs = inputs_of(text, "float32", q=37, k=51, d=19, e=17)
    with fusing_small_jobs():
        got = np.asarray(program(text, device="cpu")(inputs)["o"])
    assert_as_accurate(got, run_unfused(cpu.CpuDevice(), text, inputs)["o"], text, inputs)


@pytest.mark.parametrize("name", CASES)
def test_a_class_fuses_what_its_members_would(name):
    sizes, text = {"h": 7, "g": 3, "q": 4099, "k": 5001, "d": 70, "e": 50, "p": 3}, CASES[name].text
    shapes = {x: tuple(sizes[i] for i in INDICES[x]) for x in inputs_of(text, "float32")}
    own = plan_of(text, shapes)
    shared, _ = executor.prepare_in_place(own.graph, Options(), cpu.CpuDevice())
    assert shared.plan.fusions == own.fusions


def test_a_class_never_stores_a_value_that_is_oversized_for_its_member():
    own = plan_of(CASES["nearest"].text, {"X": (14771, 385), "Y": (1630, 385), "b": (1630,)})
    assert executor.prepare_in_place(own.graph, Options(), cpu.CpuDevice())[0].plan.fusions == own.fusions


def test_a_large_cache_in_numpy_is_read_where_it_lies():
    attend, cache = program(CASES["attention"].text, device="cpu"), np.ones((32, 1152, 128), np.float32)
    attend(Q=cache[:, :1], K=cache, V=cache)
    with mock.patch.object(executor, "make_plan") as planning:
        result = attend(Q=cache[:, :1], K=cache[:, :1101], V=cache[:, :1101])["o"]
    assert not planning.called
    np.testing.assert_allclose(result, 1, rtol=1e-5)


def test_a_job_that_is_too_large_is_refused_by_its_own_sizes():
    text = "s[i,j,k,l] = exp(a[i,j] * a[k,l]); t[i,j,k,n] = s[i,j,k,l] * a[l,n]"
    run, messages = program(f"{text}; y = sum(abs(t[i,j,k,n]), i, j, k, n)", device="cpu"), set()
    for size in (18433, 20001):
        with pytest.raises(EinsumError) as raised:
            run(a=np.broadcast_to(np.complex64(1), (size, size)))
        messages.add(str(raised.value).partition(", and the device")[0])
    assert len(messages) == 2


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_whose_sizes_share_a_class(seed):
    made = RandomProgram(random.Random(seed), ["float64", "complex128"][seed % 2], sizes=(1, 3, 17, 19, 20))
    repeat, wrap = 1 + seed % 3, [torch.from_numpy, np.asarray][seed // 2 % 2]
    run = program(made.text, outputs=made.outputs, repeat=repeat, device="cpu")
    with fusing_small_jobs():
        results = run({x: wrap(y) for x, y in made.inputs.items()})
    assert_program(results, made.text, made.inputs, repeat)


def test_gradients_of_a_program_at_several_sizes_of_a_class():
    attend = program(CASES["attention"].text)
    for length in (97, 99, 104):
        arrays = inputs_of(CASES["attention"].text, "float64", q=33, k=length)
        Q, K, V = tensors = [torch.from_numpy(x).requires_grad_() for x in arrays.values()]
        got, wanted = attend(Q=Q, K=K, V=V)["o"], (Q @ K.mT * 0.2).softmax(-1) @ V
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), tensors) for x in (got, wanted)))


def test_a_result_does_not_depend_on_the_calls_before_it():
    def bits(lengths):
        executor._class_executable.cache_clear()
        run = program("o[i,l] = A[i,j] * B[j,k] * C[k,l]", device="cpu")
        square = sample((100, 100))
        return [run(A=sample((n, 100)), B=square, C=square)["o"].tobytes() for n in lengths][-1]

    assert bits([99]) == bits([103, 97, 99]) == bits([300, 100, 99])


def test_a_program_refuses_sizes_that_differ_by_their_own_values():
    with pytest.raises(EinsumError, match=r"101.*103"):
        program("y[i] = exp(sum(A[i,j] * x[j], j))", device="cpu")(A=np.ones((3, 101)), x=np.ones(103))


def test_a_sum_of_integers_is_guarded_for_its_own_length():
    """Every term is 1 or 2, so only a sum of fewer than 100 can fall below 100."""
    run = program("y = sum(uint8(x[i] > 0) + uint8(1), i) - uint8(100)", device="cpu")
    assert run(x=np.zeros(104))["y"] == 4
    with pytest.raises(OverflowError):
        run(x=np.zeros(97))
