"""The studies that a hospital has been asked about, and what it has decided."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, Literal

from fedprompt.client.gate.audit_log import AuditLog, Decision
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.queries.base import COORDINATOR_SETTINGS, Query

WARNING, ASKER = "Warning", "Who asks"
Verdict = Literal["waiting", "approved", "declined"]


@dataclass(frozen=True)
class Proposal:
    # Of the study's whole content, so that a changed one has another.
    code: str
    name: str
    study_id: str
    asked: str
    # Headings, each with its sentences.
    description: dict[str, list[str]]
    verdict: Verdict = "waiting"

    @property
    def warnings(self) -> list[str]:
        return self.description.get(WARNING, [])


class Approvals:
    """The site writes a proposal, and a command its verdict, so neither overwrites the other."""

    def __init__(self, state_folder: Path) -> None:
        self._state, self._folder = state_folder, state_folder / "consent"

    def code_of(self, query: Query) -> str:
        """A digest of the study, its codebook and its roster. One asked before keeps its code."""
        # Anchors are measured only once the study runs.
        descriptions = query.codebook.descriptions if query.codebook else {}
        dump = partial(query.study.model_dump, mode="json", exclude=COORDINATOR_SETTINGS)
        roster = {"roster": query.roster} if query.study.secure_aggregation else {}
        codes = [
            _digest([{"study_id": query.study_id, "study": study, **roster}, descriptions])
            for study in (
                migrations.study_as_approved_in_0_2(dump(), query.study.section),
                dump(exclude_defaults=True),
            )
        ]
        return next((c for c in codes if (self._folder / f"{c}.json").exists()), codes[-1])

    def verdict(self, code: str, warnings: Sequence[str]) -> Verdict:
        """An approval holds only for the warnings that were shown with it."""
        if not (stored := _read(self._folder / f"{code}.verdict")):
            return "waiting"
        if stored["verdict"] != "approved":
            return "declined"
        return "approved" if {*warnings} <= {*stored["warnings"]} else "waiting"

    def was_declined(self, study_id: str) -> bool:
        """In any of its forms. If so it needs approval from then on, whatever the policy."""
        return (self._folder / f"{study_id}.declined").exists()

    def propose(self, code: str, query: Query, description: dict[str, list[str]]) -> bool:
        """Whether it or its warnings are new. It replaces the study's forms that still wait."""
        for each in self.proposals():
            if (each.study_id, each.verdict) == (query.study_id, "waiting") and each.code != code:
                (self._folder / f"{each.code}.json").unlink(missing_ok=True)
        path = self._folder / f"{code}.json"
        earlier = _read(path)
        asked = earlier["asked"] if earlier else datetime.now(UTC).isoformat(timespec="seconds")
        if earlier and ASKER in earlier["description"]:  # Not every query of a study says it.
            description = description | {ASKER: earlier["description"][ASKER]}
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        content = asdict(Proposal(code, query.study.name, query.study_id, asked, description))
        storage.write_json(
            path, {k: v for k, v in content.items() if k != "verdict"}, migrations.APPROVAL
        )
        return earlier is None or earlier["description"].get(WARNING) != description.get(WARNING)

    def proposals(self) -> list[Proposal]:
        """The oldest first."""
        stored = (Proposal(**each) for each in map(_read, self._folder.glob("*.json")) if each)
        found = [replace(each, verdict=self.verdict(each.code, each.warnings)) for each in stored]
        return sorted(found, key=lambda proposal: proposal.asked)

    def decide(self, typed: str, verdict: Literal["approved", "declined"], by: str) -> Proposal:
        """By the code's beginning, and never by a name, which a changed study would share."""
        start = typed.strip().lower()
        found = [
            each for each in self.proposals() if len(start) >= 8 and each.code.startswith(start)
        ]
        if len(found) != 1:
            raise InputError(
                f"{typed!r} is not the code of a study here. To see them: fedprompt studies "
                f"{self._state}"
            )
        (proposal,) = found
        was = "withdrawn" if (proposal.verdict, verdict) == ("approved", "declined") else verdict
        line = Decision(study=proposal.name, code=proposal.code, decision=was, by=by)
        AuditLog(self._state).record("local", None, line, {})
        if verdict == "declined":
            (self._folder / f"{proposal.study_id}.declined").touch()
        earlier = _read(self._folder / f"{proposal.code}.verdict") or {"verdict": None}
        kept = earlier["warnings"] if earlier["verdict"] == "approved" else []
        content = {"verdict": verdict, "warnings": sorted({*kept, *proposal.warnings})}
        storage.write_json(self._folder / f"{proposal.code}.verdict", content, migrations.APPROVAL)
        return proposal

    def latest_decision(self) -> int:
        """Changes with every decision."""
        return max((path.stat().st_mtime_ns for path in self._folder.glob("*.verdict")), default=0)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def _read(path: Path) -> dict[str, Any] | None:
    """With a damaged file the study simply asks again."""
    try:
        return storage.read_json(path, migrations.APPROVAL) if path.exists() else None
    except DamagedError:
        return None
