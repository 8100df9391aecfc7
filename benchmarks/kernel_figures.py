"""The kernel benchmark's rows as means beside the targets, and as a chart."""

from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from .cases import cases_of
from .common import Row

PEER_NAMES = {"torch": "torch", "cutensor": "cuTENSOR"}  # by their keys in a row
HEADER = ["suite", "cases", "torch", "worst", "cuTENSOR", "worst", "worst of a copy"]


class Standing(NamedTuple):
    """Speed-ups over a group of cases, or the least that they should be."""

    torch: float | None = None  # the geometric mean
    torch_worst: float | None = None
    cutensor: float | None = None
    cutensor_worst: float | None = None
    of_copy: float | None = None  # the least share of a copy's bandwidth

    def cells(self) -> list[str]:
        *speedups, of_copy = self
        return [*("" if x is None else f"{x:.2f}x" for x in speedups), f"{of_copy:.0%}" if of_copy else ""]


# For an H100 or H200 with Triton 3.6. A group is the cases whose titles start with its name.
TARGETS = {
    "square square_4096_float32": Standing(torch=3.2),
    "square square_4096_complex64": Standing(torch=2.5),
    "square square_4096_float16": Standing(torch=0.95),
    "square square_4096_float64": Standing(torch=0.92),
    "square square_4095_float32": Standing(torch=2.8),
    "square square_4095_float16": Standing(),
    "tccg float32": Standing(torch=4.3, torch_worst=1.4, cutensor=2.2),
    "tccg float64": Standing(torch=2.8, torch_worst=0.9, cutensor=1.6),
    "tccg float16": Standing(torch=3.8, torch_worst=0.85, cutensor=1.35),
    "applied": Standing(torch=2.5, torch_worst=0.8),
    "applied gate": Standing(of_copy=0.75),
    "ttc float32": Standing(torch=3.4, cutensor=1.0, of_copy=0.8),
    "batch_matmul": Standing(torch=1.7, torch_worst=0.85),
}


class Group(NamedTuple):
    name: str
    rows: list[Row]  # of the cases that gave the right result
    size: int  # how many cases it has in all
    target: Standing

    @property
    def standing(self) -> Standing:
        torch, cutensor = (speedups(self.rows, peer) for peer in PEER_NAMES)
        shares = [row["of_copy"] for row in self.rows if "of_copy" in row]
        only_moves_data = self.target.of_copy is not None
        return Standing(
            torch=geometric_mean(torch) if torch else None,
            torch_worst=min(torch, default=None),
            cutensor=geometric_mean(cutensor) if cutensor else None,
            cutensor_worst=min(cutensor, default=None),
            of_copy=min(shares, default=None) if only_moves_data else None,
        )

    def cells(self) -> list[str]:
        count = str(self.size) if len(self.rows) == self.size else f"{len(self.rows)} of {self.size}"
        return [self.name, count, *self.standing.cells()]

    def cells_with_targets(self) -> list[str]:
        """Such as `3.90x < 4.30x` for a miss, `4.50x > 4.30x` for a hit, and `? 4.30x` with no figure."""
        name, count, *figures = self.cells()
        for i, (got, wanted, target) in enumerate(zip(self.standing, self.target, self.target.cells())):
            if wanted is not None:
                sign = "?" if got is None else "<" if got < wanted else ">"
                figures[i] = f"{figures[i]} {sign} {target}".strip()
        return [name, count, *figures]


def speedups(rows: Sequence[Row], peer: str) -> list[float]:
    return [row[peer]["speedup"] for row in rows if "speedup" in row.get(peer, {})]


def groups_of(rows: Mapping[str, Row]) -> list[Group]:
    """From rows by their cases' titles. A wrong result's time counts for nothing."""
    titles, found = [case.title for case in cases_of()], []
    for start, target in TARGETS.items():
        members = [title for title in titles if title.startswith(start)]
        right = [rows[title] for title in members if rows.get(title, {}).get("right")]
        if right:
            found.append(Group(start.removeprefix("square "), right, len(members), target))
    return found


def describe(row: Row) -> str:
    """One case in a line."""
    words = [f"{row['seconds'] * 1e6:.1f} us"]
    for peer, name in PEER_NAMES.items():
        if found := row.get(peer):
            words.append(
                f"{name}: {found['failed']}" if "failed" in found else f"{found['speedup']:.2f}x {name}"
            )
    if not row["right"]:
        error = "not finite" if row["error"] is None else f"{row['error']:.2g}"
        words.insert(0, f"wrong result: the error is {error}, and {row['allowed']:.2g} is allowed")
    return ", ".join(words)


def draw(groups: Sequence[Group], title: str, figure: Any) -> None:
    axes = figure.subplots()
    for shift, peer, colour in ((-0.15, "torch", "tab:orange"), (0.15, "cutensor", "tab:green")):
        label: str | None = PEER_NAMES[peer]
        for line, group in enumerate(groups):
            if ratios := speedups(group.rows, peer):
                axes.scatter(ratios, [line + shift] * len(ratios), s=12, alpha=0.5, color=colour, label=label)
                axes.scatter(geometric_mean(ratios), line + shift, marker="|", s=120, color="black")
                label = None  # the legend names each peer once
    axes.axvline(1, color="0.5", label="level")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlabel="speed-up of each case, and geometric mean", title=title)
    axes.set_yticks(range(len(groups)), [group.name for group in groups])
    axes.invert_yaxis()
    axes.legend()


INT8_HEADER = ["float64 on int8 tensor cores", "ms", "speed-up over cuBLAS", "over our default"]


def int8_cells(rows: Mapping[str, Row]) -> list[list[str]]:
    """A line for each case that was also timed on int8 tensor cores."""
    lines = []
    for title, row in rows.items():
        if seconds := row.get("by int8", {}).get("seconds"):
            others = row.get("torch", {}).get("seconds"), row["seconds"]
            lines.append(
                [title, f"{1e3 * seconds:.2f}", *(f"{x / seconds:.2f}x" if x else "" for x in others)]
            )
    return lines
