"""Results for members and blocks, held back while more jobs for their file wait, to rewrite it just once."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

from ...planner.errors import EinsumError
from ...planner.ir.network import Operand
from ...runtime.arrays.file_array import FileArray
from ...runtime.arrays.formats.containers import container_at, module_of
from ...runtime.arrays.workspace import Workspace
from ...runtime.commits import transaction
from ..files.names import longer_members, resolve
from ..files.outputs import Destination, deliver_together
from ..files.targets import Claims, OutputTarget
from .batch_lines import files_named

Reply = dict[str, Any]


class HeldResults(ExitStack):
    """Results that wait to be written into their files together.

    Until then the files stay as they were, and later jobs may read their other members.
    """

    def __init__(self) -> None:
        super().__init__()
        self.files: dict[str, list[tuple[Destination, FileArray, Reply]]] = {}  # by real path
        self._workspaces: dict[str | None, Workspace] = {}  # by folder
        self._claims = Claims()
        self._delivered: set[int] = set()  # line numbers

    def __len__(self) -> int:
        return sum(map(len, self.files.values()))

    def add(self, destination: Destination, result: Operand, reply: Reply) -> FileArray:
        """Create the file for a job's result, which is delivered if its reply is still ok by then."""
        if destination.folder not in self._workspaces:
            self._workspaces[destination.folder] = self.enter_context(Workspace(destination.folder))
        with destination.named_errors():
            file = FileArray.create(self._workspaces[destination.folder].path(), result)
        self.files.setdefault(os.path.realpath(destination.path), []).append((destination, file, reply))
        self._claims.add(destination.target)
        return file

    def is_read_by(self, inputs: Iterable[str]) -> bool:
        """Return whether one of these inputs may be another array once the results are in place."""
        return any(
            self._is_read_by(text) for text in inputs if not self.files.keys().isdisjoint(files_named([text]))
        )

    def _is_read_by(self, text: str) -> bool:
        name = resolve(text)
        kind = name and container_at(name.path)
        if not (name and name.member and kind):
            return True
        members = [name.member, name.member.removesuffix(".npy"), *(x for x, _ in longer_members(name))]
        try:
            if kind == "hdf5":
                if not module_of(kind).stands_alone(name.path, name.member):
                    return True
                members += _coordinates_named(name.path, name.member)
            return any(self._claims.clash(OutputTarget(name.path, kind, member)) for member in members)
        except EinsumError:  # what it lacks may be on its way
            return True

    def is_changed_by(self, output: str) -> bool:
        """Return whether a job with this output must come after the results are in place."""
        if self.files.keys().isdisjoint(files_named([output])):
            return False
        try:
            target = Destination(output).target
        except EinsumError:
            return True
        if output.endswith("]") and not target.block:  # it may mean a block of what is held
            return True
        return self._claims.clash(target) is not None

    def deliver(self) -> Iterator[tuple[Reply, Exception]]:
        """Deliver the results, and yield the jobs that failed. One job's fault does not fail the others."""
        for entries in self.files.values():
            if done := [x for x in entries if x[2]["ok"]]:
                yield from self._deliver(done)

    def _deliver(
        self, entries: list[tuple[Destination, FileArray, Reply]]
    ) -> Iterator[tuple[Reply, Exception]]:
        """Deliver results to one file. After a failure it tries each half, as a try may copy the file."""
        try:
            with transaction():
                deliver_together([(destination, file) for destination, file, _ in entries])
                self._delivered.update(reply["line"] for _, _, reply in entries)
        except Exception as error:
            if len(entries) == 1:
                yield entries[0][2], error
            else:
                yield from self._deliver(entries[: len(entries) // 2])
                yield from self._deliver(entries[len(entries) // 2 :])

    def undelivered(self) -> list[Reply]:
        """Return the replies of the jobs that have not failed, and whose results are not in place."""
        replies = (reply for entries in self.files.values() for _, _, reply in entries)
        return [x for x in replies if x["ok"] and x["line"] not in self._delivered]


def _coordinates_named(path: str, member: str) -> list[str]:
    """Return where a dataset's auxiliary coordinates may be, since a job that reads it reads those too."""
    from ...runtime.arrays.formats.auxiliary import names_in, places_of
    from ...runtime.arrays.metadata import ROLES

    attributes = module_of("hdf5").metadata_of(path, member, ()).attributes
    return [x for role in ROLES for name in names_in(attributes, role) for x in places_of(name, member)]
