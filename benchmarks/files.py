"""Whole processes, from file to file, beside scripts: `python -m benchmarks.files`.

Each figure is the median of several runs after one to warm the page cache and the kernel cache.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

from triton_einsum.cli.tables import table

from .common import FOLDER, save

EINSUM = [sys.executable, "-m", "triton_einsum"]
_COMPUTE = {
    "numpy": "np.einsum('ij,jk->ik', a, b, optimize=True)",
    "torch": "torch.einsum('ij,jk->ik', *(torch.from_numpy(x).cuda() for x in (a, b))).cpu().numpy()",
    "cupy": "cupy.einsum('ij,jk->ik', cupy.asarray(a), cupy.asarray(b)).get()",
}
_SCRIPT = """import numpy as np, {library}
for i in range({jobs}):
    a, b = np.load(f'a{{i}}.npy'), np.load(f'b{{i}}.npy')
    np.save(f'c{{i}}.npy', {compute})
"""
# A child's peak memory starts from its parent's, so a small process stands between.
_MEASURE = """import os, sys, time
start = time.perf_counter()
_, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)
print(time.perf_counter() - start, used.ru_maxrss << 10, file=sys.stderr)
sys.exit(status > 0)
"""


def measure(command: list[str], folder: Path, runs: int, empty_cache: bool = False) -> dict[str, float]:
    found = []
    for _ in range(runs + 1):
        for old in folder.glob("c*.npy"):
            old.unlink()
        os.sync()  # so that no run pays for writing back an earlier one's files
        cache = {"EINSUM_CACHE_DIR": str(folder / f"cache-{time.monotonic_ns()}")} if empty_cache else {}
        paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, *command],
            cwd=folder,
            env=os.environ | paths | cache,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise click.ClickException(done.stderr)
        found.append([float(x) for x in done.stderr.split()[-2:]])
    return {"seconds": median(x for x, _ in found[1:]), "host_bytes": max(x for _, x in found[1:])}


def check_product(folder: Path, job: int) -> None:
    a, b, c = (np.load(folder / f"{name}{job}.npy", mmap_mode="r") for name in "abc")
    rows = slice(None, None, max(1, len(a) // 8))
    wanted = a[rows].astype(float) @ b
    if not np.linalg.norm(c[rows] - wanted) < 1e-5 * np.linalg.norm(wanted):
        raise click.ClickException("a result is wrong")


def products(
    folder: Path, side: int, jobs: int, device: str, peers: list[str], runs: int, empty_cache: bool = False
) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    for i in range(jobs):
        for name in "ab":
            np.save(folder / f"{name}{i}.npy", rng.standard_normal((side, side), np.float32))
    lines = [
        {"equation": "ij,jk->ik", "inputs": [f"a{i}.npy", f"b{i}.npy"], "output": f"c{i}.npy"}
        for i in range(jobs)
    ]
    (folder / "jobs").write_text("".join(json.dumps(x) + "\n" for x in lines))
    ours = ["batch", "jobs"] if jobs > 1 else ["ij,jk->ik", "a0.npy", "b0.npy", "-o", "c0.npy"]
    commands = {"einsum": [*EINSUM, *ours, "--device", device]}
    for peer in peers:
        commands[peer] = [
            sys.executable,
            "-c",
            _SCRIPT.format(library=peer, jobs=jobs, compute=_COMPUTE[peer]),
        ]
    found = {}
    for name, command in commands.items():
        found[name] = measure(command, folder, runs, empty_cache)
        check_product(folder, jobs - 1)
    return found


def four_index(folder: Path, side: int, device: str, runs: int) -> dict[str, Any]:
    shapes = "x".join([str(side)] * 4), f"{side}x{side}"
    measure([*EINSUM, "random", *shapes, "--dtype", "float64", "-o", "eri.npy", "-o", "mo.npy"], folder, 1)
    command = [
        *EINSUM,
        "pqrs,pi,qj,rk,sl->ijkl",
        "eri.npy",
        *["mo.npy"] * 4,
        "-o",
        "c.npy",
        "--device",
        device,
    ]
    found, samples = {}, []
    for name, limit in (("einsum", ["--memory-limit", str(side**4)]), ("unlimited", [])):
        found[name] = measure(command + limit, folder, runs)
        samples.append(np.array(np.load(folder / "c.npy", mmap_mode="r")[::31, ::29]))
    if not np.linalg.norm(samples[0] - samples[1]) < 1e-13 * np.linalg.norm(samples[1]):
        raise click.ClickException("the sliced result differs")
    return found


def jobs_for(device: str, folder: Path, runs: int) -> Iterator[tuple[str, dict[str, Any]]]:
    if device == "cpu":
        yield "64-square", products(folder, 64, 1, device, ["numpy"], 5 * runs)
        yield "4096-square", products(folder, 4096, 1, device, ["numpy"], runs)
    else:
        peers = ["torch", *["cupy"] * bool(find_spec("cupy"))]
        yield "2048-square", products(folder, 2048, 1, device, peers, runs)
        yield "2048-square, empty cache", products(folder, 2048, 1, device, ["torch"], runs, empty_cache=True)
        yield "16384-square", products(folder, 16384, 1, device, peers, runs)
    yield (
        "1,000 of 256-square",
        products(folder, 256, 1000, device, ["numpy" if device == "cpu" else "torch"], runs),
    )
    yield "four-index transform, 8x the limit", four_index(folder, 128, device, runs)


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
@click.option("--runs", default=3, show_default=True)
@click.option("--out", type=Path, default=FOLDER / "results", help="The folder for files-DEVICE.json.")
def main(device: str, runs: int, out: Path) -> None:
    doctor = json.loads(subprocess.check_output([*EINSUM, "doctor", "--json", "--device", device]))
    with tempfile.TemporaryDirectory() as folder:
        results = dict(jobs_for(device, Path(folder), runs))
    cores = f"{len(os.sched_getaffinity(0))} cores"
    save(
        out / f"files-{device}.json",
        f"{doctor['gpu']['name']}, {cores}" if doctor["gpu"] else cores,
        {"jobs": results},
    )
    rows = [
        [
            job,
            name,
            f"{x['seconds']:.3f}",
            f"{x['host_bytes'] / 2**20:.0f}",
            f"{x['seconds'] / found['einsum']['seconds']:.2f}",
        ]
        for job, found in results.items()
        for name, x in found.items()
    ]
    click.echo("\n".join(table(["job", "by", "seconds", "host MiB", "of einsum's time"], rows, left=2)))


if __name__ == "__main__":
    main()
