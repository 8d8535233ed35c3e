"""A real site's state folder, apart from the studies' own snapshots."""

from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedprompt.client.deployment.activity import read_activity
from fedprompt.client.gate.approval import Approvals
from fedprompt.client.gate.policy import POLICY_NAME, Policy, read_policy
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.client.transport.health import Health
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.files.storage import holding, is_held
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.wire.kits import SiteKit

_DATA = "data.json"


@dataclass(frozen=True)
class SiteState:
    path: Path

    @property
    def lock(self) -> Path:
        return self.path / ".lock"

    def locked(self) -> AbstractContextManager[None]:
        return holding(self.lock, f"Another site is running with the state folder {self.path}.")

    @property
    def _file(self) -> Path:
        return self.path / "site.json"

    def exists(self) -> bool:
        return self._file.exists()

    def name(self) -> str:
        if not self.exists():
            raise InputError(f"{self.path} is not a site's state folder: it has no site.json.")
        return str(self._read()["name"])

    def claim(self, name: str, observer: Observer) -> None:
        """Two sites must never share one folder: each would train on from the other's prompts."""
        try:
            stored = {"name": name} | self._read()
        except DamagedError:
            stored, kept = {"name": name}, storage.set_aside(self._file)
            observer.note(f"{self._file} was damaged, and is kept as {kept.name}.")
        if stored["name"] != name:
            raise InputError(
                f"{self.path} holds the state of the site {stored['name']!r}, not {name!r}. "
                "Give each site its own --state."
            )
        self.path.chmod(0o700)
        storage.write_json(self._file, stored, migrations.SITE_STATE)

    def policy(self, given: Policy | None) -> Policy:
        """A given policy replaces the folder's, so that a later start without one is no laxer."""
        if given is not None or not (self.path / POLICY_NAME).exists():
            (given or Policy()).write(self.path)
        try:
            return read_policy(self.path / POLICY_NAME)
        except InputError as error:
            raise InputError(
                f"{error} Correct the file, or replace it by starting the site with --policy "
                "default, --policy strict or --policy FILE."
            ) from error

    def node(self, kit: SiteKit) -> int | None:
        """The id that the coordinator last gave to this kit's key."""
        with suppress(DamagedError):
            stored = self._read()
            return stored.get("node") if stored.get("public_key") == kit.public_key else None
        return None

    def remember(self, kit: SiteKit, node: int) -> None:
        if node != self.node(kit):
            content = {"name": kit.name, "public_key": kit.public_key, "node": node}
            storage.write_json(self._file, content, migrations.SITE_STATE)

    def remember_data(self, data: DataSettings) -> None:
        """So that `check_site` can read the data as the site does."""
        storage.write_json(self.path / _DATA, data.model_dump(mode="json"), migrations.SITE_DATA)

    def data_settings(self) -> dict[str, Any]:
        """Those of the site's last start, by their dotted keys."""
        if not (self.path / _DATA).exists():
            raise InputError(
                "The site has not yet started under this release, so its data is not known."
            )
        stored = storage.read_json(self.path / _DATA, migrations.SITE_DATA)
        return {f"data.{key}": value for key, value in stored.items()}

    def status(self) -> dict[str, Any]:
        name, running = self.name(), is_held(self.lock)
        try:
            spent = Ledger.read(self.path).total() | {"ledger_damaged": False}
        except DamagedError:  # The site rebuilds it, or its problem says why not.
            spent = Ledger().total() | {"ledger_damaged": True}
        found = {"site": name, "running": running, **Health(self.path).status(running), **spent}
        found |= read_activity(self.path, running) | {"epsilon_limit": None}
        with suppress(InputError):
            found["epsilon_limit"] = read_policy(self.path / POLICY_NAME).epsilon_limit
        proposals = Approvals(self.path).proposals()
        return found | {"awaiting_approval": [p.name for p in proposals if p.verdict == "waiting"]}

    def _read(self) -> dict[str, Any]:
        if not self.exists():
            return {}
        try:
            stored = storage.read_json(self._file, migrations.SITE_STATE)
            if not isinstance(stored.get("name"), str):
                raise DamagedError(f"{self._file} names no site.")
        except DamagedError as error:
            raise DamagedError(f"{error} Starting the site writes it anew.") from error
        return stored
