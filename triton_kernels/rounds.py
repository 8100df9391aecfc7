"""A batch done a part at a time, so that the parts can share their scratch."""

from dataclasses import replace
from math import gcd

from ..planner.dtypes import itemsize
from ..planner.steps.contraction import Contraction
from .launch import Launch, Pointer, map_leaves
from .views import ceil_div


def parts_of(contraction: Contraction, rounds: int) -> list[tuple[Contraction, list[int]]]:
    """Parts of the slowest batch mode, each with its tensors' offsets in bytes."""
    mode = contraction.groups.batch[-1]
    extent = contraction.extents[mode]
    step = ceil_div(extent, rounds)
    shifts = [step * x.strides[mode] * itemsize(x.dtype) for x in contraction.tensors]
    *operands, output = (
        x._replace(alignment=gcd(x.alignment, s)) for x, s in zip(contraction.tensors, shifts)
    )
    parts = []
    for i, start in enumerate(range(0, extent, step)):
        extents = list(contraction.extents)
        extents[mode] = min(step, extent - start)
        parts.append(
            (
                Contraction(tuple(extents), tuple(operands), output, contraction.compute),
                [i * s for s in shifts],
            )
        )
    return parts


def shifted(launch: Launch, offsets: list[int]) -> Launch:
    def shift(leaf: object) -> object:
        if isinstance(leaf, Pointer) and leaf.slot < len(offsets):
            return replace(leaf, offset=leaf.offset + offsets[leaf.slot])
        return leaf

    return launch._replace(arguments=map_leaves(shift, launch.arguments))
