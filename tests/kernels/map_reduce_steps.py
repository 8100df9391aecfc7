"""Steps that have a rule, on arrays in any layout, and what NumPy makes of them."""

import ast
from math import inf
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.lib.array_utils import byte_bounds

from triton_einsum.planner.dtypes import double, is_integral, real
from triton_einsum.planner.ir.expr import REDUCTIONS, ExprBuilder
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.planner.steps.contraction import Contraction, Strided, alignment_of
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.measure.sample_step import download, upload

_SIGNS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power"}
_SIGNS |= {ast.FloorDiv: "floor_divide", ast.Mod: "remainder"}
_COMBINE = {"sum": np.add, "max": np.maximum, "min": np.minimum, "logsumexp": np.logaddexp}
_ULPS = 4  # by which any one function may be off: the most that CUDA's manual allows those that we use
_TRIALS = 12  # of random roundings


def expr_of(text, dtype):
    """`expr_of("min(a + b)", "float32")`. The operands are a, b, c and so on, and every op has that dtype."""
    ops = ExprBuilder()

    def op(node):
        match node:
            case ast.Name(name):
                return ops.read(ord(name) - ord("a"), dtype)
            case ast.Constant() | ast.UnaryOp(operand=ast.Constant()):
                return ops.number(ast.literal_eval(node), dtype)
            case ast.UnaryOp(_, operand):
                return ops.apply("negative", dtype, op(operand))
            case ast.BinOp(left, sign, right):
                return ops.apply(_SIGNS[type(sign)], dtype, op(left), op(right))
        return ops.apply(node.func.id, dtype, *map(op, node.args))

    node = ast.parse(text, mode="eval").body
    if isinstance(node, ast.Call) and node.func.id in REDUCTIONS:
        return ops.expr(op(node.args[0]), node.func.id)
    return ops.expr(op(node))


class Job(NamedTuple):
    """One step with its data. The arrays may be any views, and keep their strides on the device."""

    equation: str
    expr: object
    arrays: list
    dtype: str = ""  # the output's, if not the rule's
    addend: object = None  # an array like the output, which starts as a copy of it
    conjugated: tuple = ()
    extents: tuple = ()  # pairs of a label that no operand has, and its size

    @property
    def sizes(self):
        terms = self.equation.split("->")[0].split(",")
        return {x: n for term, a in zip(terms, self.arrays) for x, n in zip(term, a.shape)} | dict(
            self.extents
        )

    @property
    def shape(self):
        return tuple(self.sizes[x] for x in self.equation.split("->")[1])

    def memory(self):
        """The step, and for each operand the bytes that it spans and where among them it starts."""
        inputs, output = self.equation.split("->")

        def strided(term, array, conjugate=False, offset=0):
            strides = dict.fromkeys(self.sizes, 0)
            for label, stride in zip(term, array.strides):
                strides[label] += stride // array.itemsize
            return Strided(array.dtype.name, tuple(strides.values()), conjugate, alignment_of(offset))

        operands, spans = [], []
        for i, (term, array) in enumerate(zip(inputs.split(","), self.arrays)):
            base = array.base if isinstance(array.base, np.ndarray) else array
            offset = array.ctypes.data - byte_bounds(base)[0]
            spans.append((base.ravel("K").view(np.uint8), offset))
            operands.append(strided(term, array, i in self.conjugated, offset))
        result = strided(output, np.empty(self.shape, numpy_dtype(self.dtype or self.expr.dtype)))
        addend = None if self.addend is None else result
        extents = tuple(self.sizes.values())
        step = Contraction(extents, tuple(operands), result, real(self.expr.dtype), addend, self.expr)
        return step.merged(), spans

    def arguments(self):
        """Of `run_step`, after the device."""
        return *self.memory(), self.shape, self.addend


def run_step(device, step, spans, shape, addend, choice=None, in_place=False):
    """With `in_place`, the output is the first operand's memory."""
    buffers = [upload(device, MemoryArray(memory)) for memory, _ in spans]
    if addend is not None:
        output = upload(device, MemoryArray(np.ascontiguousarray(addend).reshape(-1).view(np.uint8)))
    else:
        output = buffers[0] if in_place else device.allocate(step.bytes_of(step.output))
    addresses = [buffer.address + offset for buffer, (_, offset) in zip(buffers, spans)]
    kernel_fn = (
        device.prepare_choice(step, choice)
        if choice
        else device.prepare(step, DEFAULT_KERNELS, step.scratch_limit, inf)
    )
    kernel_fn(addresses + [output.address] * (len(step.tensors) - len(spans)))
    return download(device, output, shape, step.output.dtype)


