"""A program's values, with common subexpressions eliminated, and the graph that makes some of them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import prod
from typing import Any, NamedTuple

from ..dtypes import is_integral
from ..ir.expr import ScalarExpr
from ..ir.graph import Graph, Node, Requirement
from ..ir.network import Network, Operand
from ..ir.ops import Contract, MapReduce
from ..ir.window import Affine
from ..ranges import Range
from ..search.best_tree import EXACT_OPERANDS
from ..search.path import to_path

Labels = tuple[str | None, ...]  # an index for each axis, or None where the size is 1
_REFINEMENTS = 2  # rounds of colour refinement, by which `canonical` tells reads of one value apart


@dataclass(eq=False)
class Value:
    """An input, a number, or the result of one op."""

    name: str  # in the graph
    array: Operand
    varies: bool  # False if it is loop-invariant
    definition: "BoundOp | None" = None  # None for an input or a number
    origin: str = ""  # the statement that first asked for it, for `einsum plan`
    is_inner: bool = False  # True for a pairwise intermediate of a larger product, which may be inlined
    is_number: bool = False  # True if it comes from numbers alone, and is stored only because it varies
    range: Range | None = None  # of an integer, where more is known than its dtype tells
    guards: list["RangeGuard"] = field(default_factory=list)  # computed by each graph that makes it

    @property
    def bounds(self) -> Range:
        """The range of an integer's elements."""
        return self.range or Range.of(self.array.dtype)


class RangeGuard(NamedTuple):
    """A scalar that shows whether integers fit where they must, as values or as positions."""

    scalar: Value
    requirement: Requirement


class Read(NamedTuple):
    """A value with a statement's indices on its axes. `A[j,i]`, `A[i,i]` and `A[i+1,0]` read one value."""

    value: Value
    labels: Labels
    dtype: str  # as the program sees it; a half type or a narrow integer may be held in a wider one
    conjugate: bool = False
    # Unless each axis is read whole. The labels are then those of the view's axes.
    view: Operand | None = None

    @classmethod
    def at(
        cls,
        value: Value,
        subscripts: Sequence[Affine[str]],
        sizes: Mapping[str, int],
        dtype: str,
        conjugate: bool = False,
    ) -> "Read":
        """Return a value's elements at these subscripts, for each value of the labels in `sizes`."""
        sizes = {label: size for label, size in sizes.items() if size != 1}
        subscripts = [
            x.substituted(lambda label: Affine.of(label if label in sizes else None)) for x in subscripts
        ]
        lone = tuple([x.lone for x in subscripts])
        if value.array.shape == tuple([sizes[x] if x else 1 for x in lone]) and sizes.keys() <= set(lone):
            return cls(value, lone, dtype, conjugate)
        used = dict.fromkeys(label for x in subscripts for label in x.variables)
        labels = (*(x for x in sizes if x not in used), *used)
        in_axes = [x.substituted(lambda label: Affine.of(labels.index(label))) for x in subscripts]
        return cls(value, labels, dtype, conjugate, value.array.viewed(in_axes, [sizes[x] for x in labels]))

    @property
    def operand(self) -> Operand:
        return (self.view or self.value.array)._replace(conjugate=self.conjugate)

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each label."""
        shape = (self.view or self.value.array).shape
        return {label: size for label, size in zip(self.labels, shape) if label is not None}

    @property
    def subscripts(self) -> list[Affine[str]]:
        """The subscript of each of the value's axes."""
        own = list(map(Affine.of, self.labels))
        return (
            [x.substituted(own.__getitem__) for x in self.view.window.subscripts]
            if self.view and self.view.window
            else own
        )

    def substituted(self, replaced: Mapping[str, Affine[str]], sizes: Mapping[str, int]) -> "Read":
        """Return the read with some labels replaced by subscripts. `sizes` has the new or shorter ones."""
        subscripts = [
            x.substituted(lambda label: replaced.get(label, Affine.of(label))) for x in self.subscripts
        ]
        kept = {label: size for label, size in self.sizes.items() if label not in replaced}
        return Read.at(self.value, subscripts, kept | dict(sizes), self.dtype, self.conjugate)

    def broadcast(self, sizes: Mapping[str, int]) -> "Read":
        """Return the read with each of these labels, repeated along those that it lacks."""
        return self.substituted({}, dict(sizes) | self.sizes)

    def laid_out(self, labels: Sequence[str], shape: Sequence[int]) -> Operand:
        """Return it as an operand with exactly these axes."""
        if self.labels == tuple(None if size == 1 else x for x, size in zip(labels, shape)):
            return self.operand
        return self.operand.viewed([Affine.of(labels.index(x) if x else None) for x in self.labels], shape)

    def renamed(self, names: Mapping[str, str]) -> "Read":
        return self._replace(labels=tuple(label and names.get(label, label) for label in self.labels))


