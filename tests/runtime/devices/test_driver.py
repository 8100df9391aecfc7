"""The GPU routes on the simulated driver: launches, transfers, the cache and failures."""

import json
import sys

import numpy as np
import pytest

from ...cli.test_run import on_a_terminal
from ...support import Shell, assert_einsum, samples, some

PRODUCT = "ij,jk->ik", "a.npy", "b.npy", "-o", "out.npy"


@pytest.fixture
def gpu(simulated):
    simulated.arrays = simulated.save(**dict(zip("ab", samples([(40, 24), (24, 20)], "float16"))))
    return simulated


def gpus_used(shell):
    return {call["gpu"] for call in shell.calls("cuMemAlloc", "cuLaunchKernel", "cuMemcpyHtoDAsync")}


def test_the_gpu_is_the_default_and_says_nothing(gpu):
    assert gpu(*PRODUCT).stderr == ""
    assert_einsum(gpu.load("out.npy"), PRODUCT[0], gpu.arrays)
    assert "gpusim sm_90, driver launcher" in gpu(*PRODUCT, "-v").stderr


def test_a_launch_imports_neither_torch_nor_triton(shell):
    wanted = "triton_einsum.cli.jobs.run, triton_einsum.runtime.devices.cuda.driver.device"
    code = f"import sys, {wanted}; print(*sys.modules)"
    modules = Shell(shell.folder, [sys.executable, "-c", code])().stdout.decode().split()
    assert "cuda.bindings.driver" in modules and not {"torch", "triton"} & set(modules)


@pytest.mark.parametrize("specialize", ["never", "always"])
def test_both_launchers_run_the_same_code(gpu, specialize):
    gpu.save(**dict(zip("ab", samples([(3, 50, 11, 20), (20, 11, 40)], "complex64"))))
    seen = []
    for launcher in ("driver", "torch"):
        gpu.configure(torch=launcher == "torch")
        done = gpu(
            "aijk,kjl->lia",
            "a.npy",
            "b.npy",
            "--launcher",
            launcher,
            "--check",
            "-v",
            "--specialize",
            specialize,
        )
        assert f"{launcher} launcher" in done.stderr
        seen.append((done.stdout, gpu.logged("code")))
    assert seen[0] == seen[1] and seen[0][1]


def test_the_torch_launcher_passes_a_rules_numbers_exactly(gpu):
    (a,) = gpu.save(a=np.arange(5.0))
    gpu.configure(torch=True)
    gpu("eval", "y[i] = maximum(-0.1 * a[i], -0.3)", "a=a.npy", "-o", "y=y.npy", "--launcher", "torch")
    assert gpu.load("y.npy").tolist() == np.maximum(-0.1 * a, -0.3).tolist() and gpu.logged("launched")


def test_torch_is_taken_where_the_bindings_do_not_work(gpu):
    gpu.configure(torch=True, no_bindings=True)
    assert "launching through torch" in gpu(*PRODUCT).stderr
    assert_einsum(gpu.load("out.npy"), PRODUCT[0], gpu.arrays)
    assert "cuda-bindings" in gpu.refusal(*PRODUCT, "--device", "cuda", "--launcher", "driver", code=3)


def test_choice_of_gpu(gpu):
    gpu.configure(gpus=2)
    gpu(*PRODUCT, "--device", "cuda:1")
    assert gpus_used(gpu) == {1}
    assert "no cuda:2 among the 2" in gpu.refusal(*PRODUCT, "--device", "cuda:2", code=3)
    gpu.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert "no GPU is visible" in gpu.refusal(*PRODUCT, "--device", "cuda", code=3)
    assert "running on the CPU" in gpu(*PRODUCT).stderr


def test_an_old_gpu_is_passed_over(gpu):
    gpu.configure(gpu="sm_75")
    assert "sm_75" in gpu(*PRODUCT).stderr and not gpu.logged("launched")


