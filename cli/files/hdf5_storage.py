"""Where a dataset's bytes are: in which files, behind which filters, and in what chunks."""

import os
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any

from ...planner.errors import EinsumError
from ...runtime.dataset_array import filters_of
from ...runtime.tiles import ChunkStarts, regular_starts
from ..errors import optional
from .hdf5_links import MOST_LINKS, Walk, locate, opened, shown_name, stored_name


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
        settings, left = dataset.id.get_create_plist(), dataset.size * dataset.id.get_type().get_size()
        folder = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        for i in range(settings.get_external_count()):
            target, offset, room = settings.get_external(i)
            used = min(left, room)
            if not used:
                continue
            left -= used
            path = os.path.join(os.getcwd(), folder, os.fsdecode(target))
            if not os.path.isfile(path):
                raise EinsumError(f"{self._name} keeps its data in {path}, which is missing")
            if self.files.setdefault(path, os.stat(path)).st_size < offset + used:
                raise EinsumError(f"{self._name} keeps its data in {path}, which is truncated")

    def _survey_sources(self, dataset: Any, depth: int) -> ChunkStarts | None:
        if depth > MOST_LINKS:
            raise EinsumError(f"{self._name} is a virtual dataset that is its own source")
        settings = dataset.id.get_create_plist()
        starts: list[set[int]] = [{0} for _ in dataset.shape]
        compressed = False
        for i in range(settings.get_virtual_count()):
            region = settings.get_virtual_vspace(i)
            if not _is_unlimited(region) and not region.get_select_npoints():
                continue
            names = _text(settings.get_virtual_filename, i), _text(settings.get_virtual_dsetname, i)
            taken = settings.get_virtual_srcspace(i)
            for target, member in _numbered(names, region, dataset.shape):
                with Walk(self._name) as walk:
                    source = self._source(dataset, target, member, walk)
                    if not _holds(source.shape, taken, region):
                        raise EinsumError(
                            f"{self._name} is a virtual dataset, and its source {target}:{member} has "
                            "another shape than it was mapped with"
                        )
                    if source_starts := self._survey(source, depth + 1):
                        compressed = True
                        for axis, found in _mapped_starts(source_starts, source.shape, taken, region):
                            starts[axis].update(x for x in found if x < dataset.shape[axis])
        return tuple(map(sorted, starts)) if compressed else None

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


def _text(get_name: Callable[[int], str], mapping: int) -> str:
    try:
        return get_name(mapping)
    except UnicodeDecodeError as error:  # h5py has no call that gives these names as bytes
        return shown_name(error.object)


def _unlimited_axis(selection: Any) -> int | None:
    spaces = optional("h5py", "hdf5").h5s
    if selection.get_select_type() != spaces.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return None
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return next((axis for axis, x in enumerate(zip(counts, blocks)) if spaces.UNLIMITED in x), None)


def _is_unlimited(selection: Any) -> bool:
    return _unlimited_axis(selection) is not None


def _is_all(selection: Any) -> bool:
    return bool(selection.get_select_type() == optional("h5py", "hdf5").h5s.SEL_ALL)


def _numbered(names: tuple[str, str], region: Any, shape: tuple[int, ...]) -> Iterator[list[str]]:
    """A mapping's files and datasets. `%b` in a name is the number of each block, and `%%` is `%`."""
    split_names = [name.split("%%") for name in names]
    count, axis = 1, _unlimited_axis(region)
    if axis is not None and any("%b" in part for parts in split_names for part in parts):
        starts, strides, _, _ = region.get_regular_hyperslab()
        count = len(range(starts[axis], shape[axis], strides[axis]))
    for block in range(count):
        yield ["%".join(part.replace("%b", str(block)) for part in parts) for parts in split_names]


def _holds(shape: tuple[int, ...], taken: Any, region: Any) -> bool:
    """Whether a source has the elements that are taken from it. An unlimited mapping takes what there is."""
    if _is_unlimited(region):
        return True
    if _is_all(taken):
        return bool(prod(shape) == region.get_select_npoints())
    _, last = taken.get_select_bounds()
    return len(last) == len(shape) and all(index < size for index, size in zip(last, shape))


def _mapped_starts(
    starts: ChunkStarts, shape: tuple[int, ...], taken: Any, region: Any
) -> Iterator[tuple[int, Iterable[int]]]:
    """Axes of a virtual dataset, each with indices at which a source's chunks start there."""
    if _is_unlimited(region):  # its frames come first, and the axes of a frame are the source's last
        yield from zip(reversed(range(len(region.shape))), reversed(starts))
        return
    first, last = region.get_select_bounds()
    yield from ((axis, [index]) for axis, index in enumerate(first))
    source_first, source_last = (
        ([0] * len(shape), [size - 1 for size in shape]) if _is_all(taken) else taken.get_select_bounds()
    )
    # Elements are mapped in C order, so the axes that are longer than 1 pair up.
    axes = [axis for axis in range(len(first)) if last[axis] > first[axis]]
    source_axes = [axis for axis in range(len(shape)) if source_last[axis] > source_first[axis]]
    for axis, source_axis in zip(axes, source_axes):
        low, high = source_first[source_axis], source_last[source_axis]
        stretch = (last[axis] - first[axis]) / (high - low)  # 1, unless either side has a step
        inside = (start for start in starts[source_axis] if low < start <= high)
        yield axis, [first[axis] + round((start - low) * stretch) for start in inside]
