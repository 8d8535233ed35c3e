"""What the commands that keep running share."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from fedprompt.cli.display import printable
from fedprompt.common.observer import Observer

_QUIET_SECONDS = 30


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
def as_a_service() -> Iterator[Observer]:
    """SIGTERM ends it as Ctrl-C does: at once, since whatever is on disk is whole."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = _Log()
    try:
        yield log
    except KeyboardInterrupt:
        log.note("Stopped.")
