"""A site's record of every message in and out. Each line holds the hash of the one before."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, BinaryIO, Literal

from filelock import FileLock

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError, RunError
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import Query
from fedprompt.common.wire.messages import Body, digests

_START = "0" * 64
_SEALED = re.compile(rb'(\{.*), "hash": "([0-9a-f]{64})"\}\n?')
_END_TYPES = {"lines": int, "hash": str, "bytes": int}


Direction = Literal["in", "out", "local"]


class Repair(Body):
    """A line that is no message."""

    file: str
    text: str
    # Of the file that was set aside.
    sha256: str | None
    # Of a log that was set aside: whether it had fewer lines than the site wrote.
    was_cut: bool = False


class Decision(Body):
    """The other such line."""

    study: str
    code: str
    decision: Literal["approved", "declined", "withdrawn"]
    by: str


class AuditLog:
    def __init__(self, state_folder: Path) -> None:
        self.path = state_folder / "audit.jsonl"
        # Where the log ends. The chain alone would not miss its last lines.
        self.end_path = state_folder / "audit-end.json"

    def exists(self) -> bool:
        return self.end_path.exists() or any(_lines(self.path))

    def record(
        self,
        direction: Direction,
        query: Query | None,
        body: Body | None,
        arrays: Arrays,
        unmasked: tuple[Body, Arrays] | None = None,
    ) -> None:
        """The line is on disk when this returns. `body` is `None` if it could not be parsed.

        `unmasked` is a masked study's reply as it would have been in a plain one.
        """
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A command may record a decision while the site runs.
        with FileLock(self.path.with_name(".audit.lock")), self.path.open("a+b") as file:
            if not self.exists():  # So that a missing end is never a crash's doing.
                self.rebuild_end()
            if not self.end_path.exists():
                raise self._broken(f"{self.end_path.name} is missing")
            lines, previous = self._recover(file)
            entry = {
                "format": migrations.AUDIT_LOG.version,
                "line": lines + 1,
                "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
                "direction": direction,
                "kind": type(body).__name__ if body else "unreadable",
                "study": query.study.name if query else None,
                "study_id": query.study_id if query else None,
                "round": getattr(query, "round", None),
                **_content(body, arrays),
                **({"unmasked": _content(*unmasked)} if unmasked else {}),
                "previous": previous,
            }
            text = json.dumps(entry).encode()
            seal = hashlib.sha256(text).hexdigest()
            file.write(text[:-1] + f', "hash": "{seal}"}}\n'.encode())
            file.flush()
            os.fsync(file.fileno())
            end = {"lines": lines + 1, "hash": seal, "bytes": file.tell()}
            storage.write_json(self.end_path, end, migrations.AUDIT_LOG)

    def verified(self) -> Iterator[dict[str, Any]]:
        """The entries in order. Raises `RunError` where the log is not as the site wrote it."""
        end, previous, number = self._read_end(), _START, 0
        for line in _lines(self.path):
            if number >= end["lines"] and not line.endswith(b"\n"):
                break  # It is being written, or a crash cut it short. Its message has not left.
            number += 1
            if (entry := _opened(line)) is None:
                raise self._broken(f"line {number} has been changed")
            if entry.get("format") != migrations.AUDIT_LOG.version:
                raise InputError(f"{self.path} is of a later format. Upgrade fedprompt to open it.")
            if entry.get("previous") != previous:
                raise self._broken(f"a line before line {number} is missing or has been changed")
            previous = entry["hash"]
            if number == end["lines"] and previous != end["hash"]:
                raise self._broken(f"line {number} is not the one that the site wrote")
            yield entry
        if number < end["lines"]:
            raise self._broken(f"it has {number} lines, and the site wrote {end['lines']}")
        # A crash may leave the end one line behind, and a running site may have gone on since.
        if number > self._read_end()["lines"] + self.end_path.exists():
            raise self._broken(f"{self.end_path.name} is missing, or lines have been added")

    def surviving(self) -> Iterator[dict[str, Any]]:
        """Every line that still matches its own hash, those of logs that were set aside first."""
        for path in [
            *sorted(self.path.parent.glob(f"{self.path.name}{storage.DAMAGED}*")),
            self.path,
        ]:
            yield from filter(None, map(_opened, _lines(path)))

    def was_repaired(self) -> bool:
        """If so, lines may be missing without a trace."""
        own = (self.path.name, self.end_path.name)
        repairs = (entry for entry in self.surviving() if entry["kind"] == "Repair")
        return any(entry["scalars"]["file"] in own for entry in repairs)

    def gaps(self) -> list[dict[str, Any]]:
        """The repairs after which nobody can tell what lines the log has lost."""
        repairs = (entry for entry in self.surviving() if entry["kind"] == "Repair")
        return [entry for entry in repairs if self._is_gap(**entry["scalars"])]

    def _is_gap(self, file: str, text: str, sha256: str | None, was_cut: bool = False) -> bool:
        return file == self.end_path.name or (file == self.path.name and (was_cut or not sha256))

    def is_cut(self) -> bool:
        return sum(1 for _ in _lines(self.path)) < int(self._read_end()["lines"])

    def has_sound_end(self) -> bool:
        if not self.end_path.exists():
            return not self.exists()
        try:
            self._read_end()
        except (DamagedError, RunError):
            return False
        return True

    def rebuild_end(self) -> None:
        end: dict[str, Any] = {"lines": 0, "hash": _START, "bytes": 0}
        for line in (line for line in _lines(self.path) if line.endswith(b"\n")):
            seal = (_opened(line) or end)["hash"]
            end = {"lines": end["lines"] + 1, "hash": seal, "bytes": end["bytes"] + len(line)}
        storage.write_json(self.end_path, end, migrations.AUDIT_LOG)

    def _recover(self, file: BinaryIO) -> tuple[int, str]:
        """The line to go on from. A log that was cut or changed stays visibly so."""
        end = self._read_end()
        file.seek(end["bytes"])
        rest = file.read()
        if rest and b"\n" not in rest:
            file.truncate(end["bytes"])
        elif (entry := _opened(rest)) and entry.get("previous") == end["hash"]:
            # A crash came between the line and its note. A second must not leave two such lines.
            end = {"lines": end["lines"] + 1, "hash": entry["hash"], "bytes": file.tell()}
            storage.write_json(self.end_path, end, migrations.AUDIT_LOG)
        return end["lines"], end["hash"]

    def _read_end(self) -> dict[str, Any]:
        if not self.end_path.exists():
            return {"lines": 0, "hash": _START, "bytes": 0}
        end = storage.read_json(self.end_path, migrations.AUDIT_LOG)
        if {key: type(value) for key, value in end.items()} != _END_TYPES:
            raise self._broken(f"{self.end_path.name} has been changed")
        return end

    def _broken(self, how: str) -> RunError:
        return RunError(
            f"The audit log {self.path} is not intact: {how}. To keep it as it is and go on, "
            f"stop the site and run: fedprompt repair {self.path.parent}"
        )


def _content(body: Body | None, arrays: Arrays) -> dict[str, Any]:
    tensors = {k: {"shape": arrays[k].shape, "sha256": each} for k, each in digests(arrays).items()}
    return {"tensors": tensors, "scalars": _scalars(body) if body else {}}


def _scalars(body: Body) -> dict[str, Any]:
    """Measured anchors come with every query, and stand as a digest, as tensors do."""
    scalars: dict[str, Any] = json.loads(body.model_dump_json(), parse_constant=str)
    if measured := (scalars.get("codebook") or {}).get("measured"):
        scalars["codebook"]["measured"] = hashlib.sha256(measured.encode()).hexdigest()
    return scalars


def _lines(path: Path) -> Iterator[bytes]:
    if path.exists():
        with path.open("rb") as file:
            yield from file


def _opened(line: bytes) -> dict[str, Any] | None:
    """The line's entry, if the line matches its own hash."""
    sealed = _SEALED.fullmatch(line)
    if not sealed or hashlib.sha256(sealed[1] + b"}").hexdigest() != sealed[2].decode():
        return None
    try:
        return dict(json.loads(line))
    except ValueError:
        return None
