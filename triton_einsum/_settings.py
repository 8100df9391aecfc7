"""A call's options."""

from collections.abc import Sequence
from typing import Any

# How to plan and run, as strings: they key the caches, and pass through a torch operator.
# The order, the precision, the memory limit, the device, and "words" or "".
Settings = tuple[str, str, str, str, str]
Optimize = bool | str | Sequence[Any] | None


def settings_of(
    optimize: Optimize, precision: str, limit: int | str | None, device: str | None, words: bool
) -> Settings:
    if not (optimize is None or isinstance(optimize, str | bool)):  # a path, perhaps of NumPy's integers
        optimize = [
            [int(i) for i in x] if hasattr(x, "__len__") and not isinstance(x, str) else x for x in optimize
        ]
    return (
        f"{optimize}",
        precision,
        "" if limit is None else f"{limit}",
        f"{device or ''}",
        "words" if words else "",
    )
