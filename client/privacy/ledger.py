"""The privacy that a site has spent, on its disk. Charges are only ever added."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fedprompt.client.privacy.accounting import Charge
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage

LEDGER_NAME = "privacy.json"


class Account(BaseModel):
    """One study's. `epsilon` follows from the charges, and is stored to be read without Opacus."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = ""
    epsilon: float = 0.0
    delta: float = 0.0
    charges: tuple[Charge, ...] = ()
    # The noised count of each class. It is drawn once, and sent as often as it is asked for.
    histogram: dict[str, int] | None = None


class Ledger(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # Of all studies together.
    epsilon: float = 0.0
    delta: float = 0.0
    studies: dict[str, Account] = {}

    @classmethod
    def read(cls, state_folder: Path) -> "Ledger":
        """A damaged ledger is an error, and never a fresh budget."""
        path = state_folder / LEDGER_NAME
        try:
            return (
                cls.model_validate(storage.read_json(path, migrations.LEDGER))
                if path.exists()
                else cls()
            )
        except ValidationError as error:
            raise DamagedError(f"The privacy ledger {path} is damaged.") from error

    def write(self, state_folder: Path) -> None:
        state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_json(
            state_folder / LEDGER_NAME, self.model_dump(mode="json"), migrations.LEDGER
        )

    def charges(self) -> list[Charge]:
        return [charge for account in self.studies.values() for charge in account.charges]

    def total(self) -> dict[str, Any]:
        """With `None` for a site that has had no private study."""
        return {key: getattr(self, key) if self.studies else None for key in ("epsilon", "delta")}
