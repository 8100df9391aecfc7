"""Runs one stage's slices in order, loading the next while it computes this one."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ...planner.language.network import Operand
from ...planner.memory.stage import Box, Layout, Stage
from ..arrays.blocks import Sink, Source
from ..devices.base import Buffer, Device, Transfer, wait
from ..devices.resident import Resident
from .instructions import Program
from .monitor import Monitor

Input = Source | Resident
Output = Sink | Resident
Load = Callable[[Source, Box], tuple[Buffer, Transfer]]


class PreparedStage:
    """A stage on a device, which keeps its programs for later jobs."""

    def __init__(self, stage: Stage, device: Device, precision: str, limit: int | None) -> None:
        self.stage, self.device, self.precision, self.limit = stage, device, precision, limit
        self._programs: dict[Hashable, Program] = {}

    def program(self, extents: tuple[int, ...], layouts: dict[int, Layout]) -> Program:
        key = extents, tuple(layouts.values())
        if key not in self._programs:
            self._programs[key] = Program(
                self.stage, self.device, self.precision, self.limit, extents, layouts
            )
        return self._programs[key]


class _Loading(NamedTuple):
    position: int
    buffers: dict[int, Buffer]
    transfer: Transfer


class Runner:
    """A slice's position is its number among all of the stage's slices."""

    def __init__(
        self, prepared: PreparedStage, inputs: Sequence[Input], monitor: Monitor, load: Load | None = None
    ) -> None:
        self.prepared, self.stage, self.device = prepared, prepared.stage, prepared.device
        self.inputs, self.monitor = inputs, monitor
        # No reference to `self`, which would keep the buffers until the next garbage collection.
        self._load = load or partial(prepared.device.load, report=monitor.moved)
        closing = {node for step in self.stage.steps.closing for node in step.reads}
        self._body_inputs = [node for node in self.stage.used_inputs if node not in closing]
        self._closing_inputs = [node for node in self.stage.used_inputs if node in closing]
        self._buffers: dict[int, Buffer] = {}
        self._last: int | None = None
        self._ahead: _Loading | None = None

    def box(self, node: int, block: int) -> Box:
        return self.stage.box(node, self.stage.ranges(block * self.stage.slices_per_block))

    def total_operand(self, block: int) -> Operand:
        """A block's total, as an array of its own."""
        total = self.stage.steps.total
        return Operand(
            tuple(map(len, self.box(total, block))), self.stage.steps.nodes[total].dtype, "a partial sum"
        )

    def add_up(
        self,
        positions: range,
        total: Buffer | None = None,
        then: int | None = None,
        after_each: Callable[[int, Buffer], None] | None = None,
    ) -> Buffer:
        """Add slices of one block to a total, or to nothing. `then` is the position that will come next."""
        node, buffers = self.stage.steps.total, self._buffers
        for position in positions:
            unchanged = self._unchanged_loops(self._last, position)
            for stale in [x for x in buffers if x != node and self.stage.depths[x] > unchanged]:
                del buffers[stale]
            loading = self._ahead if self._ahead and self._ahead.position == position else None
            self._ahead = None
            loading = loading or self._start(position, self._body_inputs, unchanged)
            program = self._program(position)
            self._arrive(loading)
            upcoming = position + 1 if position + 1 in positions else then
            if upcoming is not None:
                self._ahead = self._start(
                    upcoming, self._body_inputs, self._unchanged_loops(position, upcoming)
                )
            with self.monitor.phase("compile"):
                self.device.finish_compiling()
            with self.monitor.phase("kernels"):
                if total:
                    buffers[node], total = total, None
                elif position == positions.start:
                    program.run(program.opening, buffers)
                program.run([x for x in program.body if x.depth > unchanged], buffers)
                if self.monitor.exact:
                    self.device.synchronize()
            self._last = position
            self.monitor.advanced()
            if after_each:
                after_each(position + 1, buffers[node])
        return total or buffers.pop(node)

    def close(self, block: int, total: Buffer) -> Buffer:
        """A block of the result, from its total."""
        steps = self.stage.steps
        if not steps.closing:
            return total
        position = block * self.stage.slices_per_block
        loading, program = self._start(position, self._closing_inputs, -1), self._program(position)
        with self.monitor.phase("read"):
            wait(loading.transfer)
        with self.monitor.phase("kernels"):
            buffers = loading.buffers | {steps.total: total}
            program.run(program.closing, buffers)
        return buffers[steps.result]

    def store(self, block: int, result: Buffer, output: Output) -> Transfer:
        box = self.box(self.stage.steps.result, block)
        if isinstance(output, Resident):
            output.fill(box, result, self.device)
            return []
        with self.monitor.phase("write"):
            return self.device.store(result, output, box, self.monitor.moved)

    def _unchanged_loops(self, before: int | None, position: int) -> int:
        """The depth up to which nodes are as they were: -1 at the start, when there are none."""
        if before is None:
            return -1
        pairs = zip(self.stage.ranges(before).values(), self.stage.ranges(position).values())
        return next((depth for depth, (a, b) in enumerate(pairs) if a != b), len(self.stage.slices) - 1)

    def _start(self, position: int, nodes: Iterable[int], unchanged: int) -> _Loading:
        ranges, loading = self.stage.ranges(position), _Loading(position, {}, [])
        same: dict[Hashable, Buffer] = {}
        with self.monitor.phase("read"):
            for node in nodes:
                if self.stage.depths[node] <= unchanged:
                    continue
                source, box = self.inputs[node], self.stage.box(node, ranges)
                if isinstance(source, Resident):
                    loading.buffers[node] = source.block(box)[0]
                    continue
                if (source.identity, box) not in same:  # a file that is named twice is loaded once
                    same[source.identity, box], transfer = self._load(source, box)
                    loading.transfer.extend(transfer)
                loading.buffers[node] = same[source.identity, box]
        return loading

    def _arrive(self, loading: _Loading) -> None:
        with self.monitor.phase("read"):
            wait(loading.transfer)
        self._buffers.update(loading.buffers)
        loading.buffers.clear()

    def _program(self, position: int) -> Program:
        ranges, extents = self.stage.ranges(position), list(self.stage.network.extents)
        for label, span in ranges.items():
            extents[label] = len(span)
        layouts = {
            node: source.block(self.stage.box(node, ranges))[1]
            for node, source in enumerate(self.inputs)
            if isinstance(source, Resident)
        }
        with self.monitor.phase("compile"):
            return self.prepared.program(tuple(extents), layouts)
