"""float64 and integer products on int8 tensor cores, against exact arithmetic."""

import json
import random
from fractions import Fraction
from functools import partial
from unittest import mock

import numpy as np
import pytest

from benchmarks.guard import cell_flags
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.triton_kernels.int8.constants import CORRECTED, NATIVE, PASSED
from triton_einsum.triton_kernels.int8.family import tiles_for
from triton_einsum.triton_kernels.int8.moduli import ModuliLaunches

from ..support import assert_einsum, run_on, samples, some, steps_of
from .machine import simulator_only
from .products import on_int8, random_product

PRODUCT = "ik,jk->ij"
M, N, K = 70, 66, 150  # four cells, of which three are cut short
EPSILON, TINIEST = Fraction(2) ** -52, Fraction(2) ** -1074


def einsum(gpu, equation, arrays, function=run_on, conjugate=(), **fields):
    pick = partial(on_int8, gpu.described, fields)
    return gpu.call(function, equation, arrays, conjugate, pick=pick, specialize="always")


def normal(rng, rows):
    return rng.standard_normal((rows, K))


def graded(rng, rows, bits=40):
    return normal(rng, rows) * 2.0 ** np.linspace(-bits, bits, K)[:: 1 if rows == M else -1]


def noisy(rng, rows):
    """As a symmetric molecule's integrals are: what symmetry forbids is rounding noise."""
    return normal(rng, rows) * np.where(np.arange(rows)[:, None] % 4 == np.arange(K) % 4, 1, 1e-16)


def with_outlier(rng, rows):
    """Each row's other elements are equal, so that their roundings add up. The outliers meet zeros."""
    array = np.repeat(rng.random((rows, 1)), K, 1)
    array[:, :2] = (2.0 ** rng.integers(8, 70), 0) if rows == M else (0, 2.0 ** rng.integers(8, 70))
    return array


KINDS = {
    "normal": normal,
    "positive": lambda rng, rows: rng.random((rows, K)),
    "spread": lambda rng, rows: normal(rng, rows) * np.exp(rng.integers(1, 9) * normal(rng, rows)),
    "graded": graded,
    "mildly graded": lambda rng, rows: graded(rng, rows, rng.integers(3, 20)),
    "sparse": lambda rng, rows: normal(rng, rows) * (rng.random((rows, K)) < 0.05),
    "half zeros": lambda rng, rows: np.where(abs(x := noisy(rng, rows)) > 1e-10, x, 0),
    "noisy": noisy,
    "outlier": with_outlier,
    "rows of any scale": lambda rng, rows: normal(rng, rows) * 2.0 ** rng.integers(-560, 470, (rows, 1)),
    "subnormal": lambda rng, rows: (
        normal(rng, rows) * 2.0 ** (rng.integers(-1074, -1010, (rows, K)) if rows == M else 900)
    ),
    "subnormal sums": lambda rng, rows: normal(rng, rows) * 2.0**-530,
}


def operands(kind, seed):
    rng = np.random.default_rng(seed)
    return [KINDS[kind](rng, rows) for rows in (M, N)]


def worst_error(got, a, b):
    """On a sample of each cell, in epsilons of the sum of the terms' magnitudes. Underflow adds a little."""
    rows, columns = ({i: [*map(Fraction, x[i])] for i in range(1, len(x), 7)} for x in (a, b))
    worst = 0
    for i, j in ((i, j) for i in rows for j in columns):
        terms = [x * y for x, y in zip(rows[i], columns[j])]
        error = abs(Fraction(got[i, j]) - sum(terms))
        worst = max(worst, error / (EPSILON * sum(map(abs, terms)) + 3 * TINIEST))
    return float(worst)


def assert_as_accurate(got, a, b):
    """The native product adds its terms in order, as `cumsum` does."""
    native = np.cumsum(a[:, None] * b, 2)[..., -1]
    assert worst_error(got, a, b) <= max(1, 1.5 * worst_error(native, a, b))


