"""Child processes that end with their parent, and locks that end with their holder.

Run as a module, it calls `MODULE:FUNCTION` with the remaining arguments as the command line.
"""

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedprompt.common.errors import InputError, first_line

LOOPBACK = "127.0.0.1"
_DYING_SECONDS = 5


class Child:
    """Its standard input is a line to this process. However this one dies, the child sees EOF."""

    def __init__(self, function: str, arguments: Sequence[object], log: Path) -> None:
        self.log = log
        self._line, theirs = multiprocessing.Pipe()
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, function, *map(str, arguments)],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def heard(self, seconds: float) -> object:
        """What it has sent to its `parent`, or `None`. Raises `EOFError` once it has ended."""
        try:
            return self._line.recv() if self._line.poll(seconds) else None
        except OSError as error:
            raise EOFError from error

    def has_failed(self) -> bool:
        """Whether it has ended by an error of its own, and not by a signal."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_DYING_SECONDS) > 0
        return False

    def last_words(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else ""

    def kill(self) -> None:
        """It gets no time to clean up: a hung one would not, and what is on disk is whole."""
        self._process.kill()
        self._line.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_DYING_SECONDS)


def parent() -> "Connection[Any, Any]":
    """In a `Child`, the line to its parent."""
    return Connection(os.dup(sys.stdin.fileno()))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def write_private(path: Path, content: bytes) -> None:
    """Creates a file that only its owner can read. It never replaces one."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


@contextmanager
def holding(path: Path, if_taken: str) -> Iterator[None]:
    # A moment's patience, since `is_held` takes the lock briefly.
    lock = FileLock(path, timeout=0.5)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(if_taken) from error
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {first_line(error)}.") from error
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0.2):
            return False
    except Timeout:
        return True


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    module, _, function = sys.argv.pop(1).partition(":")
    getattr(importlib.import_module(module), function)()
