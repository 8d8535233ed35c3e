"""`model.safetensors`: a model's prompts, with all it takes to use them but the backbone."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files.storage import Arrays, read_json, read_tensors, write_tensors
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.section import STORED
from fedprompt.common.settings.study import ComputeSettings, Study
from fedprompt.common.statistics.calibration import Calibration


@dataclass(frozen=True)
class ModelFile:
    prompts: Arrays
    study: Study
    codebook: Codebook | None
    round: int
    # In an export of personal prompts, whose they are.
    site: str | None = None
    calibration: Calibration | None = None
    # Of the study that wrote it. Release 0.2.0 stored none.
    study_id: str | None = None

    @property
    def origin(self) -> str | None:
        """The id of the study that trained it, or else that study's name."""
        if self.study.given_model:
            return self.study.given_study
        return self.study_id or self.study.name

    def write(self, path: Path) -> None:
        # Of the machine's settings only the precision changes the logits, so it is recorded.
        compute = ComputeSettings(precision=self.study.compute.precision)
        study = self.study.shareable().model_copy(update={"compute": compute})
        header = {
            "round": self.round,
            "site": self.site,
            "study_id": self.study_id,
            "study": study.model_dump(mode="json"),
            "codebook": self.codebook and self.codebook.model_dump(mode="json"),
        }
        if self.calibration:
            header["calibration"] = self.calibration.model_dump(mode="json")
        write_tensors(path, self.prompts, header, migrations.MODEL)

    @classmethod
    def read(cls, path: Path) -> "ModelFile":
        prompts, header = read_tensors(path, migrations.MODEL)
        if not {"round", "study", "codebook"} <= header.keys():
            raise DamagedError(f"{path} is not a model. `fedprompt export` writes one.")
        try:
            study = Study.model_validate(
                migrations.with_upgraded_study(header)["study"], context=STORED
            )
            codebook = header["codebook"] and Codebook.model_validate(header["codebook"])
            stored = header.get("calibration")
            calibration = Calibration.model_validate(stored) if stored else None
        except ValidationError as error:
            place = ".".join(map(str, error.errors()[0]["loc"]))
            raise DamagedError(
                f"{path} is damaged or from a later release: cannot read {place}."
            ) from error
        if calibration and not calibration.fits(len(study.classes)):
            raise DamagedError(f"{path} is damaged: its calibration is of other classes.")
        if study.data.pacs:  # No release writes one, and it would get this machine's credentials.
            raise DamagedError(f"{path} is damaged: a model cannot name a PACS.")
        site, study_id = header.get("site"), header.get("study_id") or _id_from_folder(path)
        if study_id is not None and not is_study_id(study_id):
            raise DamagedError(f"{path} is damaged: cannot read study_id.")
        return cls(prompts, study, codebook, header["round"], site, calibration, study_id)


def is_study_id(text: object) -> bool:
    return isinstance(text, str) and bool(re.fullmatch("[0-9a-f]{32}", text))


def model_folder(path: Path) -> Path | None:
    """The run folder, or the study's folder at a site, of a model that has not been exported."""
    if path.is_dir():
        return path
    return path.parent if path.name in ("model.safetensors", "personal.safetensors") else None


def _id_from_folder(path: Path) -> str | None:
    """An older model's study, if the file still lies in its run folder or in a site's state."""
    if (folder := model_folder(path)) is None:
        return None
    found = folder.name
    with suppress(InputError):
        found = read_json(folder / "run.json", migrations.RUN_INFO).get("id", "")
    return found if is_study_id(found) else None
