"""Text that fits a terminal: wrapped lines, tables, and the table of a plan."""

import re
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any
from unicodedata import east_asian_width

from ...planner.text import plural, printable, shorten, show_bytes, show_count, show_shape

WIDTH = 80  # columns of the narrowest supported terminal


def columns(text: str) -> int:
    """Return a text's width on a terminal. The ideographs that label a large network take two columns each.

    >>> columns("ab"), columns("一丁")
    (2, 4)
    """
    if text.isascii():
        return len(text)
    return sum(2 if east_asian_width(c) in "WF" else 1 for c in text)


def at_spaces(text: str, room: int) -> Iterator[str]:
    """Break text at spaces into lines of at most `room` columns. A longer word is broken too."""
    while columns(text) > room and len(text) > 1:
        fitting = room  # characters
        while fitting > 1 and columns(text[:fitting]) > room:
            fitting -= 1
        space = text.rfind(" ", 1, fitting + 1)
        end = space if space > 0 else fitting
        yield text[:end]
        text = text[end:].lstrip()
    yield text


def at_clauses(text: str, room: int) -> Iterator[str]:
    """Break text after a comma or a semicolon where possible, so that a number stays with its unit.

    >>> list(at_clauses("plan 1 ms, read 20 ms, write 3 ms", 26))
    ['plan 1 ms, read 20 ms,', 'write 3 ms']
    """
    line = ""
    for clause in re.split(r"(?<=[,;])(?=\D)", text):  # but not within 1,000
        if columns(line + clause) <= room:
            line += clause
            continue
        if line:
            yield line
        *full, line = at_spaces(clause.strip(), room)
        yield from full
    yield line


def wrapped(
    text: str,
    first: str = "",
    rest: str | None = None,
    broken: Callable[[str, int], Iterator[str]] = at_spaces,
) -> list[str]:
    """Wrap text to WIDTH columns. `first` is the first line's prefix, and `rest` that of the others.

    By default the others are indented as far as the first.
    """
    rest = " " * columns(first) if rest is None else rest
    return [
        ((rest if number else first) + line).rstrip()
        for number, line in enumerate(broken(printable(text), WIDTH - max(columns(first), columns(rest))))
    ]


_TEXT_COLUMNS = ("step", "statement", "when", "equation", "kernel", "tile")  # they come before the numbers
# While a table of steps is too wide, these groups of columns move in turn to a line under each row.
_MOVABLE_COLUMNS: tuple[tuple[str, ...], ...] = (
    ("kernel", "tile"),
    ("statement", "when"),
    ("equation",),
    ("batch", "M", "N", "K"),
)
_UNDER_ROW = " " * len("step  ")
_LONGEST_EQUATION = 2 * (WIDTH - len(_UNDER_ROW))  # characters; `--json` has all of it
_FACT_NAME_WIDTH = len("peak memory  ")


def table(header: Sequence[str], rows: Sequence[Sequence[object]], left: int | Container[int]) -> list[str]:
    """Return a table's lines. `left` is the count of leading left-aligned columns, or their positions.

    The other columns, which hold numbers, are right-aligned.

    >>> for line in table(["kernel", "M"], [["matmul", 4096], ["lanes", 32]], left=1):
    ...     print(line)
    kernel     M
    matmul  4096
    lanes     32
    """
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    flush_left = range(left) if isinstance(left, int) else left
    widths = [max(columns(row[i]) for row in cells) for i in range(len(header))]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - columns(cell))
        return cell + padding if column in flush_left else padding + cell

    return ["  ".join(map(padded, range(len(header)), row)).rstrip() for row in cells]


def steps_table(rows: Sequence[dict[str, object]]) -> list[str]:
    """Return the lines of a table of rows from `step_row`, within the terminal's width."""
    header = list(rows[0])
    moved: list[tuple[str, ...]] = []
    lines = _table_of(header, rows)
    for group in _MOVABLE_COLUMNS:
        if max(map(columns, lines)) <= WIDTH:
            break
        header = [name for name in header if name not in group]
        moved.append(group)
        lines = _table_of(header, rows)
    moved.sort(key=lambda group: group[0] != "statement")  # the statement comes first under a row
    found = lines[:1]
    for line, row in zip(lines[1:], rows):
        found.append(line)
        for group in moved:
            if cells := [_named(name, row[name]) for name in group if row.get(name, "") != ""]:
                found += wrapped("  ".join(cells), _UNDER_ROW)
    return found


