"""The torch operator `triton_einsum::run`, which tracers, transforms and dispatch modes see of a call.

An operator's arguments must be plain values, so a call is JSON here, and only here. Exported models store
that text and the schema. A change to either needs a new version, and a migration in runtime/compat.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import torch

from .._arrays import name_of
from .._calls import Call, EinsumCall, GraphCall, Sizes
from .._settings import Settings
from .._tracing import constant
from ..planner.einsum_plan import cheapest_tree
from ..planner.errors import EinsumError
from ..planner.ir.build import Arguments
from ..planner.ir.network import Operand
from ..planner.ir.ops import Contract
from ..planner.ir.stored import as_tuples, graph_from_json, graph_to_json
from ..planner.options import Options
from .compute import TORCH_DTYPES, Tensors, compute, example_signatures, operands_of
from .internals import below_autograd, inside_operator, needs_operator, tell_flop_counters

_VERSION = 1
_REMEMBERED = 4096  # calls. A large network has one for each pair, and for its gradients. Not measured.

library = torch.library.Library("triton_einsum", "FRAGMENT")
library.define(
    "run(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
)

Kernel = Callable[[Call, Tensors, Sizes], list[torch.Tensor]]


def through_operator(call: Call, tensors: Tensors, sizes: Sizes = ()) -> list[torch.Tensor]:
    return dispatch(torch.ops.triton_einsum.run.default, _encode(call), list(tensors), list(sizes))


def dispatch(operator: Any, *arguments: Any) -> list[torch.Tensor]:
    """Call one of our operators, with what its kernels and torch's flop counters need to know."""
    if torch.compiler.is_compiling():
        return list(operator(*arguments))
    tell_flop_counters(torch.ops.triton_einsum.run, _flops)
    with inside_operator():
        return list(operator(*arguments))


def unrecorded(call: Call, tensors: Tensors, sizes: Sizes = ()) -> list[torch.Tensor]:
    """Run a call without adding it to autograd's graph."""
    if not needs_operator(tensors):
        return compute(call, tensors, sizes)
    with below_autograd():
        return through_operator(call, tensors, sizes)


def by_node(call: GraphCall, tensors: Tensors, sizes: Sizes, run_node: Kernel) -> list[torch.Tensor]:
    """Run each node of a call by itself, and drop each value after its last reader."""
    graph, shapes = call.graph, call.shapes(sizes)
    values = dict(zip(dict(graph.inputs), tensors))
    last_reader = {name: x.makes for x in call.by_node for name in x.reads} | dict.fromkeys(graph.outputs, "")
    for part, reads, shaped, name in call.by_node:
        own_sizes = tuple([size for x in shaped for size in shapes[x]])
        (values[name],) = run_node(part, [values[x] for x in reads], own_sizes)
        for dead in [x for x in reads if last_reader[x] == name]:
            del values[dead]
    return [values[name] for name in graph.outputs]


def within_limit(call: GraphCall, tensors: Tensors, sizes: Sizes, run: Kernel) -> list[torch.Tensor]:
    """Run a transformed call. Under a memory limit it goes node by node, so no value goes to a file."""
    is_split = call.options.memory_limit and len(call.graph.nodes) > 1 and not call.graph.guards
    return by_node(call, tensors, sizes, run) if is_split else run(call, tensors, sizes)


def register(kernel: Kernel, dispatch_key: str) -> None:
    library.impl("run", _with_schema(kernel), dispatch_key)


def register_composite(name: str, kernel: Any) -> None:
    """Register an operator's kernel that only calls other operators. Either vmap must be told so too."""
    for key in ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition", "Batched"):
        library.impl(name, kernel, key)


def _with_schema(kernel: Kernel) -> Callable[..., list[torch.Tensor]]:
    return lambda text, tensors, sizes: kernel(decode(text), tensors, tuple(sizes))


def stored_text(options: tuple[Any, ...], fields: dict[str, Any]) -> str:
    """Return the JSON that an operator takes. It has only the `Options` that are not at their defaults."""
    changed = {name: x for name, x, default in zip(Options._fields, options, Options()) if x != default}
    return json.dumps({"version": _VERSION, **fields, "options": changed}, separators=(",", ":"))


def stored_fields(text: str) -> tuple[Options, dict[str, Any]]:
    """Return what `stored_text` was given."""
    fields = json.loads(text)
    if (version := fields.pop("version")) != _VERSION:
        raise EinsumError(
            f"the exported model has format version {version!r}, and this release reads up to {_VERSION}; "
            "upgrade triton-einsum"
        )
    return Options(**{name: as_tuples(x) for name, x in fields.pop("options").items()}), fields


def _encode(call: Call) -> str:
    if isinstance(call, GraphCall):
        return _encode_graph(call)
    equation, (options, *settings), dtype, torch_dtypes, places = call
    places = None if places is None else tuple(places)  # type: ignore[assignment]
    return _encode_einsum(tuple(options), equation, dtype, torch_dtypes, places, *settings)


@lru_cache(_REMEMBERED)
def _encode_graph(call: GraphCall) -> str:
    return stored_text(call.options, {"graph": graph_to_json(call.graph), "shaped": call.shaped})


@constant
def _encode_einsum(options: tuple[Any, ...], *values: Any) -> str:
    names = "equation", "dtype", "torch_dtypes", "places", *Settings._fields[1:]
    return stored_text(options, dict(zip(names, values)))


@lru_cache(_REMEMBERED)
def decode(text: str) -> Call:
    options, fields = stored_fields(text)
    if "graph" in fields:
        return GraphCall(graph_from_json(fields["graph"]), options, fields["shaped"])
    settings = Settings(options, **{x: as_tuples(fields[x]) for x in Settings._fields if x in fields})
    places = fields["places"] and Arguments(*as_tuples(fields["places"]))
    return EinsumCall(fields["equation"], settings, fields["dtype"], fields["torch_dtypes"], places)


def _shapes_only(call: Call, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    """Return empty results, for fake and meta tensors. Their sizes may be symbols."""
    operands = [Operand(tuple(x.shape), name_of(x.dtype, f"operand {i}")) for i, x in enumerate(tensors)]
    graph = call.bind(operands, sizes)
    results = map(graph.arrays().__getitem__, graph.outputs)
    return [tensors[0].new_empty(x.shape, dtype=TORCH_DTYPES[x.dtype]) for x in results]


def _flops(text: str, tensors: Tensors, sizes: Sequence[int], **_: Any) -> int:
    """Count as `FlopCounterMode` does for torch's own operators: matrix products, and nothing else.

    A pair's gradient counts as the pair does, even where it is an outer product.
    """
    call, total = decode(text), 0
    graph = call.bind(operands_of(example_signatures(tensors)), tuple(map(int, sizes))).with_path(
        call.options.path
    )
    for node in graph.nodes:
        op, path = node.op, node.path
        if not isinstance(op, Contract):
            continue
        for index in reversed(op.exchanged):
            op = op.exchange(index, op.result)
        tree, labels = cheapest_tree(op, call.options._replace(path=path)), range(len(op.extents))
        for parent, pair in zip(tree.internal_nodes, tree.pairs):
            met = {label for child in pair for label in tree.carried(child, labels)}
            if met.difference(tree.carried(parent, labels)):
                total += 2 * prod(op.extents[label] for label in met)
    return total


register(compute, "CompositeExplicitAutograd")
torch.library.register_fake("triton_einsum::run", _with_schema(_shapes_only), lib=library)
