"""The jobs behind tests/data/releases, and the script that stores a release's samples of them.

    python tests/compat/samples.py tests/data/releases/COMMIT.zip

Run it with the Python of an environment that has that commit installed. It uses public names alone, and
leaves out each sample that the commit refuses to make. Never write an archive again once it is committed.
"""

import json
import os
import pickle
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SHAPES = {"a": (12, 20), "b": (20, 16), "c": (16, 10), "d": (12, 10), "m": (12, 12), "x": (12,)}
_SHAPES |= {"t": (8, 8, 8), "u": (8, 8)}
# Multiples of 1/8 between 1/8 and 11/8, so that they do not depend on a random generator's version.
ARRAYS = {
    name: (1 + (np.arange(np.prod(shape)) ** 2 + 3 * ord(name)) % 11).reshape(shape) / 8
    for name, shape in _SHAPES.items()
}
A, B, C, D, M, X, T, U = ARRAYS.values()
CHAIN, TRANSFORM = "ij,jk,kl->il", "pqr,pi,qj,rk->ijk"
SUMMED = A[:, :, None, None] + B[:, :, None] + C
MAX_PLUS, LOG_PLUS = SUMMED.max((1, 2)), np.log(np.exp(SUMMED).sum((1, 2)))
TRANSFORMED = np.einsum(TRANSFORM, T, U, U, U)
GRADIENTS = [D @ (B @ C).T, A.T @ D @ C.T, (A @ B).T @ D]  # of the chain, with the cotangent D
POWER = "y[i] = m[i,j] * x[j]; x[i] = y[i] / sqrt(sum(y[k] * y[k], k))"
LAYER = "h[i,l] = a[i,j] * b[j,k] * c[k,l]; y[i] = max(tanh(h[i,l] / 200) + d[i,l], l)"
LAYERED = (np.tanh(A @ B @ C / 200) + D).max(1)
ATTENTION = (
    "s[i,k] = a[i,j] * b[j,k]; w[i,k] = exp((s[i,k] - max(s[i,k], k)) / x[i]); y[i,l] = w[i,k] * c[k,l]"
)
ATTENDED = np.exp((A @ B - (A @ B).max(1, keepdims=True)) / X[:, None]) @ C
_ORDERS = ["ijkpqr", "ikjprq", "jikqpr", "jkiqrp", "kijrpq", "kjirqp"]
PERMUTED = (
    "s[i,j,k,p,q,r] = t[i,p,n] * t[j,q,n] * t[k,r,n] * u[i,q]; "
    "w[i,j,k,p,q,r] = " + " + ".join(f"s[{','.join(x)}]" for x in _ORDERS) + "; "
    "y = sum(w[i,j,k,p,q,r] * sqrt(w[i,j,k,q,r,p] + w[i,j,k,r,q,p]), i, j, k, p, q, r)"
)
_W = sum(np.einsum(f"{x}->ijkpqr", np.einsum("ipn,jqn,krn,iq->ijkpqr", T, T, T, U)) for x in _ORDERS)
PERMUTED_SUM = (_W * np.sqrt(np.einsum("ijkqrp->ijkpqr", _W) + np.einsum("ijkrqp->ijkpqr", _W))).sum()
BLOCKS = (
    "s[i,j,k,p,q,r] = t[i,p,n] * t[j,q,n] * t[k,r,n]; "
    "y = sum(tanh(s[i,j,k,p,q,r] / 9) * s[j,k,i,p,r,q] * s[k,j,i,q,p,r], i, j, k, p, q, r)"
)
_S = np.einsum("ipn,jqn,krn->ijkpqr", T, T, T)
BLOCKS_SUM = (np.tanh(_S / 9) * np.einsum("jkiprq,kjiqpr->ijkpqr", _S, _S)).sum()
GATHER = "y[i,l] = c[int64(8 * x[i]),l] * d[i,l]"


def powered(iterations: int) -> np.ndarray:
    x = np.linalg.matrix_power(M, iterations) @ X
    return x / np.linalg.norm(x)


