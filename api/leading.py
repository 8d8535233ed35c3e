"""What a consortium's lead does: at the coordinator with its kit, or anywhere with their own."""

import base64
import hashlib
import json
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedprompt.api.runs import Run
from fedprompt.api.site_records import system_user
from fedprompt.common.errors import InputError, RunError, first_line, listing
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import given_values
from fedprompt.common.settings.section import STORED
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import LeadKit, ServerKit, role_of
from fedprompt.common.wire.lead import PIECE_BYTES
from fedprompt.server.deployment.submission import ENDED, without_local_settings
from fedprompt.server.run_folder import RunFolder

if TYPE_CHECKING:
    from fedprompt.server.deployment.control import Control
    from fedprompt.server.deployment.remote import RemoteControl

_POLL_SECONDS = 0.3
_REMOTE_POLL_SECONDS = 1
_DOWNLOAD_TRIES = 3


@dataclass(frozen=True)
class RemoteRun:
    """A study as it stood when `submit` returned. `download` gets its run folder."""

    study: Study
    rounds: list[dict[str, Any]]
    summary: dict[str, Any] | None


def _control(kit: str | Path) -> "Control | RemoteControl":
    from fedprompt.server.deployment.control import Control
    from fedprompt.server.deployment.remote import RemoteControl

    if role_of(Path(kit)) == "server":
        return Control(ServerKit.read(Path(kit)), f"{system_user()} at the coordinator")
    return RemoteControl(LeadKit.read(Path(kit)))


def _values(study: str | Path | None, settings: Mapping[str, Any] | None) -> Values:
    return without_local_settings(
        given_values(None if study is None else Path(study), settings or {})
    )


def check_study(
    study: str | Path | None = None, *, kit: str | Path, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Checks a new study as `submit` would, and starts nothing.

    It gives the `study` with all its defaults, the `sites` that it would ask, and `notes`.
    """
    return _control(kit).check(_values(study, settings))


def submit(
    study: str | Path | None = None,
    *,
    kit: str | Path,
    settings: Mapping[str, Any] | None = None,
    wait: bool = False,
    observer: Observer | None = None,
) -> Run | RemoteRun:
    """Starts or resumes a study. With the coordinator's own kit it returns the run folder."""
    control, observer = _control(kit), observer or Observer()
    is_local = isinstance(control.kit, ServerKit)
    submitted = control.submit(_values(study, settings))
    for note in submitted["notes"]:
        observer.note(note)
    if wait:
        _follow(
            control,
            submitted["name"],
            observer,
            _POLL_SECONDS if is_local else _REMOTE_POLL_SECONDS,
        )
    if is_local:
        return Run(Path(submitted["path"]))
    found = control.progress(submitted["name"])
    return RemoteRun(
        Study.model_validate(found["study"], context=STORED), found["rounds"], found["summary"]
    )


def _follow(
    control: "Control | RemoteControl", name: str, observer: Observer, period: float
) -> None:
    """Tells `observer` of each round until the study ends. Leaving does not stop the study."""
    first, seen_notes = control.progress(name, -1), set()
    shown = first["status"]["rounds_completed"]
    if first["study"]:
        observer.started(Study.model_validate(first["study"], context=STORED), shown)
    while True:
        found = control.progress(name, shown, wait=True)
        status = found["status"]
        for note in status.get("notes", []):
            if note not in seen_notes:
                seen_notes.add(note)
                observer.note(note)
        for record in found["rounds"]:
            observer.round_finished(record)
            shown += 1
        if status["state"] == "finished":
            return
        if status["state"] in ENDED:
            raise RunError(status.get("error", "The study was stopped."))
        late, task = status.get("waiting_for"), status.get("task", status["state"])
        observer.working(f"{task}: waiting for {listing(late)}" if late else task)
        time.sleep(period)


def status(*, kit: str | Path) -> dict[str, Any]:
    """Whether the coordinator is `running`, its `sites`, and its `studies`."""
    return _control(kit).status()


def study_progress(name: str, *, kit: str | Path, first: int = 0) -> dict[str, Any]:
    """One study's `status`, its settings (`study`), its `rounds[first:]`, and its `summary`."""
    return _control(kit).progress(name, first)


def stop(study: str | None = None, *, kit: str | Path) -> str:
    """Stops a study, by default the one under way, and returns its name."""
    return _control(kit).stop(study)


def survey(
    study: str | Path | None = None, *, kit: str | Path, settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """What the sites hold, as far as their policies allow. `fedprompt survey --json` prints it.

    A study or `settings` give the classes to look for, and the method and backbone to time.
    """
    return _control(kit).survey(_values(study, settings))


def latest_survey(*, kit: str | Path) -> dict[str, Any] | None:
    """The last one that the coordinator took, without asking the sites."""
    return _control(kit).latest_survey()


def write_survey(found: Mapping[str, Any], out: str | Path) -> Path:
    """Writes a survey's table and picture as one web page."""
    from fedprompt.server.report.page import fill, survey_values
    from fedprompt.server.report.writing import write_page

    return write_page(Path(out), lambda: fill("survey.html", **survey_values(found)))


def download(name: str, *, kit: str | Path, out: str | Path) -> Run:
    """Copies a study's run folder to `out`: a new or empty folder, or an earlier copy of it."""
    control, folder = _control(kit), RunFolder(Path(out))
    if "run.json" not in (files := _read_files(control, name)):
        raise InputError(f"The study {name} lacks its run.json. To repair it, submit it again.")
    is_copy = folder.holds_run() and folder.info().id == json.loads(files["run.json"])["id"]
    if not (is_copy or folder.is_unused()) or (folder.path / "progress.json").exists():
        raise InputError(
            f"{out} is in use. --out takes a new or empty folder, or a copy of {name}."
        )
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        for stale in (folder.summary_path, folder.evidence_path, folder.failure_path):
            if stale.name not in files:
                stale.unlink(missing_ok=True)
        # Should it be interrupted, the folder is known as a copy, and can be completed.
        for file in sorted(files, key=lambda file: file != folder.info_path.name):
            write_atomically(folder.path / file, files[file])
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {first_line(error)}.") from error
    return Run(folder.path)


def read_run_file(name: str, file: str, *, kit: str | Path) -> bytes:
    """One file of a study's run folder, such as `report.html`."""
    found = _read_files(_control(kit), name, [file])
    if file not in found:
        raise InputError(f"The study {name} has no {file} yet.")
    return found[file]


def _read_files(
    control: "Control | RemoteControl", name: str, wanted: Collection[str] | None = None
) -> dict[str, bytes]:
    """The files of one moment, though a running study replaces them after each round."""
    for _ in range(_DOWNLOAD_TRIES):
        listed = {f: d for f, d in control.list_files(name).items() if f in (wanted or [f])}
        if odd := [file for file in listed if Path(file).name != file or file.startswith(".")]:
            raise RunError(f"The coordinator lists {odd[0]!r}, which no run folder has.")
        files = {file: _read_file(control, name, file) for file in listed}
        if all(hashlib.sha256(files[file]).hexdigest() == own for file, own in listed.items()):
            return files
    raise RunError(f"The study {name} changes faster than it can be copied. Try when it has ended.")


def _read_file(control: "Control | RemoteControl", name: str, file: str) -> bytes:
    content = b""
    while True:
        content += (piece := base64.b64decode(control.read_file(name, file, len(content))))
        if len(piece) < PIECE_BYTES:
            return content
