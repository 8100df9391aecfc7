"""Jobs that need size to fail, jobs in slices, and the edges of buffers."""

from math import inf

import pytest

from triton_einsum.planner.einsum_plan import plan_einsum
from triton_einsum.planner.errors import DeviceError
from triton_einsum.planner.options import Options
from triton_einsum.triton_kernels.choice import Choice, Tile

from ..kernels.map_reduce_steps import Job, assert_job, expr_of, run_step
from ..support import LARGE, assert_einsum, name_of, network, run_on, sample, samples, some
from .jobs import error_of_case, launch_without_data, run_with_a_short_output, with_small_grids
from .machine import REAL_GPU, simulator_only

# The simulator runs these in full within seconds.
QUICK = {"batch-past-65536", "planner-gives-up", "float32-sum-stalls"}


@pytest.mark.parametrize("case", [x for x in LARGE if REAL_GPU or x["name"] in QUICK], ids=name_of)
@pytest.mark.parametrize("specialize", ["auto", "always"])
def test_large_case(gpu, case, specialize):
    assert gpu.call(error_of_case, case, specialize) < (1e-6 if case["dtypes"][0] == "float32" else 1e-13)


@simulator_only
@pytest.mark.parametrize("case", LARGE, ids=name_of)
@pytest.mark.parametrize("runs", [1, inf])
def test_sampled_blocks_of_a_large_case_stay_in_their_buffers(simulator, case, runs):
    """The simulator fails the call at an illegal address. The last block, which reaches farthest, is run."""
    sampling = simulator(blocks=3)
    sampling.call(launch_without_data, case, runs)
    assert sampling.launched


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype", "specialize"),
    [
        ("ik,jk->ij", [(70, 64), (45, 64)], "int8", "never"),
        ("abcdefghijklmno->onmlkjihgfedcba", [(2,) * 15], "float32", "never"),
        ("bik,bkj->bij", [(7, 40, 64), (7, 64, 50)], "float32", "never"),
        *some(
            [
                ("ik,k->i", [(100, 300), (300,)], "complex64", "always"),
                ("abc->cba", [(100, 3, 130)], "int16", "always"),
                ("bik,bkj->bij", [(7, 40, 64), (7, 64, 50)], "float16", "always"),
                ("bpi,bij->bpj", [(5, 1100, 3), (5, 3, 3)], "float32", "always"),
                ("ik,kj->ij", [(300, 20), (20, 200)], "int32", "always"),
            ],
            every=5,
        ),
    ],
)
def test_a_step_with_more_blocks_than_a_grid_holds(gpu, equation, shapes, dtype, specialize):
    arrays = samples(shapes, dtype)
    assert_einsum(
        gpu.call(with_small_grids, 3, run_on, equation, arrays, specialize=specialize), equation, arrays
    )
    assert len(gpu.launched) > 1 and max(x.grid[0] for x in gpu.launched) <= 3


def test_the_parts_of_a_grid_keep_the_rule_and_add_the_addend_once(gpu):
    job = Job("ik,k->i", expr_of("sum(a - b)", "float32"), samples([(75, 37), (37,)]), addend=sample((75,)))
    choice = Choice("elementwise", Tile(8, 1, 16, 4))
    assert_job(gpu.call(with_small_grids, 3, run_step, *job.arguments(), choice), job)
    assert len(gpu.launched) > 1 and max(x.grid[0] for x in gpu.launched) <= 3


@simulator_only
def test_the_last_blocks_of_an_output_past_the_largest_grid_stay_in_their_buffers(simulator):
    case = {"equation": "ik,jk->ij", "shapes": [(190_000, 31)] * 2, "dtypes": "int8"}  # too short for int8
    sampling = simulator(blocks=3)
    sampling.call(launch_without_data, case, 0)
    assert sum(x.grid[0] for x in sampling.launched) >= 2**31


@simulator_only
def test_an_overrun_of_one_byte_shows(gpu):
    arrays = samples([(5, 3), (3,)])
    with pytest.raises(DeviceError, match="write of 4 bytes at offset 16 of an allocation of 19 bytes"):
        gpu.call(run_with_a_short_output, "ij,j->i", arrays, output_bytes=20)
    assert_einsum(gpu.on_base_set("ij,j->i", arrays), "ij,j->i", arrays)


@pytest.mark.parametrize(
    ("equation", "shapes", "dtype", "limit"),
    [
        ("ik,kj->ij", [(40, 1000), (1000, 24)], "float32", 100_000),
        ("ik,kj->ij", [(300, 40), (40, 200)], "float16", 60_000),
        ("ij,jk,kl->il", [(130, 70), (70, 90), (90, 50)], "float64", 80_000),
        ("bij,bj->i", [(30, 50, 21), (30, 21)], "complex64", 50_000),
        ("abc->cab", [(37, 50, 21)], "int16", 30_000),
    ],
)
def test_slices(gpu, equation, shapes, dtype, limit):
    arrays = samples(shapes, dtype)
    assert plan_einsum(network(equation, shapes, dtype), Options(memory_limit=limit)).slices > 2
    assert_einsum(gpu.on_base_set(equation, arrays, memory_limit=limit), equation, arrays)
    if REAL_GPU or dtype in ("float32", "int16"):
        assert_einsum(gpu.einsum(equation, arrays, memory_limit=limit), equation, arrays)
