"""`einsum` of NumPy arrays, and of other libraries' arrays through DLPack."""

import sys
from collections.abc import Callable, Sequence
from ctypes import c_size_t
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ._arrays import (
    as_array,
    is_dataset,
    is_foreign,
    is_masked_array,
    name_of,
    numpy_name_of,
    operand_at,
    refuse_masked,
)
from ._calls import BoundCall, EinsumCall, bind_call
from ._settings import Scaling, Settings, computing_dtype
from ._tracing import uncompiled
from .planner.dtypes import double, is_integral
from .planner.errors import EinsumError
from .planner.ir.build import Arguments
from .planner.ir.expr import SEMIRINGS
from .planner.ir.network import Operand
from .planner.memory.stage import Layout
from .planner.promotion import result_dtype
from .planner.ranges import Range
from .planner.steps.contraction import ALIGNMENT, alignment_of
from .runtime.arguments import scalars_of
from .runtime.arrays.blocks import Array, MappedSource, MemoryArray, Source
from .runtime.arrays.dtypes import numpy_dtype
from .runtime.devices.base import Device
from .runtime.devices.host_device import HostDevice
from .runtime.devices.registry import open_device
from .runtime.devices.resident import DeviceValue
from .runtime.execute.engine import exclusively
from .runtime.execute.resizable import ArrayLayout
from .runtime.executor import cached
from .runtime.semirings import limits_operands, range_of, recast, safe_dtype

if TYPE_CHECKING:
    from .planner.language.groups import Grouping

_HEADER_BYTES = object.__basicsize__  # of any Python object
_REMEMBERED = 512  # calls. Not measured.
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


class Uploaded(DeviceValue):
    """An operand that stays on one GPU from its first call on."""

    def __init__(self, array: Array) -> None:
        source = MemoryArray(array)
        super().__init__(source.operand, source)
        self.dtype = array.dtype
        self.range = cache(partial(range_of, source))


@uncompiled
def einsum_of_arrays(
    equation: str,
    operands: Sequence[Any],
    scaling: Scaling | None,
    out: Any,
    dtype: Any,
    settings: Settings,
    order: str,
    casting: Any,
    sizes: Any,
) -> Any:
    """Return `einsum`'s result. `sizes` is None unless the equation must be read for its groups."""
    given = [*operands, *scaling.addends] if scaling else operands
    _refuse_tracers(given)
    if foreign := [x for x in given if is_foreign(x)]:
        return _of_foreign(equation, operands, scaling, out, dtype, settings, sizes, foreign[0])
    if order not in ("C", "F", "A", "K"):
        raise EinsumError(f"order is 'C', 'F', 'A' or 'K', not {order!r}")
    if casting not in _CASTINGS:
        raise EinsumError(f"casting is one of {', '.join(_CASTINGS)}, not {casting!r}")
    if not (out is None or isinstance(out, np.ndarray)):
        raise EinsumError(f"out must be a NumPy array, not {type(out).__name__}")
    if is_masked_array(out) and out.hardmask and np.ma.is_masked(out):
        raise EinsumError("out has a hard mask, which would hide part of the result; call its soften_mask()")
    arrays = [x if is_dataset(x) or isinstance(x, Uploaded) else as_array(x) for x in given]
    names = [
        numpy_name_of(x.dtype, f"operand {i}" if i < len(operands) else "add") for i, x in enumerate(arrays)
    ]
    asked = [] if dtype is None else [name_of(dtype)]
    if any(map(is_integral, asked if out is None else [*asked, name_of(out.dtype, "out")])):
        refuse_masked(given)
    wanted = _dtype(names, scaling.numbers if scaling else [], dtype, out, casting, settings)
    if casting == "unsafe":
        # A semiring casts its own integers, so that their infinities stay infinite.
        arrays = [
            x if settings.semiring and is_integral(own) else _cast(x, wanted) for x, own in zip(arrays, names)
        ]
    safe = _safe_dtype(settings.semiring, wanted, arrays) if settings.semiring else wanted
    as_fortran = order == "F" or (order == "A" and all(map(_is_fortran, arrays)))
    grouping = None
    if sizes is not None:
        grouping, arrays = _ungrouped(equation, arrays, len(operands), sizes, settings.words)
        equation = grouping.equation

    if scaling:
        scalar_dtype = double(wanted) if settings.strip_exponent else wanted  # whose range a scale may pass
        scale, weights = scalars_of(scaling.scale, scaling.weights, scalar_dtype)
        added = tuple(zip(arrays[len(operands) :], weights))
        arguments = Arguments(tuple(arrays[: len(operands)]), scale, added)
        result, *exponent = _compute(
            EinsumCall(equation, settings, wanted, False, arguments.places()), arguments.values()
        )
    else:
        result, *exponent = _compute(EinsumCall(equation, settings, safe), arrays)
        if settings.semiring and safe != wanted:
            result = recast(SEMIRINGS[settings.semiring], result, wanted)
    if grouping:
        result = result.reshape(grouping.shape)
    if out is not None:
        if out.shape != result.shape:
            raise EinsumError(f"out has shape {out.shape}, but the result has shape {result.shape}")
        if settings.semiring and result.dtype.kind in "iu" and out.dtype != result.dtype:
            result = recast(SEMIRINGS[settings.semiring], result, name_of(out.dtype, "out"))
        np.copyto(out, result, casting="unsafe")
        if is_masked_array(out):
            out.mask = False
        result = out
    elif result.ndim == 0:
        result = result[()]
    elif as_fortran:
        result = np.asfortranarray(result)
    return (result, exponent[0][()]) if exponent else result


