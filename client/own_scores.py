"""A site's exact test scores of each study. They are for its own people, and never leave."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage

_FILE = "own-scores.json"


def write_own_scores(
    folder: Path, study: str, models: Mapping[str, Any], swapped: Sequence[str] | None
) -> None:
    """`folder` is the study's in the state folder. `models` has each model's scores."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    content = {"study": study, "scored": now, "models": models, "swapped": swapped}
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    storage.write_json(folder / _FILE, content, migrations.OWN_SCORES)


def read_own_scores(state_folder: Path) -> list[dict[str, Any]]:
    """The latest study first."""
    found = []
    for path in state_folder.glob(f"*/{_FILE}"):
        with suppress(InputError):  # The next scoring of that study writes it anew.
            found.append(storage.read_json(path, migrations.OWN_SCORES))
    return sorted(found, key=lambda each: each["scored"], reverse=True)
