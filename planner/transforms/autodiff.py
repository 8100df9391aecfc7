"""Reverse and forward derivatives of a graph, as more nodes. The graph must be from `decomposed`.

Saved plans and checkpoints store the names and the order of an einsum's backward nodes, so those are fixed.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ..dtypes import accumulator, is_integral
from ..ir.expr import ExprBuilder
from ..ir.fold import fold_through
from ..ir.graph import Gradient, Graph, Node
from ..ir.network import Derivative, Network, Operand, labels_of
from ..ir.ops import MapReduce, copy_of

_MOST_SUMMANDS = 24  # of one node: a kernel has 4 KiB of parameters


class Derived(NamedTuple):
    """The nodes that compute some derivatives. They read the graph's values and the seeds."""

    nodes: tuple[Node, ...]
    arrays: dict[str, Operand]  # every value, old or new
    like: dict[str, str]  # for each node whose operands may not tell its shape, a value that has that shape


def differentiable_reads(node: Node) -> list[tuple[int, str]]:
    """Return the position and the name of each value by which the node has a derivative."""
    return [(i, node.reads[i]) for i in node.op.differentiable]


def dependents(nodes: Iterable[Node], sources: Collection[str]) -> set[str]:
    """Return the sources, and the values that have a derivative by one of them."""
    active = set(sources)
    for node in nodes:
        if any(name in active for _, name in differentiable_reads(node)):
            active.add(node.name)
    return active


def saved_values(graph: Graph, sources: Collection[str]) -> list[str]:
    """Return the values that the backward pass for these inputs reads, node by node.

    A value that two nodes read is listed twice, just as if each node were differentiated by itself.
    """
    active, saved = dependents(graph.nodes, sources), []
    for node in graph.nodes:
        op, names = node.op, [*node.reads, None, node.name, None]  # as `Derivative` counts them
        varying = [index for index, name in differentiable_reads(node) if name in active]
        # Two gradients of a product read all its operands.
        varying = varying[:2] if op.is_ordinary else varying
        read = {names[i] for x in varying for i in _differentiable(node).vjp(x, op.result, op.dtype).reads}
        saved += [name for name in dict.fromkeys((*node.reads, node.name)) if name in read]
    return saved


def fresh_name(name: str, taken: Collection[str]) -> str:
    """Return a name that is not taken. A graph that is a derivative already may have the plain one."""
    while name in taken:
        name += "'"
    return name


def vjp(graph: Graph, cotangents: Mapping[str, tuple[str, Operand]], wanted: Sequence[Gradient]) -> Derived:
    """Return the backward pass. `cotangents` has the name and the array of each seeded value's cotangent.

    It makes each wanted gradient in turn, after the cotangents that it needs and earlier ones did not.
    A gradient is left out if no seeded value depends on its input.

    A chain of three matrices has one intermediate, whose cotangent serves two of the three gradients:

    >>> from triton_einsum.planner.ir.build import einsum_graph, with_gradients
    >>> from triton_einsum.planner.language.binding import network_of
    >>> from triton_einsum.planner.transforms.decompose import SavedActivations, decomposed
    >>> matrix = Operand((8, 8), "float32")
    >>> graph = einsum_graph(network_of("ab,bc,cd->ad", [matrix] * 3, "float32"))
    >>> graph = with_gradients(graph, "result", list(dict(graph.inputs)), matrix, "float32")
    >>> pairs = decomposed(graph, {"result": SavedActivations(pairs=((0, 1), (3, 2)), nodes=(3,))})
    >>> for x in vjp(pairs, {"result": ("cotangent", matrix)}, graph.gradients).nodes:
    ...     print(x.op, x.reads, x.name)
    cd,ad->ac ('operand 2', 'cotangent') cotangent at node 3 of result
    ac,bc->ab ('cotangent at node 3 of result', 'operand 1') gradient 0
    ab,ac->bc ('operand 0', 'cotangent at node 3 of result') gradient 1
    ad,ac->cd ('cotangent', 'node 3 of result') gradient 2
    """
    builder = _DerivativeBuilder(graph, dict(cotangents.values()))
    seeded = set(cotangents)  # grows to all the values that have a cotangent
    readers: dict[str, list[tuple[Node, int]]] = {}
    for node in reversed(graph.nodes):
        for index, name in differentiable_reads(node) if node.name in seeded else ():
            readers.setdefault(name, []).append((node, index))
            seeded.add(name)
    found = {name: seed for name, (seed, _) in cotangents.items() if name not in readers}

    def pull_back(value: str, name: str, dtype: str) -> str:
        """Add the nodes that sum a value's cotangent over its readers, and return the name of the sum."""
        seeds = [cotangents[value][0]] if value in cotangents else []
        is_single = len(seeds) + len(readers[value]) == 1
        own = dtype if is_single else accumulator(dtype)
        parts = []
        for number, (reader, index) in enumerate(readers[value]):
            part = name if is_single else f"part {number} of {name}"
            must_cast = is_single and value in inputs
            parts.append(builder.gradient(part, reader, index, found[reader.name], own, must_cast))
        return builder.total(name, parts + seeds, dtype) if parts != [name] else name

    inputs = dict(graph.inputs)
    for gradient in (x for x in wanted if x.of in readers):
        stack = [reader.name for reader, _ in readers[gradient.of]]  # a long chain is too deep to recurse
        while stack:
            if stack[-1] in found:
                stack.pop()
            elif lacking := [x.name for x, _ in readers[stack[-1]] if x.name not in found]:
                stack += lacking
            else:
                value = stack.pop()
                name = fresh_name(f"cotangent at {value}", builder.arrays)
                found[value] = pull_back(value, name, builder.arrays[value].dtype)
        pull_back(gradient.of, gradient.name, gradient.dtype)
    return builder.derived()


