"""What a running job reports to its caller: its progress, and its time by activity."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

PHASES = ("start", "plan", "compile", "read", "kernels", "write")


class Monitor:
    """Counts a job's time and slices. A subclass shows progress by overriding the notifications."""

    def __init__(self, exact: bool = False) -> None:
        """Start counting. With `exact`, the job waits for its kernels before it writes, to time each."""
        self.exact = exact
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.slices_done = 0
        self.slices_skipped = 0  # that a checkpoint already held

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Add the wall time of a wait to one of `PHASES`. Work that overlaps other work is not counted."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] += time.perf_counter() - start

    def moved(self, count: int) -> None:
        """Note that `count` bytes were read or written. The transfer threads call this."""

    def compiled(self, count: int, total: int) -> None:
        """Note that `count` of the `total` kernels that the job waits for are compiled."""

    def iterated(self, count: int) -> None:
        """Note that a program has finished `count` iterations."""

    def tested(self, count: int, sides: Sequence[complex]) -> None:
        """Note the two sides of a program's condition after `count` iterations."""

    def advanced(self, count: int = 1) -> None:
        """Note that `count` slices were computed or, on a GPU, queued."""
        self.slices_done += count
