"""Data, random einsums and the oracle that the tests share."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

from triton_einsum.planner.dtypes import DTYPES
from triton_einsum.planner.einsum_plan import plan_einsum
from triton_einsum.planner.ir.build import RESULT, Arguments, einsum_graph, with_gradients
from triton_einsum.planner.ir.network import Operand
from triton_einsum.planner.language.binding import network_of
from triton_einsum.planner.options import Options
from triton_einsum.planner.promotion import result_dtype
from triton_einsum.planner.ranges import is_narrow
from triton_einsum.runtime.arrays.blocks import MemoryArray
from triton_einsum.runtime.arrays.dtypes import limits as limits_of
from triton_einsum.runtime.arrays.dtypes import numpy_dtype
from triton_einsum.runtime.arrays.samples import random_values
from triton_einsum.runtime.execute.engine import OneDevice
from triton_einsum.runtime.executor import prepare
from triton_einsum.triton_kernels.launch import Pointer

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests/data"
EINSUM = [sys.executable, "-m", "triton_einsum"]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


CASES = [case for path in sorted(DATA.glob("cases/*.jsonl")) for case in lines_of(path)]
LARGE = lines_of(DATA / "large.jsonl")
NETWORKS = json.loads((ROOT / "benchmarks/suites/networks.json").read_text())


def some(items, every, start=0):
    """Every so many of what is slow to test, to keep CI short. With EINSUM_TEST_ALL=1, all of it."""
    items = list(items)
    return items if os.environ.get("EINSUM_TEST_ALL") else items[start % every :: every]


def suite(name):
    return json.loads((ROOT / f"benchmarks/suites/{name}.json").read_text())


def name_of(case):
    return case["name"]


def sample(shape, dtype="float32", seed=0):
    return random_values(np.random.default_rng(seed), int(np.prod(shape)), dtype).reshape(shape)


def samples(shapes, dtype="float32"):
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    return [sample(shape, name, seed) for seed, (shape, name) in enumerate(zip(shapes, dtypes))]


def arrays_of(case):
    arrays = []
    for i, (shape, name) in enumerate(zip(case["shapes"], case["dtypes"])):
        if given := case.get("values") or case.get("fill"):
            values = np.array(given[i], object).astype("float64" if DTYPES[name].kind == "f" else name)
            array = values.reshape(shape) if "values" in case else np.broadcast_to(values, shape)
        else:
            array = sample(shape, name, [zlib.crc32(case["name"].encode()), i])
        arrays.append(array.astype(numpy_dtype(name), order=case.get("order", "C")))
    return arrays


def numpy_einsum(equation, arrays):
    """An ellipsis that the output leaves out is summed."""
    inputs, arrow, output = "".join(equation.split()).partition("->")
    if arrow and "..." in inputs and "..." not in output:
        kept = np.einsum(f"{inputs}->{output}...", *arrays)
        return np.asarray(kept.sum(tuple(range(len(output), kept.ndim)), kept.dtype))
    return np.asarray(np.einsum(inputs + arrow + output, *arrays))


def assert_einsum(got, equation, arrays, dtype=None):
    """Exact types must be equal. Floats may be off by some roundings of the sum of the terms' magnitudes."""
    dtype = numpy_dtype(dtype or result_dtype(x.dtype.name for x in arrays))
    wide = dtype if dtype.kind in "biu" else np.dtype(complex if dtype.kind == "c" else float)
    with np.errstate(all="ignore"):
        arrays = [x.astype(wide) for x in arrays]
        wanted, got = numpy_einsum(equation, arrays), np.asarray(got)
        assert (got.shape, got.dtype) == (wanted.shape, dtype)
        if dtype.kind in "biu":
            return np.testing.assert_array_equal(got, wanted)
        limits = limits_of(dtype.name)
        roundings = len(arrays) + 16 * (dtype.itemsize > 2)
        bound = roundings * float(limits.eps) * numpy_einsum(equation, [abs(x) for x in arrays])
        got, rounded = got.astype(wide), wanted.astype(dtype).astype(wide)
        close = np.isfinite(rounded) & (abs(got - wanted) <= bound + float(limits.smallest_subnormal))
        right = close | (got == rounded) | (np.isnan(got) & np.isnan(rounded))
    assert right.all(), (
        f"{equation}: {(~right).sum()} wrong, such as {got[~right][0]} for {wanted[~right][0]}"
    )


