"""Runs a scatter, a sort of its positions or a cumulative sum on the CPU."""

from collections.abc import Sequence
from itertools import product
from math import prod

import numpy as np

from ....planner.dtypes import double
from ....planner.steps.contraction import Contraction
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype
from ..sequence import KernelCallable
from .map_reduce import BLOCK_ELEMENTS, block_of, blocks_along, slowest_first
from .views import strided_viewer, viewer

_LONGEST_NARROW_SUM = 64  # terms of one element, past which float32 is added in float64. Not measured.
_LEAST_TERMS = 16  # of a running sum in one block, so that its carry costs little. Not measured.


def action_callable(contraction: Contraction) -> KernelCallable:
    if contraction.action == "scatter":
        return _scatter(slowest_first(contraction))
    return _sort(contraction) if contraction.action == "sort" else _cumulative_sum(slowest_first(contraction))


def _flat_positions(
    positions: Sequence[Array], starts: Sequence[int], lookups: Sequence[tuple[int, int]]
) -> tuple[Array, Array | None]:
    """Return the sum of each position times its stride, and which are in range unless all of them are."""
    flat, inside = None, None
    for given, start, (extent, stride) in zip(positions, starts, lookups):
        x = given.astype(np.int64, copy=False)
        x = x - start if start else x
        if x.view(np.uint64).max() >= extent:  # as an unsigned number, a negative one is large
            own = (x >= 0) & (x < extent)
            inside = own if inside is None else inside & own
        x = x * stride if stride != 1 else x
        flat = x if flat is None else flat + x
    assert flat is not None
    return flat, inside


def _scatter(contraction: Contraction) -> KernelCallable:
    """Return a scatter that adds its elements one after another, and so needs no sorted entries."""
    extents, output, axes = contraction.extents, contraction.output, len(contraction.output.lookups)
    viewers = [viewer(extents, x) for x in contraction.operands[: 1 + axes]]
    size = contraction.size(contraction.kept) * prod(extent for extent, _ in output.lookups)
    target = strided_viewer(output.dtype, [size], [1])  # a step's output is dense
    is_long = contraction.size(contraction.summed) > _LONGEST_NARROW_SUM
    dtype = numpy_dtype(double(output.dtype) if is_long else output.dtype)
    blocks = blocks_along(contraction)

    def run(addresses: Sequence[int]) -> None:
        source, *positions = (view(address) for view, address in zip(viewers, addresses))
        result = target(addresses[-1])
        sums = result if result.dtype == dtype else np.empty(size, dtype)
        sums.fill(0)
        for block in product(*blocks):
            own = [block_of(x, block) for x in positions]
            offsets, inside = _flat_positions(own, addresses[-1 - axes : -1], output.lookups)
            for mode in contraction.kept:
                steps = np.arange(block[mode].start, block[mode].stop) * output.strides[mode]
                offsets = offsets + steps.reshape([-1 if x == mode else 1 for x in range(len(block))])
            terms = block_of(source, block).astype(dtype, copy=False)
            terms = terms.conj() if contraction.operands[0].conjugate else terms
            shape = [x.stop - x.start for x in block]
            offsets, terms = (np.broadcast_to(x, shape).ravel() for x in (offsets, terms))
            if inside is not None:
                chosen = np.broadcast_to(inside, shape).ravel()
                offsets, terms = offsets[chosen], terms[chosen]
            np.add.at(sums, offsets, terms)
        if sums is not result:
            np.copyto(result, sums, "unsafe")

    return run


def _sort(contraction: Contraction) -> KernelCallable:
    """Return the sort that a GPU does, since a checkpoint's or a cluster's files may go to one."""
    axes, count = contraction.counters, prod(contraction.extents)
    viewers = [viewer(contraction.extents, x) for x in (*contraction.operands[:axes], contraction.output)]
    sizes = [x.lookups[0][0] for x in contraction.operands[axes:]]
    lookups = [(size, prod(sizes[axis + 1 :])) for axis, size in enumerate(sizes)]
    target = strided_viewer(contraction.output.dtype, [count], [1])

    def run(addresses: Sequence[int]) -> None:
        positions = [view(address) for view, address in zip(viewers[:-1], addresses)]
        flat, inside = _flat_positions(positions, addresses[axes:-1], lookups)
        viewers[-1](addresses[-1])[...] = flat if inside is None else np.where(inside, flat, prod(sizes))
        entries = target(addresses[-1])
        entries <<= (count - 1).bit_length()
        entries += np.arange(count)
        entries.sort()

    return run


def _cumulative_sum(contraction: Contraction) -> KernelCallable:
    """Return running sums that are added in double precision, a block at a time."""
    (source, output), ((terms, _),) = contraction.tensors, contraction.output.lookups
    viewers = [viewer(contraction.extents, x, broadcast=range(len(x.strides))) for x in (source, output)]
    dtype = numpy_dtype(double(output.dtype))
    is_fastest = all(abs(source.lookups[0][1]) <= abs(x) for x in source.strides)
    blocks = blocks_along(
        contraction, max(1, BLOCK_ELEMENTS // terms) if is_fastest else BLOCK_ELEMENTS // _LEAST_TERMS
    )
    length = max(1, BLOCK_ELEMENTS // prod(x[0].stop for x in blocks))
    direction = -1 if contraction.action == "reverse cumsum" else 1

    def run(addresses: Sequence[int]) -> None:
        given, result = (view(address)[..., ::direction] for view, address in zip(viewers, addresses))
        for block in product(*blocks):
            carry = None
            for start in range(0, terms, length):
                part = (*block, slice(start, start + length))
                sums = np.cumsum(given[part], -1, dtype)
                if carry is not None:
                    sums += carry
                carry = sums[..., -1:]
                np.copyto(result[part], sums.conj() if source.conjugate else sums, "unsafe")

    return run
