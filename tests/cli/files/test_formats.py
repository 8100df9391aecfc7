"""Classic netCDF, Zarr, torch and MATLAB files, against what their own libraries read and write."""

import argparse
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import netCDF4
import numcodecs
import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
import xarray
import zarr

from triton_einsum.cli.files.inputs import probing
from triton_einsum.runtime.arrays.blocks import read_block, whole
from triton_einsum.runtime.arrays.formats import matlab5, torch_save, zarr_writing
from triton_einsum.runtime.arrays.formats.containers import FORMATS, module_of

from .test_containers import assert_refused, command, save_classic
from .test_files import A, assert_same, folder, read  # noqa: F401

pytestmark = pytest.mark.slow

CLASSIC = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA"]
CPU = ("--device", "cpu")


def save_zarr(path, version=3):
    zarr.open_group(path, mode="w", zarr_format=version).create_array("x", data=A, chunks=(3, 2, 4))


SAVE = {
    "netcdf3": save_classic,
    "zarr": save_zarr,
    "torch_save": lambda path: torch.save({"x": torch.from_numpy(A)}, path),
    "matlab5": lambda path: scipy.io.savemat(path, {"x": A}, appendmat=False, do_compression=True),
}


def listed(path):
    lines = command("show", "--list", path).stdout.splitlines()
    return [x.rpartition(f"{path}:")[2] for x in lines]


def test_each_format_that_is_read_has_its_module():
    for kind, row in FORMATS.items():
        needed = ["members", "open_member"] if not row.advice and kind not in ("npz", "table") else []
        needed += ["metadata_of", "texts_of", "file_attributes"] if row.has_dimensions else []
        needed += ["check_target", "write"] if row.suffixes and kind != "shards" else []
        assert [x for x in needed if not hasattr(module_of(kind), x)] == []


@pytest.mark.parametrize("kind", SAVE)
def test_a_format_works_wherever_an_input_does(kind):
    SAVE[kind]("f1")
    SAVE[kind]("f2")
    np.savez("a.npz", x=A)
    assert_same(read("f1"), A)
    assert_same(read("f1:x[::-2,[4,0],1:]"), A[::-2, [4, 0], 1:])
    assert_same(read("f?:x[:,2,::-1]"), np.stack([A[2, ::-1]] * 2))
    assert listed("f1") == ["x"]
    assert command("diff", "f1", "a.npz").exit_code == 0
    command("ijk->kji", "f1:{k}", "-o", "out.npz:{k}", *CPU)
    assert_same(read("out.npz:x"), A.T.copy())
    command("eval", "y[i,j,k] = a[i,j,k] + b[i,j,k]", "a=f1:x", "b=f2", "-o", "y=y.npy", *CPU)
    assert_same(read("y.npy"), 2 * A)
    assert_refused("no array 'y'", "show", "f1:y")
    with probing() as inputs:  # as a cluster's worker gets it
        assert_same(read_block(pickle.loads(pickle.dumps(inputs.open("f1"))), whole(A.shape)), A)


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [("netcdf3", "netCDF4", "netcdf"), ("zarr", "zarr", "zarr"), ("matlab5", "scipy.io", "matlab")],
)
def test_a_missing_library_names_its_extra(kind, module, extra, monkeypatch):
    SAVE[kind]("f")
    monkeypatch.setitem(sys.modules, module, None)
    assert_refused(f"extra `{extra}`", "show", "f")


def test_a_command_on_npy_files_imports_no_other_format():
    np.save("a.npy", A)
    arguments = [sys.executable, "-X", "importtime", "-m", "triton_einsum", "ijk->", "a.npy", *CPU]
    lines = subprocess.run(arguments, capture_output=True, check=True).stderr.decode().splitlines()
    imported = {x.rpartition("|")[2].strip() for x in lines}
    assert "numpy" in imported and not imported & {"netCDF4", "zarr", "scipy", "torch", "h5py"}
    assert not {x.rpartition(".formats.")[2] for x in imported if ".formats." in x} & FORMATS.keys()


@pytest.mark.parametrize("kind", ["netcdf3", "torch_save", "matlab5"])
@pytest.mark.parametrize("kept", [slice(-1), slice(-100), slice(50)], ids=str)
def test_a_truncated_file(kind, kept):
    SAVE[kind]("f")
    Path("f").write_bytes(Path("f").read_bytes()[kept])
    assert_refused("truncated", "show", "f:x")


