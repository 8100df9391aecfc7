"""The view of a value that each of a program's variables names."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.window import Affine
from .formulas import Number
from .syntax import Tensor
from .values import Read, Value


class Variable(NamedTuple):
    """A view of a value. `B[j,i] = A[i+1,j]` stores nothing: B is A's value at (axis 1 + 1, axis 0).

    It is broadcast along an axis that no subscript has.
    """

    value: Value
    subscripts: tuple[Affine[int], ...]  # for each of the value's axes, in the variable's
    shape: tuple[int, ...]
    conjugate: bool = False
    seen: str = ""  # the dtype that statements see, if that is not the value's

    @property
    def dtype(self) -> str:
        return self.seen or self.value.array.dtype

    def seen_as(self, dtype: str) -> "Variable":
        return self._replace(seen="" if dtype == self.value.array.dtype else dtype)

    @classmethod
    def whole(cls, value: Value) -> "Variable":
        """Return the view of a value as it is stored."""
        shape = value.array.shape
        return cls(
            value, tuple(Affine.of(None if size == 1 else axis) for axis, size in enumerate(shape)), shape
        )

    @classmethod
    def of(cls, read: Read, indices: Sequence[str]) -> "Variable":
        """Return the view that a read becomes when it is assigned to a target with these indices."""
        subscripts = tuple(
            x.substituted(lambda label: Affine.of(indices.index(label))) for x in read.subscripts
        )
        shape = tuple(read.sizes.get(index, 1) for index in indices)
        return cls(read.value, subscripts, shape, read.conjugate).seen_as(read.dtype)

    def read(self, indices: Sequence[str]) -> Read:
        """Return all of it, with an index on each axis."""
        return self.at(list(map(Affine.of, indices)), dict(zip(indices, self.shape)))

    def at(self, subscripts: Sequence[Affine[str]], sizes: Mapping[str, int]) -> Read:
        """Return its elements at these subscripts, for each value of the indices in `sizes`."""
        own = [x.substituted(subscripts.__getitem__) for x in self.subscripts]
        return Read.at(self.value, own, sizes, self.dtype, self.conjugate)


class Variables(dict[str, Variable | Number]):
    """The view or the number that each name stands for, at one point of an iteration."""

    def shapes(self, tensors: Sequence[Tensor]) -> dict[str, tuple[int, ...]]:
        found = {tensor.name: self[tensor.name] for tensor in tensors}
        return {name: () if isinstance(x, Number) else x.shape for name, x in found.items()}
