"""When a site last heard from its coordinator, and what is wrong. `status --state` reads it."""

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


class _Record(BaseModel):
    # In seconds since 1970.
    contact: float | None = None
    problem: str | None = "It has not joined yet."
    since: float | None = None
    # Whether the problem has ended the site.
    is_final: bool = False
    revoked: bool = False


class Health:
    """This is only a report, so a file that cannot be read or written never stops the site."""

    def __init__(self, state_folder: Path) -> None:
        self._path, self._record = state_folder / _FILE, _Record()
        with suppress(InputError, ValidationError):
            self._record = _Record.model_validate(storage.read_json(self._path, migrations.HEALTH))

    @property
    def problem(self) -> str | None:
        return self._record.problem

    @property
    def was_revoked(self) -> bool:
        return self._record.revoked

    def record_contact(self) -> None:
        self._write(_Record(contact=time.time(), problem=None))

    def record_problem(self, text: str, *, is_final: bool = False, revoked: bool = False) -> None:
        contact = self._record.contact
        since = self._record.since or contact or time.time()
        self._write(
            _Record(contact=contact, problem=text, since=since, is_final=is_final, revoked=revoked)
        )

    def status(self, is_running: bool) -> dict[str, Any]:
        record, problem = self._record, self._record.problem
        if not is_running and not record.is_final:
            problem = "Its process has ended."
        elif problem is None and abs(time.time() - (record.contact or 0)) > _RECENT_SECONDS:
            problem = "Its process is not responding, or cannot write to its state folder."
        return {
            "joined": problem is None,
            "last_contact": _iso_time(record.contact),
            "problem": problem,
            "problem_since": _iso_time(record.since or record.contact) if problem else None,
        }

    def _write(self, record: _Record) -> None:
        self._record = record
        with suppress(OSError):
            content = storage.as_json(record.model_dump(), migrations.HEALTH)
            storage.write_atomically(self._path, content, durable=False)


def _iso_time(moment: float | None) -> str | None:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="seconds") if moment else None
