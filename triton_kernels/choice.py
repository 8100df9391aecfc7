"""How one step runs: the decisions between a `Contraction` and its launches."""

from typing import NamedTuple

from ..planner.steps.contraction import Contraction
from .gpu import Gpu


class Demand(NamedTuple):
    """What a choice is made for."""

    contraction: Contraction
    gpu: Gpu
    precision: str  # "fast" allows TF32
    scratch: int  # the most bytes that the step may use beside its tensors
    tuning: bool  # whether the runners-up are wanted too, to be timed


class Tile(NamedTuple):
    """Rows, columns and depth in a product, where `lanes` has a run of the batch for the depth; outputs, 1
    and terms in a sum; y, x and z in a transpose."""

    m: int
    n: int
    k: int
    warps: int
    stages: int = 1


class Choice(NamedTuple):
    kernel: str  # transpose, multiply_sum, apply, or one of the matmuls: matmul, planes, tma, lanes
    tile: Tile
    shares: int = 1  # into how many the sum is split
    method: str = ""  # how a matmul multiplies: native, ieee, tf32 or split3
    swap: bool = False  # whether the second operand gives the rows
    pack: tuple[bool, bool] = (False, False)  # whether the rows' and the columns' operands are rewritten
    relay: bool = False  # whether the product is written batch-first, then transposed
    rounds: int = 1  # in how many parts the batch is done, so that they can share their scratch

    def __str__(self) -> str:
        tile = self.tile
        sizes = (tile.m, tile.k) if self.kernel == "multiply_sum" else tile[:3]
        packed = "".join(name for name, pack in zip("ab", self.pack) if pack)
        notes = [
            "x".join(map(str, sizes)),
            self.kernel if self.kernel in ("planes", "tma", "lanes") else self.method.removeprefix("native"),
            f"split {self.shares}" * (self.shares > 1),
            f"pack {packed}" * bool(packed),
            "relay" * self.relay,
            f"{self.rounds} rounds" * (self.rounds > 1),
        ]
        return ", ".join(filter(None, notes))
