"""What a result inherits from its inputs: dimensions, attributes, and an updated array's dtype."""

from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest

from ...planner.errors import EinsumError
from ...planner.ir.build import RESULT
from ...planner.ir.network import Network
from ...planner.language.binding import expand
from ...runtime.arrays.blocks import Source
from ...runtime.arrays.formats.containers import WITH_DIMENSIONS
from ...runtime.arrays.metadata import Auxiliary, Dimension, Metadata
from ..files.dimensions import AxisDimensions, metadata_of
from ..files.inputs import Inputs
from ..files.outputs import Destination
from ..files.quantized import require_unscaled_target
from .job import Job

LabelDimensions = dict[str, tuple[Dimension, ...]]  # the dimensions that each label has in the inputs
OTHER_UNITS = ("?", "?")  # of a power or a function of a quantity, which equal no variable's


def describe_result(job: Job, inputs: Inputs) -> None:
    """Tell the destination of an einsum what follows from the inputs."""
    request, stored, destination = job.request, job.equation.stored, job.destinations[RESULT]
    addends = [x for x, _ in stored.added]
    if not (request.out_dtype or request.dtype or request.strip_exponent):
        keep_dtype(destination, job.equation.shape, [*addends, *stored.operands], inputs)
    if destination.target.kind not in WITH_DIMENSIONS:
        return
    operands = [metadata_of(inputs.origin_of(x)) for x in stored.operands]
    terms, output = _axis_labels(job)
    labelled = by_label(zip(terms, operands))
    result = product_of(operands)._replace(dimensions=axes_at(output, labelled))
    is_copy = (
        result.is_copy
        and is_rearrangement(job.equation.network)
        and request.scale is None
        and not request.conj
    )
    result = result._replace(is_copy=is_copy and not request.strip_exponent)
    if request.semiring:
        result = Metadata(result.dimensions, tuple(dict.fromkeys(result.units)))
    for addend in addends:
        result = sum_of(metadata_of(inputs.origin_of(addend)), result)
    destination.metadata = sized(result, job.equation.shape)


def describe_gradients(job: Job, inputs: Inputs) -> None:
    """Give each gradient the dimensions of its operand, or else those that the operand's labels have."""
    described = [x for x in job.graph.gradients if job.destinations[x.name].target.kind in WITH_DIMENSIONS]
    if not described:
        return
    stored = job.equation.stored
    operands = [metadata_of(inputs.origin_of(x)) for x in stored.operands]
    terms, _ = _axis_labels(job)
    labelled, names = by_label(zip(terms, operands)), stored.names().operands
    units = OTHER_UNITS if any(x.units for x in operands) else ()
    for gradient in described:
        index, destination = names.index(gradient.of), job.destinations[gradient.name]
        shared = axes_at(terms[index], labelled)
        axes = tuple(x or y for x, y in zip(operands[index].dimensions or shared, shared))
        destination.metadata = sized(Metadata(axes, units), stored.operands[index].operand.shape)


def is_rearrangement(network: Network) -> bool:
    """Return whether an einsum only moves the elements of one operand."""
    return len(network.terms) == 1 and set(network.terms[0]) <= {None, *network.output}


def keep_dtype(
    destination: Destination, shape: Sequence[int], sources: Iterable[Source], inputs: Inputs
) -> None:
    """Keep the dtype of an input that a result of its shape replaces, as `w += d` does in NumPy."""
    for member in (x for source in sources for x in inputs.origin_of(source).members):
        if (
            member.operand.shape == shape
            and not destination.target.block
            and member.is_at(destination.target)
        ):
            if member.stored_dtype.startswith("float8"):
                require_unscaled_target(destination.target)  # which no dtype would mend
                raise EinsumError(
                    f"{destination.name} is {member.stored_dtype}, which is read and not written; "
                    "choose the dtype of its update with --out-dtype"
                )
            destination.dtype = member.operand.dtype


def _axis_labels(job: Job) -> tuple[list[Sequence[str]], Sequence[str]]:
    """Return a label for each axis of each operand and of the result. That of a group lists its labels."""
    equation, network, grouping = (
        job.equation.parsed(job.request),
        job.equation.network,
        job.equation.grouping,
    )
    ranks = [len(x.shape) for x in network.operands]
    terms = [expand(term, rank - len(term) + 1) for term, rank in zip(equation.inputs, ranks)]
    output = expand(equation.output, len(network.shape) - len(equation.output) + 1)
    if not grouping:
        return list(terms), output
    return list(map(_merged, terms, grouping.operands)), _merged(output, grouping.result)


def _merged(labels: Sequence[str], split: Sequence[Sequence[int]]) -> Sequence[str]:
    remaining = iter(labels)
    return [" ".join(islice(remaining, len(sizes))) for sizes in split]


def by_label(arrays: Iterable[tuple[Sequence[str], Metadata]]) -> LabelDimensions:
    """Collect the dimensions of arrays, each of which comes with its axes' labels."""
    labelled: LabelDimensions = {}
    for labels, metadata in arrays:
        for label, dimensions in zip(labels, metadata.dimensions):
            labelled[label] = union(labelled.get(label, ()), dimensions)
    return labelled


def union(*dimensions: tuple[Dimension, ...]) -> tuple[Dimension, ...]:
    return tuple(dict.fromkeys(x for own in dimensions for x in own))


def axes_at(labels: Sequence[str], labelled: LabelDimensions) -> AxisDimensions:
    return tuple(labelled.get(label, ()) for label in labels)


def sized(metadata: Metadata, shape: Sequence[int]) -> Metadata:
    """Leave out the dimensions of axes that were broadcast from size 1."""
    axes = tuple(tuple(x for x in own if x.size == size) for own, size in zip(metadata.dimensions, shape))
    return metadata._replace(dimensions=axes)


def product_of(factors: Sequence[Metadata]) -> Metadata:
    """Describe a product. Another factor may have any units, so only a lone one's attributes last."""
    if len(factors) == 1:
        return factors[0]
    return Metadata(units=tuple(x for own in factors for x in own.units), scalars=_scalars_of(factors))


def _scalars_of(arrays: Iterable[Metadata]) -> tuple[Auxiliary, ...]:
    return tuple(dict.fromkeys(x for own in arrays for x in own.scalars))


def sum_of(*terms: Metadata) -> Metadata:
    """Describe a sum, as the quantity of its first described term. Axes align from the last one."""
    described = [x for x in terms if x.attributes is not None] or [x for x in terms if x.units] or terms
    backwards = zip_longest(*(reversed(x.dimensions) for x in terms), fillvalue=())
    dimensions = tuple(union(*x) for x in backwards)[::-1]
    return described[0]._replace(dimensions=dimensions, is_copy=False, scalars=_scalars_of(terms))
