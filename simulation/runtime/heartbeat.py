"""Tells a Ray worker that is stopped, hung or never placed from one whose work takes long.

A worker publishes the processor time of its working thread. Work of any length moves that on.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from fedprompt.common.errors import RunError, first_line

PATIENCE_SECONDS = 300
_BEAT_SECONDS = 2
_NAMESPACE = b"fedprompt"


class StalledError(RunError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Finished rounds are kept, so the study can be resumed.")


@contextmanager
def sending_heartbeats() -> Iterator[None]:
    """A worker wraps each task in this. A quick task publishes nothing."""
    if not ray.is_initialized():  # Asking for the task would start a Ray with its own defaults.
        yield
        return
    task = str(ray.get_runtime_context().get_task_id()).encode()
    store, clock, done = internal_kv_get_gcs_client(), _thread_clock(), threading.Event()

    def beat() -> None:
        has_beaten = False
        while not done.wait(_BEAT_SECONDS):
            has_beaten = True
            with suppress(RayError):
                store.internal_kv_put(task, str(clock()).encode(), True, _NAMESPACE, _BEAT_SECONDS)
        if has_beaten:
            with suppress(RayError):
                store.internal_kv_del(task, False, _NAMESPACE, _BEAT_SECONDS)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _thread_clock() -> Callable[[], float]:
    if not hasattr(time, "pthread_getcpuclockid"):  # On macOS, only a stopped worker is noticed.
        return time.process_time
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


class StallDetector:
    """Counts checks, and not seconds, so that a pause of the whole simulation is no stall."""

    def __init__(self) -> None:
        self._checked = time.monotonic()
        self._beats: dict[Any, bytes | None] = {}
        self._unchanged: Counter[Any] = Counter()

    def require_progress(self, tasks: Collection[Any]) -> None:
        """Raises `StalledError`. Call it repeatedly while waiting for the unfinished `tasks`."""
        if time.monotonic() - self._checked < _BEAT_SECONDS:
            return
        beats = {task: _latest_beat(task) for task in tasks}
        for task, beat in beats.items():
            is_queued = beat is None and any(beats.values())
            is_still = beat == self._beats.get(task) and not is_queued
            self._unchanged[task] = self._unchanged[task] + 1 if is_still else 0
            if self._unchanged[task] * _BEAT_SECONDS >= PATIENCE_SECONDS:
                raise StalledError(
                    f"A worker has done nothing for {PATIENCE_SECONDS} s: its process is stopped "
                    "or hung, perhaps on a disk that does not answer."
                    if beat
                    else f"No worker has taken up its work in {PATIENCE_SECONDS} s: other jobs "
                    "hold the cluster's cores or GPUs, or the worker's process is stopped."
                )
        self._unchanged = Counter({task: self._unchanged[task] for task in beats})
        self._checked, self._beats = time.monotonic(), beats


def _latest_beat(task: Any) -> bytes | None:
    key, store = task.task_id().hex().encode(), internal_kv_get_gcs_client()
    try:
        beat: bytes | None = store.internal_kv_get(key, _NAMESPACE, PATIENCE_SECONDS)
    except RayError as error:
        raise StalledError(f"Ray's head does not answer: {first_line(error)}.") from error
    return beat
