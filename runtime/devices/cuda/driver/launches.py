"""Launches cached cubins through the driver, one at a time or as a CUDA graph.

Both launchers use these graphs.
They are built node by node, since capturing a stream would restrict what other code may call meanwhile.
"""

import ctypes
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from .....planner.errors import DeviceError
from .....triton_kernels.gpu import TENSOR_MEMORY_COLUMNS, WARP
from .....triton_kernels.launch import Binary, Launch, Pointer
from ...base import Buffer
from .calls import DriverError, call, cu

_STATIC_SHARED = 48 << 10  # bytes of shared memory that CUDA gives any kernel; more must be asked for
_CELL_BYTES = 8  # the size of a pointer, and of the widest integer


def load_function(binary: Binary) -> Any:
    """Load a cubin into the current context, and return the handle of its kernel."""
    module = call(cu.cuModuleLoadData, binary.cubin)
    function = call(cu.cuModuleGetFunction, module, binary.name.encode())
    # The driver refuses too much shared memory, but it does not know of tensor memory, which a kernel
    # allocates.
    if binary.tensor_columns > TENSOR_MEMORY_COLUMNS:
        raise DeviceError(
            f"the kernel {binary.name} needs {binary.tensor_columns} columns of tensor memory, "
            f"and the GPU has {TENSOR_MEMORY_COLUMNS}"
        )
    if binary.shared_bytes > _STATIC_SHARED:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(cu.cuFuncSetAttribute, function, attribute, binary.shared_bytes)
    return function


def _bytes_of(integer_type: str) -> int:
    """Return the size of an integer type that Triton names by a letter and its bits, as in "i32"."""
    return int(integer_type[1:]) // 8


class KernelArguments:
    """A launch's parameters, packed as the compiled kernel declares them.

    Each parameter has an eight-byte cell. The driver reads only as many bytes as the parameter has, which on
    a little-endian machine are the low ones. Parameters that Triton appends to ours start as null.
    """

    def __init__(self, launch: Launch, binary: Binary) -> None:
        parameters = launch.parameters()
        sizes = tuple(_CELL_BYTES if isinstance(x, Pointer) else _bytes_of(x.type) for x in parameters)
        ours, added = binary.parameters[: len(sizes)], binary.parameters[len(sizes) :]
        too_wide = max(added, default=0) > _CELL_BYTES
        lacks_scratch_pointer = binary.global_scratch and not added
        if ours != sizes or too_wide or lacks_scratch_pointer:
            raise DeviceError(f"{binary.name} was compiled with unexpected parameters; use --launcher torch")
        count = len(binary.parameters)
        values = [getattr(x, "value", 0) for x in parameters]  # with 0 for each pointer
        self.cells = (ctypes.c_int64 * count)(*values)
        first = ctypes.addressof(self.cells)
        cell_addresses = range(first, first + _CELL_BYTES * count, _CELL_BYTES)
        self.table = (ctypes.c_void_p * count)(*cell_addresses)  # what `cuLaunchKernel` takes
        self.first_added = len(parameters)  # the cell for the address of Triton's own scratch
        self._pointers = [(i, x.slot, x.offset) for i, x in enumerate(parameters) if isinstance(x, Pointer)]

    def point_at(self, addresses: Sequence[int]) -> None:
        for i, slot, offset in self._pointers:
            self.cells[i] = addresses[slot] + offset


class LoadedKernel:
    """A callable launch. The arguments of `cuLaunchKernel` are built once, and a call sets the pointers."""

    def __init__(
        self, launch: Launch, binary: Binary, function: Any, allocate: Callable[[int], Buffer]
    ) -> None:
        self._arguments, self._allocate = KernelArguments(launch, binary), allocate
        self._scratch = binary.global_scratch * launch.grid[0] * launch.grid[1]
        table = ctypes.addressof(self._arguments.table)
        grid = *launch.grid, 1
        block = WARP * launch.warps, 1, 1
        default_stream = no_extra = 0
        self._call = function, *grid, *block, binary.shared_bytes, default_stream, table, no_extra

    def __call__(self, addresses: Sequence[int]) -> None:
        self._arguments.point_at(addresses)
        if self._scratch:
            scratch = self._allocate(self._scratch)
            self._arguments.cells[self._arguments.first_added] = scratch.address
        call(cu.cuLaunchKernel, *self._call)


