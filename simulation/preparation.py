"""Everything that can be checked before a simulation trains, and the run folder that results."""

from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.client.data.cases import count_cases
from fedprompt.client.data.cohort import Cohort, SiteParts
from fedprompt.client.data.dataset import Dataset
from fedprompt.client.data.loading import fetch_from_pacs
from fedprompt.client.gate.disclosure import count_patients
from fedprompt.client.gate.policy import POLICY_NAME, DeclinedError, Policy, read_policy
from fedprompt.client.learners.base import new_learner
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone, find_close_anchors
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.client.snapshots import Snapshots
from fedprompt.common.errors import InputError
from fedprompt.common.files.model_file import model_folder
from fedprompt.common.language.codebook import AUTO
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, flatten
from fedprompt.common.settings.rules import require_capabilities, require_roster
from fedprompt.common.settings.study import BackboneSettings, Study
from fedprompt.common.statistics.evidence import subgroups
from fedprompt.common.wire.kits import ssh_text
from fedprompt.common.wire.messages import PARTS
from fedprompt.server.run_folder import RunFolder, RunInfo
from fedprompt.server.run_info import amended_info, new_info
from fedprompt.simulation.partitioning.assignment import Assignment, assign_sites, load_data
from fedprompt.simulation.partitioning.novel_classes import resolve_novel_classes
from fedprompt.simulation.sites import state_folder, write_key
from fedprompt.simulation.used_patients import leave_out_used
from fedprompt.strategies.roster import Roster

_MOST_WARNINGS = 3
# Each site then solves for two more models, which takes seconds.
_MOST_LEFT_OUT = 8


@dataclass(frozen=True)
class Plan:
    """A checked simulation that is ready to be written into its run folder."""

    info: RunInfo
    sites: dict[str, SiteParts]
    novel: SiteParts
    policy: Policy | None
    # For a new study that is masked or has a policy, each site's key for masking.
    keys: dict[str, ec.EllipticCurvePrivateKey] = field(default_factory=dict)
    # For a resumed run, the cohort that it began with.
    cohort: Cohort | None = None

    def write(self, folder: RunFolder) -> None:
        folder.write_info(self.info)
        for site, key in self.keys.items():
            write_key(folder.path, site, key)
        if self.policy:
            self.policy.write(folder.path)
        (self.cohort or Cohort.from_samples(self.sites, self.novel)).write(folder.path)


