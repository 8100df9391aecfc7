"""Fusion: computing a value together with its readers, so that it is never stored whole.

search    chooses the values, by the estimates of `costs`
ties      says which values must be computed only once, since they are compared with their own elements
self_ties finds those that are compared with themselves
diagonals computes a diagonal apart from its matrix, which can then be fused
cones     joins a node and the values that it absorbs into one `Region`
orbits    takes together the blocks that a reduction reads in permuted orders
formulas  inlines the parts of a fused step into one graph of scalar ops
forms     matches that graph with what a kernel can run, with the help of `softmax` and `masks`
"""

from ..ir.network import Network

# An op that moves fewer bytes takes little more than its launch, and small launches are batched. Not
# measured.
LEAST_FUSED_BYTES = 512 << 10


def is_large(op: Network, memory_limit: int | None) -> bool:
    """Return whether an op is worth fusing. A job with no such op imports nothing more of this package."""
    least = min(LEAST_FUSED_BYTES, memory_limit // 2) if memory_limit else LEAST_FUSED_BYTES
    return sum(x.bytes for x in (*op.operands, op.result)) >= least
