"""Every kernel family compiles with no GPU, into the instructions that make it fast."""

import ctypes
import re

import pytest

from triton_einsum.planner.options import DEFAULT_KERNELS, KernelOptions
from triton_einsum.runtime.compile.versions import triton_release
from triton_einsum.runtime.devices.cuda.driver.launches import KernelArguments
from triton_einsum.triton_kernels.gpu import DESCRIBED, TENSOR_MEMORY_COLUMNS
from triton_einsum.triton_kernels.jit.worker import build
from triton_einsum.triton_kernels.launch import Pointer
from triton_einsum.triton_kernels.lowering import candidates, choose, launches_for

from ..support import some, steps_of

pytestmark = pytest.mark.slow

SQUARE = "ij,jk->ik", [(4096, 4096)] * 2
WIDE_LOAD, WIDE_STORE, ASYNC_LOAD = r"LDG\.E\.128", r"STG\.E\.128", r"LDGSTS\.E\S*\.128"
MMA = {"sm_80": "HMMA", "sm_86": "HMMA", "sm_90": "HGMMA"}

# A step, then the launch to look at and what its SASS must have.
FAMILIES = {
    "float16": (*SQUARE, "float16", "matmul", ["{mma}", ASYNC_LOAD, WIDE_STORE]),
    "float64": (*SQUARE, "float64", "matmul", ["DMMA", ASYNC_LOAD, WIDE_STORE]),
    "odd float32 planes": ("ij,jk->ik", [(4095, 4095)] * 2, "float32", "planes", ["{mma}", ASYNC_LOAD]),
    "odd float16 pack": ("ij,kj->ik", [(4095, 4095)] * 2, "float16", "pack", [WIDE_STORE]),
    "odd float16": ("ij,jk->ik", [(4095, 4095)] * 2, "float16", "matmul", ["{mma}", ASYNC_LOAD, WIDE_STORE]),
    "split float32": (
        "lki,kjl->ji",
        [(384, 376, 384), (376, 376, 384)],
        "float32",
        "matmul",
        [r"{mma}\S*TF32", ASYNC_LOAD],
    ),
    "reordered bfloat16": (
        "akbc,jk->cjba",
        [(96, 96, 84, 96), (24, 96)],
        "bfloat16",
        "matmul",
        [r"{mma}\S*BF16", ASYNC_LOAD, WIDE_STORE],
    ),
    "batch-last complex": (
        "bix,iox->box",
        [(256, 192, 8), (192, 128, 8)],
        "complex64",
        "matmul",
        ["{mma}", ASYNC_LOAD],
    ),
    "fused": ("bki,bk,bkj->bij", [(999, 64, 64), (999, 64), (999, 64, 64)], "float64", "matmul", ["DMMA"]),
    "half into double": ("ij,jk->ik", [(200, 200)] * 2, ["float16", "float64"], "matmul", ["DMMA"]),
    "transpose": ("abcd->dbca", [(96, 75, 75, 96)], "float32", "transpose", [WIDE_LOAD, WIDE_STORE]),
    "matrix-vector": ("ij,j->i", [(100000, 1000), (1000,)], "float32", "multiply_sum", [WIDE_LOAD]),
    "past 2**31": ("i,j->ij", [(65536,), (32772,)], "float32", "multiply_sum", [WIDE_STORE]),
    "complex dot": ("ij,ij->", [(4096, 4096)] * 2, "complex128", "multiply_sum", [WIDE_LOAD]),
    "bool": ("ij,jk->ik", [(512, 512), (512, 24)], "bool", "blocked", []),
    "int8": ("ik,jk->ij", [(4096, 4096)] * 2, "int8", "int8_sums", ["IG?MMA", ASYNC_LOAD, WIDE_STORE]),
    "gate": ("ji,aib->ajb", [(2, 2), (8192, 2, 8192)], "complex128", "apply", [WIDE_LOAD, WIDE_STORE]),
}


def compiled(step, choice, gpu):
    found = {}
    for launch in launches_for(step, choice, gpu).launches:
        binary = found[launch.name] = build(launch, gpu.capability, listings=True)
        assert binary.name == launch.name
        assert binary.shared_bytes <= gpu.shared_bytes and binary.tensor_columns <= TENSOR_MEMORY_COLUMNS
        assert_packed_as_declared(launch, binary)
    return found


def assert_packed_as_declared(launch, binary):
    """What the driver would read through the table of parameters is what the launch means."""
    declared = re.findall(r"\.param \.u(\d+)( \.ptr)?.* \w+_param_\d+", binary.ptx)
    arguments, addresses = KernelArguments(launch, binary), [(slot + 1) << 40 for slot in range(24)]
    arguments.point_at(addresses)
    read = [
        int.from_bytes(ctypes.string_at(at, int(bits) // 8), "little")
        for at, (bits, _) in zip(arguments.table, declared, strict=True)
    ]
    ours = launch.parameters()
    assert read[: len(ours)] == [
        addresses[x.slot] + x.offset if isinstance(x, Pointer) else x.value % 2 ** int(x.type[1:])
        for x in ours
    ]
    assert [bool(pointer) for _, pointer in declared[: len(ours)]] == [isinstance(x, Pointer) for x in ours]
    assert not any(read[len(ours) :])


def described(name):
    return DESCRIBED[name]._replace(triton=triton_release())


@pytest.mark.parametrize(
    ("family", "target"),
    [*((x, "sm_90") for x in FAMILIES), *((x, "sm_80") for x in some(FAMILIES, every=4))],
)
def test_family(family, target):
    equation, shapes, dtype, main, patterns = FAMILIES[family]
    (step,), gpu = steps_of(equation, shapes, dtype), described(target)
    binaries = compiled(step, choose(step, gpu, DEFAULT_KERNELS, step.scratch_limit), gpu)
    (binary,) = (x for name, x in binaries.items() if name.startswith(main))
    for pattern in patterns:
        assert re.search(pattern.format(mma=MMA[target]), binary.sass), pattern


@pytest.mark.parametrize(
    ("target", "dtype", "precision"),
    [
        ("sm_86", "float16", "full"),
        ("sm_86", "float32", "full"),
        ("sm_86", "float32", "fast"),
        ("sm_100", "float64", "full"),
        ("sm_100", "float32", "full"),
    ],
)
def test_other_gpus(target, dtype, precision):
    (step,), gpu = steps_of(*SQUARE, dtype), described(target)
    assert compiled(step, choose(step, gpu, KernelOptions(precision), step.scratch_limit), gpu)


def test_tma():
    (step,), gpu = steps_of("bqhd,bkhd->bhqk", [(8, 1024, 64, 64)] * 2, "bfloat16"), described("sm_90")
    choice = next(x for x in candidates(step, gpu, DEFAULT_KERNELS, step.scratch_limit) if x.kernel == "tma")
    (binary,) = compiled(step, choice, gpu).values()
    assert all(x in binary.sass for x in ("HGMMA", "UTMALDG", "UTMASTG")) and binary.global_scratch


def test_a_kernel_that_outgrows_its_estimate_gets_fewer_stages():
    (step,), gpu = (
        steps_of("ik,kj->ij", [(500, 100_000), (100_000, 128)], ["complex64", "float32"]),
        described("sm_90"),
    )
    step = step._replace(operands=(step.operands[0]._replace(conjugate=True), step.operands[1]))
    assert compiled(step, choose(step, gpu, DEFAULT_KERNELS, step.scratch_limit), gpu)
