"""A trained model: classifying and scoring images with it, and exporting it as one file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fedprompt.client.deployment.state import SiteState
from fedprompt.common import migrations
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile, model_folder
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, backbone_name, checked_values, resolve
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.tasks.base import Prediction

Paths = str | Path | Iterable[str | Path]


@dataclass(frozen=True)
class Evaluation:
    """Get one from `Model.evaluate`."""

    scores: dict[str, Any]
    study: Study

    def as_json(self) -> str:
        return storage.as_json(self.scores, migrations.EVALUATION).decode()

    def write(self, out: str | Path) -> Path:
        """Writes `evaluation.json`, the tables as CSV and `report.html`, which it returns."""
        from fedprompt.server.report.page import evaluation_files

        folder = require_unused(Path(out))
        try:
            folder.mkdir(parents=True, exist_ok=True)
            written = evaluation_files(self.study, self.scores)
            written["evaluation.json"] = self.as_json().encode()
            for name, content in written.items():
                storage.write_atomically(folder / name, content)
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {first_line(error)}.") from error
        return folder / "report.html"


def require_unused(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use. --out takes a new or empty folder.")
    return folder


class Model:
    """Get one from `load_model`, or from the `model` method of a run."""

    def __init__(
        self, file: ModelFile, personal: Callable[[Any], Any] | None = None, run: Path | None = None
    ) -> None:
        # A simulated site's prompts take a learner to work out: `personal` stands in for them.
        self._file, self._personal, self._run = file, personal, run
        self.study: Study = file.study
        self.round: int = file.round
        self.site: str | None = file.site
        self.calibration: Calibration | None = file.calibration

    def predict(
        self,
        paths: Paths,
        *,
        precision: str = "fp32",
        uncertainty: bool = False,
        heatmaps: str | Path | None = None,
        dicom: str | Path | None = None,
        store: bool = False,
        settings: Mapping[str, Any] | None = None,
        observer: Observer | None = None,
    ) -> Iterator[Prediction]:
        """Classifies files, folders, tables and `.npz` files. They need no labels.

        It leaves out what `check` does, such as masks, and tells `observer`.
        `settings` take `data.*`. As the predictions are taken, the folder `heatmaps` gets a picture
        of each, and the folder `dicom` its result as DICOM. `store` sends that to `data.pacs`.
        An unreadable image does not stop the others: it is named in an `InputError` at the end.
        A `precision` of bf16 or auto can be faster, but then the answer depends on the machine.
        """
        from fedprompt.client.prediction import predict
        from fedprompt.client.results import Outputs

        if uncertainty and not self.calibration:
            raise InputError(
                "This model was not calibrated, so it cannot say how sure it is. With labelled "
                "images that it was not trained on: fedprompt calibrate MODEL DATA --out FILE"
            )
        listed = [paths] if isinstance(paths, str | Path) else paths
        values, file = self._at_site(settings), self._in(precision)
        if others := [key for key in values if not key.startswith("data.")]:
            raise InputError(f"{others[0]} is fixed by the model. Only data.* can be set.")
        file = replace(file, study=amend(file.study, values))
        outputs = Outputs(
            Path(heatmaps) if heatmaps else None, Path(dicom) if dicom else None, store
        )
        return predict(
            file,
            list(map(Path, listed)),
            self._personal,
            uncertainty,
            outputs,
            observer or Observer(),
        )

    def evaluate(
        self,
        data: str | Path,
        *,
        settings: Mapping[str, Any] | None = None,
        precision: str = "fp32",
        observer: Observer | None = None,
    ) -> Evaluation:
        """Scores it on labelled data. `settings` take `data.*` and subgroups.

        A model from a simulation's run folder or a site's state leaves out the patients whom its
        study trained or calibrated on.
        """
        from fedprompt.simulation.evaluating import LabelledData

        held = LabelledData(
            self._in(precision), self._personal, data, self._at_site(settings), observer
        )
        return Evaluation(held.evidence(self._run), held.study)

    def calibrated(
        self,
        data: str | Path,
        *,
        settings: Mapping[str, Any] | None = None,
        precision: str = "fp32",
        observer: Observer | None = None,
    ) -> "Model":
        """The model with a calibration on `data`. `settings` take `evidence.flag` too."""
        from fedprompt.simulation.evaluating import LabelledData

        held = LabelledData(
            self._in(precision), self._personal, data, self._at_site(settings), observer
        )
        file = replace(self._file, calibration=held.calibration(self._run))
        return Model(file, self._personal, self._run)

    def _at_site(self, settings: Mapping[str, Any] | None) -> Values:
        """With a model in a site's state folder, copies from a PACS are kept there too."""
        values = checked_values(settings or {})
        if values.get("data.pacs") and self._run and SiteState(self._run.parent).exists():
            from fedprompt.client.pacs.copies import keep_in_state

            own = resolve({key: values[key] for key in values if key.startswith("data.")}).data
            values["data.image_folder"] = keep_in_state(own, self._run.parent).image_folder
        return values

    def _in(self, precision: str) -> ModelFile:
        return replace(self._file, study=amend(self.study, {"compute.precision": precision}))

    def with_backbone(self, backbone: str) -> "Model":
        """The same backbone under another name or in another folder. Its weights must be equal."""
        study = amend(self.study, {"backbone.model": backbone_name(backbone)})
        return Model(replace(self._file, study=study), self._personal, self._run)

    def export(self, out: str | Path) -> Path:
        """Writes one safetensors file, which `load_model` reads. It never replaces a file.

        A name that ends in `.onnx` gets an ONNX file instead, with the backbone in it.
        """
        path, file = Path(out), self._file
        if path.exists():
            raise InputError(f"{path} already exists. Give the model a new file name.")
        if self._personal:
            from fedprompt.client.prediction import personal_arrays

            file = replace(file, prompts=personal_arrays(file, self._personal))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.name.lower().endswith(".onnx"):
                from fedprompt.client.onnx.export import write_onnx

                write_onnx(file, path)
            else:
                file.write(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {first_line(error)}.") from error
        return path


def load_model(path: str | Path) -> Model:
    """An exported model, or a run's `model.safetensors`."""
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file. `fedprompt export` writes a model as one.")
    return Model(ModelFile.read(Path(path)), run=model_folder(Path(path)))
