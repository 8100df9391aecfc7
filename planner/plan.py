"""Plans a graph: each node's contraction path and slices, and where the values between nodes lie."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from .einsum_plan import EinsumPlan, TooLarge, plan_einsum
from .fusion import is_large
from .ir.graph import Graph, Node, needed_nodes
from .ir.region import Region
from .memory.stage import Stage
from .options import Options

if TYPE_CHECKING:
    from .fusion.search import Fusion
    from .memory.placement import LiveRange
    from .transforms.decompose import SavedActivations


class PlannedNode(NamedTuple):
    """One node of a graph, with its plan."""

    node: Node
    plan: EinsumPlan
    held_bytes: int = 0  # of the kept values that are live while it runs
    overwrites: str | None = None  # a kept value whose memory becomes its result's
    shared_bytes: int = 0  # the part of `held_bytes` that its own plan counts too

    @property
    def other_bytes(self) -> int:
        """The bytes that are live beside its own plan's tensors."""
        return self.held_bytes - self.shared_bytes


class PlacedStage(NamedTuple):
    """A stage, with the names of the graph's values that it reads and makes."""

    stage: Stage
    reads: tuple[str, ...]  # a value for each of the stage's inputs
    makes: str
    memory_limit: int | None  # bytes that the kept values leave it
    overwrites: str | None = None  # as in `PlannedNode`


class GraphPlan(NamedTuple):
    """Every decision about a graph.

    Here both gradients of a product read the cotangent, so it stays on the device:

    >>> from triton_einsum.planner.ir.build import einsum_graph, with_gradients
    >>> from triton_einsum.planner.ir.network import Operand
    >>> from triton_einsum.planner.language.binding import network_of
    >>> matrix = Operand((8, 8), "float32")
    >>> graph = einsum_graph(network_of("ij,jk->ik", [matrix] * 2, "float32"))
    >>> graph = with_gradients(graph, "result", ["operand 0", "operand 1"], matrix, "float32")
    >>> plan = make_plan(graph, Options(memory_limit=4096))
    >>> for stage, reads, makes, limit, _ in plan.stages:
    ...     print(stage.network, reads, makes, limit)
    ik,jk->ij ('cotangent', 'operand 1') gradient 0 3840
    ij,ik->jk ('operand 0', 'cotangent') gradient 1 3840
    >>> plan.kept
    frozenset({'cotangent'})
    """

    graph: Graph
    parts: tuple[PlannedNode, ...]  # in the order in which they run
    memory_limit: int | None  # bytes; kernels get what the tensors leave as scratch
    # The intermediates that each einsum saves for the backward pass.
    activations: Mapping[str, "SavedActivations"]
    kept: frozenset[str] = frozenset()  # the values that stay on the device between stages
    fused_within: int | None = None  # the memory limit under which `with_fused_indexing` rewrote it
    fusions: tuple["Fusion", ...] = ()

    @property
    def stages(self) -> tuple[PlacedStage, ...]:
        return tuple(stage for part in self.parts for stage in _placed_stages(part, self.memory_limit))

    @property
    def only(self) -> EinsumPlan:
        """The plan of the graph's only node."""
        (part,) = self.parts
        return part.plan._replace(memory_limit=self.memory_limit)

    @property
    def peak_bytes(self) -> int:
        """The most bytes of tensors live at once."""
        return max(x.other_bytes + x.plan.peak_bytes for x in self.parts)

    @property
    def disk_bytes(self) -> int:
        """The most bytes of temporary files that exist at once."""
        stages, in_place = self.stages, self.kept.union(self.graph.outputs)
        last_reader = {name: x.makes for x in stages for name in x.reads}
        files: dict[str, int] = {}
        most = 0
        for stage, reads, makes, _, _ in stages:
            if makes not in in_place:
                files[makes] = stage.network.result.bytes
                most = max(most, sum(files.values()))
            for name in (x for x in reads if last_reader[x] == makes):
                files.pop(name, None)
        return most

    @property
    def slices(self) -> int:
        return sum(x.plan.slices for x in self.parts)

    def within(self, memory_limit: int | None) -> "GraphPlan":
        """Return the same plan, with its kernels' scratch taken from another limit."""
        return self._replace(memory_limit=memory_limit)

    def spread(self, slices: int) -> "GraphPlan":
        """Return the plan with about `slices` slices in each stage, where that is not wasteful."""
        assert not self.kept  # checkpoints and clusters need every value in a file
        return self._replace(parts=tuple(x._replace(plan=x.plan.spread(slices)) for x in self.parts))


def _placed_stages(part: PlannedNode, limit: int | None) -> Iterator[PlacedStage]:
    """Yield a node's stages, with a name for each intermediate that they hand on."""
    node, plan, held_bytes, overwrites, _ = part
    count = len(node.op.operands)
    names = dict(enumerate(node.reads[:count]))  # by the tree's node
    room = None if limit is None else limit - held_bytes
    *earlier, last = plan.stages
    for inputs, root, stage in earlier:
        names[root] = f"stage {root} of {node.name}"
        yield PlacedStage(stage, tuple(names[x] for x in inputs), names[root], room)
    reads = (*(names[x] for x in last.inputs), *node.reads[count:])
    yield PlacedStage(last.stage, reads, node.name, room, overwrites)


def make_plan(graph: Graph, options: Options, in_files: bool = False) -> GraphPlan:
    """Plan a graph. With `in_files`, no value stays on the device, as checkpoints and clusters need."""
    return _plan(graph.with_path(options.path), options, in_files)._replace(fused_within=options.memory_limit)


