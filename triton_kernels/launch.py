"""A kernel launch and its compiled binary as plain data, made without importing Triton.

Arguments are nested tuples. A `Pointer` or a `RuntimeInt` in them is passed at run time; anything else is
a constant that the kernel is compiled for.

A tuple that holds both tuples and leaves must end with a constant. Triton 3.6 takes a tuple's type when
it fills the tuple's last leaf, and would read as None whatever it had not yet filled below. Nor can
it take the length of a tuple with None anywhere inside.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Pointer:
    """An address that is known only at run time: `Pointer(1, 0, "*fp32", 16)` is the start of the step's
    second tensor, which holds float32 and is aligned to 16 bytes."""

    slot: int  # which buffer: the contraction's tensors, then the launch list's scratch
    offset: int  # in bytes
    type: str  # as in a Triton signature
    multiple: int  # a power of two that divides the address


@dataclass(frozen=True, slots=True)
class RuntimeInt:
    """An integer passed at run time: `RuntimeInt(200, "i32", 4)` compiles as any multiple of 4."""

    value: int
    type: str  # as in a Triton signature
    multiple: int  # a power of two that divides the value, from which Triton proves wide loads


@dataclass(frozen=True, slots=True)
class Type:
    """A Triton dtype, by name, such as `Type("fp32")` or `Type("int64")`."""

    name: str


def variable(value: int, multiple: int = 1) -> RuntimeInt:
    """Return a run-time integer in the narrowest type that holds its value."""
    return RuntimeInt(value, "i32" if -(2**31) <= value < 2**31 else "i64", multiple)


class Mode(NamedTuple):
    """One digit of a flat index, as a kernel decodes it.

    `Mode(stride=1, extent=6)` takes `index % 6` steps of 1, and leaves `index // 6` to the next digit.
    """

    stride: RuntimeInt | int  # in scalars
    extent: RuntimeInt | int = 0  # the slowest digit takes what is left, and has one only if it is clamped
    magic: RuntimeInt | int = 0  # with `shift`: index // extent == index * magic >> 32 + shift
    shift: RuntimeInt | int = 0
    constant: bool = True  # whether the extent is compiled in, and so needs no magic number


class ViewAxis(NamedTuple):
    """One flat index of a view, such as a matmul's rows.

    With the modes `(Mode(1, 6), Mode(600))`, index 20 has the digits 2 and 3, and so lies 2 * 1 + 3 * 600
    scalars into the tensor.
    """

    modes: tuple[Mode, ...]  # fastest first
    size: RuntimeInt | int  # the first index past the end, or 0 where no mask needs it
    masked: bool  # whether what lies past the end is loaded as 0, and not stored
    used: bool = True  # if not, what is loaded is smaller than the tile, and broadcasts
    clamped: bool = False  # whether loads past the end repeat earlier elements, which needs no mask


class KernelView(NamedTuple):
    """A tensor as a kernel addresses it: by a few flat indices, whose offsets add up.

    A matmul sees the first operand of `aib,ij->abj` through three axes: a batch of size 1, rows with the
    modes b and a, and terms with the mode i.

    `signs` and `crossed` act on the lowest bits i and j of the last two indices. Between them they
    conjugate, and spread a complex number over a real 2 x 2 block: `product.py` shows how.
    """

    pointer: Pointer  # to the element whose indices are all 0
    axes: tuple[ViewAxis, ...]  # one for each index
    flipped: bool = False  # whether to move the tile through memory transposed
    signs: int = 0  # a mask made of `sign_bit(i, j)`, for the elements that are negated
    crossed: bool = False  # whether an element is the part i ^ j of a complex number
    # In place of its elements, an elementwise kernel may take one of these.
    counts: bool = False  # their addresses, as numbers
    looks_up: bool = False  # their pointers, to which the code adds an offset


def sign_bit(i: int, j: int) -> int:
    """Return the bit of `KernelView.signs` for the elements whose last two indices end in bits i and j."""
    return 1 << (2 * i + j)


# Each conjugates, if that index runs over the parts of a complex number.
NEGATE_ODD_COLUMNS = sign_bit(0, 1) | sign_bit(1, 1)  # the last index
NEGATE_ODD_ROWS = sign_bit(1, 0) | sign_bit(1, 1)  # the one before it


class Launch(NamedTuple):
    """One call of a kernel.

    A float32 transpose of 4096 x 4096 is the kernel "transpose.kernel.transpose", under the name
    "transpose_float32_64x64x1", on a grid of (4096, 1) blocks of 8 warps. Its arguments start with a
    `KernelView` of the source, one of the target, and the kernel's own `TransposeTiling`.
    """

    kernel: str  # the Triton function, from this package down; or any other, as "module:function"
    name: str  # what a profiler shows
    grid: tuple[int, int]  # blocks; CUDA stops the second axis at 65,535, so all that is long is on the first
    arguments: tuple[Any, ...]  # one for each of the function's parameters
    warps: int  # in a block
    stages: int = 1  # at most: fewer if the kernel would otherwise pass `shared_bytes`
    shared_bytes: int = 48 << 10  # that a block may use; the default is what CUDA gives with no opt-in
    registers: int | None = None  # that ptxas may use; left to itself, it may spill to fit one more block
    # Whether each operation rounds by itself and keeps subnormals, so that its bits never depend on the code
    # around it. Otherwise a multiplication may be fused with an addition.
    strict: bool = False

    def parameters(self) -> list[Pointer | RuntimeInt]:
        """Return the run-time arguments, in the order of the compiled kernel's parameters."""
        return [leaf for _, leaf in leaves(self.arguments) if isinstance(leaf, Pointer | RuntimeInt)]

    def variant(self) -> "Launch":
        """Return the launch without its run-time values. Launches of one variant share a compiled kernel."""

        def erase(leaf: object) -> object:
            if isinstance(leaf, Pointer):
                return Pointer(0, 0, leaf.type, leaf.multiple)
            return RuntimeInt(0, leaf.type, leaf.multiple) if isinstance(leaf, RuntimeInt) else leaf

        return self._replace(grid=(0, 0), arguments=map_leaves(erase, self.arguments))


class LaunchList(NamedTuple):
    """The launches of one step."""

    launches: tuple[Launch, ...]  # in the order in which they must run
    scratch: tuple[int, ...]  # the bytes of each buffer that they need beside the step's tensors


def leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Yield each leaf of nested tuples with its path: `(a, (b,))` gives `((0,), a)` and `((1, 0), b)`."""
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from leaves(item, (*path, i))
    else:
        yield path, value


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of nested tuples, and keep the tuples' types."""
    if not isinstance(value, tuple):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return tuple(items) if type(value) is tuple else type(value)(*items)


class Binary(NamedTuple):
    """A compiled kernel for one compute capability, which can be cached and launched without Triton."""

    name: str  # of the entry point, such as "matmul_float16_128x256x64"
    cubin: bytes  # the machine code, as the driver loads it
    parameters: tuple[int, ...]  # the bytes of each, read from the PTX: ours, then Triton's own
    shared_bytes: int  # for each block
    global_scratch: int  # bytes for each block, passed in Triton's first own parameter
    registers: int  # for each thread
    spill_bytes: int  # of each thread's stack, where what does not fit in its registers goes
    tensor_columns: int = 0  # of Blackwell's tensor memory, for each block
    ptx: str = ""  # these two only on request
    sass: str = ""


def parameter_bytes(ptx: str) -> tuple[int, ...]:
    """Return the size of each parameter that a kernel's PTX declares."""
    declared = ptx[ptx.index(".entry") :].partition(")")[0]
    return tuple(int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declared))
