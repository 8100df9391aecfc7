"""An array that a format's own library reads, a block at a time."""

import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import numpy as np

from ...planner.errors import EinsumError
from ...planner.network import Operand
from ...planner.stage import Box
from ...runtime.arrays import Array, Bytes, as_block
from ...runtime.file_array import file_identity, stamp_of

Fetch = Callable[[str, str, tuple[slice, ...]], Array]  # path, member, and slices with positive steps


@dataclass(frozen=True)
class LibraryArray:
    path: str
    member: str
    operand: Operand
    fetch: Fetch
    status: os.stat_result
    indices: tuple[range | int, ...]  # which part of the member it is

    @property
    def place(self) -> Hashable:
        return self.member, str(self.indices)

    @property
    def identity(self) -> Hashable:
        return file_identity(self.status), self.place

    def sliced(self, indices: list[range | int]) -> "LibraryArray":
        shape = tuple(len(x) for x in indices if isinstance(x, range))
        return replace(self, operand=self.operand._replace(shape=shape), indices=tuple(indices))

    def read(self, box: Box, raw: Bytes) -> None:
        if stamp_of(os.stat(self.path)) != stamp_of(self.status):
            raise EinsumError(f"{self.operand.name} changed while it was being read; run again")
        spans = iter(slice(span.start, span.stop) for span in box)
        wanted = [x[next(spans)] if isinstance(x, range) else range(x, x + 1) for x in self.indices]
        slices = tuple(slice(min(x[0], x[-1]), max(x[0], x[-1]) + 1, abs(x.step)) for x in wanted)
        found = np.asarray(self.fetch(self.path, self.member, slices))
        block = as_block(raw, box, self.operand)
        found = found.view(block.dtype) if found.dtype.kind == "V" else found
        block[...] = np.flip(found, tuple(axis for axis, x in enumerate(wanted) if x.step < 0)).reshape(
            block.shape
        )
