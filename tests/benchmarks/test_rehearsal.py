"""Some of each part of `python -m benchmarks.hardware`, on the simulator, with stand-ins for the peers."""

import shutil
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from benchmarks import report
from benchmarks.hardware.parts import PARTS
from benchmarks.hardware.results import Results

pytestmark = pytest.mark.slow

PRETEND = Path(__file__).with_name("pretend")
UNITS = [
    "doctor driver",
    r"conformance .*launcher\[matmul-square\]",
    "kernels (tccg float(32|64) ccsd_00|ttc float32 ttc_00|applied tucker_core)",
    "kernels square square_4096_float64",
    "kernels batch_matmul .*b1v128-m1-k1024",
    "fused causal",
    "files (2048-square$|four-index)",
    "calls ij",
]


def pretend_peers(hardware, modules):
    shutil.copy(PRETEND / "sitecustomize.py", modules)
    library = hardware.environment["CUTENSOR_SO"] = str(modules / "libcutensor.so.2")
    driver = Path(hardware.environment["GPUSIM_FOLDER"], "libcuda.so.1")
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", library, PRETEND / "cutensor.cpp", driver]
    subprocess.run(command, check=True)
    hardware.environment["TORCHDYNAMO_DISABLE"] = "1"  # torch.compile would build C++ for a minute
    (modules / "cupy.py").write_text("raise ImportError('not here')")


def test_from_the_doctor_to_the_page(hardware, modules, tmp_path):
    pretend_peers(hardware, modules)
    parts = [part.name for part in PARTS if part.name != "tests"]  # which differs only in its files
    done = hardware(*reversed(parts), "--small", "--only", "|".join(UNITS), "--commit", "abc123")
    results = Results.load(tmp_path / "rehearsal.json")
    assert list(results.parts) == parts == ["doctor", "conformance", "kernels", "fused", "files", "calls"]
    assert all(results.passed(part) for part in parts)
    assert results.commit == "abc123" and results.missing == {"CuPy": "not here"}
    assert results.setting["versions"]["cuTENSOR"] == "2.0.1"
    for words in ("NOT REAL", "conformance, driver launcher", "conformance, torch launcher"):
        assert words in done.stdout.decode()

    kernels = results.passed("kernels")
    assert kernels.pop("square square_4096_float64")["by int8"]["error"] < 1e-15
    assert "float64 on int8 tensor cores" in done.stdout.decode()
    assert all(row["torch"]["speedup"] > 0 and row["steps"][0]["tile"] for row in kernels.values())
    assert len(kernels["applied tucker_core"]["steps"]) > 1
    assert "64F" in kernels.pop("tccg float64 ccsd_00")["cutensor"]["failed"]
    assert [row["cutensor"]["error"] < 1e-7 for row in kernels.values() if "cutensor" in row] == [True] * 3
    assert results.passed("files")["2048-square"]["commands"]["torch"]["seconds"] > 0

    assert results.passed("fused")["causal-attention"]["fused attention"]["speedup"] > 0

    page = Path(shutil.copy(report.PAGE, tmp_path))
    assert CliRunner().invoke(report.main, [f"{tmp_path}/rehearsal.json", f"--page={page}"]).exit_code == 0
    assert (
        "These figures are not real" in page.read_text() and "| tccg float32 | 1 of 24 |" in page.read_text()
    )
    assert (tmp_path / report.CHART).stat().st_size
