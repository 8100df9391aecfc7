"""Chooses the values of a graph that are not stored, but computed again inside each node that reads them.

There are two rounds. The first makes fused steps, wherever a kernel has a form for one. The second takes the
large values that are left, and makes regions that run block by block. Each round is greedy: it tries the
largest values first, and keeps a change if the estimated time falls.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import combinations
from math import factorial, inf, prod
from typing import NamedTuple

from ..einsum_plan import TooLarge, cheapest_tree, plan_einsum
from ..ir.graph import Node, needed_nodes
from ..ir.indexing import Scatter, Sort
from ..ir.network import Network, labels_of
from ..ir.ops import MapReduce
from ..ir.region import Region
from ..memory.placement import KEPT_SHARE
from ..memory.slicing import (
    FILE_BYTES_PER_SECOND,
    SLOWDOWN,
    Slicer,
    estimate_seconds,
    steps_seconds,
    streaming,
)
from ..options import Options
from ..search.best_tree import EXACT_OPERANDS
from ..steps.parts import least_scratch
from ..target import H200
from . import is_large
from .cones import Cone, fits_in_step, steps_of
from .costs import priced_forms, step_seconds
from .diagonals import has_diagonal, with_diagonals
from .forms import FlatForm
from .orbits import OrbitCone, permutable
from .ties import Ties

# None of these is measured.
_OVERSIZE = 4  # a value is oversized if it has so many times the bytes of each input and output
_LEAST_OVERSIZED_BYTES, _ALWAYS_OVERSIZED_BYTES = 8 << 20, 1 << 30
# Memory is worth time too. Storing an oversized value is priced as so many more passes over it, which is
# about what the backward pass of attention needs to compute its scores again in float64.
_RENT_PASSES = 8
_MOST_RENT_FACTOR = 4  # by which that price grows for a value that is still larger
_LEAST_SLICE_SHARE = 0.25  # of the limit, that a fused op's least slice may take. Kept values take a half
_LEAST_BLOCKED_BYTES = 256 << 20  # of a value. Any machine holds less, and blocks would only repeat its work
_MOST_FALLBACK_BYTES = 64 << 20  # of the scratch that a fused step needs on a device with no kernel for it
_LIKELY_FREE_BYTES = 8 << 30  # beside a region's operands, where no limit is known
_MOST_PLANNED_BLOCKINGS = 3  # of each kind, for one region. Planning a large one takes a tenth of a second
_NEAR_TIE = 1.1  # a way to cut a region is not planned unless it could be faster by this factor
_MOST_LABELS = 12  # of an op. Tensor networks have more, and their own slicing
_MOST_MEMBERS = 32
_MOST_LIVE_VALUES = 2  # that are large, and that a cone reads. A sum that grows in place holds as many
_MOST_BLOCKED_LABELS, _MOST_TRIED_LABELS = 3, 6  # of a region, whose subsets are all tried
_PASSES = 4  # over the values, since absorbing one may let another follow


class Fusion(NamedTuple):
    """The decision that a node absorbs some values. Saved plans store it."""

    root: str
    members: tuple[str, ...]
    # "flat" for a plain map-reduce, "step" for one fused step, "blocks", or "orbits" for blocks that are
    # taken together with their permutations. With no members, "diagonal" says that the root's diagonal is
    # computed apart from it.
    kind: str
    blocked: tuple[int, ...] = ()  # for blocks and orbits, the root's labels along which they are cut


class _Priced(NamedTuple):
    seconds: float
    kind: str = ""
    blocked: tuple[int, ...] = ()


class _Blocking(NamedTuple):
    """A way to cut a region into blocks, with what is known of it before it is planned."""

    lacking_bytes: int
    least_seconds: float
    kind: str
    blocked: tuple[int, ...]
    as_node: Callable[[], Node | None]

    @property
    def rank(self) -> tuple[int, float, int, tuple[int, ...]]:
        """A sort key. Of equal ones, that with the most labels has the smallest blocks."""
        return self.lacking_bytes, self.least_seconds, -len(self.blocked), self.blocked


# Prices some nodes, of which the last absorbs the others. Each value of the set may have only one instance.
_Pricer = Callable[[Sequence[Node], Collection[str]], _Priced]


def with_fusions(
    nodes: Sequence[Node], outputs: Collection[str], fusions: Sequence[Fusion]
) -> tuple[Node, ...]:
    """Return the nodes after these decisions. Blocks are made of the nodes that the fused steps leave."""
    if diagonals := {x.root for x in fusions if x.kind == "diagonal"}:
        nodes = needed_nodes(with_diagonals(nodes, diagonals), outputs)
    for kinds in (("flat", "step"), ("blocks", "orbits")):
        by_name = {x.name: x for x in nodes}
        fused = {x.root: _fused(x, by_name) for x in fusions if x.kind in kinds}
        nodes = needed_nodes([fused.get(x.name, x) for x in nodes], outputs)
    return tuple(nodes)


def _fused(fusion: Fusion, nodes: Mapping[str, Node]) -> Node:
    root, members, kind, blocked = fusion
    cone = [nodes[x] for x in (*members, root)]
    if kind == "orbits":
        node = OrbitCone.of(cone, blocked).as_node()
    else:
        node = Cone(cone, blocked if kind == "blocks" else None).as_node()
    if node is None:
        raise ValueError(f"{root} cannot absorb {', '.join(members)}")
    return node._replace(op=_flattened(node.op)) if kind == "flat" else node


@lru_cache(1024)
def _flattened(region: Network) -> MapReduce:
    assert isinstance(region, Region)
    (form,) = (x.form for x in priced_forms(steps_of(region)[0]) if isinstance(x.form, FlatForm))
    last = region.members[-1].op
    is_detached = isinstance(last, MapReduce) and not last.differentiable
    detached = frozenset(range(len(region.operands)) if is_detached else ())
    return region.as_kind(MapReduce, expr=form.expr, detached=detached).renumbered()


def choose_fusions(nodes: Sequence[Node], outputs: Collection[str], options: Options) -> tuple[Fusion, ...]:
    """Return the fusions for these nodes, of which only the outputs must be stored."""
    diagonals = _Rounds(nodes, outputs, options).diagonals()
    nodes = with_fusions(nodes, outputs, diagonals)
    rounds = _Rounds(nodes, outputs, options)
    steps = rounds.steps()
    return (*diagonals, *steps, *rounds.blocks(with_fusions(nodes, outputs, steps)))


def oversized_values(nodes: Sequence[Node], outputs: Collection[str], options: Options) -> set[str]:
    """Return the intermediates that are so large that a plan pays time to avoid storing them."""
    rounds = _Rounds(nodes, outputs, options)
    return {x.name for x in nodes if rounds.is_oversized(x)}.difference(outputs)


def recomputed_values(
    nodes: Sequence[Node], outputs: Collection[str], options: Options
) -> dict[str, set[str]]:
    """Return the cones that hold an oversized value, by their roots. A backward pass computes those again.

    It saves the other values, since that is cheaper than their products.
    """
    oversized = oversized_values(nodes, outputs, options)
    fusions = choose_fusions(nodes, outputs, options) if oversized else ()
    absorbed = {x.name for x in nodes}.difference(x.name for x in with_fusions(nodes, outputs, fusions))
    cones: dict[str, set[str]] = {}
    for node in nodes:
        own = absorbed.intersection(node.reads)
        cones[node.name] = own.union(*(cones[x] for x in own))
    return {root: cone for root, cone in cones.items() if root not in absorbed and cone & oversized}


class _Rounds:
    """The prices of the two rounds."""

    def __init__(self, nodes: Sequence[Node], outputs: Collection[str], options: Options) -> None:
        self._nodes, self._outputs, self._limit = nodes, outputs, options.memory_limit
        self._block_bytes = options.block_bytes
        self._reads = Counter(name for x in nodes for name in x.reads)
        made = {x.name for x in nodes}
        given = [y.stored.bytes for x in nodes for name, y in zip(x.reads, x.op.operands) if name not in made]
        largest = max([*given, *(x.op.result.bytes for x in nodes if x.name in outputs)])
        self._oversize = max(_LEAST_OVERSIZED_BYTES, min(_OVERSIZE * largest, _ALWAYS_OVERSIZED_BYTES))

    def _goes_to_file(self, node: Node) -> bool:
        return self._limit is not None and node.op.result.bytes > KEPT_SHARE * self._limit

    def is_oversized(self, node: Node) -> bool:
        return node.op.result.bytes > self._oversize or self._goes_to_file(node)

    def _rent(self, node: Node) -> float:
        """Return the price of storing a value on a GPU, beside the traffic of its writer and its readers."""
        size = node.op.result.bytes
        if self._goes_to_file(node):
            return (1 + self._reads[node.name]) * size / FILE_BYTES_PER_SECOND / SLOWDOWN
        return self._memory_rent(size) if self.is_oversized(node) else 0

    def _memory_rent(self, size: int) -> float:
        factor = min(max(1, size / self._oversize), _MOST_RENT_FACTOR)
        return H200.memory_seconds(_RENT_PASSES * factor * size)

    def diagonals(self) -> list[Fusion]:
        large = (x for x in self._nodes if self.is_oversized(x) and x.name not in self._outputs)
        found = [x.name for x in large if has_diagonal(x, self._nodes)]
        stored = Ties(self._nodes).stored if found else set()
        return [Fusion(name, (), "diagonal") for name in found if name not in stored]

    def steps(self) -> list[Fusion]:
        def price(cone: Sequence[Node], single: Collection[str]) -> _Priced:
            if len(cone) == 1:
                return _Priced(_seconds_of(cone[0]))
            if not all(fits_in_step(x.op) for x in cone):
                return _Priced(inf)
            joined = Cone(cone, None)
            node = joined.as_node() if joined.is_single(single) else None
            return _price_of_step(node.op, self._limit) if node else _Priced(inf)

        large = {x.name for x in self._nodes if is_large(x.op, self._limit)}
        search = _Search(self._nodes, self._outputs, price, self._rent, large)
        return search.run(
            [x.name for x in self._nodes], {x.name for x in self._nodes if self.is_oversized(x)}
        )

    def blocks(self, nodes: Sequence[Node]) -> list[Fusion]:
        def price(cone: Sequence[Node], single: Collection[str]) -> _Priced:
            if len(cone) == 1:
                return _Priced(_streamed_seconds(cone[0].op))
            best, planned = _Priced(inf), Counter[str]()
            for blocking in sorted(self._blockings(cone, single), key=lambda x: x.rank):
                if planned[blocking.kind] < _MOST_PLANNED_BLOCKINGS and (node := blocking.as_node()):
                    planned[blocking.kind] += 1
                    if blocking.least_seconds * _NEAR_TIE < best.seconds:
                        best = min(best, _Priced(self._region_seconds(node), blocking.kind, blocking.blocked))
            return best

        large = (x for x in nodes if self._goes_to_file(x) or x.op.result.bytes > _LEAST_BLOCKED_BYTES)
        oversized = {x.name for x in large if self.is_oversized(x)}
        search = _Search(nodes, self._outputs, price, self._rent, {x.name for x in nodes})
        return search.run(oversized, oversized) if oversized else []

    def _blockings(self, nodes: Sequence[Node], single: Collection[str]) -> Iterator[_Blocking]:
        """Yield the ways to cut a cone into blocks."""
        root = nodes[-1].op
        for blocked in _subsets(root):
            cone = Cone(nodes, blocked)
            if not cone.is_single(single):
                continue
            yield _Blocking(*self._bounds(cone, blocked), "blocks", blocked, cone.as_node)
            instances, orders = len(cone.instances()), factorial(len(permutable(root, blocked)))
            if orders > 1 and instances > len(nodes):
                joined, own, _ = orbits = OrbitCone.of(nodes, blocked)
                # With nothing shared, it would have each instance in each order, and their total.
                if joined.is_single(single) and len(joined.instances()) <= orders * instances:
                    yield _Blocking(*self._bounds(joined, own, orders), "orbits", blocked, orbits.as_node)

    def _bounds(self, cone: Cone, blocked: Collection[int], orders: int = 1) -> tuple[int, float]:
        """Return the bytes that a region may lack, and its least time if one slice in `orders` runs."""
        *inner, _ = instances = cone.instances()
        blocks = [
            x.node.op.result.bytes
            // prod(n for n, label in zip(x.node.op.shape, x.axes(x.node.op.output)) if label in blocked)
            for x in inner
        ]
        room = int(self._limit * (1 - KEPT_SHARE)) if self._limit else _LIKELY_FREE_BYTES
        seconds = sum(_streamed_seconds(x.node.op) for x in instances) / orders
        return max(0, sum(blocks) - room), seconds + sum(map(self._memory_rent, blocks))

    def _region_seconds(self, node: Node) -> float:
        """Estimate a region's slices, with the rent for what is still large in each."""
        stored = sum({name: x.stored.bytes for name, x in zip(node.reads, node.op.operands)}.values())
        limit = self._limit or stored + node.op.result.bytes + _LIKELY_FREE_BYTES
        is_streamed = self._limit and stored > KEPT_SHARE * limit
        room = limit if is_streamed or not self._limit else int(limit * (1 - KEPT_SHARE))
        try:
            plan = plan_einsum(node.op, Options(memory_limit=room, block_bytes=self._block_bytes))
        except TooLarge:
            return inf
        ((_, _, stage),) = plan.stages
        inner = [stage.sizes[x.output] for x in stage.steps.body if x.output != stage.steps.accumulator]
        seconds = estimate_seconds(stage, H200) if is_streamed else steps_seconds(stage, streaming(H200))
        return seconds / SLOWDOWN + sum(map(self._memory_rent, inner))


