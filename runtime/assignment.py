"""Finds the best index of each label, by a traceback through the intermediates of a max or a min.

The traceback goes from the root down. At each einsum the labels that it keeps are fixed already, so only that
sub-block of its operands is read, and the best term in it fixes the labels that it reduces. Each choice holds
for all that follow, so ties cannot mix two optima.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

import numpy as np

from ..planner.ir.expr import product_expr
from ..planner.ir.graph import Graph
from ..planner.ir.ops import Contract
from .arrays.blocks import Array, Source, read_block
from .arrays.dtypes import numpy_dtype
from .devices.cpu.map_reduce import evaluator

_PIECE_ELEMENTS = 1 << 18  # of an operand at once: 2 MiB of doubles, which is part of the fixed overhead

_Spans = dict[int, range]  # a range of indices for each label


def best_indices(graph: Graph, values: Mapping[str, Source]) -> dict[str, int]:
    """Return the best index by label name. `values` has the arrays of the `pairwise_graph`."""
    fixed: dict[str, int] = {}
    for einsum in reversed(graph.nodes):
        assert isinstance(einsum.op, Contract)
        fixed |= _best_term(einsum.op, [values[name] for name in einsum.reads], fixed)[1]
    return fixed


def best_score(graph: Graph, values: Mapping[str, Source]) -> float:
    """Return the score by which the traceback chooses, which a half type has not rounded yet."""
    root = graph.nodes[-1]
    assert isinstance(root.op, Contract)
    return _best_term(root.op, [values[name] for name in root.reads], {})[0]


def _best_term(
    network: Contract, operands: Sequence[Source], fixed: Mapping[str, int]
) -> tuple[float, dict[str, int]]:
    """Return the best term and its free indices. The first of equals wins, and a NaN wins over all."""
    spans = {
        label: range(fixed[name], fixed[name] + 1) if name in fixed else range(network.extents[label])
        for label, name in enumerate(network.names)
    }
    free = [label for label in spans if label not in network.output]
    choose = np.argmax if network.semiring.plus == "max" else np.argmin
    dtypes = [network.dtype if i in network.rounded else x.operand.dtype for i, x in enumerate(operands)]
    expr = product_expr(network.semiring, tuple(dtypes), network.dtype)
    product = evaluator(expr, [False] * len(operands))
    scores, choices = [], []  # the best of each piece
    for piece in _pieces(network, spans):
        with np.errstate(all="ignore"):
            terms = np.asarray(
                product([_block(network, i, x, piece, free) for i, x in enumerate(operands)], None)
            )
        place = np.unravel_index(choose(terms), terms.shape)
        scores.append(terms[place])
        choices.append({network.names[label]: piece[label][i] for label, i in zip(free, map(int, place))})
    best = choose(scores)
    return scores[best].item(), choices[best]


def _pieces(network: Contract, spans: _Spans) -> Iterator[_Spans]:
    """Yield pieces of the spans, halving the largest block along its slowest label until it is small."""

    def elements(index: int) -> int:
        return prod(len(spans[label]) for label in network.terms[index] if label is not None)

    largest = max(range(len(network.terms)), key=elements)
    if elements(largest) <= _PIECE_ELEMENTS:
        yield spans
        return
    axes = network.operands[largest].in_memory_order(network.terms[largest])
    label = next(x for x in axes if x is not None and len(spans[x]) > 1)
    middle = len(spans[label]) // 2
    for half in (spans[label][:middle], spans[label][middle:]):
        yield from _pieces(network, spans | {label: half})


def _block(network: Contract, index: int, source: Source, piece: _Spans, free: Sequence[int]) -> Array:
    """Return an operand's part of a piece, with an axis for each free label, rounded as in the job."""
    term = network.terms[index]
    block = read_block(source, tuple(range(1) if label is None else piece[label] for label in term))
    if index in network.rounded:
        cast = evaluator(product_expr(network.semiring, (source.operand.dtype,), network.dtype), [False])
        block = np.asarray(cast([block], None)).astype(numpy_dtype(network.dtype))
    # A repeated label's strides add up: that is its diagonal.
    strides = [sum(stride for x, stride in zip(term, block.strides) if x == label) for label in free]
    return np.lib.stride_tricks.as_strided(block, [len(piece[label]) for label in free], strides)
