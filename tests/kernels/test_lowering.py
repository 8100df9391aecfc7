"""The choice of kernel and tile, against measurements and against the hardware's limits."""

import random
from math import inf, prod
from statistics import geometric_mean, median

import pytest

from benchmarks.fit import left_out, shipped
from benchmarks.fit_data import grouped, timings
from benchmarks.fit_problems import can_be_fitted, default_regrets, planner_problem, regrets, tile_problems
from benchmarks.fit_search import errors, fit
from triton_einsum.planner.options import DEFAULT_KERNELS, KernelOptions
from triton_einsum.planner.steps.parts import least_scratch
from triton_einsum.triton_kernels.choice import LoweringContext
from triton_einsum.triton_kernels.gpu import DESCRIBED, HOPPER
from triton_einsum.triton_kernels.launch import RuntimeInt, Type, leaves
from triton_einsum.triton_kernels.lowering import candidates, choose, generic_choice, launches_for
from triton_einsum.triton_kernels.matmul.family import estimates
from triton_einsum.triton_kernels.modes import Digit, ScalarTensor
from triton_einsum.triton_kernels.product import product_of
from triton_einsum.triton_kernels.views import view

from ..support import LARGE, name_of, steps_of, suite

SUITES = {x["name"]: x for name in ("tccg", "ttc", "batch_matmul", "applied") for x in suite(name)}


def default(equation, shapes, dtype="float32", gpu=HOPPER, scratch=None):
    (step,) = steps_of(equation, shapes, dtype)
    choice = choose(step, gpu, DEFAULT_KERNELS, step.scratch_limit if scratch is None else scratch)
    return choice, launches_for(step, choice, gpu)


@pytest.fixture(scope="module")
def tile_fits():
    return [fit(problem) for problem in tile_problems() if can_be_fitted(problem)]


@pytest.mark.slow
def test_tile_rates_predict_the_cases_left_out_of_their_fit(tile_fits):
    refitted = errors(left_out(tile_fits))
    assert len(refitted) > 400 and geometric_mean(refitted) < 1.16
    assert geometric_mean(errors(shipped(tile_fits))) < 1.05 * geometric_mean(refitted)


@pytest.mark.parametrize("predict", [left_out, shipped])
def test_tile_rates_pick_a_tile_near_the_fastest(tile_fits, predict):
    ratios = regrets(predict(tile_fits)).values()
    assert len(ratios) > 100 and geometric_mean(ratios) < 1.03 and max(ratios) < 1.35


def test_default_tiles_are_near_the_best_measured():
    """The whole rule, on every step whose default was timed. The shipped values have seen these cases."""
    ratios = default_regrets().values()
    assert len(ratios) > 65 and geometric_mean(ratios) < 1.03 and max(ratios) < 1.2


@pytest.mark.slow
def test_the_planners_rates_predict_the_cases_left_out_of_their_fit():
    found = fit(planner_problem())
    for predicted in (found.left_out(), found.shipped()):
        ratios = [seconds / row.seconds for row, seconds in predicted.items()]
        assert len(ratios) > 150 and 0.85 < median(ratios) < 1.15
        assert sum(0.5 < ratio < 2 for ratio in ratios) > 0.85 * len(ratios)
    refitted = geometric_mean(errors(found.left_out()))
    assert refitted < 1.3 and geometric_mean(errors(found.shipped())) < 1.1 * refitted


def test_a_fit_does_not_see_the_cases_that_it_is_scored_on(tile_fits):
    assert all(len({row.fold for row in rows}) == 1 for rows in grouped(timings(), lambda x: x.case).values())
    honest = tile_fits[0]
    rows = [x._replace(seconds=9 * x.seconds) if x.fold == 0 else x for x in honest.problem.rows]
    spoiled = fit(honest.problem._replace(rows=rows))
    assert spoiled.by_fold[0] == honest.by_fold[0] and spoiled.by_fold[1] != honest.by_fold[1]