def _seconds_of(node: Node) -> float:
    return _seconds_of_op(node.op.replace(operands=tuple(x._replace(name="") for x in node.op.operands)))


@lru_cache(1024)
def _seconds_of_op(op: Network) -> float:
    return sum(map(step_seconds, steps_of(op)))


@lru_cache(1024)
def _streamed_seconds(op: Network) -> float:
    """Estimate an op with no slices, at the rates by which slices are priced."""
    whole = Slicer(op, cheapest_tree(op, Options())).stage({})
    return steps_seconds(whole, streaming(H200)) / SLOWDOWN


@lru_cache(1024)
def _price_of_step(region: Network, limit: int | None) -> _Priced:
    (step,) = steps_of(region)
    forms = priced_forms(step)
    if not forms:
        return _Priced(inf)
    if isinstance(forms[0].form, FlatForm):
        return _Priced(forms[0].seconds, "flat")
    if least_scratch(step) > max(_MOST_FALLBACK_BYTES, step.traffic):
        return _Priced(inf)
    if limit is not None:
        chunks = dict.fromkeys(region.sliceable(range(len(region.extents))), 1)
        if (
            Slicer(region, cheapest_tree(region, Options())).stage(chunks).peak_bytes
            > _LEAST_SLICE_SHARE * limit
        ):
            return _Priced(inf)
    return _Priced(forms[0].seconds, "step")


