"""The studies that a site had under release 0.2.0 or before, when each drew its own split.

Only what such a release wrote can name one, so a coordinator cannot add to them.
"""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.section import STORED
from fedprompt.common.tasks.base import TaskName

_REFUSALS = ("Declined", "FailureReply")


class OlderStudy(NamedTuple):
    name: str
    task: TaskName
    classes: tuple[str, ...]
    data: DataSettings
    seed: int
    # Otherwise it was declined, or still waits for a decision.
    was_answered: bool

    @property
    def draw(self) -> tuple[int, float, float]:
        """What decided its split."""
        return self.seed, self.data.validation_share, self.data.test_share


def find_older_studies(state: Path) -> dict[str, OlderStudy]:
    """By id, from the audit log and, should that be lost, from the models that the site kept."""
    asked: dict[str, Mapping[str, Any]] = {}
    answered: dict[str, Mapping[str, Any]] = {}
    is_older = False
    for entry in AuditLog(state).surviving():
        key, kind = entry["study_id"], entry["kind"]
        if entry["direction"] == "in":
            if is_older := migrations.message_kind(kind) != kind:
                asked[key] = entry["scalars"]["study"]
        elif entry["direction"] == "out" and is_older and key in asked and kind not in _REFUSALS:
            answered[key] = asked[key]
    for path in sorted(state.glob("*/model.safetensors")):
        with suppress(InputError, KeyError):
            header = storage.read_tensors(path, migrations.MODEL)[1]
            if "study_id" not in header:
                answered.setdefault(path.parent.name, header["study"])
    found = {}
    for key, study in (asked | answered).items():
        with suppress(KeyError, ValueError):
            if not study.get("given_model"):
                data = DataSettings.model_validate(study["data"], context=STORED)
                task, classes = study.get("task", "single-label"), tuple(study["classes"])
                found[key] = OlderStudy(
                    study["name"], task, classes, data, study["seed"], key in answered
                )
    return found
