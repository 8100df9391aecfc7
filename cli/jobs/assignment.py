"""`run --assignment`: the best score of a max or a min, and the index of each label that gives it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import inf, isnan
from pathlib import Path

from ...planner.dtypes import accumulator, is_integral
from ...planner.einsum_plan import cheapest_tree
from ...planner.errors import EinsumError
from ...planner.ir.expr import SEMIRINGS, product_expr
from ...planner.ir.ops import Contract
from ...planner.language.binding import expand
from ...planner.options import Options
from ...planner.ranges import Range
from ...planner.text import show_shape
from ...planner.transforms.pairwise import pairwise_graph
from ...runtime.arrays.blocks import Source
from ...runtime.arrays.dtypes import limits
from ...runtime.assignment import best_indices, best_score
from ...runtime.commits import transaction
from ...runtime.executor import plan_for
from ...runtime.semirings import require_finite_fit
from ..display.progress import note
from ..errors import CheckFailed
from ..files.names import STANDARD
from ..files.outputs import Destination, written
from ..files.targets import OutputTarget, check_access, check_apart, check_replaceable, require_json_name
from ..request import Request
from .destinations import check_outside_checkpoint
from .job import Job

_SELECTIVE = [name for name, semiring in SEMIRINGS.items() if semiring.plus in ("max", "min")]


def check_assignment_output(request: Request, options: Options, score: Destination) -> None:
    """Raise the errors of `--assignment` that need no input."""
    path = request.assignment
    assert path is not None
    if request.semiring not in _SELECTIVE:
        raise EinsumError(f"--assignment needs a max or a min; give --semiring {' or '.join(_SELECTIVE)}")
    check_access(path)
    require_json_name(path)
    check_replaceable(path)
    check_apart([OutputTarget(path), score.target])
    if path == score.path == STANDARD and not score.summary:
        raise EinsumError(
            "the score and the assignment would both go to standard output; give the score a -o"
        )
    if options.checkpoint:
        check_outside_checkpoint(Destination(path), options.checkpoint)


def with_traceback(job: Job) -> Job:
    """Return the job that also keeps every intermediate, from which the best indices are traced back."""
    network, options = job.equation.network, job.options
    if network.shape:
        raise EinsumError(
            f"--assignment needs a scalar result, and this one is {show_shape(job.equation.shape)}; "
            "end the equation with '->'"
        )
    if network.is_empty:
        raise EinsumError(
            f"there is no assignment, since {network.names[network.extents.index(0)]!r} has size 0"
        )
    if options.saved_plan:  # its path and its limit hold, but its slices were for other stages
        followed = plan_for(job.graph, options)
        tree, options = followed.only.tree, options._replace(memory_limit=followed.memory_limit)
    else:
        tree = cheapest_tree(network, options)
    return job._replace(
        graph=pairwise_graph(network, tree),
        options=options._replace(path=None, saved_plan=None),
        tree=tree,
        must_fit=False,  # `best_assignment` sees the score, and so needs no run of its own
    )


def best_assignment(job: Job, intermediates: Mapping[str, Source]) -> dict[str, int]:
    """Return each label's best index, in the order in which the labels were typed."""
    network, values = job.equation.network, {**job.sources, **intermediates}
    score = best_score(job.graph, values)
    _require_a_best(score, network)
    if network.out_dtype:
        require_finite_fit(network.semiring, network.out_dtype, Range(score, score))
    # The network has no label of size 1. The axes under an ellipsis are named [-1], [-2] and so on.
    ranked = zip(job.equation.parsed(job.request).inputs, (len(x.shape) for x in network.operands))
    labels = [label for term, rank in ranked for label in expand(term, rank - len(term) + 1)]
    return dict.fromkeys(labels, 0) | best_indices(job.graph, values)


def _require_a_best(score: float, network: Contract) -> None:
    """Fail where the best score does not tell one term from the others."""
    semiring, dtype = network.semiring, accumulator(network.dtype)
    if isnan(score):
        is_unclear, cause = True, "an operand has NaN, or a term has infinities that cancel"
    elif semiring.times == "multiply" and not is_integral(dtype):
        is_unclear = score < limits(dtype).smallest_normal or score == inf
        cause = "every term has a factor of 0, or " if score == 0 else ""
        cause += f"the products are past {dtype}'s range; give logarithms to max-plus"
    else:
        zero = product_expr(semiring, (), dtype).ops[-1].value
        is_unclear = score == zero and (zero != 0 or semiring.times == "multiply")  # unsigned has no -inf
        cause = "every term is forbidden"
    if is_unclear:
        note(f"there is no best assignment, so nothing was written: the best score is {score}, since {cause}")
        raise CheckFailed


@contextmanager
def writing_assignment(job: Job, indices: Mapping[str, int]) -> Iterator[None]:
    """Write the JSON now, and put it in place once the block has delivered the score.

    A signal meanwhile leaves both outputs or neither.
    """
    path = job.request.assignment
    assert path is not None
    with transaction(), written(path) as partial:
        try:
            Path(partial).write_text(f"{json.dumps(indices, ensure_ascii=False)}\n", encoding="utf-8")
        except BrokenPipeError:
            raise
        except OSError as error:  # with no errno, or the score's destination would take it for its own
            raise OSError(None, error.strerror, f"cannot write {path}") from error
        yield
