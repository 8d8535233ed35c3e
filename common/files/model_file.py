"""`model.safetensors`: a model's prompts, with all it takes to use them but the backbone."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files.storage import Arrays, read_tensors, write_tensors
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

    def write(self, path: Path) -> None:
        # Of the machine's settings only the precision changes the logits, so it is recorded.
        compute = ComputeSettings(precision=self.study.compute.precision)
        study = self.study.shareable().model_copy(update={"compute": compute})
        header = {
            "round": self.round,
            "site": self.site,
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
        return cls(prompts, study, codebook, header["round"], header.get("site"), calibration)
