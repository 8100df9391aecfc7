"""`plan --explain`, and the width of all that `plan` prints."""

import json
import random
import re
import shlex
import sys
from itertools import pairwise
from math import hypot

import pytest
from click.testing import CliRunner

from triton_einsum.cli.commands.plan import command
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.runtime.compile import versions
from triton_einsum.runtime.report.tables import columns
from triton_einsum.triton_kernels.choice import GENERIC_SLOWDOWN, LoweringContext, timed_in
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.matmul.family import estimates
from triton_einsum.triton_kernels.product import product_of

from ..support import ROOT, Shell, random_einsum, steps_of, suite

IDEOGRAPHS = [chr(0x4E00 + i) for i in range(61)]
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMN"
JOBS = {
    "chain": "ab,bc,cd->ad 1000x50 50x1000 1000x20",
    "sliced": "pqrs,pi,qj,rk,sl->ijkl 400x400x400x400 400x400 400x400 400x400 400x400 --memory-limit 8GiB",
    "summed slices": "ik,kj->ij 64x900000 900000x64 --memory-limit 8MiB --scale 2",
    "tiny": "ab,bc,cd,de,ef->af 3x4 4x5 5x3 3x4 4x2",
    "semiring": "ik,kj->ij 500x600 600x700 --semiring min-plus",
    "empty": "ij,jk 0x3 3x2",
    "huge": "bij,bjk->bik 999999999x999999999x999999999 999999999x999999999x999999999",
    "many labels": f"{LETTERS},{LETTERS[::-1]}->{LETTERS[::2]} " + f"{'x'.join('2' * 40)} " * 2,
    "deep": ",".join([*map("".join, pairwise(IDEOGRAPHS)), IDEOGRAPHS[-1]]) + " 900x900" * 60 + " 900",
    "program": "'a_long_name_for_a_state[i] = exp(S[i,k] * 2 + tanh(S[k,i])) * a_long_name_for_a_state[k]' "
    "S=64000x64000 a_long_name_for_a_state=64000 --repeat 100000",
    "sliced program": "'y[i,j] = exp(A[i,k]) * B[k,j]' A=9000x9000 B=9000x9000 --memory-limit 200MiB",
}


def printed(*arguments):
    done = CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def explained(*arguments):
    return json.loads(printed(*arguments, "--explain", "--json"))


def spelled(shapes):
    return ["x".join(map(str, shape)) or "scalar" for shape in shapes]


def assert_explains(step):
    why = step["explanation"]
    arithmetic, memory, launch = why["seconds"].values()
    if launch == HOPPER.target.launch_seconds:
        assert step["estimated_seconds"] == pytest.approx(launch + hypot(arithmetic, memory))
    assert why["seconds"][why["bound"]] == max(arithmetic, memory, launch)
    assert (
        max(arithmetic, memory, launch) <= step["estimated_seconds"] <= arithmetic + memory + launch + 1e-12
    )
    assert bool(why["launches"]) == (step["kernel"] != "none")
    if step["kernel"] not in ("tiny", "none"):
        chosen, *rivals = (x for x in why["candidates"] if x["specialized"] == step["specialized"])
        assert chosen["chosen"] and (chosen["kernel"], chosen["tile"]) == (step["kernel"], step["tile"])
        assert all(x["estimated_seconds"] >= chosen["estimated_seconds"] and not x["chosen"] for x in rivals)


@pytest.mark.parametrize("name", JOBS)
def test_it_fits_80_columns_and_only_adds_fields(name):
    arguments = shlex.split(JOBS[name])
    text, plan = printed(*arguments, "--explain"), explained(*arguments)
    assert not [line for line in text.splitlines() if columns(line) > 80]
    assert "estimates" in text and len(re.findall(r"^step \d+  ", text, re.MULTILINE)) == len(plan["steps"])
    table = text.partition("\n\n")[0]
    for step in plan["steps"]:
        assert step["tile"] in table and step["equation"][:30] in table
        assert_explains(step)
        del step["explanation"]
    plan.pop("orders", None)
    assert plan == json.loads(printed(*arguments, "--json"))


def test_a_deep_tree_goes_on_below_and_loses_no_step():
    path = json.dumps([[29, 30], *([i, i + 1] for i in range(28, -1, -1))])
    equation = ",".join([*map("".join, pairwise(LETTERS[:31])), LETTERS[30]])
    text = printed(equation, *["9x9"] * 30, "9", "--path", path)
    assert text.count("continued below") == 2
    assert sorted(map(int, re.findall(r"  step (\d+)  \d+%", text))) == list(range(1, 31))


@pytest.mark.parametrize("specialize", ["auto", "always"])
def test_the_chosen_candidate_is_the_tables(specialize):
    for case in suite("applied"):
        options = "--dtype", case.get("dtype", "float32"), "--specialize", specialize
        for step in explained(case["equation"], *spelled(case["shapes"]), *options)["steps"]:
            assert_explains(step)


