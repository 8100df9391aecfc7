"""The elementwise functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from ...arrays.blocks import Array

_ERF_GRID = 256  # points for each unit, a power of two so that the distance to one is exact
_ERF_END = 6  # from here on, erf is 1 even in float64
# A Taylor series has this many terms. The next is below half an ulp, at 1/512 from the grid.
_ERF_TERMS = {"float32": 4, "float64": 7}


def sigmoid(x: Array) -> Array:
    """Return 1 / (1 + exp(-x)), by way of exponentials that cannot overflow."""
    result: Array = np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x)))
    return result


def erf(x: Array) -> Array:
    """Return the error function, as a Taylor series around the nearest point of a grid.

    >>> [float(y) == math.erf(x) for x in (0.0, -1.0, math.inf) for y in [erf(np.array(x))]]
    [True, True, True]
    """
    size = np.minimum(np.abs(x), _ERF_END)
    nearest = np.rint(size * _ERF_GRID)
    distance, points = size - nearest / _ERF_GRID, nearest.astype(np.intp)
    *lower, highest = _erf_series(x.dtype.name)
    total = highest.take(points, mode="clip")  # a NaN's point is clipped, and its distance is NaN
    for coefficients in reversed(lower):
        total = total * distance + coefficients.take(points, mode="clip")
    result: Array = np.copysign(total, x)
    return result


@cache
def _erf_series(dtype: str) -> list[Array]:
    """Return each coefficient of the series, at every point of the grid.

    The derivatives d follow from erf' = 2 exp(-x**2) / sqrt(pi) by d[n+2] = -2 x d[n+1] - 2 n d[n].
    """
    grid = np.arange(_ERF_END * _ERF_GRID + 1) / _ERF_GRID
    derivatives = [np.array([math.erf(x) for x in grid]), 2 / math.sqrt(math.pi) * np.exp(-grid * grid)]
    for n in range(_ERF_TERMS[dtype] - 2):
        derivatives.append(-2 * grid * derivatives[n + 1] - 2 * n * derivatives[n])
    return [(x / math.factorial(n)).astype(dtype) for n, x in enumerate(derivatives)]
