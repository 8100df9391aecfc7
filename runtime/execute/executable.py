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
    tensors: dict[int, Input] = dict(enumerate(inputs[:count]))
    for number, (nodes, root, stage) in enumerate(plan.stages):
        taken = [tensors.pop(node) for node in nodes]
        if number + 1 == len(plan.stages):
            yield number, [*taken, *inputs[count:]], output
        else:
            assert spill is not None
            tensors[root] = file = spill(
                number, Operand(stage.network.shape, stage.network.dtype, f"stage {number}")
            )
            yield number, taken, file


class Executable:
    """A plan on a device. It can run many times, and prepares its kernels once."""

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

        `inputs` are the operands, any scale, then each addend and its weight.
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
        del total, result
        if progress:
            with monitor.phase("write"):
                wait(leaving)
                progress.finish_block(block, [positions.start])
    return leaving
