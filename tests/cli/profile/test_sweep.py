"""`einsum profile --sweep`."""

import csv
import io

import numpy as np
import pytest

from triton_einsum.cli.jobs.sweep import points_of, swept_from
from triton_einsum.cli.request import Request
from triton_einsum.cli.spellings import parse_sweep
from triton_einsum.planner.errors import EinsumError

from ..test_run import on_a_terminal

TOO_LARGE = 10**8  # a square of this side fits no machine


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def inputs_at(shapes, *sweeps):
    swept = swept_from([parse_sweep(x) for x in sweeps])
    return [" ".join(x.inputs) for _, x in points_of(Request("", shapes.split()), swept)]


@pytest.mark.parametrize(
    ("shapes", "sweeps", "wanted"),
    [
        ("nxn n 3x3 scalar", ["n=2,4,2"], ["2x2 2 3x3 scalar", "4x4 4 3x3 scalar"]),
        ("8xnxm:float16", ["n=1,2", "m=5,6"], [f"8x{n}x{m}:float16" for n in (1, 2) for m in (5, 6)]),
        ("nxxnyxctx", ["nx=2", "ny=3", "ctx=4"], ["2x3x4"]),
        ("xxx 2xx", ["x=7"], ["7x7 2x7"]),
        ("n×nx2", ["n=3"], ["3x3x2"]),
        ("n2xn missing.npy", ["n=3", "n2=4"], ["4x3 missing.npy"]),
    ],
)
def test_names_in_shapes(shapes, sweeps, wanted):
    assert inputs_at(shapes, *sweeps) == wanted


@pytest.mark.parametrize(
    ("shapes", "sweeps", "said"),
    [
        ("nxm", ["n=2"], "add --sweep m="),
        ("ctxxm", ["ctx=2"], "add --sweep m="),
        ("nxn", ["n=2", "m=2"], "m is swept, but no shape has it"),
        ("nxn", ["n=2", "n=3"], "swept twice"),
        ("axb", ["a=2", "b=3", "axb=4"], "may be axb, or a by b"),
        ("n -", ["n=2"], "must be a regular file"),
        *(("n", [x], "is not a size") for x in ("n=", "n=2,,3", "n=0", "n=-1", "n=1.5", "n=" + "9" * 19)),
        *(("n", [x], "a name and its values") for x in ("n", "=2", "2=2", "a b=2")),
        ("3", ["dtype=float32,real"], "float64"),
    ],
)
def test_what_is_no_sweep(shapes, sweeps, said):
    with pytest.raises(EinsumError, match=said):
        inputs_at(shapes, *sweeps)


def test_a_programs_names_and_numbers_are_left_alone():
    request = Request("", ["n=nxn:int8", "a=1e3", "b=inf", "c=n"], is_program=True)
    ((_, filled),) = points_of(request, {"n": [4]})
    assert filled.inputs == ["n=4x4:int8", "a=1e3", "b=inf", "c=4"]


def test_a_typed_name_is_a_file_but_a_filled_shape_never_is(quick):
    for name in ("n", "4x4"):
        with open(name, "wb") as file:
            np.save(file, np.ones(3, "float64"))
    done = quick("ij,k->ik", "nxn", "n", "--sweep", "n=4", "--format", "json")
    assert "n is a file" in done.stderr
    assert b'[{"shape": [4, 4], "dtype": "float32", "conjugate": false}, {"shape": [3]' in done.stdout


def test_sizes_dtypes_and_peers(quick):
    sweeps = "--sweep", "n=8,16", "--sweep", "dtype=float64,uint16"
    sweep = quick.json("ij,jk->ik", "4xn", "nxn", *sweeps, "--against", "torch", "--against", "numpy")
    assert sweep["sweep"] == {"n": [8, 16], "dtype": ["float64", "uint16"]} and sweep["processor"]
    wanted = [{"n": n, "dtype": dtype} for n in (8, 16) for dtype in ("float64", "uint16")]
    assert [x["at"] for x in sweep["points"]] == wanted
    for point in sweep["points"]:
        n, dtype = point["at"].values()
        assert (point["shape"], point["dtype"]) == ([4, n], dtype) and point["error"] < 1e-14
        assert point["tflops"] == pytest.approx(2 * 4 * n * n / point["seconds"] / 1e12)
        assert list(point["ceilings"]["tflops"]) == [dtype]
        torch, numpy = point["against"]
        assert ("failed" in torch) == (dtype == "uint16")
        assert numpy["speedup"] == pytest.approx(numpy["seconds"] / point["seconds"])
    measured = (quick.folder / "ceilings.log").read_text().splitlines()
    assert measured == ["i->i float32", "ik,jk->ij float64", "ki,kj->ij uint16"]


