"""One run: learns its setting, takes up the earlier results that still hold, and does what is left."""

import re
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import click

from ..common import Row, cores, versions
from .parts import GPU, MACHINE, START, Part, Setup, has_failed
from .pool import Pool
from .results import Results, code_digest, digest, tests_digest

# A test worker's share of the GPU's memory: its context, and room for all but the few largest tests.
_WORKER_BYTES = 4 << 30
_PROGRESS_SECONDS = 15  # between lines of progress, so that a run's whole output stays short


class Machine(NamedTuple):
    results: Results  # with no unit in it yet
    most_workers: int


class Selection(NamedTuple):
    """Which units a run is for."""

    pattern: re.Pattern[str]  # is searched for in "PART UNIT"
    failed: set[tuple[str, str]] | None  # if given, only these units of these parts, and afresh

    def has_part(self, part: str) -> bool:
        return self.failed is None or any(part == failed_part for failed_part, _ in self.failed)

    def pending(self, part: str, rows: dict[str, Row | None]) -> list[str]:
        names = [name for name in rows if name != START and self.pattern.search(f"{part} {name}")]
        if self.failed is None:
            return [name for name in names if rows[name] is None]
        never_started = (part, START) in self.failed
        return [name for name in names if (part, name) in self.failed or (never_started and not rows[name])]


def say(text: str) -> None:
    click.echo(text, err=True)


def examine(pool: Pool, setup: Setup, commit: str | None) -> Machine:
    found = {}
    with closing(pool.run(setup._replace(part=MACHINE), 1, list)) as answers:
        for name, row in answers:
            if name in (GPU, START) and has_failed(row):
                raise click.ClickException(f"{row['reason']}; `einsum doctor` may say more")
            found[name] = row
    facts = found.pop(GPU)
    loaded = {name: row["version"] for name, row in found.items() if "version" in row}
    missing = {name: row.get("missing") or row["reason"] for name, row in found.items() if name not in loaded}
    setting = {
        "gpu": facts["gpu"],
        "cores": cores(),
        "versions": {"CUDA driver": facts["driver"]} | versions() | loaded,
        "code": code_digest(),
        "small": setup.small,
    }
    most_workers = max(1, min(cores(), facts["free_bytes"] // _WORKER_BYTES))
    return Machine(Results(setting, tests_digest(Path(setup.tests)), commit, missing), most_workers)


def resume(results: Results, path: Path) -> set[tuple[str, str]]:
    """Take up the file at `path`, or move it aside if it has another setting. Returns what failed in it."""
    if not path.exists():
        return set()
    try:
        earlier = Results.load(path)
    except ValueError as error:
        raise click.ClickException(f"cannot resume from {path}: {error}") from error
    if changed := results.differences(earlier):
        aside = path.rename(path.with_stem(f"{path.stem}-{digest([path])}"))
        say(f"starting afresh: {', '.join(changed)} changed. The earlier results are now {aside}")
    else:
        results.continue_from(earlier)
        if results.tests != earlier.tests:
            say("the tests changed, so their outcomes are dropped")
    return {(part, name) for part, name, _ in earlier.failures()}


class Run(NamedTuple):
    pool: Pool
    setup: Setup
    results: Results
    path: Path
    selection: Selection
    most_workers: int

    def do(self, part: Part) -> None:
        """Its pending units. The file is written after each."""
        rows = self.results.parts.setdefault(part.name, {})
        workers = min(self.most_workers, part.most_workers or self.most_workers)
        rows.pop(START, None)
        if rows:  # their names are known from an earlier run
            workers = min(workers, len(self.selection.pending(part.name, rows)))
        queued: list[str] = []

        def choose(names: list[str]) -> list[str]:
            rows.update({name: rows.get(name) for name in names})
            queued.extend(self.selection.pending(part.name, rows))
            say(f"{part.name}: {len(queued)} of {len(names)} to run")
            return queued

        last_said = time.monotonic()
        with closing(self.pool.run(self.setup._replace(part=part), workers, choose)) as answers:
            for count, (name, row) in enumerate(answers, 1):
                rows[name] = row
                self.results.save(self.path)
                if time.monotonic() > last_said + _PROGRESS_SECONDS:
                    last_said = time.monotonic()
                    failed = sum(map(has_failed, rows.values()))
                    say(f"{part.name}: {count} of {len(queued)} done, {failed} failed")
