"""Array files as users have them, opened and written in this process."""

import io
import os
import threading

import h5py
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from triton_einsum import EinsumError
from triton_einsum.cli.files.inputs import Inputs
from triton_einsum.cli.files.outputs import Destination
from triton_einsum.runtime.arrays.blocks import MemoryArray, copy, read_block, whole
from triton_einsum.runtime.arrays.file_array import FileArray
from triton_einsum.runtime.arrays.workspace import Workspace

from ...support import sample

pytestmark = pytest.mark.slow

A = sample((4, 5, 6))
LARGE = sample((1100, 1000))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def npz(save, **arrays):
    file = io.BytesIO()
    save(file, **arrays)
    return file.getvalue()


def headed(text, data=b""):
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode() + data


def read(*names):
    with Workspace() as workspace, Inputs(workspace) as inputs:
        found = [read_block(x, whole(x.operand.shape)) for x in map(inputs.open, names)]
    return found if len(found) > 1 else found[0]


def write(name, array):
    source, destination = MemoryArray(array), Destination(name)
    with (
        Workspace(destination.folder) as workspace,
        destination.receiving(source.operand, workspace, False) as sink,
    ):
        copy(source, sink)


def assert_same(got, wanted):
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype) and got.tobytes() == wanted.tobytes()


