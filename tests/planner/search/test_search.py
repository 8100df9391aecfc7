import random
from itertools import combinations, product
from math import prod
from statistics import geometric_mean

import opt_einsum
import pytest

from triton_einsum import EinsumError
from triton_einsum.planner.einsum_plan import plan_einsum
from triton_einsum.planner.options import Options
from triton_einsum.planner.search import rounds
from triton_einsum.planner.search.path import from_path, to_path
from triton_einsum.planner.target import H200, kernel_for_shape

from ...support import NETWORKS, name_of, network, steps_of
from ..networks import binary, spelled


def every_path(count):
    if count == 1:
        yield []
    for pair in combinations(range(count), 2):
        yield from ([pair, *rest] for rest in every_path(count - 1))


def cost_of(bound, path, minimize):
    """Counted from sets of labels, with none of the search's own code."""

    def size(labels):
        return prod(bound.extents[x] for x in labels)

    live, output, costs = [set(term) - {None} for term in bound.terms], set(bound.output), []
    live = [term & output.union(*live[:i], *live[i + 1 :]) for i, term in enumerate(live)]
    room = [0] * len(live)  # the factors that the step which made each tensor can still take
    for i, j in path:
        b, a = live.pop(j), live.pop(i)
        b_room, a_room = room.pop(j), room.pop(i)
        live.append((a | b) & output.union(*live))
        batch, *sides = map(size, (a & b & live[-1], a - b, b - a, a & b - live[-1]))
        seconds = H200.step_seconds(batch, *sides, "float32")
        room.append(0 if kernel_for_shape(*sides, "float32") == "apply" else 2)
        for spare, scaled, factor in ((a_room, a, b), (b_room, b, a)):
            if spare and factor <= scaled == live[-1] and H200.memory_seconds(4 * size(factor)) < seconds:
                seconds, room[-1] = H200.memory_seconds(4 * size(factor)), spare - 1
        costs.append({"flops": size(a | b), "size": size(live[-1]), "time": seconds}[minimize])
    return max(costs[:-1]) if minimize == "size" else sum(costs)


@pytest.mark.parametrize("minimize", ["time", "flops", "size"])
@pytest.mark.parametrize("seed", range(25))
def test_exact_search_equals_brute_force(seed, minimize):
    rng = random.Random(seed)
    extent = {label: rng.choice([2, 3, 17, 64, 300]) for label in "abcdefg"}
    terms = ["".join(rng.sample(list(extent), rng.randint(1, 3))) for _ in range(rng.randint(3, 5))]
    output = "".join(x for x in extent if x in "".join(terms) and rng.random() < 0.3)
    bound = network(f"{','.join(terms)}->{output}", [[extent[x] for x in term] for term in terms])
    best = min(cost_of(bound, path, minimize) for path in every_path(len(terms)))
    assert cost_of(bound, plan_einsum(bound, Options(minimize)).path, minimize) == pytest.approx(best)


def test_a_scaling_waits_for_the_step_that_can_take_it():
    """Scaling the small operand first would spread it over `r`, to the size of the result."""
    shapes = [(20000, 2, 2), (16, 20000, 64), (16, 64, 2, 2), (20000, 2, 2)]
    small, last = steps_of("rij,srf,sfjk,rkl->srfil", shapes, "complex128")
    assert len(last.operands) == 3 and small.traffic < last.traffic / 100


@pytest.mark.parametrize("target", [H200, H200._replace(most_factors=0), H200._replace(most_factors=1)])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ik,kj,ij->ij", [(4096, 64), (64, 4096), (4096, 4096)]),
        ("ik,kj,ij->ij", [(1 << 20, 4), (4, 4), (1 << 20, 4)]),  # `apply` takes no factor
        ("ik,kj,ij,ij,ij,ij->ij", [(4096, 64), (64, 4096)] + [(4096, 4096)] * 4),
    ],
)
def test_the_search_counts_on_no_fusion_that_the_kernels_lack(equation, shapes, target):
    plan = plan_einsum(network(equation, shapes), Options(), target=target)
    stage = plan.stages[0].stage
    steps = [x for step in stage.order for x in step.parts or [step]]  # a chain is fused after the search
    assert max(len(x.operands) for x in steps) <= 2 + target.most_factors
    as_built = sum(target.contraction_seconds(stage.contraction(x, stage.extents, {})) for x in steps)
    assert as_built == pytest.approx(plan.tree.score().objective, rel=0.1)


def ratio_to_best(case, **options):
    bound = network(case["equation"], case["shapes"])
    return (
        cost_of(bound, plan_einsum(bound, Options("flops", **options)).path, "flops")
        / 10 ** case["best_log10_macs"]
    )


@pytest.mark.parametrize("case", [x for x in NETWORKS if len(x["shapes"]) <= 8], ids=name_of)
def test_small_networks_are_optimal(case):
    assert ratio_to_best(case) < 1.001


