"""Reads and writes the members of .npz archives."""

import errno
import os
import shutil
import struct
import time
import weakref
import zipfile
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import IO

from ....planner.errors import EinsumError
from ....planner.fork_safety import process_lock
from ....planner.text import shorten
from ...reading import reading
from ..blocks import PIECE_BYTES, Source
from ..file_array import FileArray, file_identity, identity_at
from ..workspace import Workspace
from .containers import require_utf8
from .npy import IN_MEMORY, MAGIC_BYTES, read_header, read_stream

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra field
_ENTRY_MARK, _DIRECTORY_MARK = b"PK\x03\x04", b"PK\x01\x02"  # before an entry, and its line in the directory
_LONGEST_NAME = 0xFFFF  # bytes, since its length has 16 bits
_DAMAGE_ERRNOS = (None, errno.EINVAL)  # the latter from a seek to nowhere; any other is the disk's
_ARCHIVES_KEPT = 8  # a job reads few files. Not measured.
# The coarsest timestamp resolution of any file system. A younger file could change and keep its times.
_TIME_GRAIN_NANOSECONDS = 2 * 10**9


@contextmanager
def _readable(name: str) -> Iterator[None]:
    """Report damage as one line. zipfile trusts each number that it reads, so it may raise anything."""
    try:
        yield
    except (EinsumError, MemoryError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) not in _DAMAGE_ERRNOS:
            raise
        cause = "an offset points outside it" if getattr(error, "errno", None) else str(error)
        raise EinsumError(
            f"{name} is a truncated or damaged archive ({shorten(cause or 'it ends early', 100)}); "
            "copy or save it again"
        ) from None


def _read_to_checksum(entry: IO[bytes]) -> None:
    """Read the rest of an entry, since zipfile verifies its checksum only at the end."""
    while entry.read(PIECE_BYTES):
        pass


