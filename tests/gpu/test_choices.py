"""Every way in which a step can run gives the right result, whether or not it is the default at this size."""

import random
from functools import partial

import numpy as np
import pytest

from triton_einsum.planner.dtypes import DTYPES
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.lowering import candidates

from ..support import (
    assert_einsum,
    assert_with_some_conjugated,
    relative_error,
    sample,
    samples,
    some,
    steps_of,
)
from .jobs import start_compiling
from .machine import REAL_GPU
from .products import PAIRS, random_matmul, random_product


@pytest.mark.parametrize("seed", range(72) if REAL_GPU else some(range(72), every=5))
def test_matmul_with_any_packing_split_and_swap(gpu, seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 100)
    forced = partial(gpu.einsum, choice=random_matmul(rng))
    assert_with_some_conjugated(rng, forced, equation, samples(shapes, PAIRS[seed % len(PAIRS)]))
    assert "matmul" in gpu.kernels()


@pytest.mark.parametrize("seed", range(16) if REAL_GPU else some(range(16), every=3))
def test_planes_in_any_layout(gpu, seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 60)
    dtypes = [("float32",) * 2, ("complex64",) * 2, ("complex64", "float32"), ("float32", "complex64")][
        seed % 4
    ]
    choice = Choice(
        "planes", Tile(64, 64, 64, 4), 1, "split3", rng.random() < 0.5, (True, True), rng.random() < 0.3
    )
    arrays = samples(shapes, dtypes)
    if seed >= 12:  # beyond the planes, so that the second launch has work
        arrays[0] *= np.float32(2) ** sample(shapes[0], "int8") ** 2
    assert_with_some_conjugated(rng, partial(gpu.einsum, choice=choice), equation, arrays)
    assert "planes" in gpu.kernels()


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ik,kj->ij", [(136, 72), (72, 200)]),
        ("bki,bjk->bji", [(2, 72, 40), (2, 136, 72)]),
        ("bqhd,bkhd->bhqk", [(2, 40, 3, 16), (2, 24, 3, 16)]),
    ],
)
def test_tma(gpu, equation, shapes):
    if not gpu.described.model.tma:
        pytest.skip(f"{gpu.described.name} has no TMA")
    arrays = samples(shapes, "bfloat16")
    assert_einsum(gpu.einsum(equation, arrays, Choice("tma", Tile(128, 128, 64, 4, 3))), equation, arrays)
    assert "tma" in gpu.kernels()


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_stores_are_reordered_where_the_fastest_modes_differ(gpu, dtype):
    equation, arrays = "akbc,jk->cjba", samples([(16, 20, 2, 32), (24, 20)], dtype)
    arrays[0][3, 4, 1, 5] = np.inf
    assert_einsum(gpu.einsum(equation, arrays, Choice("matmul", Tile(256, 32, 32, 4))), equation, arrays)
    assert any(getattr(argument, "mixed", False) for argument in gpu.launched[-1].arguments)


@pytest.mark.parametrize(
    ("equation", "shapes", "dtypes"),
    [
        ("ji,ai->aj", [(2, 2), (300, 2)], ["complex64"] * 2),
        ("CDbd,abcde->aCcDe", [(2,) * 4, (3, 2, 9, 2, 12)], ["complex128"] * 2),
        ("aib,ji->ajb", [(20, 2, 32), (2, 2)], ["complex64", "float32"]),
        ("aib,ji->ajb", [(20, 4, 32), (4, 4)], ["float32", "complex64"]),
        ("bpi,bij->bpj", [(2, 1100, 3), (2, 3, 3)], ["float32"] * 2),
        ("pi,ij->jp", [(500, 8), (8, 5)], ["bfloat16"] * 2),
    ],
)
def test_apply(gpu, equation, shapes, dtypes):
    for seed in range(3):
        assert_with_some_conjugated(random.Random(seed), gpu.einsum, equation, samples(shapes, dtypes))
        assert gpu.kernels() == {"apply"}


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16", "int8", "bool"])
@pytest.mark.parametrize(("splits", "terms"), [(1, 2), (5, 8)])
def test_long_sums_chained_and_split(gpu, dtype, splits, terms):
    choice = Choice("multiply_sum", Tile(4, 1, terms, 1), splits)
    arrays = samples([(3, 17, 16), (16, 17)], dtype)
    assert_einsum(gpu.einsum("ijk,kj->i", arrays, choice), "ijk,kj->i", arrays)
    assert any(launch.name.startswith("combine") for launch in gpu.launched) == (splits > 1)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bik,bk,bkj->bij", [(2, 40, 70), (2, 70), (2, 70, 50)]),
        ("ik,kj,ij->ij", [(40, 70), (70, 50), (40, 50)]),
        ("ik,kj,j,k->ji", [(40, 70), (70, 50), (50,), (70,)]),
        ("ij,ij,j->i", [(40, 70), (40, 70), (70,)]),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_scalings_are_fused(gpu, equation, shapes, dtype):
    arrays = samples(shapes, dtype)
    assert_einsum(gpu.einsum(equation, arrays), equation, arrays)
    assert len(steps_of(equation, shapes, dtype)) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("base", [False, True], ids=["specialised", "base"])
