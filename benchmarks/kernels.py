"""The suites beside torch and cuTENSOR: `python -m benchmarks.kernels`. Exits 1 if a result is wrong."""

import sys
from functools import partial
from pathlib import Path

import click

from triton_einsum.cli.display.pictures import save_picture
from triton_einsum.runtime.devices.cuda.base import GpuDevice
from triton_einsum.runtime.devices.registry import open_device
from triton_einsum.runtime.report.tables import table

from . import peers
from .cases import SUITES, cases_of
from .common import RESULTS, Row, save
from .kernel_figures import HEADER, describe, draw, groups_of
from .kernel_timing import REPEATS, KernelTimer


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--only", default="", help="Run the cases whose name has this in it.")
@click.option("--device", "name", default="cuda", show_default=True)
@click.option("--repeats", default=REPEATS, show_default=True)
@click.option("--out", type=Path, default=RESULTS, help="The folder for kernels.json and kernels.png.")
def main(suites: tuple[str, ...], only: str, name: str, repeats: int, out: Path) -> None:
    cases = [case for case in cases_of(suites or SUITES) if only in case.name]
    if not cases:
        raise click.UsageError(f"no case has {only!r} in its name")
    device = open_device(name).device
    on_gpu = [peers.TORCH, peers.CUTENSOR] if isinstance(device, GpuDevice) else []
    missing = peers.missing(peers.OPT_EINSUM, *on_gpu)
    for peer, reason in missing.items():
        click.echo(f"without {peer}: {reason}", err=True)

    timer = KernelTimer(device, missing, repeats, small=False)
    timer.compile(cases)
    rows: dict[str, Row] = {}
    for case in cases:
        rows[case.title] = timer.run(case)
        click.echo(f"{case.title}: {describe(rows[case.title])}")
        save(out / "kernels.json", str(device), {"missing": missing, "cases": rows})

    groups = groups_of(rows)
    save_picture(str(out / "kernels.png"), partial(draw, groups, str(device)))
    click.echo("\n".join(table(HEADER, [group.cells_with_targets() for group in groups], left=1)))
    sys.exit(not all(row["right"] for row in rows.values()))


if __name__ == "__main__":
    main()
