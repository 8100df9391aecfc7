"""From `--device` to a `Device`. Importing this costs nothing, so that the GPU can start waking first."""

import ctypes
import re
import threading
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from ..planner.errors import DeviceError, EinsumError

if TYPE_CHECKING:
    from .device import Device

LAUNCHERS = ("auto", "driver", "torch")


class Opened(NamedTuple):
    device: "Device"
    note: str = ""  # why it is not the first choice


def parse_device(name: str) -> tuple[str, int]:
    match = re.fullmatch(r"(auto|cpu|interpret)|cuda(?::(\d{1,4}))?", name)
    if not match:
        raise EinsumError(f"unknown device {name!r}; use auto, cuda, cuda:N, cpu or interpret")
    return match[1] or "cuda", int(match[2] or 0)


@cache
def _library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def wake(name: str) -> None:
    """Start the GPU in the background. A failure is met again, and reported, when the device is opened."""
    kind, index = parse_device(name)
    library = _library() if kind in ("auto", "cuda") else None

    def start(driver: ctypes.CDLL) -> None:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(device), index) == 0:
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    if library:
        threading.Thread(target=start, args=(library,), daemon=True).start()


def _ask(function: str) -> int:
    library, answer = _library(), ctypes.c_int()
    if library is None:
        raise DeviceError("no NVIDIA driver is installed")
    if result := library.cuInit(0) or getattr(library, function)(ctypes.byref(answer)):
        no_device = result == 100  # CUDA_ERROR_NO_DEVICE
        raise DeviceError(
            "no GPU is visible" if no_device else f"the CUDA driver does not start (error {result})"
        )
    return answer.value


def gpu_count() -> int:
    """The GPUs that `CUDA_VISIBLE_DEVICES` leaves, which the driver itself honours."""
    return _ask("cuDeviceGetCount")


def driver_version() -> str:
    major, minor = divmod(_ask("cuDriverGetVersion"), 1000)
    return f"{major}.{minor // 10}"


@cache
def open_device(name: str, launcher: str = "auto") -> Opened:
    kind, index = parse_device(name)
    if kind == "cpu":
        from .cpu import CpuDevice

        return Opened(CpuDevice())
    if kind == "interpret":
        from .interpret import InterpretDevice

        return Opened(InterpretDevice())
    try:
        if index >= (count := gpu_count()):
            raise DeviceError(f"there is no cuda:{index} among the {count} visible")
        return _open_gpu(index, launcher)
    except DeviceError as error:
        if kind == "cuda":
            raise DeviceError(f"cannot use {name}: {error}") from error
        return Opened(open_device("cpu").device, f"no usable GPU ({error}); running on the CPU")


def _open_gpu(index: int, launcher: str) -> Opened:
    note = ""
    if launcher != "torch":
        try:
            from .driver.device import DriverDevice

            return Opened(DriverDevice(index))
        except DeviceError:
            raise
        except (ImportError, RuntimeError) as error:  # the bindings are missing, or do not fit this driver
            if launcher == "driver":
                raise DeviceError(f"cuda-bindings does not work: {error}") from error
            note = f"cuda-bindings does not work ({error}); launching through torch"
    try:
        from .torch_device import TorchDevice
    except ImportError as error:
        raise DeviceError(f"the torch launcher does not load: {error}") from error
    return Opened(TorchDevice(index), note)
