"""Collect the launches and scratch buffers that a step is lowered to."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod

from ..planner.dtypes import itemsize
from ..planner.steps.contraction import Contraction, Strided, dense_strides
from .launch import Launch, LaunchList, Type
from .modes import PAIR, PAIR_OUT, SPLIT, Digit, Order, ScalarTensor, scalars, size_of
from .views import INDEX_LIMIT


class LaunchBuilder:
    """One step's launches and scratch buffers so far, and the extent of every mode that they use.

    To pack an operand, a family takes a buffer from `dense`, `add`s the launch that fills it, and then adds
    the launch that reads it.
    """

    def __init__(self, contraction: Contraction) -> None:
        self.extents = {PAIR: 2, PAIR_OUT: 2, **dict(enumerate(contraction.extents))}
        self.contraction = contraction
        self._first_scratch = len(contraction.tensors)
        self._scratch: list[int] = []
        self._launches: list[Launch] = []

    def order(self, modes: Iterable[int]) -> list[Digit]:
        """Return one flat index over these modes, the first the fastest."""
        return [Digit(mode, self.extents[mode]) for mode in modes]

    def size(self, modes: Iterable[int]) -> int:
        return prod([self.extents[mode] for mode in modes])

    def bytes_of(self, tensor: ScalarTensor) -> int:
        """Return the bytes of a tensor's elements, without any gaps between them."""
        return self.size(tensor.strides) * itemsize(tensor.dtype)

    def new_mode(self, extent: int) -> int:
        """Add a mode that the step itself lacks, such as a padded row."""
        mode = min(SPLIT, *self.extents) - 1
        self.extents[mode] = extent
        return mode

    def with_lookups(self, strided: Strided, slot: int, modes: Sequence[int]) -> ScalarTensor:
        """Return a step's tensor, with these new modes for its lookups."""
        tensor = scalars(strided, slot)
        parts = 2 if PAIR in tensor.strides else 1
        strides = {mode: parts * stride for mode, (_, stride) in zip(modes, strided.lookups, strict=True)}
        return tensor._replace(strides={**tensor.strides, **strides})

    def scratch(self, dtype: str, strides: Mapping[int, int], count: int) -> ScalarTensor:
        """Add a scratch buffer of `count` scalars."""
        slot = self._first_scratch + len(self._scratch)
        self._scratch.append(count * itemsize(dtype))
        return ScalarTensor(slot, dtype, strides)

    def dense(self, dtype: str, modes: Sequence[int], copies: int = 1) -> ScalarTensor:
        """Add a scratch buffer with these modes, fastest first, and room for `copies` of it end to end."""
        return self.scratch(dtype, dense_strides(self.extents, modes), self.size(modes) * copies)

    def add(self, launch: Launch) -> None:
        self._launches.append(launch)

    def launch_list(self) -> LaunchList:
        return LaunchList(tuple(self._launches), tuple(self._scratch))

    def index_type(self, tensors: Iterable[ScalarTensor], orders: Iterable[Order], copies: int = 1) -> Type:
        """Return int32, or int64 if an offset or an index of this launch needs it."""
        farthest = max(self._farthest_offset(tensor) for tensor in tensors)
        largest = max(copies * farthest, *map(size_of, orders))
        return Type("int64" if largest >= INDEX_LIMIT else "int32")

    def _farthest_offset(self, tensor: ScalarTensor) -> int:
        return sum(abs(stride) * (self.extents[mode] - 1) for mode, stride in tensor.strides.items())
