"""What the commands that keep running share."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from fedprompt.cli.display import printable
from fedprompt.common.errors import InputError, RevokedError
from fedprompt.common.observer import Observer

_QUIET_SECONDS = 30
_LINGER_SECONDS = 300


class _Log(Observer):
    def __init__(self) -> None:
        # When the task under way was first heard of, and how many images it had done by then.
        self._task, self._began, self._first, self._said = "", 0.0, 0, 0.0

    def advanced(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task != self._task or done <= self._first:
            self._task, self._began, self._first, self._said = task, now, done, now
        elif done < total and now - self._said >= _QUIET_SECONDS:
            left = (total - done) * (now - self._began) / (done - self._first)
            self.note(f"{task}: {done}/{total} images, {timedelta(seconds=round(left))} left.")
            self._said = now
        if done >= total:
            self._task = ""

    def note(self, text: str) -> None:
        print(f"{datetime.now():%F %T} {printable(text.strip())}", file=sys.stderr, flush=True)


@contextmanager
def as_a_service(linger: bool = False) -> Iterator[Observer]:
    """SIGTERM ends it as Ctrl-C does: at once, since whatever is on disk is whole.

    A restart policy starts a service again on any exit. With `linger`, an error does not loop.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = _Log()
    try:
        try:
            yield log
        except InputError as error:
            if linger:
                is_final = isinstance(error, RevokedError)
                until = "it is stopped" if is_final else f"{_LINGER_SECONDS // 60} minutes are over"
                log.note(f"{error} Idle until {until}.")
                threading.Event().wait(None if is_final else _LINGER_SECONDS)
            raise
    except KeyboardInterrupt:
        log.note("Stopped.")
        os._exit(0)  # On a busy machine, unloading PyTorch outlasts a container's grace time.
