"""The suites beside torch and cuTENSOR: `python -m benchmarks.kernels`. Exits 1 if a result is wrong."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import click

from triton_einsum.cli import profiling
from triton_einsum.cli.job import plan_for
from triton_einsum.cli.options import Planning, Request
from triton_einsum.cli.pictures import save_picture
from triton_einsum.cli.precompiling import launches_of
from triton_einsum.cli.shapes import job_of_shapes
from triton_einsum.cli.tables import table
from triton_einsum.planner.text import show_shape
from triton_einsum.runtime.devices import open_device
from triton_einsum.runtime.gpu_device import GpuDevice
from triton_einsum.runtime.peers import Reference
from triton_einsum.runtime.profiler import Profiler

from . import cutensor
from .common import FOLDER, save

SUITES = {
    "tccg": ("float32", "float64", "float16"),
    "ttc": ("float32",),
    "batch_matmul": (),
    "applied": (),
    "square": (),
}
# A result passes within twice torch's error, or under this.
ACCURATE = {
    "float16": 5e-4,
    "bfloat16": 4e-3,
    "float32": 5e-7,
    "complex64": 5e-7,
    "float64": 2e-15,
    "complex128": 2e-15,
}


def cases(suites: tuple[str, ...], only: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for suite in suites:
        listed = json.loads((FOLDER / f"suites/{suite}.json").read_text())
        for dtype in SUITES[suite] or [""]:
            title = f"{suite} {dtype}".strip()
            yield from ((title, {"dtype": dtype} | case) for case in listed if only in case["name"])


def request_of(case: dict[str, Any]) -> Request:
    return Request(case["equation"], [f"{show_shape(shape)}:{case['dtype']}" for shape in case["shapes"]])


def compile_all(device: GpuDevice, selected: list[tuple[str, dict[str, Any]]]) -> None:
    """Start every kernel compiling now, on all cores."""
    for _, case in selected:
        with job_of_shapes(request_of(case)) as job:
            for launch in launches_of(plan_for(job.network, Planning()), device.gpu, "full"):
                device.compiler.binary(launch)


def run_case(case: dict[str, Any], profiler: Profiler) -> dict[str, Any]:
    request, device = request_of(case), profiler.device
    with job_of_shapes(request) as job:
        report = profiling.report(
            request, job, plan_for(job.network, Planning()), profiler, ["torch"], tune=False
        )
        if isinstance(device, GpuDevice) and cutensor.library():
            arrays = profiling.arrays_of(job)
            reference = Reference(job.network, arrays)
            tried = [
                profiling.time_peer("cutensor", peer, profiler.repeats, reference, report["seconds"])
                for peer in cutensor.peers(job.network, arrays, device)
            ]
            report["against"] += sorted((x for x in tried if "seconds" in x), key=lambda x: x["seconds"])[:1]
    peers = {x["name"]: x for x in report["against"]}
    allowed = max(ACCURATE[case["dtype"]], 2 * (peers["torch"].get("error") or 0))
    return {
        "name": case["name"],
        "dtype": case["dtype"],
        "seconds": report["seconds"],
        "error": report["error"],
        "right": report["error"] is not None and report["error"] <= allowed,
        "of_copy": sum(x["bytes"] for x in report["steps"]) / report["seconds"] / profiler.ceiling("memory"),
        "steps": [
            {key: x[key] for key in ("equation", "kernel", "tile", "seconds")} for x in report["steps"]
        ],
        **peers,
    }


def speedups(rows: list[dict[str, Any]], peer: str) -> list[float]:
    return [row[peer]["speedup"] for row in rows if "speedup" in row.get(peer, {})]


def summary(results: dict[str, list[dict[str, Any]]]) -> str:
    rows = []
    for title, found in results.items():
        cells = [title, len(found), sum(not row["right"] for row in found)]
        for ratios in (speedups(found, "torch"), speedups(found, "cutensor")):
            cells += [f"{geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"] if ratios else ["", ""]
        rows.append(cells)
    return "\n".join(table(["suite", "cases", "wrong", "torch", "worst", "cuTENSOR", "worst"], rows, left=1))


def draw(results: dict[str, list[dict[str, Any]]], device: str, figure: Any) -> None:
    axes = figure.subplots()
    for shift, peer, colour in ((-0.15, "torch", "tab:orange"), (0.15, "cutensor", "tab:green")):
        lines = [
            (line + shift, x) for line, rows in enumerate(results.values()) if (x := speedups(rows, peer))
        ]
        for number, (line, ratios) in enumerate(lines):
            axes.scatter(
                ratios, [line] * len(ratios), s=12, alpha=0.5, color=colour, label=None if number else peer
            )
            axes.scatter(geometric_mean(ratios), line, marker="|", s=200, color="black")
    axes.axvline(1, color="0.5")
    axes.set(xscale="log", xlabel="speed-up of each case, and geometric mean", title=device)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.legend()


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--only", default="", help="Run the cases whose name has this in it.")
@click.option("--device", "name", default="cuda", show_default=True)
@click.option("--repeats", default=5, show_default=True)
@click.option(
    "--out", type=Path, default=FOLDER / "results", help="The folder for kernels.json and kernels.png."
)
def main(suites: tuple[str, ...], only: str, name: str, repeats: int, out: Path) -> None:
    device = open_device(name).device
    profiler, selected = Profiler(device, "full", repeats), list(cases(suites or tuple(SUITES), only))
    if isinstance(device, GpuDevice):
        compile_all(device, selected)
    results: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for title, case in selected:
        results[title].append(row := run_case(case, profiler))
        against = ", ".join(
            f"{x:.2f}x {peer}" for peer in ("torch", "cutensor") for x in speedups([row], peer)
        )
        verdict = "" if row["right"] else ", WRONG"
        click.echo(f"{title} {row['name']}: {row['seconds'] * 1e6:.1f} us, {against}{verdict}")
        save(out / "kernels.json", str(device), {"ceilings": profiler.ceilings(), "suites": results})
    save_picture(str(out / "kernels.png"), partial(draw, results, str(device)))
    click.echo(summary(results))
    sys.exit(not all(row["right"] for rows in results.values() for row in rows))


if __name__ == "__main__":
    main()
