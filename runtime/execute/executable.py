"""Runs a whole plan: each stage in turn, block by block."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ...planner.language.network import Operand
from ...planner.plan import Plan
from ..arrays.file_array import FileArray
from ..devices.base import Device, Transfer, wait
from .monitor import Monitor
from .slices import Input, Load, Output, PreparedStage, Runner

if TYPE_CHECKING:
    from .saved_progress import Progress


def stages(
    plan: Plan, inputs: Sequence[Input], output: Output, spill: Callable[[int, Operand], FileArray] | None
) -> Iterator[tuple[int, list[Input], Output]]:
    """Each stage's number, inputs and output. `spill` makes the file for a stage that is not the last."""
    count = len(plan.network.operands)
    operands, scale_and_addends = inputs[:count], inputs[count:]
    tensors: dict[int, Input] = dict(enumerate(operands))  # by node, those that no stage has read yet
    for number, (nodes, root, stage) in enumerate(plan.stages):
        taken = [tensors.pop(node) for node in nodes]
        if number + 1 == len(plan.stages):
            yield number, [*taken, *scale_and_addends], output
        else:
            assert spill is not None
            file = spill(number, Operand(stage.network.shape, stage.network.dtype, f"stage {number}"))
            tensors[root] = file
            yield number, taken, file


class Executable:
    """A plan on a device. It can run many times, and prepares its kernels once.

    >>> import numpy as np
    >>> from triton_einsum.planner.language.network import network_of
    >>> from triton_einsum.planner.plan import Options, make_plan
    >>> from triton_einsum.runtime.arrays.blocks import MemoryArray
    >>> from triton_einsum.runtime.devices.cpu.device import CpuDevice
    >>> inputs = [MemoryArray(np.array([[1.0, 2.0], [3.0, 4.0]])), MemoryArray(np.array([10.0, 1.0]))]
    >>> plan = make_plan(network_of("ij,j->i", [x.operand for x in inputs], "float64"), Options())
    >>> output = MemoryArray(np.empty(2))
    >>> wait(Executable(plan, CpuDevice(), "full").start(inputs, output, Monitor()))
    >>> output.array.tolist()
    [12.0, 34.0]
    """

    def __init__(self, plan: Plan, device: Device, precision: str) -> None:
        self.plan, self.device = plan, device
        self.prepared = [PreparedStage(x.stage, device, precision, plan.memory_limit) for x in plan.stages]

    def start(
        self,
        inputs: Sequence[Input],
        output: Output,
        monitor: Monitor,
        spill: Callable[[int, Operand], FileArray] | None = None,
        progress: "Callable[[int], Progress] | None" = None,
        load: Load | None = None,
    ) -> Transfer:
        """Compute everything. The last block may still be on its way to the output when this returns.

        `inputs` are the operands, any scale, then each addend and its weight. `progress` gives a stage's
        part of a checkpoint, by its number. `load` stands in for the device's, as an `InputCache`'s does.
        """
        if self.plan.memory_limit:
            self.device.reserve(self.plan.memory_limit)
        leaving: Transfer = []
        for number, taken, target in stages(self.plan, inputs, output, spill):
            with monitor.phase("write"):
                wait(leaving)
            runner = Runner(self.prepared[number], taken, monitor, load)
            leaving = _run_stage(runner, target, progress(number) if progress else None)
        return leaving


def _run_stage(runner: Runner, output: Output, progress: "Progress | None") -> Transfer:
    """Each block is written while the next is computed. Returns the last one's transfer."""
    stage, monitor = runner.stage, runner.monitor
    count = stage.slices_per_block
    leaving: Transfer = []
    for block in range(stage.blocks):
        positions = range(block * count, (block + 1) * count)
        then = positions.stop if block + 1 < stage.blocks else None
        if progress and progress.has_block(block):
            monitor.slices_skipped += count
            continue
        total = progress.add_up(runner, positions, then) if progress else runner.add_up(positions, then=then)
        result = runner.close(block, total)
        with monitor.phase("write"):
            wait(leaving)
        leaving = runner.store(block, result, output)
        del total, result  # or they would stay allocated through the next block
        if progress:
            with monitor.phase("write"):
                wait(leaving)
                progress.finish_block(block, [positions.start])
    return leaving