class BoundOp(NamedTuple):
    """A typed op, and the values that it reads. The op's labels are named by the reads' indices."""

    op: Network
    reads: tuple[Read, ...]

    @classmethod
    def of(
        cls, reads: Sequence[Read], output: Labels, dtype: str, expr: ScalarExpr | None = None, **fields: Any
    ) -> "BoundOp":
        """Return the product of the reads, or else `expr` of them, reduced to the labels of `output`.

        `fields` are the op's others, such as `wide`.
        """
        fields |= loop_nest(reads, output)
        op = MapReduce(dtype=dtype, expr=expr, **fields) if expr else Contract(dtype=dtype, **fields)
        return cls(op, tuple(reads))

    @property
    def output(self) -> Labels:
        return tuple([None if label is None else self.op.names[label] for label in self.op.output])

    @property
    def expr(self) -> ScalarExpr | None:
        """The op's scalar expression, or None for a product."""
        return self.op.expr if isinstance(self.op, MapReduce) else None

    def replace(self, **changes: Any) -> "BoundOp":
        """Return a copy with these fields of the op changed."""
        return BoundOp(self.op.replace(**changes), self.reads)

    def reading(self, reads: Sequence[Read]) -> "BoundOp":
        """Return the op that makes the same result from other reads."""
        return BoundOp(self.op.replace(**loop_nest(reads, self.output)), tuple(reads))


def loop_nest(reads: Sequence[Read], output: Labels, more: Mapping[str, int] | None = None) -> dict[str, Any]:
    """Return the fields of a `Network` over these reads, with the labels numbered as they appear.

    `more` has the sizes of any labels that only the output has.
    """
    sizes = sizes_of(reads) | dict(more or {})
    number: dict[str | None, int] = {label: i for i, label in enumerate(sizes)}
    return {
        "operands": tuple([x.operand for x in reads]),
        "terms": tuple([tuple(map(number.get, x.labels)) for x in reads]),
        "output": tuple([None if label is None else number[label] for label in output]),
        "extents": tuple(sizes.values()),
        "names": tuple(sizes),
    }


def sizes_of(reads: Iterable[Read]) -> dict[str, int]:
    return {label: size for read in reads for label, size in read.sizes.items()}


def elements(sizes: Mapping[str, int]) -> int:
    return prod(sizes.values())


class WorkKey(NamedTuple):
    """A hashable form of what an op computes, whatever its labels are called and its result's layout is."""

    work: Hashable
    numbers: dict[str, int]  # the number that stands for each of the op's labels in `work`


def key_of(bound: BoundOp) -> WorkKey:
    """Return an op's key. Equal keys mean equal work. The reverse can fail for a very symmetric product."""
    op = bound.op
    if type(op) not in (Contract, MapReduce):
        work = tuple(x.value for x in bound.reads), op.replace(names=())
        return WorkKey(work, {name: i for i, name in enumerate(op.names)})
    kept = {label for label in bound.output if label is not None}
    reads = bound.reads if bound.expr else canonical(bound.reads, kept)
    numbers = {label: i for i, label in enumerate(sizes_of(reads))}
    terms = tuple(
        (x.value, x.conjugate, x.view, tuple(label and numbers[label] for label in x.labels)) for x in reads
    )
    return WorkKey(
        (terms, frozenset(numbers[x] for x in kept), op.dtype, op.wide, bound.expr, tuple(op.differentiable)),
        numbers,
    )


