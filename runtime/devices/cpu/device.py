"""The `cpu` device. It runs each step through NumPy, in blocks whose temporaries fit the scratch."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ....planner.dtypes import accumulator, double, is_complex, itemsize
from ....planner.options import KernelOptions
from ....planner.promotion import promote
from ....planner.steps.contraction import Contraction, Strided, dense_strides
from ....planner.steps.parts import best_halving, blocked_modes, inner_bytes, separate_parts
from ..host_device import HostDevice
from ..sequence import KernelCallable
from .matmul import LARGE_BYTES, MAX_SUM_BLOCK, plain_matmul, suits_blas
from .steps import unblocked_step
from .sums import SumBlocking, closest_first, sum_blocking_of, two_level_sum

if TYPE_CHECKING:
    from ....planner.steps.scaled import ScaledStep

# Bytes; counted as fixed overhead outside the memory limit, since smaller blocks are slow.
LEAST_SCRATCH = 8 << 20
_MOST_SCRATCH = 256 << 20  # bytes of temporaries for one block, even if the limit leaves more. Not measured.
_CACHE_BYTES = 1 << 20  # the largest temporary between two substeps, so that it stays in the cache
_SHORT_EXTENT = 16  # a mode up to this is halved last, since thin blocks are slow. Not measured.


class CpuDevice(HostDevice):
    name = "cpu"
    block_bytes = 4 << 20  # a few of these fit a shared cache, and outlast the Python that starts each step

    def prepare(
        self, contraction: Contraction, options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        return _quietly(plain_matmul(contraction) or _within(scratch, contraction))

    def prepare_scaled(
        self, step: "ScaledStep", options: KernelOptions, scratch: int, runs: float = 1
    ) -> KernelCallable:
        from .scaled import scaled_callable  # imported late, to keep start-up fast

        return _quietly(scaled_callable(step, partial(_within, scratch)))


def _quietly(kernel_fn: KernelCallable) -> KernelCallable:
    """Return the callable with NumPy's floating-point warnings turned off."""
    return partial(_run_quietly, kernel_fn)


@np.errstate(all="ignore")
def _run_quietly(kernel_fn: KernelCallable, addresses: Sequence[int]) -> object:
    return kernel_fn(addresses)


def _within(scratch: int, contraction: Contraction) -> KernelCallable:
    return _blocked(contraction, min(max(scratch, LEAST_SCRATCH), _MOST_SCRATCH), {})


