"""The syntax tree of a program: statements, and the expressions on their right."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, nan, pi
from typing import NamedTuple

from ..errors import EinsumError
from ..fork_safety import cached_property

Indices = tuple[str, ...]
CONSTANTS = {"pi": pi, "inf": inf, "nan": nan}  # unless an input or a statement gives the name
LARGEST_WHOLE = 2**64  # from here on a number is a float, so that a tower of powers ends at once


class Huge(float):
    """An integer past 64 bits. To an array it is a float, but constants such as `2**64 - 1` are exact."""

    whole: int


def constant_of(number: complex) -> complex:
    """Return a number as a program holds it."""
    if not isinstance(number, int) or abs(number) < LARGEST_WHOLE:
        return number
    huge = Huge(number)
    huge.whole = number
    return huge


class SourceLocation(NamedTuple):
    """A position in a program's text. Both numbers count from 1."""

    source: str  # the name of a file or an option, or empty for a program that was given inline
    line: int
    column: int  # in characters

    def __str__(self) -> str:
        return f"{self.source}{', ' if self.source else ''}line {self.line}, column {self.column}"

    def error(self, message: str) -> EinsumError:
        return EinsumError(f"{self}: {message}")


@dataclass(frozen=True, eq=False)
class Expression:
    """A node of the syntax tree. Nodes compare by identity."""

    place: SourceLocation

    @property
    def parts(self) -> tuple["Expression", ...]:
        return ()

    @cached_property
    def free(self) -> Indices:
        """The indices that no reduction within it removes."""
        return tuple(dict.fromkeys(index for part in self.parts for index in part.free))

    def walk(self) -> Iterator["Expression"]:
        """Yield this node and then its descendants, from the left."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def advice_on_bare(self, index: str) -> str:
        """Return the end of an error about an index that it lacks, if it has a scalar of that name."""
        is_bare = any(isinstance(x, Tensor) and x.name == index and not x.subscripts for x in self.walk())
        return f"; the value of an index is index({index})" if is_bare else ""


@dataclass(frozen=True, eq=False)
class Literal(Expression):
    """A number."""

    value: complex


@dataclass(frozen=True, eq=False)
class Index(Expression):
    """The value of an index: its bare name within brackets, or else `index(k)`."""

    name: str
    is_bare: bool = True

    @cached_property
    def free(self) -> Indices:
        return (self.name,)


@dataclass(frozen=True, eq=False)
class Size(Expression):
    """The number of an index's values, as in `size(k)`."""

    name: str


@dataclass(frozen=True, eq=False)
class Group(Expression):
    """A subscript that splits an axis, as in `(h,d)`. The last index is the fastest."""

    members: tuple[Index, ...]

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.members


@dataclass(frozen=True, eq=False)
class Tensor(Expression):
    """A variable with its subscripts, as in `A[i,k+1]`, or a scalar's bare name."""

    name: str
    subscripts: tuple[Expression, ...] = ()
    indices: Indices = ()  # each subscript as text, which for a lone index is its name
    is_named_as_index: bool = False  # whether it is a scalar with the name of an index of its statement

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.subscripts

    @cached_property
    def is_plain(self) -> bool:
        """True if each subscript is a lone index."""
        return all(isinstance(x, Index) and x.is_bare for x in self.subscripts)

    def __str__(self) -> str:
        return f"{self.name}[{','.join(self.indices)}]" if self.indices else self.name


@dataclass(frozen=True, eq=False)
class Terms(Expression):
    """A sum, as in `a - b + c`."""

    terms: tuple[Expression, ...]
    subtracted: tuple[bool, ...]  # for each term; never the first

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.terms


@dataclass(frozen=True, eq=False)
class Factors(Expression):
    """A product, as in `a * b / c`. A unary minus is a factor of -1."""

    factors: tuple[Expression, ...]
    divides: tuple[bool, ...]  # for each factor; never the first

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.factors


@dataclass(frozen=True, eq=False)
class FunctionCall(Expression):
    """An elementwise function, or a cast by its dtype's name. An operator has its function's name."""

    function: str
    arguments: tuple[Expression, ...]

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Reduction(Expression):
    """An explicit reduction, as in `max(inner, k, l)`."""

    function: str
    inner: Expression
    indices: Indices

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.inner,)

    @cached_property
    def free(self) -> Indices:
        return tuple(index for index in self.inner.free if index not in self.indices)


@dataclass(frozen=True, eq=False)
class Along(Expression):
    """A function along an index that stays, as in `softmax(inner, k)`."""

    function: str
    inner: Expression
    index: str

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.inner,)


@dataclass(frozen=True, eq=False)
class Exchange(Expression):
    """A symmetrisation, as in `sym(inner, (i, j), (a, b))`, or an `antisym`."""

    inner: Expression
    partners: dict[str, str]  # both ways: {"i": "j", "j": "i", "a": "b", "b": "a"}
    subtracted: bool

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.inner,)

    @cached_property
    def free(self) -> Indices:
        return tuple(dict.fromkeys([*self.inner.free, *self.exchanged(self.inner.free)]))

    def exchanged(self, indices: Indices) -> Indices:
        return tuple(self.partners.get(index, index) for index in indices)


class Statement(NamedTuple):
    """An assignment with `=`, `+=` or `-=`."""

    target: Tensor
    function: str | None  # "add" or "subtract" where the value changes the target
    value: Expression

    @property
    def updates(self) -> bool:
        """True if it changes an array that exists. Otherwise its left side has only indices and groups."""
        is_new = all(
            isinstance(x, Group) or (isinstance(x, Index) and x.is_bare) for x in self.target.subscripts
        )
        return self.function is not None or not is_new

    @property
    def tensors(self) -> list[Tensor]:
        """The tensors that it reads."""
        nodes = (*(self.target.walk() if self.updates else ()), *self.value.walk())
        return [x for x in nodes if isinstance(x, Tensor)]


class Condition(NamedTuple):
    """A comparison such as `change < 1e-9`, held as two statements whose targets no program can name."""

    left: Statement
    comparison: str  # the name of its function in the module `operator`
    right: Statement
    text: str
    side_texts: tuple[str, ...]  # each side as typed, or nothing for one that reads no variable
