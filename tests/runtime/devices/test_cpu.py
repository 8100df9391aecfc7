import math
import random
from functools import partial
from itertools import combinations

import numpy as np
import pytest

from triton_einsum import einsum
from triton_einsum.planner.dtypes import DTYPES
from triton_einsum.planner.promotion import promote
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.devices.cpu import device as cpu
from triton_einsum.runtime.devices.cpu import sums as cpu_sums
from triton_einsum.runtime.devices.cpu.large import blocks, copies, estimates, matrices, schemes

from ...gpu.products import PAIRS, random_product
from ...support import CASES, assert_case, assert_einsum, name_of, random_einsum, run_on, samples, some


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_case(case):
    assert_case(case, partial(run_on, cpu.CpuDevice()))


def check(rng, equation, arrays):
    arrays = [x.copy(order=rng.choice("CF")) for x in arrays]
    conjugate = [i for i, x in enumerate(arrays) if x.dtype.kind == "c" and rng.random() < 0.5]
    got = run_on(cpu.CpuDevice(), equation, arrays, conjugate, minimize=rng.choice(["time", "flops", "size"]))
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])


@pytest.fixture(params=["whole", "in halves", "in blocks", "in large blocks"])
def blocking(request, monkeypatch):
    """Shrinks the limits, so that small steps go the ways of large ones."""
    if "blocks" in request.param:
        monkeypatch.setattr(cpu, "LARGE_BYTES", 0)
        monkeypatch.setattr(cpu, "plain_matmul", lambda _: None)
        monkeypatch.setattr(blocks, "thread_count", lambda: 3)
        monkeypatch.setattr(copies, "_BLOCK_BYTES", 3000)
        monkeypatch.setattr(schemes, "_LOOP_BLOCK_BYTES", 3000)
        monkeypatch.setattr(schemes, "CACHE_BYTES", 20_000)
        monkeypatch.setattr(estimates, "CACHE_BYTES", 20_000)
    if request.param == "in blocks":
        monkeypatch.setattr(schemes, "_LARGE_BLOCK_BYTES", math.inf)
        monkeypatch.setattr(schemes, "_ONE_THREAD", math.inf)
        for name in ("_SMALL_CALL", "_SMALL_COMPLEX_CALL", "_SMALL_VECTOR_CALL"):
            monkeypatch.setattr(matrices, name, 4000)
        monkeypatch.setattr(matrices, "_FEWEST_ROWS", 2)
        monkeypatch.setattr(matrices, "_FEWEST_COLUMNS", 4)
    if request.param == "in large blocks":
        monkeypatch.setattr(schemes, "_LARGE_BLOCK_BYTES", 0)
        monkeypatch.setattr(cpu, "_MOST_SCRATCH", 30_000)
    if request.param == "in halves":
        for name, value in (
            ("LEAST_SCRATCH", 4000),
            ("_MOST_SCRATCH", 4000),
            ("_CACHE_BYTES", 2000),
            ("MAX_SUM_BLOCK", 30),
        ):
            monkeypatch.setattr(cpu, name, value)
        monkeypatch.setattr(cpu_sums, "DOUBLE_SUM_BLOCK", 4)
        monkeypatch.setattr(cpu_sums, "_DOT_SUM_BLOCK", 16)


@pytest.mark.parametrize("seed", range(10))
def test_random_einsums(seed, blocking):
    rng = random.Random(seed)
    for _ in range(40):
        equation, shapes = random_einsum(rng, operands=(1, 5), sizes=(0, 1, 2, 3, 3, 5, 7, 12)[seed > 1 :])
        check(rng, equation, samples(shapes, rng.choices(rng.sample(list(DTYPES), 2), k=len(shapes))))


@pytest.mark.parametrize("seed", some(range(40), 3))
@pytest.mark.slow
def test_random_products(seed, blocking):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 130)
    check(rng, equation, samples(shapes, PAIRS[seed % len(PAIRS)]))


@pytest.mark.parametrize("equation", ["bik,bk,bkj->bij", "bik,bkj,bij->jib", "bik,bkj,j,k->ji"])
def test_fused_factors(equation, blocking):
    extent = {"b": 3, "i": 50, "j": 60, "k": 70}
    check(
        random.Random(0),
        equation,
        samples([[extent[x] for x in term] for term in equation.split("-")[0].split(",")]),
    )


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int16"])
@pytest.mark.parametrize("equation", ["ij,ij->i", "ij,j->i", "ij,ij,ij->i", "aij,aij->ai"])
def test_dots_of_short_rows(equation, dtype, blocking):
    extent = {"a": 2, "i": 1001, "j": 3}
    shapes = [[extent[x] for x in term] for term in equation.split("-")[0].split(",")]
    arrays = samples(shapes, dtype)
    assert_einsum(run_on(cpu.CpuDevice(), equation, arrays), equation, arrays)


def test_promotion_is_numpys():
    for names in (x for count in (1, 2, 3) for x in combinations(DTYPES, count)):
        try:
            wanted = np.result_type(*map(numpy_dtype, names)).name
        except TypeError:  # NumPy knows no common type for bfloat16 and some others
            assert "bfloat16" in names
        else:
            assert promote(names) == wanted, names
    assert promote(["bfloat16", "float16"]) == "float32"


def test_an_expanded_operand_is_not_multiplied_term_by_term(monkeypatch):
    """The cotangent of `.sum()` lacks the summed label, which leaves a sum of the other and a scaling."""
    points, evaluator = [], cpu.unblocked_step
    monkeypatch.setattr(cpu, "unblocked_step", lambda x: points.append(np.prod(x.extents)) or evaluator(x))
    arrays = [np.broadcast_to(2.0, (41, 43)), *samples([(43, 47)], "float64")]
    assert_einsum(einsum("ij,jk->ik", *arrays, device="cpu"), "ij,jk->ik", arrays)
    assert sorted(points) == [41 * 47, 43 * 47]


@pytest.mark.parametrize(
    ("equation", "shape"),
    [("ab->ba", (900, 1664)), ("abcde->edcba", (32, 28, 7, 4, 28)), ("abcdef->caebfd", (9, 9, 9, 14, 5, 15))],
)
def test_large_copies_at_crowded_strides_or_with_short_loops(equation, shape):
    (array,) = samples([shape])
    np.testing.assert_array_equal(run_on(cpu.CpuDevice(), equation, [array]), np.einsum(equation, array))


@pytest.mark.parametrize("equation", ["ij,->ij", "ij,ji->ij", "ij,j->ji", "i,j->ij"])
@pytest.mark.parametrize("dtypes", [("complex64", "complex64"), ("int32", "complex64")])
def test_complex_products_with_no_sum(equation, dtypes, blocking):
    shapes = [(40,) * len(term) for term in equation.split("-")[0].split(",")]
    check(random.Random(0), equation, samples(shapes, dtypes))


def test_a_vector_times_its_conjugate_is_exactly_hermitian(blocking):
    (z,) = samples([(100,)], "complex64")
    assert not run_on(cpu.CpuDevice(), "i,i->i", [z, z.conj()]).imag.any()
    density = run_on(cpu.CpuDevice(), "i,j->ij", [z, z.conj()])
    np.testing.assert_array_equal(density, density.conj().T)
