"""The types with which a family says how it would run a step, or why it would not."""

from collections.abc import Iterable
from math import inf
from typing import NamedTuple

from ..planner.options import KernelOptions
from ..planner.steps.contraction import Contraction
from ..planner.text import plural
from .gpu import Gpu

# A generic matmul's time over the specialised one's on packed operands, whose stores are wider. No generic
# kernel is taken to come closer. Not measured.
GENERIC_SLOWDOWN = 1.1
# Of tiles that have fewer than three.
_SHOWN_SIDES = {
    "multiply_sum": "mk",
    "elementwise": "mk",
    "blocked": "mn",
    "scatter": "mn",
    "cumsum": "mk",
    "sort": "m",
    "rows": "mk",
}


class LoweringContext(NamedTuple):
    """A step, with all else that the choice of its kernel depends on."""

    contraction: Contraction  # the step
    gpu: Gpu
    options: KernelOptions
    scratch: int  # the most bytes that the step may use beside its tensors
    tuning: bool  # whether the runners-up are wanted too, to be timed


class Tile(NamedTuple):
    """The part of a step that one block of threads works on at a time.

    With `Tile(128, 64, 32, warps=4, stages=3)`, a matmul's block of 4 warps makes 128 x 64 outputs. It adds
    32 terms to each in every step of its loop, and has the operands of 3 steps in flight.

        kernel         m               n               k
        matmul, apply  rows            columns         terms
        int8           rows            columns         bytes of terms
        lanes, warps   rows            columns         indices of the batch
        blocked        rows            columns         1
        multiply_sum   outputs         1               terms
        elementwise    outputs         1               terms, or with none a second axis of outputs
        cumsum         outputs         1               terms
        scatter        runs            columns         1
        fused          rows            columns         terms of its products
        rows           rows            1               terms
        unfused        blocks          halvings        1
        sort           entries         1               1
        transpose      the side y      the side x      the side z (see `TransposeAxes`)
    """

    m: int
    n: int
    k: int
    warps: int  # of 32 threads each
    stages: int = 1  # Triton's `num_stages`; 1 is no pipeline


class Choice(NamedTuple):
    """Every decision about how a step runs. With the step and the GPU, it determines the launches.

    `Choice("matmul", Tile(128, 128, 64, 8, 3), splits=29, method="split3", pack=(False, True))` is three
    launches: one packs the columns' operand, one makes 29 partial products, and one adds those up.
    It prints as `128x128x64, split3, split 29, pack b`.

    The names that users see, in the field's terms:

        split3  3xTF32: three TF32 products of each operand's high and low bits
        planes  split-FP16 (Ootomo's scheme): the same on two float16 planes of each operand
        ieee    FFMA: plain multiply-adds, with no tensor cores
        tf32    one TF32 product
        moduli  the Ozaki scheme II: float64 from int8 products of residues
        digits  integers from int8 products of their bytes
        split   split-K
        relay   the output is written in the kernel's order, and then transposed
        rounds  `chunks`
        base    `generic`
    """

    kernel: str  # one of a family's, in `families.py`
    tile: Tile
    splits: int = 1  # how many blocks each take a part of one tile's sum ("split-K")
    method: str = ""  # how a matmul multiplies: "native", or one of the names above
    swap: bool = False  # whether the second operand gives the rows
    pack: tuple[bool, bool] = (False, False)  # whether the rows' and the columns' operands are rewritten
    transposes_output: bool = False  # whether the product is written batch-first, then transposed
    chunks: int = 1  # in how many parts the step is done, so that they can share their scratch
    generic: bool = False  # whether it launches generic kernels, and not ones compiled for the step
    # Whether a convolution's image is transposed first. The rest is for that copy.
    channels_last: bool = False
    held_moduli: int = 0  # of the `int8` kernels' 16, whose residues are stored at once
    parts: tuple["Choice", ...] = ()  # where a fused step's parts run separately, the choice for each

    def __str__(self) -> str:
        """Return the `tile` column of `einsum plan` and `einsum profile`, which users' scripts read."""
        tile = self.tile
        sides = [getattr(tile, side) for side in _SHOWN_SIDES.get(self.kernel, "mnk")]
        notes = [plural(tile.m, "block") if self.parts else "x".join(map(str, sides))]
        if self.kernel in ("planes", "tma", "lanes", "warps", "blend"):
            notes.append(self.kernel)
        elif self.method not in ("", "native"):
            notes.append(self.method)
        if self.channels_last:
            notes.append("channels last")
        if self.splits > 1:
            notes.append(f"split {self.splits}")
        if any(self.pack):
            notes.append("pack " + "".join(name for name, packed in zip("ab", self.pack) if packed))
        if self.transposes_output:
            notes.append("relay")
        if self.chunks > 1:
            notes.append(f"{self.chunks} rounds")
        if self.generic:
            notes.append("base")
        return ", ".join(notes)


class Timed(NamedTuple):
    """A choice with its estimated time."""

    seconds: float  # infinite where a family has no estimate, and chooses by a heuristic
    choice: Choice


class Excluded(NamedTuple):
    """Why a family, or one of its kernels or methods, has no choice for a step.

    `plan --explain` prints the name and then the reason: "tf32 needs --precision fast".
    """

    name: str
    reason: str
    is_obvious: bool = False  # not printed: nobody asks why a matrix product is not run as a transpose


KernelVerdict = Timed | Excluded  # a chooser returns a list of these, with its best choice first


def timed_in(verdicts: Iterable[KernelVerdict]) -> list[Timed]:
    return [x for x in verdicts if isinstance(x, Timed)]


def unestimated(choices: Iterable[Choice]) -> list[KernelVerdict]:
    """Return choices that have no estimates as verdicts, in the same order."""
    return [Timed(inf, choice) for choice in choices]


def by_time(timed: Iterable[Timed]) -> list[Timed]:
    """Sort choices by their estimates, the fastest first. Ties keep their order."""
    return sorted(timed, key=lambda x: x.seconds)
