"""On Hopper, no kernel overwrites registers that the tensor cores are reading. PTX does not show this."""

import pytest

from triton_einsum.planner.options import DEFAULT_KERNELS, KernelOptions
from triton_einsum.runtime.compile.versions import triton_release
from triton_einsum.triton_kernels.base.members import generic_kernels
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.jit import source
from triton_einsum.triton_kernels.lowering import candidates, choose, launches_for

from ..support import some, steps_of
from .sass import Listing

pytestmark = pytest.mark.slow

HOPPER = HOPPER._replace(triton=triton_release())
PRODUCT, SQUARES = "ij,jk->ik", [(1024, 1024)] * 2
NO_SCRATCH = 0  # so that nothing can be packed

# Ways for the rows' operand to pass through registers: equation, shapes, dtypes, precision and scratch.
JOBS = {
    "cast": (PRODUCT, SQUARES, ["int8", "float16"], "full", None),
    "cast, read once": (PRODUCT, [(16384, 4096), (4096, 16)], ["uint8", "bfloat16"], "full", None),
    "widened to TF32": (PRODUCT, [(8192, 512), (512, 32)], ["float16", "float32"], "fast", NO_SCRATCH),
    "signed": ("ji,kj->ki", [(512, 4096), (32, 512)], ["complex64", "float32"], "fast", NO_SCRATCH),
    "crossed": ("ij,kj->ik", [(256, 512)] * 2, "complex64", "fast", NO_SCRATCH),
    "scaled": ("ik,k,jk->ij", [(100, 4096), (4096,), (90, 4096)], "float32", "fast", None),
    "scaled, split3": ("ik,k,jk->ij", [(100, 4096), (4096,), (20, 4096)], "float32", "full", NO_SCRATCH),
    "transposed": ("ji,kj->ik", [(512, 8192), (32, 512)], "float32", "fast", NO_SCRATCH),
    "misaligned": (PRODUCT, [(8191, 511), (511, 32)], "float16", "full", NO_SCRATCH),
}


def products_of(step, choices):
    """One launch for each distinct kernel that uses the tensor cores."""
    launches = [launch for choice in choices for launch in launches_for(step, choice, HOPPER).launches]
    return {
        x.variant()
        for x in launches
        if x.kernel in ("matmul.kernel.matmul", "matmul.planes_kernel.planes", "matmul.tma_kernel.tma")
    }


def hazard_of(launch):
    return Listing(source.compile_launch(launch, HOPPER.capability).asm["cubin"]).hazard()


@pytest.fixture
def no_last_resort(monkeypatch):
    monkeypatch.setattr(source, "leaves_registers_in_flight", lambda ptx: False)


@pytest.mark.parametrize("job", JOBS)
def test_no_candidate_has_the_hazard(job, monkeypatch):
    """Nor does any need the compiler's last resort, which would cost it its pipeline."""
    equation, shapes, dtypes, precision, scratch = JOBS[job]
    (step,) = steps_of(equation, shapes, dtypes)
    first = step.operands[0]
    step = step._replace(operands=(first._replace(conjugate=first.dtype == "complex64"), *step.operands[1:]))
    default, *others = candidates(
        step, HOPPER, KernelOptions(precision), step.scratch_limit if scratch is None else scratch
    )
    choices = [default, *some(others, every=5, start=triton_release()[1])]  # each Triton gets other ones

    in_flight, verdicts = source.leaves_registers_in_flight, []
    monkeypatch.setattr(source, "leaves_registers_in_flight", lambda ptx: verdicts.append(in_flight(ptx)))
    assert not [(x.name, found) for x in products_of(step, choices) if (found := hazard_of(x))]
    assert verdicts and not any(verdicts)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    some(
        [("float16", "full"), ("bfloat16", "full"), ("float32", "fast"), ("float32", "full")],
        every=2,
        start=triton_release()[1],
    ),
)
def test_no_base_product_has_the_hazard(dtype, precision):
    products = [x for x in generic_kernels(dtype, HOPPER, KernelOptions(precision)) if "product" in x.kernel]
    assert products and not [(x.name, found) for x in products if (found := hazard_of(x))]


def unforeseen():
    """A launch whose lowering forgot to wait."""
    (step,) = steps_of(PRODUCT, SQUARES, ["int8", "float16"])
    (launch,) = products_of(step, [choose(step, HOPPER, DEFAULT_KERNELS, NO_SCRATCH)._replace(swap=False)])
    arguments = [x._replace(waits=False) if hasattr(x, "waits") else x for x in launch.arguments]
    return launch._replace(arguments=tuple(arguments))


@pytest.mark.skipif(triton_release() >= (3, 9), reason="this Triton's ptxas does not make the hazard")
def test_the_hazard_is_found_where_nothing_prevents_it(no_last_resort):
    assert hazard_of(unforeseen())


def test_the_compiler_prevents_what_the_lowering_does_not_foresee():
    assert hazard_of(unforeseen()) is None
