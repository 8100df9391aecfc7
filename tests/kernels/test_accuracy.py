"""float32 on the `interpret` device, which drops the bits that TF32 drops, and the guard of `planes`."""

import numpy as np
import pytest

from ..gpu.float32 import GRADE, METHODS, PRODUCT, K, hard_pair
from ..support import assert_einsum, relative_error, run_on, samples
from .strict import StrictDevice


def product(choice, a, b, precision="full"):
    device = StrictDevice(pick=choice and (lambda *_: choice))
    return run_on(device, PRODUCT, [a, b], precision=precision), device


def flags_of(device):
    (launch,) = (x for x in device.launched if x.kernel == "matmul.planes_kernel.planes")
    return device.held[launch.arguments[4].slot].owner[: 4 * launch.grid[0]].view(np.int32).tolist()


@pytest.mark.parametrize("method", ["split3", "planes"])
@pytest.mark.parametrize("kind", ["subnormal", "non-finite"])
def test_hard_inputs(method, kind):
    arrays = hard_pair(kind)
    assert_einsum(product(METHODS[method], *arrays)[0], PRODUCT, arrays)


def test_tf32_only_when_asked_for():
    a, b = samples([(64, K)] * 2)
    assert relative_error(product(None, a, b)[0], PRODUCT, [a, b]) < 5e-7
    assert 1e-5 < relative_error(product(None, a, b, "fast")[0], PRODUCT, [a, b]) < 2e-3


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
