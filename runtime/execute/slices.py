"""Runs one stage's slices in order, loading the next while it computes this one."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from ...planner.ir.network import Operand
from ...planner.memory.stage import Box, Layout, Stage
from ...planner.options import Options
from ..arrays.blocks import Sink, Source, whole
from ..devices.base import Buffer, Device, Transfer, wait
from ..devices.resident import DeviceArray, DeviceValue
from ..schedule import bundled_inputs, lower_stage
from .commands import NOTHING_KEPT, PreparedSchedule
from .monitor import Monitor

Input = Source | DeviceArray | DeviceValue
Output = Sink | DeviceArray | DeviceValue


class PreparedStage:
    """A stage on a device, which keeps the schedules of its slices for later runs."""

    def __init__(self, stage: Stage, device: Device, limit: int | None, options: Options) -> None:
        self.stage, self.device, self.limit, self.options = stage, device, limit, options
        self._schedules: dict[Hashable, PreparedSchedule] = {}
        self.bundled = set(bundled_inputs(stage, limit)[0] if device.batches_launches else ())

    def schedule(self, extents: tuple[int, ...], layouts: dict[int, Layout]) -> PreparedSchedule:
        """Return the schedule of a slice. One that an edge cuts short has other extents, and so its own."""
        key = extents, tuple(layouts.values())
        if key not in self._schedules:
            lowered = lower_stage(
                self.stage, self.limit, self.options, self.device.batches_launches, extents, layouts
            )
            self._schedules[key] = PreparedSchedule(lowered, self.device)
        return self._schedules[key]


class _Loading(NamedTuple):
    """A slice's inputs, while they are transferred to the device."""

    position: int  # of the slice
    buffers: dict[int, Buffer]  # by node
    transfer: Transfer  # that fills all of them


