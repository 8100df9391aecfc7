"""Programs whose large values are never stored, in each command and under each way of running."""

import numpy as np
import pytest

from ..fusions import CASES, inputs_of
from ..support import ROOT, samples

CAUSAL = CASES["causal"].text
SHAPES = "Q=32x8192x128", "K=32x8192x128", "V=32x8192x128", "--dtype", "bfloat16"


@pytest.fixture
def attended(shell):
    """The scores take 18 MB, and all else 0.3."""
    inputs = inputs_of(CAUSAL, "float64", h=1, q=1500, k=1500, d=12, e=8)
    np.savez(shell.folder / "in.npz", **inputs)
    Q, K, V = inputs.values()
    weights = np.tril(np.exp(Q @ K.transpose(0, 2, 1) * 0.2))
    return weights @ V / weights.sum(2, keepdims=True)


@pytest.mark.parametrize(
    "options",
    [
        ["--check"],
        ["--memory-limit", "1MiB"],
        ["--checkpoint", "ck", "--memory-limit", "2MiB"],
        ["--repeat", "2"],
        pytest.param(["--cluster", "local"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_each_way_of_running(shell, attended, options):
    shell("eval", CAUSAL, "in.npz", "--device", "cpu", "-o", "o.npy", *options)
    np.testing.assert_allclose(shell.load("o.npy"), attended, atol=1e-13)
    assert not shell.leftovers()


def test_a_saved_plan_runs(shell, attended):
    shell("plan", CAUSAL, "in.npz", "--memory-limit", "1MiB", "--save", "plan.json")
    assert "fusions" in (shell.folder / "plan.json").read_text()
    shell("eval", CAUSAL, "in.npz", "--plan", "plan.json", "-o", "o.npy")
    np.testing.assert_allclose(shell.load("o.npy"), attended, atol=1e-13)


@pytest.mark.parametrize(
    "options",
    [[], ["--checkpoint", "ck"], pytest.param(["--cluster", "local"], marks=pytest.mark.slow)],
    ids=str,
)
def test_the_triples_correction_in_blocks(shell, options):
    o, v = 10, 12
    shapes = [(o, v), (o, o, v, v), (o, v, v, v), (o, v, o, o), (o, v, o, v), (o,), (v,)]
    inputs = dict(zip(["t1", "t2", "ovvv", "ovoo", "ovov", "eo", "ev"], samples(shapes, "float64")))
    np.savez(shell.folder / "in.npz", **inputs | {"ev": inputs["ev"] + 20})
    job = "-f", ROOT / "examples/triples.ein", "in.npz", "--memory-limit", "8MiB"
    assert shell.json("plan", *job, "--save", "plan.json")["disk_bytes"] == 0
    assert "orbits" in (shell.folder / "plan.json").read_text()
    assert "check passed" in shell("eval", *job, "--check", *options).stderr


def test_the_plan_names_the_kernel(shell):
    plan = shell.json("plan", CAUSAL, *SHAPES)
    assert [x["kernel"] for x in plan["steps"]] == ["fused"] and plan["peak_bytes"] < 300 << 20


def test_a_profile_has_the_fused_step(shell, attended):
    report = shell.json("profile", CAUSAL, "in.npz", "--device", "cpu", "--repeats", 1)
    assert len(report["steps"]) == 1 and report["error"] < 1e-14


FULL_DISK = "import shutil, types; shutil.disk_usage = lambda _: types.SimpleNamespace(free=1 << 20)"


@pytest.mark.parametrize("options", [[], ["--checkpoint", "ck"], ["--repeat", 2]], ids=str)
def test_a_job_that_cannot_have_its_disk_fails_before_it_starts(shell, options):
    shell.save(A=np.ones((400, 400)), H=np.arange(3))
    job = "G[i,j] = A[i,k] * A[j,k]; H[i,j] = G[i,k] * G[k,j]", "A=A.npy", "--memory-limit", "512KiB"
    assert b"1.22 MiB of temporary files" in shell("plan", *job).stdout
    (shell.folder / "sitecustomize.py").write_text(FULL_DISK)
    shell.environment["PYTHONPATH"] += f":{shell.folder}"
    said = shell.refusal("eval", *job, "-o", "H.npy", *options, code=3)
    assert "MiB for temporary files, and the disk has 1 MiB free" in said
    assert shell.load("H.npy").tolist() == [0, 1, 2] and not shell.leftovers()
