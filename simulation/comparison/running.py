"""Takes a comparison's runs to their end. One that fails does not stop the others."""

import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedprompt.client.data.cohort import Cohort
from fedprompt.client.model.device import Device
from fedprompt.common.errors import InputError, RunError, StalledError, first_line
from fedprompt.common.files import storage
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import flatten, resolve
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.run_info import require_no_removed_settings
from fedprompt.simulation import forecast, launch
from fedprompt.simulation.comparison.design import SAME_FOR_ALL, Design
from fedprompt.simulation.preparation import Plan, Planner, resumed_info
from fedprompt.simulation.runtime import cluster, engine, progress
from fedprompt.simulation.runtime.nodes import Growth, NodeRequirements
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for
from fedprompt.simulation.runtime.workers import Loss, Losses, WorkerPool

# A run, and why it failed, if it did.
Outcome = tuple[RunFolder, str | None]

_POLL_SECONDS = 1
# A node that is cut off from the head ends its workers after a minute, which frees their locks.
_LOCK_SECONDS = 120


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

    Each worker takes a whole run, so Ray starts only once. With fewer runs than workers, or on
    nodes that do not share `out`, the runs go one after another, each spread over all workers.
    """
    if not folders:
        return
    studies = [folder.info().study for folder in folders]
    heaviest = max(studies, key=lambda study: study.backbone.prompt_mode == "full")
    data = {path for study in studies for path in launch.data_files(study)}
    needs = NodeRequirements(sorted(data), sorted({study.method for study in studies}))
    cohort = Cohort.read(folders[0].path)
    sites = len(cohort.sites)

    def fills_workers(resources: Resources) -> bool:
        is_light = not any(s.spec.trains or s.spec.sums_features for s in studies)
        return len(folders) >= resources.workers or is_light

    compute = heaviest.compute
    # Only a cluster must be joined to count its workers.
    if compute.ray_address or fills_workers(
        resources_for(heaviest, sites, [Machine.here(compute)])
    ):
        observer.working("starting Ray")
        with (
            engine.ray_for(heaviest, sites, out / "engine.log", needs) as resources,
            tempfile.NamedTemporaryFile(dir=out, prefix=".", suffix=storage.PARTIAL_SUFFIX) as mark,
        ):
            growth, needs = None, needs._replace(shared=Path(mark.name))
            if compute.ray_address:
                most = min(compute.workers or len(folders), len(folders))
                growth = Growth([heaviest, *studies], cohort, needs, most)
            if fills_workers(resources) and (not growth or cluster.all_nodes_see(Path(mark.name))):
                resources = replace(resources, workers=min(resources.workers, len(folders)))
                pool = WorkerPool(resources, observer, growth)
                yield from _run_side_by_side(folders, pool, resources.threads, observer)
                return
    for folder in folders:
        yield folder, _run(folder, observer)


def _run_side_by_side(
    folders: Sequence[RunFolder], pool: WorkerPool, threads: int, observer: Observer
) -> Iterator[Outcome]:
    """A run whose worker is lost is resumed by another."""
    waiting, losses = list(folders), Losses()
    while waiting or pool.at_work():
        for worker in pool.idle()[: len(waiting)]:
            folder = waiting.pop(0)
            pool.start(worker, partial(_run_in_worker, folder, threads), folder)
        running: list[RunFolder] = pool.at_work()
        if states := [f"{run_label(each)}: {len(each.rounds())} rounds" for each in running]:
            observer.working("; ".join(states))
        observer.sites_at_work([s for run in running for s in progress.sites_at_work(run.path)])
        for folder, result, loss, problem in pool.wait(_POLL_SECONDS):
            if loss and not losses.is_last(folder.path, loss):
                waiting.insert(0, folder)
            elif loss is Loss.HUNG:
                yield folder, str(StalledError("Two workers have hung on it."))
            elif loss:
                yield folder, "Its workers died, most likely for lack of memory"
            else:
                yield folder, first_line(problem) if problem else result


def _run_in_worker(folder: RunFolder, threads: int) -> str | None:
    deadline = time.monotonic() + _LOCK_SECONDS
    while storage.is_held(folder.lock_path) and time.monotonic() < deadline:
        progress.mark()  # Its last worker is being ended.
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
