"""What a site is doing, kept in its state folder for `status` and the console to show."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage
from fedprompt.common.observer import Observer

_FILE = "activity.json"
_MOST_NOTES = 8
_PERIOD_SECONDS = 1


class ActivityRecorder(Observer):
    """Passes everything on to another observer. A file that cannot be written stops nothing."""

    def __init__(self, state_folder: Path, observer: Observer) -> None:
        self._path, self._observer = state_folder / _FILE, observer
        self._doing: str | None = None
        self._notes: list[dict[str, str]] = []
        self._written = 0.0
        # Goes up with every sign of progress.
        self.steps = 0
        # Whether a pass over images has begun, and has batches left.
        self.is_mid_pass = False

    def working(self, task: str, done: int = 0, total: int = 0) -> None:
        self.steps += 1

    def note(self, text: str) -> None:
        with suppress(OSError):  # The log may be on a full disk.
            self._observer.note(text)
        now = datetime.now(UTC).isoformat(timespec="seconds")
        earlier = [each for each in self._notes if each["text"] != text]
        self._notes = [*earlier, {"time": now, "text": text}][-_MOST_NOTES:]
        self._write()

    def advanced(self, task: str, done: int, total: int) -> None:
        self.steps, self.is_mid_pass = self.steps + 1, done < total
        with suppress(OSError):
            self._observer.advanced(task, done, total)
        if time.monotonic() - self._written >= _PERIOD_SECONDS:
            self._doing = f"{task}: {done} of {total} images"
            self._write()

    @contextmanager
    def doing(self, task: str) -> Iterator[None]:
        self._doing, self.is_mid_pass = task, False
        self._write()
        try:
            yield
        finally:
            self._doing = None
            self._write()

    def _write(self) -> None:
        self._written = time.monotonic()
        with suppress(OSError):
            content = storage.as_json(
                {"doing": self._doing, "notes": self._notes}, migrations.HEALTH
            )
            storage.write_atomically(self._path, content, durable=False)


def read_activity(state_folder: Path, is_running: bool) -> dict[str, Any]:
    """What it is `doing`, if anything, and its latest `notes`."""
    with suppress(InputError, KeyError):
        stored = storage.read_json(state_folder / _FILE, migrations.HEALTH)
        return {"doing": stored["doing"] if is_running else None, "notes": stored["notes"]}
    return {"doing": None, "notes": []}
