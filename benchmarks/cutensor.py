"""cuTENSOR 2 as a peer, through its C API: the default algorithm, no JIT, and all the workspace it wants."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch

from triton_einsum.planner.network import Axes, Network
from triton_einsum.runtime.arrays import Array
from triton_einsum.runtime.device import Device
from triton_einsum.runtime.peers import Peer
from triton_einsum.runtime.torch_arrays import from_numpy, to_numpy

_POINTER = ctypes.c_void_p
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "complex64": 4, "complex128": 5, "bfloat16": 14}
_IDENTITY, _DEFAULT_ALGORITHM, _NO_JIT, _MOST_WORKSPACE = 1, -1, 0, 3


@cache
def library() -> ctypes.CDLL | None:
    """From CUTENSOR_SO, or the library path."""
    torch.zeros(8, 8, device="cuda").half().matmul(torch.zeros(8, 8, device="cuda").half())  # loads cuBLASLt
    try:
        return ctypes.CDLL(os.environ.get("CUTENSOR_SO", "libcutensor.so.2"))
    except OSError:
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), f"cutensor{name}")(*arguments):
        raise RuntimeError(f"cutensor{name} returned {status}")


@cache
def _handle() -> ctypes.c_void_p:
    handle = _POINTER()
    _call("Create", ctypes.byref(handle))
    return handle


def _create(name: str, *arguments: Any) -> ctypes.c_void_p:
    made = _POINTER()
    _call(f"Create{name}", _handle(), ctypes.byref(made), *arguments)
    return made


def _describe(tensor: torch.Tensor, axes: Axes, dtype: str) -> tuple[Any, Any]:
    """cuTENSOR does not broadcast, so axes of size 1 are left out."""
    kept = [axis for axis, label in enumerate(axes) if label is not None]
    sizes, strides = (
        (ctypes.c_int64 * len(kept))(*(x[axis] for axis in kept)) for x in (tensor.shape, tensor.stride())
    )
    descriptor = _create("TensorDescriptor", len(kept), sizes, strides, _DATA_TYPES[dtype], 256)
    return descriptor, (ctypes.c_int32 * len(kept))(*(axes[axis] for axis in kept))


def _planned(network: Network, tensors: Sequence[torch.Tensor], compute: str) -> Callable[[], None]:
    *inputs, output = (
        _describe(x, axes, network.dtype) for x, axes in zip(tensors, (*network.terms, network.output))
    )
    method = _POINTER.in_dll(library(), f"CUTENSOR_COMPUTE_DESC_{compute}")
    preference, size = _create("PlanPreference", _DEFAULT_ALGORITHM, _NO_JIT), ctypes.c_uint64()
    scalar = (ctypes.c_double if compute == "64F" else ctypes.c_float) * 2
    one, zero, places = scalar(1, 0), scalar(0, 0), [_POINTER(x.data_ptr()) for x in tensors]
    if len(inputs) == 1:
        plan = _create(
            "Plan", _create("Permutation", *inputs[0], _IDENTITY, *output, method), preference, size
        )
        return partial(_call, "Permute", _handle(), plan, one, *places, _POINTER())
    described = [x for tensor in (*inputs, output) for x in (*tensor, _IDENTITY)]
    operation = _create("Contraction", *described, *output, method)
    _call("EstimateWorkspaceSize", _handle(), operation, preference, _MOST_WORKSPACE, ctypes.byref(size))
    plan, workspace = (
        _create("Plan", operation, preference, size),
        torch.empty(size.value + 256, dtype=torch.int8, device="cuda"),
    )
    return lambda: _call(
        "Contract",
        _handle(),
        plan,
        one,
        *places[:2],
        zero,
        places[2],
        places[2],
        _POINTER(workspace.data_ptr()),
        size,
        _POINTER(),
    )


def peers(network: Network, arrays: Sequence[Array], device: Device) -> Iterator[Peer]:
    """One for each of its settings that keeps the dtype's accuracy. It takes one or two operands."""
    loaded = library()
    if loaded is None or len(arrays) > 2:
        return
    tensors = [from_numpy(x).cuda() for x in arrays]
    tensors.append(tensors[0].new_empty(network.shape))
    settings = ["64F"] if network.dtype in ("float64", "complex128") else ["32F"]
    if len(arrays) == 2 and network.dtype in ("float32", "complex64"):
        settings += ["3XTF32", "9X16BF"]
    for compute in settings:
        try:
            work = _planned(network, tensors, compute)
        except (RuntimeError, ValueError):  # this version or this GPU lacks the setting
            continue
        yield Peer(
            f"{loaded.cutensorGetVersion()} {compute}", work, device.clock, lambda _: to_numpy(tensors[-1])
        )
