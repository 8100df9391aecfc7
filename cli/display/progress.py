"""What a job shows on standard error: progress on a terminal, and the time by phase."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import click

from ...planner.text import plural, printable, show_bytes, show_seconds
from ...runtime.execute.monitor import Monitor

_QUIET_SECONDS = 1.0  # a shorter job shows no progress. Not measured.
_REDRAW_SECONDS = 0.2  # slow enough to read. Not measured.
_NEVER = float("inf")
_CLEAR_LINE = "\r\x1b[K"  # to the line's start, then ANSI's "erase to its end"


def note(text: str) -> None:
    """Print a warning on standard error."""
    with suppress(OSError):  # a warning that cannot be printed must not fail the job
        click.echo(f"einsum: {printable(text)}", err=True)


def show_phases(monitor: Monitor) -> str:
    return ", ".join(f"{name} {show_seconds(seconds)}" for name, seconds in monitor.seconds.items())


class _Iterations(NamedTuple):
    """The progress of a program that repeats."""

    resumed: int  # iterations that a checkpoint held
    done: int  # including the resumed ones
    most: int
    may_stop: bool  # whether a condition can end them sooner


class Display(Monitor):
    """A progress line, which appears once a job has run for a second and is erased when its block ends.

    It reads `slice 12 of 64, about ... left`. A job of one slice counts the bytes moved instead, and a
    program that repeats counts its iterations. A job that waits for the compiler counts its kernels.
    """

    def __init__(self, exact: bool) -> None:
        super().__init__(exact)
        self._terminal = os.isatty(2)
        self._lock = threading.Lock()  # the threads that move data report too
        self._total_slices = self._total_bytes = self._moved_bytes = 0
        self._iterations: _Iterations | None = None
        self._shown_sides: Sequence[str] = ()
        self._began = self._next_draw = _NEVER  # on the monotonic clock
        self._drawn = False  # whether there is a line to erase

    def begin(self, slices: int, traffic: int) -> None:
        """Start showing a job's progress. `traffic` is the bytes that it is expected to read and write."""
        self._total_slices, self._total_bytes, self._moved_bytes = slices, traffic, 0
        self._iterations, self.slices_done = None, 0
        self._began = time.monotonic()
        self._next_draw = self._began + _QUIET_SECONDS

    def begin_iterations(self, done: int, most: int, may_stop: bool, shown: Sequence[str] = ()) -> None:
        """Start showing a loop's progress. `shown` has the text of each side of its condition, to print.

        An empty text leaves its side out.
        """
        self.begin(0, 0)
        self._shown_sides = shown
        self._iterations = _Iterations(done, done, most, may_stop)

    def compiled(self, count: int, total: int) -> None:
        with self._lock:
            self._draw(f"compiling: {count} of {plural(total, 'kernel')} done")

    def iterated(self, count: int) -> None:
        with self._lock:
            self._iterations = self._iterations and self._iterations._replace(done=count)
            self._draw()

    def tested(self, count: int, sides: Sequence[complex]) -> None:
        if shown := [f"{text} = {value:.6g}" for text, value in zip(self._shown_sides, sides) if text]:
            with self._lock:
                if self._drawn:
                    click.echo(_CLEAR_LINE, err=True, nl=False)
                note(f"iteration {count:,}: {', '.join(shown)}")

    def moved(self, count: int) -> None:
        with self._lock:
            self._moved_bytes += count
            self._draw()

    def advanced(self, count: int = 1) -> None:
        with self._lock:
            super().advanced(count)
            self._draw()

    def _draw(self, text: str = "") -> None:
        now = time.monotonic()
        if not self._terminal or now < self._next_draw:
            return
        self._next_draw = now + _REDRAW_SECONDS
        self._drawn = True
        click.echo(f"{_CLEAR_LINE}{text or self._progress(now)}", err=True, nl=False)

    def _progress(self, now: float) -> str:
        if self._iterations:
            resumed, count, most, may_stop = self._iterations
            done, left = count - resumed, 0 if may_stop else most - count
            text = f"iteration {min(count + 1, most):,} of {'at most ' if may_stop else ''}{most:,}"
        elif self._total_slices > 1:
            done = self.slices_done  # without those that a checkpoint held, which took no time
            left = max(0, self._total_slices - done - self.slices_skipped)
            text = f"slice {self._total_slices - left:,} of {self._total_slices:,}"
        else:
            done = self._moved_bytes
            left = max(0, self._total_bytes - done)
            text = f"{show_bytes(done)} of {show_bytes(self._total_bytes)} moved"
        if done and left:
            text += f", about {show_seconds((now - self._began) * left / done)} left"
        return text

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._next_draw = _NEVER
            if self._drawn:
                click.echo(_CLEAR_LINE, err=True, nl=False)
