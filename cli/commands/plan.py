"""`einsum plan`: shows, saves or emits a plan without running it."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from ...planner import saved
from ...planner.options import Options
from ...planner.plan import GraphPlan
from ...planner.program.planning import plan_phases
from ...planner.text import plural
from ...runtime.compile.versions import described_gpu
from ...runtime.executor import plan_for
from ...runtime.report.description import describe
from ...runtime.report.program import describe_program, plans_in_turn, program_table
from ...runtime.report.tables import plan_table
from ...triton_kernels.gpu import Gpu
from ..display import tree
from ..display.pictures import check_picture, save_picture
from ..display.progress import note
from ..files.outputs import check_writable, written
from ..files.targets import OutputTarget, check_apart, require_json_name
from ..jobs.job import Job, job_of_shapes
from ..options import FILE, TableCommand, options_from
from ..request import request_from


def _explain_and_emit(
    plans: list[tuple[GraphPlan, Options]], description: dict[str, Any], gpu: Gpu, given: dict[str, Any]
) -> None:
    """Add the fields of --explain and --emit, if they were given. Their modules load only then."""
    if given["explain"]:
        from ...runtime.report.explanation import explain_steps

        for step, explanation in zip(description["steps"], explain_steps(plans, gpu), strict=True):
            step["explanation"] = explanation
    if given["emit"]:
        from ..jobs.emit import emit_plans

        files = description["emitted"] = emit_plans(plans, gpu, given["emit"])
        note(f"wrote {plural(len(files), 'file')} for sm_{gpu.capability} to {given['emit']}")


def _show(description: dict[str, Any], texts: Callable[[], list[str]], given: dict[str, Any]) -> None:
    if given["as_json"]:
        click.echo(json.dumps(description))
        return
    click.echo("\n\n".join(texts()))
    if given["explain"]:
        from ...runtime.report.explanation import explanation_text

        click.echo(f"\n{explanation_text(description)}")


def _save(plan: dict[str, Any], name: str) -> None:
    with written(name) as path:
        Path(path).write_text(json.dumps(plan) + "\n")


def _plan_program(job: Job, gpu: Gpu, given: dict[str, Any]) -> None:
    compiled, options = job.program.compiled, job.options
    planned = plan_phases(compiled, options, None, plan_for)
    description = describe_program(compiled, planned, gpu, options)
    _explain_and_emit(plans_in_turn(compiled, planned, options), description, gpu, given)
    if given["save"]:
        from ...planner.program.saved import program_to_json

        _save(program_to_json(compiled, planned), given["save"])
    _show(description, lambda: [program_table(description)], given)


def _plan_equation(job: Job, gpu: Gpu, given: dict[str, Any]) -> None:
    plan = plan_for(job.graph, job.options)
    description = describe(plan.only, gpu, job.options)
    description["shape"] = list(job.equation.shape)
    _explain_and_emit([(plan, job.options)], description, gpu, given)
    if given["explain"]:
        from ...runtime.report.paths import compare_paths

        description["orders"] = compare_paths(plan.only, job.options)
    if given["save"]:
        _save(saved.to_json(plan), given["save"])
    if given["image"]:
        save_picture(given["image"], partial(tree.draw, tree.rows(plan.only, description)))
    _show(description, partial(_table_and_tree, plan, description), given)


def _table_and_tree(plan: GraphPlan, description: dict[str, Any]) -> list[str]:
    if len(plan.only.tree.pairs) <= 1:  # two operands have one contraction path, so their tree says nothing
        return [plan_table(description)]
    return [plan_table(description), tree.as_text(tree.rows(plan.only, description))]


@click.command(
    "plan", short_help="Show the steps, cost and memory of an einsum without running it.", cls=TableCommand
)
@click.argument("arguments", nargs=-1, type=FILE, metavar="EQUATION OPERAND...")
def command(**given: Any) -> None:
    """Plan EQUATION, or a program, from file headers or bare shapes. No element is read and no GPU is needed.

    An OPERAND is an input of `einsum run`, or a shape: 64x128, 64x128:float16, 64 or scalar.

    \b
    Examples:
      einsum plan 'ab,bc,cd->ad' 1000x50 50x1000 1000x20
      einsum plan 'pqrs,pi,qj,rk,sl->ijkl' 400x400x400x400 400x400 400x400 400x400 400x400 --memory-limit 8GiB
      einsum plan 'bij,bjk,kl->bil' a.npy b.npy c.npy --save plan.json
      einsum plan 'ij,jk->ik' 4096x4096 4096x4096 --specialize always --explain --emit kernels
      einsum plan 'y[i] = A[i,k] * x[k] + b[i]' A=4096x4096 x=4096 b=4096
    """
    request, save, image = request_from(given, writes=False), given["save"], given["image"]
    check_writable(save, image)
    require_json_name(save)
    check_apart(OutputTarget(path) for path in (save, image, given["emit"]) if path)
    if image:
        check_picture(image)
    with job_of_shapes(request, options_from(given)) as job:
        (_plan_program if request.is_program else _plan_equation)(job, described_gpu(given["gpu"]), given)
