"""The ways of running a step that only certain sizes and layouts bring about."""

import random
from functools import partial

import numpy as np
import pytest

from triton_einsum.triton_kernels.choice import Choice, Tile

from ..support import assert_einsum, assert_with_some_conjugated, samples, some, steps_of
from .products import PAIRS

BOTH = True, True


def launched_names(gpu):
    return [launch.name.partition("_")[0] for launch in gpu.launched]


def tiling_of(launch):
    return next(x for x in launch.arguments if hasattr(x, "index_type"))


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,jk->ik", [(511, 19), (19, 127)]),
        ("ij,jk->ik", [(512, 19), (19, 128 + 2)]),
        ("bji,bkj->bik", [(3, 24, 509), (3, 97, 24)]),
    ],
)
def test_rows_of_odd_length_are_stored_from_skewed_tiles(gpu, equation, shapes):
    arrays, choice = samples(shapes, "bfloat16"), Choice("matmul", Tile(64, 32, 32, 4), pack=BOTH)
    assert_einsum(gpu.einsum(equation, arrays, choice), equation, arrays)
    assert tiling_of(gpu.launched[-1]).skew == 8


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype", "names"),
    [
        ("ij,jk->ik", [(70, 45), (45, 33)], "float16", ["pack", "pack", "matmul"]),
        ("iab,akb->ik", [(70, 3, 5), (3, 33, 5)], "float64", ["pack", "pack", "pad", "matmul"]),
        ("ijc,jkc->ikc", [(20, 37, 40), (37, 20, 40)], "complex64", ["pack", "pack", "matmul"]),
        ("iab,kba->ik", [(20, 35, 37), (20, 37, 35)], "float32", ["pack", "pack", "pad", "matmul"]),
    ],
)
def test_a_pack_writes_its_own_padding_where_it_can(gpu, equation, shapes, dtype, names):
    arrays, choice = samples(shapes, dtype), Choice("matmul", Tile(64, 32, 32, 4), pack=BOTH)
    assert_einsum(gpu.einsum(equation, arrays, choice), equation, arrays)
    assert launched_names(gpu) == names


@pytest.mark.parametrize(
    "dtypes", [("float32",) * 2, ("complex64",) * 2, ("float32", "complex64"), ("int16", "float32")]
)
def test_columns_packed_for_plain_multiply_adds(gpu, dtypes):
    choice = Choice("matmul", Tile(32, 32, 16, 4, 2), method="ieee", pack=(False, True))
    arrays = samples([(2, 50, 37), (3, 2, 7, 37)], dtypes)
    for seed in range(2):
        assert_with_some_conjugated(
            random.Random(seed), partial(gpu.einsum, choice=choice), "bij,kblj->bikl", arrays
        )


@pytest.mark.parametrize("dtypes", PAIRS, ids="-".join)
def test_lanes(gpu, dtypes):
    rng, narrow = (
        random.Random(str(dtypes)),
        all(x.startswith(("float16", "bf", "int", "float32")) for x in dtypes),
    )
    choice = Choice("lanes", Tile(16, 2, 64 if narrow else 32, 2))
    equation, shapes = rng.choice(
        [
            ("oix,bix->box", [(19, 5, 70), (3, 5, 70)]),
            ("yiopx,ibyx->pybox", [(2, 7, 5, 3, 18), (7, 3, 2, 18)]),
        ]
    )
    assert_with_some_conjugated(rng, partial(gpu.einsum, choice=choice), equation, samples(shapes, dtypes))
    assert gpu.kernels() == {"lanes"}


@pytest.mark.parametrize("dtype", some(["float64", "complex128", "float16"], every=3))
def test_a_long_sum_with_a_fast_batch_is_split(gpu, dtype):
    """The last split is shorter than the others, and the rows and the batch end within a tile."""
    choice = Choice("lanes", Tile(4, 2, 64 if dtype == "float16" else 32, 1), splits=7)
    equation, arrays = "ikb,kjb->ijb", samples([(5, 300, 19), (300, 2, 19)], dtype)
    assert_with_some_conjugated(random.Random(1), partial(gpu.einsum, choice=choice), equation, arrays)
    assert launched_names(gpu) == ["lanes", "combine"] and gpu.launched[0].grid == (2, 7)


def test_a_spectral_layer_needs_one_launch(gpu):
    on_tensor_cores = gpu.described.fast_tf32 and gpu.described.rearranges_in_registers
    equation, arrays = "bixy,ioxy->boxy", samples([(8, 16, 30, 30), (16, 20, 30, 30)], "complex64")
    assert_einsum(gpu.einsum(equation, arrays), equation, arrays)
    assert launched_names(gpu) == ["warps" if on_tensor_cores else "lanes"]


