"""Reads the tensors of files that `torch.save` wrote. With `weights_only`, no code in a file runs.

torch maps the file into memory, which reads no tensor. Each is then read from its place in the file, like a
.npy array, because pages that are read through the map would stay in this process's memory.
"""

import os
import pickle
import re
import sys
import warnings
import zipfile
from bisect import bisect_right
from collections.abc import Hashable, Iterator, Mapping
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple

import numpy as np
import torch

from ....planner.dtypes import DTYPES
from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ....planner.text import shorten, show_bytes
from ...reading import parsing, reading
from ..blocks import Array, memory_order, whole
from ..dtypes import NotAnArray
from ..file_array import FileArray, identity_at
from ..torch_arrays import to_numpy
from .library_array import WIDENED, Fetch, LibraryArray, require_rank, widen

_LONE_TENSOR = "tensor"  # the name of a tensor that was saved by itself
_LARGEST_PICKLE = 64 << 20  # bytes beside the tensors' data. torch's safe unpickler is a loop in Python
_MOST_ITEMS = 1 << 22  # in all dicts and lists. They may hold each other, and so have no end
_DEEPEST = 64  # levels of them; a checkpoint has about five
_LARGEST_UNMAPPED = 2 << 30  # bytes of a file that cannot be mapped, and so is held in memory whole
_FILES_KEPT = 4  # a job reads few checkpoints. Not measured.


class _Checkpoint(NamedTuple):
    """A loaded file."""

    tensors: dict[str, list[torch.Tensor]]  # by name; {"a.b": x, "a": {"b": y}} gives one name two
    # The address and the offset in the file of each of this process's maps, if the tensors lie in one.
    maps: list[tuple[int, int]] | None

    def offset_of(self, tensor: torch.Tensor) -> int:
        """Return where a mapped tensor's first element lies in the file."""
        assert self.maps
        address, offset = self.maps[bisect_right(self.maps, tensor.data_ptr(), key=lambda x: x[0]) - 1]
        return offset + tensor.data_ptr() - address


def _checkpoint(path: str) -> _Checkpoint:
    return _loaded(path, identity_at(path))


@lru_cache(_FILES_KEPT)
def _loaded(path: str, _identity: Hashable) -> _Checkpoint:
    with reading(path), open(path, "rb") as file, parsing(path, "torch file"):
        is_mapped = _can_map(file, path)
        try:
            with warnings.catch_warnings(action="ignore"):
                # Through the descriptor, since torch chooses another reader for some suffixes.
                saved = torch.load(f"/proc/self/fd/{file.fileno()}", "cpu", weights_only=True, mmap=is_mapped)
        except pickle.UnpicklingError as error:
            if "Unsupported operand" in str(error):  # which is an instruction of a newer protocol
                raise EinsumError(
                    f"{path} has a pickle that torch does not load with weights_only, as with a "
                    "pickle_protocol of 4 or more; save it with torch.save's default"
                ) from None
            needed = re.search(r"GLOBAL (\S+)", str(error))
            raise EinsumError(
                f"{path} holds {shorten(needed[1]) if needed else 'something'} that torch does not load with "
                "weights_only, since it could run code; save only the tensors, as in a state_dict"
            ) from None
    tensors: dict[str, list[torch.Tensor]] = {}
    for name, tensor in _flattened(saved, path):
        tensors.setdefault(name, []).append(tensor)
    return _Checkpoint(tensors, _maps() if is_mapped else None)


def _can_map(file: IO[bytes], path: str) -> bool:
    """Return whether the tensors lie in the file as they do in memory. Raises an error past a limit.

    They do not in the format from before torch 1.6, in an archive that was compressed afterwards, or in one
    from a machine of the other byte order.
    """
    size, can_map = os.fstat(file.fileno()).st_size, False
    if file.read(2) == b"PK":
        with zipfile.ZipFile(file) as archive:
            entries = {x.filename.partition("/")[2]: x for x in archive.infolist()}
            if "constants.pkl" in entries:
                raise EinsumError(f"{path} is a TorchScript program, which is code; save its state_dict")
            if entries["data.pkl"].file_size > _LARGEST_PICKLE:
                raise EinsumError(
                    f"{path} holds over {show_bytes(_LARGEST_PICKLE)} of other things than tensors, "
                    "which is the limit; save only the tensors"
                )
            size = sum(x.file_size for x in entries.values())
            order = archive.open(entries["byteorder"]).read(16) if "byteorder" in entries else b"little"
            is_stored = all(x.compress_type == zipfile.ZIP_STORED for x in entries.values())
            can_map = is_stored and order == sys.byteorder.encode()
    if not can_map and size > _LARGEST_UNMAPPED:
        raise EinsumError(
            f"{path} cannot be mapped into memory, and is over the limit of {show_bytes(_LARGEST_UNMAPPED)} "
            "for such a file; load it and save it again with torch.save"
        )
    return can_map


