"""Describes a program's plans as plain data, which `einsum plan --json` prints, and as a table."""

from typing import Any

from ...planner.options import Options
from ...planner.plan import GraphPlan
from ...planner.program.compiled import CompiledProgram, Phase
from ...planner.program.planning import PhasePlans, disk_bytes
from ...planner.text import plural, shorten, show_bytes, show_count, show_shape
from ...planner.transforms.indexing import served_by
from ...triton_kernels.gpu import Gpu
from .description import describe
from .tables import disk_fact, fact, show_kinds, step_row, steps_table

_STATEMENT_WIDTH = 24  # characters in the table


def describe_program(
    compiled: CompiledProgram, planned: PhasePlans[GraphPlan], gpu: Gpu, options: Options
) -> dict[str, Any]:
    """Return the description of a program. Under a condition, it counts the most iterations allowed."""
    steps, flops, peak = [], 0, 0
    kept_bytes = sum(planned.on_device.values())
    for name, phase, times in _phases(compiled):
        plan = planned.of(phase)
        for part in plan.parts:
            own = describe(part.plan, gpu, options.repeated(times))
            fields = {"statement": phase.origins[served_by(part.node.name)], "phase": name}
            steps += [
                x | fields | {"runs": x["runs"] * times, "in_place": bool(part.overwrites)}
                for x in own["steps"]
            ]
            flops += own["flops"] * times
            peak = max(peak, kept_bytes + own["peak_bytes"] + part.other_bytes)
    total = sum(x["runs"] * x["estimated_seconds"] for x in steps)
    final = compiled.final_phase(compiled.body_iterations)
    outputs = final.results(final.graph.arrays())
    return {
        "outputs": {name: {"shape": list(x.shape), "dtype": x.dtype} for name, x in outputs.items()},
        "repeat": compiled.program.repeat,
        "flops": flops,
        "peak_bytes": peak,
        "disk_bytes": disk_bytes(compiled, planned.of, planned.on_device),
        "memory_limit": plan.memory_limit and plan.memory_limit + kept_bytes,
        "steps": [x | {"time_share": x["runs"] * x["estimated_seconds"] / total} for x in steps],
    }


def plans_in_turn(
    compiled: CompiledProgram, planned: PhasePlans[GraphPlan], options: Options
) -> list[tuple[GraphPlan, Options]]:
    """Return the plans in the order of the table's steps, each with options that count its runs."""
    return [(planned.of(phase), options.repeated(times)) for _, phase, times in _phases(compiled)]


def _phases(compiled: CompiledProgram) -> list[tuple[str, Phase, int]]:
    """Return each phase, with its name in the JSON and the number of its runs."""
    times = compiled.body_counts()
    final = compiled.final_phase(compiled.body_iterations)
    phases = [("once", compiled.setup, 1)] if compiled.setup else []
    phases += [("each pass", phase, times[i]) for i, phase in enumerate(compiled.bodies)]
    return [*phases, ("at the end" if phases else "once", final, 1)]


def program_table(program: dict[str, Any]) -> str:
    """Return the table of a description from `describe_program`."""
    steps = program["steps"]
    repeated = any(step["runs"] > 1 for step in steps)
    rows = []
    for number, step in enumerate(steps, 1):
        row: dict[str, object] = {"step": number, "statement": shorten(step["statement"], _STATEMENT_WIDTH)}
        if program["repeat"] > 1:
            row["when"] = step["phase"].replace("each pass", "in the loop")
        rows.append(row | step_row(number, step, repeated))
    limit = f" of {show_bytes(program['memory_limit'])}" if program["memory_limit"] else ""
    iterations = f" in {plural(program['repeat'], 'iteration')}" if program["repeat"] > 1 else ""
    lines = [*steps_table(rows), ""]
    for name, array in program["outputs"].items():
        lines += fact("output", f"{name}: {shorten(show_shape(array['shape']))} {array['dtype']}")
    lines += fact("flops", f"{show_count(program['flops'])}{iterations}")
    lines += fact("kernels", show_kinds(steps))
    lines += fact("peak memory", f"{show_bytes(program['peak_bytes'])}{limit}")
    lines += disk_fact(program)
    return "\n".join(lines)
