"""The table of file formats, and the detection of a file's format by its content and not by its name.

A container is a file or a folder of named arrays. A format's `kind` is its key in `FORMATS`, and the module
of that name reads it. That module, and its library, are imported only once such a file is met.
"""

import os
from importlib import import_module
from types import ModuleType
from typing import IO, NamedTuple

from ....planner.errors import EinsumError
from ...reading import reading
from .npy import MAGIC


class Format(NamedTuple):
    """How a file format is recognised, and what can be done with it."""

    title: str  # for messages
    starts: tuple[bytes, ...] = ()  # its possible first bytes
    marks: tuple[str, ...] = ()  # if it is a folder, the files of which it holds at least one
    suffixes: tuple[str, ...] = ()  # that give a new file this format. With none, it is never written
    has_paths: bool = False  # whether a member's name is a path, whose first slash is optional
    has_dimensions: bool = False  # whether its arrays have named axes, coordinates and attributes
    advice: str = ""  # only if it is not read: how to get its arrays into a format that is


NETCDF_SUFFIXES = (".nc", ".nc4", ".cdf")  # a new HDF5 file with one of these is netCDF-4
_TORCH_BEFORE_ZIP = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # its magic number, pickled
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

FORMATS = {
    # The starts are those of a first entry, and of an archive with none.
    "npz": Format("an .npz archive", (b"PK\x03\x04", b"PK\x05\x06"), suffixes=(".npz",)),
    "hdf5": Format(
        "an HDF5 file",
        (_HDF5_SIGNATURE, b"MATLAB 7"),
        suffixes=(".h5", ".hdf5", *NETCDF_SUFFIXES),
        has_paths=True,
        has_dimensions=True,
    ),
    "safetensors": Format("a safetensors file", suffixes=(".safetensors",)),
    "shards": Format("a checkpoint's index", suffixes=(".safetensors.index.json",)),
    "netcdf3": Format(
        "a classic netCDF file", (b"CDF\x01", b"CDF\x02", b"CDF\x05"), has_paths=True, has_dimensions=True
    ),
    "zarr": Format(
        "a Zarr store",
        marks=("zarr.json", ".zarray", ".zgroup"),
        suffixes=(".zarr",),
        has_paths=True,
        has_dimensions=True,
    ),
    "torch_save": Format("a pickle from torch.save", (_TORCH_BEFORE_ZIP,)),
    "matlab5": Format("a MATLAB 5 file", (b"MATLAB 5.0 MAT-file",), has_paths=True),
    # Text has no mark, so a file of no other format is tried as a table. It is one array, and no container.
    "table": Format("a table of numbers"),
    # These are detected only to name them in an error, and to avoid overwriting them.
    "hdf4": Format("an HDF4 file", (b"\x0e\x03\x13\x01",), advice="convert it with h4toh5"),
    "gguf": Format("a GGUF file", (b"GGUF",), advice="save its tensors as safetensors"),
    "fits": Format("a FITS file", (b"SIMPLE  =",), advice="save its arrays with numpy.savez"),
    # Each of these two would pass for a table, with its headers for comments.
    "mtx": Format(
        "a Matrix Market file", (b"%%MatrixMarket",), advice="save the dense array with numpy.save"
    ),
    "octave": Format(
        "a file in Octave's own format", (b"# Created by Octave", b"Octave-1-"), advice="save it with -v7"
    ),
    "arrow": Format(
        "a Parquet or Arrow file", (b"PAR1", b"ARROW1"), advice="save its columns with numpy.savez"
    ),
}
SUFFIXES = {suffix: kind for kind, row in FORMATS.items() for suffix in row.suffixes}
WITH_PATHS = frozenset(kind for kind, row in FORMATS.items() if row.has_paths)
WITH_DIMENSIONS = frozenset(kind for kind, row in FORMATS.items() if row.has_dimensions)

