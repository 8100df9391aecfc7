"""Runs an einsum, or one of its gradients, on tensors where they lie. torch records nothing of it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import torch

from ._calls import ResidentCall, bind, name_of, operand_at
from ._settings import Settings
from .planner.dtypes import DTYPES
from .planner.errors import EinsumError
from .planner.language.gradient import gradient
from .planner.language.network import Network, Operand
from .planner.memory.stage import Layout
from .planner.steps.contraction import ALIGNMENT, alignment_of
from .runtime.devices.base import Buffer, Device
from .runtime.devices.registry import open_device

TORCH_DTYPES = {name: getattr(torch, name) for name in DTYPES}


def compute(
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
    network = network_for(equation, operands, dtype, settings, exchanged, shape)
    if exchanged and settings.has_path:  # a given order was for another network
        settings = settings._replace(optimize="time")
    call = ResidentCall(network, layouts, settings, _device(place, settings.device))
    make = torch.zeros if call.sliced and exchanged else torch.empty
    return call, partial(make, network.shape, dtype=TORCH_DTYPES[network.dtype], device=place)


def network_for(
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
