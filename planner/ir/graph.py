"""What a job computes: named values, each of which is an input or the result of one node."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import DoesNotFit, OutOfRange
from .network import Network, Operand
from .ops import Contract


class Epilogue(NamedTuple):
    """`scale * block + weight * addend + ...`, applied to each block of a result before it is rounded."""

    scale: Operand | None = None  # a scalar, as each weight is
    added: tuple[tuple[Operand, Operand], ...] = ()  # each addend, which broadcasts, and its weight

    @property
    def is_empty(self) -> bool:
        return self.scale is None and not self.added

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The scale, if there is one, and then each addend and its weight."""
        return (*filter(None, [self.scale]), *(x for pair in self.added for x in pair))


NO_EPILOGUE = Epilogue()


class Node(NamedTuple):
    """An op, applied to named values."""

    name: str  # of the value that it makes
    op: Network
    reads: tuple[str, ...]  # a value for each of the op's operands, and then for each of the epilogue's
    path: object = None  # a contraction path to use instead of searching
    epilogue: Epilogue = NO_EPILOGUE


class Gradient(NamedTuple):
    """A request for the gradient of one input, as torch's autograd defines it."""

    name: str  # of the value that will hold it
    of: str  # the input's name
    dtype: str  # if this is real and the computation is not, the real part is taken


class Requirement(NamedTuple):
    """What a guard's scalar must meet, and the error if it does not. A NaN meets nothing."""

    message: str
    highest: int | None = 0
    lowest: int | None = None
    positions: int | None = None  # if the scalar is a subscript, its axis's size. The scalar ends the message

    @property
    def is_position(self) -> bool:
        return self.positions is not None

    def check(self, value: float) -> None:
        if (self.highest is None or value <= self.highest) and (self.lowest is None or value >= self.lowest):
            return
        if self.is_position:  # float64 holds it exactly up to 15 digits
            raise OutOfRange(f"{self.message} {value:.15g}")
        raise DoesNotFit(self.message)


class Graph(NamedTuple):
    """Nodes in an order in which they can run. Only what the outputs need is computed.

    An output that other nodes read is read back from where it was written, so it cannot go to a pipe.

    Gradients stay requests until the graph is planned, since the memory limit decides which intermediates
    they can share. `transforms/autodiff.py` then turns them into nodes.

    Twice a product of two matrices:

    >>> from triton_einsum.planner.ir.build import Arguments, einsum_graph
    >>> from triton_einsum.planner.language.binding import network_of
    >>> network = network_of("ij,jk", [Operand((2, 3), "float32"), Operand((3, 4), "float32")], "float32")
    >>> graph = einsum_graph(network, Arguments(network.operands, scale=Operand((), "float32")))
    >>> [(type(x.op).__name__, x.reads, x.name) for x in graph.nodes]
    [('Contract', ('operand 0', 'operand 1', 'scale'), 'result')]
    >>> graph.outputs, graph.arrays()["result"].shape
    (('result',), (2, 4))
    """

    inputs: tuple[tuple[str, Operand], ...]  # each with its name
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    # The float64 scalars among the outputs that show an integer's overflow, or a position out of range.
    guards: tuple[tuple[str, Requirement], ...] = ()
    gradients: tuple[Gradient, ...] = ()
    cotangents: tuple[tuple[str, str], ...] = ()  # each differentiated value, and the input that seeds it

    @property
    def network(self) -> Contract:
        """The einsum that the user wrote, in a graph that was made from an equation."""
        op = self.nodes[0].op
        assert isinstance(op, Contract)
        return op

    def arrays(self) -> dict[str, Operand]:
        """Return every value's shape and dtype, by its name."""
        arrays = dict(self.inputs)
        for node in self.nodes:
            arrays[node.name] = node.op.result._replace(name=node.name)
        for name, of, dtype in self.gradients:
            arrays[name] = Operand(arrays[of].shape, dtype, name)
        return arrays

    def with_path(self, path: object) -> "Graph":
        """Return the graph with this contraction path for each einsum. None changes nothing."""
        if path is None:
            return self
        return self._replace(nodes=tuple(x._replace(path=path) if x.op.has_path else x for x in self.nodes))

    def require_fit(self, scalar_of: Callable[[str], float]) -> None:
        """Raise the error of the first guard that has failed. `scalar_of` reads an output after a run."""
        for output, requirement in self.guards:
            requirement.check(scalar_of(output))


def needed_nodes(nodes: Sequence[Node], outputs: Iterable[str]) -> tuple[Node, ...]:
    """Return the nodes that the outputs depend on, which is dead-code elimination."""
    needed = set(outputs)
    for node in reversed(nodes):
        if node.name in needed:
            needed.update(node.reads)
    return tuple([x for x in nodes if x.name in needed])


def subgraph(nodes: Sequence[Node], outputs: Sequence[str], arrays: Mapping[str, Operand]) -> Graph:
    """Return the graph of these nodes alone. Its inputs are the values of `arrays` that they read."""
    made = {x.name for x in nodes}
    read = dict.fromkeys(name for x in nodes for name in x.reads if name not in made)
    return Graph(tuple([(name, arrays[name]) for name in read]), tuple(nodes), tuple(outputs))
