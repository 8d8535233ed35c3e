"""A model's scores on some labelled data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedprompt.common import migrations
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files import storage
from fedprompt.common.settings.study import Study


@dataclass(frozen=True)
class Evaluation:
    """Get one from `Model.evaluate`."""

    scores: dict[str, Any]
    study: Study

    def as_json(self) -> str:
        return storage.as_json(self.scores, migrations.EVALUATION).decode()

    def write(self, out: str | Path) -> Path:
        """Writes `evaluation.json`, the tables as CSV and `report.html`, which it returns."""
        from fedprompt.server.report.evaluation import files

        folder = require_unused(Path(out))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            written = files(self.study, self.scores) | {"evaluation.json": self.as_json().encode()}
            for name, content in written.items():
                storage.write_atomically(folder / name, content)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {first_line(error)}.") from error
        return folder / "report.html"


def require_unused(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. --out takes a new or empty folder.")
    return folder
