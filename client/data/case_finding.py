"""Decides which files make one volume or slide, and which make one case."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fedprompt.client.data.dataset import Sample, Scan, Skipped
from fedprompt.client.data.images import dicom, series
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import suffix
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.client.data.splitting import AT_SITE
from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import normalize_label
from fedprompt.common.settings.data import DataSettings

Seen = list[tuple[Sample, ImageSummary]]

_BY_FILE = "--set data.case=file takes each slice for a case."


@dataclass
class Found:
    """Files with their summaries, and what has been left out or noted on the way."""

    seen: Seen
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def leave_out(self, name: str, reason: str, files: Sequence[Sample]) -> None:
        classes = tuple({c: None for f in files for c in f.findings or (f.label,) if c})
        self.skipped.append(Skipped(name, reason, classes=classes, files=len(files), is_case=True))


def find_scans(found: Found, settings: DataSettings) -> Found:
    """Gives each file of a volume or slide its `scan`. A volume that is not whole is left out.

    A table's row that names one slice keeps it a case, and so does a series with several labels.
    """
    members: dict[tuple[str, ...], Seen] = defaultdict(list)
    by_series = settings.case == "series"
    for sample, summary in found.seen:
        is_apart = settings.case in (None, "file") or (sample.has_own_row and not by_series)
        if (key := _series_key(sample, summary)) and not is_apart:
            members[key].append((sample, summary))
    result = Found([], list(found.skipped), list(found.notes))
    changed, mixed = dict[str, Sample | None](), []
    damaged = _damaged_slices(found, members)
    names = _series_names(members)
    for key, own in members.items():
        files, name = [sample for sample, _ in own], names[key]
        planes = [summary.header.plane for _, summary in own if summary.header]
        is_stack = all(planes) and series.is_stack([plane for plane in planes if plane])
        if not is_stack and (not by_series or len(own) == 1) and key not in damaged:
            continue
        if len({(file.label, file.part) for file in files}) > 1 and settings.case == "auto":
            mixed.append(name)
            continue
        changed |= dict.fromkeys(file.name for file in files)
        try:
            if cut := damaged.get(key):
                result.skipped.remove(cut)
                raise ValueError(f"its slice {cut.file} cannot be read: {cut.reason}")
            scan = _stack(own) if is_stack else None
        except ValueError as error:
            result.leave_out(name, str(error), files)
            continue
        for file in files:
            changed[file.name] = replace(
                file, scan=scan, case=name if by_series else file.case or name
            )
    if any(sample is None for sample in changed.values()):
        result.notes.append(
            f"Some DICOM series are not whole volumes, and are left out. {_BY_FILE}"
        )
    if mixed:
        result.notes.append(
            f"In {len(mixed)} DICOM series the slices have different labels or splits, so each of "
            f"those slices is a case: {listing(mixed, 3)}."
        )
    for sample, summary in found.seen:
        if summary.scan:
            scan = Scan(summary.scan, (sample.name,), summary.size)
            case = sample.name if by_series else sample.case or sample.name
            result.seen.append((replace(sample, scan=scan, case=case), summary))
        elif kept := changed.get(sample.name, sample):
            result.seen.append((kept, summary))
    return result


def _series_key(sample: Sample, summary: ImageSummary) -> tuple[str, ...] | None:
    header = summary.header
    if not header or not header.series or summary.scan:
        return None
    return header.series, summary.patient, sample.group, sample.site, sample.case


def _folder(name: str) -> str:
    return name.rpartition("/")[0]


def _form(name: str) -> str:
    """What the names of a series' files share: the suffix, or else all but their numbers."""
    return suffix(name) or re.sub(r"[\d.]+", "0", name.rpartition("/")[2])


def _series_names(members: dict[tuple[str, ...], Seen]) -> dict[tuple[str, ...], str]:
    """A series goes by its folder if it has one to itself, and otherwise by its UID."""
    folders = {key: {_folder(sample.name) for sample, _ in own} for key, own in members.items()}
    uses = Counter(folder for own in folders.values() for folder in own)
    uids = Counter(key[0] for key in members)
    names = {}
    for key, own in folders.items():
        is_alone = len(own) == 1 and uses[min(own)] == 1 and min(own)
        names[key] = (
            min(own) if is_alone else key[0] if uids[key[0]] == 1 else " ".join(key).strip()
        )
    return names


def _stack(own: Seen) -> Scan:
    """A slice that was exported twice counts once."""
    distinct = {(s.content, s.header and s.header.plane): f.name for f, s in reversed(own)}
    planes, names = [plane for _, plane in distinct if plane], list(distinct.values())
    files = tuple(names[index] for index in series.order_slices(planes))
    source = own[0][0].source
    assert isinstance(source, Files)
    return Scan("volume", files, series.open_series([source.root / name for name in files]).size)


