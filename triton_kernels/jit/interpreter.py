"""Run a `Launch` on host memory under Triton's interpreter.

The interpreter is switched on for one launch at a time, not by `TRITON_INTERPRET`, so that compiled
kernels can share the process. It is corrected where it differs from a GPU in ways that matter here: it
computes bfloat16 as numbers, drops the bits that TF32 drops, and has NumPy's functions for libdevice's.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter

from ...planner.fork_safety import process_lock
from ...planner.ir.functions import FUNCTIONS
from ..launch import Launch, Pointer, RuntimeInt, map_leaves
from .source import constant, function_of

core = tl.core  # the interpreter patches the language modules that it finds among a function's globals
_ONE_AT_A_TIME = process_lock()  # the patches below are global
_TF32_BITS = -0x2000  # a mask of all but float32's lowest 13 bits
_INTEGERS = {"i32": np.int32, "i64": np.int64, "u32": np.uint32}
_LIBDEVICE = {
    **{
        x.device: getattr(np, x.numpy)
        for x in FUNCTIONS.values()
        if hasattr(libdevice, x.device) and hasattr(np, x.numpy)
    },
    # Complex functions and floor division are built from these too.
    **{name: getattr(np, name) for name in ("sinh", "cosh", "hypot", "copysign", "fmod")},
    "atan2": np.arctan2,
    "erf": np.vectorize(math.erf),
}


def interpret(launch: Launch, addresses: Sequence[int]) -> None:
    """Run a launch. `addresses` has the host address of each slot's buffer."""

    def argument(leaf: Any) -> Any:
        if isinstance(leaf, Pointer):
            data = np.array([addresses[leaf.slot] + leaf.offset], np.uint64)
        elif isinstance(leaf, RuntimeInt):
            data = np.array([leaf.value], _INTEGERS[leaf.type])
        else:
            return constant(leaf)
        kind = tl.str_to_ty(leaf.type, None)
        return tl.tensor(interpreter.TensorHandle(data, kind), kind)

    builder, kernel = interpreter.interpreter_builder, _python(function_of(launch).fn)
    arguments = map_leaves(argument, launch.arguments)
    with _ONE_AT_A_TIME, np.errstate(all="ignore"):
        scope = interpreter._patch_lang(interpret)
        try:
            # A kernel's helpers are interpreted too.
            scope.set_attr(triton.JITFunction, "__call__", lambda self, *a, **k: _python(self.fn)(*a, **k))
            # With NumPy 2.4, Triton 3.6 cannot otherwise loop up to a run-time bound.
            scope.set_attr(tl.tensor, "__index__", lambda self: self.handle.data.item())
            scope.set_attr(builder, "options", replace(builder.options, sanitize_overflow=False))
            scope.set_attr(builder, "cast_impl", _cast)
            scope.set_attr(builder, "create_fp_to_fp", _cast)
            scope.set_attr(builder, "binary_op", _binary)
            scope.set_attr(builder, "create_dot", _dot)
            scope.set_attr(tl, "inline_asm_elementwise", _move)
            scope.set_attr(tl, "reduce", _extreme)
            for name, function in _LIBDEVICE.items():
                scope.set_attr(libdevice, name, partial(_call, function))
            builder.set_grid_dim(*launch.grid, 1)
            for x, y in np.ndindex(launch.grid):
                builder.set_grid_idx(x, y, 0)
                kernel(*arguments)
        finally:
            scope.restore()


@cache
def _python(function: Any) -> Any:
    """Return a kernel's function, rewritten as the interpreter runs it."""
    return interpreter.InterpretedFunction(function).rewrite()


def _bfloat16() -> Any:
    import ml_dtypes  # only now: 0.7 takes over a second

    return ml_dtypes.bfloat16


def _numbers(handle: Any) -> Any:
    """Return a value's numbers. The interpreter keeps bfloat16 as its bits, in uint16."""
    if handle.dtype.scalar.is_bf16():
        return handle.data.view(_bfloat16()).astype(np.float32)
    return handle.data


def _cast(handle: Any, target: Any, rounding: Any = None) -> Any:
    if target.scalar.is_bf16():
        data = _numbers(handle).astype(_bfloat16()).view(np.uint16)
    else:
        data = _numbers(handle).astype(interpreter._get_np_dtype(target))
    return interpreter.TensorHandle(data, target.scalar)


def _binary(left: Any, right: Any, function: Any) -> Any:
    """Apply a binary op, and type a comparison's result as bool.

    The interpreter would keep its arguments' type, and a scalar would then broadcast as a float.
    """
    result = interpreter.InterpreterBuilder.binary_op(interpreter.interpreter_builder, left, right, function)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _move(assembly: str, constraints: str, arguments: Sequence[Any], *_: Any) -> Any:
    """Stand in for inline assembly. The kernels' only assembly is a move of its first argument."""
    return arguments[0]


def _extreme(tile: Any, axis: int, combine: Any, keep_dims: bool) -> Any:
    """Stand in for `tl.reduce`, which would call `maximum` or `minimum` once for each element."""
    data = getattr(np, combine.fn.__name__).reduce(tile.handle.data, int(axis), keepdims=keep_dims)
    return tl.tensor(interpreter.TensorHandle(data, tile.dtype), tl.block_type(tile.dtype, list(data.shape)))


def _call(function: Any, first: Any, second: Any = None) -> Any:
    """Stand in for libdevice, in float64 so that the bits do not depend on which loop NumPy picks."""
    arguments = (first,) if second is None else tl.broadcast(first, second)
    data = function(*(x.handle.data.astype(np.float64) for x in arguments)).astype(first.handle.data.dtype)
    return tl.tensor(interpreter.TensorHandle(data, first.dtype), arguments[0].type)


def _dot(a: Any, b: Any, total: Any, precision: Any, *_: Any) -> Any:
    x, y = _numbers(a), _numbers(b)
    if a.dtype.scalar.is_fp32() and precision.name == "TF32":
        x, y = ((np.ascontiguousarray(z).view(np.int32) & _TF32_BITS).view(np.float32) for z in (x, y))
    return interpreter.TensorHandle(np.matmul(x, y, dtype=total.data.dtype) + total.data, total.dtype.scalar)
