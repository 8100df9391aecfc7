"""Plans as JSON. A saved plan holds only the decisions, from which the steps are built again.

    format, version            FORMAT and VERSION
    equation, operands, dtype  the graph's first op, which a job is checked against
    semiring, stripped         that op's semiring or null, and whether its exponent is stripped
    memory_limit               bytes, or null
    gradients                  the position of each input whose gradient is computed
    cuts                       by node, the `path` and the `nodes` of it that the backward pass saves
    fused_within               for a graph with gathers or scatters, the limit under which they were fused
    fusions                    if any node absorbs values: its `root`, `members`, `kind` and `blocked` labels
    kept                       the values that stay on the device between nodes
    path, stages               the decisions, if one node is all that runs and it is no gradient
    einsums                    otherwise, for each node: equation, operands, dtype, reads, path and stages

`program/saved.py` stores a program as several of these. Only this version is read here, so a change needs a
migration in `runtime/compat/plans.py`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .einsum_plan import EinsumPlan, assemble
from .errors import EinsumError
from .fusion.search import Fusion, with_fusions
from .ir.expr import SEMIRINGS
from .ir.graph import Graph, Node
from .ir.network import Network
from .ir.ops import Contract
from .plan import GraphPlan, PlannedNode, lower, with_kept_values
from .search.path import from_path, to_path
from .search.tree import Tree
from .text import plural, shorten, show_shape
from .transforms.decompose import SavedActivations

FORMAT, VERSION = "triton-einsum plan", 3
_ADVICE = "make a new plan for these inputs"


class PlanMismatch(Exception):
    """A saved plan is for another job. The message says for what, as in "3 operands, not 2"."""


def to_json(plan: GraphPlan) -> dict[str, Any]:
    """Return a plan as data for `json.dumps`."""
    first = plan.graph.nodes[0].op
    saved = {
        "format": FORMAT,
        "version": VERSION,
        **_signature(first),
        "semiring": _semiring(first),
        "stripped": first.is_scaled,
        "memory_limit": plan.memory_limit,
        "gradients": _gradients(plan.graph),
        "cuts": {name: {"path": to_path(x.pairs), "nodes": x.nodes} for name, x in plan.activations.items()},
        "kept": sorted(plan.kept),
    }
    if any(x.op.counters for x in plan.graph.nodes) or any(x.node.op.counters for x in plan.parts):
        saved["fused_within"] = plan.fused_within
    if plan.fusions:
        saved["fusions"] = [x._asdict() for x in plan.fusions]
    if len(plan.parts) == 1 and plan.parts[0].node.op == first and not plan.graph.gradients:
        return saved | _decisions(plan.parts[0].plan)
    einsums = [_signature(x.node.op) | {"reads": x.node.reads} | _decisions(x.plan) for x in plan.parts]
    return saved | {"einsums": einsums}


def _gradients(graph: Graph) -> list[int]:
    names = [name for name, _ in graph.inputs]
    return [names.index(x.of) for x in graph.gradients]


def _semiring(op: Network) -> str | None:
    return next(
        (name for name, x in SEMIRINGS.items() if isinstance(op, Contract) and x == op.semiring), None
    )


def _signature(op: Network) -> dict[str, Any]:
    """Return the fields that an op is checked against."""
    return {
        "equation": str(op),
        "operands": [{"shape": list(x.shape), "dtype": x.dtype} for x in op.operands],
        "dtype": op.dtype,
    }


def _decisions(plan: EinsumPlan) -> dict[str, Any]:
    names = plan.network.names
    stages = [
        {"root": root, "slices": [[names[label], chunk] for label, chunk in stage.slices]}
        for _, root, stage in plan.stages
    ]
    return {"path": plan.path, "stages": stages}


def from_json(
    saved: Any, graph: Graph, name: str, advice: str = _ADVICE, in_files: bool = False
) -> GraphPlan:
    """Return the saved plan, or raise an error if it was not made for this graph.

    `name` is that of its file, for messages. With `in_files`, no value stays on the device.
    """
    with parsing(saved, name, advice):
        if "program" in saved:
            raise PlanMismatch("a program, not an equation")
        return rebuild(saved, graph, in_files)


@contextmanager
def parsing(saved: Any, name: str, advice: str = _ADVICE) -> Iterator[None]:
    """Check a saved plan's format, and turn each failure to read it into one line for the user."""
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise EinsumError(f"{name} is not a saved plan; make one with `einsum plan --save`")
    version = saved.get("version")
    if type(version) is int and version > VERSION:
        raise EinsumError(
            f"{name} has plan format version {version}, and this release reads up to {VERSION}; "
            "upgrade triton-einsum"
        )
    if version != VERSION:
        raise EinsumError(f"{name} is damaged (it has no valid version); make a new plan")
    try:
        yield
    except PlanMismatch as mismatch:
        raise EinsumError(f"{name} was made for {mismatch}; {advice}") from None
    except EinsumError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise EinsumError(f"{name} is damaged ({type(error).__name__}: {error}); make a new plan") from None


