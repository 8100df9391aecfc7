"""What a Python call computes, and the one cache that takes a call and its arrays' layouts to launches."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, Protocol

from ._settings import Settings, computing_dtype
from ._torch_dtypes import has_lone_sum, may_widen, summed_alone, torch_dtype
from .planner.dtypes import HALF_TYPES, is_integral
from .planner.errors import EinsumError
from .planner.fork_safety import cached_property
from .planner.fusion import is_large
from .planner.ir.build import RESULT, Arguments
from .planner.ir.expr import SEMIRINGS
from .planner.ir.graph import Graph, Node
from .planner.ir.network import Operand
from .planner.ir.ops import Contract
from .planner.language.binding import network_of
from .planner.memory.stage import Layout
from .planner.options import KernelOptions, Options
from .planner.promotion import result_dtype
from .runtime.arguments import bind_equation
from .runtime.devices.base import Device
from .runtime.devices.sequence import KernelCallable
from .runtime.execute.resizable import ArrayLayout, ResizableStep
from .runtime.executor import prepare_in_place
from .runtime.semirings import limits_operands

Sizes = tuple[int, ...]  # the shapes of a `GraphCall`'s `shaped` values, end to end

_BOUND_CALLS = 2048  # that the cache holds. Not measured.


class EinsumCall(NamedTuple):
    """A call of `einsum`, apart from its arrays. It serves arrays of any shapes that fit the equation."""

    equation: str
    settings: Settings
    dtype: str | None = None  # to compute in; by default the operands' promoted dtype
    torch_dtypes: bool = False  # whether they promote as in `torch.einsum`, and not as in NumPy
    places: Arguments[int] | None = None  # of a scale, addends and weights among the arrays, if there are any

    @property
    def options(self) -> Options:
        return self.settings.options

    def bind(self, arrays: Sequence[Operand], sizes: Sizes = ()) -> Graph:
        """Return the graph for these arrays, whose sizes may be torch's symbols."""
        _, words, semiring, strip_exponent, out_dtype, unrounded = self.settings
        arguments = Arguments(tuple(arrays)) if self.places is None else self.places.map(arrays.__getitem__)
        dtype = self._dtype_for(arrays)
        # Torch sums integers before it rounds.
        if dtype in HALF_TYPES and self.torch_dtypes and not self.dtype:
            unrounded += tuple(summed_alone(network_of(self.equation, arrays, dtype, words)))
        return bind_equation(
            self.equation, words, arguments, dtype, semiring, strip_exponent, unrounded, out_dtype
        )

    def general(self, arrays: Sequence[Operand], sizes: Sizes = ()) -> Graph:
        """Return a graph with a label on every axis, which `rebound` can bind to arrays of any sizes.

        It has these arrays' sizes, but at least 2, so that its contraction path suits them.
        """
        dtype = self.bind(arrays).network.dtype  # this also refuses arrays that do not fit
        # A size of 1 can change an integer result's dtype.
        call = self._replace(dtype=dtype) if is_integral(dtype) else self
        (_, op, _, _, epilogue), *_ = call.bind([x._replace(shape=(2,) * len(x.shape)) for x in arrays]).nodes
        terms = [*op.terms, *(op.broadcast_axes(x.shape) for x in epilogue.operands)]
        extents: dict[int | None, int] = {}
        for term, array in zip(terms, arrays):
            for label, size in zip(term, array.shape):
                extents[label] = max(size, extents.get(label, 2))
        return call.bind(
            [x._replace(shape=tuple(map(extents.__getitem__, y))) for x, y in zip(arrays, terms)]
        )

    def _dtype_for(self, operands: Sequence[Operand]) -> str:
        if self.dtype:
            return self.dtype
        names = [x.dtype for x in operands]
        if not self.torch_dtypes:
            return computing_dtype(
                result_dtype(names), False, self.settings.semiring, self.settings.out_dtype
            )
        shapes = [x.shape for x in operands]
        return torch_dtype(
            names, may_widen(names) and has_lone_sum(self.equation, shapes, self.settings.words)
        )


