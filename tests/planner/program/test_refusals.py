"""A program's errors, each with its place, from shapes alone."""

import pytest

from triton_einsum.planner.errors import EinsumError
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.options import Options
from triton_einsum.planner.program.compiled import CompiledProgram
from triton_einsum.planner.program.parsing import parse, parse_condition
from triton_einsum.planner.program.source import program_of
from triton_einsum.planner.program.text import (
    MAX_IN_A_ROW,
    MAX_LENGTH,
    MAX_NESTING,
)

INPUTS = {
    "A": Operand((5, 7), "float32"),
    "x": Operand((7,), "float32"),
    "b": Operand((5,), "float32"),
    "z": Operand((7,), "complex64"),
    "n": Operand((7,), "int8"),
    "none": Operand((0,), "float32"),
}


def bound(text, repeat=1, until=None):
    program = program_of(parse(text), [], repeat, until and parse_condition(until, "--until"))
    return CompiledProgram(program, {name: INPUTS[name] for name in program.inputs}, Options())


@pytest.mark.parametrize(
    ("text", "line", "column", "cause"),
    [
        ("y[i] = A[i] * 2", 1, 8, "has 1 index, but A has 2 axes (5x7)"),
        ("s = 1\n  y = s * x", 2, 11, "x has 0 indices"),
        ("y[i] = A[i,k] * b[k]", 1, 19, "index k is 7 in A[i,k] but 5 in b[k]"),
        ("y[i] = b[i] + x[i]", 1, 17, "index i is 5"),
        ("y[α] = A[α,α]", 1, 12, "diagonal"),
        ("y[i,j] = b[i]", 1, 5, "no term on the right has the index j"),
        ("y[i] = max(b[i], i)", 1, 3, "no term on the right"),
        ("y[i] = exp(A[i,k] * x[k])", 1, 8, "sum(exp(A[i,k] * x[k]), k) or exp(sum(A[i,k] * x[k], k))"),
        ("y[i] = b[i] / x[k]", 1, 15, "sum(b[i] / x[k], k) or b[i] / sum(x[k], k)"),
        ("s = 2 * x[k] ** 2", 1, 9, "sum(x[k] ** 2, k) or sum(x[k], k) ** 2"),
        ("s = max(A[i,k], k)", 1, 5, "where i should be summed"),
        ("s = sum(x[k])", 1, 5, "takes the indices"),
        ("s = sum(x[k], j)", 1, 15, "has no index j"),
        ("y[k] = max(x[k], 0)", 1, 8, "maximum(a, b)"),
        ("s = max(z[k], k)", 1, 5, "needs real numbers"),
        ("s = min(none[k], k)", 1, 5, "size 0"),
        ("y[i,k] = sym(A[i,k], i, k)", 1, 10, "cannot exchange"),
        ("y[i,k] = sym(A[i,k], i)", 1, 10, "write sym(e, i, j)"),
        ("y[k] = n[k] * 300", 1, 8, "300 does not fit in int8"),
        ("y[k] = x[k] + 1 / 0", 1, 15, "no finite result"),
        ("y[k] = x[k] * 9 ** 9 ** 9 ** 9", 1, 20, "no finite result"),
        ("A[i,i] = A[i,i]", 1, 1, "keeps the rest"),
        ("y[k] = tan(x[k])", 1, 8, "unknown function 'tan'"),
        ("y[k] = x[k] ^ 2", 1, 8, "a power is **"),
        ("y = x[7]", 1, 7, "axis 0 of x has the positions 0 to 6, but 7 reaches 7"),
        ("y = x[-8]", 1, 7, "reaches -8"),
        ("y[i,k] = A[i,k] * x[i+k]", 1, 21, "reaches 10"),
        ("y[k] = x[k] * x[size(k) - k]", 1, 17, "reaches 7"),
        ("y[k] = x[k+9]", 1, 10, "no value of k"),
        ("y[k] = x[k+1] - x[k-1]", 1, 1, "k must start at 0"),
        ("y[k] = x[k] * x[x[k]]", 1, 17, "a subscript is an integer"),
        ("y[k] = x[k] * x[k / 2]", 1, 17, "is float64"),
        ("y[k] = x[1:3]", 1, 10, "give the axis an index"),
        ("y[h,d] = x[(h,d),]", 1, 12, "--size h="),
        ("y[h,d] = x[(h,d),] * b[h]", 1, 12, "its sizes are h=5 x d=1"),
        ("y[h,d] = x[(h,d)]", 1, 10, "a lone group needs a comma"),
        ("y[k] = index(k)", 1, 3, "--size k="),
        ("x[n[k]] = x[k]", 1, 1, "use +="),
        ("x[i+j] = A[i+3,j+4]", 1, 1, "use +="),
        ("y[k] = h.in.w[k]", 1, 10, "in is a keyword"),
        ("y[k] = x[k+s]", 1, 12, "write s[()]"),
        ("y[k] = k", 1, 3, "index(k)"),
        ("s = sum(2 * k, k)", 1, 16, "index(k)"),
        ("y[in] = x[in]", 1, 3, "in is a keyword"),
        ("y[k] = A[lambda,k]", 1, 10, "lambda is a keyword"),
        ("y[k] = lambda[k]", 1, 8, "lambda_=FILE"),
        ("y[k] = h.0.weight[k]", 1, 8, "write h[0]"),
        ("y[k] = h[k].weight[k]", 1, 10, "must be a whole number"),
        ("y[k] = 0 < x[k] < 1", 1, 8, "put each comparison in brackets"),
        ("y[k] = x[k] & (x[k] > 0)", 1, 8, "needs bools or integers"),
        ("y[k] = ~x[k] > 0", 1, 8, "needs bools or integers"),
        ("y[k] = not x[k]", 1, 8, "write ~"),
        ("y[k] = x[k] if x[k] > 0 else 0", 1, 8, "where(condition"),
        ("if s > 0:\n    s = 1", 1, 1, "where(condition"),
        ("y[k] = z[k] < 1", 1, 8, "needs real numbers"),
        ("y[k] = float32(z[k])", 1, 8, "needs real numbers"),
        ("y[k] = x[k] * int8(200)", 1, 15, "200 does not fit in int8"),
        ("s = argmax(A[i,k], i, k)", 1, 5, "takes one index"),
        ("s = argmax(none[k], k)", 1, 5, "size 0"),
        ("s = softmax(x[k], k)", 1, 5, "where k should be summed"),
        ("for m in range(2):\ns = 1", 1, 1, "indent them"),
        ("for m in [1, 2]:\n  s = 1", 1, 1, "for n in range(6)"),
        ("for m in range(count):\n  s = 1", 1, 16, "must be a whole number"),
        ("for m in range(2):\n  m = 1", 2, 3, "counter of a loop"),
        ("for k in range(2):\n  s = sum(x[k] + x[j], k)", 2, 24, "counter of a loop"),
        ("for m in range(10 ** 15):\n  s = 1", 1, 1, "limit of 10,000 statements"),
        ("s = 1\nfor m in range(10 ** 9):\n for p in range(0):\n  s = 1", 2, 1, "limit of 10,000"),
        ("y[k] = x[k] +", 1, 14, "invalid syntax"),
        ("import os", 1, 1, "is no statement"),
        ("y[k] *= 2", 1, 1, "is no statement"),
        ("s = t = 1", 1, 1, "is no statement"),
        ("s = __import__('os').getpid()", 1, 5, "not part of the language"),
        ("s = True", 1, 5, "not part of the language"),
        ("s = sum(x[k], k, start=1)", 1, 5, "not part of the language"),
        ("s = 1\0", 1, 6, "UTF-8"),
    ],
)
def test_it_names_the_place_and_the_cause(text, line, column, cause):
    with pytest.raises(EinsumError) as refusal:
        bound(text)
    assert str(refusal.value).startswith(f"line {line}, column {column}: ")
    assert cause in str(refusal.value) and "\n" not in str(refusal.value)


