"""A convolution on a copy of its image that has the channels last.

Tensor cores load their terms in aligned vectors, and windows that are one element apart cannot all be
aligned. Along the channels they can. The copy is no larger than the image, unlike an unfolded one.
"""

from math import gcd
from typing import NamedTuple

from ...planner.dtypes import itemsize
from ...planner.steps.contraction import Contraction, Strided, alignment_of, dense_strides

_LEAST_CHANNELS = 8  # which fill the widest load in a half type


class ChannelsLast(NamedTuple):
    """A convolution as two steps: the copy of an image, and the product that reads that copy."""

    operand: int  # which is the image
    copy: Contraction
    product: Contraction
    # Where a window runs backwards, the bytes from the lowest address to the operand's first element.
    source_offset: int
    copy_offset: int  # the same in the copy

    @property
    def bytes(self) -> int:
        return self.copy.bytes_of(self.copy.output)


class _ImageAxis(NamedTuple):
    """An axis of the stored image, with the modes that move along it, as i and a do in `x[i+a]`."""

    modes: list[int]
    stride: int
    size: int


def channels_last(step: Contraction) -> ChannelsLast | None:
    """Return the two steps, if an operand's windows slide along its fastest axis and it has channels."""
    for index, image in enumerate(step.operands[:2]):
        axes = _axes_of(step, image) if step.overlaps(image) else []
        channels = [i for i, x in enumerate(axes) if len(x.modes) == 1 and x.modes[0] in step.summed]
        channel = max(channels, key=lambda i: axes[i].size, default=None)
        if channel is not None and axes[channel].size >= _LEAST_CHANNELS and len(axes[0].modes) > 1:
            return _with_copy(step, index, axes, channel)
    return None


def _axes_of(step: Contraction, image: Strided) -> list[_ImageAxis]:
    """Return the image's axes, fastest first. A mode that starts within an axis slides along it."""
    axes: list[_ImageAxis] = []
    for stride, mode in sorted((abs(x), mode) for mode, x in enumerate(image.strides) if x):
        span = (step.extents[mode] - 1) * stride
        if axes and stride < axes[-1].size * axes[-1].stride:
            modes, unit, size = axes.pop()
            axes.append(
                _ImageAxis(
                    [*modes, mode], gcd(unit, stride), ((size - 1) * unit + span) // gcd(unit, stride) + 1
                )
            )
        else:
            axes.append(_ImageAxis([mode], stride, step.extents[mode]))
    return axes


def _with_copy(step: Contraction, index: int, axes: list[_ImageAxis], channel: int) -> ChannelsLast:
    image, sizes = step.operands[index], tuple(x.size for x in axes)
    dense = dense_strides(sizes, [channel, *(i for i in range(len(axes)) if i != channel)])
    moved = {mode: image.strides[mode] // x.stride * dense[i] for i, x in enumerate(axes) for mode in x.modes}
    strides = tuple(moved.get(mode, 0) for mode in range(len(step.extents)))
    source_offset, copy_offset = (
        itemsize(image.dtype) * sum(-x * (n - 1) for x, n in zip(own, step.extents) if x < 0)
        for own in (image.strides, strides)
    )
    source = Strided(
        image.dtype, tuple(x.stride for x in axes), alignment=gcd(image.alignment, source_offset)
    )
    copy = Contraction(
        sizes, (source,), Strided(image.dtype, tuple(dense[i] for i in range(len(axes)))), step.compute
    )
    operands = list(step.operands)
    operands[index] = image._replace(strides=strides, alignment=alignment_of(copy_offset))
    product = step._replace(operands=tuple(operands))
    return ChannelsLast(index, copy.merged(), product.merged(), source_offset, copy_offset)
