"""Every way in which a step can run gives the right result, whether or not it is the default at this size."""

import random

import numpy as np
import pytest

from triton_einsum.planner.dtypes import DTYPES
from triton_einsum.runtime.dtypes import numpy_dtype
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.gpu import DESCRIBED

from ..support import assert_einsum, run_on, sample, samples
from .strict import StrictDevice

PAIRS = [
    ("float32", "float32"),
    ("float64", "float64"),
    ("float16", "float16"),
    ("bfloat16", "int8"),
    ("complex64", "complex64"),
    ("complex128", "complex128"),
    ("complex64", "float32"),
    ("float64", "complex128"),
    ("int16", "float32"),
]


def random_product(rng, longest):
    """Modes in any order: up to two of batch, and one to three of each other kind."""
    extent = {}
    for group, most in (("ab", 4), ("ijk", longest), ("mno", longest), ("xyz", longest)):
        room = most
        for label in group[: rng.randint(group != "ab", len(group))]:
            extent[label] = rng.choice([n for n in (2, 3, 4, 6, 8, 9, 12, 16, 20, 33) if n <= max(room, 2)])
            room //= extent[label]
    terms = [
        "".join(rng.sample(x := [c for c in group if c in extent], len(x)))
        for group in ("abijkxyz", "abmnoxyz", "abijkmno")
    ]
    return f"{terms[0]},{terms[1]}->{terms[2]}", [[extent[c] for c in term] for term in terms[:2]]


def check(device, equation, arrays, rng):
    conjugate = [i for i, x in enumerate(arrays) if x.dtype.kind == "c" and rng.random() < 0.5]
    got = run_on(device, equation, arrays, conjugate)
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])


def forced(choice):
    """A device on which every product runs this way."""

    def pick(step, default):
        if len(step.operands) < 2:
            return default
        method = choice.method or ("split3" if step.compute == "float32" else "native")
        return choice._replace(method=method, rounds=choice.rounds if step.groups.batch else 1)

    return StrictDevice(pick=pick)


@pytest.mark.parametrize("seed", range(72))
def test_matmul_with_any_packing_split_and_swap(seed):
    rng = random.Random(seed)
    equation, shapes = random_product(rng, 100)
    swap, rows, columns, relay = (rng.random() < 0.4 for _ in range(4))
    shares = 1 if relay else rng.choice([1, 1, 3])
    tile = Tile(rng.choice([64, 128]), rng.choice([32, 128]), rng.choice([32, 64]), 4)
    device = forced(Choice("matmul", tile, shares, "", swap, (rows, columns), relay, rng.choice([1, 1, 2])))
    check(device, equation, samples(shapes, PAIRS[seed % len(PAIRS)]), rng)
    assert "matmul" in device.names()


@pytest.mark.parametrize("seed", range(16))
def test_planes_in_any_layout(seed):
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
    check(device := forced(choice), equation, arrays, rng)
    assert "planes" in device.names()


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ik,kj->ij", [(136, 72), (72, 200)]),
        ("bki,bjk->bji", [(2, 72, 40), (2, 136, 72)]),
        ("bqhd,bkhd->bhqk", [(2, 40, 3, 16), (2, 24, 3, 16)]),
    ],
)
def test_tma(equation, shapes):
    arrays = samples(shapes, "bfloat16")
    assert_einsum(run_on(forced(Choice("tma", Tile(128, 128, 64, 4, 3))), equation, arrays), equation, arrays)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_stores_are_reordered_where_the_fastest_modes_differ(dtype):
    equation, arrays = "akbc,jk->cjba", samples([(16, 20, 2, 32), (24, 20)], dtype)
    arrays[0][3, 4, 1, 5] = np.inf
    device = forced(Choice("matmul", Tile(256, 32, 32, 4)))
    assert_einsum(run_on(device, equation, arrays), equation, arrays)
    assert device.launched[-1].arguments[2].mixed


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
def test_apply(equation, shapes, dtypes):
    for seed in range(3):
        check(device := StrictDevice(), equation, samples(shapes, dtypes), random.Random(seed))
        assert device.names() == {"apply"}


@pytest.mark.parametrize("dtype", ["float32", "complex64", "float16", "int8", "bool"])
@pytest.mark.parametrize(("shares", "terms"), [(1, 2), (5, 8)])
def test_long_sums_chained_and_split(dtype, shares, terms):
    device = StrictDevice(pick=lambda _, choice: choice._replace(tile=Tile(4, 1, terms, 1), shares=shares))
    arrays = samples([(3, 17, 16), (16, 17)], dtype)
    assert_einsum(run_on(device, "ijk,kj->i", arrays), "ijk,kj->i", arrays)
    assert ("combine" in device.names()) == (shares > 1)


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
def test_scalings_are_fused(equation, shapes, dtype):
    device, arrays = StrictDevice(), samples(shapes, dtype)
    assert_einsum(run_on(device, equation, arrays), equation, arrays)
    assert len(device.launched) == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposes_keep_every_bit(dtype):
    rng, kind = random.Random(dtype), numpy_dtype(dtype)
    for shape in ([70, 3, 45], [2] * 9, [5, 33, 4, 3]):
        raw = np.random.default_rng(0).integers(
            0, 2 if dtype == "bool" else 256, [*shape, kind.itemsize], np.uint8
        )
        array, order = raw.view(kind)[..., 0], rng.sample(range(len(shape)), len(shape))
        letters = "abcdefghi"[: len(shape)]
        got = run_on(StrictDevice(), f"{letters}->{''.join(letters[i] for i in order)}", [array])
        assert got.tobytes() == array.transpose(order).tobytes()


def test_graphics_cards_multiply_float32_plainly():
    device, arrays = StrictDevice(DESCRIBED["sm_89"]), samples([(150, 70), (70, 40)])
    assert_einsum(run_on(device, "ij,jk->ik", arrays), "ij,jk->ik", arrays)
    assert "ieee" in device.launched[-1].arguments
