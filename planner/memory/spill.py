"""Cuts a contraction tree into subtrees that hand an intermediate on through a file.

Slicing alone reads a whole four-index tensor again for each block of its transform. Two subtrees, each sliced
along a label of its own, read and write everything twice.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..dtypes import itemsize
from ..ir.network import Axes, Network, Operand, labels_of
from ..search.tree import Tree
from ..steps.step import intermediate_dtype


class Subtree(NamedTuple):
    """A piece of a tree, as an einsum of its own."""

    network: Network
    tree: Tree  # of that network, so with its own numbers
    inputs: tuple[int, ...]  # the whole tree's node for each operand
    root: int  # the whole tree's node for the result


def cut_out(network: Network, tree: Tree, root: int, cuts: Collection[int]) -> Subtree:
    """Return the einsum that makes `root` from the operands and the nearest `cuts` below it."""
    if root == tree.root and all(cut == root for cut in cuts):
        return Subtree(network, tree, tuple(range(tree.leaf_count)), root)
    inputs, internal = [], []
    for node in tree.subtree(root, cuts):
        if tree.is_leaf(node) or (node in cuts and node != root):
            inputs.append(node)
        else:
            internal.append(node)
    number = {node: i for i, node in enumerate(inputs + internal)}
    pairs = [(number[a], number[b]) for a, b in map(tree.children, internal)]

    terms, operands = zip(*(stored(network, tree, node) for node in inputs))
    rounded = frozenset(number[x] for x in network.rounded if x in number)
    piece = network.replace(operands=operands, terms=terms, rounded=rounded)
    if root != tree.root:
        axes, file = stored(network, tree, root)
        wide = itemsize(file.dtype) > itemsize(network.dtype)
        piece = piece.replace(output=axes, dtype=network.dtype if wide else file.dtype, wide=wide)
        piece = piece.replace(out_dtype=network.out_dtype and file.dtype)
    return Subtree(piece, Tree.of(piece, pairs, tree.problem.target), tuple(inputs), root)


def stored(network: Network, tree: Tree, node: int) -> tuple[Axes, Operand]:
    """Return a node's axes and array: an operand's own, or those of an intermediate's file.

    In a file, the labels of the operand with the most axes come first, in that operand's memory order.
    Checkpoints store such files, so this order must never change.
    """
    if tree.is_leaf(node):
        return network.terms[node], network.operands[node]
    leaves = [x for x in tree.subtree(node) if tree.is_leaf(x)]
    leaves.sort(key=lambda x: -len(network.terms[x]))
    axes = tuple(label for x in leaves for label in network.operands[x].in_memory_order(network.terms[x]))
    labels = tree.carried(node, labels_of(axes))
    dtype = intermediate_dtype(network, (network.operands[x].dtype for x in leaves))
    return labels, Operand(network.shape_of(labels), dtype, f"stage-{node}")
