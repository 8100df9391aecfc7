"""The contraction tree, with its costly steps marked: as text and as a picture."""

from collections import Counter
from math import prod
from typing import Any, NamedTuple

import click

from ...planner.cost import step_seconds
from ...planner.language.network import labels_of
from ...planner.plan import Plan
from ...planner.text import plural, printable, shorten

COSTLY = 0.2  # of the estimated time
_SHOWN_STEPS = 40  # in a larger tree, cheap branches are folded


class Row(NamedTuple):
    depth: int
    last: bool  # among its siblings
    text: str
    share: float | None  # of the estimated time; none for an operand


def rows(plan: Plan) -> list[Row]:
    """The root first, and each step before its operands."""
    network, count = plan.network, len(plan.network.operands)
    labels = [labels_of(term) for term in network.terms]
    uses = Counter(label for term in (*labels, labels_of(network.output)) for label in term)
    seconds, inside, leaves = [0.0] * count, [0.0] * count, [1] * count

    def size(group: set[int]) -> float:
        return float(min(prod(network.extents[label] for label in group), 10**70))

    for a, b in plan.pairs:
        uses.subtract(labels[a] + labels[b])
        labels.append(tuple(x for x in labels_of(labels[a] + labels[b]) if uses[x]))
        uses.update(labels[-1])
        x, y, kept = set(labels[a]), set(labels[b]), set(labels[-1])
        seconds.append(
            step_seconds(
                size(x & y & kept), size(kept - y), size(kept - x), size((x & y) - kept), network.dtype
            )
        )
        inside.append(seconds[-1] + inside[a] + inside[b])
        leaves.append(leaves[a] + leaves[b])

    shown = set(sorted(range(count, len(labels)), key=lambda node: -inside[node])[:_SHOWN_STEPS])
    found, stack = [], [(len(labels) - 1, 0, True)]
    while stack:
        node, depth, last = stack.pop()
        if node < count:
            text = f"{shorten(network.spell(network.terms[node]), 40)}  {network.operands[node].name}"
            found.append(Row(depth, last, printable(text), None))
            continue
        text = (
            printable(shorten(network.spell(network.output if depth == 0 else labels[node]), 40)) or "scalar"
        )
        if node in shown:
            a, b = plan.pairs[node - count]
            stack += [(b, depth + 1, True), (a, depth + 1, False)]
            found.append(Row(depth, last, text, seconds[node] / inside[-1]))
        else:
            found.append(
                Row(depth, last, f"{text}  from {plural(leaves[node], 'operand')}", inside[node] / inside[-1])
            )
    return found


def _label(row: Row) -> str:
    return (
        row.text if row.share is None else f"{row.text}  {row.share:.0%}{' * costly' * (row.share >= COSTLY)}"
    )


def as_text(plan: Plan) -> str:
    lines: list[str] = []
    open_branches: list[bool] = []
    for row in rows(plan):
        open_branches[row.depth :] = [not row.last]
        trunk = "".join("|  " if branch else "   " for branch in open_branches[1:-1])
        twig = "" if row.depth == 0 else "`- " if row.last else "|- "
        costly = (row.share or 0) >= COSTLY
        lines.append(
            trunk + twig + (click.style(_label(row), fg="red", bold=True) if costly else _label(row))
        )
    return "\n".join(lines)


def draw(plan: Plan, figure: Any) -> None:
    found = rows(plan)
    figure.set_size_inches(6 + 0.25 * max(row.depth for row in found), 0.8 + 0.28 * len(found))
    axes = figure.subplots()
    line_at_depth: dict[int, int] = {}
    for line, row in enumerate(found):
        line_at_depth[row.depth] = line
        colour = "tab:gray" if row.share is None else "tab:red" if row.share >= COSTLY else "tab:blue"
        if row.depth:
            parent = line_at_depth[row.depth - 1]
            axes.plot([row.depth - 1, row.depth - 1, row.depth], [parent, line, line], color="0.7", zorder=1)
        axes.scatter([row.depth], [line], s=25 + 250 * (row.share or 0), color=colour, zorder=2)
        axes.annotate(
            _label(row),
            (row.depth, line),
            (12, 0),
            textcoords="offset points",
            va="center",
            color=colour,
            parse_math=False,
        )
    axes.set(xlim=(-1, max(line_at_depth) + 16), ylim=(len(found), -1), title="Share of the estimated time")
    axes.set_axis_off()
