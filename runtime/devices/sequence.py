"""Sequences of steps whose tensors lie at fixed offsets from the few addresses that a call is given."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...planner.steps.contraction import Contraction

# Runs a prepared step, given the address of each of its tensors. On a GPU it only queues the work.
KernelCallable = Callable[[Sequence[int]], object]


class Place(NamedTuple):
    """A tensor's address, relative to one of a call's addresses."""

    slot: int  # the index of that address
    offset: int = 0  # in bytes


class PlacedStep(NamedTuple):
    """A prepared step with the place of each of its tensors.

    Once a step has read a place, no later step writes it, unless the reader wrote it too.
    """

    contraction: Contraction
    kernel_fn: KernelCallable
    places: tuple[Place, ...]  # one for each of the contraction's tensors
    grouped: bool = False  # whether it is tiny, and runs in a shared launch and not by its callable


PlacedCallable = tuple[KernelCallable, tuple[Place, ...]]


def one_by_one(steps: Sequence[PlacedStep], slots: int) -> KernelCallable:
    """Return a callable that runs the steps in order. It takes an address for each of `slots`."""
    if len(steps) == 1 and steps[0].places == tuple(map(Place, range(slots))):
        return steps[0].kernel_fn
    return in_turn([(step.kernel_fn, step.places) for step in steps])


def in_turn(kernel_fns: Sequence[PlacedCallable]) -> KernelCallable:
    """Return one callable that runs these in order, each on the addresses of its places."""
    calls = [(kernel_fn, [tuple(place) for place in places]) for kernel_fn, places in kernel_fns]

    def run(addresses: Sequence[int]) -> None:
        for kernel_fn, places in calls:
            kernel_fn([addresses[slot] + offset for slot, offset in places])

    return run
