"""Cuts a step's modes into cache blocks, and loops over them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from .....planner.dtypes import itemsize
from .....planner.rounding import ceil_div
from .....planner.steps.contraction import Strided
from ...sequence import KernelCallable
from .threads import share_out, thread_count

Block = tuple[int, ...]  # an extent for each mode

LINE_BYTES = 64  # a cache line
RUN_NS = 32  # the latency of starting on a contiguous run of elements that is not in the cache
_TASKS_PER_THREAD = 4  # so that a thread that starts late holds up no other for long. Not measured.
_BLOCKS_PER_THREAD = 2  # fewer would not pay for waking it. Not measured.


def halved(block: Block, mode: int) -> Block:
    return (*block[:mode], ceil_div(block[mode], 2), *block[mode + 1 :])


def fastest_first(tensor: Strided) -> list[int]:
    """Return the modes that a tensor has, smallest stride first."""
    strides = tensor.strides
    return sorted((mode for mode, stride in enumerate(strides) if stride), key=lambda x: abs(strides[x]))


def run_length(block: Block, strides: Sequence[int], modes: Iterable[int]) -> int:
    """Return the length of the contiguous runs in a tensor's block. `modes` are its own, fastest first."""
    length = 1
    for mode in modes:
        if abs(strides[mode]) != length:
            break
        length *= block[mode]
    return length


def shifts_of(block: Block, tensor: Strided) -> list[int]:
    """Return the bytes from one block of a tensor to the next, along each mode."""
    return [n * stride * itemsize(tensor.dtype) for n, stride in zip(block, tensor.strides)]


class BlockAction(NamedTuple):
    """One operation on each block, such as packing an operand or multiplying."""

    # Makes the callable for a block's extents, which are shorter at the end of a mode.
    # The callable takes the address of each tensor's block, and then that of the workspace.
    prepare: Callable[[Block], KernelCallable]
    modes: Collection[int] | None = None  # if given, it reruns only when the block moves along one of these


class BlockLoop(NamedTuple):
    """A loop over the blocks of a step. Their outputs are disjoint, so threads cannot change the result."""

    extents: Block
    block: Block
    order: Sequence[int]  # the modes, fastest first
    shifts: Sequence[Sequence[int]]  # `shifts_of` each tensor

    def as_callable(
        self, actions: Sequence[BlockAction], workspace_bytes: int, most_threads: int
    ) -> KernelCallable:
        """Return a callable that runs the actions on every block. Each thread has its own workspace."""
        cuts = [mode for mode in self.order if self.block[mode] < self.extents[mode]]
        counts = [ceil_div(self.extents[mode], self.block[mode]) for mode in cuts]
        moves = [(count, [shifts[mode] for shifts in self.shifts]) for mode, count in zip(cuts, counts)]
        total = prod(counts)

        def period(action: BlockAction) -> int:
            """Return the number of consecutive blocks for which one run of the action stays valid."""
            moving = [action.modes is None or mode in action.modes for mode in cuts]
            return prod(counts[: [*moving, True].index(True)])

        periods = [period(action) for action in actions]

        @cache
        def callables_of(block: Block) -> list[KernelCallable]:
            return [action.prepare(block) for action in actions]

        @cache
        def callables_at(ends: int) -> list[KernelCallable]:
            """Return a block's callables. `ends` has a bit for each blocked mode, set at its last block."""
            block = list(self.block)
            for bit, mode in enumerate(reversed(cuts)):
                if ends >> bit & 1:
                    block[mode] = self.extents[mode] % block[mode] or block[mode]
            return callables_of(tuple(block))

        def walk(addresses: Sequence[int], first: int, end: int) -> None:
            workspace = np.empty(workspace_bytes + LINE_BYTES, np.uint8)
            aligned = (workspace.ctypes.data + LINE_BYTES) // LINE_BYTES * LINE_BYTES
            for index in range(first, end):
                places, rest, ends = addresses, index, 0
                for count, shifts in moves:
                    rest, position = divmod(rest, count)
                    ends = ends << 1 | (position == count - 1)
                    if position:
                        places = [place + position * shift for place, shift in zip(places, shifts)]
                places = [*places, aligned]
                for kernel_fn, repeats in zip(callables_at(ends), periods):
                    if index == first or not index % repeats:
                        kernel_fn(places)

        def run(addresses: Sequence[int]) -> None:
            threads = min(most_threads, total // _BLOCKS_PER_THREAD)
            if threads < 2 or (threads := min(threads, thread_count())) < 2:
                return walk(addresses, 0, total)
            tasks = min(total, threads * _TASKS_PER_THREAD)
            share_out(lambda i: walk(addresses, total * i // tasks, total * (i + 1) // tasks), tasks, threads)

        return run
