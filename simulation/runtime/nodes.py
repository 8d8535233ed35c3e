"""Makes a cluster's node fit for a study: sends it the backbone, and names what else it lacks."""

import os
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayTaskError

from fedprompt.client.data.cohort import Cohort
from fedprompt.client.model import store
from fedprompt.client.model.device import Device
from fedprompt.common.errors import InputError, first_line, listing
from fedprompt.common.methods import registry
from fedprompt.common.observer import Observer
from fedprompt.common.settings.study import ComputeSettings, Study
from fedprompt.simulation.runtime.resources import Machine, worker_bytes
from fedprompt.simulation.sites import open_encoder

# What a worker is given to call.
Job = Callable[[], Any]

_PIECE_BYTES = 2**25
# In a worker, the folder of the backbone that is arriving.
_STAGING = ExitStack()


class NodeRequirements(NamedTuple):
    """What every node must have, since any worker may run any site."""

    data: Sequence[Path] = ()
    methods: Sequence[str] = ()
    # A folder that the workers write to themselves.
    shared: Path | None = None
    version: str = metadata.version("fedprompt")


@dataclass(frozen=True)
class Growth:
    """How the workers of `studies` may spread over a cluster. The first is the heaviest."""

    studies: Sequence[Study]
    cohort: Cohort
    needs: NodeRequirements
    most_workers: int

    def prepare(self, node: str, is_remote: bool, observer: Observer) -> Generator[Job, Any, int]:
        """Yields jobs for the node's first worker, and returns for how many it has memory."""
        study = self.studies[0]
        machine: Machine = yield partial(inspect_here, study.compute, self.needs)
        if is_remote:
            for each in {each.backbone: each for each in self.studies}.values():
                model = each.backbone.model
                if not (yield partial(store.find, model)):
                    observer.note(f"Sending the backbone {model} to the Ray node {node}.")
                    yield from _send_backbone(model)
                yield partial(_require_same_backbone, each)
            yield partial(_require_same_images, study, self.cohort)
        return machine.max_workers(worker_bytes(study))


def alive() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def name(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"


def explain(error: RayTaskError) -> str:
    """Why a node is not fit, from what a job raised there."""
    if isinstance(error.cause, InputError):
        return str(error.cause)
    return f"It cannot run fedprompt: {first_line(error.cause)}."


def inspect_here(compute: ComputeSettings, needs: NodeRequirements) -> Machine:
    if (version := metadata.version("fedprompt")) != needs.version:
        raise InputError(f"It has fedprompt {version}. Install {needs.version} there.")
    for method in needs.methods:
        registry.method(method)
    if missing := [str(path) for path in needs.data if not path.exists()]:
        raise InputError(
            f"It lacks {listing(missing)}. Every node needs the data, or a copy, at the same path."
        )
    if needs.shared and not needs.shared.exists():
        raise InputError(f"It does not share {needs.shared.parent}, as the other nodes do.")
    Device.choose(compute).test()
    return Machine.here(compute)


def choose_home(drivers: Path, is_remote: bool) -> None:
    """Another node's own FEDPROMPT_HOME comes first, then the driver's if the node sees it."""
    if not is_remote or (not os.environ.get("FEDPROMPT_HOME") and drivers.is_dir()):
        os.environ["FEDPROMPT_HOME"] = str(drivers)


def _send_backbone(model: str) -> Generator[Job, Any, None]:
    folder = store.find(model)
    assert folder
    staged = yield _begin_backbone
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file() and path.name != store.MANIFEST:
            with path.open("rb") as file:
                while piece := file.read(_PIECE_BYTES):
                    yield partial(_append, staged / path.name, piece)
    yield partial(_install_backbone, model, staged)


def _begin_backbone() -> Path:
    return _STAGING.enter_context(store.staging())


def _append(path: Path, piece: bytes) -> None:
    try:
        with path.open("ab") as file:
            file.write(piece)
    except OSError as error:
        _STAGING.close()
        raise InputError(f"Cannot store the backbone there: {first_line(error)}.") from error


def _install_backbone(model: str, staged: Path) -> None:
    with _STAGING:
        store.install(model, staged)


def _require_same_backbone(study: Study) -> None:
    backbone = open_encoder(study.backbone, study.compute).backbone
    backbone.require_fingerprint(study.backbone.fingerprint)


def _require_same_images(study: Study, cohort: Cohort) -> None:
    """A copy that lacks an image, or has another, would give another model."""
    try:
        cohort.require_same_pixels(*cohort.open(study))
    except InputError as error:
        raise InputError(
            f"Its copy of {study.data.path} differs from the run's data. {error}"
        ) from error
