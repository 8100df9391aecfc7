"""Programs that index, in each command and under each way of running."""

import re

import numpy as np
import pytest

from ..support import samples

# A shifted read, a gather, a scatter, an update in place and a function along an index.
MESH = """d[n] = u[n+1] - u[n]
u[conn[e,i]] += K[e,i,j] * d[conn[e,j]]
u[0] = 0
y[n] = cumsum(where(u[n] > 0, u[n], 0), n)"""


@pytest.fixture
def mesh(shell):
    u, K = samples([(3000,), (1500, 3, 3)], "float64")
    conn = np.random.default_rng(0).integers(0, 2999, (1500, 3), "int32")
    np.savez(shell.folder / "mesh.npz", u=u, K=K, conn=conn)
    return u, K, conn


def iterated(mesh, count):
    u, K, conn = mesh
    for _ in range(count):
        u = u + np.bincount(conn.ravel(), np.einsum("eij,ej->ei", K, np.diff(u)[conn]).ravel(), len(u))
        u[0] = 0
    return np.maximum(u, 0).cumsum()


@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        ["--check"],
        ["--memory-limit", "16KiB"],
        ["--checkpoint", "ck"],
        ["--checkpoint", "ck", "--memory-limit", "40KiB"],
        pytest.param(["--cluster", "local", "--memory-limit", "40KiB"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_each_way_of_running(shell, mesh, options, repeat):
    said = shell(
        "eval", MESH, "mesh.npz", "--repeat", repeat, "--device", "cpu", "-o", "y.npy", *options
    ).stderr
    np.testing.assert_allclose(shell.load("y.npy"), iterated(mesh, repeat), rtol=1e-12)
    assert ("check passed" in said) == ("--check" in options) and not shell.leftovers()


def test_a_checkpoint_resumes_only_with_the_same_sizes(shell, mesh):
    job = ["eval", "y[h] = max(u[(h,d),], d)", "mesh.npz", "--checkpoint", "ck", "--memory-limit", "8KiB"]
    shell(*job, "--size", "d=3", "-o", "/dev/full", code=3)
    assert "changed since the checkpoint" in shell.refusal(*job, "--size", "d=4")
    assert "resumed" in shell(*job, "--size", "d=3", "-o", "y.npy").stderr
    np.testing.assert_array_equal(shell.load("y.npy"), mesh[0].reshape(-1, 3).max(1))


@pytest.mark.parametrize("limit", [[], ["--memory-limit", "40KiB"]])
def test_a_saved_plan(shell, mesh, limit):
    job = [MESH, "mesh.npz", "--repeat", 2]
    shell("plan", *job, *limit, "--save", "plan.json")
    shell("eval", *job, "--plan", "plan.json", "-o", "y.npy")
    np.testing.assert_allclose(shell.load("y.npy"), iterated(mesh, 2), rtol=1e-12)


def test_plan_names_the_kernels_and_sorts_once(shell):
    job = ["plan", MESH, "u=3000", "K=1500x3x3", "conn=1500x3:int32", "--repeat", 5]
    kernels = [(x["kernel"], x["phase"]) for x in shell.json(*job)["steps"]]
    assert [phase for kernel, phase in kernels if kernel == "sort"] == ["once"]
    assert {("scatter", "each pass"), ("cumsum", "at the end")} <= set(kernels)
    assert b"scatter" in shell(*job, "--explain").stdout


def test_gradients(shell, mesh):
    text = "y = sum(u[conn[e,i]] ** 2, e, i) + (u[n+1] - u[n]) * index(n)"
    said = shell("grad", text, "mesh.npz", "--check", "-o", "g.npz").stderr
    u, _, conn = mesh
    with np.load(shell.folder / "g.npz") as found:
        assert list(found) == ["u"] and "check passed" in said
        counts, slopes = np.bincount(conn.ravel(), minlength=3000), np.diff(np.r_[0, np.arange(2999), 0])
        np.testing.assert_allclose(found["u"], 2 * counts * u - slopes, atol=1e-9)


@pytest.mark.slow
def test_a_profile_beside_torch_on_bare_shapes(shell):
    job = ["profile", MESH, "u=300", "K=150x3x3", "conn=150x3:int32", "--device", "cpu", "--against", "torch"]
    found = shell.json(*job)
    (peer,) = found["against"]
    tests = (
        "y = mean(x[k] > 0, k) + argmax(x[k] > 0, k) + sum((x[k] > 0) - (x[k] < 0) + where(x[k], 1, 2), k)"
    )
    assert shell.json("profile", tests, "x=50", *job[-4:])["against"][0]["error"] < 1e-6
    assert peer["name"] == "torch" and peer["seconds"] > 0 and peer["error"] < 1e-5


@pytest.mark.parametrize("options", [[], ["--memory-limit", "16KiB"], ["--check"]])
def test_a_position_out_of_range_keeps_the_old_output(shell, mesh, options):
    (old,) = shell.save(y=np.arange(3))
    said = shell.refusal("eval", "y[e] = u[conn[e,0] - 3000]", "mesh.npz", "-o", "y.npy", *options)
    assert said.endswith(f"but conn[e,0] - 3000 reaches {mesh[2][:, 0].min() - 3000}")
    assert "line 1, column 10: axis 0 of u" in said and (shell.load("y.npy") == old).all()


@pytest.mark.parametrize("fill", ["-999.9", "9.96921e36"])
def test_the_check_rounds_a_fill_value_as_the_job_does(shell, fill):
    shell.save(x=np.array([1, float(fill), 2], "float32"))
    text = f"c[k] = x[k]; y = sum(where(c[k] == {fill}, 0, x[k]), k)"
    assert "relative error 0," in shell("eval", text, "x=x.npy", "--check", "-o", "y.npy").stderr
    assert shell.load("y.npy") == 3


def test_a_cast_that_overflows_exits_with_1(shell, mesh):
    assert "does not fit int8" in shell.refusal("eval", "y[e,i] = int8(conn[e,i])", "mesh.npz", code=1)


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        ("d", "like h=12"),
        ("d=-1", "d=-1"),
        ("d=2.5", "d=2.5"),
        ("z=2", "no statement has that index"),
        ("d=7", "d=7"),
        (f"d={10**23}", "below 2**63"),
    ],
)
def test_bad_sizes(shell, mesh, size, cause):
    assert cause in shell.refusal("eval", "y[h,d] = u[(h,d),]", "mesh.npz", "--size", size)


def test_dotted_names_come_from_a_file_or_an_argument(shell):
    shell.save(last=np.array([10.0, 20]))
    np.savez(shell.folder / "model.npz", **{"h.0.w": [1.0, 2], "h.1.w": [3.0, 4]})
    job = [
        "eval",
        "for n in range(3):\n  y[c] = y[c] + h[n].w[c]",
        "model.npz",
        "y=last.npy",
        "--format",
        "text",
    ]
    assert "unknown name h.2.w" in shell.refusal(*job)
    assert shell(*job, "h.2.w=last.npy").stdout.split() == [b"24.0", b"46.0"]


def test_until_shows_each_iteration(shell):
    said = shell(
        "eval", "s = s / 2", "s=1.0", "--repeat", 9, "--until", "s < 0.2", "-v", "-o", "s.npy"
    ).stderr
    assert re.findall(r"iteration (\d): .*?(0\.\d+)", said) == [("1", "0.5"), ("2", "0.25"), ("3", "0.125")]
