"""The benchmarks' own checks, their means, and the way from a results file to the docs."""

import json
import shutil
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

from benchmarks import files, kernels, report
from benchmarks.cases import cases_of
from benchmarks.hardware.results import Results
from benchmarks.kernel_figures import TARGETS, groups_of
from benchmarks.kernel_timing import KernelTimer, allowed_error, plan_of
from triton_einsum.runtime.devices.cpu.device import CpuDevice


def made_up(gpu="A GPU", small=False, tests="first", **parts):
    described = {"name": gpu, "capability": 90}
    setting = {"gpu": described, "cores": 2, "versions": {"triton": "3.6.0"}, "code": "0", "small": small}
    return Results(setting, tests, "abc123", {"cuTENSOR": "not installed"}, parts)


def row(speedup, right=True):
    return {"outcome": "passed" if right else "failed", "right": right, "torch": {"speedup": speedup}}


KERNELS = {
    "tccg float32 ccsd_00": row(32),
    "tccg float32 ccsd_01": row(0.5),
    "tccg float32 ccsd_02": row(1000, right=False),
}


def test_means_leave_out_wrong_results_and_stand_beside_the_targets():
    (group,) = groups_of(KERNELS)
    assert group.cells_with_targets()[:5] == [
        "tccg float32",
        "2 of 24",
        "4.00x < 4.30x",
        "0.50x < 1.40x",
        "? 2.20x",
    ]


def test_each_case_has_a_title_a_group_and_a_small_form():
    titles = [case.title for case in cases_of()]
    assert len(set(titles)) == len(titles) and all(title.startswith(tuple(TARGETS)) for title in titles)
    assert all(any(title.startswith(group) for title in titles) for group in TARGETS)
    assert all(plan_of(case).peak_bytes < 1 << 23 for case in cases_of(small=True))


@pytest.mark.slow
def test_the_kernel_benchmark_alone(tmp_path):
    arguments = ["batch_matmul", "--only=b2-m32", "--device=cpu", "--repeats=1", f"--out={tmp_path}"]
    assert CliRunner().invoke(kernels.main, arguments, catch_exceptions=False).exit_code == 0
    figures = json.loads((tmp_path / "kernels.json").read_text())
    (case,) = figures["cases"].values()
    assert case["right"] and case["torch"]["speedup"] > 0 and "torch" in figures["versions"]
    assert (tmp_path / "kernels.png").stat().st_size


@pytest.mark.parametrize("fault", ["writes nothing", "reads one operand twice"])
def test_a_wrong_kernel_is_not_right(fault):
    class Faulty(CpuDevice):
        def prepare(self, *step):
            kernel_fn = super().prepare(*step)
            return lambda at: None if fault == "writes nothing" else kernel_fn([at[0], at[0], at[2]])

    case = cases_of(["square"])[0]._replace(shapes=[(16, 16)] * 2)
    assert KernelTimer(CpuDevice(), [], 1, small=True).run(case)["right"]
    assert not KernelTimer(Faulty(), [], 1, small=True).run(case)["right"]


def test_the_bound_in_float64_admits_any_order_of_adding_and_little_more():
    case = cases_of(["tccg"])[0]._replace(dtype="float64")
    terms = np.random.default_rng(0).standard_normal((case.extents["k"], 500))
    forward, backward = (np.cumsum(x, axis=0)[-1] for x in (terms, terms[::-1]))
    difference = np.linalg.norm(forward - backward) / np.linalg.norm(forward)
    assert difference < allowed_error(case, torch_error=0) < 10 * difference


def test_a_wrong_file_fails_its_job(monkeypatch):
    script = "import numpy; numpy.save('c0.npy', numpy.ones((64, 64), 'float32'))"
    monkeypatch.setattr(files, "EINSUM", [files.EINSUM[0], "-c", script])
    with pytest.raises(click.ClickException, match="wrong"):
        files.run(files.jobs_for("cpu", [], runs=1, small=True)["4096-square"])


def test_changed_tests_lose_their_outcomes_and_no_figures():
    earlier, later = (
        made_up(kernels=KERNELS, conformance={"a": {"outcome": "passed"}}),
        made_up(tests="second"),
    )
    later.continue_from(earlier)
    assert later.parts == {"kernels": KERNELS}


def test_the_page_says_what_the_results_file_does():
    """If this fails, run `python -m benchmarks.report`."""
    results = Results.load(report.RESULTS_FILE) if report.RESULTS_FILE.exists() else None
    assert report.with_section(report.PAGE.read_text(), results) == report.PAGE.read_text()
    assert not (results and results.not_real)


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Stands for the project's own."""
    monkeypatch.setattr(report, "ROOT", tmp_path)
    return Path(shutil.copy(report.PAGE, tmp_path))


def write_page(results, page):
    results.save(page.with_name("results.json"))
    return CliRunner().invoke(report.main, [str(page.with_name("results.json")), f"--page={page}"])


def test_real_results_replace_the_section(page):
    assert write_page(made_up(kernels=KERNELS), page).exit_code == 0
    text = page.read_text()
    for words in ("A GPU", "abc123", "3.6.0", "| 2 of 24 | 4.00x | 0.50x |", "ccsd_01 | 0.50x |"):
        assert words in text
    assert report.NO_FIGURES not in text and page.with_name(report.CHART).exists()
    assert report.with_section(text, None) == report.with_section(report.PAGE.read_text(), None)


@pytest.mark.parametrize("setting", [{"gpu": "gpusim sm_90"}, {"small": True}], ids=["simulated", "small"])
def test_a_rehearsal_is_refused_for_the_docs(page, setting):
    done = write_page(made_up(kernels=KERNELS, **setting), page)
    assert done.exit_code == 1 and "not real" in done.output
    assert page.read_text() == report.PAGE.read_text() and not page.with_name(report.CHART).exists()
