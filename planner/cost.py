"""Which kind of kernel a pairwise step needs, and about how long it takes.

The rates are estimates for an H200. `python -m benchmarks.fit` scores them against timed steps
(tests/data/measured). Only their ratios decide an order. Other GPUs are not measured.
"""

from .dtypes import is_complex, is_exact, itemsize, real
from .steps.contraction import Contraction

BYTES_PER_SECOND = 3.7e12  # of the GPU's memory, reads and writes together
LAUNCH_SECONDS = 3e-6  # what the smallest kernel takes
# Multiply-adds per second. Tensor cores pay for a tile's padding as for its contents.
TENSOR_CORE_RATE = {"float16": 330e12, "bfloat16": 330e12, "float32": 48e12, "float64": 26e12}
PLAIN_RATE = 2e12  # of `multiply_sum`, which has no tensor cores
# Memory and arithmetic overlap, but not fully: the lesser still costs its time over this. Not refitted.
_OVERLAP = 3

# The bounds between the kinds of kernel follow from the kernels' shapes. The crossovers are not measured.
_LEAST_TILE_M, _LEAST_TILE_N, _LEAST_TILE_K = 32, 16, 16  # a smaller product is priced as this one
_GATE_SIDE = 8  # reals along the largest matrix that `apply` keeps in registers
_COMPLEX_GATE_SIDE = _GATE_SIDE // 2
_GATE_ROWS = 256  # fewer would not pay for loading that matrix
_MATMUL_ROWS, _MATMUL_WORK = 8, 512  # with fewer rows or multiply-adds, a tile is nearly all padding

_LARGEST_SIZE = 10**70  # four such sizes still multiply within a float's range


def kernel_for(m: float, n: float, k: float, dtype: str) -> str:
    """The kind of kernel for products of an m x k and a k x n matrix, in any number of batches."""
    if m < n:
        m, n = n, m
    if n < 2 or k < 2 or is_exact(dtype):
        return "multiply_sum"
    if m >= _GATE_ROWS and max(n, k) <= (_COMPLEX_GATE_SIDE if is_complex(dtype) else _GATE_SIDE):
        return "apply"
    return "matmul" if m >= _MATMUL_ROWS and m * n * k >= _MATMUL_WORK else "multiply_sum"


def real_products(dtype: str) -> int:
    """Real multiply-adds in one multiply-add of this type."""
    return 4 if is_complex(dtype) else 1


def tensor_core_rate(dtype: str) -> float:
    """Multiply-adds of this type per second. Integers and bool get the plain rate."""
    return TENSOR_CORE_RATE.get(real(dtype), PLAIN_RATE) / real_products(dtype)


def fused_scaling_seconds(factor: float, dtype: str) -> float:
    """What a factor of so many elements adds to the step whose result it multiplies: its reading."""
    return factor * itemsize(dtype) / BYTES_PER_SECOND


def step_seconds(
    batch: float, m: float, n: float, k: float, dtype: str, traffic: float | None = None
) -> float:
    """`traffic` is the bytes that the step reads and writes: by default, its three tensors in `dtype`."""
    if traffic is None:
        traffic = batch * (m * k + k * n + m * n) * itemsize(dtype)
    memory = traffic / BYTES_PER_SECOND
    kernel = kernel_for(m, n, k, dtype)
    if kernel == "matmul":
        padded = max(m, n, _LEAST_TILE_M) * max(min(m, n), _LEAST_TILE_N) * max(k, _LEAST_TILE_K)
        arithmetic = batch * padded / tensor_core_rate(dtype)
    elif kernel == "multiply_sum":
        arithmetic = batch * m * n * k / PLAIN_RATE
    else:  # `apply` has at most 8 multiply-adds for each real that it writes
        arithmetic = 0
    return LAUNCH_SECONDS + max(memory, arithmetic) + min(memory, arithmetic) / _OVERLAP


def contraction_seconds(step: Contraction) -> float:
    """`step_seconds` for a step as it runs, with its own dtypes, its fused factors and its addend."""
    dtype = step.compute
    if any(is_complex(x.dtype) for x in step.operands[:2]):
        dtype = "complex128" if step.compute == "float64" else "complex64"
    batch, m, n, k = (float(min(size, _LARGEST_SIZE)) for size in step.matrix_sizes)
    return step_seconds(batch, m, n, k, dtype, float(min(step.traffic, _LARGEST_SIZE**3)))