def rebuild(saved: dict[str, Any], graph: Graph, in_files: bool = False) -> GraphPlan:
    """Build a graph's plan from its saved decisions. Call this inside `parsing`, which words its errors."""
    first = graph.nodes[0].op
    _require_signature(saved, first)
    if (semiring := saved["semiring"]) != _semiring(first):
        raise PlanMismatch(f"the semiring {semiring}" if semiring else "sums of products")
    if (stripped := saved["stripped"]) != first.is_scaled:
        raise PlanMismatch(f"a job {'with' if stripped else 'without'} --strip-exponent")
    if (gradients := saved["gradients"]) != _gradients(graph):
        raise PlanMismatch(f"the gradients for operands {gradients}" if gradients else "the einsum's result")
    limit = checked_limit(saved)
    ops = {x.name: x.op for x in graph.nodes}
    activations = {name: _activations_from(x, ops[name]) for name, x in saved["cuts"].items()}
    fused_within = saved.get("fused_within")
    nodes, entries = lower(graph, activations, fused_within), saved.get("einsums", [saved])
    fusions = tuple(
        Fusion(x["root"], tuple(x["members"]), x["kind"], tuple(x["blocked"]))
        for x in saved.get("fusions", ())
    )
    try:
        nodes = with_fusions(nodes, graph.outputs, fusions)
    except KeyError:
        raise PlanMismatch("other fused values") from None
    if len(entries) != len(nodes):
        raise PlanMismatch(f"{plural(len(entries), 'einsum')}, not {len(nodes)}")
    by_name = {node.name: entry for node, entry in zip(nodes, entries)}

    def part(node: Node, held_bytes: int = 0) -> PlannedNode:
        return PlannedNode(
            node, _node_plan(by_name[node.name], node, limit and limit - held_bytes), held_bytes
        )

    if in_files or not saved["kept"]:
        return GraphPlan(
            graph, tuple(map(part, nodes)), limit, activations, frozenset(), fused_within, fusions
        )
    from .memory.placement import keep_on_device

    kept = [x for x in keep_on_device(nodes, graph, limit=None) if x.name in saved["kept"]]
    return with_kept_values(graph, activations, nodes, kept, limit, part)._replace(
        fused_within=fused_within, fusions=fusions
    )


def checked_limit(saved: dict[str, Any]) -> int | None:
    """Return the field `memory_limit`, or raise a ValueError if it is no number of bytes."""
    limit: int | None = saved["memory_limit"]
    if limit is not None and not _is_count(limit):
        raise ValueError("the limit must be a positive integer")
    return limit


def _is_count(number: object) -> bool:
    return type(number) is int and number > 0


def _activations_from(saved: dict[str, Any], op: Network) -> SavedActivations:
    tree = Tree.of(op, from_path(saved["path"], len(op.operands)))
    if not set(saved["nodes"]) <= set(tree.internal_nodes[:-1]):
        raise ValueError("a saved activation is not an intermediate of the path")
    return SavedActivations(tuple(tree.pairs), tuple(sorted(saved["nodes"])))


def _node_plan(saved: dict[str, Any], node: Node, limit: int | None) -> EinsumPlan:
    op = node.op
    _require_signature(saved, op)
    # Equal einsums may stand in several places of a graph, and then only their inputs tell them apart.
    if tuple(saved.get("reads", node.reads)) != node.reads:
        raise PlanMismatch("another order")
    tree = Tree.of(op, from_path(saved["path"], len(op.operands)))
    label = {text: i for i, text in enumerate(op.names)}
    chunks = {x["root"]: {label[text]: n for text, n in x["slices"]} for x in saved["stages"]}
    if not all(_is_count(chunk) for stage in chunks.values() for chunk in stage.values()):
        raise ValueError("chunks must be positive integers")
    if tree.root not in chunks or not set(chunks) <= {tree.root, *tree.internal_nodes}:
        raise ValueError("a stage's root is not a step of the path")

    plan = assemble(op, node.epilogue, tree, chunks, limit)
    for _, _, stage in plan.stages:
        labels = {label for tensor in stage.steps.nodes for label in tensor.axes}
        if any(x.label not in labels for x in stage.slices):
            raise ValueError("a stage slices a label that it lacks")
        if any(not op.sliceable([x.label]) for x in stage.slices):
            raise ValueError("a stage slices a label that must stay whole")
    return plan


def _require_signature(saved: dict[str, Any], op: Network) -> None:
    if len(saved["operands"]) != len(op.operands):
        raise PlanMismatch(f"{plural(len(saved['operands']), 'operand')}, not {len(op.operands)}")
    for was, now in zip(saved["operands"], op.operands):
        if (tuple(was["shape"]), was["dtype"]) != (now.shape, now.dtype):
            raise PlanMismatch(
                f"{show_shape(was['shape'])} {was['dtype']} where {now.name} is "
                f"{show_shape(now.shape)} {now.dtype}"
            )
    if saved["equation"] != str(op):
        raise PlanMismatch(f"the equation {shorten(saved['equation'])!r}, not {shorten(str(op))!r}")
    if saved["dtype"] != op.dtype:
        raise PlanMismatch(f"a {saved['dtype']} result, not {op.dtype}")
