"""How far the simulated sites are within a step. A worker that sees the run folder says so."""

import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedprompt.common.files.storage import write_atomically
from fedprompt.common.observer import Observer

_FOLDER = ".progress"
# A site that is done sooner writes nothing, so hundreds of quick ones cost nothing.
_SECONDS = 1.0
_marks = 0


def mark() -> None:
    """Notes that this process has got further with its work."""
    global _marks
    _marks += 1


def marks() -> int:
    return _marks


class SiteProgress(Observer):
    """For one request, in a worker."""

    def __init__(self, run: Path, site: str) -> None:
        self._path = run / _FOLDER / f"{site}.txt"
        self._written = time.monotonic()

    def advanced(self, task: str, done: int, total: int) -> None:
        mark()
        with suppress(OSError):  # A display is no reason to fail a round.
            if done >= total:
                self._path.unlink(missing_ok=True)
            elif time.monotonic() - self._written >= _SECONDS and self._path.parent.is_dir():
                self._written = time.monotonic()
                write_atomically(self._path, f"{done}/{total}".encode(), durable=False)


def sites_at_work(run: Path) -> list[str]:
    """Such as "north 64/200 images"."""
    states = []
    for path in sorted((run / _FOLDER).glob("*.txt")):
        with suppress(OSError):
            states.append(f"{path.stem} {path.read_text()} images")
    return states


@contextmanager
def recording(run: Path) -> Iterator[None]:
    folder = run / _FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def relaying(run: Path, observer: Observer) -> Iterator[None]:
    """Tells `observer` what the sites record."""
    done = threading.Event()

    def relay() -> None:
        while not done.wait(_SECONDS):
            observer.sites_at_work(sites_at_work(run))
        observer.sites_at_work([])

    thread = threading.Thread(target=relay, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