class Planner:
    """For studies that read the same data. It is checked once, and a backbone is loaded once."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._dataset: Dataset | None = None
        self._backbones: dict[tuple[str, int | None, bool], Backbone] = {}

    def new(self, study: Study) -> Plan:
        policy = _read_checked_policy(study, study.partition.policy)
        if study.sites:
            raise InputError(
                "`sites` chooses among real sites. A simulation always uses all of its clients."
            )
        if study.partition.clients:
            require_roster(study, study.partition.clients)
        if store.find(study.backbone.model):  # A wrong path to the data is told before a download.
            require_capabilities(study, self._backbone(study.backbone).capabilities)
        fetch_from_pacs(study.data.path, study.data, self._observer)
        self._observer.working("checking the data")
        self._dataset = self._dataset or load_data(study)
        unused = self._dataset
        if study.given_model:
            found = leave_out_used(unused.samples, study, model_folder(Path(study.given_model)))
            # All parts are scored alike, and the data's training part may be gone now.
            samples = [replace(sample, part=None) for sample in found.samples]
            unused = replace(unused, samples=samples, notes=unused.notes + found.warnings)
        assigned = assign_sites(study, unused)
        require_roster(study, len(assigned.sites))
        if study.min_sites > len(assigned.sites):
            raise InputError(
                f"min_sites is {study.min_sites}, but there are {len(assigned.sites)} clients."
            )
        backbone = self._backbone(study.backbone)
        study = amend(
            study,
            assigned.settings | _resolve_auto_settings(study, self._dataset, assigned, policy),
        )
        traits = [sample.trait for sample in self._dataset.samples]
        ungrouped = subgroups.ungrouped_notes(study.evidence.groups, traits)
        info = new_info(study, assigned.notes + ungrouped, reads_text=backbone.has_text)
        images = _image_counts(self._dataset, unused, assigned)
        patients = _patient_counts(self._dataset, assigned, info.study)
        info = info.model_copy(update={"images": images, "patients": patients})
        info, notes = self._fit_to_backbone(info)
        if study.codebook and info.codebook and backbone.has_text and study.anchors == "text":
            notes += find_close_anchors(backbone, info.codebook)[:_MOST_WARNINGS]
        info = info.model_copy(update={"notes": (*info.notes, *notes)})
        masked = assigned.sites if study.secure_aggregation or policy else ()
        keys = {site: ec.generate_private_key(ec.SECP256R1()) for site in masked}
        roster = {site: ssh_text(key.public_key()) for site, key in keys.items()}
        info = info.model_copy(update={"roster": roster if study.secure_aggregation else None})
        return Plan(info, assigned.sites, assigned.novel, policy, keys)

    def resumed(self, folder: RunFolder, values: Values) -> Plan:
        info = resumed_info(folder, values)
        study, copy = info.study, folder.path / POLICY_NAME
        policy = _read_checked_policy(study, copy if copy.exists() else study.partition.policy)
        self._observer.working("checking the data")
        if Cohort.exists(folder.path):
            cohort = Cohort.read(folder.path).with_patients(study, self._observer)
            sites, novel = cohort.open(study)
            cohort.require_same_pixels(sites, novel)
            _require_site_states(folder, info.id)
        elif folder.checkpoint_path.exists():
            raise InputError(
                f"Cannot resume {folder.path}: splits.json is missing, and a new split could "
                "test on images that were trained on."
            )
        else:
            assigned = assign_sites(study, load_data(study))
            cohort, sites, novel = None, assigned.sites, assigned.novel
        return Plan(self._fit_to_backbone(info)[0], sites, novel, policy, cohort=cohort)

    def gives_same_split(self, run: Path) -> bool:
        """Whether the data, as it is read today, gives the split that a stored run has."""
        assigned = assign_sites(RunFolder(run).info().study, self._dataset)
        return Cohort.read(run).has_split(assigned.sites)

    def _fit_to_backbone(self, info: RunInfo) -> tuple[RunInfo, list[str]]:
        """Tries the study on its backbone, and pins what was found. Also gives the notes on it."""
        study = info.study
        Device.choose(study.compute)
        backbone = self._backbone(study.backbone)
        backbone.require_fingerprint(study.backbone.fingerprint)
        if backbone.has_text:
            backbone.zero_shot_text(study.all_classes, study.wording)
        learner = new_learner(study, ImageEncoder(backbone), info.codebook)
        first = learner.first_prompts()
        if novel := study.all_classes[len(study.classes) :]:
            learner.classifier(first, novel)
        pinned = {"fingerprint": backbone.fingerprint, "image_size": backbone.image_size}
        study = amend(study, flatten({"backbone": pinned}))
        return info.model_copy(update={"study": study}), backbone.notes() + learner.notes()

    def _backbone(self, settings: BackboneSettings) -> Backbone:
        name, key = settings.model, (settings.model, settings.image_size, settings.corrections)
        if key not in self._backbones:
            doing = "loading" if store.find(name) else "installing"
            self._observer.working(f"{doing} the backbone {name}")
            self._backbones[key] = Backbone.from_folder(pull(name), settings)
            self._backbones[key].verify()
        return self._backbones[key]


def plan_new(study: Study, observer: Observer) -> Plan:
    return Planner(observer).new(study)


def plan_resumed(folder: RunFolder, values: Values, observer: Observer) -> Plan:
    return Planner(observer).resumed(folder, values)


def resumed_info(folder: RunFolder, values: Values) -> RunInfo:
    return amended_info(folder, resolve_novel_classes(folder.info().study, values))


def _resolve_auto_settings(
    study: Study, dataset: Dataset, assigned: Assignment, policy: Policy | None
) -> Values:
    """The settings whose "auto" depends on the data, or on being a simulation."""
    traits = [sample.trait for sample in dataset.samples]
    values: Values = {
        "evidence.subgroups": subgroups.resolve_subgroups(study.evidence.subgroups, traits)
    }
    if (key := study.spec.key("leave_one_out")) and study.value(key) == AUTO:
        is_allowed = (policy is None or policy.totals_to_sites) and not study.secure_aggregation
        is_allowed = is_allowed and not study.folds
        values[key] = is_allowed and len(assigned.sites) <= _MOST_LEFT_OUT
    return values


def _image_counts(dataset: Dataset, unused: Dataset, assigned: Assignment) -> dict[str, int]:
    used: dict[str, int] = {
        part: sum(len(parts[part]) for parts in assigned.sites.values()) for part in PARTS
    }
    aside = {
        "overlap": count_cases(assigned.left_out),
        "used_by_model": count_cases(dataset.samples) - count_cases(unused.samples),
    }
    used |= {reason: count for reason, count in aside.items() if count}
    return {"read": count_cases(dataset.samples), "left_out": len(dataset.skipped), **used}


def _patient_counts(dataset: Dataset, assigned: Assignment, study: Study) -> dict[str, list[int]]:
    task, counts = study.prediction_task, {"read": [count_patients(dataset.samples)]}
    for part in PARTS:
        samples = [sample for parts in assigned.sites.values() for sample in parts[part]]
        has = task.positives(task.encode_targets(samples)).T.tolist()
        by_class = (count_patients([*compress(samples, own)]) for own in has)
        counts[part] = [*by_class, count_patients(samples)]
    return counts


def _read_checked_policy(study: Study, source: str | Path | None) -> Policy | None:
    if source is None:
        return None
    policy = read_policy(source)
    try:
        policy.check_study(study)
    except DeclinedError as error:
        raise InputError(f"No site would take part under partition.policy. {error}.") from error
    return policy


def _require_site_states(folder: RunFolder, study_id: str) -> None:
    checkpoint = folder.checkpoint()
    members = Roster.from_state(checkpoint.roster).members if checkpoint else {}
    for site, member in members.items():
        state = state_folder(folder.path, site)
        if member.accepted_round and not Snapshots(state, study_id).has(member.accepted_round):
            raise InputError(f"Cannot resume {folder.path}: the state in {state} is missing.")
