"""An einsum of one step, planned once for arrays of any sizes.

A decoder's cache grows at every call. Parsing, binding, the path and the step's dtypes do not depend on that
size, so only the step's extents and strides are made again. They are what a plan of its own would give.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...planner.ir.graph import Graph
from ...planner.ir.network import Axes, labels_of
from ...planner.ir.ops import Contract
from ...planner.options import Options
from ...planner.plan import make_plan
from ...planner.steps.contraction import Contraction, Strided

# An array's shape, its strides in elements, and the bytes that divide its address.
ArrayLayout = tuple[Sequence[int], Sequence[int], int]


class ResizableStep(NamedTuple):
    """The step of a graph, for any arrays that have its dtypes and its axes of size 1."""

    graph: Graph  # for other sizes
    operands: tuple[Strided, ...]  # for their dtypes, in the graph's order
    template: Contraction
    # For each order of the operands, the step's mode for each axis of each of those, and then of the output.
    # As in a merged step, the summed modes come first, and then the output's from its last axis on.
    modes: dict[tuple[int, ...], tuple[Axes, ...]]
    summed: int  # the number of summed modes
    rank: int  # the number of all modes

    @classmethod
    def of(cls, graph: Graph, options: Options) -> "ResizableStep | None":
        """Return a graph's step, or None if its plan could depend on the sizes."""
        node, *others = graph.nodes
        op = node.op
        if others or type(op) is not Contract or not (op.is_ordinary and node.epilogue.is_empty):
            return None
        if len(op.operands) > 2 or op.is_empty or options.memory_limit or options.saved_plan or options.path:
            return None
        if any(len(labels_of(x)) + x.count(None) < len(x) for x in op.terms):  # it takes a diagonal
            return None
        ((stage, *_),) = make_plan(graph, options).stages
        if len(stage.order) > 1:
            return None
        (step,), (template,) = stage.order, stage.contractions()
        operands = tuple(template.operands[step.operands.index(i)] for i in range(len(op.operands)))
        if any(x.dtype != y.dtype for x, y in zip(operands, op.operands)):  # it reads a real part
            return None
        kept, modes = labels_of(op.output)[::-1], {}
        for order in {tuple(step.operands), tuple(step.operands[::-1])}:
            terms = [op.terms[i] for i in order]
            labels = [*(x for x in labels_of(sum(terms, ())) if x not in kept), *kept]
            modes[order] = tuple(
                tuple([None if x is None else labels.index(x) for x in y]) for y in (*terms, op.output)
            )
        return cls(graph, operands, template, modes, len(labels) - len(kept), len(labels))

    def resized(self, arrays: Sequence[ArrayLayout]) -> tuple[Contraction, tuple[int, ...], list[int]] | None:
        """Return the step, its order of the arrays and the result's shape, or None if their sizes differ."""
        order: tuple[int, ...] = (0,)
        if len(arrays) == 2:  # the larger comes first, as the planner has it
            order = (1, 0) if prod(arrays[0][0]) < prod(arrays[1][0]) else (0, 1)
        *terms, output = self.modes[order]
        extents, tensors = [0] * self.rank, []
        for i, term in zip(order, terms):
            (shape, own, alignment), strides = arrays[i], [0] * self.rank
            for mode, extent, stride in zip(term, shape, own):
                if mode is not None:
                    if extents[mode] not in (0, extent):
                        return None
                    extents[mode], strides[mode] = extent, stride
            operand = self.operands[i]
            tensors.append(Strided(operand.dtype, tuple(strides), operand.conjugate, alignment))
        strides, stride, may_merge = [0] * self.summed, 1, self.summed > 1
        first, second = tensors[0].strides, tensors[-1].strides
        for mode in range(self.summed, self.rank):
            if stride > 1 and first[mode] == first[mode - 1] * extents[mode - 1]:
                may_merge |= second[mode] == second[mode - 1] * extents[mode - 1]
            strides.append(stride)
            stride *= extents[mode]
        result = Strided(self.template.output.dtype, tuple(strides))
        step = Contraction(tuple(extents), tuple(tensors), result, self.template.compute)
        return step.merged() if may_merge else step, order, [1 if x is None else extents[x] for x in output]
