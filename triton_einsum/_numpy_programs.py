"""A program's call on NumPy arrays: in place if it is small and on the host, and otherwise streamed."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf
from typing import Any

import numpy as np

from ._arrays import name_of
from ._calls import GraphCall, bind_call
from ._numpy import NUMPY, address_of, addressed, are_addressable, device_for, is_addressable, source_of
from ._programs import (
    REMEMBERED,
    Numbers,
    NumbersKey,
    ProgramCall,
    SpecialisedProgram,
    numbers_key,
    specialised,
)
from ._tracing import uncompiled
from .planner.errors import EinsumError
from .planner.ir.network import Operand
from .planner.steps.contraction import ALIGNMENT
from .runtime.arrays.blocks import Array, MemoryArray
from .runtime.arrays.dtypes import numpy_dtype
from .runtime.arrays.workspace import Workspace
from .runtime.devices.base import Buffer, Device
from .runtime.devices.host_device import HostDevice
from .runtime.devices.resident import DeviceArray
from .runtime.execute.engine import Replanned, exclusively
from .runtime.execute.monitor import Monitor
from .runtime.execute.program import PreparedProgram
from .runtime.executor import prepare_in_place

_Located = tuple[Array, int, Any]  # an array, its address and its signature
# From the inputs and their addresses to the outputs.
_Launcher = Callable[[Sequence[Array], list[int]], list[Array]]

_PLAIN = {np.ndarray}
# A program on NumPy arrays that needs no more than this is not worth measuring the free memory for, or
# slicing to it. Not measured.
_SMALL_BYTES = 32 << 20


@uncompiled
def program_of_arrays(call: ProgramCall, arrays: Sequence[Any], numbers: Numbers) -> list[Any]:
    """Return a program's outputs. The arrays, which may be datasets, are in its inputs' order."""
    key = numbers_key(numbers)
    if set(map(type, arrays)) <= _PLAIN:
        addresses, signatures = addressed(arrays)
        if run := _in_place(call, signatures, key):
            return [x if x.ndim else x[()] for x in run(arrays, addresses)]
    device = device_for(call.options.device)
    for name, x in zip(call.array_names(key), arrays):
        name_of(x.dtype, name)  # for an error that names the input
    operands = tuple([source_of(x).operand._replace(name="") for x in arrays])
    outputs = _stream(*_streamed(call, operands, key, device), arrays, device)
    return [x if x.ndim else x[()] for x in map(outputs.__getitem__, call.outputs)]


@lru_cache(REMEMBERED)
def _in_place(call: ProgramCall, signatures: tuple[Any, ...], numbers: NumbersKey) -> _Launcher | None:
    """Return the program as a function, if the host can read its arrays in place and needs no limit."""
    operands = [NUMPY.describe(x, name)[0] for name, x in zip(call.array_names(numbers), signatures)]
    device = device_for(call.options.device)
    if call.options.memory_limit or not (isinstance(device, HostDevice) and are_addressable(signatures)):
        return None
    program = specialised(call, operands, numbers)
    if sum(_needed_bytes(x, device) for x in program.calls.values()) > _SMALL_BYTES:
        return None
    scalar_addresses, scalar_signatures = addressed(program.scalars)
    signatures += scalar_signatures

    def iterate(arrays: Sequence[Array], addresses: list[int]) -> list[Array]:
        inputs = list(zip([*arrays, *program.scalars], addresses + scalar_addresses, signatures))
        return [
            x for x, _, _ in program.iterate(inputs, partial(_run_in_place, device), lambda x: x[0].item())
        ]

    only, *others = program.calls.values()
    if others or only.graph.guards:
        return iterate
    # With one graph, all that is left to a call is to put the addresses in that graph's order.
    reads = [program.names.index(name) for name, _ in only.graph.inputs]
    bound = bind_call(only, (), tuple(signatures[i] for i in reads), device, NUMPY)

    def launch(_arrays: Sequence[Array], addresses: list[int]) -> list[Array]:
        addresses += map(address_of, program.scalars)
        results = [allocate() for allocate in bound.allocators]
        bound.run([*map(addresses.__getitem__, reads), *map(address_of, results)])
        return results

    return launch


@lru_cache(REMEMBERED)
def _needed_bytes(call: GraphCall, device: Device) -> float:
    """Return at least the bytes of the arrays that a call holds at once, beside its inputs."""
    graph = call.bind([x for _, x in call.graph.inputs])  # as `bind_call` has it, so that they share a plan
    try:
        executable, _ = prepare_in_place(graph, call.options, device)
    except EinsumError:  # the streamed job reports it, with the true sizes and the free memory
        return inf
    arrays = graph.arrays()
    all_values = executable.intermediate_bytes + sum(arrays[x].bytes for x in graph.outputs)
    return min(executable.peak_bytes, all_values) if executable.is_resident else executable.peak_bytes


@lru_cache(REMEMBERED)
def _streamed(
    call: ProgramCall, operands: tuple[Operand, ...], numbers: NumbersKey, device: Device
) -> tuple[SpecialisedProgram, Replanned[PreparedProgram]]:
    """Return the program as the command runs it, whose graphs share the free memory."""
    program = SpecialisedProgram(call, operands, numbers)
    return program, Replanned(device, partial(PreparedProgram, program.compiled, call.options))


def _run_in_place(device: Device, call: GraphCall, inputs: list[_Located]) -> list[_Located]:
    _, addresses, signatures = zip(*inputs)
    bound = bind_call(call, (), signatures, device, NUMPY)
    results = []
    for allocate in bound.allocators:
        x = allocate()
        address = address_of(x)
        results.append((x, address, (x.shape, x.dtype, x.strides, address % ALIGNMENT)))
        addresses += (address,)
    bound.run(addresses)
    if bound.graph.guards:
        bound.graph.require_fit(lambda name: results[bound.graph.outputs.index(name)][0].item())
    return results


def _stream(
    program: SpecialisedProgram, prepared: Replanned[PreparedProgram], arrays: Sequence[Any], device: Device
) -> dict[str, Array]:
    compiled = program.compiled
    with device.borrowed(), exclusively(device), Workspace() as workspace:
        loop, monitor = prepared.current(), Monitor()
        inputs = {name: _as_input(x, device) for name, x in zip(program.names, [*arrays, *program.scalars])}
        done, values = loop.advance(inputs, workspace, monitor)
        final = compiled.final_phase(done)
        results = {output: _new_array(final.graph.arrays()[output]) for output in final.makes.values()}
        loop.run(
            final, values, {name: _as_input(x, device) for name, x in results.items()}, monitor, workspace
        )
        values.clear()  # before the device gives back what is free
    return final.results(results)


def _new_array(array: Operand) -> Array:
    return np.zeros(array.shape, numpy_dtype(array.dtype))  # since the slices of a diagonal skip blocks


def _as_input(array: Any, device: Device) -> DeviceArray | MemoryArray:
    """Return an array as a job reads or writes it. A device on the host uses it where it lies."""
    source = source_of(array)
    if isinstance(device, HostDevice) and isinstance(array, np.ndarray) and is_addressable(array):
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return DeviceArray(source.operand, Buffer(array.ctypes.data, array), strides)
    return source  # type: ignore[return-value]
