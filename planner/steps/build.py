"""An order of pairs to steps: lone sums, fused scalings, and each intermediate's dtype and layout."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from ..cost import kernel_for
from ..dtypes import HALVES, accumulator, is_complex, real
from ..language.network import Axes, Network, Operand, labels_of

MAX_OPERANDS_PER_STEP = 4
_RUN = 16  # contiguous elements that fill a memory sector or two


class Node(NamedTuple):
    """A tensor: an input, an intermediate or the result."""

    axes: Axes  # slowest first, except that an input has its array's own axes
    dtype: str
    conjugate: bool = False


class Step(NamedTuple):
    """`output = addend + product of the operands`, summed. With no operands it zeroes the whole output."""

    operands: tuple[int, ...]
    output: int
    addend: int | None = None

    @property
    def reads(self) -> tuple[int, ...]:
        return self.operands if self.addend is None else (*self.operands, self.addend)


class Steps(NamedTuple):
    """The body runs for each slice. The opening and the closing run for each block of the output."""

    inputs: tuple[Operand, ...]  # the first nodes: the operands, any scale, then each addend and its weight
    nodes: tuple[Node, ...]
    opening: tuple[Step, ...]
    body: tuple[Step, ...]
    closing: tuple[Step, ...]
    total: int  # what the body leaves for the closing
    result: int


def intermediate_dtype(network: Network, sources: Iterable[str]) -> str:
    """float16 can overflow on the way, and a product of reals has no imaginary half to store."""
    if network.dtype == "float16":
        return "float32"
    return network.dtype if any(map(is_complex, sources)) else real(network.dtype)


def build_steps(network: Network, pairs: Sequence[tuple[int, int]], total_dtype: str | None = None) -> Steps:
    """With `total_dtype`, slices of summed labels add up in a total of that type."""
    builder = _Builder(network)
    result = Node(network.output, network.dtype)
    root = builder.contract(pairs)
    labels = labels_of(network.output)
    direct = (
        not (network.scaled or network.addends)
        and len(builder.labels[root]) == len(network.output) - network.output.count(None)
        and (network.is_empty or is_complex(builder.nodes[root].dtype) == is_complex(network.dtype))
    )
    layout = tuple(label for label in labels if label in builder.labels[root])
    wide = Node(layout, accumulator(builder.nodes[root].dtype))
    body = builder.lay_out(root, result if direct and not total_dtype else wide)

    opening, total = [], root
    if total_dtype:
        total = builder.add(Node(layout, total_dtype))
        opening.append(Step((), total))
        body.append(Step((root,), total, addend=total))
    closing, last = [], total
    if not direct or builder.nodes[total].dtype != network.dtype:
        closing = builder.close(total, result)
        last = closing[-1].output
    else:
        builder.nodes[total] = result
    nodes = tuple(builder.nodes)
    return Steps(tuple(builder.inputs), nodes, tuple(opening), tuple(body), tuple(closing), total, last)


class _Builder:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.inputs = list(network.operands)
        terms = list(network.terms)
        if network.scaled:
            self.inputs.append(Operand((), accumulator(network.dtype), "scale"))
            terms.append(())
        for addend in network.addends:
            self.inputs += [addend, Operand((), accumulator(network.dtype), "weight")]
            axes = network.output[len(network.output) - len(addend.shape) :]
            terms += [tuple(None if size == 1 else label for label, size in zip(axes, addend.shape)), ()]
        self.nodes = [Node(term, x.dtype, x.conjugate) for term, x in zip(terms, self.inputs)]
        # Each node's labels, slowest first once it is laid out.
        self.labels = [
            labels_of(tuple(t[axis] for axis in x.memory_order)) for t, x in zip(terms, self.inputs)
        ]
        self.made: dict[int, list[int]] = {}  # each intermediate's operands, in the order of the steps

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        self.labels.append(labels_of(node.axes))
        return len(self.nodes) - 1

    def step(self, operands: list[int], labels: Iterable[int], dtype: str = "") -> int:
        dtype = dtype or intermediate_dtype(self.network, (self.nodes[x].dtype for x in operands))
        node = self.add(Node(tuple(labels), dtype))
        self.made[node] = operands
        return node

    def size(self, labels: Iterable[int]) -> int:
        return prod(self.network.extents[label] for label in labels)

    def contract(self, pairs: Sequence[tuple[int, int]]) -> int:
        network = self.network
        if network.is_empty:
            return self.step([], labels_of(network.output))
        count = len(network.operands)
        uses = Counter(
            label for labels in (*self.labels[:count], labels_of(network.output)) for label in labels
        )

        def operand(index: int) -> int:
            node, labels = index, self.labels[index]
            if index in network.rounded:
                node = self.step([node], labels, network.dtype)
            shared = [label for label in labels if uses[label] > 1]
            alone = not pairs and node == index
            return self.step([node], shared) if alone or len(shared) < len(labels) else node

        results: list[int] = []
        for pair in pairs:
            both = [operand(x) if x < count else results[x - count] for x in pair]
            both.sort(key=lambda node: -self.size(self.labels[node]))
            labels = self.labels[both[0]] + self.labels[both[1]]
            uses.subtract(labels)
            kept = [label for label in labels_of(labels) if uses[label]]
            uses.update(kept)
            results.append(self.step(both, kept))
            self.fuse(results[-1])
        return results[-1] if pairs else operand(0)

    def is_scaling(self, node: int) -> bool:
        """Whether a step multiplies its first operand, element by element, by tensors no larger."""
        operands = self.made.get(node, [])
        labels = set(self.labels[node])
        return (
            len(operands) > 1
            and labels == set(self.labels[operands[0]])
            and all(labels.issuperset(self.labels[x]) for x in operands)
        )

    def fuse(self, node: int) -> None:
        """Merge a scaling into the step before or after it, which saves writing and reading a tensor."""
        for side in (0, 1):
            operands = self.made[node]
            earlier = self.made.get(operands[side], [])
            if self.is_scaling(operands[side]):
                fused = [*operands[:side], earlier[0], *operands[side + 1 :], *earlier[1:]]
            elif side == 0 and len(earlier) > 1 and self.is_scaling(node):
                fused = earlier + operands[1:]
            else:
                continue
            if len(fused) <= MAX_OPERANDS_PER_STEP and self.takes_factors(fused, node):
                del self.made[operands[side]]
                self.made[node] = fused

    def kernel(self, operands: list[int], node: int) -> str:
        a, b = (set(self.labels[x]) for x in operands[:2])
        sizes = self.size(a - b), self.size(b - a), self.size((a & b) - set(self.labels[node]))
        return kernel_for(*sizes, self.nodes[node].dtype)

    def takes_factors(self, operands: list[int], node: int) -> bool:
        kernel, kept = self.kernel(operands, node), set(self.labels[node])
        paired = any(is_complex(self.nodes[x].dtype) for x in operands[:2])
        # A product of reals has no imaginary half for a complex factor to fill.
        widened = is_complex(self.nodes[node].dtype) and not paired
        if kernel == "apply" or (kernel == "matmul" and widened):
            return False
        a, b = (set(self.labels[x]) for x in operands[:2])
        for factor in (set(self.labels[x]) for x in operands[2:]):
            if factor <= kept:
                continue
            if kernel == "matmul" and paired:  # its operands' loads are busy with the 2 x 2 blocks
                return False
            # A factor inside the sum is applied again each time that its operand is read.
            rereads = self.size(b - a if factor <= a else a - b)
            if rereads > (128 if kernel == "matmul" and self.network.dtype not in HALVES else 1):
                return False
        return True

    def lay_out(self, root: int, final: Node) -> list[Step]:
        reader = {operand: node for node, operands in self.made.items() for operand in operands}
        for node in self.made:
            self.nodes[node] = (
                final if node == root else self.nodes[node]._replace(axes=self.layout(node, reader[node]))
            )
            self.labels[node] = labels_of(self.nodes[node].axes)
        return [Step(tuple(operands), node) for node, operands in self.made.items()]

    def layout(self, node: int, reader: int) -> tuple[int, ...]:
        """Batch, free, summed for the step that reads it, if the step that writes it can coalesce that."""
        operands, kept = self.made[node], set(self.labels[node])
        first, second = self.labels[operands[0]], self.labels[operands[1]] if len(operands) > 1 else ()
        if not second or self.kernel(operands, node) == "multiply_sum":
            added = [label for label in second if label not in first]
            return (*added, *(label for label in first if label in kept))
        left = [label for label in first if label not in second]
        right = [label for label in second if label not in first]
        batch = [label for label in first if label in second and label in kept]
        natural = batch + (left + right if self.size(right) >= _RUN else right + left)

        pair = self.made[reader][:2]
        if node not in pair or len(pair) < 2 or self.kernel(pair, reader) != "matmul":
            return tuple(natural)
        other, after = self.labels[pair[1 - pair.index(node)]], self.labels[reader]
        suited = sorted(natural, key=lambda x: int(x not in other) if x in after else 2 + other.index(x))
        run: list[int] = []
        while len(run) < len(suited) and self.size(run) < _RUN:
            run.append(suited[-1 - len(run)])
        # The smaller operand can be packed in any order, but the larger is best read as it lies.
        coalesced = set(run) <= set(right) or (set(run) <= set(left) and run[0] == left[-1])
        return tuple(suited if coalesced else natural)

    def close(self, total: int, result: Node) -> list[Step]:
        """Scale, add, cast, and spread over the output's axes."""
        network, steps = self.network, []
        weighted: int | None = None  # the weighted addends so far
        for addend in range(len(self.inputs) - 2 * len(network.addends), len(self.inputs), 2):
            earlier, weight = weighted, addend + 1
            held = {*self.labels[addend], *(() if earlier is None else self.labels[earlier])}
            labels = tuple(label for label in labels_of(result.axes) if label in held)
            weighted = self.add(Node(labels, accumulator(network.dtype)))
            steps.append(Step((addend, weight), weighted, earlier))
        last = self.add(result)
        if len(labels_of(result.axes)) < len(result.axes) - result.axes.count(None):
            steps.append(Step((), last))
        steps.append(Step((total, len(network.operands)) if network.scaled else (total,), last, weighted))
        return steps
