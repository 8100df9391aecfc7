"""Programs that index, on `cpu`, beside the same in torch or NumPy: `python -m benchmarks.indexing`."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import click
import numpy as np
import torch
from torch.nn import functional

import triton_einsum

from .common import ROOT

_TARGET = 2  # times a peer's time
_PAUSE_SECONDS = 0.3  # before a turn, since the last library's idle threads spin for a while
_CALLS_IN_TURN = 5


class Race(NamedTuple):
    """One job, as a program and as each peer's calls. All return the same array."""

    ours: Callable[[], Any]
    peers: Mapping[str, Callable[[], Any]]


def gpt2() -> Race:
    """The logits after 128 tokens, with random weights of distilgpt2's shapes."""
    tokens, width, heads, layers, words = 128, 768, 12, 6, 50257
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (words, width), "wpe.weight": (1024, width)}
    linear = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for norm in ("ln_f", *(f"h.{n}.ln_{i}" for n in range(layers) for i in (1, 2))):
        shapes |= {f"{norm}.weight": (width,), f"{norm}.bias": (width,)}
    for name, (rows, columns) in ((f"h.{n}.{x}", size) for n in range(layers) for x, size in linear.items()):
        shapes |= {f"{name}.weight": (rows * width, columns * width), f"{name}.bias": (columns * width,)}
    weights = {name: 0.02 * torch.randn(shape) + ("ln_" in name) for name, shape in shapes.items()}
    ids = torch.randint(words, (tokens,))

    def by_hand() -> torch.Tensor:
        def normed(x: torch.Tensor, name: str) -> torch.Tensor:
            return functional.layer_norm(x, (width,), weights[f"{name}.weight"], weights[f"{name}.bias"])

        def dense(x: torch.Tensor, name: str) -> torch.Tensor:
            return torch.addmm(weights[f"{name}.bias"], x, weights[f"{name}.weight"])

        x = weights["wte.weight"][ids] + weights["wpe.weight"][:tokens]
        for n in range(layers):
            qkv = dense(normed(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn").view(1, tokens, 3, heads, -1)
            q, k, v = qkv.permute(2, 0, 3, 1, 4)
            attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + dense(attended.transpose(1, 2).reshape(tokens, width), f"h.{n}.attn.c_proj")
            hidden = functional.gelu(dense(normed(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc"), approximate="tanh")
            x = x + dense(hidden, f"h.{n}.mlp.c_proj")
        return weights["wte.weight"] @ normed(x[-1], "ln_f")

    text = (ROOT / "examples/gpt2.ein").read_text()
    model = triton_einsum.program(text, outputs="logits", sizes={"head": heads, "part": 3})
    inputs = {f"transformer.{name}": x for name, x in weights.items()} | {"ids": ids}
    return Race(lambda: model(inputs)["logits"], {"torch": by_hand})


def convolution(channels: int, side: int) -> Race:
    """A 3x3 convolution of 8 images, as in a stage of ResNet-34. `side` is the result's."""
    x, w = torch.randn(8, channels, side + 2, side + 2), torch.randn(channels, channels, 3, 3)
    convolve = triton_einsum.program("y[n,o,i,j] = x[n,c,i+a,j+b] * w[o,c,a,b]")
    windows = np.lib.stride_tricks.sliding_window_view(x.numpy(), (3, 3), (2, 3))
    peers = {
        "torch": lambda: functional.conv2d(x, w),
        "NumPy": lambda: np.ascontiguousarray(
            np.einsum("ncijab,ocab->noij", windows, w.numpy(), optimize=True)
        ),
    }
    return Race(lambda: convolve(x=x, w=w)["y"], peers)


def finite_elements() -> Race:
    """A stiffness matrix's action, element by element, on a grid of 64 x 64 x 64 bricks with 8 nodes each."""
    rng, side = np.random.default_rng(0), 64
    nodes = np.arange((side + 1) ** 3).reshape([side + 1] * 3)
    conn = np.stack(
        [nodes[i : i + side, j : j + side, k : k + side].ravel() for i, j, k in np.ndindex(2, 2, 2)], 1
    )
    K, u = rng.standard_normal((side**3, 8, 8)), rng.standard_normal(nodes.size)
    apply = triton_einsum.program(
        "y[n] = zeros_like(u[n]); y[conn[e,i]] += K[e,i,j] * u[conn[e,j]]", device="cpu"
    )

    def by_hand() -> Any:
        return np.bincount(conn.ravel(), np.einsum("eij,ej->ei", K, u[conn]).ravel(), u.size)

    return Race(lambda: apply(K=K, u=u, conn=conn)["y"], {"NumPy": by_hand})


_RACES: dict[str, Callable[[], Race]] = {
    "gpt2": gpt2,
    "convolution-64": partial(convolution, 64, 56),
    "convolution-128": partial(convolution, 128, 28),
    "convolution-256": partial(convolution, 256, 14),
    "finite-elements": finite_elements,
}


def _seconds(work: Callable[[], object]) -> list[float]:
    time.sleep(_PAUSE_SECONDS)
    seconds = []
    for _ in range(_CALLS_IN_TURN):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return seconds


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(_RACES))
@click.option(
    "--rounds", default=5, show_default=True, help="In each, every library takes a turn of 5 calls."
)
def main(names: tuple[str, ...], rounds: int) -> None:
    torch.manual_seed(0)
    ratios = []
    for name in names or _RACES:
        ours, peers = _RACES[name]()
        for wanted in (np.asarray(theirs()) for theirs in peers.values()):
            tolerance = 1000 * np.finfo(wanted.dtype).eps * np.abs(wanted).max()
            np.testing.assert_allclose(ours(), wanted, rtol=0, atol=tolerance)
        turns = [[_seconds(work) for work in (ours, *peers.values())] for _ in range(rounds)]
        mine, *others = (median(x for turn in own for x in turn) for own in zip(*turns))
        ratios += [mine / x for x in others]
        beside = (f"{peer} {1e3 * x:.1f} ms ({mine / x:.2f} times)" for peer, x in zip(peers, others))
        click.echo(f"{name:16} einsum {1e3 * mine:.1f} ms, {', '.join(beside)}")
    raise SystemExit(max(ratios) > _TARGET)


if __name__ == "__main__":
    main()
