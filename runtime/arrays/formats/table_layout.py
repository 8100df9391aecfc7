"""Finds a table's layout from its first lines: the separator, the header and pandas's index column.

A line is passed over only if it cannot be a row of numbers that is spelled badly. Where the lines can be read
in two ways that give different arrays, the error says how to make them plain. The exception is text that our
own output of integers could be, which must read back.
"""

import re
from collections.abc import Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from ....planner.text import shorten
from .table_cells import (
    SEPARATORS,
    BadLine,
    Line,
    are_like_gaps,
    is_like_a_number,
    is_value,
    not_a_number,
    number_in,
)

_NO_NAME = ("", "Unnamed: 0")  # of pandas's index, and of that column once pandas has read and saved it again
_AS_COMMENT = "if the line is a title or a header, start it with #"
_YEAR = re.compile(r"(19|20)\d\d")
_WITH_COMMAS = re.compile(  # 1,5 and 1,5e3, then 1,234.5, then 1.234,5
    r"[-+]?(\d+,\d+([eE][-+]?\d+)?|\d{1,3}(,\d{3})+(\.\d+)?|[1-9]\d{0,2}(\.\d{3})+,\d+)"
)


class Layout(NamedTuple):
    """How the rows of a table are read."""

    first: Line  # its first row of numbers
    separator: str
    width: int  # the cells in each row, with any index
    has_index: bool  # whether the first cell of each row is a label
    names: Sequence[str]  # the header's cells, or none
    header_end: int = 0  # the number of the header's last line
    warning: str = ""


def layout_of(lines: Sequence[Line], may_be_ours: bool) -> Layout | None:
    """Return the layout of a table that starts with these lines, or None if nothing in them is a number.

    `may_be_ours` says that nothing in its encoding shows that another program saved it.
    """
    lines = [x for x in lines if not x.is_blank]
    for place, line in enumerate(lines):
        for separator in _separators_of(line):
            cells = line.cells(separator)
            is_labelled = place > 0 and _names_no_index(lines[place - 1].cells(separator), cells)
            if (any(cells) or line.text == '""') and all(map(is_value, cells[is_labelled:])):
                return _layout_from(lines[:place], lines[place:], separator, may_be_ours and separator != ";")
    # The last such line is the likeliest to be a row, since a title may have a number in it.
    split = [(x, x.cells(_separators_of(x)[0])) for x in lines]
    rows = [(x, cells) for x, cells in split if any(map(is_like_a_number, cells))]
    for line, cells in (x for x in rows if len(x[1]) == len(rows[-1][1])):
        raise not_a_number(line, _first_bad(cells), "a table holds only numbers, under its header")
    return None


def _separators_of(line: Line) -> list[str]:
    """Return a line's possible separators. Spaces are none beside another, as in `1 234;5 678`."""
    found = [x for x in SEPARATORS[:-1] if x in line.text]
    is_indented = found == ["\t"] and "\t" not in line.text.strip()
    return [*found, " "] if not found or is_indented else found


def _first_bad(cells: Sequence[str]) -> str:
    bad = [x for x in cells if not is_value(x)] or cells
    return next(filter(is_like_a_number, bad), bad[0])


def _named_width(cells: Sequence[str]) -> int:
    """Return the number of cells up to the last one that is not empty."""
    return max((place + 1 for place, x in enumerate(cells) if x), default=0)


def _names_no_index(header: Sequence[str], row: Sequence[str]) -> bool:
    """Return whether a header names every column of a row but the first."""
    names = header[1 : max(2, _named_width(row))]
    return len(header) == len(row) > 1 and header[0] in _NO_NAME and all(names)


def _counts(cells: Sequence[str], start: int = 0) -> bool:
    return all(x == str(number) for number, x in enumerate(cells, start))


