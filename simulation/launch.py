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
from fedprompt.client.model.device import Device
from fedprompt.common.errors import RunError, StalledError, counted
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import require_within_limits, resolve
from fedprompt.common.settings.study import Study
from fedprompt.server.app import server_app
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import forecast
from fedprompt.simulation.preparation import Plan, plan_new, plan_resumed
from fedprompt.simulation.runtime import progress
from fedprompt.simulation.runtime.grid import SimulationGrid
from fedprompt.simulation.sites import SimulatedSites, latest_failure


def simulate(values: Values, out: Path, resume: bool, observer: Observer) -> None:
    """Runs or resumes a study in `out`. Nothing is written until it has passed its checks."""
    folder = RunFolder(out.resolve())
    if address := values.get("compute.ray_address"):
        from fedprompt.simulation.runtime import engine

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
    # A study that runs in this process does not wait for Ray's import.
    from fedprompt.simulation.runtime import engine
    from fedprompt.simulation.runtime.nodes import Growth, NodeRequirements
    from fedprompt.simulation.runtime.ray_grid import RayGrid
    from fedprompt.simulation.runtime.workers import WorkerPool

    study, cohort = folder.info().study, Cohort.read(folder.path)
    count, needs = len(cohort.sites), NodeRequirements(data_files(study), [study.method])
    most = min(study.compute.workers or study.sites_per_round(count), count)
    growth = Growth([study], cohort, needs, most) if study.compute.ray_address else None
    with _serving(folder, observer) as server:
        observer.working("starting Ray")
        with engine.ray_for(study, count, folder.path / "engine.log", needs) as resources:
            observer.working(f"starting {counted(resources.workers, 'worker')}")
            with progress.relaying(folder.path, observer):
                sites = SimulatedSites.of(folder, resources.threads)
                sites.load_from(folder.path)
                pool = WorkerPool(resources, observer, growth)
                RayGrid(client_app(sites), count, pool, sites).serve(server)


def in_this_process(folder: RunFolder, observer: Observer, threads: int) -> None:
    """Gives the result of `on_ray` whose workers have that many threads."""
    before, sites = torch.get_num_threads(), SimulatedSites.of(folder, threads)
    sites.load_from(folder.path)
    torch.set_num_threads(threads)
    try:
        with _serving(folder, observer) as server:
            SimulationGrid(client_app(sites), len(Cohort.read(folder.path).sites)).serve(server)
    finally:
        torch.set_num_threads(before)


def _run(folder: RunFolder, plan: Plan, observer: Observer) -> None:
    plan.write(folder)
    for note in plan.info.notes:
        observer.note(note)
    if threads := forecast.announce([(plan, len(folder.rounds()))], observer, may_skip_ray=True):
        with progress.relaying(folder.path, observer):
            in_this_process(folder, observer, threads)
    else:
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


def data_files(study: Study) -> list[Path]:
    """Where the data lies, unless that is in FEDPROMPT_HOME."""
    data = study.data.path or ""
    paths = [data.split(":", 2)[-1] if data.startswith(PUBLIC) else data]
    paths.append(str(Path(data).parent / (study.data.image_folder or "")))
    return [Path(path) for path in paths if Path(path).is_absolute() and Path(path).exists()]
