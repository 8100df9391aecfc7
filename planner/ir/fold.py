"""`Fold`, the transpose of a read through a window: it puts an array's elements at affine positions.

It serves `u[i+1] = ...`, a group on the left, and the gradient of a shifted read. Each element of the result
works out which elements of the source land on it, and gathers those. So no two threads write one element, and
a slice of the result needs only the part of the source that lands in it.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

from .expr import ExprBuilder
from .indexing import Labelled, seed_for
from .network import Derivative, Lookup, Network, Operand, labels_of
from .ops import Contract, MapReduce
from .window import Affine

Placements = tuple[tuple[int, Affine[int]], ...]
_NARROW_POSITIONS = 1 << 30  # below this, positions are int32, whose division is much cheaper on a GPU


@dataclass(frozen=True, kw_only=True)
class Fold(MapReduce):
    """A source at its positions in the result, and elsewhere a base or zeros. Equal positions add up.

    The operands are the source and then the base, where it has them. With a base, no positions are equal.

    The gradient of `x[2*i+k]` loops over k, and solves for i:

    >>> op = fold_through(Operand((9,), "float32").viewed([Affine(0, ((0, 2), (1, 1)))], (4, 3)), "float32")
    >>> op.shape, op.looked_up, op.adds_up
    ((9,), (0,), True)
    """

    placements: Placements  # each label of the result that the source lacks, with its subscript in the others
    has_source: bool = True

    @classmethod
    def of(
        cls, nest: Network, placements: Placements, source: Labelled | None, base: Labelled | None
    ) -> "Fold":
        """Return the fold into the result of `nest`, which also gives the labels and the dtype."""
        given = [x for x in (source, base) if x]
        solver = _Solver(nest, placements)
        ops, dtype = solver.ops, nest.dtype
        zero = ops.number(0, dtype)
        looked_up = [x for x in (source[1] if source else ()) if x in solver.solved]
        if looked_up:
            value = ops.gather(0, dtype, [solver.within_slice(x) for x in looked_up])
        else:
            value = ops.read(0, dtype) if source else zero
        if solver.tests:
            lands = reduce(lambda a, b: ops.apply("bitwise_and", "bool", a, b), solver.tests)
            value = ops.apply("where", dtype, lands, value, ops.read(len(given) - 1, dtype) if base else zero)
        return nest.as_kind(
            cls,
            operands=tuple(x for x, _ in given),
            terms=tuple(x for _, x in given),
            expr=ops.expr(value),
            lookups=tuple(solver.lookups[x] for x in dict.fromkeys(looked_up)),
            counters=tuple(solver.counters),
            placements=placements,
            has_source=source is not None,
            wide=False,
            out_dtype="",
        )

    @property
    def has_base(self) -> bool:
        return len(self.operands) > self.has_source

    @property
    def adds_up(self) -> bool:
        """True if it loops over a label that the result lacks, since several elements may land on one."""
        return not {*self.output, *self.looked_up}.issuperset((*self.counters, *labels_of(self.terms[0])))

    @property
    def own_labels(self) -> tuple[int, ...]:
        return (*super().own_labels, *(x for label, at in self.placements for x in (label, *at.variables)))

    def relabelled(self, label_for: Callable[[int], int]) -> "Fold":
        placements = tuple(
            (label_for(label), at.substituted(lambda x: Affine.of(label_for(x))))
            for label, at in self.placements
        )
        return super().relabelled(label_for).replace(placements=placements)

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        """Also return the lookups that follow no label, unless each of their slices would add the base."""
        in_parts = [x.label for x in self.lookups if not (x.follows or self.has_base)]
        return [x for x in labels if x in in_parts or x not in self.looked_up]

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> Derivative:
        seed, count = seed_for(self, index, cotangent), len(self.operands)
        nest = self.as_kind(Network, output=self.terms[index], dtype=dtype, lookups=(), counters=())
        if index or not self.has_source:  # the base has the cotangent wherever nothing lands
            return Derivative(Fold.of(nest, self.placements, None, (seed, self.output)), (count,))
        placed = dict(self.placements)
        subscripts = [placed[x] if x in placed else Affine.of(x) for x in self.output]
        labels = tuple(dict.fromkeys(x for at in subscripts for x in at.variables))
        in_axes = [at.substituted(lambda x: Affine.of(labels.index(x))) for at in subscripts]
        view = seed.viewed(in_axes, self.shape_of(labels))
        ops = ExprBuilder()
        read = nest.as_kind(MapReduce, operands=(view,), terms=(labels,), expr=ops.expr(ops.read(0, dtype)))
        return Derivative(read.renumbered(), (count,))

    def jvp(self, index: int, tangent: Operand) -> Derivative:
        given = self.operands[index].over(tangent), self.terms[index]
        source, base = (given, None) if self.has_source and not index else (None, given)
        return Derivative(Fold.of(self, self.placements, source, base), (len(self.operands),))


def fold_through(
    view: Operand, dtype: str, source: Operand | None = None, base: Operand | None = None
) -> Fold:
    """Return the fold of a source that has a view's shape, into an array like the one that it views.

    By default the source is dense and has this dtype. The base has the result's shape.
    """
    assert view.window
    window, rank = view.window, len(view.shape)
    extents = [*view.shape, *window.shape]
    term = tuple(None if size == 1 else axis for axis, size in enumerate(view.shape))
    output: list[int | None] = []
    placements = []
    for axis, (size, at) in enumerate(zip(window.shape, window.subscripts)):
        if size == 1:
            output.append(None)
        elif at.lone is not None and extents[at.lone] == size and at.lone not in output:
            output.append(at.lone)
        else:
            output.append(rank + axis)
            placements.append((rank + axis, at))
    names = (*(f"s{axis}" for axis in range(rank)), *(f"p{axis}" for axis in range(len(window.shape))))
    nest = Contract((), (), tuple(output), tuple(extents), names, dtype)
    given = source or Operand(view.shape, dtype), term
    return Fold.of(nest, tuple(placements), given, base and (base, nest.output)).renumbered()


class _Solver:
    """Solves each placement for the source's labels, and writes the tests of whether that solution exists.

    The labels that cannot be solved for are looped over, and so summed.
    """

    def __init__(self, nest: Network, placements: Placements) -> None:
        self.ops, self._extents = ExprBuilder(), nest.extents
        self.counters: list[int] = []
        self.solved: dict[int, int] = {}  # the op that gives each label's value
        self.lookups: dict[int, Lookup] = {}
        self.tests: list[int] = []
        self._looped = {*labels_of(nest.output), *(label for label, _ in placements)}
        reach = [self._extents[label] + at.span(self._range).stop for label, at in placements]
        self._dtype = "int32" if max(reach, default=0) < _NARROW_POSITIONS else "int64"
        for label, at in sorted(placements, key=lambda x: len(x[1].steps)):
            self._solve(label, at)

    def within_slice(self, label: int) -> int:
        """Return a solved label's value, counted from the start of its slice."""
        return self._apply("subtract", self.solved[label], self._counter(label))

    def _solve(self, label: int, at: Affine[int]) -> None:
        unknown = {x: n for x, n in at.steps if x not in self._looped and x not in self.solved}
        digits = self._digits(unknown)
        self._looped.update(unknown.keys() - digits)
        # What is left for the digits to make up. One with a negative multiple counts from its last value.
        known = Affine(at.offset, tuple([step for step in at.steps if step[0] not in digits]))
        flipped = sum(unknown[x] * (self._extents[x] - 1) for x in digits if unknown[x] < 0)
        left = Affine.of(label, -flipped).plus(known.times(-1))
        rest = self._value_of(left)
        if digits:
            self.tests.append(self._apply("less_equal", self._number(0), rest))
        for x in digits:
            extent, step = self._extents[x], abs(unknown[x])
            digit = rest if step == 1 else self._apply("floor_divide", rest, self._number(step))
            self.tests.append(self._apply("less", digit, self._number(extent)))
            self.solved[x] = (
                digit if unknown[x] > 0 else self._apply("subtract", self._number(extent - 1), digit)
            )
            follows = left if unknown[x] > 0 else Affine[int](step * extent - 1).plus(left.times(-1))
            is_followed = x == digits[0] and self._looped.issuperset(left.variables)
            self.lookups[x] = Lookup(x, follows, step) if is_followed else Lookup(x)
            if step == 1:
                return
            rest = self._apply("subtract", rest, self._apply("multiply", digit, self._number(step)))
        self.tests.append(self._apply("equal_to", rest, self._number(0)))

    def _digits(self, multiples: Mapping[int, int]) -> list[int]:
        """Return the longest labels that a position determines as the digits of a number, highest first."""
        digits: list[int] = []
        for label in sorted(multiples, key=lambda x: -self._extents[x]):
            tried = sorted([*digits, label], key=lambda x: -abs(multiples[x]))
            reach = [abs(multiples[x]) * (self._extents[x] - 1) for x in tried]
            if all(abs(multiples[x]) > sum(reach[i + 1 :]) for i, x in enumerate(tried)):
                digits = tried
        return digits

    def _value_of(self, affine: Affine[int]) -> int:
        terms = [self._number(affine.offset)] if affine.offset else []
        for label, multiple in affine.steps:
            value = self.solved[label] if label in self.solved else self._counter(label)
            terms.append(value if multiple == 1 else self._apply("multiply", value, self._number(multiple)))
        return reduce(lambda a, b: self._apply("add", a, b), terms)

    def _counter(self, label: int) -> int:
        if label not in self.counters:
            self.counters.append(label)
        return self.ops.index(self.counters.index(label), self._dtype)

    def _range(self, label: int) -> range:
        return range(self._extents[label])

    def _number(self, value: int) -> int:
        return self.ops.number(value, self._dtype)

    def _apply(self, function: str, *arguments: int) -> int:
        return self.ops.apply(function, self._dtype, *arguments)
