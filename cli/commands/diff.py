import json
import sys
from math import isfinite, isnan
from typing import Any

import click
import numpy as np

from ...planner.dtypes import is_exact
from ...planner.text import show_shape
from ...runtime.arrays.blocks import Array, Source
from ...runtime.arrays.dtypes import limits
from ...runtime.arrays.workspace import Workspace
from ...runtime.measure.reference.comparison import Comparison, compare
from .. import options
from ..display.summary import facts
from ..errors import FAILED
from ..files.inputs import Inputs

# The default tolerance, in epsilons of the coarser dtype. Neither count is measured.
_EPSILONS = 16
_HALF_EPSILONS = 2  # the half types are summed in float32, and 16 of bfloat16's would allow an eighth
_HALF_THRESHOLD = 1e-4  # between float32's epsilon, 2^-23, and float16's, 2^-10


def _epsilon(dtype: str) -> float:
    return 0.0 if is_exact(dtype) else float(limits(dtype).eps)


def _default_atol(first: Source, second: Source) -> float:
    epsilon = max(_epsilon(first.operand.dtype), _epsilon(second.operand.dtype))
    count = _HALF_EPSILONS if epsilon > _HALF_THRESHOLD else _EPSILONS
    known = facts(second)
    largest = max(abs(known["min"] or 0), abs(known["max"] or 0))
    largest = min(largest, sys.float_info.max)  # a complex number's magnitude can overflow
    return epsilon * count * float(largest)


def _refuse_nan(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and isnan(value):  # it passes any range, and no difference is more than it
        raise click.BadParameter("nan is no tolerance; give a number, 0 or more.")
    return value


def _allowed(wanted: Array, rtol: float, atol: float) -> Array:
    relative = rtol * np.abs(wanted)
    return atol + np.where(np.isnan(relative), 0, relative)  # inf * 0 allows nothing


def _as_json(found: Comparison, shapes: tuple[tuple[int, ...], ...]) -> dict[str, Any]:
    return {
        "equal": not found.different,
        "shapes": shapes,
        "different": found.different,
        "largest_difference": found.largest,
        "relative_error": found.relative_error if isfinite(found.relative_error) else None,
        "first_index": found.first[0] if found.first else None,
    }


def _as_text(found: Comparison) -> str:
    measures = f"largest difference {found.largest:.3g}, relative error {found.relative_error:.3g}"
    if not found.first:
        return f"equal within tolerance: {measures}"
    index, got, wanted = found.first
    return (
        f"different: {found.different:,} of {found.elements:,} elements, "
        f"such as {got} and {wanted} at {list(index)}; {measures}"
    )


@click.command("diff", short_help="Compare two arrays within a tolerance.")
@click.argument("first", type=options.FILE)
@click.argument("second", type=options.FILE)
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    callback=_refuse_nan,
    help="Tolerance, as a share of SECOND's element.",
)
@click.option("--atol", type=click.FloatRange(0), callback=_refuse_nan, help="Tolerance, absolute.")
@options.json_option
def command(first: str, second: str, rtol: float | None, atol: float | None, as_json: bool) -> int:
    """Compare FIRST with SECOND, and exit 1 if their shapes differ or any |first - second| is more than
    atol + rtol * |second|.

    With neither option, the tolerance allows for rounding: a few epsilons of the coarser dtype, times
    SECOND's largest magnitude. Integers must then be equal. NaN equals NaN.

    \b
    Examples:
      einsum diff a.npy a.npy
      einsum 'bij->bij' a.npy --dtype float16 | einsum diff - a.npy --rtol 1e-3 --atol 1e-6
    """
    with Workspace() as workspace, Inputs(workspace) as inputs:
        a, b = inputs.open(first), inputs.open(second)
        shapes = a.operand.shape, b.operand.shape
        if shapes[0] != shapes[1]:
            said = f"different: the shapes are {show_shape(shapes[0])} and {show_shape(shapes[1])}"
            click.echo(json.dumps({"equal": False, "shapes": shapes}) if as_json else said)
            return FAILED
        if rtol is None and atol is None:
            atol = _default_atol(a, b)
        found = compare(a, b, lambda _, wanted: _allowed(wanted, rtol or 0, atol or 0))
    click.echo(json.dumps(_as_json(found, shapes)) if as_json else _as_text(found))
    return FAILED if found.different else 0
