"""Run a fused step's parts one after another on each block of its output. Any fused step can run so."""

from collections.abc import Callable
from itertools import product
from math import gcd, prod
from operator import mul

from ...planner.dtypes import itemsize
from ...planner.rounding import ceil_div, round_up
from ...planner.steps.contraction import ALIGNMENT, Contraction
from ...planner.steps.parts import (
    SeparatePart,
    best_halving,
    blocked_modes,
    inner_bytes,
    separate_parts,
    with_deferred_sums,
    with_extent,
)
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, Timed
from ..chunks import moved
from ..gpu import Gpu
from ..lowering import choose, launches_for

_PADDING_BYTES = 16 * ALIGNMENT  # between the buffers of a part, which has fewer than 16
_PACKING_SHARE = 0.5  # of the scratch, which the blocks leave to the parts' own kernels if they can


def choices(context: LoweringContext) -> list[KernelVerdict]:
    gpu = context.gpu
    return in_blocks(
        context,
        lambda x, room: Timed(gpu.target.contraction_seconds(x), choose(x, gpu, context.options, room)),
    )


def in_blocks(
    context: LoweringContext, choose_part: Callable[[Contraction, int], Timed | None]
) -> list[KernelVerdict]:
    """Return the choice with the largest blocks that fit the scratch, or nothing if a part has no kernel."""
    (step, rest), halvings = with_deferred_sums(context.contraction), 0
    scratch = context.scratch - (step.bytes_of(step.output) if rest else 0)
    while sum(inner_bytes(block := _block_of(step, halvings))) > _PACKING_SHARE * scratch:
        if block == _block_of(step, halvings + 1):
            break
        halvings += 1
    room = max(0, scratch - sum(inner_bytes(block)) - _PADDING_BYTES)
    steps = [*(x.contraction for x in separate_parts(block)), *([rest] if rest else [])]
    parts = [found for x in steps if (found := choose_part(x, room))]
    if len(parts) < len(steps):
        return []
    blocks, choices = prod(map(ceil_div, step.extents, block.extents)), tuple(x.choice for x in parts)
    choice = Choice("unfused", Tile(blocks, halvings, 1, 1), generic=choices[0].generic, parts=choices)
    return [Timed(blocks * sum(x.seconds for x in parts), choice)]


def _starts(step: Contraction, block: Contraction) -> list[list[int]]:
    """Return the first index of each block along each mode. The last overlaps the one before if it must."""
    return [
        [min(x, extent - n) for x in range(0, extent, n)] for extent, n in zip(step.extents, block.extents)
    ]


def _block_of(step: Contraction, halvings: int) -> Contraction:
    """Return one block of a step, with only the alignment that all the blocks have."""
    block, modes = step, [mode for mode in blocked_modes(step) if mode in step.kept]
    for _ in range(halvings):
        if halving := best_halving(block, modes):
            block = with_extent(block, halving[0], ceil_div(block.extents[halving[0]], 2))
    steps = [gcd(n, extent - n) if n < extent else 0 for extent, n in zip(step.extents, block.extents)]
    *operands, output = (
        x._replace(
            alignment=gcd(
                x.alignment, itemsize(x.dtype) * gcd(*(n * stride for n, stride in zip(steps, x.strides)))
            )
        )
        for x in step.tensors
    )
    return block._replace(operands=tuple(operands), output=output)


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    step, rest = with_deferred_sums(contraction)
    block, output = _block_of(step, choice.tile.n), len(step.operands)
    for size in inner_bytes(block):  # their slots follow the step's tensors, as the parts expect
        builder.scratch("uint8", {}, size)
    written = builder.scratch("uint8", {}, step.bytes_of(step.output)).slot if rest else output
    parts = [*separate_parts(block), *([SeparatePart(rest, ())] if rest else [])]
    lists = [launches_for(x.contraction, own, gpu) for x, own in zip(parts, choice.parts)]
    # The parts' own scratch is one buffer, in which each part lays out its buffers afresh.
    places = [_offsets(x.scratch) for x in lists]
    shared = (
        builder.scratch("uint8", {}, max(x[-1] for x in places)).slot if any(x.scratch for x in lists) else 0
    )

    def add(number: int, given: list[tuple[int, int]]) -> None:
        where = dict(enumerate([*given, *((shared, x) for x in places[number][:-1])]))
        for launch in lists[number].launches:
            builder.add(moved(launch, where))

    for corner in product(*_starts(step, block)):
        offsets = {
            slot: itemsize(x.dtype) * sum(map(mul, corner, x.strides)) for slot, x in enumerate(step.tensors)
        }
        for number, (_, slots) in enumerate(parts[: len(step.parts)]):
            add(number, [(written if x == output else x, offsets.get(x, 0)) for x in slots])
    if rest:
        add(len(step.parts), [(written, 0), (output, 0)])


def _offsets(sizes: tuple[int, ...]) -> list[int]:
    """Return where each of some buffers starts if they lie end to end, and then where the last ends."""
    found = [0]
    for size in sizes:
        found.append(round_up(found[-1], ALIGNMENT) + size)
    return [*(round_up(x, ALIGNMENT) for x in found[:-1]), found[-1]]
