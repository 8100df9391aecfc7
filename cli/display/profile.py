"""A profile as a table, a Perfetto trace and a roofline picture."""

from math import prod
from typing import Any

import numpy as np

from ...planner.text import plural, printable, shorten, show_bytes, show_seconds
from ...runtime.report.tables import table


def _error(facts: dict[str, Any]) -> str:
    if facts.get("overflowed"):
        return f"{plural(facts['overflowed'], 'element')} overflowed {facts['dtype']}"
    return "error not finite" if facts["error"] is None else f"error {facts['error']:.2g}"


def _reference(report: dict[str, Any]) -> str:
    name, elements = report["reference"]["name"], report["reference"]["elements"]
    source = "a rerun on the CPU, which shares the planner," if name == "rerun" else name
    return (
        f"{source} on {'every element' if elements == prod(report['shape']) else f'a sample of {elements:,}'}"
    )


def _timing(facts: dict[str, Any]) -> str:
    return f"{show_seconds(facts['seconds'])} (spread {facts['spread']:.0%}), {_error(facts)}"


def _most(step: dict[str, Any], key: str) -> int | None:
    return max((launch[key] for launch in step["launches"] if key in launch), default=None)


def as_table(report: dict[str, Any]) -> str:
    compiled = any(_most(step, "registers") for step in report["steps"])
    header = [
        "step",
        "equation",
        "kernel",
        "tile",
        "bound",
        "time",
        "spread",
        "TFLOP/s",
        "GB/s",
        "of ceiling",
    ]
    rows = [
        [
            number,
            shorten(step["equation"], 36),
            step["kernel"],
            step["tile"],
            step["bound"],
            show_seconds(step["seconds"]),
            f"{step['spread']:.0%}",
            f"{step['tflops']:.3g}",
            f"{step['gb_per_second']:.4g}",
            f"{step['share']:.0%}",
            *(
                [
                    _most(step, "registers"),
                    _most(step, "spill_bytes"),
                    show_bytes(_most(step, "shared_bytes") or 0),
                ]
                * compiled
            ),
        ]
        for number, step in enumerate(report["steps"], 1)
    ]
    ceilings = report["ceilings"]
    rates = "".join(f", {rate:.3g} TFLOP/s in {dtype}" for dtype, rate in ceilings["tflops"].items())
    lines = [
        f"device    {report['device']}",
        f"ceilings  {ceilings['gb_per_second']:.4g} GB/s{rates}",
        f"einsum    {_timing(report)} against {_reference(report)}",
    ]
    for peer in report["against"]:
        said = (
            f"failed: {peer['failed']}"
            if "failed" in peer
            else f"{_timing(peer)}; einsum is {peer['speedup']:.3g}x as fast"
        )
        lines.append(f"{peer['name']:<9} {printable(said)}")
    lines.append(
        "phases    " + ", ".join(f"{name} {show_seconds(x)}" for name, x in report["phases"].items())
    )
    return "\n".join(
        [*table(header + ["registers", "spilled", "shared"] * compiled, rows, left=5), "", *lines]
    )


def as_trace(report: dict[str, Any]) -> dict[str, Any]:
    """Chrome's trace events, which Perfetto opens. Each track lays its durations end to end."""
    tracks = {
        "phases of one run": [(name, seconds, {}) for name, seconds in report["phases"].items()],
        "steps (median)": [(f"{x['kernel']} {x['equation']}", x["seconds"], x) for x in report["steps"]],
        **{x["name"]: [(x["name"], x["seconds"], x)] for x in report["against"] if "seconds" in x},
    }
    events: list[dict[str, Any]] = []
    for track, (title, spans) in enumerate(tracks.items(), 1):
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": title}})
        start = 0.0
        for name, seconds, facts in spans:
            events.append(
                {
                    "ph": "X",
                    "name": name,
                    "pid": 1,
                    "tid": track,
                    "ts": start,
                    "dur": seconds * 1e6,
                    "args": facts,
                }
            )
            start += seconds * 1e6
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def draw_roofline(report: dict[str, Any], figure: Any) -> None:
    axes, bandwidth = figure.subplots(), report["ceilings"]["gb_per_second"] / 1e3
    # A step with no arithmetic is drawn as if each element cost one operation.
    points = [(x, x["flops"] or x["batch"] * x["m"]) for x in report["steps"]]
    intensities = [work / step["bytes"] for step, work in points]
    span = np.geomspace(min([0.05, *intensities]) / 2, max([1000, *intensities]) * 2, 200)
    for dtype, rate in report["ceilings"]["tflops"].items() or [("memory", np.inf)]:
        axes.loglog(span, np.minimum(span * bandwidth, rate), label=f"{dtype} ceiling")
    for number, ((step, work), intensity) in enumerate(zip(points, intensities), 1):
        label = f"{number}: {shorten(step['equation'], 30)}" if number <= 10 else None
        axes.loglog(intensity, work / step["seconds"] / 1e12, "o", label=label)
    axes.set(xlabel="flops for each byte", ylabel="TFLOP/s")
    axes.set_title(report["device"], parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
