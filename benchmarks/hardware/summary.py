"""The results in a screenful, failures first."""

from collections import Counter

from triton_einsum.planner.text import shorten
from triton_einsum.runtime.report.tables import table

from ..host_figures import (
    CALL_HEADER,
    FILE_HEADER,
    FUSED_HEADER,
    FUSED_PEERS,
    call_cells,
    file_cells,
    fused_cells,
)
from ..kernel_figures import HEADER, INT8_HEADER, PEER_NAMES, groups_of, int8_cells
from .parts import FAILURES, PARTS, PASSED, SKIPPED
from .results import Results

COUNT_HEADER = ["part", "passed", "failed", "skipped", "not run"]
_MOST_LINES = 15  # of failures, and of notes: one cause may fail hundreds of tests, and the file has them all
_LINE_CHARACTERS = 220
_LAUNCHERS = ("driver", "torch")


def describe_setting(results: Results) -> str:
    setting, gpu = results.setting, results.setting["gpu"]
    versions = ", ".join(f"{name} {version}" for name, version in setting["versions"].items())
    source = f"commit {results.commit or 'unknown'} (source digest {setting['code']})"
    return (
        f"{gpu['name']} (sm_{gpu['capability']}) and {setting['cores']} cores, at {source}, with {versions}"
    )


def count_cells(results: Results) -> list[list[str]]:
    """A line for each part, and for the conformance cases one for each launcher."""
    lines = []
    for part in PARTS:
        outcomes: dict[str, Counter[str | None]] = {}
        for name, row in results.parts.get(part.name, {}).items():
            launchers = [x for x in _LAUNCHERS if x in name and part.name == "conformance"]
            title = f"{part.name}, {min(launchers, key=name.index)} launcher" if launchers else part.name
            outcomes.setdefault(title, Counter())[row["outcome"] if row else None] += 1
        for title, count in sorted(outcomes.items()):
            failed = sum(count[outcome] for outcome in FAILURES)
            lines.append([title, *map(str, (count[PASSED], failed, count[SKIPPED], count[None]))])
        if not outcomes:
            lines.append([part.name, "", "", "", "all"])
    return lines


def _notes(results: Results) -> list[str]:
    """What is neither a figure nor our failure, but changes how to read them."""
    notes: Counter[str] = Counter()
    for part in results.parts:
        for row in results.rows(part).values():
            if row["outcome"] == SKIPPED:
                notes[f"skipped in {part}: {row['reason']}"] += 1
            notes.update(f"doctor: {text}" for text in row.get("warnings", []))
            peers = row.get("commands") or {name: row.get(key, {}) for key, name in PEER_NAMES.items()}
            peers = peers | {name: row[name] for name in FUSED_PEERS if name in row}
            notes.update(
                f"{name} failed in {part}: {x['failed']}" for name, x in peers.items() if "failed" in x
            )
    return [f"{text} ({count} times)" if count > 1 else text for text, count in notes.items()]


def _brief(lines: list[str]) -> list[str]:
    shown = [shorten(line, _LINE_CHARACTERS) for line in lines[:_MOST_LINES]]
    return shown if len(lines) <= _MOST_LINES else [*shown, f"and {len(lines) - _MOST_LINES} more"]


def summary(results: Results) -> str:
    failures = [
        f"{x['outcome'].upper()} {part} {name}: {x['reason']}" for part, name, x in results.failures()
    ]
    missing = [f"without {peer}: {reason}" for peer, reason in results.missing.items()]
    blocks = [
        _brief(failures) or ["No failures."],
        _brief(missing) + _brief(_notes(results)),
        [describe_setting(results)],
        table(COUNT_HEADER, count_cells(results), left=1),
    ]
    if results.not_real:
        blocks.append([f"THESE FIGURES ARE NOT REAL: {results.not_real}."])
    if groups := groups_of(results.rows("kernels")):
        legend = "Speed-ups as geometric means and worst cases, then any target for an H100 or H200:"
        blocks.append([legend, *table(HEADER, [group.cells_with_targets() for group in groups], left=1)])
    if emulated := int8_cells(results.passed("kernels")):
        blocks.append(table(INT8_HEADER, emulated, left=1))
    if fused := results.passed("fused"):
        blocks.append(table(FUSED_HEADER, fused_cells(fused), left=1))
    if jobs := results.passed("files"):
        blocks.append(table(FILE_HEADER, file_cells({x: row["commands"] for x, row in jobs.items()}), left=2))
    if calls := results.passed("calls"):
        blocks.append(table(CALL_HEADER, call_cells(calls), left=1))
    return "\n\n".join("\n".join(lines) for lines in blocks if lines)
