"""Failures as one line and an exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from ..planner.errors import EinsumError

FAILED, REFUSED, BROKEN = 1, 2, 3

# What a user's input, machine or disk can cause. Anything else is a bug, and keeps its traceback.
EXPECTED = (EinsumError, RuntimeError, OSError, MemoryError)


def printable(text: str) -> str:
    """With control characters escaped, so that a name can neither break a line nor steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    if isinstance(error, MemoryError):
        return "out of host memory; try a lower --memory-limit"
    return printable(str(error) if isinstance(error, EinsumError) else str(error).partition("\n")[0])


def exit_code(error: BaseException) -> int:
    return REFUSED if isinstance(error, EinsumError) else BROKEN


@contextmanager
def reading(path: str) -> Iterator[None]:
    """A file that the user named and that cannot be read is bad input, not a failure of the disk."""
    try:
        yield
    except OSError as error:
        raise EinsumError(f"cannot read {path}: {error.strerror}") from error


def optional(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise EinsumError(f"this needs {module}: install triton-einsum with its extra `{extra}`") from error
