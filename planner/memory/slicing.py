"""Meets a memory limit by slicing labels, at the least cost in repeated work and reading."""

import heapq
from collections.abc import Iterator, Sequence
from functools import cache
from math import log, prod

from ..dtypes import accumulator, double, is_integral, real
from ..ir.graph import NO_EPILOGUE, Epilogue
from ..ir.network import Network, labels_of
from ..rounding import capped_float, ceil_div
from ..search.tree import Tree
from ..steps.build import build_steps
from ..steps.step import StageSteps
from ..target import Target, priced_as
from .stage import Slice, Stage

# No constant here is measured. Each is a round figure for the reason beside it.
MAX_SLICES = 1 << 24  # at `STEP_SECONDS` each, these already take 8 minutes
# Slicing also stops at this many slices once the peak is this small, since the time is then all overhead.
_MANY_SLICES, SMALL_PEAK = 4096, 1 << 20
_LONG_SUM = 64  # slices, past which the accumulator is in double precision, since each addition rounds
_HEADROOM = 0.8  # of the limit, so that kernels have room to pack their operands
_HEADROOM_PRICE = 1.2  # the headroom is given up if it slows a stage by more than this factor
# A product of this many multiply-adds may run on int8 tensor cores, which are many times as fast on a
# graphics card, but need scratch.
_INT8_WORK, _INT8_SIDE, _INT8_HEADROOM_PRICE = 1 << 33, 512, 2
_LARGEST_TENSORS = 2  # each halving tries the labels of this many tensors
# Added to the logarithm of a halving's slowdown, so that among free halvings the one that frees most wins.
# A block of the output is finished when it is written, but a summed slice must be added up.
_OUTPUT_HANDICAP, _SUMMED_HANDICAP = 0.01, 0.02
_BLOCKS_PRICE = 1.5  # small blocks may multiply the time of a region by this at most
# A block may be this many times smaller than wanted. Three labels that halve together leave an eighth, so it
# then misses by about the same factor on either side.
_MOST_OVERSHOOT = 3
_SPREAD_PRICE = 2  # sharing among workers may multiply a stage's total time by this at most

# One plan serves every device, so arithmetic is priced at the geometric mean of a GPU's and a CPU's.
SLOWDOWN = 30
STEP_SECONDS = 3e-5  # for Python to start a step
_TASK_SECONDS = 1e-3  # less than this is not worth sending to a worker
FILE_BYTES_PER_SECOND = 2e9  # about a solid-state disk's
_FILE_CALL_SECONDS = 4e-6  # for one read or write, however short


def estimate_seconds(stage: Stage, target: Target) -> float:
    """Estimate a stage's time, with its reads and writes. The figure ranks choices and predicts nothing."""
    seconds = steps_seconds(stage, streaming(target))
    for node in stage.used_inputs:
        seconds += stage.runs(node) * _file_seconds(stage, node, stage.steps.inputs[node].stored.memory_order)
    c_order = range(len(stage.network.output))
    return seconds + stage.blocks * _file_seconds(stage, stage.steps.result, c_order)


def steps_seconds(stage: Stage, target: Target) -> float:
    """Estimate the time of all the runs of a stage's steps, at this target's rates."""
    sizes = stage.sizes
    dtype = priced_as(stage.network, stage.network.dtype)
    seconds = 0.0
    for step in stage.steps.body:
        if step.parts or step.member:
            contraction = stage.contraction(step, stage.extents, {})
            seconds += stage.runs(step.output) * target.contraction_seconds(contraction)
            continue
        batch, m, n, k = map(capped_float, stage.matrix_sizes(step))
        traffic = capped_float(sum([sizes[node] for node in (*step.reads, step.output)]))
        seconds += stage.runs(step.output) * target.step_seconds(batch, m, n, k, dtype, traffic)
    return seconds


@cache
def streaming(target: Target) -> Target:
    """Return the rates by which slices are priced."""
    return target.slowed(SLOWDOWN, launch_seconds=STEP_SECONDS)


def _file_seconds(stage: Stage, node: int, order: Sequence[int]) -> float:
    """Estimate the time to move one block: its bytes, and a call for each contiguous run of them.

    `order` has the file's axes, slowest first.
    """
    block, whole = (stage.stored_shape(node, x) for x in (stage.extents, stage.network.extents))
    fastest_sliced = max((i for i, axis in enumerate(order) if block[axis] < whole[axis]), default=0)
    calls = prod([block[axis] for axis in order[:fastest_sliced]])
    return capped_float(stage.sizes[node]) / FILE_BYTES_PER_SECOND + capped_float(calls) * _FILE_CALL_SECONDS


