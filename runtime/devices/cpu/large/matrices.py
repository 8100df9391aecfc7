"""Maps a contraction's modes onto the matrices that BLAS takes, and makes the calls for one block."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from .....planner.dtypes import is_complex, itemsize
from .....planner.rounding import ceil_div
from .....planner.steps.contraction import Contraction, Strided
from ...sequence import KernelCallable
from ..matmul import contiguous_runs, multiplier
from ..views import Viewer, strided_viewer
from .blocks import fastest_first
from .copies import element_nanoseconds
from .packing import OUTPUT, PackBuffer

ModeGroup = tuple[int, ...]  # slowest first

# Multiply-adds up to which OpenBLAS keeps to one thread: see `interface/gemm.c` and `gemv.c` in its source.
# The first two were measured in its versions 0.3.27 and 0.3.31, which come with NumPy 2.0 and 2.4.
_SMALL_CALL = (1 << 19) - 1
_SMALL_COMPLEX_CALL = (1 << 16) - 1
_SMALL_VECTOR_CALL = 4095
_FEWEST_ROWS = 16  # in a single-threaded call. With fewer, BLAS mostly loads the other operand
_FEWEST_COLUMNS = 128  # in such a call. Fewer would leave short runs along the output's fastest side


class GemmModes(NamedTuple):
    """A mapping of modes to a matrix product, which is repeated for each index of the other modes.

    `output[rows, columns] = left[rows, terms] @ right[terms, columns]`.
    The output, or its buffer, has its columns fastest.
    """

    left: int  # an operand's index; the other of the first two is the right one
    rows: ModeGroup
    terms: ModeGroup
    columns: ModeGroup


class MatrixPlacement(NamedTuple):
    """Where BLAS finds a tensor's matrices: in place, or packed in a buffer."""

    slow: ModeGroup
    fast: ModeGroup
    buffer: PackBuffer | None = None
    element_ns: float = 0.0  # to move an element into the buffer, or out of the output's


