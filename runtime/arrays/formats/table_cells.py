"""Splits a line of a table into cells, and reads the number in a cell."""

import csv
import re
from collections.abc import Sequence
from typing import NamedTuple

from ....planner.errors import EinsumError
from ....planner.text import shorten

Number = int | float | complex

SEPARATORS = ("\t", ";", ",", " ")  # in the order of preference: a cell may hold those later in the list
GAPS = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "<NA>"})  # as pandas reads them
_BOOLEANS = {"false": 0, "true": 1}
_FORTRAN_EXPONENT = re.compile(r"(?<=[\d.])[dD](?=[-+]\d+$)")  # 1.5D+03
_IMAGINARY_UNIT = re.compile(r"(?<=[\d.fnN])[ij](?=\)?$)")  # after a number: 2j, infj, and MATLAB's 2i
_LIKE_A_NUMBER = re.compile(r"\W*\d|.*\s[-+]?\d+[.,]\d+$|[-+]?∞$|\w+:5[0-4]\d$")  # and LibreOffice's Err:502
_GROUPED = re.compile(r"[-+]?\d+([.,'’\s\ufffd]\d+)+([eE][-+]?\d+)?")
_LIKE_A_GAP = re.compile(r"[-?.*]{1,2}|n\.[ad]\.|na|nil|missing|(?-i:ND|ERR(OR)?)", re.IGNORECASE)
# A spreadsheet's errors start with # too, in any language, and stand in place of numbers: #N/A, #DIV/0!,
# ####.
_HASH = r"#(?![¡¿]?[^\W\da-z_]+(/\w|[!?])|NV\b|#+[,;\t])"
# A comment that ends a line follows a number, since a name may be such as `Run #1`.
_COMMENT = re.compile(rf'^[ "]*({_HASH}|%|//).*|(?:(?<=[\d.)])|(?<=nan|inf))\s+{_HASH}.*')


class Line(NamedTuple):
    """A line of a table, without its comment and its line ending."""

    number: int  # counted from 1
    text: str
    comment: str = ""  # all of the line, if that is a comment

    def cells(self, separator: str) -> list[str]:
        """Split the line. A run of spaces is one separator, and a cell may be in double quotes."""
        text = self.text.strip(" \t") if separator == " " else self.text
        if '"' in text:
            cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        elif separator == " ":
            return [x for x in text.split(" ") if x]
        else:
            cells = text.split(separator)
        return [x.strip() for x in cells]

    @property
    def is_blank(self) -> bool:
        """True if it has nothing but separators, as a spreadsheet saves an empty row."""
        return not self.text.strip(" \t,;")


class BadLine(EinsumError):
    """The error for one line of a table. The reader puts the table's name before it."""

    def __init__(self, line: Line, problem: str) -> None:
        super().__init__(f"line {line.number}: {problem}")


def without_comment(text: str) -> str:
    """Return a line without a comment, which starts the line with #, % or //, or follows a number with #."""
    return _COMMENT.sub("", text) if "#" in text or "%" in text or "//" in text else text


def number_in(cell: str) -> Number | None:
    """Return the number that a cell spells, or None.

    >>> [number_in(x) for x in ("-7", "1.5D+03", "1-2i", "TRUE", "j", "1,5", "1_000")]
    [-7, 1500.0, (1-2j), 1, None, None, None]
    """
    if "_" in cell:  # Python would take it for a separator of thousands
        return None
    cell = _FORTRAN_EXPONENT.sub("e", cell.replace("\N{MINUS SIGN}", "-"))
    cell, is_complex = _IMAGINARY_UNIT.subn("j", cell)
    for parse in (complex,) if is_complex else (int, float):
        try:
            return parse(cell)
        except ValueError:
            continue
    return _BOOLEANS.get(cell.lower())


def is_value(cell: str) -> bool:
    return cell in GAPS or number_in(cell) is not None


def is_like_a_number(cell: str) -> bool:
    """Return whether a cell may be a number spelled badly: `1,5`, `$3`, `12 kg`, `USD 1.5` or `#DIV/0!`."""
    return bool(_LIKE_A_NUMBER.match(cell)) or cell.startswith("#") or number_in(cell) is not None


def are_like_gaps(cells: Sequence[str]) -> bool:
    """Return whether cells may be a row of gaps that are spelled badly, as `-` or `?`."""
    return any(cells) and all(not x or _LIKE_A_GAP.fullmatch(x) for x in cells)


def not_a_number(line: Line, cell: str, advice: str = "") -> BadLine:
    """Return the error for a cell that is neither a number nor a gap."""
    if _GROUPED.fullmatch(cell):
        problem = "has a decimal comma, separators of thousands or mixed separators; write numbers as 1234.5"
        return BadLine(line, f"{shorten(cell)!r} {problem}")
    return BadLine(
        line, f"{shorten(cell)!r} is not a number; {advice or 'correct it, or leave the cell empty'}"
    )
