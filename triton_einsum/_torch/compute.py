"""Runs a call on tensors where they lie, past autograd and the dispatcher, and moves arguments there."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .._arrays import as_array, is_foreign, name_of, numpy_name_of, operand_at
from .._calls import BoundCall, Call, GraphCall, Sizes, bind_call, semiring_name
from .._overrides import require_dense
from ..planner.dtypes import DTYPES
from ..planner.errors import EinsumError
from ..planner.ir.expr import SEMIRINGS
from ..planner.ir.network import Operand
from ..planner.memory.stage import Layout
from ..planner.options import MANY_RUNS
from ..planner.ranges import Range
from ..planner.steps.contraction import ALIGNMENT, alignment_of
from ..runtime.arrays.blocks import Array, MemoryArray
from ..runtime.arrays.torch_arrays import from_numpy
from ..runtime.devices.base import Device
from ..runtime.devices.cuda.torch_errors import raising_device_errors
from ..runtime.devices.registry import open_device
from ..runtime.execute.resizable import ArrayLayout
from ..runtime.semirings import range_of, recast_infinity, safe_dtype
from .dlpack import owned_tensor
from .internals import example_size

TORCH_DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPES}
# Torch cannot reduce these unsigned types, and 2.10 has no `where` for them. Each has a signed type's width.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}

Tensors = Sequence[torch.Tensor]
# All of a tensor that a bound call depends on: its shape, dtype and strides, its address modulo ALIGNMENT,
# and whether it is conjugated.
Signature = tuple[tuple[int, ...], torch.dtype, tuple[int, ...], int, bool]


class _Torch:
    """The `Library` of tensors."""

    expected_runs = MANY_RUNS

    def describe(self, signature: Signature, name: str) -> tuple[Operand, Layout]:
        shape, dtype, strides, offset, conjugate = signature
        return operand_at(shape, name_of(dtype, name), strides, conjugate), Layout(
            strides, alignment_of(offset)
        )

    def split(self, signature: Signature) -> tuple[Signature, ArrayLayout]:
        shape, dtype, strides, offset, conjugate = signature
        like = tuple([2 if n > 2 else n for n in shape])
        return (like, dtype, like, 0, conjugate), (shape, strides, alignment_of(offset))

    def device(self, place: torch.device, name: str) -> Device:
        if place.type == "cuda" and name in ("auto", "cuda", str(place)):
            return open_device(str(place), "torch").device
        if place.type == "cpu" and name in ("auto", "cpu", "interpret"):
            return open_device("interpret" if name == "interpret" else "cpu").device
        if place.type in ("cpu", "cuda"):
            raise EinsumError(f"tensors are computed where they lie, on {place}; move them to {name} first")
        raise EinsumError(f"tensors on {place} are not supported; move them to the CPU or an NVIDIA GPU")

    def allocator(self, array: Operand, place: torch.device, zeroed: bool) -> Callable[[], torch.Tensor]:
        return partial(_new_result, array.shape, TORCH_DTYPES[array.dtype], place, zeroed)


TORCH = _Torch()


def compute(call: Call, tensors: Tensors, sizes: Sizes = ()) -> list[torch.Tensor]:
    """Return the outputs of a call's graph."""
    _copies, addresses, signatures = _addressed(tensors)
    bound = bind_call(call, sizes, signatures, tensors[0].device, TORCH)
    if bound.checked and (widened := _in_safe_dtype(call, bound, tensors)):
        return widened
    results = [allocate() for allocate in bound.allocators]
    bound.run(addresses + [x.data_ptr() for x in results])
    if bound.graph.guards:
        bound.graph.require_fit(lambda name: results[bound.graph.outputs.index(name)].item())
    return results


def example_signatures(tensors: Tensors, may_be_symbolic: bool = True) -> tuple[Signature, ...]:
    """Return the signatures that a graph is planned by. A symbolic size counts as its traced value."""
    signatures: list[Signature] = []
    for x in tensors:
        if x.layout is not torch.strided:
            require_dense(x, f"operand {len(signatures)}")
        shape: Sizes = x.shape
        strides = x.stride()
        if may_be_symbolic:
            shape, strides = tuple(map(example_size, shape)), tuple(map(example_size, strides))
        signatures.append((shape, x.dtype, strides, 0, False))
    return tuple(signatures)


def operands_of(signatures: Sequence[Signature]) -> list[Operand]:
    return [TORCH.describe(x, f"operand {i}")[0] for i, x in enumerate(signatures)]


def _addressed(tensors: Tensors) -> tuple[list[torch.Tensor], list[int], tuple[Signature, ...]]:
    """Return copies that the caller must hold while it uses the addresses, the addresses, and the signatures.

    Every call comes through here, so it asks each tensor for as little as it can.
    """
    copies, addresses = [], []
    signatures: list[Signature] = []
    for x in tensors:
        if x.layout is not torch.strided:  # a traced graph calls the operator with whatever it is given
            require_dense(x, f"operand {len(signatures)}")
        address = x.data_ptr()
        if not address or x.is_neg():  # torch can make zeros, or negate, without touching memory
            copies.append(x := x.clone())
            address = x.data_ptr()
        addresses.append(address)
        signatures.append((x.shape, x.dtype, x.stride(), address % ALIGNMENT, x.is_conj()))
    return copies, addresses, tuple(signatures)


