"""Input that is not used, and names that mislead, are mentioned."""

import json
import os
import socket
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from .files.test_containers import assert_refused, command
from .files.test_files import A, assert_same, folder, npy, npz, read, write  # noqa: F401


@pytest.mark.parametrize("rest", [b"", npy(-A)], ids=["nothing", "an array"])
@pytest.mark.parametrize("stays_open", [False, True])
def test_the_rest_of_a_pipe_is_mentioned_and_left_there(capsys, rest, stays_open):
    reader, writer = os.pipe()
    with open(reader, "rb") as later, open(writer, "wb", buffering=0) as source:
        source.write(npy(A) + rest)
        if not stays_open:
            source.close()
        with standard_input(reader):
            assert_same(read("-"), A)
        source.close()
        assert later.read() == rest
    assert ("standard input holds more data" in capsys.readouterr().err) == bool(rest)


@pytest.mark.parametrize("rest", [b"", npy(-A)], ids=["nothing", "an array"])
def test_the_rest_of_a_file_or_a_socket(capsys, rest):
    Path("x").write_bytes(npy(A) + rest)
    near, far = socket.socketpair()
    with far:
        far.sendall(npy(A) + rest)
    with near, open("x", "rb") as file:
        for descriptor in (near.fileno(), file.fileno()):
            with standard_input(descriptor):
                assert_same(read("-"), A)
            assert os.read(descriptor, 1 << 16) == rest
    assert_same(read("x"), A)
    assert capsys.readouterr().err.count("holds more") == (3 if rest else 0)


@contextmanager
def standard_input(descriptor):
    own = os.dup(0)
    os.dup2(descriptor, 0)
    try:
        yield
    finally:
        os.dup2(own, 0)
        os.close(own)


@pytest.mark.parametrize(
    ("data", "names", "said"),
    [
        (npy(A) + npy(A[0]) + npy(A[0, 0]), ["-"], ""),
        (npy(A) + npy(A[0]) + npy(A[0, 0]), ["-", "-"], ""),
        (npy(A) + npy(A[0]) + npy(A[0, 0]) + b"done\n", ["-"], "no .npy array"),
        (npz(np.savez, a=A, b=A[0], c=A[0, 0]), ["-"], ""),
    ],
    ids=["one mention", "two mentions", "text after", "archive"],
)
def test_show_shows_every_array_of_a_pipe(data, names, said):
    Path("x").write_bytes(data)
    with open("x", "rb") as file, standard_input(file.fileno()):
        done = command("show", "--json", *names)
    assert [json.loads(line)["shape"] for line in done.stdout.splitlines()] == [[4, 5, 6], [5, 6], [6]]
    assert said in done.stderr if said else not done.stderr


@pytest.mark.parametrize("file", ["x.h5", "x.safetensors"])
def test_what_cannot_come_from_a_pipe(file):
    write(f"{file}:m", A)
    with open(file, "rb") as source, standard_input(source.fileno()):
        assert_refused("cannot come from a pipe", "show", "-")


@pytest.mark.parametrize("name", ["x.dat:m", "x.npy[a]"])
def test_a_misleading_name_is_mentioned(capsys, name):
    write(name, A)
    assert_same(np.load(name), A)
    (line,) = capsys.readouterr().err.splitlines()
    assert name in line and ".npy" in line


@pytest.mark.parametrize("name", ["x.npy", "x", "x.0.5", "at 12:30", "v1.a:b.npy", "x.npz:table.csv"])
def test_other_names_are_not(capsys, name):
    write(name, A)
    assert not capsys.readouterr().err
