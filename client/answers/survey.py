"""A site's answer to a survey. Small counts are raised to `min_count`, and small bins emptied."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedprompt.client.data.cases import count_cases, count_images, gather_cases
from fedprompt.client.data.dataset import Dataset, Sample, labelled_images
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.client.data.splitting import split_unit
from fedprompt.client.gate.disclosure import count_patients
from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.learners.base import new_learner
from fedprompt.client.model import store
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.site import Inventory, Site
from fedprompt.client.timing import time_steps
from fedprompt.client.training import IMAGES_A_STEP
from fedprompt.common.errors import InputError
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.language.names import label_key, match_class
from fedprompt.common.queries.survey import (
    MODALITIES,
    SIDE_EDGES,
    Modality,
    SurveyQuery,
    SurveyReply,
)
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import Rule

_DICOM_MODALITIES: dict[str, Modality] = {
    **dict.fromkeys(("CR", "DX", "MG", "XA", "RF", "RG", "PX", "IO"), "radiograph"),
    **dict.fromkeys(("NM", "PT"), "nuclear"),
    **{"CT": "CT", "MR": "MR", "US": "ultrasound"},
}
# The shares of patients are rounded to it. With the exact size, finer ones would give the counts.
_STEP = 5


def survey(site: Site, query: SurveyQuery, inventory: Inventory) -> SurveyReply:
    dataset, fewest = inventory.dataset, site.policy.min_count
    if (patients := count_patients(dataset.samples)) < fewest:
        raise DeclinedError(Rule.MIN_COUNT, f"the site has {patients} patients")
    by_label = defaultdict(list)
    for sample in dataset.samples:
        by_label["" if dataset.multi_label else sample.label].append(sample)
    sizes = np.sum([_sizes(own, fewest) for own in by_label.values()], axis=0).tolist()
    added = sum(max(0, fewest - count_patients(own)) for own in by_label.values())
    skipped = sum(entry.files for entry in dataset.skipped if entry.is_fault)
    summaries = inventory.summaries
    modality = [MODALITIES.index(_modality(summary)) for summary in summaries]
    side = np.searchsorted(SIDE_EDGES, [summary.side for summary in summaries], side="right")
    brightness = np.array([list(summary.brightness) for summary in summaries], float)
    return SurveyReply(
        patients=patients + added,
        cases=sizes[0],
        images=sizes[1],
        skipped=skipped and max(skipped, fewest),
        modality=_shares(dataset, np.eye(len(MODALITIES))[modality], fewest, _STEP),
        side=_shares(dataset, np.eye(len(SIDE_EDGES) + 1)[side], fewest, _STEP),
        brightness=_shares(dataset, brightness / brightness.sum(1, keepdims=True), fewest, 1),
        installed=tuple(store.stored_folder(name).is_dir() for name in query.backbones),
        would_decline=_would_decline(site, query.study),
        device=inventory.device,
        threads=torch.get_num_threads(),
        **_labels(dataset, query.study, inventory.aliases, fewest),
        **_backbone(site, query.study, inventory),
    )


def _would_decline(site: Site, study: Study) -> Rule | None:
    try:
        site.policy.check_study(study)
    except DeclinedError as error:
        return error.rule
    return None


def _sizes(samples: Sequence[Sample], fewest: int) -> tuple[int, int]:
    """Cases and images. As in a study, too few patients count as `fewest` of one image each."""
    is_small = count_patients(samples) < fewest
    return (fewest, fewest) if is_small else (count_cases(samples), count_images(samples))


def _shares(dataset: Dataset, rows: np.ndarray, fewest: int, step: int) -> tuple[int, ...]:
    """Percent in each bin, for (files, bins). Patients weigh the same, and a small bin is 0."""
    patients = np.unique([split_unit(s) for s in dataset.samples], return_inverse=True)[1]
    totals = np.zeros((patients.max() + 1, rows.shape[1]))
    np.add.at(totals, patients, rows)
    shares = (totals / totals.sum(1, keepdims=True)).sum(0) * (
        np.count_nonzero(totals, 0) >= fewest
    )
    return tuple(step * round(100 * each / (shares.sum() or 1) / step) for each in shares.tolist())


def _modality(summary: ImageSummary) -> Modality:
    if summary.scan == "slide":
        return "slide"
    if summary.header:
        return _DICOM_MODALITIES.get(summary.header.modality.upper(), "other DICOM")
    return "NIfTI" if summary.scan else "grey picture" if summary.is_grey else "colour picture"


def _labels(
    dataset: Dataset, study: Study, aliases: Sequence[tuple[str, str]], fewest: int
) -> dict[str, Any]:
    """Which of the study's classes the site has, by its own aliases and then the study's."""
    by_label = defaultdict(list)
    for sample in dataset.samples:
        for label in dataset.classes_of(sample):
            by_label[label].append(sample)
    if not study.classes:
        return {"labels": len(by_label)}
    meant = {label_key(label): name for label, name in aliases}
    classes = {own: match_class(meant.get(label_key(own), own), study.classes) for own in by_label}
    unmatched = [label for label, name in classes.items() if name is None]
    # A class of fewer patients would be left out of training, and tells of those few.
    large = {classes[label] for label, own in by_label.items() if count_patients(own) >= fewest}
    return {
        "has_classes": tuple(name in large for name in study.classes),
        "unmatched_labels": len(unmatched),
        "unmatched_images": sum(_sizes(by_label[label], fewest)[1] for label in unmatched),
    }


def _backbone(site: Site, study: Study, inventory: Inventory) -> dict[str, Any]:
    """Whether the study's backbone serves here, and how long its first round would take."""
    if site.policy.backbones is not None and study.backbone.model not in site.policy.backbones:
        return {"backbone": "not allowed"}
    try:
        backbone = site.encoder_for(study).backbone
    except InputError:
        return {"backbone": "not installed"}
    study = study.model_copy(update={"classes": study.classes or ("a", "b")})
    try:
        learner = new_learner(study, ImageEncoder(backbone), Codebook.from_templates(study.classes))
    except InputError:
        return {"backbone": "unfit", "fingerprint": backbone.fingerprint}
    cases = gather_cases(inventory.dataset.samples, study.data.case_images)
    images = labelled_images(cases)
    few = [replace(s, label=study.classes[0], findings=(), unknown=()) for s in images[:4]]
    times = time_steps(learner, few)
    stepped = sum(min(len(case.images) or 1, IMAGES_A_STEP) for case in cases)
    epoch = stepped * times.trained_image + study.training.batches_for(len(cases)) * times.text_step
    seconds = len(images) * (times.frozen_image + times.read_image) + study.training.epochs * epoch
    seconds = max(1, seconds * (1 if study.folds else 1 - inventory.test_share))
    return {
        "backbone": "ready",
        "fingerprint": backbone.fingerprint,
        "first_round_seconds": round(round(seconds, -math.floor(math.log10(seconds)))),
    }
