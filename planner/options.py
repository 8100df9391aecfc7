"""How a job is planned and run. The commands and the Python functions all fill in this one type.

A field that is annotated with a `Flag` becomes an option of the command line, with no other declaration.
"""

from collections.abc import Callable
from math import inf
from typing import Annotated, NamedTuple

from .errors import EinsumError
from .text import parse_bytes

OBJECTIVES = ("time", "flops", "size")
EFFORTS = ("auto", "none", "low", "medium", "high")
PRECISIONS = ("full", "fast")
SPECIALIZATIONS = ("auto", "always", "never")
LAUNCHERS = ("auto", "driver", "torch")
# What is assumed of a job that is made to be repeated: so many that a microsecond is worth a compile.
MANY_RUNS = 10**6
PLAN_TEXT_START = '{"format"'  # the start of `Options.saved_plan` if it holds a plan's text

_ON_A_DEVICE = "run eval grad batch profile warm doctor"
_LONG_RUNNING = "run eval grad"


class Flag(NamedTuple):
    """The command line's option for a field of `Options`. Its default is the field's."""

    help: str
    commands: str = "run eval grad batch plan profile warm"  # those that take it, separated by spaces
    choices: tuple[str, ...] = ()
    parse: Callable[[str], object] | None = None  # by default, the type of the field's default, or else `str`
    metavar: str | None = None
    spelling: str = ""  # by default, the field's name with dashes
    is_file: bool = False  # whether a shell completes it as a path
    above: float | None = None  # the exclusive lower bound of a float
    per_batch_job: bool = False  # whether a line of `einsum batch` may also set it


def _parse_limit(text: str) -> int:
    if size := parse_bytes(text):
        return size
    raise EinsumError("it must be more than 0")


def plan_file(name: str) -> str:
    """Return the value of `Options.saved_plan` that names a file, whatever the file is called."""
    return f"./{name}" if name.startswith(PLAN_TEXT_START) else name


class KernelOptions(NamedTuple):
    """The fields of `Options` that a kernel's choice reads. Jobs that agree on them share prepared steps.

    A field that is added here, under its name in `Options`, reaches each family's `LoweringContext`.
    """

    precision: str = "full"  # or "fast", which allows TF32


DEFAULT_KERNELS = KernelOptions()


class Options(NamedTuple):
    """The settings that decide how a job is computed, as opposed to what it computes.

    `--effort high --memory-limit 1KiB --device cpu`, or the same keywords in Python, make
    `Options(effort="high", memory_limit=1024, device="cpu")`.
    """

    # The contraction path.
    minimize: Annotated[str, Flag("What the contraction path is chosen for.", choices=OBJECTIVES)] = "time"
    effort: Annotated[str, Flag("How long to search, above 8 operands.", choices=EFFORTS)] = "auto"
    seed: Annotated[int, Flag("Seed the search for a contraction path.")] = 0
    # It is kept as the user gave it, and `from_path` checks it.
    path: Annotated[
        object,
        Flag(
            "Use this path from opt_einsum or cotengra: '[[0,1],[0,1]]'.",
            "run grad plan profile warm",
            metavar="JSON|FILE",
        ),
    ] = None

    # The slices.
    # Bytes on the device. By default the device sets the limit.
    memory_limit: Annotated[
        int | None,
        Flag(
            "Slice the work to fit this, such as 8GiB.",
            "run eval grad batch plan warm",
            parse=_parse_limit,
            metavar="SIZE",
        ),
    ] = None
    # Bytes of a value inside a region, which should stay in a cache. The device sets it. This suits a GPU.
    block_bytes: int = 32 << 20
    spill: bool = True  # whether an einsum may be cut into stages with a file between them
    # The JSON itself if it starts with `PLAN_TEXT_START`, or else a file's name: see `plan_file`.
    saved_plan: Annotated[
        str | None,
        Flag("Follow a plan from `einsum plan --save`.", "run eval", spelling="--plan", is_file=True),
    ] = None

    # The run.
    precision: Annotated[
        str, Flag("`fast` lets float32 products use TF32.", choices=PRECISIONS, per_batch_job=True)
    ] = "full"
    specialize: Annotated[
        str,
        Flag(
            "Compile kernels for each step's own layout. `auto` does where that pays.",
            choices=SPECIALIZATIONS,
        ),
    ] = "auto"
    runs: int = 1  # how many times the job is expected to run
    # On a cluster, this is each worker's device.
    device: Annotated[str, Flag("auto, cuda, cuda:N, cpu or interpret.", _ON_A_DEVICE, metavar="DEVICE")] = (
        "auto"
    )
    launcher: Annotated[str, Flag("How kernels reach the GPU.", _ON_A_DEVICE, LAUNCHERS)] = "auto"
    checkpoint: Annotated[
        str | None,
        Flag("Keep progress here, and resume from it.", _LONG_RUNNING, metavar="DIR", is_file=True),
    ] = None
    cluster: Annotated[
        str | None,
        Flag("Send slices to a Dask scheduler, or to local workers.", _LONG_RUNNING, metavar="ADDRESS|local"),
    ] = None
    cluster_timeout: Annotated[
        float,
        Flag(
            "How long to wait for the scheduler, and for its first worker.",
            _LONG_RUNNING,
            metavar="SECONDS",
            above=0,
        ),
    ] = 30

    @property
    def expected_runs(self) -> float:
        """The runs over which a compile is amortised. Infinitely many pay for any compile, and 0 for none."""
        return {"auto": self.runs, "always": inf, "never": 0}[self.specialize]

    @property
    def for_kernels(self) -> KernelOptions:
        return KernelOptions(*(getattr(self, name) for name in KernelOptions._fields))

    def repeated(self, times: int = MANY_RUNS) -> "Options":
        """Return the options of a job that runs `times` times in each run of this one."""
        return self._replace(runs=min(MANY_RUNS, self.runs * times))
