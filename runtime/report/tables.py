"""Text tables, and the one for a plan."""

from collections.abc import Sequence
from typing import Any

from ...planner.text import plural, printable, shorten, show_bytes, show_count, show_shape


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int) -> list[str]:
    """The first `left` columns are flush left, and the others, which hold numbers, flush right."""
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[i]) for row in cells) for i in range(len(header))]
    return [
        "  ".join(
            x.ljust(n) if i < left else x.rjust(n) for i, (x, n) in enumerate(zip(row, widths))
        ).rstrip()
        for row in cells
    ]


def plan_table(plan: dict[str, Any]) -> str:
    sliced = plan["slices"] > 1
    header = [
        "step",
        "equation",
        "kernel",
        "tile",
        "batch",
        "M",
        "N",
        "K",
        "flops",
        "bytes",
        *["runs"] * sliced,
    ]
    rows = [
        [
            number,
            shorten(step["equation"], 44),
            step["kernel"],
            step["tile"],
            *(step[x] if step[x] < 10**9 else show_count(step[x]) for x in ("batch", "m", "n", "k")),
            show_count(step["flops"]),
            show_bytes(step["bytes"]),
            *[step["runs"]] * sliced,
        ]
        for number, step in enumerate(plan["steps"], 1)
    ]
    saving = plan["log10_saving"]
    times = f"{10**saving:.3g}" if saving < 100 else f"1e{saving:.0f}"
    lines = [
        *table(header, rows, left=4),
        "",
        f"result       {shorten(show_shape(plan['shape']))} {plan['dtype']}",
        f"flops        {show_count(plan['flops'])}, a saving of {times}x over the naive loop",
        f"peak memory  {show_bytes(plan['peak_bytes'])}"
        + (f" of {show_bytes(plan['memory_limit'])}" if plan["memory_limit"] else ""),
    ]
    if sliced:
        lines.append(
            f"slices       {plan['slices']:,}, with {plan['overhead']:.3g}x the flops of the unsliced plan"
        )
        for number, stage in enumerate(plan["stages"], 1):
            labels = ", ".join(
                f"{x['label']} in {plural(x['count'], 'slice')} of {x['chunk']}{' (summed)' * x['summed']}"
                for x in stage["sliced"]
            )
            traffic = f"reads {show_bytes(stage['read_bytes'])}, writes {show_bytes(stage['written_bytes'])}"
            lines.append(printable(f"stage {number:<6} {labels or 'whole'}; {traffic}"))
    return "\n".join(lines)
