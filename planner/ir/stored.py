"""A graph with no scaled ops as JSON, which traced and exported torch models store.

The field names below are the format. A field that is missing has its default. Any other change needs a new
version in `_torch/operator.py`.
"""

from typing import Any

from .expr import ScalarExpr, ScalarOp, Semiring
from .fold import Fold
from .graph import Graph, Node, Requirement
from .indexing import CumulativeSum, Gather, Iota, Scatter, Sort
from .network import Lookup, Network, Operand
from .ops import Contract, MapReduce
from .window import affine_from_json

_KINDS: dict[str, type[Network]] = {
    "contract": Contract,
    "map-reduce": MapReduce,
    "iota": Iota,
    "gather": Gather,
    "fold": Fold,
    "scatter": Scatter,
    "sort": Sort,
    "cumsum": CumulativeSum,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def graph_to_json(graph: Graph) -> dict[str, Any]:
    return {
        "inputs": [[name, x.shape, x.dtype, x.name] for name, x in graph.inputs],
        "nodes": [
            {"name": x.name, "reads": x.reads, "path": x.path, **_op_to_json(x.op)} for x in graph.nodes
        ],
        "outputs": graph.outputs,
        "guards": [[name, *requirement] for name, requirement in graph.guards],
    }


def graph_from_json(stored: dict[str, Any]) -> Graph:
    arrays = {name: Operand(tuple(shape), dtype, shown) for name, shape, dtype, shown in stored["inputs"]}
    inputs, nodes = tuple(arrays.items()), []
    for node in stored["nodes"]:
        op = _op_from_json(node, [arrays[x] for x in node["reads"]])
        nodes.append(Node(node["name"], op, tuple(node["reads"]), as_tuples(node["path"])))
        arrays[node["name"]] = op.result._replace(name=node["name"])
    guards = tuple((name, Requirement(*requirement)) for name, *requirement in stored["guards"])
    return Graph(inputs, tuple(nodes), tuple(stored["outputs"]), guards)


def as_tuples(value: Any) -> Any:
    """Return a value of JSON with a tuple for each list, so that it can key a cache."""
    return tuple(map(as_tuples, value)) if isinstance(value, list) else value


def _op_to_json(op: Network) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "op": _NAMES[type(op)],
        "terms": op.terms,
        "output": op.output,
        "extents": op.extents,
        "labels": op.names,
        "conjugated": [i for i, x in enumerate(op.operands) if x.conjugate],
        "dtype": op.dtype,
        "rounded": sorted(op.rounded),
        "wide": op.wide,
        "out_dtype": op.out_dtype,
    }
    windows = [[i, x.shape, x.window.subscripts] for i, x in enumerate(op.operands) if x.window]
    optional = {"windows": windows, "lookups": op.lookups, "counters": op.counters, "masked": op.masked}
    fields |= {name: x for name, x in optional.items() if x}
    if isinstance(op, Contract):
        fields |= {"semiring": op.semiring, "exchanged": op.exchanged}
    if isinstance(op, MapReduce):
        functions = [[x.function, x.dtype, x.arguments, x.operand, x.text] for x in op.expr.ops]
        fields |= {"functions": functions, "reduction": op.reduction, "detached": sorted(op.detached)}
    if isinstance(op, Fold):
        fields |= {"placements": op.placements, "has_source": op.has_source}
    if isinstance(op, CumulativeSum):
        fields |= {"backwards": op.backwards}
    return fields


def _op_from_json(node: dict[str, Any], arrays: list[Operand]) -> Network:
    for index, shape, subscripts in node.get("windows", ()):
        arrays[index] = arrays[index].viewed(list(map(affine_from_json, subscripts)), shape)
    kind = _KINDS[node["op"]]
    fields = {
        "rounded": frozenset(node["rounded"]),
        "wide": node["wide"],
        "out_dtype": node["out_dtype"],
        "lookups": tuple(Lookup(x, at and affine_from_json(at), n) for x, at, n in node.get("lookups", ())),
        "counters": tuple(node.get("counters", ())),
        "masked": node.get("masked", False),
    }
    if kind is Contract:
        fields |= {"semiring": Semiring(*node["semiring"]), "exchanged": tuple(node["exchanged"])}
    if issubclass(kind, MapReduce):
        expr = ScalarExpr(tuple(ScalarOp(*x) for x in as_tuples(node["functions"])), node["reduction"])
        fields |= {"expr": expr, "detached": frozenset(node["detached"])}
    if kind is Fold:
        placements = tuple((label, affine_from_json(at)) for label, at in node["placements"])
        fields |= {"placements": placements, "has_source": node["has_source"]}
    if kind is CumulativeSum:
        fields |= {"backwards": node["backwards"]}
    operands = tuple(x._replace(conjugate=i in node["conjugated"]) for i, x in enumerate(arrays))
    nest = (as_tuples(node[key]) for key in ("terms", "output", "extents", "labels", "dtype"))
    return kind(operands, *nest, **fields)