def with_backward_pass(graph: Graph) -> tuple[Node, ...]:
    """Return a graph's nodes, followed by those of the gradients that it asks for."""
    inputs = dict(graph.inputs)
    backward = vjp(graph, {of: (seed, inputs[seed]) for of, seed in graph.cotangents}, graph.gradients)
    zeros = []  # the gradients of inputs on which nothing depends
    for name, of, dtype in (x for x in graph.gradients if x.name not in backward.arrays):
        ops = ExprBuilder()
        expr = ops.expr(ops.number(0, dtype))
        zeros.append(Node(name, copy_of(inputs[of], dtype).as_kind(MapReduce, expr=expr), (of,)))
    return (*graph.nodes, *backward.nodes, *zeros)


def jvp(graph: Graph, tangents: Mapping[str, tuple[str, Operand]]) -> tuple[Derived, dict[str, str]]:
    """Return the nodes that push some inputs' tangents forward, and the name of each value's tangent."""
    builder = _DerivativeBuilder(graph, dict(tangents.values()))
    found = {name: seed for name, (seed, _) in tangents.items()}
    for node in graph.nodes:
        varying = [(index, found[name]) for index, name in differentiable_reads(node) if name in found]
        name, parts = fresh_name(f"tangent of {node.name}", builder.arrays), []
        for index, seed in varying:
            derivative = _differentiable(node).jvp(index, builder.arrays[seed])
            part = name if len(varying) == 1 else f"part {index} of {name}"
            parts.append(builder.derivative(part, node, seed, derivative, like=node.name))
        if parts:
            found[node.name] = name if parts == [name] else builder.total(name, parts, node.op.result.dtype)
    return builder.derived(), found


def _differentiable(node: Node) -> Network:
    assert not node.op.is_scaled and node.epilogue.is_empty
    return node.op


