"""cuTENSOR 2 as a peer, through its C API: the default algorithm, no JIT, and all the workspace it wants."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch

_Pointer = ctypes.c_void_p

# The enumerations of cutensor/types.h, and of CUDA's library_types.h.
_OP_IDENTITY = 1
_ALGO_DEFAULT = -1
_JIT_MODE_NONE = 0
_WORKSPACE_MAX = 3
_DATA_TYPES = {
    torch.float32: 0,
    torch.float64: 1,
    torch.float16: 2,
    torch.complex64: 4,
    torch.complex128: 5,
    torch.bfloat16: 14,
}
_ALIGNMENT = 256  # of cudaMalloc's memory, and so of each tensor that torch allocates on a GPU
_DEFAULT_STREAM = _Pointer()  # on which torch and our own kernels run too


@cache
def _library() -> ctypes.CDLL:
    """The file that CUTENSOR_SO names, or else that of an installed wheel or package."""
    if path := os.environ.get("CUTENSOR_SO"):
        matrix = torch.zeros(8, 8, dtype=torch.float16, device="cuda")
        matrix.matmul(matrix)  # torch loads cuBLASLt, which cuTENSOR links to
    else:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("cutensor").abs_path
    library = ctypes.CDLL(path)
    library.cutensorGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cutensor{name}")(*arguments):
        raise RuntimeError(f"cutensor{name}: {_library().cutensorGetErrorString(status).decode()}")


@cache
def _handle() -> _Pointer:
    handle = _Pointer()
    _call("Create", ctypes.byref(handle))
    return handle


def version() -> str:
    """Fails unless the library loads and starts on this GPU."""
    _handle()
    number = _library().cutensorGetVersion()  # 20201 is 2.2.1
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def settings(operands: Sequence[torch.Tensor]) -> list[str]:
    """The compute descriptors that are meant to keep the dtype's accuracy. It takes one or two operands."""
    dtype = operands[0].dtype
    if len(operands) > 2:
        return []
    if dtype in (torch.float64, torch.complex128):
        return ["64F"]
    if len(operands) == 2 and dtype in (torch.float32, torch.complex64):
        return ["32F", "3XTF32", "9X16BF"]
    return ["32F"]


@contextmanager
def planned(equation: str, tensors: Sequence[torch.Tensor], setting: str) -> Iterator[Callable[[], None]]:
    """A call that writes the einsum of the other tensors to the last.

    Raises ValueError if this version lacks the setting, and RuntimeError if it refuses the job.
    """
    compute = _Pointer.in_dll(_library(), f"CUTENSOR_COMPUTE_DESC_{setting}")
    scalar = (ctypes.c_double if setting == "64F" else ctypes.c_float) * 2  # a real one reads the first
    one, zero = scalar(1, 0), scalar(0, 0)
    terms = equation.replace("->", ",").split(",")
    *sources, target = (_Pointer(x.data_ptr()) for x in tensors)
    with ExitStack() as made:
        *inputs, output = (_describe(made, tensor, term) for tensor, term in zip(tensors, terms, strict=True))
        preference = _create(made, "PlanPreference", _ALGO_DEFAULT, _JIT_MODE_NONE)
        workspace_bytes = ctypes.c_uint64(0)
        if len(inputs) == 1:
            operation = _create(made, "Permutation", *inputs[0], _OP_IDENTITY, *output, compute)
            plan = _create(made, "Plan", operation, preference, workspace_bytes)
            yield partial(_call, "Permute", _handle(), plan, one, *sources, target, _DEFAULT_STREAM)
            return
        # It computes D = one * A B + zero * C, and the output stands for both C and D.
        read = [x for tensor in (*inputs, output) for x in (*tensor, _OP_IDENTITY)]
        operation = _create(made, "Contraction", *read, *output, compute)
        estimate = ctypes.byref(workspace_bytes)
        _call("EstimateWorkspaceSize", _handle(), operation, preference, _WORKSPACE_MAX, estimate)
        plan = _create(made, "Plan", operation, preference, workspace_bytes)
        workspace = torch.empty(workspace_bytes.value, dtype=torch.uint8, device=tensors[0].device)
        data = one, *sources, zero, target, target, _Pointer(workspace.data_ptr()), workspace_bytes
        yield partial(_call, "Contract", _handle(), plan, *data, _DEFAULT_STREAM)


def _create(made: ExitStack, kind: str, *arguments: Any) -> _Pointer:
    """An object that is destroyed when `made` closes."""
    created = _Pointer()
    _call(f"Create{kind}", _handle(), ctypes.byref(created), *arguments)
    is_operation = kind in ("Permutation", "Contraction")
    made.callback(_call, "DestroyOperationDescriptor" if is_operation else f"Destroy{kind}", created)
    return created


def _describe(made: ExitStack, tensor: torch.Tensor, term: str) -> tuple[_Pointer, Any]:
    """Its descriptor and its modes. cuTENSOR does not stretch axes of size 1, so those are left out."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size != 1]
    extents = (ctypes.c_int64 * len(axes))(*map(tensor.size, axes))
    strides = (ctypes.c_int64 * len(axes))(*map(tensor.stride, axes))
    modes = (ctypes.c_int32 * len(axes))(*(ord(term[axis]) for axis in axes))
    layout = len(axes), extents, strides, _DATA_TYPES[tensor.dtype], _ALIGNMENT
    return _create(made, "TensorDescriptor", *layout), modes