def is_overhead(slices: int, peak_bytes: int) -> bool:
    """Return whether the slices are so numerous and small that slicing should stop."""
    return slices >= _MANY_SLICES and peak_bytes <= SMALL_PEAK


def _log_bulk(stage: Stage) -> float:
    """Return `log(sum(size**2))`, a smooth peak that also falls when one of several equal tensors shrinks."""
    nodes = [*stage.used_inputs, *(step.output for step in stage.steps.body if step.addend is None)]
    return log(sum([stage.sizes[node] ** 2 for node in nodes]) + 1)


def _inner_bytes(stage: Stage) -> int:
    """Return the bytes of the largest tensor that one step of the body makes and another reads."""
    return max(
        [stage.sizes[x.output] for x in stage.steps.body if x.output != stage.steps.accumulator], default=0
    )


def is_cramped(stage: Stage, limit: int) -> bool:
    """Return whether a limit leaves little scratch to a product that is far slower without it."""
    network = stage.network
    if stage.peak_bytes <= _HEADROOM * limit:
        return False
    if not (network.is_ordinary and (real(network.dtype) == "float64" or is_integral(network.dtype))):
        return False
    products = map(stage.matrix_sizes, stage.steps.body)
    return any(prod(sizes) >= _INT8_WORK and min(sizes[1:]) >= _INT8_SIDE for sizes in products)


