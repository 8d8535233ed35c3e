"""A child process that ends with its parent.

Run as a module, it calls `MODULE:FUNCTION` with the pipe to its parent and the other arguments.
"""

import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from pkgutil import resolve_name

_EXIT_SECONDS = 5


@dataclass(frozen=True)
class Heartbeat:
    """What the coordinator's working process sends while it is well, with its current study."""

    study: str | None


class Child:
    """Its standard input is a pipe to this process. However this one dies, the child sees EOF."""

    def __init__(self, function: str, arguments: Sequence[object], log: Path) -> None:
        self.log = log
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, function, *map(str, arguments)],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=subprocess.STDOUT,
            )

    def receive(self, seconds: float) -> object:
        """What it has sent, or `None`. Raises `EOFError` once it has ended."""
        try:
            return self._pipe.recv() if self._pipe.poll(seconds) else None
        except OSError as error:
            raise EOFError from error

    def has_failed(self) -> bool:
        """Whether it has ended by an error of its own, and not by a signal."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_SECONDS) > 0
        return False

    def last_log_line(self) -> str:
        lines = self.log.read_text(errors="replace").strip().splitlines()
        return lines[-1][:300] if lines else ""

    def kill(self) -> None:
        """It gets no time to clean up: a hung one would not, and what is on disk is whole."""
        self._process.kill()
        self._pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)


def _end_with_parent() -> None:
    # A parent that dies with a heartbeat unread resets the connection, in place of closing it.
    with suppress(OSError):
        os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resolve_name(sys.argv[1])(Connection(os.dup(sys.stdin.fileno())), *sys.argv[2:])
