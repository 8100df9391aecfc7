"""Every row of the table of elementwise functions works wherever a function is used."""

import math
import re
from itertools import product

import numpy as np
import pytest

from triton_einsum import EinsumError, program
from triton_einsum.planner.dtypes import is_integral
from triton_einsum.planner.ir.expr import ExprBuilder, ScalarExpr, ScalarOp, argument_cotangents
from triton_einsum.planner.ir.functions import FUNCTIONS
from triton_einsum.planner.program.formulas import folded
from triton_einsum.planner.ranges import Range
from triton_einsum.runtime.devices.cpu.map_reduce import evaluator
from triton_einsum.runtime.devices.interpret import InterpretDevice
from triton_einsum.triton_kernels.elementwise.translate import OperandType, translate

from ...kernels.map_reduce_steps import Job, run_step

ROWS = list(FUNCTIONS.values())
PUBLIC = [row for row in ROWS if not row.is_internal]
NOT_AS_IN_NUMPY = {
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "round": np.round,
}
FLOAT_CASES = [
    pytest.param(row, dtype, id=f"{row.name}-{dtype}")
    for row in ROWS
    for dtype in ("float64", "complex128")
    if row.takes(dtype)
]


def each(rows):
    return pytest.mark.parametrize("row", rows, ids=lambda row: row.name)


def arguments_of(row, dtype):
    """Return distinct numbers in (0, 1), where every function is smooth. A condition is 0 or 1."""
    rng = np.random.default_rng(0)
    parts = rng.uniform(0.1, 0.9, (row.arity, 2, 8))
    arrays = [x + 1j * y if "complex" in dtype else x for x, y in parts]
    return [np.arange(8.0) % 2, *arrays[1:]] if row.name == "where" else arrays


def applied(row, arrays):
    """Return a builder that holds the function of these operands, and the positions of both."""
    ops = ExprBuilder()
    reads = [ops.read(i, x.dtype.name) for i, x in enumerate(arrays)]
    return ops, reads, ops.apply(row.name, arrays[-1].dtype.name, *reads)


def on_the_cpu(expr, arrays):
    return evaluator(expr, [False] * len(arrays))(arrays, None)


def call_of(row, arguments):
    return f" {row.symbol} ".join(arguments) if row.symbol else f"{row.name}({', '.join(arguments)})"


@pytest.mark.parametrize(("row", "dtype"), FLOAT_CASES)
def test_the_cpu_and_constant_folding_agree(row, dtype):
    arrays = arguments_of(row, dtype)
    ops, _, value = applied(row, arrays)
    got = on_the_cpu(ops.expr(value), arrays)
    assert got.dtype.name == row.result_dtype(dtype)
    wanted = [folded(row.name, [x.item() for x in numbers]).value for numbers in zip(*arrays)]
    np.testing.assert_allclose(got, np.array(wanted, got.dtype), rtol=1e-14)


@pytest.mark.parametrize(("row", "dtype"), FLOAT_CASES)
def test_the_derivative_matches_finite_differences(row, dtype):
    arrays, step = arguments_of(row, dtype), 1e-6
    ops, reads, value = applied(row, arrays)
    if value in reads or not ops.ops[value].arguments:  # simplified away, as conj of a real number is
        assert row.name in ("conj", "real", "imag")
        return
    weights = np.full(8, 0.7 - 0.4j if "complex" in row.result_dtype(dtype) else 0.7)
    cotangents = dict(
        argument_cotangents(ops, ops.ops[value], value, ops.read(row.arity, weights.dtype.name))
    )

    def slope(i, direction):
        moved = ([*arrays[:i], arrays[i] + x * direction, *arrays[i + 1 :]] for x in (step, -step))
        above, below = (on_the_cpu(ops.expr(value), x) for x in moved)
        return (weights.conj() * (1.0 * above - below)).real / (2 * step)

    for i in range(row.name == "where", row.arity):
        wanted = slope(i, 1) + (1j * slope(i, 1j) if "complex" in dtype else 0)
        got = on_the_cpu(ops.expr(cotangents[reads[i]]), [*arrays, weights]) if reads[i] in cotangents else 0
        np.testing.assert_allclose(got, wanted, rtol=1e-7, atol=1e-8)


