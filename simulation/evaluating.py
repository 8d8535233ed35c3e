"""Scores or calibrates a stored model on labelled data that lies on this machine."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.checking import check_dataset
from fedprompt.client.data.loading import fetch_from_pacs, open_dataset
from fedprompt.client.inference import build_cases, model_outputs
from fedprompt.client.learners.base import Learner, Tensors
from fedprompt.client.prediction import load_classifier
from fedprompt.common.errors import InputError
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, checked_values
from fedprompt.common.settings.rules import require_readable_evidence
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence import subgroups
from fedprompt.common.statistics.evidence.assessing import Record, assess
from fedprompt.common.statistics.evidence.calibrating import FEWEST_IMAGES, calibrate
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import Question
from fedprompt.common.wire.messages import Part
from fedprompt.simulation.used_patients import Unused, leave_out_used

_OWN = ("data.", "evidence.", "compute.device")


class LabelledData:
    """A model and its data. It is asked what a federation is, so the figures are the same."""

    def __init__(
        self,
        model: ModelFile,
        personal: Callable[[Learner], Tensors] | None,
        data: str | Path,
        settings: Mapping[str, Any],
        observer: Observer | None,
    ) -> None:
        values = checked_values({**settings, "data.path": data})
        if others := [key for key in values if not key.startswith(_OWN)]:
            raise InputError(
                f"{others[0]} is fixed by the model. Only data.* and evidence.* can be set."
            )
        self._model, self._personal, self._observer = model, personal, observer or Observer()
        defaults: Values = {"evidence.subgroups": "auto", "evidence.flag": None}
        if point := model.calibration and model.calibration.operating_point:
            defaults["evidence.flag"] = model.study.classes[point.index]
            defaults["evidence.sensitivity"] = point.sensitivity
        self._has_own_point = bool({"evidence.flag", "evidence.sensitivity"} & values.keys())
        study = amend(model.study, defaults | values)
        fetch_from_pacs(study.data.path, study.data, self._observer)
        self._observer.working("checking the data")
        listed = open_dataset(study.data.path, study.classes, study.data, study.task)
        self._dataset = check_dataset(
            listed, study.data, partial(self._observer.advanced, "checking")
        )
        self._samples = self._dataset.samples
        traits = [sample.trait for sample in self._samples]
        groups = subgroups.resolve_subgroups(study.evidence.subgroups, traits)
        self.study = amend(study, {"evidence.subgroups": groups})
        require_readable_evidence(self.study)
        ungrouped = subgroups.ungrouped_notes(self.study.evidence.groups, traits)
        for note in self._dataset.notes + ungrouped:
            self._observer.note(note)

    def evidence(self, run: Path | None) -> Record:
        """The scores, without the patients whom the study in the folder `run` used."""
        if self._has_own_point:
            raise InputError(
                "An operating point must not be chosen on the images that it is scored on. First "
                "choose it on other images, with `fedprompt calibrate --flag`."
            )
        unused = self._leave_out_used(run, ("train", "validation"))
        task, calibration = self.study.prediction_task, self._model.calibration
        groups, cases, sites = self.study.evidence.groups, self._cases, {}
        for site in sorted({sample.site for sample in self._samples} - {""}):
            own = cases.only(np.array([sample.site == site for sample in self._samples]))
            sites[site] = assess(own.answer, task, calibration).tables[0]
        statistic = task.confusion(cases.targets, task.decisions(cases.logits))
        return assess(cases.answer, task, calibration, groups).record(task, groups) | {
            "macro_f1": task.scores(statistic)["macro_f1"],
            "confusion": task.class_confusion(statistic),
            "classes": list(task.classes),
            "sites": {site: table.record(task, False) for site, table in sites.items()},
            "calibration": calibration and calibration.record(task.classes),
            "unit": "case" if any(sample.images for sample in self._samples) else "image",
            "left_out": len(self._dataset.skipped),
            "used_by_model": unused.left_out,
            "warnings": unused.warnings,
        }

    def calibration(self, run: Path | None) -> Calibration:
        """Fitted without the patients whom the study in the folder `run` trained on."""
        for warning in self._leave_out_used(run, ("train",)).warnings:
            self._observer.note(warning)
        if len(self._samples) < FEWEST_IMAGES:
            raise InputError(f"A calibration needs {FEWEST_IMAGES} images or more.")
        ask = self._cases.answer
        counts = ask(Question(kind="cases"), {})
        return calibrate(ask, counts, self.study.prediction_task, 1, True, self.study.flag)

    @cached_property
    def _cases(self) -> Cases:
        learner, _, classifier = load_classifier(self._model, self._personal)
        found = model_outputs(
            learner, classifier, self._samples, partial(self._observer.advanced, "scoring")
        )
        return build_cases(found, self._samples, learner.task)

    def _leave_out_used(self, run: Path | None, parts: tuple[Part, ...]) -> Unused:
        found = leave_out_used(self._dataset.samples, self.study, run, parts)
        self._samples = gather_cases(found.samples, self.study.data.case_images)
        if images := found.left_out["images"]:
            self._observer.note(
                f"Left out {images} images of {found.left_out['patients']} patients, whom the "
                "model's own study used."
            )
        return found
