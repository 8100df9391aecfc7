"""The metadata that a program's outputs inherit from its inputs, statement by statement."""

from collections.abc import Mapping

from ...planner.dtypes import DTYPES
from ...planner.program.source import ProgramSource
from ...planner.program.syntax import Exchange, Expression, Factors, Tensor, Terms
from ...runtime.arrays.formats.containers import WITH_DIMENSIONS
from ...runtime.arrays.metadata import Metadata
from ..files.dimensions import metadata_of
from ..files.inputs import Inputs
from ..files.quantized import require_unscaled_addend
from .job import Job
from .metadata import (
    OTHER_UNITS,
    LabelDimensions,
    axes_at,
    by_label,
    keep_dtype,
    product_of,
    sized,
    sum_of,
    union,
)

_KEEPING_UNITS = {
    *("sum", "mean", "cumsum", "max", "min", "maximum", "minimum", "where"),
    *("abs", "conj", "real", "imag", *DTYPES),
}


def describe_outputs(job: Job, inputs: Inputs) -> None:
    """Tell the destinations of a program's variables what follows from the inputs."""
    request, destinations, program = job.request, job.destinations, job.program.compiled.program
    values = job.graph.arrays()
    arrays = {name: values[x] for name, x in job.outputs.items()}
    if not (request.out_dtype or request.dtype):
        for name, destination in destinations.items():
            keep_dtype(destination, arrays[name].shape, job.program.arrays.values(), inputs)
    if all(x.target.kind not in WITH_DIMENSIONS for x in destinations.values()):
        return
    first = _after_iteration(
        program, {name: metadata_of(inputs.origin_of(x)) for name, x in job.program.arrays.items()}
    )
    second = _after_iteration(program, first) if program.repeat > 1 else None
    for name, destination in destinations.items():
        metadata = sum_of(second[name], first[name]) if second else first[name]
        destination.metadata = sized(metadata, arrays[name].shape)


def describe_input_gradients(job: Job, inputs: Inputs) -> None:
    """Give each gradient the dimensions of its input."""
    if all(x.target.kind not in WITH_DIMENSIONS for x in job.destinations.values()):
        return
    known = {name: metadata_of(inputs.origin_of(x)) for name, x in job.program.arrays.items()}
    units = OTHER_UNITS if any(x.units for x in known.values()) else ()
    for gradient in job.graph.gradients:
        job.destinations[gradient.name].metadata = Metadata(known[gradient.of].dimensions, units)


def _after_iteration(program: ProgramSource, before: Mapping[str, Metadata]) -> dict[str, Metadata]:
    known = dict(before)
    for statement in program.statements:
        target = statement.target
        metadata, labelled = _of_expression(statement.value, known)
        is_copy = metadata.is_copy and set(statement.value.free) == set(target.indices)
        metadata = metadata._replace(dimensions=axes_at(target.indices, labelled), is_copy=is_copy)
        known[target.name] = (
            sum_of(known.get(target.name, Metadata()), metadata) if statement.updates else metadata
        )
    return known


def _of_expression(expression: Expression, known: Mapping[str, Metadata]) -> tuple[Metadata, LabelDimensions]:
    """Return an expression's quantity, and the dimensions of its free indices."""
    if isinstance(expression, Tensor):
        metadata = known.get(expression.name, Metadata())
        return metadata, by_label([(expression.indices, metadata)])
    parts = [_of_expression(x, known) for x in expression.parts]
    labelled = {x: union(*(own.get(x, ()) for _, own in parts)) for x in expression.free}
    # A condition changes no units, nor do numbers and scalars that were typed.
    conditions = int(getattr(expression, "function", "") == "where")
    arrays = [
        metadata
        for part, (metadata, _) in zip(expression.parts[conditions:], parts[conditions:])
        if any(
            isinstance(x, Tensor) and (x.indices or known.get(x.name, Metadata()).units) for x in part.walk()
        )
    ] or [Metadata()]
    if isinstance(expression, Factors):
        divides = any(x.units for (x, _), divisor in zip(parts, expression.divides) if divisor)
        metadata = Metadata(units=OTHER_UNITS) if divides else product_of(arrays)
    elif isinstance(expression, Terms | Exchange) or getattr(expression, "function", "") in _KEEPING_UNITS:
        metadata = sum_of(*arrays)
    else:
        metadata = Metadata(units=OTHER_UNITS if any(x.units for x in arrays) else ())
    return metadata._replace(dimensions=(), is_copy=False), labelled


def refuse_quantized_terms(job: Job, inputs: Inputs) -> None:
    """Refuse a program that adds to a quantised tensor as it is stored, and does not read its scale."""
    origins = {name: inputs.origin_of(x) for name, x in job.program.arrays.items()}
    read = {member.name for origin in origins.values() for member in origin.members}
    for statement in job.program.compiled.program.statements:
        terms = [x for sum_ in statement.value.walk() if isinstance(sum_, Terms) for x in sum_.terms]
        for term in (*terms, *((statement.target, statement.value) if statement.function else ())):
            names = {x.name for x in term.walk() if isinstance(x, Tensor)}
            for name in names & origins.keys() if len(names) == 1 else ():  # another may be its scale
                require_unscaled_addend(origins[name], read)
        if isinstance(statement.value, Tensor) and statement.value.name in origins and not statement.function:
            origins[statement.target.name] = origins[statement.value.name]
        else:
            origins.pop(statement.target.name, None)
