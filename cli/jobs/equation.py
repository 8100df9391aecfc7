"""Binds an equation to its inputs: opens them, chooses the dtype, and builds the graph."""

from cmath import inf, isfinite
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ...planner.dtypes import DTYPES, double, is_complex, is_integral
from ...planner.errors import EinsumError, PastRange
from ...planner.ir.build import Arguments, require_broadcast
from ...planner.ir.graph import Graph
from ...planner.ir.network import Operand
from ...planner.ir.ops import Contract
from ...planner.language.equation import Equation, has_brackets, parse, parse_for, parse_symbols
from ...planner.promotion import dtype_towards, result_dtype, semiring_dtype
from ...planner.ranges import asks_for_wrapping, is_narrow
from ...planner.text import plural
from ...runtime.arguments import graph_of, scalars_of
from ...runtime.arrays.blocks import MemoryArray, Source
from ...runtime.arrays.formats.containers import container_at
from ..files.inputs import Inputs
from ..files.names import parse_shape, resolve
from ..request import Request, sizes_in
from ..spellings import SHAPE_DTYPE

if TYPE_CHECKING:
    from ...planner.language.groups import Grouping

FromShape = Callable[[Operand], Source]  # makes the data that a bare shape stands for


class BoundEquation(NamedTuple):
    """An equation with its inputs opened. A scale or a weight is an array with no axes."""

    graph: Graph
    arguments: Arguments[Source]  # as the graph reads them, with the axes of groups split
    stored: Arguments[Source]  # as they were opened
    grouping: "Grouping | None"  # how the axes are split, if the equation has brackets
    must_fit: bool  # whether an integer result that would wrap is an error

    @property
    def network(self) -> Contract:
        return self.graph.network

    @property
    def shape(self) -> tuple[int, ...]:
        """The result's shape as it is written, with the axes of groups merged."""
        return self.grouping.shape if self.grouping else self.network.shape

    def parsed(self, request: Request) -> Equation:
        """Return the equation with the labels as they were typed, and with no brackets."""
        if self.grouping:
            return parse(self.grouping.equation, request.words)
        return parse_for(request.text, [len(x.shape) for x in self.network.operands], request.words)

    def typed_scalars(self, request: Request) -> dict[str, int]:
        """Return an integer job's scale and weights by their inputs' names. Their arrays may have wrapped."""
        names = self.arguments.names()
        typed = zip((names.scale, *(x for _, x in names.added)), (request.scale, *_weights(request)))
        return {name: int(x.real) for name, x in typed if name and x is not None}


def bind_equation(request: Request, inputs: Inputs, from_shape: FromShape | None = None) -> BoundEquation:
    """Open an equation's inputs and build its graph. With `from_shape`, an input may be a bare shape."""
    stored, dtype = _open_arguments(request, inputs, from_shape)
    equation, grouping, arguments = request.text, None, stored
    if request.sizes or has_brackets(equation):
        grouping, arguments = _split_groups(request, stored)
        equation = grouping.equation
    operands = tuple(
        x.operand._replace(conjugate=i in request.conj and is_complex(x.operand.dtype))
        for i, x in enumerate(arguments.operands)
    )
    described = arguments.map(lambda x: x.operand)._replace(operands=operands)
    out_dtype, must_fit = request.out_dtype, _must_fit(request, arguments, dtype)
    if request.semiring and from_shape is None:  # a job with shapes is only planned or timed
        from ...runtime.semirings import safe_dtype_of

        # Whether a semiring's integers could wrap depends on their values.
        if (safe := safe_dtype_of(request.semiring, dtype, stored.operands)) != dtype:
            dtype, out_dtype, must_fit = safe, dtype, True
    strips = request.strip_exponent is not None
    graph = graph_of(equation, request.words, described, dtype, request.semiring, strips, out_dtype=out_dtype)
    return BoundEquation(graph, arguments, stored, grouping, must_fit)


