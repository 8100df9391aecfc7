"""Run a step in chunks, so that they can share their scratch, or so that each fits a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import gcd
from operator import add
from typing import NamedTuple

from ..planner.dtypes import is_complex, itemsize
from ..planner.rounding import ceil_div
from ..planner.steps.contraction import ALIGNMENT, Contraction
from .choice import Choice
from .launch import Launch, LaunchList, Pointer, map_leaves


class StepChunk(NamedTuple):
    """A part of a step. A batch of 100 in 8 chunks is seven chunks of 13 and one of 9."""

    contraction: Contraction  # the step, with the part's extent
    offsets: list[int]  # bytes from the start of each of the step's tensors to the part's


def chunks_for(contraction: Contraction, choice: Choice) -> list[StepChunk]:
    if choice.kernel == "int8":
        return square_chunks(contraction, choice.chunks)
    return (equal_chunks if choice.generic else batch_chunks)(contraction, choice.chunks)


def batch_chunks(contraction: Contraction, count: int) -> list[StepChunk]:
    """Cut a step along its slowest batch mode."""
    mode = contraction.groups.batch[-1]
    extent = contraction.extents[mode]
    length = ceil_div(extent, count)
    return _cut(contraction, mode, length, range(0, extent, length))


def equal_chunks(contraction: Contraction, count: int) -> list[StepChunk]:
    """Cut the longest kept mode of the operand that is the larger once packed, into parts of one length.

    The last part overlaps the one before if it must, and writes those outputs again.
    """
    smaller, larger = sorted(contraction.operands[:2], key=contraction.bytes_of)
    is_doubled = is_complex(smaller.dtype) and is_complex(larger.dtype)  # into the blocks of `product.py`
    if is_doubled and 2 * contraction.bytes_of(smaller) > contraction.bytes_of(larger):
        larger = smaller
    mode = max(contraction.kept, key=lambda x: (larger.strides[x] != 0, contraction.extents[x]))
    extent = contraction.extents[mode]
    length = max(2, ceil_div(extent, count))
    return _cut(contraction, mode, length, [min(x, extent - length) for x in range(0, extent, length)])


def square_chunks(contraction: Contraction, count: int) -> list[StepChunk]:
    """Halve a product's batch, and then its longer side, into `count` equal parts or single outputs.

    The halves of an odd extent overlap, and write those outputs twice.
    """
    chunks = [StepChunk(contraction, [0] * len(contraction.tensors))]
    while len(chunks) < count and (step := chunks[0].contraction).size(step.kept) > 1:
        batch, *sides, _ = step.groups
        modes = batch if step.size(batch) > 1 else max(sides, key=step.size)
        mode = max((x for x in modes if step.extents[x] > 1), key=lambda x: abs(step.output.strides[x]))
        length = ceil_div(step.extents[mode], 2)
        halves = _cut(step, mode, length, [0, step.extents[mode] - length])
        chunks = [StepChunk(x, list(map(add, y.offsets, more))) for y in chunks for x, more in halves]
    return chunks


def output_chunks(contraction: Contraction, count: int) -> list[StepChunk]:
    """Cut the output's longest mode into about `count` parts that do not overlap, and into two at least.

    Each output is written once, so the step may have an addend, or write over an operand.
    """
    mode = max(contraction.kept, key=lambda x: (contraction.extents[x], abs(contraction.output.strides[x])))
    extent = contraction.extents[mode]
    length = ceil_div(extent, max(2, count))
    if length > ALIGNMENT:  # every part then starts as well aligned as the first, whatever the dtype
        length -= length % ALIGNMENT
    return _cut(contraction, mode, length, range(0, extent, length))


def _cut(contraction: Contraction, mode: int, length: int, starts: Sequence[int]) -> list[StepChunk]:
    pitches = [x.strides[mode] * itemsize(x.dtype) for x in contraction.tensors]
    # Every chunk promises only the alignment that all of them have.
    tensors = [
        x._replace(alignment=gcd(x.alignment, gcd(*starts) * pitch))
        for x, pitch in zip(contraction.tensors, pitches)
    ]
    count = len(contraction.operands)
    addend = tensors[count] if contraction.addend else None
    aligned = contraction._replace(operands=tuple(tensors[:count]), addend=addend, output=tensors[-1])
    chunks = []
    for start in starts:
        extents = list(contraction.extents)
        extents[mode] = min(length, extents[mode] - start)
        chunks.append(
            StepChunk(aligned._replace(extents=tuple(extents)), [start * pitch for pitch in pitches])
        )
    return chunks


def concatenated(chunks: Sequence[StepChunk], launch_lists: Sequence[LaunchList]) -> LaunchList:
    """Join the chunks' launches into one list, on scratch buffers that are large enough for each of them."""
    launches = [
        moved(x, dict(enumerate(enumerate(part.offsets))))
        for part, own in zip(chunks, launch_lists)
        for x in own.launches
    ]
    sizes = zip_longest(*(x.scratch for x in launch_lists), fillvalue=0)
    return LaunchList(tuple(launches), tuple(map(max, sizes)))


def moved(launch: Launch, places: Mapping[int, tuple[int, int]]) -> Launch:
    """Return a launch on other memory. `places` gives some of its slots a new slot, and bytes to add."""

    def move(leaf: object) -> object:
        if isinstance(leaf, Pointer) and leaf.slot in places:
            slot, offset = places[leaf.slot]
            return replace(leaf, slot=slot, offset=leaf.offset + offset)
        return leaf

    return launch._replace(arguments=map_leaves(move, launch.arguments))