def test_transposes_keep_every_bit(gpu, dtype, base):
    rng, kind = random.Random(dtype), numpy_dtype(dtype)
    einsum = gpu.on_base_set if base else gpu.einsum
    for shape in ([70, 3, 45], [2] * 9, [5, 33, 4, 3]):
        raw = np.random.default_rng(0).integers(
            0, 2 if dtype == "bool" else 256, [*shape, kind.itemsize], np.uint8
        )
        array, order = raw.view(kind)[..., 0], rng.sample(range(len(shape)), len(shape))
        letters = "abcdefghi"[: len(shape)]
        got = einsum(f"{letters}->{''.join(letters[i] for i in order)}", [array])
        assert got.tobytes() == array.transpose(order).tobytes()


# Each with its shapes on a GPU, where tiles must be many, then on the simulator and the dtype to try there.
TUNED = {
    "bij,bjk->bik": ([(2, 1024, 520), (2, 520, 768)], [(2, 256, 136), (2, 136, 192)], "float16"),
    "ij,jk->ki": ([(1023, 517), (517, 769)], [(255, 133), (133, 193)], "float32"),
    "akbc,jk->cjba": ([(48, 36, 20, 48), (24, 36)], [(16, 36, 5, 48), (24, 36)], "float64"),
    "ikc,jkc->ijc": ([(160, 136, 24)] * 2, [(40, 72, 24)] * 2, "complex64"),
    "lki,kjl->ji": ([(96, 90, 70), (90, 60, 96)], [(24, 30, 70), (30, 60, 24)], "float16"),
    "aib,ji->ajb": ([(500, 2, 512), (2, 2)], [(20, 2, 128), (2, 2)], "complex64"),
}


def one_of_each_kind(choices):
    """The first choice with each kernel, the first with a split sum, the first with a pack, and so on."""
    first = {}
    for choice in choices:
        traits = {
            "kernel": choice.kernel,
            "split": choice.splits > 1,
            "pack": any(choice.pack),
            "relay": choice.transposes_output,
        }
        for trait in traits.items():
            first.setdefault(trait, choice)
    return list(dict.fromkeys(first.values()))


@pytest.mark.parametrize(
    ("equation", "dtype"),
    [
        (equation, dtype)
        for equation, (*_, simulated_dtype) in TUNED.items()
        for dtype in (["float16", "float32", "float64", "complex64"] if REAL_GPU else [simulated_dtype])
    ],
)
def test_candidates_for_tuning(gpu, equation, dtype):
    shapes = TUNED[equation][0 if REAL_GPU else 1]
    (step,), arrays = steps_of(equation, shapes, dtype), samples(shapes, dtype)
    choices = candidates(step, gpu.described, DEFAULT_KERNELS, step.scratch_limit)
    if not REAL_GPU:
        choices = one_of_each_kind(choices)
    bound = {"float16": 5e-4, "float64": 1e-14}.get(dtype, 5e-7 if gpu.described.fast_tf32 else 3e-6)
    gpu.call(start_compiling, step, choices)
    for choice in choices:
        assert relative_error(gpu.einsum(equation, arrays, choice), equation, arrays) < bound, choice


@pytest.mark.parametrize("equation", ["ik,kj->ij", "ik,kj->ji", "ki,jk->ij"])
@pytest.mark.parametrize("dtypes", [("complex64", "float32"), ("float32", "complex64"), ("complex64",) * 2])
def test_conjugated_products_of_many_tiles(gpu, equation, dtypes):
    arrays = samples([(1024, 1024) if REAL_GPU else (160, 160)] * 2, dtypes)
    got = gpu.einsum(equation, arrays, conjugate=[i for i, x in enumerate(arrays) if x.dtype.kind == "c"])
    assert relative_error(got, equation, [x.conj() for x in arrays]) < 2e-6