def relative_error(got, equation, arrays):
    """The norm of the difference from NumPy in double precision, over the norm of NumPy's result."""
    wide = complex if got.dtype.kind == "c" else float
    wanted = np.einsum(equation, *(x.astype(wide) for x in arrays), optimize=True)
    return np.linalg.norm(got.astype(wide) - wanted) / np.linalg.norm(wanted)


def assert_case(case, compute):
    """`compute(equation, arrays)` must give the case's result, or refuse it if it should be."""
    arrays = arrays_of(case)
    try:
        got = compute(case["equation"], arrays)
    except ValueError as error:
        assert case.get("error"), error
        assert type(error).__name__ == "EinsumError" and "\n" not in str(error)
    else:
        assert not case.get("error")
        assert_einsum(got, case.get("same_as", case["equation"]), arrays)


def random_einsum(rng, operands=(1, 4), sizes=(1, 2, 3, 4, 5), labels="abcdeF", rank=4):
    """An equation and shapes, with diagonals, stretched axes and ellipses now and then."""
    extent = {label: rng.choice(sizes) for label in labels}
    batch = [rng.choice(sizes[:3]) for _ in range(2)]
    terms, shapes = [], []
    for _ in range(rng.randint(*operands)):
        pick = rng.choices if rng.random() < 0.25 else rng.sample
        term = pick(labels, k=rng.randint(0, rank))
        own = {label: 1 if rng.random() < 0.1 else extent[label] for label in labels}
        shape = [own[label] for label in term]
        if rng.random() < 0.2:
            at = rng.randint(0, len(term))
            term.insert(at, "...")
            shape[at:at] = batch[rng.randint(0, 2) :]
        terms.append("".join(term))
        shapes.append(tuple(shape))
    equation = ",".join(terms)
    if rng.random() < 0.8:
        used = [label for label in (*labels, "...") if label in equation]
        equation += "->" + "".join(rng.sample(used, rng.randint(0, len(used))))
    return equation, shapes


def assert_random_einsum(rng, compute):
    """`compute(equation, arrays, conjugate=...)` on two dtypes, in either order, some conjugated."""
    equation, shapes = random_einsum(rng, sizes=(1, 2, 3, 4, 8, 11))
    arrays = samples(shapes, rng.choices(rng.sample(list(DTYPES), 2), k=len(shapes)))
    assert_with_some_conjugated(rng, compute, equation, [x.copy(order=rng.choice("CF")) for x in arrays])


def assert_with_some_conjugated(rng, compute, equation, arrays):
    conjugate = [i for i, x in enumerate(arrays) if x.dtype.kind == "c" and rng.random() < 0.5]
    got = compute(equation, arrays, conjugate=conjugate)
    assert_einsum(got, equation, [x.conj() if i in conjugate else x for i, x in enumerate(arrays)])


def assert_aligned_as_promised(launch, addresses):
    """The compiler takes each parameter's `multiple` on trust."""
    for x in launch.parameters():
        value = addresses[x.slot] + x.offset if isinstance(x, Pointer) else x.value
        assert value % x.multiple == 0, (launch.name, x)


def as_view(rng, array):
    """An array of the same shape that is reversed, has gaps, is transposed or repeats along some axes."""
    order = rng.sample(range(array.ndim), array.ndim)
    steps = [rng.choice([1, 1, 1, -1, 2, -3]) for _ in order]
    room = np.zeros([array.shape[axis] * abs(steps[axis]) + 1 for axis in order], array.dtype)
    view = room.transpose(np.argsort(order)) if order else room
    view = view[(*(slice(1, None) for _ in order), ...)][(*(slice(None, None, step) for step in steps), ...)]
    view[...] = array
    repeated = [slice(1) if rng.random() < 0.25 else slice(None) for _ in order]
    return np.broadcast_to(view[(*repeated, ...)], array.shape)


def network(equation, shapes, dtype="float32"):
    dtypes = [dtype] * len(shapes) if isinstance(dtype, str) else dtype
    return network_of(equation, [Operand(tuple(x), d) for x, d in zip(shapes, dtypes)], result_dtype(dtypes))


