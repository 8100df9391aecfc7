"""What a name on the command line stands for: `FILE[:MEMBER][[INDEX]]`, or a bare shape."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planner.dtypes import DTYPES
from ...planner.errors import EinsumError
from ...planner.language.network import MAX_RANK, Operand
from ...planner.text import plural, shorten

STANDARD = "-"
_SHAPE = re.compile(r"(scalar|[0-9]{1,18}(?:[x×][0-9]{1,18})*)(?::(\w+))?")
_NEAREST = 3  # names to suggest
_LIKENESS = 0.6  # the least for a suggestion, as in difflib


class Name(NamedTuple):
    path: str
    member: str | None = None
    block: str | None = None  # what stood in brackets


def readings(text: str) -> Iterator[Name]:
    """Each way to read a name, the most literal first."""
    indexed = re.fullmatch(r"(.+)\[([^\[\]]*)\]", text, re.DOTALL)
    stems = [(text, None), *([(indexed[1], indexed[2])] if indexed else [])]
    yield from (Name(stem, None, index) for stem, index in stems)
    for stem, index in reversed(stems):
        for colon in reversed([match.start() for match in re.finditer(":", stem)]):
            yield Name(stem[:colon], stem[colon + 1 :], index)


def resolve(text: str) -> Name | None:
    """The first reading whose file exists."""
    return next(
        (x for x in readings(text) if (x.path == STANDARD and not x.member) or os.path.exists(x.path)), None
    )


def which_member(file: str, member: str | None, members: list[str]) -> EinsumError:
    """For a member that is missing, or that was not named."""
    if not members:
        return EinsumError(f"{file} holds no arrays; save them with numpy.savez")
    problem = "holds several arrays" if member is None else f"has no array {member!r}"
    if member and (nearest := _nearest(member, members)):
        return EinsumError(f"{file} {problem}; did you mean {' or '.join(nearest)}?")
    return EinsumError(
        f"{file} {problem}; name one of {shorten(', '.join(members), 200)}, as in {file}:{members[0]}"
    )


def _nearest(member: str, members: list[str]) -> list[str]:
    """Case does not count, and the first parts of a name such as /run/1/energy may have been left out."""
    from difflib import SequenceMatcher

    typed = member.casefold().strip("/")
    parts = len(re.split("[/.]", typed))
    matcher = SequenceMatcher(b=typed, autojunk=False)

    def likeness(name: str) -> float:
        matcher.set_seq1(name)
        return matcher.ratio() if matcher.quick_ratio() >= _LIKENESS else 0

    scores = {}
    for name in members:
        full = name.casefold().strip("/")
        ending = "".join(re.split("(?<=[/.])", full)[-parts:])
        scores[name] = max(likeness(x) for x in {full, ending})
    close = [name for name in members if scores[name] >= _LIKENESS]
    return sorted(close, key=lambda name: -scores[name])[:_NEAREST]


def parse_shape(text: str, dtype: str) -> Operand | None:
    match = _SHAPE.fullmatch(text)
    if not match:
        return None
    if match[2] and match[2] not in DTYPES:
        raise EinsumError(f"{text} names unsupported dtype {match[2]!r}; use one of {', '.join(DTYPES)}")
    shape = tuple(map(int, re.findall(r"\d+", match[1])))
    if len(shape) > MAX_RANK:
        raise EinsumError(f"a shape has {len(shape)} axes; an array has {MAX_RANK} at most")
    return Operand(shape, match[2] or dtype, text)


def parse_index(text: str, shape: Sequence[int], name: str) -> list[range | int]:
    """NumPy's basic indexing: integers, slices and one ellipsis."""
    items = [item.strip().replace("…", "...") for item in text.strip().removesuffix(",").split(",")]
    at = items.index("...") if "..." in items else len(items)
    given = len(items) - (at < len(items))
    if given > len(shape):
        raise EinsumError(
            f"{name} indexes {given} axes, but the array has {plural(len(shape), 'axis', 'axes')}"
        )
    items[at : at + 1] = [":"] * (len(shape) - given)
    indices: list[range | int] = []
    for axis, (item, size) in enumerate(zip(items, shape)):
        try:
            bounds = [int(x) if x.strip() else None for x in item.split(":")]
            indices.append(_span(slice(*bounds), size) if ":" in item else range(size)[int(item)])
        except IndexError:
            raise EinsumError(
                f"{name}: index {item} is out of range for axis {axis}, of size {size}"
            ) from None
        except (ValueError, TypeError):
            raise EinsumError(f"{name}: {item!r} is not an integer or a slice such as 2:10 or ::2") from None
    return indices


def _span(wanted: slice, size: int) -> range:
    """A step longer than the axis picks the same as one of its length, which fits in a machine's integer."""
    start, stop, step = wanted.indices(size)
    longest = max(size, 1)
    return range(start, stop, max(-longest, min(step, longest)))
