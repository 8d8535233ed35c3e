"""The coordinator's working process: it serves the sites, and runs the queued studies in turn."""

import math
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fedprompt.common.errors import InputError, RunError, first_line, is_disk_full
from fedprompt.common.observer import Observer
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import ServerKit
from fedprompt.server.app import server_app
from fedprompt.server.deployment.child import Heartbeat
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.deployment.spares import holds_study, repair_run
from fedprompt.server.exchange import Exchange
from fedprompt.server.report.writing import reporting
from fedprompt.server.survey.asking import run_survey
from fedprompt.server.transport import fleet
from fedprompt.server.transport.grid import FleetGrid
from fedprompt.server.transport.leads import lead_service

_TICK_SECONDS = 0.5
# If a study has not looked for replies for so long, or a survey has not ended, heartbeats stop and
# the process is replaced.
_STUCK_SECONDS = 600
# A study that finds the disk full tries again after pauses that double.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 20


class _RunningStudy(Observer):
    """Runs on a thread, and keeps `progress.json` current for `status` and `submit --wait`."""

    def __init__(self, name: str, control: ControlFiles, grid: FleetGrid) -> None:
        self.name, self.stop, self.last_active = name, threading.Event(), time.monotonic()
        self.outcome: dict[str, str] | None = None
        self._control, self._grid, self._folder = control, grid, control.folder(name)
        self._notes: list[str] = []
        self._last_reported: object = None
        # When the disk was first found full, if no round has been committed since.
        self._full_since: float | None = None

    def run(self) -> None:
        try:
            self._outlast_full_disk()
            self.outcome = {"state": "finished"}
        except (InputError, RunError) as error:
            self.outcome = {"state": "failed", "error": str(error)}
        except Exception as error:
            log = self._folder.path / "engine.log"
            with suppress(OSError), log.open("a", errors="backslashreplace") as file:
                traceback.print_exc(file=file)
            self.outcome = {"state": "failed", "error": f"{first_line(error)}. See {log}."}

    def note(self, text: str) -> None:
        self._notes = [*self._notes, text][-50:]

    def working(self, task: str, done: int = 0, total: int = 0) -> None:
        self.last_active = time.monotonic()

    def waiting(self, task: str, sites: Sequence[str], seconds_left: float) -> None:
        self.last_active = time.monotonic()
        if self._last_reported != (task, sites, self._notes):
            until = None
            if math.isfinite(seconds_left):
                deadline = datetime.now(UTC) + timedelta(seconds=seconds_left)
                until = deadline.isoformat(timespec="seconds")
            with suppress(OSError):  # It is only a report, and the next call tries again.
                self.report(state="running", task=task, waiting_for=list(sites), deadline=until)
                self._last_reported = (task, sites, self._notes)

    def round_finished(self, record: dict[str, Any]) -> None:
        self._full_since = None
        repair_run(self._folder, self)

    def report(self, **progress: Any) -> None:
        self._control.report(self.name, notes=self._notes, **progress)

    def _outlast_full_disk(self) -> None:
        """Goes on from the last finished round, as after a restart, for up to `round_timeout`."""
        pause: float = 0
        while True:
            try:
                return self._run_server_app()
            except Exception as error:
                if not is_disk_full(error):
                    raise
                problem = (
                    f"The coordinator cannot write to {self._folder.path}: {first_line(error)}."
                )
                if self._full_since is None:
                    self._full_since, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
                    self.note(f"{problem} It tries again.")
                self.last_active = time.monotonic()
                patience = self._folder.info().study.round_timeout
                if time.monotonic() - self._full_since >= patience or self.stop.wait(pause):
                    raise RunError(f"{problem} Make room, and submit the study again.") from error
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _run_server_app(self) -> None:
        grid, folder = self._grid, self._folder
        self.report(state="running")
        with folder.locked():
            repair_run(folder, self)
            app = server_app(
                folder, self, self.stop, site_keys=lambda: grid.sites, news=grid.reply_arrived
            )
            with reporting(folder, self):
                grid.serve(app)


