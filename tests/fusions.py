"""Programs of each kind that is fused, and the means to fuse them at sizes that suit a test."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np

from triton_einsum.planner import fusion
from triton_einsum.planner.fusion import costs, search
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.memory import slicing, stage
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.formulas import Number
from triton_einsum.planner.program.parsing import parse
from triton_einsum.planner.program.source import program_of
from triton_einsum.planner.steps import build
from triton_einsum.runtime import executor
from triton_einsum.runtime.arrays.blocks import MemoryArray, whole
from triton_einsum.runtime.arrays.dtypes import limits, numpy_dtype
from triton_einsum.runtime.devices.base import wait
from triton_einsum.runtime.execute.program import numbers_of
from triton_einsum.runtime.measure.reference.noise import Noise
from triton_einsum.runtime.measure.reference.program import evaluate

from .programs import run_program
from .support import sample

CONSTANTS = {"inf": np.inf, "pi": np.pi}
# Each input's shape is spelled by its indices, so that a test can choose the sizes.
INDICES = {
    "Q": "hqd",
    "K": "hkd",
    "V": "hke",
    "B": "hqk",
    "G": "hqe",
    "L": "h",
    "X": "qd",
    "Y": "kd",
    "Z": "kd",
    "U": "ke",
    "R": "qk",
    "b": "k",
    "a": "q",
    "x": "qp",
    "y": "kp",
    "T": "hgqd",
}
SCORES = "s[h,q,k] = Q[h,q,d] * K[h,k,d] * 0.2; "
ATTEND = "; o[h,q,e] = p[h,q,k] * V[h,k,e]"
NORMALISE = f"; p[h,q,k] = w[h,q,k] / sum(w[h,q,k], k){ATTEND}"


def masked(condition):
    return f"{SCORES}p[h,q,k] = softmax(where({condition}, s[h,q,k], -inf), k){ATTEND}"


class Case(NamedTuple):
    kernel: str  # the one Triton function that should do all the work
    text: str
    skips: bool = False  # whether a mask rules out some tiles


CASES = {
    "bias": Case("epilogue", "z[q,k] = X[q,d] * Y[k,d] + b[k]; o[q,k] = maximum(z[q,k], 0) + R[q,k]"),
    "transposed": Case(
        "epilogue", "o[k,h,q] = tanh(sum(Q[h,q,d] * K[h,k,d], d) / 8) * B[h,q,k] + index(k) % 2 * L[h]"
    ),
    "gated": Case(
        "epilogue",
        "g[q,k] = X[q,d] * Y[k,d]; u[q,k] = X[q,d] * Z[k,d]; o[q,k] = g[q,k] * sigmoid(g[q,k]) * u[q,k]",
    ),
    "two sums": Case("epilogue", "o[h,q,k] = Q[h,q,d] * K[h,k,d] - G[h,q,e] * V[h,k,e]"),
    "best": Case("accumulate", "o[q] = max(sum(X[q,d] * Y[k,d], d), k)"),
    "best of rows": Case("accumulate", "o[k] = min(sum(X[q,d] * Y[k,d], d) + a[q], q)"),
    "nearest": Case("accumulate", "o[q] = argmax(sum(X[q,d] * Y[k,d], d) + b[k], k)"),
    "logsumexp": Case("accumulate", "s[q,k] = X[q,d] * Y[k,d]; o[q] = logsumexp(s[q,k], k)"),
    "loss": Case("accumulate", "o = sum((sum(X[q,d] * Y[k,d], d) - R[q,k]) ** 2, q, k) / 100"),
    "attention": Case("accumulate", f"{SCORES}p[h,q,k] = exp(s[h,q,k] - logsumexp(s[h,q,k], k)){ATTEND}"),
    "softmax": Case("accumulate", f"{SCORES}p[h,q,k] = softmax(s[h,q,k] + B[h,q,k], k){ATTEND}"),
    "by hand": Case("accumulate", f"{SCORES}w[h,q,k] = exp(s[h,q,k] - max(s[h,q,k], k)){NORMALISE}"),
    "divided last": Case(
        "accumulate",
        f"{SCORES}w[h,q,k] = exp(2 * (s[h,q,k] - max(s[h,q,k], k))); "
        "o[h,q,e] = G[h,q,e] + sum(w[h,q,k] * V[h,k,e], k) / sum(w[h,q,k], k)",
    ),
    "base 2": Case("accumulate", f"{SCORES}w[h,q,k] = 2 ** -(max(s[h,q,k], k) - s[h,q,k]){NORMALISE}"),
    "masked weights": Case(
        "accumulate",
        f"{SCORES}m[h,q] = max(where(index(k) > index(q), -inf, s[h,q,k]), k); "
        f"w[h,q,k] = where(index(k) > index(q), 0, exp(s[h,q,k] - m[h,q])){NORMALISE}",
        skips=True,
    ),
    "unmasked shift": Case(
        "accumulate",
        f"{SCORES}w[h,q,k] = where(B[h,q,k] < 1, exp(s[h,q,k] - max(s[h,q,k], k)), 0){NORMALISE}",
    ),
    "empty rows": Case(
        "accumulate",
        f"{SCORES}p[h,q,k] = where(index(k) < index(q) - 140, "
        f"softmax(where(index(k) < index(q) - 140, s[h,q,k], -inf), k), 0){ATTEND}",
        skips=True,
    ),
    "no shift": Case(
        "accumulate", f"{SCORES}o[h,q,e] = sum(exp(s[h,q,k]) * V[h,k,e], k) / sum(exp(s[h,q,k]), k)"
    ),
    "log-softmax": Case(
        "accumulate",
        f"{SCORES}c[h,q,k] = s[h,q,k] - max(s[h,q,k], k); "
        f"p[h,q,k] = exp(c[h,q,k] - log(sum(exp(c[h,q,k]), k))){ATTEND}",
    ),
    "grouped": Case("accumulate", "o[h,g,q,e] = softmax(sum(T[h,g,q,d] * K[h,k,d], d) / 5, k) * V[h,k,e]"),
    "self": Case("accumulate", "o[q,f] = softmax(sum(X[q,d] * Y[k,d], d) / 5, k) * Y[k,f]"),
    "causal": Case("accumulate", masked("index(k) <= index(q)"), skips=True),
    "window": Case("accumulate", masked("abs(index(k) - index(q)) < 9"), skips=True),
    "blocks": Case("accumulate", masked("(index(k) // 16 == index(q) // 16) & (B[h,q,k] < 9)"), skips=True),
    "added mask": Case(
        "accumulate",
        f"{SCORES}p[h,q,k] = softmax(s[h,q,k] + where(index(k) > index(q), -inf, 0 * L[h]), k){ATTEND}",
        skips=True,
    ),
    "linear": Case("accumulate", f"{SCORES}p[h,q,k] = s[h,q,k] * (index(k) <= index(q)){ATTEND}", skips=True),
    "chain": Case("accumulate", "o[h,q,e] = Q[h,q,d] * K[h,k,d] * B[h,q,k] * V[h,k,e]"),
    "mlp": Case("accumulate", "z[q,k] = X[q,d] * Y[k,d] + b[k]; o[q,e] = maximum(z[q,k], 0) * U[k,e]"),
    "gaussian": Case("accumulate", "w[q,k] = exp(-sum((x[q,p] - y[k,p]) ** 2, p)); o[q] = w[q,k] * b[k]"),
    "gaussian matrix": Case(
        "accumulate", "w[q,k] = exp(-sum((x[q,p] - y[k,p]) ** 2, p)); o[q,e] = w[q,k] * U[k,e]"
    ),
    "energy": Case("accumulate", "o = sum(1 / sqrt(sum((x[i,p] - x[j,p]) ** 2, p) + 0.5), i, j)"),
    "forces": Case(
        "accumulate",
        "r[q,k] = sum((x[q,p] - y[k,p]) ** 2, p) + 0.5; "
        "o[q,p] = sum(b[k] * (x[q,p] - y[k,p]) / (r[q,k] * sqrt(r[q,k])), k)",
    ),
    "sinkhorn": Case("accumulate", "o[q] = logsumexp(b[k] - sum((x[q,p] - y[k,p]) ** 2, p), k)"),
    "k-means": Case("accumulate", "o[q] = argmin(sum(abs(X[q,d] - Y[k,d]), d), k)"),
    "waves": Case("accumulate", "o[q] = sum(exp(1j * sum(x[q,p] * y[k,p], p)) * b[k], k)"),
    "kernel matrix": Case("epilogue", "o[q,k] = exp(-sum((x[q,p] - y[k,p]) ** 2, p))"),
    "layer norm": Case(
        "rows",
        "m[q] = mean(R[q,k], k); v[q] = mean((R[q,k] - m[q]) ** 2, k); "
        "o[q,k] = (R[q,k] - m[q]) / sqrt(v[q] + 1e-5) * b[k]",
    ),
    "row softmax": Case("rows", "o[h,q,k] = softmax(B[h,q,k], k)"),
    "column softmax": Case("rows", "o[h,q,k] = B[h,q,k] - logsumexp(B[h,q,k], q)"),
    "variance": Case("rows", "o[q] = sqrt(mean((R[q,k] - mean(R[q,k], k)) ** 2, k))"),
    "outliers": Case("rows", "o[h,q] = sum(B[h,q,k] > mean(B[h,q,k], k) + 0.3, k)"),
}
PAIRS = "s[q,k] = X[q,d] * Y[k,d]; "
UNSTORED = [  # what may follow PAIRS, on a square matrix
    "o = mean(logsumexp(s[q,k], k) - s[q,q], q)",
    "p[q,k] = softmax(s[q,k] / 8, k); o[q] = p[q,q]",
    "m[q,k] = where(index(q) == index(k), -9, s[q,k] / 8); o[q] = logsumexp(m[q,k], k) - m[q,q]",
    "s[q,q] += 0.1; o[q] = s[q,k] * b[k]",
    "o[q] = exp(s[q,k] / max(s[q,k], q, k)) * b[k]",
    "o[q] = sum(exp(s[q,k] - max(s[q,k], q, k)), k)",
    "o[q] = sum(s[q,k] > mean(s[q,k], q, k), k)",
]
# Reductions that read a value in permuted orders. All indices are 11 long.
TWO, THREE = "s[q,k] = X[q,d] * Y[k,d]; ", "s[h,q,k] = Q[h,q,d] * Y[k,d]; "
PERMUTED = [
    TWO + "o = s[q,k] * s[k,q]",
    TWO + "o = sum(s[q,k] * s[k,q] * (index(q) + 3 * index(k) % 5), q, k)",
    TWO + "o[e] = s[q,k] * s[k,q] * U[k,e]",
    THREE + "o = s[h,q,k] * s[q,k,h] * s[k,q,h] * B[h,q,k]",
    THREE + "o[k] = sum((s[h,q,k] - 2 * s[q,h,k]) ** 2 * a[q], h, q)",
    THREE + "o = max(real(s[h,q,k] - 3 * s[k,h,q] + s[q,h,k]) - 100, h, q, k)",
    THREE + "o = min(abs(s[h,q,k] * s[q,k,h]) + 1, h, q, k)",
    THREE + "o = logsumexp(real(s[h,q,k] + 2 * s[k,h,q]), h, q, k)",
]
PERMUTED_SIZES = dict.fromkeys("hqkde", 11)
SIZES = {"h": 2, "g": 3, "q": 187, "k": 251, "d": 40, "e": 24, "p": 3}


def inputs_of(text, dtype, **sizes):
    sizes, names = SIZES | sizes, program_of(parse(text), []).inputs
    return {x: sample([sizes[i] for i in INDICES[x]], dtype, ord(x)) for x in names if x in INDICES}


@contextmanager
def fusing_small_jobs():
    """Plan as if the GPU were so small that these sizes filled it, and outlasted their launches."""
    small = [
        mock.patch.object(fusion, "LEAST_FUSED_BYTES", 0),
        mock.patch.multiple(
            costs, _MULTIPROCESSORS=1, _FILLING_ELEMENTS=1, H200=costs.H200._replace(launch_seconds=1e-9)
        ),
        mock.patch.multiple(build, _LEAST_CHAINED_ELEMENTS=0, _CHAIN_MARGIN=1),
    ]
    caches = costs.step_seconds, search._price_of_step, search._seconds_of_op, executor._class_executable
    try:
        with small[0], small[1], small[2]:
            for cache in caches:
                cache.cache_clear()
            yield
    finally:
        for cache in caches:
            cache.cache_clear()


@contextmanager
def storing_nothing():
    """Plan as if each value were oversized, so that all are fused or computed in blocks at any cost."""
    sizes = {"_LEAST_OVERSIZED_BYTES": 0.5, "_OVERSIZE": 0, "_LEAST_BLOCKED_BYTES": 0, "_RENT_PASSES": 10**12}
    with (
        fusing_small_jobs(),
        mock.patch.multiple(search, **sizes),
        mock.patch.object(slicing, "_BLOCKS_PRICE", 20),
    ):
        yield


def with_hard_values(name, dtype):
    """A case's inputs with a NaN, both infinities, and a row of scores that is all -inf."""
    inputs = inputs_of(CASES[name].text, dtype)
    first = next(x for x in inputs.values() if x.ndim > 1)
    first[..., 3, 1], first[..., 70, 0], first[..., 150, 2] = np.nan, np.inf, -np.inf
    if "B" in inputs:
        inputs["B"][1, 5] = -np.inf
        inputs["B"][1, 6, :200] = -np.inf
    return inputs


