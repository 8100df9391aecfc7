"""Decomposes an einsum whose exponent is stripped into plain pairs, which have derivatives and take a batch.

Each operand and each pair's result is divided by a power of two that the derivatives take for a constant. So
the exponent has no gradient, and the mantissa has that of the whole value, divided by `10**exponent`.
"""

from math import inf, log, log10

from ..dtypes import accumulator, is_complex, real
from ..einsum_plan import cheapest_tree
from ..ir.build import RESULT
from ..ir.expr import ExprBuilder
from ..ir.graph import Graph, Node
from ..ir.network import Axes, Network, Operand
from ..ir.ops import Contract, MapReduce, copy_of
from ..options import Options
from ..steps.scaled import narrows, working_dtype
from .decompose import subtrees
from .exponent import EXPONENT

# A cast to an integer truncates. With this added, every binary exponent is positive, so it rounds down.
_EXPONENT_OFFSET = 2000
_SCALAR = Operand((), "float64")


def rescaled(graph: Graph, options: Options) -> Graph:
    """Return a graph from `stripped` as `Contract`s and `MapReduce`s, with the same inputs and outputs."""
    scaled = graph.nodes[0]
    # A half is rounded to at the end.
    einsum = scaled.op.as_kind(Contract, dtype=accumulator(scaled.op.dtype))
    builder = _RescalingBuilder(graph, einsum)
    tree = cheapest_tree(einsum, options)
    values = {i: builder.normalised(*pair) for i, pair in enumerate(zip(scaled.reads, einsum.terms))}
    intermediates = () if einsum.is_empty else tree.internal_nodes[:-1]
    for op, _, inputs, root in subtrees(einsum, tree.pairs, intermediates):
        product = builder.add(f"product {root}", op, *[values.pop(x) for x in inputs])
        result = values[root] = builder.normalised(product, op.output)
    for scale in scaled.reads[len(einsum.operands) :]:
        op = einsum.replace(terms=(einsum.output, ()))
        product = builder.add("scaled product", op, result, builder.normalised(scale, ()))
        result = builder.normalised(product, op.output)
    builder.add(RESULT, copy_of(builder.arrays[result], scaled.op.dtype), result)
    ops = ExprBuilder()
    decimal = ops.apply("multiply", "float64", ops.read(0, "float64"), ops.number(log10(2), "float64"))
    builder.add_scalar(EXPONENT, ops, decimal, builder.exponents[-1])
    return graph._replace(nodes=tuple(builder.nodes))


class _RescalingBuilder:
    """Collects the nodes, and keeps a running sum of the binary exponents that they divide by."""

    def __init__(self, graph: Graph, einsum: Network) -> None:
        self._einsum = einsum
        self.arrays = dict(graph.inputs)
        self.nodes: list[Node] = []
        self.exponents: list[str] = []  # the scalar that holds the sum, after each tensor so far

    def add(self, name: str, op: Network, *reads: str) -> str:
        op = op.replace(operands=tuple(self.arrays[x] for x in reads)).renumbered()
        self.nodes.append(Node(name, op, reads))
        self.arrays[name] = op.result._replace(name=name)
        return name

    def add_scalar(self, name: str, ops: ExprBuilder, value: int, *reads: str) -> str:
        terms = ((),) * len(reads)
        return self.add(
            name, copy_of(_SCALAR, "float64").as_kind(MapReduce, terms=terms, expr=ops.expr(value)), *reads
        )

    def normalised(self, name: str, axes: Axes) -> str:
        """Add the nodes that bring a tensor's largest finite number into [1, 2), and return the last one.

        Where `axes` repeats a label, only the diagonal counts.
        """
        array, compute = self.arrays[name], self._einsum.dtype
        stored = working_dtype(array.dtype, compute)
        # Scaled first, or the cast overflows.
        dtype = array.dtype if narrows(array.dtype, compute) else stored
        largest = self._largest(name, axes, dtype)

        # Two to the whole exponent may not be a normal number, so it is applied in two halves.
        ops, factors = ExprBuilder(), []
        exponent = _binary_exponent(ops)
        half = _truncated(ops, ops.apply("multiply", "float64", exponent, ops.number(0.5, "float64")))
        for number, part in enumerate([half, ops.apply("subtract", "float64", exponent, half)]):
            power = ops.apply(
                "power", "float64", ops.number(2, "float64"), ops.apply("negative", "float64", part)
            )
            factors.append(self.add_scalar(f"factor {number} of {name}", ops, power, largest))
        total = ops.apply("add", "float64", exponent, ops.read(1, "float64")) if self.exponents else exponent
        self.exponents.append(
            self.add_scalar(f"exponent up to {name}", ops, total, largest, *self.exponents[-1:])
        )

        ops = ExprBuilder()
        value = ops.read(0, dtype)
        for operand in (1, 2):
            value = ops.apply("multiply", dtype, value, ops.read(operand, dtype))
        copy = copy_of(array, stored)
        op = copy.as_kind(MapReduce, terms=(copy.output, (), ()), expr=ops.expr(ops.cast(value, stored)))
        return self.add(f"mantissa of {name}", op, name, *factors)

    def _largest(self, name: str, axes: Axes, dtype: str) -> str:
        """Add the node that finds the largest finite magnitude among a tensor's real numbers."""
        ops, own = ExprBuilder(), real(dtype)
        element, largest = ops.read(0, dtype), ops.number(0, own)
        for function in ("real", "imag") if is_complex(dtype) else ("real",):
            magnitude = ops.apply("abs", own, ops.apply(function, dtype, element))
            is_finite = ops.apply("greater", own, ops.number(inf, own), magnitude)
            largest = ops.apply(
                "maximum", own, largest, ops.apply("where", own, is_finite, magnitude, largest)
            )
        expr = ops.expr(largest, "max")
        op = self._einsum.as_kind(
            MapReduce, terms=(axes,), output=(), dtype=own, expr=expr, detached=frozenset([0])
        )
        return self.add(f"largest of {name}", op, name)


def _binary_exponent(ops: ExprBuilder) -> int:
    """Return floor(log2(x)) of operand 0, or 0 if that is not positive.

    The logarithm may be off in its last place, so it is rounded to the nearest integer and then corrected.
    """

    def do(function: str, *arguments: int) -> int:
        return ops.apply(function, "float64", *arguments)

    def number(value: float) -> int:
        return ops.number(value, "float64")

    x = ops.read(0, "float64")
    x = do("where", do("greater", x, number(0)), x, number(1))
    shifted = do("add", do("divide", do("log", x), number(log(2))), number(_EXPONENT_OFFSET + 0.5))
    nearest = do("subtract", _truncated(ops, shifted), number(_EXPONENT_OFFSET))
    return do("subtract", nearest, do("greater", do("power", number(2), nearest), x))


def _truncated(ops: ExprBuilder, position: int) -> int:
    return ops.cast(ops.cast(position, "int32"), "float64")