@pytest.mark.parametrize(
    ("equation", "shapes", "dtypes"),
    [
        ("eri,xre->xei", [(41, 3, 35), (3, 3, 41)], ["float64"] * 2),
        ("bji,bpi->bpj", [(30, 2, 2), (30, 20, 2)], ["complex64"] * 2),
        ("abpi,baij->abpj", [(3, 5, 100, 4), (5, 3, 4, 3)], ["bfloat16"] * 2),
    ],
)
def test_tiny_matrices_that_change_every_few_rows(gpu, equation, shapes, dtypes):
    assert_with_some_conjugated(random.Random(1), gpu.einsum, equation, samples(shapes, dtypes))
    assert gpu.kernels() == {"apply"} and tiling_of(gpu.launched[0]).folded


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize(
    "dtypes",
    [("complex64",) * 3, ("complex128", "float64", "complex128"), ("complex64", "complex64", "float32")],
    ids="-".join,
)
def test_a_complex_product_is_scaled_as_it_is_stored(gpu, dtypes, swap):
    equation, shapes = "ik,kj,ji->ij", [(40, 70), (70, 50), (50, 40)]
    arrays = samples(shapes, dtypes)
    arrays[0][3, 5] = 1e36  # split3 overflows on this, and repairs its tile
    (step,) = steps_of(equation, shapes, dtypes)
    choice, conjugate = (
        Choice("matmul", Tile(64, 32, 32, 4), swap=swap),
        [2] if "complex" in dtypes[2] else [],
    )
    got = gpu.einsum(equation, arrays, choice, conjugate=conjugate)
    assert_einsum(got, equation, [*arrays[:2], np.conj(arrays[2])])
    assert len(step.operands) == 3 and launched_names(gpu) == ["matmul"]


@pytest.mark.parametrize("dtypes", [("float64",) * 2, ("float32", "complex64")])
def test_a_scattered_factor_of_a_sum_is_packed(gpu, dtypes):
    choice = Choice("multiply_sum", Tile(4, 1, 64, 4), 2, pack=(False, True))
    equation, arrays = "pij,ji->p", samples([(9, 20, 30), (30, 20)], dtypes)
    got = gpu.einsum(equation, arrays, choice, conjugate=[1] if dtypes[1] == "complex64" else [])
    assert_einsum(got, equation, [arrays[0], arrays[1].conj()])
    assert launched_names(gpu) == ["pack", "multiply", "combine"]


def test_rows_that_are_cast_as_they_load(gpu):
    arrays, choice = (
        samples([(70, 320), (320, 40)], ["int8", "float16"]),
        Choice("matmul", Tile(64, 32, 64, 4, 3)),
    )
    assert_einsum(gpu.einsum("ij,jk->ik", arrays, choice), "ij,jk->ik", arrays)
    assert tiling_of(gpu.launched[0]).waits == (gpu.described.capability == 90)


@pytest.mark.parametrize(
    ("equation", "shapes", "dtypes", "splits"),
    [
        ("bij,bj->bi", [(3, 61, 70), (3, 70)], ["float32"] * 2, 1),
        ("abji,baj->iab", [(2, 3, 64, 60), (3, 2, 64)], ["complex64"] * 2, 2),
        ("bij,b,bj->bi", [(3, 64, 70), (3,), (3, 70)], ["float64", "float64", "complex128"], 1),
    ],
)
def test_a_block_of_a_batched_matrix_vector_product_loads_one_vector(gpu, equation, shapes, dtypes, splits):
    choice = Choice("multiply_sum", Tile(32, 1, 32, 4), splits)
    einsum = partial(gpu.einsum, choice=choice)
    assert_with_some_conjugated(random.Random(2), einsum, equation, samples(shapes, dtypes))
    batched = [x for x in gpu.launched if tiling_of(x).tiles]
    assert batched and all(not any(view.axes[1].used for view in x.arguments[0][1:]) for x in batched)


@pytest.mark.parametrize(
    ("factor", "shape", "dtype"),
    [
        ("k", (70,), "float32"),
        ("bi", (2, 40), "float32"),
        ("j", (50,), "float64"),
        ("b", (2,), "bfloat16"),
        ("i", (40,), "complex64"),
        ("", (), "complex64"),
    ],
)
def test_a_factor_that_lacks_a_side_of_the_tile_is_loaded_as_a_vector(gpu, factor, shape, dtype):
    equation, arrays = f"bik,bkj,{factor}->bij", samples([(2, 40, 70), (2, 70, 50), shape], dtype)
    arrays[0][1, 3, 5] = np.inf if dtype == "float32" else 1  # so that split3's repair loads the factor too
    einsum = partial(gpu.einsum, choice=Choice("matmul", Tile(64, 32, 32, 4)))
    assert_with_some_conjugated(random.Random(3), einsum, equation, arrays)
    a, b, output, *_ = gpu.launched[0].arguments
    (view,) = (*a[1:], *b[1:], *output.views[1:])
    assert not all(axis.used for axis in view.axes)
