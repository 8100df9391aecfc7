"""The host's time for a repeated call of a plan on torch tensors: `python -m benchmarks.calls`."""

import timeit

import click
import torch

import triton_einsum

CASES = {"ij,jk->ik": [(64, 64)] * 2, "ab,bc,cd,de->ae": [(64, 64)] * 4}


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
def main(device: str) -> None:
    for equation, shapes in CASES.items():
        tensors = [torch.randn(shape, device=device) for shape in shapes]
        plan = triton_einsum.plan(equation, *tensors)
        # Few enough calls that the GPU's queue does not fill and make the host wait.
        seconds = (
            min(
                timeit.repeat(
                    "plan(*tensors)", "plan(*tensors).cpu()", repeat=20, number=100, globals=locals()
                )
            )
            / 100
        )
        click.echo(f"{equation}: {seconds / len(plan.path) * 1e6:.1f} us for each step")


if __name__ == "__main__":
    main()
