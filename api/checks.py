"""Checking data before anything is trained on it."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedprompt.common.errors import InputError
from fedprompt.common.language.vocabulary import settle_vocabulary
from fedprompt.common.observer import Advanced, Observer
from fedprompt.common.settings.data import SHARE_KEYS
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, given_values, resolve
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.evidence.subgroups import (
    parse_subgroups,
    resolve_subgroups,
    ungrouped_notes,
)
from fedprompt.common.wire.messages import PARTS

# The coordinator's image has no readers of images.
if TYPE_CHECKING:
    from fedprompt.client.data.dataset import Dataset
    from fedprompt.client.data.site_cohort import Split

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
    # The images of each part. With several findings per image, `splits` does not add up to them.
    parts: dict[str, int] = field(default_factory=dict)
    # What gets one label and one prediction: an image, a volume, a slide or a patient.
    cases: int = 0
    case_splits: dict[str, dict[str, int]] = field(default_factory=dict)
    case_parts: dict[str, int] = field(default_factory=dict)


def check(
    data: str | Path,
    *,
    study: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    state: str | Path | None = None,
    preview: str | Path | None = None,
    sheet: str | Path | None = None,
    observer: Observer | None = None,
) -> DataReport:
    """Reads and splits `data` as a site would for `study`, decoding every image once.

    With a site's `state` folder it shows the split that is stored there. Without one, a study that
    sets a seed, shares, `data.path` or `partition.*` is split as its simulation would be.
    The folder `preview` gets every decoded image and a contact sheet; the file `sheet`, the sheet.
    """
    from fedprompt.client.data import checking
    from fedprompt.client.data.cases import count_images, gather_cases
    from fedprompt.client.data.images import previews
    from fedprompt.client.data.loading import fetch_from_pacs, open_dataset
    from fedprompt.client.data.splitting import why_part_is_empty
    from fedprompt.client.deployment.state import SiteState
    from fedprompt.client.pacs.copies import keep_in_state

    values = given_values(None if study is None else Path(study), settings or {})
    chosen = resolve(values | given_values(None, {"data.path": data}))
    if state is not None:
        SiteState(Path(state)).name()
    if sheet is not None and Path(sheet).suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"The contact sheet {sheet} must be named .png or .jpg.")
    folder = None if state is None else Path(state)
    chosen = chosen.model_copy(update={"data": keep_in_state(chosen.data, folder)})
    fetch_from_pacs(chosen.data.path, chosen.data, observer or Observer())
    dataset = open_dataset(chosen.data.path, chosen.classes, chosen.data, chosen.task)
    for out in (preview, sheet):
        if out is not None:
            previews.require_apart_from_images(
                Path(out), Path(chosen.data.path or ""), dataset.samples
            )
    advanced = partial((observer or Observer()).advanced, "checking")
    flags = given_values(None, settings or {})
    if state is None and _is_simulation(values, flags):
        dataset = checking.decode_dataset(dataset, chosen.data, advanced)
        (samples, left_out), split_notes = _split_as_simulation(dataset, chosen)
    else:
        dataset, (samples, left_out), split_notes = _split_as_site(
            dataset, chosen, flags, folder, advanced
        )
    cases = gather_cases(samples, chosen.data.case_images)
    if samples and preview is not None:
        previews.write_previews(cases, Path(preview))
        previews.contact_sheet(cases).save(Path(preview, previews.CONTACT_SHEET_NAME), quality=90)
    if samples and sheet is not None:
        Path(sheet).parent.mkdir(parents=True, exist_ok=True)
        previews.contact_sheet(cases).save(sheet, quality=90)

    leaks = checking.find_leaks(samples, dataset.duplicates, left_out)
    counts: Counter[object] = Counter()
    case_counts: Counter[object] = Counter()
    sites: Counter[str] = Counter()
    for case in cases:
        keys = [case.part, *((case.part, name) for name in dataset.classes_of(case))]
        counts.update(dict.fromkeys(keys, size := count_images(case.files or [case])))
        sites[case.site] += size
        case_counts.update(keys)
    words, notes = None, dataset.notes + leaks.notes() + split_notes
    traits = [sample.trait for sample in samples]
    groups = chosen.evidence.groups or parse_subgroups(resolve_subgroups("auto", traits))
    notes += ungrouped_notes(groups, traits)
    try:
        if len(dataset.classes) > 1:
            words = settle_vocabulary(amend(chosen, {"classes": dataset.classes}))
    except InputError as error:  # The codebook may be the coordinator's, and not on this machine.
        notes.append(f"The prompts cannot be shown: {error}")
    return DataReport(
        images=count_images(samples),
        classes={name: sum(counts[part, name] for part in PARTS) for name in dataset.classes},
        splits={part: {name: counts[part, name] for name in dataset.classes} for part in PARTS},
        sites={site: count for site, count in sorted(sites.items()) if site},
        skipped=[{"file": entry.file, "reason": entry.reason} for entry in dataset.skipped]
        + [{"file": name, "reason": "its patient is held out"} for name in leaks.left_out],
        duplicates=[asdict(entry) for entry in leaks.duplicates],
        straddling=leaks.straddling,
        notes=notes + (words.notes if words else []),
        refusal=checking.why_unusable(dataset, chosen.data)
        or (None if chosen.folds else why_part_is_empty(samples)),
        parts={part: counts[part] for part in PARTS},
        cases=len(cases),
        case_splits={p: {name: case_counts[p, name] for name in dataset.classes} for p in PARTS},
        case_parts={part: case_counts[part] for part in PARTS},
        prompts=words.texts() if words else {},
        sentences={name: words.study.wording.text(name) for name in words.texts()} if words else {},
    )


def check_site(state: str | Path, *, sheet: str | Path | None = None) -> DataReport:
    """`check` of the data that the site with this state folder last started on, as it reads it."""
    from fedprompt.client.data.loading import fetch_from_pacs
    from fedprompt.client.deployment.site_data import list_own_data
    from fedprompt.client.deployment.state import SiteState

    settings = SiteState(Path(state)).data_settings()
    data = settings.pop("data.path")
    settings["method"] = "oneshot"  # It has no notes on prompts, which are a study's matter.
    own = resolve(settings | {"data.path": data}).data
    fetch_from_pacs(own.path, own, Observer())
    settings["task"] = "multi-label" if list_own_data(own).multi_label else "single-label"
    return check(data, settings=settings, state=state, sheet=sheet)


def _is_simulation(values: Values, flags: Values) -> bool:
    """Shares count only in a study file: as flags they may be a site's own."""
    keys = ("seed", "data.path", *(key for key in SHARE_KEYS if key not in flags))
    return any(key in keys or key.startswith("partition.") for key in values)