@pytest.mark.parametrize(
    ("name", "dtype", "wanted"),
    [
        ("ccsd_01", "float32", {"kernel": "matmul", "splits": 29}),
        ("df_k_build", "float64", {"splits": 33}),
        ("ccsd_08", "float32", {"kernel": "planes"}),
        ("af_triangle_out", "float32", {"pack": (True, True), "transposes_output": True}),
        ("radio_correlate", "complex64", {"kernel": "planes", "chunks": 2}),
        ("gate2_q28_far", "complex64", {"kernel": "apply"}),
        ("batched_3x3", "float64", {"kernel": "multiply_sum"}),
        ("fno_2d", "complex64", {"kernel": "warps"}),
        ("dg_gradient", "float64", {"kernel": "blend"}),
        ("fno_3d", "complex64", {"kernel": "lanes"}),
        ("df_j_rho", "float64", {"kernel": "multiply_sum", "pack": (False, True)}),
        ("ttc_00", "float32", {"tile": (64, 64, 1, 8, 1)}),
    ],
)
def test_hard_cases_get_their_remedy(name, dtype, wanted):
    choice, _ = default(SUITES[name]["equation"], SUITES[name]["shapes"], dtype)
    assert {key: getattr(choice, key) for key in wanted} == wanted


def contiguous_axes(equation, gpu, precision):
    """For the left and the right operand of a large float32 product, as the matmul loads them."""
    (step,) = steps_of(equation, [(4096, 4096)] * 2)
    launch = launches_for(
        step, choose(step, DESCRIBED[gpu], KernelOptions(precision), step.scratch_limit), DESCRIBED[gpu]
    ).launches[-1]
    return [
        next(name for name, axis in zip(names, views[0].axes[1:]) if axis.modes[0].stride == 1)
        for names, views in zip(("mk", "kn"), launch.arguments)
    ]


