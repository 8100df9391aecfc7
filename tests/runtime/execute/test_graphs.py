"""Graphs of many einsums: their values, and the memory and files that they hold."""

import random

import numpy as np
import pytest
import torch

from triton_einsum.planner.einsum_plan import TooLarge
from triton_einsum.planner.ir.build import COTANGENT, Arguments
from triton_einsum.planner.ir.graph import Epilogue, Graph, Node
from triton_einsum.planner.language.binding import network_of
from triton_einsum.planner.options import Options
from triton_einsum.planner.promotion import result_dtype
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.arrays.workspace import Workspace
from triton_einsum.runtime.devices.cpu.device import CpuDevice
from triton_einsum.runtime.execute.engine import OneDevice
from triton_einsum.runtime.executor import prepare

from ...support import gradient_graph, network, sample, samples
from .test_memory import counting, random_network


def run(graph, sources, device, store=None, **options):
    """The plan, and each output."""
    executable, arrays = prepare(graph, Options(**options), OneDevice(device)), graph.arrays()
    results = {name: np.zeros(arrays[name].shape, numpy_dtype(arrays[name].dtype)) for name in graph.outputs}
    executable.run(sources, {name: MemoryArray(x) for name, x in results.items()}, store=store)
    return executable.plan, list(results.values())


def torchs_gradients(equation, arrays, conjugated, cotangent):
    wide = complex if cotangent.dtype.kind == "c" else float
    # An integer's gradient has the einsum's dtype.
    leaves = [
        torch.tensor(x.astype(float if x.dtype.kind == "f" else wide), requires_grad=True) for x in arrays
    ]
    given = torch.tensor(cotangent.astype(wide))
    factors = [(x.conj() if flag else x).to(given.dtype) for x, flag in zip(leaves, conjugated)]
    found = torch.autograd.grad(torch.einsum(equation, *factors), leaves, given)
    return [x.resolve_conj().numpy() for x in found]


@pytest.mark.parametrize("seed", range(60))
def test_random_gradients_are_right_and_within_the_limit(seed):
    rng = random.Random(seed)
    equation, shapes = random_network(rng, (2, 3, 5))
    kinds = rng.choice([["float64"], ["complex128", "float64", "int8"], ["float32", "float64"], ["float16"]])
    arrays = [x.copy(order=rng.choice("CF")) for x in samples(shapes, rng.choices(kinds, k=len(shapes)))]
    conjugated = [x.dtype.kind == "c" and rng.random() < 0.5 for x in arrays]
    sources = Arguments(tuple(arrays)).map(MemoryArray)
    operands = [x.operand._replace(conjugate=flag) for x, flag in zip(sources.operands, conjugated)]
    bound = network_of(equation, operands, result_dtype([kinds[0], *(x.dtype for x in operands)]))
    cotangent = MemoryArray(sample(bound.shape, bound.dtype, seed))
    graph = gradient_graph(bound, range(len(arrays)), cotangent.operand)
    inputs = sources.by_name() | {COTANGENT: cotangent}
    wanted = torchs_gradients(equation, arrays, conjugated, cotangent.array)

    roomy, _ = run(graph, inputs, CpuDevice())
    for limit in (2 * roomy.peak_bytes, roomy.peak_bytes // rng.choice([1, 2, 4])):
        device = counting(CpuDevice)
        try:
            _, got = run(graph, inputs, device, memory_limit=limit)
        except TooLarge as refusal:
            _, got = run(graph, inputs, device, memory_limit=(limit := refusal.least))
        assert device.peak <= limit and not device.live
        for array, mine, theirs in zip(arrays, got, wanted, strict=True):
            assert mine.dtype == (bound.dtype if array.dtype.kind == "i" else array.dtype)
            assert np.linalg.norm(mine - theirs) <= 64 * np.finfo(mine.dtype).eps * np.linalg.norm(theirs)


def two_readers(side):
    """p = a @ a; twice = 2 p + 2 a; trace = the sum of p's diagonal."""
    a, two = MemoryArray(sample((side, side), "float64")), MemoryArray(np.array(2.0))
    copy = network("ij->ij", [(side, side)], "float64")
    operations = (
        Node("p", network("ij,jk->ik", [(side, side)] * 2, "float64"), ("a", "a")),
        Node("unused", network("ij->ji", [(side, side)], "float64"), ("p",)),
        Node(
            "twice",
            copy,
            ("p", "two", "a", "two"),
            epilogue=Epilogue(two.operand, ((a.operand, two.operand),)),
        ),
        Node("trace", network("ii->", [(side, side)], "float64"), ("p",)),
    )
    graph = Graph((("a", a.operand), ("two", two.operand)), operations, ("twice", "trace"))
    return graph, {"a": a, "two": two}, [2 * a.array @ a.array + 2 * a.array, np.trace(a.array @ a.array)]


@pytest.mark.parametrize(("matrices", "kept"), [(9, {"p", "a"}), (2.5, {"p"}), (1, set())])
def test_a_value_lies_on_the_device_or_in_a_file_until_its_last_reader(matrices, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "triton_einsum.planner.plan.is_large", lambda *_: False
    )  # or the trace would not read it
    graph, inputs, wanted = two_readers(40)
    device, limit = counting(CpuDevice), int(matrices * inputs["a"].operand.bytes)
    with Workspace(str(tmp_path)) as workspace:
        plan, got = run(graph, inputs, device, workspace, memory_limit=limit)
        folders = list(tmp_path.iterdir())
        assert len(folders) == ("p" not in kept) and not [x for folder in folders for x in folder.iterdir()]
    assert plan.kept == kept and [x.makes for x in plan.stages] == ["p", "twice", "trace"]
    assert device.peak <= limit and not device.live
    for mine, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-12)


def test_a_kept_diagonal_has_zeros_in_the_blocks_that_no_slice_writes():
    class Dirty(CpuDevice):
        def allocate(self, size):
            buffer = super().allocate(size)
            buffer.owner[:] = 255
            return buffer

    arrays = samples([(8, 8), (8, 500)], ["float32", "float64"])
    cotangent = MemoryArray(np.array(1.0))
    graph = gradient_graph(
        network("ii,ij->", [(8, 8), (8, 500)], ["float32", "float64"]), [0], cotangent.operand
    )
    inputs = Arguments(tuple(arrays)).map(MemoryArray).by_name() | {COTANGENT: cotangent}
    plan, (got,) = run(graph, inputs, Dirty(), memory_limit=12_000)
    assert plan.stages[0].stage.blocks > 1 and plan.stages[0].makes in plan.kept
    np.testing.assert_allclose(got, np.diag(arrays[1].sum(1)), rtol=1e-6)
