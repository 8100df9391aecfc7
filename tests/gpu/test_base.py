"""The generic kernels, in the ways that the conformance cases are too small to bring about."""

import random
from functools import partial

import numpy as np
import pytest

from triton_einsum.planner.options import KernelOptions
from triton_einsum.triton_kernels.base.members import generic_kernels

from ..support import assert_einsum, assert_with_some_conjugated, relative_error, samples, steps_of
from .float32 import HARD, PRODUCT, hard_pair
from .products import PAIRS, as_base, random_product


def forced(gpu, kernel, **fields):
    """An einsum whose products run on this generic kernel. All that it launches must be generic."""

    def einsum(equation, arrays, precision="full", **options):
        pick = partial(as_base, gpu.described, kernel, fields | {"precision": precision})
        got = gpu.on_base_set(equation, arrays, pick=pick, precision=precision, **options)
        members = generic_kernels(got.dtype.name, gpu.described, KernelOptions(precision))
        assert {x.variant() for x in gpu.launched} <= set(members)
        assert {"matmul": "product"}.get(kernel, kernel) in gpu.kernels()
        return got

    if kernel == "planes" and not gpu.described.fast_tf32:
        pytest.skip(f"{gpu.described.name} has no planes")
    return einsum


@pytest.mark.parametrize("seed", range(4 * len(PAIRS)))
def test_product_in_any_layout(gpu, seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 100)
    einsum = forced(gpu, "matmul", **rng.choice([{}, {}, {"transposes_output": True}, {"splits": 3}]))
    assert_with_some_conjugated(rng, einsum, equation, samples(shapes, PAIRS[seed % len(PAIRS)]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("equation", ["ik,jk->ij", "ik,jk->ji"])
def test_the_large_tile_on_operands_that_need_no_packing(gpu, equation, dtype):
    arrays = samples([(270, 136), (260, 136)], dtype)
    assert_einsum(forced(gpu, "matmul", large=True)(equation, arrays), equation, arrays)
    assert len(gpu.launched) == (1 if gpu.described.fast_tf32 or dtype != "float32" else 2)


@pytest.mark.parametrize(
    ("equation", "shapes", "dtypes"),
    [
        ("bik,bk,bkj->bij", [(2, 40, 70), (2, 70), (2, 70, 50)], "float32"),
        ("ik,kj,j,k->ji", [(40, 70), (70, 50), (50,), (70,)], "float64"),
        ("ik,kj,ji->ij", [(40, 70), (70, 50), (50, 40)], "complex64"),
    ],
)
@pytest.mark.parametrize("kernel", ["matmul", "multiply_sum"])
def test_fused_factors(gpu, equation, shapes, dtypes, kernel):
    assert len(steps_of(equation, shapes, dtypes)) == 1
    assert_with_some_conjugated(random.Random(1), forced(gpu, kernel), equation, samples(shapes, dtypes))


@pytest.mark.parametrize("kernel", ["matmul", "multiply_sum"])
def test_a_blend(gpu, kernel):
    equation, arrays = "ej,rij,xre->xei", samples([(301, 35), (3, 35, 35), (5, 3, 301)], "float64")
    assert_einsum(forced(gpu, kernel)(equation, arrays, path=[(0, 1), (0, 1)]), equation, arrays)
    assert sum(x.kernel.endswith("product") for x in gpu.launched) == (kernel == "matmul")  # not two steps


@pytest.mark.parametrize("dtype", ["float16", "complex64"])
def test_a_product_whose_scratch_holds_a_part_at_a_time(gpu, dtype):
    equation, shapes = "ki,kj->ij", [(600, 1001), (600, 40)]
    (step,), arrays = steps_of(equation, shapes, dtype), samples(shapes, dtype)
    got = gpu.on_base_set(equation, arrays, memory_limit=step.traffic * 3 // 2)
    assert_einsum(got, equation, arrays)
    assert sum(x.kernel.endswith("product") for x in gpu.launched) in (2, 4)


@pytest.mark.parametrize("seed", range(6))
def test_planes_in_any_layout(gpu, seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 100)
    arrays = samples(shapes, [("float32",) * 2, ("complex64",) * 2, ("float32", "complex64")][seed % 3])
    if seed >= 3:  # so that a tile is done again, from operands that were split where they lay
        arrays[0].flat[5] = np.inf if seed == 3 else 1e30
        arrays[1].flat[::2] = 0
    assert_with_some_conjugated(rng, forced(gpu, "planes", transposes_output=seed % 2 == 0), equation, arrays)


@pytest.mark.parametrize("kernel", ["matmul", "planes"])
@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(gpu, kernel, kind):
    a, b = hard_pair(kind)
    arrays = [a, np.asfortranarray(b)]  # one is read in place, and one is packed
    assert_einsum(forced(gpu, kernel)(PRODUCT, arrays), PRODUCT, arrays)


@pytest.mark.parametrize("kernel", ["matmul", "planes", "multiply_sum"])
def test_float32_errs_by_less_than_5e_7(gpu, kernel):
    if kernel == "matmul" and not gpu.described.fast_tf32:
        pytest.skip("plain multiply-adds keep one running sum")
    arrays = samples([(16, 4100), (4100, 9)])
    assert relative_error(forced(gpu, kernel)("ik,kj->ij", arrays), "ik,kj->ij", arrays) < 5e-7


def test_tf32_when_asked_for(gpu):
    arrays = samples([(64, 128)] * 2)
    assert (
        1e-5
        < relative_error(forced(gpu, "matmul")(PRODUCT, arrays, precision="fast"), PRODUCT, arrays)
        < 2e-3
    )


@pytest.mark.parametrize("dtype", ["float16", "complex64", "int8", "bool"])
@pytest.mark.parametrize("splits", [1, 5])
@pytest.mark.parametrize("large", [False, True], ids=["across terms", "along outputs"])
def test_long_sums_chained_and_split(gpu, dtype, splits, large):
    arrays = samples([(3, 47, 46), (46, 47)], dtype)
    einsum = forced(gpu, "multiply_sum", splits=splits, large=large)
    assert_einsum(einsum("ijk,kj->i", arrays), "ijk,kj->i", arrays)


def test_a_sum_over_many_modes(gpu):
    equation, arrays = "aibjckdlemfngohp,ponmlkji->hgfedcba", samples([[2] * 14 + [3, 3], [3] + [2] * 7])
    assert_einsum(forced(gpu, "multiply_sum")(equation, arrays), equation, arrays)
    assert gpu.launched[0].name.endswith("rank28")


@pytest.mark.parametrize("shape", [(50_001,), (13_000, 3), (3, 10_240), (2, 7000, 3)])
def test_a_copy_whose_long_mode_serves_both_sides_of_a_tile(gpu, shape):
    letters, (array,) = "abc"[: len(shape)], samples([shape], "complex64")
    got = gpu.on_base_set(f"{letters}->{letters[::-1]}", [array], conjugate=[0])
    assert got.tobytes() == array.T.conj().tobytes()
    assert sum(launch.grid[0] for launch in gpu.launched) * 64 * 64 < 3 * (2 * array.size)  # a third full
