"""Runs a whole plan: each stage in turn, with the values between them.

`Executable.run` streams blocks from any source to any sink. `Executable.bind` is for arrays that lie on the
device already, and turns a small job into one flat list of launches.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol, cast

from ...planner.fork_safety import cached_property
from ...planner.ir.network import Operand
from ...planner.memory.stage import Layout, dense_layout
from ...planner.options import Options
from ...planner.plan import GraphPlan, PlacedStage
from ..arrays.file_array import FileArray
from ..arrays.workspace import Workspace
from ..devices.base import Buffer, Device, Transfer, wait
from ..devices.resident import DeviceArray, DeviceValue
from ..devices.sequence import KernelCallable, Place
from ..schedule import FEWEST_BATCHED, lower_stage
from .commands import MOST_ARENA_BYTES, ZERO, CommandList, PreparedSchedule, arena_bytes
from .engine import Engine, OneDevice, exclusively
from .monitor import Monitor
from .slices import Input, Output

if TYPE_CHECKING:
    from .saved_progress import StageProgress


class Store(Protocol):
    """The place of a job's files: a `Workspace` or a `Checkpoint`. Stages are numbered from 0."""

    def require_room(self, size: int) -> None:
        """Raise an OSError unless its disk has room for files of this many bytes."""

    def stage_file(self, number: int, operand: Operand) -> FileArray:
        """Return the file for a stage's result."""

    def progress(self, number: int) -> "StageProgress | None":
        """Return what a checkpoint has recorded of a stage, if there is one."""

    def release(self, file: FileArray) -> None:
        """Give up a file that no later stage reads."""


class Executable:
    """Runs a plan's stages on an engine, any number of times. `executor.prepare` makes one."""

    def __init__(self, plan: GraphPlan, engine: Engine, options: Options) -> None:
        self.plan, self.engine, self.options = plan, engine, options
        self.peak_bytes, self._disk_bytes, self._stages = plan.peak_bytes, plan.disk_bytes, plan.stages
        self._runs = [engine.prepare(x.stage, x.memory_limit, options) for x in self._stages]
        self._last_reader = {name: number for number, x in enumerate(self._stages) for name in x.reads}

    @property
    def needs_seeking(self) -> bool:
        """True if an output's blocks may come in any order, so that it cannot be a pipe."""
        last_stages = [x.stage for x in self._stages if x.makes in self.plan.graph.outputs]
        return self.engine.needs_files or any(stage.blocks > 1 for stage in last_stages)

    def start(
        self, inputs: Mapping[str, Input], outputs: Mapping[str, Output], monitor: Monitor, store: Store
    ) -> Transfer:
        """Compute everything. The last block may still be on its way to its output when this returns."""
        plan = self.plan
        store.require_room(self._disk_bytes)
        if plan.memory_limit:
            self.engine.reserve(plan.memory_limit)
        values = dict(inputs)  # those that a later stage reads
        for name, source in inputs.items():
            if name in plan.kept and not isinstance(source, DeviceArray | DeviceValue):
                values[name] = DeviceValue(source.operand, source)
        leaving: Transfer = []
        for number, (stage, reads, makes, _, overwrites) in enumerate(self._stages):
            with monitor.phase("write"):
                wait(leaving)
            if makes in outputs:
                output = outputs[makes]
                if makes in self._last_reader:
                    values[makes] = cast(Input, output)
            elif overwrites:
                output = values[makes] = _memory_of(values[overwrites])
            elif makes in plan.kept:
                output = values[makes] = DeviceValue(stage.network.result)
            else:
                output = values[makes] = store.stage_file(number, stage.network.result)
            leaving = self._runs[number]([values[x] for x in reads], output, monitor, store.progress(number))
            for name in {x for x in reads if self._last_reader[x] == number}:
                _drop(values, name, None if name in inputs or name in outputs else store)
        return leaving

    def run(
        self,
        inputs: Mapping[str, Input],
        outputs: Mapping[str, Output],
        monitor: Monitor | None = None,
        store: Store | None = None,
    ) -> None:
        """Compute everything, and wait for the end. By default any files lie in TMPDIR."""
        monitor = monitor or Monitor()
        with Workspace() as workspace:
            transfer = self.start(inputs, outputs, monitor, store or workspace)
            with monitor.phase("write"):
                wait(transfer)

    @cached_property
    def is_resident(self) -> bool:
        """True if no stage has slices and no value goes to a file, so that a run is nothing but launches."""
        in_memory = self.plan.kept.union(self.plan.graph.outputs)
        return not any(x.stage.slices or x.makes not in in_memory for x in self._stages)

    def bind(self, layouts: Sequence[Layout], sizes: Mapping[int, int] | None = None) -> KernelCallable:
        """Return a callable that takes the address of each input, and then of each output, on the device.

        The inputs have these layouts, and the outputs are dense. Those `needing_zeros` must hold zeros.
        A plan that `is_resident` also runs smaller arrays: `sizes` has their size for each of the plan's.
        """
        assert isinstance(self.engine, OneDevice)
        plan, device, graph = self.plan, self.engine.device, self.plan.graph
        if not self.is_resident:
            return partial(self._stream, device, layouts)
        names = [*dict(graph.inputs), *graph.outputs]
        by_name = dict(zip(names, layouts))
        as_one_list = plan.memory_limit is None and self.intermediate_bytes <= MOST_ARENA_BYTES
        resident = ResidentPlan(plan, device, self.options, by_name, as_one_list, sizes)
        if as_one_list:
            return resident.recorded(names)
        return lambda addresses: resident.run({name: Buffer(x, None) for name, x in zip(names, addresses)})

    @cached_property
    def needing_zeros(self) -> set[str]:
        """The values of which a run skips blocks, as the slices of a gradient's diagonal do."""
        return {x.makes for x in self._stages if x.stage.slices and x.stage.network.writes_diagonal}

    @cached_property
    def intermediate_bytes(self) -> int:
        """The bytes of all the intermediates together."""
        total, outputs = 0, set(self.plan.graph.outputs)
        for stage, _, makes, _, _ in self._stages:
            given = {stage.steps.result} if makes in outputs else set()
            total += sum(arena_bytes(stage.sizes[x]) for x in {step.output for step in stage.order} - given)
        return total

    def _stream(self, device: Device, layouts: Sequence[Layout], addresses: Sequence[int]) -> None:
        graph, buffers = self.plan.graph, [Buffer(x, None) for x in addresses]
        inputs = {
            name: DeviceArray(operand, buffer, layout.strides)
            for (name, operand), buffer, layout in zip(graph.inputs, buffers, layouts)
        }
        results = {x.makes: x.stage.network.result for x in self._stages}
        outputs = {}
        for name, buffer in zip(graph.outputs, buffers[len(inputs) :]):
            array = results[name]
            outputs[name] = DeviceArray(array, buffer, dense_layout(array.shape, array.memory_order).strides)
        with exclusively(device):
            self.run(inputs, outputs)


