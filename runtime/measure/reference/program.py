"""Evaluates a program with NumPy in double precision, expression by expression, on whole arrays.

It shares the parser with the planner, and nothing after that.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from math import erf, prod
from operator import add, floordiv, mod, mul, neg, sub
from typing import Any, NamedTuple

import numpy as np

from ....planner.dtypes import DTYPES
from ....planner.program.syntax import (
    Along,
    Exchange,
    Expression,
    Factors,
    FunctionCall,
    Group,
    Huge,
    Index,
    Literal,
    Reduction,
    Size,
    Statement,
    Tensor,
    Terms,
)
from ...arrays.dtypes import numpy_dtype
from .noise import Noise
from .subscripts import degree, is_lone, sizes_and_ranges, value_at
from .tiling import order_calls

# The most elements of a reduction's operand held at once, if one index can be sliced.
_MOST_ELEMENTS = 1 << 22
_REDUCTIONS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum, "logsumexp": np.logaddexp}
_REDUCTIONS |= {"mean": np.add, "prod": np.multiply, "any": np.logical_or, "all": np.logical_and}

_OF_FLOATS = (
    "exp",
    "log",
    "sqrt",
    "tanh",
    "sin",
    "cos",
    "log1p",
    "expm1",
    "erf",
    "sigmoid",
    "logsumexp",
    "mean",
)
# The results of these are exact.
_UNROUNDED = (
    "negative",
    "conj",
    "real",
    "imag",
    "maximum",
    "minimum",
    "where",
    "floor",
    "ceil",
    "round",
    "sign",
    "floor_divide",
)
# A device has rounded the arguments of these, a number too, and the least change of one may tip the result.
_STEPS = ("less", "less_equal", "equal_to", "not_equal")
_OF_PYTHON: dict[str, Any] = {"add": add, "subtract": sub, "multiply": mul, "power": pow}
_OF_PYTHON |= {"floor_divide": floordiv, "remainder": mod, "negative": neg}
_NOT_IN_NUMPY: dict[str, Any] = {
    "erf": np.vectorize(erf, [float]),
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "equal_to": np.equal,
}

_IndexSlices = Mapping[str, slice]  # the range of each sliced index; the others are whole


class _IndexedArray(NamedTuple):
    """A value with the index of each of its axes."""

    array: Any  # or a Python scalar
    labels: tuple[str, ...]  # distinct; an axis of size 1 has been dropped

    def along(self, labels: Sequence[str]) -> Any:
        """Return the array with an axis for each of these labels, of size 1 where it lacks one."""
        if not self.labels:
            return self.array
        ordered = self.array.transpose([self.labels.index(x) for x in labels if x in self.labels])
        return np.expand_dims(ordered, [axis for axis, x in enumerate(labels) if x not in self.labels])


def evaluate(
    statements: Sequence[Statement],
    inputs: Mapping[str, Any],
    iterations: int,
    noise: Noise,
    sizes: Mapping[str, int] | None = None,
    dtypes: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """Return every variable after the last iteration. Floats are widened, and integers keep their dtypes.

    `sizes` has the indices that the user has sized. `dtypes` has those of any inputs that are given in a
    wider one. A position that is out of range is clipped: the job itself has checked that none is.

    >>> from triton_einsum.planner.program.parsing import parse
    >>> evaluate(parse("s += x[i] * x[i] + 1"), {"s": 0, "x": np.arange(3)}, 2, Noise())["s"].item()
    12
    """
    dtypes = {name: x.dtype.name for name, x in inputs.items() if isinstance(x, np.ndarray)} | dict(
        dtypes or {}
    )
    evaluator = _ProgramEvaluator(
        {name: _widened(x) for name, x in inputs.items()}, noise, sizes or {}, dtypes
    )
    with np.errstate(all="ignore"):
        for _ in range(iterations):
            for statement in statements:
                evaluator.assign(statement)
                evaluator.note_dtype(statement)
    return evaluator.variables


def _widened(array: Any) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype.kind in "biu":
        return array
    return array.astype(complex if array.dtype.kind == "c" else float, copy=False)


def _whole_power(base: Any, exponent: Any) -> Any:
    """Return an integer power, allowing the negative exponents that NumPy rejects.

    As in torch, a negative exponent gives 0 unless the base is 1 or -1.
    """
    power = np.power(base, np.abs(exponent), dtype=np.result_type(base, exponent))
    return power * ((exponent >= 0) | (np.abs(base) == 1))


def _is_number(value: Any) -> bool:
    return not isinstance(value, np.ndarray | np.generic)


def _promoted(factors: Sequence[_IndexedArray]) -> list[_IndexedArray]:
    """Cast a product's integer factors to the dtype that all of its factors promote to."""
    arrays = [x.array for x in factors]
    if all(map(_is_number, arrays)):
        return list(factors)
    dtype = np.result_type(*arrays)
    is_integral = [not _is_number(x) and x.dtype.kind in "biu" for x in arrays]
    return [x._replace(array=x.array.astype(dtype)) if exact else x for x, exact in zip(factors, is_integral)]


