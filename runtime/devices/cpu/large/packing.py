"""Runs a step in blocks: packs some operands, multiplies, and stores the product if it was buffered."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from .....planner.dtypes import itemsize
from .....planner.rounding import ceil_div, round_up
from .....planner.steps.contraction import Contraction, Strided, dense_strides
from ...sequence import KernelCallable, Place
from ..steps import unblocked_step
from ..views import viewer
from .blocks import LINE_BYTES, Block, BlockAction, BlockLoop, fastest_first, shifts_of
from .copies import copy_callable, copy_step

OUTPUT = -1  # the output's index among a step's tensors


class PackBuffer(NamedTuple):
    """The layout of the buffer that holds a tensor's block while it is multiplied."""

    dtype: str
    modes: Sequence[int]  # fastest first

    def strided(self, block: Block) -> Strided:
        strides = dense_strides(block, self.modes)
        return Strided(self.dtype, tuple(strides.get(mode, 0) for mode in range(len(block))))

    def size(self, block: Block) -> int:
        return round_up(itemsize(self.dtype) * prod(block[mode] for mode in self.modes), LINE_BYTES)


class BlockingScheme(NamedTuple):
    """A complete description of how a step runs in blocks."""

    block: Block
    order: Sequence[int]  # the loop order of the modes, innermost first
    buffers: dict[int, PackBuffer]  # by operand, or `OUTPUT`. Other tensors are used in place
    factors: dict[int, list[int]]  # by operand, or `OUTPUT`: the fused factors that multiply its block
    # Makes the callable for one block of the other operands.
    multiply: Callable[[Contraction], KernelCallable]
    partial_dtype: str  # the dtype of each block's partial sums, if a summed mode is cut
    walkers: int  # the most threads that share the blocks
    copiers: int  # the most that share one copy


def partial_sums(step: Contraction, block: Block) -> int:
    """Return the number of partial sums that each output has in these blocks."""
    return prod(ceil_div(step.extents[mode], block[mode]) for mode in step.summed)


def packed_callable(
    step: Contraction, scheme: BlockingScheme, prepare: Callable[[Contraction], KernelCallable]
) -> KernelCallable:
    """Return the callable of a step under a scheme. `prepare` makes the one that adds the partial sums."""
    block, summed = scheme.block, step.summed
    if partial_sums(step, block) == 1:
        return _walked(step, scheme, shifts_of(block, step.output))

    # Each block writes its sums to a place of its own, and one more step adds them in a fixed order.
    extents = tuple(ceil_div(n, block[i]) if i in summed else n for i, n in enumerate(step.extents))
    kept = scheme.buffers[OUTPUT].modes if OUTPUT in scheme.buffers else fastest_first(step.output)
    layout = PackBuffer(scheme.partial_dtype, [*kept, *summed])
    sums = layout.strided(extents)
    output = PackBuffer(scheme.partial_dtype, kept).strided(extents)
    shifts = shifts_of(tuple(1 if mode in summed else n for mode, n in enumerate(block)), sums)
    if all(block[mode] == extents[mode] for mode in kept):  # then a block of the sums is the buffer
        scheme = scheme._replace(buffers={i: x for i, x in scheme.buffers.items() if i != OUTPUT})
    multiply = _walked(step._replace(output=output, addend=None), scheme, shifts)
    add_up = prepare(step._replace(extents=extents, operands=(sums,)).merged())
    count, size = len(step.operands), layout.size(extents)

    def run(addresses: Sequence[int]) -> None:
        memory = np.empty(size, np.uint8)
        multiply([*addresses[:count], memory.ctypes.data])
        add_up([memory.ctypes.data, *addresses[count:]])

    return run


def _walked(step: Contraction, scheme: BlockingScheme, output_shifts: list[int]) -> KernelCallable:
    tensors, buffers = step.tensors, scheme.buffers
    own = {i: Place(i) for i in range(len(tensors) - 1)} | {OUTPUT: Place(len(tensors) - 1)}
    places, workspace_bytes = dict(own), 0
    for index, buffer in buffers.items():
        places[index] = Place(len(tensors), workspace_bytes)
        workspace_bytes += buffer.size(scheme.block)
    factors = [i for indices in scheme.factors.values() for i in indices]
    multiplied = [i for i in range(len(step.operands)) if i not in factors]

    def strided_block(index: int, block: Block) -> Strided:
        return buffers[index].strided(block) if index in buffers else tensors[index]

    def pack(index: int, block: Block) -> KernelCallable:
        copy = copy_callable(copy_step(block, tensors[index], strided_block(index, block)), scheme.copiers)
        return _at(copy, [own[index], places[index]])

    def conjugate(index: int, block: Block) -> KernelCallable:
        view = viewer(block, strided_block(index, block))
        return _at(lambda at: np.conjugate(view(at[0]), view(at[0])), [places[index]])

    def scale(index: int, factor: int, block: Block) -> KernelCallable:
        return _at(
            _scaling(block, strided_block(index, block), tensors[factor]), [places[index], own[factor]]
        )

    def multiply(block: Block) -> KernelCallable:
        operands = tuple(strided_block(i, block) for i in multiplied)
        addend = None if OUTPUT in buffers else step.addend
        part = Contraction(block, operands, strided_block(OUTPUT, block), step.compute, addend)
        added = [len(step.operands)] if addend else []
        return _at(scheme.multiply(part), [places[i] for i in (*multiplied, *added, OUTPUT)])

    def store(block: Block) -> KernelCallable:
        product = strided_block(OUTPUT, block)
        if not step.addend:
            copy = copy_callable(copy_step(block, product, step.output), scheme.copiers)
            return _at(copy, [places[OUTPUT], own[OUTPUT]])
        kept = tuple(n if stride else 1 for n, stride in zip(block, product.strides))
        add = unblocked_step(step._replace(extents=kept, operands=(product,)).merged()).run
        return _at(add, [places[OUTPUT], own[len(step.operands)], own[OUTPUT]])

    actions = []
    for index in multiplied:
        if index in buffers:
            steps = [partial(pack, index)]
            if tensors[index].conjugate:
                steps.append(partial(conjugate, index))
            steps += [partial(scale, index, factor) for factor in scheme.factors.get(index, ())]
            actions += [BlockAction(x, buffers[index].modes) for x in steps]
    actions.append(BlockAction(multiply))
    actions += [BlockAction(partial(scale, OUTPUT, factor)) for factor in scheme.factors.get(OUTPUT, ())]
    if OUTPUT in buffers:
        actions.append(BlockAction(store))
    shifts = [*(shifts_of(scheme.block, x) for x in tensors[:OUTPUT]), output_shifts]
    walk = BlockLoop(step.extents, scheme.block, scheme.order, shifts)
    return walk.as_callable(actions, workspace_bytes, scheme.walkers)


def _at(kernel_fn: Callable[[Sequence[int]], object], places: Sequence[Place]) -> KernelCallable:
    def run(addresses: Sequence[int]) -> None:
        kernel_fn([addresses[slot] + offset for slot, offset in places])

    return run


def _scaling(block: Block, tensor: Strided, factor: Strided) -> KernelCallable:
    """Return a callable that multiplies a tensor by a factor, in place."""
    modes = fastest_first(tensor)[::-1]
    view, read = viewer(block, tensor, modes=modes), viewer(block, factor, modes=modes)

    def run(addresses: Sequence[int]) -> None:
        values, by = view(addresses[0]), read(addresses[1])
        by = np.conj(by) if factor.conjugate else by
        np.multiply(values, by, out=values, dtype=values.dtype, casting="unsafe")

    return run
