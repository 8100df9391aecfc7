"""Compile a `Launch` with Triton. Both launchers compile through here, so they run the same code."""

import re
from importlib import import_module
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ..gpu import TENSOR_MEMORY_COLUMNS, WARP
from ..launch import Launch, Pointer, RuntimeInt, Type, leaves, map_leaves


def function_of(launch: Launch) -> Any:
    if ":" in launch.kernel:  # a user's own copy of one, which a file from `--emit` runs
        module, _, name = launch.kernel.partition(":")
        return getattr(import_module(module), name)
    module, _, name = launch.kernel.rpartition(".")
    return getattr(import_module(f"..{module}", __package__), name)


class _TypedText(str):
    """A string in a tuple. Triton 3.6 asks each item for its type, and knows only that of a number itself."""

    @property
    def type(self) -> Any:
        return tl.constexpr(self).type


def constant(leaf: Any) -> Any:
    """Return a constant argument as Triton takes it."""
    if isinstance(leaf, str):
        return _TypedText(leaf)
    return tl.dtype(leaf.name) if isinstance(leaf, Type) else leaf


def compile_launch(launch: Launch, capability: int) -> Any:
    """Compile a launch, with no GPU and no torch. Types and alignments are never guessed from values."""
    function = triton.JITFunction(function_of(launch).fn, repr=lambda _: launch.name)
    types = map_leaves(
        lambda x: x.type if isinstance(x, Pointer | RuntimeInt) else "constexpr", launch.arguments
    )
    constants, attributes = {}, {}
    for path, leaf in leaves(launch.arguments):
        if not isinstance(leaf, Pointer | RuntimeInt):
            constants[path] = constant(leaf)
        elif leaf.multiple > 1:
            attributes[path] = [["tt.divisibility", leaf.multiple]]
    source = ASTSource(function, dict(zip(function.arg_names, types)), constants, attributes)
    options = {
        "num_warps": launch.warps,
        "num_stages": launch.stages,
        "maxnreg": launch.registers,
        "enable_fp_fusion": not launch.strict,  # Triton 3.9 warns that its default will change
        "enable_reflect_ftz": not launch.strict,  # whether libdevice flushes subnormals to zero
        "sanitize_overflow": False,
    }
    kernel = triton.compile(source, GPUTarget("cuda", capability, WARP), options)
    # Where Triton stages a tile depends on its version and on details that the tile rule cannot foresee.
    is_too_large = kernel.metadata.shared > launch.shared_bytes
    is_too_large |= (kernel.metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS
    if is_too_large and launch.stages > 1:
        return compile_launch(launch._replace(stages=launch.stages - 1), capability)
    # The lowering foresees the known cases. This catches any other, since the result would be wrong.
    if leaves_registers_in_flight(kernel.asm["ptx"]) and launch.stages > 1:
        return compile_launch(launch._replace(stages=1), capability)
    return kernel


def leaves_registers_in_flight(ptx: str) -> bool:
    """Return whether a `wgmma` reads its left operand from registers, and a wait lets some run on.

    ptxas before 13.3 can then fill those registers for the next step while they are still being read:
    https://github.com/triton-lang/triton/issues/9433.
    """
    # The left operand follows the accumulators' braces. It is in braces too if it is registers.
    from_registers = re.search(r"wgmma\.mma_async[^{;]*\{[^}]*\},\s*\{", ptx)
    partial_wait = re.search(r"wgmma\.wait_group\.sync\.aligned [1-9]", ptx)
    return bool(from_registers and partial_wait)
