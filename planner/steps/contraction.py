"""One step as a device sees it: extents and strides, with no labels left."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import compress, repeat
from math import gcd, prod
from typing import NamedTuple

from ..dtypes import COUNTER, itemsize
from ..ir.expr import ScalarExpr

ALIGNMENT = 16  # bytes in the widest load; a better alignment than this buys nothing
# Bytes of scratch beyond a step's own size, so that a small step can still pad and split. Not measured.
SPARE_SCRATCH = 64 << 20
MOST_BLENDED = 4  # products in a `Blend`: a kernel keeps a tile of each in its registers
# Narrower types have less traffic to save, and Hopper's instructions for them are poor on such narrow tiles.
BLENDED_DTYPE = "float64"
_UNFOLDED_GROWTH = 1.25  # below a window of 3 with a stride of 2, which is 1.5 for each of its axes


class Strided(NamedTuple):
    """A tensor's layout in memory. A stride of 0 is a mode that the tensor lacks."""

    dtype: str
    strides: tuple[int, ...]  # in elements, for each mode of the contraction
    conjugate: bool = False  # whether it is conjugated as it is read
    alignment: int = ALIGNMENT  # bytes that divide its address
    # The extent and the stride of each further axis, along which the step computes a position.
    lookups: tuple[tuple[int, int], ...] = ()


class Groups(NamedTuple):
    """The modes of a pairwise product, by their role."""

    batch: tuple[int, ...]  # of both operands and the output
    left: tuple[int, ...]  # of the output but not the second operand: M
    right: tuple[int, ...]  # of the output and the second operand alone: N
    summed: tuple[int, ...]  # not of the output: K


class Blend(NamedTuple):
    """A step whose third operand weighs a few products of the first two, and adds them up.

    `ej,rij,xre->xei` makes a product `ej,ij->ei` for each index of r, and a blend of those for each index
    of x. That is far less work than its extents suggest, since the products do not depend on x. The
    weights may differ from row to row, as they do here, but not from column to column.
    """

    blended: tuple[int, ...]  # summed modes that the first operand lacks: r
    added: tuple[int, ...]  # modes of the output that only the weights have: x


KEPT, SUMMED, ABSENT = "k", "s", "-"  # what a mode is to a part


class Part(NamedTuple):
    """One of the steps that a fused step is made of. Only the last one's result is stored."""

    reads: tuple[int, ...]  # the fused step's operands are numbered first, and then the parts' results
    roles: str  # for each mode
    dtype: str  # of its result
    compute: str  # as in `Contraction`
    nominal: str  # the dtype of its op. The result is no more precise, though parts may be held wider
    expr: ScalarExpr | None  # as in `Contraction`

    def modes(self, role: str) -> list[int]:
        return [mode for mode, own in enumerate(self.roles) if own == role]


