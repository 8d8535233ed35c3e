"""Takes a comparison's runs to their end. One that fails does not stop the others."""

from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from fedprompt.client.data.cohort import Cohort
from fedprompt.client.model.device import Device
from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import flatten, resolve
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.run_info import require_no_removed_settings
from fedprompt.simulation import forecast, launch
from fedprompt.simulation.comparison.design import SAME_FOR_ALL, Design
from fedprompt.simulation.preparation import Plan, Planner, resumed_info
from fedprompt.simulation.runtime import engine, heartbeat, progress
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for

# A run, and why it failed, if it did.
Outcome = tuple[RunFolder, str | None]

_POLL_SECONDS = 1


def plan_runs(design: Design, out: Path, observer: Observer) -> list[tuple[RunFolder, Plan]]:
    """The runs that have work left, each checked as `simulate` would. Nothing is written."""
    _require_same_study(design, out)
    planner, plans = Planner(observer), []
    for name, seed, folder in design.runs(out):
        values = design.values(name, seed)
        if folder.holds_run():
            plan = planner.resumed(folder, values)
        else:
            folder.require_unused()
            plan = planner.new(resolve(values, _stored_settings(out / name)))
            _require_same_splits(planner, plan, out, folder.path.name)
        if not folder.is_finished(plan.info.study):
            plans.append((folder, plan))
    if plans:
        Device.choose_and_test(plans[0][1].info.study.compute, observer)
    return plans


def write_plans(plans: Sequence[tuple[RunFolder, Plan]], observer: Observer) -> list[RunFolder]:
    """Creates or updates the runs' folders, and says how long the runs will take."""
    for folder, plan in plans:
        with folder.locked():
            plan.write(folder)
    for note in dict.fromkeys(note for _, plan in plans for note in plan.info.notes):
        observer.note(note)
    forecast.announce([(plan, len(folder.rounds())) for folder, plan in plans], observer)
    return [folder for folder, _ in plans]


def _stored_settings(folder: Path) -> Values | None:
    """The resolved settings of a method's first run, which its further seeds get as defaults.

    So all its seeds are runs of one study, even if a later release has other defaults.
    """
    first = next(filter(RunFolder.holds_run, map(RunFolder, sorted(folder.glob("seed-*")))), None)
    if first is None:
        return None
    require_no_removed_settings(first)
    stored = flatten(first.info().study.model_dump())
    return {key: value for key, value in stored.items() if not key.startswith(SAME_FOR_ALL)}


def _require_same_splits(planner: Planner, plan: Plan, out: Path, seed_folder: str) -> None:
    """A stored run keeps its cohort, but a new one gets the data as it is read today."""
    begun = list(filter(Cohort.exists, sorted(out.glob("*/seed-*"))))
    if (
        begun
        and Cohort.read(begun[0]).from_first_release
        and not planner.gives_same_split(begun[0])
    ):
        raise InputError(
            f"{begun[0]} began under release 0.1.0. The data has changed or is read differently "
            "now, so a new run would get other images. Start another comparison."
        )
    stored = next((run for run in begun if run.name == seed_folder), None)
    if stored and not Cohort.read(stored).has_split(plan.sites):
        raise InputError(
            f"The data has changed since {stored} began, so a new run would get other images. "
            "Start another comparison."
        )


def _require_same_study(design: Design, out: Path) -> None:
    """Checks the runs that this command leaves out too, since a later one may include them."""
    for path in sorted(out.glob("*/seed-*")):
        if (folder := RunFolder(path)).holds_run() and path.parent.name not in design.names:
            study = folder.info().study
            values = design.values(path.parent.name, study.seed)
            resumed_info(folder, values | {"method": study.method, "rounds": study.rounds})


def run_all(
    folders: Sequence[RunFolder], out: Path, observer: Observer
) -> Generator[Outcome, None, None]:
    """Runs each folder to its end, and yields it with its error, if it failed.

    Each worker takes a whole run, so Ray starts only once. With fewer runs than workers, the runs
    go one after another, each with its sites spread over all workers.
    """
    if not folders:
        return
    studies = [folder.info().study for folder in folders]
    heaviest = max(studies, key=lambda study: study.backbone.prompt_mode == "full")
    shared = [out, *(path for study in studies for path in launch.shared_files(study))]
    sites = len(Cohort.read(folders[0].path).sites)

    def fills_workers(resources: Resources) -> bool:
        is_light = not any(s.spec.trains or s.spec.sums_features for s in studies)
        return len(folders) >= resources.workers or is_light

    compute = heaviest.compute
    # Only a cluster must be joined to count its workers.
    if compute.ray_address or fills_workers(
        resources_for(heaviest, sites, [Machine.here(compute)])
    ):
        observer.working("starting Ray")
        with engine.ray_for(heaviest, sites, out / "engine.log", shared, studies) as resources:
            if fills_workers(resources):
                yield from _run_side_by_side(folders, resources, observer)
                return
    for folder in folders:
        yield folder, _run(folder, observer)


def _run_side_by_side(
    folders: Sequence[RunFolder], resources: Resources, observer: Observer
) -> Iterator[Outcome]:
    # Ray would start a new process for each task on a GPU, and repeat one whose worker has died.
    claim: dict[str, Any] = {"num_cpus": resources.threads, "num_gpus": resources.gpu_share}
    task = ray.remote(max_calls=0, max_retries=0, **claim)(_run_in_worker)
    waiting = list(folders)
    running: dict[Any, RunFolder] = {}
    watch = heartbeat.StallDetector()
    while waiting or running:
        while waiting and len(running) < resources.workers:
            folder = waiting.pop(0)
            running[task.remote(folder, resources.threads)] = folder
        states = (f"{run_label(each)}: {len(each.rounds())} rounds" for each in running.values())
        observer.working("; ".join(states))
        observer.sites_at_work(
            [s for run in running.values() for s in progress.sites_at_work(run.path)]
        )
        for ended in ray.wait(list(running), timeout=_POLL_SECONDS)[0]:
            try:
                problem = ray.get(ended)
            except RayError as error:
                cause = getattr(error, "cause", None)
                problem = first_line(cause) if cause else "Its worker died, most likely for memory"
            yield running.pop(ended), problem
        # A stalled worker keeps its cores and its run's lock, so it ends the comparison.
        watch.require_progress(running)


def _run_in_worker(folder: RunFolder, threads: int) -> str | None:
    with heartbeat.sending_heartbeats():
        return _run(folder, Observer(), threads)


def _run(folder: RunFolder, observer: Observer, threads: int | None = None) -> str | None:
    try:
        with folder.locked(), reporting(folder, observer):
            if threads:
                launch.in_this_process(folder, observer, threads)
            else:
                launch.on_ray(folder, observer)
    except (InputError, RunError) as error:
        return str(error)
    return None


def run_label(folder: RunFolder) -> str:
    return f"{folder.path.parent.name}/{folder.path.name}"
