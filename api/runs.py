"""Reading and monitoring a run, and reading what a site keeps of one."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedprompt.api.models import Model, Paths
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.snapshots import model_path
from fedprompt.common.errors import InputError, listing
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.base import Prediction
from fedprompt.server.report.writing import write_report
from fedprompt.server.run_folder import RunFolder, find_runs
from fedprompt.server.tally import tally


class _ModelSource(ABC):
    @abstractmethod
    def model(self, site: str | None = None) -> Model: ...

    def predict(
        self,
        paths: Paths,
        *,
        site: str | None = None,
        precision: str = "fp32",
        uncertainty: bool = False,
    ) -> Iterator[Prediction]:
        """`Model.predict` of the global model, or of a site's own."""
        return self.model(site).predict(paths, precision=precision, uncertainty=uncertainty)


class Run(_ModelSource):
    """A run folder, finished or not. Get one from `load_run`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = RunFolder(path)
        self.study: Study = self._folder.info().study

    @property
    def rounds(self) -> list[dict[str, Any]]:
        """The lines of `rounds.jsonl`."""
        self._folder.require_rounds()
        return self._folder.rounds()

    @property
    def rounds_completed(self) -> int:
        """Their number. Asking again reads only the new lines."""
        self._folder.require_rounds()
        return tally(self._folder).completed

    @property
    def summary(self) -> dict[str, Any] | None:
        """`summary.json`, or `None` while the run is unfinished."""
        return self._folder.summary()

    @property
    def evidence(self) -> dict[str, Any] | None:
        """`evidence.json`: the clinical scores in full."""
        return self._folder.evidence()

    def report(self, out: str | Path | None = None) -> Path:
        """Writes the report, by default to `report.html` in the run folder."""
        return write_report(self._folder, None if out is None else Path(out))

    def model(self, site: str | None = None) -> Model:
        """The last finished round's global model, or a simulated site's own."""
        file = self._folder.model()
        if site is None:
            return Model(file, run=self.path)
        from fedprompt.simulation.sites import simulated_site_prompts

        personal = partial(simulated_site_prompts, self._folder, site)
        return Model(replace(file, site=site, calibration=None), personal, self.path)


class SiteModels(_ModelSource):
    """What a real site keeps of one study. Get one from `load_site_models`."""

    def __init__(self, site: str, path: Path) -> None:
        self.site, self.path = site, path
        self.study: Study = ModelFile.read(model_path(path, False)).study

    def model(self, site: str | None = None) -> Model:
        """As `Run.model`. The only personal prompts here are this site's own."""
        if site not in (None, self.site):
            raise InputError(f"This is the state of the site {self.site!r}, not of {site!r}.")
        file = ModelFile.read(model_path(self.path, site is not None))
        return Model(replace(file, site=site), run=self.path)


def load_site_models(state: str | Path, study: str | None = None) -> SiteModels:
    """A study in a site's state folder. If a name was used twice, it means the later study."""
    folder = Path(state)
    site = SiteState(folder).name()
    files = [model_path(path, False) for path in folder.iterdir() if path.is_dir()]
    files = sorted(filter(Path.exists, files), key=lambda file: file.stat().st_mtime)
    found = {models.study.name: models for models in (SiteModels(site, f.parent) for f in files)}
    if not found:
        raise InputError(f"{folder} has no model yet: the site has not finished a round.")
    if study is None and len(found) == 1:
        return next(iter(found.values()))
    if study not in found:
        raise InputError(
            f"Choose a study with --study. {folder} has: {listing(sorted(found), 20)}."
        )
    return found[study]


def load_run(path: str | Path) -> Run:
    """Opens a run folder, finished or not."""
    return Run(Path(path))


def list_runs(folder: str | Path) -> dict[str, Path]:
    """The run folders in or below `folder`, by their paths from there."""
    root = Path(folder).resolve()
    if not root.is_dir():
        raise InputError(f"{folder} is not a folder.")
    return {
        path.relative_to(root).as_posix() if path != root else root.name: path
        for path in find_runs(root)
    }


def monitor(
    runs: str | Path,
    *,
    port: int | None = None,
    listen: str | None = None,
    observer: Observer | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Serves the metrics of the runs under a folder until `stop` is set."""
    from fedprompt.server.monitoring.collector import DEFAULT_PORT, serving_metrics

    port = DEFAULT_PORT if port is None else port
    with serving_metrics(Path(runs), listen, port, observer or Observer()):
        (stop or threading.Event()).wait()
