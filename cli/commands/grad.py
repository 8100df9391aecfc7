"""`einsum grad`: computes gradients."""

from typing import Any

import click

from ..options import FILE, TableCommand, options_from, wake_device
from ..request import Request, request_from


@click.command(
    "grad", short_help="Compute gradients of an einsum, or of a program, for its inputs.", cls=TableCommand
)
@click.argument("arguments", nargs=-1, type=FILE, metavar="EQUATION INPUT...")
def command(**given: Any) -> int:
    """Compute the gradients of EQUATION, or of a program, for its INPUTs, as torch's autograd defines them.

    A lone -o that names a container, such as an .npz file, gets every gradient, under its input's name.
    If there are several, each such file gets its own gradient under that name.

    \b
    Examples:
      einsum grad 'bij,bjk->bik' a.npy b.npy -o da.npy -o db.npy
      einsum grad 'bij,bjk,kl->bil' a.npy b.npy c.npy --wrt 2 --cotangent out.npy -o dc.npy
      einsum grad 'bij,bjk->' a.npy b.npy --semiring log-plus -o marginals.npz
      einsum grad 'y = sum(tanh(w[k,l]) ** 2, k, l)' w=c.npy -o w=dw.npy
    """
    request, options = request_from(given)._replace(differentiate=True), options_from(given)
    if request.is_program:
        request = _of_program(request, given["of"])
    wake_device(options)

    from ..jobs.run import run_request  # NumPy loads while the GPU starts

    return run_request(request, options)


def _of_program(request: Request, variable: str | None) -> Request:
    """Make `variable` the program's one output. The NAME in `-o NAME=FILE` is an input's, as with --wrt."""
    named = [name for name in request.output_names if name]
    if named and (request.wrt or len(named) < len(request.outputs)):
        raise click.UsageError(
            "Either name an input in every -o, as in -o w=dw.npy, or choose them with --wrt."
        )
    # After NAME= comes a file, even if a variable has its name.
    outputs = [f"./{x}" if named and x.isidentifier() else x for x in request.outputs]
    return request._replace(wrt=named or request.wrt, outputs=outputs, output_names=[variable])
