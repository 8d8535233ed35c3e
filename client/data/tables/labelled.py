"""A label table as data: a row for each image, for each folder of images, or for each patient."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fedprompt.client.data import masks
from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample, Skipped
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.labels import MULTI_LABEL_ADVICE, with_findings
from fedprompt.client.data.paths import held_out_part, require_held_out
from fedprompt.client.data.tables.by_id import files_by_id
from fedprompt.client.data.tables.cells import (
    expand_exponent,
    find_rounded_ids,
    is_blank,
    is_not_known,
    outsized_id,
    placeholder_ids,
    unify_spelling,
)
from fedprompt.client.data.tables.columns import (
    Columns,
    case_column,
    choose_columns,
    is_known,
    unused_column_notes,
)
from fedprompt.client.data.tables.locating import Locator
from fedprompt.client.data.tables.reading import Table, read_table
from fedprompt.client.data.tables.targets import read_classes, read_findings
from fedprompt.client.pacs import copies
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import fold_name, normalize_label
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.statistics.evidence.subgroups import mark_ambiguous_sexes
from fedprompt.common.wire.messages import Part

_CAMELYON17_COLUMNS = ("patient", "node", "x coord", "y coord", "tumor")


def read_labelled(
    path: Path, classes: Collection[str], settings: DataSettings, multi_label: bool
) -> Dataset:
    """Lists a table's images. `multi_label` reads its label columns as findings."""
    table, locator, settings = open_table(path, settings)
    source = Files(locator.root, settings)
    columns = choose_columns(path, table, settings, locator, multi_label)
    if multi_label:
        targets = read_findings(table, columns.labels)
    else:
        named = {normalize_label(name) for name in (*classes, *dict(settings.aliases))}
        targets = read_classes(path, table, columns.labels, named, settings.blank_label)
    groups, group_notes = _read_groups(table, columns)
    rows = zip(
        table.numbers,
        _locate_rows(path, table, columns, locator, settings),
        targets.rows,
        _parts(path, table, columns, settings),
        groups,
        unify_spelling(table.cells(columns.site)),
        strict=True,
    )
    found, listed = _SampleCollector(adds_findings=not targets.columns), set[str]()
    uses = Counter(name for target in targets.rows for name in target.present)
    titled = zip(map(fold_name, table.header), table.columns, strict=True)
    by_name = {name: mark_ambiguous_sexes(name, cells) for name, cells in titled}
    for row, (number, (cell, names, case, is_file), target, part, group, site) in enumerate(rows):
        listed.update(names)
        if not cell:
            found.skipped.append(Skipped(f"row {number}", "it names no image"))
        elif number in table.overlong:
            reason = f"row {number} has more cells than the header"
            found.skipped += [Skipped(name, reason) for name in names or [cell]]
        elif not names:
            # A label that one row has may be a remark or a total, and then no class is lost.
            own = tuple(name for name in target.present if uses[name] > 1)
            found.skipped.append(
                replace(_missing_file(cell, number, columns, locator), classes=own)
            )
        elif target.problem:
            entries = [target.skipped(name, number) for name in names]
            is_one = case and not is_file and settings.case != "file"
            whole = replace(entries[0], file=cell, files=len(names), is_case=True)
            found.skipped += [whole] if is_one else entries
        else:
            trait, label = partial(_cell, by_name, row), "".join(target.present[:1])
            for name in names:
                sample = Sample(
                    source,
                    name,
                    label,
                    part,
                    group,
                    site,
                    trait=trait,
                    case=case,
                    has_own_row=is_file,
                )
                if multi_label:
                    sample = with_findings(sample, target.present, target.unknown)
                found.add(sample, number)
    missing = [entry.file for entry in found.skipped if entry.file not in listed]
    cut = _rounding_note(missing)
    if not listed:
        raise _no_images_error(path, table, columns.image, locator, found.skipped)
    notes = [columns.describe(table.header, settings, multi_label), *table.notes, *targets.notes]
    notes += group_notes + unused_column_notes(table, columns, settings, bool(targets.columns))
    notes += [cut] if cut else []
    if found.relabelled and not multi_label:
        notes.append(
            f"{len(found.relabelled)} images have rows with different labels. {MULTI_LABEL_ADVICE}"
        )
    notes += _unlisted_notes(locator, listed)
    kept = [found.samples[name] for name in sorted(found.samples) if name not in found.disputed]
    if not settings.keep_all_images:
        aside = masks.find_by_name([sample.name for sample in kept])
        found.skipped += [Skipped.no_case(name, reason) for name, reason in aside.items()]
        kept = [sample for sample in kept if sample.name not in aside]
    if 0 < len(loose := [s.name for s in kept if not s.group]) < len(kept):
        notes.append(
            f"{len(loose)} images have no patient or lesion, so each is split by itself: "
            f"{listing(loose, 3)}."
        )
    dataset = Dataset(
        (),
        kept,
        notes,
        found.skipped,
        multi_label=multi_label,
        knows_other_findings=not multi_label,
    )
    used = targets.columns or {name for sample in kept for name in dataset.classes_of(sample)}
    return replace(dataset, classes=tuple(sorted(used, key=fold_name)))


