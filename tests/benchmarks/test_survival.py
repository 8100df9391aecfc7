"""`python -m benchmarks.hardware` when things go wrong: faults, crashes, hangs, stops and changes."""

import json
import shutil
import signal
import time
from pathlib import Path

import pytest

from benchmarks.hardware.results import Results

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def planted(tmp_path, hardware, modules):
    """The folder of tests that the command runs. No peer but opt_einsum loads, which saves seconds."""
    for peer in ("torch", "cupy"):
        (modules / f"{peer}.py").write_text(f"raise ImportError('{peer} is broken')")
    folder = tmp_path / "planted"
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("planted.py"), folder / "test_planted.py")
    hardware.command = [*hardware.command, "--tests", str(folder)]
    return folder


def outcomes(folder):
    rows = Results.load(folder / "rehearsal.json").parts["tests"]
    return {name.rpartition("test_")[2]: row and row["outcome"] for name, row in rows.items()}


def runs(planted):
    """Each planted test that started, with its process."""
    lines = (planted / "ran").read_text().splitlines()
    return [tuple(line.removeprefix("test_").split()) for line in lines]


def assert_nothing_is_left(planted):
    started = [*(planted / "strays").read_text().split(), *(process for _, process in runs(planted))]
    assert not [process for process in started if Path("/proc", process).exists()]


def test_each_failure_is_recorded_and_spoils_no_later_test(hardware, planted, tmp_path):
    (planted / "test_unimportable.py").write_text("import no_such_module")
    printed = hardware("tests", "--patience", 5, code=1).stdout.decode()
    assert outcomes(tmp_path) == {
        "unimportable.py": "failed",
        "wrong": "failed",
        "skipped": "skipped",
        "fault": "faulted",
        "after_the_fault": "passed",
        "crash": "crashed",
        "hang": "hung",
        "last": "passed",
    }
    process = dict(runs(planted))
    assert process["wrong"] == process["fault"] != process["after_the_fault"]
    assert_nothing_is_left(planted)
    assert printed.split()[0] == "FAILED"
    for words in ("no_such_module", "a wrong number", "ILLEGAL_ADDRESS", "Aborted", "not today"):
        assert words in printed
    assert "without torch CUDA: torch is broken" in printed and "without CuPy: cupy is broken" in printed
    fault = Results.load(tmp_path / "rehearsal.json").rows("tests")["test_planted.py::test_fault"]
    assert "wild" in fault["detail"]


def test_a_stopped_run_goes_on_where_it_was(hardware, planted, tmp_path):
    selection = "tests", "--only", "skipped|hang|last"
    with hardware.start(*selection) as process:
        while process.poll() is None and not (planted / "strays").exists():
            time.sleep(0.05)
        hardware.refusal("tests", code=1)  # the folder is in use
        process.send_signal(signal.SIGTERM)
        assert b"stopped before its end" in process.communicate()[0] and process.returncode == 3
    assert_nothing_is_left(planted)
    assert {name for name, outcome in outcomes(tmp_path).items() if outcome} == {"skipped"}

    hardware("tests", "--only", "skipped|last")
    assert [name for name, _ in runs(planted)] == ["skipped", "hang", "last"]


def test_failures_are_redone_and_settings_are_never_mixed(hardware, planted, tmp_path):
    hardware("tests", "--only", "wrong|last", code=1)
    hardware("tests", "--only", "wrong|last", code=1)  # runs nothing, and still has failed
    hardware.environment["GPUSIM_GPU"] = "sm_80"
    assert "gpu changed" in hardware("--failed", code=1).stderr
    assert {name for name, outcome in outcomes(tmp_path).items() if outcome} == {"wrong"}
    (aside,) = tmp_path.glob("rehearsal-*.json")
    assert json.loads(aside.read_text())["setting"]["gpu"]["capability"] == 90

    (planted / "mended").touch()
    hardware("--failed")
    assert [name for name, _ in runs(planted)] == ["wrong", "last", "wrong", "wrong"]


def test_the_minutes_end_a_hang(hardware, modules):
    (modules / "torch.py").write_text("import time; time.sleep(600)")
    hardware.timeout = 60  # less than the hang would be waited for without the limit
    assert "time ran out" in hardware.refusal("--minutes", 0.13, code=1)


def test_a_part_that_cannot_start_fails_and_the_next_one_runs(hardware, modules, tmp_path):
    (modules / "cupy.py").write_text("import os; os.abort()")
    printed = hardware("conformance", "tests", "--only", "last", code=1).stdout.decode()
    assert "CRASHED conformance (start)" in printed and "without CuPy: its process ended" in printed
    assert outcomes(tmp_path)["last"] == "passed"


def test_no_gpu(hardware, tmp_path):
    hardware.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert "no GPU is visible" in hardware.refusal(code=1)
    assert not list(tmp_path.glob("*.json"))
