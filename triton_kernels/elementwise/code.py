"""Straight-line code on real numbers, as constants that a kernel is compiled for."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import copysign, inf
from typing import NamedTuple

from ...planner.dtypes import is_integral, itemsize
from ...planner.ir.functions import FUNCTIONS
from ..launch import RuntimeInt, Type
from ..views import scalar_type

_LEAVES = ("read", "view", "number", "constant")  # the functions that have no arguments
_TESTS = ("equal", "greater", "at_least")  # their values are bool
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # from here on, a number rounds to infinity

# About how many machine instructions a float32 function becomes, where that is more than one. They only size
# tiles, so that no kernel is too long to compile quickly.
_LENGTHS = {
    **dict.fromkeys(_LEAVES, 0),
    # These are only parts of integer powers, floor division and complex functions, so they have no row.
    "integer_power": 12,
    **dict.fromkeys(("sinh", "cosh", "hypot", "quotient"), 25),
    **dict.fromkeys(("atan2", "fmod"), 80),
    **{row.device: row.cost for row in FUNCTIONS.values()},
}
_FLOAT64_LENGTH = 3  # times as long, for those functions


class CodeInstruction(NamedTuple):
    """One function of earlier instructions' values.

    function    a                              b
    read        the operand                    0 for its real part, 1 for the imaginary
    view        the operand, which is a table  0 for its pointers, 1 for their mask
    number      its place in `Code.numbers`
    constant    its bits
    any other   its arguments' positions, of which the last is repeated to make three
    """

    function: str  # one that `code_kernel.apply` has, or else libdevice
    dtype: Type  # of its value
    a: int
    b: int
    c: int


class Code(NamedTuple):
    """The instructions that a kernel applies to one element of each operand.

    `2.5 * x` is a read, a number and a multiply. The 2.5 is passed at run time, so `3.5 * x` shares a kernel.

    >>> writer = CodeWriter()
    >>> code = writer.code([writer.read(0, 0, "float32") * writer.number(2.5, "float32")] * 2)
    >>> [x.function for x in code.instructions], hex(code.numbers[0].value), code.results
    (['read', 'number', 'multiply'], '0x40200000', (2, 2))
    """

    instructions: tuple[CodeInstruction, ...]  # each after its arguments
    numbers: tuple[RuntimeInt | int, ...]  # their bits, and then a 0, since Triton cannot take an empty tuple
    results: tuple[int, ...]  # two positions for each: its real and imaginary parts, or one value twice

    @property
    def length(self) -> int:
        """Roughly the number of machine instructions that it becomes."""
        total = 0
        for function, dtype, *_ in self.instructions:
            length = _LENGTHS.get(function, 1)
            total += length * _FLOAT64_LENGTH if length > 1 and dtype.name == "fp64" else length
        return total


@dataclass(frozen=True, eq=False)
class CodeValue:
    """An instruction's value, with operators that write further ones. A Python number takes its dtype."""

    writer: "CodeWriter"
    position: int
    dtype: str  # real; "bool" is the value of a test

    def apply(self, function: str, *others: "CodeValue | float") -> "CodeValue":
        dtype = "bool" if function in _TESTS else self.dtype
        return self.writer.apply(function, dtype, [self, *map(self.like, others)])

    def like(self, other: "CodeValue | float") -> "CodeValue":
        return other if isinstance(other, CodeValue) else self.writer.constant(other, self.dtype)

    def to(self, dtype: str) -> "CodeValue":
        return self if dtype == self.dtype else self.writer.apply("cast", dtype, [self])

    def equals(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("equal", other)

    def __gt__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("greater", other)

    def __ge__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("at_least", other)

    def __lt__(self, other: "CodeValue | float") -> "CodeValue":
        return self.like(other) > self

    def __add__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("add", other)

    def __sub__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("subtract", other)

    def __mul__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("multiply", other)

    def __truediv__(self, other: "CodeValue | float") -> "CodeValue":
        return self.apply("div_rn", other)  # Triton's own float32 division is approximate

    def __rtruediv__(self, other: float) -> "CodeValue":
        return self.like(other) / self

    def __and__(self, other: "CodeValue") -> "CodeValue":
        return self.apply("and", other)

    def __or__(self, other: "CodeValue") -> "CodeValue":
        return self.apply("or", other)

    def __invert__(self) -> "CodeValue":
        return self.apply("not")

    def __neg__(self) -> "CodeValue":
        return self.like(0) - self if is_integral(self.dtype) else self * -1  # 0 - 0 lacks the sign

    def __abs__(self) -> "CodeValue":
        return self.apply("abs")


def where(test: CodeValue, chosen: CodeValue | float, otherwise: CodeValue | float) -> CodeValue:
    """Select between two values, of which at least one is a `CodeValue`."""
    typed = chosen if isinstance(chosen, CodeValue) else otherwise
    assert isinstance(typed, CodeValue)
    return test.writer.apply("where", typed.dtype, [test, typed.like(chosen), typed.like(otherwise)])


class CodeWriter:
    """A builder of `Code`. Equal instructions are made once."""

    def __init__(self) -> None:
        self._positions: dict[CodeInstruction, int] = {}
        self._numbers: list[RuntimeInt] = []

    def read(self, operand: int, part: int, dtype: str) -> CodeValue:
        return self._add("read", dtype, operand, part, 0)

    def load(self, operand: int, offset: CodeValue, inside: CodeValue, dtype: str) -> CodeValue:
        """Add a load from a table, `offset` scalars past its view's own place. It is 0 unless `inside`."""
        pointers, mask = (self._add("view", "bool", operand, part, 0) for part in (0, 1))
        return self.apply("load", dtype, [pointers, offset, mask & inside])

    def number(self, value: float, dtype: str) -> CodeValue:
        """Add a number that is passed at run time.

        Equal numbers stay apart, or else the kernel would depend on their values.
        """
        self._numbers.append(RuntimeInt(bits_of(value, dtype), "i64" if itemsize(dtype) == 8 else "i32", 1))
        return self._add("number", dtype, len(self._numbers) - 1, 0, 0)

    def constant(self, value: float, dtype: str) -> CodeValue:
        """Add a number that is compiled in."""
        return self._add("constant", dtype, bits_of(value, dtype), 0, 0)

    def apply(self, function: str, dtype: str, arguments: Sequence[CodeValue]) -> CodeValue:
        a, b, c, *_ = (x.position for x in (*arguments, arguments[-1], arguments[-1]))
        return self._add(function, dtype, a, b, c)

    def code(self, results: Sequence[CodeValue]) -> Code:
        """Return the code for some values, without the instructions that they do not need."""
        instructions = list(self._positions)
        needed = {x.position for x in results}
        for position, (function, _, *arguments) in reversed(list(enumerate(instructions))):
            if position in needed and function not in _LEAVES:
                needed.update(arguments)
        new = {old: position for position, old in enumerate(sorted(needed))}
        kept = [instructions[old] for old in new]
        moved = [x if x.function in _LEAVES else x._replace(a=new[x.a], b=new[x.b], c=new[x.c]) for x in kept]
        return Code(tuple(moved), (*self._numbers, 0), tuple(new[x.position] for x in results))

    def _add(self, function: str, dtype: str, a: int, b: int, c: int) -> CodeValue:
        instruction = CodeInstruction(function, scalar_type(dtype), a, b, c)
        return CodeValue(self, self._positions.setdefault(instruction, len(self._positions)), dtype)


def bits_of(value: float, dtype: str) -> int:
    """Return a value's bits as a signed integer of 32 bits, or of 64 for a dtype of that size."""
    size = max(4, itemsize(dtype))
    if is_integral(dtype):
        packed = (int(value) % (1 << 8 * size)).to_bytes(size, "little")
    elif dtype == "float64":
        packed = struct.pack("<d", value)
    else:
        packed = struct.pack("<f", copysign(inf, value) if abs(value) >= _FLOAT32_OVERFLOW else value)
    return int.from_bytes(packed, "little", signed=True)
