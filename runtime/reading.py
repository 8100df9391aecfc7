"""Reads the files that the user named, with a one-line error where that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..planner.errors import EinsumError
from ..planner.text import shorten


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Report an OSError as bad input, since the user named this file. It is not a failure of the disk."""
    try:
        yield
    except OSError as error:
        raise EinsumError(f"cannot read {path}: {error.strerror}") from error


@contextmanager
def parsing(path: str, what: str) -> Iterator[None]:
    """Report a library's failure to parse a file as one line. Damage may make it raise anything."""
    try:
        yield
    except (EinsumError, MemoryError):
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0] or type(error).__name__
        raise EinsumError(
            f"{path} is a truncated, damaged or unsupported {what} ({shorten(cause, 100)}); "
            "copy or save it again"
        ) from None


def read_text(path: str, most: int = -1) -> str:
    """Return a UTF-8 file's text without any byte order mark, or only its first `most` characters."""
    try:
        with reading(path), open(path, encoding="utf-8-sig") as file:
            return file.read(most)
    except UnicodeDecodeError as error:
        raise EinsumError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def read_json(path: str) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, name: str) -> Any:
    """Return the value of a JSON text, which messages call `name`."""
    import json  # imported late, to keep start-up fast

    try:
        return json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise EinsumError(f"{name} is not valid JSON: {error}") from error
