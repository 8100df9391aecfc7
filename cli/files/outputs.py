"""Where a result goes. A file appears whole or not at all; a pipe or a device is written to."""

import errno
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import IO

from ...planner.errors import EinsumError
from ...planner.network import Operand
from ...planner.stage import Box
from ...runtime.arrays import Bytes, Sink, copy
from ...runtime.file_array import FileArray, npy_header
from ...runtime.folders import locked, replacing
from .containers import SUFFIXES
from .inputs import container_at
from .names import STANDARD, readings
from .workspace import Workspace

_MEMBER = re.compile(rf"(.+?({'|'.join(map(re.escape, SUFFIXES))}))(?::(.*))?", re.IGNORECASE | re.DOTALL)
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _Stream:
    sequential = True

    def __init__(self, stream: IO[bytes], operand: Operand) -> None:
        self.operand, self._stream, self._header = operand, stream, npy_header(operand)

    def write(self, box: Box, raw: Bytes) -> None:
        self.begin()
        self._stream.write(raw.data)

    def begin(self) -> None:
        """Only now, so that a job that fails early writes nothing."""
        self._stream.write(self._header)
        self._header = b""


def is_stream(path: str) -> bool:
    return (
        path == STANDARD
        or path.startswith(_DESCRIPTORS)
        or (os.path.exists(path) and not os.path.isfile(path))
    )


def check_writable(path: str) -> None:
    folder = os.path.dirname(os.path.realpath(path))
    if not path or os.path.isdir(path) or path.endswith("/"):
        raise EinsumError(f"cannot write {path!r}: it is a folder; name a file")
    if is_stream(path):
        return
    if not os.path.isdir(folder):
        raise EinsumError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise EinsumError(f"cannot write {path}: permission denied")


@contextmanager
def written(path: str) -> Iterator[str]:
    """The path to write a whole file to, such as a report or a picture."""
    check_writable(path)
    if is_stream(path):
        yield "/dev/stdout" if path == STANDARD else path
    else:
        with replacing(path) as partial:
            yield partial


def _parts(name: str) -> tuple[str, str, str]:
    """The path, and for a member its format and name. A file that exists is known by its content."""
    for path, member, block in readings(name):
        if block is None and name != STANDARD and not is_stream(path) and os.path.isfile(path):
            kind = container_at(path)
            if kind and member:
                return path, kind, member
            if kind:
                raise EinsumError(f"{path} holds named arrays; name the one to write, as in {path}:result")
            if member is None:
                return path, "", ""
    match = _MEMBER.fullmatch(name)
    if match and match[3]:
        return match[1], SUFFIXES[match[2].lower()], match[3]
    if match and (match[3] is not None or SUFFIXES[match[2].lower()] != "npz"):
        raise EinsumError(f"name the array to write in {match[1]}, as in {match[1]}:result")
    return name, "", ""


class Destination:
    def __init__(self, text: str | None) -> None:
        """With no name, a terminal gets a summary and anything else the array."""
        self.summary = text is None and sys.stdout.isatty()
        self.name = STANDARD if text is None else text
        self.path, self.kind, self.member = _parts(self.name)
        if self.path != STANDARD:
            check_writable(self.path)
        self.stream = is_stream(self.path)
        self.folder = None if self.stream else os.path.dirname(os.path.realpath(self.path))

    def check(self, operand: Operand) -> None:
        """Refuse now what would be refused after the work."""
        if self.kind in ("hdf5", "safetensors"):
            import_module(f"{__package__}.{self.kind}").check_target(self.path, self.member, operand.dtype)

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in _NO_ROOM:
                raise OSError(error.errno, error.strerror, f"cannot write {self.name}") from error
            raise

    @contextmanager
    def receiving(self, operand: Operand, workspace: Workspace, seekable: bool) -> Iterator[Sink]:
        """A sink for the result, delivered if the block ends well. A seekable one is a `FileArray`."""
        self.check(operand)
        with self._named_errors():
            if self.summary or self.member or (self.stream and seekable):
                file = FileArray.create(workspace.path(), operand)
                yield file
                self.deliver(file)
            elif self.stream:
                with self._opened(operand) as sink:
                    yield sink
            else:
                with replacing(self.path) as partial:
                    yield FileArray.create(partial, operand)

    def deliver(self, file: FileArray) -> None:
        """From a finished temporary file, which may be gone afterwards."""
        with self._named_errors():
            if self.summary:
                from ..summary import print_summary

                print_summary(file)
            elif self.stream:
                with self._opened(file.operand) as sink:
                    copy(file, sink)
            elif self.member:
                # Another process may be adding a member of its own.
                with locked(self.folder or "."), replacing(self.path) as partial:
                    old = self.path if os.path.exists(self.path) else None
                    import_module(f"{__package__}.{self.kind}").write(old, partial, self.member, file)
            else:
                with replacing(self.path) as partial:
                    shutil.move(file.path, partial)

    @contextmanager
    def _opened(self, operand: Operand) -> Iterator[_Stream]:
        standard = self.path == STANDARD
        stream = open(1 if standard else self.path, "ab", closefd=not standard)  # noqa: SIM115
        sink = _Stream(stream, operand)
        # After a failure the stream is left open: closing would wait for a thread that a full pipe blocks.
        yield sink
        sink.begin()
        stream.close()
