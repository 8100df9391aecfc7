"""Parses an output's name, and checks that writing to it destroys nothing.

A file is written in the format that its suffix names, or not at all. No output may replace a container, or
overlap another output of the same command.
"""

import os
import re
import stat
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ...planner.errors import EinsumError
from ...runtime.arrays.formats.containers import (
    FORMATS,
    SUFFIXES,
    WITH_PATHS,
    container_at,
    module_of,
    path_parts,
)
from ...runtime.arrays.formats.npy import holds_several, is_npy
from .names import STANDARD, readings

# The text formats that a file of each suffix may hold. The first is written if no --format is given.
_TEXT = {
    "csv": ("csv",),
    "tsv": ("tsv",),
    "txt": ("text", "csv", "json"),
    **dict.fromkeys(("json", "jsonl", "ndjson"), ("json",)),
}
# Formats that no array is written in as a whole file. Those of named arrays need a member's name.
_OTHERS = frozenset(
    {
        *("npz", "h5", "hdf5", "safetensors"),
        *("nc", "nc3", "nc4", "cdf", "netcdf", "hdf", "h4", "hdf4", "he5", "h5ad", "nxs", "zarr", "n5"),
        *("mat", "jld", "jld2", "rds", "rda", "rdata", "sav", "dta", "mtx", "grib", "grib2", "grb", "grb2"),
        *("fits", "fit", "fts", "asdf", "nii", "dcm", "mrc", "nrrd", "vtk", "vti", "vtu", "root"),
        *("pt", "pth", "ckpt", "gguf", "ggml", "onnx", "pb", "tflite", "keras", "msgpack", "tfrecord"),
        *("pkl", "pickle", "joblib", "bin", "raw"),
        *("parquet", "pq", "arrow", "feather", "orc", "avro", "db", "sqlite", "xls", "xlsx", "ods"),
        *("yaml", "yml", "toml", "xml", "html", "htm", "md", "tex"),
        *("png", "jpg", "jpeg", "gif", "bmp", "tif", "tiff", "webp", "exr", "pgm", "ppm"),
        *("svg", "eps", "pdf", "wav", "flac", "mp3", "mp4"),
        *("zip", "gz", "bz2", "xz", "lzma", "lz4", "zst", "7z", "tar", "tgz"),
    }
)


def suffix_of(path: str) -> str:
    """Return a path's last suffix, in lower case and without its dot."""
    return os.path.splitext(path)[1][1:].lower()


def names_format(suffix: str) -> bool:
    """Return whether other programs expect something other than .npy bytes under a suffix."""
    return suffix in _TEXT or suffix in _OTHERS


def text_format_for(path: str, wanted: str | None) -> str | None:
    """Return the text format of an array that is written as a whole file, or None for .npy bytes.

    `wanted` is the --format, which decides where the suffix names no format.

    >>> text_format_for("r.CSV", None), text_format_for("r.out", "json"), text_format_for("r.npy", "csv")
    ('csv', 'json', None)
    """
    suffix = suffix_of(path)
    if suffix in _OTHERS:
        raise EinsumError(
            f"cannot write {path}: .{suffix} files are not written; name a .npy, .csv, .tsv, .txt or .json "
            "file, or a member of an .npz, .h5, .nc, .zarr or .safetensors file"
        )
    if suffix not in _TEXT:
        return None if suffix == "npy" else wanted
    if wanted and wanted not in _TEXT[suffix]:
        raise EinsumError(f"--format {wanted} and the suffix of {path} disagree; change one of them")
    return wanted or _TEXT[suffix][0]


def require_json_name(path: str | None) -> None:
    """Raise an error if JSON, such as a plan or a trace, would be written under another format's suffix."""
    suffix = suffix_of(path or "")
    if (suffix == "npy" or names_format(suffix)) and "json" not in _TEXT.get(suffix, ()):
        raise EinsumError(f"cannot write {path}: it would hold JSON, and not .{suffix}; name a .json file")


# These paths are streams, even where the shell has redirected them to a regular file.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
# A path, its suffix and any member, for the suffixes of files of named arrays: out.h5:/a.
_MEMBER = re.compile(rf"(.+?({'|'.join(map(re.escape, SUFFIXES))}))(?::(.*))?", re.IGNORECASE | re.DOTALL)

# Files that hold named arrays, but that only their own programs can create.
_NOT_CREATED = {
    **dict.fromkeys(("pt", "pth"), "torch"),
    "mat": "MATLAB",
    "gguf": "GGUF",
}
# The three parts of `_MEMBER`, for any suffix: out.mat:x.
_LIKE_A_MEMBER = re.compile(r"(.*\.([a-z]\w*)):(.*)", re.IGNORECASE | re.DOTALL)


