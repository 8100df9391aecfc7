"""The steps of `--strip-exponent`, which keep their tensors within a float's range.

A tensor's value is `elements * 2**exponent`, so rescaling changes no digit. The exponent is stored:

- for an intermediate, in a *trailer* after its last element: an int64 exponent, and then an int64 that a
  device may use as it likes. An input has none, and is never changed;
- for an accumulator or a result, in each element: a `scaled` dtype, whose exponent has `BIAS` added. So
  checkpoints and clusters move them as plain arrays, and each block of a result has its own exponent.
"""

from math import log10
from typing import NamedTuple

from ..dtypes import accumulator, is_complex, itemsize, real, scaled
from ..ir.network import Network, labels_of
from ..rounding import round_up
from .contraction import ALIGNMENT, Contraction, Strided, dense_strides
from .step import Draft, StageStep, StageSteps, StageTensor, lay_out

# With this added, an exponent is positive and fits int32: the longest equation has 500,000 operands, of at
# most 1,075 each. A tensor with no finite element but 0 has the exponent -BIAS, so zeroed memory is a 0 whose
# exponent loses to that of any addend. Checkpoints store exponents with this bias.
BIAS = 1 << 30
LOG10_2 = log10(2)

# The actions of a `ScanStep`.
ADD = "add"  # add an intermediate or a scaled array to a scaled array
LARGEST = "largest"  # reduce a scaled array to its largest biased binary exponent, an int32
DECIMAL = "decimal"  # convert that maximum to a decimal exponent, a float64
DIVIDE = "divide"  # divide a scaled array by 10**exponent

TRAILER_BYTES = 16  # two int64


class ExponentWindow(NamedTuple):
    """A range of binary exponents. A tensor is rescaled only when its largest magnitude leaves the range."""

    low: int
    high: int

    @property
    def middle(self) -> int:
        return (self.low + self.high) // 2


# Four operands at the top leave float32 room for 2^63 terms. A pair also leaves room for 3xTF32's scaling.
# The bottom is nearer to 1, since a product of operands that lie there loses range for its small elements.
WINDOWS = {"float32": ExponentWindow(-8, 16), "float64": ExponentWindow(-64, 128)}


class ScaledProduct(NamedTuple):
    """A contraction of inputs and intermediates, into an intermediate. It takes the contraction's addresses.

    Here an input in float16, of which every other element is read, meets an intermediate:

    >>> operands = Strided("float16", (2,)), Strided("float32", (1,))
    >>> product = ScaledProduct(Contraction((5,), operands, Strided("float32", (0,)), "float32"), inputs=(0,))
    >>> product.copy_of(0)
    Strided(dtype='float32', strides=(1,), conjugate=False, alignment=16, lookups=())
    >>> product.trailer(operands[1])  # bytes after its address
    32
    """

    contraction: Contraction
    inputs: tuple[int, ...]  # the operands that have no trailer, and so are scaled in a copy

    @property
    def window(self) -> ExponentWindow:
        return WINDOWS[self.contraction.compute]

    @property
    def growth(self) -> int:
        """The g for which `abs(sum) < 2**g * product of the operands' largest real or imaginary parts`.

        Each complex factor can double the larger part.
        """
        contraction = self.contraction
        terms = contraction.size(contraction.summed)
        return terms.bit_length() + sum(is_complex(x.dtype) for x in contraction.operands[1:])

    def trailer(self, tensor: Strided) -> int:
        """Return the offset of a tensor's trailer, in bytes."""
        return trailer_offset(self.contraction.bytes_of(tensor))

    def scalars(self, tensor: Strided) -> int:
        """Return how many real numbers a tensor holds."""
        return self.contraction.bytes_of(tensor) // itemsize(real(tensor.dtype))

    def copy_of(self, index: int) -> Strided:
        """Return the layout of an operand's scaled copy: dense, and in the type that it is multiplied in."""
        extents, operand = self.contraction.extents, self.contraction.operands[index]
        modes = [mode for mode, stride in enumerate(operand.strides) if stride]
        dense = dense_strides(extents, sorted(modes, key=lambda mode: abs(operand.strides[mode])))
        strides = tuple(dense.get(mode, 0) for mode in range(len(extents)))
        return Strided(working_dtype(operand.dtype, self.contraction.compute), strides, operand.conjugate)

    def on_copies(self) -> Contraction:
        """Return the contraction that reads the scaled copy of each input."""
        operands = self.contraction.operands
        copied = [self.copy_of(i) if i in self.inputs else x for i, x in enumerate(operands)]
        return self.contraction._replace(operands=tuple(copied))


