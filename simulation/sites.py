"""The simulated sites, as a worker process sees them. Any worker can run any site."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import cast

import torch
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Context

from fedprompt.client.app import LOG_MARK, LOG_NAME
from fedprompt.client.data.cohort import COHORT_NAME, Cohort, SiteParts
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import POLICY_NAME, Policy, read_policy
from fedprompt.client.inference import personal_model
from fedprompt.client.learners.base import Learner, Received, Tensors, new_learner
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.site import NO_RULES, LatestLearner, Site, kept_state
from fedprompt.common.errors import InputError, listing, suggestion
from fedprompt.common.files import storage
from fedprompt.common.settings.study import BackboneSettings, ComputeSettings, Study
from fedprompt.common.wire.kits import SITE_KEY
from fedprompt.server.run_folder import Checkpoint, RunFolder, RunInfo
from fedprompt.simulation.runtime.progress import SiteProgress
from fedprompt.strategies.roster import Roster

# All the sites of a worker share it.
_LEARNER = LatestLearner()


def state_folder(run: Path, site: str) -> Path:
    return run / "sites" / site


def write_key(run: Path, site: str, key: ec.EllipticCurvePrivateKey) -> None:
    form = (serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH)
    state_folder(run, site).mkdir(mode=0o700, parents=True, exist_ok=True)
    content = key.private_bytes(*form, serialization.NoEncryption())
    storage.write_atomically(state_folder(run, site) / SITE_KEY, content)


def _read_key(folder: Path) -> ec.EllipticCurvePrivateKey | None:
    if not (folder / SITE_KEY).exists():
        return None
    key = serialization.load_ssh_private_key((folder / SITE_KEY).read_bytes(), None)
    return cast(ec.EllipticCurvePrivateKey, key)


def personal_prompts(
    run: Path, study_id: str, checkpoint: Checkpoint, site: str, learner: Learner
) -> Tensors:
    """A simulated site's personal model at `checkpoint`, in the shapes of `learner.shapes`."""
    member = Roster.from_state(checkpoint.roster).members[site]
    kept = kept_state(state_folder(run, site), study_id, member.accepted_round, learner)
    counts = () if learner.study.is_private else member.label_counts
    received = Received(learner.tensors(checkpoint.model), counts, checkpoint.round)
    return learner.personal_prompts(kept, received)


def simulated_site_prompts(folder: RunFolder, site: str, learner: Learner) -> Tensors:
    checkpoint = folder.checkpoint()
    if checkpoint is None:
        raise InputError(
            f"{folder.path} lacks {folder.checkpoint_path.name}, which personal prompts depend on."
        )
    members = Roster.from_state(checkpoint.roster).members
    if site not in members:
        raise InputError(
            f"The run has no site {site!r}.{suggestion(site, members)} "
            f"Its sites are {listing(sorted(members))}."
        )
    if folder.info().study.data.path is None:
        raise InputError(
            f"The personal prompts of {site} never leave it. Run there: "
            f"fedprompt predict STATE_FOLDER PATH --site {site}"
        )
    prompts = personal_prompts(folder.path, folder.info().id, checkpoint, site, learner)
    return personal_model(learner, prompts, members[site].label_counts, members[site].train_images)


def latest_failure(run: Path, since: float) -> str | None:
    """The newest entry of any site's log. Only a simulation may look: the sites are its own."""
    logs = [log for log in run.glob(f"sites/*/{LOG_NAME}") if log.stat().st_mtime >= since]
    if not logs:
        return None
    log = max(logs, key=lambda path: path.stat().st_mtime)
    headings = [line for line in log.read_text().splitlines() if not line.startswith(" ")]
    return f"{headings[-1].partition(LOG_MARK)[2]} (see {log})" if headings else None


@dataclass(frozen=True)
class SimulatedSites:
    """Travels with every message, so it is small. What is heavy stays cached in the worker."""

    run: Path
    study_id: str
    compute: ComputeSettings

    @classmethod
    def of(cls, folder: RunFolder, threads: int) -> "SimulatedSites":
        info = folder.info()
        return cls(folder.path, info.id, info.study.compute.model_copy(update={"threads": threads}))

    def name_of(self, context: Context) -> str:
        return _run(self).names[int(context.node_config["partition-id"])]

    def run_files(self) -> dict[str, bytes | None]:
        """What `load_from` needs of the run folder."""
        paths = (RunFolder(self.run).info_path, self.run / COHORT_NAME, self.run / POLICY_NAME)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def load_from(self, folder: Path) -> None:
        """Reads the run anew, from its folder or from a copy of `run_files`."""
        policy = folder / POLICY_NAME  # The run's own copy of `partition.policy`.
        _RUNS.clear()
        _RUNS[self] = _Run(
            RunFolder(folder).info().study,
            Cohort.read(folder),
            read_policy(policy) if policy.exists() else None,
        )

    def __call__(self, context: Context, states: Path | None = None) -> Site:
        """`states` is a folder that holds the sites' folders in the run folder's place."""
        run, name = _run(self), self.name_of(context)
        folder, policy = state_folder(states or self.run, name), run.policy
        return Site(
            name,
            folder,
            parts_for=lambda query: run.parts[name],
            encoder_for=lambda study: _encoder(self, study.backbone),
            observer=SiteProgress(self.run, name),
            policy=policy or NO_RULES,
            audit=AuditLog(folder) if policy else None,
            signing_key=lambda: _read_key(folder),
            learner=_LEARNER,
        )


@dataclass
class _Run:
    study: Study
    cohort: Cohort
    policy: Policy | None

    @cached_property
    def names(self) -> list[str]:
        return list(self.cohort.sites)

    @cached_property
    def parts(self) -> dict[str, SiteParts]:
        return self.cohort.open(self.study)[0]


# The latest run alone.
_RUNS: dict[SimulatedSites, _Run] = {}


def _run(sites: SimulatedSites) -> _Run:
    if sites not in _RUNS:
        sites.load_from(sites.run)
    return _RUNS[sites]


@lru_cache(maxsize=1)
def _encoder(sites: SimulatedSites, settings: BackboneSettings) -> ImageEncoder:
    torch.set_num_threads(sites.compute.threads or 1)
    return open_encoder(settings, sites.compute)


def open_learner(info: RunInfo) -> Learner:
    study = info.study
    return new_learner(study, open_encoder(study.backbone, study.compute), info.codebook)


def open_encoder(settings: BackboneSettings, compute: ComputeSettings) -> ImageEncoder:
    cache = FrozenCache(store.frozen_folder(), int(compute.cache_gb * 1e9))
    return ImageEncoder(_backbone(settings, Device.choose(compute)), cache)


@lru_cache(maxsize=1)
def _backbone(settings: BackboneSettings, device: Device) -> Backbone:
    """It stays loaded for the worker's next run."""
    return Backbone.load(settings, device)
