"""The launches that sort a scatter's entries by position: see `Sort` in `planner/ir/indexing.py`."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.ir.expr import ExprBuilder, ScalarExpr
from ...planner.ir.indexing import POSITION_DTYPE
from ...planner.rounding import ceil_div
from ...planner.steps.contraction import Contraction, Strided
from ..builder import LaunchBuilder
from ..choice import Choice, KernelVerdict, LoweringContext, Tile, unestimated
from ..cumsum.family import CumulativeWork, add_cumulative_sum, choice_for
from ..elementwise.family import MapReduceWork, add_elementwise, operand_tensor
from ..elementwise.translate import OperandType
from ..gpu import Gpu
from ..launch import Launch, RuntimeInt, variable
from ..modes import ScalarTensor, scalars
from ..views import pointer

_DIGIT_BITS = 3  # as the kernels have it
_BLOCK = 1024  # entries, whose counts fit 16 bits. Not measured.
_WARPS = 4


class SortPass(NamedTuple):
    """One pass over the entries."""

    entries: RuntimeInt
    shift: RuntimeInt  # to the lowest bit of its digit
    block: int = _BLOCK


def choices(context: LoweringContext) -> list[KernelVerdict]:
    return unestimated([Choice("sort", Tile(_BLOCK, 1, 1, _WARPS))])


def lower(builder: LaunchBuilder, contraction: Contraction, choice: Choice, gpu: Gpu) -> None:
    target = scalars(contraction.output, len(contraction.operands))
    add_sort(builder, list(enumerate(contraction.operands)), target, contraction.kept, gpu)


def element_bits(entries: int) -> int:
    return (entries - 1).bit_length()


def add_sort(
    builder: LaunchBuilder,
    operands: Sequence[tuple[int, Strided]],
    target: ScalarTensor,
    modes: Sequence[int],
    gpu: Gpu,
) -> None:
    """Add the launches that write sorted entries to a dense target, whose layout numbers the elements.

    The operands, each with its slot, are the positions and then the counter of each of their axes.
    """
    count = builder.size(modes)
    extents = [x.lookups[0][0] for _, x in operands[len(operands) // 2 :]]
    shifts = range(element_bits(count), element_bits(count) + prod(extents).bit_length(), _DIGIT_BITS)
    spare = builder.scratch(POSITION_DTYPE, target.strides, count)
    # So that the last is the target.
    source, ordered = (spare, target) if len(shifts) % 2 else (target, spare)

    # The distance between two counters on one buffer numbers the elements, wherever that buffer lies.
    numbering = [ScalarTensor(target.slot, "uint8", strides, alignment=1) for strides in (target.strides, {})]
    types = [*(OperandType(x.dtype) for _, x in operands), *[OperandType(operands[-1][1].dtype)] * 2]
    tensors = [*(operand_tensor(x, slot) for slot, x in operands), *numbering]
    add_elementwise(
        builder, MapReduceWork(_entry_expr(extents, count), tensors, tuple(types), source, modes, ())
    )

    blocks = ceil_div(count, _BLOCK)
    cells = builder.new_mode(blocks << _DIGIT_BITS)
    counts = builder.dense(POSITION_DTYPE, [cells])
    ends = CumulativeWork(counts, counts, (), cells)
    for shift in shifts:
        sorting = SortPass(variable(count), variable(shift))
        given = pointer(source, width=source.alignment // itemsize(POSITION_DTYPE)), pointer(counts)
        builder.add(
            Launch("scatter.sort_kernel.count_digits", "sort_count", (blocks, 1), (*given, sorting), _WARPS)
        )
        add_cumulative_sum(builder, ends, choice_for(builder, ends, gpu, scratch=blocks), gpu)
        arguments = *given, pointer(ordered), sorting
        builder.add(
            Launch("scatter.sort_kernel.place_by_digit", "sort_place", (blocks, 1), arguments, _WARPS)
        )
        source, ordered = ordered, source


def _entry_expr(extents: Sequence[int], count: int) -> ScalarExpr:
    """Return the expression of an unsorted entry. Its last two counters differ by the element's number."""
    ops = ExprBuilder()

    def apply(function: str, *arguments: int) -> int:
        return ops.apply(function, POSITION_DTYPE, *arguments)

    def number(value: int) -> int:
        return ops.number(value, POSITION_DTYPE)

    flat, inside = number(0), ops.number(1, "bool")
    for axis, extent in enumerate(extents):
        position = apply("subtract", ops.read(axis, POSITION_DTYPE), ops.index(axis))
        flat = apply("add", apply("multiply", flat, number(extent)), position)
        for test in (apply("less_equal", number(0), position), apply("less", position, number(extent))):
            inside = ops.apply("bitwise_and", "bool", inside, test)
    position = apply("where", inside, flat, number(prod(extents)))
    element = apply("subtract", ops.index(len(extents)), ops.index(len(extents) + 1))
    return ops.expr(apply("add", apply("multiply", position, number(1 << element_bits(count))), element))