class Command(NamedTuple):
    """A command line without its outputs, and what it computes."""

    line: str
    limit: str | None  # the memory limit with which it is planned
    wanted: list[np.ndarray]

    def arguments(self) -> list[str]:
        outputs = [word for i in range(len(self.wanted)) for word in ("-o", f"out{i}.npy")]
        return [*shlex.split(self.line), "--device", "cpu", *outputs]

    def limited(self) -> list[str]:
        return ["--memory-limit", self.limit] if self.limit else []


_CHAIN = f"'{CHAIN}' a.npy b.npy c.npy"
_TRANSFORM = f"'{TRANSFORM}' t.npy u.npy u.npy u.npy"
_STRIP = "--strip-exponent exponent.npy"
_SLICED = {
    "sliced": Command(f"run {_CHAIN}", "2KiB", [A @ B @ C]),
    "long-sum": Command("run 'ij,jk->' a.npy b.npy", "1KiB", [(A @ B).sum()]),
    "stages": Command(f"run {_TRANSFORM}", "1500", [TRANSFORMED]),
    "semiring": Command(f"run {_CHAIN} --semiring max-plus", "2KiB", [MAX_PLUS]),
    "log-semiring": Command(f"run {_CHAIN} --semiring log-plus", "2KiB", [LOG_PLUS]),
    "scaled": Command(f"run {_CHAIN} --scale 2 --add d.npy --add-scale 3", "2KiB", [2 * A @ B @ C + 3 * D]),
    "addends": Command(f"run {_CHAIN} --add d.npy --add 'd.npy[:1]'", "2KiB", [A @ B @ C + D + D[:1]]),
    "stripped": Command(f"run {_CHAIN} {_STRIP}", "3KiB", [A @ B @ C]),
}
SAVED_PLANS = _SLICED | {
    "plain": Command(f"run {_CHAIN}", None, [A @ B @ C]),
    "groups": Command("run 'i(hd),(hd)k->hik' a.npy b.npy --size h=2", None, [
        np.einsum("ihd,hdk->hik", A.reshape(12, 2, 10), B.reshape(2, 10, 16))
    ]),
    "program": Command(f"eval '{LAYER}' a=a.npy b=b.npy c=c.npy d=d.npy", "2KiB", [LAYERED]),
    "iterations": Command(f"eval '{POWER}' m=m.npy x=x.npy --repeat 6", None, [powered(6)]),
    "fused": Command(f"eval '{ATTENTION}' a=a.npy b=b.npy c=c.npy x=x.npy", "3KiB", [ATTENDED]),
    "permuted": Command(f"eval '{PERMUTED}' t=t.npy u=u.npy", "2MiB", [PERMUTED_SUM]),
    "blocks": Command(f"eval '{BLOCKS}' t=t.npy", "1MiB", [BLOCKS_SUM]),
    "gather": Command(f"eval '{GATHER}' c=c.npy d=d.npy x=x.npy", "2KiB", [C[(8 * X).astype(int)] * D]),
}  # fmt: skip
CHECKPOINTS = _SLICED | {
    "out-dtype": Command(f"run {_CHAIN} --out-dtype float32", "2KiB", [(A @ B @ C).astype("float32")]),
    "gradients": Command(f"grad {_CHAIN} --cotangent d.npy", "3KiB", GRADIENTS),
    "one-gradient": Command(f"grad {_CHAIN} --cotangent d.npy --wrt 1", "2KiB", GRADIENTS[1:2]),
    "program": SAVED_PLANS["program"],
    "iterations": SAVED_PLANS["iterations"],
    "permuted": SAVED_PLANS["permuted"],
}


class Call(NamedTuple):
    """An object that `make(triton_einsum)` returns, its arguments, and its result."""

    make: Callable[[Any], Any]
    arguments: Any  # a tuple of arrays, or a program's inputs by name
    wanted: Any


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


def _called(function: Any, *arguments: Any) -> Any:
    function(*arguments)
    return function


def _loaded(te: Any) -> Any:
    te.plan(CHAIN, A, B, C, memory_limit=2048).save("loaded.json")
    return te.plan(CHAIN, A, B, C, load="loaded.json")


