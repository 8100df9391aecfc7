"""Plans one op: a contraction path, and the stages that run it within a memory limit."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

from .dtypes import itemsize
from .errors import EinsumError
from .ir.graph import NO_EPILOGUE, Epilogue
from .ir.network import Network, labels_of
from .ir.region import Region
from .memory.slicing import Slicer, estimate_seconds, is_cramped
from .memory.spill import cut_out
from .memory.stage import Stage
from .options import Options
from .search.best_tree import EXACT_OPERANDS, find_tree
from .search.path import ContractionPath, from_path, to_path
from .search.problem import Problem
from .search.tree import Tree
from .target import H200, Target
from .text import show_bytes

# Other paths, and files on disk, are tried if slicing multiplies the time by more than this. Not measured.
_TOLERATED_OVERHEAD = 1.25
# A tensor is large if this many of it exceed the limit: a step holds three, and more arrive. Not measured.
_TENSORS_IN_LIMIT = 4
# The search gives up if the cheapest path's least peak exceeds the limit by this factor. Not measured.
_NEAR_MISS = 16
_QUICKLY_STAGED = 64  # operands, up to which `Slicer` can afford a stage for each label. Not measured.


class PlannedStage(NamedTuple):
    """A stage, and its place in the contraction tree."""

    inputs: tuple[int, ...]  # operands, or the roots of earlier stages
    root: int  # the node that it makes
    stage: Stage


class EinsumPlan(NamedTuple):
    """Every decision about one einsum, which holds on any device.

    A four-index transform of a 128 MiB tensor within 32 MiB takes two stages. The first makes node 7 of the
    tree from operands 0, 2, 3 and 4, in slices of p, and leaves it in a file for the second:

    >>> from triton_einsum.planner.ir.network import Operand
    >>> from triton_einsum.planner.language.binding import network_of
    >>> operands = [Operand((64,) * 4, "float64")] + [Operand((64, 64), "float64")] * 4
    >>> network = network_of("pqrs,pi,qj,rk,sl->ijkl", operands, "float64")
    >>> path = to_path([(0, 4), (5, 3), (6, 2), (7, 1)])
    >>> plan = plan_einsum(network, Options(memory_limit=32 << 20, path=path))
    >>> for inputs, root, stage in plan.stages:
    ...     print(inputs, root, stage.network, [network.names[x.label] for x in stage.slices])
    (0, 2, 3, 4) 7 pqrs,qj,rk,sl->pjkl ['p']
    (1, 7) 8 pi,pjkl->ijkl ['j']
    """

    network: Network
    epilogue: Epilogue
    tree: Tree
    stages: tuple[PlannedStage, ...]  # in the order in which they run; the last makes the result
    memory_limit: int | None = None  # bytes; kernels get what the tensors leave as scratch

    @property
    def path(self) -> ContractionPath:
        return to_path(self.tree.pairs)

    @property
    def peak_bytes(self) -> int:
        """The most bytes of tensors live at once. Kernels get scratch from what the limit leaves."""
        return max(x.stage.peak_bytes for x in self.stages)

    @property
    def disk_bytes(self) -> int:
        """The most bytes of temporary files that exist at once. A stage reads one, and writes the next."""
        sizes = [x.stage.network.result.bytes for x in self.stages[:-1]]
        return max(map(sum, pairwise([0, *sizes])), default=0)

    @property
    def slices(self) -> int:
        """The number of slices in all stages together. An unsliced stage counts as one."""
        return sum(x.stage.slice_count for x in self.stages)

    def spread(self, slices: int) -> "EinsumPlan":
        """Return the same path with about `slices` slices in each stage, where that is not wasteful."""
        roots = [x.root for x in self.stages]
        stages = []
        for planned in self.stages:
            _, slicer = _slicer(self.network, self.epilogue, self.tree, planned.root, roots)
            stages.append(planned._replace(stage=slicer.spread(planned.stage, slices, self.memory_limit)))
        return self._replace(stages=tuple(stages))


class TooLarge(EinsumError):
    """The error when no plan meets the memory limit. A limit of `least` bytes would be met."""

    def __init__(self, least: int, limit: int) -> None:
        super().__init__(
            f"a memory limit of {show_bytes(limit)} cannot be met: the least that would do is "
            f"{least} bytes ({show_bytes(least)})"
        )
        self.least = least


def cheapest_tree(network: Network, options: Options, target: Target = H200) -> Tree:
    """Return the tree of the given path, or else the best that the search finds with no memory limit."""
    if not network.has_path:  # it is one step, so any path serves
        count = len(network.operands)
        return Tree.of(network, from_path([tuple(range(count))], count), target)
    if options.path is not None:
        return Tree.of(network, from_path(options.path, len(network.operands)), target)
    return find_tree(Problem.of(network, options.minimize, target=target), options.effort, options.seed)


def plan_einsum(
    network: Network, options: Options, epilogue: Epilogue = NO_EPILOGUE, target: Target = H200
) -> EinsumPlan:
    """Return the plan of one op, or raise `TooLarge` if none meets the memory limit."""
    tree, limit = cheapest_tree(network, options, target), options.memory_limit
    if isinstance(network, Region) and not network.is_one_step:
        return _in_blocks(network, tree, options)
    whole = unsliced(network, epilogue, tree, limit)
    if limit is None:
        return whole
    if whole.peak_bytes > limit:
        return _fit(whole, options, limit)
    if not is_cramped(whole.stages[0].stage, limit):
        return whole
    return whole._replace(
        stages=(whole.stages[0]._replace(stage=Slicer(network, tree, epilogue).fit(limit)),)
    )


def _in_blocks(region: Region, tree: Tree, options: Options) -> EinsumPlan:
    """Slice a region so that the values inside it are small, even where the memory could hold them whole."""
    slicer, limit = Slicer(region, tree), options.memory_limit
    chunks = slicer.in_blocks(options.block_bytes)
    stage = slicer.stage(chunks) if limit is None else slicer.fit(limit, chunks)
    if limit is not None and stage.peak_bytes > limit:
        raise TooLarge(stage.peak_bytes, limit)
    return assemble(region, NO_EPILOGUE, tree, {tree.root: dict(stage.slices)}, limit)


def _fit(whole: EinsumPlan, options: Options, limit: int) -> EinsumPlan:
    """Slice the cheapest path. While that is not good enough, try other paths, and then files."""
    network, epilogue, cheapest, _, _ = whole
    target = cheapest.problem.target
    tolerated_seconds = _TOLERATED_OVERHEAD * _seconds(whole.stages, target)

    def fitted(tree: Tree, spill: bool) -> EinsumPlan:
        stages = _Fitter(network, epilogue, tree, limit, spill).fit(tree.root)
        return EinsumPlan(network, epilogue, tree, stages, limit)

    def rank(plan: EinsumPlan) -> tuple[bool, float]:
        return plan.peak_bytes > limit, _seconds(plan.stages, target)

    def good_enough(plan: EinsumPlan) -> bool:
        return plan.peak_bytes <= limit and _seconds(plan.stages, target) <= tolerated_seconds

    trees = [cheapest]
    has_path = network.has_path
    if has_path and len(network.operands) > EXACT_OPERANDS:
        return min(_plans_of_many(whole, options, limit, good_enough), key=rank)
    plans = [fitted(cheapest, spill=False)]
    if has_path and options.path is None:
        others = [x for x in _slicing_trees(network, options, limit, target) if x.pairs != cheapest.pairs]
        trees += others
        plans += [fitted(tree, spill=False) for tree in others]
    may_spill = options.spill and not network.is_scaled  # a file would have no place for a trailer
    if has_path and may_spill and not any(map(good_enough, plans)):
        plans += [fitted(tree, spill=True) for tree in trees]
    best = min(plans, key=rank)
    if best.peak_bytes > limit:
        # The first path does not depend on the limit, so its least peak will be met if it is asked for.
        raise TooLarge(plans[0].peak_bytes, limit)
    return best


def _plans_of_many(
    whole: EinsumPlan, options: Options, limit: int, good_enough: Callable[[EinsumPlan], bool]
) -> list[EinsumPlan]:
    """Return candidate plans for a network of many operands.

    The first slice the cheapest path. Unless one of those is good enough, others come from searches that
    allow for slicing. The cheapest path and its halvings do not depend on the limit, so the least limit that
    an error names will be met if it is asked for. A limit far below that is refused before the long search.
    """
    from .memory.mask_slicing import MaskSlicer  # imported late, so that a small job starts faster
    from .search.sliced import search_with_slices

    network, epilogue, cheapest, _, _ = whole
    target, operands = cheapest.problem.target, tuple(range(cheapest.leaf_count))

    def fitted(kind: type[Slicer], tree: Tree, chunks: dict[int, int] | None = None) -> EinsumPlan:
        stage = kind(network, tree, epilogue).fit(limit, chunks)
        return EinsumPlan(network, epilogue, tree, (PlannedStage(operands, tree.root, stage),), limit)

    # Only `Slicer` knows how a file is best read, which matters where files are the largest tensors.
    files_dominate = max(x.bytes for x in (*network.operands, network.result)) >= max(
        whole.stages[0].stage.sizes
    )
    kinds = [Slicer, MaskSlicer] if files_dominate or len(operands) <= _QUICKLY_STAGED else [MaskSlicer]
    plans = [fitted(kind, cheapest) for kind in kinds]
    least = min(x.peak_bytes for x in plans)
    if least > limit * (_NEAR_MISS if options.path is None else 1):
        raise TooLarge(least, limit)
    if options.path is not None or any(map(good_enough, plans)):
        return plans
    other_trees = _slicing_trees if least > limit else _file_trees
    plans += [fitted(kinds[0], tree) for tree in other_trees(network, options, limit, target)]
    if options.effort != "none":
        objective = "time" if options.minimize == "time" else "flops"  # the limit takes care of `size`
        start = Tree(Problem.of(network, objective, target=target), cheapest.pairs)
        tree, chunks = search_with_slices(start, _size_limit(network, limit), options.effort, options.seed)
        plans.append(fitted(MaskSlicer, tree, chunks))
    if all(x.peak_bytes > limit for x in plans):
        raise TooLarge(least, limit)
    return plans


def assemble(
    network: Network, epilogue: Epilogue, tree: Tree, chunks: Mapping[int, dict[int, int]], limit: int | None
) -> EinsumPlan:
    """Return the plan with these decisions. `chunks` has each stage's chunks by label, under its root."""
    stages = []
    for root in sorted(chunks):
        inputs, slicer = _slicer(network, epilogue, tree, root, cuts=chunks)
        stages.append(PlannedStage(inputs, root, slicer.stage(chunks[root])))
    return EinsumPlan(network, epilogue, tree, tuple(stages), limit)