def _layout_from(above: Sequence[Line], lines: Sequence[Line], separator: str, may_be_ours: bool) -> Layout:
    """Return the layout, given the lines above the first line of numbers, and the lines from that on."""
    rows = [x.cells(separator) for x in lines]
    is_under_header = above and _is_header(above[-1].cells(separator), rows[0])
    if not is_under_header and _is_header_of_numbers(lines[0], rows):
        return Layout(lines[1], separator, len(rows[0]), True, rows[0], header_end=lines[0].number)
    width = len(rows[0])
    # The headers are the lines of words just above the rows, such as names and then units.
    split = [(x, x.cells(separator)) for x in reversed(above)]
    headers = [x for _, x in takewhile(lambda x: _is_header(x[1], rows[0]), split)]
    for line, cells in reversed(split) if not headers else ():
        _require_title(line, cells, width)
    has_index = bool(headers) and _names_no_index(headers[-1], rows[0]) and any(x[0] for x in rows)
    layout = Layout(lines[0], separator, width, has_index, headers[-1] if headers else ())
    if has_index and not rows[0][0]:
        raise BadLine(lines[0], "this has no label, so it may be a second header; delete it, or give it one")
    if above and rows[0] == [""] and " " in above[-1].text:  # a name seldom has a space, and a title has
        raise BadLine(lines[0], "this may be a gap or an empty row under a title; delete it, or write nan")
    if headers:
        _require_header(above[-len(headers) :], lines[0], rows, separator)
        second = f"line {above[-1].number} is passed over as a header; if it is a row, correct it"
        return layout._replace(header_end=above[-1].number, warning=second if len(headers) > 1 else "")
    if above:
        _require_no_short_header(above[-1], lines, separator)
    if separator in ", ":
        _require_no_split_numbers(lines, rows, separator)
    one_number = _check_commas(lines[0], rows, may_be_ours) if separator == "," else ""
    return layout._replace(warning=_check_numbered_columns(lines[0], rows, may_be_ours) or one_number)


def _require_header(
    headers: Sequence[Line], first: Line, rows: Sequence[Sequence[str]], separator: str
) -> None:
    """Raise an error if the lines of words above the rows do not settle what each column is."""
    if separator == "," and ", " in headers[-1].text and _may_be_one_column(first, rows):
        raise _may_be_one_number(first, first.text)  # the header may be such as `Price, EUR`
    unnamed = len([*takewhile(lambda x: not x, headers[0].cells(separator))])
    if unnamed > 1 and any(rows[0][:unnamed]):
        raise BadLine(
            headers[0],
            f"the first {unnamed} columns have no names, as an index of several levels has; "
            "name them if they are data, or delete them",
        )


def _check_commas(line: Line, rows: Sequence[Sequence[str]], may_be_ours: bool) -> str:
    """Refuse rows that may each be one number, or return a warning if they are likelier to be integers."""
    if not _may_be_one_column(line, rows):
        return ""
    are_integers = all(isinstance(number_in(x), int) for cells in rows for x in cells)
    if not are_integers or (not may_be_ours and _are_formatted_alike(rows)):
        raise _may_be_one_number(line, line.text)
    return (
        f"{shorten(line.text)!r} on line {line.number} is read as {len(rows[0])} numbers; "
        "if it is one, write it as 1234.5"
    )


def _is_header(cells: Sequence[str], row: Sequence[str]) -> bool:
    """Return whether cells name the columns of a row. A title that a spreadsheet has padded does not."""
    if _names_no_index(cells, row) and not all(map(is_like_a_number, cells[1:])):
        return True
    fits = _named_width(row) <= len(cells) and _named_width(cells) <= len(row)
    is_title = len(cells) > 1 and _named_width(cells) == 1 < _named_width(row)
    return fits and not (is_title or any(map(is_like_a_number, cells)) or are_like_gaps(cells))


def _is_header_of_numbers(line: Line, rows: Sequence[Sequence[str]]) -> bool:
    """Return whether a first line such as `,0,1,2` is pandas's header, and not a row with a gap."""
    if len(rows) < 2 or not _names_no_index(rows[0], rows[1]):
        return False
    labels = [x[0] for x in rows[1:]]
    if not all(labels):
        return False
    if not any(map(is_value, labels)) and not any(re.fullmatch(r"[-+\d.,]+(?<!-\d\d)", x) for x in labels):
        return True
    if _counts(rows[0][1:]) and all(x.isdigit() for x in labels):
        return True
    raise BadLine(
        line,
        "this may be a header above an index column, or a row that starts with a gap; "
        "give the columns names, or write nan in the gap",
    )


def _require_title(line: Line, cells: Sequence[str], width: int) -> None:
    """Raise an error if a line above the rows may itself be a row, with a cell that is spelled badly."""
    cells = [line.text.strip()] if width == 1 else cells
    is_as_wide = len(cells) == width and (any(map(is_like_a_number, cells)) or are_like_gaps(cells))
    if is_as_wide or (len(cells) > 1 and is_like_a_number(cells[0])):
        raise not_a_number(line, _first_bad(cells), f"correct it, or {_AS_COMMENT}")


