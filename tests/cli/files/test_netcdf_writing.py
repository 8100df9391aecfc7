"""A variable that is written into a netCDF file, as the netCDF4 package then reads it."""

import json
import shlex
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest

from triton_einsum import EinsumError

from .hdf5_support import read
from .test_containers import assert_refused, command
from .test_files import folder  # noqa: F401

pytestmark = pytest.mark.usefixtures("folder")
T = np.arange(18.0).reshape(2, 3, 3)


def words(line):
    return *shlex.split(line), "--device", "cpu"


def einsum(line):
    assert command(*words(line)).exit_code == 0


def save(path="f.nc", order=("time", "lat", "lon"), lat=(10, 20, 30), time=(0, 1), lat_dtype="f8"):
    """lat and lon have one size, so a reader that guesses by size goes wrong."""
    with netCDF4.Dataset(path, "w") as file:
        file.title = "a run"
        for name, size in {"time": None, "lat": 3, "lon": 3}.items():
            file.createDimension(name, size)
        file.createVariable("lat", lat_dtype, ("lat",))[:] = lat
        file["lat"].units = "degrees_north"
        file.createVariable("time", "i4", ("time",))[:] = time
        t = file.createVariable("t", "i2", order, fill_value=-1, zlib=True)
        t.setncatts({"units": "K", "long_name": "warmth", "scale_factor": 0.5, "valid_max": np.int16(40)})
        t[:] = T


def variable(name, path="f.nc"):
    with netCDF4.Dataset(path) as file:
        found = file[name]
        return found.dimensions, found[...], {k: x for k, x in found.__dict__.items() if k != "_FillValue"}


@pytest.mark.parametrize(
    ("line", "dimensions", "values"),
    [
        ("run tyx->x f.nc:t", "lon", T.sum((0, 1))),
        ("run tyx->xty f.nc:t", "lon time lat", T.transpose(2, 0, 1)),
        ("run t...->... f.nc:t", "lat lon", T.sum(0)),
        ("run tyx-> f.nc:t", "", T.sum()),
        ("run yx->xy f.nc:t[1]", "lon lat", T[1].T),
        ("run tyx,tzx->yz f.nc:t f.nc:t", "lat lat", np.einsum("tyx,tzx->yz", T, T)),
        ("run tyx->(ty)x f.nc:t", "r_dim_0 lon", T.reshape(6, 3)),
        ("run --words 'a b c -> c (a b)' f.nc:t", "lon r_dim_1", T.reshape(6, 3).T),
        ("run ntyx->nx f*.nc:t", "r_dim_0 lon", T.sum((0, 1))[None]),
        ("run i,j->ij ones.npy ones.npy --add f.nc:t[0]", "lat lon", T[0] + 1),
        ("run i ones.npy", "r_dim_0", np.ones(3)),
        ("eval 's[a,b] = t[n,b,a]; r[i,j] = 2 * s[i,j] + 1' f.nc", "lon lat", 2 * T.sum(0).T + 1),
        ("eval 'r[n,y,x] = t[n+1,y,x] - t[n,y,x]' f.nc", "r_dim_0 lat lon", T[1:] - T[:1]),
        ("eval 'r[y,x] = t[0,2-y,x]' f.nc", "r_dim_0 lon", T[0, ::-1]),
        ("eval 't[0,y,x] = 0' f.nc", "time lat lon", T * [[[0]], [[1]]]),
        ("grad tyx,x-> f.nc:t ones.npy --wrt 1", "lon", T.sum((0, 1))),
    ],
)
def test_an_axis_has_the_dimension_of_its_label(line, dimensions, values):
    save()
    np.save("ones.npy", np.ones(3))
    einsum(f"{line} -o f.nc:r")
    got, numbers, _ = variable("r")
    assert got == tuple(dimensions.split())
    np.testing.assert_array_equal(numbers, values)