class _Runner:
    def __init__(
        self, control: ControlFiles, kit: ServerKit, send: Callable[[str | Heartbeat], None]
    ) -> None:
        self._control, self._kit, self._send, self._grid = control, kit, send, FleetGrid()
        self._study: _RunningStudy | None = None
        self._survey: threading.Thread | None = None
        self._survey_id, self._survey_began = "", 0.0
        self._online: dict[str, bool] = {}
        self._errors: dict[object, str] = {}

    def serve(self, address: str) -> None:
        self._read_keys()
        server = fleet.start_server(
            self._grid, self._kit, address, lead_service(self._kit, self._control)
        )
        self._send(f"Listening for sites on {address}.")
        while server.wait_for_termination(_TICK_SECONDS):
            for step in (self._read_keys, self._report_sites, self._advance_queue):
                self._attempt(step)
            if not self._is_stuck():
                self._send(Heartbeat(self._study.name if self._study else None))

    def _is_stuck(self) -> bool:
        """A thread that hangs, idle or busy, cannot be ended, and would block the queue."""
        if self._study:
            return time.monotonic() - self._study.last_active >= _STUCK_SECONDS
        is_surveying = self._survey is not None and self._survey.is_alive()
        if not is_surveying or time.monotonic() - self._survey_began < _STUCK_SECONDS:
            return False
        with suppress(OSError):  # Or the next process would take the same survey.
            self._control.finish_survey(self._survey_id, error="It did not end.")
        return True

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
            self._errors.pop(step, None)
        except (InputError, OSError) as error:
            if self._errors.get(step) != first_line(error):
                self._errors[step] = first_line(error)
                self._send(f"{first_line(error)}. Trying again.")

    def _read_keys(self) -> None:
        """At every tick, so that adding or revoking a site needs no restart."""
        self._grid.set_keys(self._kit.sites(), self._kit.revoked_keys())

    def _report_sites(self) -> None:
        before, self._online = self._online, self._grid.online_by_site()
        for site in sorted(self._online.keys() | before.keys()):
            if site not in self._online:
                self._send(f"{site} is revoked.")
            elif self._online[site] != before.get(site, False):
                self._send(f"{site} is {'online' if self._online[site] else 'offline'}.")
        self._control.report_sites(self._online)

    def _advance_queue(self) -> None:
        queue = self._control.queue()
        if study := self._study:
            if study.name not in queue:
                study.stop.set()
            if study.outcome:
                self._finish_study(study, study.outcome)
        elif self._survey and self._survey.is_alive():
            return
        elif request := self._control.survey_request():
            self._survey_id, self._survey_began = request["id"], time.monotonic()
            self._survey = threading.Thread(target=self._take_survey, args=[request], daemon=True)
            self._survey.start()
        elif queue and not holds_study(self._control.folder(queue[0])):
            self._control.dequeue(queue[0])
        elif queue:
            self._send(f"Running the study {queue[0]}.")
            self._study = _RunningStudy(queue[0], self._control, self._grid)
            threading.Thread(target=self._study.run, daemon=True).start()

    def _take_survey(self, request: dict[str, Any]) -> None:
        grid = self._grid
        exchange = Exchange(
            grid, Observer(), threading.Event(), lambda: grid.sites, grid.reply_arrived
        )
        try:
            study = Study.model_validate(request["study"])
            outcome: dict[str, Any] = {"survey": run_survey(exchange, study, request["lead"])}
        except Exception as error:  # No survey is worth the coordinator's other work.
            traceback.print_exc()
            outcome = {"error": f"{first_line(error)}."}
        grid.withdraw_requests()
        self._control.finish_survey(request["id"], **outcome)

    def _finish_study(self, study: _RunningStudy, outcome: dict[str, str]) -> None:
        self._grid.withdraw_requests()
        if not study.stop.is_set():
            study.report(**outcome)
            self._control.dequeue(study.name)
        elif study.name not in self._control.queue():  # Otherwise it has been submitted again.
            outcome = {"state": "stopped"} if outcome["state"] == "failed" else outcome
            study.report(**outcome)
        else:
            outcome = {"state": "stopped"}
        self._study = None
        self._send(f"The study {study.name} has {outcome['state']}. {outcome.get('error', '')}")


def main(parent: "Connection[Any, Any]", runs: str, kit: str, address: str) -> None:
    _Runner(ControlFiles(Path(runs)), ServerKit.read(Path(kit)), parent.send).serve(address)