def canonical(reads: Sequence[Read], kept: Collection[str]) -> list[Read]:
    """Return a product's factors in an order that depends on their connections, and not on their text."""
    colours = _ranks([(x.value.name, (x.conjugate, repr(x.view))) for x in reads])
    if len(set(colours)) == len(reads):
        return [reads[i] for i in sorted(range(len(reads)), key=colours.__getitem__)]
    for _ in range(_REFINEMENTS):
        holders: dict[str | None, list[tuple[int, int]]] = {}  # each label's reads and axes
        for colour, read in zip(colours, reads):
            for axis, label in enumerate(read.labels):
                holders.setdefault(label, []).append((colour, axis))
        around = [[(x in kept, sorted(holders[x])) for x in read.labels if x] for read in reads]
        colours = _ranks(list(zip(colours, around)))

    # Break the remaining ties in favour of the read whose labels were seen earliest.
    seen: dict[str, int] = {}
    unseen = sum(len(x.labels) for x in reads)  # more than any label's number
    left, ordered = list(range(len(reads))), []
    while left:
        first = min(left, key=lambda i: (colours[i], [seen.get(x, unseen) for x in reads[i].labels if x]))
        left.remove(first)
        ordered.append(reads[first])
        for label in reads[first].sizes:
            seen.setdefault(label, len(seen))
    return ordered


def _ranks(items: list[tuple[object, object]]) -> list[int]:
    """Return each item's rank in sorted order. Equal items get equal ranks."""
    ordered = sorted(items)
    return [ordered.index(item) for item in items]


class ProductPath(NamedTuple):
    """The contraction path of a product of three or more factors, as a saved plan holds it."""

    equation: str
    pairs: tuple[tuple[int, int], ...]  # the factors are numbered from 0, and then the result of each pair


class ValueTable:
    """Every value of one program. Work that is asked for twice gives the same value.

    >>> values = ValueTable()
    >>> a = values.given("A", Operand((4, 4), "float32"), varies=False)
    >>> def square(i, j, k):
    ...     reads = Read(a, (j, k), "float32"), Read(a, (i, j), "float32")
    ...     return values.shared(BoundOp.of(reads, (i, k), "float32"))
    >>> first, second = square("i", "j", "k"), square("p", "q", "r")
    >>> first.value is second.value, second.labels
    (True, ('p', 'r'))
    """

    def __init__(self, guarded: Collection[str] = ()) -> None:
        self.guarded = guarded  # the integer dtypes that must not wrap unasked
        self.paths: list[ProductPath] = []  # of the products that have been made
        self.saved_paths: Sequence[ProductPath] = ()  # to follow, in the same order, instead of searching
        self.origin = ""  # of the values that are made next
        self.numbers: dict[str, tuple[complex, str]] = {}  # with their dtypes, by their names in a graph
        self._given: dict[Hashable, Value] = {}
        self._made: dict[Hashable, tuple[Value, tuple[int | None, ...]]] = {}  # with its axes' numbers
        self._guards: dict[Hashable, RangeGuard] = {}
        self._counter = count(1)

    def given(self, name: str, array: Operand, varies: bool, is_number: bool = False) -> Value:
        """Return the value of an input."""
        array = array._replace(name=name)
        value = Value(name, array, varies, is_number=is_number)
        return self._given.setdefault((name, array, varies, is_number), value)

    def number(self, number: complex, dtype: str) -> Read:
        """Return a number as a 0-d input. Its name has a space, so it cannot be a variable's."""
        name = f"{number} as {dtype}"
        self.numbers[name] = number, dtype
        value = self.given(name, Operand((), dtype), varies=False)
        value.range = Range.only(number) if isinstance(number, int) and is_integral(dtype) else None
        return Read(value, (), dtype)

    def is_zero(self, value: Value) -> bool:
        """Return whether a value is the number 0."""
        return value.name in self.numbers and self.numbers[value.name][0] == 0

    def guard(self, bound: BoundOp, requirement: Requirement) -> RangeGuard:
        """Return a guard on an op's scalar result. One that differs only in its message is made once."""
        key = key_of(bound).work, requirement._replace(message="")
        if key not in self._guards:
            self._guards[key] = RangeGuard(self.unshared(bound), requirement)
        return self._guards[key]

    def find(self, key: WorkKey) -> Read | None:
        """Return a read of the value that has this key, in the key's labels, if there is one."""
        if key.work not in self._made:
            return None
        value, axes = self._made[key.work]
        labels = list(key.numbers)
        return Read(value, tuple(None if axis is None else labels[axis] for axis in axes), value.array.dtype)

    def shared(self, bound: BoundOp, key: WorkKey | None = None, is_inner: bool = False) -> Read:
        """Return a read of an op's result, which is a new value only if no equal work has been asked for."""
        key = key or key_of(bound)
        if known := self.find(key):
            return known
        value, output = self.unshared(bound), bound.output
        value.is_inner = is_inner
        self._made[key.work] = value, tuple(None if x is None else key.numbers[x] for x in output)
        return Read(value, output, value.array.dtype)

    def unshared(self, bound: BoundOp) -> Value:
        """Return a new value for an op's result, which `find` will never return."""
        name, read = f"value {next(self._counter)}", [x.value for x in bound.reads]
        varies, is_number = any(x.varies for x in read), all(x.is_number for x in read)
        return Value(
            name, bound.op.result._replace(name=name), varies, bound, self.origin, is_number=is_number
        )


