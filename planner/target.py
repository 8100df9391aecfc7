"""The planner's cost model: which kind of kernel runs a step, and about how long it takes.

The search prices a pairwise contraction by its sizes, and the slicer prices a slice's steps. The matmul's
tile model uses the same rates and overlap, and adds each tile's own rate and the cost of each layout.
"""

from math import hypot, inf, prod
from typing import NamedTuple

from .dtypes import HALF_TYPES, is_complex, is_integral, itemsize, real
from .ir.network import Network
from .rounding import LARGEST_SIZE, capped_float
from .steps.contraction import Contraction
from .steps.int8_planes import has_int8_planes, int8_planes
from .steps.parts import separate_parts

# The bounds between the kinds of kernel follow from the kernels' shapes. The crossovers are not measured.
_LEAST_TILE_M, _LEAST_TILE_N, _LEAST_TILE_K = 32, 16, 16  # a smaller product is priced as this one
_GATE_SIDE = 8  # reals along the largest matrix that `apply` keeps in registers
_COMPLEX_GATE_SIDE = _GATE_SIDE // 2
_GATE_ROWS = 256  # fewer would not pay for loading that matrix
_MATMUL_ROWS, _MATMUL_WORK = 8, 512  # with fewer rows or multiply-adds, a tile is nearly all padding
_BLOCKED_SIDE, _BLOCKED_OUTPUTS = 8, 256  # with a shorter side or fewer outputs, most of a warp is idle
_WIDE_INTEGER_STEPS = 4  # a 64-bit multiply-add is made of about this many of 32 bits
# What `kernel_for_shape` asks of each kind of kernel, in the words of `plan --explain`.
SHAPES_NEEDED = {
    "apply": f"needs a matrix with sides of 2 to {_GATE_SIDE} reals, and {_GATE_ROWS} rows to apply it to",
    "matmul": f"needs M, N and K of at least 2, M or N of at least {_MATMUL_ROWS}, "
    f"and {_MATMUL_WORK} multiply-adds",
    "blocked": f"needs M, N and K of at least {_BLOCKED_SIDE}, and M x N of at least {_BLOCKED_OUTPUTS}",
}

_INT8_SIDE = 128  # of the `int8` kernels' smallest tile
# They are chosen only if they are so much faster. Real float64 data often needs their corrections too, which
# take twice as many products again.
_INTEGER_MARGIN, _FLOAT64_MARGIN = 1.25, 2

LEAST_PLANES_SIDE = 128  # below this, the passes that split float32 into float16 planes cannot pay
_PLANES_PASSES = 3  # over each operand: a scan reads it, and a pack reads it and writes its planes
PLANES_LAUNCHES = 5  # beside the product: two scans, two packs, and one that redoes flagged tiles

# A matmul reads an operand again for each tile of the other's free labels. Up to this many of them, about
# one tile, a factor on it is applied about once. Not measured.
_ONE_TILE = 128


def real_products(dtype: str) -> int:
    """Return the number of real multiply-adds in one multiply-add of this dtype."""
    return 4 if is_complex(dtype) else 1


def priced_as(work: Network | Contraction, dtype: str) -> str:
    """Return the dtype whose rate prices this work.

    Arithmetic other than a sum of products is priced as integers, since neither has tensor cores.
    """
    is_ordinary = work.is_ordinary if isinstance(work, Network) else work.is_product
    return dtype if is_ordinary else f"int{min(64, 8 * itemsize(dtype))}"


def int8_margin(step: Contraction) -> float:
    """Return how many times as fast as a native kernel the `int8` kernels must be estimated to be."""
    return _INTEGER_MARGIN if is_integral(step.compute) else _FLOAT64_MARGIN


def suits_blocked(m: float, n: float, k: float) -> bool:
    return min(m, n, k) >= _BLOCKED_SIDE and m * n >= _BLOCKED_OUTPUTS


def kernel_for_shape(m: float, n: float, k: float, dtype: str) -> str:
    """Return the kind of kernel that suits a batch of products of an m x k and a k x n matrix."""
    if m < n:
        m, n = n, m
    if is_integral(dtype):
        return "blocked" if suits_blocked(m, n, k) else "multiply_sum"
    if n < 2 or k < 2:
        return "multiply_sum"
    if m >= _GATE_ROWS and max(n, k) <= (_COMPLEX_GATE_SIDE if is_complex(dtype) else _GATE_SIDE):
        return "apply"
    return "matmul" if m >= _MATMUL_ROWS and m * n * k >= _MATMUL_WORK else "multiply_sum"


class Costs(NamedTuple):
    """The parts of a step's estimate, in seconds. Arithmetic and memory overlap, so the whole is less."""

    arithmetic: float
    memory: float
    launch: float


