"""Each elementwise function is within a few ulps over a float's whole range, and right at its edges."""

import math
from itertools import product

import numpy as np
import pytest

from ..kernels.map_reduce_steps import Job, expr_of, run_step
from ..support import some

ULPS = 4  # of a real result, or of a complex one's larger half
COUNT = 3000
COMPLEX = ["complex64", "complex128"]


def numbers(dtype, seed):
    """Every pair of edges, as the halves of complex numbers or as two seeds' reals, and then random ones."""
    rng, limits = np.random.default_rng(seed), np.finfo(dtype)
    edges = [
        0,
        limits.smallest_subnormal,
        limits.tiny,
        0.5,
        1,
        2,
        3,
        np.log(limits.max) + 0.2,
        2.05 * np.log(limits.max),  # whose exp is finite only beside a subnormal sine
        limits.max * 0.9,
    ]
    pairs = np.array(list(product([*edges, *-np.array(edges, float), np.inf, -np.inf, np.nan], repeat=2)))
    exponents = rng.uniform(np.log2(limits.smallest_subnormal), limits.maxexp - 1, (COUNT, 2))
    angles = rng.uniform(-np.pi, np.pi, COUNT)
    near_the_circle = np.stack([np.cos(angles), np.sin(angles)], 1) * rng.uniform(0.999, 1.001, (COUNT, 1))
    parts = [
        pairs,
        rng.choice([-1, 1], (COUNT, 2)) * 2**exponents,
        rng.normal(0, 8, (COUNT, 2)),
        near_the_circle,
    ]
    both = np.concatenate(parts).astype(limits.dtype)
    return both.view(dtype)[:, 0].copy() if np.dtype(dtype).kind == "c" else both[:, seed].copy()


def edges(dtype):
    """The numbers above that are made of edges alone."""
    return numbers(dtype, 0)[: -3 * COUNT]


def computed(gpu, text, arrays):
    job = Job(",".join("i" * len(arrays)) + "->i", expr_of(text, arrays[0].dtype.name), arrays)
    return gpu.call(run_step, *job.arguments())


def assert_close(got, wanted, ulps=ULPS, signed=np.True_):
    """`wanted` may have more bits. Each half is judged on its own, and a zero's sign counts."""
    limits = np.finfo(got.dtype)
    rounded = wanted.astype(got.dtype)
    size = np.maximum(*(np.nan_to_num(abs(x), nan=0, posinf=0) for x in (wanted.real, wanted.imag)))
    bound = ulps * np.maximum(limits.eps * size, limits.smallest_subnormal)
    right = np.full(got.shape, True)
    for g, w, r in ((x(got), x(wanted), x(rounded)) for x in (np.real, np.imag)):
        right &= (np.isfinite(r) & (abs(g - w) <= bound)) | (g == r) | (np.isnan(g) & np.isnan(r))
        right &= ~signed | (w != 0) | (g != 0) | (np.signbit(g) == np.signbit(w))
    assert right.all(), f"at {np.flatnonzero(~right)[:9]}: {got[~right][:9]} for {rounded[~right][:9]}"


@pytest.fixture(autouse=True)
def quietly():
    with np.errstate(all="ignore"):
        yield


REAL = {
    "exp(a)": np.exp,
    "log(a)": np.log,
    "sqrt(a)": np.sqrt,
    "tanh(a)": np.tanh,
    "sin(a)": np.sin,
    "cos(a)": np.cos,
    "log1p(a)": np.log1p,
    "expm1(a)": np.expm1,
    "erf(a)": lambda a: np.vectorize(math.erf)(a.astype(float)),
    "sigmoid(a)": lambda a: np.exp(np.minimum(a, 0)) / (1 + np.exp(-abs(a))),
    "-a": np.negative,
    "a ** 3": lambda a: a**3,
    "a ** -2": lambda a: np.power(a, -2),
    "a ** -0.5": lambda a: np.power(a, -0.5),
    "a ** 0": lambda a: np.power(a, 0),
    "a / b": np.divide,
    "a ** b": np.power,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("text", REAL)
def test_real(gpu, text, dtype):
    arrays = [numbers(dtype, seed) for seed in range(1 + ("b" in text))]
    assert_close(computed(gpu, text, arrays), REAL[text](*(x.astype(np.longdouble) for x in arrays)))


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "abs"])
def test_complex(gpu, name, dtype):
    z = numbers(dtype, 0)
    is_unsigned = np.isinf(z.real) & ~np.isfinite(z.imag)  # C leaves the signs of these results' zeros open
    wanted = getattr(np, name)(z.astype(np.clongdouble))
    assert_close(computed(gpu, f"{name}(a)", [z]), wanted, signed=~is_unsigned)


