"""The torch operator `triton_einsum::einsum` and its derivatives. Importing this registers it.

A gradient is an einsum in which the cotangent and an operand have traded places, and so is a gradient of
that. So one operator serves every order: `exchanged` lists the places that have been traded so far.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from ._calls import name_of
from ._settings import Settings
from ._tensors import TORCH_DTYPES, compute, network_for
from .planner.language.network import Operand


def _unpacked(settings: str) -> Settings:
    return Settings(*settings.split("|", len(Settings._fields) - 1))


@torch.library.custom_op("triton_einsum::einsum", mutates_args=())
def _operator(
    equation: str,
    tensors: list[torch.Tensor],
    dtype: torch.dtype | None,
    settings: str,
    exchanged: list[int],
    shape: list[int],
) -> torch.Tensor:
    """`shape` is the result's, once anything has been exchanged."""
    return compute(
        equation, tensors, dtype, _unpacked(settings), tuple(exchanged), tuple(shape), tensors[0].device
    )


@_operator.register_fake
def _shape_only(
    equation: str,
    tensors: list[torch.Tensor],
    dtype: torch.dtype | None,
    settings: str,
    exchanged: list[int],
    shape: list[int],
) -> torch.Tensor:
    if exchanged:
        return tensors[0].new_empty(shape, dtype=dtype)
    operands = [Operand(tuple(x.shape), name_of(x.dtype, f"operand {i}")) for i, x in enumerate(tensors)]
    network = network_for(equation, operands, dtype, _unpacked(settings), (), ())
    return tensors[0].new_empty(network.shape, dtype=TORCH_DTYPES[network.dtype])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.equation, tensors, _, ctx.settings, ctx.exchanged, ctx.shape = inputs
    ctx.dtype, ctx.operands = output.dtype, [(list(x.shape), x.dtype) for x in tensors]
    # An operand is needed only for the others' gradients.
    wanted = [i for i, x in enumerate(tensors) if x.requires_grad]
    ctx.save_for_backward(*(None if wanted == [i] else x for i, x in enumerate(tensors)))


def _gradients(ctx: Any, cotangent: torch.Tensor, needed: Sequence[bool]) -> list[torch.Tensor | None]:
    tensors, gradients = list(ctx.saved_tensors), []
    for i, (shape, dtype) in enumerate(ctx.operands):
        found = None
        if needed[i]:
            others = [*tensors[:i], cotangent, *tensors[i + 1 :]]
            found = differentiable(ctx.equation, others, ctx.dtype, ctx.settings, [*ctx.exchanged, i], shape)
            found = (found if dtype.is_complex else found.real).to(dtype)
        gradients.append(found)
    return gradients


def _backward(ctx: Any, cotangent: torch.Tensor) -> tuple[Any, ...]:
    gradients = _gradients(ctx, cotangent, ctx.needs_input_grad[1])
    # torch reads an empty list as one of tensors, and any other list of integers as a single value.
    return None, gradients, None, None, *(None if x else [] for x in (ctx.exchanged, ctx.shape))


_operator.register_autograd(_backward, setup_context=_remember)


class _WithTangents(torch.autograd.Function):
    """The operator in forward mode, for which an operator has no rule. Its saved operands keep their
    tangents, so a backward pass carries those on: that is a Hessian-vector product."""

    @staticmethod
    def forward(ctx: Any, equation: str, others: tuple[Any, ...], *tensors: torch.Tensor) -> torch.Tensor:
        """`others` has the operator's arguments after the tensors."""
        result: torch.Tensor = _operator(equation, list(tensors), *others)
        _remember(ctx, (equation, tensors, *others), result)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)  # a tangent of zeros would turn an inf into NaN
        return result

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (cotangent,) = cotangents
        needed = [wanted and cotangent is not None for wanted in ctx.needs_input_grad[2:]]
        return None, None, *_gradients(ctx, cotangent, needed)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """An einsum is linear in each operand."""
        primals = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
        others = ctx.dtype, ctx.settings, ctx.exchanged, ctx.shape
        terms = [
            _operator(ctx.equation, [*primals[:i], tangent, *primals[i + 1 :]], *others)
            for i, tangent in enumerate(tangents[2:])
            if tangent is not None
        ]
        return sum(terms[1:], terms[0])


def differentiable(equation: str, tensors: list[torch.Tensor], *others: Any) -> Any:
    """The operator, with its arguments, in whichever modes of differentiation are at work."""
    in_forward_mode = not torch.compiler.is_compiling() and forward_ad._current_level >= 0
    if in_forward_mode and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        return _WithTangents.apply(equation, others, *tensors)  # type: ignore[no-untyped-call]
    return _operator(equation, tensors, *others)
