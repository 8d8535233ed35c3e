"""Columns that were not taken for anything, but may hold folds, sites or findings."""

import re
import shlex

from fedprompt.client.data.structure import fold_note
from fedprompt.client.data.tables.columns import FOLD, Columns, key_of
from fedprompt.client.data.tables.one_hot import is_binary, is_mostly_binary
from fedprompt.client.data.tables.reading import Table
from fedprompt.common.errors import listing
from fedprompt.common.settings.data import DataSettings

_SITE = re.compile(
    r".*(hospital|cent(er|re)|clinic|klinik|institution|facility|standort|zentrum)"
    r"(name|code|id|no|nr)?|(study|source|acquisition)site|site(name|code|no|nr)"
)
_MOST_FOLDS = 20


def spare_notes(
    table: Table, columns: Columns, settings: DataSettings, has_finding_columns: bool
) -> list[str]:
    notes = []
    lacks_split = columns.split is None and settings.split_column.lower() == "auto"
    lacks_site = columns.site is None and settings.site_column.lower() == "auto"
    for column in columns.spare(table.header):
        name = table.header[column]
        is_fold, is_site = FOLD.fullmatch(key_of(name)), _SITE.fullmatch(key_of(name))
        values = set(table.cells(column)) - {""} if is_fold or is_site else set()
        if lacks_split and is_fold and 1 < len(values) <= _MOST_FOLDS:
            notes.append(fold_note(f"values of {name!r}", name, values))
        elif lacks_site and is_site and len(values) > 1:
            notes.append(
                f"The column {name!r} ({listing(sorted(values), 3)}) may hold sites. "
                f"--set {shlex.quote(f'data.site_column={name}')} uses them."
            )
        elif has_finding_columns and settings.label_column.lower() == "auto":
            cells = table.columns[column]
            if is_mostly_binary(cells) and not is_binary(cells):
                notes.append(
                    f"The column {name!r} is not taken for a finding, since it holds more than 0, "
                    "1, -1 and blanks. Correct it, or --set data.label_column=A,B,C lists them all."
                )
    return notes
