"""Tells the kinds of series apart, such as T1 and T2, and keeps those that the user chose."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fedprompt.client.data.case_finding import Found
from fedprompt.client.data.dataset import Sample, Skipped
from fedprompt.client.data.images import nifti
from fedprompt.client.data.images.files import stem, suffix
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.common.errors import listing
from fedprompt.common.settings.data import DataSettings

ALL = "all"
_UNNAMED = "unnamed"
_WORD = re.compile(r"[^\W_]+")
# These have a digit, and yet name a sequence and no patient.
_SEQUENCE = re.compile(r"t[12][a-z]*|b\d+|[234]d|\d+mm", re.IGNORECASE)
_DATE_OR_UID = re.compile(r"\d+(\.\d+){3,}|\d{6,}")


def choose_series(found: Found, settings: DataSettings) -> tuple[Found, str | None]:
    """Leaves out the files of other kinds. Also says why the rest cannot be used, if so."""
    wanted = settings.series
    files = {s.name: _describe(s, f) for s, f in found.seen if _has_kind(s, f, settings)}
    if not files or ALL in map(str.lower, wanted):
        return found, None
    kinds = {kind for kind, _ in files.values()}
    # Each kind with the choice that takes it. Kinds of different choices are pooled on purpose.
    taken = {kind: each for each in wanted for kind in _matching(each, kinds)}
    taken = taken if wanted else dict.fromkeys(kinds, "")
    owners: dict[str, set[str]] = defaultdict(set)
    for kind, owner in files.values():
        owners[owner].add(kind)
    counts = Counter(kind for own in owners.values() for kind in sorted(own))
    shown = [f"{kind!r} ({count})" for kind, count in counts.most_common()]
    listed = f"The kinds, with their patients: {listing(shown, 20)}."
    if not taken:
        return found, f"No series matches data.series. {listed}"
    skipped = [_excuse(entry, wanted) for entry in found.skipped]
    result, left_out = Found([], skipped, list(found.notes)), dict[str, Skipped]()
    for sample, summary in found.seen:
        if sample.name not in files or (kind := files[sample.name][0]) in taken:
            result.seen.append((sample, summary))
        else:
            reason = f"its series is {kind!r}, which data.series does not name"
            series = summary.header.series if summary.header else ""
            left_out.setdefault(series or sample.name, Skipped(sample.name, reason, is_fault=False))
    result.skipped += left_out.values()
    if lacking := sum(taken.keys().isdisjoint(own) for own in owners.values()):
        result.notes.append(f"{lacking} patients have no series that data.series names.")
    # Files that are named after people are no kinds: a kind recurs, unless the patient is known.
    mixed = [
        owner
        for owner, own in owners.items()
        if len(used := [taken[k] for k in own if k in taken and (counts[k] > 1 or owner[0] != "/")])
        > len({*used})
    ]
    if not mixed:
        named = {k for o, own in owners.items() for k in own if counts[k] > 1 or o[0] != "/"}
        in_use = [f"{k!r} ({n})" for k, n in counts.most_common() if k in taken and k in named]
        if in_use and not all(kind.endswith(_UNNAMED) for kind in taken):
            result.notes.append(f"Series in use, with their patients: {listing(in_use, 10)}.")
        return result, None
    usual = next(kind for kind, _ in counts.most_common() if kind in taken)
    return result, (
        f"{len(mixed)} patients have several kinds of series. {listed} Choose one, as in --set "
        f"{shlex.quote(f'data.series={usual}')}, or use them all with --set data.series={ALL}."
    )


def _has_kind(sample: Sample, summary: ImageSummary, settings: DataSettings) -> bool:
    """Volumes and their slices have one, and other DICOM files where they share a case."""
    if summary.scan or not summary.header or settings.case is None:
        return summary.scan == "volume"
    if settings.series or settings.case == "file":
        return bool(settings.series)
    is_slice = bool(summary.header.plane) and not sample.has_own_row
    return is_slice or bool(sample.case) or settings.case != "auto"


def _excuse(entry: Skipped, wanted: Sequence[str]) -> Skipped:
    """A NIfTI file that cannot be read, such as a diffusion series, is no loss unless wanted."""
    is_other = wanted and not any(_matching(each, {entry.file}) for each in wanted)
    return (
        replace(entry, is_fault=False)
        if is_other and suffix(entry.file) in nifti.SUFFIXES
        else entry
    )


def _matching(choice: str, kinds: set[str]) -> set[str]:
    """The kinds of just that name, with or without the modality, or else those with its words."""
    wanted, words = _words(choice), {kind: _words(kind) for kind in kinds}
    exact = {kind for kind in kinds if wanted in (words[kind], _words(kind.partition(": ")[2]))}
    return exact or {kind for kind in kinds if wanted and {*wanted} <= {*words[kind]}}


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _describe(sample: Sample, summary: ImageSummary) -> tuple[str, str]:
    """A file's kind, and whose it is. An owner that is only a guess begins with a slash.

    Without a DICOM description, the kind is what the path says besides the patient's id: `t1` in
    `BraTS_007_t1.nii.gz`.
    """
    folder, _, base = sample.name.rpartition("/")
    known = sample.listed_id or summary.patient or sample.case
    if header := summary.header:
        path = f"{folder}/{stem(base)}" if summary.scan else folder
        kind = " ".join(header.description.upper().split()) or _besides_id(path, sample, known)
        return f"{header.modality.upper()}: {kind}", f"{sample.site} {known or header.series}"
    if known:
        return _besides_id(f"{folder}/{stem(base)}", sample, known), f"{sample.site} {known}"
    words = _words(stem(base))
    ids = [n for n, w in enumerate(words, 1) if re.search(r"\d", w) and not _SEQUENCE.fullmatch(w)]
    end = max(ids, default=0)
    return " ".join(words[end:]) or _UNNAMED, f"/{folder}/{' '.join(words[:end])}"


def _besides_id(path: str, sample: Sample, known: str) -> str:
    """The words after the id, or if there are none, those of the folder before it."""
    for name in (sample.case, known):
        spelt = r"[\W_]*0*".join(re.escape(word.lstrip("0") or "0") for word in _words(name))
        before, *after = re.split(rf"(?<![^\W_])0*{spelt}(?![^\W_])", path.casefold())
        if name and after:
            folder = _words(before.rpartition("/")[0].rpartition("/")[2])
            others = _words(f"{sample.label} {sample.site} {sample.part}")
            words = _words(_DATE_OR_UID.sub("", " ".join(after)))
            return " ".join(words or [word for word in folder if word not in others]) or _UNNAMED
    return _UNNAMED
