"""Other libraries' einsums, as baselines. Nothing but the profiler and the benchmarks calls them."""

import string
from collections.abc import Callable, Sequence
from importlib import import_module
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..planner.dtypes import double, is_exact
from ..planner.equation import ELLIPSIS, Equation
from ..planner.errors import EinsumError
from ..planner.network import Network
from ..planner.plan import Options, make_plan
from .arrays import Array, MemoryArray
from .device import Device, wait
from .devices import open_device
from .dtypes import numpy_dtype
from .execute import Executable
from .gpu_device import GpuDevice
from .monitor import Monitor

_SAMPLE = 1 << 18  # elements of a result that are compared with double precision


class Peer(NamedTuple):
    version: str
    work: Callable[[], Any]
    clock: Callable[[Callable[[], object]], float]
    fetch: Callable[[Any], Array]


def in_letters(equation: Equation) -> str:
    """As the peers take it, with letters alone."""
    labels = dict.fromkeys(x for term in equation.inputs for x in term if x != ELLIPSIS)
    if len(labels) > len(string.ascii_letters):
        raise EinsumError(f"the peers take {len(string.ascii_letters)} labels at most, not {len(labels)}")
    letter = dict(zip(labels, string.ascii_letters)) | {ELLIPSIS: ELLIPSIS}
    *inputs, output = ("".join(map(letter.__getitem__, term)) for term in (*equation.inputs, equation.output))
    return f"{','.join(inputs)}->{output}"


def open_peer(name: str, equation: str, arrays: Sequence[Array], device: Device) -> Peer:
    """A peer gives a C-ordered result, as a file needs. On a GPU it shares our stream, and so our clock."""
    on_gpu = isinstance(device, GpuDevice)
    try:
        library = import_module(name)
    except ImportError as error:
        raise EinsumError(f"cannot time {name}, which is not installed") from error
    version, index = library.__version__, getattr(device, "index", 0)
    if name == "numpy":
        return Peer(
            version,
            lambda: np.asarray(np.einsum(equation, *arrays, optimize=True), order="C"),
            open_device("cpu").device.clock,
            np.asarray,
        )
    if name == "torch":
        from .torch_arrays import from_numpy, to_numpy

        if on_gpu and not library.cuda.is_available():
            raise EinsumError(f"torch {version} cannot use the GPU; install a CUDA build of torch")
        tensors = [from_numpy(x).to(f"cuda:{index}" if on_gpu else "cpu") for x in arrays]
        return Peer(version, lambda: library.einsum(equation, *tensors).contiguous(), device.clock, to_numpy)
    if not on_gpu:
        raise EinsumError("cupy needs a GPU; time against torch or numpy instead")
    library.cuda.Device(index).use()
    copies = [library.asarray(x) for x in arrays]
    return Peer(
        version,
        lambda: library.asarray(library.einsum(equation, *copies, optimize=True), order="C"),
        device.clock,
        library.asnumpy,
    )


class Reference:
    """A seeded sample of the result, with both ends of each axis, in double precision on the CPU."""

    def __init__(self, network: Network, arrays: Sequence[Array], most_work: float = 2e10) -> None:
        kept = [label for label in network.output if label is not None]
        extents, rng = list(network.extents), np.random.default_rng(0)
        while kept and (max(extents[x] for x in kept) > 1):
            count = prod(extents[x] for x in kept)
            if count <= _SAMPLE and (count <= 4096 or len(arrays) > 2 or prod(extents) <= most_work):
                break
            widest = max(kept, key=extents.__getitem__)
            extents[widest] = -(-extents[widest] // 2)
        self._network = network
        self._chosen = {
            label: np.sort(
                np.r_[full - 1, 0, 1 + rng.permutation(full - 2)[: extents[label]]][: extents[label]]
            )
            for label in kept
            if extents[label] < (full := network.extents[label])
        }
        wide = double(network.dtype)
        sources = [MemoryArray(self._sample(x, term)) for x, term in zip(arrays, network.terms)]
        operands = tuple(
            x.operand._replace(conjugate=old.conjugate) for x, old in zip(sources, network.operands)
        )
        small = network._replace(operands=operands, extents=tuple(extents), dtype=wide, rounded=frozenset())
        self._wanted = np.empty(small.shape, numpy_dtype(wide))
        executable = Executable(make_plan(small, Options()), open_device("cpu").device, "full")
        wait(executable.start(sources, MemoryArray(self._wanted), Monitor()))

    def _sample(self, array: Array, axes: Sequence[int | None]) -> Array:
        for axis, label in enumerate(axes):
            if label is not None and label in self._chosen:
                array = np.take(array, self._chosen[label], axis)
        return array

    def error(self, result: Array) -> float | None:
        """The norm of the difference over the norm of the reference. None where that is not a number."""
        wide = "float64" if is_exact(self._network.dtype) else self._wanted.dtype
        got, wanted = self._sample(result, self._network.output).astype(wide), self._wanted.astype(wide)
        with np.errstate(all="ignore"):
            error = float(np.linalg.norm((got - wanted).ravel()) / (np.linalg.norm(wanted.ravel()) or 1))
        return error if np.isfinite(error) else None
