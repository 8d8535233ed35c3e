"""A simulation from its settings to its finished run folder."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from flwr.serverapp import ServerApp

from fedprompt.client.app import client_app
from fedprompt.client.data.cohort import Cohort
from fedprompt.client.model import store
from fedprompt.client.model.device import Device
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import require_within_limits, resolve
from fedprompt.common.settings.study import Study
from fedprompt.server.app import server_app
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import forecast
from fedprompt.simulation.preparation import Plan, plan_new, plan_resumed
from fedprompt.simulation.runtime import engine, progress
from fedprompt.simulation.runtime.grid import RayGrid, SimulationGrid
from fedprompt.simulation.runtime.heartbeat import StalledError
from fedprompt.simulation.sites import SimulatedSites, latest_failure


def simulate(values: Values, out: Path, resume: bool, observer: Observer) -> None:
    """Runs or resumes a study in `out`. Nothing is written until it has passed its checks."""
    folder = RunFolder(out.resolve())
    if address := values.get("compute.ray_address"):
        engine.require_listening(str(address))
    if resume and folder.holds_run():
        with folder.locked():
            plan = plan_resumed(folder, values, observer)
            if not folder.is_finished(plan.info.study):
                require_within_limits(plan.info.study)
                Device.choose_and_test(plan.info.study.compute, observer)
                _run(folder, plan, observer)
        return
    folder.require_unused()
    study = resolve(values)
    Device.choose_and_test(study.compute, observer)
    plan = plan_new(study, observer)
    with folder.locked():
        folder.require_unused()
        _run(folder, plan, observer)


def on_ray(folder: RunFolder, observer: Observer) -> None:
    """Takes a planned run to its end, with its sites spread over Ray's workers."""
    study, count = folder.info().study, len(Cohort.read(folder.path).sites)
    log, shared = folder.path / "engine.log", [folder.path, *shared_files(study)]
    with _serving(folder, observer) as server:
        observer.working("starting Ray")
        with engine.ray_for(study, count, log, shared) as resources:
            observer.working(f"starting {resources.workers} workers")
            with progress.relaying(folder.path, observer):
                sites = client_app(SimulatedSites.of(folder, resources.threads))
                RayGrid(sites, count, resources).serve(server)


def in_this_process(folder: RunFolder, observer: Observer, threads: int) -> None:
    """Gives the result of `on_ray` whose workers have that many threads."""
    torch.set_num_threads(threads)
    with _serving(folder, observer) as server:
        sites = client_app(SimulatedSites.of(folder, threads))
        SimulationGrid(sites, len(Cohort.read(folder.path).sites)).serve(server)


def _run(folder: RunFolder, plan: Plan, observer: Observer) -> None:
    plan.write(folder)
    for note in plan.info.notes:
        observer.note(note)
    forecast.announce([(plan, len(folder.rounds()))], observer)
    on_ray(folder, observer)


@contextmanager
def _serving(folder: RunFolder, observer: Observer) -> Iterator[ServerApp]:
    """The run's ServerApp. If it fails, the error also says what last went wrong at a site."""
    began = time.time()
    try:
        with progress.recording(folder.path):
            yield server_app(folder, observer, threading.Event())
    except StalledError:
        raise
    except RunError as error:
        if detail := latest_failure(folder.path, began):
            raise RunError(f"{error} The latest failure at a site: {detail}") from error
        raise


def shared_files(study: Study) -> list[Path]:
    """What every worker must see: FEDPROMPT_HOME, and the data and the backbone outside it."""
    data = study.data.path or ""
    paths = [str(store.home()), data.split(":", 2)[-1] if data.startswith(PUBLIC) else data]
    paths.append(str(Path(data).parent / (study.data.image_folder or "")))
    paths.append(study.backbone.model.removeprefix(store.LOCAL_DIR))
    return [Path(path) for path in paths if Path(path).is_absolute() and Path(path).exists()]