def _safe_dtype(semiring: str, dtype: str, arrays: Sequence[Any]) -> str:
    sources = [source_of(x) for x in arrays]

    def measure(position: int, infinity: int | None) -> Range:
        source = sources[position]
        return source.range(infinity) if isinstance(source, Uploaded) else range_of(source, infinity)

    return safe_dtype(
        semiring, dtype, [(f"operand {i}", x.operand.dtype) for i, x in enumerate(sources)], measure
    )


def _refuse_tracers(operands: Sequence[Any]) -> None:
    jax = sys.modules.get("jax")
    for number, x in enumerate(operands) if jax else ():
        if jax and isinstance(x, jax.core.Tracer):
            raise EinsumError(
                f"operand {number} is a JAX tracer, which holds no data; call this outside jit, grad "
                "and vmap, or through jax.pure_callback, or use jax.numpy.einsum"
            )


def _ungrouped(
    equation: str, arrays: Sequence[Any], operand_count: int, sizes: Any, words: bool
) -> tuple["Grouping", list[Any]]:
    """Return the operands, and then any addend, as views with their grouped axes split."""
    from ._groups import checked_sizes, grouping_of, like_result, reshaped
    from .runtime.arrays.views import split_source

    shapes = [x.shape if isinstance(x, np.ndarray) else source_of(x).operand.shape for x in arrays]
    grouping = grouping_of(equation, words, tuple(shapes[:operand_count]), checked_sizes(sizes))
    splits = [*grouping.operands, *(like_result(shape, grouping) for shape in shapes[operand_count:])]
    return grouping, [
        reshaped(x, split) if isinstance(x, np.ndarray) else split_source(source_of(x), split)
        for x, split in zip(arrays, splits)
    ]


def _dtype(
    names: list[str], numbers: Sequence[complex], dtype: Any, out: Any, casting: Any, settings: Settings
) -> str:
    """Return the dtype to compute in, if `casting` allows it. `names` are the arrays' dtypes."""
    of_out = [] if out is None else [name_of(out.dtype, "out")]
    if dtype is None:  # as in NumPy, `out` takes part in the promotion
        wanted = result_dtype(names + of_out, scalars=numbers)
    else:
        wanted = result_dtype([], name_of(dtype), numbers)
    wanted = computing_dtype(wanted, dtype is not None, settings.semiring, settings.out_dtype)
    casts = [(name, wanted) for name in names if dtype is not None] + [(wanted, name) for name in of_out]
    for source, target in casts:
        if not np.can_cast(source.replace("bfloat", "float"), target.replace("bfloat", "float"), casting):
            raise EinsumError(f"cannot cast {source} to {target} under casting={casting!r}")
    return wanted


def _is_fortran(array: Any) -> bool:
    if isinstance(array, np.ndarray):
        return array.flags.f_contiguous
    return sum(size > 1 for size in source_of(array).operand.shape) <= 1  # a dataset is in C order


def _cast(array: Any, dtype: str) -> Array | Source:
    """Cast an array. A dataset's blocks are cast as they are read."""
    if isinstance(array, np.ndarray):
        return array.astype(numpy_dtype(dtype), copy=False)
    source = source_of(array)
    return source if source.operand.dtype == dtype else MappedSource(source, dtype, np.asarray)


def source_of(array: Any) -> Source:
    """Return the source for a NumPy array or a dataset. A source is returned as it is."""
    if is_dataset(array):
        from .runtime.arrays.dataset_array import DatasetArray

        return DatasetArray(array)
    return MemoryArray(array) if isinstance(array, np.ndarray) else array


