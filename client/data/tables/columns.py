"""Decides what each column of a label table is for. It never guesses between two."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fedprompt.client.data.dataset import PART_NAMES
from fedprompt.client.data.images.files import has_image_suffix
from fedprompt.client.data.labels import SeveralLabelsError
from fedprompt.client.data.paths import fold_note
from fedprompt.client.data.tables.by_id import best_id_column, files_by_id
from fedprompt.client.data.tables.locating import Locator
from fedprompt.client.data.tables.one_hot import (
    is_binary,
    is_mostly_binary,
    matches_one_hot,
    require_no_lost_class,
    tick_counts,
)
from fedprompt.client.data.tables.reading import Table
from fedprompt.common.errors import InputError, listing, suggestion
from fedprompt.common.language.names import fold_name
from fedprompt.common.settings.data import DataSettings, place_in_path

_USUAL = {
    "image": "image images imageid imagename imagefile imagefilename imagepath imageindex img "
    "imgid imgname imgpath file filename filepath path isicid sopinstanceuid",
    "label": "label labels class classname classlabel dx diagnosis",
    "patient": "patient patientid patientnumber subject subjectid mrn",
    "lesion": "lesion lesionid",
    "site": "site siteid center centerid centre centreid hospital hospitalid institution clinic",
    "split": "split",
}
# These often mean something else, so they count only where no usual name is found.
_LIKELY = {
    "image": "id idcode name",
    "label": "target category finding",
    "patient": "patientno patientnr patientnum patientcode patientenid patientennummer patid patno "
    "patnr pid ptid participant participantid personid subjectno subjectnumber",
    "lesion": "case caseid groupid",
    "site": "dataset source client",
    "split": "fold set subset partition part phase dataset",
}
_PLURAL = {"label": "findings findinglabel findinglabels diagnoses"}
_KNOWN = {name for names in (*_USUAL.values(), *_LIKELY.values()) for name in names.split()}
_LESION = {*_USUAL["lesion"].split(), *_LIKELY["lesion"].split()}
_IDS = _LESION | {*_USUAL["patient"].split(), *_LIKELY["patient"].split()}
_ID = "(id|uid|key|code|no|nr|num|number|nummer|hash)"
# The last resort: any name that ends like one of these.
_ENDINGS = {
    "patient": re.compile(f".*(patient|patienten|paciente|subject|participant|person){_ID}"),
    "lesion": re.compile(f".*(lesion|case|studyinstance|accession|exam|slide){_ID}"),
}
_FOLD = re.compile(
    r".*(fold|split|holdout|heldout)(id|no|\d)?|(is|in)?(test|train|training|val|valid)(set)?"
    r"|cv|set|subset|partition|usage"
)
_NO_FINDINGS = re.compile("(patient|is)?(sex|gender|male|female)")
_NO_LABELS = re.compile(f"{_NO_FINDINGS.pattern}|(patient)?age.*")
_SITE = re.compile(
    r".*(hospital|cent(er|re)|clinic|klinik|institution|facility|standort|zentrum)"
    r"(name|code|id|no|nr)?|(study|source|acquisition)site|site(name|code|no|nr)"
)
_MOST_FOLDS = 20
_ROWS_TRIED = 200
_NO_IDS = (
    " In a table of patients, each id must begin the name of a folder or file beside the table, "
    "or in data.image_folder."
)


@dataclass(frozen=True)
class Columns:
    """Positions in the table."""

    image: int
    labels: list[int]  # one with the labels' names, or several that are one-hot
    patient: int | None
    lesion: int | None
    site: int | None
    split: int | None
    # Whether `image` holds ids that begin the names of a patient's folders or files.
    has_ids: bool = False

    def unused(self, header: list[str]) -> list[int]:
        used = {self.image, *self.labels, self.patient, self.lesion, self.site, self.split}
        return [n for n, name in enumerate(header) if name and n not in used]

    def describe(self, header: list[str], settings: DataSettings, multi_label: bool) -> str:
        roles = {role: getattr(self, role) for role in ("patient", "lesion", "site", "split")}
        labels = listing([repr(header[column]) for column in self.labels], 30)
        is_one_hot = len(self.labels) > 1 and not multi_label
        chosen = [
            f"{'id' if self.has_ids else 'image'} {header[self.image]!r}",
            f"{'findings' if multi_label else 'label'} {labels}" + " (one-hot)" * is_one_hot,
            *(f"{r} {header[c]!r}" for r, c in roles.items() if c is not None),
        ]
        unused, hint = [repr(header[column]) for column in self.unused(header)], ""
        is_grouped = {self.patient, self.lesion} != {None} or place_in_path(settings.group_column)
        if unused and not is_grouped and not self.has_ids:
            hint = (
                f" No column is taken for the patient. If one of {listing(unused, 8)} is, set "
                "data.group_column, or a patient may be both trained and tested on."
            )
        return f"Columns: {'; '.join(chosen)}.{hint}"


def is_known(name: str, settings: DataSettings) -> bool:
    given = (settings.image_column, settings.group_column, *settings.label_column.split(","))
    return _key_of(name) in _KNOWN or fold_name(name) in map(fold_name, given)


def choose_columns(
    path: Path, table: Table, settings: DataSettings, locator: Locator, multi_label: bool | None
) -> Columns:
    """With a `multi_label` of `None` it needs no labels, and looks only for patients and sites."""
    chooser = _Chooser(path, table, settings)
    image, has_ids = chooser.image(locator)
    if multi_label is None and settings.case != "patient" and not has_ids:
        return Columns(image, [], None, None, None, None)
    split, site, patient = chooser.find("split"), chooser.find("site"), chooser.find("patient")
    lesion = chooser.find("lesion") if settings.group_column.lower() == "auto" else None
    split = chooser.by_parts() if split is None else split
    if patient is None and (patient := chooser.by_ending("patient")) is None and lesion is None:
        lesion = chooser.by_ending("lesion")
    if settings.pacs:  # Its Patient ID also keeps a patient's several studies together.
        lesion = None
    chooser.free = [column for column in chooser.free if column != image]
    labels = [] if multi_label is None else chooser.labels(multi_label, has_ids)
    return Columns(image, labels, patient, lesion, site, split, has_ids)


def case_column(path: Path, table: Table, settings: DataSettings) -> int | None:
    name = settings.case_column
    return None if name is None else _Chooser(path, table, settings).named("data.case", name)


class _Chooser:
    def __init__(self, path: Path, table: Table, settings: DataSettings) -> None:
        self.path, self.table, self.settings = path, table, settings
        # A column that a setting names is no candidate for another role.
        given = {fold_name(self._setting(role)[1]) for role in _USUAL}
        self.free = [
            n for n, name in enumerate(table.header) if name and fold_name(name) not in given
        ]

    def find(self, role: str, tiers: tuple[dict[str, str], ...] = (_USUAL, _LIKELY)) -> int | None:
        key, value = self._setting(role)
        if value.lower() != "auto":
            is_elsewhere = role not in ("image", "label") and place_in_path(value)
            return None if value.lower() == "none" or is_elsewhere else self.named(key, value)
        for tier in tiers:
            names = tier[role].split()
            found = [n for n in self.free if _key_of(self.table.header[n]) in names]
            if role in ("split", "site") and tier is _LIKELY:
                found = [n for n in found if self._holds_parts(n) == (role == "split")]
            if role == "lesion":  # Of 0 and 1, "lesion" or "case" is a class.
                found = [n for n in found if not self._is_binary(n)]
            if role == "image" and tier is _LIKELY and found:  # An id may just count the rows.
                found += [n for n in self.free if n not in found and self._holds_files(n)]
            if len(found) > 1:
                raise self._question(role, self._names(found, " or "))
            if found:
                self.free.remove(found[0])
                return found[0]
        return None

    def image(self, locator: Locator) -> tuple[int, bool]:
        """The column that finds the files, and whether it does so by ids."""
        self._require_separators()
        label = fold_name(self.settings.label_column)
        others = [
            n for n, name in enumerate(self.table.header) if name and fold_name(name) != label
        ]
        column = self.find("image") if self.settings.image_column.lower() != "none" else None
        if column is not None:
            cells = [*filter(None, self.table.columns[column])]
            cells = cells[:: 1 + len(cells) // _ROWS_TRIED]
            exact = sum(map(partial(self._finds, locator, column), cells))
            if 2 * exact >= len(cells) or self._holds_files(column) or not self.settings.case:
                return column, False
            # A column `id` may only count the rows, beside one of patients.
            is_given = self.settings.image_column.lower() != "auto"
            best = None if is_given else self._id_column(others, locator)
            if best is not None and best != column:
                return best, True
            return column, len(files_by_id(cells, locator.images)) > exact
        if self._data_in_header() or (column := self._id_column(others, locator)) is None:
            raise self.lacking("image")
        return column, True

    def _finds(self, locator: Locator, column: int, cell: str) -> bool:
        """A cell that fits several files is an error, unless a column of patients may serve."""
        try:
            return bool(locator.find(cell)[0])
        except InputError:
            is_likely = _key_of(self.table.header[column]) in _LIKELY["image"].split()
            if is_likely and cell.isdecimal() and _IDS & {*map(_key_of, self.table.header)}:
                return False
            raise

    def _id_column(self, columns: Sequence[int], locator: Locator) -> int | None:
        header, labels = self.table.header, _USUAL["label"].split()
        named = [n for n in columns if _names_an_id(header[n], self.settings)]
        tried = [n for n in columns if n in named or _key_of(header[n]) not in labels]
        return best_id_column(self.table, tried, named, locator.images)

    def _require_separators(self) -> None:
        """Spaces are no separators, since the names of files and classes have them too."""
        first, cells = self.table.header[0], self.table.columns[0]
        is_spaced = " " in first and 2 * sum(" " in cell for cell in cells) > len(cells)
        if len(self.table.header) > 1 or not is_spaced or is_known(first, self.settings):
            return
        has_header = any(_key_of(word) in _KNOWN for word in first.split())
        raise InputError(
            f"{self.path} has {'' if has_header else 'no header and '}no separators: its first "
            f"row is {first!r}. Put commas, semicolons or tabs between the cells"
            + (
                "."
                if has_header
                else ", and add a row that names the columns, such as: image,label"
            )
        )

    def by_ending(self, role: str) -> int | None:
        fits = [n for n in self.free if _ENDINGS[role].fullmatch(_key_of(self.table.header[n]))]
        return self._only(role, [n for n in fits if not self._is_binary(n)])

    def by_parts(self) -> int | None:
        """A column of any name that holds nothing but train and test."""
        fits = []
        for column in self.free:
            parts = {
                PART_NAMES.get(fold_name(cell)) for cell in set(self.table.cells(column)) - {""}
            }
            fits += [column] if "train" in parts and None not in parts and len(parts) > 1 else []
        return self._only("split", fits)

    def _only(self, role: str, found: list[int]) -> int | None:
        if self._setting(role)[1].lower() != "auto" or not found:
            return None
        # Ids that sort the rows alike are as good as one.
        sizes = {len(set(self.table.columns[n])) for n in found}
        rows = set(zip(*(self.table.columns[n] for n in found), strict=True))
        if len(found) > 1 and (role == "split" or sizes != {len(rows)}):
            raise self._question(role, self._names(found, " or "))
        self.free.remove(found[0])
        return found[0]

    def labels(self, multi_label: bool, has_ids: bool) -> list[int]:
        key, value = self._setting("label")
        if "," in value and fold_name(value) not in map(fold_name, self.table.header):
            chosen = [self.named(key, name) for name in value.split(",")]
            if wrong := [n for n in chosen if not self._is_binary(n)]:
                raise InputError(f"{self._names(wrong)} in {self.path} must hold only 0 and 1.")
            return chosen
        if (named := self.find("label", (_USUAL,))) is not None:
            return [named]
        names = [_key_of(self.table.header[n]) for n in self.free]
        if has_ids and len(names) == 1 and not (multi_label or _NO_LABELS.fullmatch(names[0])):
            return self.free
        unknown = [n for n in self.free if _key_of(self.table.header[n]) not in _KNOWN - _LESION]
        binary = [n for n in unknown if self._is_binary(n)]
        if multi_label:
            return self._findings(unknown, binary)
        ticks = tick_counts(self.table, binary)
        is_one_hot = len(binary) > 1 and ticks.count(1) >= 0.9 * len(ticks)
        tiers = (_LIKELY,) if is_one_hot else (_LIKELY, _PLURAL)
        if (named := self.find("label", tiers)) is not None:
            if is_one_hot and not matches_one_hot(self.table, named, binary):
                raise self._question("label", f"{self._names([named])} or {self._names(binary)}")
            if not is_one_hot:
                return [named]
        if is_one_hot or (len(binary) > 1 and ticks.count(1) and max(ticks) == 1):
            require_no_lost_class(self.path, self.table, set(unknown) - set(binary), ticks)
            return binary
        if len(binary) > 1 and max(ticks) > 1:
            raise SeveralLabelsError(
                f"The columns {self._names(binary)} of {self.path} are not one-hot: row "
                f"{self.table.numbers[ticks.index(max(ticks))]} has several.",
                f"Otherwise name the classes' columns with --set {key}=A,B,C.",
            )
        raise self.lacking("label")

    def _findings(self, unknown: list[int], binary: list[int]) -> list[int]:
        keys = {n: _key_of(self.table.header[n]) for n in unknown}
        fit = [
            n for n, k in keys.items() if not _FOLD.fullmatch(k) and not _NO_FINDINGS.fullmatch(k)
        ]
        binary = [n for n in binary if n in fit]
        named = self.find("label", (_LIKELY, _PLURAL))
        if named is not None and len(binary) > 1:
            raise self._question("label", f"{self._names([named])} or {self._names(binary)}")
        if named is not None:
            return [named]
        if not binary:
            raise self.lacking("label")
        require_no_lost_class(self.path, self.table, set(fit) - set(binary), None)
        return binary

    def lacking(self, role: str) -> InputError:
        if role == "image" and (cell := self._data_in_header()):
            return InputError(
                f"{self.path} has no header: its first row holds {cell!r}. Add a row above it "
                "that names the columns, such as: image,label"
            )
        return InputError(
            f"{self.path} has no {role} column of a usual name. Its header reads: "
            f"{listing(list(filter(None, self.table.header)), 20)}. "
            f"Name one with --set data.{role}_column=NAME." + (_NO_IDS if role == "image" else "")
        )

    def _question(self, role: str, candidates: str) -> InputError:
        return InputError(
            f"Which column of {self.path} gives the {role}: {candidates}? "
            f"Say so with --set {self._setting(role)[0]}=NAME."
        )

    def _setting(self, role: str) -> tuple[str, str]:
        name = "group_column" if role in ("patient", "lesion") else f"{role}_column"
        return f"data.{name}", getattr(self.settings, name)

    def named(self, key: str, name: str) -> int:
        header = self.table.header
        found = [n for n, title in enumerate(header) if title == name] or [
            n for n, title in enumerate(header) if fold_name(title) == fold_name(name)
        ]
        if len(found) != 1:
            if not found and has_image_suffix(self._data_in_header() or ""):
                raise self.lacking("image")
            problem = "several columns" if found else "no column"
            hint = "" if found else suggestion(name, header)
            raise InputError(f"{self.path} has {problem} {name!r}, which {key} names.{hint}")
        return found[0]

    def _data_in_header(self) -> str | None:
        """A file's name, or a cell that differs from the one below it only in its digits."""
        for name, cells in zip(self.table.header, self.table.columns, strict=True):
            forms = {re.sub(r"\d+", "0", text) for text in (name, cells[0])}
            if has_image_suffix(name) or name.endswith("/") or (name and len(forms) == 1):
                return name
        return None

    def _holds_parts(self, column: int) -> bool:
        values = {fold_name(cell) for cell in set(self.table.columns[column])} - {""}
        return len(values & PART_NAMES.keys()) * 2 > len(values)

    def _holds_files(self, column: int) -> bool:
        cells = self.table.columns[column]
        return sum(map(has_image_suffix, cells)) * 2 > len(cells)

    def _is_binary(self, column: int) -> bool:
        return is_binary(self.table.columns[column])

    def _names(self, columns: list[int], joint: str = ", ") -> str:
        return joint.join(repr(self.table.header[column]) for column in columns)


def _names_an_id(name: str, settings: DataSettings) -> bool:
    key = _key_of(name)
    is_usual = key in _IDS or any(form.fullmatch(key) for form in _ENDINGS.values())
    return is_usual or fold_name(name) == fold_name(settings.group_column)


def _key_of(name: str) -> str:
    return "".join(filter(str.isalnum, fold_name(name)))


def unused_column_notes(
    table: Table, columns: Columns, settings: DataSettings, has_finding_columns: bool
) -> list[str]:
    """Notes on columns that were not taken for anything, but may hold folds, sites or findings."""
    notes = []
    lacks_split = columns.split is None and settings.split_column.lower() == "auto"
    lacks_site = columns.site is None and settings.site_column.lower() == "auto"
    for column in columns.unused(table.header):
        name = table.header[column]
        is_fold, is_site = _FOLD.fullmatch(_key_of(name)), _SITE.fullmatch(_key_of(name))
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
