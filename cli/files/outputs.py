"""Delivers results. A file appears whole or not at all, and a pipe or a device is written to directly."""

import errno
import os
import shutil
import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import IO

from ...planner.dtypes import is_complex
from ...planner.errors import EinsumError
from ...planner.ir.network import Operand
from ...planner.memory.stage import Box
from ...runtime.arrays.blocks import Bytes, Sink, copy
from ...runtime.arrays.file_array import FileArray, identity_at, npy_header
from ...runtime.arrays.formats.containers import WITH_DIMENSIONS, module_of
from ...runtime.arrays.metadata import Metadata
from ...runtime.arrays.workspace import Workspace
from ...runtime.folders import (
    copy_access,
    create_empty,
    locked,
    make_ready,
    partial_file,
    put_in_place,
    replacing,
)
from ..display.progress import note
from .names import STANDARD
from .origins import FileMember, FileVersion, Origin, ReadVersions
from .targets import (
    OutputTarget,
    array_target,
    check_access,
    check_apart,
    check_replaceable,
    is_stream,
    misleading_name,
    text_format_for,
)

# What a full or failing disk raises. These are reported under the output's name, not a temporary file's.
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


class _StreamSink:
    """A sink that writes .npy bytes to something that cannot seek, so its boxes must come in order."""

    sequential = True

    def __init__(self, stream: IO[bytes], operand: Operand, stored: Operand) -> None:
        """Wrap a stream. The header describes `stored`, which may merge some of the operand's axes."""
        self.operand = operand
        self._stream = stream
        self._header = npy_header(stored)  # empty once it is written

    def write(self, box: Box, raw: Bytes) -> None:
        self.begin()
        self._stream.write(raw.data)

    def begin(self) -> None:
        """Write the header, once. It is delayed so that a job that fails early writes nothing."""
        self._stream.write(self._header)
        self._header = b""


def _with_header(file: FileArray, operand: Operand, workspace: Workspace) -> FileArray:
    """Give a temporary file another shape. Its elements are copied only if the new header does not fit."""
    header, reshaped = npy_header(operand, file.offset), file.reshaped(operand.shape)
    if len(header) > file.offset:
        moved = FileArray.create(workspace.path(), operand)
        copy(reshaped, moved)
        return moved
    with open(file.path, "r+b") as stream:
        stream.write(header)
    return reshaped


def check_writable(*paths: str | None) -> None:
    """Check, before any work, that a command can write its reports and pictures to these paths."""
    named = [path for path in paths if path]
    for path in named:
        check_access(path)
        check_replaceable(path)
    check_apart(map(OutputTarget, named))


@contextmanager
def written(path: str) -> Iterator[str]:
    """Yield the path to write a whole file to, such as a report or a picture, which appears atomically."""
    check_writable(path)
    if is_stream(path):
        yield "/dev/stdout" if path == STANDARD else path
    else:
        with replacing(path) as partial:
            yield partial


def target_of(name: str) -> OutputTarget:
    """Return the file, member or block that an output's name stands for."""
    if name.endswith(".zarr/"):  # a store is a folder
        name = name.removesuffix("/")
    if not name.endswith("]"):
        return array_target(name)
    from .updates import block_target

    return block_target(name) or array_target(name)