def device_for(name: str) -> Device:
    """Open the device for NumPy arrays. Once torch uses a GPU, its allocator and its current GPU serve us."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return open_device(name, "auto").device
    if name in ("auto", "cuda") and (current := torch.cuda.current_device()):
        return open_device(name, "torch", current).device
    return open_device(name, "torch").device


class _NumPy:
    """The `Library` of NumPy arrays, whose place is a device on the host.

    An array's signature is its shape, its dtype, its strides in bytes, and its address modulo ALIGNMENT.
    """

    expected_runs = 1

    def describe(self, signature: Any, name: str) -> tuple[Operand, Layout]:
        shape, dtype, strides, offset = signature
        operand = operand_at(shape, numpy_name_of(dtype, name), strides)
        return operand, Layout(tuple(stride // dtype.itemsize for stride in strides), alignment_of(offset))

    def split(self, signature: Any) -> tuple[Any, ArrayLayout]:
        shape, dtype, strides, offset = signature
        like = tuple([2 if n > 2 else n for n in shape])
        return (like, dtype, like, 0), (shape, [x // dtype.itemsize for x in strides], alignment_of(offset))

    def device(self, place: Device, name: str) -> Device:
        return place

    def allocator(self, array: Operand, place: Device, zeroed: bool) -> Callable[[], Array]:
        return partial(np.zeros if zeroed else np.empty, array.shape, numpy_dtype(array.dtype))


NUMPY = _NumPy()


def _compute(call: EinsumCall, arrays: Sequence[Any]) -> list[Array]:
    """Return a call's outputs. A device on the host reads arrays in place, and any other streams them."""
    device = device_for(call.options.device)
    if isinstance(device, HostDevice) and all(isinstance(x, np.ndarray) for x in arrays):
        arrays = [x if is_addressable(x) else np.array(x, x.dtype.newbyteorder("=")) for x in arrays]
        addresses, signatures = addressed(arrays)
        bound = bind_call(call, (), signatures, device, NUMPY)
        results = [allocate() for allocate in bound.allocators]
        bound.run(addresses + list(map(address_of, results)))
        return results
    sources = list(map(source_of, arrays))
    held = sum(x.operand.bytes for x in arrays if isinstance(x, Uploaded) and x.filled)
    graph = _graph_of(call, tuple([x.operand for x in sources]))
    with device.borrowed(), exclusively(device):  # so that no other thread's job counts as used memory
        executable = cached(graph, call.options, device).current(held)
        results = [
            NUMPY.allocator(x, device, False)() for x in map(graph.arrays().__getitem__, graph.outputs)
        ]
        executable.run(
            dict(zip(dict(graph.inputs), sources)), dict(zip(graph.outputs, map(MemoryArray, results)))
        )
    return results


_graph_of = lru_cache(_REMEMBERED)(EinsumCall.bind)


def address_of(array: Array) -> int:
    """Return `array.ctypes.data`, in a fifth of the time, which counts in a call on tiny arrays.

    It reads what `PyArray_DATA` of NumPy's C interface does: the pointer that follows the object's header.
    """
    return c_size_t.from_address(id(array) + _HEADER_BYTES).value


def addressed(arrays: Sequence[Array]) -> tuple[list[int], tuple[Any, ...]]:
    """Return the arrays' addresses, and their signatures."""
    addresses, signatures = [], []
    for x in arrays:
        addresses.append(address := address_of(x))
        signatures.append((x.shape, x.dtype, x.strides, address % ALIGNMENT))
    return addresses, tuple(signatures)


@uncompiled
def plain_einsum(equation: str, operands: Sequence[Any], settings: Settings) -> Any:
    """Return the result of a call with no keyword that concerns its arrays, which are checked once a layout.

    Returns None if the call has to go through `einsum_of_arrays`.
    """
    for x in operands:
        if type(x) is not np.ndarray:
            return None
    addresses, signatures = addressed(operands)
    bound = _plain_call(equation, signatures, settings)
    if bound is None:
        return None
    result = bound.allocators[0]()
    addresses.append(address_of(result))
    bound.run(addresses)
    return result if result.ndim else result[()]


@lru_cache(_REMEMBERED)
def _plain_call(equation: str, signatures: tuple[Any, ...], settings: Settings) -> BoundCall | None:
    names = [numpy_name_of(kind, f"operand {i}") for i, (_, kind, _, _) in enumerate(signatures)]
    dtype = _dtype(names, [], None, None, "same_kind", settings)
    device = device_for(settings.options.device)
    if limits_operands(settings.semiring, dtype) or settings.strip_exponent:
        return None
    if not (isinstance(device, HostDevice) and are_addressable(signatures)):
        return None
    return bind_call(EinsumCall(equation, settings, dtype), (), signatures, device, NUMPY)


def is_addressable(array: Array) -> bool:
    """Return whether whole elements in the machine's byte order reach all of an array."""
    return are_addressable(addressed([array])[1])


def are_addressable(signatures: Sequence[Any]) -> bool:
    return all(
        dtype.isnative and not offset % dtype.alignment and not any(x % dtype.itemsize for x in strides)
        for _, dtype, strides, offset in signatures
    )


def _of_foreign(
    equation: str,
    operands: Sequence[Any],
    scaling: Scaling | None,
    out: Any,
    dtype: Any,
    settings: Settings,
    sizes: Any,
    first: Any,
) -> Any:
    """Compute through torch, which takes every device and dtype, and return an array of `first`'s library."""
    from ._torch.dlpack import as_foreign, borrowed
    from ._torch.frontend import einsum_of_tensors

    count = len(operands)
    with borrowed([*operands, *scaling.addends] if scaling else operands) as tensors:
        if scaling:
            scaling.addends = tensors[count:]
        result = einsum_of_tensors(equation, tensors[:count], scaling, None, dtype, settings, sizes, False)
        if settings.strip_exponent:
            mantissa, exponent = result
            return as_foreign(mantissa, first, out), as_foreign(exponent, first, None)
        return as_foreign(result, first, out)