def _split_as_simulation(dataset: "Dataset", study: Study) -> tuple["Split", list[str]]:
    from fedprompt.client.data.site_cohort import Split
    from fedprompt.client.data.splitting import drop_overlap, split_samples
    from fedprompt.simulation.partitioning.assignment import simulated_split

    note = (
        "This is the split of the study's simulation. A real site has its own split, which a "
        "study's seed and shares do not change. To see that one, add --state with the site's "
        "state folder, or leave those settings out."
    )
    try:
        return simulated_split(study, dataset), [note]
    except InputError as error:
        kept, left_out = drop_overlap(dataset.samples)
        split = Split(split_samples(kept, study.data, study.split_seed), left_out)
        return split, [note, f"The simulation would not start: {error}"]


def _split_as_site(
    listed: "Dataset", study: Study, flags: Values, state: Path | None, advanced: Advanced
) -> tuple["Dataset", "Split", list[str]]:
    """The decoded data, its split and notes. Of aliases and shares, `flags` has the site's own."""
    from fedprompt.client.data.checking import decode_dataset
    from fedprompt.client.deployment.site_data import SiteData, list_own_data, overruled_notes

    chosen = {key: flags[key] for key in ("data.aliases", *SHARE_KEYS) if key in flags}
    data = resolve(chosen | {"data.case": study.data.case}).data.at_site(
        study.data.model_copy(update={"aliases": ()})
    )
    site = SiteData(data, state, Observer())
    if state is None and not study.classes and study.task == "single-label" and study.data == data:
        dataset = own = decode_dataset(listed, data, advanced)
    else:
        dataset = own = decode_dataset(listed, study.data, advanced, site.summaries.summarize)
        with suppress(InputError):  # It can be read only under the study's classes or task.
            own = decode_dataset(list_own_data(data), data, summarize=site.summaries.summarize)
    split = site.split(own, dataset)
    return dataset, split, overruled_notes(dataset, split.samples) if state else []
