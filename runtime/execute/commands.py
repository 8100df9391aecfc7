"""The interpreter: a schedule's steps as commands on one device, run one by one or from a command list."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from math import prod
from operator import add
from typing import NamedTuple

from ...planner.memory.stage import Stage
from ...planner.rounding import round_up
from ...planner.steps.contraction import Contraction
from ..devices.base import Buffer, Device
from ..devices.host_device import HostDevice
from ..devices.resident import zeroing
from ..devices.sequence import KernelCallable, Place, PlacedStep
from ..schedule import ARENA_ALIGNMENT, LoweredStep, Schedule

NOTHING_KEPT = -1  # less than every tensor's loop depth, so that all of them are loaded or computed
# A command list reuses no intermediate's memory, so that steps depend on each other through their values
# alone. Beyond this many bytes, the steps are long enough to hide the host's work between them. Not measured.
MOST_ARENA_BYTES = 8 << 20
_ARENA = -1  # stands for the arena's slot, which follows the caller's slots
ZERO = Place(-2)  # the address 0, at which an unsliced counter starts. Its slot comes last
# Arenas on the host that no thread is using. A new one's pages would have to be zeroed.
_idle_arenas: list[Buffer] = []


class Command(NamedTuple):
    """A step, or a command list of several, ready to run."""

    kernel_fn: KernelCallable | None  # none where the output has no elements
    tensors: tuple[int, ...]  # the stage's tensors whose addresses it takes, with the output last
    size: int  # of the output, in bytes
    frees: tuple[int, ...]  # the tensors that nothing reads afterwards
    contraction: Contraction
    grouped: bool = False  # as in `LoweredStep`


class PreparedSchedule:
    """A schedule with a command for each step. Its parts, as `Steps` has them, batch their small steps."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self.schedule, self._device, self._allocate = schedule, device, device.allocate
        self.commands = [
            Command(
                _callable(schedule.stage, x, device),
                x.tensors,
                x.output_bytes,
                x.frees,
                x.contraction,
                x.grouped,
            )
            for x in schedule.steps
        ]
        self._parts: dict[int | str, list[Command]] = {}  # by name, or a body's by its kept depth

    def whole(self) -> list[Command]:
        """Return all the commands, for a stage with no slices."""
        return self._part("whole", range(len(self.commands)))

    def prologue(self) -> list[Command]:
        return self._part("prologue", range(self.schedule.stage.body.start))

    def body(self, kept_depth: int = NOTHING_KEPT) -> list[Command]:
        """Return the commands that sit in more than `kept_depth` loops, as `Stage.depths` counts them."""
        stage = self.schedule.stage
        return self._part(
            kept_depth, (i for i in stage.body if stage.depths[stage.order[i].output] > kept_depth)
        )

    def epilogue(self) -> list[Command]:
        return self._part("epilogue", range(self.schedule.stage.body.stop, len(self.commands)))

    def _part(self, key: int | str, numbers: Iterable[int]) -> list[Command]:
        if key not in self._parts:
            part = []
            for batch in self.schedule.batches(list(numbers)):
                commands = [self.commands[number] for number in batch]
                part += _merged(self._device, commands) if self.schedule.steps[batch[0]].batched else commands
            self._parts[key] = part
        return self._parts[key]

    def run(self, commands: Iterable[Command], buffers: dict[int, Buffer]) -> None:
        """Run commands. Outputs that `buffers` lacks are allocated, and tensors are dropped after use."""
        for kernel_fn, tensors, size, frees, _, _ in commands:
            if tensors[-1] not in buffers:
                buffers[tensors[-1]] = self._allocate(size)
            if kernel_fn:
                kernel_fn([buffers[node].address for node in tensors])
            for node in frees:
                del buffers[node]


def _callable(stage: Stage, lowered: LoweredStep, device: Device) -> KernelCallable | None:
    step, contraction, options, scratch, _, runs, *_ = lowered
    if not lowered.output_bytes:
        return None
    if lowered.grouped:
        return in_a_group_of_one(device, contraction)
    if not stage.network.is_scaled:
        return shifted(device.kernel_fn(contraction, options, scratch, runs), lowered.offsets)
    from ...planner.steps.scaled import ScaledProduct, ScanStep  # only now, for a small job's start

    tensors, elements = stage.steps.nodes, prod(contraction.extents)
    target = tensors[step.output].dtype
    if step.action:
        scan = ScanStep(
            step.action, elements, tensors[step.operands[0]].dtype, target, step.addend is not None
        )
        return device.scaled_kernel_fn(scan, options, 0, runs)
    if step in stage.steps.prologue:
        return device.kernel_fn(zeroing(elements, target), options, 0, runs)
    inputs = tuple(i for i, node in enumerate(step.operands) if node < len(stage.steps.inputs))
    return device.scaled_kernel_fn(ScaledProduct(contraction, inputs), options, scratch, runs)


