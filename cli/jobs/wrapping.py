"""Refuses an einsum of narrow integers whose result would wrap, before anything is written.

The job itself runs in its own dtype. Sums and products are exact modulo 2**bits, so a result that fits is
right however its partial sums wrapped. Whether it fits is settled by the first of these that can tell:
the dtypes and shapes, the inputs' extreme values, and a run in a wide dtype that keeps only its extremes.
"""

import threading
from collections.abc import Callable, Mapping
from math import inf, prod

import numpy as np

from ...planner.errors import DoesNotFit
from ...planner.ir.expr import ORDINARY, infinity_of
from ...planner.ir.graph import Epilogue, Graph, Node
from ...planner.ir.network import Operand
from ...planner.memory.stage import Box
from ...planner.plan import lower
from ...planner.ranges import SAFE_IN_INT64, Range, product_range
from ...runtime.arrays.blocks import Array, Bytes, MemoryArray, Sink, Source, blocks
from ...runtime.arrays.dtypes import numpy_dtype
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.workspace import Workspace
from ...runtime.execute.executable import Executable
from ...runtime.semirings import require_finite_fit

_EXACT_IN_FLOAT64 = 2.0**53  # the integers up to which it has no gaps


def require_fit(
    graph: Graph,
    sources: Mapping[str, Source],
    scalars: Mapping[str, int],
    prepare_graph: Callable[[Graph], Executable],
    workspace: Workspace,
) -> None:
    """Raise `DoesNotFit` if an output's true value is outside its dtype's range.

    `scalars` are the scale and the weights as they were typed.
    `prepare_graph` plans a graph for the job's engine.
    """
    dtype = graph.arrays()[graph.outputs[0]].dtype
    if (semiring := graph.network.semiring) != ORDINARY:  # it is computed in int64, and only stored narrow
        wide = prepare_graph(_retyped(graph, "int64", {}))
        found = _range_of_run(wide, sources, workspace, infinity_of(semiring, "int64"))
        return require_finite_fit(semiring, dtype, found)
    allowed, typed = Range.of(dtype), {name: Range.only(x) for name, x in scalars.items()}
    if _output_range(graph, {name: Range.of(x.dtype) for name, x in graph.inputs} | typed).within(allowed):
        return
    distinct = {x.identity: x for name, x in sources.items() if name not in typed}
    extremes = {identity: _range_in(source) for identity, source in distinct.items()}
    reach = _output_range(
        graph, {name: typed.get(name) or extremes[x.identity] for name, x in sources.items()}
    )
    if reach.within(allowed):
        return

    def found_in(wide: str) -> Range:
        widened = {name: MemoryArray(_scalar(x, wide)) for name, x in scalars.items()}
        return _range_of_run(prepare_graph(_retyped(graph, wide, widened)), {**sources, **widened}, workspace)

    if reach.magnitude <= _EXACT_IN_FLOAT64:  # which is far faster than int64 on every device
        found = found_in("float64")
    elif reach.within(SAFE_IN_INT64) or (found := found_in("float64")).within(SAFE_IN_INT64):
        found = found_in("int64")
    if not found.within(allowed):
        holding = "int64" if found.within(SAFE_IN_INT64) else "float64"
        worst = found.highest if found.highest > allowed.highest else found.lowest
        raise DoesNotFit(
            f"the result reaches {worst:.16g}, which does not fit {dtype}; "
            f"add --dtype {holding}, or --dtype {dtype} to let it wrap"
        )


def _output_range(graph: Graph, inputs: Mapping[str, Range]) -> Range:
    """Return a range that holds every element of every output."""
    ranges = dict(inputs)
    for name, op, reads, _, epilogue in lower(graph, {}, limit=None):
        terms = prod(size for label, size in enumerate(op.extents) if label not in op.output)
        factors = len(op.operands) + (epilogue.scale is not None)
        found = product_range(ranges[x] for x in reads[:factors]).summed(terms)
        for addend, weight in zip(reads[factors::2], reads[factors + 1 :: 2]):
            found = found.plus(ranges[addend].times(ranges[weight]))
        ranges[name] = found
    return Range(min(ranges[x].lowest for x in graph.outputs), max(ranges[x].highest for x in graph.outputs))


class _Extremes:
    """A sink that keeps only the range of what it is given, and of 0. It skips a semiring's `infinity`."""

    sequential = False

    def __init__(self, operand: Operand, infinity: int | None = None) -> None:
        self.operand, self.range, self._infinity = operand, Range(0.0, 0.0), infinity
        self._lock = threading.Lock()  # several threads write

    def write(self, box: Box, raw: Bytes) -> None:
        self.add(raw.view(numpy_dtype(self.operand.dtype)))

    def add(self, values: Array) -> None:
        values = values if self._infinity is None else values[values != self._infinity]
        lowest, highest = float(values.min(initial=0)), float(values.max(initial=0))
        if np.isnan(highest):  # an estimate has met inf - inf
            highest = inf
        with self._lock:
            self.range = Range(min(self.range.lowest, lowest), max(self.range.highest, highest))


def _range_in(source: Source, infinity: int | None = None) -> Range:
    extremes = _Extremes(source.operand, infinity)
    for _, values in blocks(source):
        extremes.add(values)
    return extremes.range


def _range_of_run(
    executable: Executable, sources: Mapping[str, Source], workspace: Workspace, infinity: int | None = None
) -> Range:
    """Return the range of all outputs. They are not stored, unless other processes make them."""
    graph = executable.plan.graph
    arrays = graph.arrays()
    sinks: dict[str, Sink] = {
        name: FileArray.create(workspace.path(), arrays[name])
        if executable.engine.needs_files
        else _Extremes(arrays[name], infinity)
        for name in graph.outputs
    }
    executable.run(sources, sinks, store=workspace)
    ranges = []
    for sink in sinks.values():
        if isinstance(sink, FileArray):
            ranges.append(_range_in(sink, infinity))
            workspace.release(sink)
        elif isinstance(sink, _Extremes):
            ranges.append(sink.range)
    return Range(min(x.lowest for x in ranges), max(x.highest for x in ranges))


def _scalar(number: int, dtype: str) -> Array:
    if dtype == "int64":
        return np.array(number % 2**64, np.uint64).astype(dtype)
    return np.array(Range.only(number).highest, dtype)


def _retyped(graph: Graph, dtype: str, scalars: Mapping[str, Source]) -> Graph:
    """Return the same graph in another dtype, with these in place of its scalars."""

    inputs = {name: scalars[name].operand if name in scalars else x for name, x in graph.inputs}

    def retyped(node: Node) -> Node:
        rest = [inputs[x] for x in node.reads[len(node.op.operands) :]]
        scale = None if node.epilogue.scale is None else rest.pop(0)
        epilogue = Epilogue(scale, tuple(zip(rest[::2], rest[1::2])))
        return node._replace(op=node.op.replace(dtype=dtype, out_dtype=""), epilogue=epilogue)

    gradients = tuple(x._replace(dtype=dtype) for x in graph.gradients)
    return graph._replace(
        inputs=tuple(inputs.items()), nodes=tuple(map(retyped, graph.nodes)), gradients=gradients
    )
