"""Coordinates that are text, 2-D or scalar, from each format that has them to each that takes them."""

import json
from pathlib import Path

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from .test_containers import assert_refused
from .test_files import folder, read  # noqa: F401
from .test_netcdf_writing import einsum, words

pytestmark = [pytest.mark.usefixtures("folder"), pytest.mark.filterwarnings("ignore:::zarr")]
GRID = np.arange(12.0).reshape(3, 4)
SAVERS = {
    "classic": lambda data, name: data.to_netcdf(name, format="NETCDF3_CLASSIC"),
    "netcdf4": lambda data, name: data.to_netcdf(name),
    "zarr2": lambda data, name: data.to_zarr(name, zarr_format=2, consolidated=False),
    "zarr3": lambda data, name: data.to_zarr(name, zarr_format=3, consolidated=False),
}
each_format = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
each_output = pytest.mark.parametrize("output", ["o.nc", "o.zarr"])


def ocean(height=2.0, lat=GRID):
    coordinates = {
        "time": ("time", [0.0, 1.0]),
        "y": ["north", "Ä é", ""],
        "lat": (("y", "x"), lat, {"units": "degrees_north"}),
        "buoy": ("x", ["a", "bb", "c", "d"]),
        "height": height,
    }
    sst = ("time", "y", "x"), np.arange(24.0).reshape(2, 3, 4), {"grid_mapping": "crs"}
    return xr.Dataset({"sst": sst, "crs": ((), np.int32(0), {"grid_mapping_name": "mercator"})}, coordinates)


def opened(path):
    options = {"engine": "zarr", "consolidated": False} if path.endswith("zarr") else {}
    return xr.load_dataset(path, **options)


@each_output
@each_format
@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("tyx->xy in:sst", lambda x: x.sum("time").T),
        ("tyx-> in:sst", lambda x: x.sum()),
        ("tyx->ty in:sst", lambda x: x.sum("x")),
        ("yx->yx in:sst[1,::-1,1:][:,[2,0]]", lambda x: x[1, ::-1, 1:][:, [2, 0]].drop_vars("time")),
        ("tx->x in:sst[:,2]", lambda x: x[:, 2].sum("time").drop_vars("y")),
        ("eval 'r[y,x] = sum(sst[t,y,x] ** 2, t)' sst=in:sst", lambda x: (x**2).sum("time")),
    ],
)
def test_a_new_file_has_the_coordinates_that_xarray_would_keep(line, wanted, save, output):
    save(ocean(), "in")
    einsum(f"{line} -o {output}:r")
    got = opened(output)
    xr.testing.assert_equal(got["r"], wanted(ocean()["sst"]))
    if got["r"].ndim == 2 and "time" not in got["r"].dims:
        assert got[got["r"].grid_mapping].grid_mapping_name == "mercator"
    assert "lat" not in got or got["lat"].units == "degrees_north"


@each_output
def test_results_share_a_grid_only_if_it_is_theirs(output):
    ocean().drop_vars("y").to_netcdf("a.nc")
    ocean(10.0, GRID + 1).drop_vars("y").to_netcdf("b.nc")
    text = "p[y,x] = a[t,y,x]; q[y,x] = 2 * a[t,y,x]; r[y,x] = b[t,y,x]; lat[y,x] = a[t,y,x] * b[t,y,x]"
    einsum(
        f"eval '{text}' a=a.nc:sst b=b.nc:sst " + " ".join(f"-o {x}={output}:{x}" for x in [*"pqr", "lat"])
    )
    got = opened(output)
    named = {x: got[x].encoding["coordinates"].split() for x in [*"pqr", "lat"]}
    grids = {x: [got[y].values.tolist() for y in names if y.startswith("lat")] for x, names in named.items()}
    assert grids == {"p": [GRID.tolist()], "q": [GRID.tolist()], "r": [(GRID + 1).tolist()], "lat": []}
    assert named["p"] == named["q"] and named["lat"] == ["buoy"]


