"""One step as a device sees it: extents and strides, with no labels left."""

from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import NamedTuple

from ..dtypes import itemsize

ALIGNMENT = 16  # bytes in the widest load; a better alignment than this buys nothing
SPARE_SCRATCH = 64 << 20


class Strided(NamedTuple):
    """How a tensor lies in memory. A stride of 0 is a mode that it lacks."""

    dtype: str
    strides: tuple[int, ...]  # in elements, for each mode of the contraction
    conjugate: bool = False
    alignment: int = ALIGNMENT


class Groups(NamedTuple):
    """The modes of a pairwise product, by their role."""

    batch: tuple[int, ...]
    left: tuple[int, ...]
    right: tuple[int, ...]
    summed: tuple[int, ...]


class Contraction(NamedTuple):
    """`output = addend + sum of the operands' product` over the modes that the output lacks.

    Operands after the second are factors that the planner fused in. With no operands the output is 0.
    """

    extents: tuple[int, ...]
    operands: tuple[Strided, ...]
    output: Strided
    compute: str  # the real type that operands are cast to before they are multiplied
    addend: Strided | None = None

    @property
    def tensors(self) -> tuple[Strided, ...]:
        """In the order in which their addresses are passed: operands, addend, output."""
        return (*self.operands, *([self.addend] if self.addend else []), self.output)

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(mode for mode, stride in enumerate(self.output.strides) if not stride)

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(mode for mode, stride in enumerate(self.output.strides) if stride)

    @property
    def groups(self) -> Groups:
        a, b = self.operands[0].strides, self.operands[1].strides
        kept = self.kept
        return Groups(
            tuple(mode for mode in kept if a[mode] and b[mode]),
            tuple(mode for mode in kept if not b[mode]),
            tuple(mode for mode in kept if b[mode] and not a[mode]),
            self.summed,
        )

    @property
    def traffic(self) -> int:
        """The bytes that any implementation must move."""
        return sum(map(self.bytes_of, self.tensors))

    @property
    def scratch_limit(self) -> int:
        """The most scratch memory that a step may ask for."""
        return self.traffic + SPARE_SCRATCH

    def size(self, modes: Iterable[int]) -> int:
        return prod(self.extents[mode] for mode in modes)

    def bytes_of(self, tensor: Strided) -> int:
        return itemsize(tensor.dtype) * prod(n for n, stride in zip(self.extents, tensor.strides) if stride)

    def merged(self) -> "Contraction":
        """The same work over the fewest modes, sorted from the output's fastest."""
        tensors = self.tensors
        modes = sorted(
            ([n, *(x.strides[mode] for x in tensors)] for mode, n in enumerate(self.extents) if n != 1),
            key=lambda row: [abs(stride) for stride in row[:0:-1]],
        )
        runs: list[list[int]] = []
        for extent, *strides in modes:
            for run in runs:
                if all(stride == run[0] * inner for stride, inner in zip(strides, run[1:])):
                    run[0] *= extent
                    break
            else:
                runs.append([extent, *strides])
        new = [x._replace(strides=tuple(run[i] for run in runs)) for i, x in enumerate(tensors, 1)]
        count = len(self.operands)
        addend = new[count] if self.addend else None
        return Contraction(tuple(run[0] for run in runs), tuple(new[:count]), new[-1], self.compute, addend)


def dense_strides(extents: Sequence[int] | Mapping[int, int], order: Iterable[int]) -> dict[int, int]:
    """Strides that pack modes or axes with no gaps, in an order given fastest first."""
    strides, stride = {}, 1
    for mode in order:
        strides[mode] = stride
        stride *= extents[mode] or 1
    return strides


def alignment_of(address: int) -> int:
    return min(ALIGNMENT, address & -address) or ALIGNMENT
