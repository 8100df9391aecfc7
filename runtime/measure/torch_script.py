"""A program as the calls of torch that a user would write for it, as a baseline for the profiler.

A product is `torch.einsum`, a shifted read is a strided view, and a scatter is `index_put_`. The program is
interpreted once, which records those calls. A timed run only replays them.
"""

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch

from ...planner.dtypes import DTYPES
from ...planner.ir.window import Affine
from ...planner.program.checks import kept_in_factors
from ...planner.program.source import ProgramSource
from ...planner.program.subscripts import IndexSpace, index_space
from ...planner.program.syntax import (
    Along,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Index,
    Literal,
    Reduction,
    Size,
    Statement,
    Tensor,
    Terms,
)

_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "invert": operator.invert,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal_to": operator.eq,
    "not_equal": operator.ne,
}
_REDUCTIONS = {"max": "amax", "min": "amin"}  # the others have their own names in torch


class _Traced(NamedTuple):
    """A tensor or a number of the recording run, with the index of each of its axes."""

    slot: int
    labels: tuple[str, ...] = ()


class TorchScript:
    """One iteration of a program. Calling it returns the outputs, in C order."""

    def __init__(self, program: ProgramSource, inputs: Mapping[str, Any], device: str) -> None:
        self._device = device
        self._values: list[Any] = []
        # Each result's slot, and the arguments'.
        self._calls: list[tuple[int, Callable[..., Any], Sequence[int]]] = []
        self._variables = {name: self._constant(x).slot for name, x in inputs.items()}
        self._space = IndexSpace({}, {})
        for statement in program.statements:
            shapes = {
                x.name: getattr(self._values[self._variables[x.name]], "shape", ()) for x in statement.tensors
            }
            self._space = index_space(statement, shapes, program.sizes)
            self._variables[statement.target.name] = self._assigned(statement)
        self._outputs = {
            name: self._call(lambda x: torch.as_tensor(x).contiguous(), self._variables[name])
            for name in program.outputs
        }
        last_reader = {slot: made for made, _, read in self._calls for slot in read}
        self._frees: dict[int, list[int]] = {made: [] for made, _, _ in self._calls}
        for slot, made in last_reader.items():
            self._frees[made].append(slot)
        for made in self._frees:
            self._values[made] = None

    def __call__(self) -> dict[str, torch.Tensor]:
        values = self._values.copy()
        for made, function, read in self._calls:
            values[made] = function(*[values[slot] for slot in read])
            for slot in self._frees[made]:
                values[slot] = None
        return {name: values[slot] for name, slot in self._outputs.items()}

    def _constant(self, value: Any, labels: Sequence[str] = ()) -> _Traced:
        self._values.append(value)
        return _Traced(len(self._values) - 1, tuple(labels))

    def _call(self, function: Callable[..., Any], *slots: int) -> int:
        made = self._constant(function(*[self._values[slot] for slot in slots])).slot
        self._calls.append((made, function, slots))
        return made

    def _is_number(self, x: _Traced) -> bool:
        return not isinstance(self._values[x.slot], torch.Tensor)

    def _aligned(self, x: _Traced, labels: Sequence[str]) -> int:
        """Return a view with an axis for each of these labels."""
        if not x.labels or x.labels == tuple(labels[len(labels) - len(x.labels) :]):
            return x.slot
        order = [x.labels.index(label) for label in labels if label in x.labels]
        index = tuple(slice(None) if label in x.labels else None for label in labels)
        return self._call(lambda array: array.permute(order)[index], x.slot)

    def _dtype_of(self, value: _Traced) -> torch.dtype | None:
        return getattr(self._values[value.slot], "dtype", None)

    def _applied(self, name: str, *arguments: _Traced) -> _Traced:
        function = _OPERATORS.get(name) or (
            partial(torch.Tensor.to, dtype=getattr(torch, name)) if name in DTYPES else getattr(torch, name)
        )
        if all(map(self._is_number, arguments)):
            numbers = [self._values[x.slot] for x in arguments]
            if name in _OPERATORS:
                return self._constant(function(*numbers))
            found = function(
                *(torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None) for x in numbers)
            )
            return self._constant(found.item())
        if name == "where" and self._dtype_of(arguments[0]) != torch.bool:
            arguments = (self._applied("bool", arguments[0]), *arguments[1:])
        if name == "subtract":  # which takes no bools
            arguments = tuple(
                self._applied("int8", x) if self._dtype_of(x) == torch.bool else x for x in arguments
            )
        if name in ("maximum", "minimum"):  # these take no numbers
            tensors = [
                self._constant(torch.tensor(self._values[x.slot])) if self._is_number(x) else x
                for x in arguments
            ]
            arguments = tuple(tensors)
        labels = tuple(
            dict.fromkeys(x for each in sorted(arguments, key=lambda x: -len(x.labels)) for x in each.labels)
        )
        return _Traced(self._call(function, *(self._aligned(x, labels) for x in arguments)), labels)

    def _item(self, node: Expression, kept: Collection[str]) -> _Traced:
        """Record an expression. Each index outside `kept` is summed within its own term."""
        match node:
            case Literal():
                return self._constant(node.value)
            case Size():
                return self._constant(len(self._space.ranges[node.name]))
            case Index():
                return self._product(
                    [self._positions(Affine.of(node.name, self._space.ranges[node.name].start))], kept
                )
            case Tensor():
                return self._product([self._read(node)], kept)
            case Terms():
                total, *others = (self._item(x, kept) for x in node.terms)
                for term, subtracted in zip(others, node.subtracted[1:]):
                    total = self._applied("subtract" if subtracted else "add", total, term)
                return total
            case Factors():
                return self._factors(node, kept_in_factors(node, kept), kept)
            case FunctionCall():
                return self._applied(node.function, *(self._item(x, x.free) for x in node.arguments))
            case Along():
                slot, labels = self._item(node.inner, node.free)
                along = partial(getattr(torch, node.function), dim=labels.index(node.index))
                return _Traced(self._call(along, slot), labels)
            case Reduction():
                return self._reduced(node)
        assert isinstance(node, Exchange)
        first = self._item(node.inner, kept)
        is_same = set(node.exchanged(tuple(kept))) == set(kept)
        slot, labels = first if is_same else self._item(node.inner, node.exchanged(tuple(kept)))
        return self._applied(
            "subtract" if node.subtracted else "add", first, _Traced(slot, node.exchanged(labels))
        )

    def _factors(self, node: Factors, outside: Any, kept: Collection[str]) -> _Traced:
        factors = list(zip(map(self._item, node.factors, outside), node.divides))
        summed = {label for x, _ in factors for label in x.labels}.difference(kept)
        inside = [
            x for x in factors if summed and x[0].labels and not (x[1] and summed.isdisjoint(x[0].labels))
        ]
        one = self._constant(1)
        operands = [self._applied("divide", one, x) if divides else x for x, divides in inside]
        total = self._product(operands, kept) if operands else None
        for x, divides in (x for x in factors if x not in inside):
            total = (
                self._applied("divide" if divides else "multiply", total or one, x) if total or divides else x
            )
        assert total
        return total

    def _product(self, factors: Sequence[_Traced], kept: Collection[str]) -> _Traced:
        labels = list(dict.fromkeys(label for x in factors for label in x.labels))
        if len(factors) == 1 and set(labels) <= set(kept):
            return factors[0]
        dtype = reduce(torch.promote_types, [self._values[x.slot].dtype for x in factors])
        terms = [list(map(labels.index, x.labels)) for x in factors]
        output = tuple(x for x in kept if x in labels)
        numbers = list(map(labels.index, output))

        def einsum(*arrays: torch.Tensor) -> torch.Tensor:
            return torch.einsum(*[y for x, term in zip(arrays, terms) for y in (x.to(dtype), term)], numbers)

        return _Traced(self._call(einsum, *(x.slot for x in factors)), output)

    def _reduced(self, node: Reduction) -> _Traced:
        if node.function == "sum" and isinstance(node.inner, Factors):
            return self._factors(node.inner, [x.free for x in node.inner.factors], node.free)
        terms = self._item(node.inner, node.inner.free)
        dtype = self._dtype_of(terms)
        if node.function == "mean" and dtype and not (dtype.is_floating_point or dtype.is_complex):
            terms = self._applied("float64", terms)
        elif node.function in ("argmax", "argmin") and dtype == torch.bool:
            terms = self._applied("int8", terms)
        slot, labels = terms
        function = getattr(torch, _REDUCTIONS.get(node.function, node.function))
        axes = [axis for axis, label in enumerate(labels) if label in node.indices]
        for dim in (
            reversed(axes) if node.function in ("prod", "argmax", "argmin") else [axes] if axes else ()
        ):
            slot = self._call(partial(function, dim=dim), slot)
        return _Traced(slot, tuple(x for x in labels if x not in node.indices))

    def _subscript(self, tensor: Tensor, axis: int, size: int) -> Affine[str] | None:
        """Return a subscript's affine form, where an axis of size 1 keeps an index of size 1."""
        form, lengths = (
            self._space.subscript(tensor, axis, size),
            self._space.lengths(tensor.subscripts[axis].free),
        )
        return Affine.of(next(iter(lengths))) if form == Affine() and list(lengths.values()) == [1] else form

    def _positions(self, form: Affine[str]) -> _Traced:
        """Return a subscript's values. A script would make them once, so they are no part of a run."""
        lengths = self._space.lengths(form.variables)
        grids = torch.meshgrid(*(torch.arange(n) for n in lengths.values()), indexing="ij") if lengths else ()
        values = sum((n * grid for (_, n), grid in zip(form.steps, grids)), torch.tensor(form.offset))
        return self._constant(values.to(self._device), form.variables)

    def _view(self, slot: int, tensor: Tensor) -> tuple[_Traced, list[_Traced]]:
        """Return a strided view of the axes with shifted subscripts, after the axes that must be indexed.

        The positions along those come second. Torch has no negative strides, so they include reversed axes.
        """
        array = self._values[slot]
        steps: dict[str, int] = {}
        indexed, offset = {}, 0
        for axis, (size, stride) in enumerate(zip(array.shape, array.stride())):
            form, node = self._subscript(tensor, axis, size), tensor.subscripts[axis]
            if form is None or any(multiple < 0 for _, multiple in form.steps):
                indexed[axis] = self._item(node, node.free) if form is None else self._positions(form)
                continue
            offset += form.offset * stride
            for label, multiple in form.steps:
                steps[label] = steps.get(label, 0) + multiple * stride
        shape = [*(array.shape[x] for x in indexed), *self._space.lengths(list(steps)).values()]
        strides = [*(array.stride(x) for x in indexed), *steps.values()]
        view = self._call(lambda x: x.as_strided(shape, strides, x.storage_offset() + offset), slot)
        return _Traced(view, tuple(steps)), list(indexed.values())

    def _indexed(
        self, view: _Traced, positions: Sequence[_Traced]
    ) -> tuple[Callable[..., Any], list[int], tuple[str, ...]]:
        """Return a permutation of a view, the index of its first axes, and the labels that it selects."""
        picked = tuple(dict.fromkeys(label for x in positions for label in x.labels))
        shared, others = ([x for x in view.labels if (x in picked) == flag] for flag in (True, False))
        order = [*range(len(positions)), *(len(positions) + view.labels.index(x) for x in (*shared, *others))]
        index = [*positions, *(self._positions(Affine.of(x)) for x in shared)]
        slots = [self._call(lambda x: torch.as_tensor(x).long(), self._aligned(x, picked)) for x in index]
        return partial(torch.permute, dims=order), slots, (*picked, *others)

    def _read(self, tensor: Tensor) -> _Traced:
        slot = self._variables[tensor.name]
        if not tensor.subscripts:
            return _Traced(slot)
        view, positions = self._view(slot, tensor)
        if not positions:
            return view
        permuted, index, labels = self._indexed(view, positions)
        return _Traced(self._call(lambda x, *at: permuted(x)[at], view.slot, *index), labels)

    def _assigned(self, statement: Statement) -> int:
        target, function, expression = statement
        value, lengths = self._item(expression, target.free), self._space.lengths(target.free)
        if not target.subscripts:
            return (self._applied(function, self._read(target), value) if function else value).slot
        shape = [prod(lengths[index] for index in x.free) for x in target.subscripts]
        is_whole = sum(len(x.free) for x in target.subscripts) == len(lengths)
        if statement.updates:
            old = self._variables[target.name]
            is_whole &= target.is_plain and all(n == self._space.sizes.get(x) for x, n in lengths.items())
        if is_whole:
            value = self._applied(function, self._read(target), value) if function else value
            full, device = list(lengths.values()), self._device
            return self._call(
                lambda x: torch.as_tensor(x, device=device).expand(full).reshape(shape),
                self._aligned(value, target.free),
            )
        old = (
            old
            if statement.updates
            else self._constant(torch.zeros(shape, dtype=torch.bool, device=self._device)).slot
        )
        dtype = torch.result_type(self._values[old], self._values[value.slot])
        result = self._call(lambda x: x.to(dtype, copy=True), old)
        if function == "subtract":
            value = self._applied("multiply", value, self._constant(-1))
        return self._written(result, target, value, adds=function is not None)

    def _written(self, result: int, target: Tensor, value: _Traced, adds: bool) -> int:
        """Record the write of a value into a fresh copy of the target, and return that copy."""
        array = self._values[result]
        forms = [self._subscript(target, axis, size) for axis, size in enumerate(array.shape)]
        if any(x and len(x.steps) > 1 for x in forms):  # a view's elements might overlap
            view = _Traced(result)
            positions = [
                self._positions(x) if x else self._item(node, node.free)
                for x, node in zip(forms, target.subscripts)
            ]
        else:
            view, positions = self._view(result, target)
        permuted, index, labels = self._indexed(view, positions)

        def write(whole: torch.Tensor, part: torch.Tensor, given: Any, *at: torch.Tensor) -> torch.Tensor:
            given = torch.as_tensor(given, dtype=whole.dtype, device=whole.device)
            if at:
                permuted(part).index_put_(at, given, accumulate=adds)
            else:
                (part.add_ if adds else part.copy_)(given)
            return whole

        return self._call(write, result, view.slot, self._aligned(value, labels), *index)
