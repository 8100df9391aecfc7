"""Reads and writes the tensors of .safetensors files.

A file is the length of its header in 8 bytes, the header in JSON, and the tensors' bytes with no gaps.
The format's library checks each file. The bytes are moved here, since the library gives NumPy no 8-bit
floats, and writes only from memory.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from math import gcd
from typing import IO, Any, NamedTuple

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ...extras import optional
from ...reading import reading
from ..blocks import whole
from ..dtypes import NotAnArray
from ..file_array import FileArray
from .containers import require_utf8
from .library_array import LibraryArray, require_rank, widened_source

_LENGTH_BYTES = 8
_ALIGNMENT = 8  # bytes of the widest element
_LONGEST_HEADER = 100_000_000  # bytes, as the library allows
_HEADERS_KEPT = 16  # a job reads few files. Not measured.
_METADATA = "__metadata__"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_FLOAT8 = {  # by their names in ml_dtypes
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}


class _TensorEntry(NamedTuple):
    """A tensor's entry in the header."""

    code: str  # of its dtype, such as "F32"
    shape: tuple[int, ...]
    offset: int  # in its file
    size: int  # in bytes


class _Contents(NamedTuple):
    tensors: dict[str, _TensorEntry]  # by name
    metadata: dict[str, str] | None  # the header's free text, which a write keeps
    status: os.stat_result  # of the file, when its header was read


# Parsed headers that the library has accepted, keyed by all that it checks: the header and the file's size.
_checked: dict[tuple[bytes, int], tuple[dict[str, _TensorEntry], dict[str, str] | None]] = {}


def _contents(path: str) -> _Contents:
    """Return a file's checked header. It is cached, or one job for each tensor would take quadratic time."""
    with reading(path), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        key = file.read(min(length, status.st_size, _LONGEST_HEADER + 1)), status.st_size
        known = _checked.get(key) if len(key[0]) == length else None
        if known is None:
            _check(file, path)
            if len(_checked) >= _HEADERS_KEPT:
                _checked.clear()
            known = _checked[key] = _parsed(key[0])
    return _Contents(*known, status)


def _check(file: IO[bytes], path: str) -> None:
    library = optional("safetensors", "safetensors")
    try:
        # Through the descriptor, so that the file checked is the file read, whatever takes its name.
        with library.safe_open(f"/proc/self/fd/{file.fileno()}", "numpy"):
            pass
    except library.SafetensorError as error:
        raise EinsumError(f"{path} is truncated, damaged or not a safetensors file ({error})") from None


def _parsed(text: bytes) -> tuple[dict[str, _TensorEntry], dict[str, str] | None]:
    header = json.loads(text)
    metadata = header.pop(_METADATA, None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        offset = _LENGTH_BYTES + len(text) + begin
        tensors[name] = _TensorEntry(entry["dtype"], tuple(entry["shape"]), offset, end - begin)
    return tensors, metadata


def members(path: str) -> list[str]:
    return sorted(_contents(path).tensors)


def file_attributes(path: str) -> dict[str, str] | None:
    return _contents(path).metadata


def open_member(path: str, member: str, name: str) -> LibraryArray | None:
    """Open a tensor as a source, or return None if there is no such tensor. Messages call it `name`."""
    tensors, _, status = _contents(path)
    if member not in tensors:
        return None
    code, shape, offset, _ = tensors[member]
    if code not in _DTYPES and code not in _FLOAT8:
        raise NotAnArray(f"{name} has unsupported dtype {code}; convert it to float8 or wider")
    require_rank(shape, name)
    path = os.path.abspath(path)
    stored = FileArray.dense(path, Operand(shape, _DTYPES.get(code, "uint8"), name), offset)
    stored = replace(stored, status=status)
    if code in _FLOAT8:
        return widened_source(stored, _FLOAT8[code], member)
    return LibraryArray(path, member, stored.operand, stored.values, status, whole(shape))


def check_target(path: str, member: str, dtype: str) -> None:
    """Raise an error if the format cannot hold this name or dtype, or if the existing file is damaged."""
    optional("safetensors", "safetensors")
    if dtype not in _CODES:
        raise EinsumError(f"safetensors cannot hold {dtype}; use --dtype complex64, or a .npy or .h5 output")
    if member == _METADATA:
        raise EinsumError(f"safetensors keeps the name {_METADATA} for itself; choose another")
    require_utf8(path, member)
    if os.path.exists(path):
        _contents(path)


def write(path: str, new: str, arrays: Mapping[str, FileArray]) -> None:
    """Write `new` with these tensors. Any others at `path` are copied as bytes, whatever their dtype."""
    old = path if os.path.exists(path) else None
    tensors, metadata = _contents(old)[:2] if old else ({}, _metadata_for(arrays))
    tensors = tensors | {
        member: _TensorEntry(_CODES[x.operand.dtype], x.operand.shape, x.offset, x.end - x.offset)
        for member, x in arrays.items()
    }
    # With the roundest sizes first, each tensor starts at a multiple of its element's size.
    tensors = dict(sorted(tensors.items(), key=lambda item: -gcd(item[1].size, _ALIGNMENT)))
    with open(new, "wb") as file:
        file.write(_header(tensors, metadata))
        file.flush()
        for name, tensor in tensors.items():
            source = old if old and name not in arrays else arrays[name].path
            _copy(source, tensor, file)


def _metadata_for(arrays: Mapping[str, FileArray]) -> dict[str, str] | None:
    return next((dict(x) for array in arrays.values() if (x := array.metadata.file_attributes)), None)


def _header(tensors: dict[str, _TensorEntry], metadata: dict[str, str] | None) -> bytes:
    """Return the header for tensors that are stored in this order."""
    entries: dict[str, Any] = {} if metadata is None else {_METADATA: metadata}
    begin = 0
    for name, tensor in tensors.items():
        end = begin + tensor.size
        entries[name] = {"dtype": tensor.code, "shape": tensor.shape, "data_offsets": [begin, end]}
        begin = end
    text = json.dumps(entries, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def _copy(path: str, tensor: _TensorEntry, target: IO[bytes]) -> None:
    """Copy a tensor's bytes with sendfile, which keeps them out of this process's memory."""
    with open(path, "rb") as source:
        done = 0
        while done < tensor.size:
            count = os.sendfile(target.fileno(), source.fileno(), tensor.offset + done, tensor.size - done)
            if not count:
                raise EinsumError(f"{path} was truncated while it was being read")
            done += count
