"""A kernel launch as plain data, made without importing Triton.

Arguments are nested tuples. A `Pointer` or a `Variable` in them is passed at run time; anything else is
a constant that the kernel is compiled for.

A tuple that holds both tuples and leaves must end with a constant. Triton 3.6 takes a tuple's type when
it fills the tuple's last leaf, and would read as None whatever it had not yet filled below. Nor can
it take the length of a tuple with None anywhere inside.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Pointer:
    slot: int  # which buffer: the contraction's tensors, then the schedule's scratch
    offset: int  # in bytes
    type: str
    multiple: int  # of the address


@dataclass(frozen=True, slots=True)
class Variable:
    value: int
    type: str
    multiple: int  # a power of two that divides the value, from which Triton proves wide loads


@dataclass(frozen=True, slots=True)
class Type:
    """A Triton dtype, by name."""

    name: str


def variable(value: int, multiple: int = 1) -> Variable:
    return Variable(value, "i32" if -(2**31) <= value < 2**31 else "i64", multiple)


class Mode(NamedTuple):
    """A digit of a flat index. A constant extent needs no magic number, and the slowest digit has an
    extent only where its axis is clamped."""

    stride: Variable | int
    extent: Variable | int = 0
    magic: Variable | int = 0  # index // extent == index * magic >> shift
    shift: Variable | int = 0
    constant: bool = True


class Axis(NamedTuple):
    modes: tuple[Mode, ...]  # fastest first
    size: Variable | int
    masked: bool  # whether what lies past the end is loaded as 0, and not stored
    used: bool = True  # if not, what is loaded is smaller than the tile, and broadcasts
    clamped: bool = False  # whether loads past the end repeat earlier elements, which needs no mask


class View(NamedTuple):
    """A tensor addressed by a few flat indices.

    `signs` and `crossed` act on the lowest bits i and j of the last two indices. An element is negated
    where bit 2i + j of `signs` is set, and a crossed view reads the half i ^ j of a complex number.
    Between them they conjugate, and spread a complex number over a real 2 x 2 block.
    """

    pointer: Pointer
    axes: tuple[Axis, ...]
    flipped: bool = False  # whether to move the tile through memory transposed
    signs: int = 0
    crossed: bool = False


class Launch(NamedTuple):
    kernel: str  # the Triton function, from this package down: "gate.kernel.apply"
    name: str  # what a profiler shows
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    warps: int
    stages: int = 1  # at most: fewer if the kernel would otherwise pass `shared_bytes`
    shared_bytes: int = 48 << 10
    registers: int | None = None  # that ptxas may use; left to itself, it may spill to fit one more block

    def parameters(self) -> list[Pointer | Variable]:
        """What is passed at run time, in the order of the compiled kernel's parameters."""
        return [leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, Pointer | Variable)]

    def variant(self) -> "Launch":
        """The launch without its run-time values. Launches of one variant share a compiled kernel."""

        def erase(leaf: object) -> object:
            if isinstance(leaf, Pointer):
                return Pointer(0, 0, leaf.type, leaf.multiple)
            return Variable(0, leaf.type, leaf.multiple) if isinstance(leaf, Variable) else leaf

        return self._replace(grid=(0, 0), arguments=map_leaves(erase, self.arguments))


class Schedule(NamedTuple):
    """The launches of one step."""

    launches: tuple[Launch, ...]
    scratch: tuple[int, ...]  # the bytes of each buffer that they need beside the step's tensors


def leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from leaves(item, (*path, i))
    else:
        yield path, value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)
