"""Exponent stripping on the CPU: scaled products, and the elementwise passes over their results.

Unlike a GPU, the CPU can inspect a result before it goes on.
So it multiplies the inputs as they are, and then measures the product, which is usually the only extra pass.
A product outside its window is rescaled in place.
Only one that may have overflowed or underflowed is recomputed, from scaled copies of the inputs.

In the passes, neighbouring elements mostly share their exponent, which is then a plain factor.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_double, c_int32, c_int64
from math import frexp, hypot, inf, isfinite, sqrt
from typing import Any

import numpy as np

from ....planner.dtypes import SCALED, is_integral, itemsize, real
from ....planner.fork_safety import cached_property
from ....planner.steps.contraction import Contraction, Strided
from ....planner.steps.scaled import (
    ADD,
    BIAS,
    DECIMAL,
    DIVIDE,
    LARGEST,
    LOG10_2,
    ScaledProduct,
    ScaledStep,
    ScanStep,
    narrows,
    trailer_offset,
)
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype
from ..sequence import KernelCallable
from .blas import between_forks
from .views import viewer

_FEW_SCALARS = 32  # Python measures or scales this many numbers in less than the overhead of a NumPy call
_C_TYPES: dict[str, Any] = {"float32": ctypes.c_float, "float64": ctypes.c_double}
_NORMAL_EXPONENTS = {4: 126, 8: 1022}  # by item size: 2**e is a normal float if abs(e) is at most this


def flat(dtype: str, count: int) -> Callable[[int], Array]:
    """Return a function from an address to the dense 1-d array that lies there."""
    at: Callable[[int], Any] = (ctypes.c_char * (count * itemsize(dtype))).from_address
    kind = numpy_dtype(dtype)
    return lambda address: np.frombuffer(at(address), kind)


def root_mean_square(dtype: str, count: int) -> Callable[[int], float]:
    """Return a function from an address to the root mean square of the `count` reals that lie there.

    It takes one fast pass, so far from 1 the result may underflow to 0 or overflow to inf.
    """
    root = sqrt(count)
    if count <= _FEW_SCALARS:
        at = (_C_TYPES[dtype] * count).from_address
        return lambda address: hypot(*at(address)[:]) / root
    view = flat(dtype, count)

    def by_blas(address: int) -> float:
        values = view(address)
        return sqrt(between_forks(values.dot)(values)) / root

    return by_blas


def multiplier(dtype: str, count: int) -> Callable[[int, float], None]:
    """Return a function that multiplies the `count` reals at an address by a number, in place."""
    at, view = (_C_TYPES[dtype] * count).from_address, flat(dtype, count)

    def by_python(address: int, factor: float) -> None:
        values = at(address)
        values[:] = [x * factor for x in values[:]]

    def by_numpy(address: int, factor: float) -> None:
        values = view(address)
        values *= factor

    return by_python if count <= _FEW_SCALARS // 2 else by_numpy  # half, since each is also written


def real_parts(array: Array) -> tuple[Array, ...]:
    """Return views of an array's real and imaginary parts, or the array alone if it is real."""
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def top_exponent(array: Array) -> int | None:
    """Return floor(log2(m)) for the largest finite magnitude m among the real parts, or None if m is 0."""
    largest = max(map(_largest_finite, real_parts(array)))
    return frexp(largest)[1] - 1 if largest else None


def _largest_finite(values: Array) -> float:
    dtype = np.promote_types(values.dtype, np.float32)

    def largest(where: Any) -> float:
        highest = np.maximum.reduce(values, None, dtype, initial=0, where=where)
        lowest = np.minimum.reduce(values, None, dtype, initial=0, where=where)
        return max(float(highest), -float(lowest))  # both are NaN if one is

    found = largest(where=True)
    return found if isfinite(found) else largest(where=np.isfinite(values))


def shift(source: Array, exponent: int | Array, target: Array) -> None:
    """Set `target = source * 2**exponent`, which rounds only in a cast or if the result is subnormal."""
    for values, out in zip(real_parts(source), real_parts(target)):
        dtype = np.dtype("float64" if max(values.itemsize, out.itemsize) == 8 else "float32")
        if isinstance(exponent, int) and abs(exponent) <= _NORMAL_EXPONENTS[dtype.itemsize]:
            np.multiply(values, 2.0**exponent, out=out, dtype=dtype, casting="unsafe")
        else:
            loop = f"{dtype.char}i->{dtype.char}"
            np.ldexp(values, exponent, out=out, signature=loop, casting="unsafe")


# The underflow guard E, a quarter of the type's exponent range. If a product exceeds 2**-E, any underflow in
# it was negligible, even if two more factors of up to 2**E followed the one that underflowed.
_SAFE_EXPONENTS = {"float32": 32, "float64": 256}

