"""Arrays in .npy form, from a file or a stream. `numpy.lib.format` parses, and nothing is unpickled."""

import io
import os
import re
import warnings
from dataclasses import replace
from math import prod
from tokenize import TokenError
from typing import IO, TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.lib import format as npy

from ....planner.dtypes import itemsize
from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ....planner.language.binding import MAX_RANK
from ....planner.text import shorten
from ...reading import reading
from ..blocks import PIECE_BYTES, MemoryArray, as_block, whole
from ..dtypes import NotAnArray, dtype_name
from ..file_array import FileArray
from ..workspace import Workspace

if TYPE_CHECKING:
    from .library_array import LibraryArray

MAGIC = npy.MAGIC_PREFIX
MAGIC_BYTES = npy.MAGIC_LEN
IN_MEMORY = PIECE_BYTES  # a larger array from a stream goes to a temporary file
# numpy.save writes this for ml_dtypes' float8_e5m2 alone, and numpy.load does not know it.
_FLOAT8_DESCR, _FLOAT8 = re.compile(rb"(?<='descr': ')[<>|=]f1(?=')"), "float8_e5m2"
_LONGEST_HEADER = 1 << 16  # bytes; NumPy refuses far shorter ones


class NpyHeader(NamedTuple):
    """The header of a .npy array.

    >>> import io
    >>> stream = io.BytesIO()
    >>> np.save(stream, np.zeros((2, 3), np.float32, order="F"))
    >>> _ = stream.seek(0)
    >>> header = read_header(stream, stream.read(MAGIC_BYTES), "a.npy")
    >>> header.operand.shape, header.operand.order, header.data_bytes
    ((2, 3), (1, 0), 24)
    """

    operand: Operand
    swapped: bool  # whether its byte order is not the machine's
    float8: str = ""  # the type of 8-bit floats, whose bytes the operand then describes

    @property
    def data_bytes(self) -> int:
        return prod(self.operand.shape) * itemsize(self.operand.dtype)

    def require(self, available: int) -> None:
        """Raise an error if fewer bytes follow the header than the array needs."""
        if available < self.data_bytes:
            raise EinsumError(
                f"{self.operand.name} is truncated: its header promises {self.data_bytes:,} bytes of data, "
                f"but {available:,} follow; copy or save it again"
            )

    def in_file(self, path: str, offset: int, status: os.stat_result | None) -> "FileArray | LibraryArray":
        """Return the array as a source whose data starts at an offset in a file."""
        array = replace(FileArray.dense(path, self.operand, offset), swapped=self.swapped, status=status)
        if not self.float8:
            return array
        from .library_array import widened_source

        return widened_source(array, self.float8, f"at byte {offset}")


def read_exactly(stream: IO[bytes], count: int) -> bytes:
    """Read `count` bytes, or fewer only at the end of the stream."""
    parts = []
    while count and (part := stream.read(count)):
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def starts_npy(magic: bytes) -> bool:
    """Return whether first bytes are those of a .npy array, which may be cut off within them."""
    return MAGIC.startswith(magic[: len(MAGIC)])


def read_header(stream: IO[bytes], magic: bytes, name: str) -> NpyHeader:
    """Read a .npy header. `magic` is the stream's first bytes, which the caller read to detect its format."""
    if not magic:
        raise EinsumError(f"{name} is empty; it should hold an array saved with numpy.save")
    if not starts_npy(magic):
        raise EinsumError(
            f"{name} is not a .npy file or another format that is read; save it with numpy.save"
        )
    version = tuple(magic[len(MAGIC) :])
    if len(version) == 2 and version not in ((1, 0), (2, 0), (3, 0)):
        raise EinsumError(f"{name} has unknown .npy version {version[0]}.{version[1]}; save it again")
    length = read_exactly(stream, 2 if version == (1, 0) else 4)
    text = read_exactly(stream, min(int.from_bytes(length, "little"), _LONGEST_HEADER))
    text, is_float8 = _FLOAT8_DESCR.subn(b"|u1", text)
    try:
        with warnings.catch_warnings(action="ignore"):  # about headers from Python 2
            # Version 3 differs from 2 only in how it spells field names, which no supported dtype has.
            read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = read(io.BytesIO(length + text))
    except (ValueError, SyntaxError, TypeError, TokenError, RecursionError) as error:
        if "not a valid dtype descriptor" in str(error):
            raise NotAnArray(
                f"{name} has a dtype that NumPy does not know ({shorten(str(error).rpartition(': ')[2])}); "
                "save it as a bool, int, float or complex type"
            ) from None
        problem = "is truncated within its header" if "EOF: " in str(error) else "has a damaged header"
        raise EinsumError(f"{name} {problem} ({shorten(str(error))}); copy or save it again") from None
    if len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise EinsumError(f"{name} has a damaged header (shape {shorten(str(shape))}); save it again")
    order = tuple(reversed(range(len(shape)))) if fortran and len(shape) > 1 else ()
    operand = Operand(tuple(map(int, shape)), dtype_name(dtype, name), name, order)
    return NpyHeader(operand, not dtype.isnative, _FLOAT8 if is_float8 else "")


def is_npy(path: str) -> bool:
    with reading(path), open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def holds_several(path: str) -> bool:
    """Return whether a second array follows the first, as after two `numpy.save` calls on one open file."""
    with reading(path), open(path, "rb") as file:
        try:
            header = read_header(file, file.read(MAGIC_BYTES), path)
            header.require(os.fstat(file.fileno()).st_size - file.tell())
        except EinsumError:  # it has no first array
            return False
        return os.pread(file.fileno(), len(MAGIC), file.tell() + header.data_bytes) == MAGIC


def read_stream(
    stream: IO[bytes], header: NpyHeader, workspace: Workspace, in_file: bool = False
) -> "FileArray | MemoryArray | LibraryArray":
    """Take one array's data, and no more, from a stream that cannot be read twice."""
    if header.data_bytes <= IN_MEMORY and not (in_file or header.float8):
        data = read_exactly(stream, header.data_bytes)
        header.require(len(data))
        array = as_block(np.frombuffer(data, np.uint8), whole(header.operand.shape), header.operand)
        return MemoryArray(array.byteswap() if header.swapped else array, header.operand.name)
    path = workspace.path()
    with open(path, "wb") as file:
        while data := stream.read(min(PIECE_BYTES, header.data_bytes - file.tell())):
            file.write(data)
        header.require(file.tell())
    return header.in_file(path, 0, None)
