"""Where things are kept between runs, and how a file is put there whole."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("EINSUM_CACHE_DIR") or Path(base, "triton-einsum"))


@contextmanager
def replacing(path: str | Path, durable: bool = False) -> Iterator[str]:
    """A path to write to, which takes the place of `path` if the block ends well and is removed if not.

    It keeps an existing file's permissions, and a symbolic link keeps pointing at it.
    """
    target = os.path.realpath(path)
    folder, name = os.path.split(target)
    partial = os.path.join(folder, f".{name[:50]}.{os.urandom(6).hex()}.partial")
    try:
        yield partial
        with suppress(FileNotFoundError):
            os.chmod(partial, os.stat(target).st_mode)
        if durable:
            sync(partial)
        os.replace(partial, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


@contextmanager
def locked(folder: str | Path, wait: bool = True) -> Iterator[None]:
    """Keep other processes out of the block. Without `wait`, finding one in it raises BlockingIOError."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            raise
        except OSError:  # some cluster file systems have no locks
            pass
        yield
    finally:
        os.close(descriptor)


def write_text(path: str | Path, text: str, durable: bool = False) -> None:
    with replacing(path, durable) as partial:
        Path(partial).write_text(text, encoding="utf-8")


def sync(path: str | Path) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())
