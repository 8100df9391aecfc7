"""What a graph is planned as. `tests/runtime/execute/test_graphs.py` checks the values."""

import itertools

import pytest

from triton_einsum.planner.einsum_plan import TooLarge
from triton_einsum.planner.options import Options
from triton_einsum.planner.plan import make_plan

from ..support import gradient_graph, network


def chain(count, side=16, dtype="float32"):
    labels = [chr(0x4E00 + i) for i in range(count + 1)]
    equation = ",".join(a + b for a, b in itertools.pairwise(labels)) + f"->{labels[0]}{labels[-1]}"
    return network(equation, [(side, side)] * count, dtype)


def gradients(bound, wrt=None):
    return gradient_graph(bound, wrt or range(len(bound.operands)), bound.result)


def pairwise_steps(plan):
    return sum(len(step.operands) - 1 for x in plan.stages for step in x.stage.steps.body)


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64", "int32"])
@pytest.mark.parametrize("count", [2, 3, 8, 300])
def test_all_gradients_take_two_steps_for_each_pair(count, dtype):
    plan = make_plan(gradients(chain(count, dtype=dtype)), Options(effort="none"))
    intermediates = count - 2  # the result itself is not computed
    assert pairwise_steps(plan) == intermediates + 2 * (count - 1)
    assert plan.kept >= {x.makes for x in plan.stages} - set(plan.graph.outputs)


def test_a_lone_gradient_is_one_einsum():
    plan = make_plan(gradients(chain(8), [3]), Options())
    assert len(plan.parts) == 1 and pairwise_steps(plan) == 7


def test_halves_are_multiplied_as_halves_into_a_wide_intermediate():
    first = make_plan(gradients(chain(3, dtype="float16")), Options()).stages[0].stage
    step = first.contraction(first.order[0], first.extents, {})
    assert (step.compute, step.output.dtype) == ("float16", "float32")


def test_what_the_limit_cannot_keep_is_computed_again():
    graph, matrix = gradients(chain(5)), 16 * 16 * 4
    plans = [make_plan(graph, Options(memory_limit=matrices * matrix)) for matrices in (3, 8, 12)]
    assert [len(plan.activations["result"].nodes) if plan.activations else 0 for plan in plans] == [0, 2, 3]
    assert all(plan.peak_bytes <= plan.memory_limit for plan in plans)


def test_checkpoints_and_clusters_keep_nothing_on_the_device():
    plan = make_plan(gradients(chain(4)), Options(), in_files=True)
    assert not plan.kept and pairwise_steps(plan) == 2 + 2 * 3


def test_the_least_limit_suits_every_gradient():
    graph = gradients(
        network("a,abc,b,c->", [(3,), (3, 4, 5), (4,), (5,)], ["int8", "float64", "int8", "int8"])
    )
    with pytest.raises(TooLarge) as refusal:
        make_plan(graph, Options(memory_limit=8))
    least = refusal.value.least
    assert make_plan(graph, Options(memory_limit=least)).peak_bytes <= least
