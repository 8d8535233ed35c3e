"""`submit`, `status` and `stop`, as the coordinator carries them out."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from fedprompt.common.errors import InputError, RunError, listing, suggestion
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import CASE_WORDS, SHARE_KEYS
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import require_within_limits, resolve
from fedprompt.common.settings.rules import drop_unused, require_roster
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import ServerKit, read_public_key, ssh_text
from fedprompt.common.wire.masking import roster_digest
from fedprompt.server import roster_change
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.deployment.spares import holds_study, repair_run
from fedprompt.server.run_folder import RunFolder, RunInfo
from fedprompt.server.run_info import amended_info, new_info
from fedprompt.server.tally import Tally, tally

_POLL_SECONDS = 0.3
# How long a command waits for a coordinator that is only just starting, or starting again.
_COORDINATOR_SECONDS = 45
ENDED = ("finished", "failed", "stopped")


def submit(kit: ServerKit, values: Values, observer: Observer, lead: str) -> RunFolder:
    """Queues the study, anew or from its last finished round. One that is queued stays so.

    To resume a study, its name is enough. A masked one may go on with other `sites`.
    """
    values = without_local_settings(values)
    study, stored = resolve(drop_unused(values)), ControlFiles.of(kit)
    # The first in the queue is running, and repairs itself.
    if stored and study.name in stored.studies() and study.name not in stored.queue()[:1]:
        _repair(stored.folder(study.name), observer)
    named = study.sites
    if not (stored and stored.folder(study.name).holds_run()):
        resolve(values)  # A new study's method must honour every setting.
    elif "name" in values:
        study = _as_resumed(study, stored.folder(study.name).info(), kit)
    _require_submittable(study, values, kit)
    control = wait_for_coordinator(kit)
    folder = control.folder(study.name)
    if study.name in control.queue() and control.progress(study.name)["state"] in ENDED:
        wait_until(lambda: study.name not in control.queue())
        _repair(folder, observer)
    if folder.holds_run() and folder.info().study.data.path:
        raise InputError(f"{folder.path} holds a simulation. Give the study another name.")
    if folder.holds_run():
        info = _resumed_info(folder, values, named, kit)
        require_within_limits(info.study)
    else:
        if not folder.is_unused():
            raise InputError(f"{folder.path} is in the way. Give the study another name.")
        info = _new_info(study, values, kit, lead)
    if study.name in control.queue():
        if info != folder.info():
            raise InputError(f"{study.name} is under way. Run `fedprompt stop` before changing it.")
    elif not folder.is_finished(info.study):
        with folder.locked():
            folder.write_info(info)
        control.enqueue(study.name)
    if info.roster:
        observer.note(
            "The digest of the list of sites, which the hospitals can compare, is "
            f"{roster_digest(info.roster)}."
        )
    for note in info.notes:
        observer.note(note)
    return folder


def _as_resumed(study: Study, info: RunInfo, kit: ServerKit) -> Study:
    """What is held against the federation's sites, where `study` names the stored `info`."""
    resumed = study if study.classes else info.study
    if not info.roster:
        return resumed
    if not study.sites and (gone := sorted(info.roster.keys() - kit.sites().keys())):
        raise InputError(
            f"{study.name} needs {listing(gone)}, which the federation no longer has. "
            + roster_change.advice(info, gone)
        )
    sites = study.sites or tuple(info.roster)
    return resumed.model_copy(update={"sites": sites, "min_sites": 1})  # A roster needs them all.


def _resumed_info(
    folder: RunFolder, values: Values, named: tuple[str, ...], kit: ServerKit
) -> RunInfo:
    if not folder.info().roster:
        return amended_info(folder, values)
    info = amended_info(folder, {key: value for key, value in values.items() if key != "sites"})
    if named:
        info = roster_change.with_roster(folder, info, _roster_of(named, kit))
    # The study's file may still hold the number of its first sites.
    fewest = min(info.study.min_sites, len(info.roster or ()))
    return info.model_copy(update={"study": info.study.model_copy(update={"min_sites": fewest})})


def _roster_of(sites: Iterable[str], kit: ServerKit) -> dict[str, str]:
    return {site: ssh_text(read_public_key(kit.key_folder() / f"{site}.pub")) for site in sites}


def _repair(folder: RunFolder, observer: Observer) -> None:
    if holds_study(folder):
        with folder.locked():
            repair_run(folder, observer)


def check_new(kit: ServerKit, values: Values, lead: str) -> RunInfo:
    """What `submit` would store of a new study."""
    study, control = resolve(values := without_local_settings(values)), ControlFiles.of(kit)
    _require_submittable(study, values, kit)
    if control and not control.folder(study.name).is_unused():
        raise InputError(f"There already is a study {study.name}. Give this one another name.")
    return _new_info(study, values, kit, lead)


def _new_info(study: Study, values: Values, kit: ServerKit, lead: str) -> RunInfo:
    roster = _roster_of(study.sites or kit.sites(), kit) if study.secure_aggregation else None
    info = new_info(study, split_notes(values))
    return info.model_copy(update={"roster": roster, "submitted_by": lead})


