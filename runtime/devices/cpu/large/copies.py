"""Large copies that transpose or cast a tensor.

`numpy.copyto` loops along the output's fastest mode, whatever that does to the source. So a copy is cut into
blocks that have long runs in both tensors, and each block is arranged to give NumPy long inner loops.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd, prod

import numpy as np

from .....planner.dtypes import itemsize
from .....planner.steps.contraction import Contraction, Strided, dense_strides
from ....arrays.blocks import Array
from ...sequence import KernelCallable
from ..views import Viewer, raw_viewer, viewer
from .blocks import (
    LINE_BYTES,
    RUN_NS,
    Block,
    BlockAction,
    BlockLoop,
    fastest_first,
    halved,
    run_length,
    shifts_of,
)

_BLOCK_BYTES = 512 << 10  # blocks of 128 KiB took 6% longer on the `ttc` suite, and those of 32 KiB a third
# In bytes. Runs of 560 to 850 took a fifth longer as loops of their own. Longer runs were not measured.
_LONGEST_ITEM = 4096
_STAGED_RUN_BYTES = 256  # the shortest run that is worth a call of `memmove`
_WORDS = (1, 2, 4, 8, 16)  # the sizes for which NumPy has loops that call no `memmove`
# The first level of the cache, on x86. Lines that lie a multiple of a way's bytes apart compete for the ways.
_WAY_BYTES = 4096
_WAYS = 8
_LINES = _WAYS * _WAY_BYTES // LINE_BYTES
_REMEMBERED_INDICES = 8  # each has up to `_BLOCK_BYTES`

_WORD_NS = 0.9  # to move one strided item whose size is in `_WORDS`
_MOVE_NS = 4.0  # to move one of another size
_BYTE_NS = 0.05  # within a run
LOOP_NS = 12.0  # to start an inner loop
_INDEX_NS = 1.6  # more for each item of `numpy.take`
_STAGING_NS = 0.1  # more for each byte that passes through a buffer
_CROWDED_NS = 2.0  # more for each item at a stride that causes conflict misses


def copy_step(extents: Block, source: Strided, target: Strided) -> Contraction:
    """Return the merged contraction that copies a block, over the target's modes alone."""
    own = tuple(n if stride else 1 for n, stride in zip(extents, target.strides))
    return Contraction(own, (source._replace(conjugate=False),), target, target.dtype).merged()


def copy_callable(step: Contraction, most_threads: int) -> KernelCallable:
    """Return the callable of a merged step with one operand, and no sum, addend or conjugate."""
    block = _block_of(step)
    if block == step.extents:
        return _in_cache(step)

    def prepare(extents: Block) -> KernelCallable:
        return _in_cache(step._replace(extents=extents).merged())

    walk = BlockLoop(step.extents, block, range(len(block)), [shifts_of(block, x) for x in step.tensors])
    return walk.as_callable([BlockAction(prepare)], 0, most_threads)


def element_nanoseconds(extents: Block, source: Strided, target: Strided, modes: Sequence[int]) -> float:
    """Estimate a copy's time per element within the cache. `modes` are the target's, fastest first."""
    return min(_estimates(extents, source, target, modes))


def _estimates(extents: Block, source: Strided, target: Strided, modes: Sequence[int]) -> tuple[float, float]:
    """Estimate the nanoseconds per element of a copy by `_directly`, and of one by `_gathered`."""
    loops: list[int] = []  # the lengths of NumPy's two innermost loops
    last = None
    for mode in modes:
        if extents[mode] == 1:
            continue
        if last is not None and all(
            x.strides[mode] == x.strides[last] * extents[last] for x in (source, target)
        ):
            loops[-1] *= extents[mode]
        elif len(loops) == 2:
            break
        else:
            loops.append(extents[mode])
            if len(loops) == 1:
                strides = source.strides[mode], target.strides[mode]
        last = mode
    if not loops:
        return LOOP_NS, LOOP_NS
    width = itemsize(target.dtype)
    if source.dtype != target.dtype:
        return _WORD_NS + LOOP_NS / loops[0], np.inf
    run = loops.pop(0) if strides == (1, 1) else 1
    inner = loops[0] if loops else 1
    item = _WORD_NS if run * width in _WORDS else _MOVE_NS + run * width * _BYTE_NS
    crowding = _CROWDED_NS * (run == 1 and _is_crowded(inner, strides[0] * width))
    return (item + LOOP_NS / inner) / run + crowding, (item + _INDEX_NS) / run + crowding


