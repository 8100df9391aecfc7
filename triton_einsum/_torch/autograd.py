"""The derivatives of any call, at every order and in both modes. Importing this registers them.

The planner decomposes the call's graph, and each node becomes one `_Differentiated` in autograd's graph, so
that memory is freed as the backward pass goes. A small call is a single one, since a node of autograd's costs
more than a tiny step. A node takes in the oversized values that it reads, and its derivatives compute those
again by blocks. A backward pass is a call of another graph, and so has derivatives too.
"""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.autograd.forward_ad import unpack_dual

from .._arrays import name_of
from .._calls import Call, GraphCall, Sizes
from ..planner.ir.graph import Gradient, Graph, needed_nodes, subgraph
from ..planner.ir.network import Operand
from ..planner.transforms.autodiff import Derived, dependents, fresh_name, jvp, saved_values, vjp
from . import batching as batching  # for its rules
from .compute import Signature, Tensors, compute, example_signatures, operands_of
from .decomposition import decomposition
from .internals import (
    apply_at_one_level,
    example_size,
    forward_mode,
    has_forward_mode,
    is_under_jit,
    is_unguarded,
    needs_operator,
)
from .operator import Kernel, by_node, register, through_operator, unrecorded, within_limit

_REMEMBERED = 4096  # a large network has a recording for each pair. Not measured.


def run(call: Call, tensors: Tensors, sizes: Sizes = ()) -> list[torch.Tensor]:
    """Return a call's results, as whatever is recording or differentiating needs them."""
    if needs_operator(tensors):
        return through_operator(call, tensors, sizes)  # whose autograd kernel is `_recorded`
    return _recorded(call, tensors, sizes) if _varying(tensors).all else compute(call, tensors, sizes)


class _Varying(NamedTuple):
    """The positions of the inputs that are differentiated."""

    wanted: tuple[int, ...]  # those that need a gradient
    all: tuple[int, ...]  # those, and any that have a tangent


def _varying(tensors: Tensors) -> _Varying:
    wanted = tuple([i for i, x in enumerate(tensors) if x.requires_grad]) if torch.is_grad_enabled() else ()
    if not has_forward_mode():
        return _Varying(wanted, wanted)
    moving = [i for i, x in enumerate(tensors) if i in wanted or unpack_dual(x).tangent is not None]
    return _Varying(wanted, tuple(moving))


