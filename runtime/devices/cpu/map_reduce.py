"""Run a map-reduce step on the CPU, as NumPy calls on blocks that stay in the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ....planner.dtypes import COUNTER, double, is_complex, is_integral
from ....planner.ir.expr import COMBINERS, ScalarExpr, ScalarOp
from ....planner.ir.functions import function_named
from ....planner.rounding import ceil_div
from ....planner.steps.contraction import Contraction, Strided
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype
from ..sequence import KernelCallable
from . import special
from .lookups import gather
from .views import viewer

BLOCK_ELEMENTS = 1 << 15  # a few temporaries of 256 KiB fit a core's own cache
_INNER_LOOP = 16  # the fastest mode stays this many times longer, since NumPy pays for each run along it

# The ufunc that combines two partial results of each reduction.
COMBINE: dict[str, Any] = {name: getattr(np, function_named(x).numpy) for name, x in COMBINERS.items()}


_WHOLE = slice(None)


class _Counter(NamedTuple):
    """A counter's view. Its elements are made a block at a time."""

    tensor: Strided
    start: int

    def block(self, block: Sequence[slice]) -> Array:
        for mode, stride in enumerate(self.tensor.strides):  # it has one label, and so one mode at most
            if stride:
                shape = [-1 if x == mode else 1 for x in range(len(block))]
                return np.arange(self.start + block[mode].start, self.start + block[mode].stop).reshape(shape)
        return np.array(self.start)


def block_of(array: Any, block: Sequence[slice]) -> Array:
    """Return a block of a tensor's view, whose axes of size 1 broadcast."""
    if type(array) is _Counter:
        return array.block(block)
    index: list[Any] = [cut if size > 1 else _WHOLE for cut, size in zip(block, array.shape)]
    found: Array = array[(*index, ...)]
    return found


def expr_callable(contraction: Contraction) -> KernelCallable:
    expr = contraction.expr
    assert expr
    contraction = slowest_first(contraction)
    extents, count = contraction.extents, len(contraction.operands)
    summed = tuple(mode for mode in contraction.summed if extents[mode] > 1)
    viewers = [
        partial(_Counter, x) if x.dtype == COUNTER else viewer(extents, x) for x in contraction.tensors
    ]
    evaluate = evaluator(expr, [x.conjugate for x in contraction.operands], contraction.counters)
    combine = COMBINE[expr.reduction]
    cuts = blocks_along(contraction)
    kept_cuts = [[_WHOLE] if mode in summed else x for mode, x in enumerate(cuts)]
    is_last_step = not summed and not contraction.addend  # whether the ops' value is the output's

    def total_of(operands: Sequence[Any], kept: Sequence[slice]) -> Array:
        total = None
        for block in product(*[cuts[mode] if mode in summed else [x] for mode, x in enumerate(kept)]):
            value = evaluate([block_of(x, block) for x in operands], None)
            if summed:
                broadcast = np.broadcast_to(value, [cut.stop - cut.start for cut in block])
                value = _reduce(expr, broadcast, summed)
            total = value if total is None else combine(total, value)
        assert total is not None
        return total

    def run(addresses: Sequence[int]) -> None:
        arrays = [view(address) for view, address in zip(viewers, addresses)]
        operands = arrays[:count]
        for kept in product(*kept_cuts):
            output = block_of(arrays[-1], kept)
            if is_last_step:
                value = evaluate([block_of(x, kept) for x in operands], output)
            else:
                value = total_of(operands, kept)
            if contraction.addend:
                value = combine(value, block_of(arrays[-2], kept))
            if value is not output:
                np.copyto(output, value, casting="unsafe")

    return run


def slowest_first(contraction: Contraction) -> Contraction:
    """Order a step's modes as they lie in its largest tensor. NumPy's temporaries follow that order."""
    by_size = sorted(contraction.tensors, key=contraction.bytes_of)[::-1]  # the output wins a tie

    def slowness(mode: int) -> list[float]:
        return [abs(x.strides[mode]) or np.inf for x in by_size]

    order = sorted(range(len(contraction.extents)), key=slowness, reverse=True)

    def reordered(tensor: Strided) -> Strided:
        return tensor._replace(strides=tuple(tensor.strides[mode] for mode in order))

    return contraction._replace(
        extents=tuple(contraction.extents[mode] for mode in order),
        operands=tuple(map(reordered, contraction.operands)),
        output=reordered(contraction.output),
        addend=contraction.addend and reordered(contraction.addend),
    )