def _is_crowded(count: int, stride_bytes: int) -> bool:
    """Return whether a strided loop has conflict misses, evicting its lines before the next loop reuses them.

    >>> _is_crowded(100, 4000), _is_crowded(100, 512), _is_crowded(50, 512), _is_crowded(50, 4096)
    (False, True, False, True)
    """
    alignment = gcd(stride_bytes, _WAY_BYTES)
    sets = _WAY_BYTES // alignment
    return stride_bytes != 0 and alignment > LINE_BYTES and count > sets * _WAYS


def _block_of(step: Contraction) -> Block:
    """Return a block that fits the cache, by repeatedly halving the mode that shortens the runs least."""
    (source,), target = step.operands, step.output
    source_modes, modes = fastest_first(source), range(len(step.extents))
    width = max(itemsize(x.dtype) for x in step.tensors)

    def estimate(block: Block) -> float:
        runs = run_length(block, source.strides, source_modes), run_length(block, target.strides, modes)
        return sum(RUN_NS / run for run in runs) + LOOP_NS / block[0]

    def is_too_large(block: Block) -> bool:
        if prod(block) * width > _BLOCK_BYTES:
            return True
        part = step._replace(extents=block)
        return _is_gathered(part) and prod(block) // _item_length(part) * np.intp().itemsize > _BLOCK_BYTES

    block = step.extents
    while is_too_large(block):
        block = min((halved(block, mode) for mode in reversed(modes) if block[mode] > 1), key=estimate)
    return block


def _in_cache(step: Contraction) -> KernelCallable:
    """Return the callable of a copy that fits the cache. It reads the first two addresses, and no others."""
    if not step.extents:
        return _directly(step)
    least = _nanoseconds(step) - _staging_nanoseconds(step)
    for staging in _stagings(step):
        first, second = _through(step, staging)
        if _nanoseconds(first) + _nanoseconds(second) < least:
            return _in_turn(_directly(first), _directly(second), _span(step.extents, staging))
    if not _is_gathered(step):
        return _directly(step)
    dense = _dense(step, range(len(step.extents)), step.output.dtype)
    if dense.strides == step.output.strides:
        return _gathered(step)
    first, second = _through(step, dense)
    return _in_turn(_gathered(first), _directly(second), _span(step.extents, dense))


def _nanoseconds(step: Contraction) -> float:
    return element_nanoseconds(step.extents, step.operands[0], step.output, range(len(step.extents)))


def _staging_nanoseconds(step: Contraction) -> float:
    """Return the time per element that a staging buffer adds to a direct copy.

    A direct copy returns to a line when the source's fastest mode advances. If the line has left the cache by
    then, loading it again costs about as much as the buffer.
    """
    (source,) = step.operands
    fastest_mode = next(iter(fastest_first(source)), 0)
    lines_in_use = prod(step.extents[:fastest_mode])
    return _STAGING_NS * itemsize(source.dtype) if lines_in_use <= _LINES else 0.0


def _is_gathered(step: Contraction) -> bool:
    """Return whether a copy is faster through a table of indices, and its strides allow one."""
    direct, gathered = _estimates(step.extents, step.operands[0], step.output, range(len(step.extents)))
    length = _item_length(step)
    strides = step.operands[0].strides[length > 1 :]
    return gathered < direct and all(stride >= 0 and not stride % length for stride in strides)