@each_format
def test_a_stack_keeps_what_all_its_files_share(save):
    save(ocean(2.0), "in1")
    save(ocean(10.0).assign_coords(time=[2.0, 3.0]), "in2")
    einsum("ntyx->yx in?:sst -o o.nc:r")
    assert set(opened("o.nc")["r"].coords) == {"y", "lat", "buoy"}


@each_format
@pytest.mark.parametrize("name", ["y", "buoy"])
def test_files_whose_names_of_places_differ_are_not_stacked(save, name):
    data = ocean()
    save(data, "in1")
    save(data.assign_coords({name: (data[name].dims, data[name].values[::-1])}), "in2")
    assert_refused(f"coordinates( of)? {name} differ", *words("ntyx->yx in?:sst"))


def coordinates_of(path, name):
    got = opened(path)
    return {x: got[x] for x in got[name].encoding.get("coordinates", "").split()}


def test_an_output_that_is_written_again_names_only_coordinates_that_are_its_own():
    ocean().to_netcdf("a.nc")
    ocean(10.0, GRID + 1e-9).to_netcdf("b.nc")
    for name, wanted in (("a", "buoy height lat"), ("a", "buoy height lat"), ("b", "buoy")):
        einsum(f"tyx->yx {name}.nc:sst -o o.nc:r")
        assert sorted(coordinates_of("o.nc", "r")) == wanted.split()
        assert set(opened("o.nc").variables) == {"r", "y", "buoy", "height", "lat", "crs"}
        assert opened("o.nc")["r"].grid_mapping == "crs"


@pytest.mark.parametrize("mapping", ["crs", "crs: y lat"])
def test_an_update_in_place_changes_no_coordinate(mapping):
    data = ocean()
    data["sst"].attrs["grid_mapping"], data["crs"].attrs["false_easting"] = mapping, np.nan
    data.to_netcdf("a.nc")
    einsum("tyx->tyx a.nc:sst --scale 2 -o a.nc:sst")
    xr.testing.assert_identical(opened("a.nc").drop_vars("sst"), data.drop_vars("sst"))
    assert sorted(coordinates_of("a.nc", "sst")) == ["buoy", "height", "lat"]
    assert opened("a.nc")["sst"].grid_mapping == mapping


def test_a_file_of_the_classic_model_gets_only_its_own_types():
    ocean().to_netcdf("a.nc", format="NETCDF4_CLASSIC")
    xr.Dataset({"p": (("s", "n"), np.ones((2, 2)))}, {"s": ["a", "b"], "n": [2**40, 3]}).to_netcdf("b.nc")
    einsum("sn->sn b.nc:p -o a.nc:p")
    einsum("tyx->tyx a.nc:sst --scale 2 -o a.nc:sst")
    assert_refused("classic model", *words("eval 'm[s,n] = p[s,n] > 0' b.nc -o m=a.nc:m"))
    got = opened("a.nc")
    assert "s" not in got.variables and got["n"].values.tolist() == [2**40, 3] and got["n"].dtype == float
    assert "buoy" in coordinates_of("a.nc", "sst")  # whose last axis is the length of each name


def test_another_grid_does_not_get_the_projection():
    ocean().to_netcdf("a.nc")
    np.save("w.npy", np.ones((3, 4, 2, 5)))
    einsum("tyx,yxab->tab a.nc:sst w.npy -o o.nc:r")
    assert set(opened("o.nc").variables) == {"r", "time", "height"}


def test_a_job_of_a_batch_sees_the_coordinates_that_an_earlier_one_wrote():
    ocean().to_netcdf("a.nc")
    jobs = [
        {"equation": "yx->yx", "inputs": ["a.nc:lat"], "scale": 2, "output": "a.nc:lat"},
        {"equation": "tyx->yx", "inputs": ["a.nc:sst"], "output": "a.nc:total"},
    ]
    Path("jobs").write_text("".join(json.dumps(x) + "\n" for x in jobs))
    einsum("batch jobs")
    assert coordinates_of("a.nc", "total")["lat"].values.tolist() == (2 * GRID).tolist()