class GraphCall:
    """A call of a graph that a program or a transform has made. It is hashed by identity, which is fast.

    The graph's own sizes are examples: it serves any arrays that fit its labels. A call also gives the shape
    of each value in `shaped`, such as a gradient, whose operands do not tell it.
    """

    def __init__(
        self, graph: Graph, options: Options, shaped: Sequence[str] = (), may_resize: bool = False
    ) -> None:
        """Wrap a graph. `may_resize` says that a trace will replay its nodes' calls on other sizes."""
        self.graph, self.shaped, self._may_resize = graph, tuple(shaped), may_resize
        self.options = options._replace(path=None, saved_plan=None)  # each node has its own path

    def bind(self, arrays: Sequence[Operand], sizes: Sizes = ()) -> Graph:
        from .planner.transforms.rebind import rebound  # a plain einsum does without

        return rebound(self.graph, arrays, self.shapes(sizes))

    def general(self, arrays: Sequence[Operand], sizes: Sizes = ()) -> Graph:
        """Return the graph as it was made, with every label that it has."""
        return self.graph

    def shapes(self, sizes: Sizes) -> dict[str, Sizes]:
        """Return the shape of each value in `shaped`."""
        rest: Iterator[int] = iter(sizes)
        return {name: tuple([next(rest) for _ in self._arrays[name].shape]) for name in self.shaped}

    @cached_property
    def _arrays(self) -> dict[str, Operand]:
        return self.graph.arrays()

    @cached_property
    def by_node(self) -> list["NodeCall"]:
        """A call for each node alone, or with the oversized values that it computes by blocks.

        Calls that differ only in their names are one, and so share their plans.
        """
        nodes, cones = {x.name: x for x in self.graph.nodes}, self._cones()
        needed, calls = set(self.graph.outputs), []
        for node in (x for x in reversed(self.graph.nodes) if x.name in needed or not cones):
            members = (
                [x for name, x in nodes.items() if name in cones[node.name]] if node.name in cones else []
            )
            calls.append(self._call_of([*members, node]))
            needed.update(calls[-1].reads)
        return calls[::-1]

    def _cones(self) -> dict[str, set[str]]:
        nodes = self.graph.nodes
        # The derivatives of a cone have the sizes of its values as constants.
        if self._may_resize or not any(is_large(x.op, self.options.memory_limit) for x in nodes):
            return {}
        from .planner.fusion.search import recomputed_values  # a small call does without

        return recomputed_values(nodes, self.graph.outputs, self.options)

    def _call_of(self, nodes: Sequence[Node]) -> "NodeCall":
        """Return the call that makes the last of these nodes."""
        made = {x.name: f"value {i}" for i, x in enumerate(nodes)} | {nodes[-1].name: RESULT}
        read = dict.fromkeys(name for x in nodes for name in x.reads if name not in made)
        own = {x: f"input {i}" for i, x in enumerate(read)} | made
        # A semiring's check of its operands names them in its error.
        shown = any(x.op.has_path and not x.op.is_ordinary for x in nodes)
        arrays = {x: self._arrays[x] if shown else self._arrays[x]._replace(name="") for x in own}
        renamed = []
        for name, op, reads, path, _ in nodes:
            operands = tuple(y.over(arrays[x]) for x, y in zip(reads, op.operands))
            op = op.renumbered()
            op = op.replace(operands=operands, names=tuple(map(str, range(len(op.names)))))
            renamed.append(Node(own[name], op, tuple(own[x] for x in reads), path))
        guards = tuple([(RESULT, x) for name, x in self.graph.guards if name == nodes[-1].name])
        graph = Graph(tuple((own[x], arrays[x]) for x in read), tuple(renamed), (RESULT,), guards)
        given = [x for x in own if x in self._shaped_set]
        return NodeCall(
            _shared(graph, self.options, tuple(own[x] for x in given)), list(read), given, nodes[-1].name
        )

    @cached_property
    def _shaped_set(self) -> set[str]:
        return set(self.shaped)


class NodeCall(NamedTuple):
    """The call that makes one value of a graph, and the graph's names for its inputs, `shaped` and output."""

    call: GraphCall
    reads: list[str]
    shaped: list[str]
    makes: str


