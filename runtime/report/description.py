"""Describes a plan as plain data, which `einsum plan --json` prints and its table and tree are drawn from."""

from math import log10, prod
from typing import Any

from ...planner.dtypes import itemsize, real
from ...planner.einsum_plan import EinsumPlan, unsliced
from ...planner.ir.network import labels_of
from ...planner.memory.stage import Stage
from ...planner.options import Options
from ...planner.steps.contraction import Contraction
from ...planner.steps.int8_planes import int8_planes
from ...planner.steps.parts import main_part, separate_parts
from ...planner.steps.step import StageStep
from ...planner.target import real_products
from ...triton_kernels.choice import Choice
from ...triton_kernels.chunks import chunks_for
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.lowering import default_choice, estimate, launches_for
from ..schedule import LoweredStep, lower_stage
from .gpu_steps import StepKernels

_LARGEST_JSON_NUMBER = 10**300  # most readers of JSON take a number as a float


def _flops(points: int, operands: int, summed: bool, dtype: str) -> int:
    """Count a multiplication between each two operands, and an addition for each term of a sum.

    A point is one index of each label. A 10 x 20 by 20 x 30 product has 6000:

    >>> _flops(10 * 20 * 30, operands=2, summed=True, dtype="float32")
    12000
    """
    multiplications = max(0, operands - 1)
    additions = 1 if summed else 0
    return points * (multiplications + additions) * real_products(dtype)


def flops_of(step: Contraction) -> int:
    """Return a step's flops. A fused factor is not counted, since it is applied outside the inner loop."""
    if step.parts:
        return sum(flops_of(x.contraction) for x in separate_parts(step))
    if step.blend:
        return sum(map(flops_of, step.unblended()))
    if step.action:  # an addition for each element
        return 0 if step.action == "sort" else prod(step.matrix_sizes)
    if step.expr:  # each function counts as one, and so does each term of a reduction
        functions = sum(bool(op.arguments) and op.function not in ("cast", "gather") for op in step.expr.ops)
        return prod(step.extents) * (functions + bool(step.summed or step.addend))
    operands = min(2, len(step.operands))
    return _flops(prod(step.extents), operands, bool(step.summed or step.addend), step.output.dtype)


def sizes_of(step: Contraction) -> dict[str, int]:
    return dict(zip(("batch", "m", "n", "k"), (main_part(step) if step.parts else step).matrix_sizes))


def equation_of(stage: Stage, step: StageStep) -> str:
    op = stage.network if step.parts else step.member or stage.network
    spell, nodes = op.spell, stage.steps.nodes
    views = {node: stage.steps.inputs[node] for node in stage.windows}
    operands = list(zip(step.operands, stage.operands_of(step)))
    terms = [spell(x.axes, views.get(node)) for node, x in operands if node not in stage.steps.counters]
    inputs = ",".join(terms)
    if step.expr and not op.has_path:
        counters = [f"{'first' if x in step.lookups else 'index'}({op.names[x]})" for x in op.counters]
        inputs = step.expr.spell(terms, counters)
    elif step.action and not stage.network.is_scaled:
        inputs = f"{step.action}({inputs})"
    return f"{inputs}->{spell(nodes[step.output].axes)}"


def total_flops(plan: EinsumPlan) -> int:
    """Return a plan's flops. Slices at an edge are smaller, so each label counts by its mean slice."""
    total = 0
    for _, _, stage in plan.stages:
        for step, runs, contraction in zip(stage.order, stage.step_runs, stage.contractions()):
            labels = stage.labels(step)
            actual = 1  # points of the step's sliced labels
            padded = 1  # the same, if every slice were full
            for (label, chunk), count in zip(stage.slices, stage.counts):
                if label in labels:
                    padded *= chunk * count
                    actual *= stage.network.extents[label]
            total += flops_of(contraction) * runs * actual // padded
    return total


