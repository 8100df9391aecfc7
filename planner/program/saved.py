"""The saved plan of a program, which lets a later run skip every search.

    format, version     as in `planner/saved.py`
    program             the statements that the outputs need, followed by the sides of any condition
    inputs              by name, a `shape` and a `dtype`, or a `number` as text
    outputs, repeat     the variables to return, and the number of iterations
    sizes               of the indices that the user has named, if there are any
    dtype, out_dtype    the options of those names, or null
    products            the `equation` and the `pairs` of each product of three or more factors, in order
    memory_limit        bytes, or null
    on_device           the values that stay on the device between graphs
    graphs              a saved plan for each graph, in the order in which they can run

The decisions refer to the graphs that this release lowers the program to. If a later release lowers the same
program to other graphs, it plans those again under the saved memory limit.
"""

import json
from collections.abc import Mapping
from typing import Any

from ..ir.network import Operand
from ..options import Options
from ..plan import GraphPlan
from ..saved import FORMAT, VERSION, PlanMismatch, checked_limit, parsing, rebuild, to_json
from ..text import shorten, show_shape
from .compiled import CompiledProgram, ProgramInput, SavedDecisions
from .formulas import Number
from .planning import PhasePlans
from .source import ProgramSource
from .spelling import spell
from .values import ProductPath

_ASSIGNMENTS = {None: "=", "add": "+=", "subtract": "-="}


def program_to_json(compiled: CompiledProgram, planned: PhasePlans[GraphPlan]) -> dict[str, Any]:
    """Return a program's plans as data for `json.dumps`."""
    program, plans = compiled.program, [planned.of(x) for x in compiled.phases]
    limit = plans[-1].memory_limit
    return {
        "format": FORMAT,
        "version": VERSION,
        **_signature(program, compiled.inputs, compiled.out_dtype, compiled.dtype),
        "repeat": program.repeat,
        "products": [x._asdict() for x in compiled.product_paths],
        "memory_limit": limit and limit + sum(planned.on_device.values()),
        "on_device": list(planned.on_device),
        "graphs": list(map(to_json, plans)),
    }


def program_from_json(
    saved: Any,
    name: str,
    program: ProgramSource,
    inputs: Mapping[str, ProgramInput],
    options: Options,
    out_dtype: str | None = None,
    dtype: str | None = None,
) -> CompiledProgram:
    """Return the `CompiledProgram` that follows a saved plan, or raise an error if that is for another job.

    `name` is that of the plan's file, for messages. The arguments after it are those of `CompiledProgram`.
    The number of iterations may differ from the saved one, as long as it leads to the same graphs.
    """
    with parsing(saved, name):
        if "program" not in saved:
            raise PlanMismatch(f"the equation {shorten(saved['equation'])!r}, not a program")
        _require_signature(saved, _signature(program, inputs, out_dtype, dtype))
        paths = list(map(_product_path, saved["products"]))
        # The limit decides how a long cumsum and a scatter in a loop are lowered.
        options = options._replace(memory_limit=checked_limit(saved) or options.memory_limit)
    compiled = CompiledProgram(program, inputs, options, out_dtype, dtype, paths)
    with parsing(saved, name):
        limit, graphs = checked_limit(saved), saved["graphs"]
        if _has_same_graphs(graphs, compiled):
            texts = {id(phase): _text_of(x) for phase, x in zip(compiled.phases, graphs)}
            compiled.saved = SavedDecisions(texts, frozenset(saved["on_device"]), limit)
        elif saved["repeat"] != program.repeat:
            raise PlanMismatch(f"--repeat {saved['repeat']}")
        else:
            compiled.saved = SavedDecisions({}, None, limit)
    return compiled


def _text_of(graph: dict[str, Any]) -> str:
    """Return a graph's plan as `Options.saved_plan` holds it, which is with `format` first."""
    if (graph["format"], graph["version"]) != (FORMAT, VERSION):
        raise ValueError("a graph has another format or version than the program")
    return json.dumps({"format": FORMAT} | graph)


def _signature(
    program: ProgramSource, inputs: Mapping[str, ProgramInput], out_dtype: str | None, dtype: str | None
) -> dict[str, Any]:
    """Return the fields that a job is checked against."""
    return {
        "program": [f"{x.target} {_ASSIGNMENTS[x.function]} {spell(x.value)}" for x in program.statements],
        "inputs": {name: _described(x) for name, x in inputs.items()},
        "outputs": list(program.outputs),
        "dtype": dtype,
        "out_dtype": out_dtype,
        **({"sizes": dict(program.sizes)} if program.sizes else {}),
    }


def _described(given: ProgramInput) -> dict[str, Any]:
    """Return an input's entry. A number's value counts, since it is compiled into the steps."""
    if isinstance(given, Number):
        return {"number": str(given.value)}
    return {"shape": list(given.shape) if isinstance(given, Operand) else [], "dtype": given.dtype}


def _require_signature(saved: dict[str, Any], ours: dict[str, Any]) -> None:
    def show(entry: dict[str, Any]) -> str:
        return shorten(entry.get("number") or f"{show_shape(entry['shape'])} {entry['dtype']}")

    if saved["outputs"] != ours["outputs"]:
        was, now = (shorten(", ".join(x["outputs"])) for x in (saved, ours))
        raise PlanMismatch(f"a program that outputs {was}, not {now}")
    if saved["program"] != ours["program"]:
        theirs = [x for x in saved["program"] if x not in ours["program"]]
        raise PlanMismatch(f"another program, with {shorten(theirs[0])!r}" if theirs else "another program")
    for name, entry in ours["inputs"].items():
        if saved["inputs"][name] != entry:
            raise PlanMismatch(f"{show(saved['inputs'][name])} where {name} is {show(entry)}")
    if (sizes := saved.get("sizes", {})) != ours.get("sizes", {}):
        raise PlanMismatch(" ".join(f"--size {x}={n}" for x, n in sizes.items()) or "a job without --size")
    for field, flag in (("dtype", "--dtype"), ("out_dtype", "--out-dtype")):
        if saved[field] != ours[field]:
            raise PlanMismatch(f"{flag} {saved[field]}" if saved[field] else f"a job without {flag}")


def _product_path(saved: dict[str, Any]) -> ProductPath:
    pairs = tuple((a, b) for a, b in saved["pairs"])
    used, factors = [x for pair in pairs for x in pair], len(pairs) + 1
    is_in_order = all(max(pair) < factors + i for i, pair in enumerate(pairs))
    if any(type(x) is not int for x in used) or sorted(used) != list(range(len(used))) or not is_in_order:
        raise ValueError("the pairs of a product must use each factor and each intermediate once")
    return ProductPath(saved["equation"], pairs)


def _has_same_graphs(graphs: list[dict[str, Any]], compiled: CompiledProgram) -> bool:
    if len(graphs) != len(compiled.phases):
        return False
    try:
        for saved, phase in zip(graphs, compiled.phases):
            rebuild(saved, phase.graph)
    except PlanMismatch:
        return False
    return True
