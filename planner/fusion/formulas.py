"""A fused step as one graph of scalar ops, in which each elementwise part is inlined into its readers."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

from ..dtypes import COUNTER, HALF_TYPES, accumulator
from ..ir.expr import COMBINERS, ExprBuilder, ScalarExpr, ScalarOp
from ..steps.contraction import KEPT, SUMMED, Contraction, Part

Modes = frozenset[int]


class Source(NamedTuple):
    """A leaf that is an operand's element, or a counter's value."""

    operand: int
    fixed: tuple[tuple[int, int], ...] = ()  # the modes that unrolling has fixed, each with its index


class Reduction(NamedTuple):
    """A leaf that is a term reduced over some modes."""

    term: int  # its position
    kind: str  # one of `REDUCTIONS`
    summed: Modes
    kept: Modes
    compute: str  # as in `Part`
    nominal: str


class Formulas:
    """The scalar ops of a fused step. Values are positions in `ops`, and a `read` names one of `leaves`.

    Attention has the leaves Q, K and V, and three reductions: the scores, their logsumexp, and the result.
    """

    def __init__(self, step: Contraction) -> None:
        self.step, self.ops = step, ExprBuilder()
        self.leaves: list[Hashable] = []
        self._leaf_modes: list[Modes] = []
        self._leaf_dtypes: list[str] = []
        self._reached: list[frozenset[int]] = []  # for each op so far, the leaves that it reads
        values: list[int] = []
        for part in step.parts:
            values.append(self._value_of(part, values))
        self.root = values[-1]

    def __getitem__(self, position: int) -> ScalarOp:
        return self.ops.ops[position]

    def leaf(self, key: Hashable, dtype: str, modes: Iterable[int]) -> int:
        """Return the position of a leaf's value in this dtype."""
        if key not in self.leaves:
            self.leaves.append(key)
            self._leaf_modes.append(frozenset(modes))
            self._leaf_dtypes.append(dtype)
        return self.ops.read(self.leaves.index(key), dtype)

    def source(self, source: Source, dtype: str) -> int:
        strides = self.step.operands[source.operand].strides
        fixed = dict(source.fixed)
        return self.leaf(source, dtype, [mode for mode, x in enumerate(strides) if x and mode not in fixed])

    def reduced(self, reduction: Reduction) -> int:
        return self.leaf(reduction, self[reduction.term].dtype, reduction.kept)

    def leaf_at(self, position: int) -> Hashable | None:
        """Return the leaf that a position reads, or None if it is a function."""
        op = self[position]
        return self.leaves[op.operand] if op.function == "read" else None

    def _leaf_numbers(self, position: int) -> frozenset[int]:
        for op in self.ops.ops[len(self._reached) : position + 1]:
            own = [op.operand] if op.function == "read" else []
            self._reached.append(frozenset(own).union(*(self._reached[x] for x in op.arguments)))
        return self._reached[position]

    def leaves_of(self, *positions: int) -> list[Hashable]:
        """Return the leaves that some values read themselves, and not through a reduction."""
        return [self.leaves[i] for i in sorted(frozenset().union(*map(self._leaf_numbers, positions)))]

    def sources_of(self, *positions: int) -> list[Source]:
        return [x for x in self.leaves_of(*positions) if isinstance(x, Source)]

    def reductions_of(self, *positions: int) -> list[Reduction]:
        """Return all the reductions that some values depend on, each after those that its term reads."""
        found: dict[Reduction, None] = {}
        for leaf in self.leaves_of(*positions):
            if isinstance(leaf, Reduction):
                found |= dict.fromkeys([*self.reductions_of(leaf.term), leaf])
        return sorted(found, key=self.leaves.index)

    def modes_of_leaf(self, leaf: Hashable) -> Modes:
        return self._leaf_modes[self.leaves.index(leaf)]

    def dtype_of_leaf(self, leaf: Hashable) -> str:
        """Return the dtype in which a leaf that is no source is computed."""
        return self._leaf_dtypes[self.leaves.index(leaf)]

    def modes(self, position: int) -> Modes:
        """Return the modes along which a value varies."""
        return frozenset().union(*(self._leaf_modes[i] for i in self._leaf_numbers(position)))

    def size(self, modes: Iterable[int]) -> int:
        return prod(self.step.extents[mode] for mode in modes)

    def is_counter(self, leaf: Hashable) -> bool:
        return isinstance(leaf, Source) and self.step.operands[leaf.operand].dtype == COUNTER

    def apply(self, function: str, *arguments: int) -> int:
        """Add a function in the dtype of its last argument."""
        return self.ops.apply(function, self[arguments[-1]].dtype, *arguments)

    def product(self, factors: Sequence[int], dtype: str) -> int:
        if not factors:
            return self.ops.number(1, dtype)
        return self.ops.cast(reduce(lambda a, b: self.ops.apply("multiply", dtype, a, b), factors), dtype)

    def needed(self, *positions: int) -> list[int]:
        """Return the ops that compute some values from the leaves, in order."""
        found = set(positions)
        for position in range(max(positions, default=-1), -1, -1):
            if position in found:
                found.update(self[position].arguments)
        return sorted(found)

    def substituted(self, position: int, value_of: Callable[[Hashable], int | None]) -> int:
        """Return a value with some leaves replaced. `value_of` gives None for a leaf that stays."""
        new: dict[int, int] = {}
        for old in self.needed(position):
            op = self[old]
            if op.function != "read":
                new[old] = self.ops.add(op._replace(arguments=tuple(new[x] for x in op.arguments)))
            else:
                value = value_of(self.leaves[op.operand])
                new[old] = old if value is None else self.ops.cast(value, op.dtype)
        return new[position]

    def at(self, position: int, indices: Mapping[int, int]) -> int:
        """Return a value at one index of each of some modes."""

        def value_of(leaf: Hashable) -> int | None:
            own = {mode: i for mode, i in indices.items() if mode in self.modes_of_leaf(leaf)}
            if not own:
                return None
            if isinstance(leaf, Reduction):
                return self.reduced(
                    leaf._replace(term=self.at(leaf.term, own), kept=leaf.kept.difference(own))
                )
            assert isinstance(leaf, Source)
            fixed = tuple(sorted([*leaf.fixed, *own.items()]))
            return self.source(leaf._replace(fixed=fixed), self.dtype_of(leaf))

        return self.substituted(position, value_of)

    def dtype_of(self, source: Source) -> str:
        """Return the dtype in which a source is stored."""
        return "int64" if self.is_counter(source) else self.step.operands[source.operand].dtype

    def points(self, modes: Iterable[int]) -> list[dict[int, int]]:
        """Return each combination of indices of some short modes."""
        found: list[dict[int, int]] = [{}]
        for mode in sorted(modes):
            found = [x | {mode: i} for x in found for i in range(self.step.extents[mode])]
        return found

    def unrolled(self, reduction: Reduction) -> int:
        """Return a short reduction as a chain of elementwise functions."""
        terms = [self.at(reduction.term, x) for x in self.points(reduction.summed)]
        return reduce(lambda a, b: self.apply(COMBINERS[reduction.kind], a, b), terms)

    def extracted(
        self, positions: Sequence[int], leaves: Sequence[Hashable]
    ) -> tuple[ScalarExpr, tuple[int, ...]]:
        """Return the expression of some values, whose operands are these leaves, and their places in it."""
        new = {old: place for place, old in enumerate(self.needed(*positions))}
        ops = [
            op._replace(operand=leaves.index(self.leaves[op.operand]))
            if op.function == "read"
            else op._replace(arguments=tuple(new[x] for x in op.arguments))
            for op in map(self.__getitem__, new)
        ]
        return ScalarExpr(tuple(ops)), tuple(new[x] for x in positions)

    def _value_of(self, part: Part, earlier: Sequence[int]) -> int:
        """Add a part's ops, and return the position of its result."""
        count = len(self.step.operands)

        def read(index: int, dtype: str) -> int:
            if index < count:
                return self.source(Source(index), dtype)
            value, stored = earlier[index - count], self.step.parts[index - count].dtype
            value = self.ops.rounded(value, stored) if stored in HALF_TYPES else self.ops.cast(value, stored)
            return self.ops.cast(value, dtype)

        if part.expr is None:
            dtype = accumulator(part.compute)
            term = self.product([read(i, dtype) for i in part.reads], dtype)
        else:
            counters = [i for i in part.reads if i < count and self.is_counter(Source(i))]
            positions: list[int] = []
            for op in part.expr.ops:
                if op.function in ("read", "index"):
                    positions.append(
                        read((part.reads if op.function == "read" else counters)[op.operand], op.dtype)
                    )
                else:
                    positions.append(
                        self.ops.add(op._replace(arguments=tuple(positions[x] for x in op.arguments)))
                    )
            term = positions[-1]
        if SUMMED not in part.roles:
            return term
        summed, kept = (frozenset(part.modes(role)) for role in (SUMMED, KEPT))
        kind = part.expr.reduction if part.expr else "sum"
        return self.reduced(Reduction(term, kind, summed, kept, part.compute, part.nominal))
