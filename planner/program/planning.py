"""Plans each phase of a program, within the memory that the values between phases leave."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Generic, NamedTuple, TypeVar

from ..einsum_plan import TooLarge
from ..ir.graph import Graph
from ..memory.placement import keep_between_graphs
from ..options import Options
from ..plan import GraphPlan
from .compiled import CompiledProgram, Phase

T = TypeVar("T")


class PhasePlans(NamedTuple, Generic[T]):
    """A plan, or what is made from one, for each phase of a program."""

    by_phase: dict[int, T]  # by the phase's `id`, since a graph is slow to hash
    on_device: dict[str, int]  # the values that stay there between phases, with their bytes

    def of(self, phase: Phase) -> T:
        return self.by_phase[id(phase)]


def plan_phases(
    compiled: CompiledProgram,
    options: Options,
    free: int | None,
    plan: Callable[[Graph, Options], T],
    in_files: bool = False,
) -> PhasePlans[T]:
    """Call `plan` for each phase. If the values on the device leave too little memory, they go to files.

    `free` is the device's default limit. With `in_files`, no value stays on the device.
    """
    saved = compiled.saved
    limit = min((x for x in (options.memory_limit, free, saved and saved.memory_limit) if x), default=None)
    if not in_files and (on_device := _on_device(compiled, limit)):
        rest = options._replace(memory_limit=limit and limit - sum(on_device.values()))
        with suppress(TooLarge):
            return PhasePlans(_plans(compiled, rest, plan), on_device)
    return PhasePlans(_plans(compiled, options, plan), {})


def disk_bytes(
    compiled: CompiledProgram, plan_of: Callable[[Phase], GraphPlan], on_device: Collection[str]
) -> int:
    """Return the most bytes of temporary files that a program has at once.

    A value between two phases lies in a file unless it is `on_device`. An iteration writes its new files
    before it removes the last one's.
    """
    files: dict[str, int] = {}
    most = 0
    for phase in (
        *filter(None, [compiled.setup]),
        *compiled.bodies,
        *compiled.bodies[: compiled.body_iterations - 1],
    ):
        made = phase.results(phase.graph.arrays())
        new = {
            name: x.bytes
            for name, x in made.items()
            if name not in on_device and name not in compiled.program.tested
        }
        most = max(most, sum(files.values()) + sum(new.values()) + plan_of(phase).disk_bytes)
        files |= new
    return max(most, sum(files.values()) + max(plan_of(x).disk_bytes for x in compiled.final_phases))


def _plans(compiled: CompiledProgram, options: Options, plan: Callable[[Graph, Options], T]) -> dict[int, T]:
    return {id(x): plan(x.graph, compiled.options_for(x, options)) for x in compiled.phases}


def _on_device(compiled: CompiledProgram, limit: int | None) -> dict[str, int]:
    """Return the values that stay on the device between phases, with their bytes."""
    if not compiled.bodies:
        return {}
    updated = [x for body in compiled.bodies for x in body.results(body.graph.arrays()).items()]
    inputs = dict(x for phase in (*compiled.bodies, *compiled.final_phases) for x in phase.graph.inputs)
    hoisted = {name: inputs[name] for name in compiled.setup.makes} if compiled.setup else {}
    allowed = {*dict(updated), *inputs}.difference(compiled.program.tested)  # the host reads those
    if compiled.saved and compiled.saved.on_device is not None:
        allowed &= compiled.saved.on_device
    return keep_between_graphs(updated, hoisted | inputs, allowed, limit)