class StageRunner:
    """Runs a stage on one job's inputs. Each block of the output takes `accumulate`, `finish` and `store`.

    A slice's position is its number among all of the stage's slices. `ij,jk,i->ik`, with i in 2 slices and j
    in 3, has two blocks, of positions 0 to 2 and 3 to 5. The third operand has depth 1, since it sits in the
    loop over i alone. So it is loaded for positions 0 and 3, and kept in between.
    """

    def __init__(self, prepared: PreparedStage, inputs: Sequence[Input], monitor: Monitor) -> None:
        self.prepared, self.stage, self.device = prepared, prepared.stage, prepared.device
        self.monitor = monitor
        # No reference to `self`, which would keep the buffers until the next garbage collection.
        self._load = partial(prepared.device.load, report=monitor.moved)
        with monitor.phase("read"):
            self.inputs = [x.resident(self._load) if isinstance(x, DeviceValue) else x for x in inputs]
        epilogue = {node for step in self.stage.steps.epilogue for node in step.reads}
        self._body_inputs = [node for node in self.stage.used_inputs if node not in epilogue]
        self._body_inputs += self.stage.steps.counters
        self._epilogue_inputs = [node for node in self.stage.used_inputs if node in epilogue]
        self._buffers: dict[int, Buffer] = {}  # by node, what is live on the device
        self._last_position: int | None = None  # of the slice that left them there
        self._ahead: _Loading | None = None  # for the slice that is expected next

    def box(self, node: int, block: int) -> Box:
        """Return the part of a node that belongs to a block of the output."""
        return self.stage.box(node, self.stage.ranges(block * self.stage.slices_per_block))

    def accumulator_operand(self, block: int) -> Operand:
        """Return the shape and dtype of a block's accumulator."""
        accumulated = self.stage.steps.accumulator
        shape = tuple(map(len, self.box(accumulated, block)))
        return Operand(shape, self.stage.steps.nodes[accumulated].dtype, "a partial sum")

    def accumulate(
        self,
        positions: range,
        accumulated: Buffer | None = None,
        then: int | None = None,
        after_each: Callable[[int, Buffer], None] | None = None,
    ) -> Buffer:
        """Add slices of one block to the accumulator `accumulated`, or to a new one, and return it.

        `then` is the position that will come next, whose inputs are prefetched. `after_each` is called with
        the first position that the accumulator still lacks, and the accumulator.
        """
        accumulator_node, buffers = self.stage.steps.accumulator, self._buffers
        for position in positions:
            kept_depth = self._kept_depth(self._last_position, position)
            for stale in [x for x in buffers if x != accumulator_node and self.stage.depths[x] > kept_depth]:
                del buffers[stale]
            loading = self._ahead if self._ahead and self._ahead.position == position else None
            self._ahead = None
            loading = loading or self._start_loading(position, self._body_inputs, kept_depth)
            schedule = self._schedule(position)
            with self.monitor.phase("compile"):
                body = schedule.body(kept_depth)
            self._finish_loading(loading)
            upcoming = position + 1 if position + 1 in positions else then
            if upcoming is not None:
                upcoming_depth = self._kept_depth(position, upcoming)
                self._ahead = self._start_loading(upcoming, self._body_inputs, upcoming_depth)
            with self.monitor.phase("compile"):
                self.device.finish_compiling(self.monitor.compiled)
            with self.monitor.phase("kernels"):
                if accumulated:
                    buffers[accumulator_node] = accumulated
                    accumulated = None
                elif position == positions.start:
                    schedule.run(schedule.prologue(), buffers)
                schedule.run(body, buffers)
                if self.monitor.exact:
                    self.device.synchronize()
            self._last_position = position
            self.monitor.advanced()
            if after_each:
                after_each(position + 1, buffers[accumulator_node])
        return accumulated or buffers.pop(accumulator_node)  # with no positions, it is unchanged

    def finish(self, block: int, accumulated: Buffer) -> Buffer:
        """Run the epilogue on a block's accumulator, and return the block of the result."""
        steps = self.stage.steps
        if not steps.epilogue:
            return accumulated
        position = block * self.stage.slices_per_block
        loading = self._start_loading(position, self._epilogue_inputs, NOTHING_KEPT)
        schedule = self._schedule(position)
        with self.monitor.phase("read"):
            wait(loading.transfer)
        with self.monitor.phase("kernels"):
            buffers = loading.buffers | {steps.accumulator: accumulated}
            schedule.run(schedule.epilogue(), buffers)
        return buffers[steps.result]

    def store(self, block: int, result: Buffer, output: Output) -> Transfer:
        """Start writing a block of the result, and return the transfer."""
        box = self.box(self.stage.steps.result, block)
        if isinstance(output, DeviceArray | DeviceValue):
            output.fill(box, result, self.device, self.prepared.options.expected_runs * self.stage.blocks)
            return []
        with self.monitor.phase("write"):
            return self.device.store(result, output, box, self.monitor.moved)

    def _kept_depth(self, before: int | None, position: int) -> int:
        """Return how many outer loops have not advanced since `before`. Nodes up to that depth stay valid.

        The innermost loop always counts as advanced, even if a slice is repeated.
        """
        if before is None:
            return NOTHING_KEPT
        pairs = zip(self.stage.ranges(before).values(), self.stage.ranges(position).values())
        for depth, (was, now) in enumerate(pairs):
            if was != now:
                return depth
        return len(self.stage.slices) - 1

    def _start_loading(self, position: int, nodes: Iterable[int], kept_depth: int) -> _Loading:
        """Start the transfers of the inputs that a slice needs, and that the last slice has not left."""
        ranges = self.stage.ranges(position)
        loading = _Loading(position, buffers={}, transfer=[])
        loaded: dict[Hashable, Buffer] = {}
        bundles: dict[int, dict[int, tuple[Source, Box]]] = {}  # by depth, so that each is dropped whole
        with self.monitor.phase("read"):
            for node in nodes:
                if self.stage.depths[node] <= kept_depth:
                    continue
                box = self.stage.box(node, ranges)
                if node in self.stage.steps.counters:
                    loading.buffers[node] = Buffer(box[0].start, None)
                    continue
                source = self.inputs[node]
                if isinstance(source, DeviceArray):
                    loading.buffers[node] = source.block(box)[0]
                    continue
                if node in self.prepared.bundled:
                    bundles.setdefault(self.stage.depths[node], {})[node] = source, box
                    continue
                key = source.identity, box
                if key not in loaded:  # a file that is named twice is loaded once
                    loaded[key], transfer = self._load(source, box)
                    loading.transfer.extend(transfer)
                loading.buffers[node] = loaded[key]
            for blocks in bundles.values():
                self._load_bundle(blocks, loading)
        return loading

    def _load_bundle(self, blocks: dict[int, tuple[Source, Box]], loading: _Loading) -> None:
        """Load several small inputs in one transfer."""
        from ..arrays.blocks import Bundle

        bundle, moved = Bundle(list(blocks.values())), self.monitor.moved
        buffer, transfer = self.device.load(
            bundle, whole(bundle.operand.shape), lambda _: moved(sum(bundle.sizes))
        )
        loading.transfer.extend(transfer)
        for node, offset in zip(blocks, bundle.offsets):
            loading.buffers[node] = Buffer(buffer.address + offset, buffer.owner)

    def _finish_loading(self, loading: _Loading) -> None:
        with self.monitor.phase("read"):
            wait(loading.transfer)
        self._buffers.update(loading.buffers)
        loading.buffers.clear()  # so that a buffer is freed as soon as the schedule drops it

    def _schedule(self, position: int) -> PreparedSchedule:
        ranges = self.stage.ranges(position)
        layouts = {
            node: source.block(self.stage.box(node, ranges))[1]
            for node, source in enumerate(self.inputs)
            if isinstance(source, DeviceArray)
        }
        with self.monitor.phase("compile"):
            return self.prepared.schedule(self.stage.extents_of(ranges), layouts)
