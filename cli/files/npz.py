"""Members of .npz archives."""

import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ...planner.errors import EinsumError
from ...runtime.arrays import MemoryArray
from ...runtime.file_array import FileArray
from .npy import IN_MEMORY, MAGIC_BYTES, read_header, read_stream
from .workspace import Workspace

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise EinsumError(
            f"{name} is a truncated or damaged archive ({error}); copy or save it again"
        ) from None


class Archive:
    def __init__(self, path: str, name: str, status: os.stat_result | None) -> None:
        self._path, self._status = path, status
        with _readable(name):
            self._zip = zipfile.ZipFile(path)
        self._entries = {
            x.filename.removesuffix(".npy"): x for x in self._zip.infolist() if x.filename.endswith(".npy")
        }

    def members(self) -> list[str]:
        """In the order in which they were saved."""
        return list(self._entries)

    def open(
        self, member: str, name: str, workspace: Workspace, headers_only: bool
    ) -> FileArray | MemoryArray:
        """A large member that is not compressed is read in place, like a .npy file."""
        entry = self._entries[member]
        with _readable(name), self._zip.open(entry) as stream:
            header = read_header(stream, stream.read(MAGIC_BYTES), name)
            header.require(entry.file_size - stream.tell())
            in_place = entry.compress_type == zipfile.ZIP_STORED and header.data_bytes > IN_MEMORY
            if not (in_place or headers_only):
                return read_stream(stream, header, workspace)
            with open(self._path, "rb") as file:
                lengths = _LOCAL_HEADER.unpack(
                    os.pread(file.fileno(), _LOCAL_HEADER.size, entry.header_offset)
                )
            start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
            return header.in_file(self._path, start + stream.tell(), self._status)

    def close(self) -> None:
        self._zip.close()


def write(old: str | None, new: str, member: str, array: FileArray) -> None:
    name = f"{member}.npy"
    with zipfile.ZipFile(new, "w") as target:
        if old:
            with _readable(old), zipfile.ZipFile(old) as source:
                for entry in source.infolist():
                    if entry.filename != name:
                        with source.open(entry) as read, target.open(entry, "w", force_zip64=True) as written:
                            shutil.copyfileobj(read, written)
        target.write(array.path, name)
