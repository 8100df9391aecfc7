"""The `int8` family's choices as generic ones. They launch the same kernels."""

from ...planner.dtypes import is_integral
from ..base import sum as generic_sum
from ..choice import KernelVerdict, LoweringContext, Timed, timed_in
from . import family
from .family import lower

__all__ = ["choices", "lower"]


def choices(context: LoweringContext) -> list[KernelVerdict]:
    native = context.gpu.target.native_seconds(context.contraction)
    if is_integral(context.contraction.compute):  # whose only other generic kernel is far slower than that
        native = min([x.seconds for x in timed_in(generic_sum.choices(context))], default=native)
    return [
        x._replace(choice=x.choice._replace(generic=True))
        if isinstance(x, Timed)
        else x._replace(is_obvious=True)  # the specialised family reports the same reason
        for x in family.choices_against(native, context)
    ]
