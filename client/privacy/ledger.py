"""The privacy that a site has spent, on its disk. Charges are only ever added."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from fedprompt.client.privacy.accounting import Charge, total_epsilon
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage
from fedprompt.common.wire.messages import Part, PrivacyUnit

LEDGER_NAME = "privacy.json"
_FIELDS: dict[Part, str] = {"train": "charges", "validation": "validation", "test": "test"}


class Account(BaseModel):
    """One study's. `epsilon` follows from the charges, and is stored to be read without Opacus."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str = ""
    epsilon: float = 0.0
    delta: float = 0.0
    # A study that began under release 0.2.0 bounded one image, and sent exact sizes and scores.
    unit: PrivacyUnit = "patient"
    # What the training patients have paid, and those of the other two parts.
    charges: tuple[Charge, ...] = ()
    validation: tuple[Charge, ...] = ()
    test: tuple[Charge, ...] = ()
    # The noised number of training patients, and that of each class. They are drawn once, and sent
    # as often as they are asked for.
    size: int | None = None
    histogram: dict[str, int] | None = None
    # A digest of the settings that chose the patients whom `size` counts.
    selection: str | None = None

    def parts(self) -> dict[Part, tuple[Charge, ...]]:
        """The charges of each part. No patient is in two, so `epsilon` is that of the costliest."""
        return {part: getattr(self, field) for part, field in _FIELDS.items()}

    def with_charge(self, charge: Charge, part: Part) -> "Account":
        return self.model_copy(update={_FIELDS[part]: (*self.parts()[part], charge)})

    def merge(self, other: "Account") -> "Account":
        """Of two records of one study, what each knows best. Where they are level, this one's."""
        own, others = self.parts(), other.parts()
        update: dict[str, Any] = {_FIELDS[p]: max(own[p], others[p], key=len) for p in own}
        for key in ("size", "histogram", "selection"):
            update[key] = getattr(self, key) or getattr(other, key)
        return max(self, other, key=lambda account: account.epsilon).model_copy(update=update)


class Ledger(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # Of all studies together.
    epsilon: float = 0.0
    delta: float = 0.0
    studies: dict[str, Account] = {}

    @classmethod
    def of(cls, studies: Mapping[str, Account], delta: float) -> "Ledger":
        """Adds up the studies, whatever their unit: an upgrade gives no budget back."""
        parts = [list(account.parts().values()) for account in studies.values()]
        return cls(epsilon=total_epsilon(parts, delta), delta=delta, studies=dict(studies))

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
        parts = (part for account in self.studies.values() for part in account.parts().values())
        return [charge for part in parts for charge in part]

    def total(self) -> dict[str, Any]:
        """With `None` for a site that has had no private study.

        If the unit is "image", the total holds only for a patient with one image.
        """
        is_by_image = any(account.unit == "image" for account in self.studies.values())
        unit = "image" if is_by_image else "patient"
        found = {"epsilon": self.epsilon, "delta": self.delta, "privacy_unit": unit}
        return found if self.studies else dict.fromkeys(found)
