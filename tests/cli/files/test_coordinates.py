"""Coordinates that are text, 2-D or scalar, from each format that has them to each that takes them."""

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


def test_an_output_that_is_written_again_names_its_new_coordinates():
    ocean().to_netcdf("a.nc")
    ocean(10.0, GRID + 1).to_netcdf("b.nc")
    for name, lat, data in (
        ("a", "lat", ocean()),
        ("b", "lat_2", ocean(10.0, GRID + 1)),
        ("a", "lat", ocean()),
    ):
        einsum(f"tyx->yx {name}.nc:sst -o o.nc:r")
        found = coordinates_of("o.nc", "r")
        assert len(found) == 3 and found[lat].values.tolist() == data["lat"].values.tolist()
        assert found[lat.replace("lat", "height")].item() == data["height"].item()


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
