"""Finds the range of each of a statement's indices from its subscripts, and checks that the sizes agree."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from ..errors import OutOfRange
from ..ir.window import Affine
from ..rounding import ceil_div
from ..text import plural, shorten, show_shape
from .syntax import (
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Group,
    Index,
    Literal,
    Reduction,
    Size,
    Statement,
    Tensor,
    Terms,
)

_OF_WHOLE_NUMBERS = {"floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow}
_LARGEST_EXPONENT = 62  # past which a power of 2 is no position
_NEEDING_TERMS = ("max", "min", "argmax", "argmin")


def affine_form(expression: Expression, ranges: Mapping[str, range] | None = None) -> Affine[str] | None:
    """Return a subscript as whole multiples of indices plus a number, or None if it must be computed.

    Only such a form of bare indices and numbers bounds a range. Once the `ranges` are known, `size`, `index`
    and any arithmetic on whole numbers count too.

    >>> from triton_einsum.planner.program.parsing import parse
    >>> (subscript,) = parse("y[i] = x[size(i) - 2 * (i + 1)]")[0].value.subscripts
    >>> affine_form(subscript), affine_form(subscript, {"i": range(9)}).spell(str)
    (None, '-2*i+7')
    """
    match expression:
        case Literal(value=int() as number):
            return Affine(number)
        case Index() if expression.is_bare or ranges is not None:
            return Affine.of(expression.name)
        case Size() if ranges and expression.name in ranges:
            return Affine(len(ranges[expression.name]))
        case Terms() | Factors() | FunctionCall():
            parts = [form for x in expression.parts if (form := affine_form(x, ranges)) is not None]
            return (
                _combined(expression, parts, ranges is not None)
                if len(parts) == len(expression.parts)
                else None
            )
    return None


def _combined(expression: Expression, parts: list[Affine[str]], folds: bool) -> Affine[str] | None:
    numbers = [x.offset for x in parts if not x.steps]
    match expression:
        case Terms():
            return reduce(
                Affine.plus, [x.times(-1 if minus else 1) for x, minus in zip(parts, expression.subtracted)]
            )
        case Factors() if not any(expression.divides) and len(numbers) >= len(parts) - 1:
            return next((x for x in parts if x.steps), Affine(1)).times(prod(numbers))
        case FunctionCall() if folds and expression.function in _OF_WHOLE_NUMBERS and len(numbers) == 2:
            is_power = expression.function == "power"
            if 0 <= numbers[1] <= _LARGEST_EXPONENT and abs(numbers[0]) < 2**64 if is_power else numbers[1]:
                return Affine(_OF_WHOLE_NUMBERS[expression.function](*numbers))
    return None


class IndexSpace(NamedTuple):
    """The values that a statement's indices take.

    >>> from triton_einsum.planner.program.parsing import parse
    >>> (statement,) = parse("u[i] += u[i-1] * x[i+k] * w[k]")
    >>> index_space(statement, {"u": (9,), "x": (20,), "w": (3,)}, {}).ranges
    {'i': range(1, 9), 'k': range(0, 3)}
    """

    ranges: dict[str, range]
    sizes: dict[str, int]  # before any subscript has narrowed them, which is how a group counts them

    def lengths(self, indices: Sequence[str]) -> dict[str, int]:
        return {index: len(self.ranges[index]) for index in indices}

    def subscript(self, tensor: Tensor, axis: int, size: int) -> Affine[str] | None:
        """Return a subscript in indices that count from the start of their ranges, or None for a gather.

        Raises `OutOfRange` unless all of its values are within the axis, whose length is `size`.
        """
        node = tensor.subscripts[axis]
        if isinstance(node, Index) and node.is_bare and size == 1:  # the axis broadcasts
            return Affine()
        if isinstance(node, Group):
            form: Affine[str] | None = Affine.flattening(node.free, self.sizes.__getitem__)
        elif (form := affine_form(node)) and not form.steps and -size <= form.offset < 0:
            form = Affine(form.offset + size)
        elif not form:
            form = affine_form(node, self.ranges)
        if form is None:
            return None
        require_within(form.span(self.ranges.__getitem__), tensor, axis, size)
        return Affine(form.offset + sum(n * self.ranges[x].start for x, n in form.steps), form.steps)


def require_within(positions: range, tensor: Tensor, axis: int, size: int) -> None:
    if positions and (positions.start < 0 or positions.stop > size):
        worst = positions.start if positions.start < 0 else positions.stop - 1
        raise OutOfRange(f"{out_of_range(tensor, axis, size)} {worst}")


def out_of_range(tensor: Tensor, axis: int, size: int) -> str:
    """Return the message for a subscript that leaves its axis, up to its value."""
    positions = f"the positions 0 to {size - 1}" if size else "no positions"
    subscript = shorten(tensor.indices[axis])
    place = tensor.subscripts[axis].place
    return f"{place}: axis {axis} of {tensor.name} has {positions}, but {subscript} reaches"


class _Axis(NamedTuple):
    """A subscript, with the length of the axis that it stands on."""

    tensor: Tensor
    number: int
    size: int

    @property
    def node(self) -> Expression:
        return self.tensor.subscripts[self.number]


def index_space(
    statement: Statement, shapes: Mapping[str, Sequence[int]], given: Mapping[str, int]
) -> IndexSpace:
    """Return the range of each index. `given` has the sizes that the user has named."""
    axes = []
    for tensor in statement.tensors:
        _require_rank(tensor, shapes[tensor.name])
        axes += [_Axis(tensor, number, size) for number, size in enumerate(shapes[tensor.name])]
    nodes = [*statement.target.walk(), *statement.value.walk()]
    exchanges = [x for x in reversed(nodes) if isinstance(x, Exchange)]  # the inner ones first
    used = {x.name: x for x in reversed(nodes) if isinstance(x, Index | Size)}

    sizes = _sizes_of_lone(axes, shapes, {index: size for index, size in given.items() if index in used})
    for exchange in exchanges:
        _share(exchange, sizes)
    groups = [x for x in axes if isinstance(x.node, Group)]
    _size_groups(groups, sizes)
    sizes = {x.node.free[0]: 1 for x in axes if _is_lone(x.node)} | sizes  # an axis of size 1 counts last
    _size_groups(groups, sizes)
    for axis in groups:
        _require_whole_group(axis, sizes)

    ranges = {index: range(size) for index, size in sizes.items()}
    _narrow([x for x in axes if not _is_lone(x.node)], ranges)
    for exchange in exchanges:
        _share(exchange, ranges)
    for index, node in used.items():
        if index not in ranges:
            raise node.place.error(
                f"nothing tells the size of the index {index}; give it, as in --size {index}=8, "
                f"or for a scalar of that name write {index}[()]"
            )
    for part in nodes:
        if (
            isinstance(part, Reduction)
            and part.function in _NEEDING_TERMS
            and not all(ranges[x] for x in part.indices)
        ):
            raise part.place.error(f"{part.function} has no value over an index of size 0")
    for index in () if statement.updates else statement.target.free:
        if start := ranges[index].start:
            raise statement.target.place.error(
                f"{statement.target} is a new array, so {index} must start at 0, "
                "but its subscripts start it at "
                f"{start}; add {start} to {index} in each of those, or change an array that exists with +="
            )
    return IndexSpace(ranges, sizes)


def _is_lone(node: Expression) -> bool:
    return isinstance(node, Index) and node.is_bare


def _require_rank(tensor: Tensor, shape: Sequence[int]) -> None:
    if len(tensor.indices) != len(shape):
        given = plural(len(tensor.indices), "index", "indices")
        advice = f"; a lone group needs a comma, as in {tensor.name}[({','.join(tensor.indices)}),]"
        raise tensor.place.error(
            f"{shorten(str(tensor))} has {given}, but {tensor.name} has "
            f"{plural(len(shape), 'axis', 'axes')} ({shorten(show_shape(shape))})"
            f"{advice if len(shape) == 1 and tensor.is_plain and tensor.indices else ''}"
        )


def _sizes_of_lone(
    axes: Sequence[_Axis], shapes: Mapping[str, Sequence[int]], given: Mapping[str, int]
) -> dict[str, int]:
    """Return the sizes of the indices that stand alone on an axis. An axis of size 1 sets none."""
    sizes, givers = dict(given), dict.fromkeys(given, "--size")
    for axis in (x for x in axes if _is_lone(x.node)):
        (tensor, _, size), (index,), place = axis, axis.node.free, axis.node.place
        if (first := shapes[tensor.name][tensor.indices.index(index)]) != size:
            raise place.error(f"{tensor} is a diagonal, but its axes have the sizes {first} and {size}")
        if size != 1 and sizes.setdefault(index, size) != size:
            raise place.error(f"index {index} is {sizes[index]} in {givers[index]} but {size} in {tensor}")
        if size != 1:
            givers.setdefault(index, str(tensor))
    return sizes


def _share(exchange: Exchange, known: dict[str, int] | dict[str, range]) -> None:
    """Give each pair of exchanged indices one size or one range, or refuse them."""
    for index, partner in exchange.partners.items():
        if index in known and known.setdefault(partner, known[index]) != known[index]:  # type: ignore[arg-type]
            kind = "ranges" if isinstance(known[index], range) else "sizes"
            raise exchange.place.error(
                f"cannot exchange {index} and {partner}: their {kind} are {known[index]} and {known[partner]}"
            )


def _size_groups(groups: Sequence[_Axis], sizes: dict[str, int]) -> None:
    """Size each index that is the only unknown one of a group, until no more are."""
    count = -1
    while count < len(sizes):
        count = len(sizes)
        for axis in groups:
            unknown = [x for x in axis.node.free if x not in sizes]
            if len(unknown) == 1 and (others := prod(sizes.get(x, 1) for x in axis.node.free)):
                sizes[unknown[0]] = axis.size // others


def _require_whole_group(axis: _Axis, sizes: Mapping[str, int]) -> None:
    (tensor, number, size), members = axis, axis.node.free
    splits = f"{tensor.indices[number]} splits axis {number} of {tensor.name}, which is {size}"
    if unknown := [x for x in members if x not in sizes]:
        raise axis.node.place.error(
            f"{splits}, but nothing tells how; give a size, as in --size {unknown[0]}=2"
        )
    if prod(sizes[x] for x in members) != size:
        raise axis.node.place.error(
            f"{splits}, but its sizes are {' x '.join(f'{x}={sizes[x]}' for x in members)}"
        )


def _narrow(axes: Sequence[_Axis], ranges: dict[str, range]) -> None:
    """Narrow each range to the subscripts of that index alone, and then find the remaining ranges."""
    shifted = [(axis, form) for axis in axes if (form := affine_form(axis.node)) and form.steps]
    pending = [(form.variables[0], axis, form) for axis, form in shifted if len(form.steps) == 1]
    while True:
        for index, axis, form in pending:
            _fit(index, axis, form, ranges)
        unknown = [([x for x in form.variables if x not in ranges], axis, form) for axis, form in shifted]
        pending = [
            (names[0], axis, form)
            for names, axis, form in unknown
            if len(names) == 1 and dict(form.steps)[names[0]]
        ]
        if not pending:
            return


def _fit(index: str, axis: _Axis, form: Affine[str], ranges: dict[str, range]) -> None:
    """Keep the values of an index for which a subscript is within its axis, whatever the others are."""
    multiple, old = dict(form.steps)[index], ranges.get(index)
    rest = Affine(form.offset, tuple(x for x in form.steps if x[0] != index)).span(ranges.__getitem__)
    if not multiple or old == range(0):
        return
    rest = rest or range(form.offset, form.offset + 1)
    lowest, highest = -rest.start, axis.size - rest.stop  # of the multiple of the index
    if multiple < 0:
        lowest, highest = -highest, -lowest
    start, stop = max(0, ceil_div(lowest, abs(multiple))), highest // abs(multiple) + 1
    ranges[index] = range(start, stop) if old is None else range(max(start, old.start), min(stop, old.stop))
    if not ranges[index]:
        raise OutOfRange(
            f"{axis.node.place}: no value of {index} keeps {axis.tensor.indices[axis.number]} within axis "
            f"{axis.number} of {axis.tensor.name}, which is {axis.size}"
        )
