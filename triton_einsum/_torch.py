"""`einsum` of torch tensors, with gradients. Importing this registers the operator `triton_einsum::einsum`.

A gradient is an einsum in which the cotangent and an operand have traded places, and so is a gradient of
that. So one operator serves every order: `exchanged` lists the places that have been traded so far.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from ._autocast import autocast
from ._calls import ResidentCall, bind, name_of, operand_at
from ._settings import Settings
from .planner.dtypes import DTYPES
from .planner.errors import EinsumError
from .planner.language.gradient import gradient
from .planner.language.network import Network, Operand
from .planner.memory.stage import Layout
from .planner.steps.contraction import ALIGNMENT, alignment_of
from .runtime.arrays.torch_arrays import from_numpy
from .runtime.devices.base import Buffer, Device
from .runtime.devices.registry import open_device

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES}


def einsum_of_tensors(
    equation: str, operands: Sequence[Any], out: Any, dtype: Any, settings: Settings
) -> Any:
    """Every call comes through here, so it asks each tensor for as little as it can."""
    place, plain, recording = None, not torch.compiler.is_compiling(), torch.is_grad_enabled()
    if plain:
        if torch._C._are_functorch_transforms_active():
            raise EinsumError(
                "the torch.func transforms are not supported; use torch.autograd, or a batch label"
            )
        # A tracer sees only what goes through an operator, and a tangent needs `_WithTangents`.
        traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
        plain = not traced and forward_ad._current_level < 0
    for x in operands:
        device = x.device if isinstance(x, torch.Tensor) else None
        if device is None or (place is not None and device != place):
            return einsum_of_tensors(equation, _on_one_device(operands), out, dtype, settings)
        place, plain = device, plain and type(x) in _PLAIN and not (recording and x.requires_grad)
    assert place is not None
    kind = "cuda" if operands[0].is_cuda else "cpu" if operands[0].is_cpu else ""
    if dtype is not None:
        dtype = dtype if isinstance(dtype, torch.dtype) else _TORCH_DTYPES[name_of(dtype)]
    elif kind and torch.is_autocast_enabled(kind):
        operands = autocast(equation, operands, kind, bool(settings[4]))
    if plain and kind:  # torch's dispatcher would cost more than the launch
        result = _compute(equation, operands, dtype, settings, (), (), place)
    else:
        result = _differentiable(equation, list(operands), dtype, "|".join(settings), [], [])
    if out is None:
        return result
    if not isinstance(out, torch.Tensor) or out.shape != result.shape:
        raise EinsumError(f"out must be a tensor of the result's shape, {tuple(result.shape)}")
    if not torch.can_cast(result.dtype, out.dtype):
        raise EinsumError(f"cannot cast the {result.dtype} result to out, which is {out.dtype}")
    return out.copy_(result)


def from_foreign(array: Any) -> torch.Tensor:
    """torch has no negative strides, and ends the process when DLPack hands it one."""
    return from_dlpack(array.copy() if min(getattr(array, "strides", ()), default=0) < 0 else array)


def _on_one_device(operands: Sequence[Any]) -> list[torch.Tensor]:
    """Arrays, numbers and 0-d tensors join the others, as in torch."""
    tensors = list(operands)
    device = None
    for x in tensors:
        if isinstance(x, torch.Tensor) and (device is None or device.type == "cpu"):
            device = x.device
    for i, x in enumerate(tensors):
        if not isinstance(x, torch.Tensor):
            foreign = hasattr(x, "__dlpack__") and not isinstance(x, np.ndarray)
            tensors[i] = (from_foreign(x) if foreign else from_numpy(np.array(x))).to(device)
        elif x.device != device:
            if x.ndim:
                raise EinsumError(
                    f"operand {i} is on {x.device}, but another is on {device}; move them together"
                )
            tensors[i] = x.to(device)
    return tensors


def _compute(
    equation: str,
    tensors: Sequence[torch.Tensor],
    dtype: torch.dtype | None,
    settings: Settings,
    exchanged: tuple[int, ...],
    shape: tuple[int, ...],
    place: torch.device,
) -> torch.Tensor:
    buffers: list[Buffer] = []
    facts: list[Any] = []
    for x in tensors:
        if x.layout is not torch.strided:
            raise EinsumError(f"operand {len(facts)} is a {x.layout} tensor; make it dense")
        x = x.resolve_neg() if x.is_neg() else x
        address = x.data_ptr()
        buffers.append(Buffer(address, x))
        facts.append((x.shape, x.dtype, x.stride(), address % ALIGNMENT, x.is_conj()))
    call, allocate = _prepared(equation, tuple(facts), dtype, settings, exchanged, shape, place)
    result = allocate()
    call(buffers, Buffer(result.data_ptr(), result))
    return result


@lru_cache(2048)
def _prepared(
    equation: str,
    facts: tuple[Any, ...],
    dtype: torch.dtype | None,
    settings: Settings,
    exchanged: tuple[int, ...],
    shape: tuple[int, ...],
    place: torch.device,
) -> tuple[ResidentCall, Callable[[], torch.Tensor]]:
    layouts = [Layout(strides, alignment_of(offset)) for _, _, strides, offset, _ in facts]
    operands = [
        operand_at(size, name_of(kind, f"operand {i}"), layouts[i], conjugate)
        for i, (size, kind, _, _, conjugate) in enumerate(facts)
    ]
    network = _network(equation, operands, dtype, settings, exchanged, shape)
    if exchanged and settings[0].startswith(("[", "(")):  # a given order was for another network
        settings = ("time", *settings[1:])
    call = ResidentCall(network, layouts, settings, _device(place, settings[3]))
    make = torch.zeros if call.sliced and exchanged else torch.empty
    return call, partial(make, network.shape, dtype=_TORCH_DTYPES[network.dtype], device=place)


def _network(
    equation: str,
    operands: Sequence[Operand],
    dtype: torch.dtype | None,
    settings: Settings,
    exchanged: Sequence[int],
    shape: Sequence[int],
) -> Network:
    wanted = None if dtype is None else name_of(dtype)
    if not exchanged:
        return bind(equation, operands, wanted, settings)
    # Undo the exchanges to find the shapes that the equation speaks of, then make them again.
    shapes = [x.shape for x in operands]
    for index in reversed(exchanged):
        shapes[index], shape = tuple(shape), shapes[index]
    network = bind(equation, [Operand(x, wanted or "bool") for x in shapes], wanted, settings)
    for index in exchanged:
        network = gradient(network, index, Operand(network.shape, network.dtype))
    return network._replace(
        operands=tuple(
            x._replace(conjugate=x.conjugate ^ (old.conjugate and DTYPES[x.dtype].kind == "c"))
            for x, old in zip(operands, network.operands)
        )
    )


def _device(place: torch.device, name: str) -> Device:
    if place.type == "cuda" and name in ("", "auto", "cuda", str(place)):
        return open_device(str(place), "torch").device
    if place.type == "cpu" and name in ("", "auto", "cpu", "interpret"):
        return open_device("interpret" if name == "interpret" else "cpu").device
    if place.type in ("cpu", "cuda"):
        raise EinsumError(f"tensors are computed where they lie, on {place}; move them to {name} first")
    raise EinsumError(f"tensors on {place} are not supported; move them to the CPU or an NVIDIA GPU")


def _unpacked(settings: str) -> Settings:
    optimize, precision, limit, device, words = settings.split("|", 4)
    return optimize, precision, limit, device, words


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
    return _compute(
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
    network = _network(equation, operands, dtype, _unpacked(settings), (), ())
    return tensors[0].new_empty(network.shape, dtype=_TORCH_DTYPES[network.dtype])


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
            found = _differentiable(ctx.equation, others, ctx.dtype, ctx.settings, [*ctx.exchanged, i], shape)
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


def _differentiable(equation: str, tensors: list[torch.Tensor], *others: Any) -> Any:
    """The operator, with its arguments, in whichever modes of differentiation are at work."""
    in_forward_mode = not torch.compiler.is_compiling() and forward_ad._current_level >= 0
    if in_forward_mode and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        return _WithTangents.apply(equation, others, *tensors)  # type: ignore[no-untyped-call]
    return _operator(equation, tensors, *others)
