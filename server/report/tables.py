"""The rows of the report's tables, and the same rows as CSV."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fedprompt.common.errors import counted
from fedprompt.common.files.user_files import escape_csv_cell
from fedprompt.server.history import History, Record, left_out
from fedprompt.server.report import formatting
from fedprompt.server.report.results import Results, Share

_MOST_MISTAKES = 8


@dataclass(frozen=True)
class ClassRow:
    name: str
    train_images: int | None
    recall: Share | None
    precision: float | None
    personal: Share | None
    zero_shot: Share | None


@dataclass(frozen=True)
class SiteRow:
    name: str
    train_images: int | None
    rounds: int
    accuracy: Share | None
    personal: Share | None
    epsilon: float | None
    remarks: list[str]


def class_rows(history: History, results: Results) -> list[ClassRow]:
    classes = history.study.classes
    train_counts = (history.summary or {}).get("train_counts") or [None] * len(classes)
    named: Counter[int] = Counter()
    for _, guess, count in results.confusion:
        named[guess] += count
    right = {true: count for true, guess, count in results.confusion if true == guess}
    return [
        ClassRow(
            name,
            train_counts[index],
            results.recall("global", name),
            right.get(index, 0) / named[index] if named[index] else None,
            results.recall("personal", name),
            results.recall("zero_shot", name),
        )
        for index, name in enumerate(classes)
    ]


def site_rows(history: History, results: Results) -> list[SiteRow]:
    reasons: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in history.rounds:
        for name, code in left_out(record).items():
            reasons[name][code] += 1
    last = history.last_validated["sites"] if history.rounds else {}
    rows = []
    for name in sorted(history.sites, key=formatting.in_order):
        site = history.sites[name]
        entry = site.latest if history.summary else last.get(name, {})
        scores: Record = entry.get(results.part) or {}
        remarks = [
            f"{formatting.reason(code)} ({counted(rounds, 'round')})"
            for code, rounds in reasons[name].most_common()
        ]
        if site.reason and site.reason not in reasons[name]:
            remarks.append(formatting.reason(site.reason))
        if site.clipped:
            remarks.append(f"clipped ({counted(site.clipped, 'round')})")
        if name in results.without_counts:
            remarks.append("sent no counts")
        rows.append(
            SiteRow(
                name,
                scores.get("train_images", site.latest.get("examples")),
                site.accepted,
                Share.of(scores.get("global"), "accuracy"),
                Share.of(scores.get("personal"), "accuracy"),
                site.latest.get("epsilon"),
                remarks,
            )
        )
    return rows


def mistakes(classes: Sequence[str], results: Results) -> list[tuple[str, str, int, int]]:
    """The commonest ones: true class, answer, how often, and of how many images."""
    wrong = sorted((cell for cell in results.confusion if cell[0] != cell[1]), key=lambda c: -c[2])
    images = results.get("per_class")
    return [
        (classes[true], classes[guess], count, images[classes[true]]["images"])
        for true, guess, count in wrong[:_MOST_MISTAKES]
    ]


def classes_csv(rows: Iterable[ClassRow]) -> bytes:
    header = "class train_images images recall low high precision personal_recall zero_shot_recall"
    return as_csv(
        header,
        (
            (
                *(row.name, row.train_images, *_cells(row.recall), row.precision),
                *(share and share.value for share in (row.personal, row.zero_shot)),
            )
            for row in rows
        ),
    )


def sites_csv(rows: Iterable[SiteRow]) -> bytes:
    header = "site train_images rounds images accuracy low high personal_accuracy epsilon remarks"
    return as_csv(
        header,
        (
            (
                *(row.name, row.train_images, row.rounds, *_cells(row.accuracy)),
                *(row.personal and row.personal.value, row.epsilon, "; ".join(row.remarks)),
            )
            for row in rows
        ),
    )


def _cells(share: Share | None) -> tuple[float | None, ...]:
    return (share.images, share.value, share.low, share.high) if share else (None,) * 4


def as_csv(header: str, rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header.split())
    for row in rows:
        writer.writerow(escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row)
    # Without the byte-order mark, Excel takes UTF-8 for a local encoding.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")
