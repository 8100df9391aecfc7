"""Gathers, scatters, cumulative sums and convolutions, as compiled kernels."""

import random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from triton_einsum import EinsumError

from ..programs import RandomIndexedProgram, assert_program, run_program
from ..support import assert_einsum, sample, samples, some
from .machine import REAL_GPU


def value_of(gpu, text, sizes=None, options=(), **inputs):
    (result,) = gpu.call(run_program, text, inputs, sizes=sizes, **dict(options)).values()
    return result


@pytest.mark.parametrize("seed", range(40) if REAL_GPU else some(range(12), 6))
def test_random_programs(gpu, seed):
    rng = random.Random(seed)
    for _ in range(3):  # few are refused
        made = RandomIndexedProgram(rng, ["float64", "complex128"][seed % 4 == 3], statements=2)
        try:
            results = gpu.call(run_program, made.text, made.inputs, made.outputs, sizes=made.sizes)
        except EinsumError:
            continue
        return assert_program(results, made.text, made.inputs, 1, 1e-9, made.sizes)
    pytest.fail("each program was refused")


@pytest.mark.parametrize(
    ("dtype", "bins", "columns"),
    some(
        [
            ("float32", 700, 5),
            ("int64", 3, 1),
            ("complex64", 70_000, 2),
            ("float16", 1, 40),
            ("bool", 9000, 1),
        ],
        3,
    ),
)
def test_a_scatter_adds_up_its_rows(gpu, dtype, bins, columns):
    """Half of the positions are equal, so one sum spans many threads and several launches."""
    rng = np.random.default_rng(0)
    ids = np.where(rng.random(5000) < 0.5, bins // 2, rng.integers(0, bins, 5000)).astype("int32")
    y, v = samples([(bins, columns), (5000, columns)], dtype)
    got, again = (value_of(gpu, "y[ids[t],c] += v[t,c]", y=y, v=v, ids=ids) for _ in range(2))
    assert got.tobytes() == again.tobytes()
    rows = [*range(20), bins // 2, bins - 1] if bins > 20 else list(range(bins))
    chosen = np.equal.outer(rows, [*ids, *rows]).astype(dtype)
    assert_einsum(got[rows], "bt,tc->bc", [chosen, np.concatenate([v, y[rows]])])
    np.testing.assert_array_equal(np.delete(got, ids, 0), np.delete(y, ids, 0))


def test_a_scatter_with_a_batch_and_two_computed_axes_repeats(gpu):
    rng = np.random.default_rng(0)
    inputs = {
        "u": sample((3, 9, 11), "float64"),
        "r": rng.integers(0, 9, (3, 400)),
        "c": rng.integers(0, 11, 400),
    }
    text = "u[b,r[b,t],c[t]] += u[b,r[b,t],0] / 8"
    assert_program(gpu.call(run_program, text, inputs, repeat=3), text, inputs, 3)
    assert sum(x.name.startswith("sort_count") for x in gpu.launched) <= 3  # one sort, of 3 digits


@pytest.mark.parametrize("text", ["y[t,c] = u[ids[t],c]", "u[ids[t],c] += 1"])
def test_nothing_is_touched_out_of_range(gpu, text):
    """The simulator checks every address, and would raise a DeviceError."""
    for position in (-1, 5, 2**40):
        with pytest.raises(EinsumError, match=f"reaches {position}$"):
            value_of(gpu, text, u=sample((5, 40)), ids=np.array([0, position, 4]))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    some([((70_000,), 0, "float32"), ((300, 50), 0, "int32"), ((9, 3000), 1, "complex128")], 2),
)
def test_cumulative_sums(gpu, shape, axis, dtype):
    indices, u = "ij"[: len(shape)], sample(shape, dtype)
    got = value_of(gpu, f"y[{','.join(indices)}] = cumsum(u[{','.join(indices)}], {indices[axis]})", u=u)
    wanted = u.cumsum(axis, np.result_type(u, np.int64))
    np.testing.assert_allclose(
        got, wanted, rtol=0, atol=(1e-6 if dtype == "float32" else 1e-13) * abs(wanted).max()
    )


WINDOWS = {  # the subscripts, and the same windows from NumPy's
    "plain": ("i+a,j+b", 3, np.s_[...]),
    "strided": ("2*i+a,2*j+b", 3, np.s_[:, :, ::2, ::2]),
    "dilated": ("i+2*a,j+2*b", 5, np.s_[..., ::2, ::2]),
    "flipped": ("i-a+2,j-b+2", 3, np.s_[..., ::-1, ::-1]),
}


@pytest.mark.parametrize(
    ("kind", "dtype"), some([(x, y) for y in ("float16", "float32", "float64") for x in WINDOWS], 7)
)
def test_a_convolution_stores_no_unfolded_copy(gpu, kind, dtype):
    subscripts, reach, taken = WINDOWS[kind]
    u, w = samples([(2, 32, 21, 23), (48, 32, 3, 3)], dtype)
    got = value_of(
        gpu, f"y[n,o,i,j] = u[n,c,{subscripts}] * w[o,c,a,b]", options={"specialize": "always"}, u=u, w=w
    )
    assert_einsum(got, "ncijab,ocab->noij", [sliding_window_view(u, (reach, reach), (2, 3))[taken], w])
    assert "matmul" in gpu.kernels()


def test_a_stencil_keeps_its_boundary_under_a_limit(gpu):
    text, inputs = (
        "u[i,j] += (u[i-1,j] + u[i+1,j] + u[i,j-1] + u[i,j+1]) / 4 - u[i,j]",
        {"u": sample((66, 70))},
    )
    assert_program(gpu.call(run_program, text, inputs, repeat=2, memory_limit=40_000), text, inputs, 2, 1e-6)