# Runs one stage in place of the interpreter, on the buffers of its inputs.
StageVisitor = Callable[[PlacedStage, PreparedSchedule, dict[int, Buffer]], None]


class ResidentPlan:
    """A plan with no slices, whose values all lie on one device, so that a run is nothing but launches."""

    def __init__(
        self,
        plan: GraphPlan,
        device: Device,
        options: Options,
        layouts: Mapping[str, Layout],
        as_one_list: bool = False,
        sizes: Mapping[int, int] | None = None,
    ) -> None:
        """Prepare each stage. Values that `layouts` lacks are dense.

        With `as_one_list` the stages will be `recorded`, so tiny steps of different ones can share launches.
        `sizes` is as `Executable.bind` takes it.
        """
        self._device, stages = device, plan.stages
        shares_launches = as_one_list and len(stages) > 1
        shares_launches &= sum(len(x.stage.order) for x in stages) >= FEWEST_BATCHED
        fewest = 1 if shares_launches else FEWEST_BATCHED
        outputs = set(plan.graph.outputs)
        last_reader = {name: x.makes for x in stages for name in x.reads if name not in outputs}
        self._stages: list[tuple[PlacedStage, PreparedSchedule, set[str]]] = []
        known: dict[object, PreparedSchedule] = {}  # equal nodes share their stage
        for x in stages:
            own = x.stage.in_place(
                {node: layouts[name] for node, name in enumerate(x.reads) if name in layouts}
            )
            key = id(x.stage), x.memory_limit, tuple(own.items())
            if key not in known:
                extents = [sizes[n] for n in x.stage.extents] if sizes else ()
                schedule = lower_stage(
                    x.stage, x.memory_limit, options, device.batches_launches, extents, own, fewest
                )
                known[key] = PreparedSchedule(schedule, device)
            dying = {name for name in x.reads if last_reader.get(name) == x.makes}
            self._stages.append((x, known[key], dying))

    def run(self, values: dict[str, Buffer], visit: StageVisitor | None = None) -> None:
        """Compute the outputs into `values`, which has the inputs. Each other value is dropped after its use.

        A stage that is visited never writes over an operand, so its steps can run many times.
        """
        for placed, schedule, dying in self._stages:
            stage, reads, makes, _, overwrites = placed
            buffers = {node: values[reads[node]] for node in stage.used_inputs}
            for node in stage.steps.counters:
                buffers[node] = Buffer(0, None)
            if makes in values or (overwrites and not visit):
                buffers[stage.steps.result] = values[overwrites or makes]
            if visit:
                visit(placed, schedule, buffers)
            else:
                schedule.run(schedule.whole(), buffers)
            values[makes] = buffers[stage.steps.result]
            for name in dying:
                values.pop(name, None)

    def recorded(self, names: Sequence[str]) -> KernelCallable:
        """Return all the stages as one callable, which takes the addresses of the values with these names."""
        commands, places = CommandList(self._device), {name: Place(slot) for slot, name in enumerate(names)}
        for (stage, reads, makes, _, _), schedule, _ in self._stages:
            if makes not in places:
                places[makes] = commands.temporary(stage.sizes[stage.steps.result])
            given = {node: places[name] for node, name in enumerate(reads)} | dict.fromkeys(
                stage.steps.counters, ZERO
            )
            commands.record(schedule.commands, given | {stage.steps.result: places[makes]})
        return commands.as_callable(len(names))


def _memory_of(value: Input) -> DeviceArray:
    """Return the memory of an intermediate that stays on the device."""
    found = value.filled if isinstance(value, DeviceValue) else value
    assert isinstance(found, DeviceArray)
    return found


def _drop(values: dict[str, Input], name: str, owner: Store | None) -> None:
    """Free a value's memory and, if it has an owner, its file."""
    value = values.pop(name)
    if owner and isinstance(value, FileArray):
        owner.release(value)
