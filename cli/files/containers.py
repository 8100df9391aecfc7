"""Knows a file of several arrays by its content, whatever it is called."""

import os
from typing import IO

from .npy import MAGIC

# The formats that are read, each by the module of that name, with the suffixes that a new file is known by.
SUFFIXES = {
    ".npz": "npz",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".safetensors": "safetensors",
    ".safetensors.index.json": "shards",
}

# Formats that are known only so that they are named, and not replaced: their first bytes, and the way out.
FOREIGN = {
    "a classic netCDF file": ((b"CDF\x01", b"CDF\x02", b"CDF\x05"), "convert it with `nccopy -k nc4`"),
    "a MATLAB 5 file": ((b"MATLAB 5.0 MAT-file",), "save it with -v7.3"),
    "an HDF4 file": ((b"\x0e\x03\x13\x01",), "convert it with h4toh5"),
    "a GGUF file": ((b"GGUF",), "save its tensors as safetensors"),
    "a FITS file": ((b"SIMPLE  =",), "save its arrays with numpy.savez"),
    "a Parquet or Arrow file": ((b"PAR1", b"ARROW1"), "save its columns with numpy.savez"),
    # The pickle of the number that torch.save began with before it wrote zip archives.
    "a pickle from torch.save": (
        (b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19",),
        "save its tensors as safetensors",
    ),
}

ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")  # of a first entry, and of an archive with none
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_LEAST_USER_BLOCK = 512  # bytes; a larger one is a power of two
_HEAD_BYTES = 4096  # one page, which holds every mark at a file's start
_INDEX_HEAD_BYTES = 1 << 20  # an index's metadata, which may stand before its map, is far shorter


def kind_by_suffix(path: str) -> str | None:
    return next((kind for suffix, kind in SUFFIXES.items() if path.lower().endswith(suffix)), None)


def kind_by_start(head: bytes) -> str | None:
    """As far as the first bytes tell, which is all that a pipe shows."""
    if head.startswith(ZIP_STARTS):
        return "npz"
    if head.startswith((_HDF5_SIGNATURE, b"MATLAB 7")):
        return "hdf5"
    if head[4:9] == b"\0\0\0\0{":  # a header's length in 8 bytes, far below 2^32, and then its JSON
        return "safetensors"
    return None


def kind_of(file: IO[bytes], path: str) -> str | None:
    """A value of SUFFIXES or a key of FOREIGN, for a regular file of several arrays."""
    descriptor = file.fileno()
    head = os.pread(descriptor, _HEAD_BYTES, 0)
    if not head or head.startswith(MAGIC):
        return None
    if kind := kind_by_start(head):
        return kind
    if _has_user_block(descriptor):
        return "hdf5"
    for kind, (starts, _) in FOREIGN.items():
        if head.startswith(starts):
            return kind
    is_json = head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")
    if is_json and b'"weight_map"' in os.pread(descriptor, _INDEX_HEAD_BYTES, 0):
        return "shards"
    # What is left may be damaged, and then its suffix says whose error to give.
    kind = kind_by_suffix(path)
    if kind == "npz":
        from zipfile import is_zipfile

        return kind if is_zipfile(path) else None
    return kind


def _has_user_block(descriptor: int) -> bool:
    """Whether HDF5's signature follows a block of someone else's bytes, as in MATLAB 7.3."""
    size, offset = os.fstat(descriptor).st_size, _LEAST_USER_BLOCK
    while offset < size:
        if os.pread(descriptor, len(_HDF5_SIGNATURE), offset) == _HDF5_SIGNATURE:
            return True
        offset *= 2
    return False