@raising_device_errors
def _new_result(shape: Sizes, dtype: torch.dtype, place: torch.device, zeroed: bool) -> torch.Tensor:
    """Allocate a contiguous tensor. Running out of memory is a `DeviceError`, as it is for any buffer."""
    return (torch.zeros if zeroed else torch.empty)(shape, dtype=dtype, device=place)


def _in_safe_dtype(call: Call, bound: BoundCall, tensors: Tensors) -> list[torch.Tensor] | None:
    """Check a semiring's operands. If its integers could wrap, return its result as computed in int64.

    The check waits for the GPU, which the capture of a CUDA graph forbids.
    """
    semiring = bound.checked and semiring_name(bound.checked)
    assert bound.checked and semiring
    if tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    graph, dtype = bound.graph, bound.checked.dtype
    operands = [(x.name or name, x.dtype) for name, x in graph.inputs]
    if (
        safe_dtype(semiring, dtype, operands, lambda i, infinity: _range_of(tensors[i].detach(), infinity))
        == dtype
    ):
        return None
    if isinstance(call, GraphCall):  # a batched einsum
        (node,) = call.graph.nodes
        nodes = (node._replace(op=node.op.replace(dtype="int64")),)
        call = GraphCall(call.graph._replace(nodes=nodes), call.options)
    else:
        call = call._replace(dtype="int64")
    return [recast_tensor(semiring, x, dtype) for x in compute(call, tensors)]


def _range_of(x: torch.Tensor, infinity: int | None) -> Range:
    """Return the range of 0 and a tensor's finite elements, as `semirings.range_of` does for a source."""
    if x.dtype in _SIGNED:
        return range_of(MemoryArray(x.cpu().numpy()), infinity)
    if not x.numel():
        return Range(0, 0)
    if infinity is not None or x.is_floating_point():
        x = x.masked_fill(x.isnan() if infinity is None else x == infinity, 0)
    lowest, highest = torch.stack(x.aminmax()).tolist()
    return Range(min(lowest, 0), max(highest, 0))


def recast_tensor(semiring: str, result: torch.Tensor, dtype: str) -> torch.Tensor:
    """Return a semiring's integer result in another dtype, with that dtype's infinity."""
    measure = partial(_range_of, result)
    infinities = recast_infinity(SEMIRINGS[semiring], name_of(result.dtype), dtype, measure)
    cast = result.to(TORCH_DTYPES[dtype])
    if not infinities:
        return cast
    old, new = infinities
    bits = _SIGNED.get(cast.dtype, cast.dtype)
    infinity = cast.new_tensor(new).view(bits)
    return torch.where(result == result.new_tensor(old), infinity, cast.view(bits)).view(cast.dtype)


def filled(scalar: Array, place: torch.device) -> torch.Tensor:
    """Return a NumPy array with no axes as a tensor. A CUDA graph can capture this fill, but not a copy."""
    return torch.full((), scalar.item(), dtype=TORCH_DTYPES[scalar.dtype.name], device=place)


def pinned(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return a view that makes a recorded graph fail unless the tensor has this shape."""
    for axis, size in enumerate(shape):
        if not isinstance(size, torch.Tensor):  # under `torch.jit.trace`, a size follows its input
            (tensor,) = tensor.split_with_sizes([size], axis)
    return tensor


def _converted(operand: Any, name: str, device: torch.device | None) -> torch.Tensor:
    if is_foreign(operand):
        return owned_tensor(operand, device)
    array = np.array(as_array(operand))
    numpy_name_of(array.dtype, name)  # refuses what no tensor can hold
    return from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False)).to(device)


def on_one_device(operands: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Return the operands as tensors on one device. Arrays, numbers and 0-d tensors move, as in torch."""
    first = getattr(operands[0], "device", None)
    for x in operands:
        if not isinstance(x, torch.Tensor) or x.device != first:
            return _moved(operands)
    return operands


def _moved(operands: Sequence[Any]) -> list[torch.Tensor]:
    tensors = list(operands)
    device = None
    for x in tensors:
        if isinstance(x, torch.Tensor) and (device is None or device.type == "cpu"):
            device = x.device
    for i, x in enumerate(tensors):
        if isinstance(x, bool):  # as a number that is added stands here; this can be traced and captured
            tensors[i] = torch.full((), int(x), dtype=torch.bool, device=device)  # jit records no bool fill
        elif not isinstance(x, torch.Tensor):
            tensors[i] = _converted(x, f"operand {i}", device)
        elif x.device != device:
            if x.ndim:
                raise EinsumError(
                    f"operand {i} is on {x.device}, but another is on {device}; move them together"
                )
            tensors[i] = x.to(device)
    return tensors
