"""Launch batching: sorts steps into topological levels, and gives each level's tiny steps one launch."""

from collections.abc import Sequence
from typing import Any, Protocol

from ....triton_kernels.launch import LaunchList
from ....triton_kernels.tiny.family import TinyStep, TinyTable
from ..sequence import KernelCallable, Place, PlacedCallable, PlacedStep
from .replay import ReplayDevice, replayed


class _LevelDevice(ReplayDevice, Protocol):
    """The methods of a `GpuDevice` that batching needs."""

    def prepare_launches(self, launch_list: LaunchList) -> KernelCallable: ...

    def with_table(self, kernel_fn: KernelCallable, words: Any) -> KernelCallable: ...


def levels_of(steps: Sequence[PlacedStep]) -> list[list[PlacedStep]]:
    """Sort steps into levels. A step is one level above the last step that wrote any of its tensors."""
    levels: list[list[PlacedStep]] = []
    ready: dict[Place, int] = {}  # the first level that may use each place that was written
    for step in steps:
        level = max([ready.get(place, 0) for place in step.places])
        if level == len(levels):
            levels.append([])
        levels[level].append(step)
        ready[step.places[-1]] = level + 1
    return levels


def by_levels(device: _LevelDevice, steps: Sequence[PlacedStep], slots: int) -> KernelCallable:
    """Return a callable that runs the steps level by level. It takes an address for each of `slots`."""
    table, table_place = TinyTable(), Place(slots)
    kernel_fns: list[PlacedCallable] = []
    for level in levels_of(steps):
        kernel_fns += [(step.kernel_fn, step.places) for step in level if not step.grouped]
        for launch, buffers in table.add([TinyStep(x.contraction, x.places) for x in level if x.grouped]):
            kernel_fns.append(
                (device.prepare_launches(LaunchList((launch,), ())), (table_place, *map(Place, buffers)))
            )
    run = replayed(device, kernel_fns)
    return device.with_table(run, table.words) if table.words else run
