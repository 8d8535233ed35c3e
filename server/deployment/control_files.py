"""The files through which `submit`, `status`, `stop` and `survey` talk to a running coordinator.

On its own machine they need no port, and the right to use them is the right to write these files.
A lead's call from another machine ends in the same files.
"""

import time
from pathlib import Path
from typing import Any

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.files.storage import is_held
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import ServerKit
from fedprompt.server.run_folder import RunFolder, timestamp

PROGRESS = "progress.json"
_POINTER = "runs.json"
_SILENT_SECONDS = 30


class ControlFiles:
    def __init__(self, runs: Path) -> None:
        self.runs, self.state = runs, runs / ".coordinator"
        self.lock, self.log = self.state / "lock", self.state / "runner.log"
        self._queue, self._sites = self.state / "queue", self.state / "sites.json"
        self._request, self._survey = self.state / "survey-request.json", self.state / "survey.json"
        # The codebooks and models that leads have sent with their studies.
        self.uploads = self.state / "uploads"

    @classmethod
    def of(cls, kit: ServerKit) -> "ControlFiles | None":
        """The files of the coordinator that last ran with this kit."""
        if not (pointer := kit.path / _POINTER).exists():
            return None
        try:
            return cls(Path(storage.read_json(pointer, migrations.CONTROL_FILE)["runs"]))
        except DamagedError as error:
            raise InputError(
                f"{error} Starting the coordinator writes it anew: "
                f"fedprompt server {kit.path} --runs DIR"
            ) from error

    def open(self, kit: ServerKit) -> None:
        """Makes the folders, and records in the kit where they are."""
        self._queue.mkdir(parents=True, exist_ok=True)
        self.state.chmod(0o700)
        self.forget_sites()
        try:
            storage.write_json(
                kit.path / _POINTER, {"runs": str(self.runs)}, migrations.CONTROL_FILE
            )
        except OSError as error:
            raise InputError(
                f"The coordinator must be able to write to its kit, {kit.path}."
            ) from error

    def is_running(self) -> bool:
        """Whether a coordinator is running, and its working process has reported lately."""
        try:
            age = time.time() - self._sites.stat().st_mtime
            return age < _SILENT_SECONDS and is_held(self.lock)
        except FileNotFoundError:
            return False

    def folder(self, study: str) -> RunFolder:
        return RunFolder(self.runs / study)

    def studies(self) -> list[str]:
        return sorted(path.parent.name for path in self.runs.glob(f"*/{PROGRESS}"))

    def enqueue(self, study: str) -> None:
        self.report(study, state="queued")
        self._queue.mkdir(exist_ok=True)
        (self._queue / study).touch()

    def dequeue(self, study: str) -> None:
        (self._queue / study).unlink(missing_ok=True)

    def queue(self) -> list[str]:
        """Oldest first. A study stays here while it runs, so that it outlasts a restart."""
        while True:
            try:
                entries = sorted(self._queue.iterdir(), key=lambda path: path.stat().st_mtime_ns)
            except FileNotFoundError:
                if not self._queue.is_dir():
                    return []
            else:
                return [path.name for path in entries]

    def report(self, study: str, **progress: Any) -> None:
        content = {"updated": timestamp(), **progress}
        storage.write_json(self.runs / study / PROGRESS, content, migrations.CONTROL_FILE)

    def progress(self, study: str) -> dict[str, Any]:
        try:
            return storage.read_json(self.runs / study / PROGRESS, migrations.CONTROL_FILE)
        except DamagedError:  # The next report replaces it.
            return {"state": "queued" if study in self.queue() else "stopped"}

    def request_survey(self, key: str, study: Study, lead: str) -> None:
        content = {"id": key, "study": study.model_dump(mode="json"), "lead": lead}
        storage.write_json(self._request, content, migrations.CONTROL_FILE)

    def survey_request(self) -> dict[str, Any]:
        """The survey that is wanted, with its `id`, `study` and `lead`. Empty if none is."""
        return _read_if_sound(self._request)

    def finish_survey(self, key: str, **outcome: Any) -> None:
        """With the `survey`, or with an `error`, beside which the last survey is kept."""
        content = {"id": key, "survey": self.survey().get("survey"), **outcome}
        storage.write_json(self._survey, content, migrations.CONTROL_FILE)
        if self.survey_request().get("id") == key:
            self._request.unlink(missing_ok=True)

    def survey(self) -> dict[str, Any]:
        return _read_if_sound(self._survey)

    def report_sites(self, online: dict[str, bool]) -> None:
        content = storage.as_json({"online": online}, migrations.CONTROL_FILE)
        storage.write_atomically(self._sites, content, durable=False)

    def sites(self) -> dict[str, bool]:
        try:
            return dict(storage.read_json(self._sites, migrations.CONTROL_FILE)["online"])
        except InputError:  # The working process is starting again.
            return {}

    def forget_sites(self) -> None:
        self._sites.unlink(missing_ok=True)


def _read_if_sound(path: Path) -> dict[str, Any]:
    try:
        return storage.read_json(path, migrations.CONTROL_FILE)
    except InputError:  # It is missing or damaged.
        return {}
