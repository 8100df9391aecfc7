"""Size classes: graphs whose sizes are close share one plan, which is made for the largest of them.

A decoder's cache grows at every call, and a program takes far longer to plan than such a call takes to run.
A plan for larger sizes also runs smaller ones, as it runs the last slice of a loop. A class depends on the
sizes alone, so a call's plan never depends on the calls before it.
"""

from collections.abc import Collection, Iterable, Mapping
from math import prod

from .dtypes import is_integral
from .fusion import is_large
from .ir.graph import Graph, Node
from .ir.network import Network, Operand
from .options import Options
from .rounding import round_up
from .search.best_tree import EXACT_OPERANDS

# A size grows by less than an eighth, so only choices that are nearly tied can change. Sizes up to 16, and
# such common ones as 96, 224 and 768, do not grow.
_LEADING_BITS = 4
# An op with more points runs for about as long on an H200 as a small program takes to plan.
_MOST_POINTS = 1 << 42


def class_sizes(sizes: Iterable[int], fixed: Collection[int] = ()) -> dict[int, int]:
    """Return the size that stands for each of these. It is no smaller, and different sizes keep their order.

    >>> class_sizes([1, 12, 64, 62, 61, 100, 333, 1000], fixed=[333])
    {1000: 1024, 333: 333, 100: 104, 64: 64, 62: 63, 61: 62, 12: 12, 1: 1}
    """
    found: dict[int, int] = {}
    above = 0
    for size in sorted(set(sizes), reverse=True):
        rounded = size if size in fixed else round_up(size, 1 << max(size.bit_length() - _LEADING_BITS, 0))
        found[size] = above = min(rounded, above - 1) if above else rounded
    return found


def class_graph(graph: Graph, options: Options) -> tuple[Graph, dict[int, int]] | None:
    """Return the graph that stands for this one's class, and this one's size for each of that graph's.

    Return None if the graph needs a plan of its own. So does a single node: it has no fusions to search,
    and its contraction path depends on its sizes.
    """
    if options.memory_limit or options.saved_plan or graph.gradients:
        return None
    if len(graph.nodes) == 1 or not all(map(_can_grow, graph.nodes)):
        return None
    shapes = [*(x.shape for _, x in graph.inputs), *(x.op.extents for x in graph.nodes), (1,)]
    sizes = class_sizes((size for shape in shapes for size in shape), _searched_sizes(graph))
    inputs = tuple([(name, with_sizes(x, sizes)) for name, x in graph.inputs])
    nodes = tuple([Node(x.name, _grown(x.op, sizes), x.reads) for x in graph.nodes])
    if any(is_large(x.op, None) for x in nodes):
        from .fusion.search import oversized_values  # a small call does without

        # That is a threshold, so growing across it would change a choice that is far from tied.
        if oversized_values(nodes, graph.outputs, options) != oversized_values(
            graph.nodes, graph.outputs, options
        ):
            return None
    return graph._replace(inputs=inputs, nodes=nodes), {grown: own for own, grown in sizes.items()}


def with_sizes(array: Operand, sizes: Mapping[int, int]) -> Operand:
    return array._replace(shape=tuple([sizes[x] for x in array.shape]))


def _searched_sizes(graph: Graph) -> set[int]:
    """Return the sizes that an argmax may run along. Fusion knows one by its constant, the last index."""
    ops = (x.op for x in graph.nodes if x.op.reduction == "min" and is_integral(x.op.dtype))
    return {size for op in ops for label, size in enumerate(op.extents) if label not in op.output}


def _can_grow(node: Node) -> bool:
    """Return whether a node's sizes are only extents. Views and lookups compute positions from them."""
    op = node.op
    if op.lookups or op.is_scaled or any(x.window for x in op.operands) or not node.epilogue.is_empty:
        return False
    # A path that was given or is long to find belongs to the true sizes.
    if op.has_path and len(op.operands) > (2 if node.path else EXACT_OPERANDS):
        return False
    return 0 < prod(op.extents) <= _MOST_POINTS


def _grown(op: Network, sizes: Mapping[int, int]) -> Network:
    operands = tuple([with_sizes(x, sizes) for x in op.operands])
    return op.replace(operands=operands, extents=tuple([sizes[x] for x in op.extents]))
