"""A call's options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

Optimize = bool | str | Sequence[Any] | None


class Settings(NamedTuple):
    """How to plan and run. All are strings, which key the caches and pass through torch's operator.

    Exported models store them joined by "|" in this order, so it must never change.
    """

    optimize: str  # an objective, another library's name for a search, or a path as Python writes it
    precision: str
    memory_limit: str  # a size, or "" for none
    device: str  # or "" for the default
    words: str  # "words" if labels are words, or ""

    @property
    def has_path(self) -> bool:
        return self.optimize.startswith(("[", "("))


def settings_of(
    optimize: Optimize, precision: str, limit: int | str | None, device: str | None, words: bool
) -> Settings:
    if not (optimize is None or isinstance(optimize, str | bool)):  # a path, perhaps of NumPy's integers
        optimize = [
            [int(i) for i in x] if hasattr(x, "__len__") and not isinstance(x, str) else x for x in optimize
        ]
    return Settings(
        f"{optimize}",
        precision,
        "" if limit is None else f"{limit}",
        f"{device or ''}",
        "words" if words else "",
    )
