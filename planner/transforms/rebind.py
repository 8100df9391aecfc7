"""Binds a graph to other arrays, so that one graph serves any sizes and layouts that fit its labels."""

from collections.abc import Mapping, Sequence

from ..dtypes import is_complex
from ..errors import EinsumError
from ..ir.graph import Graph
from ..ir.network import Axes, Network, Operand
from ..text import show_shape


def rebound(graph: Graph, operands: Sequence[Operand], shapes: Mapping[str, Sequence[int]]) -> Graph:
    """Return the graph, which has no epilogue, on these inputs. Their sizes may be torch's symbols.

    `shapes` has each result whose operands do not tell its shape, such as a gradient. An input that it names
    must have that shape.

    An axis that has a label may take any size, and broadcasts if that is 1:

    >>> from triton_einsum.planner.ir.build import einsum_graph
    >>> from triton_einsum.planner.language.binding import network_of
    >>> graph = einsum_graph(network_of("bi,bi->b", [Operand((2, 2), "int8")] * 2, "int8"))
    >>> other = rebound(graph, [Operand((1, 7), "int8"), Operand((5, 7), "int8")], {}).network
    >>> other.terms, other.shape
    (((None, 0), (1, 0)), (5,))
    """
    arrays = {}
    for (name, old), new in zip(graph.inputs, operands, strict=True):
        wanted = tuple(shapes.get(name, new.shape))
        if new.dtype != old.dtype or len(new.shape) != len(old.shape) or new.shape != wanted:
            raise _misfit(new, old._replace(name=name, shape=tuple(shapes.get(name, old.shape))))
        arrays[name] = new._replace(name=old.name or name)
    inputs, nodes = tuple(arrays.items()), []
    for node in graph.nodes:
        op = _on_arrays(node.op, [arrays[x] for x in node.reads], shapes.get(node.name))
        arrays[node.name] = op.result._replace(name=node.name)
        nodes.append(node._replace(op=op))
    return graph._replace(inputs=inputs, nodes=tuple(nodes))


def _on_arrays(op: Network, arrays: Sequence[Operand], shape: Sequence[int] | None) -> Network:
    extents = {label: op.extents[label] for label in op.own_labels}
    arrays = [_viewed_as(old, new) for old, new in zip(op.operands, arrays)]

    def labelled(axes: Axes, array: Operand, old: Operand) -> Axes:
        for label, size in zip(axes, array.shape):
            if label is not None and size != array.shape[axes.index(label)]:  # a diagonal cannot broadcast
                raise _misfit(array, old)
            if size != 1 and (label is None or extents.setdefault(label, size) != size):
                raise _misfit(array, old)
        return tuple([None if size == 1 else label for label, size in zip(axes, array.shape)])

    terms = tuple(map(labelled, op.terms, arrays, op.operands))
    if shape is None:
        output = tuple([label if label in extents else None for label in op.output])
    else:
        output = labelled(op.output, op.result._replace(shape=tuple(shape)), op.result)
    operands = tuple(
        new._replace(name="", conjugate=is_complex(new.dtype) and new.conjugate != old.conjugate)
        for new, old in zip(arrays, op.operands)
    )
    sizes = tuple([extents.get(label, 0) for label in range(len(op.extents))])  # the unused ones are dropped
    op = op.replace(operands=operands, terms=terms, output=output, extents=sizes).renumbered()
    return op.replace(names=tuple(map(str, range(len(op.names)))))  # so that equal ops are planned once


def _viewed_as(old: Operand, array: Operand) -> Operand:
    """Return an operand's view of another array, whose shifted and split axes must keep their sizes."""
    if not old.window:
        return array
    passed = old.window.passed_axes(old.shape)
    if any(axis not in passed and size != old.window.shape[axis] for axis, size in enumerate(array.shape)):
        raise _misfit(array, old.stored)
    return old.over(array)._replace(conjugate=array.conjugate)


def _misfit(given: Operand, recorded: Operand) -> EinsumError:
    return EinsumError(
        f"a call that was traced on {show_shape(recorded.shape)} {recorded.dtype} cannot run on "
        f"{show_shape(given.shape)} {given.dtype}; trace it again with these inputs"
    )
