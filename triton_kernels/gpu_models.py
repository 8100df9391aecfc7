"""The table of GPU models, with the peak rates that NVIDIA publishes for each."""

from typing import NamedTuple

OLDEST_TRITON = (3, 6)


class Peaks(NamedTuple):
    """Peak rates at the boost clock, in 1e12 a second, with no sparsity. A multiply-add counts two."""

    memory: float  # bytes
    float64: float  # with no tensor cores, as is the next
    float32: float
    float64_tensor: float  # 0 where the tensor cores have no float64 that is faster
    tf32: float
    half: float  # float16 or bfloat16, accumulated in float32. A GeForce card does that at half speed
    int8: float


class GpuModel(NamedTuple):
    """One row of the table: a model's name, sizes and rates.

    The first row of each compute capability also stands for its architecture, as in `--gpu sm_90`.
    """

    name: str  # in lower case and with no spaces, `--gpu` takes it, and a device's name is searched for it
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one block may opt in to
    peaks: Peaks

    @property
    def alias(self) -> str:
        return self.name.lower().replace(" ", "")

    @property
    def shared_operands(self) -> bool:
        """True if the tensor cores read shared memory while the warps go on."""
        return self.capability in (90, 100)

    @property
    def tma(self) -> bool:
        """True if it has the tensor memory accelerator, which copies whole tiles."""
        return self.capability >= 90

    @property
    def float64_dot_since(self) -> tuple[int, int]:
        """The first Triton that compiles a float64 `tl.dot` for it."""
        return (3, 8) if self.capability >= 100 else OLDEST_TRITON


# The sources are each data centre GPU's data sheet, for its SXM form if it has one, and NVIDIA's whitepapers
# on the GA102, Ada and RTX Blackwell architectures for the GeForce cards. Where a data sheet gives no
# float64, it is 1/64 of float32, as the whitepapers say of those chips.
# fmt: off
MODELS = (
    #                                               memory  f64   f32  f64 tensor  tf32   half  int8
    GpuModel("A100",      80, 108, 163 << 10, Peaks(2.039,  9.7,  19.5,  19.5,  156,    312,    624)),
    GpuModel("A30",       80,  56, 163 << 10, Peaks(0.933,  5.2,  10.3,  10.3,   82,    165,    330)),
    GpuModel("RTX 3090",  86,  82,  99 << 10, Peaks(0.936,  0.56, 35.6,   0,     35.6,   71,    284)),
    GpuModel("A40",       86,  84,  99 << 10, Peaks(0.696,  0.58, 37.4,   0,     74.8,  149.7,  299.3)),
    GpuModel("A10",       86,  72,  99 << 10, Peaks(0.6,    0.49, 31.2,   0,     62.5,  125,    250)),
    GpuModel("RTX 4090",  89, 128,  99 << 10, Peaks(1.008,  1.29, 82.6,   0,     82.6,  165.2,  660.6)),
    GpuModel("L40S",      89, 142,  99 << 10, Peaks(0.864,  1.43, 91.6,   0,    183,    362,    733)),
    GpuModel("L40",       89, 142,  99 << 10, Peaks(0.864,  1.41, 90.5,   0,     90.5,  181,    362)),
    GpuModel("L4",        89,  58,  99 << 10, Peaks(0.3,    0.47, 30.3,   0,     60,    121,    242.5)),
    GpuModel("H200",      90, 132, 227 << 10, Peaks(4.8,   34,    67,    67,    494.5,  989.5, 1979)),
    GpuModel("H100",      90, 132, 227 << 10, Peaks(3.35,  34,    67,    67,    494.5,  989.5, 1979)),
    GpuModel("GH200",     90, 132, 227 << 10, Peaks(4,     34,    67,    67,    494.5,  989.5, 1979)),
    GpuModel("B200",     100, 148, 227 << 10, Peaks(7.7,   37,    75,    37,   1100,   2250,   4500)),
    GpuModel("GB200",    100, 148, 227 << 10, Peaks(8,     40,    80,    40,   1250,   2500,   5000)),
    GpuModel("RTX 5090", 120, 170,  99 << 10, Peaks(1.792,  1.64, 104.8,  0,    104.8,  209.5,  838)),
)
# fmt: on