class OutputTarget(NamedTuple):
    """A parsed output. `out.h5:/a` is OutputTarget("out.h5", "hdf5", "/a"); a whole file has only a path."""

    path: str
    kind: str = ""  # the file's format, as `containers` names it
    member: str = ""  # the array to add or replace; the file's others are kept
    block: str = ""  # what stood in brackets, if only that part of the array is replaced
    indices: tuple[range | int, ...] = ()  # the same, for each axis

    @property
    def array(self) -> str:
        return f"{self.path}:{self.member}" if self.member else self.path

    @property
    def is_whole_file(self) -> bool:
        return not (self.member or self.block)

    def __str__(self) -> str:
        return f"{self.array}[{self.block}]" if self.block else self.array


def is_stream(path: str) -> bool:
    """Return whether an output is written to directly, instead of being replaced by a new file."""
    return (
        path == STANDARD
        or path.startswith(_DESCRIPTORS)
        or (os.path.exists(path) and not os.path.isfile(path))
    )


def array_target(name: str) -> OutputTarget:
    """Parse an output that is a file or a member. An existing file goes by content, a new one by suffix."""
    _check_outside_stores(name)
    if target := _target_by_content(name) or _target_by_suffix(name):
        return target
    _check_creatable(name)
    return OutputTarget(name)


def _check_outside_stores(name: str) -> None:
    """Raise an error if a file could be taken for a chunk or the metadata of a store that it lies in."""
    if re.fullmatch(r"\d*", suffix_of(name)) or os.path.basename(name) == "zarr.json":
        for folder in Path(os.path.abspath(name)).parents:
            if folder.is_dir() and (kind := container_at(str(folder))):
                raise EinsumError(
                    f"cannot write {name}: {folder} is {FORMATS[kind].title}, which is not added to"
                )


def _target_by_content(name: str) -> OutputTarget | None:
    for path, member, block in readings(name):
        if block is None and os.path.isdir(path) and (kind := container_at(path)):
            raise EinsumError(
                f"{path} is {FORMATS[kind].title}, which is neither added to nor replaced; "
                "delete it, or name another output"
            )
        if block is None and name != STANDARD and not is_stream(path) and os.path.isfile(path):
            if kind := container_at(path):
                return _member_target(path, kind, member)
            if member is None and not path.lower().endswith(tuple(SUFFIXES)):
                return OutputTarget(path)
    return None


def _target_by_suffix(name: str) -> OutputTarget | None:
    match = _MEMBER.fullmatch(name)
    if not match:
        return None
    path, suffix, member = match.groups()
    kind = SUFFIXES[suffix.lower()]
    if member and os.path.isfile(path) and is_npy(path):
        raise EinsumError(
            f"{path} is a single .npy array, which can take no member; delete it, or name another output"
        )
    if kind == "zarr" and member is None:  # a store can be one array, at its root
        member = "/"
    if member or kind == "shards":
        return _member_target(path, kind, member)
    raise EinsumError(f"name the array to write in {path}, as in {path}:result")


def _check_creatable(name: str) -> None:
    """Raise an error if a name looks like a member that cannot be created."""
    match = _LIKE_A_MEMBER.fullmatch(name)
    if not match:
        return
    path, suffix, member = match.groups()
    if program := _NOT_CREATED.get(suffix.lower()):
        raise EinsumError(
            f"cannot write {name}: only {program}'s own tools can start such a file; "
            f"write HDF5 instead, as in {os.path.splitext(path)[0]}.h5:{member or 'result'}"
        )
    if names_format(suffix.lower()):
        raise EinsumError(
            f"cannot write {name}: only .npz, .h5, .nc, .zarr and .safetensors start with members"
        )


def _member_target(path: str, kind: str, member: str | None) -> OutputTarget:
    if not FORMATS[kind].suffixes:
        raise EinsumError(
            f"{path} is {FORMATS[kind].title}, which is neither added to nor replaced; name another output"
        )
    if kind == "shards":
        raise EinsumError(
            f"cannot write through {path}, a checkpoint's index; name a shard or another file, "
            f"as in out.safetensors:{member or 'result'}"
        )
    if not member:
        raise EinsumError(f"{path} holds named arrays; name the one to write, as in {path}:result")
    return OutputTarget(path, kind, member)


def misleading_name(path: str) -> str | None:
    """Return a warning if a .npy file's name looks like a block or a member, or else None."""
    name = os.path.basename(path)
    if ".npy[" in name and name.endswith("]"):
        return f"{path} is the whole name of a new file, since a block has integers and slices"
    if suffix_of(name) != "npy" and _LIKE_A_MEMBER.fullmatch(name):
        return (
            f"{path} is the whole name of a .npy file; only suffixes such as .npz and .h5 start with members"
        )
    return None


