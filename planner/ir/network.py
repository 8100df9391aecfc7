"""Tensor networks: operands whose axes are joined by labels. Every op of a graph is one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from math import prod
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from ..dtypes import accumulator, is_integral, itemsize
from ..language.equation import spell
from .window import Affine, Window

# The label of each axis. An axis of size 1 has none, which is all that broadcasting needs.
Axes = tuple[int | None, ...]


class Operand(NamedTuple):
    """What is known of an array, or of a strided view of one, without reading an element."""

    shape: tuple[int, ...]
    dtype: str
    name: str = ""  # for messages, such as its file's
    order: tuple[int, ...] = ()  # its axes from slowest to fastest in memory; empty for C order
    conjugate: bool = False  # whether it is conjugated as it is read
    window: Window | None = None  # for an op's operand that is a view. A graph's values have none

    @property
    def bytes(self) -> int:
        """The bytes of the stored block that holds it."""
        return prod(self.window.box_shape(self.shape) if self.window else self.shape) * itemsize(self.dtype)

    @property
    def stored(self) -> "Operand":
        """The array that it views, or else itself."""
        window = self.window
        return self._replace(shape=window.shape, order=window.order, window=None) if window else self

    def viewed(self, subscripts: Sequence[Affine[int]], shape: Sequence[int]) -> "Operand":
        """Return a view of this shape. `subscripts` gives each of this operand's axes in the view's.

        >>> rows = Operand((4, 6), "int8").viewed([Affine(1, ((1, 2),)), Affine.of(0)], (6, 2))
        >>> rows.window.strides((6, 1), rank=2), rows.order, rows.bytes
        ([1, 12], (1, 0), 18)
        """
        stored = self.stored
        if self.window:
            subscripts = [x.substituted(subscripts.__getitem__) for x in self.window.subscripts]
        own = [x.substituted(lambda axis: Affine.of(None if shape[axis] == 1 else axis)) for x in subscripts]
        window = Window(stored.shape, stored.order, tuple(own))
        dense, size = [0] * len(stored.shape), 1
        for axis in reversed(stored.memory_order):
            dense[axis], size = size, size * stored.shape[axis]
        strides = window.strides(dense, len(shape))
        order = sorted(range(len(shape)), key=lambda axis: -(abs(strides[axis]) or size))
        return self._replace(shape=tuple(shape), order=tuple(order), window=window)

    def broadcast_to(self, shape: Sequence[int]) -> "Operand":
        if self.shape == tuple(shape):
            return self
        own = enumerate(self.shape, len(shape) - len(self.shape))
        return self.viewed([Affine.of(None if size == 1 else axis) for axis, size in own], shape)

    def over(self, array: "Operand") -> "Operand":
        """Return the same view of another array. An axis that the view takes whole may have another size."""
        array = array._replace(conjugate=self.conjugate)
        if not self.window:
            return array
        shape = list(self.shape)
        for stored, axis in self.window.passed_axes(self.shape).items():
            shape[axis] = array.shape[stored]
        return array.viewed(self.window.subscripts, shape)

    @property
    def memory_order(self) -> Sequence[int]:
        return self.order or range(len(self.shape))

    def in_memory_order(self, term: Axes) -> Axes:
        """Return the labels of its axes, from slowest to fastest."""
        return tuple([term[axis] for axis in self.order]) if self.order else term


class Lookup(NamedTuple):
    """A label that an op's step does not loop over, since it computes a position along it.

    Where that position is known to be `follows // divisor`, a slice needs only the part that it reaches.
    """

    label: int
    follows: Affine[int] | None = None  # in the labels that the step loops over
    divisor: int = 1


@dataclass(frozen=True)
class Network:
    """The loop nest of an op: its operands, the label of each axis, and each label's extent.

    The subclasses in `ops.py` say what is computed over that nest. Labels are integers.

    A gradient's output may repeat a label, which writes a diagonal among zeros. It may also have a label
    that no operand has, which broadcasts the result along it.

    Here the first operand broadcasts along b, so that axis has no label:

    >>> from triton_einsum.planner.language.binding import network_of
    >>> operands = [Operand((1, 2, 3), "float32"), Operand((5, 3), "float32")]
    >>> network = network_of("bij,bj->bi", operands, "float32")
    >>> network.names, network.extents
    (('i', 'j', 'b'), (2, 3, 5))
    >>> network.terms, network.output
    (((None, 0, 1), (2, 1)), (2, 0))
    >>> str(network), network.shape
    ('ij,bj->bi', (5, 2))
    """

    operands: tuple[Operand, ...]
    terms: tuple[Axes, ...]  # for each operand
    output: Axes
    extents: tuple[int, ...]  # by label; never 1
    names: tuple[str, ...]  # by label, as typed; the axes under an ellipsis are [-1], [-2] and so on
    dtype: str  # to compute in
    rounded: frozenset[int] = frozenset()  # operands that are rounded to `dtype` before they are used
    wide: bool = False  # whether a half type's result is left in the accumulator's dtype, float32
    out_dtype: str = ""  # the result's, if the user chose one. Nothing is rounded to a half type before it
    lookups: tuple[Lookup, ...] = ()
    # The labels whose values the step reads. For one of the `lookups`, it reads where its slice starts.
    counters: tuple[int, ...] = ()
    # Whether a `where` may drop some of its results. A cotangent of 0 then gives 0, even times NaN or inf.
    masked: bool = False

    action: ClassVar[str] = ""  # that of its step, as in `Contraction`
    has_path: ClassVar[bool] = False  # whether it runs pair by pair, so that the contraction path matters
    is_scaled: ClassVar[bool] = False  # whether it reads or writes elements that carry their own exponents

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of(self.output)

    @property
    def result(self) -> Operand:
        own = accumulator(self.dtype) if self.wide else self.dtype
        return Operand(self.shape, self.out_dtype or own, "result")

    @property
    def is_ordinary(self) -> bool:
        """True for a sum of products, which tensor cores can compute."""
        return True

    @property
    def reduction(self) -> str:
        """The reduction over the labels that the output lacks, which also combines slices of those."""
        return "sum"

    @property
    def reduces(self) -> bool:
        """True if it loops over a label that the output lacks."""
        return not {*self.output, *self.looked_up, None}.issuperset(x for term in self.terms for x in term)

    @property
    def is_empty(self) -> bool:
        """True if the result has no elements, or each is a sum of no terms."""
        return 0 in self.extents

    @property
    def writes_diagonal(self) -> bool:
        """True if the output repeats a label. Slices then skip blocks of it, which must be zero already."""
        return len(labels_of(self.output)) < len(self.output) - self.output.count(None)

    @property
    def looked_up(self) -> tuple[int, ...]:
        return tuple([x.label for x in self.lookups])

    @property
    def descending(self) -> tuple[int, ...]:
        """The labels that need only the slices in which their indices descend, as `Region` explains."""
        return ()

    @property
    def own_labels(self) -> tuple[int, ...]:
        """The labels that the op names beside its terms. Their extents are a part of what it computes."""
        followed = (label for x in self.lookups if x.follows for label in x.follows.variables)
        return (*self.counters, *self.looked_up, *followed)

    @property
    def differentiable(self) -> Sequence[int]:
        """The operands by which it has a derivative."""
        return () if is_integral(self.dtype) else range(len(self.operands))

    def sliceable(self, labels: Sequence[int]) -> Sequence[int]:
        """Return the labels, among those that are not yet down to one index, that may be sliced next."""
        return [x for x in labels if x not in self.looked_up] if self.lookups else labels

    def operands_read(self, sliced: Sequence[int]) -> Sequence[int]:
        """Return the operands that its step reads when these labels are sliced."""
        return range(len(self.operands))

    def work_bytes(self, extents: Sequence[int], operands: int) -> int:
        """Return the scratch that its step cannot do without, in a slice that reads so many operands."""
        return 0

    def weights(self) -> "Derivative | None":
        """Return the op whose result this one's derivatives also read, if there is one."""
        return None

    def vjp(self, index: int, cotangent: Operand, dtype: str) -> "Derivative":
        """Return the gradient for operand `index`, in that operand's own shape even if it is a view.

        `dtype` is the one that is wanted. The result may have another, which the caller then casts.
        """
        raise TypeError(f"{type(self).__name__} has no derivatives until it is decomposed")

    def jvp(self, index: int, tangent: Operand) -> "Derivative":
        """Return the result's tangent, for a tangent of the stored array that operand `index` reads."""
        raise TypeError(f"{type(self).__name__} has no derivatives until it is decomposed")

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        return type(self)(**vars(self) | changes)

    def as_kind(self, kind: "type[Op]", **changes: Any) -> "Op":
        """Return an op of another kind over the same loop nest."""
        return kind(**{x.name: getattr(self, x.name) for x in fields(Network)} | changes)

    def renumbered(self) -> Self:
        """Return the same op without its unused labels, and with the others numbered as they appear.

        A subtree of a network with thousands of labels is then planned as fast as a small network.
        """
        labels = labels_of(tuple([x for axes in (*self.terms, self.output, self.own_labels) for x in axes]))
        return self.relabelled({label: i for i, label in enumerate(labels)}.__getitem__).replace(
            extents=tuple([self.extents[label] for label in labels]),
            names=tuple([self.names[label] for label in labels]),
        )

    def relabelled(self, label_for: Callable[[int], int]) -> Self:
        """Return the op with other numbers for its labels. The caller sets their extents and names."""

        def axes_for(axes: Axes) -> Axes:
            return tuple([None if x is None else label_for(x) for x in axes])

        def lookup_for(old: Lookup) -> Lookup:
            follows = old.follows and old.follows.substituted(lambda x: Affine.of(label_for(x)))
            return Lookup(label_for(old.label), follows, old.divisor)

        return self.replace(
            terms=tuple(map(axes_for, self.terms)),
            output=axes_for(self.output),
            lookups=tuple(map(lookup_for, self.lookups)),
            counters=tuple(map(label_for, self.counters)),
        )

    def shape_of(self, axes: Axes) -> tuple[int, ...]:
        return tuple(1 if label is None else self.extents[label] for label in axes)

    def broadcast_axes(self, shape: Sequence[int]) -> Axes:
        """Return the labels of an array that broadcasts to the result, and so lines up with its last axes."""
        last = self.output[len(self.output) - len(shape) :]
        return tuple(None if size == 1 else label for label, size in zip(last, shape))

    def spell(self, axes: Axes, operand: Operand | None = None) -> str:
        """Return a term as an equation has it. That of a view is its subscripts, as in `[c,2*i+k]`."""
        if operand and operand.window:
            names = ["0" if label is None else self.names[label] for label in axes]
            return f"[{','.join(x.spell(names.__getitem__) for x in operand.window.subscripts)}]"
        return spell([self.names[label] for label in axes if label is not None])

    def __str__(self) -> str:
        return f"{','.join(map(self.spell, self.terms, self.operands))}->{self.spell(self.output)}"


class Derivative(NamedTuple):
    """An op that computes a derivative of another, and what it reads.

    For an op of n operands, 0 to n - 1 stand for those, n for the cotangent or the tangent, n + 1 for the
    op's result, and n + 2 for the result of its `weights`.
    """

    op: Network
    reads: tuple[int, ...]


Op = TypeVar("Op", bound=Network)


def labels_of(axes: Axes) -> tuple[int, ...]:
    """Return the distinct labels, in order."""
    return tuple([label for label in dict.fromkeys(axes) if label is not None])