def run_fused(device, text, inputs, stores_nothing=False, **options):
    with storing_nothing() if stores_nothing else fusing_small_jobs():
        return run_program(device, text, inputs, **options)


def run_in_orbits(device, text, inputs, **options):
    """Take every block together with its permutations, at any cost, and require that slices were skipped."""
    found = search._Rounds._blockings
    with (
        storing_nothing(),
        mock.patch.multiple(slicing, _BLOCKS_PRICE=np.inf, _MOST_OVERSHOOT=100),
        mock.patch.object(search._Rounds, "steps", lambda _: []),
        mock.patch.object(
            search._Rounds, "_blockings", lambda *x: [y for y in found(*x) if y.kind == "orbits"]
        ),
        mock.patch.object(stage, "_descending", wraps=stage._descending) as skipping,
    ):
        results = run_program(device, text, inputs, **options)
    assert skipping.called
    return results


def run_in_size_class(device, text, inputs, **options):
    """Run a program on the device's own memory, as a Python call does, by a plan for larger sizes."""
    compiled = compiled_for(text, {name: Operand(x.shape, x.dtype.name) for name, x in inputs.items()})
    graph, inputs = compiled.phases[0].graph, inputs | numbers_of(compiled)
    with fusing_small_jobs():
        executable, sizes = executor.prepare_in_place(graph, Options(**options), device)
    assert any(grown > own for grown, own in sizes.items())
    buffers = []
    for name, operand in graph.inputs:
        buffer, transfer = device.load(MemoryArray(inputs[name]), whole(operand.shape), lambda _: None)
        wait(transfer)
        buffers.append(buffer)
    made = graph.arrays()[graph.outputs[0]]
    result, output = np.empty(made.shape, numpy_dtype(made.dtype)), device.allocate(made.bytes)
    layouts = [stage.dense_layout(x.shape, x.memory_order) for _, x in graph.inputs]
    executable.bind(layouts, sizes)([x.address for x in (*buffers, output)])
    wait(device.store(output, MemoryArray(result), whole(made.shape), lambda _: None))
    return result


