"""Runs a contraction as one call of `numpy.matmul`, which uses BLAS."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from ....planner.dtypes import double, is_integral, itemsize, real
from ....planner.steps.contraction import Contraction, Strided
from ...arrays.blocks import Array
from ...arrays.dtypes import numpy_dtype
from ..sequence import KernelCallable
from .blas import between_forks
from .sums import DOUBLE_SUM_BLOCK
from .views import (
    ArrayReader,
    NumpyProduct,
    Viewer,
    operand_reader,
    shared_broadcast_modes,
    strided_viewer,
    viewer,
)

# The most terms that BLAS may add sequentially, where it does not block a sum itself.
# Added that way, 256 equal float32 terms were off by up to 2.7e-6, 500 by 4.6e-6, and 1,000 by 1.3e-5.
_SUM_BLOCK = 256
# A float64 sum up to this length is not blocked: one block and a remainder cost more than they gain.
_WHOLE_DOUBLE_SUM = 2 * _SUM_BLOCK - 1
_THIN_SIDE = 32  # with at most 32 rows or columns, the partial sums are at most 1/8 of the larger operand
MAX_SUM_BLOCK = 4096  # the most float32 terms that BLAS may add sequentially, if there are few outputs
_FEW_OUTPUTS = 1 << 17  # the float64 accumulators of this many outputs take 1 MiB. Not measured.
SMALL_PRODUCT = 100**3  # multiply-adds, up to which OpenBLAS's kernel for AVX-512 does not block its sum
# A batch of products with fewer multiply-adds each runs in a plain loop. Not measured.
_LEAST_BLAS_WORK = 256
_USEFUL_SIDE = 48  # BLAS is efficient from this matrix side on, so a longer one is not worth a copy
LARGE_BYTES = 2 << 20  # a step whose tensors are larger goes to `large/`, whose search then pays
# With so few rows or columns, as in decoding, a product is over so soon that the search pays only later.
_THIN_ROWS, _THIN_BYTES = 8, 8 << 20
# A longer sum may have to be split, or added in two levels.
_LONGEST_PLAIN_SUMS = {"float32": MAX_SUM_BLOCK, "float64": DOUBLE_SUM_BLOCK}
_NO_SIDE = 1, 1, 1, 1  # a side of a product that has no mode, so that the matrix is a vector

_Matmul = Callable[[Array, Array, Array | None], Array]
_matmul: _Matmul = between_forks(np.matmul)


class _StackModes(NamedTuple):
    """A tensor's modes as a stack of matrices, slowest first in each group."""

    batch: list[int]  # what `numpy.matmul` loops over
    rows: list[int]
    columns: list[int]

    @property
    def modes(self) -> list[int]:
        return self.batch + self.rows + self.columns


def suits_blas(contraction: Contraction) -> bool:
    """Return whether a contraction can run as a batched matrix product, and is large enough to gain."""
    operands = contraction.operands
    if len(operands) < 2 or is_integral(contraction.compute):
        return False
    batch, left, right, summed = contraction.groups
    k = contraction.size(summed)
    if k <= 1 or (contraction.size(batch) > 1 and k * contraction.size(left + right) < _LEAST_BLAS_WORK):
        return False
    if not all(operands[0].strides[mode] and operands[1].strides[mode] for mode in summed):
        return False
    # A factor with a summed mode must multiply an operand. Any other can multiply the product.
    inside_sum = [x for x in operands[2:] if any(x.strides[mode] for mode in summed)]
    return all(_side_of(contraction, factor) is not None for factor in inside_sum)