def _stagings(step: Contraction) -> list[Strided]:
    """Return staging layouts that keep the source's runs whole, with the other modes in the target's order.

    The target's fastest modes then merge into one long loop, at a stride that has no conflict misses.
    """
    (source,), extents = step.operands, step.extents
    width = itemsize(source.dtype)
    run: list[int] = []
    for mode in fastest_first(source):
        if mode == 0 or step.size(run) * width >= _STAGED_RUN_BYTES:
            break
        run.append(mode)
    if not run or not all(source.strides):
        return []
    strides = dense_strides(extents, run)
    pitch = step.size(run)
    if not pitch * width % (2 * LINE_BYTES):
        pitch += LINE_BYTES // width  # an odd number of lines, which spreads over all sets
    others = dense_strides(extents, [mode for mode in range(len(extents)) if mode not in run])
    strides |= {mode: stride * pitch for mode, stride in others.items()}
    return [Strided(source.dtype, tuple(strides[mode] for mode in range(len(extents))))]


def _dense(step: Contraction, modes: Sequence[int], dtype: str) -> Strided:
    return Strided(dtype, tuple(dense_strides(step.extents, modes).values()))


def _span(extents: Block, tensor: Strided) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    return itemsize(tensor.dtype) * (1 + sum((n - 1) * stride for n, stride in zip(extents, tensor.strides)))


def _through(step: Contraction, buffer: Strided) -> tuple[Contraction, Contraction]:
    return step._replace(output=buffer).merged(), step._replace(operands=(buffer,)).merged()


def _in_turn(first: KernelCallable, second: KernelCallable, size: int) -> KernelCallable:
    def run(addresses: Sequence[int]) -> None:
        buffer = np.empty(size, np.uint8)
        place = buffer.ctypes.data
        first([addresses[0], place])
        second([place, addresses[1]])

    return run


def _item_length(step: Contraction) -> int:
    """Return how many elements move as one item: the length of a short run that both tensors have."""
    source, target = step.tensors
    if not step.extents or source.dtype != target.dtype or (source.strides[0], target.strides[0]) != (1, 1):
        return 1
    return step.extents[0] if step.extents[0] * itemsize(source.dtype) <= _LONGEST_ITEM else 1


def _item_viewer(step: Contraction, tensor: Strided) -> Viewer:
    """Return the viewer of a tensor as an array of items, slowest mode first."""
    length, width = _item_length(step), itemsize(tensor.dtype)
    if length == 1:
        return viewer(step.extents, tensor, modes=range(len(step.extents))[::-1])
    strides = [stride * width for stride in tensor.strides]
    return raw_viewer(length * width, step.extents[:0:-1], strides[:0:-1])


def _directly(step: Contraction) -> KernelCallable:
    source, target = (_item_viewer(step, x) for x in step.tensors)
    return lambda addresses: np.copyto(target(addresses[1]), source(addresses[0]), "unsafe")


def _gathered(step: Contraction) -> KernelCallable:
    """Return a callable that copies through a table of indices, for when every loop would be short.

    The target must be dense.
    """
    (source,), length = step.operands, _item_length(step)
    size = length * itemsize(source.dtype)
    extents = step.extents[length > 1 :]
    strides = tuple(stride // length for stride in source.strides[length > 1 :])
    items = raw_viewer(size, [_span(step.extents, source) // size], [size])
    target = raw_viewer(size, [prod(extents)], [size])

    def run(addresses: Sequence[int]) -> None:
        # Under the mode "raise", NumPy writes to a copy of the target.
        items(addresses[0]).take(_indices(extents, strides), None, target(addresses[1]), "wrap")

    return run


@lru_cache(_REMEMBERED_INDICES)
def _indices(extents: Block, strides: tuple[int, ...]) -> Array:
    indices = np.zeros(1, np.intp)
    for extent, stride in zip(extents, strides):
        indices = np.add.outer(np.arange(extent) * stride, indices).ravel()
    return indices
