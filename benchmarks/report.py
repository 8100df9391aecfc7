"""Writes the docs' GPU tables and chart from the results of `benchmarks.hardware`.

With no results file, it writes that there are no figures. It refuses to put a rehearsal's in the docs.
"""

import re
import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from triton_einsum.cli.display.pictures import save_picture
from triton_einsum.runtime.folders import write_text

from .common import RESULTS, ROOT
from .hardware.results import Results
from .hardware.summary import COUNT_HEADER, count_cells, describe_setting
from .host_figures import CALL_HEADER, FILE_HEADER, FUSED_HEADER, call_cells, file_cells, fused_cells
from .kernel_figures import HEADER, INT8_HEADER, PEER_NAMES, draw, groups_of, int8_cells

PAGE = ROOT / "docs/performance.md"
RESULTS_FILE = RESULTS / "hardware.json"
CHART = "kernels.png"  # beside the page
BEGIN, END = "<!-- begin: written by python -m benchmarks.report -->", "<!-- end -->"
NO_FIGURES = "There are no figures yet: the kernels and the launchers have not run on a GPU."
_WIDTH = 110  # of the docs' lines


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, break_long_words=False)


def _losses(results: Results) -> list[list[str]]:
    """The cases that a peer did faster, the worst first."""
    lost = []
    for title, row in results.passed("kernels").items():
        ratios = [row.get(peer, {}).get("speedup") for peer in PEER_NAMES]
        if (worst := min(filter(None, ratios), default=1)) < 1:
            lost.append((worst, [title, *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios)]))
    return [cells for _, cells in sorted(lost)]


def section(results: Results | None) -> str:
    """What stands between the markers."""
    if results is None:
        return NO_FIGURES
    blocks = [f"**These figures are not real: {results.not_real}.**"] if results.not_real else []
    blocks.append(_paragraph(f"`python -m benchmarks.hardware` on {describe_setting(results)}."))
    if results.missing:
        blocks.append(_paragraph(f"Peers that did not load: {', '.join(results.missing)}."))
    blocks.append(_table(COUNT_HEADER, count_cells(results)))
    if groups := groups_of(results.passed("kernels")):
        blocks += [
            "The kernels' speed-up over each peer, as the geometric mean and the worst of the cases:",
            _table(HEADER, [group.cells() for group in groups]),
            f"![The speed-up of each case]({CHART})",
        ]
    if losses := _losses(results):
        listed = _table(["case", *PEER_NAMES.values()], losses)
        blocks.append(
            f"<details><summary>Cases in which a peer is faster</summary>\n\n{listed}\n\n</details>"
        )
    if emulated := int8_cells(results.passed("kernels")):
        blocks.append(_table(INT8_HEADER, emulated))
    if fused := results.passed("fused"):
        blocks += ["Fused programs:", _table(FUSED_HEADER, fused_cells(fused))]
    if jobs := results.passed("files"):
        cells = file_cells({name: row["commands"] for name, row in jobs.items()})
        blocks += ["Whole processes, from file to file:", _table(FILE_HEADER, cells)]
    if calls := results.passed("calls"):
        blocks += ["The host's time for a call from Python:", _table(CALL_HEADER, call_cells(calls))]
    return "\n\n".join(blocks)


def with_section(page: str, results: Results | None) -> str:
    marked = re.search(f"{re.escape(BEGIN)}(.*?){re.escape(END)}", page, re.DOTALL)
    if not marked:
        raise click.ClickException(f"the page lacks the lines {BEGIN} and {END}")
    return f"{page[: marked.start(1)]}\n\n{section(results)}\n\n{page[marked.end(1) :]}"


_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command(help=__doc__)
@click.argument("path", required=False, type=_EXISTING_FILE, metavar="[RESULTS]")
@click.option("--page", type=_EXISTING_FILE, default=PAGE, help="A copy of the page, to write to instead.")
def main(path: Path | None, page: Path) -> None:
    path = path or RESULTS_FILE
    try:
        results = Results.load(path) if path.exists() else None
    except ValueError as error:
        raise click.ClickException(f"cannot read {path}: {error}") from error
    if results and results.not_real and page.resolve().is_relative_to(ROOT):
        raise click.ClickException(
            f"the figures of {path} are not real, since {results.not_real}; give a --page outside the project"
        )
    text, chart = with_section(page.read_text(), results), page.with_name(CHART)
    if results and (groups := groups_of(results.passed("kernels"))):
        title = f"NOT REAL: {results.not_real}" if results.not_real else results.setting["gpu"]["name"]
        save_picture(str(chart), partial(draw, groups, title))
    write_text(page, text)


if __name__ == "__main__":
    main()