def test_the_estimates_are_the_choosers():
    (step,) = steps_of("ij,jk->ik", [(4096, 4096)] * 2)
    timed = timed_in(
        estimates(LoweringContext(step, HOPPER, DEFAULT_KERNELS, step.scratch_limit, False), product_of(step))
    )
    why = explained("ij,jk->ik", "4096x4096", "4096x4096")["steps"][0]["explanation"]
    listed = [(x["estimated_seconds"], x["tile"]) for x in why["candidates"] if x["specialized"]]
    assert listed == [(seconds, str(choice)) for seconds, choice in timed]
    assert why["bound"] == "arithmetic" and "would save" in why["reason"] and "tf32" in why["excluded"]


def test_what_bounds_a_step():
    jobs = {"memory": ("ij,j", "9000x9000", "9000"), "launch": ("ij,jk", "8x8", "8x8")}
    for bound, job in jobs.items():
        assert explained(*job)["steps"][0]["explanation"]["bound"] == bound


@pytest.mark.parametrize("specialize", ["never", "always"])
def test_launches_move_the_bytes_of_the_table(specialize):
    (step,) = explained("ikc,jkc->ijc", *["512x512x128:float16"] * 2, "--specialize", specialize)["steps"]
    launches = step["explanation"]["launches"]
    assert [x["bytes"] >> 20 for x in launches] == [128, 128, 192, 128]  # two packs, a product and a relay
    assert sum(x["bytes"] for x in launches) == step["moved_bytes"]


@pytest.mark.parametrize("minimize", ["time", "flops", "size"])
def test_no_order_beats_the_one_that_the_search_found(minimize):
    for seed in range(15):
        equation, shapes = random_einsum(random.Random(seed), operands=(3, 5), sizes=(2, 9, 40, 300))
        orders = explained("--minimize", minimize, f" {equation}", *spelled(shapes))["orders"]
        chosen, *others = orders["candidates"]
        assert orders["count"] == {3: 3, 4: 15, 5: 105}[len(shapes)]
        assert all(x["cost"] >= chosen["cost"] * (1 - 1e-9) for x in others)


def test_a_runner_up_can_be_given_as_the_path():
    job = *JOBS["chain"].split(), "--minimize", "flops"
    best, second, _ = explained(*job)["orders"]["candidates"]
    plan = explained(*job, "--path", json.dumps(second["path"]))
    assert (best["cost"], second["cost"]) == pytest.approx((2e6, 7e7)) and plan["flops"] == 14e7
    assert plan["orders"]["candidates"][1]["path"] == best["path"]


def test_a_plain_plan_loads_none_of_it(tmp_path):
    shell = Shell(tmp_path, [sys.executable, "-X", "importtime", "-m", "triton_einsum"])
    imported = shell("plan", *JOBS["chain"].split()).stderr
    assert "report.tables" in imported and not re.search(r"explanation|reasons|orders|\.emit", imported)


@pytest.mark.parametrize(("path", "count"), [("docs/planning.md", 2), ("README.md", 1)])
def test_the_docs_show_what_is_printed(path, count):
    page = (ROOT / path).read_text()
    shown = re.findall(r"```console\n\$ einsum plan (.*?)\n(.*?)```", page, re.DOTALL)
    assert len(shown) == count
    for arguments, output in shown:
        assert printed(*shlex.split(arguments)) == output


def test_a_step_with_no_launch_is_given_no_time():
    section = printed("ij,jk", "0x3", "3x2", "--explain").split("\n\n")[-1]
    assert section == "step 1  ->ik\n  kind         nothing to launch: it has no elements\n"


def test_a_faster_kernel_that_would_save_nothing_is_explained():
    why = explained("ij,jk", "64x64:bfloat16", "64x64:bfloat16")["steps"][0]["explanation"]
    fastest = min(why["candidates"], key=lambda x: x["estimated_seconds"])
    assert fastest["specialized"] and "ends before the next launch can be queued" in why["reason"]


@pytest.mark.parametrize(("release", "kernel"), [((3, 6), "multiply_sum"), ((3, 8), "matmul")])
def test_a_named_gpu_has_the_installed_triton(monkeypatch, release, kernel):
    monkeypatch.setattr(versions, "triton_release", lambda: release)
    (step,) = explained("ij,jk->ik", "4096x4096:float64", "4096x24:float64", "--gpu", "sm_100")["steps"]
    why = step["explanation"]
    assert step["kernel"] == kernel
    assert ("needs Triton 3.8" in why["excluded"].get("matmul", "")) == (kernel != "matmul")
    # The step's time is that of a specialised kernel of the family that this GPU really gets.
    (chosen,) = [x for x in why["candidates"] if x["chosen"]]
    specialized = chosen["estimated_seconds"] - why["saved_seconds"]
    assert specialized == pytest.approx(
        min(step["estimated_seconds"], chosen["estimated_seconds"] / GENERIC_SLOWDOWN)
    )
    assert ("blocked" in {x["kernel"] for x in why["candidates"]}) == (kernel != "matmul")
