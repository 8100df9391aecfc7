"""Run a map-reduce step on the CPU, as NumPy calls on blocks that stay in the cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy._core.einsumfunc import einsum as numpy_einsum  # a user may have put ours at `np.einsum`

from ....planner.dtypes import COUNTER, double, is_complex, is_integral, itemsize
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

BLOCK_ELEMENTS = 1 << 16  # a few temporaries of up to 512 KiB fit a core's own cache
_KEPT_BYTES = 8 << 20  # sixteen such temporaries
_INNER_LOOP = 16  # the fastest mode stays this many times longer, since NumPy pays for each run along it

_LONGEST_NARROW_SUM = 64  # terms of float32 that are added in float32, as in `steps.py`
# A sum over pairs is transposed if its runs are up to this long, and each element is in so many pairs.
_SHORT_RUN, _LEAST_REUSE = 64, 16
_PAIR_RUN = 512  # pairs along the fastest mode. It was the fastest of 32 to 8,192, on an EPYC
_MOST_STRIP_BYTES = 2 << 20  # of the transposed copies, which no memory limit counts

# NumPy copies a broadcast operand to fill its buffer, which takes twice as long as the arithmetic. A buffer
# that is no longer than a run needs no copy. NumPy takes only multiples of 16.
_LONG_RUN, _BUFFER_MULTIPLE = 256, 16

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


@cache
def _keep_freed_temporaries() -> None:
    """Stop glibc from giving a block's temporaries back to the system, which must then zero them again.

    That more than doubled the time of long expressions. Freeing a large array makes it keep twice as many
    bytes from then on: see M_MMAP_THRESHOLD in mallopt(3).
    """
    np.empty(_KEPT_BYTES // 2, np.uint8)


def expr_callable(contraction: Contraction) -> KernelCallable:
    expr = contraction.expr
    assert expr
    if prod(contraction.extents) > BLOCK_ELEMENTS:
        _keep_freed_temporaries()
    contraction, transposes = _in_loop_order(contraction)
    extents, count = contraction.extents, len(contraction.operands)
    summed = tuple(mode for mode in contraction.summed if extents[mode] > 1)
    viewers = [
        partial(_Counter, x) if x.dtype == COUNTER else viewer(extents, x) for x in contraction.tensors
    ]
    factors = (
        _factors_of(expr)
        if contraction.size(summed) <= _LONGEST_NARROW_SUM or expr.dtype == "float64"
        else ()
    )
    conjugated = [x.conjugate for x in contraction.operands]
    evaluate = evaluator(expr, conjugated, contraction.counters, factors if summed else ())
    combine = COMBINE[expr.reduction]
    cuts = _pair_blocks(contraction) if transposes else blocks_along(contraction)
    length = cuts[-1][0].stop if cuts else 1
    kept_cuts = [[_WHOLE] if mode in summed else x for mode, x in enumerate(cuts)]
    is_last_step = not summed and not contraction.addend  # whether the ops' value is the output's

    def total_of(operands: Sequence[Any], kept: Sequence[slice]) -> Array:
        total = None
        for block in product(*[cuts[mode] if mode in summed else [x] for mode, x in enumerate(kept)]):
            value = evaluate([block_of(x, block) for x in operands], None)
            shape = [cut.stop - cut.start for cut in block]
            if summed and factors:
                value = _sum_of_products([_spread(x, shape) for x in value], summed)
            elif summed:
                value = _reduce(expr, _spread(value, shape), summed)
            total = value if total is None else combine(total, value)
        assert isinstance(total, np.ndarray | np.generic)
        return np.asarray(total)

    @np.errstate()  # which restores the buffer's size
    def run(addresses: Sequence[int]) -> None:
        if _LONG_RUN <= length < np.getbufsize():
            np.setbufsize(length - length % _BUFFER_MULTIPLE)
        arrays = [view(address) for view, address in zip(viewers, addresses)]
        if not transposes:
            return fill(arrays, kept_cuts)
        for strip in cuts[-1]:
            own = [_strip_of(x, strip, is_copied=i < count) for i, x in enumerate(arrays)]
            fill(own, [*kept_cuts[:-1], [slice(0, strip.stop - strip.start)]])

    def fill(arrays: Sequence[Any], slices: Sequence[Sequence[slice]]) -> None:
        operands = arrays[:count]
        for kept in product(*slices):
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


def _strip_of(array: Any, strip: slice, is_copied: bool) -> Any:
    """Return a view's part along the last mode. An operand that has this mode is copied with it fastest."""
    if array.shape[-1] == 1:
        return array
    return np.ascontiguousarray(array[..., strip]) if is_copied else array[..., strip]


def _spread(array: Array, shape: list[int]) -> Array:
    return array if list(array.shape) == shape else np.broadcast_to(array, shape)


def _factors_of(expr: ScalarExpr) -> tuple[int, ...]:
    """Return the two ops whose product is each term of a sum of real floats, or else nothing."""
    last = expr.ops[-1]
    if expr.reduction != "sum" or last.dtype not in ("float32", "float64"):
        return ()
    if last.function == "power" and expr.ops[last.arguments[1]].text in ("2", "2.0"):
        return last.arguments[:1] * 2
    return last.arguments if last.function == "multiply" else ()