class Destination:
    """The place that one array goes to: a file, a member or a block of one, a stream, or a terminal summary.

        destination = Destination("out.h5:/a")  # refuses a name that cannot be written, before any work
        with Workspace(destination.folder) as workspace:
            with destination.receiving(operand, workspace, seekable=False) as sink:
                copy(source, sink)

    The member appears if the inner block raises no error. `deliver` takes an array that is already in a file.
    """

    # The shape to store, if it is not the array's own. In C order, merging axes changes only the header.
    shape: tuple[int, ...] | None = None
    dtype: str | None = None  # the dtype that a member keeps, if the array is an update of it
    metadata = Metadata()  # the dimensions and attributes to store with a member

    def __init__(
        self, text: str | OutputTarget | None, text_format: str | None = None, label: str | None = None
    ) -> None:
        """Parse and check an output's name. With none, a terminal gets a summary, and a pipe gets the array.

        `text_format` applies if the suffix names no format.
        `label` tells the array from others on the same stream.
        """
        self.summary = text is None and text_format is None and sys.stdout.isatty()
        self.name = STANDARD if text is None else str(text)  # as typed, for messages
        self.target = text if isinstance(text, OutputTarget) else target_of(self.name)
        self.path, self.label = self.target.path, label
        if self.path != STANDARD:
            check_access(self.path)
        if self.target.is_whole_file:
            check_replaceable(self.path)
        self.text_format = text_format_for(self.path, text_format) if self.target.is_whole_file else None
        self.stream = is_stream(self.path)
        # Temporary files go in this folder, so that a rename can make one of them the output.
        self.folder = None if self.stream else os.path.dirname(os.path.realpath(self.path))
        self._reads = ReadVersions()

    def guard(self, reads: ReadVersions) -> None:
        """Track the files that a job is about to read, so that no other process's update is lost.

        If the job reads this file, delivery is refused where another process has since written the target.
        """
        self._reads = reads
        if not self.target.is_whole_file:
            reads.rewritten.add(os.path.realpath(self.path))

    def outdated_read(self) -> FileVersion | None:
        """Return the version of the file that the job read, if the file has changed since."""
        version = self._reads.versions.get(os.path.realpath(self.path))
        return None if version is None or version.is_at(self.path) else version

    def check(self, operand: Operand) -> None:
        """Raise now any error that delivering such an array would raise after the work."""
        if self.target.block:
            operand = self._array_around(self._stored(operand))
        if self.target.member:
            self._check_member(operand.dtype)

    def _check_member(self, result_dtype: str) -> None:
        from .quantized import require_unscaled_target

        module, dtype = module_of(self.target.kind), self.dtype or result_dtype
        if is_complex(result_dtype) and not is_complex(dtype):
            raise EinsumError(f"{self.name} holds {dtype}, and its update is complex; give --out-dtype")
        module.check_target(self.path, self.target.member, dtype)
        if self.target.kind in WITH_DIMENSIONS and not self.target.block:
            module.check_metadata(self.path, self.target.member, dtype, self.metadata)
        require_unscaled_target(self.target)

    def _array_around(self, result: Operand) -> Operand:
        """Check a result against its target block, and return the whole array that will be stored.

        A member may have any name. So if the result has another shape than the block, the brackets are taken
        as part of a new member's name.
        """
        from .updates import block_of

        part = block_of(self.target)
        if self.target.member and result.shape != part.shape:
            self.target = array_target(self.name)
            return result
        part.check(result)
        if any(self.metadata.dimensions):
            from .dimensions import require_same_axes

            member = FileMember(self.path, self.target.kind, self.target.member, part.array)
            require_same_axes(self.metadata, Origin((member,), block=self.target.block), self.name)
        return part.array

    def _stored(self, operand: Operand) -> Operand:
        return operand if self.shape is None else operand._replace(shape=self.shape)

    @contextmanager
    def named_errors(self) -> Iterator[None]:
        """Report a full or failing disk under this output's name."""
        try:
            yield
        except OSError as error:
            if error.errno in _DISK_ERRORS:
                raise OSError(error.errno, error.strerror, f"cannot write {self.name}") from error
            raise

    @contextmanager
    def receiving(self, operand: Operand, workspace: Workspace, seekable: bool) -> Iterator[Sink]:
        """Yield a sink for the result, and deliver it on success. A seekable one is a `FileArray`."""
        self.check(operand)
        with self.named_errors():
            is_plain_npy = self.target.is_whole_file and not (self.summary or self.text_format)
            if not is_plain_npy or (self.stream and seekable):
                file = FileArray.create(workspace.path(), self._stored(operand))
                yield file.reshaped(operand.shape)
                self.deliver(file)
            elif self.stream:
                with self._opened(operand) as sink:
                    yield sink
            else:
                with self._replacing() as partial:
                    yield FileArray.create(partial, self._stored(operand)).reshaped(operand.shape)

    def deliver(self, file: FileArray) -> None:
        """Deliver a finished temporary file, which may be gone afterwards."""
        deliver_together([(self, file)])

    def as_stored(self, file: FileArray, workspace: Workspace) -> FileArray:
        """Return a result with the dtype, shape and metadata that it is stored with."""
        if self.dtype and self.dtype != file.operand.dtype:
            from .updates import rounded_copy

            file = rounded_copy(file, self.dtype, self.name, workspace)
        if self.shape not in (None, file.operand.shape):
            file = _with_header(file, self._stored(file.operand), workspace)
        return replace(file, metadata=self.metadata)

    def send(self, file: FileArray) -> None:
        """Write a result to this destination's stream."""
        if self.summary:
            from ..display.summary import print_summary

            print_summary(file, self.label)
        elif self.text_format:
            self._write_text(file, 1 if self.path == STANDARD else self.path, self.label)
        else:
            with self._opened(file.operand) as sink:
                copy(file, sink)

    def write_whole(self, file: FileArray, new: str) -> None:
        """Write a result to `new`, the path that will replace this destination's file."""
        if self.text_format:
            self._write_text(file, new, None)
        else:
            create_empty(new)  # to learn this folder's group and ACL; the array may lie in another folder
            copy_access(new, file.path)
            shutil.move(file.path, new)

    def _write_text(self, file: FileArray, place: str | int, label: str | None) -> None:
        from ..display.numbers import as_text

        assert self.text_format
        with open(place, "a", encoding="utf-8", errors="backslashreplace", closefd=place != 1) as text:
            text.writelines(as_text(file, self.text_format, label))

    def warn_of_misleading_name(self) -> None:
        if self.target.member.endswith("]") and not self.target.block:
            note(f"{self.name} was written as a member of that whole name, and not as a block of an array")
        is_npy_file = self.target.is_whole_file and not (self.stream or self.text_format)
        if is_npy_file and (warning := misleading_name(self.path)):
            note(warning)

    @contextmanager
    def _replacing(self) -> Iterator[str]:
        path = os.path.realpath(self.path)
        with partial_file(path) as partial:
            yield partial
            make_ready(partial, path)
            with _exclusively({path: [self]}):
                put_in_place({path: partial})
        self.warn_of_misleading_name()

    @contextmanager
    def _opened(self, operand: Operand) -> Iterator[_StreamSink]:
        standard = self.path == STANDARD
        stream = open(1 if standard else self.path, "ab", closefd=not standard)  # noqa: SIM115
        sink = _StreamSink(stream, operand, self._stored(operand))
        # After a failure the stream is left open: closing would wait for a thread that a full pipe blocks.
        yield sink
        sink.begin()  # an array with no elements may have had no write
        stream.close()