def _recorded(call: Call, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    varying = _varying(tensors)
    if not varying.all:
        return unrecorded(call, tensors, sizes)
    is_watched = has_forward_mode() or needs_operator(tensors)
    is_general = is_watched and is_unguarded()
    may_resize = is_general or (is_watched and not all(isinstance(x.numel(), int) for x in tensors))
    signatures, examples = example_signatures(tensors, is_watched), tuple(map(example_size, sizes))
    # Tangents shape the decomposition only if nothing is saved: `torch.utils.checkpoint` reruns without them.
    wanted = varying.wanted or varying.all
    parts, whole, is_small = decomposition(call, signatures, examples, wanted, is_general, may_resize)
    # What watches a call sees each of its nodes, unless it has a guard, which a compiler would drop.
    if whole and (not parts or (parts.graph.guards if is_watched else is_small)):
        recording = _recording(whole, signatures, examples, varying, is_general or is_under_jit())
        results = _apply(recording, unrecorded if is_watched else compute, tensors, sizes)
        return results[: len(parts.graph.outputs)] if parts else results
    assert parts
    return by_node(parts, tensors, sizes, _recorded_node)


def _recorded_node(call: Call, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    """Record one node of a decomposed graph."""
    varying = _varying(tensors)
    if not varying.all:
        return unrecorded(call, tensors, sizes)
    examples = tuple(map(example_size, sizes))
    recording = _recording(call, example_signatures(tensors), examples, varying, is_unguarded())
    return _apply(recording, unrecorded, tensors, sizes)


def _apply(recording: "_Recording", run: Kernel, tensors: Tensors, sizes: Sizes) -> list[torch.Tensor]:
    if not recording.has_derivatives:
        return run(recording.call, tensors, sizes)
    return list(apply_at_one_level(_Differentiated, run, recording, sizes, *tensors))


class _Derivatives(NamedTuple):
    """A call that computes derivatives. Values are counted as in `_Recording.names`, and then the seeds."""

    call: GraphCall
    reads: list[int]  # the value for each of its inputs
    like: list[int | Sizes]  # for each of its `shaped`, the value that has that shape, or else the shape
    sizes: Sizes  # those shapes end to end, in a call that has no symbolic size
    makes: list[int]  # for each of its outputs, the value whose derivative that is


class _Recording:
    """What one node of autograd's knows of its graph. It serves every call with the same layouts."""

    def __init__(self, call: Call, graph: Graph, varying: _Varying, checks_shapes: bool) -> None:
        self.call, self._graph, self.inputs = call, graph, len(graph.inputs)
        self.names = [*dict(graph.inputs), *graph.outputs]
        self._positions = {name: i for i, name in enumerate(self.names)}
        active = dependents(graph.nodes, [self.names[i] for i in varying.all])
        self.constants = [i for i, name in enumerate(graph.outputs) if name not in active]
        self.has_derivatives = len(self.constants) < len(graph.outputs)
        # A gradient's shape is a constant in an unguarded trace, so every input's shape is checked there.
        self._checked = self.names[: self.inputs] if checks_shapes else []
        saved = saved_values(graph, [self.names[i] for i in varying.wanted])
        # The nodes that derivatives compute again. A maximum must come from the same terms that it is
        # compared with.
        self._recomputed = [x for x in graph.nodes if x.name not in self._positions]
        if not self._positions.keys() >= set(saved):
            self._recomputed = [
                x for x in graph.nodes if x.name not in self._positions or x.op.reduction in ("max", "min")
            ]
            saved = [*self.names[: self.inputs], *(x for x in graph.outputs if x in saved)]
        self.saved = [self._positions[name] for name in (*saved, *self._checked)]
        self._known: dict[object, _Derivatives] = {}

    def for_gradients(self, seeded: tuple[int, ...], wanted: tuple[bool, ...]) -> _Derivatives:
        """Return the call for the `wanted` inputs' gradients, from the cotangents of the `seeded` values."""
        if (seeded, wanted) not in self._known:
            arrays = self._graph.arrays()
            seeds = self._seeds("cotangent of", {i: arrays[self.names[i]].dtype for i in seeded})
            gradients = {
                Gradient(fresh_name(f"gradient of {name}", arrays), name, arrays[name].dtype): i
                for i, name in enumerate(self.names[: self.inputs])
                if wanted[i]
            }
            derived = vjp(self._graph, seeds, list(gradients))
            made = {x.name: i for x, i in gradients.items() if x.name in derived.arrays}
            self._known[seeded, wanted] = self._derivatives(derived, seeds, made, self._checked)
        return self._known[seeded, wanted]

    def for_tangents(self, seeded: tuple[tuple[int, torch.dtype], ...]) -> _Derivatives:
        """Return the call for the outputs' tangents, from those of some inputs, each with its dtype."""
        if seeded not in self._known:
            seeds = self._seeds("tangent of", {i: name_of(dtype, "a tangent") for i, dtype in seeded})
            derived, tangents = jvp(self._graph, seeds)
            made = {tangents[name]: self._positions[name] for name in self._graph.outputs if name in tangents}
            self._known[seeded] = self._derivatives(derived, seeds, made, checked=[])
        return self._known[seeded]

    def _seeds(self, kind: str, dtypes: Mapping[int, str]) -> dict[str, tuple[str, Operand]]:
        arrays = self._graph.arrays()
        return {
            self.names[i]: (
                fresh_name(f"{kind} {self.names[i]}", arrays),
                Operand(arrays[self.names[i]].shape, dtype),
            )
            for i, dtype in dtypes.items()
        }

    def _derivatives(
        self,
        derived: Derived,
        seeds: Mapping[str, tuple[str, Operand]],
        made: Mapping[str, int],
        checked: list[str],
    ) -> _Derivatives:
        graph = subgraph(needed_nodes([*self._recomputed, *derived.nodes], made), list(made), derived.arrays)
        inputs = dict(graph.inputs) | {name: derived.arrays[name] for name in checked}
        like = {x.name: derived.like[x.name] for x in graph.nodes if x.name in derived.like}
        shaped = self.call.shaped if isinstance(self.call, GraphCall) else ()
        like |= {x.name: x.name for x in graph.nodes if x.name in shaped}
        like |= {name: name for name in checked}
        positions = self._positions | {name: i for i, (name, _) in enumerate(seeds.values(), len(self.names))}
        # An intermediate is no output only where nothing traces the call, so its sizes are no symbols.
        shapes = [self._positions.get(name, derived.arrays[name].shape) for name in like.values()]
        call = GraphCall(graph._replace(inputs=tuple(inputs.items())), self.call.options, list(like))
        sizes = tuple(size for name in like.values() for size in derived.arrays[name].shape)
        return _Derivatives(call, [positions[name] for name in inputs], shapes, sizes, list(made.values()))


@lru_cache(_REMEMBERED)
def _recording(
    call: Call, signatures: tuple[Signature, ...], sizes: Sizes, varying: _Varying, checks_shapes: bool
) -> _Recording:
    return _Recording(call, call.bind(operands_of(signatures), sizes), varying, checks_shapes)


class _Differentiated(torch.autograd.Function):
    """A graph as one node of autograd's. Saved tensors keep their tangents, for forward over reverse."""

    @staticmethod
    def forward(ctx: Any, run: Kernel, recording: _Recording, sizes: Sizes, *tensors: torch.Tensor) -> Any:
        results = run(recording.call, tensors, sizes)
        values = [*tensors, *results]
        ctx.recording = recording
        ctx.shapes = None if run is compute else [x.shape for x in values]  # which may be symbols
        ctx.save_for_backward(*[values[i] for i in recording.saved])
        if has_forward_mode():
            ctx.save_for_forward(*values)
        if recording.constants:
            ctx.mark_non_differentiable(*[results[i] for i in recording.constants])
        ctx.set_materialize_grads(False)  # a tangent of zeros would turn an inf into NaN
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        recording: _Recording = ctx.recording
        seeds = {i: x for i, x in enumerate(cotangents, recording.inputs) if x is not None}
        derivatives = recording.for_gradients(tuple(seeds), ctx.needs_input_grad[3:])
        gradients = _evaluate(ctx, derivatives, dict(zip(recording.saved, ctx.saved_tensors)), seeds.values())
        return None, None, None, *map(gradients.get, range(recording.inputs))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        recording: _Recording = ctx.recording
        seeds = {i: x for i, x in enumerate(tangents[3:]) if x is not None}
        derivatives = recording.for_tangents(tuple([(i, x.dtype) for i, x in seeds.items()]))
        with forward_mode(True):  # for an outer `jvp`. The primals have no tangent of this level
            primals = dict(enumerate([unpack_dual(x).primal for x in ctx.saved_tensors]))
            found = _evaluate(ctx, derivatives, primals, seeds.values())
        outputs = range(recording.inputs, len(recording.names))
        # Torch wants a tangent for each differentiable output, even one that only other inputs reach.
        lacking = [
            i for place, i in enumerate(outputs) if i not in found and place not in recording.constants
        ]
        return tuple(torch.zeros_like(primals[i]) if i in lacking else found.get(i) for i in outputs)


def _evaluate(
    ctx: Any, derivatives: _Derivatives, values: dict[int, torch.Tensor], seeds: Collection[torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Return the derivatives of a node's values, by their positions."""
    call, reads, like, sizes, makes = derivatives
    if not makes:
        return {}
    values.update(enumerate(seeds, len(ctx.recording.names)))
    if ctx.shapes:
        sizes = tuple([size for x in like for size in (ctx.shapes[x] if isinstance(x, int) else x)])
    tensors = [values[i] for i in reads]
    return dict(zip(makes, within_limit(call, tensors, sizes, run)))


register(_recorded, "Autograd")