@pytest.mark.parametrize(("kind", "seed"), some([(x, seed) for seed in range(5) for x in KINDS], 3))
def test_it_is_as_accurate_as_the_native_product(gpu, kind, seed):
    arrays = operands(kind, seed)
    assert_as_accurate(
        einsum(gpu, PRODUCT, arrays, held_moduli=(16, 4, 8)[seed % 3], splits=1 + seed % 2), *arrays
    )


def without_the_guard(device, *arguments, **options):
    with mock.patch.object(ModuliLaunches, "add_guard"):
        return run_on(device, *arguments, **options)


@pytest.mark.parametrize("kind", ["graded", "noisy", "outlier"])
def test_it_is_not_without_the_guard(gpu, kind):
    arrays = operands(kind, 0)
    with pytest.raises(AssertionError):
        assert_as_accurate(einsum(gpu, PRODUCT, arrays, without_the_guard), *arrays)


@pytest.mark.parametrize(
    ("kind", "flag"), [("normal", PASSED), ("half zeros", PASSED), ("noisy", CORRECTED), ("graded", NATIVE)]
)
def test_what_the_guard_decides(gpu, kind, flag):
    assert set(gpu.call(cell_flags, *operands(kind, 0))) == {flag}


def test_inf_nan_and_overflow_are_the_native_products(gpu):
    a, b = operands("normal", 0)
    a[1, 5], a[2, 7], b[65, 9], b[3, 5] = np.inf, np.nan, -np.inf, 0
    a[66], b[4] = 1e200, 1e200
    got = einsum(gpu, PRODUCT, [a, b])
    with np.errstate(all="ignore"):
        wanted = (a[:, None] * b).sum(2)
    np.testing.assert_allclose(got, wanted, rtol=1e-10)
    assert got.tobytes() == einsum(gpu, PRODUCT, [a, b]).tobytes()


PAIRS = [
    ("complex128",) * 2,
    ("float64",) * 2,
    ("float64", "complex128"),
    ("complex64", "float64"),
    ("int8", "float64"),
]


@pytest.mark.parametrize("seed", some(range(30), 3))
def test_any_layout(gpu, seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 100)
    arrays = samples(shapes, PAIRS[seed % len(PAIRS)])
    conjugate = [i for i, x in enumerate(arrays) if x.dtype.kind == "c" and rng.random() < 0.5]
    if seed % 2:  # so that the native product reads the layout too
        arrays[0].flat[0] = 1e30 if arrays[0].dtype.kind != "i" else 1
    fields = {
        "splits": rng.choice([1, 3]),
        "chunks": rng.choice([1, 1, 4]),
        "held_moduli": rng.choice([4, 16]),
    }
    got = einsum(gpu, equation, arrays, conjugate=conjugate, **fields)
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])


@pytest.mark.parametrize("dtype", ["float64", "int32", "bool"])
def test_fused_factors(gpu, dtype):
    equation, arrays = "ik,k,jk,j->ji", samples([(70, 40), (40,), (50, 40), (50,)], dtype)
    assert_einsum(einsum(gpu, equation, arrays), equation, arrays)


def whole_range(rng, shape, dtype):
    if dtype == "bool":
        return rng.random(shape) < 0.1
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


INTEGERS = [
    ("int8", "int8", "int8"),
    ("uint8", "uint8", "int32"),
    ("int64", "int64", "int64"),
    ("bool", "bool", "bool"),
    ("int8", "int8", "int32"),
    ("uint8", "int16", "int64"),
    ("uint16", "uint16", "uint16"),
    ("bool", "uint32", "uint64"),
    ("int32", "int8", "int32"),
]


def in_dtype(dtype, device, equation, arrays, conjugate, **options):
    return run_on(device, equation, arrays, dtype=dtype, **options)


