from typing import Any

import click

from ...runtime.devices.registry import parse_device, wake
from .. import options
from ..errors import FAILED
from ..options import FILE


@click.command("run", short_help="Compute an einsum of array files. This is the default command.")
@options.equation_options("INPUT")
@click.option(
    "-o", "--output", type=FILE, help="Write here, whole or not at all.  [default: standard output]"
)
@options.sum_options
@options.device_options
@options.precision_option
@click.option("--check", is_flag=True, help="Compare with NumPy in float64; exit 1 if out of tolerance.")
@options.search_options
@options.path_option
@click.option("--plan", "plan_file", type=FILE, help="Follow a plan from `einsum plan --save`.")
@options.limit_option
@click.option("--checkpoint", type=FILE, metavar="DIR", help="Keep progress here, and resume from it.")
@click.option(
    "--cluster", metavar="ADDRESS|local", help="Send slices to a Dask scheduler, or to local workers."
)
@click.option(
    "--cluster-timeout",
    type=click.FloatRange(0, min_open=True),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the scheduler, and for its first worker.",
)
@options.verbose_option
def command(output: str | None, **given: Any) -> int:
    """Compute EQUATION on the INPUTs.

    An INPUT is a .npy file, FILE:NAME for an array in an .npz, .safetensors or .h5 file, or - for
    standard input. Any may end in a sub-block, such as [:10,10:]. With no -o, a terminal gets a summary
    and a pipe gets .npy bytes.

    \b
    Examples:
      einsum 'bij,bjk,kl->bil' a.npy b.npy c.npy -o out.npy
      einsum 'bij->bji' a.npy | einsum 'bji,bjk->ik' - b.npy
      einsum --words 'batch q d, batch k d -> batch q k' a.npy 'a.npy[:,:8]' --scale 0.125
      einsum 'bij,bjk->ik' a.npy b.npy --memory-limit 8GiB --check -o out.npy
    """
    if given["plan_file"] and given["path"]:
        raise click.UsageError("--plan already holds an order; leave out --path.")
    request = options.request_from(given)
    if given["cluster"] is None:
        wake(given["device"])
    parse_device(given["device"])  # refuses a bad name before any input is read

    from ...runtime.arrays.workspace import Workspace
    from ..files.inputs import Inputs
    from ..files.outputs import Destination
    from ..jobs.job import open_job
    from ..jobs.run import CheckFailed, Settings, check_outside_checkpoint, run

    flags = {name: given[name] for name in Settings._field_defaults}
    settings = Settings(options.planning_from(given), **flags)
    destination = Destination(output)
    if settings.checkpoint:
        check_outside_checkpoint(destination, settings.checkpoint)
    with Workspace(destination.folder) as workspace, Inputs(workspace) as inputs:
        try:
            run(request, open_job(request, inputs), destination, workspace, settings)
        except CheckFailed:
            return FAILED
    return 0
