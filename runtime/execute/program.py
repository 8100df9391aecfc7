"""Runs a program's phases on an engine, and holds the values that live from one phase to the next."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from ...planner.ir.network import Operand
from ...planner.options import Options
from ...planner.program.compiled import CompiledProgram, Phase
from ...planner.program.planning import disk_bytes, plan_phases
from ..arrays.blocks import MemoryArray, Source, copy, read_block, whole
from ..arrays.dtypes import numpy_dtype
from ..arrays.file_array import FileArray
from ..arrays.workspace import Workspace
from ..devices.base import wait
from ..devices.resident import DeviceArray, DeviceValue
from ..executor import prepare
from .engine import Engine, OneDevice
from .executable import Executable
from .monitor import Monitor
from .slices import Input, Output

if TYPE_CHECKING:
    from .iteration_checkpoint import IterationCheckpoint


def numbers_of(compiled: CompiledProgram) -> dict[str, np.ndarray]:
    """Return the constants that a program's graphs read, as 0-d arrays."""
    with np.errstate(all="ignore"):
        return {name: np.array(x).astype(numpy_dtype(dtype)) for name, (x, dtype) in compiled.numbers.items()}


class PreparedProgram:
    """A compiled program on an engine. It plans each phase once, and can run many times.

    A run is `advance`, and then `run` of the final phase on the values that this returns.
    """

    def __init__(self, compiled: CompiledProgram, options: Options, engine: Engine) -> None:
        self.compiled, self.engine = compiled, engine
        self._planned = plan_phases(
            compiled, options, engine.default_limit(), partial(prepare, engine=engine), engine.needs_files
        )
        self._on_device = set(self._planned.on_device)
        largest = max((x.peak_bytes for x in self._planned.by_phase.values()), default=0)
        self.peak_bytes = largest + sum(self._planned.on_device.values())
        self._disk_bytes = disk_bytes(compiled, lambda x: self.executable(x).plan, self._on_device)

    def executable(self, phase: Phase) -> Executable:
        return self._planned.of(phase)

    def run(
        self,
        phase: Phase,
        inputs: Mapping[str, Input],
        outputs: Mapping[str, Output],
        monitor: Monitor,
        workspace: Workspace,
    ) -> None:
        """Run one graph, and raise an error if one of its guards fails."""
        scalars = {name: self._scalar(Operand((), "float64"), workspace) for name, _ in phase.graph.guards}
        self.executable(phase).run(inputs, {**outputs, **scalars}, monitor, workspace)
        phase.graph.require_fit(lambda name: read_block(scalars[name], ()).item())
        for file in scalars.values():
            if isinstance(file, FileArray):
                workspace.release(file)

    def advance(
        self,
        inputs: Mapping[str, Input],
        workspace: Workspace,
        monitor: Monitor,
        done: int = 0,
        checkpoint: "IterationCheckpoint | None" = None,
    ) -> tuple[int, dict[str, Input]]:
        """Run everything before the final phase. Return the iteration count, and that phase's inputs.

        The first `done` iterations are skipped, since a checkpoint holds their results.
        """
        compiled = self.compiled
        workspace.require_room(self._disk_bytes)
        numbers = {name: MemoryArray(x, name) for name, x in numbers_of(compiled).items()}
        values: dict[str, Input] = {**inputs, **numbers}
        for name in self._on_device.intersection(values).difference(compiled.program.carried):
            if not isinstance(source := values[name], DeviceArray | DeviceValue):
                values[name] = DeviceValue(source.operand, source)
        own_files: dict[str, FileArray] = {}

        def run(phase: Phase) -> None:
            made = {
                name: self._place(name, x, workspace)
                for name, x in phase.results(phase.graph.arrays()).items()
            }
            outputs = {phase.makes[name]: place for name, place in made.items()}
            self.run(phase, values, outputs, monitor, workspace)
            for name, place in made.items():
                if name in own_files:
                    workspace.release(own_files.pop(name))
                if isinstance(place, FileArray):
                    own_files[name] = place
                values[name] = cast(Input, place)

        def fetch(name: str) -> complex:
            return cast(complex, read_block(cast(Source, values[name]), ()).item())

        def finished(count: int) -> None:
            if checkpoint:
                with monitor.phase("write"):
                    is_last = count == compiled.body_iterations and bool(compiled.program.until)
                    checkpoint.save(count, lambda name, file: self._write(values[name], file), is_last)
            monitor.iterated(count)

        return compiled.advance(run, fetch, done, finished, monitor.tested), values

    def _place(self, name: str, array: Operand, workspace: Workspace) -> Output:
        """Return a place for a value that outlives its phase."""
        if name in self._on_device:
            return DeviceValue(array)
        if name in self.compiled.program.tested:
            return self._scalar(array, workspace)
        return FileArray.create(workspace.path(), array)

    def _scalar(self, array: Operand, workspace: Workspace) -> MemoryArray | FileArray:
        """Return a place for a number that the host reads."""
        if self.engine.needs_files:
            return FileArray.create(workspace.path(), array)
        return MemoryArray(np.empty((), numpy_dtype(array.dtype)))

    def _write(self, value: Input, file: FileArray) -> None:
        """Copy a loop-carried value to a checkpoint's file."""
        if isinstance(value, DeviceValue):
            assert value.filled and isinstance(self.engine, OneDevice)
            wait(
                self.engine.device.store(value.filled.buffer, file, whole(file.operand.shape), lambda _: None)
            )
        else:
            copy(cast(Source, value), file)
