"""Keeps a fork from happening while another thread is inside the BLAS library.

OpenBLAS stops its threads before a fork, and hangs there if another thread's product is using them. So a fork
waits for the calls in progress, and new calls wait for the fork. Calls do not wait for each other.

MKL also runs when a thread that has called it ends: it frees the thread's buffers under a lock, after Python
has let go of the thread. A child that is forked at that moment hangs in its first product. So a fork also
waits until such threads are gone.
"""

import os
import time
from collections.abc import Callable
from threading import get_ident, get_native_id, local
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.001  # forks are rare, so polling them spares every call a lock
# A thread that is still there after so long is not ending: a library's own thread has left a callback.
_MOST_ENDING_SECONDS = 1
# The identifiers of the threads on each side. A thread enters its own set before it reads the other.
_calling: set[int] = set()
_forking: set[int] = set()
_ending: dict[int, float] = {}  # when Python let go of a caller, by the system's number for it
_own = local()


def between_forks(function: Callable[..., T]) -> Callable[..., T]:
    """Return a function that calls BLAS as `function` does, but never while the process forks."""

    def call(*arguments: Any, **options: Any) -> T:
        thread = get_ident()
        try:
            _calling.add(thread)
            while _forking:
                _calling.discard(thread)
                time.sleep(_POLL_SECONDS)
                _calling.add(thread)
            if not hasattr(_own, "end"):
                _own.end = _ThreadEnd()
            return function(*arguments, **options)
        finally:
            _calling.discard(thread)

    return call


class _ThreadEnd:
    """Lies in a thread's local storage, so that it is deleted as the thread ends, and reports that end."""

    def __init__(self) -> None:
        self._thread = get_native_id()

    def __del__(
        self, native_id: Callable[[], int] = get_native_id, pid: Callable[[], int] = os.getpid
    ) -> None:
        # A forked child and an exiting interpreter delete the storage of all threads, on one of them.
        # The functions are arguments because such an interpreter may have cleared this module already.
        is_main_thread = self._thread == pid()
        if self._thread == native_id() and not is_main_thread:
            _announce_end(self._thread)


def _announce_end(thread: int) -> None:
    """Record that a thread ends. A fork that is under way may be past its wait, so the thread lets it pass.

    That wait is bounded, since another hook of the fork may be joining this thread.
    """
    _forget_gone_threads()
    _ending[thread] = started = time.monotonic()
    while _forking and time.monotonic() < started + _MOST_ENDING_SECONDS:
        _ending.pop(thread, None)
        time.sleep(_POLL_SECONDS)
        _ending[thread] = time.monotonic()


def _forget_gone_threads() -> None:
    for thread, since in _ending.copy().items():
        if time.monotonic() > since + _MOST_ENDING_SECONDS or not os.path.exists(f"/proc/self/task/{thread}"):
            _ending.pop(thread, None)


def _wait_for_calls() -> None:
    _forking.add(get_ident())
    while _calling - _forking:  # a signal's handler may fork in the middle of its own thread's call
        time.sleep(_POLL_SECONDS)
    _forget_gone_threads()
    while _ending:
        time.sleep(_POLL_SECONDS)
        _forget_gone_threads()


def _forget_threads() -> None:
    _calling.clear()
    _forking.clear()
    _ending.clear()


os.register_at_fork(
    before=_wait_for_calls,
    after_in_parent=lambda: _forking.discard(get_ident()),
    after_in_child=_forget_threads,
)
