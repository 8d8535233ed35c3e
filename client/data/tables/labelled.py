"""A label table as data: a row for each image, or for each folder of images."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedprompt.client.data import companions
from fedprompt.client.data.dataset import PART_NAMES, Dataset, Sample, Skipped
from fedprompt.client.data.findings import ADVICE, with_findings
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.public import camelyon17
from fedprompt.client.data.structure import held_out_part, require_held_out
from fedprompt.client.data.tables.cells import is_blank, rounded, spelled_alike
from fedprompt.client.data.tables.columns import Columns, choose_columns, is_known
from fedprompt.client.data.tables.groups import groups_of
from fedprompt.client.data.tables.locating import Locator
from fedprompt.client.data.tables.reading import Table, read_table
from fedprompt.client.data.tables.spare import spare_notes
from fedprompt.client.data.tables.targets import classes_of, findings_of
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import folded, identity
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.wire.messages import Part


def read_labelled(
    path: Path, classes: Collection[str], settings: DataSettings, multi_label: bool
) -> Dataset:
    known = partial(is_known, settings=settings)
    table = read_table(path, known, settings.sheet, settings.encoding)
    camelyon17.complete(table)
    columns = choose_columns(path, table, settings, multi_label)
    if multi_label:
        targets = findings_of(table, columns.labels)
    else:
        named = {identity(name) for name in (*classes, *dict(settings.aliases))}
        targets = classes_of(path, table, columns.labels, named, settings.blank_label)
    root = image_root(path, settings)
    locator, source = Locator(root), Files(root, settings.window)
    groups, group_notes = groups_of(table, columns)
    rows = zip(
        table.numbers,
        table.columns[columns.image],
        targets.rows,
        _parts(path, table, columns, settings),
        groups,
        spelled_alike(table.cells(columns.site)),
        strict=True,
    )
    found, listed = _Found(adds_findings=multi_label and not targets.columns), set[str]()
    by_name = dict(zip(map(folded, table.header), table.columns, strict=True))
    for row, (number, cell, target, part, group, site) in enumerate(rows):
        names = locator.find(cell) if cell else []
        listed.update(names)
        if not cell:
            found.skipped.append(Skipped(f"row {number}", "it names no image"))
        elif number in table.overlong:
            reason = f"row {number} has more cells than the header"
            found.skipped += [Skipped(name, reason) for name in names or [cell]]
        elif not names:
            found.skipped.append(Skipped(cell, f"the file of row {number} is missing"))
        elif target.problem:
            found.skipped += [target.skipped(name, number) for name in names]
        else:
            trait, label = partial(_cell, by_name, row), "".join(target.present[:1])
            for name in names:
                sample = Sample(source, name, label, part, group, site, trait=trait)
                if multi_label:
                    sample = with_findings(sample, target.present, target.unknown)
                found.add(sample, number)
    missing = [entry.file for entry in found.skipped if entry.file not in listed]
    cut = _rounding_note(missing)
    if not listed:
        advice = cut or "Give their folder with --set data.image_folder=FOLDER."
        raise InputError(
            f"None of the images in the column {table.header[columns.image]!r} of {path} is in or "
            f"below {root}, such as {table.columns[columns.image][0]!r}. {advice}"
        )
    notes = [columns.describe(table.header, settings, multi_label), *table.notes, *targets.notes]
    notes += group_notes + spare_notes(table, columns, settings, bool(targets.columns))
    notes += [cut] if cut else []
    if found.relabelled and not multi_label:
        notes.append(f"{len(found.relabelled)} images have rows with different labels. {ADVICE}")
    if unlisted := locator.unlisted(listed):
        notes.append(f"{len(unlisted)} images have no row in the table: {listing(unlisted, 3)}.")
    kept = [found.samples[name] for name in sorted(found.samples) if name not in found.disputed]
    if not settings.keep_all_images:
        aside = companions.by_name([sample.name for sample in kept])
        found.skipped += [Skipped.no_case(name, reason) for name, reason in aside.items()]
        kept = [sample for sample in kept if sample.name not in aside]
    if 0 < len(loose := [s.name for s in kept if not s.group]) < len(kept):
        notes.append(
            f"{len(loose)} images have no patient or lesion, so each is split by itself: "
            f"{listing(loose, 3)}."
        )
    used = {
        name for sample in kept for name in (sample.findings if multi_label else [sample.label])
    }
    return Dataset(
        tuple(sorted(targets.columns or used, key=folded)),
        kept,
        notes,
        found.skipped,
        multi_label=multi_label,
        knows_other_findings=not targets.columns,
    )


def image_root(table: Path, settings: DataSettings) -> Path:
    """The folder that the names of a table's images are relative to."""
    return table.parent / Path(settings.image_folder or "").expanduser()


@dataclass
class _Found:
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
    if not (cut := rounded(missing)):
        return ""
    return (
        f"A spreadsheet has rounded image ids such as {cut[0]}. Export the column as text, or "
        "else --set data.image_column=NAME takes another."
    )


def _cell(columns: dict[str, list[str]], row: int, column: str) -> str:
    cells = columns.get(folded(column))
    return "" if cells is None or is_blank(cells[row]) else cells[row]


def _parts(path: Path, table: Table, columns: Columns, settings: DataSettings) -> list[Part | None]:
    cells = table.cells(columns.split)
    parts = {c: held_out_part(c, settings) or PART_NAMES.get(folded(c)) for c in set(cells) - {""}}
    for number, cell in zip(table.numbers, cells, strict=True):
        if cell and not parts[cell]:
            raise InputError(
                f"Row {number} of {path} has the split {cell!r}. Use train, validation or test, "
                "say what it is with data.held_out, or set data.split_column=none."
            )
    if columns.split is not None:
        require_held_out(cells, settings)
    return [parts.get(cell) for cell in cells]
