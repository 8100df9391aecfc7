"""`--emit`: the recorded launches are the product's, and their scripts give its results."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from triton_einsum.cli.commands.plan import command
from triton_einsum.cli.emitted.record import from_json, to_json
from triton_einsum.cli.jobs import emit
from triton_einsum.planner.errors import DeviceError, EinsumError
from triton_einsum.planner.options import DEFAULT_KERNELS
from triton_einsum.runtime.compile.tuning import AutotuneCache
from triton_einsum.triton_kernels.gpu import HOPPER
from triton_einsum.triton_kernels.lowering import candidates, default_choice, launches_for

from ..support import DATA, Shell, assert_einsum, samples, steps_of

# By a word in the name of a launch: an equation, its shapes, their dtype, and `--specialize`.
FAMILIES = {
    "base_copy": ("ij->ji", [(40, 50)], "float32", "never"),
    "base_complex_sum": ("ij,j->i", [(40, 50), (50,)], "complex64", "never"),
    "base_matmul": ("ij,jk->ik", [(128, 512), (512, 64)], "float32", "never"),
    "matmul": ("bij,bjk->bik", [(2, 40, 50), (2, 50, 30)], "bfloat16", "always"),
    "transpose": ("ijk->kij", [(5, 40, 50)], "float16", "always"),
    "multiply_sum": ("ii->", [(50, 50)], "float64", "always"),
    "apply": ("ij,jk->ik", [(600, 4), (4, 4)], "float32", "always"),
    "blocked": ("ij,jk->ik", [(32, 20), (20, 32)], "int32", "always"),
    "blend": ("ej,rij,xre->xei", [(300, 10), (3, 10, 10), (3, 3, 300)], "float64", "always"),
}


class Emitting:
    """Emits and runs in this process, in the interpreter, with no PTX or SASS."""

    def __init__(self, folder, monkeypatch):
        self.shell, self.monkeypatch = Shell(folder), monkeypatch
        monkeypatch.chdir(folder)
        monkeypatch.setattr(emit, "_listings", lambda stems, gpu: ())

    def plan(self, *arguments):
        done = CliRunner().invoke(command, [*arguments, "--emit", "out"], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        self.monkeypatch.syspath_prepend("out")
        self.job = json.loads(Path("out/launches.json").read_text())
        return " ".join(launch["name"] for launch in self.job["launches"])

    def run(self, script, *arguments):
        self.monkeypatch.setattr(sys, "argv", [script, *arguments, "--device", "interpret"])
        try:
            runpy.run_path(f"out/{script}")
        finally:
            for copied in Path("out").glob("*.py"):
                sys.modules.pop(copied.stem, None)

    def run_all(self):
        """Each step on the files that it is said to read. Gives the last one's result."""
        for step in self.job["steps"]:
            sources = [x["from"] for x in step["buffers"] if "from" in x]
            files = [x if x.endswith(".npy") else f"{x}.npy" for x in sources]
            self.run(step["script"], *files[:-1], "-o", files[-1])
        return self.shell.load(files[-1])

    def check(self, equation, arrays, *options):
        self.shell.save(**{f"x{i}": x for i, x in enumerate(arrays)})
        names = self.plan(equation, *(f"x{i}.npy" for i in range(len(arrays))), *options)
        assert_einsum(self.run_all(), equation, arrays)
        return names


@pytest.fixture
def emitting(tmp_path, monkeypatch):
    return Emitting(tmp_path, monkeypatch)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_script_gives_the_result(emitting, family):
    equation, shapes, dtype, specialize = FAMILIES[family]
    assert family in emitting.check(equation, samples(shapes, dtype), "--specialize", specialize)


@pytest.mark.parametrize(("kernel", "dtype"), [("planes", "float32"), ("tma", "float16")])
def test_a_tuned_choice_is_the_one_that_is_emitted(emitting, monkeypatch, kernel, dtype):
    def tuned(self, step, options, scratch, runs):
        return next(x for x in candidates(step, self.gpu, options, scratch) if x.kernel == kernel)

    monkeypatch.setattr(AutotuneCache, "choose", tuned)
    assert kernel in emitting.check("ij,jk->ik", samples([(128, 128), (128, 136)], dtype))


