"""Decides which nodes a differentiated call becomes, and so which intermediates its backward pass saves."""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from .._calls import Call, GraphCall, Sizes
from ..planner.einsum_plan import TooLarge, plan_einsum
from ..planner.ir.build import einsum_graph
from ..planner.ir.graph import Graph
from ..planner.ir.ops import Contract
from ..planner.options import Options
from ..planner.search.path import to_path
from ..planner.transforms.autodiff import dependents, saved_values
from ..planner.transforms.decompose import (
    SavedActivations,
    choose_activations,
    choose_all_activations,
    decomposed,
    saved_bytes,
    subtrees,
    with_ancestors,
)
from ..planner.transforms.rescale import rescaled
from ..runtime.execute.commands import MOST_ARENA_BYTES
from ..runtime.executor import plan_for
from .compute import Signature, operands_of

_REMEMBERED = 512  # calls. Not measured.


class Decomposition(NamedTuple):
    """The ways to record a call in autograd's graph."""

    parts: GraphCall | None  # whose nodes can be recorded one by one; none if the call is one node already
    # The same as one node. It also returns the saved intermediates, on which second derivatives depend.
    whole: Call | None
    is_small: bool = True  # whether `whole` costs less than the parts, and behaves as they do


@lru_cache(_REMEMBERED)
def decomposition(
    call: Call,
    signatures: tuple[Signature, ...],
    sizes: Sizes,
    wanted: tuple[int, ...],
    is_general: bool,
    may_resize: bool,
) -> Decomposition:
    """Decompose a call for the derivatives by the `wanted` inputs.

    With `is_general` every axis keeps a label. `may_resize` says that a trace will run on other sizes.
    """
    graph, options = (call.general if is_general else call.bind)(operands_of(signatures), sizes), call.options
    sources = [graph.inputs[i][0] for i in wanted]
    if graph.nodes[0].op.is_scaled:
        parts = rescaled(graph, options)
    else:
        graph = graph.with_path(options.path)
        activations, options = _activations(graph, sources, options, may_resize)
        parts = decomposed(graph, activations)
        if len(graph.nodes) == 1 and parts == graph:
            return Decomposition(None, call)
    parts = parts._replace(nodes=tuple(x._replace(op=x.op.renumbered()) for x in parts.nodes))
    shaped = call.shaped if isinstance(call, GraphCall) else ()
    inner = {x.name: x.op.result.bytes for x in parts.nodes if x.name not in parts.outputs}
    # One node would tie several outputs together, so that a backward pass from one freed what another needs.
    is_small = len(dependents(parts.nodes, sources).intersection(parts.outputs)) == 1
    is_small &= not options.memory_limit and sum(inner.values()) <= MOST_ARENA_BYTES
    if not (is_small or graph.guards):
        return Decomposition(GraphCall(parts, options, shaped, may_resize), None, is_small)
    saved = inner if graph.guards else set(saved_values(parts, sources))
    whole = parts._replace(outputs=(*parts.outputs, *(x for x in inner if x in saved)))
    return Decomposition(
        GraphCall(parts, options, shaped, may_resize), GraphCall(whole, options, shaped), is_small
    )


def _activations(
    graph: Graph, sources: Collection[str], options: Options, may_resize: bool
) -> tuple[dict[str, SavedActivations], Options]:
    """Return each einsum's saved activations, and the options for its subtrees.

    An einsum's saved intermediates count against its memory limit. Those of a program or a semiring do not.
    """
    active, ((name, op, reads, _, _), *others) = dependents(graph.nodes, sources), graph.nodes
    if others or not (options.memory_limit and isinstance(op, Contract) and op.is_ordinary):
        return choose_all_activations(
            graph, active, options._replace(memory_limit=None), has_run=True
        ), options
    # A contraction path is right for any sizes, but a limit that was met for one set of them is not.
    if may_resize or op.exchanged or len(op.operands) <= 2:
        return {}, options
    wanted = [i for i, x in enumerate(reads[: len(op.operands)]) if x in active]
    found = _activations_within_limit(op, wanted, options._replace(path=graph.nodes[0].path))
    return ({name: found[0]}, found[1]) if found else ({}, options)


def _activations_within_limit(
    einsum: Contract, wanted: Collection[int], options: Options
) -> tuple[SavedActivations, Options] | None:
    """Return activations of up to half of the limit, if the steps can be sliced to fit the rest."""
    plan = plan_for(einsum_graph(einsum), options).only
    tree, limit = plan.tree, plan.memory_limit
    saved = choose_activations(einsum, tree, wanted, limit)
    if saved is None or limit is None:
        return saved and (saved, options)
    limit -= sum(saved_bytes(einsum, tree, node) for node in saved.nodes)
    options, varying = (
        options._replace(path=None, saved_plan=None, memory_limit=limit),
        with_ancestors(tree, wanted),
    )
    try:
        for op, own_tree, inputs, _ in subtrees(einsum, *saved):
            assert isinstance(op, Contract)
            plan_einsum(op, options._replace(path=to_path(own_tree.pairs)))
            for index in (i for i, node in enumerate(inputs) if node in varying):
                plan_einsum(op.vjp(index, op.result, "float64").op, options)  # which no half type rounds
    except TooLarge:
        return None
    return saved, options