def _subsets(op: Network) -> Iterator[tuple[int, ...]]:
    """Yield the sets of an op's labels that a region's blocks might be cut along."""
    labels = op.sliceable(labels_of(tuple([x for axes in (op.output, *op.terms) for x in axes])))
    for count in range(1, _MOST_BLOCKED_LABELS + 1):
        yield from combinations(labels[:_MOST_TRIED_LABELS], count)


def can_fuse(node: Node) -> bool:
    """Return whether a node can absorb a value, or be absorbed."""
    op = node.op
    is_sorted = isinstance(op, Sort) or (isinstance(op, Scatter) and op.is_presorted)
    is_special = op.is_scaled or op.is_empty or op.writes_diagonal or is_sorted or not node.epilogue.is_empty
    is_network = len(op.extents) > _MOST_LABELS or (op.has_path and len(op.operands) > EXACT_OPERANDS)
    return not (is_special or (is_network and not isinstance(op, Region)))


class _Search:
    """One round. Each stored value has a cone: the values that its node computes inside itself."""

    def __init__(
        self,
        nodes: Sequence[Node],
        outputs: Collection[str],
        price: _Pricer,
        rent: Callable[[Node], float],
        large: Collection[str],
    ) -> None:
        """Start with every value stored. Only a cone that has one of the `large` nodes is worth growing."""
        self._nodes, self._outputs = {x.name: x for x in nodes}, set(outputs)
        self._order = {x.name: place for place, x in enumerate(nodes)}
        self._price, self._rent, self._large = price, rent, large
        self._cones: dict[str, frozenset[str]] = dict.fromkeys(self._nodes, frozenset())
        self._readers: dict[str, set[str]] = {
            name: set() for name in self._nodes
        }  # the stored values that do
        for node in nodes:
            for name in self._reads(node.name, ()):
                self._readers[name].add(node.name)
        self._ties = Ties(nodes)
        self._prices: dict[tuple[str, frozenset[str]], _Priced] = {}

    def run(self, candidates: Iterable[str], oversized: Collection[str]) -> list[Fusion]:
        """Try each candidate. Oversized values are first tried together, since one alone may save nothing."""
        names = [x for x in candidates if x not in self._outputs and can_fuse(self._nodes[x])]
        names.sort(key=lambda x: (-prod(self._nodes[x].op.shape), -self._order[x]))
        for group in self._connected([x for x in names if x in oversized]):
            self._absorb(group)
        for _ in range(_PASSES):
            if not sum(self._absorb({name}) for name in names if name in self._cones):
                break
        cones = [(root, cone) for root, cone in self._cones.items() if cone]
        return [
            Fusion(root, tuple(self._in_order(cone)), *self._priced(root, cone)[1:]) for root, cone in cones
        ]

    def _connected(self, names: Sequence[str]) -> Iterator[set[str]]:
        left = set(names)
        for first in names:
            group = [first] if first in left else []
            left.discard(first)
            for name in group:
                near = left.intersection([*self._nodes[name].reads, *self._readers[name]])
                group += near
                left -= near
            if len(group) > 1:
                yield set(group)

    def _in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self._order.__getitem__)

    def _reads(self, root: str, cone: Collection[str]) -> set[str]:
        """Return the stored values that a node reads, with this cone."""
        return {
            x for name in (root, *cone) for x in self._nodes[name].reads if x in self._nodes and x not in cone
        }

    def _priced(self, root: str, cone: frozenset[str]) -> _Priced:
        if (root, cone) not in self._prices:
            nodes = [self._nodes[x] for x in (*self._in_order(cone), root)]
            is_possible = not cone or (
                len(cone) < _MOST_MEMBERS
                and self._ties.allows(root, cone)
                and all(map(can_fuse, nodes))
                and not self._hoards(nodes)
            )
            found = self._price(nodes, self._ties.compared(root, cone)) if is_possible else _Priced(inf)
            self._prices[root, cone] = found
        return self._prices[root, cone]

    def _hoards(self, nodes: Sequence[Node]) -> bool:
        """Return whether a cone needs more large values at once than its nodes did, as a long sum would."""
        largest, names = max(x.op.result.bytes for x in nodes), {x.name for x in nodes}
        made = [
            {x for x in node.reads if x in self._nodes and 2 * self._nodes[x].op.result.bytes >= largest}
            for node in nodes
        ]
        return len(set().union(*made) - names) > max(_MOST_LIVE_VALUES, *map(len, made))

    def _grown(self, root: str, absorbed: set[str]) -> frozenset[str]:
        cone = set(self._cones[root])
        while more := (self._reads(root, cone) & absorbed) | (self._ties.needed(root, cone) - cone):
            cone.update(more, *(self._cones.get(x, ()) for x in more))
            if len(cone) >= _MOST_MEMBERS:
                break
        return frozenset(cone)

    def _absorb(self, values: set[str]) -> bool:
        """Have the readers of some values compute them, if that is faster. Return whether it is."""
        roots = {root for name in values for root in self._readers[name]} - values
        if not (
            values <= self._cones.keys()
            and any(x in self._large for root in roots for x in (root, *self._cones[root], *values))
        ):
            return False
        grown = {root: self._grown(root, values) for root in self._in_order(roots)}
        readers, dead = self._after(grown)
        grown = {root: cone for root, cone in grown.items() if root not in dead}
        if not values <= set(dead):
            return False
        left = sum(self._priced(x, self._cones[x]).seconds for x in (*grown, *dead))
        left += sum(self._rent(self._nodes[x]) for x in dead)
        for root, cone in grown.items():
            if not (left := left - self._priced(root, cone).seconds) > 0:
                return False
        self._cones |= grown
        self._readers |= readers
        for name in dead:
            del self._cones[name]
        return True

    def _after(self, grown: Mapping[str, frozenset[str]]) -> tuple[dict[str, set[str]], list[str]]:
        """Return the changed sets of readers if some cones grew, and the values that nothing would read."""
        readers: dict[str, set[str]] = {}

        def of(name: str) -> set[str]:
            return readers.setdefault(name, set(self._readers[name]))

        for root, cone in grown.items():
            for name in self._reads(root, self._cones[root]):
                of(name).discard(root)
            for name in self._reads(root, cone):
                of(name).add(root)
        dead: list[str] = []
        while unread := [x for x in readers if not readers[x] and x not in dead and x not in self._outputs]:
            for root in self._in_order(unread):
                dead.append(root)
                for name in self._reads(root, grown.get(root, self._cones[root])):
                    of(name).discard(root)
        return readers, dead
