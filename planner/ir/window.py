"""Affine subscripts, and the strided views of an array that they make."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

K = TypeVar("K", bound=Hashable)
L = TypeVar("L", bound=Hashable)


class Affine(NamedTuple, Generic[K]):
    """`offset + multiple * variable + ...`. A variable is an index's name, a label or the number of an axis.

    >>> subscript = Affine.of("i").times(2).plus(Affine(3, (("k", -1),)))
    >>> subscript.spell(str), subscript.span({"i": range(10), "k": range(3)}.__getitem__)
    ('2*i-k+3', range(1, 22))
    """

    offset: int = 0
    steps: tuple[tuple[K, int], ...] = ()  # each variable once, with its multiple

    @staticmethod
    def of(variable: L | None, offset: int = 0) -> "Affine[L]":
        """Return `variable + offset`. None is the variable of an axis of size 1, and so is 0."""
        return Affine(offset, () if variable is None else ((variable, 1),))

    @staticmethod
    def flattening(variables: Sequence[L], size_of: Callable[[L], int]) -> "Affine[L]":
        """Return the position of an element in C order, as a group such as `(h,d)` has it."""
        flat: Affine[L] = Affine()
        for variable in variables:
            flat = flat.times(size_of(variable)).plus(Affine.of(variable))
        return flat

    @property
    def variables(self) -> tuple[K, ...]:
        return tuple([variable for variable, _ in self.steps])

    @property
    def lone(self) -> K | None:
        """The variable, if that is all there is."""
        return self.steps[0][0] if not self.offset and [n for _, n in self.steps] == [1] else None

    def plus(self, other: "Affine[K]") -> "Affine[K]":
        multiples = dict(self.steps)
        for variable, multiple in other.steps:
            multiples[variable] = multiples.get(variable, 0) + multiple
        return Affine(self.offset + other.offset, tuple(multiples.items()))

    def times(self, factor: int) -> "Affine[K]":
        return Affine(self.offset * factor, tuple([(x, multiple * factor) for x, multiple in self.steps]))

    def substituted(self, value_of: "Callable[[K], Affine[L]]") -> "Affine[L]":
        """Return the subscript with each variable replaced, and without the multiples of 0."""
        total: Affine[L] = Affine(self.offset)
        for variable, multiple in self.steps:
            total = total.plus(value_of(variable).times(multiple))
        return Affine(total.offset, tuple([step for step in total.steps if step[1]]))

    def span(self, range_of: Callable[[K], range]) -> range:
        """Return the least range that holds all its values. That is empty if a variable has none."""
        lowest = highest = self.offset
        for variable, multiple in self.steps:
            if not (values := range_of(variable)):
                return range(0)
            ends = multiple * values[0], multiple * values[-1]
            lowest, highest = lowest + min(ends), highest + max(ends)
        return range(lowest, highest + 1)

    def spell(self, name_of: Callable[[K], str]) -> str:
        parts = [
            f"{'-' if n < 0 else '+'}{f'{abs(n)}*' if abs(n) != 1 else ''}{name_of(x)}" for x, n in self.steps
        ]
        return "".join([*parts, f"{self.offset:+}" if self.offset or not parts else ""]).removeprefix("+")


class Window(NamedTuple):
    """How an operand's axes map to those of the stored array that it views. Nothing is copied.

    `x[2*i+k]` on 9 elements is an operand of 4 x 3, with the window `Window((9,), (), (2*axis0 + axis1,))`.
    An axis that no subscript has is broadcast. Every element that a window reaches is within the array.
    """

    shape: tuple[int, ...]  # of the stored array
    order: tuple[int, ...]  # of the stored array, as in `Operand`
    subscripts: tuple[Affine[int], ...]  # for each axis of the stored array, in the operand's axes

    def box(self, ranges: Sequence[range]) -> tuple[range, ...]:
        """Return the least block of the stored array that holds this block of the operand."""
        return tuple([x.span(ranges.__getitem__) for x in self.subscripts])

    def box_shape(self, shape: Iterable[int]) -> list[int]:
        """Return the shape of `box` for any block of this shape."""
        return [len(x) for x in self.box([range(size) for size in shape])]

    def strides(self, stored: Sequence[int], rank: int) -> list[int]:
        """Return the operand's strides, from the stored array's."""
        strides = [0] * rank
        for subscript, stride in zip(self.subscripts, stored):
            for axis, multiple in subscript.steps:
                strides[axis] += multiple * stride
        return strides

    def first_element(self, shape: Sequence[int], stored: Sequence[int]) -> int:
        """Return the elements from the start of a block's `box` to the block's own first element.

        That is 0 unless a subscript runs backwards.
        """
        box = self.box([range(size) for size in shape])
        return sum((x.offset - span.start) * n for x, span, n in zip(self.subscripts, box, stored) if span)

    def passed_axes(self, shape: Sequence[int]) -> dict[int, int]:
        """Return the operand's axis for each stored axis that it takes whole, and uses nowhere else."""
        used = [axis for x in self.subscripts for axis in x.variables]
        lone = [(stored, x.lone) for stored, x in enumerate(self.subscripts)]
        return {
            stored: axis
            for stored, axis in lone
            if axis is not None and used.count(axis) == 1 and shape[axis] == self.shape[stored]
        }


def affine_from_json(stored: Sequence[Any]) -> Affine[int]:
    offset, steps = stored
    return Affine(offset, tuple(map(tuple, steps)))
