"""The `int8` family's choices as generic ones. They launch the same kernels."""

from ..choice import KernelVerdict, LoweringContext, Timed, timed_in
from . import family
from .family import lower

__all__ = ["choices", "lower"]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    found = timed_in(family.choices(context))  # the specialised family reports any reason
    return [Timed(seconds, choice._replace(generic=True)) for seconds, choice in found]
