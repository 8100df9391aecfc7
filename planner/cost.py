"""Which kind of kernel a pairwise step needs, and about how long it takes.

The rates are fitted to steps timed on an H200 (tests/data/measured). Only their ratios decide an order,
and those are much alike on other GPUs.
"""

from .dtypes import is_complex, is_exact, itemsize, real

BYTES_PER_SECOND = 3.7e12
LAUNCH_SECONDS = 3e-6
# Multiply-adds per second. Tensor cores pay for a tile's padding as for its contents.
TENSOR_CORE_RATE = {"float16": 330e12, "bfloat16": 330e12, "float32": 48e12, "float64": 26e12}
PLAIN_RATE = 2e12


def kernel_for(m: float, n: float, k: float, dtype: str) -> str:
    """The kind of kernel for products of an m x k and a k x n matrix, in any number of batches."""
    if m < n:
        m, n = n, m
    if n < 2 or k < 2 or is_exact(dtype):
        return "multiply_sum"
    if m >= 256 and max(n, k) <= (4 if is_complex(dtype) else 8):
        return "apply"
    return "matmul" if m >= 8 and m * n * k >= 512 else "multiply_sum"


def real_products(dtype: str) -> int:
    """Real multiply-adds in one multiply-add of this type."""
    return 4 if is_complex(dtype) else 1


def tensor_core_rate(dtype: str) -> float:
    return TENSOR_CORE_RATE.get(real(dtype), PLAIN_RATE) / real_products(dtype)


def fused_scaling_seconds(factor: float, dtype: str) -> float:
    """What a factor of so many elements adds to the step whose result it multiplies: its reading."""
    return factor * itemsize(dtype) / BYTES_PER_SECOND


def step_seconds(batch: float, m: float, n: float, k: float, dtype: str) -> float:
    kernel = kernel_for(m, n, k, dtype)
    memory = batch * (m * k + k * n + m * n) * itemsize(dtype) / BYTES_PER_SECOND
    if kernel == "matmul":
        padded = max(m, n, 32) * max(min(m, n), 16) * max(k, 16)
        arithmetic = batch * padded / tensor_core_rate(dtype)
    elif kernel == "multiply_sum":
        arithmetic = batch * m * n * k / PLAIN_RATE
    else:
        arithmetic = 0
    # The two overlap, but not fully: the lesser still costs about a third of its time.
    return LAUNCH_SECONDS + max(memory, arithmetic) + min(memory, arithmetic) / 3