class _ProgramEvaluator:
    """A tree-walking interpreter of statements, which adds noise wherever a device would round."""

    def __init__(
        self, variables: dict[str, Any], noise: Noise, sizes: Mapping[str, int], dtypes: Mapping[str, str]
    ) -> None:
        self.variables, self._noisy, self._given_sizes = variables, noise.applied, sizes
        self._unsigned = {name: x for name, x in dtypes.items() if x.startswith("uint")}  # as `~` must know
        # The dtype of each variable that holds an input's floats unchanged.
        self._stored = {name: x for name, x in dtypes.items() if x in DTYPES and DTYPES[x].kind == "f"}
        self._whole_sizes: dict[str, int] = {}  # the statement's, before its ranges are narrowed
        self._ranges: dict[str, range] = {}

    def note_dtype(self, statement: Statement) -> None:
        """Record whether a statement has left its target with an input's floats."""
        dtype = None if statement.updates else self._stored_dtype(statement.value)
        self._stored.pop(statement.target.name, None)
        self._stored.update({statement.target.name: dtype} if dtype else {})

    def assign(self, statement: Statement) -> None:
        target, function, expression = statement
        shapes = {x.name: np.shape(self.variables[x.name]) for x in statement.tensors}
        self._whole_sizes, self._ranges = sizes_and_ranges(statement, shapes, self._given_sizes)
        value = self._summed(expression, target.free, {})
        self._unsigned[target.name] = self._unsigned_dtype(
            [expression, *([target] if statement.updates else [])]
        )
        if not (
            target.is_plain and all(len(self._ranges[x]) == self._whole_sizes.get(x) for x in target.free)
        ):
            self.variables[target.name] = self._placed(statement, value)
            return
        indices = {
            x.name for side in (target, expression) for x in side.walk() if isinstance(x, Index | Size)
        }
        if not function and not (
            all(x.is_plain for x in statement.tensors) and indices.isdisjoint(self._given_sizes)
        ):
            shape = [len(self._ranges[x]) for x in target.free]
            labels = tuple(x for x, size in zip(target.free, shape) if size != 1)
            value = (
                _IndexedArray(np.broadcast_to(value.along(labels), [x for x in shape if x != 1]), labels)
                if shape
                else value
            )
        if function:
            value = self._apply(function, self._read(target, {}), value)
        if len(target.free) == len(target.indices):
            array = value.along(target.indices)
            is_spread = np.ndim(array) < len(target.indices)  # all its axes have size 1
            self.variables[target.name] = np.reshape(array, [1] * len(target.indices)) if is_spread else array
            return
        diagonal = np.array(value.along(target.free), ndmin=len(target.free))
        shape = [diagonal.shape[target.free.index(x)] for x in target.indices]
        whole = np.array(
            np.broadcast_to(self.variables[target.name] if function else 0, shape), diagonal.dtype
        )
        np.einsum(whole, [target.free.index(x) for x in target.indices], range(diagonal.ndim))[...] = diagonal
        self.variables[target.name] = whole

    def _read(self, tensor: Tensor, cuts: _IndexSlices) -> _IndexedArray:
        array = self.variables[tensor.name]
        if not tensor.indices:
            return _IndexedArray(array, ())
        if not (
            tensor.is_plain and all(len(self._ranges[x]) == self._whole_sizes.get(x) for x in tensor.free)
        ):
            positions = self._positions(tensor, array.shape, cuts)
            labels = tuple(dict.fromkeys(x for each in positions for x in each.labels))
            return _IndexedArray(array[tuple(x.along(labels) for x in positions)], labels)
        indices = [x for x, size in zip(tensor.indices, array.shape) if size != 1]
        labels = tuple(dict.fromkeys(indices))
        array = np.einsum(array.squeeze(), [labels.index(x) for x in indices], range(len(labels)))
        return _IndexedArray(array[tuple(cuts.get(x, slice(None)) for x in labels)], labels)

    def _values(self, index: str, cuts: _IndexSlices) -> _IndexedArray:
        values = np.arange(self._ranges[index].start, self._ranges[index].stop)
        if len(values) == 1:
            return _IndexedArray(values[0], ())
        return _IndexedArray(values[cuts.get(index, slice(None))], (index,))

    def _positions(self, tensor: Tensor, shape: Sequence[int], cuts: _IndexSlices) -> list[_IndexedArray]:
        """Return the value of each of a tensor's subscripts."""
        found = []
        for subscript, size in zip(tensor.subscripts, shape):
            if is_lone(subscript) and size == 1:
                own = _IndexedArray(0, ())
            elif degree(subscript) == 0:
                own = _IndexedArray(value_at(subscript, {}) % size, ())
            elif isinstance(subscript, Group):
                own = self._flat(
                    [self._values(x, cuts) for x in subscript.free],
                    [self._whole_sizes[x] for x in subscript.free],
                )
            else:
                own = self._summed(subscript, subscript.free, cuts)
            found.append(own._replace(array=np.clip(np.asarray(own.array).astype(np.intp), 0, size - 1)))
        return found

    def _flat(self, digits: Sequence[_IndexedArray], sizes: Sequence[int]) -> _IndexedArray:
        flat = _IndexedArray(0, ())
        for digit, size in zip(digits, sizes):
            flat = self._apply("add", self._apply("multiply", flat, _IndexedArray(size, ())), digit)
        return flat

    def _placed(self, statement: Statement, value: _IndexedArray) -> Any:
        """Return the target of a statement whose left side has groups, or reaches only some elements."""
        target, function, _ = statement
        if statement.updates:
            old = self.variables[target.name]
            positions = self._positions(target, old.shape, {})
        else:
            lengths = [[len(self._ranges[index]) for index in x.free] for x in target.subscripts]
            old = np.zeros(list(map(prod, lengths)), bool)
            positions = [
                self._flat([self._values(i, {}) for i in x.free], own)
                for x, own in zip(target.subscripts, lengths)
            ]
        labels = tuple(dict.fromkeys(x for each in (*positions, value) for x in each.labels))
        *index, terms = np.broadcast_arrays(*(x.along(labels) for x in (*positions, value)))
        dtype = np.result_type(old, value.array)
        result = old.astype(np.int8 if function == "subtract" and dtype.kind == "b" else dtype)
        if not function:
            result[tuple(index)] = terms
            return result
        counts = np.bincount(np.ravel_multi_index(index, old.shape).ravel()) if old.size else np.zeros(1, int)
        most = int(counts.max(initial=0))  # of the terms that land on one element
        getattr(np, function).at(
            result, tuple(index), self._noisy(terms.astype(result.dtype), most, is_term=True)
        )
        return self._noisy(result, most)

    def _unsigned_dtype(self, expressions: Sequence[Expression]) -> str:
        """Return the widest unsigned dtype that some integers are made of, or nothing if one is signed."""
        found = []
        for x in expressions:
            if isinstance(x, Tensor):
                is_weak = _is_number(self.variables[x.name]) or self.variables[x.name].dtype.kind == "b"
                found += [] if is_weak else [self._unsigned.get(x.name, "")]
            elif isinstance(x, FunctionCall) and x.function in DTYPES:
                found.append(x.function if x.function.startswith("uint") else "")
            elif x.free or not isinstance(x, Literal | Size):
                found.append(self._unsigned_dtype(x.parts))
        return max(found, key=lambda x: DTYPES[x].itemsize) if found and all(found) else ""

    def _stored_dtype(self, expression: Expression) -> str | None:
        """Return the dtype of the floats that an expression takes unrounded from an input or a cast."""
        if isinstance(expression, Tensor):
            return self._stored.get(expression.name)
        function = getattr(expression, "function", "")
        if function in DTYPES:
            return function if DTYPES[function].kind == "f" else None
        return self._stored_dtype(expression.parts[0]) if function in ("abs", "max", "min") else None

    def _called(self, call: FunctionCall, cuts: _IndexSlices) -> _IndexedArray:
        arguments = [self._summed(x, x.free, cuts) for x in call.arguments]
        (array, labels), function = arguments[0], call.function
        if function in DTYPES:
            kind = DTYPES[function].kind
            # So that nothing wraps later.
            dtype = "int64" if kind in "iu" and function != "uint64" else function
            return _IndexedArray(_widened(np.asarray(array).astype(numpy_dtype(dtype))), labels)
        if function in _STEPS:  # as in NumPy, a float32 equals the number that it was made from
            for i, own in enumerate(map(self._stored_dtype, reversed(call.arguments))):
                if own and isinstance(arguments[i].array, float | int):
                    arguments[i] = _IndexedArray(float(numpy_dtype(own).type(arguments[i].array)), ())
        if function == "invert" and np.result_type(array).kind != "b":
            highest = np.iinfo(dtype).max if (dtype := self._unsigned_dtype(call.arguments)) else -1
            return _IndexedArray(highest - array, labels)
        if function in ("bitwise_and", "bitwise_or"):  # an estimate of a program's integers is in floats
            is_float = [np.result_type(x.array).kind == "f" for x in arguments]
            arguments = [
                x._replace(array=x.array.astype(np.int64)) if flag else x
                for x, flag in zip(arguments, is_float)
            ]
        return self._apply(function, *arguments)

    def _along(self, along: Along, cuts: _IndexSlices) -> _IndexedArray:
        whole = {index: cut for index, cut in cuts.items() if index != along.index}
        array, labels = self._summed(along.inner, along.free, whole)
        is_broadcast = along.index not in labels
        array = (
            np.asarray(array)[..., None]
            if is_broadcast
            else np.moveaxis(array, labels.index(along.index), -1)
        )
        terms, others = array.shape[-1], tuple(x for x in labels if x != along.index)
        if along.function == "cumsum":
            result = np.cumsum(self._noisy(array, terms, is_term=True), -1)
        else:
            weights = np.exp(
                self._noisy(array * 1.0 - array.max(-1, keepdims=True) if terms else array * 1.0)
            )
            result = weights / weights.sum(-1, keepdims=True)
        result = self._noisy(result, terms)
        if is_broadcast:
            return _IndexedArray(result[..., 0], others)
        return _IndexedArray(result[..., cuts.get(along.index, slice(None))], (*others, along.index))

    def _apply(self, function: str, *arguments: _IndexedArray) -> _IndexedArray:
        labels = tuple(dict.fromkeys(x for argument in arguments for x in argument.labels))
        arrays = [x.along(labels) for x in arguments]
        is_number = all(map(_is_number, arrays))
        if function in _STEPS or (is_number and function in ("add", "subtract", "multiply", "negative")):
            arrays = [x.whole if isinstance(x, Huge) else x for x in arrays]
        if is_number and function in _OF_PYTHON:  # whose integers do not wrap
            return _IndexedArray(_OF_PYTHON[function](*arrays), labels)
        is_reciprocal = function == "power" and isinstance(arrays[1], int) and arrays[1] < 0
        if function in _OF_FLOATS or is_reciprocal:
            arrays[0] = arrays[0] * 1.0
        elif function in ("subtract", "negative") and np.result_type(*arrays).kind == "b":
            arrays[0] = arrays[0].astype(np.int8)
        elif function == "sign" and np.result_type(*arrays).kind == "b":
            return _IndexedArray(arrays[0] * 1, labels)
        if function in ("floor", "ceil", "round") and np.result_type(*arrays).kind in "biu":
            return arguments[0]
        is_exact = function in _STEPS and all(np.asarray(x).dtype.kind not in "fc" for x in arrays)
        is_rounded = function in ("add", "subtract", *_STEPS) and not is_exact
        if is_rounded and (dtype := np.result_type(*arrays)).kind in "fc":
            arrays = [self._noisy(np.asarray(x, dtype)) for x in arrays]  # a sum's terms may be regrouped
        is_whole_power = function == "power" and np.result_type(*arrays).kind == "i"
        result = (
            _whole_power(*arrays)
            if is_whole_power
            else (_NOT_IN_NUMPY.get(function) or getattr(np, function))(*arrays)
        )
        if is_number and function != "zeros_like":
            return _IndexedArray(result.item(), labels)
        return _IndexedArray(result if function in _UNROUNDED else self._noisy(result), labels)

    def _summed(
        self, expression: Expression, kept: Collection[str], cuts: _IndexSlices, at_least: Any = bool
    ) -> _IndexedArray:
        """Evaluate an expression, and sum the indices outside `kept`.

        Each index is summed within its own term, in the dtype `at_least` or a wider one.
        """
        match expression:
            case Literal():
                return _IndexedArray(expression.value, ())
            case Tensor():
                return self._product([self._read(expression, cuts)], kept, at_least)
            case Terms():
                total, *others = (self._summed(term, kept, cuts, at_least) for term in expression.terms)
                for term, subtracted in zip(others, expression.subtracted[1:]):
                    total = self._apply("subtract" if subtracted else "add", total, term)
                return total
            case Factors():
                return self._product(self._factors(expression, kept, cuts, at_least), kept, at_least)
            case FunctionCall():
                return self._called(expression, cuts)
            case Index():
                return self._product([self._values(expression.name, cuts)], kept, at_least)
            case Size():
                return _IndexedArray(len(self._ranges[expression.name]), ())
            case Along():
                return self._along(expression, cuts)
            case Reduction(function="argmax" | "argmin", indices=(index,)):
                array, labels = self._summed(
                    expression.inner, expression.inner.free, {x: cuts[x] for x in cuts if x != index}
                )
                found = (
                    getattr(np, expression.function)(array, labels.index(index))
                    if index in labels
                    else np.zeros(np.shape(array), int)
                )
                return _IndexedArray(found, tuple(x for x in labels if x != index))
            case Reduction():
                return self._reduced(expression, cuts)
        assert isinstance(expression, Exchange)
        swapped = dict(zip(expression.exchanged(tuple(cuts)), cuts.values()))
        array, labels = self._summed(expression.inner, expression.exchanged(tuple(kept)), swapped, at_least)
        both = (
            self._summed(expression.inner, kept, cuts, at_least),
            _IndexedArray(array, expression.exchanged(labels)),
        )
        return self._apply("subtract" if expression.subtracted else "add", *both)

    def _factors(
        self, product: Factors, kept: Collection[str], cuts: _IndexSlices, at_least: Any = bool
    ) -> list[_IndexedArray]:
        """Evaluate a product's factors.

        A factor that sums an index by itself must do so in the product's dtype, which a first evaluation
        finds.
        """

        def factors_in(dtype: Any) -> Iterator[_IndexedArray]:
            for factor, divides in zip(product.factors, product.divides):
                outside = {
                    *kept,
                    *(x for other in product.factors if other is not factor for x in other.free),
                }
                value = self._summed(factor, outside, cuts, dtype)
                yield self._apply("divide", _IndexedArray(1, ()), value) if divides else value

        found = list(factors_in(at_least))
        dtype = np.result_type(at_least, *(x.array for x in found))
        narrower = [x for x in found if not _is_number(x.array) and x.array.dtype.kind in "biu"]
        may_have_wrapped = not set(product.free) <= set(kept) and any(
            x.array.dtype != dtype for x in narrower
        )
        return list(factors_in(np.empty(0, dtype).real.dtype)) if may_have_wrapped else found

    def _product(
        self, factors: Sequence[_IndexedArray], kept: Collection[str], at_least: Any = bool
    ) -> _IndexedArray:
        if all(label in kept for factor in factors for label in factor.labels):
            return reduce(self._multiplied, _promoted(factors))
        dtype = np.result_type(at_least, *(x.array for x in factors))
        sizes: dict[Any, int] = {
            label: size for x in factors for label, size in zip(x.labels, np.shape(x.array))
        }
        made = [_IndexedArray(np.asarray(x.array).astype(dtype, copy=False), x.labels) for x in factors]
        for call in order_calls([x.labels for x in made], tuple(x for x in sizes if x in kept), sizes):
            pair, labels = [made[i] for i in call.tensors], tuple(map(str, call.result))
            number = {x: i for i, x in enumerate(dict.fromkeys(x for each in pair for x in each.labels))}
            terms = prod(sizes[x] for x in number if x not in labels)
            arguments: list[Any] = []
            for each in pair:
                arguments += self._noisy(each.array, terms, is_term=True), [number[x] for x in each.labels]
            result = np.einsum(*arguments, [number[x] for x in labels], optimize=dtype.kind in "fc")
            made.append(_IndexedArray(self._noisy(result, terms), labels))
        return made[-1]

    def _multiplied(self, first: _IndexedArray, second: _IndexedArray) -> _IndexedArray:
        for sign, other in ((first, second), (second, first)):
            if isinstance(sign.array, int) and sign.array == -1:  # which an unsigned dtype cannot hold
                return self._apply("negative", other)
        return self._apply("multiply", first, second)

    def _reduced(self, reduction: Reduction, cuts: _IndexSlices) -> _IndexedArray:
        inner, combine = reduction.inner, _REDUCTIONS[reduction.function]
        cuts = {index: cut for index, cut in cuts.items() if index not in reduction.indices}
        if reduction.function == "sum" and isinstance(inner, Factors):
            factors = self._factors(inner, inner.free, cuts)
            if np.result_type(*(x.array for x in factors)).kind in "fc":  # `numpy.sum` widens the others
                return self._product(factors, reduction.free)
        sizes = self._sizes(inner)
        longest = max(reduction.indices, key=lambda x: sizes.get(x, 1))
        extent = sizes.get(longest, 1)
        step = max(1, extent * _MOST_ELEMENTS // (prod(sizes.get(x, 1) for x in inner.free) or 1))
        terms = prod(sizes.get(x, 1) for x in reduction.indices)
        rounds = reduction.function not in ("max", "min", "any", "all")
        total = None
        for start in range(0, extent or 1, step):
            array, labels = self._summed(inner, inner.free, {**cuts, longest: slice(start, start + step)})
            array = array * 1.0 if reduction.function in _OF_FLOATS else array
            axes = tuple(axis for axis, label in enumerate(labels) if label in reduction.indices)
            part = combine.reduce(self._noisy(array, terms, is_term=True) if rounds else array, axes)
            total = part if total is None else combine(total, part)
        total = np.divide(total, terms) if reduction.function == "mean" else total  # type: ignore[arg-type]
        total = self._noisy(total, terms) if rounds else total
        return _IndexedArray(total, tuple(x for x in labels if x not in reduction.indices))

    def _sizes(self, expression: Expression) -> dict[str, int]:
        """Return the sizes of an expression's free indices, except those that are only broadcast."""
        parts = expression.parts
        if isinstance(expression, Index):
            return {expression.name: len(self._ranges[expression.name])}
        if isinstance(expression, Tensor):
            shape = np.shape(self.variables[expression.name])
            parts = tuple(x for x, size in zip(parts, shape) if size != 1 or not is_lone(x))
        sizes = {index: size for part in parts for index, size in self._sizes(part).items()}
        if isinstance(expression, Exchange):
            sizes |= dict(zip(expression.exchanged(tuple(sizes)), sizes.values()))
        return {index: size for index, size in sizes.items() if index in expression.free}
