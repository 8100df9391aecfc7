"""Decides which values stay on the device between a graph's nodes, or between a program's graphs.

The others lie in files. One rule serves both: values take a fixed share of the memory limit, first come first
served. Those that are computed go first, since a file would cost them a write as well as their reads.
"""

import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from math import inf
from typing import NamedTuple

from ..ir.graph import Graph, Node
from ..ir.network import Operand, labels_of
from ..ir.ops import MapReduce
from ..ir.region import Region

# The share of a memory limit that kept values may take. The nodes are sliced to the rest. Not measured.
KEPT_SHARE = 0.5
# The share for a scaled result. It is only scanned twice, so a file costs less than more slices of its node.
_SCALED_SHARE = 0.125


class LiveRange(NamedTuple):
    """The span of nodes over which a value is needed. Nodes are numbered in the order in which they run."""

    first: int  # the node that makes it or, for an input, that first reads it
    last: int  # its last reader
    name: str
    bytes: int


def keep_on_device(nodes: Sequence[Node], graph: Graph, limit: int | None) -> list[LiveRange]:
    """Return the values that several of these nodes or blocks use, and that stay on the device meanwhile."""
    inputs = dict(graph.inputs)
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for number, node in enumerate(nodes):
        for name in (*node.reads, node.name):
            first.setdefault(name, number)
            last[name] = number
    arrays = {**inputs, **{x.name: x.op.result for x in nodes}}
    # A region reads an operand again for each block that lacks one of its labels.
    reread = {name for x in nodes if isinstance(x.op, Region) and not x.op.is_one_step for name in x.reads}
    ranges = [
        LiveRange(first[x], last[x], x, arrays[x].bytes)
        for x in first
        if (first[x] < last[x] or x in reread) and x not in graph.outputs
    ]

    budget = _budget(limit, _SCALED_SHARE if nodes[0].op.is_scaled else KEPT_SHARE)
    intermediates = _first_fit((x for x in ranges if x.name not in inputs), budget)
    budget -= max(held_bytes(intermediates, len(nodes)))
    return intermediates + _first_fit((x for x in ranges if x.name in inputs), budget)


def keep_between_graphs(
    updated: Iterable[tuple[str, Operand]],
    read: Mapping[str, Operand],
    allowed: Collection[str],
    limit: int | None,
) -> dict[str, int]:
    """Return the values, among those `allowed`, that stay on the device throughout a program's loop.

    Each comes with its bytes. The values that are `updated` come before those that are only `read`.
    They need room for two copies: the last iteration's, and this one's.

    >>> x, a = Operand((10,), "int8"), Operand((10, 10), "int8")
    >>> keep_between_graphs([("x", x)], {"A": a, "b": x, "x": x}, {"A", "b", "x"}, limit=200)
    {'x': 20, 'b': 10}
    """
    sizes: dict[str, int] = {}
    for name, array in updated:
        sizes[name] = max(sizes.get(name, 0), 2 * array.bytes)
    for name, array in read.items():
        sizes.setdefault(name, array.bytes)
    ranges = [LiveRange(0, 0, name, size) for name, size in sizes.items() if name in allowed]
    return {x.name: x.bytes for x in _first_fit(ranges, _budget(limit))}


def overwritable(node: Node, last_read: Collection[str]) -> str | None:
    """Return a value of `last_read` that an elementwise node can overwrite with its result, if there is one.

    Those values have no later reader. Each element must be read only where it will be written. This is how a
    sum's terms add up in place.
    """
    network = node.op
    if not isinstance(network, MapReduce) or len(labels_of(network.output)) < len(network.extents):
        return None
    aligned = {name: name in last_read for name in node.reads}
    for name, term, operand in zip(node.reads, network.terms, network.operands):
        aligned[name] &= (
            term == network.output and operand.dtype == network.result.dtype and not operand.window
        )
    return next((name for name in aligned if aligned[name]), None)


def held_bytes(kept: Iterable[LiveRange], count: int) -> list[int]:
    """Return the bytes that these values hold while each of `count` nodes runs.

    >>> held_bytes([LiveRange(0, 1, "a", 100), LiveRange(1, 2, "b", 10)], count=4)
    [100, 110, 10, 0]
    """
    changes = [0] * (count + 1)
    for live in kept:
        changes[live.first] += live.bytes
        changes[live.last + 1] -= live.bytes
    return list(accumulate(changes[:count]))


def _budget(limit: int | None, share: float = KEPT_SHARE) -> float:
    return inf if limit is None else limit * share


def _first_fit(ranges: Iterable[LiveRange], budget: float) -> list[LiveRange]:
    """Return each value, in turn, that fits in the budget beside the earlier ones that are still live."""
    kept = []
    alive: list[tuple[int, int]] = []  # a heap of their last readers and their bytes
    for live in ranges:
        while alive and alive[0][0] < live.first:
            budget += heapq.heappop(alive)[1]
        if live.bytes <= budget:
            budget -= live.bytes
            heapq.heappush(alive, (live.last, live.bytes))
            kept.append(live)
    return kept