@pytest.mark.parametrize(
    "function", ["cuMemAlloc", "cuMemHostAlloc", "cuModuleLoadData", "cuLaunchKernel", "cuMemcpyDtoHAsync"]
)
def test_a_failed_call_is_named_and_the_output_survives(gpu, function):
    (gpu.folder / "out.npy").write_text("old")
    gpu.configure(fail={function: 719})
    line = gpu.refusal(*PRODUCT, code=3)
    assert function in line and "CUDA_ERROR_LAUNCH_FAILED" in line
    assert (gpu.folder / "out.npy").read_text() == "old" and not gpu.leftovers()


def test_large_files_stream_through_a_small_ring_and_once(gpu):
    (array,) = gpu.save(x=np.asfortranarray(samples([(3000, 3000)])[0]).astype(">f4"))
    gpu("ii,ii->i", "x.npy", "x.npy", "-o", "out.npy")
    np.testing.assert_array_equal(gpu.load("out.npy"), array.diagonal() ** 2)
    assert sum(gpu.logged("uploaded")) == array.nbytes and max(gpu.logged("uploaded")) <= 4 << 20
    assert sum(gpu.logged("pinned")) <= 64 << 20


def test_slices_stay_within_the_gpu(gpu):
    arrays = gpu.save(**dict(zip("abc", samples([(256, 192), (192, 64), (64, 128)], "float64"))))
    gpu.configure(memory=300_000)
    gpu("ij,jk,kl->il", "a.npy", "b.npy", "c.npy", "-o", "out.npy")
    assert_einsum(gpu.load("out.npy"), "ij,jk,kl->il", arrays)
    assert max(gpu.logged("held")) <= 280_000
    line = gpu.refusal("ij,jk,kl->il", "a.npy", "b.npy", "c.npy", "--memory-limit", "1GiB", "-o", "out.npy")
    assert "needs" in line and "270000 bytes" in line


def test_a_program_runs_its_passes_on_the_kernels_that_were_warmed_for_it(gpu):
    a, x = gpu.save(**dict(zip("ax", samples([(9, 9), (9,)], "float64"))))
    gpu.environment["EINSUM_CACHE_DIR"] = str(gpu.folder / "cache")
    job = "x[i] = tanh(sum(A[i,k] * x[k], k))", "A=a.npy", "x=x.npy", "--repeat", 2
    gpu("cache", "warm", *job)
    assert gpu.logged("compiled")
    gpu.configure()
    gpu("eval", *job, "-o", "out.npy")
    assert gpu.launches() and not gpu.logged("compiled")
    np.testing.assert_allclose(gpu.load("out.npy"), np.tanh(a @ np.tanh(a @ x)))


@pytest.mark.parametrize("specialize", some(["never", "always"], every=2, start=1))
def test_the_copies_that_put_a_sliced_value_together_are_warmed_and_specialised(gpu, specialize):
    u, v = gpu.save(**dict(zip("uv", samples([(300, 64), (64,)], "int64"))))
    gpu.environment["EINSUM_CACHE_DIR"] = str(gpu.folder / "cache")
    job = "y[i] = U[i,k] * v[k]; z[i] = y[i] * y[j] * y[j]", "U=u.npy", "v=v.npy"
    job += "--memory-limit", "64KiB", "--specialize", specialize
    gpu("cache", "warm", *job)
    gpu.configure()
    gpu("eval", *job, "-o", "out.npy")
    assert not gpu.logged("compiled")
    on_the_base_set = {x["kernel"].startswith("base") for x in gpu.launches()}
    assert on_the_base_set == {False} if specialize == "always" else True in on_the_base_set
    np.testing.assert_array_equal(gpu.load("out.npy"), (u @ v) * ((u @ v) @ (u @ v)))