def _damaged_slices(
    found: Found, members: dict[tuple[str, ...], Seen]
) -> dict[tuple[str, ...], Skipped]:
    """For a volume, a file of its own that cannot be read: by what is left of it, or its folder."""
    volumes = defaultdict(list)
    for key, own in members.items():
        planes = [s.header.plane for _, s in own if s.header and s.header.plane]
        if planes and series.is_stack(planes):
            for folder in {_folder(sample.name) for sample, _ in own}:
                volumes[folder].append(key)
    damaged = {}
    for entry in found.skipped:
        keys = volumes.get(_folder(entry.file), []) if entry.is_fault else []
        if keys and isinstance(source := members[keys[0]][0][0].source, Files):
            uid = ""
            with suppress(Exception):  # pydicom raises all kinds of errors on a damaged file.
                uid = str(dicom.read_header(source.root / entry.file).SeriesInstanceUID)
            is_like = _form(entry.file) in {_form(sample.name) for sample, _ in members[keys[0]]}
            keys = [key for key in keys if key[0].startswith(uid) and (uid or is_like)]
            if len(keys) == 1 and (source.root / entry.file).is_file():
                damaged[keys[0]] = entry
    return damaged


def name_cases(found: Found, settings: DataSettings) -> Found:
    """Gives each file its `case`, once patients are known. It stays "" for a plain single file.

    A case whose files disagree on their label or split is left out.
    """
    result = Found([], list(found.skipped), list(found.notes))
    named = found.seen
    if settings.case == "patient":
        spelled = _spelled_ids(named)
        named = [(replace(s, case=spelled.get(s.listed_id, s.case)), f) for s, f in named]
    elif settings.case in (None, "file"):
        named = [(replace(s, case=s.name if s.scan else ""), f) for s, f in named]
    members: dict[tuple[str, str], list[Sample]] = defaultdict(list)
    patients: dict[tuple[str, str], set[str]] = defaultdict(set)
    for sample, summary in named:
        if sample.case:
            members[sample.site, sample.case].append(sample)
            patients[sample.site, sample.case] |= {summary.patient} - {""}
    uses, changed = Counter(key for _, key in members), dict[str, str]()
    pooled: list[str] = []
    for (site, key), files in members.items():
        name = key + (AT_SITE + site if uses[key] > 1 else "")
        if len(labels := sorted({file.label for file in files})) > 1:
            result.leave_out(name, f"its files have different labels, {listing(labels)}", files)
        elif len({file.part for file in files}) > 1:
            result.leave_out(name, "its files lie in different splits", files)
        elif len(ids := sorted(patients[site, key])) > 1 and settings.case == "auto":
            why = f"its files have several DICOM Patient IDs, {listing(ids, 3)}"
            result.leave_out(name, f"{why}. Say what a case is with data.case", files)
        else:
            changed |= dict.fromkeys((file.name for file in files), name)
            pooled += [name] * (
                len({f.scan for f in files if f.scan and f.scan.kind == "volume"}) > 1
            )
    if pooled:
        result.notes.append(
            f"{len(pooled)} cases have several volumes, which are combined into one prediction: "
            f"{listing(pooled, 3)}."
        )
    result.seen = [
        (replace(sample, case=changed[sample.name]) if sample.case else sample, summary)
        for sample, summary in named
        if not sample.case or sample.name in changed
    ]
    return result


def _spelled_ids(seen: Seen) -> dict[str, str]:
    """`B22-010` for the id `b22-010`: as the table, the DICOM file or the path first has it."""
    spelled: dict[str, str] = {}
    for sample, summary in seen:
        if (key := sample.listed_id) and key not in spelled:
            words = r"[\W_]*".join(map(re.escape, re.findall(r"[^\W_]+", key)))
            form = re.compile(rf"(?<![^\W_])0*{words}(?![^\W_])", re.IGNORECASE)
            texts = [t for t in (sample.case, summary.patient) if normalize_label(t) == key]
            found = form.search(sample.name) if words else None
            spelled[key] = texts[0] if texts else found[0] if found else key
    uses = Counter(spelled.values())
    return {key: text if uses[text] == 1 else key for key, text in spelled.items()}


def require_named_cases(samples: Sequence[Sample], settings: DataSettings) -> None:
    """Raises `InputError` if `data.case` names something that the data does not have."""
    if settings.case == "patient" and samples and not any(s.group or s.case for s in samples):
        raise InputError(
            'data.case is "patient", but the data names no patients. Say where they are with '
            "data.group_column, such as --set data.group_column=folder:2."
        )
    if settings.case_column and samples and not any(sample.case for sample in samples):
        raise InputError(
            f"data.case names the column {settings.case_column!r}, which only a table can have. "
            "Give a table as the data, or --set data.case=file, series or patient."
        )
