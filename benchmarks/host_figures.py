"""The rows of the file, call and fusion benchmarks as tables' cells."""

from collections.abc import Mapping

from .common import Row

FILE_HEADER = ["job", "by", "seconds", "host MiB", "of einsum's time"]
CALL_HEADER = ["repeated call", "steps", "us a step", "us a call", "torch.einsum's"]
FUSED_PEERS = ("torch.compile", "fused attention")
FUSED_HEADER = ["fused case", "us", *(f"speed-up over {x}" for x in FUSED_PEERS)]


def fused_cells(cases: Mapping[str, Row]) -> list[list[str]]:
    def cell(peer: Row) -> str:
        return "failed" if "failed" in peer else f"{peer['speedup']:.2f}x" if peer else ""

    return [
        [name, f"{row['seconds'] * 1e6:.0f}", *(cell(row.get(x, {})) for x in FUSED_PEERS)]
        for name, row in cases.items()
    ]


def file_cells(jobs: Mapping[str, Row]) -> list[list[str]]:
    """A line for each command of each job."""
    lines = []
    for job, commands in jobs.items():
        for name, found in commands.items():
            if "failed" in found:
                lines.append([job, name, "failed", "", ""])
                continue
            seconds, mebibytes = found["seconds"], found["host_bytes"] / 2**20
            ratio = seconds / commands["einsum"]["seconds"]
            lines.append([job, name, f"{seconds:.2f}", f"{mebibytes:.0f}", f"{ratio:.2f}x"])
    return lines


def call_cells(calls: Mapping[str, Row]) -> list[list[str]]:
    lines = []
    for equation, row in calls.items():
        times = row["seconds"] / row["steps"], row["seconds"], row["torch_seconds"]
        lines.append([equation, str(row["steps"]), *(f"{seconds * 1e6:.1f}" for seconds in times)])
    return lines