def _open_arguments(
    request: Request, inputs: Inputs, from_shape: FromShape | None
) -> tuple[Arguments[Source], str]:
    """Return the operands, the scale and the addends, and the dtype to compute in."""

    def source_of(text: str) -> Source:
        if from_shape is None or resolve(text):
            return inputs.open(text)
        shape = parse_shape(text, request.dtype or SHAPE_DTYPE)
        return from_shape(shape) if shape else inputs.open(text)  # which refuses it as a missing file

    if request.semiring and (request.scale is not None or request.add):
        raise EinsumError(
            f"--scale and --add have no meaning in {request.semiring}; make the array one more operand"
        )
    if request.out_dtype and (request.semiring or request.strip_exponent is not None):
        raise EinsumError("--out-dtype does not go with a semiring or with --strip-exponent; use --dtype")
    operands = [source_of(text) for text in _operand_names(request, inputs)]
    for index in request.conj:
        if not 0 <= index < len(operands):
            raise EinsumError(f"cannot conjugate operand {index}: they are numbered 0 to {len(operands) - 1}")
    weights = _weights(request)
    addends = [source_of(text) for text in request.add]
    if addends and inputs.any_members:
        _refuse_quantized_terms(request, operands, addends, inputs)
    scalars = [x for x in (request.scale, *request.add_scale) if x is not None]
    dtype = result_dtype((x.operand.dtype for x in operands + addends), request.dtype, scalars)
    dtype = semiring_dtype(request.semiring, dtype, chosen=request.dtype is not None)
    dtype = dtype_towards(request.out_dtype, dtype, chosen=request.dtype is not None)
    # With the exponent stripped, a scale may pass the dtype's range too.
    scalar_dtype = dtype if request.strip_exponent is None else double(dtype)
    scale, weight_arrays = scalars_of(request.scale, weights, scalar_dtype)
    for typed, array in () if is_integral(dtype) else zip((request.scale, *weights), (scale, *weight_arrays)):
        if array is not None and typed and isfinite(typed) and not 0 < abs(array) < inf:
            raise PastRange(
                f"the scale {typed:g} is past the range of {array.dtype}; "
                "use a wider --dtype, or --strip-exponent"
            )
    added = tuple((x, MemoryArray(weight, "the added scale")) for x, weight in zip(addends, weight_arrays))
    return Arguments(
        tuple(operands), None if scale is None else MemoryArray(scale, "the scale"), added
    ), dtype


def _refuse_quantized_terms(
    request: Request, operands: Sequence[Source], addends: Sequence[Source], inputs: Inputs
) -> None:
    """Refuse a sum that has a quantised tensor, without its scale, as one of its terms."""
    from ..files.quantized import require_unscaled_addend

    for addend in addends:
        require_unscaled_addend(inputs.origin_of(addend))
    if request.scale is None:  # a --scale may be the tensor's own, typed out
        origins = [inputs.origin_of(x) for x in operands]
        for origin in origins:
            require_unscaled_addend(origin, [member.name for x in origins for member in x.members])


def _split_groups(request: Request, stored: Arguments[Source]) -> tuple["Grouping", Arguments[Source]]:
    """Turn an equation with brackets into a plain one on views of its inputs."""
    from ...planner.language.groups import ungroup
    from ...runtime.arrays.views import split_source

    shapes = [x.operand.shape for x in stored.operands]
    names = tuple(x.operand.name or f"operand {i}" for i, x in enumerate(stored.operands))
    grouping = ungroup(request.text, shapes, names, sizes_in(request), request.words)
    operands = tuple(map(split_source, stored.operands, grouping.operands))
    added = tuple((split_like_result(addend, grouping), weight) for addend, weight in stored.added)
    return grouping, Arguments(operands, stored.scale, added)


def split_like_result(source: Source, grouping: "Grouping") -> Source:
    """Return an addend or a cotangent with its axes split as the result's are."""
    from ...runtime.arrays.views import split_source

    require_broadcast(source.operand.shape, source.operand.name, grouping.shape)
    return split_source(source, grouping.like_result(source.operand.shape))


def _must_fit(request: Request, arguments: Arguments[Source], dtype: str) -> bool:
    """Return whether an ordinary einsum gives narrow integers that the user has not allowed to wrap."""
    dtypes = [x.operand.dtype for x in (*arguments.operands, *(addend for addend, _ in arguments.added))]
    can_wrap = DTYPES[request.out_dtype].kind in "iu" if request.out_dtype else is_narrow(dtype)
    return can_wrap and not (request.semiring or asks_for_wrapping(request.dtype, request.out_dtype, dtypes))


def _weights(request: Request) -> Sequence[complex]:
    """Return the factor of each added array."""
    arrays, scales = len(request.add), len(request.add_scale)
    if scales and not arrays:
        raise EinsumError("there is no array for the added scale to multiply; give one with --add")
    if scales not in (0, arrays):
        raise EinsumError(
            f"{plural(arrays, 'added array')} but {plural(scales, 'added scale')}; "
            "give one --add-scale for each --add, in the same order"
        )
    return request.add_scale or [1] * arrays


def _operand_names(request: Request, inputs: Inputs) -> Sequence[str]:
    """Return each operand's input. A lone archive stands for all of its members, one for each operand."""
    try:
        symbols = None if request.words else parse_symbols(request.text)
        terms = len((symbols or parse(request.text, request.words, brackets=True)).inputs)
    except EinsumError as error:
        with suppress(EinsumError):
            parse(request.text, words=True, brackets=True)
            return request.inputs  # binding will tell whether to suggest --words
        raise error  # before any pipe is read
    one_for_many = len(request.inputs) == 1 and terms > 1
    if not one_for_many or container_at(request.inputs[0]) != "npz":
        return request.inputs
    members = inputs.all_members(request.inputs[0])
    if members and len(members) != terms:
        raise EinsumError(
            f"the equation has {terms} terms, but {request.inputs[0]} holds {len(members)} arrays"
        )
    return members or request.inputs
