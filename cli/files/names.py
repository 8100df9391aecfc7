"""What a name on the command line stands for: `FILE[:MEMBER][[INDEX]]`, or a bare shape."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...planner.dtypes import DTYPES
from ...planner.errors import EinsumError
from ...planner.network import MAX_RANK, Operand
from ...planner.text import plural

STANDARD = "-"
_SHAPE = re.compile(r"(scalar|[0-9]{1,18}(?:[x×][0-9]{1,18})*)(?::(\w+))?")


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
            indices.append(range(size)[slice(*bounds)] if ":" in item else range(size)[int(item)])
        except IndexError:
            raise EinsumError(
                f"{name}: index {item} is out of range for axis {axis}, of size {size}"
            ) from None
        except (ValueError, TypeError):
            raise EinsumError(f"{name}: {item!r} is not an integer or a slice such as 2:10 or ::2") from None
    return indices