def plain_matmul(contraction: Contraction) -> KernelCallable | None:
    """Return the callable of a small step that is a stack of matrices as it lies, or None for any other step.

    Most steps are such. Seeing that at once takes a tenth of the time that arranging their modes does.
    """
    extents, operands, output, dtype = contraction[:4]
    if (
        len(operands) != 2
        or contraction.addend
        or dtype not in _LONGEST_PLAIN_SUMS
        or not contraction.is_product
    ):
        return None
    first, second = operands
    if not first.dtype == second.dtype == output.dtype == dtype or first.conjugate or second.conjugate:
        return None
    # Each mode is its extent and its stride in each tensor. The sides are the columns, rows and terms.
    batch, sides = [], [_NO_SIDE] * 3
    for mode in zip(extents, first.strides, second.strides, output.strides):
        if (lacking := mode.count(0)) == 0:
            batch.append(mode)
        elif lacking > 1 or min(mode) < 0 or not mode[0] or sides[mode.index(0) - 1] is not _NO_SIDE:
            return None
        else:
            sides[mode.index(0) - 1] = mode
    (n, _, b_n, c_n), (m, a_m, _, c_m), (k, a_k, b_k, _) = sides
    counts, a_batch, b_batch, c_batch = zip(*reversed(batch)) if batch else ((),) * 4
    most_bytes = _THIN_BYTES if min(m, n) <= _THIN_ROWS else LARGE_BYTES
    outputs = prod(counts) * m * n
    if not 1 < k <= _LONGEST_PLAIN_SUMS[dtype] or (batch and m * n * k < _LEAST_BLAS_WORK):
        return None
    if (outputs + prod(counts) * (m + n) * k) * itemsize(dtype) > most_bytes:
        return None
    if not (1 in (a_m, a_k) and 1 in (b_k, b_n) and 1 in (c_m, c_n)):
        return None
    left = strided_viewer(dtype, (*counts, m, k), (*a_batch, a_m, a_k))
    right = strided_viewer(dtype, (*counts, k, n), (*b_batch, b_k, b_n))
    result, multiply = strided_viewer(dtype, (*counts, m, n), (*c_batch, c_m, c_n)), multiplier(k, outputs)
    return partial(_multiply_stacks, multiply, left, right, result)


def _multiply_stacks(
    multiply: _Matmul, left: Viewer, right: Viewer, result: Viewer, addresses: Sequence[int]
) -> None:
    multiply(left(addresses[0]), right(addresses[1]), result(addresses[2]))


def matmul(contraction: Contraction, work: str) -> NumpyProduct:
    """Return a contraction's product as a call of `numpy.matmul` in the dtype `work`."""
    operands, summed = contraction.operands, contraction.summed
    left, right, result = _arrangement(contraction)
    factors = factors_by_side(contraction)

    readers, copied = [], []
    for side, matrices in enumerate((left, right)):
        operand = operands[side]
        if _is_ready(contraction, operand, matrices, work) and not (operand.conjugate or factors[side]):
            readers.append(_in_place(contraction, side, matrices))
        else:
            readers.append(_copied(contraction, side, matrices, factors[side], work))
            copied.append(operand)
    read_left, read_right = readers
    multiply = multiplier(contraction.size(summed), contraction.size(contraction.kept))
    shape = [contraction.extents[mode] for mode in result.modes]
    in_place = not contraction.addend and _is_ready(contraction, contraction.output, result, work)
    output = _stack_viewer(contraction, contraction.output, result)

    def into_output(addresses: Sequence[int]) -> Array:
        return multiply(read_left(addresses), read_right(addresses), output(addresses[-1]))

    def into_new(addresses: Sequence[int]) -> Array:
        return multiply(read_left(addresses), read_right(addresses), None).reshape(shape)

    product = (
        NumpyProduct(into_output, None, copied) if in_place else NumpyProduct(into_new, result.modes, copied)
    )
    return _with_factors(contraction, product, factors[None], result.modes, work)


def factors_by_side(contraction: Contraction) -> dict[int | None, list[int]]:
    """Group the operands after the second by the operand that they multiply, or None for the product."""
    factors: dict[int | None, list[int]] = {0: [], 1: [], None: []}
    for index, factor in enumerate(contraction.operands[2:], 2):
        inside_sum = any(factor.strides[mode] for mode in contraction.summed)
        factors[_side_of(contraction, factor) if inside_sum else None].append(index)
    return factors


def _side_of(contraction: Contraction, factor: Strided) -> int | None:
    """Return the operand, 0 or 1, that a fused factor can multiply without enlarging it, or None."""
    for side in sorted((0, 1), key=lambda i: contraction.bytes_of(contraction.operands[i])):
        if all(own or not stride for own, stride in zip(contraction.operands[side].strides, factor.strides)):
            return side
    return None


