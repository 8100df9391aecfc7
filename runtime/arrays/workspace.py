"""A folder for a job's temporary arrays, made only if there are any."""

import os
from itertools import count

from ...planner.ir.network import Operand
from ..folders import remove_temporary, require_disk, temporary_folder
from .file_array import FileArray


class Workspace:
    """The `Store` of a job that has no checkpoint. Its folder is removed when the `with` block ends."""

    def __init__(self, parent: str | None = None) -> None:
        """Keep the folder in `parent`, or by default in TMPDIR.

        Jobs give their output's folder, which has room for arrays and which a cluster's workers can see.
        """
        self._parent, self._folder, self._numbers = parent, "", count()

    def path(self) -> str:
        """Return the path for a new temporary file."""
        if not self._folder:
            self._folder = temporary_folder(self._parent)
        return os.path.join(self._folder, f"{next(self._numbers)}.npy")

    def require_room(self, size: int) -> None:
        if size:
            require_disk(os.path.dirname(os.path.dirname(self.path())), size)

    def stage_file(self, number: int, operand: Operand) -> FileArray:
        return FileArray.create(self.path(), operand)

    def progress(self, number: int) -> None:
        return None

    def release(self, file: FileArray) -> None:
        os.unlink(file.path)

    def __enter__(self) -> "Workspace":
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            remove_temporary(self._folder)
