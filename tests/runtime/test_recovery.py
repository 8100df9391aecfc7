"""Jobs that lose a process on the way: checkpoints, and a real Dask cluster on loopback."""

import os
import re
import shutil
import signal
import socket
import time

import distributed
import numpy as np
import pytest

from triton_einsum.runtime.folders import locked

from ..support import DATA, assert_einsum, samples

# Each is cut into a few hundred slices, so that there is time to kill it.
JOBS = {
    "blocks": ("bij,bjk->bik", [(300, 96, 96)] * 2, "320KiB"),
    "one long sum": ("ki,kj->ij", [(400_000, 24), (400_000, 16)], "400KiB"),
    "two stages": ("pqrs,pi,qj,rk,sl->ijkl", [(48,) * 4] + [(48, 48)] * 4, "3MiB"),
}


def prepare(shell, name):
    equation, shapes, limit = JOBS[name]
    arrays = shell.save(**dict(zip("abcde", samples(shapes))))
    return (
        equation,
        *(f"{x}.npy" for x in "abcde"[: len(shapes)]),
        "--memory-limit",
        limit,
        "--device",
        "cpu",
    ), arrays


def until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def killed_on_the_way(shell, arguments):
    folder = shell.folder / "ck"
    with shell.start(*arguments, "--checkpoint", "ck", "-o", "out.npy") as process:
        until(lambda: any(folder.glob("done-0-2")) or any(folder.glob("sum-*")), process)
        process.kill()
    assert not (shell.folder / "out.npy").exists()


@pytest.mark.parametrize("name", JOBS)
def test_a_killed_job_resumes_to_the_same_bits(shell, name):
    arguments, arrays = prepare(shell, name)
    shell(*arguments, "-o", "whole.npy")
    wanted = np.einsum(arguments[0], *(x.astype(float) for x in arrays), optimize=True)
    assert np.linalg.norm(shell.load("whole.npy") - wanted) < 1e-6 * np.linalg.norm(wanted)
    killed_on_the_way(shell, arguments)
    said = shell(*arguments, "--checkpoint", "ck", "-o", "out.npy").stderr
    assert int(re.search(r"resumed: (\d+) of", said)[1]) > 0
    assert (shell.folder / "out.npy").read_bytes() == (shell.folder / "whole.npy").read_bytes()
    assert not (shell.folder / "ck").exists()


def test_a_checkpoint_refuses_what_it_was_not_made_for(shell):
    arguments, arrays = prepare(shell, "blocks")
    killed_on_the_way(shell, arguments)
    resume = *arguments[1:], "--checkpoint", "ck", "-o", "out.npy"
    assert "was made for the equation" in shell.refusal("bij,bkj->bik", *resume)
    assert "options changed" in shell.refusal(arguments[0], *resume, "--precision", "fast")
    arrays[1][150, 0, 0] += 1
    shell.save(b=arrays[1])
    assert re.search(r"inputs changed.*b\.npy", shell.refusal(arguments[0], *resume))
    assert "is not a checkpoint" in shell.refusal(*arguments, "--checkpoint", ".")
    assert "cannot make" in shell.refusal(*arguments, "--checkpoint", "a.npy")
    with locked(shell.folder / "ck"):
        assert "another job" in shell.refusal(arguments[0], *resume)


def test_a_lost_result_file_is_computed_again(shell):
    arguments, arrays = prepare(shell, "blocks")
    killed_on_the_way(shell, arguments)
    (shell.folder / "ck/stage-0.npy").unlink()
    shell(*arguments, "--checkpoint", "ck", "-o", "out.npy")
    np.testing.assert_allclose(shell.load("out.npy"), arrays[0] @ arrays[1], atol=1e-4)


def test_version_1_resumes(shell):
    """Its finished block holds 1000s and its saved total -1000s, so the result shows that both were used."""
    shutil.copytree(DATA / "checkpoint-v1", shell.folder / "ck")
    shell.save(a=np.ones((4, 6), "int32"), b=np.ones((6, 3), "int32"))
    for name in ("a.npy", "b.npy"):
        os.utime(shell.folder / name, ns=(0, 0))
    assert (
        "resumed: 4 of 6"
        in shell("ij,jk->ik", "a.npy", "b.npy", "--checkpoint", "ck", "-o", "out.npy").stderr
    )
    assert shell.load("out.npy").tolist() == [[1000] * 3] * 2 + [[-996] * 3] * 2


@pytest.fixture(scope="module")
def cluster():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as local,
        distributed.Client(local) as client,
    ):
        yield client


@pytest.mark.parametrize("name", JOBS)
def test_a_worker_is_killed_and_the_bits_stay(shell, cluster, name):
    arguments, arrays = prepare(shell, name)
    arguments += ("--cluster", cluster.scheduler.address)
    cluster.wait_for_workers(2, timeout=60)
    shell(*arguments, "-o", "whole.npy")
    wanted = np.einsum(arguments[0], *(x.astype(float) for x in arrays), optimize=True)
    assert np.linalg.norm(shell.load("whole.npy") - wanted) < 1e-6 * np.linalg.norm(wanted)

    victim, pid = next(iter(cluster.run(os.getpid).items()))
    with shell.start(*arguments, "-o", "out.npy") as process:
        until(
            lambda: any(re.match("partial_sum|run_blocks", x) for x in cluster.processing()[victim]), process
        )
        os.kill(pid, signal.SIGKILL)
        assert process.wait(120) == 0, process.stderr.read()
    assert (shell.folder / "out.npy").read_bytes() == (shell.folder / "whole.npy").read_bytes()
    assert not shell.leftovers()


def test_a_clusters_job_resumes(shell, cluster):
    arguments, _ = prepare(shell, "one long sum")
    arguments += ("--cluster", cluster.scheduler.address)
    shell(*arguments, "-o", "whole.npy")
    killed_on_the_way(shell, arguments)
    shell(*arguments, "--checkpoint", "ck", "-o", "out.npy")
    assert (shell.folder / "out.npy").read_bytes() == (shell.folder / "whole.npy").read_bytes()


def test_a_path_that_workers_cannot_see(shell, cluster):
    shell.save(a=np.ones(4))
    with open(shell.folder / "a.npy") as file:
        private = os.dup2(file.fileno(), 777)  # this name means something in the client's process alone
        line = shell.refusal(
            "i->", "/proc/self/fd/777", "--cluster", cluster.scheduler.address, pass_fds=[private]
        )
        os.close(private)
    assert "cannot see /proc/self/fd/777" in line and "shared file system" in line


def test_a_scheduler_that_does_not_answer(shell):
    shell.save(a=np.ones(4))
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        line = shell.refusal("i->", "a.npy", "--cluster", address, "--cluster-timeout", 1, code=3)
    assert f"scheduler at {address} does not answer" in line


def test_a_local_cluster(shell):
    arrays = shell.save(**dict(zip("ab", samples([(64, 128, 128)] * 2, "float64"))))
    done = shell("bij,bjk->ik", "a.npy", "b.npy", "--cluster", "local", "--scale", -1, "-o", "out.npy", "-v")
    assert_einsum(-shell.load("out.npy"), "bij,bjk->ik", arrays)
    assert (
        "Dask workers" in done.stderr and " 1 slice" not in done.stderr and len(done.stderr.splitlines()) == 3
    )
