"""Tells the kinds of series apart, such as T1 and T2, and keeps those that the user chose."""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence

from fedprompt.client.data.case_finding import Found
from fedprompt.client.data.dataset import Sample, Skipped
from fedprompt.client.data.images.files import stem
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.common.errors import listing

ALL = "all"
_WORD = re.compile(r"[^\W_]+")
# These have a digit, and yet name a sequence and no patient.
_SEQUENCE = re.compile(r"t[12][a-z]*|b\d+|[234]d|\d+mm", re.IGNORECASE)


def choose_series(found: Found, wanted: Sequence[str]) -> tuple[Found, str | None]:
    """Leaves out the volumes of other kinds. Also says why the rest cannot be used, if so."""
    volumes = {s.name: _describe(s, f) for s, f in found.seen if s.scan and s.scan.kind == "volume"}
    if not volumes or ALL in map(str.lower, wanted):
        return found, None
    kinds = {kind for kind, _ in volumes.values()}
    # Each kind with the choice that takes it. Kinds of different choices are pooled on purpose.
    taken = {kind: each for each in wanted for kind in _matching(each, kinds)}
    taken = taken if wanted else dict.fromkeys(kinds, "")
    owners: dict[str, set[str]] = defaultdict(set)
    for kind, owner in volumes.values():
        owners[owner].add(kind)
    counts = Counter(kind for own in owners.values() for kind in own)
    shown = listing([f"{kind!r} ({count})" for kind, count in counts.most_common()], 20)
    if not taken:
        return found, f"No series matches data.series. The kinds, with their patients: {shown}."
    result, left_out = Found([], list(found.skipped), list(found.notes)), dict[object, Skipped]()
    for sample, summary in found.seen:
        if sample.name not in volumes or (kind := volumes[sample.name][0]) in taken:
            result.seen.append((sample, summary))
        elif sample.scan:
            reason = f"its series is {kind!r}, which data.series does not name"
            left_out[sample.scan] = Skipped(sample.scan.files[0], reason, is_fault=False)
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
        return result, None
    usual = next(kind for kind, _ in counts.most_common() if kind in taken)
    return result, (
        f"{len(mixed)} patients have several kinds of series. The kinds, with their patients: "
        f"{shown}. Choose one, as in --set {shlex.quote(f'data.series={usual}')}, or pool them "
        f"with --set data.series={ALL}."
    )


def _matching(choice: str, kinds: set[str]) -> set[str]:
    """The kinds of just that name, with or without the modality, or else those with its words."""
    wanted, words = _words(choice), {kind: _words(kind) for kind in kinds}
    exact = {kind for kind in kinds if wanted in (words[kind], _words(kind.partition(": ")[2]))}
    return exact or {kind for kind in kinds if wanted and {*wanted} <= {*words[kind]}}


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _describe(sample: Sample, summary: ImageSummary) -> tuple[str, str]:
    """A volume's kind, and whose it is. An owner that is only a guess begins with a slash.

    A NIfTI file's kind is the part of its name after the id: `t1` in `BraTS_007_t1.nii.gz`.
    """
    is_row = sample.case != sample.name and not summary.header
    known = sample.listed_id or (summary.patient if summary.header else sample.case * is_row)
    if header := summary.header:
        kind = ": ".join(filter(None, (header.modality, " ".join(header.description.split()))))
        return kind.upper(), f"{sample.site} {known or sample.case}"
    folder, _, base = sample.name.rpartition("/")
    words, given = _WORD.findall(stem(base)), _words(sample.case * is_row)
    ids = [n for n, w in enumerate(words, 1) if re.search(r"\d", w) and not _SEQUENCE.fullmatch(w)]
    end = max([0, *ids, len(given) * (_words(stem(base))[: len(given)] == given)])
    owner = f"{sample.site} {known}" if known else f"/{folder}/{' '.join(words[:end])}"
    return " ".join(words[end:]).lower() or "unnamed", owner