def _sum_of_products(factors: Sequence[Array], axes: tuple[int, ...]) -> Array:
    """Multiply two blocks and reduce them along `axes`, in one pass."""
    modes = list(range(factors[0].ndim))
    total = numpy_einsum(factors[0], modes, factors[1], modes, [x for x in modes if x not in axes])
    return np.asarray(total).reshape([1 if mode in axes else n for mode, n in enumerate(factors[0].shape)])


def _in_loop_order(contraction: Contraction) -> tuple[Contraction, bool]:
    """Order a step's modes, slowest first, and return whether its operands' blocks are copied in that order.

    NumPy pays for each run along the fastest mode. So a short sum over pairs, such as a distance, takes its
    terms slowest. Each copy is then used for many pairs.
    """
    step = slowest_first(contraction)
    points = prod(step.extents)
    is_of_pairs = all(_LEAST_REUSE * step.bytes_of(x) <= points * itemsize(x.dtype) for x in step.operands)
    if not (is_of_pairs and step.kept and 1 < step.size(step.summed) <= _SHORT_RUN):
        return step, False
    if step.computes_positions:
        return step, False
    *others, longest = sorted(step.kept, key=step.extents.__getitem__)
    strips = [
        step.bytes_of(x) // step.extents[longest] * _PAIR_RUN for x in step.operands if x.strides[longest]
    ]
    if sum(strips) > _MOST_STRIP_BYTES:
        return step, False
    return _reordered(step, [*step.summed, *others, longest]), True


def _pair_blocks(step: Contraction) -> list[list[slice]]:
    """Return each mode's slices for a sum over pairs: the sums whole, and long runs along the last mode."""
    chunks = list(step.extents)
    chunks[-1] = min(chunks[-1], max(_PAIR_RUN, BLOCK_ELEMENTS // prod(chunks[:-1])))
    for mode in sorted(range(len(chunks) - 1), key=lambda mode: mode in step.summed):
        chunks[mode] = max(1, min(chunks[mode], BLOCK_ELEMENTS * chunks[mode] // prod(chunks)))
    return _cuts(step.extents, chunks)


def _cuts(extents: Sequence[int], chunks: Sequence[int]) -> list[list[slice]]:
    return [[slice(i, min(i + chunk, n)) for i in range(0, n, chunk)] for n, chunk in zip(extents, chunks)]


def slowest_first(contraction: Contraction) -> Contraction:
    """Order a step's modes as they lie in its largest tensor. NumPy's temporaries follow that order."""
    by_size = sorted(contraction.tensors, key=contraction.bytes_of)[::-1]  # the output wins a tie

    def slowness(mode: int) -> list[float]:
        return [abs(x.strides[mode]) or np.inf for x in by_size]

    return _reordered(contraction, sorted(range(len(contraction.extents)), key=slowness, reverse=True))


def _reordered(contraction: Contraction, order: Sequence[int]) -> Contraction:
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
    return _cuts(contraction.extents, chunks)


def _reduce(expr: ScalarExpr, terms: Array, axes: tuple[int, ...]) -> Array:
    """Reduce a block along `axes`. Sums are accumulated in double precision."""
    wide = numpy_dtype(double(expr.dtype))
    if expr.reduction != "logsumexp":
        dtype = wide if expr.reduction == "sum" else None
        return np.asarray(COMBINE[expr.reduction].reduce(terms, axes, dtype, keepdims=True))
    largest = terms.max(axes, keepdims=True)
    shift = np.where(np.isfinite(largest), largest, 0)  # inf - inf would be NaN
    weights = np.subtract(terms, shift, order="C")
    # Along contiguous terms NumPy adds pairwise, which is accurate enough without a wider type.
    is_pairwise = axes == tuple(range(terms.ndim - len(axes), terms.ndim))
    total = np.exp(weights, weights).sum(axes, None if is_pairwise else wide, keepdims=True)
    return np.asarray(np.log(total, dtype=wide) + shift)


def evaluator(
    expr: ScalarExpr, conjugated: Sequence[bool], counters: int = 0, factors: Sequence[int] = ()
) -> Callable[[list[Array], Array | None], Any]:
    """Return a function that evaluates `expr` on the operands' blocks, into a given output if it can.

    With `factors`, it stops before the last op, and returns the values of those ops.
    """
    functions = [_function(op, expr, conjugated) for op in expr.ops]
    first = {"read": 0, "gather": 0, "index": len(conjugated) - counters}  # the operand that each counts from
    reads = [first[op.function] + op.operand if op.function in first else None for op in expr.ops]
    last_reader = {argument: position for position, op in enumerate(expr.ops) for argument in op.arguments}
    frees = [{x for x in op.arguments if last_reader[x] == position} for position, op in enumerate(expr.ops)]
    last = functions[-1]
    takes_output = isinstance(last, np.ufunc)
    dtype = numpy_dtype(expr.dtype)

    def evaluate(operands: list[Array], output: Array | None) -> Any:
        values: list[Any] = []
        for op, function, read, freed in zip(expr.ops, functions, reads, frees):
            arguments = [values[x] for x in op.arguments]
            if read is not None:
                arguments.insert(0, operands[read])
            if op is expr.ops[-1] and factors:
                return [values[x] for x in factors]
            if op is expr.ops[-1] and takes_output and output is not None and output.dtype == dtype:
                last(*arguments, out=output)
                return output
            values.append(function(*arguments))
            for position in freed:
                values[position] = None
        return values[-1]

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
        case "rounded":
            return lambda array: array.astype(numpy_dtype(op.text)).astype(dtype)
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
