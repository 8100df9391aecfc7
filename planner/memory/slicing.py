"""Meet a memory limit by slicing labels, at the least cost in repeated work and reading."""

import heapq
from collections.abc import Iterator, Sequence
from functools import cache
from math import log, prod

from ..cost import BYTES_PER_SECOND, tensor_core_rate
from ..dtypes import accumulator, double
from ..language.network import Network, labels_of
from ..steps.build import Steps, build_steps
from .stage import Slice, Stage

MAX_SLICES = 1 << 24
# Past this many slices, blocks that are this small together are all overhead, so slicing stops there too.
_MANY_SLICES, _SMALL_PEAK = 4096, 1 << 20
_LONG_SUM = 64  # slices past which a total is kept in double precision
_HEADROOM = 0.8  # of the limit, so that kernels have room to pack their operands

# One plan serves every device, so arithmetic is priced halfway, in ratio, between a GPU's and a CPU's.
_SLOWDOWN = 30
_STEP_SECONDS = 3e-5
_TASK_SECONDS = 1e-3  # less than this is not worth sending to a worker
_FILE_BYTES_PER_SECOND = 2e9
_FILE_CALL_SECONDS = 4e-6


def estimate_seconds(stage: Stage) -> float:
    """A stage's time, its files included. It ranks choices and predicts nothing."""
    extents, sizes, rate = stage.extents, stage.sizes, tensor_core_rate(stage.network.dtype)
    seconds = 0.0
    for step in stage.steps.body:
        work = _real(prod([extents[label] for label in stage.labels(step)]))
        traffic = _real(sum([sizes[node] for node in (*step.reads, step.output)]))
        once = _STEP_SECONDS + _SLOWDOWN * (work / rate + traffic / BYTES_PER_SECOND)
        seconds += stage.runs(step.output) * once
    for node in stage.used_inputs:
        seconds += stage.runs(node) * _file_seconds(stage, node, stage.steps.inputs[node].memory_order)
    return seconds + stage.blocks * _file_seconds(stage, stage.steps.result, range(len(stage.network.output)))


def _real(count: int) -> float:
    return float(min(count, 10**100))


def _file_seconds(stage: Stage, node: int, order: Sequence[int]) -> float:
    """A block of a file costs its bytes, and a call for each contiguous run."""
    shape, whole = stage.shape(node, stage.extents), stage.shape(node, stage.network.extents)
    cut = max((i for i, axis in enumerate(order) if shape[axis] < whole[axis]), default=0)
    calls = prod([shape[axis] for axis in order[:cut]])
    return _real(stage.sizes[node]) / _FILE_BYTES_PER_SECOND + _real(calls) * _FILE_CALL_SECONDS


class Slicer:
    """The stages that one order of one network can run as."""

    def __init__(self, network: Network, pairs: Sequence[tuple[int, int]]) -> None:
        self.network = network

        @cache
        def steps(total_dtype: str | None) -> Steps:
            return build_steps(network, pairs, total_dtype)

        self._steps = steps

    def stage(self, chunks: dict[int, int]) -> Stage:
        """The stage with these chunks, by label."""
        network = self.network
        slices = [Slice(label, chunk) for label, chunk in chunks.items() if chunk < network.extents[label]]
        slices.sort(key=lambda x: x.label not in network.output)
        terms = prod(-(-network.extents[x.label] // x.chunk) for x in slices if x.label not in network.output)
        total = None if terms == 1 else (double if terms > _LONG_SUM else accumulator)(network.dtype)
        return Stage(network, self._steps(total), tuple(slices))

    def fit(self, limit: int) -> Stage:
        """A stage within the limit or, where there is none, the stage with the least peak."""
        least = self.stage({})
        if least.peak_bytes <= limit:
            return least
        tight = None
        for stage in self._ever_smaller(least):
            if stage.peak_bytes <= _HEADROOM * limit:
                roomy = self._relaxed(stage, int(_HEADROOM * limit))
                return tight if tight and 1.2 * estimate_seconds(tight) < estimate_seconds(roomy) else roomy
            if stage.peak_bytes <= limit and not tight:
                tight = self._relaxed(stage, limit)
            least = min(least, stage, key=lambda x: x.peak_bytes)
        return tight or least

    def spread(self, stage: Stage, slices: int, limit: int | None) -> Stage:
        """Slice further, for so many workers to share, while that adds less work than it shares out."""
        seconds = estimate_seconds(stage)
        for smaller in self._ever_smaller(stage):
            enough = prod(stage.counts) >= min(slices, seconds / _TASK_SECONDS)
            if enough or estimate_seconds(smaller) > 2 * seconds:
                break
            if limit is None or smaller.peak_bytes <= limit:
                stage = smaller
        return stage

    def _ever_smaller(self, stage: Stage) -> Iterator[Stage]:
        """Keep halving the label that frees the most memory for its cost. The limit has no say in this,
        so a limit of any peak on the way can be met."""
        while (count := prod(stage.counts)) < _MANY_SLICES or stage.peak_bytes > _SMALL_PEAK:
            used = [*stage.used_inputs, *(step.output for step in stage.order)]
            largest = heapq.nlargest(2, dict.fromkeys(used), key=stage.sizes.__getitem__)
            labels = labels_of(tuple(label for node in largest for label in stage.steps.nodes[node].axes))
            labels = tuple(label for label in labels if stage.extents[label] > 1)
            if not labels or 2 * count > MAX_SLICES:
                return
            stage = self._best_halving(stage, labels)
            yield stage

    def _best_halving(self, stage: Stage, labels: Sequence[int]) -> Stage:
        def bulk(x: Stage) -> float:
            """Like the peak, but it also falls when one of several equally large tensors shrinks."""
            nodes = [*x.used_inputs, *(step.output for step in x.steps.body if step.addend is None)]
            return log(sum([x.sizes[node] ** 2 for node in nodes]) + 1)

        before, seconds = bulk(stage), estimate_seconds(stage)

        def merit(label: int) -> float:
            halved = options[label]
            # A block of the output is finished when it is written; a summed slice must be added up.
            handicap = 0.01 if label in self.network.output else 0.02
            return (before - bulk(halved)) / (max(0, log(estimate_seconds(halved) / seconds)) + handicap)

        options = {x: self.stage({**dict(stage.slices), x: -(-stage.extents[x] // 2)}) for x in labels}
        return options[max(labels, key=merit)]

    def _relaxed(self, stage: Stage, limit: int) -> Stage:
        """Undo the halvings that later ones made needless."""
        for label, chunk in reversed(stage.slices):
            while chunk < self.network.extents[label]:
                chunk *= 2
                wider = self.stage({**dict(stage.slices), label: chunk})
                if wider.peak_bytes > limit:
                    break
                stage = wider
        return stage