def list_table_images(path: Path, settings: DataSettings) -> Dataset:
    """The images that a table names, once each and in its order. It needs no labels."""
    table, locator, settings = open_table(path, settings)
    source = Files(locator.root, settings)
    columns = choose_columns(path, table, settings, locator, None)
    samples, skipped = dict[str, Sample](), list[Skipped]()
    located = _locate_rows(path, table, columns, locator, settings)
    others = _read_groups(table, columns)[0], unify_spelling(table.cells(columns.site))
    for number, row, group, site in zip(table.numbers, located, *others, strict=True):
        if not row.cell:
            skipped.append(Skipped(f"row {number}", "it names no image"))
        elif not row.names:
            skipped.append(_missing_file(row.cell, number, columns, locator))
        for name in row.names:
            samples[name] = Sample(
                source, name, group=group, site=site, case=row.case, has_own_row=row.is_file
            )
    if not samples:
        raise _no_images_error(path, table, columns.image, locator, skipped)
    notes = table.notes + _unlisted_notes(locator, set(samples))
    return Dataset((), list(samples.values()), notes, skipped)


class _Row(NamedTuple):
    cell: str
    names: list[str]
    case: str
    is_file: bool


def _locate_rows(
    path: Path, table: Table, columns: Columns, locator: Locator, settings: DataSettings
) -> Iterator[_Row]:
    """Each row's files, and their case: the row itself, unless it names one file."""
    cells = table.columns[columns.image]
    by_id = files_by_id(cells, locator.images) if columns.has_ids else None
    named = case_column(path, table, settings)
    if settings.case == "patient":
        named = columns.lesion if columns.patient is None else columns.patient
    spelling: dict[str, str] = {}
    for cell, case in zip(cells, table.cells(named), strict=True):
        if by_id is not None:
            names, is_file = by_id.get(cell, []), False
        else:
            names, is_file = locator.find(cell) if cell else ([], False)
        is_named = case and not is_not_known(case)
        own = "" if is_file or (settings.case is None and by_id is None) else cell
        case = spelling.setdefault(normalize_label(case), case) if is_named else own
        yield _Row(cell, names, case, is_file)


def open_table(path: Path, settings: DataSettings) -> tuple[Table, Locator, DataSettings]:
    """With what finds its files. For a PACS, the settings come back naming the column of ids."""

    def known(name: str) -> bool:
        return is_known(name, settings) or bool(settings.pacs and copies.key_of(name))

    table = read_table(path, known, settings.sheet, settings.encoding)
    _add_camelyon17_columns(table)
    if not settings.pacs:
        return table, Locator(image_root(path, settings)), settings
    header = table.header[copies.find_column(path, table, settings)]
    locator = copies.Copies(image_root(path, settings), copies.key_of(header))
    return table, locator, settings.model_copy(update={"image_column": header})


def _missing_file(cell: str, number: int, columns: Columns, locator: Locator) -> Skipped:
    if isinstance(locator, copies.Copies):
        return Skipped(cell, f"row {number}: {locator.why_missing(cell)}", is_case=True)
    if columns.has_ids:
        return Skipped(
            cell, f"no name of a folder or file begins with the id in row {number}", is_case=True
        )
    return Skipped(cell, f"the file of row {number} is missing")


def _no_images_error(
    path: Path, table: Table, column: int, locator: Locator, skipped: list[Skipped]
) -> InputError:
    if isinstance(locator, copies.Copies) and skipped:
        return InputError(
            f"No row of {path} has images in the PACS by its column {table.header[column]!r}, "
            f"such as {skipped[0].file!r} ({skipped[0].reason})."
        )
    advice = _rounding_note([entry.file for entry in skipped])
    return InputError(
        f"None of the images in the column {table.header[column]!r} of {path} is in or below "
        f"{locator.root}, such as {table.columns[column][0]!r}. "
        + (advice or "Give their folder with --set data.image_folder=FOLDER.")
    )


def _unlisted_notes(locator: Locator, listed: set[str]) -> list[str]:
    unlisted = locator.unlisted(listed)
    note = f"{len(unlisted)} images have no row in the table: {listing(unlisted, 3)}."
    return [note] if unlisted else []


