"""Parses a name on the command line: `FILE[:MEMBER][[INDEX]]`, a glob, or a bare shape."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...planner.errors import EinsumError
from ...planner.ir.network import Operand
from ...planner.language.binding import MAX_RANK
from ...planner.text import shorten
from ..spellings import parse_dtype

STANDARD = "-"  # standard input or output
PLACEHOLDER = "{k}"  # in a member's name: see `keys.py`
# Sizes, then any dtype: 64x128:float16. A size of 18 digits still fits in 64 bits.
_SHAPE = re.compile(r"(scalar|[0-9]{1,18}(?:[x×][0-9]{1,18})*)(?::(\w+))?")
BRACKETS = r"\[((?:[^\[\]]|\[[^\[\]]*\])*)\]"  # one pair, whose content may hold lists
_NEAREST = 3  # names to suggest
_SIMILARITY = 0.6  # the least similarity for a suggestion, as in difflib
_LISTED_CHARACTERS = 200  # of a file's members, in an error


class Name(NamedTuple):
    """An array's name, split into file, member and block.

    `run.h5:energy[0,:4]` is Name("run.h5", "energy", "0,:4"), unless a file is named so.
    """

    path: str
    member: str | None = None  # an array in a file of named arrays
    block: str | None = None  # what stood between the first bracket and the last


def _splits(text: str) -> list[tuple[str, str | None]]:
    """Return each way to split a name into a stem and a block, the longest stem first."""
    splits: list[tuple[str, str | None]] = [(text, None)]
    while bracketed := re.fullmatch(f"(.+?){BRACKETS}", splits[-1][0], re.DOTALL):
        splits.append((bracketed[1], text[len(bracketed[1]) + 1 : -1]))
    return splits


def readings(text: str) -> Iterator[Name]:
    """Yield each way to parse a name, the most literal first, since file names may hold colons and brackets.

    For `f:x[0]` they are the file `f:x[0]`, block 0 of the file `f:x`, block 0 of member `x` of the file `f`,
    and member `x[0]` of the file `f`.
    """
    splits = _splits(text)
    for stem, block in splits:
        yield Name(stem, None, block)
    for stem, block in reversed(splits):
        colons = [match.start() for match in re.finditer(":", stem)]
        for colon in reversed(colons):
            yield Name(stem[:colon], stem[colon + 1 :], block)


def longer_members(name: Name) -> list[tuple[str, str | None]]:
    """Return each parse in which some brackets belong to the member's name, with the block that is left.

    >>> longer_members(Name("f", "x", "0][1"))
    [('x[0][1]', None), ('x[0]', '1')]
    """
    if name.member is None or name.block is None:
        return []
    return [x for x in _splits(f"{name.member}[{name.block}]") if len(x[0]) > len(name.member)]


def resolve(text: str) -> Name | None:
    """Return the first parse of a name whose file exists, or None."""
    for name in readings(text):
        is_standard_input = name.path == STANDARD and not name.member
        if is_standard_input or os.path.exists(name.path):
            return name
    return None


def show_members(members: Iterable[str]) -> str:
    """Return a list of members' names that is short enough for an error."""
    return shorten(", ".join(members), _LISTED_CHARACTERS)


def which_member(file: str, member: str | None, members: list[str]) -> EinsumError:
    """Return the error for a member that is missing, or that was not named."""
    if not members:
        return EinsumError(f"{file} holds no arrays; save them with numpy.savez")
    if member and PLACEHOLDER in member:
        return EinsumError(
            f"{file} has no array {member!r}; only `run` takes {PLACEHOLDER}, and not after a glob"
        )
    problem = "holds several arrays" if member is None else f"has no array {member!r}"
    if member and (nearest := _nearest(member, members)):
        return EinsumError(f"{file} {problem}; did you mean {' or '.join(nearest)}?")
    return EinsumError(f"{file} {problem}; name one of {show_members(members)}, as in {file}:{members[0]}")


def _nearest(member: str, members: list[str]) -> list[str]:
    """Return the members whose names are closest to a mistyped one.

    Case is ignored, and the user may have left out the first parts of a name such as /run/1/energy.
    """
    from difflib import SequenceMatcher

    typed = member.casefold().strip("/")
    typed_parts = len(re.split("[/.]", typed))
    matcher = SequenceMatcher(b=typed, autojunk=False)

    def similarity(name: str) -> float:
        matcher.set_seq1(name)
        return matcher.ratio() if matcher.quick_ratio() >= _SIMILARITY else 0

    scores = {}
    for name in members:
        full = name.casefold().strip("/")
        parts = re.split("(?<=[/.])", full)  # each keeps its separator
        ending = "".join(parts[-typed_parts:])
        scores[name] = max(similarity(x) for x in {full, ending})
    close = [name for name in members if scores[name] >= _SIMILARITY]
    return sorted(close, key=lambda name: -scores[name])[:_NEAREST]


def parse_shape(text: str, dtype: str) -> Operand | None:
    """Parse a shape such as 64x128:float16, or return None. `dtype` is the default if it names none."""
    match = _SHAPE.fullmatch(text)
    if not match:
        return None
    sizes, own_dtype = match.groups()
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    if len(shape) > MAX_RANK:
        raise EinsumError(f"a shape has {len(shape)} axes; an array has {MAX_RANK} at most")
    return Operand(shape, parse_dtype(own_dtype) if own_dtype else dtype, text)


def is_glob(text: str) -> bool:
    return any(x in text for x in "*?[")


def matches(text: str) -> list[Name]:
    """Return a glob's matches in order, with their member and block, for the first parse that has any."""
    from glob import glob

    from ...runtime.arrays.formats.containers import container_at
    from .ordering import ordered

    for name in readings(text):
        found = glob(name.path, recursive=True) if is_glob(name.path) else []
        if paths := {path for path in found if not os.path.isdir(path) or container_at(path)}:
            return [name._replace(path=path) for path in ordered(paths)]
    return []
