"""The rows of the report's tables, and the same rows as CSV."""

import csv
import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from fedprompt.common.errors import counted
from fedprompt.common.files.user_files import escape_csv_cell
from fedprompt.server.history import History, Record, left_out
from fedprompt.server.report import formatting
from fedprompt.server.report.results import Proportion, Results

_Row = TypeVar("_Row")

_MOST_MISTAKES = 8
# A longer table shows the rows that most need a look, and folds the whole away.
MOST_ROWS, _LEADING_ROWS = 30, 12


@dataclass(frozen=True)
class ClassRow:
    name: str
    train_images: int | None
    recall: Proportion | None
    precision: float | None
    personal: Proportion | None
    zero_shot: Proportion | None


@dataclass(frozen=True)
class SiteRow:
    name: str
    train_images: int | None
    rounds: int
    accuracy: Proportion | None
    personal: Proportion | None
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
    for name in sorted(history.sites, key=formatting.natural_sort_key):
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
        # A site without clinical scores is taken to have as many images a patient as all have.
        clinical = results.site_clinical.get(name) or results.clinical | {"intervals": {}}
        rows.append(
            SiteRow(
                name,
                scores.get("train_images", site.latest.get("examples")),
                site.accepted,
                Proportion.of(scores.get("global"), "accuracy", clinical),
                Proportion.of(scores.get("personal"), "accuracy"),
                site.latest.get("epsilon"),
                remarks,
            )
        )
    return rows


def leading_rows(rows: Sequence[_Row], score: Callable[[_Row], float | None]) -> list[_Row]:
    """The rows of the lowest score, from 0 to 1, or none if the table is short."""
    weakest = sorted(rows, key=lambda row: 2 if (value := score(row)) is None else value)
    return weakest[:_LEADING_ROWS] if len(rows) > MOST_ROWS else []


def notable_sites(rows: Sequence[SiteRow]) -> list[SiteRow]:
    """As `leading_rows`, but up to half are sites with a remark."""
    weakest = sorted(rows, key=lambda row: row.accuracy.value if row.accuracy else 2)
    remarked = [row for row in weakest if row.remarks][: _LEADING_ROWS // 2]
    notable = [*remarked, *(row for row in weakest if row not in remarked)]
    return notable[:_LEADING_ROWS] if len(rows) > MOST_ROWS else []


def mistakes(classes: Sequence[str], results: Results) -> list[tuple[str, str, int, int]]:
    """The commonest ones: true class, answer, how often, and of how many images."""
    wrong = sorted((cell for cell in results.confusion if cell[0] != cell[1]), key=lambda c: -c[2])
    images = results.get("per_class")
    return [
        (classes[true], classes[guess], count, images[classes[true]]["images"])
        for true, guess, count in wrong[:_MOST_MISTAKES]
    ]


def classes_csv(rows: Iterable[ClassRow]) -> bytes:
    def cells(row: ClassRow) -> tuple[object, ...]:
        others = (share and share.value for share in (row.personal, row.zero_shot))
        return row.name, row.train_images, *_cells(row.recall), row.precision, *others

    header = "class train_images images recall low high precision personal_recall zero_shot_recall"
    return as_csv(header, map(cells, rows))


def sites_csv(rows: Iterable[SiteRow]) -> bytes:
    def cells(row: SiteRow) -> tuple[object, ...]:
        last = (row.personal and row.personal.value, row.epsilon, "; ".join(row.remarks))
        return row.name, row.train_images, row.rounds, *_cells(row.accuracy), *last

    header = "site train_images rounds images accuracy low high personal_accuracy epsilon remarks"
    return as_csv(header, map(cells, rows))


def _cells(share: Proportion | None) -> tuple[float | None, ...]:
    return (share.images, share.value, share.low, share.high) if share else (None,) * 4


def as_csv(header: str, rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header.split())
    for row in rows:
        writer.writerow(escape_csv_cell(cell) if isinstance(cell, str) else cell for cell in row)
    # Without the byte-order mark, Excel takes UTF-8 for a local encoding.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")
