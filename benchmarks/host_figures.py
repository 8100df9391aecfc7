"""The rows of the file and call benchmarks as tables' cells."""

from collections.abc import Mapping

from .common import Row

FILE_HEADER = ["job", "by", "seconds", "host MiB", "of einsum's time"]
CALL_HEADER = ["repeated call", "steps", "us a step", "us a call", "torch.einsum's"]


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