def test_a_failed_point_loses_no_other(quick):
    job = "(hd)j->hdj", "nxn", "--size", "h=2", "--sweep", f"n=4,{TOO_LARGE},5,6", "--against", "numpy"
    done = quick(*job, "--format", "csv", "--plot", "sweep.svg", code=1)
    rows = list(csv.DictReader(io.StringIO(done.stdout.decode())))
    assert [x["n"] for x in rows] == ["4", str(TOO_LARGE), "5", "6"] and "2 of 4 points failed" in done.stderr
    assert "profiling needs" in rows[1]["failed"] and rows[2]["failed"] and not rows[1]["seconds"]
    for row in rows[0], rows[3]:
        assert float(row["numpy_speedup"]) == float(row["numpy_seconds"]) / float(row["seconds"])
        assert (row["error"], row["failed"], row["dtype"]) == ("0.0", "", "float32")
    assert "numpy" in (quick.folder / "sweep.svg").read_text()


def test_a_program(quick):
    job = "y[i] = exp(A[i,k]) * x[k]", "A=3xn", "x=n", "--sweep", "n=4,8", "--sweep", "dtype=float64"
    points = quick.json(*job)["points"]
    assert [x["job"]["inputs"]["A"] for x in points] == [
        {"shape": [3, n], "dtype": "float64"} for n in (4, 8)
    ]
    assert all(x["error"] < 1e-14 for x in points)


def test_one_job_as_csv_keeps_a_formula_as_text(quick):
    header, row = quick("->", "scalar", "--format", "csv").stdout.decode().splitlines()
    assert header == "equation,dtype,seconds,spread,tflops,gb_per_second,share,error,failed,device,processor"
    assert row.startswith("'->,float32,")


def test_a_terminal_sees_each_point_end(quick):
    shown = on_a_terminal(quick, "stderr", "i->", "n", "--sweep", "n=2,3")
    assert "point 1 of 2: n=2 takes" in shown and "point 2 of 2: n=3 takes" in shown


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("i n --sweep n=2 --trace t.json", "--trace is for one job"),
        ("i n --sweep n=2 --emit code", "--emit is for one job"),
        ("i n --sweep n=2 --against cupy", "cupy"),
        ("i n --sweep n=2 --json --format csv", "disagree"),
        ("i share --sweep share=2 --format csv", "a column share already"),
        ("i 3 --sweep dtype=int8 --dtype int8", "takes the place of --dtype"),
        ("i,i n 5 --sweep n=2,3", "at n=2: label 'i'"),
        ("y=x[i] x=3 unused=n --sweep n=2,3", "are the same job"),
        ("ij nxn", "add --sweep n="),
        ("ij 2nxn --sweep n=2", "'2n' is neither"),
    ],
)
def test_refusals_come_before_any_timing(untimed, arguments, said):
    assert said in untimed.refusal(*arguments.split())
    assert not list(untimed.folder.iterdir())


def test_on_a_gpu(simulated):
    simulated.configure(blocks=1, whole=250)  # larger launches measure the ceilings, or flush the cache
    sweep = "--sweep", f"n=24,{TOO_LARGE},40", "--repeats", 1
    points = simulated.json("profile", "ij->ji", "nxn", *sweep, code=1)["points"]
    assert [x.get("error") for x in points] == [0, None, 0] and "profiling needs" in points[1]["failed"]
    assert all(x["steps"][0]["launches"][0]["registers"] for x in points[::2])
