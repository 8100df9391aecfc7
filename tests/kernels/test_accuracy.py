"""float32 on tensor cores stays as accurate as float32. The interpreter drops the bits that TF32 drops."""

import numpy as np
import pytest

from triton_einsum.triton_kernels.choice import Choice, Tile

from ..support import assert_einsum, run_on, samples
from .strict import StrictDevice

TILE = Tile(64, 64, 64, 4)
METHODS = {
    "split3": Choice("matmul", TILE, 1, "split3"),
    "split sum": Choice("matmul", TILE, 2, "split3"),
    "planes": Choice("planes", TILE, 1, "split3", False, (True, True)),
}
K = 128
GRADE = np.logspace(-18, 18, K)


def with_holes(x):
    x[3, 5], x[9, 70], x[9, 71], x[40, 2] = np.inf, np.inf, -np.inf, np.nan
    return x


def one_giant(x):
    x[:, 0] = 1e12
    return x


# Each turns two arrays of normal values, of shape (rows, K), into a hard pair.
HARD = {
    "rows graded": lambda a, b: (a * GRADE[:64, None], b * GRADE[64:, None]),
    "graded against each other": lambda a, b: (a * GRADE, b / GRADE),
    "graded alike": lambda a, b: (a * GRADE**0.5, b * GRADE**0.5),
    "a giant meets zeros": lambda a, b: (one_giant(a), b * (np.arange(K) > 0)),
    "huge": lambda a, b: (a * 5e37, b * 1e-3),
    "overflowing": lambda a, b: (abs(a) * 1e30, abs(b) * 1e30),
    "tiny": lambda a, b: (a * 1e-36, b * 1e30),
    "subnormal": lambda a, b: (a * 1e-42, b * 1e35),
    "non-finite": lambda a, b: (with_holes(a), b),
    "sparse": lambda a, b: (a * (a > 1.5) * GRADE**0.3, b * (b > 1.5) / GRADE**0.3),
}


def product(choice, a, b, precision="full"):
    device = StrictDevice(pick=choice and (lambda *_: choice))
    return run_on(device, "ik,jk->ij", [a, b], precision=precision), device


def relative_error(got, a, b):
    wanted = a.astype(float) @ b.astype(float).T
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def flags_of(device):
    (launch,) = (x for x in device.launched if x.kernel == "planes.planes")
    return device.held[launch.arguments[4].slot].owner[: 4 * launch.grid[0]].view(np.int32).tolist()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(method, kind):
    arrays = [x.astype("float32") for x in HARD[kind](*samples([(64, K)] * 2, "float64"))]
    assert_einsum(product(METHODS[method], *arrays)[0], "ik,jk->ij", arrays)


@pytest.mark.parametrize("method", METHODS)
def test_ordinary_inputs_err_by_less_than_5e_7(method):
    a, b = samples([(64, 512)] * 2)
    assert relative_error(product(METHODS[method], a, b)[0], a, b) < 5e-7


def test_tf32_only_when_asked_for():
    a, b = samples([(64, K)] * 2)
    assert relative_error(product(None, a, b)[0], a, b) < 5e-7
    assert 1e-5 < relative_error(product(None, a, b, "fast")[0], a, b) < 2e-3


@pytest.mark.parametrize(
    "shaped", [lambda x: x, lambda x: np.maximum(x, 0), lambda x: x * GRADE[:, None] ** 0.5]
)
def test_guard_lets_ordinary_data_through(shaped):
    a, b = samples([(128, 256), (64, 256)])
    a[:, 7] = 1e-7 * abs(a[:, 7])  # as a long row of normal values has by chance
    b[5] = 0
    assert flags_of(product(METHODS["planes"], shaped(a).astype("float32"), b)[1]) == [0, 0]


def test_guard_flags_only_the_tiles_at_risk():
    a, b = samples([(128, K), (64, K)])
    a[100, 0], b[:, 0] = 1e12, 0
    assert flags_of(product(METHODS["planes"], a, b)[1]) == [0, 1]
