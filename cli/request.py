"""The record of what a user asked for, as it was typed. Importing this does not load NumPy."""

import re
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import click

from ..planner.errors import EinsumError
from ..planner.language.equation import MAX_LENGTH
from ..planner.text import shorten
from ..runtime.reading import read_text
from .options import TableCommand, warn_of_repeat

_MISSING_EQUATION = "Missing the equation and its operands, as in: einsum 'ij,jk->ik' a.npy b.npy"
_MISSING_PROGRAM = "Missing the program, as in: einsum eval 'y[i] = A[i,k] * x[k]' A=a.npy x=x.npy"


class Request(NamedTuple):
    """A record of what to compute and where to write it, from a command line or from a line of a batch.

    `einsum 'ij,jk->ik' a.npy b.npy --conj 0 --scale 2 --add c.npy` asks for `2 * conj(a) @ b + c`:

        Request("ij,jk->ik", ("a.npy", "b.npy"), conj=(0,), scale=2, add=("c.npy",))

    `einsum eval -f ccsd.ein water.npz --repeat 40 -o energy=e.npy` is

        Request("half[i,j,a,b] = ...", ("water.npz",), is_program=True, source="ccsd.ein", repeat=40,
                outputs=("e.npy",), output_names=("energy",))
    """

    text: str  # the equation or the program
    inputs: Sequence[str]  # names as `files/names.py` reads them; a program's may start with NAME=
    is_program: bool = False
    source: str = ""  # the file that the text came from, if any
    dtype: str | None = None  # to compute in, and of a bare shape that names none
    out_dtype: str | None = None  # to which each output is rounded, once
    sizes: Sequence[tuple[str, int]] = ()  # of labels or indices, where the shapes do not tell them

    # An equation's.
    words: bool = False  # whether labels are words instead of letters
    conj: Sequence[int] = ()  # the operands to conjugate, counted from 0
    scale: complex | None = None  # multiplies the einsum, and not what is added to it
    add: Sequence[str] = ()  # inputs that are added to the result
    add_scale: Sequence[complex] = ()  # none, or one for each of `add`
    semiring: str | None = None  # one of `SEMIRINGS`, in place of a sum of products
    strip_exponent: str | None = None  # where to write e, if the output is to be result / 10**e
    assignment: str | None = None  # where to write the indices of the best term

    # A program's.
    repeat: int = 1  # the most iterations
    until: str | None = None  # the condition that ends them sooner

    # A gradient's.
    differentiate: bool = False  # whether the outputs are gradients, in place of the result
    wrt: Sequence[str] = ()  # the inputs to differentiate for, by position or by name; by default all
    cotangent: str | None = None  # the gradient for the result; by default ones

    outputs: Sequence[str] = ()  # where to write; by default, to standard output
    output_names: Sequence[str | None] = ()  # a program's variable for each output; None is the last assigned
    text_format: str | None = None
    check: bool = False
    verbose: bool = False


def sizes_in(request: Request) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for label, size in request.sizes:
        if sizes.setdefault(label, size) != size:
            raise EinsumError(f"label {shorten(label)!r} is given sizes {sizes[label]} and {size}; keep one")
    return sizes


def is_name(text: str, program: str) -> bool:
    """Return whether a text can name a variable. One with dots must start as a dotted name of the program."""
    first, *others = text.split(".")
    if not (first.isidentifier() and all(x.isidentifier() or x.isdecimal() for x in others)):
        return False
    return not others or bool(re.search(rf"(?<![\w.]){first}\s*(\.|\[[^\],]*\]\s*[.[])", program))


def split_name(text: str, program: str = "") -> tuple[str | None, str]:
    """Split the `NAME=` from a program's input or output, if it has one.

    >>> split_name("y=out.npy"), split_name("./y=out.npy")
    (('y', 'out.npy'), (None, './y=out.npy'))
    """
    name, equals, rest = text.partition("=")
    return (name, rest) if equals and is_name(name, program) else (None, text)


def request_from(
    given: dict[str, Any], kind: Literal["equation", "program", "either"] = "either", writes: bool = True
) -> Request:
    """Build the request from a command's parsed parameters.

    Unless the command `writes` arrays, a program's output may be a bare name.
    """
    arguments = given["arguments"]
    if given["source"]:
        # One character more than is allowed, so that a text that is too long is refused and not cut short.
        arguments = (read_text(given["source"], MAX_LENGTH + 1), *arguments)
    if not arguments:
        raise click.UsageError(_MISSING_PROGRAM if kind == "program" else _MISSING_EQUATION)
    text, *inputs = arguments
    # Every statement has an equals sign, and no equation has one.
    is_program = kind == "program" or (kind == "either" and "=" in text)
    _refuse_options_for_the_other(given, "an equation" if is_program else "a program")
    if given.get("until") is not None and given.get("repeat") is None:
        raise click.UsageError("--until needs --repeat N, the most iterations to run.")
    fields = {name: given[name] for name in Request._field_defaults if given.get(name) is not None}
    request = Request(text, inputs, is_program, **fields)
    if given.get("output") is not None:
        request = request._replace(outputs=[given["output"]])
    if is_program:
        named = [(x, "") if is_name(x, text) and not writes else split_name(x, text) for x in request.outputs]
        request = request._replace(output_names=[x for x, _ in named], outputs=[x for _, x in named])
    # With a single --add, --add-scale takes one value, and so keeps the last like any such option.
    if len(request.add) == 1 and len(request.add_scale) > 1:
        warn_of_repeat("--add-scale", len(request.add_scale))
        request = request._replace(add_scale=request.add_scale[-1:])
    return request


def _refuse_options_for_the_other(given: dict[str, Any], other: str) -> None:
    command = click.get_current_context().command
    assert isinstance(command, TableCommand)
    for row in command.rows:
        if row.only_for == other and given[row.key]:
            this = "a program" if other == "an equation" else "an equation"
            raise click.UsageError(f"{row.flag} is for {other}, not {this}.")