def _blocked(
    contraction: Contraction, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return the callable of a contraction, split recursively until each part is small enough.

    The parts have few distinct shapes, so `known` memoises their callables.
    """
    if contraction not in known and not contraction.is_product:
        known[contraction] = _of_no_product(contraction, scratch, known)
    if contraction not in known and contraction.blend:
        known[contraction] = _unblended(contraction, scratch, known)
    if contraction not in known and (lone := _lone_sum(contraction)):
        known[contraction] = _summed_first(contraction, *lone, scratch, known)
    is_large = contraction not in known and contraction.traffic > LARGE_BYTES
    if is_large and (kernel_fn := _in_cached_blocks(contraction, scratch, known)):
        known[contraction] = kernel_fn
    if contraction not in known:
        step = unblocked_step(contraction)
        mode = _mode_to_halve(contraction, step.copied, step.by_blas, scratch)
        if mode is not None:
            known[contraction] = _split(contraction, mode, contraction.extents[mode] // 2, scratch, known)
        elif blocking := sum_blocking_of(contraction, step.by_blas):
            known[contraction] = _blocked_sum(contraction, blocking, scratch, known)
        else:
            known[contraction] = step.run
    return known[contraction]


def _of_no_product(
    step: Contraction, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return the callable of a step that is no sum of products. Late imports keep start-up fast."""
    if step.parts:
        return _part_by_part(step, scratch, known)
    if step.action:
        from .actions import action_callable

        return action_callable(step)
    from .map_reduce import expr_callable

    return expr_callable(step)


def _part_by_part(
    step: Contraction, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return the callable of a fused step, split until the values between its parts fit the cache.

    A block stays larger where its half would read more than it saves, as a product with a long sum does.
    """
    sizes = inner_bytes(step)
    if max(sizes) > _CACHE_BYTES and (halving := best_halving(step, blocked_modes(step))):
        mode, rereads = halving
        if rereads <= 1 or sum(sizes) > scratch:
            return _split(step, mode, step.extents[mode] // 2, scratch, known)
    parts = [(_blocked(part, scratch, known), slots) for part, slots in separate_parts(step)]

    def run(addresses: Sequence[int]) -> None:
        inner = [np.empty(size, np.uint8) for size in sizes]
        addresses = [*addresses, *(x.ctypes.data for x in inner)]
        for kernel_fn, slots in parts:
            kernel_fn([addresses[slot] for slot in slots])

    return run


def _in_cached_blocks(
    contraction: Contraction, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable | None:
    from .large.schemes import large_callable

    if blocking := sum_blocking_of(contraction, suits_blas(contraction)):
        return _blocked_sum(contraction, blocking, scratch, known)
    return large_callable(contraction, scratch, lambda step: _blocked(step, scratch, known))


def _blocked_sum(
    contraction: Contraction, blocking: SumBlocking, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return the callable of a long sum by blocked summation: see `two_level_sum`.

    The contraction is split first if the last block would be short, or the partial sums outgrow the cache.
    """
    extents = contraction.extents
    if ragged := extents[blocking.mode] % blocking.length:
        return _split(contraction, blocking.mode, extents[blocking.mode] - ragged, scratch, known)
    partial_sums, total = two_level_sum(contraction, blocking)
    size = partial_sums.bytes_of(partial_sums.output)
    count = len(contraction.operands)
    if size > _CACHE_BYTES:
        slowest = [mode for mode in closest_first(contraction) if extents[mode] > 1][-1]
        return _split(contraction, slowest, extents[slowest] // 2, scratch, known)
    sum_blocks, add_up = _blocked(partial_sums, scratch, known), _blocked(total, scratch, known)

    def run(addresses: Sequence[int]) -> None:
        sums = np.empty(size, np.uint8)
        sum_blocks([*addresses[:count], sums.ctypes.data])
        add_up([sums.ctypes.data, *addresses[count:]])

    return run


def _unblended(
    contraction: Contraction, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return the callable of a `Blend` as two steps, split until their intermediate fits the cache."""
    multiply, weigh = contraction.unblended()
    size = multiply.bytes_of(multiply.output)
    if size > _CACHE_BYTES:
        longest = max(contraction.kept, key=contraction.extents.__getitem__)
        return _split(contraction, longest, contraction.extents[longest] // 2, scratch, known)
    write_products, read_products = _blocked(multiply, scratch, known), _blocked(weigh, scratch, known)

    def run(addresses: Sequence[int]) -> None:
        products = np.empty(size, np.uint8)
        write_products([*addresses[:2], products.ctypes.data])
        read_products([products.ctypes.data, *addresses[2:]])

    return run


def _lone_sum(contraction: Contraction) -> tuple[int, list[int]] | None:
    """Return an operand's index and the summed modes that no other operand has, or None if there are none.

    The planner sums such labels itself, but cannot see that a broadcast operand has stride 0 along one.
    The cotangent of `.sum()` is such an operand.
    """
    operands = contraction.operands
    if len(operands) < 2:
        return None
    lone: dict[int, list[int]] = {}
    for mode in contraction.summed:
        holders = [i for i, x in enumerate(operands) if x.strides[mode]]
        if len(holders) <= 1 and contraction.extents[mode] > 1:
            lone.setdefault(holders[0] if holders else 0, []).append(mode)
    return next(iter(lone.items()), None)


def _summed_first(
    contraction: Contraction,
    index: int,
    modes: list[int],
    scratch: int,
    known: dict[Contraction, KernelCallable],
) -> KernelCallable:
    """Return a callable that sums these modes of one operand and then multiplies.

    The contraction is split first, until those sums fit the cache.
    """
    extents, operand = contraction.extents, contraction.operands[index]
    others = [mode for mode, stride in enumerate(operand.strides) if stride and mode not in modes]
    others.sort(key=lambda mode: abs(operand.strides[mode]))
    dense = dense_strides(extents, others)
    dtype = accumulator(contraction.compute)
    dtype = promote([dtype, "complex64"]) if is_complex(operand.dtype) else dtype
    sums = Strided(dtype, tuple(dense.get(mode, 0) for mode in range(len(extents))))
    size = contraction.bytes_of(sums)
    if size > _CACHE_BYTES:
        longest = max(others, key=extents.__getitem__)
        return _split(contraction, longest, extents[longest] // 2, scratch, known)
    own = tuple(n if mode in (*modes, *others) else 1 for mode, n in enumerate(extents))
    add_up = _blocked(Contraction(own, (operand,), sums, contraction.compute).merged(), scratch, known)
    rest = contraction._replace(
        extents=tuple(1 if mode in modes else n for mode, n in enumerate(extents)),
        operands=(*contraction.operands[:index], sums, *contraction.operands[index + 1 :]),
    )
    multiply = _blocked(rest.merged(), scratch, known)

    def run(addresses: Sequence[int]) -> None:
        memory = np.empty(size, np.uint8)
        add_up([addresses[index], memory.ctypes.data])
        multiply([*addresses[:index], memory.ctypes.data, *addresses[index + 1 :]])

    return run


def _mode_to_halve(
    contraction: Contraction, copied: list[Strided], by_blas: bool, scratch: int
) -> int | None:
    """Return the mode along which to split a contraction, or None if it can run whole.

    `copied` and `by_blas` come from its `UnblockedStep`.
    """
    extents, output, summed = contraction.extents, contraction.output, contraction.summed
    outputs = contraction.size(contraction.kept)
    # Each copy may be in a wider type, and a cast may need a second one.
    width = itemsize(double(output.dtype)) + itemsize(accumulator(contraction.compute))
    counts = [contraction.bytes_of(x) // itemsize(x.dtype) for x in copied]

    # Its copies must fit the scratch.
    if sum(counts) * width > scratch:
        largest = copied[counts.index(max(counts))]
        modes = [mode for mode, stride in enumerate(largest.strides) if stride and extents[mode] > 1]
        mode = max(modes, key=lambda mode: (extents[mode] > _SHORT_EXTENT, mode not in summed, extents[mode]))
        # Halving a sum needs an accumulator, so it waits until the output is small.
        if mode in summed and outputs * width > scratch // 4:
            return max(contraction.kept, key=extents.__getitem__)
        return mode

    # A long sum in float32 stays accurate if its two parts are added in double precision.
    few_outputs = outputs * width <= _CACHE_BYTES
    float32_blas = by_blas and contraction.compute != "float64"
    if float32_blas and few_outputs and contraction.size(summed) > MAX_SUM_BLOCK:
        return max(summed, key=lambda mode: (extents[mode] > 1, abs(contraction.operands[0].strides[mode])))
    return None


def _split(
    contraction: Contraction, mode: int, at: int, scratch: int, known: dict[Contraction, KernelCallable]
) -> KernelCallable:
    """Return a callable that computes the indices of a mode before `at`, and then the rest."""
    extents, output = contraction.extents, contraction.output
    first, second = (
        contraction._replace(extents=(*extents[:mode], n, *extents[mode + 1 :]))
        for n in (at, extents[mode] - at)
    )
    shifts = [at * x.strides[mode] * itemsize(x.dtype) for x in contraction.tensors]  # to the second part
    if output.strides[mode]:  # a kept mode: each part has its own outputs
        kernel_fns = [_blocked(part, scratch, known) for part in (first, second)]

        def both(addresses: Sequence[int]) -> None:
            kernel_fns[0](addresses)
            kernel_fns[1]([address + shift for address, shift in zip(addresses, shifts)])

        return both

    # The first part of a sum goes to an accumulator in double precision, which the second part adds.
    wide = double(output.dtype)
    strides = dense_strides(extents, contraction.kept)
    total = Strided(wide, tuple(strides.get(mode, 0) for mode in range(len(extents))))
    size = contraction.bytes_of(total) if wide != output.dtype else 0
    if not size:  # an output that is wide enough is its own accumulator
        total = output
    start = _blocked(first._replace(output=total), scratch, known)
    finish = _blocked(second._replace(addend=total), scratch, known)
    count = len(contraction.operands)

    def add_both(addresses: Sequence[int]) -> None:
        memory = np.empty(size, np.uint8)
        place = memory.ctypes.data if size else addresses[-1]
        start([*addresses[:-1], place])
        operands = [address + shift for address, shift in zip(addresses[:count], shifts)]
        finish([*operands, place, addresses[-1]])

    return add_both
