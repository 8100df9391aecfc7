"""Seeded random steps with rules: any functions, dtypes, layouts and reductions."""

import numpy as np

from triton_einsum.planner.dtypes import DTYPES, double, is_complex, is_integral
from triton_einsum.planner.ir.expr import ExprBuilder
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.planner.promotion import promote
from triton_einsum.triton_kernels.lowering import candidates

from ..support import sample
from .map_reduce_steps import Job

_FAMILIES = [
    ["bool"],
    ["int8", "uint8", "bool"],
    ["int16", "uint16", "int32", "int64"],
    ["uint32", "uint64"],
    ["float32"],
    ["float32", "float16", "bfloat16", "int8", "bool"],
    ["float64"],
    ["float64", "float32", "float16", "int32"],
    ["complex64", "float32"],
    ["complex128", "complex64", "float64", "int16"],
]


def random_rule(rng, dtypes, functions):
    """It reads every operand. It has no jumps, since a rounding could then give any result."""
    ops = ExprBuilder()
    values = [ops.read(i, dtype) for i, dtype in enumerate(dtypes)]

    def dtype_of(*positions):
        return promote(ops.ops[x].dtype for x in positions)

    def binary(a, b):
        dtype = dtype_of(a, b)
        names = ["add", "multiply", *(["subtract"] if dtype != "bool" else [])]
        names += ["maximum", "minimum"] if not is_complex(dtype) else []
        names += ["equal", "greater"] if is_integral(dtype) else []
        return ops.apply(rng.choice(names), dtype, a, b)

    def unary(a):
        dtype = dtype_of(a)
        if dtype == "bool":
            return ops.apply("where", "bool", a, ops.number(0, dtype), ops.number(1, dtype))
        if is_integral(dtype):
            others = [ops.apply(name, dtype, a) for name in ("abs", "negative")]
            number = ops.number(rng.randint(0, 9), dtype)
            powers = [ops.apply("power", dtype, *pair) for pair in ((a, number), (number, a), (a, a))]
            return rng.choice([*others, *powers, binary(a, ops.number(rng.randint(-300, 300), dtype))])
        positive = ops.apply("add", dtype, ops.apply("abs", dtype, a), ops.number(0.5, dtype))
        squeezed = ops.apply("divide", dtype, a, positive)
        exponent = ops.number(rng.choice([2, 3, -1, -2, 0.5, -0.5, 1.7, 0]), dtype)
        return rng.choice(
            [
                *(ops.apply(name, dtype, a) for name in ("abs", "negative", "conj", "real")),
                *(ops.apply(name, dtype, squeezed) for name in ("exp", "tanh")),
                *(ops.apply(name, dtype, positive) for name in ("log", "sqrt")),
                ops.apply("power", dtype, positive, exponent),
                binary(a, ops.number(rng.uniform(-2, 2), dtype)),
            ]
        )

    while len(values) > 1 or functions:
        rng.shuffle(values)
        if functions and (len(values) == 1 or rng.random() < 0.5):
            values.append(unary(values.pop()))
            functions -= 1
        else:
            values.append(binary(values.pop(), values.pop()))
    dtype = dtype_of(values[0])
    reductions = ["sum"] if is_complex(dtype) else ["sum", "max", "min"]
    reductions += ["logsumexp"] if DTYPES[dtype].kind == "f" else []
    return ops.expr(values[0], rng.choice(reductions))


def random_view(rng, shape, dtype):
    """Transposed, reversed, stretched or cut from a larger array, now and then."""
    order = rng.sample(range(len(shape)), len(shape))
    if rng.random() < 0.6:
        return sample([shape[i] for i in order], dtype, rng.getrandbits(32)).transpose(np.argsort(order))
    steps = [rng.choice([1, 1, -1, 2]) for _ in shape]
    starts = [rng.choice([0, 0, 1]) for _ in shape]
    whole = sample([starts[i] + shape[i] * abs(steps[i]) for i in order], dtype, rng.getrandbits(32))
    view = whole.transpose(np.argsort(order))[(*(slice(x, None) for x in starts), ...)]
    view = view[(*(slice(None, None, x) for x in steps), ...)]
    return np.broadcast_to(view[:1], shape) if shape and rng.random() < 0.15 else view


def random_job(rng, product, largest):
    """With `product`, its first two operands are a product's. No mode is longer than `largest`."""
    sizes = {x: rng.choice([1, 2, 3, 4]) for x in "bxyz"}
    sizes |= {x: rng.choice([16, largest, rng.randint(16, largest)]) for x in "ijk"}
    labels = "ijk" + "".join(rng.sample("bxyz", rng.randint(0, 2)))
    if product:
        terms = [[x for x in labels if x in side] for side in ("ikbxz", "jkbyz")]
        output = [x for x in labels if x not in "kz"]
    else:
        labels = rng.sample(labels, rng.randint(0, len(labels)))
        terms, output = [list(labels)], [x for x in labels if rng.random() < 0.7]
    others = [x for x in labels if not product or x != rng.choice("ijk")]
    terms += [rng.choices(others, k=rng.randint(0, 2) if others else 0) for _ in range(rng.randint(0, 3))]
    rng.shuffle(output)

    family = rng.choice(_FAMILIES)
    dtypes = [family[0], *rng.choices(family, k=len(terms) - 1)]
    arrays = [random_view(rng, [sizes[x] for x in term], dtype) for term, dtype in zip(terms, dtypes)]
    expr = random_rule(rng, dtypes, rng.randint(0, 1 if product else 3))
    stored = rng.choice(
        [expr.dtype, double(expr.dtype), "bfloat16" if expr.dtype == "float32" else expr.dtype]
    )
    addend = sample([sizes[x] for x in output], stored) if rng.random() < 0.3 else None
    conjugated = tuple(i for i, dtype in enumerate(dtypes) if is_complex(dtype) and rng.random() < 0.5)
    equation = ",".join(map("".join, terms)) + "->" + "".join(output)
    return Job(equation, expr, arrays, stored, addend, conjugated)


def random_choice(rng, step, gpu):
    """A candidate, with a split and a packing that it would have only at a larger size."""
    choice = rng.choice(candidates(step, gpu, DEFAULT_KERNELS, step.scratch_limit))
    if choice.kernel == "blocked":
        choice = choice._replace(pack=(rng.random() < 0.5, rng.random() < 0.5))
    return choice._replace(splits=rng.choice([1, 1, 3])) if step.summed else choice
