"""Seeded random arrays."""

import threading
from collections.abc import Hashable, Sequence
from math import prod

import numpy as np

from ...planner.dtypes import DTYPES
from ...planner.ir.network import Operand
from ...planner.memory.stage import Box
from .blocks import Array, Bytes, SourceDefaults, as_block, index_of
from .dtypes import numpy_dtype

_PERIOD = 4_194_301  # a prime, so that the values line up with no axis


def random_values(rng: np.random.Generator, count: int, dtype: str) -> Array:
    """Return standard normal floats, integers from -9 (or 0 if unsigned) to 9, or fair booleans."""
    kind = DTYPES[dtype].kind
    if kind in "biu":
        return rng.integers(-9 if kind == "i" else 0, 2 if kind == "b" else 10, count).astype(dtype)
    values = rng.standard_normal(2 * count).view(complex) if kind == "c" else rng.standard_normal(count)
    return values.astype(numpy_dtype(dtype))


class Sample(SourceDefaults):
    """A source of random data for timing, made when first read. A large one repeats values to save time."""

    def __init__(self, operand: Operand, seed: int, below: int | None = None) -> None:
        """Describe an array. With `below`, its integers are positions along an axis of that size."""
        self.operand, self._seed, self._below = operand, seed, below
        self.identity: Hashable = object()
        self._making = threading.RLock()  # all of a device's transfer threads start to read at once
        self._period: Array | None = None
        self._array: Array | None = None

    def reshaped(self, operand: Operand) -> "Sample":
        """Return the same values in another shape."""
        return Sample(operand, self._seed, self._below)

    def as_positions(self, below: int) -> "Sample":
        return Sample(self.operand, self._seed, min(below, np.iinfo(self.operand.dtype).max + 1))

    @property
    def period(self) -> Array:
        """The values that repeat, in C order."""
        with self._making:
            if self._period is None:
                count = min(prod(self.operand.shape), _PERIOD)
                rng, dtype = np.random.default_rng(self._seed), self.operand.dtype
                self._period = (
                    rng.integers(0, self._below, count).astype(dtype)
                    if self._below
                    else random_values(rng, count, dtype)
                )
            return self._period

    @property
    def array(self) -> Array:
        with self._making:
            if self._array is None:
                self._array = np.resize(self.period, self.operand.shape)
            return self._array

    def read(self, box: Box, raw: Bytes) -> None:
        """Fill `raw` with a block. A contiguous one is copied from the period, without building the array."""
        block = as_block(raw, box, self.operand)
        first, last = (self._position([span[end] for span in box]) for end in (0, -1))
        if self.operand.order or last - first + 1 != block.size:
            block[...] = self.array[index_of(box)]
            return
        unfilled, run = block.reshape(-1), self.period[first % _PERIOD :]
        while unfilled.size:
            unfilled[: run.size] = run[: unfilled.size]
            unfilled, run = unfilled[run.size :], self.period

    def _position(self, index: Sequence[int]) -> int:
        """Return an element's flat index in C order."""
        return sum(i * prod(self.operand.shape[axis + 1 :]) for axis, i in enumerate(index))
