"""Other libraries as baselines for the profiler and the benchmarks, and a reference to judge them."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import import_module
from math import isfinite
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ...planner.dtypes import double
from ...planner.errors import EinsumError
from ...planner.ir.build import Arguments
from ...planner.ir.network import Network
from ...planner.options import Options
from ..arrays.blocks import Array, MemoryArray
from ..devices.base import Device
from ..devices.cuda.base import GpuDevice
from ..devices.registry import open_device
from .reference.comparison import Comparison
from .reference.evaluation import Evaluation
from .reference.grids import SAMPLE_ELEMENTS, AxisIndices, Grid, gather, sample_grids
from .reference.rerun import rerun
from .reference.spec import EinsumSpec
from .reference.tiling import plan_tiles

if TYPE_CHECKING:
    from ...planner.program.source import ProgramSource

_MOST_KEPT = 1 << 21  # the most elements of a reference, which stays in memory; a larger result is sampled


class Peer(NamedTuple):
    """Another library, with one einsum's operands already on its device."""

    version: str  # the library's
    work: Callable[[], Any]  # runs the einsum once, and returns the library's own array
    clock: Callable[[Callable[[], object]], float]  # the `Device.clock` of the device that it runs on
    fetch: Callable[[Any], Any]  # converts what `work` returns to NumPy's arrays


def peer_library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise EinsumError(f"cannot time {name}, which is not installed") from error


def check_peer(name: str, device: Device) -> None:
    """Raise an error if a library cannot run an einsum on this device."""
    library, on_gpu = peer_library(name), isinstance(device, GpuDevice)
    if name == "torch" and on_gpu and not library.cuda.is_available():
        raise EinsumError(f"torch {library.__version__} cannot use the GPU; install a CUDA build of torch")
    if name == "cupy" and not on_gpu:
        raise EinsumError("cupy needs a GPU; time against torch or numpy instead")


def open_peer(name: str, equation: str, arrays: Sequence[Array], device: Device, precision: str) -> Peer:
    """Put the operands on a library's device, and return its `Peer`. Its result is C-ordered, as files are.

    On a GPU it shares our stream, and so our clock.
    There it uses TF32 only if our `precision` allows that, whatever its environment says.
    That setting applies to the whole process.
    """
    check_peer(name, device)
    on_gpu = isinstance(device, GpuDevice)
    library, allows_tf32 = peer_library(name), precision == "fast"
    version, index = library.__version__, getattr(device, "index", 0)
    if name == "numpy":
        return Peer(
            version,
            lambda: np.asarray(np.einsum(equation, *arrays, optimize=True), order="C"),
            open_device("cpu").device.clock,
            np.asarray,
        )
    if name == "torch":
        from ..arrays.torch_arrays import from_numpy, to_numpy

        if on_gpu:
            library.backends.cuda.matmul.allow_tf32 = allows_tf32
        tensors = [from_numpy(x).to(f"cuda:{index}" if on_gpu else "cpu") for x in arrays]
        return Peer(version, lambda: library.einsum(equation, *tensors).contiguous(), device.clock, to_numpy)
    os.environ["CUPY_TF32"] = str(int(allows_tf32))  # CuPy reads it at its first float32 product
    library.cuda.Device(index).use()
    copies = [library.asarray(x) for x in arrays]
    return Peer(
        version,
        lambda: library.asarray(library.einsum(equation, *copies, optimize=True), order="C"),
        device.clock,
        library.asnumpy,
    )


def open_program_peer(
    name: str, program: "ProgramSource", inputs: Mapping[str, Any], device: Device, precision: str
) -> Peer:
    """Return the `Peer` of one iteration of a program, whose `fetch` gives each output by name."""
    if name != "torch":
        raise ValueError("only torch is timed on a program")
    from ..arrays.torch_arrays import from_numpy, to_numpy
    from .torch_script import TorchScript

    check_peer(name, device)
    library, place = peer_library(name), f"cuda:{device.index}" if isinstance(device, GpuDevice) else "cpu"
    library.backends.cuda.matmul.allow_tf32 = precision == "fast"
    tensors = {key: from_numpy(x).to(place) if isinstance(x, np.ndarray) else x for key, x in inputs.items()}
    script = TorchScript(program, tensors, place)
    return Peer(
        library.__version__,
        script,
        device.clock,
        lambda found: {key: to_numpy(x) for key, x in found.items()},
    )


class Reference:
    """A result in double precision, or a seeded sample of it, to measure errors against.

    It comes from `numpy.einsum`, unless that would take too long. `spec` is the job as the user wrote it;
    without one, the network's labels are taken on trust.
    """

    def __init__(self, network: Network, arrays: Sequence[Array], spec: EinsumSpec | None = None) -> None:
        conjugated = [i for i, x in enumerate(network.operands) if x.conjugate]
        sources = [MemoryArray(x) for x in arrays]
        as_parsed = EinsumSpec(network.terms, network.output, sources, network.dtype, conjugated)
        spec = spec or as_parsed
        tile_plan = plan_tiles(spec, _MOST_KEPT)
        self.name = spec.evaluator if tile_plan else "rerun"
        tiles = Evaluation(spec, tile_plan).tiles() if tile_plan else _rerun_tiles(network, as_parsed)
        self._tiles = list(tiles)

    def compare(self, result: Array) -> Comparison:
        found, source = Comparison(), MemoryArray(np.asarray(result))
        for indices, wanted in self._tiles:
            found.add(indices, gather(source, indices), wanted, allowed=np.inf)
        return found

    def error(self, result: Array) -> float | None:
        """Return `norm(result - reference) / norm(reference)`, or None if any value is not finite."""
        found = self.compare(result)
        error = found.error_norm / (found.norm or 1)
        return error if isfinite(error) and not found.not_finite else None


def _rerun_tiles(network: Network, spec: EinsumSpec) -> Iterator[tuple[list[AxisIndices], Array]]:
    """Yield a sample of the result, by rerunning the network on just the parts of the operands that it needs.

    The spec's labels must be the network's.
    """
    for grid in sample_grids({label: spec.extents[label] for label in spec.output}, SAMPLE_ELEMENTS):
        indices: Grid = {label: range(extent) for label, extent in spec.extents.items()} | grid
        parts = [
            MemoryArray(gather(source, [indices[label] for label in term]))
            for source, term in zip(spec.operands, spec.terms)
        ]
        operands = [x.operand._replace(conjugate=i in spec.conjugated) for i, x in enumerate(parts)]
        small = network.replace(
            operands=tuple(operands),
            extents=tuple(len(indices[label]) for label in range(len(network.extents))),
        )
        wanted = np.empty(small.shape, double(network.dtype))
        rerun(small, Arguments(tuple(parts)), MemoryArray(wanted), Options())
        yield [indices[label] for label in spec.output], wanted
