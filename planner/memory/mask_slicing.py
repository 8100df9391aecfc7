"""Slices a network of many operands, where building a stage for each candidate label would take minutes."""

from collections.abc import Iterator

from ..dtypes import itemsize
from ..ir.network import labels_of
from ..search.halving import Chunks, Halver
from ..search.tree import Tree
from .slicing import SMALL_PEAK, Slicer, is_overhead
from .stage import Stage

# Neither is measured.
_WORTH_A_LOOK = 0.9  # a stage is built once its tensors' bulk has fallen to this share of the last one's
_LOOPS_TRIED = 4  # outer loops, each of which is tried as the innermost


class MaskSlicer(Slicer):
    """A `Slicer` that chooses labels from the tree's bit masks, and builds stages only for their peaks."""

    def fit(self, limit: int, start: Chunks | None = None) -> Stage:
        stage = super().fit(limit, start and self._in_lean_order(start))
        return self._hoisted(stage, limit) if stage.peak_bytes <= limit else stage

    def _towards(self, limit: int, stage: Stage) -> Iterator[Stage]:
        """Yield ever smaller stages. They do not depend on the limit, so any peak among them can be met."""
        # Even in the narrowest dtype, a tensor of more elements would neither fit nor stop the slicing.
        narrowest = min(itemsize(node.dtype) for node in stage.steps.nodes)
        most_elements = max(limit, SMALL_PEAK) / narrowest
        arrays = [*self.network.terms, self.network.output]
        masks = [sum([1 << label for label in labels_of(axes)]) for axes in arrays]
        halver = Halver(self.tree, dict(stage.slices), masks)
        looked, halved = halver.bulk, True
        while halved and not is_overhead(stage.slice_count, stage.peak_bytes):
            halved = halver.halve()
            if not halved or halver.bulk <= _WORTH_A_LOOK * looked:
                looked = halver.bulk
                if not halved or halver.largest <= most_elements:
                    stage = self.stage(self._in_lean_order(halver.chunks))
                    yield stage

    def _in_lean_order(self, chunks: Chunks) -> Chunks:
        """Order the loops with the most work innermost, so that little is kept between slices."""
        one_slice = Tree(self.tree.problem.sliced(chunks), self.tree.pairs)
        size, legs = one_slice.problem.size, one_slice.legs
        under = [frozenset(chunks.keys() & term) for term in self.network.terms]  # each node's sliced labels
        work = dict.fromkeys(chunks, 0.0)
        for a, b in one_slice.pairs:
            under.append(under[a] | under[b])
            for label in under[-1]:
                work[label] += size(legs[a] | legs[b])
        return {label: chunks[label] for label in sorted(chunks, key=work.__getitem__)}

    def _hoisted(self, stage: Stage, limit: int) -> Stage:
        """Move inward the loops that least work depends on, if there is room to keep the hoisted results."""
        seconds = self.seconds(stage)
        for label, chunk in reversed(stage.slices[:_LOOPS_TRIED]):
            others = {x.label: x.chunk for x in stage.slices if x.label != label}
            moved = self.stage(others | {label: chunk})
            if moved.peak_bytes <= limit and (moved_seconds := self.seconds(moved)) < seconds:
                stage, seconds = moved, moved_seconds
        return stage
