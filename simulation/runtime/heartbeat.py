"""Tells a Ray worker that is stopped or hung from one whose work takes long.

A worker publishes its processor time and a count of its progress: each answered request, each
batch of images, and any pass through a layer of a network. Work of any length moves that count on.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from torch.nn.modules.module import register_module_forward_pre_hook

from fedprompt.simulation.runtime import progress

PATIENCE_SECONDS = 300
BUSY_SECONDS = 300
BEAT_SECONDS = 2
# Ray's own threads take about a hundredth of a core in a worker that does nothing.
_IDLE_SHARE = 0.03
_NAMESPACE = b"fedprompt"


class Beat(NamedTuple):
    progress: float = 0
    processor_seconds: float = 0
    # How long the working thread has waited for a core.
    queued_seconds: float = 0


@contextmanager
def sending_heartbeats() -> Iterator[None]:
    """A worker wraps each task in this. A quick task publishes nothing."""
    task = str(ray.get_runtime_context().get_task_id()).encode()
    store, done = internal_kv_get_gcs_client(), threading.Event()
    thread = threading.get_native_id()

    def beat() -> None:
        hook = None
        while not done.wait(BEAT_SECONDS):
            if hook:
                hook.remove()
            hook = _mark_next_layer()
            value = f"{progress.marks()} {time.process_time()} {_queued_seconds(thread)}".encode()
            with suppress(RayError):
                store.internal_kv_put(task, value, True, _NAMESPACE, BEAT_SECONDS)
        if hook:
            hook.remove()
            with suppress(RayError):
                store.internal_kv_del(task, False, _NAMESPACE, BEAT_SECONDS)

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _queued_seconds(thread: int) -> float:
    try:
        return int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[1]) / 1e9
    except OSError:  # Only Linux tells.
        return 0


def _mark_next_layer() -> Any:
    """The hook removes itself, so that it slows down one layer for each beat, and not all."""
    handles: list[Any] = []

    def mark(*_: object) -> None:
        progress.mark()
        for handle in handles:
            handle.remove()

    handles.append(register_module_forward_pre_hook(mark))
    return handles[0]


def latest_beat(task: Any) -> Beat:
    key, store = task.task_id().hex().encode(), internal_kv_get_gcs_client()
    value = store.internal_kv_get(key, _NAMESPACE, PATIENCE_SECONDS)
    return Beat(*map(float, (value or b"").split()))


@dataclass
class StallDetector:
    """For one task. Give it the latest beat every `BEAT_SECONDS`.

    It counts checks and processor time, so neither a pause of the whole simulation nor a crowded
    machine looks like a hang.
    """

    idle_seconds: float = 0
    # Of processor time without progress, where all the worker's threads count as one.
    busy_seconds: float = 0
    _latest: Beat = Beat()  # noqa: RUF009

    def hear(self, beat: Beat) -> None:
        used = beat.processor_seconds - self._latest.processor_seconds
        queued = beat.queued_seconds - self._latest.queued_seconds
        if beat.progress != self._latest.progress:
            self.idle_seconds = self.busy_seconds = 0
        elif used < _IDLE_SHARE * BEAT_SECONDS and queued < BEAT_SECONDS / 2:
            self.idle_seconds += BEAT_SECONDS
        else:
            self.idle_seconds = 0
            self.busy_seconds += min(used, BEAT_SECONDS)
        self._latest = beat