_ABC, _SHAPES_OF_ABC = (A, B, C), (A.shape, B.shape, C.shape)
_GROUPS, _GROUPED = "i(hd),(hd)k->(hi)k", SAVED_PLANS["groups"].wanted[0].reshape(24, 16)
_POWER_INPUTS, _LAYER_INPUTS = {"m": M, "x": X}, {"a": A, "b": B, "c": C, "d": D}
_OPTIONS = {"optimize": [(0, 1), (0, 1)], "memory_limit": "2KiB", "precision": "fast", "device": "cpu"}
_WORDS = "row j, j k, k column -> row column"
PICKLES = {
    "plain": Call(lambda te: te.plan(CHAIN, *_ABC), _ABC, A @ B @ C),
    "called": Call(lambda te: _called(te.plan(CHAIN, *_ABC), *_ABC), _ABC, A @ B @ C),
    "shapes": Call(lambda te: te.plan(CHAIN, *_SHAPES_OF_ABC), _ABC, A @ B @ C),
    "options": Call(lambda te: te.plan(_WORDS, *_ABC, words=True, **_OPTIONS), _ABC, A @ B @ C),
    "dtype": Call(lambda te: te.plan(CHAIN, *_ABC, dtype=np.float32), _ABC, (A @ B @ C).astype("float32")),
    "out-dtype": Call(
        lambda te: te.plan(CHAIN, *_ABC, out_dtype="float32"), _ABC, (A @ B @ C).astype("float32")
    ),
    "loaded": Call(_loaded, _ABC, A @ B @ C),
    "semiring": Call(lambda te: te.plan(CHAIN, *_ABC, semiring="max-plus"), _ABC, MAX_PLUS),
    "groups": Call(lambda te: te.plan(_GROUPS, A, B, sizes={"h": 2}), (A, B), _GROUPED),
    "stripped": Call(lambda te: te.plan(CHAIN, *_ABC, strip_exponent=True), _ABC, A @ B @ C),
    "constants": Call(lambda te: te.plan(CHAIN, *_ABC, constants=[1, 2]), (A,), A @ B @ C),
    "constants-called": Call(lambda te: _called(te.plan(CHAIN, *_ABC, constants=[0, 1]), C), (C,), A @ B @ C),
    "constants-limited": Call(
        lambda te: te.plan(_WORDS, *_ABC, constants=[1, 2], words=True, memory_limit=9000), (A,), A @ B @ C
    ),
    "constants-groups": Call(
        lambda te: te.plan(_GROUPS, A, B, sizes={"h": 2}, constants=[1]), (A,), _GROUPED
    ),
    "constants-word-groups": Call(
        lambda te: te.plan(
            "... (head d), (head d) k -> ... k", A, B, constants=[0], words=True, sizes={"d": 4}
        ),
        (B,),
        A @ B,
    ),
    "constants-short-word": Call(  # only the shapes tell that "row" is one label
        lambda te: te.plan("... row j, j k -> ... row k", T[:, :1], U, constants=[1], words=True),
        (T[:, :1],),
        T[:, :1] @ U,
    ),
    "constants-ellipsis": Call(
        lambda te: te.plan("... up, ... j -> ... up j", U[:, :1], U, constants=[0], words=True),
        (U,),
        U[:, :1, None] * U[:, None],
    ),
    "constants-semiring": Call(
        lambda te: te.plan(CHAIN, *_ABC, constants=[1, 2], semiring="log-plus"), (A,), LOG_PLUS
    ),
    "constants-stripped": Call(
        lambda te: te.plan(CHAIN, *_ABC, constants=[1, 2], strip_exponent=True), (A,), A @ B @ C
    ),
    "constants-tensors": Call(
        lambda te: te.plan(CHAIN, *map(_tensor, _ABC), constants=[1, 2]), (A,), A @ B @ C
    ),
    "program": Call(lambda te: te.program(LAYER), _LAYER_INPUTS, {"y": LAYERED}),
    "program-called": Call(
        lambda te: _called(te.program(LAYER, outputs=["h", "y"], memory_limit="1MiB"), _LAYER_INPUTS),
        _LAYER_INPUTS,
        {"h": A @ B @ C, "y": LAYERED},
    ),
    "program-iterations": Call(lambda te: te.program(POWER, repeat=6), _POWER_INPUTS, {"x": powered(6)}),
    "program-until": Call(
        lambda te: te.program("n = 2 * n", repeat=9, until="n > 20"),
        {"n": np.array(1.0)},
        {"n": np.array(32.0)},
    ),
    "program-dtype": Call(
        lambda te: te.program(LAYER, dtype="float32"), _LAYER_INPUTS, {"y": LAYERED.astype("float32")}
    ),
}


