"""Options that several commands share. Importing this does not load NumPy."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import click

from ..planner.dtypes import DTYPES
from ..planner.errors import EinsumError
from ..planner.language.equation import MAX_LENGTH
from ..planner.search.order import EFFORTS
from ..planner.search.problem import OBJECTIVES
from ..planner.text import parse_bytes, shorten
from ..runtime.devices.registry import LAUNCHERS
from ..runtime.reading import read_text
from ..triton_kernels.gpu import DESCRIBED
from .repeats import note_repeated

F = TypeVar("F", bound=Callable[..., Any])
PRECISIONS = ("full", "fast")


class Request(NamedTuple):
    """What to compute. A batch job has the same fields."""

    equation: str
    inputs: Sequence[str]
    words: bool = False
    dtype: str | None = None
    conj: Sequence[int] = ()
    scale: complex | None = None
    add: Sequence[str] = ()
    add_scale: Sequence[complex] = ()  # none, or one for each of `add`


class Planning(NamedTuple):
    minimize: str = "time"
    effort: str = "auto"
    seed: int = 0
    path: str | None = None
    memory_limit: int | None = None


def parse_number(text: str) -> complex:
    """An int, a float or a complex number, whichever is the first to fit: the kind decides the dtype."""
    for kind in (int, float, complex):
        try:
            return kind(text)
        except ValueError:
            continue
    raise EinsumError(f"{shorten(text)!r} is not a number; write it like 2, -0.5 or 1+2j")


def _limit(text: str) -> int:
    if size := parse_bytes(text):
        return size
    raise EinsumError("it must be more than 0")


def request_from(given: dict[str, Any]) -> Request:
    """From the values of `equation_options`, and of `sum_options` if the command has them."""
    arguments, file = given["arguments"], given["equation_file"]
    if file:
        arguments = (read_text(file, MAX_LENGTH + 1), *arguments)
    if not arguments:
        raise click.UsageError("Missing the equation and its operands, as in: einsum 'ij,jk->ik' a.npy b.npy")
    others = {name: given[name] for name in Request._fields[2:] if name in given}
    if len(others.get("add", ())) == 1 and len(others["add_scale"]) > 1:
        note_repeated("--add-scale", len(others["add_scale"]))
        others["add_scale"] = others["add_scale"][-1:]
    return Request(arguments[0], arguments[1:], **others)


def planning_from(given: dict[str, Any]) -> Planning:
    return Planning(**{name: given[name] for name in Planning._fields if name in given})


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


FILE = click.Path(path_type=str, readable=False)  # completes as a file, and leaves the checks to us


def equation_options(operand: str) -> Callable[[F], F]:
    return _together(
        click.argument("arguments", nargs=-1, type=FILE, metavar=f"EQUATION {operand}..."),
        click.option("-f", "--equation-file", type=FILE, help="Read the equation from a file instead."),
        click.option("--words", is_flag=True, help="Labels are words: 'batch q d, batch k d -> batch q k'."),
        dtype_option("Compute in this dtype.  [default: NumPy's for the operands]"),
        click.option(
            "--conj", type=int, multiple=True, metavar="N", help="Conjugate operand N, counted from 0."
        ),
    )


def dtype_option(text: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(
        "--dtype", type=click.Choice(list(DTYPES)), metavar="DTYPE", default=default, help=text
    )


sum_options = _together(
    click.option("--scale", type=parse_number, metavar="NUMBER", help="Multiply the einsum by this."),
    click.option("--add", type=FILE, multiple=True, metavar="INPUT", help="Add this array to the result."),
    click.option(
        "--add-scale",
        type=parse_number,
        multiple=True,
        metavar="NUMBER",
        help="Multiply an added array by this: one for each --add.",
    ),
)
search_options = _together(
    click.option(
        "--minimize",
        type=click.Choice(OBJECTIVES),
        default="time",
        show_default=True,
        help="What the order is chosen for.",
    ),
    click.option(
        "--effort",
        type=click.Choice(EFFORTS),
        default="auto",
        show_default=True,
        help="How long to search, above 8 operands.",
    ),
    click.option("--seed", type=int, default=0, show_default=True, help="Of the search."),
)
path_option = click.option(
    "--path", metavar="JSON|FILE", help="Use this order from opt_einsum or cotengra: '[[0,1],[0,1]]'."
)
limit_option = click.option(
    "--memory-limit", type=_limit, metavar="SIZE", help="Slice the work to fit this, such as 8GiB."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="full",
    show_default=True,
    help="`fast` lets float32 products use TF32.",
)
device_options = _together(
    click.option(
        "--device",
        default="auto",
        show_default=True,
        metavar="DEVICE",
        help="auto, cuda, cuda:N, cpu or interpret.",
    ),
    click.option(
        "--launcher",
        type=click.Choice(LAUNCHERS),
        default="auto",
        show_default=True,
        help="How kernels reach the GPU.",
    ),
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
verbose_option = click.option(
    "-v", "--verbose", is_flag=True, help="Show the device, the plan and the time by phase."
)


def gpu_option(text: str) -> Callable[[F], F]:
    return click.option("--gpu", type=click.Choice(list(DESCRIBED)), help=text)


def parse_path(text: str) -> Any:
    """A path as JSON or as Python prints it, given in place or in a file."""
    from ast import literal_eval

    source = read_text(text) if not text.lstrip().startswith(("[", "(")) else text
    try:
        return literal_eval(source.strip())
    except (ValueError, SyntaxError, MemoryError, RecursionError, TypeError):
        raise EinsumError(f"{shorten(text)!r} is not a path; write it like [[0,1],[0,1]]") from None