def status(kit: ServerKit) -> dict[str, Any]:
    """Whether the coordinator is `running`, its `sites`, and its `studies`."""
    running, online, studies = False, {}, {}
    if control := ControlFiles.of(kit):
        running = control.is_running()
        online = control.sites() if running else {}
        studies = {name: study_status(control, name, running) for name in control.studies()}
    sites = {site: "online" if online.get(site) else "offline" for site in kit.sites()}
    return {"running": running, "sites": sites, "studies": studies}


def study_status(control: ControlFiles, name: str, is_running: bool) -> dict[str, Any]:
    folder, progress = control.folder(name), control.progress(name)
    try:
        rounds, info = tally(folder), folder.info()
        study, lead = info.study, info.submitted_by
    except InputError as error:  # One study must not hide the others, or fail a health check.
        rounds, study, lead = Tally(), Study(), None
        advice = "To repair it, submit the study again."
        progress = {"state": "unreadable", "error": f"{error} {advice}"}
    if not is_running and progress["state"] == "running":
        progress = {"state": "interrupted"}
    left_out = rounds.last["refused"] | rounds.last["not_admitted"] if rounds.last else {}
    if progress["state"] == "failed":  # The round that failed has no line of its own.
        with suppress(InputError):
            left_out |= (folder.failure() or {}).get("left_out", {})
    return progress | {
        "submitted_by": lead,
        "rounds_completed": rounds.completed,
        "rounds": study.rounds,
        "left_out": left_out,
        "declined": dict(rounds.declined),
        "clipped_updates": rounds.clipped_updates,
        "epsilon": rounds.last.get("epsilon") if rounds.last else None,
        "epsilon_budget": study.privacy.epsilon,
    }


def stop(kit: ServerKit, study: str | None) -> str:
    """Ends a study, by default the one under way. Its finished rounds are kept."""
    control = ControlFiles.of(kit)
    queue = control.queue() if control else []
    if control is None or not queue:
        raise InputError("No study is under way.")
    name = study or queue[0]
    if name not in queue:
        raise InputError(f"No study {name!r} is under way.{suggestion(name, queue)}")
    control.dequeue(name)
    is_waiting = name != queue[0] and control.progress(name)["state"] == "queued"
    if is_waiting or not control.is_running():
        control.report(name, state="stopped")
    elif not wait_until(lambda: control.progress(name)["state"] in ENDED, 15):
        control.report(name, state="stopped")  # The coordinator had not picked it up yet.
    return name


def without_local_settings(values: Values) -> Values:
    """A simulation's file may be submitted as it is: each site has its own data and machine."""
    if values.get("data.pacs"):
        raise InputError("A study cannot name a PACS. Each site does, with `site --set data.pacs`.")
    local = ("data.path", "partition.", "compute.")
    return {key: value for key, value in values.items() if not key.startswith(local)}


def split_notes(values: Values) -> list[str]:
    """Tells a study that sets shares or a column that they have no effect at real sites."""
    keys = [key for key in SHARE_KEYS if key in values]
    note = (
        "Real sites keep their own split into training, validation and test patients, whatever "
        f"the study's {' and '.join(keys)}."
    )
    notes = [f"{note} A site sets its shares with `site --set`."] if keys else []
    if (case := values.get("data.case")) and str(case).lower() not in CASE_WORDS:
        notes.append(
            f"Real sites ignore data.case = {case!r}: only a site can name its own column."
        )
    return notes


def require_deployable(study: Study) -> None:
    if study.spec.reference and not study.given_model:
        raise InputError(
            f"{study.method} is a reference for simulations and cannot be deployed. "
            + study.spec.reference
        )
    if not study.classes:
        raise InputError("The study needs `classes`: the coordinator has no data to find them in.")


def require_known_sites(study: Study, kit: ServerKit) -> None:
    for site in study.sites:
        if site not in kit.sites():
            raise InputError(f"The federation has no site {site!r}.{suggestion(site, kit.sites())}")


def _require_submittable(study: Study, values: Values, kit: ServerKit) -> None:
    require_deployable(study)
    if "name" not in values:
        raise InputError("The study needs a `name`, which becomes the name of its run folder.")
    require_known_sites(study, kit)
    count = len({*study.sites} or kit.sites())
    require_roster(study, count)
    if study.min_sites > count:
        raise InputError(f"min_sites is {study.min_sites}, but there are {count} sites.")


def wait_for_coordinator(kit: ServerKit) -> ControlFiles:
    def is_running() -> bool:
        return (control := ControlFiles.of(kit)) is not None and control.is_running()

    if not wait_until(is_running) or (control := ControlFiles.of(kit)) is None:
        raise RunError(
            f"The coordinator is not running. Start it: fedprompt server {kit.path} --runs DIR"
        )
    return control


def wait_until(condition: Callable[[], bool], seconds: float = _COORDINATOR_SECONDS) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