def _table_of(header: list[str], rows: Sequence[dict[str, object]]) -> list[str]:
    left = sum(name in _TEXT_COLUMNS for name in header)
    return table(header, [[row[name] for name in header] for row in rows], left)


def _named(heading: str, cell: object) -> str:
    """Return a cell's text for the line under its row, where a number needs its heading."""
    return str(cell) if heading in _TEXT_COLUMNS else f"{heading} {cell}"


def fact(name: str, text: str) -> list[str]:
    """Return a labelled line for under a table, wrapped if it is long."""
    return wrapped(text, name.ljust(_FACT_NAME_WIDTH))


def show_share(share: float) -> str:
    return f"{share:.0%}"


def show_kinds(steps: Sequence[dict[str, Any]]) -> str:
    """Return how many steps run precompiled kernels and how many run specialised ones."""
    kinds = [step["specialized"] for step in steps if step["kernel"] != "none"]
    return f"{plural(kinds.count(False), 'step')} on generic kernels, {kinds.count(True)} specialised"


def plan_table(plan: dict[str, Any]) -> str:
    """Return the text of `einsum plan`, for the description that `describe` returns."""
    sliced = plan["slices"] > 1
    rows = [step_row(number, step, sliced) for number, step in enumerate(plan["steps"], 1)]
    exponent = plan["log10_saving"]  # the saving itself may be too large for a float
    times = f"{10**exponent:.3g}" if exponent < 100 else f"1e{exponent:.0f}"
    limit = f" of {show_bytes(plan['memory_limit'])}" if plan["memory_limit"] else ""
    lines = [
        *steps_table(rows),
        "",
        *fact("result", f"{shorten(show_shape(plan['shape']))} {plan['dtype']}"),
        *fact("flops", f"{show_count(plan['flops'])}, a saving of {times}x over the naive loop"),
        *fact("kernels", show_kinds(plan["steps"])),
        *fact("peak memory", f"{show_bytes(plan['peak_bytes'])}{limit}"),
    ]
    lines += disk_fact(plan)
    if sliced:
        overhead = f"{plan['overhead']:.3g}x the flops of the unsliced plan"
        lines += fact("slices", f"{plan['slices']:,}, with {overhead}")
        for number, stage in enumerate(plan["stages"], 1):
            lines += fact(f"stage {number}", _stage_text(stage))
    return "\n".join(lines)


def disk_fact(plan: dict[str, Any]) -> list[str]:
    return fact("disk", f"{show_bytes(plan['disk_bytes'])} of temporary files") if plan["disk_bytes"] else []


def step_row(number: int, step: dict[str, Any], sliced: bool) -> dict[str, object]:
    """Return a step's cells by their column's heading."""

    def size(name: str) -> object:
        return step[name] if step[name] < 10**9 else show_count(step[name])

    row = {
        "step": number,
        "equation": shorten(step["equation"], _LONGEST_EQUATION),
        "kernel": step["kernel"],
        "tile": step["tile"],
        "batch": size("batch"),
        "M": size("m"),
        "N": size("n"),
        "K": size("k"),
        "flops": show_count(step["flops"]),
        "bytes": show_bytes(step["moved_bytes"]),
    }
    if sliced:
        row["runs"] = size("runs")
    row["time"] = show_share(step["time_share"])
    return row


def _stage_text(stage: dict[str, Any]) -> str:
    loops = []
    for x in stage["sliced"]:
        loop = f"{x['label']} in {plural(x['count'], 'slice')} of {x['chunk']}"
        loops.append(f"{loop} (summed)" if x["summed"] else loop)
    traffic = f"reads {show_bytes(stage['read_bytes'])}, writes {show_bytes(stage['written_bytes'])}"
    return f"{', '.join(loops) or 'whole'}; {traffic}"
