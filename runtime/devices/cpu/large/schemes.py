"""Chooses how a large step is blocked: as a copy, as a product on BLAS, or in NumPy's own loops."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from math import prod
from typing import NamedTuple

from .....planner.dtypes import double, itemsize
from .....planner.steps.contraction import Contraction
from ...sequence import KernelCallable
from ..matmul import factors_by_side, suits_blas, sum_block_length
from ..steps import loop_step, work_dtype
from ..views import shared_broadcast_modes
from .blocks import RUN_NS, Block, fastest_first, halved, run_length
from .copies import copy_callable
from .estimates import CACHE_BYTES, GemmEstimate
from .matrices import MatrixPlacement, ModeGroup, blas_callable, matrices_of, placements, small_call
from .packing import OUTPUT, BlockingScheme, PackBuffer, packed_callable, partial_sums
from .threads import MOST_THREADS


def large_callable(
    step: Contraction, scratch: int, prepare: Callable[[Contraction], KernelCallable]
) -> KernelCallable | None:
    """Return a large step's callable, or None if no blocks fit the scratch. `prepare` makes any substep's."""
    step = step.merged()
    operands = step.operands
    if not (operands and step.extents and all(step.extents)):
        return None
    if len(operands) == 1 and not (step.summed or step.addend or operands[0].conjugate):
        return copy_callable(step, MOST_THREADS)
    if shared_broadcast_modes(step):
        return None
    scheme_of = product_scheme if suits_blas(step) else loop_scheme
    scheme = scheme_of(step, work_dtype(step), scratch)
    return packed_callable(step, scheme, prepare) if scheme else None


_LARGE_BLOCK_BYTES = 3 << 20  # the smallest block whose calls and copies are worth threads. Not measured.
_SHARED_BLOCKS = 16  # this many blocks keep our threads busy, whatever their size. Not measured.
# Penalties for large blocks, since the estimate is for one thread. On the steps that `estimates` was fitted
# to, higher penalties lost more on one thread of the EPYC than they gained on two.
_BLAS_THREADS = 1.1  # BLAS's threads share a call less well than ours share blocks
_ONE_THREAD = 1.4  # where the calls are small, so that no threads would share them
_FINALISTS = 3  # the most mappings to matrices for which blocks are searched
_WORTH_A_SEARCH = 0.85  # a finalist's lower bound must be under this share of the best time so far


class _BlockingOption(NamedTuple):
    """One candidate blocking of a product, with its estimated time."""

    nanoseconds: float
    estimate: GemmEstimate
    block: Block
    is_shared: bool  # whether our threads share the blocks


def product_scheme(step: Contraction, work: str, scratch: int) -> BlockingScheme | None:
    """Return the best scheme for a product on BLAS in the dtype `work`, or None if none fits the scratch.

    There are two kinds.
    Either our threads share small blocks, and each BLAS call is too small to start threads of its own.
    Or large blocks run one by one, and threads share each call and each copy.
    """
    by_side = factors_by_side(step)
    factors = {0: by_side[0], 1: by_side[1], OUTPUT: by_side[None]}

    @cache
    def offers(index: int, slow: ModeGroup, fast: ModeGroup) -> list[MatrixPlacement]:
        needs_buffer = step.addend if index == OUTPUT else factors[index]
        return [x for x in placements(step, index, slow, fast, work) if x.buffer or not needs_buffer]

    estimates = [GemmEstimate(step, matrices, work, offers) for matrices in matrices_of(step)]
    best = None
    for estimate in sorted(estimates, key=lambda estimate: estimate.least_ns)[:_FINALISTS]:
        if best is None or estimate.least_ns < _WORTH_A_SEARCH * best.nanoseconds:
            options = [*([best] if best else []), *_options(estimate, scratch)]
            best = min(options, key=lambda option: option.nanoseconds, default=None)
    if best is None:
        return None
    _, estimate, block, is_shared = best

    # The smaller operand's modes move slowest, so each of its blocks is packed once.
    smaller = step.operands[estimate.smaller].strides
    largest = max(step.tensors, key=step.bytes_of).strides
    order = sorted(range(len(block)), key=lambda mode: (smaller[mode] != 0, abs(largest[mode])))
    multiply = partial(blas_callable, estimate.matrices, is_shared, step.size(step.kept))
    threads = min(MOST_THREADS, _threads_within(scratch, estimate, block))
    walkers, copiers = (threads, 1) if is_shared else (1, MOST_THREADS)
    # Windows are unfolded from the cache, between BLAS's calls.
    if any(map(step.overlaps, step.operands[:2])):
        copiers = 1
    return BlockingScheme(block, order, estimate.buffers, factors, multiply, work, walkers, copiers)


def _options(estimate: GemmEstimate, scratch: int) -> Iterator[_BlockingOption]:
    """Yield ever smaller blocks, each time halving the mode that frees the most bytes for the least time."""
    extents = estimate.step.extents
    block, size, time = extents, _bytes(estimate, extents), estimate.nanoseconds(extents, True)
    while True:
        m, n, k = estimate.sides(block)
        call = small_call(m, n, k, estimate.work)
        threads, spill = _threads_within(scratch, estimate, block), estimate.spill_nanoseconds(block)
        if threads and (size >= _LARGE_BLOCK_BYTES or block == extents):
            penalty = _ONE_THREAD if call == (m, n) else _BLAS_THREADS
            yield _BlockingOption(
                (estimate.nanoseconds(block, False) + spill) * penalty, estimate, block, False
            )
        if threads and call and (size <= CACHE_BYTES or prod(extents) >= _SHARED_BLOCKS * prod(block)):
            yield _BlockingOption(time + spill, estimate, block, True)
        halves = [(x, _bytes(estimate, x), estimate.nanoseconds(x, True)) for x in _halves(estimate, block)]
        if not halves or size <= (CACHE_BYTES if call else CACHE_BYTES // 2):
            return
        block, size, time = min(halves, key=lambda half: (half[2] - time) / (size - half[1]))


def _halves(estimate: GemmEstimate, block: Block) -> Iterator[Block]:
    """Yield the blocks that one halving can give.

    A side of a matrix that is used in place stays contiguous only if its slowest mode is the one that is cut.
    """
    fixed: set[int] = set()
    for slow, fast, buffer, _ in estimate.placed.values():
        if not buffer:
            for side in (slow, fast):
                fixed.update([mode for mode in side if block[mode] > 1][1:])
    return (halved(block, i) for i in reversed(range(len(block))) if block[i] > 1 and i not in fixed)


def _bytes(estimate: GemmEstimate, block: Block) -> int:
    """Return the bytes of a block's operands and product."""
    return itemsize(estimate.work) * sum(
        [prod([block[i] for i in modes]) for modes in estimate.modes.values()]
    )