def small_call(m: int, n: int, k: int, work: str) -> tuple[int, int] | None:
    """Return the rows and columns of calls that BLAS runs on one thread, or None if they would be too thin.

    >>> small_call(1000, 32, 64, "float32"), small_call(1000, 500, 500, "float32")
    ((250, 32), None)
    """
    most = _SMALL_COMPLEX_CALL if is_complex(work) else _SMALL_CALL
    room = (_SMALL_VECTOR_CALL if min(m, n) == 1 else most) // k
    if m * n <= room:
        return m, n
    if n > m and room // m >= _FEWEST_COLUMNS:
        return m, room // m // _FEWEST_ROWS * _FEWEST_ROWS
    if room // n >= _FEWEST_ROWS:
        return ceil_div(m, ceil_div(m, room // n)), n
    return None


def matrices_of(step: Contraction) -> Iterator[GemmModes]:
    """Yield the mappings of a step's modes to matrices that are worth estimating."""
    operands, summed = step.operands[:2], step.summed
    sides = [_groupings(step, free, x) for x, free in zip(operands, step.groups[1:3])]
    orders = [tuple(mode for mode in fastest_first(x)[::-1] if mode in summed) for x in operands]
    for free, left, terms in product(product(*sides), (0, 1), dict.fromkeys(orders)):
        yield GemmModes(left, free[left], terms, free[1 - left])


def _groupings(step: Contraction, free: Sequence[int], operand: Strided) -> list[ModeGroup]:
    """Return the groups of an operand's free modes that could form one side of its matrices."""
    found = []
    for tensors in ([operand, step.output], [operand], [step.output]):
        runs = contiguous_runs(step, free, tensors)
        found += [run for run in runs if run and any(x.strides[run[-1]] == 1 for x in tensors)]
        if len(tensors) == 1:
            found.append([mode for run in runs for mode in run])
        else:
            found.append(max(runs, key=step.size))
    return list(dict.fromkeys(map(tuple, found)))


def placements(
    step: Contraction, index: int, slow: ModeGroup, fast: ModeGroup, work: str
) -> list[MatrixPlacement]:
    """Return the placements of an operand or the `OUTPUT`: in place if that is possible, and in a buffer."""
    tensor = step.tensors[index]
    modes = fastest_first(tensor)
    buffer = PackBuffer(
        work, [*fast[::-1], *slow[::-1], *(mode for mode in modes if mode not in slow + fast)]
    )
    buffered = buffer.strided(step.extents)
    if index == OUTPUT:
        element_ns = element_nanoseconds(step.extents, buffered, tensor, modes)
    else:
        element_ns = element_nanoseconds(step.extents, tensor, buffered, buffer.modes)
    in_place = [MatrixPlacement(slow, fast)] if _is_ready(step, tensor, slow, fast, work) else []
    return [*in_place, MatrixPlacement(slow, fast, buffer, element_ns)]


def _is_ready(step: Contraction, tensor: Strided, slow: ModeGroup, fast: ModeGroup, work: str) -> bool:
    """Return whether BLAS can use the tensor in place, with no copy."""
    strides = tensor.strides
    if tensor.dtype != work or tensor.conjugate or any(strides[mode] <= 0 for mode in slow + fast):
        return False
    if any(strides[a] != strides[b] * step.extents[b] for x in (slow, fast) for a, b in pairwise(x)):
        return False
    if not fast:  # a vector may have any stride
        return True
    return strides[fast[-1]] == 1 and (not slow or strides[slow[-1]] >= step.size(fast))


class _CallSeries(NamedTuple):
    """A series of equal BLAS calls along one side of the matrices."""

    side: ModeGroup
    start: int
    calls: int
    length: int


def blas_callable(
    matrices: GemmModes, in_small_calls: bool, outputs: int, block: Contraction
) -> KernelCallable:
    """Return the callable that multiplies one block by `numpy.matmul`. `outputs` counts the whole step's."""
    left, rows, terms, columns = matrices
    m, n, k = (block.size(modes) for modes in (rows, columns, terms))
    height, width = (in_small_calls and small_call(m, n, k, block.output.dtype)) or (m, n)
    side, extent, length = (rows, m, height) if height < m else (columns, n, width)
    calls, rest = divmod(extent, length)
    cuts = [_CallSeries(side, 0, calls, length)]
    if rest:
        cuts.append(_CallSeries(side, extent - rest, 1, rest))

    others = [mode for mode in fastest_first(block.output)[::-1] if mode not in rows + columns]
    batch = [mode for mode in others if block.extents[mode] > 1]
    tensors = (block.operands[left], block.operands[1 - left], block.output)
    sides = ((rows, terms), (terms, columns), (rows, columns))
    parts = [[_stack(block, x, batch, own, cut) for x, own in zip(tensors, sides)] for cut in cuts]
    multiply = multiplier(k, outputs)

    def run(addresses: Sequence[int]) -> None:
        for a, b, output in parts:
            multiply(a(addresses[left]), b(addresses[1 - left]), output(addresses[OUTPUT]))

    return run


def _stack(
    block: Contraction, tensor: Strided, batch: list[int], sides: Sequence[ModeGroup], cut: _CallSeries
) -> Viewer:
    """Return a tensor's viewer with an axis for each batch mode, one for the calls and two for the matrix."""
    shape = [block.extents[mode] if tensor.strides[mode] else 1 for mode in batch]
    shape += [cut.calls, *(cut.length if modes == cut.side else block.size(modes) for modes in sides)]
    along_cut = tensor.strides[cut.side[-1]] if cut.side else 0
    strides = [tensor.strides[mode] for mode in batch]
    strides += [cut.length * along_cut, *(tensor.strides[modes[-1]] if modes else 1 for modes in sides)]
    view, start = strided_viewer(tensor.dtype, shape, strides), cut.start * along_cut * itemsize(tensor.dtype)
    return (lambda address: view(address + start)) if start else view
