"""When a site last heard from its coordinator, and what is wrong. `status --state` reads it."""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage

_FILE = "health.json"
_RECENT_SECONDS = 30
# A coordinator that still needs the site asks again well within this time.
_FAULT_SECONDS = 60
UNWRITABLE = "It cannot write to its state folder. Its disk may be full."


class _Record(BaseModel):
    # In seconds since 1970.
    contact: float | None = None
    problem: str | None = "It has not joined yet."
    since: float | None = None
    # Whether the problem has ended the site.
    is_final: bool = False
    revoked: bool = False
    # Why it could not answer the latest request, and when.
    fault: str | None = None
    fault_time: float = 0


class Health:
    """This is only a report, so a file that cannot be read or written never stops the site."""

    def __init__(self, state_folder: Path) -> None:
        self._path, self._record = state_folder / _FILE, _Record()
        self._has_ended = False
        self._fault: dict[str, Any] = {"fault": None, "fault_time": 0}
        with suppress(InputError, ValidationError):
            self._record = _Record.model_validate(storage.read_json(self._path, migrations.HEALTH))

    @property
    def problem(self) -> str | None:
        return self._record.problem

    @property
    def was_revoked(self) -> bool:
        return self._record.revoked

    def record_contact(self) -> None:
        if not self._has_ended:  # A heartbeat on the way out must not hide why.
            self._write(_Record(contact=time.time(), problem=None))

    def record_problem(self, text: str, *, is_final: bool = False, revoked: bool = False) -> None:
        contact, self._has_ended = self._record.contact, is_final
        since = self._record.since or contact or time.time()
        self._write(
            _Record(contact=contact, problem=text, since=since, is_final=is_final, revoked=revoked)
        )

    def record_fault(self, text: str | None) -> None:
        """After each answer: what kept the site from giving a proper one, if anything."""
        if text or self._fault["fault"]:
            self._fault = {"fault": text, "fault_time": time.time()}
            self._write(self._record)

    def status(self, is_running: bool) -> dict[str, Any]:
        record, problem = self._record, self._record.problem
        if not is_running and not record.is_final:
            problem = "Its process has ended."
        elif problem is None and abs(time.time() - (record.contact or 0)) > _RECENT_SECONDS:
            problem = "Its process is not responding, or cannot write to its state folder."
        fault = record.fault if abs(time.time() - record.fault_time) < _FAULT_SECONDS else None
        with suppress(OSError):
            fault = UNWRITABLE if self._path.stat().st_mtime == 0 else fault
        return {
            "joined": problem is None,
            "fault": fault if is_running else None,
            "last_contact": _iso_time(record.contact),
            "problem": problem,
            "problem_since": _iso_time(record.since or record.contact) if problem else None,
        }

    def _write(self, record: _Record) -> None:
        self._record = record
        try:
            content = storage.as_json(record.model_dump() | self._fault, migrations.HEALTH)
            storage.write_atomically(self._path, content, durable=False)
        except OSError:
            with suppress(OSError):  # A file's time can be set on a full disk, and so tells of it.
                os.utime(self._path, (0, 0))


def _iso_time(moment: float | None) -> str | None:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds") if moment else None
