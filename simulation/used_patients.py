"""Finds, in data on this machine, the patients whom a model's own study used.

Only a simulation's run folder and a site's state know them. An exported model does not.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fedprompt.client.data.cohort import Cohort
from fedprompt.client.data.dataset import Sample, files_of
from fedprompt.client.data.patients import identifying_digests, listed_unit, without_patients
from fedprompt.client.data.site_cohort import StudyCohort
from fedprompt.client.data.splitting import split_unit
from fedprompt.common.errors import InputError
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import Part
from fedprompt.server.run_folder import RunFolder


class Unused(NamedTuple):
    samples: list[Sample]
    # How many `images` and `patients` were left out.
    left_out: dict[str, int]
    # About those that may have been used, and are kept since that is not certain.
    warnings: list[str]


class _Image(NamedTuple):
    """An image of the model's study."""

    part: Part
    patient: str
    digest: str


def leave_out_used(
    samples: list[Sample],
    study: Study,
    folder: Path | None,
    parts: Collection[Part] = ("train", "validation"),
) -> Unused:
    """`samples` without the patients whom the study in `folder` had in these parts.

    `study` says where the samples are from. Raises `InputError` if none is left.
    """
    used: set[str] = set()
    warnings: list[str] = []
    digests = identifying_digests(samples, (sample.content for sample in samples))
    if folder and (at_site := StudyCohort.read(folder)):
        images = [_Image(r.part, r.listed_unit, r.digest) for r in at_site.rows.values()]
        ids = [listed_unit(sample) if sample.listed_id else "" for sample in samples]
        used, warnings = _match(samples, ids, digests, images, parts)
    elif folder and _is_trained_simulation(folder):
        if images := _simulated_images(folder, study):
            used, warnings = _match(samples, [s.group for s in samples], digests, images, parts)
        else:
            names = Cohort.read(folder).training_names()
            if count := sum(sample.name in names for sample in samples):
                warnings.append(
                    f"{count} of these {len(samples)} images have the names of training images, "
                    "so the scores may flatter the model. The model's own data has moved or "
                    "changed, so its patients cannot be left out."
                )
    if not (kept := without_patients(samples, used)):
        raise InputError(
            f"All {len(samples)} images are of patients whom the model's own study used. To use "
            "them all the same, export the model and give that file, which has no list of "
            "patients."
        )
    return Unused(kept, {"images": len(samples) - len(kept), "patients": len(used)}, warnings)


def _is_trained_simulation(folder: Path) -> bool:
    """Raises `InputError` if it is one that no longer knows its images."""
    if not Cohort.exists(folder) and not RunFolder(folder).holds_run():
        return False
    study = RunFolder(folder).info().study
    if study.given_model or study.data.path is None:
        return False
    if not Cohort.exists(folder):
        raise InputError(
            f"{folder} lacks splits.json, so the patients whom it trained on cannot be left out. "
            "Restore the file, or export the model to use all images."
        )
    return True


def _simulated_images(run: Path, study: Study) -> list[_Image]:
    """Read where they were, or else from the data at hand, should they have moved there."""
    cohort, own = Cohort.read(run), RunFolder(run).info().study
    here = {"data.path": study.data.path, "data.image_folder": study.data.image_folder}
    for place in ({}, here):
        with suppress(InputError):
            sites, novel = cohort.open(amend(own, place | {"evidence.subgroups": ()}))
            digests = cohort.require_same_pixels(sites, novel)
            held = files_of(s for parts in sites.values() for part in parts.values() for s in part)
            return [_Image(s.part or "train", s.group, digests[s.name].hex()) for s in held]
    return []


def _match(
    samples: Sequence[Sample],
    ids: Sequence[str],
    digests: Sequence[str],
    images: Sequence[_Image],
    parts: Collection[Part],
) -> tuple[set[str], list[str]]:
    """The `split_unit` of those who were used, and a warning of those who may have been."""
    had = [image for image in images if image.part in parts]
    pixels, patients = {each.digest for each in had}, {each.patient for each in had} - {""}
    rows = list(zip(map(split_unit, samples), ids, digests, strict=True))
    used = {unit for unit, _, digest in rows if digest in pixels}
    namesakes = {unit for unit, own, _ in rows if own in patients} - used
    # Another hospital may use the same numbers. One image under the same id shows that it is not.
    pairs = {(image.patient, image.digest) for image in images if image.patient}
    if any((own, digest) in pairs for _, own, digest in rows):
        return used | namesakes, []
    warning = f"{len(namesakes)} patients or lesions have the id of one that was trained on."
    return used, [warning] if namesakes else []