def nested(depth):
    return f"y[k] = {'abs(' * depth}x[k]{')' * depth}"


def in_a_row(sign, count):
    return "y[k] = " + sign.join(["x[k]"] * count)


@pytest.mark.parametrize(
    "text", [nested(MAX_NESTING), in_a_row("+", MAX_IN_A_ROW), in_a_row("*", MAX_IN_A_ROW)], ids=len
)
def test_up_to_the_limits(text):
    graph = bound(text).final_phase(0).graph
    assert graph.arrays()[graph.outputs[0]].shape == (7,)


@pytest.mark.parametrize(
    "text",
    [
        nested(MAX_NESTING + 1),
        nested(5000),
        in_a_row("+", MAX_IN_A_ROW + 1),
        in_a_row("*", 30_000),
        "s = " + "-" * 100_000 + "1",
        "s = " + "2**" * 50_000 + "1",
        "s = 1\n" * (MAX_LENGTH // 5),
    ],
    ids=len,
)
def test_past_the_limits(text):
    with pytest.raises(EinsumError, match="limit"):
        bound(text)


def test_exchanges_within_each_other_do_not_double_the_work():
    text = f"y[i,j] = {'antisym(' * 30}x[i] * exp(x[j]){', i, j)' * 30}"
    assert len(bound(text).final_phase(0).graph.nodes) < 30


@pytest.mark.parametrize(
    ("until", "cause"),
    [
        ("s", "one comparison"),
        ("0 < s < 1", "one comparison"),
        ("x[k] < 1", "scalars"),
        ("s * 1j < 1", "real"),
    ],
)
def test_conditions(until, cause):
    with pytest.raises(EinsumError, match=cause):
        bound("x[k] = x[k] / 2; s = x[k]", 3, until)


def test_a_shape_that_fails_only_in_a_later_pass():
    text = "x[i] = A[i,k] * x[k]"
    bound(text)
    with pytest.raises(EinsumError, match="index k is 7 in A"):
        bound(text, repeat=2)