def require_text_output(destinations: Collection[Destination], text_format: str | None) -> None:
    """Raise an error if --format is given but no output is text."""
    if text_format and not any(x.text_format for x in destinations):
        name = next(iter(destinations)).name
        raise EinsumError(f"--format writes text, but {name} names an array; leave one of the two out")


def deliver_together(deliveries: Sequence[tuple[Destination, FileArray]]) -> None:
    """Deliver several results, so that either all files are replaced or none is.

    Everything that can fail is done before the first file is replaced. A write to a stream cannot be undone,
    so streams are written once the files are ready.
    """
    by_file: dict[str, list[tuple[Destination, FileArray]]] = {}  # by its real path
    for destination, file in deliveries:
        if not destination.stream:
            by_file.setdefault(os.path.realpath(destination.path), []).append((destination, file))
    destinations = {path: [x for x, _ in own] for path, own in by_file.items()}
    # A new copy takes in the file's other arrays, so it is made under the locks.
    rewritten = [path for path, own in destinations.items() if not own[0].target.is_whole_file]
    streams = [(x, file) for x, file in deliveries if x.stream]
    with ExitStack() as stack:
        folders = {x.folder for x, _ in deliveries}
        workspaces = {folder: stack.enter_context(Workspace(folder)) for folder in folders}

        def contents_of(paths: Iterable[str]) -> dict[str, str]:
            return {x: _new_contents(by_file[x], workspaces[destinations[x][0].folder]) for x in paths}

        ready = contents_of(path for path, own in destinations.items() if own[0].target.is_whole_file)
        copied: dict[str, Hashable] = {}  # the identity of each file when its new copy was made
        if streams and rewritten:
            with _exclusively(destinations):
                copied = {x: _identity(x) for x in rewritten}
                ready |= contents_of(rewritten)
        for destination, file in streams:  # with no lock, since the reader may write to the same folder
            with destination.named_errors():
                destination.send(destination.as_stored(file, workspaces[None]))
        stack.enter_context(_exclusively(destinations))
        ready |= contents_of(x for x in rewritten if x not in copied or copied[x] != _identity(x))
        put_in_place({path: ready[path] for path in by_file})
    for destination, _ in deliveries:
        destination.warn_of_misleading_name()


def _identity(path: str) -> Hashable:
    return identity_at(path) if os.path.exists(path) else None


@contextmanager
def _exclusively(by_file: Mapping[str, Sequence[Destination]]) -> Iterator[None]:
    """Lock these files' folders, and raise an error if delivery would destroy another command's write."""
    shared = [
        path for path, own in by_file.items() if os.path.exists(path) or not own[0].target.is_whole_file
    ]
    with ExitStack() as stack:
        for folder in sorted(set(map(os.path.dirname, shared))):  # in one order, or two could deadlock
            stack.enter_context(locked(folder))
        for destinations in by_file.values():
            _check_again(destinations)
        yield


def _check_again(destinations: Sequence[Destination]) -> None:
    """Check the destinations in one file, since a long job gives others time to write there."""
    first = destinations[0]
    if first.target.is_whole_file:
        check_replaceable(first.path)
    outdated: dict[FileVersion, list[OutputTarget]] = {}
    for destination in destinations:
        if version := destination.outdated_read():
            outdated.setdefault(version, []).append(destination.target)
    for version, targets in outdated.items():
        from .updates import require_no_conflict

        with Workspace(first.folder) as workspace:
            require_no_conflict(targets, version, workspace)


def _new_contents(deliveries: Sequence[tuple[Destination, FileArray]], workspace: Workspace) -> str:
    """Build the new version of these deliveries' one file in the workspace, and return its path."""
    first = deliveries[0][0]
    with first.named_errors():
        changes = [(x.target, x.as_stored(file, workspace)) for x, file in deliveries]
        # The new copy is made in a folder because a library may make files of its own beside it, and cannot
        # make any once the folder is removed.
        new = workspace.path()
        if first.target.is_whole_file:
            ((_, file),) = changes
            first.write_whole(file, new)
        else:
            from .updates import rewrite

            rewrite(changes, new, workspace)
        make_ready(new, first.path)
    return new