def blocks_along(contraction: Contraction, most: int | None = None) -> list[list[slice]]:
    """Return the slices of each mode that make blocks of up to `most` elements, which fit the cache.

    The mode that spans the most memory in the large tensors is halved first, which breaks the fewest runs.
    """
    chunks, most = list(contraction.extents), most or BLOCK_ELEMENTS
    tensors = contraction.tensors
    large = [x for x in tensors if contraction.bytes_of(x) > BLOCK_ELEMENTS] or tensors

    def reach(mode: int) -> float:
        stride = min((abs(x.strides[mode]) for x in large if x.strides[mode]), default=BLOCK_ELEMENTS)
        return stride * chunks[mode] / (_INNER_LOOP if mode == len(chunks) - 1 else 1)

    while prod(chunks) > most:
        mode = max((mode for mode, chunk in enumerate(chunks) if chunk > 1), key=reach)
        chunks[mode] = ceil_div(chunks[mode], 2)
    return [
        [slice(i, min(i + chunk, n)) for i in range(0, n, chunk)]
        for n, chunk in zip(contraction.extents, chunks)
    ]


def _reduce(expr: ScalarExpr, terms: Array, axes: tuple[int, ...]) -> Array:
    """Reduce a block along `axes`. Sums are accumulated in double precision."""
    wide = numpy_dtype(double(expr.dtype))
    if expr.reduction != "logsumexp":
        dtype = wide if expr.reduction == "sum" else None
        return np.asarray(COMBINE[expr.reduction].reduce(terms, axes, dtype, keepdims=True))
    largest = terms.max(axes, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0)  # inf - inf would be NaN
    return np.asarray(np.log(np.exp(terms - shift).sum(axes, wide, keepdims=True)) + shift)


def evaluator(
    expr: ScalarExpr, conjugated: Sequence[bool], counters: int = 0
) -> Callable[[list[Array], Array | None], Array]:
    """Return a function that evaluates `expr` on the operands' blocks, into a given output if it can."""
    functions = [_function(op, expr, conjugated) for op in expr.ops]
    first = {"read": 0, "gather": 0, "index": len(conjugated) - counters}  # the operand that each counts from
    reads = [first[op.function] + op.operand if op.function in first else None for op in expr.ops]
    last_reader = {argument: position for position, op in enumerate(expr.ops) for argument in op.arguments}
    frees = [{x for x in op.arguments if last_reader[x] == position} for position, op in enumerate(expr.ops)]
    last = functions[-1]
    takes_output = isinstance(last, np.ufunc)
    dtype = numpy_dtype(expr.dtype)

    def evaluate(operands: list[Array], output: Array | None) -> Array:
        values: list[Any] = []
        for op, function, read, freed in zip(expr.ops, functions, reads, frees):
            arguments = [values[x] for x in op.arguments]
            if read is not None:
                arguments.insert(0, operands[read])
            if op is expr.ops[-1] and takes_output and output is not None and output.dtype == dtype:
                last(*arguments, out=output)
                return output
            values.append(function(*arguments))
            for position in freed:
                values[position] = None
        result: Array = values[-1]
        return result

    return evaluate


def _function(op: ScalarOp, expr: ScalarExpr, conjugated: Sequence[bool]) -> Callable[..., Any]:
    dtype = numpy_dtype(op.dtype)

    def cast(array: Array) -> Array:
        return (array if is_complex(op.dtype) else array.real).astype(dtype, copy=False)

    match op.function:
        case "number":
            with np.errstate(over="ignore"):
                number = np.array(op.value, dtype)
            return lambda: number
        case "read" if conjugated[op.operand]:
            return lambda array: cast(array.conj())
        case "read" | "cast" | "index":
            return cast
        case "gather" if conjugated[op.operand]:
            return lambda *arguments: cast(gather(*arguments).conj())
        case "gather":
            return lambda *arguments: cast(gather(*arguments))
        case "equal" | "greater":
            compare = getattr(np, op.function)
            return lambda a, b: compare(a, b).astype(dtype)
        case "power" if is_integral(op.dtype):
            return _integer_power
        case "power" if not is_complex(op.dtype) and expr.ops[op.arguments[1]].text in ("3", "3.0"):
            return lambda base, _: base * base * base  # `numpy.power` is slow on negative numbers
    name = function_named(op.function).numpy
    function: Callable[..., Any] = getattr(np, name, None) or getattr(special, name)
    return function


def _integer_power(base: Array, exponent: Array) -> Array:
    """Raise integers to powers. A negative exponent, which NumPy refuses, gives 0 unless |base| is 1."""
    power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)
