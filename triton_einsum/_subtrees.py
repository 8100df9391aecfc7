"""An einsum that will be differentiated, as one call of the operator for each subtree of its tree.

torch's autograd then sweeps back through the subtrees, at every order and in both modes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from ._calls import bind, name_of, operand_at, plan_network
from ._operator import differentiable
from ._settings import Settings
from ._tensors import TORCH_DTYPES
from .planner.language.network import Axes, Network
from .planner.memory.spill import Subtree
from .planner.memory.stage import Layout
from .planner.search.path import to_path
from .planner.subtrees import cut_for_gradients


class _Call(NamedTuple):
    """The operator's arguments for one subtree."""

    inputs: tuple[int, ...]  # nodes of the tree
    root: int  # the node that it makes
    equation: str
    dtype: torch.dtype
    settings: str


def einsum_by_subtrees(
    equation: str, tensors: Sequence[torch.Tensor], dtype: torch.dtype | None, settings: Settings
) -> Any:
    if len(tensors) > 2 and all(x.layout is torch.strided for x in tensors):
        facts = tuple([(x.shape, x.dtype, x.stride()) for x in tensors])
        network, calls = _calls(equation, facts, _differentiated(tensors), dtype, settings)
        if len(calls) > 1:
            return _run(network, calls, tensors)
    return differentiable(equation, list(tensors), dtype, "|".join(settings), [], [])


def _differentiated(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    """Tangents count only where nothing is saved: `torch.utils.checkpoint` may run a call again without."""
    recorded = tuple([i for i, x in enumerate(tensors) if x.requires_grad])
    return recorded or tuple(
        [i for i, x in enumerate(tensors) if forward_ad.unpack_dual(x).tangent is not None]
    )


def _run(network: Network, calls: Sequence[_Call], tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    values = dict(enumerate(tensors))
    for call in calls:
        operands = [values.pop(node) for node in call.inputs]
        values[call.root] = differentiable(call.equation, operands, call.dtype, call.settings, [], [])
    result = values[calls[-1].root]
    for axis, label in enumerate(network.output):
        if label is None:
            result.unsqueeze_(axis)  # in place, so that the result is no view
    return result


@lru_cache(512)
def _calls(
    equation: str,
    facts: tuple[Any, ...],
    wanted: tuple[int, ...],
    dtype: torch.dtype | None,
    settings: Settings,
) -> tuple[Network, list[_Call]]:
    """`facts` has each operand's shape, dtype and strides, and `wanted` the operands to differentiate."""
    operands = [
        operand_at(shape, name_of(kind, f"operand {i}"), Layout(strides))
        for i, (shape, kind, strides) in enumerate(facts)
    ]
    network = bind(equation, operands, None if dtype is None else name_of(dtype), settings)
    subtrees, limit = cut_for_gradients(plan_network(network, settings), wanted)
    settings = settings._replace(memory_limit="" if limit is None else str(limit), words="words")
    return network, [_call(x, settings) for x in subtrees]


def _call(subtree: Subtree, settings: Settings) -> _Call:
    network = subtree.network
    output = tuple(label for label in network.output if label is not None)
    equation = f"{','.join(map(_spell, network.terms))}->{_spell(output)}"
    settings = settings._replace(optimize=str(to_path(subtree.tree.pairs)))
    return _Call(subtree.inputs, subtree.root, equation, TORCH_DTYPES[network.dtype], "|".join(settings))


def _spell(axes: Axes) -> str:
    """As words. Every axis of size 1 has the same one."""
    return " ".join("one" if label is None else f"label{label}" for label in axes)
