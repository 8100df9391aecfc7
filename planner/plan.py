"""A network to a `Plan`: an order, and the stages that run it within a memory limit."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf, prod
from typing import NamedTuple

from .dtypes import itemsize
from .errors import EinsumError
from .language.network import Network, labels_of
from .memory.slicing import Slicer, estimate_seconds
from .memory.spill import Subtree, Tree
from .memory.stage import Stage
from .search.order import EXACT_OPERANDS, find_order
from .search.path import Path, to_path
from .search.problem import Pairs, Problem
from .text import show_bytes

_TOLERATED_OVERHEAD = 1.25  # past this, it pays to look for an intermediate to keep on disk


class Options(NamedTuple):
    minimize: str = "time"
    effort: str = "auto"
    seed: int = 0
    memory_limit: int | None = None
    pairs: tuple[tuple[int, int], ...] | None = None  # an order to use instead of searching
    spill: bool = True  # whether an intermediate may be kept on disk between stages


class PlannedStage(NamedTuple):
    """A stage, and its place in the order's tree."""

    inputs: tuple[int, ...]  # operands, or the roots of earlier stages
    root: int
    stage: Stage


@dataclass(frozen=True)
class Plan:
    network: Network
    pairs: tuple[tuple[int, int], ...]
    stages: tuple[PlannedStage, ...]
    memory_limit: int | None = None

    @property
    def path(self) -> Path:
        return to_path(self.pairs)

    @property
    def peak_bytes(self) -> int:
        """The most bytes of tensors alive at once. Kernels get scratch from what the limit leaves."""
        return max(x.stage.peak_bytes for x in self.stages)

    def within(self, memory_limit: int | None) -> "Plan":
        """The same plan, with its kernels' scratch taken from another limit."""
        return replace(self, memory_limit=memory_limit)

    @property
    def slices(self) -> int:
        return sum(prod(x.stage.counts) for x in self.stages)


class TooLarge(EinsumError):
    def __init__(self, least: int, limit: int) -> None:
        super().__init__(
            f"a memory limit of {show_bytes(limit)} cannot be met: the least that would do is "
            f"{least} bytes ({show_bytes(least)})"
        )
        self.least = least


def make_plan(network: Network, options: Options) -> Plan:
    pairs = _search(network, options) if options.pairs is None else list(options.pairs)
    limit = options.memory_limit
    whole = assemble(network, pairs, {2 * len(pairs): {}}, limit)
    if limit is None or whole.peak_bytes <= limit:
        return whole

    small = len(network.operands) <= EXACT_OPERANDS
    tolerated = _TOLERATED_OVERHEAD * _seconds(whole.stages)

    def fitted(order: Pairs, spill: bool) -> Plan:
        return Plan(
            network, tuple(order), _Fitter(Tree(network, order), limit, spill).fit(2 * len(order)), limit
        )

    def rank(plan: Plan) -> tuple[bool, float]:
        return plan.peak_bytes > limit, _seconds(plan.stages)

    plans = [fitted(pairs, spill=False)]
    if options.pairs is None and (small or rank(plans[0]) > (False, tolerated)):
        plans += [fitted(x, spill=False) for x in _slicing_orders(network, options, limit) if x != pairs]
    if options.spill and small and min(map(rank, plans)) > (False, tolerated):
        plans += [fitted(list(plan.pairs), spill=True) for plan in plans]
    best = min(plans, key=rank)
    if best.peak_bytes > limit:
        # The first order does not depend on the limit, so its least peak will be met if it is asked for.
        raise TooLarge(plans[0].peak_bytes, limit)
    return best


def spread(plan: Plan, slices: int) -> Plan:
    """The same order in about so many slices for each stage, where that is not wasteful."""
    tree, roots = Tree(plan.network, list(plan.pairs)), [x.root for x in plan.stages]
    stages = []
    for planned in plan.stages:
        part = tree.part(planned.root, roots)
        stage = Slicer(part.network, part.pairs).spread(planned.stage, slices, plan.memory_limit)
        stages.append(planned._replace(stage=stage))
    return replace(plan, stages=tuple(stages))


def assemble(network: Network, pairs: Pairs, chunks: Mapping[int, dict[int, int]], limit: int | None) -> Plan:
    """The plan with these decisions. `chunks` has each stage's chunks by label, under the stage's root."""
    tree = Tree(network, pairs)
    parts = [tree.part(root, chunks) for root in sorted(chunks)]
    stages = [PlannedStage(x.inputs, x.root, Slicer(x.network, x.pairs).stage(chunks[x.root])) for x in parts]
    return Plan(network, tuple(pairs), tuple(stages), limit)


def _search(network: Network, options: Options, size_limit: float = inf, last: Sequence[int] = ()) -> Pairs:
    """Labels in `last` count as output labels, so that summing them comes last."""
    terms, output = [labels_of(term) for term in network.terms], labels_of((*network.output, *last))
    problem = Problem(terms, output, network.extents, network.dtype, options.minimize, size_limit)
    return find_order(problem, options.effort, options.seed)


def _slicing_orders(network: Network, options: Options, limit: int) -> Iterator[Pairs]:
    """Orders that may slice better than the cheapest."""
    if len(network.operands) < 3:
        return
    term, operand = max(zip(network.terms, network.operands), key=lambda pair: prod(pair[1].shape))
    slowest = labels_of(tuple(term[axis] for axis in operand.memory_order))[:1]
    if prod(operand.shape) * itemsize(operand.dtype) > limit / 4:
        # The largest file is read fastest in slices of its slowest label.
        yield _search(network, options, last=slowest)
    yield _search(network, options, size_limit=max(1, limit / 4 / itemsize(network.dtype)))


def _seconds(stages: Sequence[PlannedStage]) -> float:
    return sum(estimate_seconds(x.stage) for x in stages)


class _Fitter:
    """Slices a subtree in one stage or, where that is faster, in two or more with a file between them."""

    def __init__(self, tree: Tree, limit: int, spill: bool) -> None:
        self.tree, self.limit, self.spill = tree, limit, spill
        self.known: dict[int, tuple[PlannedStage, ...]] = {}

    def fit(self, root: int) -> tuple[PlannedStage, ...]:
        if root not in self.known:
            choices: list[tuple[PlannedStage, ...]] = [(self._stage(self.tree.part(root, ())),)]
            for cut in self.tree.below(root) if self.spill else ():
                choices.append((*self.fit(cut), self._stage(self.tree.part(root, (cut,)))))
            self.known[root] = min(choices, key=self._rank)
        return self.known[root]

    def _stage(self, part: Subtree) -> PlannedStage:
        return PlannedStage(part.inputs, part.root, Slicer(part.network, part.pairs).fit(self.limit))

    def _rank(self, stages: tuple[PlannedStage, ...]) -> tuple[int, float]:
        return max(self.limit, *(x.stage.peak_bytes for x in stages)), _seconds(stages)
