"""Absorbing, and the orders that come from cuts."""

import random
from functools import partial
from importlib.util import find_spec

import pytest

from triton_einsum.planner.search.absorb import SimplifiedProblem
from triton_einsum.planner.search.greedy import eliminate, greedy
from triton_einsum.planner.search.problem import Problem
from triton_einsum.planner.search.rounds import start_of

from ..networks import binary, grid, named, random_terms

dissect, fronts = partial(start_of, "dissect"), partial(start_of, "fronts")


def is_an_order(tree):
    """Each node but the root is joined once, and after it is made."""
    joined = sorted(child for pair in tree.pairs for child in pair)
    return joined == list(range(tree.root)) and all(
        max(x) < node for node, x in zip(tree.internal_nodes, tree.pairs)
    )


def test_a_circuits_core_has_its_gates_of_two_qubits_at_most():
    bound = named("circuit_20q_depth12")
    simplified = SimplifiedProblem(Problem.of(bound, "flops"))
    assert 20 < len(simplified.problem.leaves) <= sum(len(term) == 4 for term in bound.terms)
    assert max(leaf.bit_count() for leaf in simplified.problem.leaves) == 4


def test_absorbing_makes_no_tensor_larger():
    """Each two of these matrices make a matrix, but two that share a short label make a larger one."""
    extents = [2, 50] * 4
    ring = [(i, (i + 1) % 8) for i in range(8)]
    simplified = SimplifiedProblem(Problem(ring, (), extents, "float32", "flops"))
    assert max(map(simplified.problem.size, simplified.problem.leaves)) < 101


@pytest.mark.parametrize("seed", range(30))
def test_a_cores_tree_costs_the_same_in_the_whole(seed):
    rng = random.Random(seed)
    simplified = SimplifiedProblem(Problem.of(binary(*random_terms(rng, 30)), "flops"))
    for search in (eliminate, dissect, fronts):
        tree = search(simplified.problem, rng)
        whole = simplified.expanded(tree)
        assert is_an_order(whole) and whole.leaf_count == 30
        assert whole.multiply_adds() == tree.multiply_adds() + simplified.absorbing_cost
        assert simplified.reduced(whole).pairs == tree.pairs
    assert is_an_order(simplified.reduced(greedy(whole.problem)))


@pytest.mark.parametrize("search", [dissect, fronts], ids=["dissect", "fronts"])
@pytest.mark.parametrize(
    ("terms", "output"),
    [
        ([()] * 9, ()),
        ([(0,)] * 9, (0,)),
        ([(i // 2,) for i in range(10)], ()),  # no two labels meet
        ([(i,) for i in range(9)], range(9)),
        ([(0, 1)] * 9, ()),
    ],
)
def test_networks_with_nothing_to_cut(search, terms, output):
    tree = search(Problem.of(binary(terms, output)), random.Random(0))
    assert is_an_order(tree) and tree.leaf_count == len(terms)


@pytest.mark.parametrize("search", [dissect, fronts], ids=["dissect", "fronts"])
@pytest.mark.skipif(not find_spec("pymetis"), reason="pymetis is not installed")
def test_cuts_beat_local_choices_on_a_kings_graph(search):
    problem = Problem.of(binary(grid(20, [(0, 1), (1, -1), (1, 0), (1, 1)])), "flops")

    def least(start):
        return min(start(problem, random.Random(seed)).multiply_adds() for seed in range(3))

    assert 4 * least(search) < least(eliminate)
