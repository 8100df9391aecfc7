"""`einsum profile --sweep`: fills in the names in shapes, plans every point, and then times each."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stderr, suppress
from functools import cache
from io import StringIO
from itertools import product
from typing import Any, NamedTuple

from ...planner.errors import EinsumError
from ...planner.options import Options
from ...planner.plan import GraphPlan
from ..display.profile.tables import show_point
from ..display.progress import note
from ..errors import EXPECTED, describe
from ..files.inputs import is_pipe
from ..files.names import parse_shape, resolve
from ..request import Request, split_name
from ..spellings import SHAPE_DTYPE, SIZE, SWEPT_DTYPE, parse_number
from .baseline import Baseline
from .job import job_of_shapes
from .profile import Bench, identity_of

_MAY_BE_A_SHAPE = re.compile(r"([\w×]+)(:\w+)?")

SweptValues = dict[str, list[int | str]]  # each name's values, in the order given
PointValues = dict[str, int | str]  # one value for each name


def swept_from(options: Sequence[tuple[str, list[int | str]]]) -> SweptValues:
    swept: SweptValues = {}
    for name, values in options:
        if name in swept:
            raise EinsumError(f"{name} is swept twice; give all its values in one --sweep")
        swept[name] = values
    return swept


class _Template(NamedTuple):
    """An operand whose shape has names. A program's `A=8xn:int8` is _Template("A=", ("8", "n"), ":int8")."""

    prefix: str
    sizes: tuple[str, ...]
    suffix: str

    def filled(self, values: PointValues) -> str:
        shape = "x".join(str(values.get(size, size)) for size in self.sizes) + self.suffix
        while resolve(shape) or resolve(self.prefix + shape):
            shape = f"0{shape}"  # a file's name would win over the shape, and this is the same size
        return self.prefix + shape


def points_of(request: Request, swept: SweptValues) -> Iterator[tuple[PointValues, Request]]:
    """Yield each combination of the values, with its request. The last name changes fastest."""
    if SWEPT_DTYPE in swept and request.dtype:
        raise EinsumError("--sweep dtype=... takes the place of --dtype; leave that out")
    names = [name for name in swept if name != SWEPT_DTYPE]
    templates = templates_of(request, names)
    used = {size for template in templates if template for size in template.sizes}
    if unused := [name for name in names if name not in used]:
        name = unused[0]
        raise EinsumError(f"{name} is swept, but no shape has it; write a shape like 8x{name}")
    for text in request.inputs:
        file = resolve(_split(request, text)[1])
        if file and is_pipe(file.path):
            raise EinsumError(f"a sweep reads {text} for each point, so that must be a regular file")
    for combination in product(*swept.values()):
        values = dict(zip(swept, combination))
        inputs = [x.filled(values) if x else text for x, text in zip(templates, request.inputs)]
        dtype = str(values[SWEPT_DTYPE]) if SWEPT_DTYPE in values else request.dtype
        yield values, request._replace(inputs=inputs, dtype=dtype)


def templates_of(request: Request, names: Collection[str]) -> list[_Template | None]:
    """Return each input's template, or None if it has none of the names. Any other name is an error."""
    return [_template(*_split(request, text), names) for text in request.inputs]


def _split(request: Request, text: str) -> tuple[str, str]:
    """Split an argument into a program's `NAME=`, if there is one, and the input."""
    if not request.is_program or resolve(text):
        return "", text
    _, rest = split_name(text, request.text)
    return text.removesuffix(rest) if rest else text, rest


def _template(prefix: str, text: str, names: Collection[str]) -> _Template | None:
    match = _MAY_BE_A_SHAPE.fullmatch(text)
    if not match:
        return None
    sizes, suffix = match[1], match[2] or ""
    readings = [x for x in _readings(sizes, frozenset(names)) if any(size in names for size in x)]
    if file := resolve(text):
        if readings:
            note(f"{file.path} is a file, so {text} is read and not swept; for a shape, sweep another name")
        return None
    if len(readings) > 1:
        first, second = (" by ".join(x) for x in readings)
        raise EinsumError(f"{text} may be {first}, or {second}; sweep names that have no x")
    if readings:
        return _Template(prefix, readings[0], suffix)
    if not _is_literal(text):
        _refuse_other_names(text, sizes, names)
    return None


@cache
def _readings(text: str, names: frozenset[str]) -> list[tuple[str, ...]]:
    """Return up to two ways to read the sizes, since an x may also be part of a name.

    >>> _readings("8xnxxctx", frozenset(["nx", "ctx"]))
    [('8', 'nx', 'ctx')]
    """

    def is_size(part: str) -> bool:
        return part in names or bool(SIZE.fullmatch(part))

    found: list[tuple[str, ...]] = [(text,)] if is_size(text) else []
    for cross in re.finditer("[x×]", text):
        first, rest = text[: cross.start()], text[cross.end() :]
        if is_size(first):
            found += [(first, *others) for others in _readings(rest, names)]
    return found[:2]