@each(PUBLIC)
def test_a_program_applies_it_to_integers_and_to_constants(row):
    names, function = "abc"[: row.arity], NOT_AS_IN_NUMPY.get(row.name) or getattr(np, row.numpy)
    inputs = {name: np.array([1, 2, 3]) + i for i, name in enumerate(names)}
    wanted = function(*inputs.values())
    got = program(f"y[i] = {call_of(row, [f'{x}[i]' for x in names])}", device="cpu")(inputs)["y"]
    assert got.dtype == wanted.dtype
    np.testing.assert_allclose(got, wanted, rtol=1e-15)
    numbers = [0.5 if row.takes("float64") else 5] * row.arity
    got = program(f"y[i] = a[i] * ({call_of(row, list(map(str, numbers)))})", device="cpu")(a=inputs["a"])[
        "y"
    ]
    np.testing.assert_allclose(got, inputs["a"] * function(*numbers), rtol=1e-15)


@each([row for row in PUBLIC if not row.complex_form])
def test_a_real_function_refuses_complex_numbers(row):
    with pytest.raises(
        EinsumError, match=re.escape(f"{row.symbol or row.name} needs ") + "(real numbers|bools or integers)"
    ):
        program(f"y[i] = {call_of(row, ['z[i]'] * row.arity)}", device="cpu")(z=np.ones(2, complex))


@each(ROWS)
def test_integers_are_promoted_or_stay_within_the_range(row):
    arrays = list(np.array(list(product(range(-3, 5), repeat=row.arity))).T)
    if not is_integral(row.dtype_rule("int64")):
        with pytest.raises(TypeError, match="not defined"):
            applied(row, arrays)
        return
    ops, _, value = applied(row, arrays)
    got = on_the_cpu(ops.expr(value), arrays)
    assert Range(got.min(), got.max()).within(row.integer_range(*[Range(-3.0, 4.0)] * row.arity))
    wrapped = [x + 256 * (i < row.modular_arguments) for i, x in enumerate(arrays)]
    is_defined = arrays[-1] >= 0  # a negative power is no polynomial
    assert not ((1 * on_the_cpu(ops.expr(value), wrapped) - got) % 256 * is_defined).any()


@pytest.mark.parametrize(("row", "dtype"), FLOAT_CASES)
def test_the_interpreted_kernel_agrees_with_the_cpu(row, dtype):
    arrays = arguments_of(row, dtype)
    ops, _, value = applied(row, arrays)
    job = Job(",".join("i" * row.arity) + "->i", ops.expr(value), arrays)
    got = run_step(InterpretDevice(), *job.arguments())
    np.testing.assert_allclose(got, on_the_cpu(job.expr, arrays), rtol=1e-14)


def test_an_unknown_function_raises_everywhere():
    ops = ExprBuilder()
    op = ScalarOp("unheard_of", "float32", (ops.read(0, "float32"),))
    expr = ScalarExpr((*ops.ops, op))
    for use in (
        lambda: ops.apply(op.function, "float32", 0),
        lambda: argument_cotangents(ops, op, 1, 0),
        lambda: folded(op.function, [1.0]),
        lambda: evaluator(expr, [False]),
        lambda: translate(expr, (OperandType("float32"),)),
    ):
        with pytest.raises(LookupError, match="no elementwise function 'unheard_of'"):
            use()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_erf_on_the_cpu_is_within_two_ulps(dtype):
    x = np.concatenate([np.linspace(-7, 7, 20001), 10.0 ** np.arange(-37, 3), [np.inf, np.nan]]).astype(dtype)
    got = program("y[i] = erf(x[i])", device="cpu")(x=x)["y"]
    np.testing.assert_allclose(got, NOT_AS_IN_NUMPY["erf"](x.astype(float)), rtol=2 * np.finfo(dtype).eps)
