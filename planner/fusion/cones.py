"""Joins a node and the values that it absorbs into one op.

The absorbed values are the node's cone. Each becomes a member of a `Region`, under the labels by which its
reader knows it, and a value that is read in two ways becomes two members.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from itertools import chain, combinations, count
from typing import NamedTuple

from ..dtypes import is_complex
from ..einsum_plan import cheapest_tree, unsliced
from ..ir.graph import NO_EPILOGUE, Node
from ..ir.network import Axes, Network, Operand, labels_of
from ..ir.ops import MapReduce
from ..ir.region import Member, Region
from ..options import Options
from ..steps.contraction import Contraction

_MOST_MEMBERS = 48  # past these, values are being computed again and again
_MOST_OPERANDS = 30  # of one step, with its counters: a kernel has 4 KiB of parameters


class Instance(NamedTuple):
    """A node in the labels of a region."""

    node: Node
    labels: tuple[int, ...]  # for each of its op's own

    def axes(self, own: Axes) -> Axes:
        return tuple([None if x is None else self.labels[x] for x in own])

    @property
    def reads(self) -> Iterator[tuple[str, Axes, Operand]]:
        op = self.node.op
        return zip(self.node.reads, map(self.axes, op.terms), op.operands)


class Cone:
    """The instances of a node and of the values that it absorbs. The node keeps its own labels.

    `blocked` has the labels that will be sliced. The others are whole in each slice, so one instance of a
    value serves all the reads that agree on these. For a single step it is None, and reads must agree on all
    labels.
    """

    def __init__(self, nodes: Sequence[Node], blocked: Collection[int] | None) -> None:
        """Start from the last node. Those before it are in an order in which they can run."""
        self._nodes, self._blocked = {x.name: x for x in nodes}, blocked
        root = nodes[-1]
        self._extents, self._names = list(root.op.extents), list(root.op.names)
        self._root = Instance(root, tuple(range(len(self._extents))))
        self._instances: dict[tuple[str, Axes], Instance] = {}
        self.is_possible = self._instantiate()
        while self.is_possible and blocked is None and self._join_labels():
            pass

    def _key(self, name: str, axes: Axes) -> tuple[str, Axes]:
        return name, axes if self._blocked is None else tuple(
            [x if x in self._blocked else None for x in axes]
        )

    def _instantiate(self) -> bool:
        pending = [self._root]
        for reader in pending:
            for name, axes, operand in (x for x in reader.reads if x[0] in self._nodes):
                key, node = self._key(name, axes), self._nodes[name]
                given = [x for x in key[1] if x is not None]
                if operand.window or len(set(given)) < len(given) or len(pending) > _MOST_MEMBERS:
                    return False
                if self._blocked is None and operand.conjugate:
                    return False
                if key not in self._instances:
                    known = {own: label for own, label in zip(node.op.output, key[1]) if label is not None}
                    labels = [
                        known[x] if x in known else self._new_label(node.op, x)
                        for x in range(len(node.op.extents))
                    ]
                    self._instances[key] = Instance(node, tuple(labels))
                    pending.append(self._instances[key])
        return True

    def _new_label(self, op: Network, own: int) -> int:
        self._extents.append(op.extents[own])
        self._names.append(op.names[own])
        return len(self._extents) - 1

    def _join_labels(self) -> bool:
        """Give one label to two that read the same axis of a value, and return whether there were any.

        In `exp(s[q,k] - logsumexp(s[q,j], j))`, j becomes k. Then s has one instance, and a kernel one loop.
        """
        instances = self.instances()
        reads: dict[tuple[str, object], dict[Axes, None]] = {}
        for name, axes, operand in (x for each in instances for x in each.reads):
            reads.setdefault((name, operand.window), {})[axes] = None
        for first, second in (x for each in reads.values() for x in combinations(each, 2)):
            pairs = [
                (max(a, b), min(a, b))
                for a, b in zip(first, second)
                if a != b and a is not None and b is not None
            ]
            joined = dict(pairs)
            if len(joined) < len(set(pairs)) or min(joined, default=0) < len(self._root.labels):
                continue
            renamed = [x._replace(labels=tuple([joined.get(y, y) for y in x.labels])) for x in instances[:-1]]
            is_consistent = all(self._extents[a] == self._extents[b] and b not in joined for a, b in pairs)
            if is_consistent and all(len(set(x.labels)) == len(x.labels) for x in renamed):
                self._instances = {(x.node.name, x.axes(x.node.op.output)): x for x in reversed(renamed)}
                return True
        return False

    def instances(self) -> list[Instance]:
        """Return the instances that the root needs, in an order in which they can run."""
        found = {(self._root.node.name, ()): self._root}
        pending = [self._root]
        for reader in pending:
            for key in (self._key(name, axes) for name, axes, _ in reader.reads if name in self._nodes):
                if key not in found:
                    found[key] = self._instances[key]  # type: ignore[index]
                    pending.append(self._instances[key])
        order = {name: place for place, name in enumerate(self._nodes)}
        return sorted(pending, key=lambda x: order[x.node.name])

    def is_single(self, names: Collection[str]) -> bool:
        """Return whether the cone can be made, with one instance at most of each of these values."""
        found = [x.node.name for x in self.instances() if x.node.name in names] if self.is_possible else []
        return self.is_possible and len(set(found)) == len(found)

    def as_node(self) -> Node | None:
        """Return the root's node with a `Region` for its op, or None if there can be none."""
        instances = self.instances() if self.is_possible else []
        outside: dict[tuple[str, Axes, Operand], int] = {}
        for name, axes, operand in (x for each in instances for x in each.reads if x[0] not in self._nodes):
            outside.setdefault((name, axes, operand._replace(name="")), len(outside))
        numbers = {
            self._key(x.node.name, x.axes(x.node.op.output)): len(outside) + i
            for i, x in enumerate(instances)
        }
        members = []
        whole: set[int] = set()
        for instance in instances:
            reads = [
                numbers[self._key(name, axes)]
                if name in self._nodes
                else outside[name, axes, x._replace(name="")]
                for name, axes, x in instance.reads
            ]
            op = _nameless(instance.node.op)
            members.append(Member(op, instance.labels, tuple(reads), _pairs(op, instance.node.path)))
            own = range(len(op.extents))
            free = op.sliceable([x for x in own if instance is self._root or x in op.output])
            # A member's slices would need its whole table, or another part of it than the region gives.
            whole.update(instance.labels[x] for x in own if x not in free or x in op.looked_up)
        blocked = frozenset(self._root.labels if self._blocked is None else self._blocked)
        counters = labels_of(tuple([x for each in instances for x in each.axes(each.node.op.counters)]))
        if self._blocked is None and len(outside) + len(counters) > _MOST_OPERANDS:
            return None
        if not instances or (self._blocked is not None and blocked & whole):
            return None
        root = self._root.node
        region = Region(
            operands=tuple(x for _, _, x in outside),
            terms=tuple(x for _, x, _ in outside),
            output=root.op.output,
            extents=tuple(self._extents),
            names=tuple(self._names),
            dtype=root.op.dtype,
            wide=root.op.wide,
            out_dtype=root.op.out_dtype,
            counters=counters,
            members=tuple(members),
            blocked=blocked - whole,
            is_one_step=self._blocked is None,
        ).renumbered()
        return Node(
            root.name, region.replace(names=_distinct(region.names)), tuple(name for name, _, _ in outside)
        )


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    found: dict[str, None] = {}
    for name in names:
        found[next(x for x in chain([name], (f"{name}'{i}" for i in count(1))) if x not in found)] = None
    return tuple(found)


def _nameless(op: Network) -> Network:
    """Return an op without its operands' names, so that equal layers have equal regions."""
    return op.replace(operands=tuple([x._replace(name="") for x in op.operands]))


def _pairs(op: Network, path: object) -> tuple[tuple[int, int], ...]:
    return _searched_pairs(op) if path is None else tuple(cheapest_tree(op, Options(path=path)).pairs)


@lru_cache(1024)
def _searched_pairs(op: Network) -> tuple[tuple[int, int], ...]:
    return tuple(cheapest_tree(op, Options()).pairs)


def fits_in_step(op: Network) -> bool:
    """Return whether an op can be a part of a fused step."""
    is_complex_product = not isinstance(op, MapReduce) and any(
        is_complex(x.dtype) for x in (*op.operands, op.result)
    )
    return not (op.lookups or is_complex_product)


def steps_of(op: Network, path: object = None) -> list[Contraction]:
    """Return an op's steps with no slices."""
    tree = cheapest_tree(op, Options(path=path))
    return unsliced(op, NO_EPILOGUE, tree).stages[0].stage.contractions()
