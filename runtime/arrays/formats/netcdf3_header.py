"""Checks that a classic netCDF file holds all the data that its header promises.

netCDF's library reads what lies past the end of a truncated file as zeros, and does not tell where a variable
starts. So the header is walked here, by the grammar in netCDF's "File Format Specifications".
"""

import os
from math import prod
from typing import IO

from ....planner.errors import EinsumError
from ....planner.rounding import round_up
from ...reading import parsing

_WORD = 4  # bytes of a tag or a type. Names, attributes and variables are padded to a multiple of it
# By nc_type: byte, char, short, int, float and double, and in CDF-5 ubyte, ushort, uint, int64 and uint64.
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 4, 8, 1, 2, 4, 8, 8), start=1))
_LONGEST_LIST = 1 << 20  # dimensions, attributes or variables; a longer list is taken for damage


class _Header:
    """A reader of the header's fields, in their order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        version = file.read(_WORD)[-1]
        self._count_bytes = 8 if version == 5 else 4
        self._offset_bytes = 4 if version == 1 else 8

    def _number(self, size: int) -> int:
        data = self._file.read(size)
        if len(data) < size:
            raise ValueError("it ends within its header")
        return int.from_bytes(data, "big")

    def _count(self) -> int:
        return self._number(self._count_bytes)

    def _items(self) -> range:
        if (count := self._count()) > _LONGEST_LIST:
            raise ValueError(f"its header lists {count:,} items")
        return range(count)

    def _named_items(self) -> range:
        self._number(_WORD)  # the tag, which says what the list's place already does
        return self._items()

    def _skip_values(self, itemsize: int = 1) -> None:
        """Pass over a name, or an attribute's values."""
        self._file.seek(round_up(self._count() * itemsize, _WORD), os.SEEK_CUR)

    def _skip_attributes(self) -> None:
        for _ in self._named_items():
            self._skip_values()
            self._skip_values(_TYPE_BYTES[self._number(_WORD)])

    def data_end(self) -> int:
        """Return the offset just past the last element of any variable."""
        records, lengths = self._count(), []
        for _ in self._named_items():
            self._skip_values()
            lengths.append(self._count())  # 0 for the unlimited dimension
        self._skip_attributes()
        ends, in_record = [0], []  # the latter has the start and the size of each part of the first record
        for _ in self._named_items():
            self._skip_values()
            shape = [lengths[self._count()] for _ in self._items()]
            self._skip_attributes()
            size = _TYPE_BYTES[self._number(_WORD)] * prod(filter(None, shape))
            self._count()  # its padded size, which overflows for a large variable
            start = self._number(self._offset_bytes)
            if 0 in shape:
                in_record.append((start, size))
            else:
                ends.append(start + size)
        padding = _WORD if len(in_record) > 1 else 1  # the records of a lone variable are not padded
        record_bytes = sum(round_up(size, padding) for _, size in in_record)
        return max(
            ends + [start + (records - 1) * record_bytes + size for start, size in in_record if records]
        )


def require_complete(path: str) -> None:
    """Raise an error if a file is shorter than its header says."""
    with open(path, "rb") as file, parsing(path, "netCDF file"):
        needed, size = _Header(file).data_end(), os.fstat(file.fileno()).st_size
    if size < needed:
        raise EinsumError(
            f"{path} is truncated: its header promises {needed:,} bytes, but it has {size:,}; copy it again"
        )
