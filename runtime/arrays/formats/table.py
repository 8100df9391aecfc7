"""Reads a table of numbers from a file or a pipe, as int64, uint64, float64 or complex128.

The rows are parsed in batches that wait in a temporary file, since the last row may still change the dtype.
"""

import csv
import io
import os
import re
import stat
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import numpy as np

from ....planner.errors import EinsumError
from ....planner.ir.network import Operand
from ....planner.text import plural, show_bytes
from ..blocks import PIECE_BYTES, Array, MemoryArray, Source, whole
from ..dtypes import with_gaps
from ..file_array import FileArray
from ..workspace import Workspace
from .containers import HEAD_BYTES
from .npy import IN_MEMORY, read_exactly
from .table_cells import GAPS, BadLine, Line, is_value, not_a_number, number_in, without_comment
from .table_layout import Layout, layout_of

_LARGEST_TABLE = 256 << 20  # bytes of text. Parsing more takes minutes, and would on every run
_LONGEST_LINE = 16 << 20  # characters. As Python's strings, a line's cells take up to 30 times as much
_LINES_SEEN, _CHARACTERS_SEEN = 1000, 1 << 20  # of a table's start, from which its layout is found
_BATCH_CELLS = 1 << 15  # about 3 MiB of Python's objects
_THOUSANDS_BY_POINT = re.compile(r"[-+]?[1-9]\d{0,2}\.\d{3}")
# A spreadsheet's number that is too wide for its cell, or its #N/A in another language.
_LIKE_AN_ERROR = re.compile(r"##+|#(?!END$|EOF$)[^\W\da-z_]+")


def read(
    stream: IO[bytes], start: bytes, name: str, workspace: Workspace, in_file: bool
) -> tuple[Source, str]:
    """Read a table, and return it with any warning. `start` is what has been taken from the stream."""
    with SpooledTemporaryFile(IN_MEMORY) as copy, SpooledTemporaryFile(IN_MEMORY) as spool:
        _copy_text(stream, start, copy, name)
        # Numbers are ASCII, so a title in another encoding does no harm.
        text = io.TextIOWrapper(copy, "utf-8-sig", errors="replace")
        lines = _lines(text)
        try:
            head = list(_head(lines))
            layout = layout_of(head, text.newlines in (None, "\n") and not start.startswith(BOM_UTF8))
            if layout is None:
                raise EinsumError(
                    f"{name} is not a .npy file or another format that is read, and as text it starts with "
                    "no row of numbers; save it with numpy.save"
                )
            numbers = _Numbers(layout, spool)
            above = next((x for x in head if x.number == layout.first.number - 1), None)
            if above and above.is_blank and above.text.strip() and not layout.names:
                numbers.pass_over(above)
            numbers.parse(
                x for x in chain(head, lines) if x.number > (layout.header_end or layout.first.number - 1)
            )
            table = numbers.as_source(name, workspace, in_file)
        except (BadLine, csv.Error) as error:
            raise EinsumError(f"{name}, {error}") from None
    return table, f"in {name}, {'. Also, '.join(numbers.warnings)}" if numbers.warnings else ""


def _copy_text(stream: IO[bytes], start: bytes, copy: IO[bytes], name: str) -> None:
    """Copy all of a stream, so that one past the limit is refused before any of it is parsed."""
    data, status = start + read_exactly(stream, HEAD_BYTES), os.fstat(stream.fileno())
    if b"\0" in data:
        raise EinsumError(
            f"{name} is not a .npy file or another format that is read, nor UTF-8 text; "
            "save an array with numpy.save, and a table as UTF-8 and not as UTF-16"
        )
    while data:
        copy.write(data)
        if max(copy.tell(), status.st_size if stat.S_ISREG(status.st_mode) else 0) > _LARGEST_TABLE:
            raise EinsumError(
                f"{name} is not a .npy file, and is over the limit of {show_bytes(_LARGEST_TABLE)} for a "
                "table of numbers; save it with numpy.save"
            )
        data = stream.read(PIECE_BYTES)
    copy.seek(0)


def _lines(text: IO[str]) -> Iterator[Line]:
    """Yield each line. A comment's has no text."""
    for number in count(1):
        read = text.readline(_LONGEST_LINE + 1)
        if not read:
            return
        if len(read) > _LONGEST_LINE:
            raise BadLine(Line(number, ""), f"it is over the limit of {_LONGEST_LINE:,} characters")
        read = read.removesuffix("\n")
        kept = without_comment(read)
        yield Line(number, kept, "" if kept else read)