def test_cache(gpu):
    cache = gpu.folder / "cache"
    gpu.environment["EINSUM_CACHE_DIR"] = str(cache)

    def compiles(*arguments):
        gpu.configure()
        gpu(*arguments)
        return len(gpu.logged("compiled"))

    assert compiles("cache", "warm", *PRODUCT[:3]) == 1
    assert compiles(*PRODUCT) == 0
    gpu.save(c=samples([(56, 24)], "float16")[0])
    assert compiles("ij,jk->ik", "c.npy", "b.npy") == 0
    (entry,) = cache.glob("kernels/*")
    entry.write_bytes(entry.read_bytes()[:-9] + b"corrupted")
    assert (compiles(*PRODUCT), compiles(*PRODUCT)) == (1, 0)
    assert gpu.json("cache", "show")["kernels"] == 1
    gpu("cache", "clear")
    assert gpu.json("cache", "show")["kernels"] == 0

    gpu.environment["EINSUM_CACHE_DIR"] = gpu.environment["HOME"] = "/proc/read-only"
    del gpu.environment["TRITON_CACHE_DIR"]
    assert compiles(*PRODUCT) == 1
    assert_einsum(gpu.load("out.npy"), PRODUCT[0], gpu.arrays)


def test_the_warmed_base_set_runs_any_layout(gpu):
    gpu.environment["EINSUM_CACHE_DIR"] = str(gpu.folder / "cache")
    shown = on_a_terminal(gpu, "stderr", "cache", "warm", "--dtype", "int32")
    assert "of 9 kernels done" in shown and gpu.json("cache", "show")["kernels"] == 9
    arrays = gpu.save(
        **dict(zip("abc", samples([(9, 4, 7), (7, 4, 4), (9, 5)], ["int32", "int8", "uint16"])))
    )
    gpu.configure()
    gpu("ijk,kjj,il->lj", "a.npy", "b.npy", "c.npy", "-o", "out.npy")
    assert_einsum(gpu.load("out.npy"), "ijk,kjj,il->lj", arrays)
    assert gpu.logged("launched") and not gpu.logged("compiled")
    assert "give its equation" in gpu.refusal("cache", "warm", "--specialize", "always")


def test_many_processes_share_an_empty_cache(gpu):
    gpu.environment["EINSUM_CACHE_DIR"] = str(gpu.folder / "cache")
    outputs = [process.communicate()[0] for process in [gpu.start(*PRODUCT[:3]) for _ in range(3)]]
    assert len(set(outputs)) == 1 and outputs[0].startswith(b"\x93NUMPY")
    assert len(list(gpu.folder.glob("cache/kernels/*"))) == 1


def test_batch_sees_a_write_through_a_memory_map(gpu):
    mapped = np.load(gpu.folder / "a.npy", mmap_mode="r+")
    job = json.dumps({"equation": PRODUCT[0], "inputs": PRODUCT[1:3], "output": "out.npy"}).encode() + b"\n"
    with gpu.start("batch", "-", bufsize=0) as process:
        for uploads in (2, 4):
            mapped *= -2  # only the first write to a page changes the file's times
            process.stdin.write(job)
            assert json.loads(process.stdout.readline())["ok"]
            assert_einsum(gpu.load("out.npy"), PRODUCT[0], [mapped, gpu.arrays[1]])
            assert len(gpu.logged("uploaded")) == uploads


def test_profile_and_tune(gpu):
    gpu.configure(blocks=1, whole=250)  # larger launches measure the ceilings, or flush the cache
    report = gpu.json("profile", *PRODUCT[:3], "--tune", "--repeats", 1, "--against", "numpy")
    (step,) = report["steps"]
    assert step["launches"][-1]["registers"] > 0 < step["launches"][-1]["shared_bytes"]
    assert report["error"] < 1e-3 and gpu.json("cache", "show")["tuned"] == 1
    gpu.configure()
    gpu(*PRODUCT)
    assert gpu.logged("launched") == [launch["name"] for launch in step["launches"]]


def test_doctor(gpu):
    found = gpu.json("doctor")
    assert (found["ok"], found["driver"], found["launcher"], found["gpu"]["capability"]) == (
        True,
        "13.0",
        "driver",
        90,
    )
    kernels = {
        "transpose",
        "multiply_sum",
        "matmul",
        "planes",
        "lanes",
        "blend",
        "apply",
        "elementwise",
        "blocked",
        "int8",
        "tiny",
    }
    assert {x["kernel"] for x in found["tests"]} - {"warps"} == kernels  # not every Triton gets that one