# One node of a CUDA graph: a launch, its binary, its kernel's handle, and the address in each slot.
KernelNode = tuple[Launch, Binary, Any, Sequence[int]]

_KEPT = 128  # the most cached graphs, which bounds the driver's memory for them. Not measured.
# The errors with which the driver declines to build a graph. The context is still usable after them.
_REFUSALS = {
    cu.CUresult.CUDA_ERROR_CALL_REQUIRES_NEWER_DRIVER,
    cu.CUresult.CUDA_ERROR_INVALID_VALUE,
    cu.CUresult.CUDA_ERROR_NOT_PERMITTED,
    cu.CUresult.CUDA_ERROR_NOT_SUPPORTED,
    cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,
}


class GraphRefused(RuntimeError):
    """The launches cannot form a graph, but can still run one by one. So this is not a `DeviceError`."""


class CudaGraphCache:
    """One GPU's LRU cache of instantiated CUDA graphs.

    Only `launch` destroys a graph.
    A finalizer could run while the user captures a stream, and invalidate the capture.
    """

    def __init__(self, index: int) -> None:
        self._context = call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, index))
        self._built: OrderedDict[Hashable, Any] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()  # the driver lets one thread at a time use a graph

    def launch(self, key: Hashable, stream: int, nodes: Iterable[KernelNode] | None) -> bool:
        """Queue the graph with this key, building it from `nodes` if it is not cached.

        Returns False if there is neither a graph nor nodes, or if the stream is being captured.
        The caller must then launch the kernels itself.
        """
        call(cu.cuCtxPushCurrent, self._context)  # torch's threads may have another context, or none
        try:
            if call(cu.cuStreamIsCapturing, stream) != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE:
                return False
            with self._lock:
                if key not in self._built:
                    if nodes is None:
                        return False
                    self._built[key] = _built_or_refused(nodes)
                    if len(self._built) > _KEPT:  # one that is still running is freed when it ends
                        call(cu.cuGraphExecDestroy, self._built.popitem(last=False)[1])
                self._built.move_to_end(key)
                call(cu.cuGraphLaunch, self._built[key], stream)
            return True
        finally:
            call(cu.cuCtxPopCurrent)


def _built_or_refused(nodes: Iterable[KernelNode]) -> Any:
    try:
        return _instantiate(nodes)
    except DriverError as error:
        if error.result in _REFUSALS:
            raise GraphRefused(str(error)) from error
        raise


def _instantiate(nodes: Iterable[KernelNode]) -> Any:
    graph = call(cu.cuGraphCreate, 0)
    try:
        before: list[Any] = []
        for launch, binary, function, addresses in nodes:
            if binary.global_scratch:
                raise GraphRefused(f"{binary.name} needs scratch of Triton's own, which a graph cannot hold")
            arguments = KernelArguments(launch, binary)
            arguments.point_at(addresses)
            node = cu.CUDA_KERNEL_NODE_PARAMS()
            node.func, node.sharedMemBytes = function, binary.shared_bytes
            node.gridDimX, node.gridDimY, node.gridDimZ = *launch.grid, 1
            node.blockDimX, node.blockDimY, node.blockDimZ = WARP * launch.warps, 1, 1
            node.kernelParams = ctypes.addressof(arguments.table)  # the driver copies the values
            before = [call(cu.cuGraphAddKernelNode, graph, before, len(before), node)]
        return call(cu.cuGraphInstantiate, graph, 0)
    finally:
        call(cu.cuGraphDestroy, graph)