_int64_at = c_int64.from_address


def scaled_callable(step: ScaledStep, prepare: Callable[[Contraction], KernelCallable]) -> KernelCallable:
    """Return the callable of a scaled step. `prepare` makes the callable of a plain contraction."""
    return scan_callable(step) if isinstance(step, ScanStep) else _ScaledProductRunner(step, prepare).run


class _ScaledProductRunner:
    """Runs a scaled product, and keeps its result's root mean square within the step's window.

    A result whose elements are all 0, inf or NaN is exempt.
    """

    def __init__(self, step: ScaledProduct, prepare: Callable[[Contraction], KernelCallable]) -> None:
        contraction = step.contraction
        dtype, output = contraction.compute, contraction.output
        self._step, self._prepare = step, prepare
        self._multiply = prepare(contraction)
        self._trailers = [
            (i, step.trailer(x)) for i, x in enumerate(contraction.operands) if i not in step.inputs
        ]
        self._own_trailer = step.trailer(output)

        count = step.scalars(output)
        self._measure, self._rescale = root_mean_square(dtype, count), multiplier(dtype, count)
        self._view = flat(dtype, count)
        # rms <= the largest element <= rms * sqrt(count)
        self._low, self._high = 2.0**step.window.low, 2.0**step.window.high / sqrt(count)
        self._aim = min(step.window.middle, frexp(self._high)[1] - 2)
        self._safe = 2.0 ** -_SAFE_EXPONENTS[dtype]
        self._measured_inputs = [(i, self._magnitude_of(i)) for i in _inputs_to_measure(step)]

    def run(self, addresses: Sequence[int]) -> None:
        exponent, output = 0, addresses[-1]
        for i, trailer in self._trailers:
            exponent += _int64_at(addresses[i] + trailer).value
        for i, magnitude in self._measured_inputs:
            if not self._safe < magnitude(addresses[i]) < 1 / self._safe:
                return self._run_rescaled(addresses, exponent, is_multiplied=False)
        self._multiply(addresses)
        size = self._measure(output)
        if not self._low <= size <= self._high:
            if not self._safe < size < inf:
                return self._run_rescaled(addresses, exponent, is_multiplied=True)
            excess = frexp(size)[1] - self._aim
            self._rescale(output, 2.0**-excess)
            exponent += excess
        _int64_at(output + self._own_trailer).value = exponent

    def _run_rescaled(self, addresses: Sequence[int], exponent: int, is_multiplied: bool) -> None:
        """Compute the product with every input in the window. `exponent` is the sum of the intermediates'."""
        step, window = self._step, self._step.window
        inputs = [view(addresses[i]) for i, view in zip(step.inputs, self._input_views)]
        tops = [top_exponent(x) or 0 for x in inputs]
        if not all(window.low <= top < window.high for top in tops):
            self._multiply_copies(addresses, inputs, tops)
            exponent += sum(tops)
        elif not is_multiplied:
            self._multiply(addresses)

        output = self._view(addresses[-1])
        top = top_exponent(output)
        if top is not None:
            shift(output, window.middle - top, output)
        trailer = _int64_at(addresses[-1] + self._own_trailer)
        trailer.value = -BIAS if top is None else exponent + top - window.middle

    def _multiply_copies(self, addresses: Sequence[int], inputs: list[Array], tops: list[int]) -> None:
        step, places = self._step, list(addresses)
        copies = [np.empty(step.contraction.bytes_of(step.copy_of(i)), np.uint8) for i in step.inputs]
        for i, values, top, copy, view in zip(step.inputs, inputs, tops, copies, self._copy_views):
            places[i] = copy.ctypes.data
            shift(values, -top, view(places[i]))
        self._on_copies(places)

    @cached_property
    def _on_copies(self) -> KernelCallable:
        return self._prepare(self._step.on_copies())

    @cached_property
    def _input_views(self) -> list[Callable[[int], Array]]:
        contraction = self._step.contraction
        return [viewer(contraction.extents, contraction.operands[i]) for i in self._step.inputs]

    @cached_property
    def _copy_views(self) -> list[Callable[[int], Array]]:
        return [viewer(self._step.contraction.extents, self._step.copy_of(i)) for i in self._step.inputs]

    def _magnitude_of(self, index: int) -> Callable[[int], float]:
        """Return a function from an input's address to the rough magnitude of its numbers."""
        step = self._step
        operand: Strided = step.contraction.operands[index]
        if operand.dtype != "bfloat16" and operand.strides == step.copy_of(index).strides:
            return root_mean_square(real(operand.dtype), step.scalars(operand))
        view = viewer(step.contraction.extents, operand)
        return lambda address: 2.0 ** (top_exponent(view(address)) or 0)


