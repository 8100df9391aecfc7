"""An output holds what its suffix says, or is refused."""

import json
from pathlib import Path

import numpy as np
import pytest

from .test_containers import assert_refused, command
from .test_files import folder  # noqa: F401

A = np.array([[1.5, -2, 3], [4, 5, 6.25]])
READERS = {
    "csv": lambda path: np.loadtxt(path, delimiter=","),
    "tsv": lambda path: np.loadtxt(path, delimiter="\t"),
    "TXT": np.loadtxt,
    "json": lambda path: json.loads(Path(path).read_text()),
    "out": np.load,
}
COPY = ("run", "ij->ij", "a.npy", "--device", "cpu")


@pytest.fixture(autouse=True)
def _input(folder):  # noqa: F811
    np.save("a.npy", A)


@pytest.mark.parametrize("suffix", READERS)
def test_every_command_writes_what_the_suffix_says(suffix):
    command(*COPY, "-o", f"run.{suffix}")
    command("eval", "y[i,j] = a[i,j]", "a=a.npy", "--device", "cpu", "-o", f"eval.{suffix}")
    command("grad", "ij,ij->", "a.npy", "a.npy", "--wrt", "0", "--device", "cpu", "-o", f"grad.{suffix}")
    Path("jobs").write_text(json.dumps({"equation": "ij", "inputs": ["a.npy"], "output": f"batch.{suffix}"}))
    command("batch", "jobs", "--device", "cpu")
    np.savez("m.npz", key=A)
    command("run", "ij", "m.npz:{k}", "--device", "cpu", "-o", f"{{k}}.{suffix}")
    for stem in ("run", "eval", "grad", "batch", "key"):
        np.testing.assert_array_equal(READERS[suffix](f"{stem}.{suffix}"), A)
    for name in ("random.npy", f"random.{suffix}"):
        command("random", "2x3", "-o", name)
    np.testing.assert_array_equal(READERS[suffix](f"random.{suffix}"), np.load("random.npy"))


@pytest.mark.parametrize("name", ["r.npz", "r.h5", "r.pt", "r.MAT", "r.n5", "r.npy.gz", "r.parquet", "r.nc"])
@pytest.mark.parametrize("exists", [False, True])
def test_a_format_that_is_not_written_is_refused(name, exists):
    if exists:
        Path(name).write_bytes(Path("a.npy").read_bytes())
    assert_refused(name, *COPY, "-o", name)
    assert_refused(name, *COPY, "-o", name, "--format", "csv")
    assert_refused(name, *COPY, "-o", "r.npy", "--strip-exponent", name)


def test_a_format_must_agree_with_the_suffix():
    assert_refused("disagree", *COPY, "--format", "json", "-o", "r.csv")
    assert_refused("start with members", *COPY, "-o", "r.parquet:x")
    command(*COPY, "--format", "csv", "-o", "r.txt")
    np.testing.assert_array_equal(READERS["csv"]("r.txt"), A)


@pytest.mark.parametrize("name", ["r.npy", "r.csv", "r.json.gz", "r.png"])
def test_json_goes_under_no_other_formats_suffix(name):
    assert_refused("would hold JSON", "plan", "ij->", "a.npy", "--save", name)
    assert_refused("would hold JSON", "profile", "ij->", "a.npy", "--device", "cpu", "--trace", name)
    assert_refused("would hold JSON", "run", "ij->", "a.npy", "--semiring", "max-plus", "--assignment", name)