@pytest.mark.parametrize("file_format", CLASSIC)
def test_classic_variables_are_what_netcdf4_gives(file_format):
    with netCDF4.Dataset("a.nc", "w", format=file_format) as file:
        file.createDimension("t", None), file.createDimension("x", 3)
        packed = file.createVariable("packed", "i2", ("t", "x"), fill_value=-9)
        packed[:] = [[1, -9, 3], [4, 5, 600]]
        packed.setncatts(
            {"scale_factor": np.float32(0.5), "add_offset": np.float32(7), "valid_max": np.int16(9)}
        )
        file.createVariable("short", "i4", ("t",))[0] = 1
        file.createVariable("plain", "i2", ("x",))[:] = [1, 2, 3]
        file.createVariable("bytes", "i1", ("t", "x"))[:] = -np.ones((2, 3))
        file["bytes"]._Unsigned = "true"
        file.createVariable("scalar", "f8")[...] = 2.5
        file.createVariable("text", "S1", ("x",))
    with netCDF4.Dataset("a.nc") as file:
        for name in file.variables.keys() - {"text"}:
            wanted = file[name][...]
            wanted = wanted.astype(float) if name == "short" else wanted
            assert_same(
                read(f"a.nc:/{name}"), np.ma.filled(wanted, np.nan if wanted.dtype.kind == "f" else 0)
            )
    assert_refused("holds text", "show", "a.nc:text")
    os.truncate("a.nc", os.path.getsize("a.nc") - 2)  # its last byte is padding
    assert_refused("truncated", "show", "a.nc:plain")


def test_a_variable_that_is_short_along_its_last_axis():
    """The netCDF4 package puts 3 and 4 in the first row, which is why it does not read netCDF-4 for us."""
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 2), file.createDimension("t", None)
        file.createVariable("long", "f4", ("t",))[:] = np.ones(4)
        file.createVariable("short", "f4", ("x", "t"))[:, :2] = [[1, 2], [3, 4]]
    np.testing.assert_array_equal(read("a.nc:short"), [[1, 2, np.nan, np.nan], [3, 4, np.nan, np.nan]])


def weather(lon=(0.0, 120.0, 240.0)):
    values = np.array([[1.5, np.nan, 0], [4, 5, 6]])
    coordinates = {"lat": [10, 20], "lon": ("lon", list(lon), {"units": "degrees_east"})}
    return xarray.Dataset({"t": (("lat", "lon"), values, {"units": "K"})}, coordinates, {"title": "été"})


def save_weather(path, dataset, form, **options):
    if isinstance(form, int):
        dataset.to_zarr(path, zarr_format=form, consolidated=False, **options)
    else:
        dataset.to_netcdf(path, format=form, engine="netcdf4", **options)


def opened(path):
    options = {"engine": "zarr", "consolidated": False} if path.endswith(".zarr") else {"engine": "netcdf4"}
    return xarray.load_dataset(path, **options)


@pytest.mark.parametrize("output", ["b.nc", "b.zarr"])
@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF4", 2, 3])
def test_a_new_file_has_its_dimensions_and_coordinates(form, output):
    save_weather("a", weather(), form)
    program = "flipped[x,y] = t[y,x]; part[y,x] = u[y,x]"
    outputs = ("-o", f"flipped={output}:flipped", "-o", f"part={output}:part")
    command("eval", program, "t=a:t", "u=a:t[:,::2]", *outputs, *CPU)
    found = opened(output)
    xarray.testing.assert_identical(found.flipped, weather().t.T.rename("flipped"))
    assert (found.part.values.tolist(), found.part.lon_2.values.tolist()) == ([[1.5, 0], [4, 6]], [0, 240])
    command("...->...", "a:{k}", "-o", f"all{output}:{{k}}", *CPU)
    xarray.testing.assert_identical(opened(f"all{output}"), weather())