def test_a_batch_and_a_key_attach_them_too():
    save()
    jobs = [{"equation": f"tyx->{x}", "inputs": ["f.nc:t"], "output": f"f.nc:g/{x}"} for x in "xy"]
    Path("jobs").write_text("\n".join(map(json.dumps, jobs)))
    einsum("batch jobs")
    einsum("run i f.nc:g/{k} -o f.nc:sum_{k}")
    assert [variable(x)[0] for x in ("g/x", "g/y", "sum_x", "sum_y")] == [("lon",), ("lat",)] * 2


def test_an_update_keeps_what_holds_and_netcdf_can_append():
    save()
    with netCDF4.Dataset("f.nc", "a") as file:
        file["t"][0, 0, 0] = np.ma.masked
    einsum("run tyx->tyx f.nc:t --scale 100 -o f.nc:t")
    einsum("run tyx->x f.nc:t -o f.nc:new/group/r")
    with netCDF4.Dataset("f.nc", "a") as file:
        file["t"][2] = 7
    dimensions, values, attributes = variable("t")
    assert (dimensions, attributes) == (("time", "lat", "lon"), {"units": "K", "long_name": "warmth"})
    assert values.tolist() == np.ma.masked_equal([*(100 * T), np.full((3, 3), 7)], 0).tolist()


@pytest.mark.parametrize(
    ("line", "attributes"),
    [
        ("run tyx->xyt f.nc:t -o f.nc:r", {"units": "K", "long_name": "warmth"}),
        ("run tyx->yx f.nc:t --scale 1/2 -o f.nc:r", {"units": "K"}),
        ("run tyx,tyx->tyx f.nc:t f.nc:t -o f.nc:t", {}),
        ("eval 'r[n,y,x] = log(t[n,y,x] + 1)' f.nc -o f.nc:t", {}),
        ("eval 'r[y,x] = mean(where(t[n,y,x] > 1, t[n,y,x], 0), n)' f.nc -o f.nc:r", {"units": "K"}),
        ("eval 'r[n,y,x] = where(t[n,y,x] > 1, 1.0, 0)' f.nc -o f.nc:r", {}),
        ("eval 't[0,y,x] = 0' f.nc -o f.nc:t", {"units": "K", "long_name": "warmth"}),
        ("eval 't[n,y,x] += 1' f.nc -o f.nc:t", {"units": "K", "long_name": "warmth"}),
    ],
)
def test_units_stay_only_with_the_same_quantity(line, attributes):
    save()
    einsum(line)
    assert variable(line[-1])[2] == attributes


def test_numbers_alone_keep_the_replaced_variables_dimensions():
    save()
    np.save("t.npy", -T)
    einsum("run ijk t.npy -o f.nc:t")
    assert variable("t")[0] == ("time", "lat", "lon")


def test_other_coordinates_make_another_dimension():
    save()
    save("g.nc", lat=(30, 20, 10))
    einsum("run tyx->y g.nc:t -o f.nc:a")
    einsum("run tyx->y f.nc:t[:,::-1] -o f.nc:b")
    einsum("run tyx->y f.nc:t[:,[0,2]] -o f.nc:c")
    assert [variable(x)[0] for x in "abc"] == [("lat_2",), ("lat_2",), ("lat_3",)]
    assert variable("lat_2")[1].tolist() == [30, 20, 10] and variable("lat_3")[1].tolist() == [10, 30]
    assert variable("lat_3")[2] == {"units": "degrees_north"}


def test_every_variable_is_copied_to_another_file():
    save()
    netCDF4.Dataset("g.nc", "w").close()
    einsum("run ... f.nc:{k} -o g.nc:{k}")
    assert [variable(x, "g.nc")[0] for x in ("t", "lat")] == [("time", "lat", "lon"), ("lat",)]
    einsum("run ... f.nc:{k} -o new.h5:{k}")
    with h5py.File("new.h5") as file:
        assert (dict(file.attrs), file["t"].attrs["units"]) == ({"title": b"a run"}, b"K")
        assert [x.label for x in file["t"].dims] == ["time", "lat", "lon"]


def test_what_netcdf_cannot_say_is_refused():
    save()
    assert_refused("lon and lat|lat and lon", *words("run yx->xy f.nc:t[0] --add f.nc:t[0] -o f.nc:r"))
    assert_refused("cannot hold float16", *words("run tyx f.nc:t --out-dtype f16 -o f.nc:r"))