def run_unfused(device, text, inputs, **options):
    with mock.patch.object(fusion, "LEAST_FUSED_BYTES", np.inf):
        return run_program(device, text, inputs, **options)


def compiled_for(text, operands, outputs=()):
    source = program_of(parse(text), outputs)
    return CompiledProgram(source, operands | {x: Number(y) for x, y in source.constants.items()}, Options())


def plan_of(text, shapes, dtype="float32", outputs=(), **options):
    (phase,) = compiled_for(text, {name: Operand(x, dtype) for name, x in shapes.items()}, outputs).phases
    return make_plan(phase.graph, Options(**options))


def assert_as_accurate(got, unfused, text, inputs):
    """Against float64, the error is at most twice that of the separate steps, or else 4 roundings."""
    wanted = np.asarray(evaluate(parse(text), inputs | CONSTANTS, 1, Noise())["o"])
    assert (got.shape, got.dtype) == (unfused.shape, unfused.dtype)
    if got.dtype.kind in "iub":  # a near tie may go either way, and in half types there are many
        return np.testing.assert_array_less((got != wanted).sum(), 2 * (unfused != wanted).sum() + 1)
    epsilon = float(limits(got.real.dtype.name).eps)
    got, unfused = (x.astype(wanted.dtype) for x in (got, unfused))
    is_finite = np.isfinite(wanted)
    np.testing.assert_array_equal(got[~is_finite], wanted[~is_finite])
    error, allowed = (np.linalg.norm(x[is_finite] - wanted[is_finite]) for x in (got, unfused))
    assert error <= max(2 * allowed, 4 * epsilon * np.linalg.norm(wanted[is_finite]))
