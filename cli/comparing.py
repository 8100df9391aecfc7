"""Compares two arrays of one shape, a piece at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from math import hypot

import numpy as np

from ..planner.dtypes import double, is_complex, is_exact
from ..planner.stage import Box
from ..runtime.arrays import Array, Source, blocks, read_block
from ..runtime.dtypes import promote


@dataclass
class Comparison:
    elements: int = 0
    different: int = 0  # outside the tolerance
    largest: float = 0.0  # of the finite differences
    error_norm: float = 0.0
    norm: float = 0.0
    first: tuple[tuple[int, ...], object, object] | None = None  # an index that differs, and both values

    @property
    def relative_error(self) -> float:
        return self.error_norm / self.norm if self.norm else float("inf") if self.error_norm else 0.0


def _norm(values: Array) -> float:
    top = float(values.max(initial=0))
    return top * float(np.linalg.norm(values / top)) if top else 0.0


def compare(got: Source, want: Source, allowed: Callable[[Box, Array], Array | float]) -> Comparison:
    """`allowed` gives a block's tolerance from its wanted values. NaN equals NaN, and inf equals inf."""
    exact = is_exact(got.operand.dtype) and is_exact(want.operand.dtype)
    wide = double(promote([got.operand.dtype, want.operand.dtype, "float64"]))
    result = Comparison()
    with np.errstate(all="ignore"):
        for box, block in blocks(got):
            a, b = np.atleast_1d(block, read_block(want, box))
            x, y = a.astype(wide), b.astype(wide)
            finite = np.isfinite(x) & np.isfinite(y)
            error = np.where(finite, np.abs(x - y), 0)
            if exact:  # float64 cannot tell large integers apart
                close = np.abs((a.astype(np.uint64) - b.astype(np.uint64)).view(np.int64))
                error = np.where(error < 2**62, close, error).astype(np.float64)
            # A value too large for the narrower type is rightly inf there.
            alike = not is_exact(got.operand.dtype) and is_complex(got.operand.dtype) == is_complex(wide)
            rounded = y.astype(a.dtype).astype(wide) if alike else y
            same = (x == y) | (x == rounded) | (np.isnan(x) & np.isnan(y))
            wrong = np.where(finite, error > allowed(box, y), ~same)
            if result.first is None and wrong.any():
                at = np.unravel_index(wrong.argmax(), wrong.shape)
                result.first = tuple(span[i] for span, i in zip(box, at)), a[at], b[at]
            result.elements += wrong.size
            result.different += int(wrong.sum())
            result.largest = max(result.largest, float(error.max()))
            result.error_norm = hypot(result.error_norm, _norm(error))
            result.norm = hypot(result.norm, _norm(np.where(finite, np.abs(y), 0)))
    return result
