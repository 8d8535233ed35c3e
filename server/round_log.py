"""`rounds.jsonl` grows by a line a round. Neither writing nor following it depends on its length.

The checkpoint commits a round and holds its line too. So a last line that a crash has torn is no
damage: readers leave it out, and resuming writes it again.
"""

import json
import os
from pathlib import Path
from typing import Any

from fedprompt.common.errors import DamagedError, first_line
from fedprompt.common.files import storage

Record = dict[str, Any]
_Stamp = tuple[int, int, int] | None


class RoundLog:
    """For the process that holds the run folder's lock, and for reading the file whole."""

    def __init__(self, path: Path, summary_path: Path) -> None:
        self.path, self._summary_path = path, summary_path
        # The last round that this object wrote, and the file as that left it.
        self._written: tuple[int, _Stamp] = (0, None)
        # A spare copy as it was last left, and what it has lacked since.
        self._copy: _Stamp = None
        self._uncopied = b""

    def lines(self) -> list[bytes]:
        return self.without_torn(self.path.read_bytes(), 0) if self.path.exists() else []

    def without_torn(self, content: bytes, earlier: int) -> list[bytes]:
        """The lines of `content`, which follow `earlier` others. Each keeps its line end."""
        lines = content.splitlines(keepends=True)
        # The first line is written atomically, and the summary after the last.
        if lines and earlier + len(lines) > 1 and not self._summary_path.exists():
            try:
                json.loads(lines[-1])
            except ValueError:
                lines.pop()
        return lines

    def parse(self, lines: list[bytes]) -> list[Record]:
        try:
            return [json.loads(line) for line in lines]
        except ValueError as error:
            raise DamagedError(f"Cannot read {self.path}: {first_line(error)}.") from error

    def put(self, number: int, record: Record) -> None:
        """Makes it the last line. Only a file that is as this object left it is appended to."""
        line = f"{json.dumps(record, allow_nan=False)}\n".encode()
        if number > 1 and self._written == (number - 1, _stamp(self.path)):
            with self.path.open("ab") as file:
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            self._uncopied += line if self._copy else b""
        else:
            kept = (each.rstrip(b"\r\n") + b"\n" for each in self.lines()[: number - 1])
            storage.write_atomically(self.path, b"".join([*kept, line]))
            self._copy = None
        self._written = (number, _stamp(self.path))

    def note_copy(self, copy: Path) -> None:
        """`copy` has just been made equal to the file, which is sound."""
        self._copy, self._uncopied = _stamp(copy), b""

    def extend_copy(self, copy: Path) -> bool:
        """Adds the new lines to it, unless something else has touched either file meanwhile."""
        if not self._copy or (self._copy, self._written[1]) != (_stamp(copy), _stamp(self.path)):
            return False
        with copy.open("ab") as file:
            file.write(self._uncopied)
        self.note_copy(copy)
        return True


class Follower:
    """Reads only the lines that are new, unless the file has been replaced or edited."""

    # Where each line starts, and where the next will.
    _starts: list[int]
    _last: bytes
    _seen: _Stamp

    def __init__(self, log: RoundLog) -> None:
        self._log = log
        self._forget()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def news(self) -> tuple[int, list[Record]]:
        """How many of the rounds so far still hold, which is all or none, and those that follow."""
        stamp, before = _stamp(self._log.path), self._seen
        if stamp is None:
            self._forget()
        if stamp is None or stamp == before:
            return len(self), []
        try:
            with self._log.path.open("rb") as file:
                file.seek(self._starts[-1] - len(self._last))
                has_grown = before and stamp[0] == before[0] and stamp[1] > before[1]
                if not (has_grown and self._last[-1:] == b"\n" and file.readline() == self._last):
                    self._forget()
                    file.seek(0)
                lines = self._log.without_torn(file.read(), kept := len(self))
            records = self._log.parse(lines)
        except BaseException:
            self._forget()
            raise
        for line in lines:
            self._starts.append(self._starts[-1] + len(line))
            self._last = line
        self._seen = stamp
        return kept, records

    def since(self, first: int) -> list[Record]:
        """Of the rounds that `news` has given, those from that index on. It may be negative."""
        if not (wanted := range(len(self))[first:]):
            return []
        with self._log.path.open("rb") as file:
            start = file.seek(self._starts[wanted[0]])
            return self._log.parse(file.read(self._starts[-1] - start).splitlines())

    def _forget(self) -> None:
        self._starts, self._last, self._seen = [0], b"", None


def _stamp(path: Path) -> _Stamp:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_ino, found.st_size, found.st_ctime_ns
