"""Whether a stream holds more than was read, learnt without taking anything from a later reader."""

import os
import select
import stat
from contextlib import suppress
from typing import IO

# A writer's next array follows at once, if it is ready. Only a pipe that stays open and silent costs this.
_PATIENCE_MILLISECONDS = 100  # not measured


def has_unread_data(stream: IO[bytes]) -> bool:
    status = os.fstat(stream.fileno())
    if stat.S_ISREG(status.st_mode):
        return stream.tell() < status.st_size
    if stat.S_ISSOCK(status.st_mode):  # which is readable at its end too
        import socket

        with socket.socket(fileno=os.dup(stream.fileno())) as connection, suppress(ConnectionError):
            return _is_readable(stream) and bool(connection.recv(1, socket.MSG_PEEK))
    return stat.S_ISFIFO(status.st_mode) and _is_readable(stream)


def _is_readable(stream: IO[bytes]) -> bool:
    poll = select.poll()
    poll.register(stream, select.POLLIN)
    return any(events & select.POLLIN for _, events in poll.poll(_PATIENCE_MILLISECONDS))
