"""The self-test of `einsum doctor`: a small job for each kernel, checked against NumPy in float64."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...planner.dtypes import double
from ...planner.ir.expr import SEMIRINGS, ExprBuilder, ScalarExpr, product_expr
from ...planner.options import DEFAULT_KERNELS
from ...triton_kernels.lowering import candidates
from ..arrays.blocks import Array
from ..devices.base import Device
from ..devices.kernel_device import KernelDevice
from ..execute.commands import in_a_group_of_one
from .sample_step import SampleStep


class SelfTestCase(NamedTuple):
    """One step that a given kernel must compute correctly."""

    kernel: str  # as `Choice.kernel` names it, or "tiny"
    equation: str
    shapes: Sequence[tuple[int, ...]]  # the operands'
    dtype: str
    tolerance: float  # the largest relative error allowed
    expr: ScalarExpr | None = None  # in place of a sum of products
    formula: Callable[..., Array] | None = None  # `expr` and its reduction in NumPy


def _exp_over_tanh(dtype: str) -> ScalarExpr:
    ops = ExprBuilder()
    above, below = (ops.apply(name, dtype, ops.read(i, dtype)) for i, name in enumerate(("exp", "tanh")))
    return ops.expr(ops.apply("divide", dtype, above, below))


_PRODUCT = "bik,bkj->bji", [(2, 70, 96), (2, 96, 40)]
CASES = [
    SelfTestCase("transpose", "abc->cba", [(70, 3, 90)], "float32", 0),
    SelfTestCase("multiply_sum", "ij,j->i", [(20, 700), (700,)], "float32", 5e-7),
    SelfTestCase("tiny", "bik,bkj->bji", [(2, 7, 20), (2, 20, 5)], "float32", 5e-7),
    SelfTestCase("matmul", *_PRODUCT, "float16", 5e-4),
    SelfTestCase("matmul", *_PRODUCT, "float32", 5e-7),
    SelfTestCase("matmul", *_PRODUCT, "float64", 1e-15),
    SelfTestCase("planes", "ik,kj->ij", [(128, 130), (130, 128)], "float32", 5e-7),
    SelfTestCase("int8", *_PRODUCT, "float64", 1e-15),
    SelfTestCase("int8", *_PRODUCT, "int32", 0),
    SelfTestCase("lanes", "iox,bix->box", [(32, 8, 40), (2, 32, 40)], "float32", 5e-7),
    SelfTestCase("warps", "iox,bix->box", [(32, 8, 40), (2, 32, 40)], "complex64", 5e-7),
    SelfTestCase("blend", "ej,rij,xre->xei", [(150, 20), (3, 20, 20), (3, 3, 150)], "float64", 1e-15),
    SelfTestCase("apply", "aib,ji->ajb", [(20, 2, 32), (2, 2)], "complex64", 5e-7),
    SelfTestCase(
        "elementwise",
        "ij,ji->ij",
        [(50, 70), (70, 50)],
        "float32",
        5e-7,
        _exp_over_tanh("float32"),
        lambda a, b: np.exp(a) / np.tanh(b.T),
    ),
    SelfTestCase(
        "elementwise",
        "ij,j->i",
        [(20, 700), (700,)],
        "float64",
        1e-15,
        product_expr(SEMIRINGS["log-plus"], ("float64",) * 2, "float64"),
        lambda a, b: np.log(np.exp(a + b).sum(1)),
    ),
    SelfTestCase(
        "blocked",
        "ik,kj->ij",
        [(40, 12), (12, 50)],
        "float32",
        5e-7,
        product_expr(SEMIRINGS["min-plus"], ("float32",) * 2, "float32"),
        lambda a, b: (a[:, :, None] + b).min(1),
    ),
    SelfTestCase("blocked", "ik,kj->ij", [(40, 12), (12, 50)], "int32", 0),
]


def self_test(device: Device) -> Iterator[tuple[SelfTestCase, float]]:
    """Run each case that the device has a kernel for, and yield it with its relative error."""
    prepared = []
    for case in CASES:  # all are prepared first, so that they compile side by side
        sample = SampleStep(device, case.equation, case.shapes, case.dtype, case.expr)
        step = sample.contraction
        if case.kernel == "tiny":
            prepared += [(case, sample, in_a_group_of_one(device, step))] if device.batches_launches else []
            continue
        if not isinstance(device, KernelDevice):
            prepared.append((case, sample, device.kernel_fn(step, DEFAULT_KERNELS, step.scratch_limit)))
            continue
        choices = candidates(step, device.gpu, DEFAULT_KERNELS, step.scratch_limit)
        matching = [x for x in choices if x.kernel == case.kernel]
        if matching:
            prepared.append((case, sample, device.prepare_choice(step, matching[0])))
    for case, sample, kernel_fn in prepared:
        sample.call(kernel_fn)()
        arrays = [x.array.astype(double(case.dtype)) for x in sample.samples]
        wanted = case.formula(*arrays) if case.formula else np.einsum(case.equation, *arrays)
        difference = sample.result().astype(wanted.dtype) - wanted
        yield case, float(np.linalg.norm(difference) / np.linalg.norm(wanted))
