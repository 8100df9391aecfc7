"""Explains why each step runs as it does: the data and the text of `einsum plan --explain`."""

import json
from collections.abc import Iterator, Sequence
from math import inf
from typing import Any

from ...planner.options import Options
from ...planner.plan import GraphPlan
from ...planner.text import plural, shorten, show_bytes, show_count, show_seconds
from ...triton_kernels.choice import Choice, Timed
from ...triton_kernels.chunks import chunks_for
from ...triton_kernels.families import family_of
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.launch import Launch
from ...triton_kernels.lowering import COMPILE_SECONDS, Reasons, estimate, launches_for, reasons_for
from ...triton_kernels.tiny.family import lone_launch
from .gpu_steps import NumberedStep, is_repair, numbered_steps, slots_of
from .paths import MOST_OPERANDS
from .tables import WIDTH, wrapped

_PREFACE = (
    "All times are estimates, not measurements, from an H200's rates scaled by the GPU's peaks. A step's "
    "time is for a good specialised kernel. Compare the times of one list only. * marks what runs."
)
_SHOWN_CANDIDATES = 3  # of each kind, beside the best of each other kernel; `--json` has them all
_LEAST_SECONDS = 1e-8  # less is nothing beside a launch
_NAME_WIDTH = len("  specialised  ")
_FIGURE_WIDTH = len("* 1.23 MiB")
_LONGEST_EQUATION = 2 * WIDTH  # characters
_OBJECTIVES = {"time": "estimated time", "flops": "multiply-adds", "size": "largest intermediate's elements"}


def explain_steps(plans: Sequence[tuple[GraphPlan, Options]], gpu: Gpu) -> Iterator[dict[str, Any]]:
    """Yield the explanation of each row of the plan's table."""
    known: dict[object, dict[str, Any]] = {}  # a large network repeats a few steps
    for step in numbered_steps(plans):
        key = step.lowered.contraction, step.lowered.scratch, step.lowered.expected_runs, step.lowered.grouped
        if key not in known:
            choice, kernels = _kernels(step, gpu)
            costs = estimate(step.lowered.contraction, choice, gpu)[1]._asdict()
            bound = max(costs, key=costs.__getitem__)
            known[key] = {"bound": bound, "seconds": costs, **kernels}
        yield known[key]


def _kernels(step: NumberedStep, gpu: Gpu) -> tuple[Choice | None, dict[str, Any]]:
    unrivalled: dict[str, Any] = {"launches": [], "candidates": [], "excluded": {}, "saved_seconds": None}
    if step.lowered.is_empty:
        return None, unrivalled | {"reason": "nothing to launch: it has no elements"}
    if step.lowered.is_too_large:
        return None, unrivalled | {"reason": "no kernel: its indices would pass 64 bits"}
    if step.lowered.grouped:
        part = _launch(
            lone_launch(step.lowered.contraction), 1, step.tensor_names, step.lowered.contraction.traffic
        )
        reason = "tiny, by rule: its blocks share a launch with the other tiny steps that can run by then"
        return None, unrivalled | {"reason": reason, "launches": [part]}
    reasons = reasons_for(
        step.lowered.contraction,
        gpu,
        step.lowered.options,
        step.lowered.scratch,
        step.lowered.expected_runs,
    )
    return reasons.chosen, {
        "launches": list(_launches(step, reasons.chosen, gpu)),
        "candidates": [_candidate(x, reasons.chosen) for x in _distinct(reasons)],
        "excluded": reasons.excluded,
        "saved_seconds": reasons.saved_seconds,
        "reason": _reason(reasons, step.lowered.expected_runs),
    }


def _launches(step: NumberedStep, choice: Choice, gpu: Gpu) -> Iterator[dict[str, Any]]:
    """Describe a step's launches. Each counts the bytes of its buffers once, or of its chunk of them."""
    whole = step.lowered.contraction
    parts = [x.contraction for x in chunks_for(whole, choice)] if choice.chunks > 1 else [whole]
    for number, part in enumerate(parts, 1):
        launches, scratch = launches_for(part, choice._replace(chunks=1), gpu)
        names = step.buffer_names(scratch)
        sizes = [*map(part.bytes_of, part.tensors), *scratch]
        for launch in launches:
            slots = slots_of(launch)
            yield _launch(launch, number, [names[x] for x in slots], sum(sizes[x] for x in slots))


def _launch(launch: Launch, chunk_number: int, buffers: list[str], size: int) -> dict[str, Any]:
    return {
        "name": launch.name,
        "grid": list(launch.grid),
        "round": chunk_number,
        "buffers": buffers,
        "bytes": size,
        "repair": is_repair(launch),
    }


def _distinct(reasons: Reasons) -> list[Timed]:
    """Return each choice once, with its best time. Two tiles may become the same one for a short sum."""
    first: dict[Choice, Timed] = {}
    for timed in (*reasons.generic, *reasons.specialized):
        first.setdefault(timed.choice, timed)
    return list(first.values())


def _candidate(timed: Timed, chosen: Choice) -> dict[str, Any]:
    seconds, choice = timed
    return {
        "kernel": family_of(choice).name,
        "tile": str(choice),
        "warps": choice.tile.warps,
        "swapped": choice.swap,
        "specialized": not choice.generic,
        "estimated_seconds": None if seconds == inf else seconds,
        "chosen": choice == chosen,
    }


