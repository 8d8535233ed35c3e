"""Notices work that has come to a standstill, as on a network drive that has gone away."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOOK_SECONDS = 60
# Looks are counted, and not seconds, so that time spent suspended is not held against the work.
_MOST_IDLE_LOOKS = 30
_LEAST_SHARE_OF_A_CORE = 0.01
STANDSTILL = "Its work has stood still for half an hour. Check the drive that holds the images."


@contextmanager
def watched(on_standstill: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        idle_looks, used = 0, time.process_time()
        while not done.wait(_LOOK_SECONDS):
            before, used = used, time.process_time()
            is_idle = used - before < _LEAST_SHARE_OF_A_CORE * _LOOK_SECONDS
            idle_looks = idle_looks + 1 if is_idle else 0
            if idle_looks == _MOST_IDLE_LOOKS:
                on_standstill()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()
