"""Checking data before anything is trained on it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedprompt.common.errors import InputError
from fedprompt.common.language.vocabulary import settle_vocabulary
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend, given_values, resolve
from fedprompt.common.wire.messages import PARTS

FORMAT = 1


@dataclass(frozen=True)
class DataReport:
    """What a site would train on. `fedprompt check --json` prints these fields."""

    images: int
    classes: dict[str, int]
    splits: dict[str, dict[str, int]]  # for each part, the images of each class
    sites: dict[str, int]
    skipped: list[dict[str, str]]  # file and reason
    duplicates: list[dict[str, list[str]]]  # files, labels and splits
    straddling: dict[str, list[str]]  # for each such patient or lesion, its splits
    notes: list[str]
    refusal: str | None  # why a study would not start on this data
    format: int = FORMAT
    # For each class, what the study's method puts to the text tower, and its zero-shot sentence.
    prompts: dict[str, list[str]] = field(default_factory=dict)
    sentences: dict[str, str] = field(default_factory=dict)
    # The images of each part. With several findings an image, `splits` does not add up to them.
    parts: dict[str, int] = field(default_factory=dict)


def check(
    data: str | Path,
    *,
    study: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    preview: str | Path | None = None,
    sheet: str | Path | None = None,
    observer: Observer | None = None,
) -> DataReport:
    """Reads and splits `data` as a site would for `study`, decoding every image once.

    The folder `preview` gets every decoded image and a contact sheet; the file `sheet`, the sheet.
    """
    from fedprompt.client.data import checking
    from fedprompt.client.data.images import previews
    from fedprompt.client.data.loading import open_dataset
    from fedprompt.client.data.splitting import split_samples, why_part_is_empty

    values = given_values(None if study is None else Path(study), settings or {})
    chosen = resolve(values | given_values(None, {"data.path": data}))
    if sheet is not None and Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"The contact sheet {sheet} must be named .png or .jpg.")
    dataset = open_dataset(chosen.data.path, chosen.classes, chosen.data, chosen.task)
    for out in (preview, sheet):
        if out is not None:
            previews.require_apart_from_images(
                Path(out), Path(chosen.data.path or ""), dataset.samples
            )
    advanced = partial((observer or Observer()).advanced, "checking")
    dataset = checking.decode_dataset(dataset, chosen.data, advanced)
    samples = split_samples(dataset.samples, chosen.data, chosen.split_seed)
    if samples and preview is not None:
        previews.write_previews(samples, Path(preview))
        previews.contact_sheet(samples).save(Path(preview, previews.CONTACT_SHEET_NAME), quality=90)
    if samples and sheet is not None:
        Path(sheet).parent.mkdir(parents=True, exist_ok=True)
        previews.contact_sheet(samples).save(sheet, quality=90)

    leaks = checking.find_leaks(samples, dataset.duplicates)
    counts = Counter((s.part, name) for s in samples for name in dataset.classes_of(s))
    words, notes = None, dataset.notes + leaks.notes()
    try:
        if len(dataset.classes) > 1:
            words = settle_vocabulary(amend(chosen, {"classes": dataset.classes}))
    except InputError as error:  # The codebook may be the coordinator's, and not on this machine.
        notes.append(f"The prompts cannot be shown: {error}")
    return DataReport(
        images=len(samples),
        classes={name: sum(counts[part, name] for part in PARTS) for name in dataset.classes},
        splits={part: {name: counts[part, name] for name in dataset.classes} for part in PARTS},
        sites=dict(sorted(Counter(sample.site for sample in samples if sample.site).items())),
        skipped=[{"file": entry.file, "reason": entry.reason} for entry in dataset.skipped],
        duplicates=[asdict(entry) for entry in leaks.duplicates],
        straddling=leaks.straddling,
        notes=notes + (words.notes if words else []),
        refusal=checking.why_unusable(dataset, chosen.data) or why_part_is_empty(samples),
        parts={part: sum(sample.part == part for sample in samples) for part in PARTS},
        prompts=words.texts() if words else {},
        sentences={name: words.study.wording.text(name) for name in words.texts()} if words else {},
    )
