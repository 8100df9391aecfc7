"""One launch of a cached cubin."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from .....planner.errors import DeviceError
from .....triton_kernels.binary import Binary
from .....triton_kernels.launch import Launch, Pointer
from ...base import Buffer
from .calls import call, cu

_STATIC_SHARED = 48 << 10  # more than this must be asked for


def load_function(binary: Binary) -> Any:
    module = call(cu.cuModuleLoadData, binary.cubin)
    function = call(cu.cuModuleGetFunction, module, binary.name.encode())
    if binary.shared_bytes > _STATIC_SHARED:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, attribute, binary.shared_bytes)
    return function


class Arguments:
    """A launch's parameters, packed as the compiled kernel declares them.

    Each has an eight-byte cell, of which the driver reads as many bytes as the parameter has: the low
    ones, on a little-endian machine. Parameters that Triton added after ours start as null.
    """

    def __init__(self, launch: Launch, binary: Binary) -> None:
        parameters = launch.parameters()
        sizes = tuple(8 if isinstance(x, Pointer) else int(x.type[1:]) // 8 for x in parameters)
        added = binary.parameters[len(sizes) :]
        if (
            binary.parameters[: len(sizes)] != sizes
            or max(added, default=0) > 8
            or (binary.global_scratch and not added)
        ):
            raise DeviceError(f"{binary.name} was compiled with unexpected parameters; use --launcher torch")
        self.cells = (ctypes.c_int64 * len(binary.parameters))(*(getattr(x, "value", 0) for x in parameters))
        first = ctypes.addressof(self.cells)
        self.table = (ctypes.c_void_p * len(self.cells))(*range(first, first + 8 * len(self.cells), 8))
        self.first_added = len(parameters)
        self._pointers = [(i, x.slot, x.offset) for i, x in enumerate(parameters) if isinstance(x, Pointer)]

    def point_at(self, addresses: Sequence[int]) -> None:
        for i, slot, offset in self._pointers:
            self.cells[i] = addresses[slot] + offset


class Kernel:
    def __init__(
        self, launch: Launch, binary: Binary, function: Any, allocate: Callable[[int], Buffer]
    ) -> None:
        self._arguments, self._allocate = Arguments(launch, binary), allocate
        self._scratch = binary.global_scratch * launch.grid[0] * launch.grid[1]
        table = ctypes.addressof(self._arguments.table)
        self._call = function, *launch.grid, 1, 32 * launch.warps, 1, 1, binary.shared_bytes, 0, table, 0

    def __call__(self, addresses: Sequence[int]) -> None:
        self._arguments.point_at(addresses)
        if self._scratch:
            scratch = self._allocate(self._scratch)
            self._arguments.cells[self._arguments.first_added] = scratch.address
        call(cu.cuLaunchKernel, *self._call)