def _head(lines: Iterator[Line]) -> Iterator[Line]:
    characters = seen = 0
    for line in lines:
        if not line.comment or len(line.comment) + characters < _CHARACTERS_SEEN:
            yield line
        characters, seen = characters + len(line.text or line.comment), seen + (not line.comment)
        if seen >= _LINES_SEEN or (seen > 2 and characters > _CHARACTERS_SEEN):  # a header, and two rows
            return


class _Numbers:
    """The cells of a table's rows, which are kept in `spool` as pairs of arrays: values, and gaps."""

    def __init__(self, layout: Layout, spool: IO[bytes]) -> None:
        self._layout, self._spool = layout, spool
        self.warnings = [layout.warning] if layout.warning else []
        self._columns = layout.width - layout.has_index
        self._rows = self._batches = 0
        self._gaps = np.zeros(self._columns, np.int64)  # in each column
        self._is_used = np.zeros(self._columns, bool)  # whether a column has a name, or anything in a cell
        for column, own in enumerate(layout.names[layout.has_index : layout.width]):
            self._is_used[column] = bool(own)
        self._kinds: set[type] = set()  # of the numbers as they are spelled: int, float or complex
        self._lowest = self._highest = 0  # of the integers
        self._too_large: BadLine | None = None  # the error if they do not fit one dtype, and all are integers
        # Where semicolons separate cells, points may separate thousands, until one cell shows otherwise.
        self._may_be_thousands = layout.separator == ";"
        self._thousands: BadLine | None = None  # the error if none does

    def parse(self, lines: Iterable[Line]) -> None:
        """Parse the lines under the header."""
        _, separator, width, has_index, *_ = self._layout
        rows: list[Line] = []
        cells: list[str] = []
        empty: Line | None = None  # a line since the last row that may be a row of gaps
        for line in lines:
            if line.comment:
                self._require_comment(line)
                continue
            if line.is_blank:
                if width == 1 or (separator != " " and separator in line.text):
                    empty = empty or line
                continue
            # A title may be followed by an empty line, and in one column it looks like a header.
            if empty and not empty.text.strip() and line.number == self._layout.first.number:
                self.pass_over(empty)
                empty = None
            if empty:
                raise BadLine(
                    empty, "an empty row may be a gap or nothing; delete it, or write nan in its cells"
                )
            own = line.cells(separator)
            if len(own) != width:
                self._add(rows, cells)  # which reports an earlier fault first
                raise self._ragged(line, own)
            rows.append(line)
            cells += own[has_index:]
            if len(cells) >= _BATCH_CELLS:
                self._add(rows, cells)
                rows, cells = [], []
        self._add(rows, cells)
        if empty and empty.text.strip(" "):
            self.pass_over(empty)

    def _require_comment(self, line: Line) -> None:
        """Raise an error if a comment may be a row whose first cell starts like one, such as `% female`."""
        _, separator, width, has_index, *_ = self._layout
        first, *others = Line(line.number, line.comment).cells(separator) or [""]
        is_percentage = separator == ";" and first.startswith("%")  # as Turkish writes one
        may_be_cell = has_index or is_percentage or _LIKE_AN_ERROR.fullmatch(first)
        if may_be_cell and len(others) == width - 1 and all(map(is_value, others)):
            raise BadLine(line, "this may be a comment or a row; delete it, or change its first cell")

    def pass_over(self, empty: Line) -> None:
        self.warnings.append(
            f"the empty row on line {empty.number} is passed over; if it is a gap, write nan"
        )

    def _ragged(self, line: Line, cells: list[str]) -> BadLine:
        first, separator, width, *_ = self._layout
        cause = ", as with decimal commas or separators of thousands" if separator == "," else ""
        return BadLine(
            line,
            f"it has {plural(len(cells), 'cell')}, but line {first.number} has {width}{cause}; "
            "give every row the same number",
        )

    def _add(self, rows: list[Line], cells: list[str]) -> None:
        """Parse a batch of rows, whose cells are given in one list."""
        if not rows:
            return
        shape = len(rows), self._columns
        if self._may_be_thousands:
            self._watch_points(rows, cells)
        gaps = np.zeros(shape, bool)
        if GAPS.isdisjoint(cells):
            self._is_used[:] = True
        else:
            gaps = np.reshape([x in GAPS for x in cells], shape)
            self._is_used |= np.reshape([bool(x) for x in cells], shape).any(axis=0)
            cells = ["0" if x in GAPS else x for x in cells]
        np.save(self._spool, self._values(rows, cells).reshape(shape))
        np.save(self._spool, gaps)
        self._gaps += gaps.sum(axis=0)
        self._rows, self._batches = self._rows + len(rows), self._batches + 1

    def _watch_points(self, rows: list[Line], cells: list[str]) -> None:
        pointed = [place for place, x in enumerate(cells) if "." in x]
        self._may_be_thousands = all(_THOUSANDS_BY_POINT.fullmatch(cells[place]) for place in pointed)
        if pointed and not self._thousands:
            self._thousands = BadLine(
                rows[pointed[0] // self._columns],
                f"between semicolons, the point in {cells[pointed[0]]!r} may be a separator of thousands; "
                "leave those out, or separate the cells with commas",
            )

    def _values(self, rows: list[Line], cells: list[str]) -> Array:
        numbers = _plain_numbers(cells) or [number_in(x) for x in cells]
        kinds = set(map(type, numbers))
        if type(None) in kinds:
            place = numbers.index(None)
            raise not_a_number(rows[place // self._columns], cells[place])
        self._kinds |= kinds
        if kinds == {int}:
            self._lowest, self._highest = min(self._lowest, *numbers), max(self._highest, *numbers)
            if dtype := self._integer_dtype():
                return np.array(numbers, dtype)
            line = rows[numbers.index(max(numbers, key=abs)) // self._columns]
            self._too_large = self._too_large or BadLine(
                line, "its integers and the others do not fit 64 bits; to round them, write one as a float"
            )
        # Through text, an integer that no float can hold becomes inf, as 1e999 does.
        rounded = [float(str(x)) if isinstance(x, int) else x for x in numbers] if int in kinds else numbers
        return np.array(rounded, complex if complex in kinds else float)

    def _integer_dtype(self) -> str | None:
        limits = {x: np.iinfo(x) for x in ("int64", "uint64")}
        return next(
            (x for x, own in limits.items() if own.min <= self._lowest <= self._highest <= own.max), None
        )

    def as_source(self, name: str, workspace: Workspace, in_file: bool) -> Source:
        """Return the table. Empty columns at its sides, which spreadsheets leave, are no part of it."""
        if self._may_be_thousands and self._thousands:
            raise self._thousands
        used = np.flatnonzero(self._is_used)
        kept = slice(used[0], used[-1] + 1) if used.size else slice(None)
        has_gaps, width = self._gaps[kept].any(), len(self._gaps[kept])
        if width < self._columns and not self._layout.names:
            self.warnings.append("an empty first or last column is passed over; if it has gaps, write nan")
        is_integral = self._kinds == {int}
        if is_integral and self._too_large:
            raise self._too_large
        integer = self._integer_dtype() if is_integral and not has_gaps else None
        dtype = integer or ("complex128" if complex in self._kinds else "float64")
        operand = Operand((self._rows,) if width == 1 else (self._rows, width), dtype, name)
        table: MemoryArray | FileArray
        if in_file or operand.bytes > IN_MEMORY:
            table = FileArray.create(workspace.path(), operand)
        else:
            table = MemoryArray(np.empty(operand.shape, dtype), name)
        self._spool.seek(0)
        done = 0
        for _ in range(self._batches):
            values, gaps = np.load(self._spool)[:, kept], np.load(self._spool)[:, kept]
            values = with_gaps(values, gaps, name) if is_integral and has_gaps else values.astype(dtype)
            if has_gaps:
                values[gaps] = np.nan
            box = (range(done, done + len(values)), *whole(operand.shape[1:]))
            table.write(box, np.ascontiguousarray(values).reshape(-1).view(np.uint8))
            done += len(values)
        return table


def _plain_numbers(cells: list[str]) -> list[Any] | None:
    """Return the numbers if all are integers or all are floats, many times faster than `number_in` does."""
    if "_" not in "".join(cells):
        for parse in (int, float):
            with suppress(ValueError):
                return list(map(parse, cells))
    return None
