"""The runner that emitted scripts import. It puts a step's buffers on a device and replays its launches.

Users keep those scripts, so this module's path, the name `Step` and its methods must not change.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ... import __version__
from ...planner.errors import EinsumError
from ...planner.ir.network import Operand
from ...planner.text import plural, show_shape
from ...runtime.arrays.blocks import Array, MemoryArray, Source, copy, memory_order, read_block, whole
from ...runtime.arrays.dtypes import numpy_dtype
from ...runtime.arrays.samples import Sample
from ...runtime.arrays.workspace import Workspace
from ...runtime.devices.base import Buffer
from ...runtime.devices.kernel_device import KernelDevice
from ...runtime.devices.registry import open_device
from ...runtime.measure.sample_step import download, upload
from ...triton_kernels.launch import Launch
from ..errors import EXPECTED, describe, exit_code
from ..files.inputs import Inputs
from ..files.outputs import Destination
from .record import from_json
from .scripts import FILE_NAME


class Step:
    """A runner for one step of the `launches.json` beside a script, which reads the command line."""

    def __init__(self, number: int, script: str) -> None:
        given = _parser(number).parse_args()
        with _one_line_errors():
            job = _read_job(Path(script).with_name(FILE_NAME))
            self._launches = {x["launch"]: x for x in job["launches"] if x["step"] == number}
            if not self._launches:
                raise EinsumError(f"{FILE_NAME} has no launch of step {number}: this script is another job's")
            self._described = {x["name"]: x for x in job["steps"][number - 1]["buffers"]}
            self._destination = Destination(given.output) if given.output else None
            arrays = _arrays(self._described, given.inputs)
            self._device = _open(given.device, job["gpu"])
            self._buffers = {name: self._buffer(name, arrays) for name in self._described}

    def launch(self, number: int, kernel: Any, grid: tuple[int, int], warps: int, stages: int) -> None:
        """Compile a Triton function, and start it with the arguments of the launch that has this number."""
        recorded, names = self._launches[number], list(self._buffers)
        launch = Launch(
            f"{kernel.fn.__module__}:{kernel.fn.__name__}",
            recorded["name"],
            grid,
            tuple(from_json(recorded["arguments"][name], names) for name in kernel.arg_names),
            warps,
            stages,
            recorded["shared_bytes"],
            recorded["registers"],
            recorded["strict"],
        )
        with _one_line_errors():
            self._device.launcher(launch)([x.address for x in self._buffers.values()])

    def __enter__(self) -> "Step":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure:
            return
        with _one_line_errors():
            self._device.synchronize()
            if self._destination:
                self._save(self._destination)

    def _buffer(self, name: str, arrays: dict[str, Array]) -> Buffer:
        if name in arrays:
            address, owner = upload(self._device, MemoryArray(arrays[name]))
            return Buffer(address + self._described[name].get("offset", 0), owner)
        if "address" in self._described[name]:
            return Buffer(self._described[name]["address"], None)
        return self._device.allocate(self._described[name]["bytes"])

    def _save(self, destination: Destination) -> None:
        output = self._described["output"]
        result = MemoryArray(
            download(self._device, self._buffers["output"], output["shape"], output["dtype"])
        )
        with (
            Workspace(destination.folder) as workspace,
            destination.receiving(result.operand, workspace, seekable=False) as sink,
        ):
            copy(result, sink)


def _parser(number: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=f"Run the launches of step {number} once.")
    parser.add_argument(
        "inputs", nargs="*", help="an array for each tensor that it reads; by default, random"
    )
    parser.add_argument("-o", "--output", help="save the step's result")
    parser.add_argument("--device", default="cuda", help="cuda (the default), cuda:N or interpret")
    return parser


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Print an expected error as one line, and exit with the code that the `einsum` command would."""
    try:
        yield
    except EXPECTED as error:
        print(f"{Path(sys.argv[0]).name}: {describe(error)}", file=sys.stderr)
        raise SystemExit(exit_code(error)) from None


def _read_job(path: Path) -> Any:
    try:
        job = json.loads(path.read_bytes())
    except ValueError as error:
        raise EinsumError(f"{path} is not JSON: {error}") from error
    if job["version"] != __version__:
        raise EinsumError(f"einsum {job['version']} wrote {path}, and this is {__version__}; emit it again")
    return job


def _open(name: str, gpu: str) -> KernelDevice:
    """Open a device with Triton's own launcher, which compiles the source as the user has edited it.

    The driver launcher would take our own kernels from its cache.
    """
    if name.partition(":")[0] not in ("cuda", "interpret"):
        raise EinsumError(f"--device takes cuda, cuda:N or interpret, not {name!r}")
    device = open_device(name, launcher="torch").device
    assert isinstance(device, KernelDevice)
    actual = f"sm_{device.gpu.capability}"
    if name != "interpret" and actual != gpu:
        raise EinsumError(f"these launches are for {gpu}, and {name} is {actual}; emit them again for it")
    return device


def _arrays(buffers: dict[str, Any], files: list[str]) -> dict[str, Array]:
    """Return the initial contents of each buffer except the scratch, in its memory order."""
    read = [x for name, x in buffers.items() if "shape" in x and name != "output"]
    if files and len(files) != len(read):
        raise EinsumError(f"this step reads {plural(len(read), 'array')}, not {len(files)}")
    arrays = {}
    with Workspace() as workspace, Inputs(workspace) as inputs:
        for place, tensor in enumerate(read):
            wanted = Operand(tuple(tensor["shape"]), tensor["dtype"])
            source = inputs.open(files[place]) if files else Sample(wanted, place)
            arrays[tensor["name"]] = _laid_out(source, tensor)
    output = buffers["output"]
    arrays["output"] = np.zeros(output["shape"], numpy_dtype(output["dtype"]))  # not an earlier run's result
    if "table" in buffers:
        arrays["table"] = np.array(buffers["table"]["words"], np.int32)
    return arrays


def _laid_out(source: Source, tensor: dict[str, Any]) -> Array:
    """Read a source in a tensor's memory order, after checking its shape and dtype."""
    found = source.operand
    if (list(found.shape), found.dtype) != (tensor["shape"], tensor["dtype"]):
        raise EinsumError(
            f"{tensor['name']} must be {show_shape(tensor['shape'])} {tensor['dtype']}, "
            f"but {found.name} is {show_shape(found.shape)} {found.dtype}"
        )
    array = read_block(source, whole(found.shape))
    return np.ascontiguousarray(array.transpose(memory_order(tensor["strides"]) or range(array.ndim)))
