"""The steps of a stage, the draft in which they are built, and the layout of their intermediates."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from ..dtypes import COUNTER, HALF_TYPES, is_complex, real
from ..ir.expr import ScalarExpr
from ..ir.graph import Epilogue
from ..ir.network import Axes, Network, Operand, labels_of
from ..target import Target, kernel_for_shape, priced_as

_RUN = 16  # contiguous elements that fill a 32-byte memory sector in a half type, and two in float32


class StageTensor(NamedTuple):
    """An input, an intermediate or the result of a stage."""

    axes: Axes  # slowest first, except that an input has its array's own axes
    dtype: str
    conjugate: bool = False  # whether it is conjugated as it is read


class StageStep(NamedTuple):
    """One step, `output = addend + sum(product of the operands)`. With no operands it zeroes the output."""

    operands: tuple[int, ...]  # nodes: the pair, or a single one, then any factors that were fused in
    output: int
    addend: int | None = None  # the output itself, when that is an accumulator
    expr: ScalarExpr | None = None  # as in `Contraction`
    action: str = ""  # as in `Contraction` or, in a scaled network, as in `ScanStep`
    lookups: tuple[int, ...] = ()  # the labels that it does not loop over
    parts: tuple["StageStep", ...] = ()  # of a fused step. The nodes between them never exist
    # In a region, the member that it belongs to, and its operands as it sees them. It may read a node by
    # other labels than those that the node was made with.
    member: Network | None = None
    seen: tuple[StageTensor, ...] = ()

    @property
    def reads(self) -> tuple[int, ...]:
        return self.operands if self.addend is None else (*self.operands, self.addend)


class StageSteps(NamedTuple):
    """A stage's tensors and steps: a body for each slice, and a prologue and epilogue for each block.

    Nodes are the stage's tensors. They are not numbered as in the tree, since fusion drops some, and unary
    sums and accumulators add others. For `scale * einsum("ij,jk->ik")` in slices of j, nodes 0 and 1 are the
    operands and 2 is the scale:

    >>> from triton_einsum.planner.language.binding import network_of
    >>> from triton_einsum.planner.search.tree import Tree
    >>> from triton_einsum.planner.steps.build import build_steps
    >>> from triton_einsum.planner.ir.graph import Epilogue
    >>> network = network_of("ij,jk->ik", [Operand((8, 8), "float32")] * 2, "float32")
    >>> epilogue = Epilogue(scale=Operand((), "float32"))
    >>> steps = build_steps(network, Tree.of(network, [(0, 1)]), epilogue, accumulator_dtype="float64")
    >>> [(x.reads, x.output) for x in steps.prologue]  # zero the accumulator
    [((), 4)]
    >>> [(x.reads, x.output) for x in steps.body]  # multiply a slice, and accumulate it
    [((0, 1), 3), ((3, 4), 4)]
    >>> [(x.reads, x.output) for x in steps.epilogue]  # scale the sum, and round it
    [((4, 2), 5)]
    >>> steps.accumulator, steps.result
    (4, 5)
    """

    inputs: tuple[Operand, ...]  # the first nodes: the operands, any scale, then each addend and its weight
    nodes: tuple[StageTensor, ...]  # one that was fused away keeps its place, and no step names it
    prologue: tuple[StageStep, ...]
    body: tuple[StageStep, ...]
    epilogue: tuple[StageStep, ...]
    accumulator: int  # the node that the body leaves for the epilogue
    result: int  # the node that is written out: the accumulator, if there is no epilogue
    counters: tuple[int, ...] = ()  # the nodes that are counters. A slice gives each its label's first index


def fused(parts: Sequence[StageStep], counters: Sequence[int] = ()) -> StageStep:
    """Return one step that computes these, and stores only the last one's result."""
    parts = [x for step in parts for x in step.parts or (step,)]
    made = {x.output for x in parts}
    read = {node for x in parts for node in x.operands}.difference(made)
    operands = sorted(read, key=lambda node: (node in counters, node))
    return StageStep(tuple(operands), parts[-1].output, action="fused", parts=tuple(parts))


def intermediate_dtype(network: Network, sources: Iterable[str]) -> str:
    """Return the dtype of an intermediate that is made from tensors of the dtypes `sources`.

    float16 is widened, since a partial result could overflow it. bfloat16 is kept for the tensor cores, which
    a semiring cannot use. Scaled steps are never in a half type. A product of real tensors stays real.
    """
    if network.dtype == "bfloat16" and network.is_ordinary and not (network.is_scaled or network.out_dtype):
        return network.dtype
    if network.dtype in HALF_TYPES:
        return "float32"
    return network.dtype if any(map(is_complex, sources)) else real(network.dtype)