def _threads_within(scratch: int, estimate: GemmEstimate, block: Block) -> int:
    """Return the number of threads whose workspaces fit the scratch, beside the partial sums."""
    step, width = estimate.step, itemsize(estimate.work)
    outputs, sums = step.size(estimate.modes[OUTPUT]), partial_sums(step, block)
    room = scratch - (sums * outputs * width if sums > 1 else 0)
    m, n, k = estimate.sides(block)
    each = estimate.buffer_bytes(block) + 1
    if sum_block := sum_block_length(m, n, k, estimate.work, strided=True, outputs=outputs):
        # Blocked summation holds each block's sums, their total in double precision, and the remainder's.
        each += prod(block[mode] for mode in estimate.modes[OUTPUT]) * (k // sum_block + 3) * width
    return max(0, room // each)


_LOOP_BLOCK_BYTES = 1 << 20  # a block's tensors. With half of this, two threads took about 1.4 times as long
_LOOP_NS = 15.0  # to start an inner loop
_PACK_NS = 1.5  # for each element
_PARTIAL_SUM_NS = 5.0


def loop_scheme(step: Contraction, work: str, scratch: int) -> BlockingScheme | None:
    """Return the scheme for a step that BLAS cannot do, or None if its partial sums exceed the scratch.

    `work` is the dtype in which NumPy multiplies.
    NumPy's loops run along the mode that is fastest in memory.
    Where that is short, as in a batch of 3 x 3 matrices, each block is packed with a long mode fastest.
    Where no element would be read twice, as in dot products of rows of 3, the loops are interchanged instead.
    """
    indices = [*range(len(step.operands)), OUTPUT]
    tensors = {index: step.tensors[index] for index in indices}
    modes = {index: fastest_first(x) for index, x in tensors.items()}
    largest = max(indices, key=lambda index: step.size(modes[index]))

    # Modes that the same tensors have become one when they are packed.
    alike: dict[tuple[bool, ...], list[int]] = {}
    for mode in modes[largest]:
        alike.setdefault(tuple(x.strides[mode] != 0 for x in tensors.values()), []).append(mode)
    vector_modes = max(alike.values(), key=step.size)
    packed = [
        index
        for index in indices
        if vector_modes[0] in modes[index] and modes[index][: len(vector_modes)] != vector_modes
    ]
    inner = step.extents[modes[largest][0]]
    saving = prod(step.extents) * _LOOP_NS * (1 / inner - 1 / step.size(vector_modes))
    buffers = {}
    is_worth_packing = saving > _PACK_NS * sum(step.size(modes[index]) for index in packed)
    is_read_once = all(step.size(modes[index]) == prod(step.extents) for index in packed)
    is_interchanged = (
        is_worth_packing and is_read_once and len(step.operands) > 1 and modes[OUTPUT][:1] == vector_modes
    )
    if is_worth_packing and not is_interchanged:
        for index in packed:
            order = [*vector_modes, *(mode for mode in modes[index] if mode not in vector_modes)]
            buffers[index] = PackBuffer(_buffer_dtype(step, index, work), order)
    inner_modes = vector_modes if buffers or is_interchanged else modes[largest][:1]

    def elements(block: Block, index: int) -> int:
        return prod([block[mode] for mode in modes[index]])

    def estimate(block: Block) -> float:
        """Estimate the nanoseconds per point of the step's iteration space."""
        total = partial_sums(step, block) > 1 and _PARTIAL_SUM_NS * elements(block, OUTPUT)
        for index, tensor in tensors.items():
            total += elements(block, index) * (1 + RUN_NS / run_length(block, tensor.strides, modes[index]))
        return total / prod(block) + _LOOP_NS / prod([block[mode] for mode in inner_modes])

    def size(block: Block) -> int:
        return sum(elements(block, index) * itemsize(x.dtype) for index, x in tensors.items())

    block = step.extents
    while (before := size(block)) > _LOOP_BLOCK_BYTES:
        now = estimate(block)
        halves = [halved(block, mode) for mode in reversed(range(len(block))) if block[mode] > 1]
        block = min(halves, key=lambda half: (estimate(half) - now) / (before - size(half)))

    # NumPy may hold each tensor's block in double precision, beside its buffer.
    each = sum(elements(block, index) for index in indices) * (itemsize(double(work)) + itemsize(work))
    sums = partial_sums(step, block)
    room = scratch - (sums > 1) * sums * step.size(step.kept) * itemsize(double(work))
    if room < each:
        return None
    order = [*modes[largest], *(mode for mode in range(len(block)) if mode not in modes[largest])]
    multiply = _interchanged_multiplier if is_interchanged else _multiplier
    return BlockingScheme(
        block, order, buffers, {}, multiply, double(work), min(MOST_THREADS, room // each), 1
    )


def _buffer_dtype(step: Contraction, index: int, work: str) -> str:
    """Return the dtype of a tensor's buffer. The output's is wide enough to be rounded only when stored."""
    if index == OUTPUT and (step.addend or step.output.dtype != work):
        return double(work)
    return work if index == OUTPUT else step.operands[index].dtype


def _multiplier(block: Contraction) -> KernelCallable:
    return loop_step(block.merged()).run


def _interchanged_multiplier(block: Contraction) -> KernelCallable:
    return loop_step(block.merged(), "F").run
