"""Replays launches that recur at the same addresses as one CUDA graph.

A graph has its addresses built in. A caching allocator gives a loop the same buffers in every iteration, or
in every second or third, so a few graphs are enough.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Protocol

from ....planner.errors import DeviceError
from ....planner.rounding import round_up
from ....triton_kernels.launch import Binary, Launch, LaunchList
from ..base import Buffer
from ..sequence import KernelCallable, PlacedCallable, in_turn

if TYPE_CHECKING:
    from .driver.launches import CudaGraphCache, KernelNode

# None of these is measured.
_FEWEST_LAUNCHES = 4  # starting a graph costs the host about as much as two or three launches
_PLAIN_RUNS = 8  # runs at the same addresses before a graph is built, which costs as much as several
_COUNTED = 64  # the most sets of addresses tracked; a loop that cycles through more gets no graph
_GRAIN = 256  # bytes to which each scratch buffer is aligned, as the driver aligns its own


class ReplayDevice(Protocol):
    """The methods of a `GpuDevice` that replaying needs."""

    @property
    def launch_lists(self) -> Mapping[KernelCallable, LaunchList]: ...

    @property
    def graphs(self) -> "CudaGraphCache": ...

    def allocate(self, size: int) -> Buffer: ...

    def loaded(self, launch: Launch) -> tuple[Binary, Any]: ...

    def stream(self) -> int: ...


def replayed(device: ReplayDevice, kernel_fns: Sequence[PlacedCallable]) -> KernelCallable:
    """Return a callable like `in_turn(kernel_fns)`, which replays its launches as a graph once they recur."""
    launch_lists = [
        device.launch_lists[kernel_fn] for kernel_fn, _ in kernel_fns if kernel_fn in device.launch_lists
    ]
    if len(launch_lists) < len(kernel_fns) or sum(len(x.launches) for x in launch_lists) < _FEWEST_LAUNCHES:
        return in_turn(kernel_fns)
    return _Replay(device, kernel_fns, launch_lists)


def _scratch_offsets(launch_list: LaunchList) -> list[int]:
    """Return the offset of each of a step's scratch buffers within one buffer, and then the total size."""
    return list(accumulate((round_up(size, _GRAIN) for size in launch_list.scratch), initial=0))


class _Replay:
    """A sequence of launches that counts its runs, and becomes a CUDA graph when its addresses recur.

    A graph holds no memory. Its steps share one scratch buffer, which each call allocates.
    """

    def __init__(
        self, device: ReplayDevice, kernel_fns: Sequence[PlacedCallable], launch_lists: list[LaunchList]
    ) -> None:
        self._device, self._plain = device, in_turn(kernel_fns)
        self._steps = [(launch_list, places) for launch_list, (_, places) in zip(launch_lists, kernel_fns)]
        self._scratch_bytes = max(_scratch_offsets(x)[-1] for x in launch_lists)
        self._name = object()  # its key in the device's graph cache, which must not keep it alive
        self._runs: Counter[tuple[int, ...]] = Counter()  # by their addresses
        self._is_possible = True

    def __call__(self, addresses: Sequence[int]) -> None:
        if not (self._is_possible and self._start_graph(addresses)):
            self._plain(addresses)

    def _start_graph(self, addresses: Sequence[int]) -> bool:
        scratch = self._device.allocate(self._scratch_bytes) if self._scratch_bytes else Buffer(0, None)
        every = (*addresses, scratch.address)
        if len(self._runs) >= _COUNTED and every not in self._runs:
            self._runs.clear()
        runs = self._runs[every]
        self._runs[every] += 1
        if runs < _PLAIN_RUNS:
            return False
        # An evicted graph is not rebuilt at once, or a long loop would do nothing else.
        nodes = None if runs % _PLAIN_RUNS else self._nodes(addresses, scratch.address)
        try:
            return self._device.graphs.launch((self._name, every), self._device.stream(), nodes)
        except DeviceError:  # a fault, perhaps of an earlier kernel, which the caller must hear of
            raise
        except (ImportError, RuntimeError):  # cuda-bindings is missing or does not fit, or `GraphRefused`
            self._is_possible = False
            return False

    def _nodes(self, addresses: Sequence[int], scratch: int) -> Iterator["KernelNode"]:
        for launch_list, places in self._steps:
            slots = [addresses[slot] + offset for slot, offset in places]
            slots += [scratch + offset for offset in _scratch_offsets(launch_list)[:-1]]
            for launch in launch_list.launches:
                yield launch, *self._device.loaded(launch), slots
