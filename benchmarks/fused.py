"""The suite `fused`, beside `torch.compile` and torch's fused attention: `python -m benchmarks.fused`."""

import json
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import click
import torch
from torch import Tensor
from torch.nn.functional import layer_norm, scaled_dot_product_attention, silu

import triton_einsum
from triton_einsum.runtime.devices.base import Device
from triton_einsum.runtime.devices.cuda.base import GpuDevice
from triton_einsum.runtime.devices.registry import open_device
from triton_einsum.runtime.measure.profiler import measure
from triton_einsum.runtime.report.tables import table

from .common import ROOT, Row, first_line
from .host_figures import FUSED_HEADER, FUSED_PEERS, fused_cells
from .kernel_timing import ACCURATE, REPEATS, relative_error

CASES = {x["name"]: x for x in json.loads((ROOT / "benchmarks/suites/fused.json").read_text())}
_SCALE = 0.0884  # of the suite's attention scores
_SMALL_SIDE = 48  # of any axis in a rehearsal
_CHECKED_SHARE = 32  # one in so many rows is checked, since the reference stores its intermediates in float64
_ROUNDINGS = 8  # times a single product's bound, for the functions and the second product


class Script(NamedTuple):
    """A case as a user of torch would write it. It takes the inputs in the suite's order."""

    function: Callable[..., Tensor]
    by_rows: tuple[int, ...] = (0,)  # the inputs whose first axis is the result's
    fused_attention: Callable[..., Tensor] | None = None


def _attention(is_causal: bool) -> Script:
    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = q @ k.mT * _SCALE
        if is_causal:
            positions = torch.arange(q.shape[1], device=q.device)
            scores = scores.masked_fill(positions > positions[:, None], -torch.inf)
        return scores.softmax(-1) @ v

    def fused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q[None], k[None], v[None], is_causal=is_causal, scale=_SCALE)[0]

    return Script(plain, (0, 1, 2), fused)


_SCRIPTS = {
    "attention": _attention(is_causal=False),
    "causal-attention": _attention(is_causal=True),
    "gated-mlp": Script(lambda x, g, u: silu(x @ g.T) * (x @ u.T)),
    "bias-relu-residual": Script(lambda x, w, b, r: torch.addmm(b, x, w.T).relu() + r, (0, 3)),
    "best-score": Script(lambda q, x: (q @ x.T).amax(1)),
    "gaussian-kernel-sum": Script(lambda x, y, b: ((-(x[:, None] - y).square().sum(2)).exp() * b).sum(1)),
    "masked-chain": Script(lambda c, b, mask, x: (c @ b.mT * mask) @ x, (0, 1, 2, 3)),
    "layer-norm": Script(lambda x, g: layer_norm(x, g.shape, g)),
}


def _ours(case: Row, tensors: list[Tensor]) -> Callable[[], Tensor]:
    if "equation" in case:
        return partial(triton_einsum.plan(case["equation"], *tensors), *tensors)
    (output,) = case["outputs"]
    program = triton_einsum.program(case["program"], outputs=output)
    inputs = dict(zip(case["inputs"], tensors))
    return lambda: program(inputs)[output]


def run(name: str, device: Device, small: bool = False) -> Row:
    """Time one case. Each peer's entry has our `speedup` over it, or why it `failed`."""
    case, (function, by_rows, fused_attention) = CASES[name], _SCRIPTS[name]
    torch.manual_seed(0)
    place = torch.device(device.name).type
    shapes = case.get("shapes") or case["inputs"].values()
    shapes = [[min(n, _SMALL_SIDE) if small else n for n in shape] for shape in shapes]
    tensors = [torch.randn(x, dtype=getattr(torch, case["dtype"]), device=place) for x in shapes]
    rows = max(1, len(tensors[0]) // _CHECKED_SHARE)
    wanted = function(*((x[:rows] if i in by_rows else x).double() for i, x in enumerate(tensors)))

    clock = device.elapsed if small and isinstance(device, GpuDevice) else device.clock  # as in `KernelTimer`

    def timed(work: Callable[[], Tensor]) -> Row:
        error = relative_error(work()[:rows], wanted)
        return {"error": error, "seconds": measure(clock, work, 1 if small else REPEATS).seconds}

    row = timed(_ours(case, tensors))
    if row["error"] is None or row["error"] > _ROUNDINGS * ACCURATE[case["dtype"]]:
        raise click.ClickException(f"the result of {name} is wrong, with an error of {row['error']}")
    for peer, theirs in zip(FUSED_PEERS, (torch.compile(function, dynamic=False), fused_attention)):
        try:
            if theirs:
                found = timed(partial(theirs, *tensors))
                row[peer] = found | {"speedup": found["seconds"] / row["seconds"]}
        except RuntimeError as failure:  # too little memory, or no compiler for the host
            row[peer] = {"failed": first_line(failure)}
    return row


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(CASES))
def main(names: tuple[str, ...]) -> None:
    device = open_device("cuda").device
    rows = {name: run(name, device) for name in names or CASES}
    click.echo("\n".join(table(FUSED_HEADER, fused_cells(rows), left=1)))


if __name__ == "__main__":
    main()
