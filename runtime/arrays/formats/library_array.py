"""Arrays that are fetched through a function: members that a format's library reads, and 8-bit floats."""

import os
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ....planner.errors import EinsumError
from ....planner.fork_safety import cached_property
from ....planner.ir.network import Operand
from ....planner.language.binding import MAX_RANK
from ....planner.memory.stage import Box
from ..blocks import Array, Bytes, as_block, sliced_operand, whole
from ..dtypes import numpy_dtype
from ..file_array import FileArray, file_identity, stamp_of
from ..tiles import ChunkStarts, TileCache, starts_within

Fetch = Callable[[tuple[slice, ...]], Array]  # a block of the whole member, by slices with positive steps


class Stored(NamedTuple):
    """A member as it is in the file, before it is decoded."""

    dtype: str  # of the stored numbers
    only_gaps: bool = False  # whether decoding only turns what was never written into NaN


@dataclass(frozen=True)
class LibraryArray:
    """A source that is a member of a file, or a part of one.

    Row 2 of a 4 x 6 dataset has the indices `(2, range(0, 6))`, and its operand has the shape `(6,)`. To read
    the box `(range(1, 3),)` of it, `fetch` is asked for `(slice(2, 3, 1), slice(1, 3, 1))`.
    """

    path: str
    member: str  # its name in the file
    operand: Operand
    fetch: Fetch
    status: os.stat_result  # of the file, when it was opened
    indices: tuple[range | int, ...]  # which part of the member it is
    # The other files on the way to its data, or that hold it, as they were when it was opened.
    linked: tuple[tuple[str, os.stat_result], ...] = ()
    chunk_starts: ChunkStarts | None = None  # of the whole member, if it is stored in compressed chunks
    stored: Stored | None = None  # if its values are decoded from other numbers
    warning: str = ""  # what the user should know about how it is read
    stored_dtype: str = ""  # of its stored numbers, if that is not the operand's
    # If its data lie in too many files to list in `linked`, a function that sums up their sizes and times.
    data_stamp: Callable[[], str] | None = None

    @property
    def place(self) -> Hashable:
        """A key for this data within the file. Checkpoints store it, so a change needs a migration."""
        stamps = [self.data_stamp()] if self.data_stamp else [stamp_of(status) for _, status in self.linked]
        return self.member, str(self.indices), *stamps

    @property
    def identity(self) -> Hashable:
        linked = (file_identity(status) for _, status in self.linked)
        return file_identity(self.status), self.member, str(self.indices), *linked

    def sliced(self, indices: list[range | int]) -> "LibraryArray":
        """Return a sub-block. An integer drops its axis."""
        return replace(self, operand=sliced_operand(self.operand, indices), indices=tuple(indices))

    def __post_init__(self) -> None:
        _ = self.tiles  # made now: threads that each made their own would each decompress every chunk

    @cached_property
    def tiles(self) -> TileCache | None:
        if self.chunk_starts is None:
            return None
        starts = tuple(
            starts_within(x, picked)
            for x, picked in zip(self.chunk_starts, self.indices)
            if isinstance(picked, range)
        )
        # Through a copy: a reference to `self` would keep the temporary file until a garbage collection.
        return TileCache(self.operand, starts, replace(self, chunk_starts=None).values)

    def read(self, box: Box, raw: Bytes) -> None:
        if self.tiles:
            self.tiles.read(box, raw)
        else:
            as_block(raw, box, self.operand)[...] = self.values(box)

    def values(self, box: Box) -> Array:
        """Fetch a block from the library, bypassing the tile cache."""
        wanted = ranges_in_array(self.indices, box)
        self._require_unchanged()
        try:
            found = np.asarray(self.fetch(tuple(map(ascending, wanted))))
        finally:
            self._require_unchanged()
        dtype = numpy_dtype(self.operand.dtype)
        is_bytes = found.dtype.kind == "V" and found.itemsize == dtype.itemsize  # as bfloat16 is stored
        found = found.view(dtype) if is_bytes else found.astype(dtype, copy=False)
        backwards = tuple(axis for axis, x in enumerate(wanted) if x.step < 0)
        return np.asarray(np.flip(found, backwards)).reshape([len(span) for span in box])

    def _require_unchanged(self) -> None:
        for path, status in ((self.path, self.status), *self.linked):
            if stamp_of(os.stat(path)) != stamp_of(status):
                where = "" if path == self.path else f", in {path}"
                raise EinsumError(f"{self.operand.name} changed while it was being read{where}; run again")


def require_rank(shape: Sequence[int], name: str) -> tuple[int, ...]:
    """Return a member's shape, or raise an error if it has too many axes."""
    if len(shape) > MAX_RANK:
        raise EinsumError(f"{name} has {len(shape)} axes; an array has {MAX_RANK} at most")
    return tuple(shape)


def ranges_in_array(indices: Sequence[range | int], box: Box) -> list[range]:
    """Return where a box of the sub-block `array[indices]` lies in the array.

    >>> ranges_in_array([2, range(0, 12, 2)], (range(1, 3),))
    [range(2, 3), range(2, 6, 2)]
    """
    spans = iter(slice(span.start, span.stop) for span in box)
    return [x[next(spans)] if isinstance(x, range) else range(x, x + 1) for x in indices]


def ascending(indices: range) -> slice:
    """Return a slice with a positive step that selects the same indices.

    A single index gets a step of 1, since its own step may not fit in a library's 64 bits.
    """
    low, high = sorted((indices[0], indices[-1]))
    return slice(low, high + 1, abs(indices.step) if len(indices) > 1 else 1)


# No device computes in 8-bit floats, so they are widened as they are read.
WIDENED = "float32"  # holds every 8-bit float exactly; in float16, 448 * 448 would overflow


def widen(codes: Array, float8: str) -> Array:
    """Return the values of bytes that hold the type which ml_dtypes calls `float8`."""
    import ml_dtypes

    widened: Array = codes.view(getattr(ml_dtypes, float8)).astype(WIDENED)
    return widened


def widened_source(codes: FileArray, float8: str, member: str) -> LibraryArray:
    """Return a file's 8-bit floats as a float32 source. `member` tells it from the file's other arrays."""
    operand = codes.operand._replace(dtype=WIDENED)
    status = codes.status or os.stat(codes.path)
    fetch = partial(_fetch_widened, codes, float8)
    return LibraryArray(codes.path, member, operand, fetch, status, whole(operand.shape), stored_dtype=float8)


def _fetch_widened(codes: FileArray, float8: str, slices: tuple[slice, ...]) -> Array:
    return widen(codes.values(slices), float8)