class _DerivativeBuilder:
    """Collects a derivative's nodes."""

    def __init__(self, graph: Graph, seeds: Mapping[str, Operand]) -> None:
        self.arrays = graph._replace(gradients=()).arrays() | dict(seeds)
        self._nodes: list[Node] = []
        self._like: dict[str, str] = {}
        self._weights: dict[str, str] = {}  # by the node whose weights they are

    def derived(self) -> Derived:
        return Derived(tuple(self._nodes), self.arrays, self._like)

    def gradient(self, name: str, of: Node, index: int, seed: str, dtype: str, must_cast: bool) -> str:
        """Add a node's gradient for the value that one operand reads, and return its name.

        With `must_cast`, a gradient that does not come out in `dtype` leaves `name` to its cast.
        """
        value, view = of.reads[index], of.op.operands[index]
        if of.op.masked and of.op.is_ordinary:
            of = self._without_unused_nans(of, index, seed)
        derivative = _differentiable(of).vjp(
            index, self.arrays[seed], accumulator(dtype) if view.window else dtype
        )
        if not view.window:
            is_uncast = must_cast and derivative.op.result.dtype != dtype
            return self.derivative(f"uncast {name}" if is_uncast else name, of, seed, derivative, like=value)
        unfolded = self.derivative(f"unfolded {name}", of, seed, derivative)
        fold = fold_through(view, dtype, self.arrays[unfolded])
        name = self._add(Node(fresh_name(name, self.arrays), fold, (unfolded,)))
        self._like[name] = value
        return name

    def _without_unused_nans(self, product: Node, index: int, seed: str) -> Node:
        """Return a product whose other factors have 0 for each inf or NaN that meets only cotangents of 0."""
        op, cotangent = product.op, self.arrays[seed]
        seed_axes = op.broadcast_axes(cotangent.shape)
        plain = {"rounded": frozenset(), "wide": False, "out_dtype": "", "masked": False}
        operands, terms, reads = list(op.operands), list(op.terms), list(product.reads)
        for other in (i for i, x in enumerate(operands) if i != index and not is_integral(x.dtype)):
            factor, term, dtype = operands[other], terms[other], operands[other].dtype
            shared = tuple(x for x in labels_of(seed_axes) if x in term)
            ops = ExprBuilder()
            given = accumulator(cotangent.dtype)
            is_used = ops.expr(ops.apply("not_equal", given, ops.read(0, given), ops.number(0, given)))
            used = op.as_kind(
                MapReduce,
                operands=(cotangent,),
                terms=(seed_axes,),
                output=shared,
                dtype="bool",
                expr=is_used,
                **plain,
            )
            used_name = self._add(
                Node(fresh_name(f"used of {product.name}", self.arrays), used.renumbered(), (seed,))
            )

            ops = ExprBuilder()
            element = ops.read(0, dtype)
            is_kept = ops.apply(
                "bitwise_or", "bool", ops.read(1, "bool"), ops.apply("isfinite", dtype, element)
            )
            expr = ops.expr(ops.apply("where", dtype, is_kept, element, ops.number(0, dtype)))
            terms[other] = labels_of(factor.in_memory_order(term))
            finite = op.as_kind(
                MapReduce,
                operands=(factor, used.result),
                terms=(term, shared),
                output=terms[other],
                dtype=dtype,
                expr=expr,
                **plain,
            )
            name = fresh_name(f"finite {reads[other]}", self.arrays)
            reads[other] = self._add(Node(name, finite.renumbered(), (reads[other], used_name)))
            operands[other] = self.arrays[name]
        return product._replace(
            op=op.replace(operands=tuple(operands), terms=tuple(terms)), reads=tuple(reads)
        )

    def derivative(
        self, name: str, of: Node, seed: str, derivative: Derivative, like: str | None = None
    ) -> str:
        """Add a derivative of a node, after the node's weights if it is the first to read them.

        It has the shape of the value `like`, or by default a fixed one.
        """
        names = [*of.reads, seed, of.name]
        if len(names) in derivative.reads:  # which stands for the weights
            if of.name not in self._weights and (weights := _differentiable(of).weights()):
                reads = tuple(names[i] for i in weights.reads)
                self._weights[of.name] = self._add(
                    Node(fresh_name(f"weights of {of.name}", self.arrays), weights.op, reads)
                )
            names.append(self._weights[of.name])
        name = self._add(
            Node(fresh_name(name, self.arrays), derivative.op, tuple(names[i] for i in derivative.reads))
        )
        self._like[name] = like or name
        return name

    def total(self, name: str, parts: Sequence[str], dtype: str) -> str:
        """Add the node that sums values of one shape, and casts the sum."""
        if len(parts) > _MOST_SUMMANDS:
            first = self.total(
                fresh_name(f"start of {name}", self.arrays), parts[:_MOST_SUMMANDS], accumulator(dtype)
            )
            return self.total(name, [first, *parts[_MOST_SUMMANDS:]], dtype)
        arrays = tuple(self.arrays[x] for x in parts)
        copy = copy_of(arrays[0], dtype)
        if len(parts) == 1:
            return self._add(Node(name, copy, tuple(parts)))
        ops = ExprBuilder()
        terms = [ops.read(i, dtype) for i in range(len(parts))]
        expr = ops.expr(reduce(lambda a, b: ops.apply("add", dtype, a, b), terms))
        axes = tuple(copy.broadcast_axes(x.shape) for x in arrays)
        op = copy.as_kind(MapReduce, operands=arrays, terms=axes, rounded=frozenset(), expr=expr)
        return self._add(Node(name, op, tuple(parts)))

    def _add(self, node: Node) -> str:
        self._nodes.append(node)
        self.arrays[node.name] = node.op.result._replace(name=node.name)
        return node.name