class Archive:
    """An open .npz file. Its members are the entries that end in .npy, without that suffix.

    Its readers share it, through `archive_at`, and it is closed when the last lets go of it.
    """

    def __init__(self, path: str, name: str, is_temporary: bool = False) -> None:
        """Open an archive. A temporary one is a copy of a pipe, so checkpoints hash its members' data."""
        self._path, self._is_temporary, self._seen_at = path, is_temporary, time.time_ns()
        with reading(name):
            self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - a buffer could be out of date
        weakref.finalize(self, self._file.close)
        self._status = os.fstat(self._file.fileno())
        with _readable(name):
            self._zip = zipfile.ZipFile(self._file)
            self._directory = self._read_from(self._zip.start_dir)
            self._check_directory()
        self._entries = {
            x.filename.removesuffix(".npy"): x for x in self._zip.infolist() if x.filename.endswith(".npy")
        }
        self._verified: set[str] = set()  # the large members whose checksums were right

    def _read_from(self, offset: int) -> bytes:
        return os.pread(self._file.fileno(), self._status.st_size - offset, offset)

    def is_current(self) -> bool:
        """Return whether its path still leads to this file, with the same directory."""
        if not os.path.exists(self._path):
            return False
        now = time.time_ns()
        if identity_at(self._path) != file_identity(self._status):
            return False
        if self._seen_at - self._status.st_ctime_ns < _TIME_GRAIN_NANOSECONDS:
            if self._read_from(self._zip.start_dir) != self._directory:
                return False
            self._seen_at = now
        return True

    def _check_directory(self) -> None:
        """Look for damage to the directory, which has no checksum and can lose a member without an error."""
        entries = self._zip.infolist()
        lost_all = not entries and os.pread(self._file.fileno(), len(_ENTRY_MARK), 0) == _ENTRY_MARK
        if lost_all or any(_DIRECTORY_MARK in x.comment + x.extra for x in entries):
            raise zipfile.BadZipFile("its directory has lost entries")
        names = Counter(x.filename for x in entries)
        for entry in entries:
            if names[entry.filename] > 1 or not entry.filename.endswith(".npy"):
                self._zip.open(entry).close()  # which compares the name with the entry's own

    def __contains__(self, member: str) -> bool:
        return member in self._entries

    def members(self) -> list[str]:
        """Return the members' names in the order in which they were saved."""
        return list(self._entries)

    def open(
        self, member: str, name: str, workspace: Workspace, headers_only: bool, in_files: bool
    ) -> Source:
        """Open a member, after testing its checksum unless only its header is wanted.

        A large one that is not compressed is then read in place, like a .npy file. With `in_files`, so is a
        small one, and a compressed one goes to the workspace.
        """
        entry = self._entries[member]
        with _readable(name), self._zip.open(entry) as stream:
            header = read_header(stream, stream.read(MAGIC_BYTES), name)
            following = entry.file_size - stream.tell()
            header.require(following)
            stored = entry.compress_type == zipfile.ZIP_STORED and entry.compress_size == entry.file_size
            only_data_follows = following == header.data_bytes
            is_large, header_bytes = header.data_bytes > IN_MEMORY, stream.tell()
            in_place = stored and only_data_follows and (is_large or in_files)
            if not (in_place or headers_only):
                array = read_stream(stream, header, workspace, in_files)
                _read_to_checksum(stream)
                return array
            if not (headers_only or member in self._verified):
                _read_to_checksum(stream)
                if is_large:  # a batch may take thousands of blocks from it
                    self._verified.add(member)
            local_header = os.pread(self._file.fileno(), _LOCAL_HEADER.size, entry.header_offset)
            name_bytes, extra_bytes = _LOCAL_HEADER.unpack(local_header)
            start = entry.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
            return header.in_file(
                self._path, start + header_bytes, None if self._is_temporary else self._status
            )

    def copy_to(self, target: zipfile.ZipFile, without: Container[str]) -> None:
        """Copy all entries to another archive, except those named in `without`."""
        target.comment = self._zip.comment
        for entry in self._zip.infolist():
            with self._zip.open(entry) as read:
                if entry.filename not in without:
                    with target.open(copy(entry), "w", force_zip64=True) as written:  # which changes it
                        shutil.copyfileobj(read, written)


_recent: dict[str, Archive] = {}  # by path, from the least recently used
_recent_lock = process_lock()


def archive_at(path: str, name: str) -> Archive:
    """Return the cached archive at a path. Parsing its directory for each member takes quadratic time."""
    path = os.path.abspath(path)
    with _recent_lock:
        for other in [x for x in _recent if not _recent[x].is_current()]:
            del _recent[other]  # or a file that was replaced would keep its space on the disk
        _recent[path] = archive = _recent.pop(path, None) or Archive(path, name)
        if len(_recent) > _ARCHIVES_KEPT:
            del _recent[next(iter(_recent))]
    return archive


def check_target(path: str, member: str, _dtype: str) -> None:
    """Raise an error if the name cannot be a member's, or if the existing archive is damaged."""
    require_utf8(path, member)
    if len(f"{member}.npy".encode()) > _LONGEST_NAME:
        raise EinsumError(f"the name {shorten(member)!r} is too long for {path}; choose a shorter one")
    if os.path.exists(path):
        archive_at(path, path)


def write(path: str, new: str, arrays: Mapping[str, FileArray]) -> None:
    """Write the archive `new` with these members, and with the other entries of any at `path`."""
    by_entry = {f"{member}.npy": array for member, array in arrays.items()}  # as numpy.savez spells them
    with zipfile.ZipFile(new, "w") as target:
        if os.path.exists(path):
            with _readable(path):
                archive_at(path, path).copy_to(target, without=by_entry)
        for name, array in by_entry.items():
            entry = zipfile.ZipInfo.from_file(array.path)
            entry.filename = name  # which `from_file` would tidy as a path
            with open(array.path, "rb") as read, target.open(entry, "w") as written:
                shutil.copyfileobj(read, written)