def _arrangement(contraction: Contraction) -> tuple[_StackModes, _StackModes, _StackModes]:
    """Return the modes of the left operand, the right operand and the output as stacks of matrices.

    Free modes that cannot be merged join the batch, which saves a copy.
    """
    operands, output, size = contraction.operands, contraction.output, contraction.size
    _, left, right, summed = contraction.groups
    larger = max(operands[:2], key=contraction.bytes_of)
    terms = [mode for run in contiguous_runs(contraction, summed, [larger]) for mode in run]
    sides = []
    for operand, free in zip(operands, (left, right)):
        runs = contiguous_runs(contraction, free, [operand, output])
        best = max(
            runs, key=lambda run: (size(run) >= _USEFUL_SIDE, _unit_strides(run, operand, output), size(run))
        )
        sides.append(best if size(best) >= _USEFUL_SIDE else [mode for run in runs for mode in run])
    rows, columns = sides
    others = [mode for mode in reversed(contraction.kept) if mode not in rows + columns]
    batch = [mode for mode in others if contraction.extents[mode] != 1]
    return (
        _StackModes(batch, rows, terms),
        _StackModes(batch, terms, columns),
        _StackModes(batch, rows, columns),
    )


def contiguous_runs(
    contraction: Contraction, modes: Sequence[int], tensors: Sequence[Strided]
) -> list[list[int]]:
    """Partition modes, slowest first, into runs that are contiguous in all of these tensors."""
    runs: list[list[int]] = []
    for mode in sorted(modes, key=lambda mode: -abs(tensors[0].strides[mode])):
        extent = contraction.extents[mode]
        if runs and all(x.strides[runs[-1][-1]] == x.strides[mode] * extent for x in tensors):
            runs[-1].append(mode)
        elif extent > 1:
            runs.append([mode])
    return runs or [[]]


def _unit_strides(modes: Sequence[int], *tensors: Strided) -> int:
    """Return how many of the tensors have stride 1 along one of the modes."""
    return sum(any(x.strides[mode] == 1 for mode in modes) for x in tensors)


def _is_ready(contraction: Contraction, tensor: Strided, matrices: _StackModes, work: str) -> bool:
    """Return whether BLAS can use the tensor in place, with no copy."""
    _, rows, columns = matrices
    merged = all(contiguous_runs(contraction, modes, [tensor]) == [modes] for modes in (rows, columns))
    forward = all(tensor.strides[mode] > 0 for mode in rows + columns)
    is_vector = not (rows and columns)  # which may have any stride
    has_unit_stride = _unit_strides(rows + columns, tensor) > 0
    return merged and forward and tensor.dtype == work and (is_vector or has_unit_stride)


def _stack_shape(contraction: Contraction, tensor: Strided, matrices: _StackModes, first: bool) -> list[int]:
    """Return a tensor's shape as a stack of matrices. The `first` operand takes `shared_broadcast_modes`."""
    broadcast = shared_broadcast_modes(contraction) if first else []
    batch = [contraction.extents[i] if tensor.strides[i] or i in broadcast else 1 for i in matrices.batch]
    return [*batch, contraction.size(matrices.rows), contraction.size(matrices.columns)]


def _stack_viewer(
    contraction: Contraction, tensor: Strided, matrices: _StackModes, first: bool = False
) -> Viewer:
    """Return the viewer of a tensor that `_is_ready`, as a stack of matrices."""
    strides = [tensor.strides[mode] for mode in matrices.batch]
    strides += [tensor.strides[modes[-1]] if modes else 1 for modes in (matrices.rows, matrices.columns)]
    return strided_viewer(tensor.dtype, _stack_shape(contraction, tensor, matrices, first), strides)


def _in_place(contraction: Contraction, side: int, matrices: _StackModes) -> ArrayReader:
    view = _stack_viewer(contraction, contraction.operands[side], matrices, first=side == 0)
    return lambda addresses: view(addresses[side])


