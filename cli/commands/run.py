"""`einsum run`: computes an equation."""

from typing import Any

import click

from ..options import FILE, TableCommand, options_from, wake_device
from ..request import request_from


@click.command(
    "run", short_help="Compute an einsum of array files. This is the default command.", cls=TableCommand
)
@click.argument("arguments", nargs=-1, type=FILE, metavar="EQUATION INPUT...")
def command(**given: Any) -> int:
    """Compute EQUATION on the INPUTs.

    An INPUT is a .npy file, a table of numbers, FILE:NAME for an array in an .npz, .safetensors, .h5, .nc,
    .zarr, .pt or .mat file, or - for standard input. A quoted glob stacks its files along a new first axis.
    An input or an output may end in a sub-block, such as [:10,10:]. With {k} in a NAME, the job runs for
    every match. With no -o or --format, a terminal gets a summary and a pipe gets .npy bytes.

    \b
    Examples:
      einsum 'bij,bjk,kl->bil' a.npy b.npy c.npy -o out.npy
      einsum 'bij->bji' a.npy | einsum 'bji,bjk->ik' - b.npy
      einsum --words 'batch q d, batch k d -> batch q k' a.npy 'a.npy[:,:8]' --scale 0.125
      einsum 'bij,bjk->ik' a.npy b.npy --memory-limit 8GiB --check -o out.npy
      einsum 'bij->b' 'a.npy[[0,2]]' --scale 1/100 --format csv
    """
    request, options = request_from(given, "equation"), options_from(given)
    wake_device(options)

    from ..jobs.run import run_request  # NumPy loads while the GPU starts

    return run_request(request, options)
