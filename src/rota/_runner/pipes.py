"""The pipes between a runner and its attempt."""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress

from rota._model.limits import KEPT_OUTPUT_BYTES

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Any

_PIPE_BYTES = 2**20


class Spool:
    """Output on its way to rota's own file, or to the one that `target` opens.

    Given the file itself, a job would empty it with every `echo >/dev/stderr`. A silent job gets no file at all.
    A `brief` spool, which is for a slot's task, holds output back in the hope of needing no file either.
    """

    def __init__(
        self, stream: int, target: str | Callable[[], int], brief: bool, ends: tuple[int, int] | None = None
    ) -> None:
        self.fd, self.write_fd = ends or os.pipe()
        os.set_blocking(self.fd, False)
        self.stream = stream
        self.target = target
        self.open = True
        self.problem: str | None = None
        self._brief = self._holding = brief
        self._size = 0
        self._tail = b""
        self._file: int | None = None
        self._path: str | None = None

    def _read(self) -> bytes:
        try:
            data = os.read(self.fd, _PIPE_BYTES)
        except BlockingIOError:
            return b""
        self.open = bool(data)
        return data

    def drop(self) -> None:
        self._read()

    def copy(self) -> None:
        if not (data := self._read()):
            return
        if self._brief and isinstance(self.target, str):
            self._size += len(data)
            if self._size > KEPT_OUTPUT_BYTES:
                self.spill()
            self._tail = (self._tail + data)[-KEPT_OUTPUT_BYTES:]
            if self._holding:
                return
        self._write(data)

    def spill(self) -> None:
        if self._holding:
            self._holding = False
            self._write(self._tail)

    def _write(self, data: bytes) -> None:
        try:
            while data:
                if self._file is None and isinstance(self.target, str):
                    self._path = self.target
                    self._file = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                elif self._file is None and callable(self.target):
                    self._file = self.target()
                assert self._file is not None
                data = data[os.write(self._file, data) :]
        except OSError as error:
            self.problem = error.strerror

    def take(self) -> tuple[int, bytes]:
        """The size and the end of one task's output. A file is left only if there was more than that."""
        taken = self._size, self._tail
        if self._path is not None and self._size <= KEPT_OUTPUT_BYTES:
            self.problem = None
            with suppress(OSError):
                os.unlink(self._path)
        self._close_file()
        self._size, self._tail, self._holding, self._path = 0, b"", True, None
        return taken

    def close(self) -> None:
        self.copy()
        os.close(self.fd)
        self._close_file()

    def _close_file(self) -> None:
        if self._file is not None:
            os.close(self._file)
            self._file = None


class Outbox:
    """Sends without ever waiting for the other end, which may be busy or stopped."""

    def __init__(self, line: socket.socket) -> None:
        line.setblocking(False)
        self.waiting: deque[bytes | memoryview] = deque()
        self._line = line

    def send(self, data: bytes) -> None:
        self.waiting.append(data)
        self.flush()

    def flush(self) -> None:
        try:
            while self.waiting:
                sent = self._line.send(self.waiting[0])
                if sent < len(data := self.waiting.popleft()):
                    self.waiting.appendleft(memoryview(data)[sent:])
        except BlockingIOError:
            pass
        except OSError:
            self.waiting.clear()


class Input:
    """The write end of an attempt's standard input. The offset makes a repeated chunk harmless."""

    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self.fd: int | None = fd
        self.taken = 0
        self.order: dict[str, Any] | None = None

    def write(self) -> bool:
        """Write what the pipe takes of the order in hand. Returns whether that was all."""
        assert self.order is not None
        done = self.taken - self.order["offset"]
        data = self.order["data"][done:] if done >= 0 else b""
        try:
            written = os.write(self.fd, data) if data and self.fd is not None else 0
        except BlockingIOError:
            return False
        except OSError:
            self.close()
            return True
        self.taken += written
        if written < len(data) and self.fd is not None:
            return False
        if self.order["last"] and done >= 0:
            self.close()
        return True

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None