def _require_no_short_header(line: Line, lines: Sequence[Line], separator: str) -> None:
    """Raise an error if the line above the rows may be a header with another number of columns."""
    rows = [x.cells(separator) for x in lines]
    cells, width = line.cells(separator), len(rows[0])
    count, labels = _named_width(cells), [x[0] for x in rows]
    is_list = count > 1 and separator != " " and f"{separator} " not in line.text  # prose has a space there
    # R quotes the names of rows, and pandas indents the header past them.
    is_marked = lines[0].text.startswith('"') or (line.text.startswith(" ") and labels[0].isdigit())
    is_counted = count > 1 and (_counts(labels) or _counts(labels, 1))
    # With `quote = FALSE`, R leaves only the numbers of the rows that it kept, before spaces or tabs.
    is_numbered = separator in " \t" and _are_row_numbers(labels)
    is_numbered &= not all(isinstance(number_in(x), int) for cells in rows for x in cells)
    lacks_index = count == width - 1 and (is_marked or (len(rows) > 1 and (is_counted or is_numbered)))
    has_commas = len(cells) == 1 and separator == "," and all(_is_one_number(x) for x in rows)
    if is_list or lacks_index or has_commas:
        raise BadLine(
            line,
            f"the header has {count} of the rows' {width} columns, as with decimal commas or an index; "
            "name every column, or if the line is a title, start it with #",
        )


def _are_row_numbers(labels: Sequence[str]) -> bool:
    """Return whether cells may number rows. Those that rise evenly from elsewhere are data, such as years."""
    if not all(x.isascii() and x.isdigit() for x in labels) or len(set(labels)) < len(labels):
        return False
    steps = {float(b) - float(a) for a, b in pairwise(labels)}
    return _counts(labels, 1) or len(steps) > 1 or min(steps, default=0) < 0


def _is_one_number(cells: Sequence[str]) -> bool:
    """Return whether cells may be one number, split at a decimal comma or at separators of thousands."""
    return bool(_WITH_COMMAS.fullmatch(",".join(cells)))


def _may_be_one_column(first: Line, rows: Sequence[Sequence[str]]) -> bool:
    return ", " not in first.text and all(map(_is_one_number, rows))


def _are_formatted_alike(rows: Sequence[Sequence[str]]) -> bool:
    """Return whether the last cells may be fractions, which programs write at one length or the shortest."""
    fractions = [x[-1] for x in rows]
    return len(set(map(len, fractions))) == 1 or not any(x.endswith("0") and x != "0" for x in fractions)


def _require_no_split_numbers(lines: Sequence[Line], rows: Sequence[Sequence[str]], separator: str) -> None:
    """Raise an error if zeros show that a separator is within a number, as in `1,05`, `-0,5` and `12 000`."""
    for line, cells in zip(lines, rows):
        for before, cell in pairwise(cells):
            is_group = re.fullmatch(r"0\d\d(\.\d+)?", cell) and re.fullmatch(r"[-+]?[1-9]\d{0,2}", before)
            is_fraction = separator == "," and len(cells) == 2 and _is_one_number(cells)
            if is_group or (is_fraction and (before == "-0" or re.match(r"0\d", cell))):
                raise _may_be_one_number(line, f"{before}{separator}{cell}")


def _may_be_one_number(line: Line, text: str) -> BadLine:
    return BadLine(
        line,
        f"{shorten(text)!r} may be one number, with a decimal comma or a separator of thousands; "
        "write numbers as 1234.5, or name the columns in a header such as a,b",
    )


def _check_numbered_columns(line: Line, rows: Sequence[Sequence[str]], may_be_ours: bool) -> str:
    """Refuse a first line that is a run of years, or pandas's `0,1,2` for columns with no names.

    Return a warning instead if our own output could start so. A vector of integers often starts with 0, and
    so does one such as 0, 0.5, 1, which pandas would not spell that way.
    """
    below = [x for cells in rows[1:] for x in cells if x]
    is_vector = len(rows[0]) == 1
    are_years = not is_vector and all(map(_YEAR.fullmatch, rows[0])) and _counts(rows[0], int(rows[0][0]))
    if not (below and (are_years or _counts(rows[0]))):
        return ""
    are_integers = [isinstance(number_in(x), int) for x in below]
    is_plausible = (any if is_vector else all)(are_integers)
    if is_plausible and (is_vector or _counts(rows[1], int(rows[0][-1]) + 1)):
        return ""
    if not (is_plausible and may_be_ours):
        raise BadLine(line, f"this may be a header or a row; put a line of names above it, or {_AS_COMMENT}")
    return f"line {line.number} is read as a row; if it is a header, start it with #"
