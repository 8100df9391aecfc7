"""`einsum` of torch tensors: where it runs, and whether torch must see it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from ._autocast import autocast
from ._calls import name_of
from ._operator import differentiable
from ._settings import Settings
from ._subtrees import einsum_by_subtrees
from ._tensors import TORCH_DTYPES, compute
from .planner.errors import EinsumError
from .runtime.arrays.torch_arrays import from_numpy

_PLAIN = (torch.Tensor, torch.nn.Parameter)  # a subclass may want to see the operator
_MODE = torch._C._TorchDispatchModeKey
_TRACING_MODES = (_MODE.FAKE, _MODE.PROXY, _MODE.FUNCTIONAL)


def einsum_of_tensors(
    equation: str, operands: Sequence[Any], out: Any, dtype: Any, settings: Settings
) -> Any:
    """Every call comes through here, so it asks each tensor for as little as it can."""
    traced = torch.compiler.is_compiling()  # then shapes may be symbols, of which no tree can be planned
    watched = False  # by a dispatch mode, which sees only what goes through an operator
    if not traced:
        if torch._C._are_functorch_transforms_active():
            raise EinsumError(
                "the torch.func transforms are not supported; use torch.autograd, or a batch label"
            )
        watched = torch._C._len_torch_dispatch_stack() > 0
        traced = torch._C._is_tracing() or (watched and _in_a_tracing_mode())
    place, recording, recorded = None, torch.is_grad_enabled(), False
    for x in operands:
        device = x.device if isinstance(x, torch.Tensor) else None
        if device is None or (place is not None and device != place):
            return einsum_of_tensors(equation, _on_one_device(operands), out, dtype, settings)
        place = device
        traced = traced or type(x) not in _PLAIN
        recorded = recorded or (recording and x.requires_grad)
    assert place is not None
    kind = "cuda" if operands[0].is_cuda else "cpu" if operands[0].is_cpu else ""
    if dtype is not None:
        dtype = dtype if isinstance(dtype, torch.dtype) else TORCH_DTYPES[name_of(dtype)]
    elif kind and torch.is_autocast_enabled(kind):
        operands = autocast(equation, operands, kind, bool(settings.words))
    if traced or not kind or (watched and not recorded):
        result = differentiable(equation, list(operands), dtype, "|".join(settings), [], [])
    elif recorded or forward_ad._current_level >= 0:
        result = einsum_by_subtrees(equation, operands, dtype, settings)
    else:  # torch's dispatcher would cost more than the launch
        result = compute(equation, operands, dtype, settings, (), (), place)
    if out is None:
        return result
    if not isinstance(out, torch.Tensor) or out.shape != result.shape:
        raise EinsumError(f"out must be a tensor of the result's shape, {tuple(result.shape)}")
    if not torch.can_cast(result.dtype, out.dtype):
        raise EinsumError(f"cannot cast the {result.dtype} result to out, which is {out.dtype}")
    return out.copy_(result)


def _in_a_tracing_mode() -> bool:
    """No other mode may change what a call saves: `torch.utils.checkpoint` may run it again outside."""
    return any(torch._C._get_dispatch_mode(key) is not None for key in _TRACING_MODES)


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