EXACT = {
    "floor(a)": np.floor,
    "ceil(a)": np.ceil,
    "round(a)": np.round,
    "sign(a)": np.sign,
    "a // b": np.floor_divide,
    "a % b": np.remainder,
}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "uint32"])
@pytest.mark.parametrize("text", EXACT)
def test_rounding_and_division_are_numpys_to_the_bit(gpu, text, dtype):
    if dtype.startswith("float"):
        arrays = [numbers(dtype, seed) for seed in range(2)]
    else:
        limits = np.iinfo(dtype)
        values = [x for x in (limits.min, -7, -2, -1, 0, 1, 2, 7, limits.max) if x >= limits.min]
        arrays = list(np.array(list(product(values, repeat=2)), dtype).T.copy())
    arrays = arrays[: 1 + ("b" in text)]
    got, wanted = computed(gpu, text, arrays), EXACT[text](*arrays)
    np.testing.assert_array_equal(got, wanted)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))


@pytest.mark.parametrize("dtype", COMPLEX)
@pytest.mark.parametrize("name", ["sin", "cos"])
def test_complex_sines(gpu, name, dtype):
    z = numbers(dtype, 0)
    z = z[np.isfinite(z)]
    wanted = getattr(np, name)(z.astype(np.clongdouble))
    assert_close(computed(gpu, f"{name}(a)", [z]), wanted, signed=np.False_)


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_division_is_numpys(gpu, dtype):
    z = numbers(dtype, 0)
    w = np.random.default_rng(0).permutation(z)
    every_pair = np.meshgrid(edges(dtype), edges(dtype)[::7])
    z, w = (np.concatenate([x, more.ravel()]) for x, more in zip((z, w), every_pair))
    assert_close(computed(gpu, "a / b", [z, w]), z / w, ulps=2)


def assert_power(got, z, w):
    """Compare with `numpy.power` in the same dtype, whose overflows decide where a half is inf or NaN."""
    wanted = np.power(z, w)
    # NumPy overflows on the way to a negative power of a huge number. We do not, and nor does long double.
    overflowed = np.isnan(wanted) & np.isfinite(z) & (abs(z) > 1) & (w.real < 0)
    wanted = np.where(overflowed, np.power(z.astype(np.clongdouble), w), wanted)
    # exp(w * log(z)) magnifies the logarithm's rounding by the size of its argument.
    magnified = np.nan_to_num(abs(w * np.log(z.astype(np.clongdouble))), nan=0, posinf=0)
    is_whole = (w.imag == 0) & (w.real == np.round(w.real))
    ulps = ULPS * (1 + np.where(is_whole, abs(np.nan_to_num(w.real, posinf=0, neginf=0)), magnified))
    assert_close(got, wanted, ulps, signed=np.False_)


@pytest.mark.parametrize(
    ("exponent", "dtype"),
    [(-2, "complex64"), (-0.5, "complex128"), *some(product([0.5, 3, 4, -1, 2.5], COMPLEX), every=5)],
)
def test_complex_constant_powers_at_the_edges(gpu, exponent, dtype):
    z = edges(dtype)
    assert_power(computed(gpu, f"a ** {exponent}", [z]), z, np.full_like(z, exponent))


@pytest.mark.parametrize("dtype", COMPLEX)
def test_complex_powers_at_the_edges(gpu, dtype):
    exponents = [0, 1, 2, 3, 4, 7, -1, -2, -5, 0.3, -0.3, 0.3 + 0.2j, np.inf, -np.inf, np.nan]
    z, w = (x.ravel() for x in np.meshgrid(edges(dtype), np.array(exponents, dtype)))
    assert_power(computed(gpu, "a ** b", [z, w]), z, w)


def test_complex_powers_of_zero_and_on_the_cut(gpu):
    z = np.array([0, 0, 0, 0, np.nan, -4, complex(-4, -0.0), 1 + 2j])
    w = np.array([0, 2.5, 1 + 1j, -1, 0, 0.5, 0.5, 0.3 - 1j])
    np.testing.assert_allclose(computed(gpu, "a ** b", [z, w]), np.power(z, w), rtol=1e-15, atol=1e-15)
    np.testing.assert_array_equal(computed(gpu, "a ** 3", [z[5:]]), [-64, -64, -11 - 2j])


@pytest.mark.parametrize("dtype", ["int8", "uint64"])
def test_integer_powers_wrap(gpu, dtype):
    pairs = np.array(list(product([-128, -3, -1, 0, 1, 2, 7, 127], repeat=2))).astype(dtype)
    wanted = [pow(int(x), int(n), 1 << 64) if n >= 0 or abs(int(x)) == 1 else 0 for x, n in pairs]
    got = computed(gpu, "a ** b", [pairs[:, 0], pairs[:, 1]])
    np.testing.assert_array_equal(got, np.array(wanted, np.uint64).astype(dtype))
