"""Seeded random arrays."""

from collections.abc import Hashable
from math import prod

import numpy as np

from ..planner.dtypes import DTYPES
from ..planner.network import Operand
from ..planner.stage import Box
from .arrays import Array, Bytes, as_block, index_of
from .dtypes import numpy_dtype

_PERIOD = 4_194_301  # a prime, so that the values line up with no axis


def random_values(rng: np.random.Generator, count: int, dtype: str) -> Array:
    """Standard normal floats, integers from -9 or 0 to 9, or fair booleans."""
    kind = DTYPES[dtype].kind
    if kind in "biu":
        return rng.integers(-9 if kind == "i" else 0, 2 if kind == "b" else 10, count).astype(dtype)
    values = rng.standard_normal(2 * count).view(complex) if kind == "c" else rng.standard_normal(count)
    return values.astype(numpy_dtype(dtype))


class Sample:
    """Random data for timing, made when first read. A large array repeats its values, to save time."""

    def __init__(self, operand: Operand, seed: int) -> None:
        self.operand, self._seed = operand, seed
        self.identity: Hashable = object()
        self._array: Array | None = None

    @property
    def array(self) -> Array:
        if self._array is None:
            shape = self.operand.shape
            values = random_values(
                np.random.default_rng(self._seed), min(prod(shape), _PERIOD), self.operand.dtype
            )
            self._array = np.resize(values, shape)
        return self._array

    def read(self, box: Box, raw: Bytes) -> None:
        as_block(raw, box, self.operand)[...] = self.array[index_of(box)]
