"""What a poor layout adds to a matmul's time. A penalty of 0.5 makes the kernel take half as long again."""

from typing import NamedTuple

from ...planner.dtypes import HALVES
from ...planner.steps.contraction import ALIGNMENT
from ..gpu import LINE_BYTES, SECTOR_BYTES, Gpu
from .layout import COLUMNS, Access, packs_along_free

# An operand that is contiguous along the wrong axis. The figures are the prototype's, on Hopper.
_TF32_TRANSPOSE_PENALTY = 3.2  # it is loaded 4 bytes at a time unless K is fastest: 88 TFLOP/s against 373
_SPLIT3_TRANSPOSE_PENALTY = 0.3  # the right operand is transposed in registers: 73 TFLOP/s against 105
_BANK_CONFLICT_PENALTY = 3.1  # see `packs_along_free`: 3,594 us against 874 on `proj_out`

# No measurement is on record for the rest.
_TRANSPOSE_PENALTY = 0.04  # other 32-bit and 64-bit tiles leave shared memory in narrower loads
DIVISION_PENALTY = 0.05  # summed modes that do not merge cost a division in each step
COMPUTED_PENALTY = 0.5  # the tensor cores wait while a tile passes through registers
_WORST_SECTOR_PENALTY = 4  # for runs that leave most of each sector unused
_SHORT_RUN_PENALTY = 0.1  # for runs along the free modes that are shorter than a cache line
_FLOAT64_NARROW_PENALTY = 0.05  # its arithmetic is slow enough to hide more loads
_HALF_WIDTH_PENALTY = 0.5  # for loads of 8 bytes in place of 16
_NARROW_PENALTY = 1.5  # for narrower ones still
_THIN_TILE = 32  # the longest side of a tile that is taken to wait for memory, and not for arithmetic
_THIN_TILE_RELIEF = 3  # by which narrow loads then matter less


class StoreWaste(NamedTuple):
    """What each contiguous run of stores costs beyond its own bytes, as so many more bytes.

    With `aligned=37`, an output stored in runs of 128 bytes takes 37 / 128 longer to write.
    """

    aligned: float
    ragged: float  # where a short run ends inside a sector, which the memory must then read back


# Estimates, and not fitted: `python -m benchmarks.fit` finds that the prototype's times determine neither.
STORE_WASTE = StoreWaste(aligned=37, ragged=144)
_LONG_RUN_BYTES = 256  # from here on, a ragged end is not told apart; not measured
_WORST_STORE_PENALTY = 8  # not measured


def store_penalty(run_bytes: int, waste: StoreWaste = STORE_WASTE) -> float:
    """On the time that writing the output would take, were it contiguous."""
    ragged = run_bytes % SECTOR_BYTES != 0 and run_bytes < _LONG_RUN_BYTES
    wasted_bytes = waste.ragged if ragged else waste.aligned
    return min(_WORST_STORE_PENALTY, wasted_bytes / run_bytes)


def narrowness_penalty(found: Access, compute: str, other_size: int, other_side: int) -> float:
    """For short runs or narrow loads of an operand, whose tile has its free axis first.

    The other operand has `other_size` free indices, of which a tile takes `other_side`.
    """
    if found.run_bytes < SECTOR_BYTES:
        overfetch = SECTOR_BYTES / found.run_bytes
        return min(_WORST_SECTOR_PENALTY, overfetch / 2)  # it is one of two operands
    if found.vector_bytes < ALIGNMENT:
        if compute == "float64":
            penalty = _FLOAT64_NARROW_PENALTY
        elif found.vector_bytes == ALIGNMENT // 2:
            penalty = _HALF_WIDTH_PENALTY
        else:
            penalty = _NARROW_PENALTY
        # An operand that is read once waits for memory, however many instructions its loads take.
        read_once = other_size <= other_side <= _THIN_TILE
        return penalty / _THIN_TILE_RELIEF if read_once else penalty
    along_free = found.fast == 0
    return _SHORT_RUN_PENALTY if along_free and found.run_bytes < LINE_BYTES else 0.0


def direction_penalty(side: int, found: Access, compute: str, method: str, gpu: Gpu) -> float:
    """For an operand that is contiguous along the wrong axis. Its tile has its free axis first."""
    along_sum = found.fast == 1
    if packs_along_free(side, method):
        return _BANK_CONFLICT_PENALTY if along_sum else 0.0
    if along_sum or compute in HALVES or method == "ieee":
        return 0.0
    if method == "tf32" and gpu.shared_operands:
        return _TF32_TRANSPOSE_PENALTY
    if method == "split3" and side == COLUMNS:
        return _SPLIT3_TRANSPOSE_PENALTY
    return _TRANSPOSE_PENALTY
