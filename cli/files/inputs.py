"""Opens a job's inputs. A regular file's data is left where it is until a device asks for it."""

import os
import shutil
import stat
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import IO, TYPE_CHECKING

from ...planner.errors import EinsumError
from ...runtime.arrays.blocks import Source, files_of
from ...runtime.arrays.dtypes import NotAnArray
from ...runtime.arrays.formats.containers import (
    FORMATS,
    HEAD_BYTES,
    WITH_DIMENSIONS,
    WITH_PATHS,
    container_at,
    kind_by_start,
    module_of,
)
from ...runtime.arrays.formats.npy import (
    MAGIC,
    MAGIC_BYTES,
    read_exactly,
    read_header,
    read_stream,
    starts_npy,
)
from ...runtime.arrays.workspace import Workspace
from ...runtime.reading import reading
from ..display.progress import note
from .names import STANDARD, Name, longer_members, resolve, which_member
from .origins import FileMember, Origin, ReadVersions

if TYPE_CHECKING:
    from ...runtime.arrays.formats.library_array import LibraryArray
    from ...runtime.arrays.formats.npz import Archive


def _file(path: str) -> IO[bytes]:
    """Open a file or standard input unbuffered, so that no more is taken from a pipe than is asked for."""
    with reading(path):
        return open(0 if path == STANDARD else path, "rb", buffering=0, closefd=path != STANDARD)


def _shown(text: str) -> str:
    return "standard input" if text == STANDARD else text


def is_pipe(path: str) -> bool:
    """Return whether a path is standard input, or exists and is neither a regular file nor a folder."""
    return path == STANDARD or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)))


def _require_readable(name: str, kind: str | None) -> None:
    if kind and FORMATS[kind].advice:
        raise EinsumError(f"{name} is {FORMATS[kind].title}, which cannot be read; {FORMATS[kind].advice}")


