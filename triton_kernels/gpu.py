"""What the choice of kernel knows about a device: its features, and its rates beside an H200's."""

import re
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from ..planner.target import H200, Target
from .gpu_models import MODELS, OLDEST_TRITON, GpuModel, Peaks

# The same on every supported GPU.
WARP = 32  # threads that run in lockstep
SECTOR_BYTES = 32  # the smallest transfer between memory and a cache
LINE_BYTES = 128  # a cache line: four sectors
LEAST_DOT_SIDE = 16  # the shortest side of a tile that `tl.dot` multiplies
ALL_REGISTERS = 255  # the most that a thread can have
MOST_BLOCKS = 2**31 - 1  # along a grid's first axis

OLDEST_CAPABILITY = 80  # Ampere, the first with TF32, bfloat16 and asynchronous copies
TENSOR_MEMORY_COLUMNS = 512  # that a block may have on Blackwell, whose accumulators lie there

# Only an H200's rates are measured. Any other GPU is taken to reach the same shares of its own peaks.
_MEASURED = next(x for x in MODELS if x.name == "H200")
_FFMA_RATE = 22e12  # float32 multiply-adds a second with no tensor cores: the best `ieee` tile's
_PLAIN_FLOAT64_SHARE = 0.75  # of the peak, as for `Target.blocked_rate`
_INT8_RATE = 525e12  # the prototype reached 1,051 TOP/s
_SLOW_FLOAT64 = 31 / 58  # of Hopper's tensor cores from Triton 3.8 on, which uses a smaller instruction
_GRAPHICS_FLOAT64 = 1 / 64  # of the float32 rate
# A device within this factor of its row has the row's rate, so that `plan --gpu` shows the same choices.
_SAME_RATE = 1.1


class Gpu(NamedTuple):
    """A real device, or a model from the table, together with the Triton that compiles for it."""

    name: str  # as the driver reports it; tuned choices are saved under it
    capability: int
    multiprocessors: int
    shared_bytes: int
    triton: tuple[int, int] = OLDEST_TRITON
    # As the driver reports them, or 0 where it does not.
    kilohertz: int = 0
    memory_kilohertz: int = 0
    memory_bus_bits: int = 0

    @property
    def model(self) -> GpuModel:
        """The row of the table that gives its features."""
        return _model_of(self.name, self.capability)

    @property
    def peaks(self) -> Peaks:
        """Its row's peak rates, scaled to the multiprocessors, the clocks and the bus that it really has."""
        return _peaks_of(self)

    @property
    def target(self) -> Target:
        """The cost model that chooses its kernels, and gives the times that `plan` shows.

        The search for a contraction path always uses `H200`, so that every machine makes the same plan.
        """
        return _target_of(self)

    @property
    def fast_tf32(self) -> bool:
        """True if 3xTF32 beats FFMA, which it does not on the graphics cards."""
        return H200.float32_rate * _share(self, "tf32") > _FFMA_RATE * _share(self, "float32")

    @property
    def fast_planes(self) -> bool:
        """True if split-FP16 beats the other ways to multiply large float32 matrices."""
        return self.target.planes_rate > self.target.float32_rate

    @property
    def float64_tensor_cores(self) -> bool:
        """True if it has them. Otherwise a float64 `tl.dot` compiles to plain multiply-adds."""
        return self.peaks.float64_tensor > 0

    @property
    def float64_dot(self) -> bool:
        """True if its Triton compiles a float64 `tl.dot` for it."""
        return self.triton >= self.model.float64_dot_since

    @property
    def rearranges_in_registers(self) -> bool:
        """True if its Triton can split and join a dot's operand in registers.

        From Triton 3.8 on, the operand goes back to shared memory, which costs the `warps` kernel five to
        seven times the accesses.
        """
        return self.triton < (3, 8)

    @property
    def prefetches_bytes(self) -> bool:
        """True if its Triton carries part of an int8 dot's operands from one step of a loop to the next.

        Triton 3.8 and later do so on Ampere and Ada, with a register for each byte. The loop then spills, and
        has 799 instructions in place of 139.
        """
        return self.capability < 90 and self.triton >= (3, 8)

    def speed(self, peak: str) -> float:
        """Return how many times faster one multiprocessor is than an H200's, at one of the `Peaks`."""
        return _share(self, peak) * _MEASURED.multiprocessors / self.multiprocessors


