"""Libraries that come with one of the package's extras."""

from importlib import import_module
from types import ModuleType

from ..planner.errors import EinsumError


def optional(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise EinsumError(f"this needs {library}: install triton-einsum with its extra `{extra}`") from error
