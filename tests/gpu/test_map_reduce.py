"""Steps that have a rule, and integer products, as compiled kernels."""

import random

import numpy as np
import pytest

from triton_einsum.planner.ir.expr import SEMIRINGS, product_expr
from triton_einsum.triton_kernels.choice import Choice, Tile

from ..kernels.map_reduce_steps import Job, assert_job, expr_of, run_step
from ..kernels.random_exprs import random_choice, random_job
from ..support import assert_einsum, sample, samples
from .machine import REAL_GPU

FLAT = Choice("elementwise", Tile(8, 1, 16, 4), splits=2)
BLOCKED = Choice("blocked", Tile(32, 32, 1, 2), splits=2)


def run(gpu, job, choice=None, **options):
    return gpu.call(run_step, *job.arguments(), choice, **options)


@pytest.mark.parametrize("seed", range(60 if REAL_GPU else 8))
def test_any_rule_in_any_layout(gpu, seed):
    rng = random.Random(seed)
    job = random_job(rng, product=seed % 2, largest=40)
    assert_job(run(gpu, job, random_choice(rng, job.memory()[0], gpu.described)), job)


@pytest.mark.parametrize("choice", [FLAT, BLOCKED], ids=["elementwise", "blocked"])
@pytest.mark.parametrize(("reduction", "dtype"), [("max", "float32"), ("logsumexp", "float64")])
def test_infinities_and_nan_are_reduced_as_in_numpy(gpu, reduction, dtype, choice):
    a, b = samples([(20, 37), (37, 18)], dtype)
    a[0], a[1, :30], a[2, 5], a[3, 5::9], a[4, 36], a[5, 0] = -np.inf, -np.inf, np.inf, np.inf, np.nan, np.nan
    a[6:8] *= 1e4
    job = Job("ik,kj->ij", expr_of(f"{reduction}(a + b)", dtype), [a, b], addend=sample((20, 18), dtype))
    job.addend[0, :9] = job.addend[2] = -np.inf
    assert_job(run(gpu, job, choice), job)


def test_lanes_past_the_end_do_not_poison_a_sum(gpu):
    a, b = samples([(5, 37), (37,)])
    job = Job("ik,k->i", expr_of("sum(log(abs(a)) / b)", "float32"), [a, b])
    assert_job(run(gpu, job), job)


def test_a_recomputed_term_equals_the_maximum(gpu):
    """Once blocked and once not, with the product used again so that no compiler would fuse it alike."""
    a, b = samples([(20, 37), (37, 18)])
    term = "a * b + exp(a)"
    largest = run(gpu, Job("ik,kj->ij", expr_of(f"max({term})", "float32"), [a, b]))
    assert gpu.kernels() == {"blocked"}
    counting = expr_of(f"sum(equal({term}, c) * equal(a * b, a * b))", "float32")
    assert (run(gpu, Job("ik,kj,ij->ij", counting, [a, b, largest]), FLAT) == 1).all()


def test_the_output_may_be_an_operand(gpu):
    job = Job("ij,ji->ij", expr_of("a - 0.1 * b", "float64"), samples([(45, 70), (70, 45)], "float64"))
    np.testing.assert_array_equal(run(gpu, job, in_place=True), job.arrays[0] - 0.1 * job.arrays[1].T)


@pytest.mark.parametrize("choice", [FLAT, BLOCKED], ids=["elementwise", "blocked"])
def test_a_long_float32_sum_keeps_its_late_terms(gpu, choice):
    terms = 40_000 if choice is FLAT else 4000
    a, b = np.full((8, terms), 1.1, "float32"), np.zeros((32 if choice is BLOCKED else 1, terms), "float32")
    job = Job("ik,jk->ij", expr_of("sum((a - b) ** 2)", "float32"), [a, b])
    np.testing.assert_allclose(
        run(gpu, job, choice._replace(splits=1)), terms * float(a[0, 0]) ** 2, rtol=2e-6
    )


@pytest.mark.parametrize(
    ("equation", "shapes", "dtypes"),
    [
        ("ik,kj->ij", [(70, 300), (300, 44)], ["int8", "uint8"]),
        ("bki,bk,bjk,j->bji", [(2, 9, 33), (2, 9), (2, 17, 9), (17,)], ["int64"] * 4),
        ("ik,jk->ij", [(40, 9), (33, 9)], ["bool"] * 2),
    ],
)
def test_integer_products_are_blocked(gpu, equation, shapes, dtypes):
    arrays = samples(shapes, dtypes)
    arrays[0] = arrays[0] * arrays[0].dtype.type(np.iinfo(dtypes[0]).max // 9 if dtypes[0] != "bool" else 1)
    assert_einsum(gpu.einsum(equation, arrays), equation, arrays)
    assert "blocked" in gpu.kernels()


@pytest.mark.parametrize(
    ("semiring", "dtypes", "choice"),
    [("min-plus", ("uint8", "uint32"), BLOCKED), ("max-plus", ("int8", "int8"), FLAT)],
)
def test_an_integers_extreme_stays_infinite(gpu, semiring, dtypes, choice):
    def extreme(dtype):
        return np.iinfo(dtype).max if semiring == "min-plus" else np.iinfo(dtype).min

    rng = np.random.default_rng(0)
    finite, values = rng.random((2, 33, 33)) < 0.15, rng.integers(0, 50, (2, 33, 33))
    arrays = [np.where(x, y, extreme(dtype)).astype(dtype) for x, y, dtype in zip(finite, values, dtypes)]
    best = np.min if semiring == "min-plus" else np.max
    allowed = finite[0][:, :, None] & finite[1]
    wanted = best(values[0][:, :, None] + values[1], 1, where=allowed, initial=extreme(dtypes[1]))
    job = Job("ik,kj->ij", product_expr(SEMIRINGS[semiring], dtypes, dtypes[1]), arrays)
    np.testing.assert_array_equal(run(gpu, job, choice), wanted)
