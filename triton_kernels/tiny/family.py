"""Group independent tiny steps into launches, and write the table that those read.

A step is tiny if its launch would take longer than its work. Steps are grouped as they are scheduled, so this
family is no row of `families.py`.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planner.dtypes import HALF_TYPES, accumulator, is_complex, real
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import Contraction
from ..gpu import WARP
from ..launch import Launch, Pointer, Type
from ..views import INDEX_LIMIT, scalar_type
from .table import MAGIC_SHIFT, WORD_BYTES, Header, Start, TableMode

NAME = "tiny"  # as `einsum plan` and `einsum profile` show it
TILE_OUTPUTS, TILE_TERMS = WARP, 16  # a block's, which makes four points for each thread
TILE = f"{TILE_OUTPUTS}x{TILE_TERMS}"  # as `einsum plan` and `einsum profile` show it
# Neither bound is measured. Each keeps a step to about the time that the host takes for one launch.
_MOST_TERMS = 256  # a block takes its tiles of terms in turn, and waits for memory at each
_MOST_TILES = 1024  # about as many blocks as a large GPU runs at once


def blocks_of(step: Contraction) -> int:
    return ceil_div(step.size(step.kept), TILE_OUTPUTS)


def tiny_dtypes(result: str) -> list[str]:
    """Return the dtypes whose tiny kernels an einsum with a result of this dtype uses."""
    return [] if result == "bool" else list(dict.fromkeys([result, real(result), accumulator(result)]))


def tiny_dtype(step: Contraction) -> str | None:
    """Return the dtype of the tiny kernel that can run a step, or None if the step is not tiny.

    A half type's kernel also takes float32 tensors, and a complex type's takes real operands.

    >>> from triton_einsum.planner.steps.contraction import Strided
    >>> half, single = Strided("float16", (1,)), Strided("float32", (1,))
    >>> [tiny_dtype(Contraction((size,), (half, single), single, "float32")) for size in (100, 100_000)]
    ['float16', None]
    """
    terms = step.size(step.summed)
    tiles = blocks_of(step) * ceil_div(max(terms, 1), TILE_TERMS)
    if not step.is_product or terms > _MOST_TERMS or not 0 < tiles <= _MOST_TILES:
        return None
    dtypes = {x.dtype for x in step.tensors}
    dtype = min(dtypes.intersection(HALF_TYPES), default=step.output.dtype)
    if dtype == "bool" or not dtypes <= {dtype, real(dtype), accumulator(dtype)}:
        return None
    if step.compute not in (real(dtype), accumulator(dtype)):
        return None
    scalars = 2 if is_complex(dtype) else 1
    farthest = max(sum([abs(s) * n for s, n in zip(x.strides, step.extents)]) for x in step.tensors)
    return dtype if scalars * farthest < INDEX_LIMIT else None


# Buffers that one launch can reach. A block picks each tensor's by comparing with them all. Not measured.
_BASES = 32
_WARPS = 4


class TinyStep(NamedTuple):
    """A tiny step, with the buffer and the offset in bytes of each of its tensors."""

    contraction: Contraction
    places: Sequence[tuple[int, int]]


class TinyShape(NamedTuple):
    """The constants that the kernel is compiled for."""

    outputs: int  # of a tile
    terms: int
    accumulator: Type  # also the type of each scalar of a tensor that is not narrow
    complex: bool
    half: bool
    narrow: Type  # of a narrow tensor's scalars


class TinyTable:
    """The table of tiny steps, which grows with each `add`.

    Its `words` must be on the device before any of the launches starts.
    """

    def __init__(self) -> None:
        self.words = array("i")

    def add(self, members: Sequence[TinyStep]) -> Iterator[tuple[Launch, list[int]]]:
        """Add steps of which none reads what another writes, and yield their launches.

        A launch's first slot is the table, and the others are the buffers that are listed with it.
        """
        by_dtype: dict[str, list[TinyStep]] = {}
        for member in members:
            dtype = tiny_dtype(member.contraction)
            assert dtype is not None
            by_dtype.setdefault(dtype, []).append(member)
        for dtype, alike in by_dtype.items():
            for sharing, buffers in _within_the_bases(alike):
                yield self._add_launch(dtype, sharing, buffers), buffers

    def _add_launch(self, dtype: str, members: Sequence[TinyStep], buffers: list[int]) -> Launch:
        rows: list[int] = []  # for each block, the word at which its step's row starts
        for step, places in members:
            row = row_of(step, dtype, len(rows), [(buffers.index(x), offset) for x, offset in places])
            rows += [len(self.words)] * blocks_of(step)
            self.words.extend(row)
        rows_at = WORD_BYTES * len(self.words)
        self.words.extend(rows)
        return launch_of(dtype, len(rows), rows_at, len(buffers))


def _within_the_bases(members: Sequence[TinyStep]) -> Iterator[tuple[list[TinyStep], list[int]]]:
    """Yield runs of steps that use at most _BASES buffers, each with the buffers that it uses."""
    run: list[TinyStep] = []
    buffers: dict[int, None] = {}  # in the order of their first use
    for member in members:
        own = dict.fromkeys(buffer for buffer, _ in member.places)
        if len(buffers | own) > _BASES:
            yield run, list(buffers)
            run, buffers = [], {}
        run.append(member)
        buffers |= own
    yield run, list(buffers)


def lone_launch(step: Contraction) -> Launch:
    """Return the launch that a tiny step would get by itself, to compile it or to describe it."""
    dtype = tiny_dtype(step)
    assert dtype is not None
    return launch_of(dtype, blocks_of(step))


def launch_of(dtype: str, blocks: int = 1, rows_at: int = 0, buffers: int = 1) -> Launch:
    """Return a launch. All of one dtype have the same variant, so the defaults serve to compile it."""
    table, rows = (Pointer(0, offset, "*i32", WORD_BYTES) for offset in (0, rows_at))
    bases = tuple(Pointer(1 + min(i, buffers - 1), 0, "*i8", 1) for i in range(_BASES))
    wide, narrow = scalar_type(real(accumulator(dtype))), scalar_type(real(dtype))
    shape = TinyShape(TILE_OUTPUTS, TILE_TERMS, wide, is_complex(dtype), dtype in HALF_TYPES, narrow)
    return Launch("tiny.kernel.tiny", f"{NAME}_{dtype}", (blocks, 1), (table, rows, bases, shape), _WARPS)


def row_of(step: Contraction, dtype: str, first_block: int, starts: Sequence[tuple[int, int]]) -> list[int]:
    """Return a step's row for the kernel of this dtype. `starts` has each tensor's base and offset."""
    kept, summed = ([mode for mode in modes if step.extents[mode] > 1] for modes in (step.kept, step.summed))
    terms = step.size(step.summed) if step.operands else 0
    counts = len(kept), len(summed), len(step.operands), int(bool(step.addend))
    row = list(Header(first_block, step.size(kept), terms, *counts))
    for tensor, (base, offset) in zip(step.tensors, starts):
        scalars = 2 if is_complex(tensor.dtype) else 1
        narrow = tensor.dtype in HALF_TYPES or (is_complex(dtype) and scalars == 1)
        row += Start(base, offset, int(narrow), int(tensor.conjugate))
        for mode in kept + summed:
            extent = step.extents[mode]
            row += TableMode(extent, ceil_div(1 << MAGIC_SHIFT, extent), scalars * tensor.strides[mode])
    return row


def table_bytes(step: Contraction) -> int:
    """Return the most that a step adds to a table: its row, and for each block a word that locates it."""
    record = len(Start._fields) + len(step.extents) * len(TableMode._fields)
    return WORD_BYTES * (len(Header._fields) + len(step.tensors) * record + blocks_of(step))
