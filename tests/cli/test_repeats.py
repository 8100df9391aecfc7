"""Options and fields that are given more than once."""

import json

import numpy as np
import pytest

from ..support import samples

ADDED = "--add", "row.npy", "--add", "column.npy", "--add", "whole.npy"


@pytest.fixture
def arrays(shell):
    names, shapes = ("a", "row", "column", "whole"), [(6, 20, 9), (9,), (6, 1), (6, 9)]
    return shell.save(**dict(zip(names, samples(shapes, ["float32", "int8", "complex64", "float32"]))))


@pytest.mark.parametrize("how", [("--device", "cpu", "--memory-limit", 2000), ("--device", "interpret")])
def test_every_add_counts_with_its_own_scale(shell, arrays, how):
    a, row, column, whole = arrays
    scales = "--add-scale", 2, "--add-scale", "1j", "--add-scale", -0.5
    said = shell("ijk->ik", "a.npy", "--scale", 3, *ADDED, *scales, *how, "--check", "-o", "out.npy").stderr
    np.testing.assert_allclose(
        shell.load("out.npy"), 3 * a.sum(1) + 2 * row + 1j * column - whole / 2, atol=1e-4
    )
    assert said.startswith("einsum: check passed")


def test_scales_must_pair_with_the_added_arrays(shell, arrays):
    assert "3 added arrays but 1 added scale" in shell.refusal("ijk->ik", "a.npy", *ADDED, "--add-scale", 2)


def test_a_batch_adds_lists_and_repeated_fields(shell):
    shell.save(a=[1], b=[10], c=[100])
    job = json.dumps({"equation": "i", "inputs": ["a.npy"]})[:-1]
    lines = [
        f'{job}, "add": ["b.npy", "c.npy"], "add_scale": [2, "3"], "output": "listed.npy"}}',
        f'{job}, "add": "b.npy", "add": "c.npy", "output": "unused.npy", "output": "repeated.npy"}}',
    ]
    said = shell("batch", "-", "--device", "cpu", stdin="\n".join(lines).encode()).stderr
    assert (shell.load("listed.npy"), shell.load("repeated.npy")) == (321, 111)
    assert said == "einsum: field 'output' is given 2 times, and only the last is used\n"


def test_values_that_go_unused_are_mentioned(shell):
    shell.save(a=[1])
    options = (
        "-o",
        "x.npy",
        "--output",
        "y.npy",
        "--dtype",
        "int8",
        "--dtype=float32",
        "--device",
        "cpu",
        "-v",
        "-v",
    )
    said = shell("i", "a.npy", *options, "--add", "a.npy", "--add-scale", 5, "--add-scale", 2).stderr
    repeated = [line.split()[1] for line in said.splitlines() if "only the last is used" in line]
    assert repeated == ["--output", "--dtype", "--add-scale"]
    assert shell.load("y.npy") == np.float32(3) and not (shell.folder / "x.npy").exists()