def _share(gpu: Gpu, peak: str) -> float:
    """Return one of a GPU's peaks over an H200's. For "float64_tensor" it is that of a float64 `tl.dot`."""
    own: float = getattr(gpu.peaks, peak)
    if peak == "float64_tensor":
        own = (
            own * _SLOW_FLOAT64 if gpu.capability == 90 and gpu.triton >= (3, 8) else own or gpu.peaks.float64
        )
    measured: float = getattr(_MEASURED.peaks, peak)
    return own / measured


@cache
def _model_of(name: str, capability: int) -> GpuModel:
    """Return the row that a device's name has, or else one of the nearest older architecture."""
    words = re.findall(r"[a-z0-9]+", name.lower())
    names = {*words, *map("".join, pairwise(words))}  # "RTX 4090" is the alias "rtx4090"
    nearest = max((x.capability for x in MODELS if x.capability <= capability), default=OLDEST_CAPABILITY)
    rows = [x for x in MODELS if x.capability == nearest]
    # A workstation card, such as the RTX A6000, has the full tensor cores of the data centre's.
    is_workstation = "nvidia" in names and "geforce" not in names
    alike = [x for x in rows if is_workstation and not x.name.startswith("RTX")]
    return next((x for x in rows if x.alias in names), (alike or rows)[0])


@cache
def _peaks_of(gpu: Gpu) -> Peaks:
    def scale(reported: float, listed: float) -> float:
        return reported / listed if reported and not 1 / _SAME_RATE < reported / listed < _SAME_RATE else 1

    memory, *arithmetic = listed = gpu.model.peaks
    lanes = 64 if gpu.capability == 80 else 128  # of float32, in a multiprocessor
    faster = scale(2e-9 * gpu.kilohertz * gpu.multiprocessors * lanes, listed.float32)
    memory *= scale(2e-9 * gpu.memory_kilohertz * gpu.memory_bus_bits / 8, memory)  # two transfers a clock
    peaks = Peaks(memory, *(faster * x for x in arithmetic))
    if gpu.capability == gpu.model.capability:
        return peaks
    # Nothing is known of its architecture. Most such chips, the B300 too, have a graphics card's float64.
    peaks = peaks._replace(float64=_GRAPHICS_FLOAT64 * peaks.float32, float64_tensor=0)
    return peaks if gpu.capability // 10 == gpu.model.capability // 10 else peaks._replace(tf32=peaks.float32)


@cache
def _target_of(gpu: Gpu) -> Target:
    issue = _share(gpu, "float32") * (2 if gpu.capability == 80 else 1)  # integers have 64 lanes everywhere
    plain_float64 = _PLAIN_FLOAT64_SHARE * 0.5e12 * gpu.peaks.float64
    return H200._replace(
        bytes_per_second=H200.bytes_per_second * _share(gpu, "memory"),
        half_rate=H200.half_rate * _share(gpu, "half"),
        float32_rate=max(H200.float32_rate * _share(gpu, "tf32"), _FFMA_RATE * _share(gpu, "float32")),
        planes_rate=H200.planes_rate * _share(gpu, "half"),
        float64_rate=H200.float64_rate * _share(gpu, "float64_tensor") if gpu.float64_dot else plain_float64,
        plain_rate=H200.plain_rate * issue,
        blocked_rate=H200.blocked_rate * issue,
        int8_rate=_INT8_RATE * _share(gpu, "int8"),
        plain_float64_rate=plain_float64,
    )


def _key_of(model: GpuModel) -> str:
    is_first = model is next(x for x in MODELS if x.capability == model.capability)
    return f"sm_{model.capability}" if is_first else model.alias


# The models as devices, for compiling and planning with no GPU at hand.
DESCRIBED = {_key_of(x): Gpu(x.name, x.capability, x.multiprocessors, x.shared_bytes) for x in MODELS}
ALIASES = {x.alias: _key_of(x) for x in MODELS}  # the key in DESCRIBED of each alias
DEFAULT_GPU = "sm_90"
HOPPER = DESCRIBED[DEFAULT_GPU]
