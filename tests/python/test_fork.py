"""The child of a fork can call, whatever another thread of its parent was doing."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import SourceFileLoader

import h5py
import numpy as np
import pytest

from triton_einsum import einsum, program
from triton_einsum.planner import process_pool
from triton_einsum.runtime import folders
from triton_einsum.runtime.devices.cpu import blas
from triton_einsum.runtime.execute import executable
from triton_einsum.runtime.execute.program import PreparedProgram

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")

_PATIENCE = 60  # seconds after which a child counts as deadlocked


def holds_in_a_child(condition):
    if not (child := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE)
        try:
            os._exit(0 if condition() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def stopped_in(monkeypatch, owner, name, work, seconds=None):
    """Run `work` on a thread that waits where it calls `owner.name`, for so long or until the block ends."""
    original, arrived, leave = getattr(owner, name), threading.Event(), threading.Event()

    def waiting(*arguments, **options):
        if threading.current_thread() is thread and not arrived.is_set():
            arrived.set()
            leave.wait(seconds)
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, waiting)
    thread = threading.Thread(target=work)
    thread.start()
    try:
        assert arrived.wait(_PATIENCE)
        yield
    finally:
        leave.set()
        thread.join()


def test_during_a_program(monkeypatch):
    halve = program("x[i] = x[i] / 2", repeat=2, device="cpu", memory_limit="1MiB")
    with stopped_in(monkeypatch, PreparedProgram, "advance", lambda: halve(x=np.ones(3))):
        assert holds_in_a_child(lambda: halve(x=np.full(3, 8.0))["x"].tolist() == [2, 2, 2])


def test_while_a_call_is_prepared(monkeypatch):
    arrays = np.ones((2, 3, 5, 7)), np.ones(2), np.ones(3)
    with stopped_in(
        monkeypatch, executable, "CommandList", lambda: einsum("fork,f,o->k", *arrays, device="cpu")
    ):
        assert holds_in_a_child(lambda: einsum("fork,f,o->", *arrays, device="cpu") == 210)


def test_after_threads_have_moved_blocks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=np.ones((512, 1024)))
        for _ in range(4):  # so that the pool has idle threads
            einsum("ij->", dataset, device="cpu")
        assert holds_in_a_child(lambda: einsum("ij->", dataset, device="cpu") == 512 * 1024)


def test_during_a_search_in_the_process(monkeypatch):
    def searches():
        return process_pool.ProcessPool().map([int], "{}") == [0]

    monkeypatch.setattr(sys, "executable", "")  # so that no worker starts
    with stopped_in(monkeypatch, process_pool.pickle, "loads", searches):
        assert holds_in_a_child(searches)


def test_while_a_temporary_folder_is_made(monkeypatch, tmp_path):
    def make():
        return os.path.isdir(folders.temporary_folder(str(tmp_path)))

    with stopped_in(monkeypatch, os, "mkdir", make):
        assert holds_in_a_child(make)


def test_a_fork_waits_for_a_matrix_product(monkeypatch):
    """OpenBLAS would hang in the parent, but only with several threads and by chance."""
    a, matmul, products = np.ones((267, 267)), np.matmul, []

    def counted(*arguments, **options):
        products.append(matmul(*arguments, **options))
        return products[-1]

    monkeypatch.setattr(np, "matmul", counted)
    with stopped_in(monkeypatch, np, "matmul", lambda: einsum("ij,jk", a, a, device="cpu"), seconds=0.2):
        assert holds_in_a_child(lambda: products and (einsum("ij,jk", a, a, device="cpu") == 267).all())


def test_a_fork_waits_until_a_thread_that_multiplied_is_gone(monkeypatch):
    """MKL holds a lock in the destructor of a thread's storage. Here that destructor is `usleep`."""
    monkeypatch.setattr(blas, "_MOST_ENDING_SECONDS", _PATIENCE)
    libc, key, a = ctypes.CDLL(None), ctypes.c_uint(), np.ones((267, 267))
    assert libc.pthread_key_create(ctypes.byref(key), libc.usleep) == 0

    def multiply():
        libc.pthread_setspecific(key, ctypes.c_void_p(200_000))
        einsum("ij,jk", a, a, device="cpu")

    thread = threading.Thread(target=multiply)
    thread.start()
    thread.join()
    assert holds_in_a_child(lambda: (einsum("ij,jk", a, a, device="cpu") == 267).all())
    assert not os.path.exists(f"/proc/self/task/{thread.native_id}")
    libc.pthread_key_delete(key)


def test_a_thread_that_multiplied_can_be_joined_during_a_fork(monkeypatch):
    """As by a hook that stops a library's workers."""
    a, multiplied, leave = np.ones((267, 267)), threading.Event(), threading.Event()
    thread = threading.Thread(
        target=lambda: (einsum("ij,jk", a, a, device="cpu"), multiplied.set(), leave.wait())
    )
    thread.start()
    assert multiplied.wait(_PATIENCE)
    monkeypatch.setattr(blas, "_MOST_ENDING_SECONDS", 0.01)
    monkeypatch.setattr(blas, "_forking", {threading.get_ident()})
    leave.set()
    thread.join(_PATIENCE)
    assert not thread.is_alive()


def test_during_an_import(monkeypatch):
    name = "triton_einsum._plans"
    monkeypatch.delitem(sys.modules, name, raising=False)
    with stopped_in(monkeypatch, SourceFileLoader, "exec_module", lambda: import_module(name), seconds=0.2):
        assert holds_in_a_child(lambda: import_module(name).path_from)


def test_during_an_interpreted_launch(monkeypatch):
    from triton.runtime import interpreter

    def sums():
        return einsum("ij->i", np.ones((2, 3)), device="interpret").tolist() == [3, 3]

    with stopped_in(monkeypatch, interpreter, "_patch_lang", sums):
        assert holds_in_a_child(sums)
