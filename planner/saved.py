"""Plans as JSON. A saved plan holds the decisions alone, from which the steps are built again.

Every release must read every earlier version: add a migration here when the format changes.
"""

from typing import Any

from .errors import EinsumError
from .language.network import Network
from .plan import Plan, assemble
from .search.path import from_path
from .search.tree import Tree
from .text import plural, shorten, show_shape

FORMAT, VERSION = "triton-einsum plan", 1


def to_json(plan: Plan) -> dict[str, Any]:
    network = plan.network
    return {
        "format": FORMAT,
        "version": VERSION,
        "equation": str(network),
        "operands": [{"shape": list(x.shape), "dtype": x.dtype} for x in network.operands],
        "dtype": network.dtype,
        "path": plan.path,
        "memory_limit": plan.memory_limit,
        "stages": [
            {"root": root, "slices": [[network.names[label], chunk] for label, chunk in stage.slices]}
            for _, root, stage in plan.stages
        ],
    }


def from_json(saved: Any, network: Network, name: str) -> Plan:
    """The saved plan, if it was made for this network. `name` is its file's, for messages."""
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise EinsumError(f"{name} is not a saved plan; make one with `einsum plan --save`")
    if saved.get("version") != VERSION:
        raise EinsumError(
            f"{name} has plan format version {saved.get('version')!r}, and this release reads {VERSION}; "
            "upgrade triton-einsum"
        )
    try:
        if difference := _difference(saved, network):
            raise EinsumError(f"{name} was made for {difference}; make a new plan for these inputs")
        return _rebuild(saved, network)
    except EinsumError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise EinsumError(f"{name} is damaged ({type(error).__name__}: {error}); make a new plan") from None


def _rebuild(saved: dict[str, Any], network: Network) -> Plan:
    """Raises KeyError, TypeError or ValueError where the decisions make no sense."""
    tree = Tree.of(network, from_path(saved["path"], len(network.operands)))
    label = {text: i for i, text in enumerate(network.names)}
    chunks = {x["root"]: {label[text]: n for text, n in x["slices"]} for x in saved["stages"]}
    limit = saved["memory_limit"]

    numbers = [chunk for stage in chunks.values() for chunk in stage.values()]
    if limit is not None:
        numbers.append(limit)
    if not all(type(n) is int and n > 0 for n in numbers):
        raise ValueError("chunks and the limit must be positive integers")
    if tree.root not in chunks or not set(chunks) <= {tree.root, *tree.joins}:
        raise ValueError("a stage's root is not a step of the path")

    plan = assemble(network, tree, chunks, limit)
    for _, _, stage in plan.stages:
        labels = {label for node in stage.steps.nodes for label in node.axes}
        if any(x.label not in labels for x in stage.slices):
            raise ValueError("a stage slices a label that it lacks")
    return plan


def _difference(saved: dict[str, Any], network: Network) -> str:
    """What the plan was made for and this network lacks, in words, or nothing if they match."""
    if len(saved["operands"]) != len(network.operands):
        return f"{plural(len(saved['operands']), 'operand')}, not {len(network.operands)}"
    for was, now in zip(saved["operands"], network.operands):
        if (tuple(was["shape"]), was["dtype"]) != (now.shape, now.dtype):
            return (
                f"{show_shape(was['shape'])} {was['dtype']} where {now.name} is "
                f"{show_shape(now.shape)} {now.dtype}"
            )
    if saved["equation"] != str(network):
        return f"the equation {shorten(saved['equation'])!r}, not {shorten(str(network))!r}"
    return f"a {saved['dtype']} result, not {network.dtype}" if saved["dtype"] != network.dtype else ""
