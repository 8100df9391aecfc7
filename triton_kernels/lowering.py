"""Choose a step's kernel, and lower the choice to launches.

Everything here is a pure function, so it is tested with no GPU, and no choice depends on what is compiled.
"""

from math import inf
from typing import NamedTuple

from ..planner.options import DEFAULT_KERNELS, KernelOptions
from ..planner.rounding import ceil_div
from ..planner.steps.contraction import Contraction
from ..planner.target import Costs, Target
from .builder import LaunchBuilder
from .choice import (
    GENERIC_SLOWDOWN,
    Choice,
    Excluded,
    KernelVerdict,
    LoweringContext,
    Timed,
    by_time,
    timed_in,
)
from .chunks import StepChunk, chunks_for, concatenated, moved, output_chunks
from .families import families_for, family_of
from .gpu import MOST_BLOCKS, Gpu
from .launch import LaunchList

COMPILE_SECONDS = 1.0  # for a step's kernels, side by side. One takes about this long on a fast core.
# The host takes about this long to queue a step, so a GPU that is done sooner only waits. Not measured.
_QUEUING_SECONDS = 8e-6
# A block writes a byte at least, so a step that fills more grids than this writes over 2 TiB and fits no GPU.
# `einsum plan` still describes such a step, and must not spend minutes on its chunks.
_MOST_GRIDS, _MOST_BYTES = 1024, 2 << 40


def default_choice(
    contraction: Contraction, gpu: Gpu, options: KernelOptions, scratch: int, runs: float
) -> Choice:
    """Return the choice for a step that is expected to run `runs` times in all.

    It is a generic kernel, unless those runs would save more than a specialised one takes to compile.
    """
    found = generic_choice(contraction, gpu, options, scratch, runs)
    return found or choose(contraction, gpu, options, scratch)


def choose(contraction: Contraction, gpu: Gpu, options: KernelOptions, scratch: int) -> Choice:
    """Return the best specialised choice that needs at most `scratch` bytes beside the step's tensors."""
    context = LoweringContext(contraction, gpu, options, scratch, tuning=False)
    return timed_in(_specialized_verdicts(context))[0].choice


def generic_choice(
    contraction: Contraction, gpu: Gpu, options: KernelOptions, scratch: int, runs: float
) -> Choice | None:
    """Return the best generic choice, or None if there is none or the step is worth specialising."""
    context = LoweringContext(contraction, gpu, options, scratch, tuning=False)
    found = [] if runs == inf else generic_choices(context)
    if not found:
        return None
    return None if pays_for_compile(_saved_seconds(contraction, gpu, found[0]), runs) else found[0].choice


def generic_choices(context: LoweringContext) -> list[Timed]:
    """Return the generic choices, the fastest first."""
    return by_time(timed_in(_generic_verdicts(context)))


def pays_for_compile(saved_seconds: float, runs: float) -> bool:
    return runs == inf or runs * saved_seconds > COMPILE_SECONDS


def _saved_seconds(contraction: Contraction, gpu: Gpu, generic: Timed) -> float:
    """Return what specialising would gain in one run, which may be negative."""
    # The planner's estimate leaves out TF32 and the cost of layouts, so it can miss the smallest gain.
    slowdown = 1 if generic.choice.kernel == "int8" else GENERIC_SLOWDOWN  # int8 has one set of kernels
    specialized = min(
        _without_int8(contraction, gpu).contraction_seconds(contraction), generic.seconds / slowdown
    )
    return generic.seconds - max(_QUEUING_SECONDS, specialized)


def estimate(contraction: Contraction, choice: Choice | None, gpu: Gpu) -> tuple[float, Costs]:
    """Return the seconds that a plan shows for a step with this choice, and their parts."""
    if choice and choice.kernel == "int8":
        from .int8.family import costs  # as the families are, it is imported only when it is needed

        found = costs(contraction, choice, gpu)
        return sum(found), found
    target = _without_int8(contraction, gpu)
    return target.contraction_seconds(contraction), target.costs(contraction)


def _without_int8(contraction: Contraction, gpu: Gpu) -> Target:
    """Return the rates of a step that does not run on `int8`, though the parts of a fused step may."""
    return gpu.target if contraction.parts else gpu.target._replace(int8_rate=0)


def _specialized_verdicts(context: LoweringContext) -> list[KernelVerdict]:
    """Ask the specialised families in turn, until one has a choice."""
    verdicts: list[KernelVerdict] = []
    for family in families_for(context.contraction):
        verdicts += family.choices(context)
        if timed_in(verdicts):
            break
    return verdicts