def _chain(**options: Any) -> Callable[[Any], Any]:
    return lambda te: lambda a, b, c: te.einsum(CHAIN, a, b, c, **options)


def _backward(make: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return the maker of a traced graph that computes the gradients for the cotangent D."""

    def traced(te: Any) -> Any:
        import torch
        from torch.fx.experimental.proxy_tensor import make_fx

        def gradients(a: Any, b: Any, c: Any, d: Any) -> Any:
            leaves = [x.detach().requires_grad_() for x in (a, b, c)]
            return list(torch.autograd.grad(make(te)(*leaves), leaves, d))

        return make_fx(gradients)(*map(_tensor, (*_ABC, D)))

    return traced


_WEIGHTS = np.exp(SUMMED - LOG_PLUS[:, None, None]) * D[:, None, None]
_ABCD = (*_ABC, D)
EXPORTS = {
    "plain": Call(_chain(), _ABC, A @ B @ C),
    "options": Call(_chain(**_OPTIONS, dtype="float32"), _ABC, (A @ B @ C).astype("float32")),
    "words": Call(lambda te: lambda *x: te.einsum(_WORDS, *x, words=True), _ABC, A @ B @ C),
    "search": Call(_chain(optimize="flops", effort="low", seed=3, specialize="never"), _ABC, A @ B @ C),
    "out-dtype": Call(_chain(out_dtype="float32"), _ABC, (A @ B @ C).astype("float32")),
    "scaled": Call(
        lambda te: lambda a, b, c, d: te.einsum(CHAIN, a, b, c, scale=2, add=d), _ABCD, 2 * A @ B @ C + D
    ),
    "groups": Call(lambda te: lambda a, b: te.einsum(_GROUPS, a, b, sizes={"h": 2}), (A, B), _GROUPED),
    "plan": PICKLES["options"]._replace(make=lambda te: te.plan(CHAIN, *_ABC, **_OPTIONS)),
    "loaded-plan": PICKLES["loaded"],
    "constants": PICKLES["constants-tensors"],
    "semiring": Call(_chain(semiring="max-plus"), _ABC, MAX_PLUS),
    "stripped": Call(_chain(strip_exponent=True), _ABC, A @ B @ C),
    "program": Call(lambda te: lambda *x: te.program(LAYER)(dict(zip("abcd", x))), _ABCD, {"y": LAYERED}),
    "backward": Call(_backward(_chain()), _ABCD, GRADIENTS),
    "backward-half": Call(
        _backward(lambda te: lambda *x: te.einsum(CHAIN, *(y.half() for y in x)).double()), _ABCD, GRADIENTS
    ),
    "backward-semiring": Call(
        _backward(_chain(semiring="log-plus")), _ABCD, [_WEIGHTS.sum(x) for x in ((2, 3), (0, 3), (0, 1))]
    ),
}


def write_inputs(folder: Path) -> None:
    """Write ARRAYS as files. A checkpoint records their times, so those are fixed."""
    for name, array in ARRAYS.items():
        np.save(folder / f"{name}.npy", array)
        os.utime(folder / f"{name}.npy", ns=(0, 0))


def lines_on_progress(said: str) -> list[str]:
    """Return the lines of `-v` that count the stages and the slices, without the bytes."""
    lines = [x.removeprefix("einsum: ") for x in said.splitlines()]
    return [", ".join(x.split(", ")[:2]) for x in lines if x.startswith(("plan:", "resumed"))]


# Runs the command, and ends it as a kill would just before it records its Nth block or iteration.
_KILLER = """
import os, re, runpy, sys, time
if "--repeat" in sys.argv:
    time.monotonic = lambda: 0.0  # so that every iteration is saved
seen, last = [], int(sys.argv.pop(1))
def watch(event, arguments):
    name = os.path.basename(str(arguments[event == "os.rename"])) if event in ("open", "os.rename") else ""
    if re.fullmatch(r"done-\\d+-\\d+|pass-\\d+-0.npy", name) and name not in seen:
        seen.append(name)
        print("record", flush=True)
        if len(seen) == last:
            os._exit(9)
sys.addaudithook(watch)
runpy.run_module("triton_einsum", run_name="__main__")
"""


def _einsum(*arguments: str, killed_at: int = 0) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", _KILLER, str(killed_at), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != (9 if killed_at else 0):
        raise ValueError(done.stderr.strip())
    return done


def _store_plan(te: Any, job: Command, place: Path) -> None:
    if _STRIP in job.line:  # `einsum plan` lacks the option
        te.plan(CHAIN, *_ABC, strip_exponent=True, memory_limit=job.limit).save("plan.json")
    else:
        _einsum("plan", *shlex.split(job.line)[1:], *job.limited(), "--save", "plan.json")
    said = _einsum(*job.arguments(), "--plan", "plan.json", "-v").stderr
    shutil.copy("plan.json", place.with_suffix(".json"))
    place.with_suffix(".said").write_text(json.dumps(lines_on_progress(said)))


def _store_checkpoint(te: Any, job: Command, place: Path) -> None:
    arguments = *job.arguments(), *job.limited(), "--checkpoint", "ck", "-v"
    records = _einsum(*arguments).stdout.count("record")
    _einsum(*arguments, killed_at=min(records, 1 + 2 * records // 3))
    shutil.copytree("ck", place, ignore=shutil.ignore_patterns("*.partial"))
    place.with_suffix(".said").write_text(json.dumps(lines_on_progress(_einsum(*arguments).stderr)))


def _store_pickle(te: Any, call: Call, place: Path) -> None:
    made = call.make(te)
    place.with_suffix(".pickle").write_bytes(pickle.dumps(made))
    facts = {name: getattr(made, name, None) for name in ("shape", "dtype", "path", "flops", "outputs")}
    place.with_suffix(".said").write_text(json.dumps(facts))


def _store_export(te: Any, call: Call, place: Path) -> None:
    import torch

    function = call.make(te)

    class Model(torch.nn.Module):
        def forward(self, *tensors: Any) -> Any:
            return function(*tensors)

    exported = torch.export.export(Model(), tuple(map(_tensor, call.arguments)))
    exported.example_inputs = None
    for node in exported.graph.nodes:  # these name files of this machine
        node.meta.pop("stack_trace", None)
    torch.export.save(exported, place.with_suffix(".pt2"))


def _store_all(archive: Path) -> None:
    import torch  # noqa: F401 - with it loaded, the package registers its operator

    import triton_einsum as te

    kinds = {
        "plans": (SAVED_PLANS, _store_plan),
        "checkpoints": (CHECKPOINTS, _store_checkpoint),
        "pickles": (PICKLES, _store_pickle),
        "exports": (EXPORTS, _store_export),
    }
    write_inputs(Path())
    for kind, (samples, store) in kinds.items():
        Path("stored", kind).mkdir(parents=True)
        for name, sample in samples.items():
            try:
                store(te, sample, Path("stored", kind, name))
            except Exception as error:
                print(f"left out {kind}/{name}: {str(error)[:100]!r}")
    with zipfile.ZipFile(archive, "x", zipfile.ZIP_DEFLATED) as zipped:
        for path in sorted(x for x in Path("stored").rglob("*") if x.is_file()):
            zipped.writestr(str(path.relative_to("stored")), path.read_bytes())


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        _store_all(target)
