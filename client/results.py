"""What `predict` writes beside its rows: heat maps, and results as DICOM for a PACS."""

import hashlib
import io
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset

from fedprompt.client.data.dataset import Sample, files_of, images_of
from fedprompt.client.data.images import dicom
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import stem
from fedprompt.client.data.images.previews import claim_folder
from fedprompt.client.learners.base import Classifier, Learner, Tensors, to_arrays
from fedprompt.common.errors import InputError, first_line, needs_extra
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.tasks.base import Prediction

_LONGEST_NAME = 180


@dataclass(frozen=True)
class Outputs:
    heatmaps: Path | None = None
    dicom: Path | None = None
    # Whether the DICOM results also go to `data.pacs`.
    store: bool = False


class ResultWriter:
    def __init__(
        self,
        outputs: Outputs,
        model: ModelFile,
        learner: Learner,
        prompts: Tensors,
        classifier: Classifier,
        cases: Sequence[tuple[str, Sample]],
    ) -> None:
        """Refuses what cannot work before any case is classified. `cases` come with their paths."""
        from fedprompt.client.heatmaps.explaining import Explainer

        self.outputs, self.model = outputs, model
        # The cases that got no DICOM result, each with the reason.
        self.problems: list[str] = []
        if self.outputs.dicom or self.outputs.store:
            with needs_extra("pacs", "Writing DICOM results"):
                import highdicom  # noqa: F401

                from fedprompt.client.pacs.service import Pacs
            self._pacs = Pacs(self.model.study.data.pacs or "") if self.outputs.store else None
            self._digest = self._model_digest(prompts)
        for folder, flag in (
            (self.outputs.heatmaps, "--heatmaps"),
            (self.outputs.dicom, "--dicom"),
        ):
            if folder:
                claim_folder(folder, flag)
        self._names = dict(zip((case for _, case in cases), _file_names(cases), strict=True))
        self._explainer = Explainer(learner, prompts, classifier)

    def write(self, case: Sample, prediction: Prediction) -> Prediction:
        from fedprompt.client.heatmaps.drawing import draw

        explanation = self._explainer.explain(case, prediction)
        picture, name = draw(explanation, prediction), self._names[case]
        if folder := self.outputs.heatmaps:
            picture.save(content := io.BytesIO(), "PNG", compress_level=3)
            _write(folder / f"{name}.png", content)
            prediction = replace(prediction, heatmap=folder / f"{name}.png")
            if len(images_of([case])) == 1:
                np.save(content := io.BytesIO(), explanation.panels[0].evidence)
                _write(folder / f"{name}.npy", content)
            else:  # One of an earlier run would not be this picture's.
                (folder / f"{name}.npy").unlink(missing_ok=True)
        if self.outputs.dicom or self.outputs.store:
            self._write_dicom(case, prediction, picture)
        return prediction

    def _write_dicom(self, case: Sample, prediction: Prediction, picture: Image.Image) -> None:
        from fedprompt.client.pacs.results import result_instances

        if not prediction.study_uid or "|" in prediction.study_uid:
            why = "it spans several studies" if prediction.study_uid else "it is not DICOM"
            self.problems.append(f"{prediction.path} ({why})")
            return
        try:
            sources, model = _headers(case), self.model.study.name
            instances = result_instances(prediction, sources, picture, model, self._digest)
        except (AttributeError, TypeError, ValueError) as error:
            self.problems.append(f"{prediction.path} (its header is faulty: {first_line(error)})")
            return
        for instance in instances:
            if folder := self.outputs.dicom:
                instance.save_as(content := io.BytesIO(), enforce_file_format=True)
                _write(folder / f"{instance.Modality}.{instance.SOPInstanceUID}.dcm", content)
        if self._pacs and (refusal := self._pacs.why_not_its_study(instances[0])):
            self.problems.append(f"{prediction.path} (not sent, since {refusal})")
        elif self._pacs:
            for instance in instances:
                self._pacs.store(instance)

    def _model_digest(self, prompts: Tensors) -> str:
        """Of all that decides a result, but for the images."""
        study, calibration = self.model.study, self.model.calibration
        kept = (
            study.classes,
            study.backbone.fingerprint,
            study.data.window,
            study.data.case_images,
            study.data.tile_microns,
        )
        digest = hashlib.sha256(
            repr((kept, calibration and calibration.model_dump_json())).encode()
        )
        for _, values in sorted(to_arrays(prompts).items()):
            digest.update(values.tobytes())
        return digest.hexdigest()


def _headers(case: Sample) -> list[Dataset]:
    paths = (f.source.root / f.name for f in files_of([case]) if isinstance(f.source, Files))
    return list({str(each.SOPInstanceUID): each for each in map(dicom.read_header, paths)}.values())


def _file_names(cases: Sequence[tuple[str, Sample]]) -> list[str]:
    """Each case's stem. Where several share one, as many folders as tell them apart come first."""
    steps = []
    for path, case in cases:
        *folders, last = re.split(r"[/\\]", path.strip("/\\"))
        is_file = not case.files or case.name == case.files[0].name
        is_id = not is_file and path == case.name
        steps.append([path] if is_id else [*folders, stem(last) if is_file else last])
    names, shared = [""] * len(cases), set(range(len(cases)))
    for depth in range(1, max(map(len, steps), default=0) + 1):
        for index in shared:
            name = "_".join(steps[index][-depth:])
            names[index] = (
                re.sub(r'[\x00-\x1f<>:"|?*/\\]', "_", name[-_LONGEST_NAME:]).lstrip(".") or "case"
            )
        uses = Counter(map(str.casefold, names))
        shared = {index for index, name in enumerate(names) if uses[name.casefold()] > 1}
    return [f"{name}~{index + 1}" if index in shared else name for index, name in enumerate(names)]


def _write(path: Path, content: io.BytesIO) -> None:
    try:
        write_atomically(path, content.getvalue(), durable=False)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {first_line(error)}.") from error