class Target(NamedTuple):
    """A device as the planner sees it. Rates are real multiply-adds per second.

    A float16 product of 4096 cubed waits for the tensor cores, and a matrix times a vector for memory:

    >>> for n in (4096, 1):
    ...     seconds = H200.step_seconds(1, 4096, n, 4096, "float16")
    ...     print(kernel_for_shape(4096, n, 4096, "float16"), round(1e6 * seconds), "us")
    matmul 213 us
    multiply_sum 15 us
    """

    bytes_per_second: float  # of its memory, reads and writes together
    launch_seconds: float  # what the smallest kernel takes
    half_rate: float  # on tensor cores, which pay for a tile's padding as for its contents
    float32_rate: float
    planes_rate: float  # of float32 by split-FP16 (the `planes` kernel), or 0 where there is no such kernel
    float64_rate: float
    plain_rate: float  # of `multiply_sum`, which has no tensor cores
    blocked_rate: float  # of `blocked`, which has none either but reuses its loads, on numbers up to 32 bits
    most_factors: int  # that a step multiplies in beside its pair
    # The search leaves these two out, so that a path does not depend on them.
    int8_rate: float = 0  # on tensor cores, as the `int8` kernels use them
    plain_float64_rate: float = inf  # with no tensor cores, which bounds `multiply_sum` on a graphics card

    def slowed(self, times: float, launch_seconds: float) -> "Target":
        """Return a target with the same kernels, and every rate divided by `times`."""
        rates = [name for name in self._fields if name.endswith(("_rate", "_per_second"))]
        return self._replace(launch_seconds=launch_seconds, **{x: getattr(self, x) / times for x in rates})

    def factors_of(self, kernel: str) -> int:
        """Return how many factors this kind of kernel can multiply in, as it loads or stores."""
        return 0 if kernel == "apply" else self.most_factors

    def most_rereads(self, kernel: str, dtype: str) -> int:
        """Return the other operand's largest free extent at which scaling a loaded one is almost free."""
        return _ONE_TILE if kernel == "matmul" and dtype not in HALF_TYPES else 1

    def rate(self, dtype: str) -> float:
        """Return the multiply-adds per second of a matrix product in this dtype."""
        if is_integral(dtype):
            return self.blocked_rate / (_WIDE_INTEGER_STEPS if itemsize(dtype) == 8 else 1)
        if dtype in HALF_TYPES:
            return self.half_rate
        return (self.float64_rate if real(dtype) == "float64" else self.float32_rate) / real_products(dtype)

    def memory_seconds(self, traffic: float) -> float:
        """Return the time to read or write `traffic` bytes, which is all that a fused factor costs."""
        return traffic / self.bytes_per_second

    def pass_seconds(self, traffic: float) -> float:
        """Return the time of a launch that only moves `traffic` bytes."""
        return self.launch_seconds + traffic / self.bytes_per_second

    @staticmethod
    def overlapped(arithmetic_seconds: float, memory_seconds: float) -> float:
        """Return the time for both at once: about the longer, and more where the two are alike."""
        return hypot(arithmetic_seconds, memory_seconds)

    def step_seconds(
        self, batch: float, m: float, n: float, k: float, dtype: str, traffic: float | None = None
    ) -> float:
        """Estimate a step's time. `traffic` is the bytes it moves: by default, three tensors in `dtype`."""
        if traffic is None:
            traffic = batch * (m * k + k * n + m * n) * itemsize(dtype)
        return self._estimate(batch, m, n, k, dtype, traffic)[0]

    def contraction_seconds(self, step: Contraction) -> float:
        """Estimate a step's time as it runs, with its own dtypes, its fused factors and its addend."""
        if step.parts:
            arithmetic, memory, launch = self.costs(step)
            return launch + self.overlapped(arithmetic, memory)
        return self._best(step)[0]

    def native_seconds(self, step: Contraction) -> float:
        """Estimate a step that is not fused, with no use of the `int8` kernels."""
        return self._native(step)[0]

    def int8_costs(self, step: Contraction) -> Costs:
        """Estimate a product on the `int8` kernels, with all the scratch that they can use. These add up."""
        return Costs(*self._on_int8(step)[1:])

    def int8_seconds(self, step: Contraction) -> float:
        return self._on_int8(step)[0]

    def costs(self, step: Contraction) -> Costs:
        """Return the three parts of `contraction_seconds`."""
        if not step.parts:
            return Costs(*self._best(step)[1:])
        arithmetic = 0.0
        for part, _ in separate_parts(step):  # whose operands are in registers, as those of `blocked` are
            in_registers = capped_float(prod(part.extents)) / self.blocked_rate
            arithmetic += min(self.costs(part).arithmetic, in_registers if part.expr else inf)
        return Costs(arithmetic, self.memory_seconds(capped_float(step.traffic)), self.launch_seconds)

    def _native(self, step: Contraction) -> tuple[float, float, float, float]:
        batch, m, n, k, dtype, traffic = _sizes_of(step)
        found = _, arithmetic, memory, launch = self._estimate(batch, m, n, k, dtype, traffic)
        if real(dtype) != "float64" or kernel_for_shape(m, n, k, dtype) == "matmul":
            return found
        arithmetic = max(arithmetic, batch * m * n * k * real_products(dtype) / self.plain_float64_rate)
        return launch + hypot(arithmetic, memory), arithmetic, memory, launch

    def _best(self, step: Contraction) -> tuple[float, float, float, float]:
        """Return the estimate of the native kernel or of the `int8` kernels, whichever would be chosen."""
        native = self._native(step)
        if not (self.int8_rate and has_int8_planes(step)) or any(map(step.overlaps, step.operands[:2])):
            return native
        found = self._on_int8(step)
        return found if int8_margin(step) * found[0] < native[0] else native

    def _on_int8(self, step: Contraction) -> tuple[float, float, float, float]:
        planes, (batch, m, n, k, dtype, traffic) = int8_planes(step), _sizes_of(step)
        parts = 2 if is_complex(dtype) else 1
        m, n, k = max(m, n), parts * min(m, n), parts * k
        work = batch * prod(max(x, _INT8_SIDE) for x in (m, n, k))
        arithmetic = work * (planes.products / self.int8_rate + planes.guards / self.half_rate)
        moved = batch * ((m + n) * k * planes.operand_traffic + m * n * planes.output_traffic)
        memory, launch = self.memory_seconds(traffic + moved), planes.launches * self.launch_seconds
        return launch + arithmetic + memory, arithmetic, memory, launch  # its passes overlap nothing

    def _estimate(
        self, batch: float, m: float, n: float, k: float, dtype: str, traffic: float
    ) -> tuple[float, float, float, float]:
        """Return a step's seconds, and then its `Costs`.

        The search calls this in its inner loop, so it returns a plain tuple and inlines `overlapped`.
        """
        launch, memory = self.launch_seconds, traffic / self.bytes_per_second
        kernel = kernel_for_shape(m, n, k, dtype)
        if kernel == "apply":  # it has at most 8 multiply-adds for each real that it writes
            return launch + memory, 0.0, memory, launch
        if kernel != "matmul":
            arithmetic = batch * m * n * k / (self.rate(dtype) if kernel == "blocked" else self.plain_rate)
            return launch + hypot(arithmetic, memory), arithmetic, memory, launch
        work = batch * max(m, n, _LEAST_TILE_M) * max(min(m, n), _LEAST_TILE_N) * max(k, _LEAST_TILE_K)
        arithmetic = work / self.rate(dtype)
        seconds = hypot(arithmetic, memory)
        if self.planes_rate and min(m, n, k) >= LEAST_PLANES_SIDE and dtype == "float32":
            passes = self.memory_seconds(_PLANES_PASSES * batch * (m + n) * k * itemsize(dtype))
            more_launches, split_arithmetic = PLANES_LAUNCHES * launch, work / self.planes_rate
            split_seconds = more_launches + passes + hypot(split_arithmetic, memory)
            if split_seconds < seconds:
                return launch + split_seconds, split_arithmetic, passes + memory, launch + more_launches
        return launch + seconds, arithmetic, memory, launch