def unsliced(network: Network, epilogue: Epilogue, tree: Tree, limit: int | None = None) -> EinsumPlan:
    """Return the plan of one stage and one slice, whether or not that meets the limit."""
    return assemble(network, epilogue, tree, {tree.root: {}}, limit)


def _slicer(
    network: Network, epilogue: Epilogue, tree: Tree, root: int, cuts: Collection[int]
) -> tuple[tuple[int, ...], Slicer]:
    """Return the nodes that the stage of `root` reads, and its slicer. Only the last gets the epilogue."""
    subtree = cut_out(network, tree, root, cuts)
    return subtree.inputs, Slicer(
        subtree.network, subtree.tree, epilogue if root == tree.root else NO_EPILOGUE
    )


def _slicing_trees(network: Network, options: Options, limit: int, target: Target) -> Iterator[Tree]:
    """Yield paths that may slice better than the cheapest."""
    if len(network.operands) >= 3:
        yield from _file_trees(network, options, limit, target)
        problem = Problem.of(network, options.minimize, _size_limit(network, limit), target=target)
        yield _searched(network, problem, options)


def _file_trees(network: Network, options: Options, limit: int, target: Target) -> Iterator[Tree]:
    """Yield a path that sums a large file's slowest label last, since its slices are read fastest."""
    term, largest = max(zip(network.terms, network.operands), key=lambda pair: prod(pair[1].shape))
    if largest.bytes > limit / _TENSORS_IN_LIMIT:
        slowest = labels_of(largest.in_memory_order(term))[:1]
        yield _searched(network, Problem.of(network, options.minimize, last=slowest, target=target), options)


