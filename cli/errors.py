"""Failures as one line and an exit code."""

from ..planner.errors import EinsumError
from ..planner.text import printable

FAILED, REFUSED, BROKEN = 1, 2, 3

# What a user's input, machine or disk can cause. Anything else is a bug, and keeps its traceback.
EXPECTED = (EinsumError, RuntimeError, OSError, MemoryError)


def describe(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return printable(f"{error.filename}: {error.strerror}" if error.filename else error.strerror)
    if isinstance(error, MemoryError):
        return "out of host memory; try a lower --memory-limit"
    return printable(str(error) if isinstance(error, EinsumError) else str(error).partition("\n")[0])


def exit_code(error: BaseException) -> int:
    return REFUSED if isinstance(error, EinsumError) else BROKEN