def shifted(kernel_fn: KernelCallable, offsets: Sequence[int]) -> KernelCallable:
    """Return the callable with these bytes added to its addresses.

    A command list keeps each tensor's own place, by which it knows that a step depends on another.
    """
    return (lambda addresses: kernel_fn(list(map(add, addresses, offsets)))) if offsets else kernel_fn


def in_a_group_of_one(device: Device, contraction: Contraction) -> KernelCallable:
    """Return a callable that runs a grouped step alone, as a profile does. It is prepared on first use."""
    slots = len(contraction.tensors)

    @cache
    def prepared() -> KernelCallable:
        step = PlacedStep(contraction, run, tuple(map(Place, range(slots))), grouped=True)
        return device.prepare_sequence([step], slots)

    def run(addresses: Sequence[int]) -> None:
        prepared()(addresses)

    return run


class CommandList:
    """Commands recorded end to end, to run as one callable.

    The caller's tensors are numbered slots. Each intermediate has a fixed offset in one buffer, the arena.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._steps: list[PlacedStep] = []
        self._bytes = 0

    def temporary(self, size: int) -> Place:
        place = Place(_ARENA, self._bytes)
        self._bytes += arena_bytes(size)
        return place

    def record(self, commands: Iterable[Command], given: Mapping[int, Place]) -> None:
        """Append one stage's commands. `given` has the places of their inputs and their results."""
        places = dict(given)
        for kernel_fn, tensors, size, _, contraction, grouped in commands:
            if tensors[-1] not in places:
                places[tensors[-1]] = self.temporary(size)
            if kernel_fn:
                self._steps.append(
                    PlacedStep(contraction, kernel_fn, tuple(places[x] for x in tensors), grouped)
                )

    def as_callable(self, slots: int) -> KernelCallable:
        """Return the callable, which takes the address in each of the caller's slots."""
        zero = [0] if any(ZERO in step.places for step in self._steps) else []
        if not (self._bytes or zero):
            return self._device.prepare_sequence(self._steps, slots)

        def in_slot(place: Place) -> Place:
            return Place(slots - 1 - place.slot, place.offset) if place.slot < 0 else place

        steps = [step._replace(places=tuple(map(in_slot, step.places))) for step in self._steps]
        run = self._device.prepare_sequence(steps, slots + 1 + len(zero))
        allocate, size = self._device.allocate, self._bytes

        def run_in_new_arena(addresses: Sequence[int]) -> None:
            arena = allocate(size)
            run([*addresses, arena.address, *zero])

        def run_in_idle_arena(addresses: Sequence[int]) -> None:
            try:
                arena = _idle_arenas.pop()
            except IndexError:
                arena = allocate(MOST_ARENA_BYTES)
            run([*addresses, arena.address, *zero])
            _idle_arenas.append(arena)

        is_reused = isinstance(self._device, HostDevice) and size <= MOST_ARENA_BYTES
        return run_in_idle_arena if is_reused else run_in_new_arena


def arena_bytes(size: int) -> int:
    """Return the room that a tensor takes in an arena. An empty one too needs a place of its own."""
    return round_up(max(size, 1), ARENA_ALIGNMENT)


def _merged(device: Device, commands: Sequence[Command]) -> list[Command]:
    """Merge commands into one command list. Commands that only allocate its live-out tensors come first."""
    made = {x.tensors[-1]: x for x in commands}
    freed = [node for x in commands for node in x.frees]
    inner = set(freed).intersection(made)
    live_out = [node for node in made if node not in inner]
    read = dict.fromkeys(node for x in commands for node in x.tensors if node not in made)
    nodes = (*read, *live_out)
    recorded = CommandList(device)
    recorded.record(commands, {node: Place(slot) for slot, node in enumerate(nodes)})
    *allocations, last = [made[x]._replace(kernel_fn=None, tensors=(x,), frees=()) for x in live_out]
    frees = tuple(node for node in freed if node not in inner)
    return [
        *allocations,
        last._replace(kernel_fn=recorded.as_callable(len(nodes)), tensors=nodes, frees=frees),
    ]
