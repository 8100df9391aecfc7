"""A contraction to launches. Both halves are pure functions, so they are tested with no GPU."""

from collections.abc import Callable
from typing import NamedTuple

from ..planner.steps.contraction import Contraction
from .choice import Choice, Demand
from .gate import launches as gate
from .gpu import Gpu
from .launch import Schedule
from .matmul import family as matmul
from .reduce import launches as reduce
from .rounds import parts_of, shifted
from .transpose import launches as transpose
from .views import Builder


class Family(NamedTuple):
    """Kernels that run one kind of step. Each family has a folder."""

    name: str  # as `einsum plan` and `einsum profile` show it
    kernels: tuple[str, ...]  # its values of `Choice.kernel`
    choices: Callable[[Demand], list[Choice]]  # the best first, and none for a step that is not of its kind
    lower: Callable[[Builder, Contraction, Choice, Gpu], None]  # adds a choice's launches to the builder


# A step goes to the first that has a choice for it.
SPECIALISTS = (
    Family("transpose", ("transpose",), transpose.choices, transpose.lower),
    Family("apply", ("apply",), gate.choices, gate.lower),
    Family("matmul", ("matmul", "planes", "tma", "lanes"), matmul.choices, matmul.lower),
)
GENERALIST = Family("multiply_sum", ("multiply_sum",), reduce.choices, reduce.lower)
FAMILIES = (*SPECIALISTS, GENERALIST)


def family_of(choice: Choice) -> Family:
    return next(family for family in FAMILIES if choice.kernel in family.kernels)


def choose(contraction: Contraction, gpu: Gpu, precision: str, scratch: int) -> Choice:
    """The default way to run a step with at most `scratch` bytes beside its tensors."""
    demand = Demand(contraction, gpu, precision, scratch, tuning=False)
    return next(choice for family in FAMILIES for choice in family.choices(demand))


def candidates(contraction: Contraction, gpu: Gpu, precision: str, scratch: int) -> list[Choice]:
    """The ways that are worth timing, the default first."""
    demand = Demand(contraction, gpu, precision, scratch, tuning=True)
    found = [choice for family in SPECIALISTS for choice in family.choices(demand)] or GENERALIST.choices(
        demand
    )
    return list(dict.fromkeys([choose(contraction, gpu, precision, scratch), *found]))


def schedule(contraction: Contraction, choice: Choice, gpu: Gpu) -> Schedule:
    if choice.rounds > 1:
        parts = parts_of(contraction, choice.rounds)
        each = [(schedule(part, choice._replace(rounds=1), gpu), offsets) for part, offsets in parts]
        launches = tuple(shifted(launch, offsets) for x, offsets in each for launch in x.launches)
        first, _ = each[0]  # no later part is larger
        return Schedule(launches, first.scratch)
    builder = Builder(contraction)
    family_of(choice).lower(builder, contraction, choice, gpu)
    return builder.schedule()
