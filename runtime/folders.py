"""Atomic file replacement, file permissions, temporary files, folder locks and the cache folder."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ..planner.fork_safety import process_lock
from ..planner.text import show_bytes
from .commits import commit, stop, transaction, uninterrupted

DEFAULT_MODE, OWNER_ONLY = 0o666, 0o600  # the first is what `open` asks for
_ACL = "system.posix_acl_access"  # the extended attribute in which Linux keeps a file's ACL


def create_empty(path: str, mode: int = DEFAULT_MODE) -> None:
    """Create a file whose mode is `mode`, less the umask or within its folder's default ACL."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))


def copy_access(model: str, path: str) -> None:
    """Give a file the owner, group, mode, ACL and other extended attributes of `model`.

    Only root can give a file away, and only a member can give it to a group. Where the group cannot be kept,
    the file gets no ACL, and its new group may do only what both the old group and everyone else could.
    """
    status = os.stat(model)
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(path, owner, group)
    with suppress(OSError):  # the file has an ACL only if it inherited its folder's
        os.removexattr(path, _ACL)
    if os.stat(path).st_gid == status.st_gid:
        shutil.copystat(model, path)
        os.utime(path)  # the model's times were copied too
    else:
        others_as_group = (status.st_mode & stat.S_IRWXO) << 3
        os.chmod(path, status.st_mode & (stat.S_IRWXU | others_as_group | stat.S_IRWXO))


# A temporary path is listed from before it is made until it is gone, so that no interruption can lose it.
_temporaries: set[str] = set()
_making = process_lock()  # reentrant, since a signal's handler may run while it is held
_ending = False
_REMOVALS = 3  # another thread may add a file to a folder that is being emptied, but not for long


def cache_folder() -> Path:
    """Return the folder for compiled kernels and autotuning results."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("EINSUM_CACHE_DIR") or Path(base, "triton-einsum"))


@contextmanager
def replacing(path: str | Path, durable: bool = False, private: bool = False) -> Iterator[str]:
    """Yield a path to write to. It replaces `path` atomically if the block raises no error."""
    with partial_file(path, private) as partial:
        yield partial
        make_ready(partial, path, durable)
        put_in_place({os.path.realpath(path): partial})


@contextmanager
def partial_file(path: str | Path, private: bool = False) -> Iterator[str]:
    """Yield an empty file beside `path`, which is removed at the end unless it was put in place.

    Only its owner can read it if `private` is set, or if `path` exists and so may itself be private.
    """
    folder, name = os.path.split(os.path.realpath(path))
    partial = os.path.join(folder, _temporary_name(f"{name[:50]}."))
    try:
        _temporaries.add(partial)
        create_empty(partial, OWNER_ONLY if private or os.path.exists(path) else DEFAULT_MODE)
        _require_running()  # the final clean-up may have run before the file was made
        yield partial
    finally:
        remove_temporary(partial)


def make_ready(finished: str, path: str | Path, durable: bool = False) -> None:
    """Give a finished file the permissions of the one that it will replace, and sync it.

    A rename can reach the disk before the data, so that a power cut would lose both the old and the new
    contents. A file that replaces none is synced only if it is to be `durable`.
    """
    replaces = os.path.exists(path)
    if replaces or durable:
        with open(finished, "rb") as file:  # before it gets a mode that may not let us read it
            if replaces:
                copy_access(os.fspath(path), finished)
            os.fsync(file.fileno())


def put_in_place(ready: Mapping[str, str]) -> None:
    """Rename each finished file to its key, which is a real path. A stop leaves all renamed or none."""
    replacing_in = {os.path.dirname(path) for path in ready if os.path.exists(path)}
    with transaction():
        commit()
        for path, finished in ready.items():
            os.replace(finished, path)
        for folder in replacing_in:  # or a power cut could bring the old file back
            with suppress(OSError):  # some file systems cannot sync a folder
                sync(folder)


def temporary_folder(parent: str | None) -> str:
    """Create a folder that only its owner can read, by default in TMPDIR."""
    if parent is None:
        import tempfile

        parent = tempfile.gettempdir()
    folder = os.path.abspath(os.path.join(parent, _temporary_name("einsum-")))
    with _making:
        _require_running()
        _temporaries.add(folder)
        os.mkdir(folder, 0o700)
    return folder


def require_disk(folder: str | Path, size: int) -> None:
    """Raise an OSError unless a folder's disk has this many bytes free."""
    if size and size > (free := shutil.disk_usage(folder).free):
        needs = (
            f"the job needs {show_bytes(size)} for temporary files, and the disk has {show_bytes(free)} free"
        )
        raise OSError(errno.ENOSPC, f"{needs}; a higher --memory-limit may need less", str(folder))


def remove_temporary(path: str) -> None:
    """Remove a temporary file or folder, if it is still there."""
    with suppress(OSError):
        os.unlink(path)
    for _ in range(_REMOVALS):
        if os.path.isdir(path):
            shutil.rmtree(path, ignore_errors=True)
    _temporaries.discard(path)


def remove_temporaries() -> None:
    """Remove every temporary file and folder, as the process ends.

    A commit that has begun finishes first, and no thread can begin another.
    """
    global _ending
    stop()
    with uninterrupted(), _making:
        _ending = True
    for path in list(_temporaries):
        remove_temporary(path)


def _temporary_name(stem: str) -> str:
    return f".{stem}{os.urandom(6).hex()}.partial"


def _require_running() -> None:
    if _ending:
        raise InterruptedError("the command was stopped")


@contextmanager
def locked(folder: str | Path, wait: bool = True) -> Iterator[None]:
    """Lock a folder exclusively. Without `wait`, raises BlockingIOError if another process has it."""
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


def write_text(path: str | Path, text: str, durable: bool = False, private: bool = False) -> None:
    """Replace a file with UTF-8 text, atomically."""
    with replacing(path, durable, private) as partial:
        Path(partial).write_text(text, encoding="utf-8")


def sync(path: str | Path) -> None:
    """Write a file or a folder through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
