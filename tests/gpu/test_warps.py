"""complex64 products whose batch is the fastest, on tensor cores."""

import numpy as np
import pytest

from triton_einsum.runtime.compile.versions import triton_release
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.gpu import HOPPER

from ..support import assert_einsum, relative_error, samples
from .float32 import HARD, hard_pair
from .machine import simulator_only

WARPS = Choice("warps", Tile(32, 32, 4, 4, 4))
PRODUCT = "ikx,jkx->ijx"  # every test of it has even extents of x, and so they share one compiled kernel


@pytest.mark.parametrize(
    ("equation", "shapes", "conjugate"),
    [
        (PRODUCT, [(70, 21, 18), (35, 21, 18)], []),
        ("oix,bix->box", [(37, 5, 17), (33, 5, 17)], [0]),  # an odd batch halves the loads' width
        ("yiopx,ibyx->pybox", [(2, 11, 5, 7, 18), (11, 3, 2, 18)], [0, 1]),
    ],
)
def test_any_layout_with_every_edge(gpu, equation, shapes, conjugate):
    arrays = samples(shapes, "complex64")
    arrays[0][(1,) * arrays[0].ndim] = 1e36  # split3 overflows on this, and repairs its tiles
    got = gpu.einsum(equation, arrays, WARPS, conjugate=conjugate)
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])
    assert gpu.kernels() == {"warps"}


def test_a_long_sum_errs_by_less_than_5e_7(gpu):
    arrays = samples([(8, 1024, 4), (6, 1024, 4)], "complex64")
    assert relative_error(gpu.einsum(PRODUCT, arrays, WARPS), PRODUCT, arrays) < 5e-7


@simulator_only
def test_bank_conflicts_stay_within_their_bound(simulated):
    """They depend on how Triton lays a tile out, and a poor layout has five times as many accesses."""
    if not HOPPER._replace(triton=triton_release()).rearranges_in_registers:
        pytest.skip("this Triton does not get the kernel")
    simulated.configure(blocks=1)
    simulated.save(a=np.zeros((32, 64, 1024), "complex64"))
    simulated(PRODUCT, "a.npy", "a.npy", "--device", "cuda", "--specialize", "always", "-o", "out.npy")
    (launch,) = simulated.launches()
    assert launch["kernel"].startswith("warps") and launch["stack_bytes"] == 0
    assert launch["shared_wavefronts"] < 2.5 * launch["ideal_shared_wavefronts"]


@pytest.mark.parametrize("kind", HARD)
def test_hard_inputs(gpu, kind):
    arrays = [np.zeros((64, 64, 2), "complex64") for _ in range(2)]
    for array, reals in zip(arrays, hard_pair(kind)):
        array.real[..., 0], array.imag[..., 0] = np.split(reals, 2, axis=1)
    assert_einsum(gpu.einsum(PRODUCT, arrays, WARPS), PRODUCT, arrays)