class ScanStep(NamedTuple):
    """One pass over dense arrays whose elements are in the same order.

    It takes the addresses of the source, of the exponent for `DIVIDE`, of the target if it `accumulates`, and
    of the target.
    """

    action: str  # ADD, LARGEST, DECIMAL or DIVIDE
    elements: int  # of the source
    source: str  # its dtype
    target: str
    accumulates: bool  # whether the target's old value takes part


ScaledStep = ScaledProduct | ScanStep


def trailer_offset(size: int) -> int:
    """Return the offset of the trailer that follows `size` bytes of elements."""
    return round_up(size, ALIGNMENT)


def working_dtype(dtype: str, compute: str) -> str:
    """Return the dtype of an input's scaled copy, in a step or a network that computes in `compute`."""
    part = real(accumulator(compute))
    return f"complex{16 * itemsize(part)}" if is_complex(dtype) else part


def narrows(dtype: str, compute: str) -> bool:
    """Return whether an input has a wider range than its copy, and so must be scaled before the cast."""
    return real(dtype) == "float64" and real(compute) != "float64"


def with_trailer(size: int) -> int:
    """Return the bytes of an intermediate whose elements take `size` bytes."""
    return trailer_offset(size) + TRAILER_BYTES


def copy_bytes(size: int, dtype: str, compute: str) -> int:
    """Return the bytes that scaling an input of `size` bytes takes. One that `narrows` is gathered first."""
    copy = size // itemsize(dtype) * itemsize(working_dtype(dtype, compute))
    return copy + size if narrows(dtype, compute) else copy


def contract_steps(draft: Draft, root: int, accumulator_dtype: str | None) -> StageSteps:
    """Return the steps of a `ScaledContract`, from a draft that has the tree's steps.

    The `scale` is applied to each slice before it is accumulated, since the accumulator has no trailer.
    """
    network = draft.network
    axes, dtype = labels_of(network.output), accumulator(network.dtype)
    becomes_complex = is_complex(dtype) and not is_complex(draft.nodes[root].dtype)
    if not network.is_empty and (draft.scale is not None or becomes_complex):
        root = draft.add_step([root] if draft.scale is None else [root, draft.scale], axes, dtype)
    lay_out(draft, root, StageTensor(axes, dtype))
    body = [StageStep(tuple(operands), node) for node, operands in draft.operands_of.items()]

    prologue, epilogue = [], []
    accumulated = result = draft.add_node(StageTensor(network.output, network.result.dtype))
    if accumulator_dtype and scaled(accumulator_dtype) != network.result.dtype:
        accumulated = draft.add_node(StageTensor(axes, scaled(accumulator_dtype)))
        epilogue.append(StageStep((accumulated,), result, action=ADD))
    if accumulator_dtype:
        prologue.append(StageStep((), accumulated))
    body.append(
        StageStep((root,), accumulated, addend=accumulated if accumulator_dtype else None, action=ADD)
    )
    inputs, nodes = tuple(draft.inputs), tuple(draft.nodes)
    return StageSteps(inputs, nodes, tuple(prologue), tuple(body), tuple(epilogue), accumulated, result)


def exponent_steps(network: Network) -> StageSteps:
    """Return the steps of a `LargestExponent`."""
    values, accumulated, result = range(3)
    nodes = (
        StageTensor(network.terms[0], network.operands[0].dtype),
        StageTensor((), "int32"),
        StageTensor((), network.dtype),
    )
    prologue = StageStep((), accumulated)
    body = StageStep((values,), accumulated, addend=accumulated, action=LARGEST)
    epilogue = StageStep((accumulated,), result, action=DECIMAL)
    return StageSteps(network.operands, nodes, (prologue,), (body,), (epilogue,), accumulated, result)


def mantissa_steps(network: Network) -> StageSteps:
    """Return the steps of a `Mantissa`."""
    values, exponent, result = range(3)
    inputs = [StageTensor(term, x.dtype) for term, x in zip(network.terms, network.operands)]
    nodes = *inputs, StageTensor(network.output, network.dtype)
    body = StageStep((values, exponent), result, action=DIVIDE)
    return StageSteps(network.operands, nodes, (), (body,), (), result, result)
