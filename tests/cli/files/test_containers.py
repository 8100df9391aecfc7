"""Files of several arrays: none is lost to an output, and no name or damage gives a traceback."""

import json
import os
import sys
import zipfile
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import safetensors.numpy
import scipy.io
import torch
from click.testing import CliRunner

from triton_einsum import EinsumError
from triton_einsum.cli.files.outputs import Destination
from triton_einsum.cli.main import einsum
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.workspace import Workspace

from .test_files import LARGE, A, assert_same, folder, npy, npz, read, write  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("folder")]


def command(*arguments):
    return CliRunner().invoke(einsum, arguments, catch_exceptions=False)


def contents():
    return {name: Path(name).read_bytes() for name in os.listdir() if os.path.isfile(name)}


def assert_refused(said, *arguments):
    before = contents()
    with pytest.raises(EinsumError, match=said):
        command(*arguments)
    assert contents() == before


def save_hdf5(path, user_block=0):
    with h5py.File(path, "w", userblock_size=user_block) as file:
        file["x"] = A


def save_index(path):
    safetensors.numpy.save_file({"x": A}, "part.safetensors")
    Path(path).write_text(json.dumps({"metadata": {}, "weight_map": {"x": "part.safetensors"}}))


def save_classic(path):
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as file:
        for name, size in zip("ijk", A.shape):
            file.createDimension(name, size)
        file.createVariable("x", A.dtype, tuple("ijk"))[:] = A


READABLE = {
    "hdf5": save_hdf5,
    "user block": lambda path: save_hdf5(path, 512),
    "long user block": lambda path: save_hdf5(path, 1 << 16),
    "npz": lambda path: Path(path).write_bytes(npz(np.savez, x=A)),
    "safetensors": lambda path: safetensors.numpy.save_file({"x": A}, path),
    "index": save_index,
    "torch.save": lambda path: torch.save({"x": torch.from_numpy(A)}, path),
    "pickle": lambda path: torch.save({"x": torch.from_numpy(A)}, path, _use_new_zipfile_serialization=False),
    "netCDF": save_classic,
    "MATLAB 5": lambda path: scipy.io.savemat(path, {"x": A}, appendmat=False),
}
FOREIGN = {
    "GGUF": lambda path: Path(path).write_bytes(b"GGUF" + bytes(28)),
    "Parquet": lambda path: Path(path).write_bytes(b"PAR1" + bytes(28)),
}


@pytest.mark.parametrize("kind", READABLE)
@pytest.mark.parametrize("path", ["data", "data.npy", "data.h5", "data.safetensors"])
def test_a_container_is_read_whatever_its_suffix(kind, path):
    READABLE[kind](path)
    assert_same(read(f"{path}:x"), A)


def test_a_safetensors_header_whose_length_spells_pk():
    header = json.dumps({"x": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    Path("data").write_bytes(b"PK\0\0\0\0\0\0" + header.ljust(0x4B50) + b"\7")
    assert_same(read("data"), np.uint8([7]))


@pytest.mark.parametrize("kind", READABLE | FOREIGN)
def test_no_output_replaces_a_container(kind, monkeypatch):
    (READABLE | FOREIGN)[kind]("data.png")
    np.save("a.npy", A)
    os.symlink("data.png", "link.png")
    for library in ("h5py", "safetensors", "netCDF4", "scipy.io"):
        monkeypatch.setitem(sys.modules, library, None)
    for arguments in [
        ("ijk", "a.npy", "-o"),
        ("grad", "ijk", "a.npy", "-o"),
        ("random", "3", "-o"),
        ("plan", "i", "3", "--save"),
        ("plan", "i", "3", "--image"),
        ("profile", "i", "3", "--trace"),
        ("profile", "i", "3", "--plot"),
    ]:
        for path in ("data.png", "link.png", "nowhere/../data.png"):
            assert_refused(path, *arguments, path)


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_format_that_is_not_read_is_named(kind):
    FOREIGN[kind]("data.x")
    assert_refused(f"data.x is a.* {kind}.*cannot be read", "show", "data.x")
    assert_refused(f"data.x is a.* {kind}.*neither added to", "random", "3", "-o", "data.x:y")


@pytest.mark.parametrize("kind", ["torch.save", "pickle", "netCDF", "MATLAB 5"])
def test_a_format_that_is_only_read_takes_no_member_and_no_block(kind):
    READABLE[kind]("data.x")
    for output in ("data.x:y", "data.x:x[0,0]"):
        assert_refused(f"data.x is a.* {kind}.*neither added to", "random", "6", "-o", output)


def test_a_container_that_appears_during_the_work_is_kept():
    source, destination = MemoryArray(A), Destination("late")
    with (
        pytest.raises(EinsumError, match="would be lost"),
        destination.receiving(source.operand, Workspace(), False),
    ):
        save_hdf5("late")
    assert_same(read("late:x"), A)


@pytest.mark.parametrize("name", ["new.gguf:x", "new.MAT:x", "new.pt:x"])
def test_a_file_that_only_its_own_tools_can_start(name):
    assert_refused("as in new.h5:x", "random", "3", "-o", name)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("a.npy", "./a.npy"),
        ("a.npy", "link"),
        ("a.npy", "here/a.npy"),
        ("old.npy", "hard.npy"),
        ("x.npz:m", "x.npz:m"),
        ("x.safetensors:m", "here/x.safetensors:m"),
        ("f.h5:a", "f.h5:/a/b"),
        ("f.h5:a//./b", "f.h5:/a/b"),
    ],
)
def test_outputs_that_would_destroy_each_other(first, second):
    np.save("old.npy", A)
    os.link("old.npy", "hard.npy")
    os.symlink("a.npy", "link")
    os.symlink(".", "here")
    assert_refused("same output", "random", "2", "3", "-o", first, "-o", second)
    assert_refused("same output", "grad", "ijk,ijk", "old.npy", "old.npy", "-o", second, "-o", first)