class Inputs(ExitStack):
    """Opens names as sources, which can be read until its block ends.

        with Workspace() as workspace, Inputs(workspace) as inputs:
            rows = inputs.open("data.npz:x[:10]")
            first, second = inputs.open("-"), inputs.open("-")  # a pipe's arrays, in turn

    If the block raises no error, it then prints its warnings, such as about data that was not read.
    Below, `kind` is a container's format, or None for a .npy array or a table.
    `shown` is the input's name in messages.
    """

    def __init__(self, workspace: Workspace, headers_only: bool = False, in_files: bool = False) -> None:
        """Start with nothing open.

        With `headers_only`, the sources give shapes and dtypes but must not be read.
        With `in_files`, no member is held in memory.
        """
        super().__init__()
        self._workspace, self._headers_only, self._in_files = workspace, headers_only, in_files
        self._streams: dict[str, IO[bytes]] = {}  # the open pipes, by path
        self._magic: dict[str, bytes] = {}  # what has been read of each stream's next array
        self._archives: dict[str, Archive] = {}  # the open .npz files, by path
        self._members: dict[tuple[str, str], Source] = {}  # their members, each opened once
        self._warnings: dict[str, str] = {}  # by path or member, so that each is printed once
        self._origins: dict[Hashable, Origin] = {}  # by the sources' identities
        self.reads = ReadVersions()
        self.callback(self._archives.clear)
        self.push(self._print_warnings)

    def open(self, text: str) -> Source:
        """Open a name from the command line as a source. A glob gives a stack of its matches."""
        name = resolve(text)
        source = self.open_name(name, _shown(text)) if name else self._stacked(text)
        for path, status in files_of(source).items():  # those behind a link or an index too
            self.reads.record(path, status)
        return source

    def open_name(self, name: Name, shown: str) -> Source:
        """Open a parsed name as a source."""
        kind = self._kind(name.path, shown)
        if kind:
            # A member whose real name ends like a sub-block is that member.
            for literal, rest in longer_members(name):
                if (found := self._member(name.path, kind, literal, shown)) is not None:
                    return self._sub_block(found, rest, shown)
        source = self._named(name, kind, shown) if kind else self._single(name, shown)
        return self._sub_block(source, name.block, shown)

    def _sub_block(self, source: Source, block: str | None, shown: str) -> Source:
        if block is None:
            return source
        from .indices import sub_block

        part = sub_block(source, block, shown)
        if source.identity in self._origins:
            self._origins[part.identity] = self.origin_of(source)._replace(block=block)
        return part

    def origin_of(self, source: Source) -> Origin:
        """Return the members that a source of these inputs was read from."""
        return self._origins.get(source.identity, Origin())

    @property
    def any_members(self) -> bool:
        """True if anything was read from a container."""
        return bool(self._origins)

    def _stacked(self, pattern: str) -> Source:
        """Stack a glob's matches. No file stays open or in memory, so there may be any number of them."""
        from ...runtime.arrays.views import Stack
        from .names import matches

        names = matches(pattern)
        is_pattern = "*" in pattern or "?" in pattern  # brackets alone may have been meant as a name
        if not names and "://" in pattern:
            raise EinsumError(f"cannot read {pattern}: only local files and folders are read; download it")
        if not names:
            raise EinsumError(f"cannot read {pattern}: {'no file matches' if is_pattern else 'no such file'}")
        layers, warnings = [], []
        members: list[FileMember] = []
        for path, member, _ in names:
            self.reads.record(path)
            with Inputs(self._workspace, self._headers_only, in_files=True) as inputs:
                layers.append(
                    inputs.open_name(Name(path, member), path if member is None else f"{path}:{member}")
                )
                warnings += inputs.drop_warnings()
                members += inputs.origin_of(layers[-1]).members
        if len(names) == 1 and not is_pattern:
            warnings.append(f"{pattern} is no file, so it is a glob, which stacks {names[0].path} alone")
        if warnings:  # the first stands for the others
            self._warnings[pattern] = warnings[0]
        stack = Stack(layers, pattern)
        if len(datasets := [x for x in members if x.kind in WITH_DIMENSIONS]) > 1:
            from .dimensions import require_aligned

            require_aligned(datasets, pattern)
        if len(members) == len(layers):
            self._origins[stack.identity] = Origin(tuple(members), is_stack=True)
        return self._sub_block(stack, names[0].block, pattern)

    def has_member(self, path: str, member: str) -> bool:
        kind = self._kind(path, path)
        return kind is not None and self._member(path, kind, member, f"{path}:{member}") is not None

    def holds_one(self, path: str) -> bool:
        """Return whether a file or a pipe can be opened without naming a member."""
        kind = self._kind(path, _shown(path))
        return kind is None or self._only_member(path, kind) is not None

    def all_members(self, text: str) -> list[str]:
        """Return FILE:MEMBER for each array of a container (an .npz's in saved order), or else []."""
        kind = self._kind(text, text) if os.path.exists(text) and not is_pipe(text) else None
        return [f"{text}:{member}" for member in self._names(text, kind)] if kind else []

    def members(self, path: str) -> list[str] | None:
        """Return the names in a container, which may be a pipe, or None for a single array."""
        kind = self._kind(path, _shown(path))
        return self._names(path, kind) if kind else None

    def every_array(self, text: str) -> Iterator[Source]:
        """Yield every array in a file or in the rest of a pipe, or else the one array that is named."""
        if resolve(text) != Name(text):
            yield self.open(text)
        elif self._kind(text, _shown(text)):
            yield from (source for _, source in self.every_member(text))
        else:
            yield self.open(text)
            if text in self._streams:
                yield from self._rest_of_pipe(text)

    def _rest_of_pipe(self, path: str) -> Iterator[Source]:
        while magic := read_exactly(self._streams[path], MAGIC_BYTES):
            # An array that is cut off within its magic still counts as one, and `open` refuses it.
            if not starts_npy(magic):
                self._warnings[path] = f"{_shown(path)} goes on with data that is no .npy array"
                return
            self._magic[path] = magic
            yield self.open(path)

    def every_member(self, path: str) -> Iterator[tuple[str, Source]]:
        """Yield each member's name and source. Non-numeric ones are skipped, unless there is nothing else."""
        kind = self._kind(path, _shown(path))
        assert kind
        members = self._names(path, kind)
        if not members:
            raise which_member(path, None, members)
        skipped = []
        for member in members:
            try:
                source = self._named(Name(path, member), kind, f"{_shown(path)}:{member}")
            except NotAnArray as error:
                skipped.append(error)
                self._warnings[f"{path}:{member}"] = f"skipped: {error}"
            else:
                yield member, source
        if len(skipped) == len(members):
            raise skipped[0]

    def _kind(self, path: str, shown: str) -> str | None:
        """Return a container's format, or None. For a pipe, this reads the start of what comes next."""
        if path in self._archives:
            return "npz"
        with reading(path):
            self.reads.record("/dev/stdin" if path == STANDARD else path)  # which may come from a file
        if is_pipe(path):
            return self._kind_of_pipe(path, shown)
        kind = container_at(path)
        _require_readable(path, kind)
        if kind == "npz":
            self._archives[path] = module_of(kind).archive_at(path, path)
        return kind

    def _kind_of_pipe(self, path: str, shown: str) -> str | None:
        if path not in self._streams:
            self._streams[path] = self.enter_context(_file(path))
            self.push(partial(self._look_for_more, path))
        stream = self._streams[path]
        if stream.isatty():
            raise EinsumError(f"{shown} is a terminal; pipe a .npy array or a table into it, or name a file")
        if path not in self._magic:
            self._magic[path] = read_exactly(stream, MAGIC_BYTES)
        if starts_npy(self._magic[path]):
            return None
        # Nothing follows any other format in a pipe, so more of it may be taken.
        start = self._magic[path] = self._magic[path] + read_exactly(stream, HEAD_BYTES)
        kind = kind_by_start(start)
        _require_readable(shown, kind)
        if kind and kind != "npz":
            raise EinsumError(
                f"{shown} holds {FORMATS[kind].title}, which cannot come from a pipe; name the file"
            )
        if kind == "npz":  # a zip file's directory is at its end, so all of it must be at hand
            copy = self._workspace.path()
            with open(copy, "wb") as file:
                file.write(start)
                shutil.copyfileobj(stream, file)
            self._archives[path] = module_of(kind).Archive(copy, _shown(path), is_temporary=True)
        return kind

    def _single(self, name: Name, shown: str) -> Source:
        """Open a .npy array or a table. Each mention of a pipe takes its next array."""
        if name.path in self._streams:
            stream, start = self._streams[name.path], self._magic.pop(name.path)
            if starts_npy(start):
                array: Source = read_stream(stream, read_header(stream, start, shown), self._workspace)
            else:
                array = self._table(stream, start, name.path, shown)
        else:
            array = self._first_in_file(name.path, shown)
        if name.member is not None:
            raise EinsumError(f"{name.path} is a single array, and has no member {name.member!r}")
        return array

    def _table(self, stream: IO[bytes], start: bytes, path: str, shown: str) -> Source:
        """Read the rest of a stream as a table. `start` is what has been taken from it."""
        from ...runtime.arrays.formats.table import read

        table, warning = read(stream, start, shown, self._workspace, self._in_files)
        if warning:
            self._warnings[path] = warning
        return table

    def _first_in_file(self, path: str, shown: str) -> Source:
        with _file(path) as file:
            status = os.fstat(file.fileno())
            start = file.read(MAGIC_BYTES)
            # Text under one of NumPy's suffixes is a file that was saved wrongly, and is reported as such.
            if not (starts_npy(start) or path.lower().endswith((".npy", ".npz"))):
                return self._table(file, start, path, shown)
            header = read_header(file, start, shown)
            header.require(status.st_size - file.tell())
            array = header.in_file(os.path.abspath(path), file.tell(), status)
            another_follows = os.pread(file.fileno(), len(MAGIC), file.tell() + header.data_bytes) == MAGIC
        if another_follows:
            self._warnings[path] = (
                f"{path} holds more arrays than its first, which were not used; "
                "give it as standard input, where each - takes the next"
            )
        return array

    def _names(self, path: str, kind: str) -> list[str]:
        return self._archives[path].members() if kind == "npz" else module_of(kind).members(path)

    def _only_member(self, path: str, kind: str) -> str | None:
        """Return a file's only array, or None. Links count only in a file with no array of its own."""
        own = module_of(kind).own_members(path) if kind == "hdf5" else []
        members = own or self._names(path, kind)
        return members[0] if len(members) == 1 else None

    def _named(self, name: Name, kind: str, shown: str) -> Source:
        member = self._only_member(name.path, kind) if name.member is None else name.member
        found = None if member is None else self._member(name.path, kind, member, shown)
        if found is None:
            raise which_member(name.path, member, self._names(name.path, kind))
        return found

    def _member(self, path: str, kind: str, member: str, shown: str) -> Source | None:
        """Open a member, or return None if the file has no such member."""
        if kind in WITH_PATHS and not member:  # the other formats allow an empty name
            return None
        if kind != "npz":
            found: LibraryArray | None = module_of(kind).open_member(path, member, shown)
            if found and found.warning:
                self._warnings[f"{path}:{member}"] = found.warning
            if found:
                own_path, own_kind = (
                    (found.path, "safetensors") if kind == "shards" else (os.path.abspath(path), kind)
                )
                own = FileMember(own_path, own_kind, member, found.operand, found.stored_dtype)
                self._origins[found.identity] = Origin((own,))
            return found
        archive = self._archives[path]
        member = member if member in archive else member.removesuffix(".npy")
        if member not in archive:
            return None
        if (path, member) not in self._members:
            self._members[path, member] = archive.open(
                member, shown, self._workspace, self._headers_only, self._in_files
            )
        source = self._members[path, member]
        if not is_pipe(path):
            own = FileMember(path, kind, member, source.operand, source.stored_dtype)
            self._origins[source.identity] = Origin((own,))
        return source

    def _look_for_more(self, path: str, failure: type[BaseException] | None, *_: object) -> None:
        """Warn if a pipe holds data that the job did not read."""
        if failure is None and path not in self._warnings and _has_unread_data(self._streams[path]):
            self._warnings[path] = (
                f"{_shown(path)} holds more data, which was not used; each {path} takes one array"
            )

    def drop_warnings(self) -> list[str]:
        """Return the warnings so far, which will then not be printed."""
        warnings, self._warnings = list(self._warnings.values()), {}
        return warnings

    def _print_warnings(self, failure: type[BaseException] | None, *_: object) -> None:
        if failure is None:
            for warning in self._warnings.values():
                note(warning)


@contextmanager
def probing() -> Iterator[Inputs]:
    """Yield `Inputs` that read only headers and print no warnings, for a look at an output's file."""
    with Workspace() as workspace, Inputs(workspace, headers_only=True) as inputs:
        yield inputs
        inputs.drop_warnings()


# A writer's next array follows at once if it is ready, so only a pipe that stays open and idle waits so long.
_POLL_MILLISECONDS = 100  # not measured


def _has_unread_data(stream: IO[bytes]) -> bool:
    """Return whether a stream holds more data, without taking any of it from a later reader."""
    status = os.fstat(stream.fileno())
    if stat.S_ISREG(status.st_mode):
        return stream.tell() < status.st_size
    if stat.S_ISSOCK(status.st_mode):  # which is readable at its end too
        import socket

        with socket.socket(fileno=os.dup(stream.fileno())) as connection, suppress(ConnectionError):
            return _is_readable(stream) and bool(connection.recv(1, socket.MSG_PEEK))
    return stat.S_ISFIFO(status.st_mode) and _is_readable(stream)


def _is_readable(stream: IO[bytes]) -> bool:
    import select  # here, since most commands read no pipe

    poll = select.poll()
    poll.register(stream, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(_POLL_MILLISECONDS))