def test_a_script_from_an_earlier_commit_still_runs(emitting):
    """The archive is from `plan ij,jk->ik 128x128 128x128 --gpu sm_90 --specialize always --emit`."""
    shutil.unpack_archive(DATA / "emitted-e2dab5c.zip", "out")
    emitting.monkeypatch.syspath_prepend("out")
    a, b = samples([(128, 128), (128, 128)])
    emitting.shell.save(a=a, b=b)
    emitting.run("step-01.py", "a.npy", "b.npy", "-o", "c.npy")
    assert_einsum(emitting.shell.load("c.npy"), "ij,jk->ik", [a, b])


def test_tiny_steps_run_one_by_one(emitting):
    names = emitting.check("ab,bc,cd,de,ef->af", samples([(3, 4), (4, 5), (5, 3), (3, 4), (4, 2)]))
    assert names.split() == ["tiny_float32"] * 4


def test_fortran_order(emitting):
    (array,) = samples([(5, 6, 7)])
    emitting.check("ijk->kj", [np.asfortranarray(array)])


def test_a_running_total_adds_its_addend(emitting):
    emitting.plan("ik,kj", "20x900", "900x20", "--memory-limit", "64KiB")
    (step,) = (x for x in emitting.job["steps"] if any(y["name"] == "addend" for y in x["buffers"]))
    part, total = (np.full(x["shape"], i + 2, x["dtype"]) for i, x in enumerate(step["buffers"][:2]))
    emitting.shell.save(part=part, total=total)
    emitting.run(step["script"], "part.npy", "total.npy", "-o", "sum.npy")
    np.testing.assert_array_equal(np.load("sum.npy"), part + total)


def test_a_program_and_a_semiring(emitting):
    a, x = emitting.shell.save(a=samples([(20, 30)])[0], x=samples([(30,)])[0])
    assert "elementwise" in emitting.plan("y[i] = exp(A[i,k]) * x[k]", "A=a.npy", "x=x.npy")
    sources = {"A": "a.npy", "x": "x.npy"}
    for step in emitting.job["steps"]:
        for buffer in step["buffers"]:
            buffer["from"] = sources.get(buffer["from"], buffer["from"])
    np.testing.assert_allclose(emitting.run_all(), np.exp(a.astype(float)) @ x, rtol=1e-5, atol=1e-5)
    assert "blocked" in emitting.plan("ik,jk->ij", "a.npy", "a.npy", "--semiring", "max-plus")
    np.testing.assert_array_equal(emitting.run_all(), (a[:, None] + a).max(-1))


def test_an_edit_to_the_copied_kernel_takes_effect(emitting):
    emitting.check("ij->ji", samples([(4, 5)]), "--specialize", "always")
    source = Path("out", emitting.job["launches"][0]["source"])
    edited = "def transpose(source):\n    tl.static_assert(False, 'edited')\n"
    parameter = next(iter(emitting.job["launches"][0]["arguments"]))
    source.write_text(f"{source.read_text()}\n\n@triton.jit\n{edited.replace('source', parameter)}")
    with pytest.raises(AssertionError, match="edited"):
        emitting.run("step-01.py")


@pytest.mark.parametrize("runs", [0, float("inf")])
def test_arguments_come_back_from_json(runs):
    (step,) = steps_of("bik,bkj->ijb", [(3, 500, 70), (3, 70, 90)], "complex64")
    launches, scratch = launches_for(
        step, default_choice(step, HOPPER, DEFAULT_KERNELS, 1 << 30, runs), HOPPER
    )
    names = [str(slot) for slot in range(3 + len(scratch))]
    for launch in launches:
        assert from_json(json.loads(json.dumps(to_json(launch.arguments, names))), names) == launch.arguments


def test_names_stay_text(emitting):
    name = 'a"""\nopen("made", "w") #{0}\r\\.npy'
    np.save(name, np.ones((3, 4), "float32"))
    emitting.plan("αβ->βα", name)
    assert emitting.job["steps"][0]["buffers"][0]["from"] == name
    emitting.run("step-01.py", name, "-o", "t.npy")
    assert np.load("t.npy").tolist() == [[1] * 3] * 4 and not Path("made").exists()