def test_numpy_arrays_from_python_leave_the_threads_gpu_alone(gpu):
    code = """import ctypes, numpy as np, triton_einsum
first, current = ctypes.c_void_p(), ctypes.c_void_p()
assert libcuda.cuInit(0) == libcuda.cuDevicePrimaryCtxRetain(ctypes.byref(first), 0) == 0
assert libcuda.cuCtxSetCurrent(first) == 0
a, b = np.load("a.npy"), np.load("b.npy")
np.save("out.npy", triton_einsum.einsum("ij,jk->ik", a[::-1], b, device="cuda:1"))
assert libcuda.cuCtxGetCurrent(ctypes.byref(current)) == 0 and current.value == first.value"""
    gpu.configure(gpus=2, python=code)
    gpu()
    assert_einsum(gpu.load("out.npy")[::-1], PRODUCT[0], gpu.arrays)
    assert gpus_used(gpu) == {1}


def test_plan_and_warm_know_of_tiny_steps(gpu):
    np.savez(gpu.folder / "in.npz", *samples([(4, 4)] * 6))
    job = "ab,bc,cd,de,ef,fg->ag", "in.npz"
    assert {step["kernel"] for step in gpu.json("plan", *job)["steps"]} == {"tiny"}
    assert "tiny" not in {
        step["kernel"] for step in gpu.json("plan", *job, "--specialize", "always")["steps"]
    }
    assert b"1 kernel cached" in gpu("cache", "warm", *job).stdout


_REPEATED_PLAN = """import numpy as np, triton_einsum
arrays = list(np.load("in.npz").values())
plan = triton_einsum.plan("ab,bc,cd,de,ef,fg,gh,hi,ij,jk->ak", *arrays, constants=[0, 1], device="cuda")
np.save("out.npy", [plan(n * arrays[2], *arrays[3:]) / n for n in [1, 2, 4] * 8])"""


@pytest.mark.parametrize("fail", [None, {"cuGraphInstantiateWithFlags": 2}])
def test_a_repeated_plan_uploads_its_constants_once_and_is_replayed_if_it_can_be(gpu, fail):
    np.savez(gpu.folder / "in.npz", *(arrays := samples([(4, 4)] * 10)))
    gpu.configure(python=_REPEATED_PLAN, fail=fail)
    gpu()
    first, *others = gpu.load("out.npy")
    assert_einsum(first, "ab,bc,cd,de,ef,fg,gh,hi,ij,jk->ak", arrays)
    assert all(x.tobytes() == first.tobytes() for x in others)
    uploads = gpu.logged("uploaded")
    assert uploads.count(8 * 64) == 24 and uploads.count(64) == 3  # two constants, and then their product
    assert len(gpu.calls("cuGraphCreate")) == len(gpu.calls("cuGraphDestroy")) == 1
    assert len(gpu.calls("cuGraphLaunch")) == (0 if fail else 16)


@pytest.mark.parametrize("function", ["cuGraphInstantiateWithFlags", "cuGraphLaunch"])
def test_a_fault_during_a_replay_is_reported(gpu, function):
    np.savez(gpu.folder / "in.npz", *samples([(4, 4)] * 10))
    code = f"try: exec({_REPEATED_PLAN!r})\nexcept triton_einsum.DeviceError as error: print(error)"
    gpu.configure(python=code, fail={function: 700})
    assert b"CUDA_ERROR_ILLEGAL_ADDRESS" in gpu().stdout and not (gpu.folder / "out.npy").exists()


def test_graphs_on_the_torch_launchers_streams(gpu):
    gpu.configure(torch=True, python="from tests.gpusim.on_streams import main; main()")
    gpu()
    assert len({x["stream"] for x in gpu.calls("cuGraphLaunch")}) == 2
