"""Parsers for the values of options, in each of the ways in which people type them."""

import re
from cmath import isfinite
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import inf, isnan, nan
from typing import Any

import click

from ..planner.dtypes import DTYPES
from ..planner.errors import EinsumError
from ..planner.text import is_past_range, past_range, shorten
from ..runtime.reading import read_text
from ..triton_kernels.gpu import ALIASES, DESCRIBED

SHAPE_DTYPE = "float32"  # of a bare shape that names none
SWEPT_DTYPE = "dtype"  # the one name in --sweep that is no size
SIZE = re.compile(r"[0-9]{1,18}")  # as a bare shape takes it
DEFAULT_SLOWDOWN = 0.1  # a matter of taste: a busy machine, or a job of microseconds, needs more

_DTYPES = {
    **{name: name for name in DTYPES},
    # By bits, as safetensors and Triton count.
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
    **{f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "c64": "complex64",
    "c128": "complex128",
    # By bytes, as NumPy counts.
    **{f"{kind[0]}{size}": f"{kind}{8 * size}" for kind in ("int", "uint") for size in (1, 2, 4)},
    "f2": "float16",
    "f4": "float32",
    "c8": "complex64",
    "c16": "complex128",
    "half": "float16",
    "single": "float32",
    "double": "float64",
}
# What means one dtype to NumPy, and another to torch or safetensors.
_AMBIGUOUS = {
    "i8": "int8 or int64",
    "u8": "uint8 or uint64",
    "f8": "float64 or an 8-bit float",
    "float": "float32 or float64",
    "int": "int32 or int64",
}
_LIBRARY = re.compile(r"^(np|numpy|torch)\.")


def parse_dtype(text: str) -> str:
    """Return a dtype's full name.

    >>> [parse_dtype(x) for x in ("bf16", "F32", "torch.float16")]
    ['bfloat16', 'float32', 'float16']
    """
    typed = _LIBRARY.sub("", text.lower())
    if typed in _AMBIGUOUS:
        raise EinsumError(f"the dtype {text!r} could be {_AMBIGUOUS[typed]}; write it in full")
    if typed not in _DTYPES:
        raise EinsumError(f"unsupported dtype {shorten(text)!r}; use one of {', '.join(DTYPES)}")
    return _DTYPES[typed]


def parse_gpu(text: str) -> str:
    """Return the key of a described GPU: its architecture, or its name if another model stands for that.

    >>> [parse_gpu(x) for x in ("H100", "RTX 4090", "sm80", "8.6")]
    ['h100', 'sm_89', 'sm_80', 'sm_86']
    """
    typed = re.sub(r"[ _.-]", "", text.lower())
    name = ALIASES.get(typed, f"sm_{typed.removeprefix('sm')}")
    if name not in DESCRIBED:
        raise EinsumError(
            f"unknown GPU {shorten(text)!r}; use one of {', '.join(dict.fromkeys([*DESCRIBED, *ALIASES]))}"
        )
    return name


def parse_number(text: str) -> complex:
    """Read an int, a float or a complex number, whichever is the first to fit. The kind decides the dtype.

    >>> parse_number("2"), parse_number("1/100"), parse_number("4/2"), parse_number("1j/2")
    (2, 0.01, 2.0, 0.5j)
    """
    numerator, slash, denominator = text.partition("/")
    parts = []
    # Without its brackets, 1+2j/3 would read as two different numbers.
    if not (slash and any(map(_is_bare_sum, (numerator, denominator)))):
        with suppress(ValueError):
            parts = [_plain_number(x) for x in ((numerator, denominator) if slash else (text,))]
    if not parts or (slash and not parts[1]):
        raise EinsumError(f"{shorten(text)!r} is not a number; write it like 2, -0.5, 1/100 or 1+2j")
    if is_past_range(text):
        raise past_range(text)
    number = parts[0] / parts[1] if slash else parts[0]
    if all(x and isfinite(x) for x in parts) and not (number and isfinite(number)):
        raise past_range(text)
    return number


def _is_bare_sum(text: str) -> bool:
    return bool(re.search(r"[\d.][+-]", text)) and not text.lstrip().startswith("(")


def _plain_number(text: str) -> complex:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return complex(text)


def parse_size(text: str) -> tuple[str, int]:
    """Read a label and its size, such as `h=12`."""
    label, _, size = (part.strip() for part in text.partition("="))
    if not (label and size.isdecimal()):
        raise EinsumError(f"{shorten(text)!r} is not a label and its size; write it like h=12")
    return label, int(size)


def parse_path(text: str) -> Any:
    """Read a contraction path, as JSON or as Python prints it, given in place or in a file."""
    from ast import literal_eval

    in_place = text.lstrip().startswith(("[", "("))
    source = text if in_place else read_text(text)
    try:
        return literal_eval(source.strip()) or []  # as an option, None would mean that there is no path
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        raise EinsumError(f"{shorten(text)!r} is not a path; write it like [[0,1],[0,1]]") from None


def parse_share(text: str) -> float:
    """Read a percentage or a fraction.

    >>> parse_share("25%"), parse_share("0.25")
    (0.25, 0.25)
    """
    is_percent = text.strip().endswith("%")
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = nan
    if not 0 <= number < inf:
        raise EinsumError(f"{shorten(text)!r} is not a share; write it like 10% or 0.1")
    if is_percent:
        return number / 100
    if number >= 1:  # whoever means 10% by 10 would get a check that hardly ever fails
        raise EinsumError(f"{number:g} may mean {number:g}% or {100 * number:g}%; write it with a % sign")
    return number


def parse_sweep(text: str) -> tuple[str, list[int | str]]:
    """Read a name and its values, which are sizes or dtypes.

    >>> parse_sweep("n=512, 1024")
    ('n', [512, 1024])
    """
    name, equals, listed = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier()):
        raise EinsumError(f"{shorten(text)!r} is not a name and its values; write it like n=512,1024")
    parse = parse_dtype if name == SWEPT_DTYPE else _parse_swept_size
    return name, list(dict.fromkeys(parse(value.strip()) for value in listed.split(",")))


def _parse_swept_size(text: str) -> int:
    if not (SIZE.fullmatch(text) and int(text)):
        raise EinsumError(f"{shorten(text)!r} is not a size; write whole numbers from 1, like n=512,1024")
    return int(text)


class SpelledChoice(click.Choice[str]):
    """A choice that a shell completes under the full names, and that also takes other spellings."""

    def __init__(self, names: Iterable[str], parse: Callable[[str], str]) -> None:
        super().__init__(list(names))
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return self._parse(value)
        except EinsumError as error:
            self.fail(str(error), param, ctx)


class Amount(click.FloatRange):
    """A real number in a range, which must not turn into inf or 0 as it is read."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if is_past_range(str(value)):
            self.fail(str(past_range(value)), param, ctx)
        return super().convert(value, param, ctx)


class ToleranceAmount(Amount):
    """A tolerance. NaN is refused, since it would pass any range and no difference is more than it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if isnan(number):
            self.fail("nan is no tolerance; give a number, 0 or more.", param, ctx)
        return number