class Contraction(NamedTuple):
    """`output = addend + sum of the operands' product` over the modes that the output lacks.

    Operands after the second are factors that the planner fused in. With no operands the output is 0.
    An `expr` replaces the product and the sum. Its counters are the last operands.

    An `action` is the step of an op in `ir/indexing.py`, and has that op's operands and then its counters.
    The action "fused" computes `parts`, which `planner/fusion/` has found a kernel for.

    A mode is a label, or several that every tensor holds side by side. In `abk,kn->abn` on C-ordered arrays
    of 2 x 3 x 4 and 4 x 5, a and b merge into one mode of 6:

    >>> strides = (12, 4, 1, 0), (0, 0, 5, 1), (15, 5, 0, 1)  # along a, b, k and n
    >>> x, y, output = (Strided("float32", each) for each in strides)
    >>> step = Contraction((2, 3, 4, 5), (x, y), output, "float32").merged()
    >>> step.extents, [tensor.strides for tensor in step.tensors]  # k, n, ab
    ((4, 5, 6), [(1, 0, 4), (5, 1, 0), (0, 1, 5)])
    >>> step.groups
    Groups(batch=(), left=(2,), right=(1,), summed=(0,))
    >>> step.matrix_sizes, step.traffic
    ((1, 6, 5, 4), 296)
    """

    extents: tuple[int, ...]  # by mode
    operands: tuple[Strided, ...]
    output: Strided
    compute: str  # the real type that operands are cast to before they are multiplied
    addend: Strided | None = None  # for an accumulator, the same memory as the output
    expr: ScalarExpr | None = None  # where nothing is summed, the output may be the same memory as an operand
    action: str = ""  # "scatter", "sort", "cumsum", "reverse cumsum" or "fused"
    parts: tuple[Part, ...] = ()

    @property
    def is_product(self) -> bool:
        """True for a sum of products, a copy or a fill."""
        return self.expr is None and not self.action

    @property
    def counters(self) -> int:
        """The number of operands that are counters."""
        return sum(x.dtype == COUNTER for x in self.operands)

    @property
    def computes_positions(self) -> bool:
        return bool(self.action or (self.expr and self.counters))

    @property
    def tensors(self) -> tuple[Strided, ...]:
        """The operands, any addend and the output, which is the order in which addresses are passed."""
        return (*self.operands, *([self.addend] if self.addend else []), self.output)

    @property
    def summed(self) -> tuple[int, ...]:
        return tuple(mode for mode, stride in enumerate(self.output.strides) if not stride)

    @property
    def kept(self) -> tuple[int, ...]:
        return tuple(mode for mode, stride in enumerate(self.output.strides) if stride)

    @property
    def groups(self) -> Groups:
        a, b = self.operands[0].strides, self.operands[1].strides
        kept = self.kept
        return Groups(
            tuple(mode for mode in kept if a[mode] and b[mode]),
            tuple(mode for mode in kept if not b[mode]),
            tuple(mode for mode in kept if b[mode] and not a[mode]),
            self.summed,
        )

    @property
    def blend(self) -> Blend | None:
        """The modes that make this step a `Blend`, or None if it is not one."""
        if len(self.operands) != 3 or not self.is_product:
            return None
        if {self.compute, *(x.dtype for x in self.tensors)} != {BLENDED_DTYPE}:
            return None
        a, b, weights = (x.strides for x in self.operands)
        blended = tuple(mode for mode in self.summed if not a[mode])  # an expanded view may lack them too
        if not 1 < self.size(blended) <= MOST_BLENDED:
            return None
        if any(weights[mode] for mode in (*self.groups.right, *self.summed) if mode not in blended):
            return None
        return Blend(blended, tuple(mode for mode in self.kept if weights[mode] and not (a[mode] or b[mode])))

    def unblended(self) -> tuple["Contraction", "Contraction"]:
        """Return a `Blend` as two steps: one writes the products densely, and the other weighs them."""
        assert self.blend
        blended, added = self.blend
        a, b, weights = self.operands
        terms = [mode for mode in self.summed if mode not in blended]
        modes = [mode for mode in (*self.kept, *blended) if mode not in added]
        modes.sort(key=lambda mode: (not b.strides[mode], abs(b.strides[mode] or a.strides[mode])))
        dense = dense_strides(self.extents, modes)  # the columns fastest, each side in its operand's order
        products = Strided(self.compute, tuple(dense.get(mode, 0) for mode in range(len(self.extents))))

        def without(dropped: Sequence[int]) -> tuple[int, ...]:
            return tuple(1 if mode in dropped else n for mode, n in enumerate(self.extents))

        multiply = Contraction(without(added), (a, b), products, self.compute)
        weigh = self._replace(extents=without(terms), operands=(products, weights))
        return multiply.merged(), weigh.merged()

    @property
    def matrix_sizes(self) -> tuple[int, int, int, int]:
        """Batch, M, N and K. A step with no second operand counts as a product with a vector."""
        if self.blend:
            return self.unblended()[0].matrix_sizes
        if self.action and self.action not in ("sort", "fused"):
            return 1, prod(self.extents), 1, 1 if self.action == "scatter" else self.output.lookups[0][0]
        if len(self.operands) < 2 or self.computes_positions:
            return 1, self.size(self.kept), 1, self.size(self.summed)
        batch, m, n, k = map(self.size, self.groups)
        return batch, m, n, k

    @property
    def traffic(self) -> int:
        """The bytes that any implementation must move."""
        if not self.computes_positions:
            return sum(map(self.bytes_of, self.tensors))
        total = 0
        for tensor in (x for x in self.tensors if x.dtype != COUNTER):
            size = self.bytes_of(tensor) * prod(extent for extent, _ in tensor.lookups)
            total += min(size, prod(self.extents) * itemsize(tensor.dtype)) if self.expr else size
        return total

    @property
    def scratch_limit(self) -> int:
        """The most scratch memory that a step may ask for."""
        return self.traffic + SPARE_SCRATCH

    def size(self, modes: Iterable[int]) -> int:
        return prod(map(self.extents.__getitem__, modes))

    def bytes_of(self, tensor: Strided) -> int:
        """Return the bytes of a tensor's elements along the modes, without its lookups."""
        return itemsize(tensor.dtype) * prod(compress(self.extents, tensor.strides))

    def overlaps(self, tensor: Strided) -> bool:
        """Return whether a tensor reads most of its elements more than once, as `x[i+k]` does.

        A dense copy of it would be an unfolded one, and larger than the memory that it lies in.
        """
        distinct, reach = 1, 1  # elements, and the memory that they span
        for stride, extent in sorted((abs(x), n) for x, n in zip(tensor.strides, self.extents) if x):
            wider = reach + (extent - 1) * stride
            distinct, reach = (
                min(distinct * extent, distinct * wider // reach if stride < reach else wider),
                wider,
            )
        return self.bytes_of(tensor) > _UNFOLDED_GROWTH * distinct * itemsize(tensor.dtype)

    def merged(self) -> "Contraction":
        """Return the same work over the fewest modes: summed ones first, then the output's by stride."""
        tensors, parts = self.tensors, self.parts
        # Each mode as its stride in each tensor, from the output back, its extent, and its role in each part.
        by_mode = zip(
            zip(*[x.strides for x in reversed(tensors)]),
            self.extents,
            zip(*[x.roles for x in parts]) if parts else repeat(()),
        )
        extents: list[int] = []
        rows: list[tuple[int, ...]] = []  # the strides of each merged mode
        # The strides and the roles of a mode that would continue each.
        ends: list[tuple[tuple[int, ...], tuple[str, ...]]] = []
        for strides, extent, own in sorted(by_mode, key=lambda mode: [*map(abs, mode[0])]):
            if extent == 1:
                continue
            end = tuple([extent * x for x in strides]), own
            if (strides, own) in ends:
                place = ends.index((strides, own))
                extents[place] *= extent
                ends[place] = end
            else:
                extents.append(extent)
                rows.append(strides)
                ends.append(end)

        columns = [*zip(*rows)][::-1] if rows else repeat(())
        *new, output = [Strided(x.dtype, own, *x[2:]) for x, own in zip(tensors, columns)]
        addend = new.pop() if self.addend else None
        if parts:
            parts = tuple([x._replace(roles="".join([y[i] for _, y in ends])) for i, x in enumerate(parts)])
        return Contraction(
            tuple(extents), tuple(new), output, self.compute, addend, self.expr, self.action, parts
        )


def dense_strides(extents: Sequence[int] | Mapping[int, int], order: Iterable[int]) -> dict[int, int]:
    """Return the strides that pack modes or axes with no gaps. `order` is fastest first."""
    strides, stride = {}, 1
    for mode in order:
        strides[mode] = stride
        stride *= extents[mode] or 1
    return strides


def alignment_of(address: int) -> int:
    """Return the largest power of two, up to `ALIGNMENT`, that divides an address."""
    return gcd(address, ALIGNMENT)
