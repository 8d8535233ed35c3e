"""Locks that end with their holder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedprompt.common.errors import InputError, first_line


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