def needed(roots: Sequence[Value], is_given: Callable[[Value], bool]) -> list[Value]:
    """Return the values that the roots depend on, in a depth-first order, so that few are live at once.

    Each comes after those that it reads. The search stops at a value that `is_given`.
    """
    found: dict[Value, None] = {}
    stack = list(reversed(roots))
    while stack:
        value = stack[-1]
        reads = [] if is_given(value) else _reads(value)
        if lacking := [x for x in reads if x not in found]:
            stack += reversed(lacking)
        else:
            found[stack.pop()] = None
    return list(found)


def _reads(value: Value) -> list[Value]:
    return [read.value for read in value.definition.reads] if value.definition else []


def readers_of(values: Iterable[Value]) -> Counter[Value]:
    """Count how many times these values read each value."""
    return Counter(read for value in values for read in _reads(value))


def graph_of(roots: Sequence[Value], is_given: Callable[[Value], bool]) -> Graph:
    """Return the graph whose outputs are the roots.

    Values that are given, or have no definition, are its inputs. A product's pairwise intermediates are
    inlined again unless something else reads them.
    """
    values = needed(roots, is_given)
    made = dict.fromkeys(x for x in values if x.definition and not is_given(x))
    readers = readers_of(made)
    inlined = {x for x in made if x.is_inner and readers[x] == 1}.difference(roots)
    nodes = [_node(x, inlined) for x in made if x not in inlined]
    inputs = tuple((x.name, x.array) for x in values if x not in made)
    return Graph(inputs, tuple(nodes), tuple(x.name for x in roots))


def _node(root: Value, inlined: set[Value]) -> Node:
    """Return the node that makes a value, with the `inlined` pairs replaced by their factors.

    A product of few factors gets no path. The planner finds one again, which may fuse steps or slice better.
    """
    assert root.definition
    reads = list(root.definition.reads)  # grows by the halves of each pair that is inlined
    halves = {-1: range(len(reads))}  # by a pair's place in `reads`; the root has none
    labels = set(root.definition.op.names)
    for place, read in enumerate(reads):
        if read.value in inlined:
            inner = _inlined_reads(read, labels)
            halves[place] = range(len(reads), len(reads) + len(inner))
            reads += inner
    leaves = [place for place in range(len(reads)) if place not in halves]
    path = None
    if len(leaves) > EXACT_OPERANDS and root.definition.op.has_path:
        number = {place: i for i, place in enumerate([*leaves, *reversed(halves)])}
        path = tuple(to_path([(number[a], number[b]) for a, b in reversed(halves.values())]))
    op, operands = root.definition.reading([reads[x] for x in leaves]) if len(halves) > 1 else root.definition
    return Node(root.name, op, tuple(x.value.name for x in operands), path)


def _inlined_reads(read: Read, taken: set[str]) -> list[Read]:
    """Return the reads that make a read's value, in its labels. Summed labels get fresh names."""
    bound = read.value.definition
    assert bound
    names = {own: label for own, label in zip(bound.output, read.labels) if own and label}
    for label in bound.op.names:
        if label not in names:
            names[label] = label
            while names[label] in taken:
                names[label] += "'"
            taken.add(names[label])
    return [x.renamed(names) for x in bound.reads]