@pytest.mark.slow
def test_large_networks_are_near_the_best_known():
    assert geometric_mean(ratio_to_best(x) for x in NETWORKS if 40 < len(x["shapes"]) <= 200) < 1.5


def test_seed_and_effort_decide_the_plan():
    (case,) = (x for x in NETWORKS if x["name"] == "reg3_50_d3")
    bound = network(case["equation"], case["shapes"])
    paths = [plan_einsum(bound, Options(seed=seed)).path for seed in (1, 1, 2)]
    assert paths[0] == paths[1] != paths[2]
    assert ratio_to_best(case, effort="medium") < 1.05 < ratio_to_best(case, effort="none")


def lattice(rows, columns):
    """A term for each site, and a label for each bond."""
    bonds = {}
    return [
        [
            bonds.setdefault((r + y, c + x), len(bonds))
            for y, x in ((r - 1, c), (r + 1, c), (r, c - 1), (r, c + 1))
            if 0 <= y < rows and 0 <= x < columns
        ]
        for r in range(rows)
        for c in range(columns)
    ]


@pytest.mark.parametrize("sides", [(21, 21), (20, 13), (22, 9)])
def test_the_least_size_of_a_lattice_is_that_of_a_sweep(sides):
    terms = lattice(*sides)
    by_rows = ((0, 1), *((0, last) for last in range(len(terms) - 2, 0, -1)))
    swept = plan_einsum(binary(terms), Options(path=by_rows)).peak_bytes
    random.Random(0).shuffle(terms)
    assert plan_einsum(binary(terms), Options("size")).peak_bytes <= 1.5 * swept


def test_a_search_is_no_longer_than_it_could_be_worth(monkeypatch):
    sweeps, anneal = [], rounds.anneal
    monkeypatch.setattr(rounds, "anneal", lambda x, n, *a, **b: sweeps.append(n) or anneal(x, n, *a, **b))
    terms = [[3 * site + side, 3 * site + 2, 3 * site + 3 + side] for site in range(60) for side in (0, 1)]

    def spent(bond, effort="auto"):
        sweeps.clear()
        bound = network(spelled(terms), [(bond, 2, bond)] * len(terms))
        path = plan_einsum(bound, Options(effort=effort)).path
        return sum(sweeps), cost_of(bound, path, "flops")

    (cheap, flops), (asked, least_flops) = spent(16), spent(16, "low")
    assert 10 * cheap < min(asked, spent(2048)[0]) and flops < 1.2 * least_flops


def test_a_small_costly_network_costs_about_the_same_from_every_seed():
    """Two layers of a lattice with cut corners. They share the outer bonds, and each site's own label."""
    sites = [(r, c) for r in range(5) for c in range(6) if abs(r - 2) + min(abs(c - 2), abs(c - 3)) <= 2][
        1:-1
    ]
    labels, terms = {}, []
    for layer, (r, c) in product((0, 1), sites):
        around = (r - 1, c), (r, c - 1), (r + 1, c), (r, c + 1)
        own = [(r, c), *((layer * ((y, x) in sites), r + y, c + x) for y, x in around)]
        terms.append([labels.setdefault(x, len(labels)) for x in own])
    bound = network(spelled(terms), [(2, 10, 10, 10, 10)] * len(terms))
    costs = [cost_of(bound, plan_einsum(bound, Options("flops", seed=x)).path, "flops") for x in range(3)]
    assert max(costs) <= 3 * min(costs)


def test_thousands_of_operands():
    count = 3000
    chain = ",".join(chr(0x4E00 + i) + chr(0x4E01 + i) for i in range(count))
    for equation, shape in ((chain, (3, 3)), (",".join("i" * count) + "->i", (3,))):
        bound = network(equation, [shape] * count)
        plan = plan_einsum(bound, Options("flops", effort="none"))
        assert len(plan.path) == count - 1 and plan.peak_bytes < 1.1 * 4 * prod(shape) * count


def test_paths_are_those_of_opt_einsum():
    (case,) = (x for x in NETWORKS if x["name"] == "reg4_mixed_12")
    path, info = opt_einsum.contract_path(case["equation"], *map(tuple, case["shapes"]), shapes=True)
    bound = network(case["equation"], case["shapes"])
    plan = plan_einsum(bound, Options(path=path))
    assert plan.path == [tuple(sorted(step)) for step in path]
    assert 2 * cost_of(bound, plan.path, "flops") == pytest.approx(float(info.opt_cost), rel=0.01)


def test_steps_of_one_or_many_operands_become_pairs():
    assert to_path(from_path(["einsum_path", (1,), (0, 1, 3), (0, 1)], 4)) == [(0, 2), (0, 2), (0, 1)]


@pytest.mark.parametrize("path", [[[0, 3]], [[0, 0], [0, 1]], [[0, 1]], "01", [[0, "1"], [0, 1]], [[]]])
def test_bad_paths(path):
    with pytest.raises(EinsumError, match="path"):
        from_path(path, 3)
