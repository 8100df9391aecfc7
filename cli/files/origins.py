"""Records what a job has read: the members behind each input, and the version of each file.

The members pass their metadata on to results. The versions let `updates.py` detect a lost update.
"""

import os
import shutil
import weakref
from collections.abc import Hashable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from ...planner.ir.network import Operand
from ...runtime.arrays.file_array import file_identity, identity_at
from ...runtime.arrays.formats.containers import WITH_PATHS, path_parts

if TYPE_CHECKING:
    from .targets import OutputTarget


class FileMember(NamedTuple):
    """An array in a container. For a sharded model, the path is that of the shard."""

    path: str
    kind: str  # the file's format, as `containers` names it
    name: str
    operand: Operand
    stored_dtype: str = ""  # of its stored numbers, if that is not the operand's

    def is_at(self, target: "OutputTarget") -> bool:
        """Return whether an output names this member."""
        if self.kind != target.kind or self._parts(self.name) != self._parts(target.member):
            return False
        return os.path.exists(target.path) and os.path.samefile(self.path, target.path)

    def _parts(self, name: str) -> list[str]:
        return path_parts(name) if self.kind in WITH_PATHS else [name]


class Origin(NamedTuple):
    """The members that an input was read from.

    `day*.nc:t[0]` has the member `t` of each file, is a stack, and has the block "0".
    """

    members: tuple[FileMember, ...] = ()  # none for a .npy array
    is_stack: bool = False
    block: str | None = None


# A process usually has 1,024 descriptors. Any change to a file that is not kept open counts as a conflict.
_MOST_KEPT_OPEN = 128


class _OpenFile:
    """A descriptor that keeps a file's contents readable after another file has taken its name."""

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)


# By identity, so that the thousands of jobs that a batch may hold for one file share a descriptor.
_open_files: weakref.WeakValueDictionary[Hashable, _OpenFile] = weakref.WeakValueDictionary()


class FileVersion(NamedTuple):
    """A file as a job first saw it."""

    status: os.stat_result
    kept: _OpenFile | None

    def is_at(self, path: str) -> bool:
        """Return whether the file at `path` is still this one, unchanged."""
        return os.path.exists(path) and identity_at(path) == file_identity(self.status)

    def copy_to(self, path: str) -> bool:
        """Copy this version to a path. Returns False if it is gone, as after a write in place."""
        if self.kept is None:
            return False
        with suppress(OSError):  # NFS forgets a file that another machine has replaced
            shutil.copyfile(f"/proc/self/fd/{self.kept.descriptor}", path)
            return _stamp(os.fstat(self.kept.descriptor)) == _stamp(self.status)
        return False


def _stamp(status: os.stat_result) -> Hashable:
    """Return a file's identity without its ctime, which changes when it loses its name."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


class ReadVersions:
    """The version of each file that a job has read, by its real path."""

    def __init__(self) -> None:
        self.versions: dict[str, FileVersion] = {}
        self.rewritten: set[str] = set()  # the files that get a member or a block, which are kept open

    def record(self, path: str, status: os.stat_result | None = None) -> None:
        """Record a file that is about to be opened, or that had `status` when it was opened."""
        path = os.path.realpath(path)
        if path in self.versions or not os.path.isfile(path):
            return
        status, kept = status or os.stat(path), None
        if path in self.rewritten:
            kept = _open_files.get(file_identity(status))
            if kept is None and len(_open_files) < _MOST_KEPT_OPEN:
                kept = _open_files[file_identity(status)] = _OpenFile(path)
        self.versions[path] = FileVersion(status, kept)
