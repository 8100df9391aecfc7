"""Build the `KernelView` through which a kernel addresses a `ScalarTensor`."""

from collections.abc import Collection, Sequence
from math import prod

from ..planner.dtypes import DTYPES, is_integral, itemsize
from ..planner.rounding import ceil_div
from .launch import NEGATE_ODD_COLUMNS, KernelView, Mode, Pointer, RuntimeInt, Type, ViewAxis, variable
from .modes import PAIR, Digit, Order, Run, ScalarTensor, runs, vector_width

INDEX_LIMIT = 2**31 - 2**16  # 32 bits, less room for a tile that reaches past the end
# Extents that are compiled in. They are few, so they make few variants, and they divide cheaply.
_CONSTANT_EXTENTS = (*range(9), 16, 32)


def scalar_type(dtype: str) -> Type:
    """Return a dtype as `tl.dtype` spells it: "fp32" for a float, but "int32" for an integer."""
    if dtype == "bool":
        return Type("int1")
    return Type(dtype if is_integral(dtype) else DTYPES[dtype].triton)


def pointer(tensor: ScalarTensor, width: int = 1) -> Pointer:
    """Return a pointer to a tensor's first element, which must be aligned to `width` scalars."""
    size = itemsize(tensor.dtype)
    return Pointer(tensor.slot, tensor.offset * size, "*" + DTYPES[tensor.dtype].triton, width * size)


def view(
    tensor: ScalarTensor,
    orders: Sequence[Order],
    unmasked: Collection[int] = (),
    clamped: Collection[int] = (),
) -> KernelView:
    """Return a view of a tensor with one axis for each order.

    `unmasked` numbers the axes whose index never passes their end, and `clamped` those where it does not
    matter which elements are loaded past it.
    """
    merged = [runs(tensor, order) for order in orders]
    fast, width = vector_width(tensor, merged)
    axes = [_axis(axis, width, i == fast, i in clamped) for i, axis in enumerate(merged)]
    for i in (*unmasked, *clamped):
        axes[i] = axes[i]._replace(size=0, masked=False)
    return KernelView(pointer(tensor, width), tuple(axes))


def numbers_view(
    tensor: ScalarTensor,
    orders: Sequence[Order],
    unmasked: Collection[int] = (),
    clamped: Collection[int] = (),
    conjugate: bool = False,
) -> KernelView:
    """Return a view for `fetch_numbers` and `put_numbers`. A complex tensor's last axis is its two parts."""
    if PAIR in tensor.strides:
        unmasked = [*unmasked, len(orders)]
        orders = [*orders, [Digit(PAIR, 2)]]
    return view(tensor, orders, unmasked, clamped)._replace(signs=NEGATE_ODD_COLUMNS if conjugate else 0)


def broadcast_along(full: KernelView, axes: Collection[int]) -> KernelView:
    """Drop those of these axes along which the tensor is constant, so that each value is loaded once.

    A dropped axis has no mask, so what lies past its end is not 0.
    """
    varies = [any(mode.stride != 0 for mode in axis.modes) for axis in full.axes]
    kept = [axis._replace(used=varies[i] or i not in axes) for i, axis in enumerate(full.axes)]
    return full._replace(axes=tuple(kept))


def _axis(axis: list[Run], width: int, fast: bool, clamped: bool) -> ViewAxis:
    """Return the axis that addresses these runs. Its sizes are passed at run time, to reuse the kernel."""
    size = prod([run.extent for run in axis])
    digits: list[tuple[int, RuntimeInt | int]] = [
        (extent, stride if stride in (0, 1) else variable(stride, width)) for extent, stride in axis
    ]
    # A division or a clamp hides from Triton that a vector is contiguous. A constant lowest digit of just
    # the vector's width shows it, whatever happens above.
    first = axis[0].extent
    hidden = first > width if len(axis) > 1 else clamped
    if fast and width > 1 and hidden:
        digits[:1] = [(width, 1), (first // width, width)]

    *lower, (top_extent, top_stride) = digits
    modes = [_divided_mode(extent, stride, size) for extent, stride in lower]
    modes.append(Mode(top_stride, variable(top_extent) if clamped else 0))
    end = 1 if size == 1 else variable(size, width if fast else 1)
    return ViewAxis(tuple(modes), end, masked=True, clamped=clamped)


def _divided_mode(extent: int, stride: RuntimeInt | int, axis_size: int) -> Mode:
    """Return a digit below the slowest, which the kernel divides out of the index."""
    if extent in _CONSTANT_EXTENTS or axis_size >= INDEX_LIMIT:
        return Mode(stride, extent)
    # Granlund and Montgomery's division by multiplication, exact for every index below 2**31.
    shift = (extent - 1).bit_length() - 1
    magic = RuntimeInt(ceil_div(1 << 32 + shift, extent), "u32", 1)
    return Mode(stride, variable(extent), magic, RuntimeInt(shift, "u32", 1), constant=False)