def describe(plan: EinsumPlan, gpu: Gpu, options: Options) -> dict[str, Any]:
    """Return the description of a plan, with the kernels and scratch that this GPU would get."""
    network = plan.network
    steps, peak = _steps(plan, gpu, options)
    flops = total_flops(plan)
    unsliced_flops = flops
    if plan.slices > 1:
        unsliced_flops = total_flops(unsliced(network, plan.epilogue, plan.tree))
    summed = len(labels_of(network.output)) < len(network.extents)
    naive = _flops(prod(network.extents), len(network.operands), summed, network.dtype)
    return {
        "equation": str(network),
        "shape": list(network.shape),
        "dtype": network.out_dtype or network.dtype,
        "flops": flops,
        "naive_flops": naive if naive < _LARGEST_JSON_NUMBER else None,
        "log10_saving": log10(naive) - log10(flops) if flops and naive else 0.0,
        "peak_bytes": peak,
        "disk_bytes": plan.disk_bytes,
        "memory_limit": plan.memory_limit,
        "path": [list(step) for step in plan.path],
        "slices": plan.slices,
        "overhead": flops / unsliced_flops if unsliced_flops else 1.0,
        "stages": [_stage(stage) for _, _, stage in plan.stages],
        "steps": steps,
    }


def _steps(plan: EinsumPlan, gpu: Gpu, options: Options) -> tuple[list[dict[str, Any]], int]:
    """Return each stage's steps in turn, as `Stage.order` has them, and the most bytes that any holds."""
    steps: list[dict[str, Any]] = []
    peak = 0
    known: dict[object, dict[str, Any]] = {}  # a large network repeats a few steps
    for number, (_, _, stage) in enumerate(plan.stages):
        for step in lower_stage(stage, plan.memory_limit, options).steps:
            key = step.contraction, step.scratch, step.expected_runs, step.grouped
            if key not in known:
                known[key] = _kernel_facts(step, gpu)
            peak = max(peak, step.live_bytes + known[key]["scratch_bytes"])
            place = {"stage": number, "runs": step.runs}
            steps.append({"equation": equation_of(stage, step.step), **known[key], **place})
    seconds = [step["runs"] * step["estimated_seconds"] for step in steps]
    total = sum(seconds)
    return [step | {"time_share": own / total} for step, own in zip(steps, seconds)], peak


def _kernel_facts(lowered: LoweredStep, gpu: Gpu) -> dict[str, Any]:
    """Describe a step's default kernels. The autotune cache has no say, so all machines print one plan."""
    step = lowered.contraction
    kernels = StepKernels.of(lowered, gpu, lambda step, *demands: default_choice(step, gpu, *demands))
    choice, scratch = kernels.choice, sum(kernels.launches.scratch)
    if choice is None:
        moved = step.traffic
    elif choice.chunks == 1 or choice.channels_last:
        moved = _moved_bytes(step, choice, scratch)
    else:  # each chunk fills the scratch again
        once = choice._replace(chunks=1)
        parts = [part for part, _ in chunks_for(step, choice)]
        moved = sum(_moved_bytes(x, once, sum(launches_for(x, once, gpu).scratch)) for x in parts)
    return {
        "kernel": kernels.family,
        "tile": kernels.tile,
        "specialized": kernels.is_specialized,
        **sizes_of(step),
        "dtype": step.output.dtype,
        "flops": flops_of(step),
        "bytes": step.traffic,
        "moved_bytes": moved,
        "scratch_bytes": scratch,
        "estimated_seconds": estimate(step, choice, gpu)[0],
    }


def _moved_bytes(step: Contraction, choice: Choice, scratch: int) -> int:
    """Return the bytes that one run of a step reads and writes.

    Scratch holds packed operands, an output to transpose or split-K's partial sums. Each is written, then
    read.
    """
    if choice.kernel == "int8":  # it fills its scratch many times
        planes, (a, b, output) = int8_planes(step), (*step.operands[:2], step.output)
        reals = [step.bytes_of(x) // itemsize(real(x.dtype)) for x in (a, b, output)]
        return step.traffic + planes.operand_traffic * sum(reals[:2]) + planes.output_traffic * reals[2]
    moved = step.traffic + 2 * scratch
    if choice.kernel == "planes":  # it scans both operands for their rows' scales before it packs them
        moved += sum(map(step.bytes_of, step.operands[:2]))
    return moved


def _stage(stage: Stage) -> dict[str, Any]:
    network, sizes = stage.network, stage.sizes
    return {
        "sliced": [
            {
                "label": network.names[label],
                "chunk": chunk,
                "count": count,
                "summed": label not in network.output,
            }
            for (label, chunk), count in zip(stage.slices, stage.counts)
        ],
        "read_bytes": sum(stage.runs(node) * sizes[node] for node in stage.used_inputs),
        "written_bytes": stage.bytes_of(stage.steps.result, network.extents),
    }