@each_output
def test_a_copy_of_a_file_has_each_coordinate_once(output):
    ocean().drop_vars(["y", "buoy"]).to_netcdf("a.nc")
    einsum(f"...->... a.nc:{{k}} -o {output}:{{k}}")
    assert set(opened(output).variables) == {"sst", "crs", "lat", "height", "time"}


def test_equal_numbers_in_other_units_or_projections_disagree():
    for day in (1, 2):
        data = ocean().assign_coords(day=np.datetime64(f"2020-01-0{day}", "ns"))  # 0 days since that day
        data["crs"].attrs["longitude_of_projection_origin"] = day
        data.to_netcdf(f"in{day}.nc")
    for line in ("ntyx->yx in?.nc:sst", "tyx,tyx->yx in1.nc:sst in2.nc:sst"):
        Path("o.nc").unlink(missing_ok=True)
        einsum(f"{line} -o o.nc:r")
        assert set(opened("o.nc").variables) == {"r", "y", "lat", "buoy", "height"}


def test_long_ids_are_compared_exactly():
    for name, ids in (("in1", [72503014732, 72503014733]), ("in2", [72503014733, 72503014732])):
        xr.Dataset({"p": ("s", [1.0, 2.0])}, {"id": ("s", ids)}).to_netcdf(name)
    assert_refused("coordinates id differ", *words("ns->s in?:p"))


@pytest.mark.parametrize("line", ["ab->a a.nc:cov[:2,1:]", "a a.nc:g/t[3:]", "a a.nc:late", "a a.nc:packed"])
def test_what_does_not_fit_or_cannot_be_read_is_left_out(line):
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("x", 3)
        file.createVariable("lon", "f8", ("x",))[:] = [5, 6, 7]
        file.createVariable("when", "i8", ("x",))[:] = [2**60 + 1, -(2**63), 0]
        file.createVariable("odd", "i2", ("x",)).scale_factor = [1.0, 2.0]
        file["when"].units = "nanoseconds since 2000-01-01"
        group = file.createGroup("g")
        group.createDimension("x", 5)
        for place, name, axes, named in (
            (file, "cov", "xx", "lon"),
            (group, "t", "x", "lon"),
            (file, "late", "x", "when"),
            (file, "packed", "x", "odd"),
        ):
            place.createVariable(name, "f8", tuple(axes))[:] = 1
            place[name].coordinates = named
    einsum(f"{line} -o o.nc:r")
    assert list(opened("o.nc").variables) == ["r"]


def test_names_are_equal_across_formats():
    for name, save in SAVERS.items():
        save(ocean(), f"in-{name}")
    assert read("in-*:sst").shape == (4, 2, 3, 4)


@pytest.mark.parametrize("kind", ["netcdf4", "zarr2", "zarr3"])
def test_a_missing_time_is_a_gap(kind):
    waits = np.array([1, "NaT", 3], "timedelta64[h]").astype("timedelta64[ns]")
    SAVERS[kind](xr.Dataset({"wait": ("i", waits), "whole": ("j", waits[::2])}), "in")
    np.testing.assert_array_equal(read("in:wait"), [1, np.nan, 3])
    assert read("in:whole").dtype == np.int64


@pytest.mark.parametrize("dtype", ["bool", "complex64"])
def test_a_type_that_netcdf_lacks_is_named_in_the_file(dtype):
    """Otherwise netCDF 4.9.0 does not list the variable."""
    np.save("a.npy", values := np.array([0, 1, 1], dtype))
    einsum("i a.npy -o o.nc:a")
    einsum("i a.npy -o o.nc:b")
    with h5py.File("o.nc") as file:
        assert [x for x, y in file.items() if isinstance(y, h5py.Datatype)] == [f"{dtype}_t"]
        assert file["a"].id.get_type().committed() and file["b"].id.get_type().committed()
    np.testing.assert_array_equal(read("o.nc:b"), values, strict=True)
