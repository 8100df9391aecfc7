"""Compares two arrays of one shape, a piece at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import hypot

import numpy as np

from ....planner.memory.stage import Box
from ...arrays.blocks import Array, Source, blocks, read_block
from .grids import AxisIndices


@dataclass
class Comparison:
    """The running statistics of a comparison between a result and the wanted values.

    NaN equals NaN, and inf equals inf. Errors and norms cover the elements that are finite on both sides.

    >>> found = Comparison()
    >>> found.add([range(3)], np.array([3.0, 4.5, np.nan]), np.array([3.0, 4.0, np.nan]), allowed=0.1)
    >>> found.elements, found.different, found.not_finite, found.relative_error
    (3, 1, 1, 0.1)
    """

    # Whether any non-finite value may stand for any other.
    # With an infinite input, the order of the sums decides between inf, -inf and NaN.
    # So does whether a real inf is made complex before a product, which gives inf * 0.
    any_order: bool = False
    elements: int = 0  # compared so far
    different: int = 0  # outside the tolerance
    not_finite: int = 0  # on either side
    # Of those: finite in the reference, but past the result's range, or inf on the way there.
    overflowed: int = 0
    unsettled: int = 0  # of those: passed only by `any_order`
    largest: float = 0.0  # the largest difference
    error_norm: float = 0.0  # the 2-norm of the differences
    norm: float = 0.0  # the 2-norm of the wanted values
    first: tuple[tuple[int, ...], object, object] | None = None  # an index that differs, and both values

    @property
    def relative_error(self) -> float:
        if self.norm:
            return self.error_norm / self.norm
        return float("inf") if self.error_norm else 0.0

    @np.errstate(all="ignore")
    def add(self, indices: Sequence[AxisIndices], got: Array, wanted: Array, allowed: Array | float) -> None:
        """Compare one more piece, given its indices along each axis and its absolute tolerance."""
        got, wanted = np.atleast_1d(got, wanted)
        x, y = _as_doubles(got, wanted)
        finite = np.isfinite(x) & np.isfinite(y)
        error = np.where(finite, np.abs(x - y), 0)
        if _is_integral(got) and _is_integral(wanted):  # float64 cannot tell large integers apart
            exact_error = np.abs((got.astype(np.uint64) - wanted.astype(np.uint64)).view(np.int64))
            fits_int64 = error < 2**62  # with room for the rounding of `error` itself
            error = np.where(fits_int64, exact_error, error).astype(np.float64)
        wrong = finite & (error > allowed)
        if not finite.all():
            self.not_finite += int((~finite).sum())
            wrong |= ~finite & self._wrong_beyond_range(got, wanted)
        if self.first is None and wrong.any():
            at = np.unravel_index(wrong.argmax(), wrong.shape)
            self.first = tuple(span[int(i)] for span, i in zip(indices, at)), got[at], wanted[at]
        self.elements += wrong.size
        self.different += int(wrong.sum())
        self.largest = max(self.largest, float(error.max()))
        self.error_norm = hypot(self.error_norm, _norm(error))
        self.norm = hypot(self.norm, _norm(np.where(finite, np.abs(y), 0)))

    def _wrong_beyond_range(self, got: Array, wanted: Array) -> Array:
        """Return which elements differ, where either side is not finite.

        A value that is too large for the result's dtype is correctly inf.
        """
        x, y = _as_doubles(got, wanted)
        same_kind = not _is_integral(got) and np.iscomplexobj(got) == np.iscomplexobj(y)
        rounded = y.astype(got.dtype).astype(y.dtype) if same_kind else y
        too_large = np.isinf(x) | (np.isnan(x) & np.isinf(rounded))
        self.overflowed += int((too_large & np.isfinite(wanted)).sum())
        wrong: Array = ~((x == y) | (x == rounded) | (np.isnan(x) & np.isnan(y)))
        if self.any_order:
            unsettled = wrong & ~np.isfinite(x) & ~np.isfinite(y)
            self.unsettled += int(unsettled.sum())
            wrong &= ~unsettled
        return wrong


def compare(
    got: Source, want: Source, allowed: Callable[[Box, Array], Array | float], any_order: bool = False
) -> Comparison:
    """Compare two sources. `allowed` gives a block's tolerance from its wanted values."""
    result = Comparison(any_order)
    with np.errstate(all="ignore"):
        for box, block in blocks(got):
            wanted = read_block(want, box)
            result.add(box, block, wanted, allowed(box, _as_doubles(wanted)[0]))
    return result


def _as_doubles(*arrays: Array) -> list[Array]:
    dtype = np.complex128 if any(map(np.iscomplexobj, arrays)) else np.float64
    return [x.astype(dtype, copy=False) for x in arrays]


def _is_integral(array: Array) -> bool:
    return array.dtype.kind in "biu"


def _norm(values: Array) -> float:
    """Return the 2-norm of non-negative values. They are scaled first, so their squares cannot overflow."""
    top = float(values.max(initial=0))
    return top * float(np.linalg.norm(values / top)) if top else 0.0