def test_a_script_refuses_the_wrong_files_and_keeps_its_output(emitting, capsys):
    emitting.plan("ij,j->i", "3x4", "4")
    _, old = emitting.shell.save(wrong=np.ones((4, 3), "float32"), old=np.arange(3))
    for files, message in [(1, "reads 2 arrays, not 1"), (2, "must be 3x4 float32, but wrong.npy is 4x3")]:
        with pytest.raises(SystemExit, match="2"):
            emitting.run("step-01.py", *["wrong.npy"] * files, "-o", "old.npy")
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    np.testing.assert_array_equal(np.load("old.npy"), old)


def test_a_failed_compile_replaces_no_file(emitting, monkeypatch):
    def failing(stems, gpu):
        yield "launches.json", ""
        raise DeviceError("could not compile")

    emitting.plan("ij->ji", "3x4")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    monkeypatch.setattr(emit, "_listings", failing)
    with pytest.raises(DeviceError):
        emitting.plan("ij->j", "3x4")
    assert {path: path.read_bytes() for path in Path("out").iterdir()} == before


@pytest.mark.parametrize("name", ["matmul_kernel.py", "step-01.py", "launches.json"])
@pytest.mark.parametrize("is_an_edit", [False, True])
def test_a_users_own_file_or_edit_is_kept(emitting, name, is_an_edit):
    job, path = ("ij,jk", "40x50", "50x30", "--specialize", "always"), Path("out", name)
    if is_an_edit:
        emitting.plan(*job)
        path.write_text("\n" + path.read_text())
    else:
        path.parent.mkdir()
        path.write_bytes(b"# mine \xff\n")
    before = {x: x.read_bytes() for x in path.parent.iterdir()}
    with pytest.raises(EinsumError, match=f"edited since: out/{name}; move"):
        emitting.plan(*job)
    assert {x: x.read_bytes() for x in path.parent.iterdir()} == before


def test_the_refusal_comes_before_a_search_for_tiles(simulated):
    (simulated.folder / "launches.json").write_text("{}")
    assert "./launches.json; move" in simulated.refusal("profile", "ij->ji", "8x8", "--tune", "--emit", ".")
    assert not simulated.logged("launched")


def test_files_of_any_earlier_job_are_replaced(emitting):
    emitting.plan("ab,bc,cd", "3x4", "4x5", "5x6")
    emitting.plan("ij->ji", "3x4")  # leaves step-02.py
    emitting.check("ab,bc,cd->da", samples([(2, 3), (3, 4), (4, 5)]))


def test_refusals(shell):
    (shell.folder / "file").touch()
    assert "cannot make the folder file" in shell.refusal("plan", "i->", "5", "--emit", "file")
    assert "too large" in shell.refusal("plan", "ij,jk", *["3000000x3000000"] * 2, "--emit", "out")


@pytest.mark.slow
def test_pack_then_product_on_the_simulator(shell, simulated):
    arrays = shell.save(**dict(zip("ab", samples([(200, 250), (250, 130)], "float16"))))
    plan = shell.json("plan", "ij,jk->ik", "a.npy", "b.npy", "--emit", "out")
    launches = json.loads((shell.folder / "out/launches.json").read_text())["launches"]
    assert "pack" in plan["steps"][0]["tile"] and len(launches) > 1
    assert {f"out/{x[kind]}" for x in launches for kind in ("ptx", "sass", "source")} < set(plan["emitted"])

    as_python_runs_it = "import runpy, sys; sys.path.insert(0, 'out'); runpy.run_path('out/step-01.py')"
    simulated.configure(torch=True, python=as_python_runs_it)
    simulated("a.npy", "b.npy", "-o", "c.npy")
    assert simulated.logged("launched") == [x["name"] for x in launches]
    assert_einsum(shell.load("c.npy"), "ij,jk->ik", arrays)

    simulated.configure(torch=True, python=as_python_runs_it, gpu="sm_80")
    assert "are for sm_90, and cuda is sm_80" in simulated.refusal()