def test_netcdf4_can_add_to_a_new_file():
    command("random", "2x3", "-o", "a.nc:x", "-o", "a.nc:g/y", "3")
    with netCDF4.Dataset("a.nc", "a") as file:
        file.createVariable("z", "f4", file["x"].dimensions)[:] = 1
        assert file["g/y"].dimensions == ("y_dim_0",)
    assert_same(read("a.nc:z"), np.ones((2, 3), np.float32))
    assert_refused("cannot hold float16", "random", "2:float16", "-o", "b.nc:x")


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", 2, 3])
def test_files_on_other_grids_are_not_stacked(form):
    save_weather("a1", weather(), form)
    save_weather("a2", weather(lon=(1.0, 2.0, 3.0)), form)
    assert_refused("coordinates of lon differ", "show", "a?:t")
    for number in (1, 2):
        grid = weather().assign_coords(height=(("lat", "lon"), np.full((2, 3), number)))
        save_weather(f"b{number}", grid, form)
    assert_refused("coordinates height differ", "show", "b?:t")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(
    "encoding",
    [
        {"dtype": "i2", "scale_factor": 0.25, "add_offset": 3.0, "_FillValue": -99},
        {"dtype": "f4", "_FillValue": -999.9},
        {"dtype": "f4", "_FillValue": None, "missing_value": 1e20},
        {},
    ],
    ids=str,
)
def test_zarr_has_xarrays_packing_and_gaps(version, encoding):
    save_weather("a.zarr", weather(), version, encoding={"t": encoding})
    np.testing.assert_array_equal(read("a.zarr:t"), weather().t.values)


@pytest.mark.parametrize("version", [2, 3])
def test_the_fill_value_of_a_plain_zarr_array_is_a_number(version):
    array = zarr.create_array("a.zarr", shape=(4,), chunks=(2,), dtype=">i4", zarr_format=version)
    array[0] = 7
    assert_same(read("a.zarr/"), np.int32([7, 0, 0, 0]))


def test_a_fill_value_among_the_attributes_of_version_2():
    attributes = {"_ARRAY_DIMENSIONS": ["x"], "_FillValue": -999}
    zarr.create_array(
        "a.zarr", data=np.float32([1, -999]), fill_value=None, attributes=attributes, zarr_format=2
    )
    assert_same(read("a.zarr"), np.float32([1, np.nan]))


def test_a_checkpoint_sees_a_changed_chunk():
    save_zarr("a.zarr")
    with probing() as inputs:
        before = inputs.open("a.zarr:x").place
        assert inputs.open("a.zarr/x").place[-1] == before[-1]
        zarr.open_array("a.zarr/x")[3, 4] = 0
        assert inputs.open("a.zarr:x").place != before


def test_zarr_stores_that_are_refused():
    zarr.create_array("pickled", data=A, compressors=numcodecs.Pickle(), zarr_format=2)
    assert_refused("never unpickled", "show", "pickled")
    zarr.create_array("large", shape=(1 << 30,), chunks=(1 << 30,), dtype="f4")
    assert_refused("limit is 2", "show", "large")
    save_zarr("a.zarr")
    assert_refused("no array", "show", "a.zarr:../large")
    Path("a.zarr/x/c/0/0/0").write_bytes(b"damage")
    assert_refused("damaged", "show", "a.zarr")
    Path("a.zarr/x/zarr.json").write_text(json.dumps({"zarr_format": 3}))
    assert_refused("damaged", "show", "--list", "a.zarr")
    assert_refused("only local", "show", "s3://bucket/a.zarr:x")


def test_a_store_is_written_whole_and_once(monkeypatch):
    np.save("a.npy", A)
    command("ijk", "a.npy", "-o", "one.zarr/", *CPU)
    assert_same(zarr.open_array("one.zarr")[...], A)
    command("random", "scalar", "0x2:bool", "-o", "two.zarr:g/s", "-o", "two.zarr:e")
    assert (read("two.zarr:g/s").shape, read("two.zarr:e").shape) == ((), (0, 2))
    for output in ("one.zarr", "two.zarr:x", "two.zarr:e[0]"):
        assert_refused("neither added to nor replaced", "random", "2", "-o", output)
    for output in ("two.zarr/x", "two.zarr/g/s/0.0", "two.zarr/e/zarr.json"):
        assert_refused("not added to", "random", "2", "-o", output)
    assert_refused("cannot be a name", "random", "2", "-o", "new.zarr:../x")
    assert_refused("bfloat16", "random", "2:bfloat16", "-o", "new.zarr:x")
    assert_refused("same output", "random", "2", "2", "-o", "new.zarr", "-o", "new.zarr:x")
    monkeypatch.setattr(zarr_writing, "index_of", lambda box: open("/dev/full", "wb", 0).write(b"x"))  # noqa: SIM115
    with pytest.raises(OSError, match="No space"):
        command("ijk", "a.npy", "-o", "new.zarr:x", *CPU)
    assert sorted(os.listdir()) == ["a.npy", "one.zarr", "two.zarr"]