def _sizes_of(step: Contraction) -> tuple[float, float, float, float, str, float]:
    """Return a step's batch, M, N and K, the dtype that prices it, and its traffic."""
    dtype = step.compute
    if any(is_complex(x.dtype) for x in step.operands[:2]):
        dtype = "complex128" if step.compute == "float64" else "complex64"
    batch, m, n, k = map(capped_float, step.matrix_sizes)
    return batch, m, n, k, priced_as(step, dtype), float(min(step.traffic, LARGEST_SIZE**3))


# Estimates, which `python -m benchmarks.fit` scores against timed steps (tests/data/measured). No other GPU
# is measured, and one plan serves every device, so every search uses this target. Only its ratios
# decide a contraction path.
H200 = Target(
    bytes_per_second=3.7e12,
    launch_seconds=3e-6,
    half_rate=330e12,
    float32_rate=48e12,
    planes_rate=97e12,  # from one figure: 198 TFLOP/s at 4096 cubed
    float64_rate=26e12,
    plain_rate=2e12,
    # Not measured: three quarters of what 132 multiprocessors at 1.755 GHz can start, at 64 integer
    # multiply-adds a cycle each. An addition and a minimum in float32 take them as long as one of those.
    blocked_rate=11e12,
    most_factors=2,  # each is one more load in the kernel; not measured
)