_ZIP_NAME_LENGTH, _ZIP_NAME_AT = slice(26, 28), 30  # in an entry's header
_LEAST_USER_BLOCK = 512  # bytes; a larger one is a power of two
HEAD_BYTES = 4096  # one page, which holds every mark at a file's start
_INDEX_HEAD_BYTES = 1 << 20  # an index's metadata, which may stand before its map, is far shorter


def module_of(kind: str) -> ModuleType:
    """Import the module that reads and writes a format."""
    return import_module(f"{__package__}.{kind}")


def container_at(path: str) -> str | None:
    """Return the format of the container at a path, or None if there is none."""
    if os.path.isdir(path):
        marked = (kind for kind, row in FORMATS.items() for x in row.marks if os.path.isfile(f"{path}/{x}"))
        return next(marked, None)
    if not os.path.isfile(path):
        return None
    with reading(path), open(path, "rb", buffering=0) as file:
        return _kind_of(file, path)


def _kind_by_suffix(path: str) -> str | None:
    """Return the format that a regular file's suffix names. A folder's format does not count."""
    named = (kind for suffix, kind in SUFFIXES.items() if path.lower().endswith(suffix))
    return next((kind for kind in named if not FORMATS[kind].marks), None)


def kind_by_start(head: bytes) -> str | None:
    """Return the format that the first bytes show, or None. They are all that can be seen of a pipe."""
    if head[4:9] == b"\0\0\0\0{":  # a header's length in 8 bytes, far below 2^32, and then its JSON
        return "safetensors"
    kind = next((kind for kind, row in FORMATS.items() if head.startswith(row.starts)), None)
    if kind == "npz":  # torch.save writes a zip archive too
        length = int.from_bytes(head[_ZIP_NAME_LENGTH], "little")
        if head[_ZIP_NAME_AT : _ZIP_NAME_AT + length].endswith(b"/data.pkl"):
            return "torch_save"
    return kind


def _kind_of(file: IO[bytes], path: str) -> str | None:
    """Return a regular file's container format, or None."""
    descriptor = file.fileno()
    head = os.pread(descriptor, HEAD_BYTES, 0)
    if not head or head.startswith(MAGIC):
        return None
    kind = kind_by_start(head)
    if kind and not FORMATS[kind].advice:
        return kind
    if _has_user_block(descriptor):
        return "hdf5"
    if kind:
        return kind
    is_json = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")  # after any byte order mark and spaces
    if is_json and b'"weight_map"' in os.pread(descriptor, _INDEX_HEAD_BYTES, 0):
        return "shards"
    # Any other file may be a damaged container. Its suffix decides which reader reports the error.
    kind = _kind_by_suffix(path)
    if kind == "npz":
        from zipfile import is_zipfile

        return kind if is_zipfile(path) else None
    return kind


def _has_user_block(descriptor: int) -> bool:
    """Return whether HDF5's signature follows a block of another program's bytes, as in MATLAB 7.3."""
    size, offset = os.fstat(descriptor).st_size, _LEAST_USER_BLOCK
    while offset < size:
        if os.pread(descriptor, len(_HDF5_SIGNATURE), offset) == _HDF5_SIGNATURE:
            return True
        offset *= 2
    return False


def path_parts(member: str) -> list[str]:
    """Split a member's name into its groups and its own name. As in HDF5, `a//b` and `a/./b` mean `a/b`."""
    return [x for x in member.split("/") if x not in ("", ".")]


def groups_around(member: str) -> list[list[str]]:
    """Return the path of a member's own group, and then that of each group above it."""
    groups = path_parts(member)[:-1]
    return [groups[:depth] for depth in range(len(groups), -1, -1)]


def require_utf8(file: str, member: str) -> None:
    """Raise an error if a member's name cannot be encoded as UTF-8."""
    try:
        member.encode()
    except UnicodeEncodeError:
        raise EinsumError(
            f"{file} can only hold names in UTF-8, and {member!r} is not; choose another"
        ) from None