def recompress(path):
    with zipfile.ZipFile(path) as old:
        entries = {x: old.read(x) for x in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in entries.items():
            new.writestr(name, data)


@pytest.mark.parametrize("form", ["mapped", "legacy", "compressed"])
def test_torch_tensors_of_every_layout(form):
    x, z = torch.from_numpy(A), torch.tensor([1 + 2j, 3j])
    tensors = {
        "view": (x[1:, ::2].permute(2, 0, 1), A[1:, ::2].transpose(2, 0, 1)),
        "expanded": (x[0, :, :1].expand(2, 5, 3), np.broadcast_to(A[0, :, :1], (2, 5, 3))),
        "parameter": (torch.nn.Parameter(x[3, 4, 5]), A[3, 4, 5, ...]),
        "half": (x.bfloat16(), A.astype(ml_dtypes.bfloat16)),
        "conjugate": (z.conj(), np.complex64([1 - 2j, complex(0, -3)])),
        "negated": (z.clone().conj().imag, np.float32([-2, -3])),
        "empty": (torch.zeros(0, 2, dtype=torch.bool), np.zeros((0, 2), bool)),
    }
    if form != "legacy":
        tensors["float8"] = torch.tensor([1.5, -448]).to(torch.float8_e4m3fn), np.float32([1.5, -448])
    saved = {"epoch": 3, "state": [{0: {name: x for name, (x, _) in tensors.items()}}]}
    torch.save(saved, "a.pt", _use_new_zipfile_serialization=form != "legacy")
    if form == "compressed":
        recompress("a.pt")
    assert listed("a.pt") == [f"state.0.0.{x}" for x in tensors]
    for name, (_, wanted) in tensors.items():
        assert_same(read(f"a.pt:state.0.0.{name}"), wanted)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_torch_files_that_are_refused(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    x, loop = torch.ones(2), []
    loop.append(loop)
    for number, (saved, said) in enumerate(
        [
            ({"w": x, "other": MakesAFolder()}, "could run code"),
            ({"w": x, "args": argparse.Namespace()}, "holds argparse.Namespace"),
            ({"a.b": x, "a": {"b": x}}, "ambiguous"),
            (x.to_sparse(), "sparse"),
            (x.to("meta"), "no data"),
            (loop, "limit"),
        ]
    ):
        torch.save(saved, f"{number}.pt")
        assert_refused(said, "show", f"{number}.pt")
    assert not os.path.exists("ran")
    torch.save({"w": x}, "newer.pt", pickle_protocol=4)
    assert_refused("pickle_protocol", "show", "newer.pt")
    monkeypatch.setattr(torch_save, "_LARGEST_UNMAPPED", 10)
    torch.save(x, "old.pt", _use_new_zipfile_serialization=False)
    assert_refused("cannot be mapped", "show", "old.pt")


def test_matlab_classes(monkeypatch):
    numbers = {
        "z": np.complex64([[1 + 2j, 3]]),
        "flag": np.array([[True], [False]]),
        "none": np.zeros((0, 3)),
    }
    others = {"note": "text", "cell": np.array([1, "a"], object), "sparse": scipy.sparse.eye(2).tocsc()}
    mask = scipy.sparse.eye(2, dtype=bool).tocsc()
    scipy.io.savemat("a.mat", {**numbers, **others, "mask": mask, "s": {**others, "inner": numbers}})
    assert listed("a.mat") == [*numbers, *(f"s/inner/{x}" for x in numbers)]
    for prefix in ("", "s/inner/"):
        for name, wanted in numbers.items():
            assert_same(read(f"a.mat:{prefix}{name}"), wanted)
    for prefix in ("", "s/"):
        for name, said in zip(others, ("MATLAB char", "MATLAB cell", "sparse MATLAB")):
            assert_refused(said, "show", f"a.mat:{prefix}{name}")
    monkeypatch.setattr(matlab5, "_LARGEST_VARIABLE", 10)
    scipy.io.savemat("b.mat", {"x": A})
    assert_refused("over the limit", "show", "b.mat")


def test_a_matlab_double_that_is_stored_as_bytes():
    scipy.io.savemat("a.mat", {"x": np.uint8([[200, 100]])})
    data = bytearray(Path("a.mat").read_bytes())
    assert data[144] == 9  # the class in the array's flags: mxUINT8_CLASS
    data[144] = 6  # mxDOUBLE_CLASS, as MATLAB saves [200 100]
    Path("a.mat").write_bytes(data)
    assert_same(read("a.mat"), np.array([[200.0, 100.0]]))
