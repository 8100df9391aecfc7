"""Merge a scaling into the step before or after it, which saves writing and reading a tensor.

A scaling multiplies a tensor, element by element, by factors that add no label to it. So `ik,kj->ij` and then
`ij,ij->ij` become the one step `ik,kj,ij->ij`, and `ik,k->ik` and then `ik,kj->ij` become `ik,kj,k->ij`.
"""

from ..dtypes import HALVES, is_complex
from .draft import Draft

MAX_OPERANDS_PER_STEP = 4  # a pair and two factors, each one more load in the kernel; not measured
# A matmul reads an operand again for each tile of the other's free labels. Up to this many of them, about
# one tile, a factor on it is applied about once. Not measured.
_ONE_TILE = 128


def fuse(draft: Draft, node: int) -> None:
    """Fuse the step that makes `node` with those that make its pair, where a kernel can do both."""
    for side in (0, 1):
        operands = draft.operands_of[node]
        absorbed = operands[side]
        earlier = draft.operands_of.get(absorbed, [])
        if _is_scaling(draft, absorbed):  # read the unscaled tensor, and take over its factors
            unscaled, *factors = earlier
            fused = operands + factors
            fused[side] = unscaled
        elif side == 0 and len(earlier) > 1 and _is_scaling(draft, node):  # scale as that step stores
            fused = earlier + operands[1:]
        else:
            continue
        if len(fused) <= MAX_OPERANDS_PER_STEP and _kernel_takes(draft, fused, node):
            del draft.operands_of[absorbed]
            draft.operands_of[node] = fused


def _is_scaling(draft: Draft, node: int) -> bool:
    """Whether a step makes `node` by scaling its first operand."""
    operands = draft.operands_of.get(node, [])
    if len(operands) < 2:
        return False
    labels = set(draft.labels[node])
    scaled, *factors = operands
    return labels == set(draft.labels[scaled]) and all(labels.issuperset(draft.labels[x]) for x in factors)


def _kernel_takes(draft: Draft, operands: list[int], node: int) -> bool:
    """Whether the kernel for the pair can apply the factors after it, and cheaply."""
    pair, factors = operands[:2], operands[2:]
    kernel = draft.kernel(pair, node)
    if kernel == "apply":
        return False
    complex_pair = any(is_complex(draft.nodes[x].dtype) for x in pair)
    if kernel == "matmul" and is_complex(draft.nodes[node].dtype) and not complex_pair:
        return False  # a product of reals has no imaginary half for a complex factor to fill

    a, b = (set(draft.labels[x]) for x in pair)
    kept = set(draft.labels[node])
    most_uses = _ONE_TILE if kernel == "matmul" and draft.network.dtype not in HALVES else 1
    for factor in (set(draft.labels[x]) for x in factors):
        if factor <= kept:  # it is applied once, after the sum
            continue
        if kernel == "matmul" and complex_pair:  # its operands' loads are busy with the 2 x 2 blocks
            return False
        # A factor inside the sum is applied again each time that its operand is read.
        other_free = b - a if factor <= a else a - b
        if draft.size(other_free) > most_uses:
            return False
    return True
