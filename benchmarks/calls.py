"""The host's time for a repeated call of a plan on torch tensors: `python -m benchmarks.calls`."""

import timeit
from collections.abc import Callable
from functools import partial

import click
import torch

import triton_einsum
from triton_einsum.runtime.report.tables import table

from .common import Row
from .host_figures import CALL_HEADER, call_cells

CASES = ("ij,jk->ik", "ab,bc,cd,de->ae")
_SIDE = 64  # the kernels of so small a job end sooner than the host can start the next
_CALLS = 100  # few enough that the GPU's queue does not fill and make the host wait
_ROUNDS = 20  # the fastest counts, since whatever else the host does only adds time
_ACCURATE = 2e-6  # a few float32 roundings for each step


def _seconds(call: Callable[[], torch.Tensor], small: bool) -> float:
    calls, rounds = (1, 1) if small else (_CALLS, _ROUNDS)

    def empty_the_queue() -> None:
        call().cpu()

    return min(timeit.repeat(call, empty_the_queue, repeat=rounds, number=calls)) / calls


def run(equation: str, device: str, small: bool = False) -> Row:
    """The `seconds` are those of a whole call."""
    torch.manual_seed(0)
    tensors = [torch.randn(_SIDE, _SIDE, device=device) for _ in equation.split(",")]
    plan = triton_einsum.plan(equation, *tensors)
    wanted = torch.einsum(equation, *(x.double() for x in tensors))
    if not torch.dist(plan(*tensors).double(), wanted) < _ACCURATE * wanted.norm():
        raise click.ClickException(f"the result of {equation} is wrong")
    return {
        "steps": len(plan.path),
        "seconds": _seconds(partial(plan, *tensors), small),
        "torch_seconds": _seconds(partial(torch.einsum, equation, *tensors), small),
    }


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
def main(device: str) -> None:
    rows = {equation: run(equation, device) for equation in CASES}
    click.echo("\n".join(table(CALL_HEADER, call_cells(rows), left=1)))


if __name__ == "__main__":
    main()
