"""A child process that ends with its parent.

Run as a module, it calls `MODULE:FUNCTION` with the remaining arguments as the command line.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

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


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    module, _, function = sys.argv.pop(1).partition(":")
    getattr(importlib.import_module(module), function)()