class Draft:
    """A stage's steps while they are built and fused. Each step adds a node after the inputs."""

    def __init__(self, network: Network, epilogue: Epilogue, target: Target) -> None:
        self.network, self.epilogue, self.target = network, epilogue, target
        self.inputs: list[Operand] = []  # as in `StageSteps.inputs`
        self.nodes: list[StageTensor] = []
        # Each node's distinct labels: slowest first for an input, and for the others once they are laid out.
        self.labels: list[tuple[int, ...]] = []
        self.operands_of: dict[int, list[int]] = {}  # by the node that each step makes, in the steps' order
        self.blends: set[int] = set()  # the nodes whose steps have been fused into a `Blend`
        for operand, term in zip(network.operands, network.terms):
            self._add_input(operand, term)
        # The nodes of the scale, and of each addend and its weight.
        self.scale = None if epilogue.scale is None else self._add_input(epilogue.scale, ())
        self.addends = [
            (self._add_input(addend, network.broadcast_axes(addend.shape)), self._add_input(weight, ()))
            for addend, weight in epilogue.added
        ]
        self.counters = [self.add_node(StageTensor((label,), COUNTER)) for label in network.counters]

    def _add_input(self, operand: Operand, term: Axes) -> int:
        self.inputs.append(operand)
        self.nodes.append(StageTensor(term, operand.dtype, operand.conjugate))
        self.labels.append(labels_of(operand.in_memory_order(term)))
        return len(self.nodes) - 1

    def add_node(self, node: StageTensor) -> int:
        self.nodes.append(node)
        self.labels.append(labels_of(node.axes))
        return len(self.nodes) - 1

    def replace_node(self, number: int, node: StageTensor) -> None:
        self.nodes[number] = node
        self.labels[number] = labels_of(node.axes)

    def add_step(self, operands: list[int], labels: tuple[int, ...], dtype: str = "") -> int:
        """Add a step, and return the node that it makes."""
        dtype = dtype or intermediate_dtype(self.network, (self.nodes[x].dtype for x in operands))
        node = self.add_node(StageTensor(labels, dtype))
        self.operands_of[node] = operands
        return node

    def size(self, labels: Iterable[int]) -> int:
        return prod([self.network.extents[label] for label in labels])

    def kernel(self, operands: Sequence[int], node: int) -> str:
        """Return the kind of kernel that would make `node` from the first two of these operands."""
        a, b = set(self.labels[operands[0]]), set(self.labels[operands[1]])
        summed = (a & b) - set(self.labels[node])
        m, n, k = map(self.size, (a - b, b - a, summed))
        return kernel_for_shape(m, n, k, priced_as(self.network, self.nodes[node].dtype))


def lay_out(draft: Draft, root: int, final: StageTensor) -> None:
    """Choose each intermediate's order of labels in memory, slowest first. The root becomes `final`."""
    reader_of = {operand: node for node, operands in draft.operands_of.items() for operand in operands}
    for node in draft.operands_of:
        if node != root:
            axes = _layout(draft, node, reader_of[node])
            draft.replace_node(node, draft.nodes[node]._replace(axes=tuple(axes)))
    draft.replace_node(root, final)


def _layout(draft: Draft, node: int, reader: int) -> list[int]:
    """Return the layout that suits a node's reader, if the step that writes it can coalesce its stores."""
    operands, kept = draft.operands_of[node], set(draft.labels[node])
    first = draft.labels[operands[0]]
    second = draft.labels[operands[1]] if len(operands) > 1 else ()
    right = [label for label in second if label not in first and label in kept]
    if not second or draft.kernel(operands, node) == "multiply_sum":
        # This kernel streams through its first operand, so the result follows that.
        return right + [label for label in first if label in kept]

    batch = [label for label in first if label in second and label in kept]
    left = [label for label in first if label not in second]
    # The columns are fastest, unless they are too few for a run.
    natural = batch + (left + right if draft.size(right) >= _RUN else right + left)
    added = [label for label in draft.labels[node] if label not in natural]  # by a blend's weights
    natural = added + natural

    pair = draft.operands_of[reader][:2]
    if node not in pair or len(pair) < 2 or draft.kernel(pair, reader) != "matmul":
        return natural
    partner = pair[1] if node == pair[0] else pair[0]
    suited = _for_matmul(natural, draft.labels[partner], draft.labels[reader])
    return suited if _stores_coalesce(draft, suited, left, right) else natural


def _for_matmul(labels: list[int], partner: tuple[int, ...], result: tuple[int, ...]) -> list[int]:
    """Return the layout that a matmul reads best: batch, free, then summed in the partner's order."""
    batch = [label for label in labels if label in result and label in partner]
    free = [label for label in labels if label in result and label not in partner]
    summed = [label for label in labels if label not in result]
    return batch + free + sorted(summed, key=partner.index)


def _stores_coalesce(draft: Draft, layout: list[int], left: list[int], right: list[int]) -> bool:
    """Return whether a layout's fastest labels all come from one side of the product that writes it."""
    run: list[int] = []  # fastest first
    for label in reversed(layout):
        run.append(label)
        if draft.size(run) >= _RUN:
            break
    # The smaller operand can be packed in any order, but the larger is best read as it lies.
    if set(run) <= set(right):
        return True
    return set(run) <= set(left) and run[0] == left[-1]
