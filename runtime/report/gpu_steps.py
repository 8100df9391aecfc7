"""The kernels that a GPU would run for a schedule's steps, as the reports show them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...planner.options import KernelOptions, Options
from ...planner.plan import GraphPlan, PlacedStage
from ...planner.steps.contraction import Contraction
from ...triton_kernels.base.arguments import Guard
from ...triton_kernels.choice import Choice
from ...triton_kernels.families import family_of
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import Launch, LaunchList, Pointer
from ...triton_kernels.lowering import launches_for
from ...triton_kernels.tiny import family as tiny
from ...triton_kernels.tiny.family import lone_launch
from ..schedule import LoweredStep, lower_stage

# Picks a step's kernel from its contraction, options, scratch and expected runs.
Chooser = Callable[[Contraction, KernelOptions, int, float], Choice]


class StepKernels(NamedTuple):
    """How a GPU runs one step."""

    family: str
    tile: str  # with the method, and any packing, output transpose or split
    launches: LaunchList  # for a grouped step, those of a group of one
    choice: Choice | None = None  # none for a step that is grouped, or launches nothing

    @property
    def is_specialized(self) -> bool:
        return self.choice is not None and not self.choice.generic

    @classmethod
    def of(cls, step: LoweredStep, gpu: Gpu, choose: Chooser) -> "StepKernels":
        if step.is_empty or step.is_too_large:
            return cls("none", "", LaunchList((), ()))
        if step.grouped:
            return cls(tiny.NAME, tiny.TILE, LaunchList((lone_launch(step.contraction),), ()))
        choice = choose(step.contraction, step.options, step.scratch, step.expected_runs)
        return cls(family_of(choice).name, str(choice), launches_for(step.contraction, choice, gpu), choice)


class NumberedStep(NamedTuple):
    """A row of the plan's table."""

    number: int  # from 1
    scheduled: PlacedStage  # that it belongs to
    lowered: LoweredStep  # for a full slice
    sources: tuple[str, ...]  # for each tensor that it reads, an input's name or such as "step 3"

    @property
    def tensor_names(self) -> list[str]:
        """The name of each slot of its launches, but for the scratch buffers that follow."""
        contraction = self.lowered.contraction
        operands = [f"operand {i}" for i in range(len(contraction.operands))]
        return [*operands, *(["addend"] if contraction.addend else []), "output"]

    def buffer_names(self, scratch: Sequence[int]) -> list[str]:
        return [*self.tensor_names, *(f"scratch {i}" for i in range(len(scratch)))]


def numbered_steps(plans: Sequence[tuple[GraphPlan, Options]]) -> Iterator[NumberedStep]:
    """Yield the steps of some plans, such as a program's, numbered through."""
    number = 0
    for plan, options in plans:
        makers: dict[str, str] = {}  # the step that finishes each value so far
        for scheduled in plan.stages:
            stage = scheduled.stage
            inputs = zip(scheduled.reads, stage.steps.inputs)
            origins = {node: makers.get(name, x.name or name) for node, (name, x) in enumerate(inputs)}
            origins |= {
                x: f"index {stage.network.spell(stage.steps.nodes[x].axes)}" for x in stage.steps.counters
            }
            for lowered in lower_stage(stage, scheduled.memory_limit, options).steps:
                number += 1
                yield NumberedStep(number, scheduled, lowered, tuple(origins[x] for x in lowered.step.reads))
                origins[lowered.step.output] = f"step {number}"
            makers[scheduled.makes] = origins[stage.steps.result]


def is_repair(launch: Launch) -> bool:
    """Return whether a launch's blocks end at once, unless a guard has flagged a tile."""
    guards = [x for x in launch.arguments if isinstance(x, Guard)]
    return launch.name.startswith("redo_") or any(guard.is_used.value for guard in guards)


def slots_of(launch: Launch) -> list[int]:
    """Return the buffers that a launch reads or writes."""
    return sorted(set(_slots(launch.arguments)))


def _slots(argument: Any) -> Iterator[int]:
    if isinstance(argument, Guard) and not argument.is_used.value:  # its pointer is never followed
        return
    if isinstance(argument, Pointer):
        yield argument.slot
    elif isinstance(argument, tuple):
        for item in argument:
            yield from _slots(item)
