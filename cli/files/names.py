"""What a name on the command line stands for: `FILE[:MEMBER][[INDEX]]`, or a bare shape."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planner.dtypes import DTYPES
from ...planner.errors import EinsumError
from ...planner.language.network import MAX_RANK, Operand
from ...planner.text import plural, shorten

STANDARD = "-"  # standard input or output
# Sizes, then any dtype: 64x128:float16. A size of 18 digits still fits in 64 bits.
_SHAPE = re.compile(r"(scalar|[0-9]{1,18}(?:[x×][0-9]{1,18})*)(?::(\w+))?")
_NEAREST = 3  # names to suggest
_LIKENESS = 0.6  # the least for a suggestion, as in difflib
_LISTED_CHARACTERS = 200  # of a file's members, in an error


class Name(NamedTuple):
    """`run.h5:energy[0,:4]` is Name("run.h5", "energy", "0,:4"), unless a file has that very name."""

    path: str
    member: str | None = None  # an array in a file of named arrays
    block: str | None = None  # what stood in brackets


def readings(text: str) -> Iterator[Name]:
    """Each way to read a name, the most literal first, since a file's name may hold colons and brackets.

    For `f:x[0]` they are the file `f:x[0]`, block 0 of the file `f:x`, block 0 of member `x` of the file `f`,
    and member `x[0]` of the file `f`.
    """
    splits: list[tuple[str, str | None]] = [(text, None)]  # into a stem and a block
    if bracketed := re.fullmatch(r"(.+)\[([^\[\]]*)\]", text, re.DOTALL):
        splits.append((bracketed[1], bracketed[2]))
    for stem, block in splits:
        yield Name(stem, None, block)
    for stem, block in reversed(splits):
        colons = [match.start() for match in re.finditer(":", stem)]
        for colon in reversed(colons):
            yield Name(stem[:colon], stem[colon + 1 :], block)


def resolve(text: str) -> Name | None:
    """The first reading whose file exists."""
    for name in readings(text):
        is_standard_input = name.path == STANDARD and not name.member
        if is_standard_input or os.path.exists(name.path):
            return name
    return None


def which_member(file: str, member: str | None, members: list[str]) -> EinsumError:
    """For a member that is missing, or that was not named."""
    if not members:
        return EinsumError(f"{file} holds no arrays; save them with numpy.savez")
    problem = "holds several arrays" if member is None else f"has no array {member!r}"
    if member and (nearest := _nearest(member, members)):
        return EinsumError(f"{file} {problem}; did you mean {' or '.join(nearest)}?")
    listed = shorten(", ".join(members), _LISTED_CHARACTERS)
    return EinsumError(f"{file} {problem}; name one of {listed}, as in {file}:{members[0]}")


def _nearest(member: str, members: list[str]) -> list[str]:
    """Case does not count, and the first parts of a name such as /run/1/energy may have been left out."""
    from difflib import SequenceMatcher

    typed = member.casefold().strip("/")
    typed_parts = len(re.split("[/.]", typed))
    matcher = SequenceMatcher(b=typed, autojunk=False)

    def likeness(name: str) -> float:
        matcher.set_seq1(name)
        return matcher.ratio() if matcher.quick_ratio() >= _LIKENESS else 0

    scores = {}
    for name in members:
        full = name.casefold().strip("/")
        parts = re.split("(?<=[/.])", full)  # each keeps its separator
        ending = "".join(parts[-typed_parts:])
        scores[name] = max(likeness(x) for x in {full, ending})
    close = [name for name in members if scores[name] >= _LIKENESS]
    return sorted(close, key=lambda name: -scores[name])[:_NEAREST]


def parse_shape(text: str, dtype: str) -> Operand | None:
    """None if the text is no shape. `dtype` is for a shape that names none."""
    match = _SHAPE.fullmatch(text)
    if not match:
        return None
    sizes, own_dtype = match.groups()
    if own_dtype and own_dtype not in DTYPES:
        raise EinsumError(f"{text} names unsupported dtype {own_dtype!r}; use one of {', '.join(DTYPES)}")
    shape = tuple(map(int, re.findall(r"\d+", sizes)))
    if len(shape) > MAX_RANK:
        raise EinsumError(f"a shape has {len(shape)} axes; an array has {MAX_RANK} at most")
    return Operand(shape, own_dtype or dtype, text)


def parse_index(text: str, shape: Sequence[int], name: str) -> list[range | int]:
    """NumPy's basic indexing: integers, slices and one ellipsis.

    For the shape (4, 5, 6), `-1,...,::2` gives [3, range(5), range(0, 6, 2)].
    """
    indices: list[range | int] = []
    for axis, (item, size) in enumerate(zip(_item_for_each_axis(text, len(shape), name), shape)):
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


def _item_for_each_axis(text: str, rank: int, name: str) -> list[str]:
    """Axes that are not indexed get a colon, where the ellipsis stands or else at the end."""
    items = [item.strip().replace("…", "...") for item in text.strip().removesuffix(",").split(",")]
    ellipsis = items.index("...") if "..." in items else len(items)
    before, after = items[:ellipsis], items[ellipsis + 1 :]
    given = len(before) + len(after)
    if given > rank:
        raise EinsumError(f"{name} indexes {given} axes, but the array has {plural(rank, 'axis', 'axes')}")
    return before + [":"] * (rank - given) + after


def _span(wanted: slice, size: int) -> range:
    """A step longer than the axis picks the same as one of its length, which fits in a machine's integer."""
    start, stop, step = wanted.indices(size)
    longest = max(size, 1)
    return range(start, stop, max(-longest, min(step, longest)))
