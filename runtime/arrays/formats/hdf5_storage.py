"""Where a dataset's bytes are: in which files, behind which filters, and in what chunks."""

import os
from collections.abc import Iterable
from typing import Any

from ....planner.errors import EinsumError
from ...extras import optional
from ..dataset_array import filters_of
from ..tiles import ChunkStarts, regular_starts
from .hdf5_links import MOST_LINKS, Walk, locate, opened, stored_name
from .hdf5_virtual import VirtualChunks, holds, mappings


class Storage:
    """What reading a dataset needs. All of it is checked here, since HDF5 would read a missing source of
    a virtual dataset as fill values, and a short raw file as zeros."""

    def __init__(self, dataset: Any, name: str) -> None:
        self._name = name
        self.files: dict[str, os.stat_result] = {}  # other than the dataset's own
        self.filters: set[int] = set()
        self.chunk_starts = self._survey(dataset, depth=0)

    def _survey(self, dataset: Any, depth: int) -> ChunkStarts | None:
        """Notes its files and filters, and returns its compressed chunks."""
        if dataset.is_virtual:
            return self._survey_sources(dataset, depth)
        self._note_raw_files(dataset)
        filters = filters_of(dataset)
        self.filters.update(filters)
        return regular_starts(dataset.shape, dataset.chunks) if filters else None

    def _note_raw_files(self, dataset: Any) -> None:
        """A dataset may keep its bytes in plain files, filling the room that it has in each in turn."""
        settings = dataset.id.get_create_plist()
        bytes_left = dataset.size * dataset.id.get_type().get_size()
        folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        for i in range(settings.get_external_count()):
            target, offset, room = settings.get_external(i)
            used = min(bytes_left, room)
            if not used:
                continue
            bytes_left -= used
            path = os.path.join(os.getcwd(), folder, os.fsdecode(target))
            if not os.path.isfile(path):
                raise EinsumError(f"{self._name} keeps its data in {path}, which is missing")
            if self.files.setdefault(path, os.stat(path)).st_size < offset + used:
                raise EinsumError(f"{self._name} keeps its data in {path}, which is truncated")

    def _survey_sources(self, dataset: Any, depth: int) -> ChunkStarts | None:
        if depth > MOST_LINKS:
            raise EinsumError(f"{self._name} is a virtual dataset that is its own source")
        chunks = VirtualChunks(dataset.shape)
        for target, member, taken, region in mappings(dataset):
            with Walk(self._name) as walk:
                source = self._source(dataset, target, member, walk)
                if not holds(source.shape, taken, region):
                    raise EinsumError(
                        f"{self._name} is a virtual dataset, and its source {target}:{member} has "
                        "another shape than it was mapped with"
                    )
                if source_starts := self._survey(source, depth + 1):
                    chunks.add(source_starts, source.shape, taken, region)
        return chunks.starts()

    def _source(self, dataset: Any, target: str, member: str, walk: Walk) -> Any:
        file = dataset.file
        if target != ".":  # which stands for the dataset's own file
            prefixes = os.environ.get("HDF5_VDS_PREFIX", "").split(":")
            prefixes.append(os.fsdecode(dataset.id.get_access_plist().get_virtual_prefix()))
            path = locate(target, file.filename, prefixes)
            if path is None:
                raise EinsumError(f"{self._name} is a virtual dataset, and its source {target} is missing")
            self.files.setdefault(path, os.stat(path))
            file = walk.enter_context(opened(path))
        source = walk.find(file, stored_name(member))
        if getattr(source, "shape", None) is None:
            raise EinsumError(f"{self._name} is a virtual dataset, and its source {target} has no {member}")
        for path, status in walk.files.items():
            self.files.setdefault(path, status)
        return source


def require_filters(filters: Iterable[int], name: str) -> None:
    is_available = optional("h5py", "hdf5").h5z.filter_avail
    for number in filters:
        if is_available(number):
            continue
        try:
            import hdf5plugin  # noqa: F401 - importing it registers its filters
        except ImportError:
            raise EinsumError(
                f"{name} is compressed with HDF5 filter {number}, which h5py lacks: pip install hdf5plugin"
            ) from None
        if not is_available(number):
            raise EinsumError(
                f"{name} is compressed with HDF5 filter {number}, which h5py and hdf5plugin lack; "
                "name its plugin's folder in HDF5_PLUGIN_PATH"
            )