def test_a_plain_dataset_keeps_its_scales_and_attributes():
    with h5py.File("f.h5", "w") as file:
        file["x"], file["axis"] = T[0], [1, 2, 3]
        file["x"].dims[1].attach_scale(file["axis"])
        file["x"].attrs["note"] = "kept"
    einsum("run ij->ji f.h5:x -o f.h5:x")
    with h5py.File("f.h5") as file:
        assert [len(x) for x in file["x"].dims] == [1, 0] and file["x"].attrs["note"] == "kept"
        assert set(file) == {"x", "axis"}


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"order": ("time", "lon", "lat")}, "axis 1 is the dimension lon in f2.nc:t, but lat in f1.nc:t"),
        ({"lat": (30, 20, 10)}, "coordinates of lat differ"),
        ({"lat": (40, 50, 60)}, "coordinates of lat differ"),
        ({"time": (1, 2)}, "coordinates of time differ"),
    ],
)
def test_a_glob_refuses_files_that_are_not_aligned(other, cause):
    save("f1.nc")
    save("f2.nc", **other)
    with pytest.raises(EinsumError, match=cause):
        read("f?.nc:t")


def test_a_glob_compares_auxiliary_coordinates():
    for number in (1, 2):
        save(f"f{number}.nc")
        with netCDF4.Dataset(f"f{number}.nc", "a") as file:
            file.createVariable("height", "f4", ("lat", "lon"))[:] = number
            file["t"].coordinates = "height"
    with pytest.raises(EinsumError, match="coordinates height differ"):
        read("f?.nc:t")


def test_a_glob_compares_units():
    for number, units in enumerate(["K", "degC"]):
        save(f"f{number}.nc")
        with netCDF4.Dataset(f"f{number}.nc", "a") as file:
            file["t"].units = units
    with pytest.raises(EinsumError, match="units are 'degC'"):
        read("f?.nc:t")


def test_a_glob_stacks_periods_of_one_grid():
    save("f1.nc", lat=(0.1, 0.2, 0.3))
    save("f2.nc", lat=(0.1, 0.2, 0.3), lat_dtype="f4", time=(2, 3))
    np.testing.assert_array_equal(read("f?.nc:t"), [T, T])


@pytest.mark.parametrize("route", ["run yx->{} g.nc:t[1]", "eval 'r[{}] = t[y,x]' t=g.nc:t[1]"])
def test_a_block_takes_only_its_own_dimensions(route):
    def line(labels):
        return route.format(",".join(labels) if "eval" in route else labels) + " -o f.nc:r[0]"

    save()
    einsum("run tyx->tyx f.nc:t -o f.nc:r")
    save("g.nc", order=("time", "lon", "lat"))
    assert_refused("axis 0 is the dimension lat, but the result's is lon", *words(line("yx")))
    einsum(line("xy"))
    np.testing.assert_array_equal(variable("r")[1], [T[1].T, T[1]])
    save("g.nc", lat=(30, 20, 10))
    assert_refused("other coordinates of lat", *words(line("yx")))
    einsum("run yx->yx g.nc:t[0,::-1] -o f.nc:r[0]")
    einsum("run yx->yx f.nc:t[1,1:] -o f.nc:r[1,:2]")
    np.testing.assert_array_equal(variable("r")[1], [T[0, ::-1], T[1, [1, 2, 2]]])


def test_a_variable_is_replaced_though_its_scales_do_not_list_it():
    save()
    with h5py.File("f.nc", "a") as file:
        del file["lat"].attrs["REFERENCE_LIST"]
    einsum("run tyx->tyx f.nc:t --scale 2 -o f.nc:t")
    dimensions, values, _ = variable("t")
    assert dimensions == ("time", "lat", "lon")
    np.testing.assert_array_equal(values, 2 * T)
    with h5py.File("f.nc") as file:
        assert [len(file[x].attrs["REFERENCE_LIST"]) for x in ("lat", "lon")] == [1, 1]