def _reason(reasons: Reasons, runs: float) -> str:
    """Return why the step runs on a generic kernel, or on a specialised one."""
    kind = "generic" if reasons.chosen.generic else "specialised"
    if reasons.saved_seconds is None:
        return f"{kind}: no generic kernel can run such a step"
    if runs in (0, inf):
        return f"{kind}: --specialize {'always' if runs else 'never'}"
    if reasons.saved_seconds <= 0:
        return f"{kind}: it ends before the next launch can be queued, so specialising would save nothing"
    saved = f"{show_seconds(runs * reasons.saved_seconds)} in {plural(int(runs), 'run')}"
    verb = "would save" if reasons.chosen.generic else "saves"
    return f"{kind}: a compile of {show_seconds(COMPILE_SECONDS)} {verb} {saved}"


def explanation_text(plan: dict[str, Any]) -> str:
    """Return the text for the description of an einsum or a program whose steps have an `explanation`."""
    sections = [wrapped(_PREFACE)]
    sections += [_step(number, step) for number, step in enumerate(plan["steps"], 1)]
    if plan.get("orders"):
        sections.append(_orders(plan["orders"]))
    elif len(plan.get("path", ())) >= MOST_OPERANDS:
        sections.append(wrapped(f"Other paths are listed for up to {MOST_OPERANDS} operands."))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _step(number: int, step: dict[str, Any]) -> list[str]:
    why = step["explanation"]
    runs = f" in each of {step['runs']:,} runs" if step["runs"] > 1 else ""
    costs = ", ".join(f"{name} {_cost(seconds)}" for name, seconds in why["seconds"].items())
    lines = wrapped(shorten(step["equation"], _LONGEST_EQUATION), f"step {number}  ")
    if not why["launches"]:  # the planner's estimate is of a launch that never happens
        return lines + _field("kind", why["reason"])
    lines += _field("time", f"{show_seconds(step['estimated_seconds'])}{runs}, bound by {why['bound']}")
    lines += _field("", costs)
    lines += _launch_lines(why["launches"])
    lines += _field("kind", why["reason"])
    for name, specialized in (("generic", False), ("specialised", True)):
        lines += _candidates(name, [x for x in why["candidates"] if x["specialized"] == specialized])
    for i, (name, reason) in enumerate(why["excluded"].items()):
        lines += _field("" if i else "excluded", f"{name} {reason}", hanging="  ")
    return lines


def _cost(seconds: float) -> str:
    return show_seconds(seconds) if seconds >= _LEAST_SECONDS else f"under {show_seconds(_LEAST_SECONDS)}"


def _field(name: str, text: str, hanging: str = "") -> list[str]:
    return wrapped(text, f"  {name}".ljust(_NAME_WIDTH), " " * _NAME_WIDTH + hanging)


def _listed(name: str, entries: Sequence[tuple[str, str, bool]]) -> list[str]:
    """Return the lines of a list. Each entry has a figure, a text, and whether it was chosen."""
    lines: list[str] = []
    for figure, text, chosen in entries:
        start = f"  {'' if lines else name}".ljust(_NAME_WIDTH)
        mark = "*" if chosen else " "
        lines += wrapped(text, f"{start}{mark}{figure:>{_FIGURE_WIDTH - 1}}  ")
    return lines


def _launch_lines(launches: Sequence[dict[str, Any]]) -> list[str]:
    """List the first chunk's launches, which later chunks repeat."""
    entries = []
    for launch in launches:
        if launch["round"] == 1:
            blocks = plural(launch["grid"][0] * launch["grid"][1], "block")
            size = "repair" if launch["repair"] else show_bytes(launch["bytes"])
            entries.append((size, f"{launch['name']}, {blocks}", False))
    if len(entries) < len(launches):
        entries.append(("", f"and again, for {launches[-1]['round']} chunks in all", False))
    return _listed("launches", entries)


def _candidates(name: str, candidates: Sequence[dict[str, Any]]) -> list[str]:
    """List the fastest candidates, and the best of each other method. They arrive sorted by time."""
    entries = []
    seen = set()
    for place, candidate in enumerate(candidates):
        method = candidate["kernel"], *candidate["tile"].split(", ")[1:2]
        if place < _SHOWN_CANDIDATES or method not in seen:
            entries.append(_candidate_entry(candidate))
        seen.add(method)
    return _listed(name, entries)


def _candidate_entry(candidate: dict[str, Any]) -> tuple[str, str, bool]:
    seconds = candidate["estimated_seconds"]
    text = f"{candidate['kernel']} {candidate['tile'].removesuffix(', base')}"
    if candidate["swapped"]:
        text += ", swapped"
    return "by rule" if seconds is None else show_seconds(seconds), text, candidate["chosen"]


def _orders(orders: dict[str, Any]) -> list[str]:
    show = show_seconds if orders["minimize"] == "time" else show_count
    chosen, best_other, *_ = candidates = orders["candidates"]
    heading = f"{len(candidates)} of {orders['count']}, by {_OBJECTIVES[orders['minimize']]}, with no slices"
    lines = wrapped(heading, "orders  ")
    lines += _listed("--path", [(show(x["cost"]), json.dumps(x["path"]), x["chosen"]) for x in candidates])
    if orders["given"]:
        lines += _field("", "the path was given by --path")
    elif show(chosen["cost"]) != show(best_other["cost"]) and chosen["cost"] > best_other["cost"]:
        lines += _field("", "a costlier path was taken because it suits the memory limit")
    return lines
