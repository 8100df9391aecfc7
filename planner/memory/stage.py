"""A stage: a network's steps under a choice of slices, with its loops, live tensors and strides."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import comb, gcd, prod
from typing import NamedTuple

from ..dtypes import COUNTER, HALF_TYPES, SCALED, accumulator, fits_half, is_complex, itemsize, real
from ..fork_safety import cached_property
from ..ir.network import Lookup, Network, labels_of
from ..ir.ops import ScaledContract
from ..ir.window import Window
from ..rounding import ceil_div
from ..steps.contraction import ABSENT, ALIGNMENT, KEPT, SUMMED, Contraction, Part, Strided, dense_strides
from ..steps.parts import least_scratch
from ..steps.step import StageStep, StageSteps, StageTensor

Box = tuple[range, ...]  # a block of an array: a range for each axis


class Slice(NamedTuple):
    """A loop over one label."""

    label: int
    chunk: int  # indices in one slice


class Layout(NamedTuple):
    """The layout of an input on the device."""

    strides: tuple[int, ...]  # in elements, for each axis
    alignment: int = ALIGNMENT  # bytes that divide its address
    start: int = 0  # elements from that address to the block that a slice needs


def dense_layout(shape: Sequence[int], order: Sequence[int]) -> Layout:
    """Return the layout with no gaps. `order` has the axes from slowest to fastest."""
    strides = dense_strides(shape, reversed(order))
    return Layout(tuple(strides[axis] for axis in range(len(shape))))


def _descending(rank: int, length: int, count: int) -> list[int]:
    """Return one of the lists of indices below `count` that never rise, by its rank in lexicographic order.

    >>> [_descending(rank, 2, 3) for rank in range(6)]
    [[0, 0], [1, 0], [1, 1], [2, 0], [2, 1], [2, 2]]
    """
    if not length:
        return []
    first = bisect_right(range(count), rank, key=lambda x: comb(x + length - 1, length)) - 1
    return [first, *_descending(rank - comb(first + length - 1, length), length - 1, count)]


@dataclass(frozen=True)
class Stage:
    """A network's steps within nested loops over slices.

    Output labels are outermost, so each block of the output is a run of consecutive slices. Here is
    `ij,jk->ik` on 10 x 6 and 6 x 2, with i in chunks of 4 and j in chunks of 3:

    >>> from triton_einsum.planner.ir.network import Operand
    >>> from triton_einsum.planner.language.binding import network_of
    >>> from triton_einsum.planner.memory.slicing import Slicer
    >>> from triton_einsum.planner.search.tree import Tree
    >>> network = network_of("ij,jk->ik", [Operand((10, 6), "int8"), Operand((6, 2), "int8")], "int8")
    >>> stage = Slicer(network, Tree.of(network, [(0, 1)])).stage({0: 4, 1: 3})
    >>> stage.counts, stage.blocks, stage.slices_per_block, stage.extents
    ((3, 2), 3, 2, (4, 3, 2))
    >>> stage.ranges(5)  # the last slice, which the edge cuts short
    {0: range(8, 10), 1: range(3, 6)}
    >>> stage.box(1, stage.ranges(5))  # what it reads of the second operand
    (range(3, 6), range(0, 2))
    """

    network: Network  # the plan's, or the piece of it between two files
    steps: StageSteps
    slices: tuple[Slice, ...] = ()  # the loops, outermost first

    @cached_property
    def counts(self) -> tuple[int, ...]:
        """The number of chunks of each sliced label."""
        return tuple(ceil_div(self.network.extents[label], chunk) for label, chunk in self.slices)

    @cached_property
    def _independent(self) -> int:
        """The number of outer loops that take every chunk. A loop inside those stops at the one around it."""
        return sum(x.label not in self.network.descending for x in self.slices)

    def _trips(self, depth: int) -> int:
        """Return how many times the inside of so many outer loops runs."""
        trips, nested = prod(self.counts[: min(depth, self._independent)]), depth - self._independent
        return trips * comb(self.counts[-1] + nested - 1, nested) if nested > 0 else trips

    @cached_property
    def slice_count(self) -> int:
        return self._trips(len(self.slices))

    @cached_property
    def blocks(self) -> int:
        """The number of pieces in which the output is written."""
        return prod(count for x, count in zip(self.slices, self.counts) if x.label in self.network.output)

    @cached_property
    def slices_per_block(self) -> int:
        return self.slice_count // self.blocks

    @cached_property
    def extents(self) -> tuple[int, ...]:
        """Each label's size in a full slice."""
        return self.extents_of({label: range(chunk) for label, chunk in self.slices})

    def extents_of(self, ranges: dict[int, range]) -> tuple[int, ...]:
        """Return each label's size in the slice with these ranges."""
        extents = list(self.network.extents)
        for label, span in self._with_followers(ranges).items():
            extents[label] = len(span)
        return tuple(extents)

    @cached_property
    def _followers(self) -> list[Lookup]:
        """The lookups whose positions follow a sliced label."""
        sliced = {x.label for x in self.slices}
        return [x for x in self.network.lookups if x.follows and not sliced.isdisjoint(x.follows.variables)]

    def _with_followers(self, ranges: dict[int, range]) -> dict[int, range]:
        """Add the range that each follower's positions reach. All slices of one shape get the same length."""
        extents = self.network.extents
        for label, follows, divisor in self._followers:
            assert follows
            span = follows.span(lambda x: ranges.get(x, range(extents[x])))  # noqa: B023 - it is called at once
            length = min(extents[label], ceil_div(len(span) - 1, divisor) + 1)
            start = min(max(span.start // divisor, 0), extents[label] - length)
            ranges = ranges | {label: range(start, start + length)}
        return ranges

    def ranges(self, position: int) -> dict[int, range]:
        """Return each sliced label's indices in the slice with this number, outermost loop first."""
        outer, indices = self._independent, []
        if outer < len(self.slices):
            position, rank = divmod(position, self.slice_count // self._trips(outer))
            indices = _descending(rank, len(self.slices) - outer, self.counts[-1])
        for count in reversed(self.counts[:outer]):
            position, index = divmod(position, count)
            indices.insert(0, index)
        return {
            label: range(self.network.extents[label])[index * chunk : (index + 1) * chunk]
            for (label, chunk), index in zip(self.slices, indices)
        }

    def box(self, node: int, ranges: dict[int, range]) -> Box:
        """Return the block of a node's stored array that the slice with these ranges needs."""
        ranges = self._with_followers(ranges)
        box = tuple(
            range(1) if label is None else ranges.get(label, range(self.network.extents[label]))
            for label in self.steps.nodes[node].axes
        )
        return self.windows[node].box(box) if node in self.windows else box

    @cached_property
    def windows(self) -> dict[int, Window]:
        """The window of each input that is a view. The blocks of neighbouring slices may overlap in those."""
        return {node: x.window for node, x in enumerate(self.steps.inputs) if x.window}

    @cached_property
    def depths(self) -> list[int]:
        """The number of outer loops that each node depends on. It is invariant in the deeper ones."""
        depth: dict[int | None, int] = {label: i for i, (label, _) in enumerate(self.slices, 1)}
        for label, follows, _ in self._followers:
            depth[label] = max(depth.get(x, 0) for x in (follows.variables if follows else ()))
        depths = [max([depth.get(label, 0) for label in node.axes], default=0) for node in self.steps.nodes]
        for step in self.steps.body:
            # A region's member may also broadcast its result along a label.
            nodes = (*step.operands, step.output) if step.member else step.operands
            depths[step.output] = max([depths[node] for node in nodes], default=0)
        depths[self.steps.accumulator] = len(self.slices)
        return depths

    def runs(self, node: int) -> int:
        """Return how many times an input of the body is loaded, or a node of it is computed."""
        return self._trips(self.depths[node])

    @cached_property
    def order(self) -> tuple[StageStep, ...]:
        """Every step, in the first slice's order. Steps that depend on fewer loops come first."""
        body = sorted(self.steps.body, key=lambda step: self.depths[step.output])
        return (*self.steps.prologue, *body, *self.steps.epilogue)

    @cached_property
    def body(self) -> range:
        """The positions in `order` of the steps between the prologue and the epilogue."""
        return range(len(self.steps.prologue), len(self.order) - len(self.steps.epilogue))

    @cached_property
    def step_runs(self) -> list[int]:
        """The number of times that each step of `order` runs."""
        return [self.runs(x.output) if i in self.body else self.blocks for i, x in enumerate(self.order)]

    @cached_property
    def used_inputs(self) -> list[int]:
        """The inputs that a step reads. An empty network reads none of its operands."""
        return sorted({node for step in self.order for node in step.reads if node < len(self.steps.inputs)})

    @cached_property
    def last_reads(self) -> list[tuple[int, ...]]:
        """For each step of `order`, the nodes that no later step reads."""
        last = {node: i for i, step in enumerate(self.order) for node in step.reads}
        return [
            tuple([x for x in dict.fromkeys(step.reads) if last[x] == i]) for i, step in enumerate(self.order)
        ]

    @cached_property
    def reused(self) -> set[int]:
        """The nodes that outlive the step that reads them, because later slices read them again."""
        if not (self.slices or self.steps.prologue):
            return set()
        depths = self.depths
        return {
            node
            for step in self.steps.body
            for node in step.reads
            if depths[node] < depths[step.output] or node == step.output
        }

    def bytes_of(self, node: int, extents: Sequence[int]) -> int:
        """Return a node's bytes in a slice with these extents, with its trailer if it has one."""
        axes, dtype, _ = self.steps.nodes[node]
        if dtype == COUNTER:
            return 0
        if node in self.windows:
            return itemsize(dtype) * prod(self.stored_shape(node, extents))
        size = itemsize(dtype) * prod([extents[label] for label in axes if label is not None])
        if self._has_trailers and size and self._is_intermediate(node):
            from ..steps.scaled import with_trailer  # imported late, since most jobs have no scaled steps

            return with_trailer(size)
        return size

    @cached_property
    def _has_trailers(self) -> bool:
        return isinstance(self.network, ScaledContract)

    def _is_intermediate(self, node: int) -> bool:
        return node >= len(self.steps.inputs) and self.steps.nodes[node].dtype not in SCALED

    def _copied_bytes(self, step: StageStep) -> int:
        """Return the bytes of the scaled copies that a step makes of its inputs."""
        from ..steps.scaled import copy_bytes

        nodes, inputs = self.steps.nodes, [x for x in step.operands if x < len(self.steps.inputs)]
        return sum(copy_bytes(self.sizes[x], nodes[x].dtype, self.network.dtype) for x in inputs)

    @cached_property
    def work_bytes(self) -> list[int]:
        """The scratch that each step of `order` must have, in a full slice. `live_bytes` includes it."""
        return list(map(self._work_bytes, self.order))

    def _work_bytes(self, step: StageStep) -> int:
        if step.parts:
            return least_scratch(self.contraction(step, self.extents, {}))
        op = step.member or self.network
        return op.work_bytes(self.extents, len(step.operands) - len(op.counters)) if step.lookups else 0

    @cached_property
    def sizes(self) -> list[int]:
        """Each node's bytes in a full slice."""
        return [self.bytes_of(node, self.extents) for node in range(len(self.steps.nodes))]

    @cached_property
    def live_bytes(self) -> list[int]:
        """The bytes that are live during each step of `order`, with only the scratch that it must have."""
        sizes, inputs = self.sizes, self.used_inputs
        alive = {*inputs, *self.reused}
        live = sum(sizes[node] for node in alive)
        never_freed = alive.copy() if self.slices else set()
        # The next slice's inputs arrive, and the last block leaves, while this slice is computed.
        live += sum(sizes[node] for node in inputs if self.depths[node])
        if self.blocks > 1:
            live += sizes[self.steps.result]
        during = []
        for step, dying, work in zip(self.order, self.last_reads, self.work_bytes):
            if step.output not in alive:
                alive.add(step.output)
                live += sizes[step.output]
            during.append(live + (self._copied_bytes(step) if self._has_trailers else work))
            live -= sum(sizes[node] for node in dying if node not in never_freed)
        return during

    @property
    def peak_bytes(self) -> int:
        return max(self.live_bytes)

    def operands_of(self, step: StageStep) -> Sequence[StageTensor]:
        """Return a step's operands, with the labels by which it reads them."""
        return step.seen or [self.steps.nodes[node] for node in step.operands]

    def labels(self, step: StageStep) -> tuple[int, ...]:
        """Return the labels that a step loops over, kept or summed."""
        if step.parts:
            return labels_of(tuple([label for part in step.parts for label in self.labels(part)]))
        axes = (label for x in (*self.operands_of(step), self.steps.nodes[step.output]) for label in x.axes)
        return labels_of(tuple([label for label in axes if label not in step.lookups]))

    def matrix_sizes(self, step: StageStep) -> tuple[int, int, int, int]:
        """Return batch, M, N and K of a step's pair in a full slice, without building a `Contraction`."""
        nodes, extents = self.steps.nodes, self.extents
        first, second, *_ = [nodes[node].axes for node in step.operands[:2]] + [(), ()]
        kept = nodes[step.output].axes
        if step.lookups:
            return prod([extents[label] for label in self.labels(step)]), 1, 1, 1
        batch = m = n = k = 1
        for label in labels_of(first + second):
            if label not in kept:
                k *= extents[label]
            elif label not in second:
                m *= extents[label]
            elif label not in first:
                n *= extents[label]
            else:
                batch *= extents[label]
        for label in set(self.labels(step)).difference(first, second) if step.expr else ():
            batch *= extents[label]
        return batch, m, n, k

    def shape(self, node: int, extents: Sequence[int]) -> list[int]:
        return [1 if label is None else extents[label] for label in self.steps.nodes[node].axes]

    def stored_shape(self, node: int, extents: Sequence[int]) -> list[int]:
        """Return the shape of a node's `box` in a slice with these extents."""
        shape = self.shape(node, extents)
        return self.windows[node].box_shape(shape) if node in self.windows else shape

    def dense(self, node: int, extents: Sequence[int]) -> Layout:
        """Return the layout of an intermediate, or of an input that is loaded from elsewhere."""
        shape, inputs = self.stored_shape(node, extents), self.steps.inputs
        if self.steps.nodes[node].dtype == COUNTER:
            return Layout((1,), alignment=1)
        return dense_layout(
            shape, inputs[node].stored.memory_order if node < len(inputs) else range(len(shape))
        )

    def in_place(self, layouts: Mapping[int, Layout]) -> dict[int, Layout]:
        """Return the layouts of an unsliced stage's inputs, each of which is given by its array's address.

        Those that `layouts` lacks are dense.
        """
        found = dict(layouts)
        for node in self.windows:
            array = self.steps.inputs[node].stored
            layout = found.get(node) or dense_layout(array.shape, array.memory_order)
            found[node] = layout._replace(
                start=sum(x.start * n for x, n in zip(self.box(node, {}), layout.strides))
            )
        return found

    def offset(self, node: int, extents: Sequence[int], layouts: Mapping[int, Layout]) -> int:
        """Return the bytes from the address that is given for a node to its first element."""
        if node not in self.windows:
            return 0
        layout = layouts.get(node) or self.dense(node, extents)
        first = self.windows[node].first_element(self.shape(node, extents), layout.strides)
        return (layout.start + first) * itemsize(self.steps.nodes[node].dtype)

    def _compute_dtype(self, step: StageStep) -> str:
        """Return the real type to which a step casts its operands before it multiplies them."""
        nodes, dtype = self.steps.nodes, (step.member or self.network).dtype
        if step.addend == step.output:  # an accumulator of many slices may be wider than the result
            return real(nodes[step.output].dtype)
        in_halves = dtype in HALF_TYPES and not self.network.is_scaled
        if in_halves and all(fits_half(nodes[x].dtype, dtype) for x in step.operands[:2]):
            return dtype
        return real(accumulator(dtype))

    def contractions(
        self, extents: Sequence[int] = (), layouts: dict[int, Layout] | None = None
    ) -> list[Contraction]:
        """Return each step of `order` as extents and strides, by default for a full slice of dense inputs."""
        return [self.contraction(step, extents or self.extents, layouts or {}) for step in self.order]

    def contraction(self, step: StageStep, extents: Sequence[int], layouts: dict[int, Layout]) -> Contraction:
        """Return a step as extents and strides. Nodes that `layouts` lacks are dense."""
        nodes, compute = self.steps.nodes, self._compute_dtype((step.parts or (step,))[-1])
        if not step.operands:
            whole = Strided(nodes[step.output].dtype, (1,))
            count = prod(self.shape(step.output, extents))
            return Contraction((count,), (), whole, compute, expr=step.expr).merged()
        labels = self.labels(step)

        takes_complex = step.expr or step.parts or is_complex((step.member or self.network).dtype)

        def strided(node: int, seen: StageTensor | None = None) -> Strided:
            layout = layouts.get(node) or self.dense(node, extents)
            axes, dtype, conjugate = seen or nodes[node]
            own, alignment = layout.strides, layout.alignment
            if node in self.windows:
                own = tuple(self.windows[node].strides(own, len(axes)))
                alignment = gcd(alignment, self.offset(node, extents, layouts))
            if is_complex(dtype) and not takes_complex:  # the real part
                dtype, own, conjugate = real(dtype), tuple(2 * x for x in own), False
            strides, lookups = dict.fromkeys(labels, 0), []
            for label, stride in zip(axes, own):
                if label in step.lookups:
                    lookups.append((extents[label], stride))
                elif label is not None:
                    strides[label] += stride  # a repeated label adds up: that is the diagonal
            return Strided(dtype, tuple(strides.values()), conjugate, alignment, tuple(lookups))

        return Contraction(
            tuple(extents[label] for label in labels),
            tuple(map(strided, step.operands, self.operands_of(step))),
            strided(step.output),
            compute,
            None if step.addend is None else strided(step.addend),
            step.expr,
            "" if self.network.is_scaled else step.action,
            tuple([self._part(step, x, labels) for x in step.parts]),
        ).merged()

    def _part(self, step: StageStep, part: StageStep, labels: Sequence[int]) -> Part:
        numbers = [*step.operands, *(x.output for x in step.parts)]
        result, own = self.steps.nodes[part.output], self.labels(part)
        roles = "".join([KEPT if x in result.axes else SUMMED if x in own else ABSENT for x in labels])
        dtypes = result.dtype, self._compute_dtype(part), (part.member or self.network).dtype
        return Part(tuple(map(numbers.index, part.operands)), roles, *dtypes, part.expr)