def _plan(graph: Graph, options: Options, in_files: bool) -> GraphPlan:
    activations = _activations(graph, options)
    nodes = lower(graph, activations, options.memory_limit)
    if len(nodes) > 1 and any(is_large(x.op, options.memory_limit) for x in nodes):
        from .fusion.search import choose_fusions, with_fusions  # most jobs are one einsum

        if fusions := choose_fusions(nodes, graph.outputs, options):
            with suppress(TooLarge):
                fused = with_fusions(nodes, graph.outputs, fusions)
                return _placed(graph, activations, fused, options, in_files)._replace(fusions=fusions)
    required = {
        x.name: activations[x.name] for x in graph.nodes if x.name in activations and not x.op.is_ordinary
    }
    if activations != required:  # where memory is short, no intermediate is saved for a gradient
        with suppress(TooLarge):
            return _placed(graph, activations, nodes, options, in_files)
        return _placed(graph, required, lower(graph, required, options.memory_limit), options, in_files=True)
    return _placed(graph, activations, nodes, options, in_files)


def _placed(
    graph: Graph,
    activations: Mapping[str, "SavedActivations"],
    nodes: Sequence[Node],
    options: Options,
    in_files: bool,
) -> GraphPlan:
    """Plan these nodes. Where memory is short, no value stays on the device."""
    if not in_files and (len(nodes) > 1 or isinstance(nodes[0].op, Region)):
        with suppress(TooLarge):
            return _keeping_values(graph, activations, nodes, options)
    return GraphPlan(graph, _parts(nodes, options), options.memory_limit, activations)


def lower(graph: Graph, activations: Mapping[str, "SavedActivations"], limit: int | None) -> tuple[Node, ...]:
    """Return the nodes to run, in order: those that the outputs need, with any backward pass."""
    nodes = graph.nodes
    if graph.gradients:
        from .transforms.autodiff import with_backward_pass  # few jobs have gradients
        from .transforms.decompose import decomposed

        nodes = with_backward_pass(decomposed(graph, activations))
    nodes = needed_nodes(nodes, graph.outputs)
    if not any(x.op.counters for x in nodes):
        return nodes
    from .transforms.indexing import with_fused_indexing

    return with_fused_indexing(nodes, graph.outputs, limit)


def _activations(graph: Graph, options: Options) -> dict[str, "SavedActivations"]:
    if not graph.gradients:
        return {}
    from .transforms.autodiff import dependents
    from .transforms.decompose import choose_all_activations

    return choose_all_activations(graph, dependents(graph.nodes, [x.of for x in graph.gradients]), options)


def _keeping_values(
    graph: Graph, activations: Mapping[str, "SavedActivations"], nodes: Sequence[Node], options: Options
) -> GraphPlan:
    from .memory.placement import keep_on_device  # most jobs are one einsum

    limit = options.memory_limit
    kept = keep_on_device(nodes, graph, limit)
    known: dict[object, EinsumPlan] = {}  # the graph of a large network's derivatives repeats a few ops

    def plan_node(node: Node, held: int) -> PlannedNode:
        key = node.op, node.epilogue, str(node.path), limit and held
        if key not in known:
            known[key] = _part(node, options, held).plan
        return PlannedNode(node, known[key], held)

    return with_kept_values(graph, activations, nodes, kept, limit, plan_node)


def with_kept_values(
    graph: Graph,
    activations: Mapping[str, "SavedActivations"],
    nodes: Sequence[Node],
    kept: Sequence["LiveRange"],
    limit: int | None,
    plan_node: Callable[[Node, int], PlannedNode],
) -> GraphPlan:
    """Return a plan in which `kept` stay on the device. `plan_node` is told how many bytes those hold."""
    from .memory.placement import held_bytes, overwritable

    kept_names = frozenset(x.name for x in kept)
    own_memory = kept_names.difference(dict(graph.inputs))
    last_reader = {x.name: nodes[x.last].name for x in kept if x.name in own_memory}
    held = held_bytes(kept, len(nodes))
    sizes = {x.name: x.bytes for x in kept}
    parts = []
    for node, size in zip(nodes, held):
        part = plan_node(node, size)
        if node.name in kept_names and part.plan.slices == 1:
            last_read = [name for name in node.reads if last_reader.get(name) == node.name]
            part = part._replace(overwrites=overwritable(node, last_read))
        parts.append(part._replace(shared_bytes=_counted_twice(part, sizes)))
    return GraphPlan(graph, tuple(parts), limit, activations, kept_names)


def _counted_twice(part: PlannedNode, kept_bytes: Mapping[str, int]) -> int:
    """Return the kept bytes that a node's own peak is certain to include.

    That is known only for a single unsliced step, which holds all its tensors at once.
    """
    if part.plan.slices > 1 or len(part.plan.stages[0].stage.order) > 1 or part.node.op.is_empty:
        return 0
    names = [*part.node.reads, part.node.name, *filter(None, [part.overwrites])]
    in_part = {name for name, x in zip(part.node.reads, part.node.op.operands) if x.window}
    return sum(kept_bytes.get(name, 0) for name in names if name not in in_part)


def _parts(nodes: Sequence[Node], options: Options) -> tuple[PlannedNode, ...]:
    """Plan each node with nothing kept on the device. An error names a limit that would suit them all."""
    parts, errors = [], []
    for node in nodes:
        try:
            parts.append(_part(node, options, held_bytes=0))
        except TooLarge as error:
            errors.append(error)
    if errors:
        raise max(errors, key=lambda x: x.least)
    return tuple(parts)


def _part(node: Node, options: Options, held_bytes: int) -> PlannedNode:
    limit = None if options.memory_limit is None else options.memory_limit - held_bytes
    own = options._replace(path=node.path, memory_limit=limit)
    return PlannedNode(node, plan_einsum(node.op, own, node.epilogue), held_bytes)
