"""The element types, identified by their NumPy names."""

from typing import NamedTuple


class DType(NamedTuple):
    """The properties of an element type."""

    kind: str  # NumPy's letter: b, i, u, f or c
    itemsize: int  # bytes
    triton: str  # Triton's name for the type, or for a complex type's real part


DTYPES = {
    "bool": DType("b", 1, "i1"),
    **{f"int{bits}": DType("i", bits // 8, f"i{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": DType("u", bits // 8, f"u{bits}") for bits in (8, 16, 32, 64)},
    "float16": DType("f", 2, "fp16"),
    "bfloat16": DType("f", 2, "bf16"),
    "float32": DType("f", 4, "fp32"),
    "float64": DType("f", 8, "fp64"),
    "complex64": DType("c", 8, "fp32"),
    "complex128": DType("c", 16, "fp64"),
}
EXACT_IN_FLOAT64 = 2**53  # it holds every integer of this magnitude or less, and only some past it
HALF_TYPES = ("float16", "bfloat16")

# Internal types for exponent stripping, which no user's array has.
# An element is a number followed by a base-2 exponent.
# The exponent is an integer as wide as the number's real part.
SCALED = {
    "scaled float32": DType("V", 8, "fp32"),
    "scaled float64": DType("V", 16, "fp64"),
    "scaled complex64": DType("V", 12, "fp32"),
    "scaled complex128": DType("V", 24, "fp64"),
}
# The type of a counter, which is an array that is never stored: each element's value is its own address.
# So slices, chunks and merged modes move through a counter just as they do through any other operand.
COUNTER = "counter"
_ALL = DTYPES | SCALED | {COUNTER: DType("V", 1, "u8")}


def scaled(dtype: str) -> str:
    """Return the scaled type that holds sums of a float type, with an exponent in each element."""
    return f"scaled {accumulator(dtype)}"


def unscaled(dtype: str) -> str:
    """Return the type of the number in a scaled type. Any other type is returned unchanged."""
    return dtype.removeprefix("scaled ")


def word(dtype: str) -> str:
    """Return the type of a scaled type's exponent. An element's size is a multiple of that type's."""
    return "int64" if real(unscaled(dtype)) == "float64" else "int32"


def itemsize(dtype: str) -> int:
    return _ALL[dtype].itemsize


def is_complex(dtype: str) -> bool:
    return _ALL[dtype].kind == "c"


def is_integral(dtype: str) -> bool:
    """Return whether the type is bool or an integer."""
    return DTYPES[dtype].kind in "biu"


def real(dtype: str) -> str:
    """Return the type of a complex type's real part. Any other type is returned unchanged."""
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def accumulator(dtype: str) -> str:
    """Return the type in which sums of this type are accumulated."""
    return "float32" if dtype in HALF_TYPES else dtype


def double(dtype: str) -> str:
    """Return float64 for a float type and complex128 for a complex one.

    Bool and integers are returned unchanged, since they must wrap at their own width.
    """
    return {"f": "float64", "c": "complex128"}.get(DTYPES[dtype].kind, dtype)


def bounds(dtype: str) -> tuple[float, float]:
    """Return the lowest and the highest value of a real type."""
    kind, size, _ = DTYPES[dtype]
    half = 1 << (8 * size - 1)
    exact = {"b": (0, 1), "i": (-half, half - 1), "u": (0, 2 * half - 1)}
    return exact.get(kind, (float("-inf"), float("inf")))


def fits_half(dtype: str, half: str) -> bool:
    """Return whether the 16-bit float type `half` represents every value of `dtype` exactly."""
    return dtype == half or itemsize(dtype) == 1  # bfloat16, the coarser, holds 8 bits exactly