def _generic_verdicts(context: LoweringContext) -> list[KernelVerdict]:
    return [x for family in families_for(context.contraction, generic=True) for x in family.choices(context)]


def candidates(contraction: Contraction, gpu: Gpu, options: KernelOptions, scratch: int) -> list[Choice]:
    """Return the specialised choices that the autotuner should time, the default first."""
    context = LoweringContext(contraction, gpu, options, scratch, tuning=True)
    *preferred, fallback = families_for(contraction)
    found = [x.choice for family in preferred for x in timed_in(family.choices(context))]
    if not found:
        found = [x.choice for x in timed_in(fallback.choices(context))]
    elif family_of(found[0]).is_tuned_against_fallback:
        found.append(timed_in(fallback.choices(context))[0].choice)
    return list(dict.fromkeys([choose(contraction, gpu, options, scratch), *found]))


class Reasons(NamedTuple):
    """Why a step gets its choice, as the families themselves report it.

    For a float32 product that runs once, `chosen` is `generic[0].choice`, since compiling would not pay.
    """

    chosen: Choice
    generic: list[Timed]  # the fastest first; empty if no generic kernel can run the step
    specialized: list[Timed]  # the same, or the one choice of a family that has no estimates
    saved_seconds: float | None  # by specialising, in one run; None if there is no generic choice
    excluded: dict[str, str]  # why each other family or method had no choice, unless that is obvious


def reasons_for(step: Contraction, gpu: Gpu, options: KernelOptions, scratch: int, runs: float) -> Reasons:
    """Explain what `default_choice` returns for the same arguments."""
    context = LoweringContext(step, gpu, options, scratch, tuning=False)
    of_generic, of_specialized = _generic_verdicts(context), _specialized_verdicts(context)
    generic, specialized = by_time(timed_in(of_generic)), timed_in(of_specialized)
    exclusions = [x for x in (*of_specialized, *of_generic) if isinstance(x, Excluded)]
    chosen = default_choice(step, gpu, options, scratch, runs)
    return Reasons(
        chosen=chosen,
        generic=generic,
        specialized=[x for x in specialized if x.seconds < inf] or specialized[:1],
        saved_seconds=_saved_seconds(step, gpu, generic[0]) if generic else None,
        excluded={x.name: x.reason for x in exclusions if not x.is_obvious and x.name != chosen.kernel},
    )


def launches_for(contraction: Contraction, choice: Choice, gpu: Gpu) -> LaunchList:
    """Return the launches that carry out a choice.

    A step that needs more blocks than a grid holds is launched once for each chunk of its output.
    """
    if choice.channels_last:
        return _on_transposed_image(contraction, choice, gpu)
    if choice.chunks > 1:
        return _in_chunks(chunks_for(contraction, choice), choice, gpu)
    builder = LaunchBuilder(contraction)
    family_of(choice).lower(builder, contraction, choice, gpu)
    whole = builder.launch_list()
    grids = ceil_div(max((launch.grid[0] for launch in whole.launches), default=0), MOST_BLOCKS)
    fits_some_gpu = grids <= _MOST_GRIDS and contraction.traffic <= _MOST_BYTES
    if grids > 1 and fits_some_gpu and contraction.size(contraction.kept) > 1:
        return _in_chunks(output_chunks(contraction, grids), choice, gpu)
    return whole


def _on_transposed_image(contraction: Contraction, choice: Choice, gpu: Gpu) -> LaunchList:
    """Return the launches of a convolution's two steps. The copy is the last of the scratch buffers."""
    from .matmul.channels import channels_last  # as the families are, it is imported only when it is needed

    steps = channels_last(contraction)
    assert steps
    copying = launches_for(steps.copy, choose(steps.copy, gpu, DEFAULT_KERNELS, scratch=0), gpu).launches
    launches, scratch = launches_for(steps.product, choice._replace(channels_last=False), gpu)
    slot = len(contraction.tensors) + len(scratch)
    to_copy = [moved(x, {0: (steps.operand, -steps.source_offset), 1: (slot, 0)}) for x in copying]
    from_copy = [moved(x, {steps.operand: (slot, steps.copy_offset)}) for x in launches]
    return LaunchList((*to_copy, *from_copy), (*scratch, steps.bytes))


def _in_chunks(chunks: list[StepChunk], choice: Choice, gpu: Gpu) -> LaunchList:
    once = choice._replace(chunks=1)
    known = {x: launches_for(x, once, gpu) for x in {chunk.contraction for chunk in chunks}}  # most are alike
    return concatenated(chunks, [known[x.contraction] for x in chunks])
