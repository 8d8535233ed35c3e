"""What `status` says of a study's rounds, kept up to date from one call to the next."""

import threading
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from fedprompt.server import records
from fedprompt.server.round_log import Follower, Record
from fedprompt.server.run_folder import RunFolder


@dataclass(frozen=True)
class Tally:
    completed: int = 0
    last: Record | None = None
    declined: dict[str, str] = field(default_factory=dict)
    clipped_updates: int = 0

    def plus(self, rounds: list[Record]) -> "Tally":
        return Tally(
            self.completed + len(rounds),
            rounds[-1] if rounds else self.last,
            records.declined(rounds, self.declined),
            self.clipped_updates + records.clipped_updates(rounds),
        )


def tally(folder: RunFolder) -> Tally:
    return _followed(folder.path.absolute()).tally()


def rounds_since(folder: RunFolder, first: int) -> list[Record]:
    """As `folder.rounds()[first:]`."""
    return _followed(folder.path.absolute()).since(first)


class _Followed:
    def __init__(self, path: Path) -> None:
        self._log, self._lock = RunFolder(path).round_log, threading.RLock()
        self._follower, self._tally = Follower(self._log), Tally()

    def tally(self) -> Tally:
        with self._lock:
            try:
                kept, rounds = self._follower.news()
                self._tally = (self._tally if kept else Tally()).plus(rounds)
            except BaseException:  # Or the lines that could not be added would count as seen.
                self._follower = Follower(self._log)
                raise
            return self._tally

    def since(self, first: int) -> list[Record]:
        with self._lock:
            self.tally()
            return self._follower.since(first)


_followed = lru_cache(maxsize=1024)(_Followed)