def _is_literal(text: str) -> bool:
    """Return whether a text is a shape with no names, or a number for a program."""
    with suppress(EinsumError):
        parse_number(text)
        return True
    return parse_shape(text, SHAPE_DTYPE) is not None


def _refuse_other_names(text: str, sizes: str, names: Collection[str]) -> None:
    """Refuse a shape with a name that is not swept. Anything else is left to fail as a missing file."""
    known = "|".join(sorted(names, key=len, reverse=True))
    numbered = re.sub(rf"(?:^|(?<=[x×]))(?:{known})(?=[x×]|$)", "1", sizes) if names else sizes
    parts = re.split("[x×]", numbered)
    others = [part for part in parts if not SIZE.fullmatch(part)]
    if others and all(part.isidentifier() for part in others) and (names or len(parts) > 1):
        name = others[0]
        raise EinsumError(f"cannot read {text}: no such file; if it is a shape, add --sweep {name}=64,128")
    if others and numbered != sizes:  # such as 2nxn
        raise EinsumError(
            f"cannot read {text}: no such file; in a shape, each size is a number or a swept name, "
            f"and {others[0]!r} is neither"
        )


_OUT_OF_MEMORY = "out of host memory"  # the usual message suggests an option that a profile lacks


class SweepPoint(NamedTuple):
    """One job of a sweep, before it is timed."""

    values: PointValues
    request: Request
    identity: dict[str, Any]  # what `identity_of` makes; empty if the job is refused
    plan: GraphPlan | EinsumError  # or why the job is refused
    earlier_seconds: float | None = None  # the baseline's


def prepare_points(
    request: Request, options: Options, swept: SweptValues, bench: Bench, baseline: Baseline | None
) -> list[SweepPoint]:
    """Plan every point from the headers, and raise the errors of the sweep as a whole."""
    points = [_prepared(values, each, options, bench, baseline) for values, each in points_of(request, swept)]
    valid = [x for x in points if x.identity]
    if not valid:
        raise EinsumError(f"at {show_point(points[0].values)}: {points[0].plan}")
    _check_distinct(valid)
    if baseline and all(x.earlier_seconds is None for x in valid):
        raise baseline.mismatch(valid[0].identity)
    return points


def _prepared(
    values: PointValues, request: Request, options: Options, bench: Bench, baseline: Baseline | None
) -> SweepPoint:
    try:
        # Warnings about the inputs are printed when they are opened again.
        with redirect_stderr(StringIO()), job_of_shapes(request, options) as job:
            identity, plan = identity_of(job), bench.plan(job)
    except EinsumError as error:
        return SweepPoint(values, request, {}, error)
    return SweepPoint(
        values, request, identity, plan, baseline.seconds_of(identity, plan) if baseline else None
    )


def _check_distinct(points: list[SweepPoint]) -> None:
    """Refuse points that are one job, as where a program does not need the input that has a name."""
    seen: dict[str, SweepPoint] = {}
    for point in points:
        first = seen.setdefault(repr(point.identity), point)
        if first is not point:
            name = next(name for name, value in point.values.items() if value != first.values[name])
            raise EinsumError(
                f"{name}={first.values[name]} and {name}={point.values[name]} are the same job, "
                "since no input that it needs changes with them"
            )


def time_points(
    points: list[SweepPoint], options: Options, bench: Bench, baseline: Baseline | None
) -> Iterator[dict[str, Any]]:
    """Yield each point's report, or why it has none."""
    for point in points:
        try:
            report = _timed(point, options, bench)
        except EXPECTED as error:
            reason = _OUT_OF_MEMORY if isinstance(error, MemoryError) else describe(error)
            report = point.identity | bench.conditions() | {"failed": reason}
        else:
            if baseline and point.earlier_seconds:
                report = baseline.compared(report, point.earlier_seconds)
        yield {"at": point.values} | report


def _timed(point: SweepPoint, options: Options, bench: Bench) -> dict[str, Any]:
    if isinstance(point.plan, EinsumError):
        raise point.plan
    device = bench.profiler.device
    bench.check_fits(point.plan)
    device.reserve(0)  # the buffers of the point before have other sizes
    device.reserve(device.default_limit())  # as a job does, so that the timed runs reuse their buffers
    with job_of_shapes(point.request, options, headers_only=False) as job:
        return bench.report(job, point.plan)
