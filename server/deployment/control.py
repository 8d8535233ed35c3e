"""All that a lead can do at the coordinator. `remote.py` offers the same from another machine."""

import base64
import hashlib
import secrets
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fedprompt.common.errors import InputError, RunError, suggestion
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.wire.kits import ServerKit
from fedprompt.common.wire.lead import PIECE_BYTES
from fedprompt.server.deployment import submission
from fedprompt.server.deployment.control_files import PROGRESS, ControlFiles
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.survey.asking import SURVEY_SECONDS
from fedprompt.server.tally import rounds_since


class _Notes(Observer):
    def __init__(self) -> None:
        self.texts: list[str] = []

    def note(self, text: str) -> None:
        self.texts.append(text)


@dataclass(frozen=True)
class Control:
    """Arguments and results are JSON."""

    kit: ServerKit
    lead: str

    def status(self) -> dict[str, Any]:
        return submission.status(self.kit)

    def check(self, values: Values) -> dict[str, Any]:
        """What a new study would be, without starting it."""
        info = submission.check_new(self.kit, values, self.lead)
        sites = list(info.study.sites or self.kit.sites())
        return {"study": info.study.model_dump(mode="json"), "sites": sites, "notes": info.notes}

    def submit(self, values: Values) -> dict[str, Any]:
        folder = submission.submit(self.kit, values, notes := _Notes(), self.lead)
        return {"name": folder.path.name, "path": str(folder.path), "notes": notes.texts}

    def progress(self, name: str, after: int = 0, wait: bool = False) -> dict[str, Any]:
        """A study's `status`, its settings, its rounds from `after` on, and its summary.

        A negative `after` counts from the end. With `wait` it waits a little for a coordinator
        that is starting again.
        """
        control = submission.wait_for_coordinator(self.kit) if wait else self._files()
        folder = self._folder(name)
        status = submission.study_status(control, name, control.is_running())
        if status["state"] == "unreadable":
            return {"status": status, "study": None, "rounds": [], "summary": None}
        study = folder.info().study.model_dump(mode="json")
        rounds, summary = rounds_since(folder, after), folder.summary()
        return {"status": status, "study": study, "rounds": rounds, "summary": summary}

    def stop(self, name: str | None) -> str:
        return submission.stop(self.kit, name)

    def survey(self, values: Values) -> dict[str, Any]:
        """Asks the sites now. They answer one thing at a time, so no study may be under way."""
        values = submission.without_local_settings(values)
        if values.get("given_model"):
            raise InputError("A survey takes no given model.")
        study = resolve(self._latest_classes() | drop_unused(values) | {"name": "survey"})
        submission.require_known_sites(study, self.kit)
        control, key = submission.wait_for_coordinator(self.kit), secrets.token_hex(8)
        submission.wait_until(lambda: not control.survey_request(), SURVEY_SECONDS)
        if queue := control.queue():
            raise InputError(
                f"The sites are busy with the study {queue[0]}. Ask again when it has ended, or "
                "stop it: it can be resumed."
            )
        control.request_survey(key, study, self.lead)
        submission.wait_until(
            lambda: control.survey_request().get("id") != key, SURVEY_SECONDS + 30
        )
        found = control.survey()
        if found.get("id") != key or "error" in found:
            why = (
                found.get("error", "")
                if found.get("id") == key
                else "The coordinator gave no answer."
            )
            raise RunError(f"The survey failed. {why}")
        return dict(found["survey"])

    def latest_survey(self) -> dict[str, Any] | None:
        control = ControlFiles.of(self.kit)
        return control.survey().get("survey") if control else None

    def list_files(self, name: str) -> dict[str, str]:
        """The SHA-256 of each file of a study's run folder."""
        paths = sorted(self._folder(name).path.glob("[!.]*"))
        files = (path for path in paths if path.is_file() and path.name != PROGRESS)
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}

    def read_file(self, name: str, file: str, offset: int) -> str:
        """A piece of it, in Base64."""
        paths = {path.name: path for path in self._folder(name).path.glob("[!.]*")}
        if file not in paths:
            raise InputError(f"The study {name} has no file {file!r}.")
        with paths[file].open("rb") as opened:
            opened.seek(offset)
            return base64.b64encode(opened.read(PIECE_BYTES)).decode()

    def _latest_classes(self) -> Values:
        """Those of the latest study, for a survey that names none."""
        control, infos = ControlFiles.of(self.kit), []
        for name in control.studies() if control else ():
            with suppress(InputError):
                infos.append(self._folder(name).info())
        return {"classes": max(infos, key=lambda info: info.created).study.classes} if infos else {}

    def _files(self) -> ControlFiles:
        if (control := ControlFiles.of(self.kit)) is None:
            raise InputError("The coordinator has never run, so it has no studies.")
        return control

    def _folder(self, name: str) -> RunFolder:
        control = self._files()
        if name not in (known := control.studies()):
            raise InputError(f"The coordinator has no study {name!r}.{suggestion(name, known)}")
        return control.folder(name)