def _copied(
    contraction: Contraction, side: int, matrices: _StackModes, factors: list[int], work: str
) -> ArrayReader:
    """Return a reader that copies an operand, times its factors, into contiguous matrices.

    The copy is column-major if that is closer to the operand's own layout.
    """
    operand, dtype = contraction.operands[side], numpy_dtype(work)
    batch, rows, columns = matrices
    closest = min(rows + columns, key=lambda mode: (not operand.strides[mode], abs(operand.strides[mode])))
    transposed = closest in rows
    stored = _StackModes(batch, columns, rows) if transposed else matrices
    shape = _stack_shape(contraction, operand, stored, first=side == 0)
    read, *read_factors = (operand_reader(contraction, i, stored.modes) for i in (side, *factors))

    def copy(addresses: Sequence[int]) -> Array:
        array = read(addresses)
        for read_factor in read_factors:
            array = np.multiply(array, read_factor(addresses), dtype=dtype, casting="unsafe", order="C")
        stack = np.ascontiguousarray(array, dtype).reshape(shape)
        return stack.mT if transposed else stack

    return copy


def _with_factors(
    contraction: Contraction, product: NumpyProduct, factors: list[int], modes: list[int], work: str
) -> NumpyProduct:
    """Return the product multiplied by these operands, which have no summed mode."""
    if not factors:
        return product
    dtype, output = numpy_dtype(work), viewer(contraction.extents, contraction.output, modes=modes)
    readers = [operand_reader(contraction, index, modes) for index in factors]

    def compute(addresses: Sequence[int]) -> Array:
        result = product.compute(addresses)
        if product.modes is None:
            result = output(addresses[-1])
        for read in readers:
            np.multiply(result, read(addresses), out=result, dtype=dtype, casting="unsafe")
        return result

    return product._replace(compute=compute)


def sum_block_length(m: int, n: int, k: int, work: str, strided: bool, outputs: int) -> int | None:
    """Return the most terms that one BLAS call may add, or None for all. `outputs` counts the whole step's.

    BLAS adds terms sequentially in a small product, and along the strided sum of a float32 matrix-vector
    product. Otherwise it adds blocks of up to 512 terms, depending on the processor, and in float32 those
    drift too. So a thin float32 product, whose partial sums cost little, takes short blocks on every
    processor.
    """
    single_precision = real(work) == "float32"
    if k <= (_SUM_BLOCK if single_precision else _WHOLE_DOUBLE_SUM):
        return None
    if min(m, n) == 1:
        is_short = single_precision and strided
    else:
        is_short = m * n * k <= SMALL_PRODUCT or (work == "float32" and min(m, n) <= _THIN_SIDE)
    if is_short:
        return _SUM_BLOCK
    if not (single_precision and k > MAX_SUM_BLOCK and outputs <= _FEW_OUTPUTS):
        return None
    is_block_small = min(m, n) > 1 and m * n * MAX_SUM_BLOCK <= SMALL_PRODUCT
    return _SUM_BLOCK if is_block_small else MAX_SUM_BLOCK


def multiplier(k: int, outputs: int) -> _Matmul:
    """Return an accurate `numpy.matmul` for sums of `k` terms. `outputs` counts the whole step's."""
    return _matmul if k <= _SUM_BLOCK else between_forks(partial(_matmul_with_blocked_sum, outputs=outputs))


def _matmul_with_blocked_sum(a: Array, b: Array, out: Array | None, outputs: int) -> Array:
    """Compute `numpy.matmul` in blocks of `sum_block_length` terms, and add those in double precision."""
    strided = any(stride != a.itemsize for stride in (a.strides[-1], b.strides[-2]))
    sum_block = sum_block_length(a.shape[-2], b.shape[-1], a.shape[-1], a.dtype.name, strided, outputs)
    if not sum_block:
        return np.asarray(np.matmul(a, b, out=out))
    parts = a.shape[-1] // sum_block
    cut = parts * sum_block
    left = a[..., :cut].reshape(*a.shape[:-1], parts, sum_block).swapaxes(-2, -3)
    right = b[..., :cut, :].reshape(*b.shape[:-2], parts, sum_block, b.shape[-1])
    sums = np.matmul(left, right)
    # One block and the remainder meet in a single addition, which a wider type would round no better.
    total = sums[..., 0, :, :] if parts == 1 else sums.sum(-3, double(a.dtype.name))
    rest = a[..., cut:] @ b[..., cut:, :]
    return np.asarray(np.add(total, rest, out=out, casting="same_kind"), a.dtype)
