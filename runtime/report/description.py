"""A plan as plain data: what `einsum plan --json` prints, and what its table and tree are drawn from."""

from math import log10, prod
from typing import Any

from ...planner.cost import real_products
from ...planner.language.network import labels_of
from ...planner.memory.stage import Stage
from ...planner.plan import Plan, unsliced
from ...planner.search.tree import Tree
from ...planner.steps.contraction import Contraction
from ...planner.steps.step import Step
from ...triton_kernels.gpu import Gpu
from ...triton_kernels.lowering import choose, family_of, schedule
from ..execute.instructions import contractions


def _flops(points: int, operands: int, summed: bool, dtype: str) -> int:
    """A multiplication between each two operands, and an addition for each term of a sum."""
    return points * (max(0, operands - 1) + summed) * real_products(dtype)


def flops_of(step: Contraction) -> int:
    """A fused factor counts for nothing: it is applied outside the inner loop."""
    operands = min(2, len(step.operands))
    return _flops(prod(step.extents), operands, bool(step.summed or step.addend), step.output.dtype)


def sizes_of(step: Contraction) -> dict[str, int]:
    if len(step.operands) < 2:
        return {"batch": 1, "m": step.size(step.kept), "n": 1, "k": step.size(step.summed)}
    return dict(zip(("batch", "m", "n", "k"), map(step.size, step.groups)))


def equation_of(stage: Stage, step: Step) -> str:
    spell, nodes = stage.network.spell, stage.steps.nodes
    return f"{','.join(spell(nodes[x].axes) for x in step.operands)}->{spell(nodes[step.output].axes)}"


def _runs(stage: Stage) -> list[int]:
    opening, body = len(stage.steps.opening), len(stage.steps.body)
    in_body = range(opening, opening + body)
    return [stage.runs(step.output) if i in in_body else stage.blocks for i, step in enumerate(stage.order)]


def total_flops(plan: Plan) -> int:
    """Slices at an edge are smaller, so this goes by each label's mean slice."""
    total = 0
    for _, _, stage in plan.stages:
        for step, runs, (contraction, _) in zip(stage.order, _runs(stage), contractions(stage, None)):
            labels, full, whole = stage.labels(step), 1, 1
            for (label, chunk), count in zip(stage.slices, stage.counts):
                if label in labels:
                    full, whole = full * chunk * count, whole * stage.network.extents[label]
            total += flops_of(contraction) * runs * whole // full
    return total


def describe(plan: Plan, gpu: Gpu, precision: str = "full") -> dict[str, Any]:
    """Kernels and scratch are those that this GPU would get."""
    network, steps, peak = plan.network, [], 0
    known: dict[tuple[Contraction, int], tuple[str, str, int]] = {}
    for number, (_, _, stage) in enumerate(plan.stages):
        found = zip(stage.order, _runs(stage), stage.live_bytes, contractions(stage, plan.memory_limit))
        for step, runs, live, (contraction, room) in found:
            if (contraction, room) not in known:
                known[contraction, room] = _kernel(contraction, gpu, precision, room)
            kernel, tile, scratch = known[contraction, room]
            peak = max(peak, live + scratch)
            steps.append(
                {
                    "equation": equation_of(stage, step),
                    "kernel": kernel,
                    "tile": tile,
                    **sizes_of(contraction),
                    "dtype": contraction.output.dtype,
                    "flops": flops_of(contraction),
                    "bytes": contraction.traffic,
                    "scratch_bytes": scratch,
                    "stage": number,
                    "runs": runs,
                }
            )
    flops = total_flops(plan)
    unsliced_flops = (
        total_flops(unsliced(network, Tree.of(network, plan.pairs))) if plan.slices > 1 else flops
    )
    summed = len(labels_of(network.output)) < len(network.extents)
    naive = _flops(prod(network.extents), len(network.operands), summed, network.dtype)
    return {
        "equation": str(network),
        "shape": list(network.shape),
        "dtype": network.dtype,
        "flops": flops,
        "naive_flops": naive if naive < 10**300 else None,
        "log10_saving": log10(naive) - log10(flops) if flops and naive else 0.0,
        "peak_bytes": peak,
        "memory_limit": plan.memory_limit,
        "path": [list(step) for step in plan.path],
        "slices": plan.slices,
        "overhead": flops / unsliced_flops if unsliced_flops else 1.0,
        "stages": [_stage(stage) for _, _, stage in plan.stages],
        "steps": steps,
    }


def _kernel(step: Contraction, gpu: Gpu, precision: str, room: int) -> tuple[str, str, int]:
    if 0 in step.extents or prod(step.extents) >= 2**63:
        return "none", "", 0
    choice = choose(step, gpu, precision, room)
    return family_of(choice).name, str(choice), sum(schedule(step, choice, gpu).scratch)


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