FORMS = {
    "version 2": (npy(A, (2, 0)), A),
    "version 3": (npy(A, (3, 0)), A),
    "fortran": (npy(np.asfortranarray(A)), A),
    "big-endian complex": (npy(np.asfortranarray(A + 2j).astype(">c8")), A + 2j),
    "bfloat16": (npy(A.astype(ml_dtypes.bfloat16)), A.astype(ml_dtypes.bfloat16)),
    "python 2, unpadded": (
        headed("{'shape': (4L, 5L, 6L), 'fortran_order': False, 'descr': '<f4'}", A.tobytes()),
        A,
    ),
    "0-d": (npy(np.array(3, ">i2")), np.array(3, "i2")),
    "empty": (npy(np.empty((0, 3))), np.empty((0, 3))),
    "large": (npy(np.asfortranarray(LARGE).astype(">f4")), LARGE),
    "archive": (npz(np.savez, x=A), A),
    "large archive": (npz(np.savez, x=LARGE), LARGE),
    "large compressed archive": (npz(np.savez_compressed, x=LARGE), LARGE),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("piped", [False, True])
def test_form(folder, form, piped):
    data, wanted = FORMS[form]
    if piped:
        os.mkfifo("x")
    writer = threading.Thread(target=(folder / "x").write_bytes, args=(data,), daemon=True)
    writer.start()
    writer.join(0 if piped else None)
    assert_same(read("x"), wanted)


def test_each_mention_of_a_pipe_takes_the_next_array(folder):
    os.mkfifo("x")
    threading.Thread(target=(folder / "x").write_bytes, args=(npy(LARGE) + npy(A),), daemon=True).start()
    for got, wanted in zip(read("x", "x[1]"), (LARGE, A[1])):
        assert_same(got, wanted)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (npy(A)[:-1], "truncated"),
        (npy(A)[:30], "truncated"),
        (npy(A)[:4], "truncated"),
        (b"1,2,3\n", "is not a .npy"),
        (npy(A.astype(object)), "never unpickled"),
        (npy(A.astype(str)), "unsupported dtype"),
        (npy(A.astype(np.longdouble)), "unsupported dtype"),
        (npy(np.zeros(2, [("a", "u1"), ("b", "u1")])), "unsupported dtype"),
        (headed("{'descr': '<f4', 'fortran_order': False, 'shape': (1099511627776, 3)}"), "truncated"),
        (headed("{'descr': '<f4', 'fortran_order': False, 'shape': (-1,)}"), "damaged header"),
        (headed("{'descr': ("), "damaged header"),
        (b"\x93NUMPY\x09\x00", "unknown .npy version"),
        (npz(np.savez, first=A, second=A), "name one of first, second"),
        (npz(np.savez, x=A)[:-30], "truncated or damaged"),
        (npz(np.savez, x=A).replace(A.tobytes()[:8], b"12345678"), "truncated or damaged"),
        (npz(np.savez, x=A.astype(object)), "never unpickled"),
        (b"\x89HDF\r\n\x1a\n", "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_broken(folder, data, said):
    (folder / "x.npy").write_bytes(data)
    with pytest.raises(EinsumError, match=f"^x.npy.* {said}|^x.npy {said}"):
        read("x.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.npz:m", "x.h5:/group/m", "x.safetensors:m"])
@pytest.mark.parametrize("index", [":2,1:", "-1", "..., ::-2", "1, 2, 3", "3:1", "::-1, 2, 1:100:3,"])
def test_sub_blocks(name, index):
    write(name, A)
    assert_same(read(f"{name}[{index}]"), np.array(eval(f"A[{index}]")))


def test_a_sub_block_reads_nothing_else(monkeypatch):
    np.save("x.npy", LARGE)
    sizes, real = [], FileArray._read_exactly
    monkeypatch.setattr(FileArray, "_read_exactly", lambda *args: sizes.append(args[-1].size) or real(*args))
    assert_same(read("x.npy[500:503]"), LARGE[500:503])
    assert sum(sizes) == LARGE[500:503].nbytes


@pytest.mark.parametrize(
    ("index", "said"),
    [
        ("9", "out of range"),
        ("a", "not an integer"),
        ("::0", "not an integer"),
        (":,:,:,:", "indexes 4 axes"),
    ],
)
def test_bad_sub_blocks(index, said):
    np.save("x.npy", A)
    with pytest.raises(EinsumError, match=said):
        read(f"x.npy[{index}]")


@pytest.mark.parametrize("name", ["x.npy[:1]", "x.npz:m", "Größe [red] 12:30.NPY"])
def test_a_real_file_of_that_name_wins(folder, name):
    np.save("x.npy", LARGE)
    np.savez("x.npz", m=LARGE)
    (folder / name).write_bytes(npy(A))
    assert_same(read(name), A)
    assert_same(read(f"{name}[1]"), A[1])
    write(name, -A)
    assert_same(np.load(name), -A)


@pytest.mark.parametrize("file", ["x.npz", "x.h5", "x.safetensors"])
def test_writing_a_member_keeps_the_others(folder, file):
    arrays = {
        dtype: sample((3, 2), dtype) for dtype in ("bool", "uint16", "bfloat16", "float64", "complex64")
    }
    arrays |= {"scalar": np.array(1.5), "empty": np.empty((0, 2))}
    for name, array in [("bool", A), *arrays.items()]:
        write(f"{file}:{name}", array)
    for name, array in arrays.items():
        assert_same(read(f"{file}:{name}"), array)
    assert os.listdir() == [file]
    with pytest.raises(EinsumError, match="has no array 'other'; name one of"):
        read(f"{file}:other")


def test_what_the_libraries_wrote_is_kept():
    tensors = {"eight": torch.ones(4).to(torch.float8_e4m3fn), "half": torch.ones(2, dtype=torch.bfloat16)}
    safetensors.torch.save_file(tensors, "x.safetensors", {"by": "=SUM(A1)"})
    write("x.safetensors:new", A)
    with safetensors.safe_open("x.safetensors", "pt") as file:
        assert file.metadata() == {"by": "=SUM(A1)"} and file.get_tensor("eight").dtype == torch.float8_e4m3fn
        assert_same(file.get_tensor("new").numpy(), A)
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("group/old", data=A.astype(">f4"), compression="gzip").attrs["unit"] = "eV"
    write("x.h5:/group/new", -A)
    assert_same(read("x.h5:group/old"), A)
    with h5py.File("x.h5") as file:
        assert file["group/old"].attrs["unit"] == "eV"
        assert_same(file["group/new"][...], -A)


@pytest.mark.parametrize(
    ("name", "array", "said"),
    [
        ("x.h5:/group", A, "is a group"),
        ("new.h5", A, "name the array"),
        ("x.safetensors:m", A.astype(complex), "cannot hold complex128"),
        ("text.safetensors:m", A, "not a safetensors file"),
        ("text.h5:m", A, "not an HDF5 file"),
        ("text.npz:m", A, "damaged"),
    ],
)
def test_bad_member_outputs_change_nothing(folder, name, array, said):
    write("x.h5:/group/m", A)
    for suffix in ("safetensors", "h5", "npz"):
        (folder / f"text.{suffix}").write_text("notes")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(EinsumError, match=said):
        write(name, array)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("file", ["x.npz", "x.h5"])
def test_writers_of_one_file_take_turns(file):
    writers = [threading.Thread(target=write, args=(f"{file}:m{i}", LARGE + i)) for i in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        for writer in writers:
            step(writer)
    assert [read(f"{file}:m{i}[0,0]") for i in range(4)] == [LARGE[0, 0] + i for i in range(4)]
    with pytest.raises(EinsumError, match="name the one to write"):
        write(file, A)


def test_hdf5_under_another_suffix_and_with_links():
    with h5py.File("scf.chk", "w") as file:
        file["elsewhere"] = h5py.ExternalLink("other.h5", "/")
    write("scf.chk:/mo", A)
    assert_same(read("scf.chk:/mo"), A)
    with pytest.raises(EinsumError, match="link to another file"):
        write("scf.chk:/elsewhere/x", A)


def test_a_sparse_sub_block_of_a_large_tensor():
    write("x.safetensors:m", LARGE)
    assert_same(read("x.safetensors:m[::-300,1::7]"), LARGE[::-300, 1::7].copy())
