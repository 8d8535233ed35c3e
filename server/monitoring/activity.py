"""What a study is doing now. Nothing here writes, so the runs may be mounted read-only."""

import fcntl
from dataclasses import dataclass
from pathlib import Path

from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.history import History
from fedprompt.server.run_folder import RunFolder

STATES = ("queued", "running", "interrupted", "stopped", "failed", "finished", "unreadable")


@dataclass(frozen=True)
class Activity:
    # When the process that holds the folder took it, if one does.
    since: float | None
    # In a deployment: the state in `progress.json`, and the sites that it waits for.
    reported: str | None
    awaited: tuple[str, ...]

    @classmethod
    def of(cls, folder: RunFolder) -> "Activity":
        since, path = _held_since(folder.lock_path), folder.path
        is_deployed = (path / "progress.json").exists()
        progress = ControlFiles(path.parent).progress(path.name) if is_deployed else {}
        awaited = progress.get("waiting_for", ()) if since else ()
        return cls(since, progress.get("state"), tuple(awaited))

    def state(self, history: History) -> str:
        if self.since:
            return "running"
        if self.reported:
            return "interrupted" if self.reported == "running" else self.reported
        return "failed" if history.failure else "finished" if history.summary else "stopped"


def _held_since(lock: Path) -> float | None:
    """`processes.is_held` would need to write, and would keep a scrape waiting."""
    try:
        with lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock.stat().st_mtime
    except FileNotFoundError:
        pass
    return None