def gradient_graph(bound, positions, cotangent):
    """The graph of an einsum's gradients for the operands at these positions."""
    return with_gradients(
        einsum_graph(bound), RESULT, [f"operand {i}" for i in positions], cotangent, bound.dtype
    )


def steps_of(equation, shapes, dtype="float32"):
    return plan_einsum(network(equation, shapes, dtype), Options()).stages[0].stage.contractions()


def run_on(device, equation, arrays, conjugate=(), spill=False, dtype=None, **options):
    """Through the planner and the runtime, with the arrays loaded as files are."""
    sources = [MemoryArray(x) for x in arrays]
    operands = [x.operand._replace(conjugate=i in conjugate) for i, x in enumerate(sources)]
    bound = network_of(equation, operands, dtype or result_dtype(x.dtype for x in operands))
    executable = prepare(einsum_graph(bound), Options(spill=spill, **options), OneDevice(device))
    result = np.empty(bound.shape, numpy_dtype(bound.dtype))
    executable.run(Arguments(tuple(sources)).by_name(), {RESULT: MemoryArray(result)})
    return result


class Shell:
    """Runs the command in a folder, as a real process."""

    def __init__(self, folder, command=EINSUM, timeout=150, **environment):
        self.folder, self.command, self.timeout = folder, command, timeout
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        self.environment = os.environ | {"PYTHONPATH": paths} | environment

    def start(self, *arguments, **options):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*self.command, *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.environment, **streams | options)

    def __call__(self, *arguments, stdin=b"", code=0, **options):
        with self.start(*arguments, **options) as process:
            try:
                out, errors = process.communicate(stdin, timeout=self.timeout)
            finally:
                process.kill()
        assert process.returncode == code and b"Traceback" not in errors, errors.decode()
        return subprocess.CompletedProcess(arguments, code, out, errors.decode())

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def refusal(self, *arguments, code=2, **options):
        """The one line with which the command fails."""
        done = self(*arguments, code=code, **options)
        (line,) = (x for x in done.stderr.splitlines() if "running on the CPU" not in x)
        assert not done.stdout
        return line

    def batch(self, jobs, *arguments, code=0):
        done = self(
            "batch", "-", *arguments, stdin="".join(json.dumps(x) + "\n" for x in jobs).encode(), code=code
        )
        return [json.loads(line) for line in done.stdout.splitlines()]

    def save(self, **arrays):
        for name, array in arrays.items():
            np.save(self.folder / f"{name}.npy", array)
        return list(arrays.values())

    def load(self, name):
        array = np.load(self.folder / name)
        return array.view(numpy_dtype("bfloat16")) if array.dtype.kind == "V" else array

    def leftovers(self):
        return sorted(path.name for path in self.folder.rglob(".*"))


def wraps(equation, arrays):
    """Whether the result is a narrow integer that is past its range, which a job must ask for."""
    if any(x.dtype.kind not in "biu" for x in arrays) or not is_narrow(np.result_type(*arrays).name):
        return False
    true, limits = (
        numpy_einsum(equation, [x.astype(float) for x in arrays]),
        np.iinfo(np.result_type(*arrays)),
    )
    return bool(np.any((true < limits.min) | (true > limits.max)))


def assert_cases_in_batch(shell, cases, *arguments):
    jobs = []
    for number, case in enumerate(cases):
        arrays = {f"{number}-{i}": x for i, x in enumerate(arrays_of(case))}
        shell.save(**arrays)
        jobs.append(
            {"equation": case["equation"], "inputs": [f"{x}.npy" for x in arrays], "output": f"{number}.npy"}
        )
        if not case.get("error") and wraps(case.get("same_as", case["equation"]), list(arrays.values())):
            jobs[-1]["dtype"] = np.result_type(*arrays.values()).name
    replies = shell.batch(jobs, *arguments, code=int(any(x.get("error") for x in cases)))
    for case, job, reply in zip(cases, jobs, replies, strict=True):
        assert reply["ok"] != case.get("error", False), reply
        if reply["ok"]:
            assert_einsum(shell.load(job["output"]), case.get("same_as", case["equation"]), arrays_of(case))
