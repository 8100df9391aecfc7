"""What a job shows on standard error: progress on a terminal, and the time by phase."""

import os
import threading
import time
from contextlib import suppress

import click

from ...planner.text import printable, show_bytes, show_seconds
from ...runtime.execute.monitor import Monitor

_QUIET_SECONDS, _REDRAW_SECONDS = 1.0, 0.2


def note(text: str) -> None:
    with suppress(OSError):  # a remark is not worth the job
        click.echo(f"einsum: {printable(text)}", err=True)


def process_age() -> float:
    """Seconds since this process began, to the kernel's clock tick."""
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"))


def show_phases(monitor: Monitor) -> str:
    return ", ".join(f"{name} {show_seconds(seconds)}" for name, seconds in monitor.seconds.items())


class Display(Monitor):
    """One line that is redrawn once a job has run for a second."""

    def __init__(self, exact: bool) -> None:
        super().__init__(exact)
        self._terminal, self._lock = os.isatty(2), threading.Lock()
        self._slices = self._bytes = self._moved = 0
        self._began = self._next = float("inf")
        self._drawn = False

    def begin(self, slices: int, traffic: int) -> None:
        self._slices, self._bytes, self._moved = slices, traffic, 0
        self._began = time.monotonic()
        self._next = self._began + _QUIET_SECONDS

    def moved(self, count: int) -> None:
        with self._lock:
            self._moved += count
            self._draw()

    def advanced(self, count: int = 1) -> None:
        with self._lock:
            super().advanced(count)
            self._draw()

    def _draw(self) -> None:
        now = time.monotonic()
        if not self._terminal or now < self._next:
            return
        self._next, self._drawn = now + _REDRAW_SECONDS, True
        if self._slices > 1:
            done, left = self.slices_done, max(0, self._slices - self.slices_done - self.slices_skipped)
            text = f"slice {self._slices - left:,} of {self._slices:,}"
        else:
            done, left = self._moved, max(0, self._bytes - self._moved)
            text = f"{show_bytes(done)} of {show_bytes(self._bytes)} moved"
        estimate = f", about {show_seconds((now - self._began) * left / done)} left" if done and left else ""
        click.echo(f"\r\x1b[K{text}{estimate}", err=True, nl=False)

    def __enter__(self) -> "Display":
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._next = float("inf")
            if self._drawn:
                click.echo("\r\x1b[K", err=True, nl=False)
