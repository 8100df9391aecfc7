"""From a call's strings and strides to a prepared program, which the next such call finds again."""

import threading
from ast import literal_eval
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._settings import Settings
from .planner.dtypes import DTYPES
from .planner.errors import EinsumError
from .planner.language.network import Network, Operand, network_of
from .planner.memory.stage import Layout, dense_layout
from .planner.plan import Options, Plan, make_plan
from .planner.search.path import from_path
from .planner.search.problem import OBJECTIVES
from .planner.text import parse_bytes, shorten
from .runtime.arrays.blocks import memory_order
from .runtime.arrays.dtypes import dtype_name, result_dtype
from .runtime.devices.base import Buffer, Device, wait
from .runtime.devices.host import HostDevice
from .runtime.devices.resident import Resident
from .runtime.execute.executable import Executable
from .runtime.execute.monitor import Monitor
from .runtime.execute.slices import Input, Output

# What NumPy and opt_einsum call their searches. The order is always chosen: False never means a slow loop.
_OTHERS_SEARCHES = (
    "True",
    "False",
    "None",
    "auto",
    "auto-hq",
    "greedy",
    "optimal",
    "dp",
    "eager",
    "branch-all",
    "branch-1",
    "branch-2",
    "random-greedy",
    "random-greedy-128",
)
_KEPT_BYTES = 256 << 20  # of a GPU's memory between calls, outside torch's allocator
_TRANSFERS = threading.Lock()  # the driver's launches and buffers serve one call at a time


def name_of(dtype: Any, owner: str = "dtype") -> str:
    """A dtype of NumPy's or torch's, or its name."""
    name = str(dtype).removeprefix("torch.")
    if name in DTYPES:
        return name
    try:
        return dtype_name(np.dtype(dtype), owner)
    except TypeError:
        raise EinsumError(
            f"{owner} has unsupported dtype {dtype}; use a bool, int, float or complex type"
        ) from None


def bind(equation: str, operands: Sequence[Operand], dtype: str | None, settings: Settings) -> Network:
    return network_of(
        equation, operands, result_dtype((x.dtype for x in operands), dtype), bool(settings.words)
    )


def plan_network(network: Network, settings: Settings, free: int | None = None) -> Plan:
    optimize, precision, limit = settings.optimize, settings.precision, settings.memory_limit
    if precision not in ("full", "fast"):
        raise EinsumError(f"precision is 'full' or 'fast', not {precision!r}")
    options = Options(memory_limit=max(1, parse_bytes(limit)) if limit else free, spill=False)
    if optimize in OBJECTIVES:
        options = options._replace(minimize=optimize)
    elif optimize not in _OTHERS_SEARCHES:
        try:
            path = literal_eval(optimize)
        except (ValueError, SyntaxError):
            raise EinsumError(
                f"optimize is 'time', 'flops', 'size' or a path, not {shorten(optimize)!r}"
            ) from None
        if not (
            isinstance(path, list | tuple) and path and path[0] in _OTHERS_SEARCHES
        ):  # NumPy's (name, limit)
            options = options._replace(pairs=tuple(from_path(path, len(network.operands))))
    return make_plan(network, options)


def plan_shapes(
    equation: str, arrays: Sequence[Any], dtype: Any, settings: Settings
) -> tuple[list[tuple[int, ...]], dict[str, Any]]:
    from .runtime.report.description import describe
    from .triton_kernels.gpu import H100

    wanted, operands = None if dtype is None else name_of(dtype), []
    for i, array in enumerate(arrays):
        if not isinstance(array, tuple):
            array = array if hasattr(array, "dtype") else np.asarray(array)
            operands.append(Operand(tuple(array.shape), name_of(array.dtype, f"operand {i}")))
        elif all(isinstance(size, int | np.integer) and size >= 0 for size in array):
            operands.append(Operand(tuple(map(int, array)), wanted or "float32"))
        else:
            raise EinsumError(f"operand {i}, {array}, is not a shape")
    plan = plan_network(bind(equation, operands, wanted, settings), settings)
    return [x.shape for x in operands], describe(plan, H100, settings.precision)


def operand_at(shape: Sequence[int], dtype: str, layout: Layout, conjugate: bool = False) -> Operand:
    return Operand(tuple(shape), dtype, "", memory_order(layout.strides), conjugate)


class ResidentCall:
    """A plan for operands that lie on the device, with these layouts. Nothing is copied."""

    def __init__(
        self, network: Network, layouts: Sequence[Layout], settings: Settings, device: Device
    ) -> None:
        self.network, self.shape = network, network.shape
        self._layouts = layouts
        plan = plan_network(network, settings)
        self._executable = Executable(plan, device, settings.precision)
        prepared = self._executable.prepared[0]
        self._result = prepared.stage.steps.result
        self.sliced = plan.slices > 1
        self._program = (
            None if self.sliced else prepared.program(prepared.stage.extents, dict(enumerate(layouts)))
        )

    def __call__(self, buffers: Sequence[Buffer], result: Buffer) -> None:
        """`result` is dense, and zeroed if the plan is sliced: a gradient's diagonal skips blocks of it."""
        if program := self._program:
            nodes = dict(enumerate(buffers))
            nodes[self._result] = result
            return program.run(program.instructions, nodes)
        inputs = list(map(Resident, self.network.operands, buffers, (x.strides for x in self._layouts)))
        strides = dense_layout(self.shape, range(len(self.shape))).strides
        output = Resident(Operand(self.shape, self.network.dtype), result, strides)
        run_with_transfers(self._executable, inputs, output)


def run_with_transfers(executable: Executable, inputs: Sequence[Input], output: Output) -> None:
    with _TRANSFERS:
        try:
            wait(executable.start(inputs, output, Monitor()))
        finally:
            executable.device.reserve(0 if isinstance(executable.device, HostDevice) else _KEPT_BYTES)
