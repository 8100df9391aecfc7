"""`einsum eval`: runs a program."""

from typing import Any

import click

from ..options import FILE, TableCommand, options_from, wake_device
from ..request import request_from


@click.command("eval", short_help="Run a program of statements in index notation.", cls=TableCommand)
@click.argument("arguments", nargs=-1, type=FILE, metavar="PROGRAM [NAME=INPUT | FILE]...")
def command(**given: Any) -> int:
    """Run PROGRAM on the device, and write only its outputs.

    A statement is NAME[INDICES] = EXPRESSION, with arithmetic, comparisons, and functions such as where,
    max and softmax. An index that the left side lacks is summed. A subscript may be shifted, as in x[i+1], or
    computed, as in table[ids[t],c]. A FILE of named arrays offers each under its own name.

    \b
    Examples:
      einsum eval 'y[n,i,k] = A[n,i,j] * B[n,j,k] + 1' A=a.npy B=b.npy -o y=out.npy
      einsum eval 'p[j,k] = exp(B[j,k] - logsumexp(B[j,k], k))' 'B=b.npy[0]'
    """
    request, options = request_from(given, "program"), options_from(given)
    wake_device(options)

    from ..jobs.run import run_request  # NumPy loads while the GPU starts

    return run_request(request, options)