def _inputs_to_measure(step: ScaledProduct) -> list[int]:
    """Return the inputs whose underflow a later factor could hide, and which must be measured first.

    That takes a narrowing cast, or a third operand.
    Even then the largest input need not be measured if the others pass.
    """
    contraction = step.contraction
    operands = contraction.operands
    floats = [i for i in step.inputs if not is_integral(operands[i].dtype)]
    wide_ranging = [i for i in floats if operands[i].dtype != "float16"]
    wide_ranging.sort(key=lambda i: contraction.bytes_of(operands[i]))
    among_factors = wide_ranging[:-1] if len(operands) > 2 else []
    return [i for i in wide_ranging if i in among_factors or narrows(operands[i].dtype, contraction.compute)]


_CHUNK = 1 << 15  # elements at a time, so that they stay in the cache between NumPy calls


def scan_callable(work: ScanStep) -> KernelCallable:
    makers: dict[str, Callable[[ScanStep], KernelCallable]] = {
        ADD: _add,
        LARGEST: _largest,
        DECIMAL: _decimal,
        DIVIDE: _divide,
    }
    return makers[work.action](work)


def scaled_sum(first: Array, second: Array) -> Array:
    """Return the sum of two scaled accumulators of the same block."""
    total, other = first.copy(), second.reshape(-1)
    if other.size:
        _accumulate(total.reshape(-1), other["number"], int(other["exponent"][0]))
    return total


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    for start in range(0, len(arrays[0]), _CHUNK):
        yield [x[start : start + _CHUNK] for x in arrays]


def _add(work: ScanStep) -> KernelCallable:
    source_at, target_at = flat(work.source, work.elements), flat(work.target, work.elements)
    trailer = trailer_offset(work.elements * itemsize(work.source))

    def run(addresses: Sequence[int]) -> None:
        numbers, target = source_at(addresses[0]), target_at(addresses[-1])
        if work.source in SCALED:
            numbers, exponent = numbers["number"], int(numbers["exponent"][0])
        else:
            exponent = max(0, c_int64.from_address(addresses[0] + trailer).value + BIAS)
        if work.accumulates:
            return _accumulate(target, numbers, exponent)
        for elements, part in _chunks(target, numbers):
            elements["number"], elements["exponent"] = part, exponent

    return run


def _accumulate(total: Array, numbers: Array, exponent: int) -> None:
    """Add `numbers * 2**exponent` to a scaled accumulator, in place.

    All of an accumulator's elements have the same exponent: the largest among the slices added so far.
    """
    old = int(total["exponent"][0])
    for elements, part in _chunks(total, numbers):
        sums = elements["number"]
        if exponent > old:
            shift(sums, old - exponent, sums)
            elements["exponent"] = exponent
        elif exponent < old:
            unaligned, part = part, np.empty(part.shape, sums.dtype)
            shift(unaligned, exponent - old, part)
        sums += part


def _shared_exponent(elements: Array) -> int | None:
    exponents = np.ascontiguousarray(elements["exponent"])  # NumPy copies with gaps faster than it compares
    return int(exponents[0]) if len(exponents) == 1 or (exponents == exponents[0]).all() else None


def _largest(work: ScanStep) -> KernelCallable:
    source_at = flat(work.source, work.elements)

    def run(addresses: Sequence[int]) -> None:
        largest = c_int32.from_address(addresses[-1])
        for (elements,) in _chunks(source_at(addresses[0])):
            largest.value = max(largest.value, _biased_top(elements))

    return run


def _biased_top(elements: Array) -> int:
    """Return the biased `top_exponent` of scaled elements, or 0 if none is finite and nonzero."""
    if (shared := _shared_exponent(elements)) is not None:
        top = top_exponent(np.ascontiguousarray(elements["number"]).view(elements["number"].real.dtype))
        return 0 if top is None else shared + top
    found = 0
    for values in real_parts(elements["number"]):
        tops = elements["exponent"] + np.frexp(values)[1] - 1
        found = max(found, int(tops.max(where=np.isfinite(values) & (values != 0), initial=0)))
    return found


def _decimal(work: ScanStep) -> KernelCallable:
    def run(addresses: Sequence[int]) -> None:
        largest = c_int32.from_address(addresses[0]).value
        c_double.from_address(addresses[-1]).value = (largest - BIAS) * LOG10_2 if largest else 0.0

    return run


def _divide(work: ScanStep) -> KernelCallable:
    source_at, target_at = flat(work.source, work.elements), flat(work.target, work.elements)

    def run(addresses: Sequence[int]) -> None:
        largest = round(c_double.from_address(addresses[1]).value / LOG10_2) + BIAS
        for elements, target in _chunks(source_at(addresses[0]), target_at(addresses[-1])):
            shared = _shared_exponent(elements)
            shift(elements["number"], (elements["exponent"] if shared is None else shared) - largest, target)

    return run