def _maps() -> list[tuple[int, int]]:
    """Return the first address and the file offset of each memory map, in the order of the addresses."""
    with open("/proc/self/maps", "rb") as file:
        fields = [line.split() for line in file]  # START-END, the permissions, the offset and more
    return [(int(x[0].partition(b"-")[0], 16), int(x[2], 16)) for x in fields]


def _flattened(saved: object, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors in nested dicts, lists and tuples in their order, with keys joined by dots."""
    waiting: list[tuple[tuple[object, ...], object]] = [((), saved)]
    count = 0
    while waiting:
        keys, item = waiting.pop()
        if isinstance(item, torch.Tensor):
            yield ".".join(map(str, keys)) if keys else _LONE_TENSOR, item
        elif isinstance(item, Mapping | list | tuple):
            count += len(item)
            if count > _MOST_ITEMS or len(keys) >= _DEEPEST:
                raise EinsumError(
                    f"{path} holds over {_MOST_ITEMS:,} items or {_DEEPEST} levels of dicts and lists, "
                    "which is the limit; save only the tensors"
                )
            inner = item.items() if isinstance(item, Mapping) else enumerate(item)
            waiting += reversed([((*keys, key), x) for key, x in inner])


def members(path: str) -> list[str]:
    return list(_checkpoint(path).tensors)


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open a tensor as a source, or return None if there is no such tensor. Messages call it `name`."""
    status, checkpoint = os.stat(path), _checkpoint(path)
    if member not in checkpoint.tensors:
        return None
    tensor, *others = checkpoint.tensors[member]
    if others:
        raise EinsumError(f"{name} is ambiguous: two tensors have that name once keys are joined with dots")
    dtype = _dtype_of(tensor, name)
    float8 = "" if dtype in DTYPES else dtype
    order = () if tensor.is_contiguous() else memory_order(tensor.stride())
    stored = Operand(require_rank(tensor.shape, name), "uint8" if float8 else dtype, name, order)
    path = os.path.abspath(path)
    fetch: Fetch = partial(_fetch_loaded, path, member)
    if checkpoint.maps:
        strides = tuple(x * tensor.element_size() for x in tensor.stride())
        fetch = FileArray(path, stored, checkpoint.offset_of(tensor), strides, status=status).values
        fetch = partial(_fetch_stored, fetch, float8, tensor.is_conj(), tensor.is_neg())
    operand = stored._replace(dtype=WIDENED) if float8 else stored
    return LibraryArray(path, member, operand, fetch, status, whole(operand.shape), stored_dtype=float8)


def _dtype_of(tensor: Any, name: str) -> str:
    """Return a tensor's dtype as NumPy or ml_dtypes names it, or raise `NotAnArray` if it is not read."""
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.is_meta or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise NotAnArray(f"{name} is a tensor with no data of its own; save a plain tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotAnArray(f"{name} is sparse, nested or quantised; save its to_dense() or its dequantize()")
    if dtype not in DTYPES and not dtype.startswith("float8"):
        raise NotAnArray(f"{name} has unsupported dtype {dtype}; convert it to a wider one")
    return dtype


def _fetch_stored(fetch: Fetch, float8: str, is_conj: bool, is_neg: bool, slices: tuple[slice, ...]) -> Array:
    """Read a block from the file. torch saves `x.conj()` and a negated view as `x` and a flag."""
    values = widen(fetch(slices), float8) if float8 else fetch(slices)
    values = np.conj(values) if is_conj else values
    return np.negative(values) if is_neg else values


def _fetch_loaded(path: str, member: str, slices: tuple[slice, ...]) -> Array:
    """Read a block of a file that is held in memory."""
    block = _checkpoint(path).tensors[member][0].detach()[slices]
    is_float8 = block.is_floating_point() and block.element_size() == 1
    return to_numpy(block.float() if is_float8 else block)
