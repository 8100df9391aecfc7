import json
import sys
from math import isfinite, isnan

import click
import numpy as np

from ...planner.dtypes import is_exact
from ...planner.text import show_shape
from ...runtime.arrays.blocks import Array
from ...runtime.arrays.dtypes import limits
from ...runtime.arrays.workspace import Workspace
from ...runtime.measure.reference.comparison import compare
from .. import options
from ..display.summary import facts
from ..errors import FAILED
from ..files.inputs import Inputs


def _epsilon(dtype: str) -> float:
    return 0.0 if is_exact(dtype) else float(limits(dtype).eps)


def _tolerance(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    if value is not None and isnan(value):  # it passes any range, and no difference is more than it
        raise click.BadParameter("nan is no tolerance; give a number, 0 or more.")
    return value


def _allowed(wanted: Array, rtol: float, atol: float) -> Array:
    relative = rtol * np.abs(wanted)
    return atol + np.where(np.isnan(relative), 0, relative)  # inf * 0 allows nothing


@click.command("diff", short_help="Compare two arrays within a tolerance.")
@click.argument("first", type=options.FILE)
@click.argument("second", type=options.FILE)
@click.option(
    "--rtol", type=click.FloatRange(0), callback=_tolerance, help="Tolerance, as a share of SECOND's element."
)
@click.option("--atol", type=click.FloatRange(0), callback=_tolerance, help="Tolerance, absolute.")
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
            epsilon, known = max(_epsilon(x.operand.dtype) for x in (a, b)), facts(b)
            largest = max(abs(known["min"] or 0), abs(known["max"] or 0))
            largest = min(largest, sys.float_info.max)  # a complex number's magnitude can overflow
            atol = epsilon * (2 if epsilon > 1e-4 else 16) * largest
        found = compare(a, b, lambda _, wanted: _allowed(wanted, rtol or 0, atol or 0))
    if as_json:
        fields = {
            "equal": not found.different,
            "shapes": shapes,
            "different": found.different,
            "largest_difference": found.largest,
            "relative_error": found.relative_error if isfinite(found.relative_error) else None,
            "first_index": found.first and found.first[0],
        }
        click.echo(json.dumps(fields))
    else:
        measures = f"largest difference {found.largest:.3g}, relative error {found.relative_error:.3g}"
        if found.first:
            index, x, y = found.first
            click.echo(
                f"different: {found.different:,} of {found.elements:,} elements, "
                f"such as {x} and {y} at {list(index)}; {measures}"
            )
        else:
            click.echo(f"equal within tolerance: {measures}")
    return FAILED if found.different else 0
