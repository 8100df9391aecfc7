"""A chain of products on generic kernels, for a job that is too short to repay compiling a fused one."""

from ...planner.steps.contraction import Contraction
from ..choice import KernelVerdict, LoweringContext, Timed
from ..lowering import generic_choices
from .family import in_blocks
from .family import lower as lower  # as `KernelFamily` needs it


def choices(context: LoweringContext) -> list[KernelVerdict]:
    def choose_part(part: Contraction, room: int) -> Timed | None:
        return next(iter(generic_choices(context._replace(contraction=part, scratch=room))), None)

    return in_blocks(context, choose_part)
