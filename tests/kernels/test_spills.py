"""No kernel that a step gets by default spills registers in its main loop, on any described GPU."""

from functools import cache

import pytest

from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.runtime.compile.versions import triton_release
from triton_einsum.triton_kernels.base.members import generic_kernels
from triton_einsum.triton_kernels.choice import Choice, Tile
from triton_einsum.triton_kernels.gpu import DESCRIBED
from triton_einsum.triton_kernels.jit.worker import build
from triton_einsum.triton_kernels.lowering import choose, launches_for

from .. import fusions
from ..support import some, steps_of, suite
from .sass import Listing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(triton_release() != (3, 7), reason="the tiles are chosen for the pinned Triton"),
]

# Transposes have no loop, so `ttc` is left out.
CASES = {
    f"{case['name']}-{dtype}": (case["equation"], case["shapes"], dtype)
    for name in ("tccg", "applied", "batch_matmul", "square")
    for case in suite(name)
    for dtype in (("float32", "float64", "float16") if name == "tccg" else [case["dtype"]])
}
# Factors and casts need registers beside the tile's own.
COMPUTED = {
    "scaled terms": ("ik,k,kj->ij", [(100000, 512), (512,), (512, 128)], "float32"),
    "scaled float64 terms": ("ik,k,kj->ij", [(100000, 512), (512,), (512, 128)], "float64"),
    "cast columns": ("ik,kj->ij", [(100000, 512), (512, 128)], ["float32", "float16"]),
    "scaled scores": ("hqd,hkd,->hqk", [(32, 8192, 128), (32, 8192, 128), ()], "bfloat16"),
    "scaled columns": ("km,kn,n->mn", [(600, 360000), (600, 50), (50,)], "float64"),
}


def described(name):
    return DESCRIBED[name]._replace(triton=triton_release())


@cache
def spills_of(variant, capability):
    binary = build(variant, capability, listings=False)
    return Listing(binary.cubin).spills_in_main_loop() if binary.spill_bytes else []


def spilling(launches, gpu):
    """The names of those that spill."""
    looping = [x for x in launches if not x.kernel.startswith("transpose")]
    return [x.name for x in looping if spills_of(x.variant(), gpu.capability)]


def default_launches(case, gpu):
    return launches_of(steps_of(*case), gpu)


def launches_of(steps, gpu):
    choices = [(step, choose(step, gpu, DEFAULT_KERNELS, step.scratch_limit)) for step in steps]
    return [launch for step, choice in choices for launch in launches_for(step, choice, gpu).launches]


def on_each_gpu(names, every, always=()):
    """Each GPU takes another sample of the names, of one at least. `always` are pairs that once spilled."""
    samples = [
        (name, gpu) for turn, gpu in enumerate(DESCRIBED) for name in some(names, every, start=7 * turn)
    ]
    return list(dict.fromkeys([*always, *samples]))


@pytest.mark.parametrize(
    ("name", "target"),
    on_each_gpu(
        CASES,
        every=100,
        always=[
            ("ccsd_01-float32", "sm_90"),
            ("ccsd_02-float32", "sm_80"),
            ("square_4095_float32-float32", "sm_90"),
            ("ao2mo_01-float64", "sm_90"),
            ("ccsd_t_00-float64", "sm_89"),
            ("fem_jacobian-float64", "sm_89"),
            ("broadcast-fully-connected-b128v1-m1-k1024-n1024-float32", "sm_100"),
        ],
    ),
)
def test_the_suites(name, target):
    gpu = described(target)
    assert not spilling(default_launches(CASES[name], gpu), gpu)


@pytest.mark.parametrize(
    ("name", "target"),
    on_each_gpu(
        COMPUTED,
        every=len(COMPUTED),
        always=[
            ("scaled terms", "sm_89"),
            ("scaled terms", "sm_120"),
            ("scaled float64 terms", "sm_89"),
            ("cast columns", "sm_89"),
        ],
    ),
)
def test_factors_and_casts(name, target):
    gpu = described(target)
    assert not spilling(default_launches(COMPUTED[name], gpu), gpu)


@pytest.mark.parametrize(
    ("name", "target", "terms"),
    [("best", "sm_89", 128), ("best", "sm_80", 64), ("softmax", "sm_89", 128), ("softmax", "sm_80", 128)],
)
def test_fused_float32_whose_operands_lie_in_registers(name, target, terms):
    """These may keep a few values on the stack, but a block's stacks must stay small enough for L1."""
    text, gpu = fusions.CASES[name].text, described(target)
    sizes = {"h": 16, "q": 4096, "k": 32768, "d": terms, "e": terms}
    shapes = {x: tuple(map(sizes.get, fusions.INDICES[x])) for x in "QKVBXY" if f"{x}[" in text}
    (stage,) = fusions.plan_of(text, shapes).stages
    (launch,) = (x for x in launches_of(stage.stage.contractions(), gpu) if x.name.startswith("accumulate"))
    assert 32 * launch.warps * build(launch, gpu.capability, listings=False).spill_bytes <= 64 << 10


@pytest.mark.parametrize("name", ["scaled scores", "scaled columns"])
def test_a_factor_of_the_output_needs_no_stack(name):
    gpu = described("sm_90")
    product = default_launches(COMPUTED[name], gpu)[-1]
    assert len(product.arguments[2].views) == 2  # the target and the factor
    assert not build(product, gpu.capability, listings=False).spill_bytes


@pytest.mark.parametrize(("dtype", "target"), on_each_gpu(["float32", "float64", "bfloat16"], every=3))
def test_the_products_of_the_base_set(dtype, target):
    gpu = described(target)
    products = [
        x for x in generic_kernels(dtype, gpu, DEFAULT_KERNELS) if "matmul" in x.name or "planes" in x.name
    ]
    assert not spilling(products, gpu)


@pytest.mark.parametrize(
    ("case", "target", "choice"),
    [
        (COMPUTED["scaled terms"], "sm_89", Choice("matmul", Tile(128, 128, 16, 8, 3), method="ieee")),
        (CASES["ccsd_t_00-float32"], "sm_80", Choice("matmul", Tile(128, 128, 32, 4), method="split3")),
    ],
    ids=["loop", "one step"],
)
def test_a_tile_that_is_too_large_is_caught(case, target, choice):
    (step,), gpu = steps_of(*case), described(target)
    assert spilling(launches_for(step, choice, gpu).launches, gpu)