@pytest.mark.parametrize("equation", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ij"])
def test_each_float32_method_gets_the_layout_that_it_needs(equation):
    assert contiguous_axes(equation, "sm_90", "fast") == ["k", "k"]
    for graphics_card in ("sm_86", "sm_89", "sm_120"):
        assert contiguous_axes(equation, graphics_card, "full")[1] == "n"


def test_broadcast_batches_and_transposed_operands_cost_no_copy():
    for equation in ("bij,bjk->bik", "bji,bkj->bik", "bji,bjk->bki"):
        _, (launches, scratch) = default(equation, [(64, 512, 512), (1, 512, 512)], "float16")
        assert (len(launches), scratch) == (1, ())


@pytest.mark.parametrize("gpu", ["sm_80", "sm_89", "sm_90"])
def test_scratch_stays_within_its_bound(gpu):
    for case in [*suite("tccg"), *suite("applied")]:
        for step in steps_of(case["equation"], case["shapes"], case.get("dtype", "float32")):
            least = least_scratch(step) if step.parts else 0  # which a schedule always gives
            for most in (step.scratch_limit, max(least, step.traffic // 10), least):
                choice = choose(step, DESCRIBED[gpu], DEFAULT_KERNELS, most)
                assert sum(launches_for(step, choice, DESCRIBED[gpu]).scratch) <= most, case["name"]


@pytest.mark.parametrize("case", LARGE, ids=name_of)
def test_large_cases_have_legal_grids_and_wide_offsets(case):
    for step in steps_of(case["equation"], case["shapes"], case["dtypes"]):
        for launch in launches_for(
            step, choose(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit), HOPPER
        ).launches:
            assert 0 < launch.grid[0] < 2**31 and 0 < launch.grid[1] <= 65535
            wide = Type("int64") in [leaf for _, leaf in leaves(launch.arguments)]
            assert (
                wide == (case["name"] == "output-past-2-pow-31")
                or case["name"] == "planner-underreports-memory"
            )


@pytest.mark.parametrize("runs", [1, inf])
@pytest.mark.parametrize(
    ("equation", "shapes", "dtype"),
    [
        ("ik,jk->ij", [(190_000, 64)] * 2, "int8"),
        ("ik,jk,ijk->ij", [(3, 200), (10**10, 200), (3, 1, 200)], "bool"),
    ],
)
def test_no_way_to_run_a_huge_step_passes_the_largest_grid(equation, shapes, dtype, runs):
    for step in steps_of(equation, shapes, dtype):
        ways = (
            candidates(step, HOPPER, DEFAULT_KERNELS, 0)
            if runs == inf
            else [generic_choice(step, HOPPER, DEFAULT_KERNELS, 0, 0)]
        )
        for choice in ways:
            assert all(0 < x.grid[0] < 2**31 for x in launches_for(step, choice, HOPPER).launches), choice


@pytest.mark.parametrize("gpu", ["sm_100", "sm_120"])
@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_long_sum_with_a_fast_batch_fills_a_gpu_that_has_no_float64_dot(gpu, dtype):
    job = "ikb,kjb->ijb", [(16, 200_000, 16), (200_000, 16, 16)], dtype, DESCRIBED[gpu]
    choice, (launches, _) = default(*job)
    (main,) = (x for x in launches if x.name.startswith(choice.kernel))
    assert prod(main.grid) >= 0.95 * DESCRIBED[gpu].multiprocessors
    assert default(*job, scratch=0)[0].kernel == "blocked"


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype"),
    [
        ("ij->ji", [(50_000, 50_000)], "int8"),
        ("ij,jk->ik", [(50_000, 64), (64, 50_000)], "float16"),
        ("ji,jk->ik", [(40_000_000, 64), (40_000_000, 64)], "bfloat16"),
        ("ij,kj->ik", [(600_000_000, 2), (2, 2)], "complex64"),
        ("i->", [(2**32,)], "uint8"),
    ],
)
def test_each_kernel_widens_past_2_pow_31(equation, shapes, dtype):
    _, (launches, _) = default(equation, shapes, dtype)
    (main,) = (x for x in launches if not x.name.startswith(("pack", "pad", "combine")))
    assert Type("int64") in [leaf for _, leaf in leaves(main.arguments)]


def test_a_packed_operand_just_past_2_pow_31_is_widened():
    """Its rows are padded to another length than the other operand's."""
    choice, (launches, _) = default("ij,kj->ik", [(64, 33_816_577), (32, 33_816_577)], gpu=DESCRIBED["sm_86"])
    (main,) = (x for x in launches if x.name.startswith("matmul"))
    assert choice.pack == (True, True) and Type("int64") in [leaf for _, leaf in leaves(main.arguments)]


def test_division_by_multiplication_is_exact():
    rng = random.Random(0)
    for extent in [
        9,
        10,
        33,
        64,
        1000,
        4095,
        65537,
        2**29 + 1,
        *(rng.randrange(33, 2**29) for _ in range(200)),
    ]:
        mode = (
            view(ScalarTensor(0, "float32", {0: 3, 1: 1}), [[Digit(0, extent), Digit(1, 2)]]).axes[0].modes[0]
        )
        top = (2**31 - 1) // extent * extent
        assert mode.magic.value < 2**32
        for index in (0, extent - 1, extent, top - 1, top, 2**31 - 1):
            assert index * mode.magic.value >> 32 + mode.shift.value == index // extent


@pytest.mark.parametrize(
    ("equation", "dtype"),
    [
        ("ij,jk->ik", "float32"),
        ("ij,jk->ik", "float16"),
        ("abc->cba", "float32"),
        ("aib,ij->bja", "float64"),
        ("ij,j->i", "float32"),
    ],
)
def test_new_sizes_mostly_reuse_a_kernel(equation, dtype):
    rng, seen, hits = random.Random(0), set(), []
    terms = equation.partition("->")[0].split(",")
    for _ in range(60):
        top = 4000 if len(terms[0]) == 2 else 400
        extent = {label: rng.randrange(top // 4, top, rng.choice([1, 8])) for label in "abcijk"}
        launches = default(equation, [[extent[x] for x in term] for term in terms], dtype)[1].launches
        hits += [launch.variant() in seen for launch in launches]
        seen |= {launch.variant() for launch in launches}
    later = hits[len(hits) // 2 :]
    assert sum(later) > 0.6 * len(later)


def test_arguments_keep_the_shape_that_triton_3_6_needs():
    def check(value):
        inner = [x for x in value if isinstance(x, tuple)]
        assert len(inner) in (0, len(value)) or not isinstance(value[-1], tuple | RuntimeInt), value
        for item in inner:
            check(item)

    for name, dtype in (
        ("ccsd_08", "float32"),
        ("intensli_05", "float32"),
        ("attn_qk", "bfloat16"),
        ("ccsd_01", "float64"),
    ):
        (step,) = steps_of(SUITES[name]["equation"], SUITES[name]["shapes"], dtype)
        for choice in candidates(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit):
            for launch in launches_for(step, choice, HOPPER).launches:
                check(tuple(x for x in launch.arguments if isinstance(x, tuple)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("sizes", [(4096, 4096, 4096), (8192, 1024, 512), (1 << 20, 64, 64)])
def test_a_well_laid_product_takes_what_the_planner_expects(sizes, dtype):
    m, n, k = sizes
    (step,) = steps_of("ik,jk->ij", [(m, k), (n, k)], dtype)
    context = LoweringContext(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit, tuning=False)
    best = estimates(context, product_of(step))[0]
    chosen = HOPPER.target.launch_seconds + best.seconds
    assert chosen == pytest.approx(HOPPER.target.contraction_seconds(step), rel=0.35)
