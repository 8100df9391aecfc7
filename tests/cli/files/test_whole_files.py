"""All that a file holds is listed by `show`, and survives an output."""

import json
from pathlib import Path

import h5py
import numpy as np
import pytest

from .test_containers import assert_refused, command
from .test_files import A, assert_same, folder, npy, read  # noqa: F401

pytestmark = pytest.mark.usefixtures("folder")


def shown(path):
    done = command("show", "--json", path)
    return [json.loads(line)["name"] for line in done.stdout.splitlines()], done.stderr.splitlines()


@pytest.mark.parametrize("alias", ["soft", "hard", "g/up/soft"])
def test_one_member_through_two_links_is_refused(alias):
    with h5py.File("x.h5", "w") as file:
        file["hard"] = file.create_group("g")
        file["soft"], file["g/up"] = h5py.SoftLink("/g"), h5py.SoftLink("/")
    for first, second in [("x", "x"), ("new/x", "new/x"), ("x", "x/under")]:
        outputs = "-o", f"x.h5:g/{first}", "-o", f"x.h5:{alias}/{second}"
        assert_refused("the same output", "random", "2", "3", *outputs)
    command("random", "2", "3", "-o", "x.h5:g/x", "-o", f"x.h5:{alias}/y")
    assert (read("x.h5:g/x").shape, read("x.h5:g/y").shape) == ((2,), (3,))


def test_arrays_in_a_row_are_not_replaced():
    Path("two.npy").write_bytes(npy(A) + npy(-A))
    assert_refused("holds several arrays", "run", "ijk", "two.npy", "-o", "two.npy")
    assert_refused("holds several arrays", "plan", "i", "4", "--save", "two.npy")
    Path("cut.npy").write_bytes(npy(A)[:-1])
    command("random", "2", "-o", "cut.npy")
    assert read("cut.npy").shape == (2,)


@pytest.mark.parametrize("path", ["x.npz", "x.h5", "x.safetensors"])
def test_a_bare_array_takes_no_member(path):
    Path(path).write_bytes(npy(A))
    assert_refused("is a single .npy array", "random", "2", "-o", f"{path}:x")


def test_show_lists_linked_datasets_with_a_files_own():
    with h5py.File("far.h5", "w") as file:
        file["x"], file["back"] = -A, h5py.ExternalLink("x.h5", "/")
    with h5py.File("x.h5", "w") as file:
        file["own"], file["soft"] = A, h5py.SoftLink("/own")
        file["far"], file["group"] = h5py.ExternalLink("far.h5", "/x"), h5py.ExternalLink("far.h5", "/")
        file["lost"] = h5py.ExternalLink("lost.h5", "/x")
    names, (remark,) = shown("x.h5")
    assert names == [f"x.h5:/{x}" for x in ("far", "group/x", "own", "soft")]
    assert "x.h5:/lost" in remark and "missing" in remark
    assert_same(read("x.h5"), A)


def test_show_passes_over_what_is_not_numbers():
    with h5py.File("x.h5", "w") as file:
        file["a"], file["b"], file["z"] = "text", np.zeros(2, "i4,f4"), A
    names, (text, table) = shown("x.h5")
    assert names == ["x.h5:/z"] and "/a holds text" in text and "/b has unsupported dtype" in table
    assert_refused("holds text", "show", "x.h5:a")

    np.savez("x.npz", a=["text"], b=np.array([None]), z=A)
    names, remarks = shown("x.npz")
    assert names == ["x.npz:z"] and len(remarks) == 2
    np.savez("text.npz", a=["text"])
    assert_refused("unsupported dtype", "show", "text.npz")
