"""The patient or lesion of each row."""

from collections import defaultdict

from fedprompt.client.data.tables.cells import outsized_id, placeholder_ids, rounded, written_out
from fedprompt.client.data.tables.columns import Columns
from fedprompt.client.data.tables.reading import Table
from fedprompt.common.errors import listing
from fedprompt.common.language.names import identity


def groups_of(table: Table, columns: Columns) -> tuple[list[str], list[str]]:
    """The patient, which keeps lesions together too; the lesion where a row has no patient."""
    patients, notes = _ids(table, columns.patient)
    lesions, more = _ids(table, columns.lesion)
    if columns.patient is None:
        return lesions, more
    owners = defaultdict(set)
    for patient, lesion in zip(patients, lesions, strict=True):
        if patient and lesion:
            owners[lesion].add(patient)
    groups = [
        patient or (min(owners[lesion]) if len(owners[lesion]) == 1 else lesion)
        for patient, lesion in zip(patients, lesions, strict=True)
    ]
    return groups, notes + more


def _ids(table: Table, column: int | None) -> tuple[list[str], list[str]]:
    ids = [identity(written_out(identity(cell))) for cell in table.cells(column)]
    if column is None:
        return ids, []
    where, notes = f"In the column {table.header[column]!r},", []
    other = "--set data.group_column=NAME takes another column."
    if blank := placeholder_ids(ids):
        ids = ["" if each in blank else each for each in ids]
        notes.append(
            f"{where} {listing([repr(each) for each in sorted(blank)])} is taken for not known, "
            f"and not for one patient. {other}"
        )
    if cut := rounded(table.columns[column]):
        notes.append(
            f"{where} a spreadsheet has rounded ids such as {cut[0]}, so different patients count "
            f"as one. Export the column as text, or else {other}"
        )
    elif outsized := outsized_id(ids):
        notes.append(
            f"{where} {outsized[0]!r} has {outsized[1]} of {len(ids)} rows, which all go to one "
            f"split. If it stands for not known, blank it, or else {other}"
        )
    return ids, notes