def test_reports_that_would_destroy_each_other():
    assert_refused("same output", "plan", "i", "3", "--save", "x", "--image", "./x")
    assert_refused("same output", "profile", "i", "3", "--trace", "x", "--plot", "x")
    assert_refused("same output", "profile", "i", "3", "--trace", "x", "--emit", "x")
    assert_refused("complex128", "random", "2", "2:complex128", "-o", "a.npy", "-o", "x.safetensors:m")


def test_outputs_that_can_share():
    names = "f.h5:a/b", "f.h5:a/bc", "x.npz:a", "x.npz:a/b", os.devnull, os.devnull
    command("random", *"123456", *(word for name in names for word in ("-o", name)))
    assert [x.size for x in read(*names[:4])] == [1, 2, 3, 4]


@pytest.mark.parametrize("file", ["x.npz", "x.safetensors"])
def test_odd_member_names_are_kept_as_given(file):
    names = ["/", "results/", "a/./b", "a/b", "/a/b", "../up", "a", "a[0]", "a:b", "Größe", "a.npy"]
    for _ in range(2):
        for number, name in enumerate(names):
            write(f"{file}:{name}", np.array([number]))
    assert [read(f"{file}:{name}").item() for name in names] == list(range(len(names)))
    saved = np.load(file) if file == "x.npz" else safetensors.numpy.load_file(file)
    assert sorted(saved) == sorted(names)
    assert len(command("show", "--json", file).stdout.splitlines()) == len(names)
    assert_refused("UTF-8", "random", "3", "-o", f"{file}:caf\udce9")
    assert_refused("has no array", "show", f"{file}:caf\udce9")
    assert_refused("name the one", "random", "3", "-o", f"{file}:")


def test_a_member_with_an_empty_name_is_read():
    np.savez("x.npz", **{"": A, "b": -A})
    safetensors.numpy.save_file({"": A, "b": -A}, "x.safetensors")
    for got in read("x.npz:", "x.safetensors:"):
        assert_same(got, A)


@pytest.mark.parametrize("name", ["x.npy", "x.npz:m", "x.h5:m", "x.safetensors:m"])
def test_huge_steps_and_bounds(name):
    write(name, A)
    huge = 10**30
    for index in (f"::{huge}", f"1:,::-{huge}", f"-{huge}:{huge}", f"{huge}:", f"...,2::{2**63 - 1}"):
        assert_same(read(f"{name}[{index}]"), np.array(eval(f"A[{index}]")))


@pytest.mark.parametrize("file", ["x.npz", "x.h5", "x.safetensors"])
def test_a_mistyped_member_gets_the_nearest_names(file):
    for name in ("bias", "run/one/temperature", "weight"):
        write(f"{file}:{name}", A)
    assert_refused(r"did you mean /?weight\?", "show", f"{file}:WIEGHT")
    assert_refused(r"did you mean /?run/one/temperature\?", "show", f"{file}:temprature")


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_damaged_archive_is_refused_or_still_right(method):
    arrays = {"a": np.int8([1, 2]), "b": np.int8([3])}
    with zipfile.ZipFile("x.npz", "w", method) as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", npy(array))
    sound, rng = Path("x.npz").read_bytes(), np.random.default_rng(method)
    for at in range(0, len(sound), 1 if method == zipfile.ZIP_DEFLATED else 5):
        flipped = sound[:at] + bytes([sound[at] ^ rng.integers(1, 256)]) + sound[at + 1 :]
        for damaged in [flipped, sound[:at]] if at % 10 == 5 else [flipped]:
            Path("x.npz").write_bytes(damaged)
            for adding in (False, True):
                try:
                    if adding:
                        write("x.npz:c", A)
                    found = read("x.npz:a", "x.npz:b")
                except EinsumError as error:
                    assert "x.npz" in str(error) and contents() == {"x.npz": damaged}
                else:
                    assert [x.tolist() for x in found] == [[1, 2], [3]]


@pytest.mark.parametrize("rows", [100, len(LARGE)])
def test_a_shape_that_damage_made_smaller_is_noticed(rows):
    Path("x.npz").write_bytes(npz(np.savez, x=LARGE[:rows]).replace(b", 1000)", b",  999)"))
    with pytest.raises(EinsumError, match=r"x\.npz is a truncated or damaged"):
        read("x.npz")