def _integer_power(base, exponent):
    def one(x, n):
        return pow(int(x), int(n), 1 << 64) if n >= 0 or abs(int(x)) == 1 else 0

    return np.vectorize(one, otypes=[np.uint64])(base, exponent)


def _terms(job, rounded):
    """The rule's values in double precision, with an axis for each label. `rounded` may move each op's."""
    labels = "".join(job.sizes)
    values = []
    for op in job.expr.ops:
        arguments = [values[x] for x in op.arguments]
        if op.function == "read":
            term, array = job.equation.split("->")[0].split(",")[op.operand], job.arrays[op.operand]
            own = [x for x in labels if x in term]
            array = np.einsum(f"{term}->{''.join(own)}", array.astype(double(array.dtype.name)))
            value = array.reshape([job.sizes[x] if x in own else 1 for x in labels])
            value = value.conj() if op.operand in job.conjugated else value
        elif op.function == "number":
            value = np.array(op.value, op.dtype)
        elif op.function == "power" and is_integral(op.dtype):
            value = _integer_power(*arguments)
        else:
            value = arguments[0] if op.function == "cast" else getattr(np, op.function)(*arguments)
        value = np.asarray(value if "complex" in op.dtype else np.real(value))
        if op.function in ("read", "cast"):
            value = value.astype(op.dtype)
        value = value.astype(double(op.dtype))
        is_rounded = op.function in (*_SIGNS.values(), "exp", "log", "sqrt", "tanh", "abs")
        values.append(rounded(value, op.dtype) if is_rounded and not is_integral(op.dtype) else value)
    return np.broadcast_to(values[-1], tuple(job.sizes.values()))


def _reduced(job, terms):
    labels, output = list(job.sizes), job.equation.split("->")[1]
    order = [labels.index(x) for x in (*output, *(x for x in labels if x not in output))]
    rows = np.ascontiguousarray(terms.transpose(order)).reshape(*job.shape, -1)
    wide = np.longdouble if job.expr.reduction == "logsumexp" else rows.dtype  # it rounds after every term
    total = _COMBINE[job.expr.reduction].reduce(rows, -1, wide).astype(rows.dtype)
    if job.addend is not None:
        total = _COMBINE[job.expr.reduction](total, job.addend.astype(double(job.addend.dtype.name)))
    return np.asarray(total)


def assert_job(got, job):
    """Exact types must be equal. Floats may be as far off as a few ulps in each op can take them."""
    rng = np.random.default_rng(0)

    def moved(value, dtype):
        noise = rng.choice([-1.0, 1.0], value.shape)
        if value.dtype.kind == "c":
            noise = np.exp(2j * np.pi * rng.random(value.shape))
        return np.where(np.isfinite(value), value * (1 + _ULPS * float(np.finfo(dtype).eps) * noise), value)

    with np.errstate(all="ignore"):
        terms = _terms(job, lambda value, _: value)
        wanted = _reduced(job, terms)
        wanted = wanted if got.dtype.kind == "c" else wanted.real
        assert (got.shape, got.dtype.name) == (job.shape, job.dtype or job.expr.dtype)
        if is_integral(job.expr.dtype):
            return np.testing.assert_array_equal(got, wanted.astype(got.dtype))
        own, limits = np.finfo(job.expr.dtype), ml_dtypes.finfo(got.dtype)
        trials = [_reduced(job, _terms(job, moved)) for _ in range(_TRIALS)]
        spread = np.max([abs((x if got.dtype.kind == "c" else x.real) - wanted) for x in trials], 0)
        bound = spread + float(limits.eps) * abs(wanted) + _ULPS * float(limits.smallest_subnormal)
        if job.expr.reduction == "sum":
            bound += _ULPS * float(own.eps) * _reduced(job._replace(addend=None), abs(terms))
        elif job.expr.reduction == "logsumexp":
            bound += _ULPS * float(own.eps) * (1 + abs(wanted))
        rounded, got = (x.astype(got.dtype).astype(double(got.dtype.name)) for x in (wanted, got))
        same = (got.real == rounded.real) | (np.isnan(got.real) & np.isnan(rounded.real))
        same &= (got.imag == rounded.imag) | (np.isnan(got.imag) & np.isnan(rounded.imag))
        right = same | (np.isfinite(rounded) & (abs(got - wanted) <= bound))
    assert right.all(), f"{(~right).sum()} wrong, such as {got[~right][0]} for {wanted[~right][0]}"
