"""`einsum diff`: compares two arrays, or two containers member by member."""

import sys
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from ...planner.dtypes import is_integral
from ...planner.text import plural, printable, show_shape
from ...runtime.arrays.blocks import Array, Source
from ...runtime.arrays.dtypes import limits
from ...runtime.arrays.formats.containers import WITH_PATHS, container_at
from ...runtime.measure.reference.comparison import Comparison, compare
from ..display.summary import summarize
from ..files.inputs import Inputs
from ..files.names import Name, resolve

# The default tolerance, in epsilons of the coarser dtype. Neither count is measured.
_EPSILONS = 16
_HALF_EPSILONS = 2  # the half types are summed in float32, and 16 of bfloat16's would allow an eighth
_HALF_THRESHOLD = 1e-4  # between float32's epsilon, 2^-23, and float16's, 2^-10


def _epsilon(dtype: str) -> float:
    return 0.0 if is_integral(dtype) else float(limits(dtype).eps)


def _default_atol(first: Source, second: Source) -> float:
    epsilon = max(_epsilon(first.operand.dtype), _epsilon(second.operand.dtype))
    count = _HALF_EPSILONS if epsilon > _HALF_THRESHOLD else _EPSILONS
    known = summarize(second)
    largest = max(abs(known["min"] or 0), abs(known["max"] or 0))
    largest = min(largest, sys.float_info.max)  # a complex number's magnitude can overflow
    return epsilon * count * float(largest)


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


class Difference(NamedTuple):
    """The outcome of a comparison, in both of the forms that are printed."""

    fields: dict[str, Any]  # what --json prints
    text: str


def diff(first: str, second: str, inputs: Inputs, rtol: float | None, atol: float | None) -> Difference:
    """Compare two inputs. Containers of one array each are compared whatever that is called."""
    are_containers = all(resolve(x) == Name(x) and container_at(x) for x in (first, second))
    if not are_containers or (inputs.holds_one(first) and inputs.holds_one(second)):
        return _of_arrays(inputs.open(first), inputs.open(second), rtol, atol)
    a, b = _by_name(first, inputs), _by_name(second, inputs)
    shared = {name: _of_arrays(a[name], b[name], rtol, atol) for name in a if name in b}
    different = [name for name, x in shared.items() if not x.fields["equal"]]
    only_first, only_second = [x for x in a if x not in b], [x for x in b if x not in a]
    fields = {
        "equal": not (different or only_first or only_second),
        "arrays": {name: x.fields for name, x in shared.items()},
        "only_in_first": only_first,
        "only_in_second": only_second,
    }
    lines = [
        *(f"{name}: {shared[name].text}" for name in different),
        *(f"{name}: only in {first}" for name in only_first),
        *(f"{name}: only in {second}" for name in only_second),
        f"{len(shared) - len(different):,} of {plural(len(a | b), 'array')} equal within tolerance",
    ]
    return Difference(fields, "\n".join(map(printable, lines)))


def _by_name(path: str, inputs: Inputs) -> dict[str, Source]:
    """Return a container's arrays by name, without a path's first slash, so that formats can be compared."""
    prefix = "/" if container_at(path) in WITH_PATHS else ""
    return {name.removeprefix(prefix): source for name, source in inputs.every_member(path)}


def _of_arrays(a: Source, b: Source, rtol: float | None, atol: float | None) -> Difference:
    shapes = a.operand.shape, b.operand.shape
    if shapes[0] != shapes[1]:
        said = f"different: the shapes are {show_shape(shapes[0])} and {show_shape(shapes[1])}"
        return Difference({"equal": False, "shapes": shapes}, said)
    if rtol is None and atol is None:
        atol = _default_atol(a, b)
    found = compare(a, b, lambda _, wanted: _allowed(wanted, rtol or 0, atol or 0))
    return Difference(_as_json(found, shapes), _as_text(found))