@pytest.mark.parametrize("seed", some(range(27), 2))
def test_integers_are_exact(gpu, seed):
    *dtypes, result = INTEGERS[seed % len(INTEGERS)]
    rng = random.Random(seed)
    equation, shapes = (
        random_product(rng, 100) if seed >= len(INTEGERS) else (PRODUCT, [(140, 208), (72, 208)])
    )
    arrays = [whole_range(np.random.default_rng(seed + i), *x) for i, x in enumerate(zip(shapes, dtypes))]
    tile = rng.choice(tiles_for(gpu.described))
    got = einsum(gpu, equation, arrays, partial(in_dtype, result), tile=tile, splits=1 + 2 * (seed % 4 == 3))
    np.testing.assert_array_equal(got, np.einsum(equation, *(x.astype(result) for x in arrays)), strict=True)
    assert (len(gpu.launched) == 1) == (seed == 4)


def test_sums_of_any_length(gpu):
    """Each passes what int32 holds, and tensor cores would saturate."""
    terms = 2**17 + 300
    arrays = [np.full((2, terms), -128, "int8"), np.full((3, terms), -128, "int8")]
    assert (einsum(gpu, PRODUCT, arrays, partial(in_dtype, "int64")) == 128**2 * terms).all()
    assert (
        einsum(gpu, PRODUCT, [x * (1 + 2.0**-30) for x in arrays]) == 128**2 * terms * (1 + 2.0**-29)
    ).all()


def launch_square(device, side):
    (step,) = steps_of("ik,kj->ij", [(side, side)] * 2, "float64")
    buffers = [device.allocate(step.bytes_of(x)) for x in step.tensors]
    device.kernel_fn(step, DEFAULT_KERNELS, step.scratch_limit, np.inf)([x.address for x in buffers])


@simulator_only
def test_by_its_counts_it_is_six_times_an_rtx_4090s_native_peak(simulator, tmp_path):
    """Tensor cores, all other instructions and memory each take their own time, and none overlaps another."""
    side, gpu = 8192, simulator(gpu="sm_89", blocks=2, stats=tmp_path / "stats")
    gpu.call(launch_square, side)
    peaks, seconds = gpu.described.peaks, 0
    for launch in map(json.loads, (tmp_path / "stats").read_text().splitlines()):
        flops, counts = launch["tensor_flops_by_type"], launch["instructions"]
        seconds += 1e-12 * (flops["int8"] / peaks.int8 + flops["half"] / peaks.half)
        # Integer instructions issue at half of float32's rate. All floats of the last pass count as float64.
        seconds += 1e-12 * 32 * 4 * (counts["total"] - counts["mma"]) / peaks.float32
        seconds += 1e-12 * 32 * 2 * counts["float"] / peaks.float64 * (launch["kernel"] == "int8_rebuild")
        assert launch["stack_bytes"] == 0
    # Sampled blocks read tables of zeros, so the bytes are those of the passes: up to 7 reads of each
    # operand.
    seconds += side**2 * (2 * (7 * 8 + 2 * 20) + 2 * 20 + 8) / (1e12 * peaks.memory)
    assert 6 * seconds < 2 * side**3 / (1e12 * peaks.float64)


@simulator_only
@pytest.mark.parametrize("model", some(["sm_120", "sm_89", "sm_80"], 3))
def test_other_gpus(simulator, model):
    """On Blackwell, a flagged cell may be done with no dot."""
    gpu, arrays = simulator(gpu=model), operands("graded", 0)
    arrays[0][64:], arrays[1][64:] = (x[64:] for x in operands("noisy", 0))
    assert_as_accurate(einsum(gpu, PRODUCT, arrays), *arrays)


@simulator_only
@pytest.mark.parametrize("dtype", some(["complex128", "float16", "float64", "float32", "uint8"], 3))
def test_default_products_on_an_rtx_5090(simulator, dtype):
    gpu, arrays = simulator(gpu="sm_120"), samples([(70, 40), (50, 40)], dtype)
    assert_einsum(gpu.einsum(PRODUCT, arrays), PRODUCT, arrays)
