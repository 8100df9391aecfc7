"""Multiply and sum without tensor cores. Numbers are pairs of halves; a real sum ignores the second."""

import triton
import triton.language as tl

from ..jit.addressing import along, fetch_numbers, put_numbers, span


@triton.jit
def add_terms(
    real: tl.tensor,
    imaginary: tl.tensor,
    factors: tl.tuple,
    o: tl.tensor,
    step: tl.tensor,
    tiling: tl.tuple,
    arithmetic: tl.tuple,
) -> tl.tuple:
    """Add one step's products to a tile of running sums, for the outputs `o`."""
    r = along(span(step, tiling.terms, tiling.index_type), tiling.terms_axis)
    x, y = fetch_numbers(factors[0], (o, r), arithmetic.accumulator)
    for i in tl.static_range(1, len(factors)):
        u, v = fetch_numbers(factors[i], (o, r), arithmetic.accumulator)
        if arithmetic.complex:
            x, y = x * u - y * v, x * v + y * u
        else:
            x *= u
    if arithmetic.boolean:
        real |= x
    else:
        real += x
    return real, imaginary + y


@triton.jit
def multiply_sum(
    factors: tl.tuple, addend: tl.tuple, target: tl.tuple, tiling: tl.tuple, arithmetic: tl.tuple
) -> None:
    """A block sums a run of outputs. Of a split sum, it takes every `splits`th step."""
    outputs = span(tl.program_id(0), tiling.outputs, tiling.index_type)
    o = along(outputs, 1 - tiling.terms_axis)
    if tiling.is_split:
        split, splits = tl.program_id(1), tl.num_programs(1)
    else:
        split, splits = 0, 1
    if tiling.terms_axis == 1:
        zeros = tl.zeros((tiling.outputs, tiling.terms), arithmetic.accumulator)
    else:
        zeros = tl.zeros((tiling.terms, tiling.outputs), arithmetic.accumulator)

    real, imaginary = zeros, zeros
    if tiling.chain is None:
        for step in range(split, tiling.steps, splits):
            real, imaginary = add_terms(real, imaginary, factors, o, step, tiling, arithmetic)
    else:  # a long float32 sum loses its late terms unless they first meet each other
        for start in range(split, tiling.steps, splits * tiling.chain):
            x, y = zeros, zeros
            for step in range(start, tl.minimum(start + splits * tiling.chain, tiling.steps), splits):
                x, y = add_terms(x, y, factors, o, step, tiling, arithmetic)
            real += x
            imaginary += y

    real = tl.sum(real, tiling.terms_axis)[None, :]
    imaginary = tl.sum(imaginary, tiling.terms_axis)[None, :]
    where = outputs[None, :]
    slab = tl.zeros((1, 1), tiling.index_type) + split
    if addend is not None:
        u, v = fetch_numbers(addend, (where, slab), arithmetic.accumulator)
        real += u
        imaginary += v
    put_numbers(target, (where, slab), real, imaginary)
