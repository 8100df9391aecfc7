"""A program's call on tensors: each of its graphs is a call of the operator, like any other.

`torch.compile` cannot trace the planner, and `torch.jit.trace` would record one path through it. They see the
operator `triton_einsum::program` instead, which decomposes into those calls.
"""

from ast import literal_eval
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from .._programs import (
    REMEMBERED,
    Numbers,
    NumbersKey,
    ProgramCall,
    SpecialisedProgram,
    numbers_key,
    specialised,
)
from .._tracing import uncompiled
from ..planner.errors import EinsumError
from .autograd import run
from .compute import TORCH, Signature, Tensors, example_signatures, filled, on_one_device, pinned
from .internals import hides_values, is_jit_tracing, is_unguarded, mark_constant, needs_operator
from .operator import dispatch, library, register_composite, stored_fields, stored_text

_MOST_UNROLLED = 128  # iterations. Each takes about 10 ms to compile, and several times that with gradients
_KINDS = {"int": int, "float": float, "complex": complex}  # of numbers, by the name that a stored call has

library.define("program(str call, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])


def program_of_tensors(
    call: ProgramCall, arrays: Mapping[str, Any], numbers: Numbers
) -> Sequence[torch.Tensor]:
    """Return a program's outputs. The arrays, of which at least one is a tensor, are in its inputs' order."""
    tensors = on_one_device([x if isinstance(x, torch.Tensor) else np.asarray(x) for x in arrays.values()])
    if not torch.compiler.is_compiling() and not is_jit_tracing():
        return _decomposed(call, tensors, numbers)
    # A compiled graph has every iteration in it, so their count must be known, and not too large.
    if torch.compiler.is_compiling() and (call.until or call.repeat > _MOST_UNROLLED):
        return _outside_the_graph(call, tensors, numbers)
    # A number is a constant of the graphs, so the compiler specialises on one that it would make a symbol.
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # which takes half a second, for SymPy

    values = tuple([x if isinstance(x, complex) else guard_scalar(x) for x in numbers.values()])
    return dispatch(
        torch.ops.triton_einsum.program.default, _encode(call.frozen, tuple(numbers), values), list(tensors)
    )


def _decomposed(call: ProgramCall, tensors: Tensors, numbers: Numbers) -> list[torch.Tensor]:
    """Run the graphs in turn. A loop-carried value is a tensor, so autograd follows it through iterations."""
    # Whether integers can overflow is decided for one set of sizes, so a trace must hold for those alone.
    # So is a shifted subscript's range, or the count of a mean.
    if call.depends_on_sizes or any(not (x.is_floating_point() or x.is_complex()) for x in tensors):
        shapes = [tuple(map(int, x.shape)) for x in tensors]
        tensors = list(map(pinned, tensors, shapes)) if is_unguarded() else tensors
    signatures, place = example_signatures(tensors), tensors[0].device
    program = _specialised(call, signatures, numbers_key(numbers), needs_operator(tensors))
    return program.iterate([*tensors, *(filled(x, place) for x in program.scalars)], run, _number_in)


_outside_the_graph = uncompiled(_decomposed)


@lru_cache(REMEMBERED)
def _specialised(
    call: ProgramCall, signatures: tuple[Signature, ...], numbers: NumbersKey, is_traced: bool
) -> SpecialisedProgram:
    """Return the program for these tensors. A trace stores its graphs, so it gets those of its own sizes."""
    operands = [TORCH.describe(x, name)[0] for name, x in zip(call.array_names(numbers), signatures)]
    return (SpecialisedProgram if is_traced else specialised)(call, operands, numbers)


def _number_in(scalar: torch.Tensor) -> complex:
    if hides_values(scalar):
        raise EinsumError(
            "a program with until stops when its values say so, which cannot be exported, traced, faked or "
            "batched; give it repeat alone, or call it outside that code"
        )
    return scalar.item()


def _encode(frozen: str, names: tuple[str, ...], values: tuple[complex, ...]) -> str:
    """Return the operator's text. It is not cached, since 1 and 1.0 would be one key."""
    *fields, options = literal_eval(frozen)
    numbers = {name: [type(x).__name__, repr(x)] for name, x in zip(names, values)}
    return stored_text(
        options, dict(zip(("text", "outputs", "repeat", "until", "dtype", "sizes"), fields), numbers=numbers)
    )


mark_constant(_encode)


@lru_cache(REMEMBERED)
def _decode(text: str) -> tuple[ProgramCall, Numbers]:
    options, fields = stored_fields(text)
    numbers = {name: _KINDS[kind](value) for name, (kind, value) in fields.pop("numbers").items()}
    return ProgramCall(options=options, **fields), numbers


def _kernel(text: str, tensors: Tensors) -> list[torch.Tensor]:
    call, numbers = _decode(text)
    return _decomposed(call, tensors, numbers)


register_composite("program", _kernel)
