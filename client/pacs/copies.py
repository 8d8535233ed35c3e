"""The copies of what a table names in a PACS. Reading them needs no PACS and no extra library.

They are `STUDY/SERIES/INSTANCE.dcm`, by UID. A row counts as fetched once its record is written.
"""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fedprompt.client.data.tables.locating import Locator
from fedprompt.client.data.tables.reading import Table
from fedprompt.client.model import store
from fedprompt.common import migrations
from fedprompt.common.errors import InputError, listing
from fedprompt.common.files import storage
from fedprompt.common.language.names import fold_name
from fedprompt.common.settings.data import DataSettings

Key = Literal["SeriesInstanceUID", "StudyInstanceUID", "AccessionNumber"]
UID = re.compile(r"\d+(\.\d+){2,}")

# Of several such columns, the first here counts: it is the most exact.
_HEADERS: dict[Key, re.Pattern[str]] = {
    "SeriesInstanceUID": re.compile("series(instance)?uid"),
    "StudyInstanceUID": re.compile("study(instance)?uid"),
    "AccessionNumber": re.compile("acc(ession)?(number|num|no|nr|id)?"),
}
_ROWS = ".rows"


def copies_folder(table: Path, settings: DataSettings) -> Path:
    """One for each PACS, below `data.image_folder` or else in the user's own cache."""
    name, given = (
        hashlib.sha256(str(settings.pacs).encode()).hexdigest()[:12],
        settings.image_folder,
    )
    return (table.parent / Path(given).expanduser() if given else store.home() / "pacs") / name


def keep_in_state(settings: DataSettings, state: Path | None) -> DataSettings:
    """The settings with which a site's copies lie in its state folder, unless it chose another."""
    if not settings.pacs or settings.image_folder or state is None:
        return settings
    return settings.model_copy(update={"image_folder": str(state.resolve() / "pacs")})


def key_of(header: str) -> Key | None:
    """What a column holds, if its name says so."""
    letters = re.sub("[^a-z]", "", fold_name(header))
    return next((key for key, form in _HEADERS.items() if form.fullmatch(letters)), None)


def find_column(path: Path, table: Table, settings: DataSettings) -> int:
    """The column that names studies or series."""
    if settings.image_column.lower() != "auto":
        found = [
            n
            for n, h in enumerate(table.header)
            if fold_name(h) == fold_name(settings.image_column)
        ]
    else:
        found = [n for key in _HEADERS for n, h in enumerate(table.header) if key_of(h) == key][:1]
        columns = ([*filter(None, cells)] for cells in table.columns)
        found = found or [n for n, c in enumerate(columns) if 2 * sum(map(_is_uid, c)) > len(c)]
    if len(found) != 1:
        raise InputError(
            f"Which column of {path} names the studies or series in the PACS? Call it "
            f"{', '.join(_HEADERS)}, or choose it with --set data.image_column=NAME. The table "
            f"has: {listing(table.header, 20)}."
        )
    return found[0]


def _is_uid(cell: str) -> bool:
    return bool(UID.fullmatch(cell))


@dataclass(frozen=True)
class Row:
    files: list[str]
    # Why it has none.
    problem: str = ""


class Copies(Locator):
    """Finds a cell's files among the copies. It never lists those of other tables."""

    def __init__(self, root: Path, key: Key | None) -> None:
        self.root, self.key = root, key

    def row(self, cell: str) -> Row | None:
        """`None` unless it has been fetched, and all its files are still there."""
        with suppress(InputError, TypeError):
            row = Row(**storage.read_json(self._record(cell), migrations.PACS_ROW))
            return row if all((self.root / name).is_file() for name in row.files) else None
        return None

    def record(self, cell: str, row: Row) -> None:
        self._record(cell).parent.mkdir(exist_ok=True)
        storage.write_json(self._record(cell), vars(row), migrations.PACS_ROW)

    def find(self, cell: str) -> tuple[list[str], bool]:
        return (self.row(cell) or Row([])).files, False

    def why_missing(self, cell: str) -> str:
        return (self.row(cell) or Row([], "it has not been fetched from the PACS yet")).problem

    def unlisted(self, listed: set[str]) -> list[str]:
        return []

    def _record(self, cell: str) -> Path:
        return (
            self.root / _ROWS / f"{hashlib.sha256(f'{self.key} {cell}'.encode()).hexdigest()}.json"
        )
