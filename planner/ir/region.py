"""`Region`, several ops under one loop nest. The values between them are never stored whole."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .network import Network


class Member(NamedTuple):
    """One op of a region. A value that is read in two ways is computed by two members."""

    op: Network
    labels: tuple[int, ...]  # the region's label for each of the op's own
    reads: tuple[int, ...]  # the region's operands are numbered first, and then the members' results
    pairs: tuple[tuple[int, int], ...]  # its contraction path, as `Tree` takes it


@dataclass(frozen=True, kw_only=True)
class Region(Network):
    """Some members, of which the last makes the result. Only plans have regions, so it has no derivatives.

    A region of one step runs as one fused kernel. Any other runs its members one after another, on each
    slice.
    """

    members: tuple[Member, ...]
    # The labels that it may be sliced along. No member but the last reduces over one of these.
    blocked: frozenset[int]
    is_one_step: bool
    # Reduced labels of one extent. A term counts only where their indices descend, with ties allowed. So
    # they are sliced alike, and most of their slices are skipped.
    descending: tuple[int, ...] = ()

    @property
    def is_ordinary(self) -> bool:
        return False

    @property
    def reduction(self) -> str:
        return self.members[-1].op.reduction

    @property
    def own_labels(self) -> tuple[int, ...]:
        return tuple([label for member in self.members for label in member.labels])

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        return [x for x in labels if x in self.blocked]

    def relabelled(self, label_for: Callable[[int], int]) -> "Region":
        members = tuple(x._replace(labels=tuple(map(label_for, x.labels))) for x in self.members)
        blocked, descending = frozenset(map(label_for, self.blocked)), tuple(map(label_for, self.descending))
        return super().relabelled(label_for).replace(members=members, blocked=blocked, descending=descending)

    def op_of(self, member: Member) -> Network:
        """Return a member's op in the region's labels. They keep the names that the op has for them."""
        own = dict(zip(member.labels, member.op.names))
        names = tuple([own.get(label, name) for label, name in enumerate(self.names)])
        return member.op.relabelled(member.labels.__getitem__).replace(extents=self.extents, names=names)
