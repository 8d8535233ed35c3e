"""Running simulated studies."""

import itertools
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from fedprompt.api.runs import Run, load_run
from fedprompt.common.errors import InputError
from fedprompt.common.files.user_files import require_outside
from fedprompt.common.methods.registry import DEFAULT_METHOD
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import DEFAULT_BACKBONE
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder

DEMO = Path(str(resources.files("fedprompt.simulation") / "sample" / "demo.toml"))
# Where CLIP cannot be had. At its own 224 px it would take several times as long, and with the
# paper's weight of TSA it hardly learns.
_STAND_IN: Values = {
    "backbone.model": "vit-minilm",
    "backbone.image_size": 96,
    "fedmap.tsa_weight": 1,
}


def simulate(
    study: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
    observer: Observer | None = None,
) -> Run:
    """Runs a study on Flower's Ray engine. `settings` take dotted keys and override the file."""
    folder = RunFolder(Path(out))
    method = folder.info().study.method if resume and folder.holds_run() else DEFAULT_METHOD
    values = given_values(None if study is None else Path(study), settings or {}, method)
    return _simulate(values, Path(out), resume, observer)


def demo(
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
) -> Run:
    """Runs a federation on the bundled Fashion-MNIST sample, by default into `runs/demo-METHOD`."""
    observer, own = observer or Observer(), given_values(None, settings or {})
    values = given_values(DEMO, {})
    if "backbone.model" not in own:
        values |= _demo_backbone(observer)
    values = drop_unused(values, own.get("method", DEFAULT_METHOD)) | own
    if out is None:
        first = f"runs/demo-{resolve(values).method}"
        names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
        out = next(name for name in names if not Path(name).exists())
    return _simulate(values, Path(out), False, observer)


def _demo_backbone(observer: Observer) -> Values:
    observer.working("loading PyTorch")
    from fedprompt.client.model.pull import pull

    observer.working(f"installing the backbone {DEFAULT_BACKBONE}")
    try:
        pull(DEFAULT_BACKBONE)
    except InputError as error:
        observer.note(f"{error} The demo goes on with vit-minilm, which is slower and weaker.")
        return _STAND_IN
    return {}


def partition(
    study: str | Path | None = None,
    *,
    out: str | Path,
    settings: Mapping[str, Any] | None = None,
    demo: bool = False,
    if_missing: bool = False,
) -> list[str]:
    """Writes each site that `simulate` would make to `out/SITE`, and returns those written."""
    from fedprompt.simulation.partitioning.assignment import assign_sites, export_sites

    values = given_values(DEMO, {}) if demo else {}
    values |= given_values(None if study is None else Path(study), settings or {})
    chosen = resolve(drop_unused(values))
    require_outside(Path(out), chosen.data.path)
    return export_sites(assign_sites(chosen).sites, Path(out), if_missing)


def _simulate(values: Values, out: Path, resume: bool, observer: Observer | None) -> Run:
    observer = observer or Observer()
    require_outside(out, values.get("data.path"))
    if not resume:
        # The likeliest mistakes are reported before the slow import below.
        resolve(values)
        RunFolder(out).require_unused()
    observer.working("loading PyTorch")
    from fedprompt.simulation import launch

    with reporting(RunFolder(out), observer):
        launch.simulate(values, out, resume, observer)
    return load_run(out)
