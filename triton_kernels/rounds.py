"""A batch done a part at a time, so that the parts can share their scratch."""

from dataclasses import replace
from math import gcd
from typing import NamedTuple

from ..planner.dtypes import itemsize
from ..planner.rounding import ceil_div
from ..planner.steps.contraction import Contraction
from .launch import Launch, Pointer, map_leaves


class Round(NamedTuple):
    """A part of a step's batch. A batch of 100 in 8 rounds is seven parts of 13 and one of 9."""

    contraction: Contraction  # the step, with the part's extent
    offsets: list[int]  # bytes from the start of each of the step's tensors to the part's


def rounds_of(contraction: Contraction, count: int) -> list[Round]:
    """Cut the slowest batch mode."""
    mode = contraction.groups.batch[-1]
    extent = contraction.extents[mode]
    length = ceil_div(extent, count)
    pitches = [length * x.strides[mode] * itemsize(x.dtype) for x in contraction.tensors]
    # Every round promises only the alignment that all of them have.
    tensors = [
        x._replace(alignment=gcd(x.alignment, pitch)) for x, pitch in zip(contraction.tensors, pitches)
    ]
    *operands, output = tensors
    rounds = []
    for number, start in enumerate(range(0, extent, length)):
        extents = list(contraction.extents)
        extents[mode] = min(length, extent - start)
        part = Contraction(tuple(extents), tuple(operands), output, contraction.compute)
        rounds.append(Round(part, [number * pitch for pitch in pitches]))
    return rounds


def shifted(launch: Launch, offsets: list[int]) -> Launch:
    """The launch on a later part of the step's tensors. Its scratch stays where it is."""

    def shift(leaf: object) -> object:
        if isinstance(leaf, Pointer) and leaf.slot < len(offsets):
            return replace(leaf, offset=leaf.offset + offsets[leaf.slot])
        return leaf

    return launch._replace(arguments=map_leaves(shift, launch.arguments))
