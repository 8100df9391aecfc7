"""Opens a job's inputs. A regular file's data is left where it is until a device asks for it."""

import os
import shutil
import stat
from contextlib import ExitStack
from importlib import import_module
from typing import IO, TYPE_CHECKING

from ...planner.errors import EinsumError
from ...planner.text import shorten
from ...runtime.arrays import MemoryArray, Source
from ...runtime.file_array import FileArray
from ..errors import reading
from .containers import ZIP_STARTS, kind_of
from .names import STANDARD, Name, parse_index, resolve
from .npy import MAGIC_BYTES, read_exactly, read_header, read_stream
from .workspace import Workspace

if TYPE_CHECKING:
    from .library_array import LibraryArray
    from .npz import Archive


def _file(path: str) -> IO[bytes]:
    with reading(path):
        return open(0 if path == STANDARD else path, "rb", buffering=0, closefd=path != STANDARD)


def container_at(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with _file(path) as file:
        return kind_of(file, path)


def _which_member(file: str, member: str | None, members: list[str]) -> EinsumError:
    if not members:
        return EinsumError(f"{file} holds no arrays; save them with numpy.savez")
    problem = "holds several arrays" if member is None else f"has no array {member!r}"
    return EinsumError(
        f"{file} {problem}; name one of {shorten(', '.join(members), 200)}, as in {file}:{members[0]}"
    )


class Inputs(ExitStack):
    def __init__(self, workspace: Workspace, headers_only: bool = False) -> None:
        """With `headers_only`, what is opened may not be read."""
        super().__init__()
        self._workspace, self._headers_only = workspace, headers_only
        self._streams: dict[str, IO[bytes]] = {}
        self._archives: dict[str, Archive] = {}
        self._members: dict[tuple[str, str], FileArray | MemoryArray] = {}

    def open(self, text: str) -> Source:
        name = resolve(text)
        if name is None:
            raise EinsumError(f"cannot read {text}: no such file")
        shown = "standard input" if text == STANDARD else text
        source = self._open(name, shown)
        if name.block is None:
            return source
        return source.sliced(parse_index(name.block, source.operand.shape, shown))

    def all_members(self, text: str) -> list[str]:
        """The names of a file's arrays, for an .npz in saved order; none for any other input."""
        kind = container_at(text)
        if kind == "npz":
            members = self._archive(text, os.path.abspath(text), os.stat(text)).members()
        else:
            members = import_module(f"{__package__}.{kind}").members(text) if kind else []
        return [f"{text}:{member}" for member in members]

    def _open(self, name: Name, shown: str) -> "FileArray | MemoryArray | LibraryArray":
        if name.path in self._archives:
            return self._member(name, shown)
        if name.path == STANDARD or not stat.S_ISREG(os.stat(name.path).st_mode):
            return self._from_stream(name, shown)
        with _file(name.path) as file:
            magic, status, path = file.read(MAGIC_BYTES), os.fstat(file.fileno()), os.path.abspath(name.path)
            kind = kind_of(file, name.path)
            if kind is None:
                header = read_header(file, magic, shown)
                header.require(status.st_size - file.tell())
                if name.member is not None:
                    raise EinsumError(f"{name.path} is a single array, and has no member {name.member!r}")
                return header.in_file(path, file.tell(), status)
        if kind == "npz":
            self._archive(name.path, path, status)
            return self._member(name, shown)
        library = import_module(f"{__package__}.{kind}")
        member = name.member
        if member is None and len(members := library.members(name.path)) == 1:
            member = members[0]
        found: LibraryArray | None = library.open_member(name.path, member, shown) if member else None
        if found is None:
            raise _which_member(name.path, member, library.members(name.path))
        return found

    def _from_stream(self, name: Name, shown: str) -> FileArray | MemoryArray:
        """Each mention of a pipe takes its next array."""
        if name.path not in self._streams:
            self._streams[name.path] = self.enter_context(_file(name.path))
        stream = self._streams[name.path]
        if stream.isatty():
            raise EinsumError(f"{shown} is a terminal; pipe a .npy array into it, or name a file")
        magic = read_exactly(stream, MAGIC_BYTES)
        if not magic.startswith(ZIP_STARTS):
            return read_stream(stream, read_header(stream, magic, shown), self._workspace)
        path = self._workspace.path()
        with open(path, "wb") as file:
            file.write(magic)
            shutil.copyfileobj(stream, file)
        self._archive(name.path, path, None)
        return self._member(name, shown)

    def _archive(self, name: str, path: str, status: os.stat_result | None) -> "Archive":
        from .npz import Archive

        if name not in self._archives:
            self._archives[name] = Archive(path, name, status)
            self.callback(self._archives[name].close)
        return self._archives[name]

    def _member(self, name: Name, shown: str) -> FileArray | MemoryArray:
        archive = self._archives[name.path]
        members = archive.members()
        member = members[0] if name.member is None and len(members) == 1 else name.member
        if member is not None and member not in members:
            member = member.removesuffix(".npy")
        if member is None or member not in members:
            raise _which_member(name.path, name.member, members)
        if (name.path, member) not in self._members:
            self._members[name.path, member] = archive.open(
                member, shown, self._workspace, self._headers_only
            )
        return self._members[name.path, member]