_shared = lru_cache(_BOUND_CALLS)(GraphCall)

Call = EinsumCall | GraphCall


class Library(Protocol):
    """What `bind_call` needs to know of NumPy or of torch. A `place` says where arrays lie."""

    expected_runs: int  # of a call

    def __hash__(self) -> int: ...

    def describe(self, signature: Any, name: str) -> tuple[Operand, Layout]:
        """Return the operand and the layout of an array with this signature."""

    def split(self, signature: Any) -> tuple[Any, ArrayLayout]:
        """Return the signature of a like array whose sizes are at most 2, and this one's own layout."""

    def device(self, place: Any, name: str) -> Device:
        """Return the device that computes there. `name` is the one that the user asked for."""

    def allocator(self, array: Operand, place: Any, zeroed: bool) -> Callable[[], Any]:
        """Return a function that makes a new contiguous array."""


class BoundCall(NamedTuple):
    """A call for arrays of one layout on one device, which only allocates its results and launches."""

    graph: Graph  # for its names, dtypes and guards. Its sizes may be another call's
    run: KernelCallable  # takes the address of each input, and then of each output
    allocators: tuple[Callable[[], Any], ...]  # of the outputs
    checked: Contract | None  # an einsum whose semiring is right only for some values of its operands


@lru_cache(_BOUND_CALLS)
def bind_call(
    call: Call, sizes: Sizes, signatures: tuple[Any, ...], place: Any, library: Library
) -> BoundCall:
    """Plan and prepare a call on arrays that lie on the device. `signatures` has their shapes and layouts."""
    if (
        isinstance(call, EinsumCall)
        and len(signatures) <= 2
        and (found := _resized(call, signatures, place, library))
    ):
        return found
    operands, layouts = zip(*(library.describe(x, f"operand {i}") for i, x in enumerate(signatures)))
    graph, options = call.bind(operands, sizes), call.options.repeated(library.expected_runs)
    executable, own_sizes = prepare_in_place(graph, options, library.device(place, options.device))
    arrays = graph.arrays()
    allocators = tuple(
        library.allocator(arrays[x], place, x in executable.needing_zeros) for x in graph.outputs
    )
    einsums = (x.op for x in graph.nodes if isinstance(x.op, Contract))
    checked = next((x for x in einsums if limits_operands(semiring_name(x), x.dtype)), None)
    return BoundCall(graph, executable.bind(layouts, own_sizes), allocators, checked)


def _resized(call: EinsumCall, signatures: tuple[Any, ...], place: Any, library: Library) -> BoundCall | None:
    """Bind an einsum of one step with no plan of its own. Return None for any other call, or for a misfit."""
    kinds, arrays = zip(*map(library.split, signatures))
    resizable, device, options, runs = _resizable(call, kinds, place, library)
    if not (resizable and (found := resizable.resized(arrays))):
        return None
    step, order, shape = found
    kernel_fn = device.kernel_fn(step, options, step.scratch_limit, runs)
    run = kernel_fn if order[0] == 0 else partial(_run_swapped, kernel_fn)
    allocator = library.allocator(Operand(tuple(shape), step.output.dtype), place, False)
    return BoundCall(resizable.graph, run, (allocator,), None)


def _run_swapped(kernel_fn: KernelCallable, addresses: Sequence[int]) -> object:
    return kernel_fn((addresses[1], addresses[0], addresses[2]))


@lru_cache(_BOUND_CALLS)
def _resizable(
    call: EinsumCall, kinds: tuple[Any, ...], place: Any, library: Library
) -> tuple[ResizableStep | None, Device, KernelOptions, float]:
    options = call.options.repeated(library.expected_runs)
    operands = [library.describe(x, f"operand {i}")[0] for i, x in enumerate(kinds)]
    try:
        found = ResizableStep.of(call.bind(operands), options)
    except EinsumError:  # which the caller meets again, with the true shapes in its message
        found = None
    return found, library.device(place, options.device), options.for_kernels, options.expected_runs


def semiring_name(einsum: Contract) -> str | None:
    return next((name for name, x in SEMIRINGS.items() if x == einsum.semiring), None)