def _searched(network: Network, problem: Problem, options: Options) -> Tree:
    found = find_tree(problem, options.effort, options.seed)
    return Tree.of(network, found.pairs, problem.target)  # that problem's output need not be the network's


def _size_limit(network: Network, limit: int) -> float:
    """Return the most elements of a tensor that does not count as large."""
    return max(1, limit / _TENSORS_IN_LIMIT / itemsize(network.dtype))


def _seconds(stages: Sequence[PlannedStage], target: Target) -> float:
    return sum(estimate_seconds(x.stage, target) for x in stages)


class _Fitter:
    """Slices a subtree in one stage or, where that is faster, in two or more with a file between them."""

    def __init__(self, network: Network, epilogue: Epilogue, tree: Tree, limit: int, spill: bool) -> None:
        self.network, self.epilogue, self.tree = network, epilogue, tree
        self.limit, self.spill = limit, spill
        self.known: dict[int, tuple[PlannedStage, ...]] = {}  # the best stages for each root so far

    def fit(self, root: int) -> tuple[PlannedStage, ...]:
        """Return the best stages for a subtree. Each reads at most one file, which the earlier ones make."""
        if root not in self.known:
            choices: list[tuple[PlannedStage, ...]] = [(self._stage(root, cuts=()),)]
            if self.spill:
                intermediates = [
                    x for x in self.tree.subtree(root) if x in self.tree.internal_nodes and x != root
                ]
                choices += [(*self.fit(cut), self._stage(root, cuts=(cut,))) for cut in intermediates]
            self.known[root] = min(choices, key=self._rank)
        return self.known[root]

    def _stage(self, root: int, cuts: tuple[int, ...]) -> PlannedStage:
        inputs, slicer = _slicer(self.network, self.epilogue, self.tree, root, cuts)
        return PlannedStage(inputs, root, slicer.fit(self.limit))

    def _rank(self, stages: tuple[PlannedStage, ...]) -> tuple[int, float]:
        """Return a sort key. Plans that meet the limit tie on memory, and then the fastest wins."""
        peak = max(x.stage.peak_bytes for x in stages)
        return max(self.limit, peak), _seconds(stages, self.tree.problem.target)