def image_root(table: Path, settings: DataSettings) -> Path:
    """The folder that the names of a table's images are relative to."""
    if settings.pacs:
        return copies.copies_folder(table, settings)
    return table.parent / Path(settings.image_folder or "").expanduser()


@dataclass
class _SampleCollector:
    adds_findings: bool  # whether an image may have a row for each of its findings
    samples: dict[str, Sample] = field(default_factory=dict)
    skipped: list[Skipped] = field(default_factory=list)
    disputed: set[str] = field(default_factory=set)
    relabelled: set[str] = field(default_factory=set)

    def add(self, sample: Sample, number: int) -> None:
        name = sample.name
        if (first := self.samples.setdefault(name, sample)) is sample:
            return
        is_same_case = len({(s.part, s.group, s.site) for s in (first, sample)}) == 1
        if first == sample:
            reason = f"row {number} repeats an earlier row"
            self.skipped.append(Skipped(name, reason, is_fault=False))
        elif self.adds_findings and is_same_case and first.findings and sample.findings:
            self.samples[name] = with_findings(first, first.findings + sample.findings)
        else:
            self.disputed.add(name)
            self.relabelled |= {name} if is_same_case else set()
            self.skipped.append(Skipped(name, f"row {number} contradicts an earlier row"))


def _rounding_note(missing: list[str]) -> str:
    if not (cut := find_rounded_ids(missing)):
        return ""
    return (
        f"A spreadsheet has rounded image ids such as {cut[0]}. Export the column as text, or "
        "else --set data.image_column=NAME takes another."
    )


def _cell(columns: dict[str, list[str]], row: int, column: str) -> str:
    cells = columns.get(fold_name(column))
    return "" if cells is None or is_blank(cells[row]) else cells[row]


def _parts(path: Path, table: Table, columns: Columns, settings: DataSettings) -> list[Part | None]:
    cells = table.cells(columns.split)
    parts = {
        c: held_out_part(c, settings) or PART_NAMES.get(fold_name(c)) for c in set(cells) - {""}
    }
    for number, cell in zip(table.numbers, cells, strict=True):
        if cell and not parts[cell]:
            raise InputError(
                f"Row {number} of {path} has the split {cell!r}. Use train, validation or test, "
                "say what it is with data.held_out, or set data.split_column=none."
            )
    if columns.split is not None:
        require_held_out(cells, settings)
    return [parts.get(cell) for cell in cells]


def _read_groups(table: Table, columns: Columns) -> tuple[list[str], list[str]]:
    """The patient, which keeps lesions together too; the lesion where a row has no patient."""
    patients, notes = _read_ids(table, columns.patient)
    lesions, more = _read_ids(table, columns.lesion)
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


def _read_ids(table: Table, column: int | None) -> tuple[list[str], list[str]]:
    ids = [normalize_label(expand_exponent(normalize_label(cell))) for cell in table.cells(column)]
    if column is None:
        return ids, []
    where, notes = f"In the column {table.header[column]!r},", []
    other = "--set data.group_column=NAME takes another column."
    if blank := placeholder_ids(ids):
        ids = ["" if each in blank else each for each in ids]
        notes.append(
            f"{where} {listing([repr(each) for each in sorted(blank)])} is read as a missing id, "
            f"and not as one patient. {other}"
        )
    if cut := find_rounded_ids(table.columns[column]):
        notes.append(
            f"{where} a spreadsheet has rounded ids such as {cut[0]}, so different patients count "
            f"as one. Export the column as text, or else {other}"
        )
    elif outsized := outsized_id(ids):
        notes.append(
            f"{where} {outsized[0]!r} has {outsized[1]} of {len(ids)} rows, which all go to one "
            f"split. If it stands for a missing id, empty those cells, or else {other}"
        )
    return ids, notes


def _add_camelyon17_columns(table: Table) -> None:
    """WILDS' `metadata.csv` has a patch's place instead of its name, and numbers for words."""
    named = dict(zip(map(fold_name, table.header), table.columns, strict=True))
    if not named.keys() >= set(_CAMELYON17_COLUMNS) or "image" in named:
        return
    patients, nodes, xs, ys, tumors = (
        [normalize_label(c) for c in named[key]] for key in _CAMELYON17_COLUMNS
    )
    table.header.extend(["image", "label"])
    table.columns.append(
        [
            f"patch_patient_{patient:0>3}_node_{node}_x_{x}_y_{y}.png"
            for patient, node, x, y in zip(patients, nodes, xs, ys, strict=True)
        ]
    )
    table.columns.append([{"0": "normal", "1": "tumor"}.get(cell, "") for cell in tumors])
    if splits := named.get("split"):
        splits[:] = [{"0": "train", "1": "validation"}.get(normalize_label(c), c) for c in splits]