class Slicer:
    """Chooses the slices for one network and one contraction tree."""

    def __init__(self, network: Network, tree: Tree, epilogue: Epilogue = NO_EPILOGUE) -> None:
        self.network, self.tree, self.epilogue = network, tree, epilogue
        # By the accumulator's dtype and the operands that are read, which is all that varies.
        self._steps: dict[tuple[str | None, Sequence[int]], StageSteps] = {}

    def stage(self, chunks: dict[int, int]) -> Stage:
        """Return the stage that slices each label of `chunks` by that many indices."""
        network = self.network
        if descending := network.descending:  # `Stage` needs these innermost, and sliced alike
            chunk = min(chunks.get(x, network.extents[x]) for x in descending)
            chunks = {x: n for x, n in chunks.items() if x not in descending} | dict.fromkeys(
                descending, chunk
            )
        slices = [Slice(label, chunk) for label, chunk in chunks.items() if chunk < network.extents[label]]
        outer = [x for x in slices if x.label in network.output]
        summed = [x for x in slices if x.label not in network.output]
        accumulator_dtype = None
        if summed:
            terms = prod(ceil_div(network.extents[label], chunk) for label, chunk in summed)
            accumulator_dtype = double(network.dtype) if terms > _LONG_SUM else accumulator(network.dtype)
        key = accumulator_dtype, network.operands_read([x.label for x in slices])
        if key not in self._steps:
            self._steps[key] = build_steps(network, self.tree, self.epilogue, *key)
        return Stage(network, self._steps[key], (*outer, *summed))

    def seconds(self, stage: Stage) -> float:
        return estimate_seconds(stage, self.tree.problem.target)

    def fit(self, limit: int, start: dict[int, int] | None = None) -> Stage:
        """Return a stage within the limit or, if there is none, the stage with the least peak.

        `start` has the chunks from an earlier search.
        """
        least = self.stage(start or {})
        tight = least if least.peak_bytes <= limit else None  # the first to meet the limit
        if tight and not is_cramped(tight, limit):
            return tight
        for stage in self._towards(limit, least):
            if stage.peak_bytes <= _HEADROOM * limit:
                roomy = self._relaxed(stage, int(_HEADROOM * limit))
                if not tight:
                    return roomy
                price = _INT8_HEADROOM_PRICE if is_cramped(tight, limit) else _HEADROOM_PRICE
                return tight if price * self.seconds(tight) < self.seconds(roomy) else roomy
            if stage.peak_bytes <= limit and not tight:
                tight = self._relaxed(stage, limit)
            least = min(least, stage, key=lambda x: x.peak_bytes)
        return tight or least

    def in_blocks(self, inner_bytes: int) -> dict[int, int]:
        """Return the chunks with which the values inside a region take about so many bytes.

        Halving stops early where it would do much work again, or leave products too thin to be fast.
        """
        target, stage = streaming(self.tree.problem.target), self.stage({})
        allowed = _BLOCKS_PRICE * steps_seconds(stage, target)
        while (size := _inner_bytes(stage)) > inner_bytes and 2 * stage.slice_count <= MAX_SLICES:
            labels = self.network.sliceable([x for x, extent in enumerate(stage.extents) if extent > 1])
            halves = [self._with_chunk(stage, x, ceil_div(stage.extents[x], 2)) for x in labels]
            # Labels that are sliced alike halve together, which could leave needlessly small blocks.
            sizes = range(inner_bytes // _MOST_OVERSHOOT, size)
            timed = [(steps_seconds(x, target), i) for i, x in enumerate(halves) if _inner_bytes(x) in sizes]
            if not timed or min(timed)[0] > allowed:
                break
            seconds, best = min(timed)
            # Skipped slices save time, so the price is relative to the fastest stage so far.
            stage, allowed = halves[best], min(allowed, _BLOCKS_PRICE * seconds)
        return dict(stage.slices)

    def spread(self, stage: Stage, slices: int, limit: int | None) -> Stage:
        """Slice further, to about `slices` for workers to share, while that adds less work than it shares."""
        seconds = self.seconds(stage)
        wanted = min(slices, seconds / _TASK_SECONDS)
        halvings = self._ever_smaller(stage)
        while stage.slice_count < wanted and (smaller := next(halvings, None)):
            if self.seconds(smaller) > _SPREAD_PRICE * seconds:
                break
            if limit is None or smaller.peak_bytes <= limit:
                stage = smaller
        return stage

    def _towards(self, limit: int, stage: Stage) -> Iterator[Stage]:
        """Yield the stages that `fit` considers. Those that are far past the limit may be left out."""
        return self._ever_smaller(stage)

    def _ever_smaller(self, stage: Stage) -> Iterator[Stage]:
        """Yield ever smaller stages, each halving the label that frees the most memory for its cost.

        The sequence does not depend on the limit, so any peak in it can be met as a limit.
        """
        while not is_overhead(count := stage.slice_count, stage.peak_bytes):
            used = dict.fromkeys([*stage.used_inputs, *(step.output for step in stage.order)])
            largest = heapq.nlargest(_LARGEST_TENSORS, used, key=stage.sizes.__getitem__)
            axes = tuple(label for node in largest for label in stage.steps.nodes[node].axes)
            labels = self.network.sliceable([x for x in labels_of(axes) if stage.extents[x] > 1])
            if not (labels or self.network.has_path):  # those may be whole, and the other tensors shrink
                others = labels_of(tuple(x for node in stage.steps.nodes for x in node.axes))
                labels = self.network.sliceable([x for x in others if stage.extents[x] > 1])
            if not labels or 2 * count > MAX_SLICES:
                return
            stage = self._best_halving(stage, labels)
            yield stage

    def _best_halving(self, stage: Stage, labels: Sequence[int]) -> Stage:
        """Return the stage with the halving that frees the most memory for its slowdown."""
        bulk, seconds = _log_bulk(stage), self.seconds(stage)
        halved = {
            label: self._with_chunk(stage, label, ceil_div(stage.extents[label], 2)) for label in labels
        }

        def merit(label: int) -> float:
            freed = bulk - _log_bulk(halved[label])
            slowdown = max(0, log(self.seconds(halved[label]) / seconds))
            handicap = _OUTPUT_HANDICAP if label in self.network.output else _SUMMED_HANDICAP
            return freed / (slowdown + handicap)

        return halved[max(labels, key=merit)]

    def _relaxed(self, stage: Stage, limit: int) -> Stage:
        """Undo the halvings that later ones made needless."""
        for label, chunk in reversed(stage.slices):
            while chunk < self.network.extents[label]:
                chunk *= 2
                wider = self._with_chunk(stage, label, chunk)
                if wider.peak_bytes > limit:
                    break
                stage = wider
        return stage

    def _with_chunk(self, stage: Stage, label: int, chunk: int) -> Stage:
        descending = self.network.descending
        return self.stage(
            dict(stage.slices) | dict.fromkeys(descending if label in descending else [label], chunk)
        )