def check_access(path: str) -> None:
    """Raise an error if a path is a folder, lies in no folder, or may not be written."""
    folder = os.path.dirname(os.path.realpath(path))
    if not path or os.path.isdir(path) or path.endswith("/"):
        raise EinsumError(f"cannot write {path!r}: it is a folder; name a file")
    if is_stream(path):
        return
    # As typed too, since `realpath` takes nowhere/../x.h5 for x.h5, which would then seem to be new.
    for needed in (folder, os.path.dirname(path) or "."):
        if not os.path.isdir(needed):
            raise EinsumError(f"cannot write {path}: there is no folder {needed}")
    if not os.access(folder, os.W_OK) or (os.path.exists(path) and not os.access(path, os.W_OK)):
        raise EinsumError(f"cannot write {path}: permission denied")
    if os.path.exists(path):
        _check_folder_lets_replace(path, folder)


def _check_folder_lets_replace(path: str, folder: str) -> None:
    """Raise an error now if locking the folder, or the rename, would fail after the work."""
    if not os.access(folder, os.R_OK):
        raise EinsumError(f"cannot replace {path}: an unreadable folder cannot be locked; name a new file")
    status = os.stat(folder)
    if status.st_mode & stat.S_ISVTX and os.geteuid() not in (0, status.st_uid, os.stat(path).st_uid):
        raise EinsumError(f"cannot replace {path}: it is another user's, in a sticky folder; name a new file")


def check_replaceable(path: str) -> None:
    """Raise an error if replacing a whole file would lose a container or a file of several arrays."""
    if is_stream(path) or not os.path.isfile(path):
        return
    if container_at(path):
        raise EinsumError(f"{path} holds named arrays, which would be lost; name another output")
    if holds_several(path):
        raise EinsumError(f"{path} holds several arrays, which would be lost; name another output")


Route = tuple[Hashable, ...]  # the path to an array: its file, then any groups and member


class _TargetIndex:
    """The targets in one array, indexed by their first integer index, so that two rows are never compared."""

    def __init__(self) -> None:
        self._by_axis: dict[int | None, dict[int | None, list[OutputTarget]]] = {}  # and then by that integer

    def add(self, target: OutputTarget) -> None:
        axis, index = next(iter(_integers(target.indices).items()), (None, None))
        self._by_axis.setdefault(axis, {}).setdefault(index, []).append(target)

    def overlapping(self, indices: Sequence[range | int]) -> OutputTarget | None:
        """Return a target that overlaps a block, or None. Empty `indices` mean the whole array."""
        integers = _integers(indices)
        for axis, by_index in self._by_axis.items():
            near = by_index.get(integers[axis], []) if axis in integers else chain(*by_index.values())
            for other in near:
                if not any(map(_are_disjoint, other.indices, indices)):
                    return other
        return None


def _integers(indices: Sequence[range | int]) -> dict[int | None, int | None]:
    """Return the integer indices by their axis."""
    return {axis: x for axis, x in enumerate(indices) if isinstance(x, int)}


class Claims:
    """A set of targets that finds overlaps. In HDF5, /a clashes with /a/b, since /a must be a group."""

    def __init__(self) -> None:
        self._at: dict[Route, _TargetIndex] = {}
        self._under: dict[Route, OutputTarget] = {}  # for each prefix of a route, one target below it

    def add(self, target: OutputTarget) -> None:
        for route in _routes(target):
            self._at.setdefault(route, _TargetIndex()).add(target)
            for length in range(1, len(route)):
                self._under.setdefault(route[:length], target)

    def clash(self, target: OutputTarget) -> OutputTarget | None:
        """Return a target that equals this one, contains it or lies within it, or None."""
        for route in _routes(target):
            for length in range(1, len(route) + 1):
                indices = target.indices if length == len(route) else ()
                if (sharing := self._at.get(route[:length])) and (found := sharing.overlapping(indices)):
                    return found
            in_file = self._under.get(route[:1])
            other_format = in_file if in_file and in_file.kind != target.kind else None
            if found := self._under.get(route) or other_format:
                return found
        return None


def check_apart(targets: Iterable[OutputTarget]) -> None:
    """Raise an error if one output of a command would destroy another. A pipe takes any number."""
    claims = Claims()
    for target in (x for x in targets if not is_stream(x.path)):
        if earlier := claims.clash(target):
            raise EinsumError(
                f"{earlier} and {target} are the same output, or one holds the other; give each its own"
            )
        claims.add(target)


def _routes(target: OutputTarget) -> list[Route]:
    file = _file_key(target.path)
    if target.kind not in WITH_PATHS:
        return [(file, target.member) if target.kind else (file,)]
    as_typed = (file, *path_parts(target.member))
    if target.kind != "hdf5" or not os.path.exists(target.path):
        return [as_typed]
    return [as_typed, (file, *module_of("hdf5").route_to(target.path, target.member))]  # by any link


def _file_key(path: str) -> Hashable:
    """Return a key that is equal for all names of a file, whether or not it exists."""
    real = os.path.realpath(path)
    return (os.stat(real).st_dev, os.stat(real).st_ino) if os.path.exists(real) else real


def _are_disjoint(*picks: range | int) -> bool:
    shorter, longer = sorted((x if isinstance(x, range) else range(x, x + 1) for x in picks), key=len)
    return not any(index in longer for index in shorter)
