"""Runs all that only a GPU can show, the most telling first, into one results file.

The PARTS are doctor, conformance (the cases on both launchers), tests (the rest of tests/gpu), and the
benchmarks kernels, files and calls. Run it again to go on where it stopped.

The exit code is 1 if anything in the file has failed, or else 3 if the run stopped before its end.
"""

import os
import re
import signal
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import click

from triton_einsum.runtime.compile.kernel_cache import kernel_folder
from triton_einsum.runtime.folders import locked

from ..common import RESULTS, ROOT, commit, python_path
from .parts import MACHINE, PARTS, Setup
from .pool import OutOfTime, Pool
from .processes import GRACE_SECONDS, adopt_orphans
from .run import Run, Selection, examine, resume, say
from .summary import summary

_FAILED, _STOPPED = 1, 3
# For this process's start, and at the end to stop the workers, remove their files and print the summary.
_RESERVED_SECONDS = GRACE_SECONDS + 3


def _environment(scratch: Path) -> dict[str, str]:
    """The workers share the user's compiled kernels, but no tuned choices: the figures are the defaults'."""
    kernel_folder().mkdir(parents=True, exist_ok=True)
    (scratch / kernel_folder().name).symlink_to(kernel_folder().absolute())
    return {
        "EINSUM_CACHE_DIR": str(scratch),
        "TRITON_CACHE_DIR": os.path.abspath(os.environ.get("TRITON_CACHE_DIR") or scratch / "triton"),
        "PYTHONPATH": python_path(),
    }


def _pattern(_context: click.Context, _option: click.Parameter, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise click.BadParameter(str(error)) from error


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice([part.name for part in PARTS]), metavar="[PARTS]...")
@click.option(
    "--minutes", type=click.FloatRange(0.1), default=9, show_default=True, help="End within this time."
)
@click.option("--out", type=Path, default=RESULTS, help="The results' folder.  [default: benchmarks/results]")
@click.option("--only", default="", callback=_pattern, metavar="REGEX", help="Pick from each 'PART UNIT'.")
@click.option("--failed", is_flag=True, help="Run only what failed last time, even if the code has changed.")
@click.option("--small", is_flag=True, help="Rehearse the benchmarks at small sizes, into rehearsal.json.")
@click.option("--jobs", type=click.IntRange(1), help="Tests at a time.  [default: one for each core]")
@click.option("--patience", type=click.FloatRange(1), help="Seconds after which a unit counts as hung.")
@click.option("--commit", "named_commit", help="What to record, in a copy of the tree that has no .git.")
@click.option("--tests", type=Path, default=ROOT / "tests/gpu", hidden=True)
def main(
    parts: tuple[str, ...],
    minutes: float,
    out: Path,
    only: re.Pattern[str],
    failed: bool,
    small: bool,
    jobs: int | None,
    patience: float | None,
    named_commit: str | None,
    tests: Path,
) -> None:
    deadline = time.monotonic() + 60 * minutes - _RESERVED_SECONDS
    adopt_orphans()
    for request_to_stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(request_to_stop, signal.default_int_handler)
    out.mkdir(parents=True, exist_ok=True)

    with ExitStack() as held:
        try:
            held.enter_context(locked(out, wait=False))
        except BlockingIOError:
            raise click.ClickException(f"another run is writing to {out}") from None
        scratch = held.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        pool = Pool(_environment(Path(scratch)), deadline, patience)
        setup = Setup(MACHINE, small, {}, str(tests.resolve()), scratch)
        try:
            results, most_workers = examine(pool, setup, named_commit or commit())
        except OutOfTime as stop:
            raise click.ClickException(f"{stop}, while finding the GPU and loading the peers") from None

        path = out / ("rehearsal.json" if results.not_real else "hardware.json")
        failed_before = resume(results, path)
        selection = Selection(only, failed_before if failed else None)
        run = Run(
            pool, setup._replace(missing=results.missing), results, path, selection, jobs or most_workers
        )
        stopped = ""
        try:
            for part in PARTS:
                if (part.name in parts or not parts) and selection.has_part(part.name):
                    run.do(part)
        except (OutOfTime, KeyboardInterrupt) as stop:
            stopped = str(stop) or "it was interrupted"
        results.save(path)

    if not results.commit:
        say("there is no .git here: name the commit with --commit")
    click.echo(f"\n{summary(results)}\n\nThe results are in {path}.")
    if stopped:
        click.echo(f"The run stopped before its end: {stopped}. Run it again to go on.")
    sys.exit(_FAILED if any(results.failures()) else _STOPPED if stopped else 0)


if __name__ == "__main__":
    main()
