"""A fused step as its separate parts, for a device that has no kernel for the whole.

Such a device runs the parts on one block after another, so that the values between them stay small.
"""

from math import prod
from typing import NamedTuple

from ..dtypes import accumulator, itemsize, real
from ..ir.expr import ExprBuilder
from ..rounding import ceil_div
from .contraction import ABSENT, KEPT, SUMMED, Contraction, Strided, dense_strides

_SHORT_EXTENT = 16  # a shorter mode is laid out slowest, since loops along it would be all overhead
# A step always gets the scratch for this many blocks, up to so many bytes. A GPU launches each block's parts.
_MOST_BLOCKS, _MOST_NEEDED_BYTES = 1024, 16 << 20


class SeparatePart(NamedTuple):
    """A part as a step of its own. Slots count the fused step's tensors, and then the inner values."""

    contraction: Contraction
    slots: tuple[int, ...]  # for each of its tensors


def separate_parts(step: Contraction) -> list[SeparatePart]:
    """Return a fused step's parts in order. The last has the step's addend and its output."""
    order, first_inner = _inner_order(step), len(step.tensors)
    tensors, slots = list(step.operands), list(range(len(step.operands)))
    found = []
    for number, (reads, roles, dtype, compute, _, expr) in enumerate(step.parts):
        if number + 1 < len(step.parts):
            dense = dense_strides(step.extents, [mode for mode in order if roles[mode] == KEPT])
            output = Strided(dtype, tuple(dense.get(mode, 0) for mode in range(len(roles))))
            addend, written = None, [first_inner + number]
        else:
            output, addend, written = step.output, step.addend, list(range(len(step.operands), first_inner))
        extents = tuple(1 if role == ABSENT else n for n, role in zip(step.extents, roles))
        own = Contraction(extents, tuple(tensors[i] for i in reads), output, compute, addend, expr)
        found.append(SeparatePart(own.merged(), (*(slots[i] for i in reads), *written)))
        tensors.append(output)
        slots.append(written[-1])
    return found


def main_part(step: Contraction) -> Contraction:
    """Return the part by which reports describe a fused step: its largest product, if it has one."""
    parts = [x.contraction for x in separate_parts(step)]
    return max(parts, key=lambda x: (x.is_product and len(x.operands) > 1, prod(x.extents)))


def _inner_order(step: Contraction) -> list[int]:
    """Return the modes as the inner values lie, fastest first: those that are reduced, then the output's."""

    def slowness(mode: int) -> tuple[bool, bool, int]:
        is_reduced = any(x.roles[mode] == SUMMED for x in step.parts)
        strides = [abs(x.strides[mode]) for x in step.operands if x.strides[mode]]
        stride = abs(step.output.strides[mode]) or min(strides, default=0)
        return step.extents[mode] < _SHORT_EXTENT, not is_reduced, stride

    return sorted(range(len(step.extents)), key=slowness)


def inner_bytes(step: Contraction) -> list[int]:
    """Return the bytes of each value between the parts."""
    return [itemsize(x.dtype) * step.size(x.modes(KEPT)) for x in step.parts[:-1]]


def blocked_modes(step: Contraction) -> list[int]:
    """Return the modes along which a block may be cut: those that no part but the last reduces."""
    whole = {mode for part in step.parts[:-1] for mode in part.modes(SUMMED)}
    return [mode for mode in range(len(step.extents)) if mode not in whole]


def with_extent(step: Contraction, mode: int, extent: int) -> Contraction:
    return step._replace(extents=(*step.extents[:mode], extent, *step.extents[mode + 1 :]))


def best_halving(step: Contraction, modes: list[int]) -> tuple[int, float] | None:
    """Return the mode whose halving shrinks the inner values, and has the operands read again the least.

    With it come the bytes that such a half reads and writes, for each byte of its inner values.
    """
    whole, found = sum(inner_bytes(step)), []
    for mode in modes:
        half = with_extent(step, mode, ceil_div(step.extents[mode], 2))
        if (inner := sum(inner_bytes(half))) < whole:
            slowness = max(abs(x.strides[mode]) for x in step.tensors)  # which breaks the fewest runs
            found.append((half.traffic / inner, -slowness, mode))
    return (min(found)[2], min(found)[0]) if found else None


def with_deferred_sums(step: Contraction) -> tuple[Contraction, Contraction | None]:
    """Return a step whose last part reduces over one blocked mode at most, and the step that does the rest.

    The first keeps the other modes in a dense result, so it can be cut along them into independent blocks.
    """
    *inner, last = step.parts
    deferred = sorted(
        set(last.modes(SUMMED)).intersection(blocked_modes(step)), key=step.extents.__getitem__
    )[:-1]
    if not deferred:
        return step, None
    dtype = last.expr.dtype if last.expr else accumulator(last.compute)
    dense = dense_strides(step.extents, [*step.kept, *deferred])
    partial = Strided(dtype, tuple(dense.get(mode, 0) for mode in range(len(step.extents))))
    roles = "".join(KEPT if mode in deferred else x for mode, x in enumerate(last.roles))
    first = step._replace(output=partial, parts=(*inner, last._replace(roles=roles, dtype=dtype)))
    ops = ExprBuilder()
    expr = ops.expr(ops.read(0, dtype), last.expr.reduction) if last.expr else None
    extents = tuple(n if mode in dense else 1 for mode, n in enumerate(step.extents))
    return first, Contraction(extents, (partial,), step.output, real(dtype), expr=expr).merged()


def least_scratch(step: Contraction) -> int:
    """Return the scratch with which a fused step can run as separate parts, in blocks of its output."""
    row, rest = with_deferred_sums(step)
    partial = row.bytes_of(row.output) if rest else 0
    for mode in set(blocked_modes(step)).intersection(row.kept):
        row = with_extent(row, mode, 1)
    return partial + max(
        sum(inner_bytes(row)), min(sum(inner_bytes(step)) // _MOST_BLOCKS, _MOST_NEEDED_BYTES)
    )
