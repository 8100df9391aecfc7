"""The `int8` family's choices as generic ones. They launch the same kernels."""

from ..choice import KernelVerdict, LoweringContext, Timed
from . import family
from .family import lower

__all__ = ["choices", "lower"]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    return [
        x._replace(choice=x.choice._replace(generic=True))
        if isinstance(x, Timed)
        else x._replace(is_obvious=True)  # the specialised family reports the same reason
        for x in family.choices(context)
    ]
