"""The table of options, from which each command's parameters and a batch job's JSON fields are generated.

The rows for the fields of `Options` come from the `Flag` on each field. Importing this does not load NumPy.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import click

from ..planner.dtypes import DTYPES
from ..planner.ir.expr import SEMIRINGS
from ..planner.options import Flag, Options, plan_file
from ..runtime.devices.registry import parse_device, wake
from ..triton_kernels.gpu import DESCRIBED
from .spellings import (
    DEFAULT_SLOWDOWN,
    SHAPE_DTYPE,
    Amount,
    SpelledChoice,
    ToleranceAmount,
    parse_dtype,
    parse_gpu,
    parse_number,
    parse_path,
    parse_share,
    parse_size,
    parse_sweep,
)

FILE = click.Path(path_type=str, readable=False)  # a shell completes it as a file, and we check it later
DTYPE = SpelledChoice(DTYPES, parse_dtype)
_GPU = SpelledChoice(DESCRIBED, parse_gpu)
_TEXT_FORMAT = click.Choice(("text", "csv", "json"))


class Option(NamedTuple):
    """One command-line option, with the commands that take it.

    A flag whose meaning depends on the command has one row for each meaning.
    """

    spelling: str  # such as "-o --output"
    commands: str  # those that take it, separated by spaces
    help: str | None
    type: Any = bool  # anything that click takes as a type; `bool` makes a flag
    metavar: str | None = None
    name: str = (
        ""  # of its parameter, and of its field in `Request` or `Options`; by default from the spelling
    )
    multiple: bool = False
    default: Any = None  # which the help shows, unless its text already does
    only_for: Literal["an equation", "a program", ""] = ""  # in a command that takes either
    per_batch_job: bool = False  # whether a line of `einsum batch` has it as a field

    @property
    def flag(self) -> str:
        """The long spelling."""
        return self.spelling.split()[-1]

    @property
    def key(self) -> str:
        return self.name or self.flag.removeprefix("--").replace("-", "_")

    def as_parameter(self) -> click.Option:
        names = [*self.spelling.split(), self.key]
        if self.type is bool:
            return click.Option(names, is_flag=True, help=self.help)
        shown = "[default:" not in (self.help or "")
        default = {} if self.default is None else {"default": self.default, "show_default": shown}
        return click.Option(
            names, type=self.type, metavar=self.metavar, multiple=self.multiple, help=self.help, **default
        )


def _rows_of_fields() -> Iterator[Option]:
    """Yield a row for each field of `Options` that has a `Flag`."""
    for name, annotation in Options.__annotations__.items():
        for flag in getattr(annotation, "__metadata__", ()):
            default = Options._field_defaults[name]
            yield Option(
                flag.spelling or f"--{name.replace('_', '-')}",
                flag.commands,
                flag.help,
                _type_of(flag, default),
                flag.metavar,
                name,
                default=default,
                only_for="an equation" if name == "path" else "",
                per_batch_job=flag.per_batch_job,
            )


def _type_of(flag: Flag, default: object) -> Any:
    if flag.choices:
        return click.Choice(flag.choices)
    if flag.above is not None:
        return Amount(flag.above, min_open=True)
    return FILE if flag.is_file else flag.parse or (str if default is None else type(default))


_EQUATIONS = "run grad plan profile warm"
_EPILOGUES = "run plan warm"

# A command's help lists its options in this order.
# fmt: off
TABLE = (
    # What to compute. Each of these but --of is a field of `Request`.
    Option("-f --equation-file", _EQUATIONS, "Read the equation from a file instead.", FILE, name="source"),
    Option("-f --file", "eval", "Read the program from a file instead.", FILE, name="source"),
    Option("--words", _EQUATIONS, "Labels are words: 'batch q d, batch k d -> batch q k'.",
           only_for="an equation", per_batch_job=True),
    Option("--size", f"{_EQUATIONS} eval", "The size of a label in a group, or of an index: --size h=12.",
           parse_size, "LABEL=N", "sizes", multiple=True, per_batch_job=True),
    Option("--dtype", _EQUATIONS, "Compute in this dtype.  [default: NumPy's for the operands]", DTYPE,
           "DTYPE", per_batch_job=True),
    Option("--dtype", "eval", "Cast each input array to this dtype.", DTYPE, "DTYPE"),
    Option("--out-dtype", "run eval plan warm", "Round the result to this dtype, once, at the end.", DTYPE,
           "DTYPE", per_batch_job=True),
    Option("--conj", _EQUATIONS, "Conjugate operand N, counted from 0.", int, "N",
           multiple=True, only_for="an equation", per_batch_job=True),
    Option("--scale", _EPILOGUES, "Multiply the einsum by this.", parse_number, "NUMBER",
           only_for="an equation", per_batch_job=True),
    Option("--add", _EPILOGUES, "Add this array to the result.", FILE, "INPUT",
           multiple=True, only_for="an equation", per_batch_job=True),
    Option("--add-scale", _EPILOGUES, "Multiply an added array by this: one for each --add.", parse_number,
           "NUMBER", multiple=True, only_for="an equation", per_batch_job=True),
    Option("--semiring", _EQUATIONS, "Use these operations in place of sum and product.",
           click.Choice(list(SEMIRINGS)), only_for="an equation", per_batch_job=True),
    Option("--repeat", "eval grad plan warm", "Run a program's statements N times.", click.IntRange(1), "N",
           only_for="a program"),
    Option("--until", "eval plan warm", "Stop repeating once this holds: 'change < 1e-9'.", str, "CONDITION",
           only_for="a program"),
    Option("--of", "grad", "The variable to differentiate.  [default: the last statement's]", str, "NAME",
           only_for="a program"),
    Option("--wrt", "grad", "An operand, counted from 0, or an input's name.  [default: all]", str, "N|NAME",
           multiple=True),
    Option("--cotangent", "grad", "The gradient for the result.  [default: ones]", FILE, "INPUT"),

    # What to write, and what to say. These are fields of `Request` too.
    Option("-o --output", "run", "Write here, whole or not at all.  [default: standard output]", FILE),
    Option("-o --output", "eval",
           "Write a variable here.  [default: the last statement's, to standard output]", FILE,
           "[NAME=]OUTPUT", "outputs", multiple=True),
    Option("-o --output", "grad", "One for each gradient, in order, or one container for all.", FILE,
           name="outputs", multiple=True),
    Option("-o --output", "plan profile warm", "An output of a program.", FILE, "NAME", "outputs",
           multiple=True, only_for="a program"),
    Option("--format", "run eval", "Write numbers that read back exactly, in place of .npy bytes.",
           _TEXT_FORMAT, name="text_format"),
    Option("--assignment", "run", "With a max or a min, write each label's best value as JSON.", FILE),
    Option("--strip-exponent", "run",
           "Keep within a float's range: the result is the output times ten to the scalar in this file.",
           FILE, per_batch_job=True),
    Option("--check", "run eval", "Compare with NumPy in float64; exit 1 if out of tolerance."),
    Option("--check", "grad", "Compare with finite differences in float64; exit 1 if out of tolerance."),
    Option("-v --verbose", "run eval grad", "Show the device, the plan and the time by phase."),

    # How to compute it.
    *_rows_of_fields(),

    # Reports.
    Option("--gpu", "plan", "The GPU whose kernels are shown.  [default: sm_90]", _GPU, "GPU"),
    Option("--gpu", "warm", "Compile for this GPU.  [default: the device's, or else sm_90]", _GPU, "GPU"),
    Option("--against", "profile", "Also time this library.", click.Choice(("torch", "numpy", "cupy")),
           multiple=True),
    Option("--repeats", "profile", "Timed runs of each step.", click.IntRange(1), default=9),
    Option("--tune", "profile", "Search tiles for these shapes, and keep the winners for this GPU."),
    Option("--sweep", "profile", "Time each value of a name in shapes such as nxn, or of dtype.", parse_sweep,
           "NAME=A,B,...", multiple=True),
    Option("--baseline", "profile", "Compare with an earlier --json, and exit 1 if slower.", FILE),
    Option("--max-slowdown", "profile",
           f"What --baseline allows, such as 5% or 0.05.  [default: {DEFAULT_SLOWDOWN:.0%}]", parse_share,
           "SHARE"),
    Option("--format", "profile", "How to print the report.  [default: text]", _TEXT_FORMAT),
    Option("--rtol", "diff", "Tolerance, as a share of SECOND's element.", ToleranceAmount(0)),
    Option("--atol", "diff", "Tolerance, absolute.", ToleranceAmount(0)),
    Option("--list", "show", "Only names, shapes and dtypes, from the headers.", name="as_list"),
    Option("--json", "show", "Print one JSON object for each array.", name="as_json"),
    Option("--json", "plan profile diff doctor cache-show", "Print one JSON object.", name="as_json"),
    Option("--save", "plan", "Save the plan for `einsum run --plan` or `einsum eval --plan`.", FILE),
    Option("--image", "plan", "Draw the contraction tree as .png, .svg or .pdf.", FILE,
           only_for="an equation"),
    Option("--explain", "plan", "Say what bounds each step, its launches, and what lost to it."),
    Option("--trace", "profile", "Write a trace for Perfetto.", FILE),
    Option("--plot", "profile", "Draw a roofline, or a sweep, as .png, .svg or .pdf.", FILE),
    Option("--emit", "plan profile", "Write the kernels, and a script that runs each step.", FILE, "DIR"),
    Option("--gpu", "profile", "The GPU that --emit compiles for.  [default: the device's, or else sm_90]",
           _GPU, "GPU"),

    # The small tools.
    Option("-o --output", "random", "One for each shape, in order.", FILE, name="outputs", multiple=True),
    Option("--dtype", "random", f"For shapes that name none.  [default: {SHAPE_DTYPE}]", DTYPE, "DTYPE",
           default=SHAPE_DTYPE),
    Option("--seed", "random", None, click.IntRange(0), default=0),
    Option("--tuned", "clear", "Also forget what `einsum profile --tune` found."),
)
# fmt: on


class TableCommand(click.Command):
    """A command that takes its options from the table, and warns of one that is given more than once."""

    def __init__(self, name: str, params: list[click.Parameter], listed_as: str = "", **rest: Any) -> None:
        """Add the table's rows to the arguments. `listed_as` is the command's name there, if it differs."""
        self.rows = [x for x in TABLE if (listed_as or name) in x.commands.split()]
        super().__init__(name, params=[*params, *(x.as_parameter() for x in self.rows)], **rest)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # Only click's parser sees how often an option came, so it runs once more beforehand.
        _, _, mentions = self.make_parser(ctx).parse_args(list(args))
        is_completing = ctx.resilient_parsing  # a shell is asking, and wants no warnings
        for option, count in Counter(mentions).items():
            takes_one_value = isinstance(option, click.Option) and not (option.multiple or option.is_flag)
            if takes_one_value and count > 1 and not is_completing:
                warn_of_repeat(max(option.opts, key=len), count)
        return super().parse_args(ctx, args)


def warn_of_repeat(name: str, count: int) -> None:
    """Say that only the last of several values counts."""
    from .display.progress import note

    note(f"{name} is given {count} times, and only the last is used")


def options_from(given: dict[str, Any]) -> Options:
    """Collect the `Options` from a command's parsed parameters."""
    options = Options(**{name: given[name] for name in Options._fields if name in given})
    if options.saved_plan and options.path:
        raise click.UsageError("--plan already holds a contraction path; leave out --path.")
    if options.saved_plan:
        return options._replace(saved_plan=plan_file(options.saved_plan))
    return options if options.path is None else options._replace(path=parse_path(given["path"]))


def wake_device(options: Options) -> None:
    """Refuse a bad device name before any input is read, and let the GPU start while the modules load."""
    parse_device(options.device)
    if options.cluster is None:
        wake(options.device)
